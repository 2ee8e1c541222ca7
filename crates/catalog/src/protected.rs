//! Reads and replaces the owner and the grants of each kind of object.

use std::sync::Arc;

use wakeline_types::Oid;

use crate::predefined::DATABASE_OWNER;
use crate::{
    Acl, Database, EVERYONE, Grant, Object, Privileges, Protection, Schema, Securable, Sequence,
    Table, UserView,
};

impl Protection {
    /// The protection of a built-in object, on which every role has the privileges `open`.
    pub fn of_system(kind: Securable, open: Privileges) -> Protection {
        let owner = crate::SUPERUSER_ID;
        let mut grants = vec![Grant::new(owner, owner, kind.all())];
        Grant::new(EVERYONE, owner, open).add_to(&mut grants);
        Protection { kind, owner, acl: Some(grants.into()) }
    }
}

impl Table {
    pub fn protection(&self) -> Protection {
        Protection { kind: Securable::Table, owner: self.owner, acl: self.acl.clone() }
    }
}

impl UserView {
    pub fn protection(&self) -> Protection {
        Protection { kind: Securable::Table, owner: self.owner, acl: self.acl.clone() }
    }
}

impl Sequence {
    pub fn protection(&self) -> Protection {
        Protection { kind: Securable::Sequence, owner: self.owner, acl: self.acl.clone() }
    }
}

impl Database {
    pub fn new(id: Oid, name: &str, owner: Oid) -> Database {
        Database {
            id,
            name: name.to_owned(),
            owner,
            acl: None,
            public_schema: None,
            default_grants: Vec::new(),
            lacks_first_public: false,
            has_unicode_case: false,
            is_template: false,
            refuses_connections: false,
            settings: Vec::new(),
        }
    }

    pub fn protection(&self) -> Protection {
        Protection { kind: Securable::Database, owner: self.owner, acl: self.acl.clone() }
    }

    /// The protection of the schema `public`. By default every role has `USAGE`, and only the
    /// database's owner has `CREATE`.
    pub fn public_protection(&self) -> Protection {
        self.public_schema.clone().unwrap_or_else(|| {
            let kind = Securable::Schema;
            let owner = DATABASE_OWNER;
            let grants = [
                Grant::new(owner, owner, kind.all()),
                Grant::new(EVERYONE, owner, Privileges::USAGE),
            ];
            Protection { kind, owner, acl: Some(grants.into()) }
        })
    }

    /// The grants that a new object starts with.
    pub fn initial_acl(&self, kind: Securable, owner: Oid, schema: Option<&str>) -> Acl {
        let defaults_in = |schema: Option<&str>| {
            let mut all = self.default_grants.iter();
            all.find(|it| (it.role, it.kind, it.schema.as_deref()) == (owner, kind, schema))
        };
        let everywhere = defaults_in(None);
        let in_schema = schema.and_then(|_| defaults_in(schema));
        if everywhere.is_none() && in_schema.is_none() {
            return None;
        }
        let mut list =
            everywhere.map_or(vec![Grant::new(owner, owner, kind.all())], |it| it.grants.clone());
        for grant in in_schema.iter().flat_map(|defaults| &defaults.grants) {
            grant.add_to(&mut list);
        }
        list.sort_by_key(|grant| grant.grantee);
        Some(list.into())
    }
}

impl Object {
    /// The object's owner and grants, or `None` for a kind of object that has no privileges.
    pub fn protection(&self) -> Option<Protection> {
        match self {
            Object::Database(database) => Some(database.protection()),
            Object::Table(table) => Some(table.protection()),
            Object::Sequence(sequence) => Some(sequence.protection()),
            Object::View(view) => Some(view.protection()),
            Object::Schema(it) => {
                Some(Protection { kind: Securable::Schema, owner: it.owner, acl: it.acl.clone() })
            }
            _ => None,
        }
    }

    /// Returns a copy of the object with a new owner and grants. If the object is a database and
    /// `protection` is for a schema, it applies to that database's schema `public`.
    pub fn protected_by(&self, protection: Protection) -> Object {
        let Protection { kind, owner, acl } = protection.clone();
        match self {
            Object::Database(it) => Object::Database(Arc::new(match kind {
                Securable::Schema => Database { public_schema: Some(protection), ..(**it).clone() },
                _ => Database { owner, acl, ..(**it).clone() },
            })),
            Object::Table(it) => Object::Table(Arc::new(Table { owner, acl, ..(**it).clone() })),
            Object::View(it) => Object::View(Arc::new(UserView { owner, acl, ..(**it).clone() })),
            Object::Sequence(it) => {
                Object::Sequence(Arc::new(Sequence { owner, acl, ..(**it).clone() }))
            }
            Object::Schema(it) => Object::Schema(Arc::new(Schema { owner, acl, ..(**it).clone() })),
            other => other.clone(),
        }
    }
}
