//! Refusing, on a relay, a starting position that a consumer has brought with it from the source.
//!
//! Such a position is a number like any other, and would silently skip whatever lies before it here.

use wakeline_slots::LogicalSlot;
use wakeline_types::{Error, Lsn, Result, SqlState};
use wakeline_wal::{Changes, Kind, Reader, Wal};

use crate::SLACK_BYTES;

/// Fails unless the slot could have given a consumer the position `start`. `restart` is the start of a
/// record at or before the slot's confirmed position.
pub(crate) fn require_own(wal: &Wal, slot: &LogicalSlot, restart: Lsn, start: Lsn) -> Result<()> {
    let is_own = match start {
        Lsn::ZERO => true,
        _ if start + SLACK_BYTES < slot.created_at => false,
        _ if start <= slot.confirmed_flush + SLACK_BYTES => true,
        _ if !slot.was_opened && slot.confirmed_flush == slot.created_at => false,
        _ => is_given_out(&mut wal.reader(), restart..wal.flushed(), start)?,
    };
    if is_own {
        return Ok(());
    }
    let message = format!("requested starting point {start} is not a position of this slot");
    Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("A position from the relay's source means nothing in the relay's log.")
        .hint("Clear the consumer's stored position, so that it starts where the slot is."))
}

/// Whether `position` is where a record or a change begins, or the byte after, which some clients ask
/// for. A position beyond `log` cannot be judged, and passes.
fn is_given_out(reader: &mut Reader, log: std::ops::Range<Lsn>, position: Lsn) -> Result<bool> {
    let is_near = |given: Lsn| position == given || position == given + 1;
    let mut next = log.start;
    while next < log.end && !is_near(next) {
        let header = reader.header(next)?;
        if position < header.end() && header.end() <= log.end {
            if !matches!(Kind::of(&header)?, Kind::Commit | Kind::Chunk) {
                return Ok(false);
            }
            let first = header.payload_start();
            let mut changes = Changes::new(first, reader.record(&header)?.1).flatten();
            return Ok(is_near(first) || changes.any(|(start, _)| is_near(start)));
        }
        next = header.end();
    }
    Ok(true)
}
