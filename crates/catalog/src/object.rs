//! Catalog objects. They are stored as JSON under their field names, so renaming a field changes
//! the stored format, and a new field needs a default.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, Result};
use wakeline_value::{Casing, Type, UserType};

use crate::{
    Acl, Address, Column, DefaultGrants, Protection, Publication, ReplicationOrigin, Role,
    SubscribedTable, Subscription, Table, TypeDefinition, TypeKind, is_default,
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
    /// Once the first schema `public` has been dropped or renamed, any later one is an object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lacks_first_public: bool,
    /// Whether the locale is `C.UTF-8` rather than `C`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_unicode_case: bool,
    /// Whether any role that can create databases may copy this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_template: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub refuses_connections: bool,
    /// The settings of `ALTER DATABASE ... SET`, by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Vec<(String, String)>,
}

impl Database {
    pub fn casing(&self) -> Casing {
        if self.has_unicode_case { Casing::Unicode } else { Casing::Ascii }
    }
}

/// The owner of an object whose stored form names no owner.
fn first_owner() -> Oid {
    crate::SUPERUSER_ID
}

/// The schema that every database begins with. It has no object of its own.
pub const PUBLIC: &str = "public";
pub const PUBLIC_ID: Oid = Oid(2200);

/// The name of a session's schema for temporary objects is this, followed by the schema's id.
pub const TEMPORARY_PREFIX: &str = "pg_temp_";

pub fn is_temporary(schema: &str) -> bool {
    schema.starts_with(TEMPORARY_PREFIX)
}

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
    /// The number that `CACHE` gave. It permits gaps and does not promise them, so it has no effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserView {
    pub id: Oid,
    pub database: Oid,
    pub schema: String,
    pub name: String,
    pub owner: Oid,
    pub acl: Acl,
    pub columns: Vec<Column>,
    /// SQL text in which every name has its schema. It is rewritten when one of `uses` is renamed.
    pub query: String,
    pub uses: Vec<Address>,
    /// The options of `WITH`, as `name=value`.
    pub options: Vec<String>,
}

/// The functions of an extension are built in. This makes them callable in one schema.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extension {
    pub id: Oid,
    pub database: Oid,
    pub schema: String,
    pub name: String,
    pub owner: Oid,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comment {
    pub id: Oid,
    /// That of the subject.
    pub database: Oid,
    pub subject: Address,
    pub text: String,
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
    View(Arc<UserView>),
    Type(Arc<TypeDefinition>),
    Extension(Arc<Extension>),
    Comment(Arc<Comment>),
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
            Object::View(view) => view.id,
            Object::Type(ty) => ty.id,
            Object::Extension(extension) => extension.id,
            Object::Comment(comment) => comment.id,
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
            Object::View(view) => view.database,
            Object::Type(ty) => ty.database,
            Object::Extension(extension) => extension.database,
            Object::Comment(comment) => comment.database,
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
            Object::SubscribedTable(_) | Object::Comment(_) => "",
            Object::Origin(origin) => &origin.name,
            Object::View(view) => &view.name,
            Object::Type(ty) => &ty.name,
            Object::Extension(extension) => &extension.name,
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
            Object::View(_) => "view",
            Object::Type(_) => "type",
            Object::Extension(_) => "extension",
            Object::Comment(_) => "comment",
        }
    }

    /// The schema that holds the object, if it is of a kind that schemas hold.
    pub fn schema(&self) -> Option<&str> {
        match self {
            Object::Table(table) => Some(&table.schema),
            Object::Sequence(sequence) => Some(&sequence.schema),
            Object::View(view) => Some(&view.schema),
            Object::Type(ty) => Some(&ty.schema),
            Object::Extension(extension) => Some(&extension.schema),
            _ => None,
        }
    }

    /// The schema and the name of an object that a schema holds, for moving or renaming it.
    pub fn names_mut(&mut self) -> Option<[&mut String; 2]> {
        macro_rules! names {
            ($object:expr) => {{
                let object = Arc::make_mut($object);
                Some([&mut object.schema, &mut object.name])
            }};
        }
        match self {
            Object::Table(it) => names!(it),
            Object::Sequence(it) => names!(it),
            Object::View(it) => names!(it),
            Object::Type(it) => names!(it),
            Object::Extension(it) => names!(it),
            _ => None,
        }
    }

    /// The owner of an object that has one but no ACL.
    pub fn owner(&self) -> Option<Oid> {
        match self {
            Object::Publication(it) => Some(it.owner),
            Object::Subscription(it) => Some(it.owner),
            Object::Type(it) => Some(it.owner),
            Object::Extension(it) => Some(it.owner),
            _ => None,
        }
    }

    /// Applies `replace` to each reference to an enum or a domain, so that it can get a new name.
    pub fn map_user_types(&mut self, replace: impl Fn(UserType) -> UserType + Copy) {
        let columns: &mut [Column] = match self {
            Object::Table(table) => {
                let Table { columns, indexes, .. } = Arc::make_mut(table);
                let computed = indexes.iter_mut().flat_map(|index| index.computed_mut());
                computed.for_each(|it| it.compiled.map_user_types(replace));
                columns
            }
            Object::View(view) => &mut Arc::make_mut(view).columns,
            Object::Type(ty) => match &mut Arc::make_mut(ty).kind {
                TypeKind::Domain(domain) => std::slice::from_mut(&mut domain.value),
                TypeKind::Enum(_) => &mut [],
            },
            _ => &mut [],
        };
        for column in columns {
            (column.ty, column.domain) =
                (column.ty.map_user_type(replace), column.domain.map(replace));
        }
    }

    /// The columns of a table or a view, or the one that stands for a domain's value.
    pub fn columns(&self) -> &[Column] {
        match self {
            Object::Table(table) => &table.columns,
            Object::View(view) => &view.columns,
            Object::Type(ty) => ty.domain().map_or(&[], |it| std::slice::from_ref(&it.value)),
            _ => &[],
        }
    }

    /// Whether consumers are told of the object.
    pub fn is_streamed(&self) -> bool {
        match self {
            Object::Table(table) => table.is_streamed(),
            Object::Schema(schema) => !is_temporary(&schema.name),
            other => !other.schema().is_some_and(is_temporary),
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
            Object::View(_) | Object::Extension(_) | Object::Comment(_) => self.id(),
            Object::Type(ty) => {
                let labels = ty.labels().into_iter().flat_map(|it| &it.0).map(|label| label.id);
                let checks = ty.domain().into_iter().flat_map(|it| &it.checks).map(|it| it.id);
                labels.chain(checks).fold(Oid(ty.id.0 + 1), Oid::max)
            }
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

    pub fn into_view(self) -> Option<Arc<UserView>> {
        if let Object::View(view) = self { Some(view) } else { None }
    }

    pub fn into_type(self) -> Option<Arc<TypeDefinition>> {
        if let Object::Type(ty) = self { Some(ty) } else { None }
    }

    pub fn into_extension(self) -> Option<Arc<Extension>> {
        if let Object::Extension(extension) = self { Some(extension) } else { None }
    }

    pub fn into_comment(self) -> Option<Arc<Comment>> {
        if let Object::Comment(comment) = self { Some(comment) } else { None }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("objects have string keys")
    }

    pub fn decode(bytes: &[u8]) -> Result<Object> {
        serde_json::from_slice(bytes)
            .map_err(|cause| Error::corrupt(format!("invalid catalog object: {cause}")))
    }
}
