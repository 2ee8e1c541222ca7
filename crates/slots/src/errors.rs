//! Slot errors. Clients match on their codes and messages.

use wakeline_types::{Error, Pid, SqlState};

use crate::{Invalidation, SlotName};

pub(crate) fn missing(name: &str) -> Error {
    Error::new(SqlState::UNDEFINED_OBJECT, format!("replication slot \"{name}\" does not exist"))
}

pub(crate) fn duplicate(name: &SlotName) -> Error {
    Error::new(SqlState::DUPLICATE_OBJECT, format!("replication slot \"{name}\" already exists"))
}

pub(crate) fn in_use(name: &SlotName, by: Pid) -> Error {
    Error::new(
        SqlState::OBJECT_IN_USE,
        format!("replication slot \"{name}\" is active for PID {by}"),
    )
}

pub(crate) fn too_many() -> Error {
    Error::new(SqlState::CONFIGURATION_LIMIT_EXCEEDED, "all replication slots are in use")
        .hint("Free one or increase \"max_replication_slots\".")
}

/// The error for an invalidated slot. Its code is not 40001, which would invite a retry, because
/// the loss is permanent.
pub(crate) fn invalid(name: &SlotName, reason: Invalidation) -> Error {
    let message = format!("can no longer access replication slot \"{name}\"");
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail(format!(
            "This replication slot has been invalidated due to \"{}\".",
            reason.as_str()
        ))
        .hint("Trying again cannot help. Drop the slot, create it again, and copy the data anew.")
}

/// The error for a reader that was still running when its slot was rewound. It may connect again.
pub fn rewound(name: &str) -> Error {
    Error::new(SqlState::ADMIN_SHUTDOWN, format!("replication slot \"{name}\" has been rewound"))
        .hint("Connect again.")
}

pub(crate) fn rewound_too_far(name: &SlotName) -> Error {
    let message =
        format!("cannot rewind replication slot \"{name}\": its log has just been removed");
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .hint("The view wakeline_history says how far back a slot can go.")
}

pub(crate) fn displaced(name: &SlotName) -> Error {
    let message =
        format!("replication slot \"{name}\" was dropped, as a failover slot has taken its name");
    Error::new(SqlState::DUPLICATE_OBJECT, message)
        .hint("Give local slots names that the primary does not use.")
}

pub(crate) fn backup_too_slow() -> Error {
    Error::new(
        SqlState::CONFIGURATION_LIMIT_EXCEEDED,
        "the base backup was ended, as it held too much log",
    )
    .hint("Take it faster, raise max_slot_wal_keep_size, or free some disk space.")
}
