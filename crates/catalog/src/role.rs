//! Roles, and their memberships in one another.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;

/// The superuser that every cluster has. It has no catalog object until it is first altered. It
/// cannot be renamed or lose its `SUPERUSER` attribute.
pub const SUPERUSER: &str = "postgres";
pub const SUPERUSER_ID: Oid = Oid(10);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub id: Oid,
    pub name: String,
    pub flags: BTreeSet<RoleFlag>,
    /// The maximum number of connections, or -1 for no limit.
    pub connection_limit: i32,
    /// A SCRAM verifier. The password itself is kept nowhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verifier: Option<String>,
    /// When the password stops working, in microseconds since 2000.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_until: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub member_of: Vec<Membership>,
    /// The names and values of the settings with which its sessions begin.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settings: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub role: Oid,
    pub grantor: Oid,
    /// Whether the member may grant the role to others.
    pub admin: bool,
    /// Whether the member has the role's privileges without `SET ROLE`.
    pub inherit: bool,
    /// Whether the member may `SET ROLE` to the role.
    pub set: bool,
}

/// The roles that exist only to be granted, under PostgreSQL's ids.
pub mod predefined {
    use wakeline_types::Oid;

    pub const MONITOR: Oid = Oid(3373);
    pub const READ_ALL_SETTINGS: Oid = Oid(3374);
    pub const READ_ALL_STATS: Oid = Oid(3375);
    pub const SIGNAL_BACKEND: Oid = Oid(4200);
    pub const CHECKPOINT: Oid = Oid(4544);
    pub const DATABASE_OWNER: Oid = Oid(6171);
    pub const READ_ALL_DATA: Oid = Oid(6181);
    pub const WRITE_ALL_DATA: Oid = Oid(6182);
    pub const MAINTAIN: Oid = Oid(6337);
}

/// The built-in roles, which exist without a catalog object.
pub(crate) fn built_in() -> &'static [Arc<Role>] {
    use predefined::*;
    static ROLES: LazyLock<Vec<Arc<Role>>> = LazyLock::new(|| {
        let within = |role| Membership {
            role,
            grantor: SUPERUSER_ID,
            admin: false,
            inherit: true,
            set: true,
        };
        let member_of = vec![within(READ_ALL_SETTINGS), within(READ_ALL_STATS)];
        let roles = [
            Role::superuser(),
            Role { member_of, ..Role::new(MONITOR, "pg_monitor") },
            Role::new(READ_ALL_SETTINGS, "pg_read_all_settings"),
            Role::new(READ_ALL_STATS, "pg_read_all_stats"),
            Role::new(SIGNAL_BACKEND, "pg_signal_backend"),
            Role::new(CHECKPOINT, "pg_checkpoint"),
            Role::new(DATABASE_OWNER, "pg_database_owner"),
            Role::new(READ_ALL_DATA, "pg_read_all_data"),
            Role::new(WRITE_ALL_DATA, "pg_write_all_data"),
            Role::new(MAINTAIN, "pg_maintain"),
        ];
        roles.map(Arc::new).into()
    });
    &ROLES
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
    /// Every flag with its keyword, in the order of the columns of `pg_roles`.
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
        Role {
            id,
            name: name.to_owned(),
            flags: [RoleFlag::Inherit].into(),
            connection_limit: -1,
            verifier: None,
            valid_until: None,
            member_of: Vec::new(),
            settings: Vec::new(),
        }
    }

    pub fn has(&self, flag: RoleFlag) -> bool {
        self.flags.contains(&flag)
    }

    /// Whether the role has `flag` or is a superuser.
    pub fn is_allowed(&self, flag: RoleFlag) -> bool {
        self.has(flag) || self.has(RoleFlag::Superuser)
    }

    pub fn is_predefined(&self) -> bool {
        self.name.starts_with("pg_")
    }

    pub fn superuser() -> Role {
        let flags = RoleFlag::ALL.map(|(flag, _)| flag).into();
        Role { flags, ..Role::new(SUPERUSER_ID, SUPERUSER) }
    }
}
