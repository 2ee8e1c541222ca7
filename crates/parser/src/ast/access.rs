//! The statements about roles, ownership and privileges.

use wakeline_catalog::{Privileges, RoleFlag, Securable};

use super::{QualifiedName, SettingValue};

#[derive(Clone, Debug)]
pub enum RoleName {
    /// Where privileges are granted, `public` stands for everyone.
    Named(String),
    CurrentUser,
    SessionUser,
}

#[derive(Debug)]
pub enum RoleStatement {
    Create {
        name: String,
        options: Vec<RoleOption>,
    },
    Alter {
        name: RoleName,
        new_name: Option<String>,
        options: Vec<RoleOption>,
    },
    /// `ALTER ROLE ... SET`, or `RESET` if `values` is empty. `setting` is `None` for `RESET ALL`.
    Configure {
        name: RoleName,
        setting: Option<String>,
        values: Vec<SettingValue>,
    },
    Drop {
        names: Vec<RoleName>,
        if_exists: bool,
    },
    Membership(MembershipChange),
    Privileges {
        objects: Objects,
        change: PrivilegeChange,
    },
    /// `ALTER DEFAULT PRIVILEGES`. Empty `owners` means the current user, and empty `schemas` means
    /// every schema.
    DefaultPrivileges {
        owners: Vec<RoleName>,
        schemas: Vec<String>,
        kind: Securable,
        change: PrivilegeChange,
    },
    ReassignOwned {
        owners: Vec<RoleName>,
        new_owner: RoleName,
    },
    DropOwned {
        owners: Vec<RoleName>,
        cascade: bool,
    },
}

#[derive(Debug)]
pub enum RoleOption {
    Flag(RoleFlag, bool),
    ConnectionLimit(i32),
    Password(Option<String>),
    ValidUntil(String),
    InRoles(Vec<RoleName>),
    Members(Vec<RoleName>),
    Admins(Vec<RoleName>),
}

#[derive(Debug, Default)]
pub struct MembershipChange {
    pub revoke: bool,
    pub roles: Vec<RoleName>,
    pub members: Vec<RoleName>,
    /// A `REVOKE` that names an option turns it off, and leaves the membership.
    pub admin: Option<bool>,
    pub inherit: Option<bool>,
    pub set: Option<bool>,
    pub cascade: bool,
}

#[derive(Debug)]
pub struct PrivilegeChange {
    pub revoke: bool,
    /// `None` for `ALL`.
    pub privileges: Option<Privileges>,
    pub grantees: Vec<RoleName>,
    /// `WITH GRANT OPTION`, or `GRANT OPTION FOR`.
    pub grant_option: bool,
    pub cascade: bool,
}

#[derive(Debug)]
pub enum Objects {
    /// Tables or sequences. As in PostgreSQL, `ON TABLE` also accepts a sequence.
    Relations(Securable, Vec<QualifiedName>),
    AllInSchemas(Securable, Vec<String>),
    Schemas(Vec<String>),
    Databases(Vec<String>),
}
