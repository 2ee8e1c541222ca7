//! The functions that not every role may call.

use std::sync::LazyLock;

use wakeline_catalog::{RoleFlag, predefined};
use wakeline_types::{Oid, Result};

use super::SESSION_FUNCTIONS;
use crate::context::Context;

#[derive(Clone, Copy)]
pub enum Guard {
    Attribute(RoleFlag),
    Role(Oid),
}

impl Guard {
    /// The privilege that a function requires. Names are matched by pattern, so that a new function
    /// in one of these families is restricted by default.
    pub fn of(function: &str) -> Option<Guard> {
        const ADMINISTRATIVE: [&str; 10] = [
            "wakeline_drop_peer",
            "pg_reload_conf",
            "pg_promote",
            "pg_switch_wal",
            "pg_create_restore_point",
            "pg_log_standby_snapshot",
            "pg_wal_replay_",
            "pg_replication_origin_",
            "pg_show_replication_origin_",
            "pg_stat_reset",
        ];
        match function {
            _ if ADMINISTRATIVE.iter().any(|start| function.starts_with(start)) => {
                Some(Guard::Attribute(RoleFlag::Superuser))
            }
            _ if function.starts_with("pg_ls_") => Some(Guard::Role(predefined::MONITOR)),
            "pg_get_replication_slots" => None,
            _ if function.contains("_slot") || function.starts_with("wakeline_published_") => {
                Some(Guard::Attribute(RoleFlag::Replication))
            }
            _ => None,
        }
    }

    /// The guard of the session function at index `place`. Guards are cached, since a function may
    /// be called for every row.
    pub fn at(place: usize) -> Option<Guard> {
        static GUARDS: LazyLock<Vec<Option<Guard>>> = LazyLock::new(|| {
            SESSION_FUNCTIONS.all().iter().map(|each| Guard::of(each.signature.name)).collect()
        });
        GUARDS[place]
    }

    pub fn check(self, context: &Context, function: &str) -> Result<()> {
        let action = format_args!("for function {function}");
        match self {
            Guard::Attribute(flag) => context.require_attribute(flag, action),
            Guard::Role(role) => context.require_role(role, action),
        }
    }
}
