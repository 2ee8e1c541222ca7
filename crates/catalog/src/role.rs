//! Roles. They are only recorded: no privilege is checked, and only the superuser can log in.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;

/// The role that every cluster has. It has no object of its own, and cannot be changed.
pub const SUPERUSER: &str = "postgres";
pub const SUPERUSER_ID: Oid = Oid(10);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub id: Oid,
    pub name: String,
    pub flags: BTreeSet<RoleFlag>,
    /// -1 for none.
    pub connection_limit: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RoleFlag {
    Superuser,
    Inherit,
    CreateRole,
    CreateDb,
    Login,
    Replication,
    BypassRls,
}

impl RoleFlag {
    /// Each with its keyword, in the order of `pg_roles`.
    pub const ALL: [(RoleFlag, &str); 7] = [
        (RoleFlag::Superuser, "superuser"),
        (RoleFlag::Inherit, "inherit"),
        (RoleFlag::CreateRole, "createrole"),
        (RoleFlag::CreateDb, "createdb"),
        (RoleFlag::Login, "login"),
        (RoleFlag::Replication, "replication"),
        (RoleFlag::BypassRls, "bypassrls"),
    ];
}

impl Role {
    /// A role for which no option was given.
    pub fn new(id: Oid, name: &str) -> Role {
        Role { id, name: name.to_owned(), flags: [RoleFlag::Inherit].into(), connection_limit: -1 }
    }

    pub fn superuser() -> Role {
        let flags = RoleFlag::ALL.map(|(flag, _)| flag).into();
        Role { flags, ..Role::new(SUPERUSER_ID, SUPERUSER) }
    }
}
