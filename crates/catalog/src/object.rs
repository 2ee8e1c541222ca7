//! Catalog objects. They are stored as JSON under their field names, so renaming a field changes
//! the stored format, and a new field needs a default.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, Result};
use wakeline_value::Type;

use crate::{
    Acl, DefaultGrants, Protection, Publication, ReplicationOrigin, Role, SubscribedTable,
    Subscription, Table,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Database {
    pub id: Oid,
    pub name: String,
    pub owner: Oid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acl: Acl,
    /// The owner and the grants of the schema `public`, or `None` while they are the defaults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_schema: Option<Protection>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub default_grants: Vec<DefaultGrants>,
}

/// The owner of an object whose stored form names no owner.
fn first_owner() -> Oid {
    crate::SUPERUSER_ID
}

/// The schema that every database has. It has no object of its own, and cannot be dropped.
pub const PUBLIC: &str = "public";
pub const PUBLIC_ID: Oid = Oid(2200);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    #[serde(default = "first_owner")]
    pub owner: Oid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acl: Acl,
}

/// The parameters that define the values of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    pub start: i64,
    /// Never 0.
    pub increment: i64,
    pub minimum: i64,
    pub maximum: i64,
    pub cycle: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sequence {
    pub id: Oid,
    pub database: Oid,
    pub schema: String,
    pub name: String,
    pub series: Series,
    /// The id of the counter that holds the current value. Counters are not transactional, so
    /// `RESTART` switches to a new counter, which lets a rollback return to the old one.
    pub counter: Oid,
    pub ty: Type,
    #[serde(default = "first_owner")]
    pub owner: Oid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub acl: Acl,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Database(Arc<Database>),
    Table(Arc<Table>),
    Sequence(Arc<Sequence>),
    Schema(Arc<Schema>),
    Role(Arc<Role>),
    Publication(Arc<Publication>),
    Subscription(Arc<Subscription>),
    SubscribedTable(Arc<SubscribedTable>),
    Origin(Arc<ReplicationOrigin>),
}

impl Object {
    pub fn id(&self) -> Oid {
        match self {
            Object::Database(database) => database.id,
            Object::Table(table) => table.id,
            Object::Sequence(sequence) => sequence.id,
            Object::Schema(schema) => schema.id,
            Object::Role(role) => role.id,
            Object::Publication(publication) => publication.id,
            Object::Subscription(subscription) => subscription.id,
            Object::SubscribedTable(member) => member.id,
            Object::Origin(origin) => origin.id,
        }
    }

    /// The database whose catalog holds this object. A database, a role or an origin has a catalog
    /// of its own under its own id, so that dropping it affects no other database.
    pub fn database(&self) -> Oid {
        match self {
            Object::Database(database) => database.id,
            Object::Table(table) => table.database,
            Object::Sequence(sequence) => sequence.database,
            Object::Schema(schema) => schema.database,
            Object::Role(role) => role.id,
            Object::Publication(publication) => publication.database,
            Object::Subscription(subscription) => subscription.database,
            Object::SubscribedTable(member) => member.database,
            Object::Origin(origin) => origin.id,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Object::Database(database) => &database.name,
            Object::Table(table) => &table.name,
            Object::Sequence(sequence) => &sequence.name,
            Object::Schema(schema) => &schema.name,
            Object::Role(role) => &role.name,
            Object::Publication(publication) => &publication.name,
            Object::Subscription(subscription) => &subscription.name,
            Object::SubscribedTable(_) => "",
            Object::Origin(origin) => &origin.name,
        }
    }

    /// The name of the object's kind, as it appears in the stored JSON.
    pub fn kind_name(&self) -> &'static str {
        match self {
            Object::Database(_) => "database",
            Object::Table(_) => "table",
            Object::Sequence(_) => "sequence",
            Object::Schema(_) => "schema",
            Object::Role(_) => "role",
            Object::Publication(_) => "publication",
            Object::Subscription(_) => "subscription",
            Object::SubscribedTable(_) => "subscribed_table",
            Object::Origin(_) => "origin",
        }
    }

    /// The object's schema, if the object is a table or a sequence.
    pub fn schema(&self) -> Option<&str> {
        match self {
            Object::Table(table) => Some(&table.schema),
            Object::Sequence(sequence) => Some(&sequence.schema),
            _ => None,
        }
    }

    /// The greatest id that this object uses.
    pub fn highest_id(&self) -> Oid {
        match self {
            Object::Database(it) => {
                it.default_grants.iter().map(|each| each.id).fold(it.id, Oid::max)
            }
            Object::Table(table) => table.part_ids().chain(table.spaces()).fold(table.id, Oid::max),
            Object::Schema(_) | Object::Role(_) => self.id(),
            Object::Publication(publication) => publication.highest_id(),
            Object::Subscription(_) | Object::SubscribedTable(_) | Object::Origin(_) => self.id(),
            Object::Sequence(sequence) => sequence.id.max(sequence.counter),
        }
    }

    pub fn into_database(self) -> Option<Arc<Database>> {
        if let Object::Database(database) = self { Some(database) } else { None }
    }

    pub fn into_table(self) -> Option<Arc<Table>> {
        if let Object::Table(table) = self { Some(table) } else { None }
    }

    pub fn into_sequence(self) -> Option<Arc<Sequence>> {
        if let Object::Sequence(sequence) = self { Some(sequence) } else { None }
    }

    pub fn into_role(self) -> Option<Arc<Role>> {
        if let Object::Role(role) = self { Some(role) } else { None }
    }

    pub fn into_publication(self) -> Option<Arc<Publication>> {
        if let Object::Publication(publication) = self { Some(publication) } else { None }
    }

    pub fn into_subscription(self) -> Option<Arc<Subscription>> {
        if let Object::Subscription(subscription) = self { Some(subscription) } else { None }
    }

    pub fn into_subscribed_table(self) -> Option<Arc<SubscribedTable>> {
        if let Object::SubscribedTable(member) = self { Some(member) } else { None }
    }

    pub fn into_origin(self) -> Option<Arc<ReplicationOrigin>> {
        if let Object::Origin(origin) = self { Some(origin) } else { None }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("objects have string keys")
    }

    pub fn decode(bytes: &[u8]) -> Result<Object> {
        serde_json::from_slice(bytes)
            .map_err(|cause| Error::corrupt(format!("invalid catalog object: {cause}")))
    }
}
