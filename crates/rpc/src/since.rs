//! A stream that begins at a time. It has a temporary slot, which ends with its call.

use wakeline_decode::NATIVE_PLUGIN;
use wakeline_engine::{Connection, NewSlot};
use wakeline_proto::StartChanges;
use wakeline_types::{Error, Lsn, Result, SqlState, Timestamp};

/// Makes the slot and names it in `start`. Returns the position to stream from, which is `resume` if
/// the consumer has got that far.
pub(crate) fn prepare_slot(
    connection: &Connection,
    start: &mut StartChanges,
    since: Timestamp,
    resume: Option<Lsn>,
) -> Result<Lsn> {
    if !start.slot.is_empty() || start.snapshot || start.start != 0 {
        let message = "a stream that begins at a time takes no slot, snapshot or start position";
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
            .hint("To send an existing slot back, call wakeline_rewind_slot()."));
    }
    let backend = connection.backend();
    let name = format!("wakeline_since_{}", backend.pid);
    let temporary = NewSlot { temporary: true, ..NewSlot::local(&name, NATIVE_PLUGIN) };
    let slot = connection.create_logical_slot(temporary)?;
    let made_at = slot.logical.map_or(Lsn::ZERO, |logical| logical.confirmed_flush);
    let position = match resume {
        Some(resume) if resume > made_at && connection.engine().in_recovery() => {
            let message = format!("this standby has not reached {resume}");
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
                .hint("Try again, or try another server."));
        }
        Some(resume) => resume,
        None => connection.engine().history().position_at(since, connection.database(), backend)?,
    };
    if position < made_at {
        connection.rewind_slot(&name, position)?;
    } else {
        wakeline_decode::advance_slot(connection, &name, position)?;
    }
    start.slot = name;
    Ok(position)
}
