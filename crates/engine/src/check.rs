//! Verifies a data directory offline: all that recovery, a query or a slot's consumer would read.

use std::path::Path;

use wakeline_slots::SlotState;
use wakeline_types::{Error, Inspection, Lsn, Result, SqlState};
use wakeline_wal::{Header, LogCheck, Record, Stop};

use crate::checkpoint::Checkpoint;
use crate::control::Control;
use crate::log::decode_slot_changes;
use crate::offline::lacks_log;
use crate::role::Role;

/// What is known of a directory from outside the engine's own files.
#[derive(Clone, Copy, Debug)]
pub struct Expectations {
    pub role: Role,
    /// The log reaches at least this far, as a backup's manifest says.
    pub log_end: Lsn,
}

/// Changes nothing. An error means that the check could not be made; damage is only told.
pub fn check(
    directory: &Path,
    expected: Expectations,
    inspection: &mut dyn Inspection,
) -> Result<()> {
    // First, since its version says whether the rest can be understood.
    let control = Control::read(directory).and_then(|it| Ok((it.system, it.segment_size()?)));
    let control = inspection.attempt(control)?;
    let stored = wakeline_store::check(directory, inspection)?;
    let checkpoint = stored.checkpoint.as_deref().map(Checkpoint::decode).transpose();
    let checkpoint = inspection.attempt(checkpoint)?.flatten();
    let slots = inspection.attempt(wakeline_slots::saved_slots(directory))?.unwrap_or_default();
    let log = control.map(|(system, size)| LogCheck::open(directory, system, size, inspection));
    let Some(mut log) = log.transpose()?.flatten() else {
        inspection.remark("log: not checked, because of the damage above".into());
        return Ok(());
    };
    let expected = Expectations { log_end: expected.log_end.max(stored.high_water), ..expected };
    let (start, end) = match checkpoint {
        Some(checkpoint) => check_needed_log(&mut log, checkpoint, slots, expected, inspection),
        None => {
            let oldest = log.segments.oldest();
            let start = log.first_record_from(oldest).unwrap_or(oldest);
            (start, log.walk(start, expected.stop(), inspection, &mut |_, _, _| Ok(())))
        }
    };
    let (records, timeline) = (log.records, log.segments.timeline());
    inspection.remark(format!("log: {records} records from {start} to {end}, timeline {timeline}"));
    Ok(())
}

impl Expectations {
    fn stop(self) -> Stop {
        Stop::End { known: self.log_end, again: self.role == Role::Standby }
    }
}

/// Returns the span that it has read.
fn check_needed_log(
    log: &mut LogCheck,
    checkpoint: Checkpoint,
    mut slots: Vec<SlotState>,
    expected: Expectations,
    inspection: &mut dyn Inspection,
) -> (Lsn, Lsn) {
    let Checkpoint { mut state, anchor, .. } = checkpoint;
    let (redo, covered) = (state.restart(), state.tip());
    if wakeline_wal::anchor(&log.segments, covered.end).ok() != Some(anchor) {
        let what = "the last checkpoint is missing or damaged";
        inspection.damage(lacks_log(&log.segments, covered.end, what));
    }
    // What the failover slots need is known only at the log's end, so the older log comes second.
    let mut follow = |header: &Header, record: &Record, body: &[u8]| {
        if header.start == covered.end && !header.follows(covered.checksum) {
            return Err(Error::corrupt("it does not follow the last checkpoint"));
        }
        if *record == Record::Slots && header.start >= covered.end {
            state.change_slots(&decode_slot_changes(body)?);
        }
        Ok(())
    };
    let expected = Expectations { log_end: expected.log_end.max(covered.end), ..expected };
    let end = log.walk(redo, expected.stop(), inspection, &mut follow);

    slots.extend(state.failover_slots.into_values());
    let oldest = log.segments.oldest();
    if let Some(archived) = state.uploaded.filter(|uploaded| uploaded.to >= oldest) {
        for slot in &mut slots {
            if slot.restart_lsn.is_some_and(|restart| (archived.from..oldest).contains(&restart)) {
                inspection
                    .remark(format!("slot \"{}\" needs the archive up to {oldest}", slot.name));
                slot.restart_lsn = log.first_record_from(oldest);
            }
        }
    }
    let needs = slots.iter().filter_map(|slot| first_needed(log, slot, redo, expected, inspection));
    let start = needs.fold(redo, Lsn::min);
    log.walk(start, Stop::At(redo), inspection, &mut |_, _, _| Ok(()));
    inspection.remark(format!("slots: {}", slots.len()));
    (start, end)
}

/// The first record before `redo` that `slot` needs, of those that are there.
fn first_needed(
    log: &mut LogCheck,
    slot: &SlotState,
    redo: Lsn,
    expected: Expectations,
    inspection: &mut dyn Inspection,
) -> Option<Lsn> {
    let restart = slot.restart_lsn.filter(|restart| *restart < redo)?;
    if !log.has_file_for(restart) {
        let (name, file) = (&slot.name, log.segments.file_name(restart));
        let message = format!(
            "log file \"{}/{file}\" is missing, and slot \"{name}\" needs it from {restart}",
            wakeline_wal::DIRECTORY
        );
        // A standby may give up its copy of a slot, and the log does not record that.
        match slot.is_failover() && expected.role == Role::Standby {
            true => inspection.remark(message),
            false => inspection.damage(Error::new(SqlState::UNDEFINED_FILE, message)),
        }
    } else if slot.logical.is_some() {
        return Some(restart);
    }
    // A physical slot can stand in the middle of a record.
    log.first_record_from(restart)
}
