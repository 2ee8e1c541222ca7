//! Roles.

use std::sync::Arc;

use wakeline_catalog::{Role, RoleFlag};
use wakeline_value::Value::Null;

use super::{Entry, oid, row};
use crate::dictionary::Dictionary;

#[rustfmt::skip]
pub const ROLES: Entry = (
    "pg_roles",
    "rolname name, rolsuper bool, rolinherit bool, rolcreaterole bool, rolcreatedb bool,
     rolcanlogin bool, rolreplication bool, rolconnlimit int4, rolpassword text,
     rolvaliduntil timestamptz, rolbypassrls bool, rolconfig _text, oid oid",
    |context| {
        use RoleFlag::*;
        let describe = |role: Arc<Role>| {
            let has = |flag| role.flags.contains(&flag);
            row![
                role.name.as_str(), has(Superuser), has(Inherit), has(CreateRole), has(CreateDb),
                has(Login), has(Replication), i64::from(role.connection_limit), Null,
                Null, has(BypassRls), Null, oid(role.id),
            ]
        };
        Ok(Dictionary::of(context)?.roles().into_iter().map(describe).collect())
    },
);
