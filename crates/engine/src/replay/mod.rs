//! Applying the log from disk. Crash recovery does that up to the end of the log, and a standby
//! goes on doing it for ever.

mod control;
mod open_transactions;
mod target;

use std::sync::Arc;
use std::time::Duration;

use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_types::{Backend, CommitNo, Lsn, Result, Timestamp, WaitEvent, world};
use wakeline_wal::{Chunk, Kind, Reader, Record, Wal};

pub use self::control::{PauseState, Recovered, ReplayControl};
use self::open_transactions::{Committed, OpenTransactions};
use self::target::{Target, Verdict};
use crate::checkpoint_trigger::CheckpointTrigger;
use crate::log::{Contents, Log, RosterRecord, decode_slot_changes};
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::post_apply::PostApply;
use crate::sequences::Sequences;

/// The name of the replayer's thread and backend, which is that of PostgreSQL's process.
pub(crate) const REPLAYER: &str = "startup";

/// While replay is catching up, waiters hear of its progress this often, and not at each record.
const REPORT_EVERY_BYTES: u64 = 256 << 10;

/// One thread's pass through the log.
pub(crate) struct Replayer {
    config: Arc<Config>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    slots: Arc<Slots>,
    sequences: Arc<Sequences>,
    control: Arc<ReplayControl>,
    checkpoint_trigger: Arc<CheckpointTrigger>,
    post_apply: Arc<PostApply>,
    reader: Reader,
    /// The start of the next record.
    position: Lsn,
    open: OpenTransactions,
    /// This is false during crash recovery, when the saved slots are newer than the records.
    changes_slots: bool,
    /// The last commit of a former primary that is still hidden, because no majority is known to
    /// have the log up to `position`.
    hidden: Option<CommitNo>,
}

/// Why replay has stopped for now.
enum Stop {
    AtEnd,
    Paused,
    /// `recovery_min_apply_delay` holds the next commit back for this much longer.
    Delayed(Duration),
}

impl Replayer {
    /// Makes a replayer that stands at the end of the log that has been applied.
    pub fn new(
        parts: &Parts,
        sequences: Arc<Sequences>,
        control: Arc<ReplayControl>,
        checkpoint_trigger: Arc<CheckpointTrigger>,
        post_apply: Arc<PostApply>,
    ) -> Replayer {
        let (position, last_commit) = {
            let state = parts.log.state();
            (state.end, state.last_commit)
        };
        parts.positions.set_replayed(position);
        Replayer {
            config: parts.config.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            slots: parts.slots.clone(),
            sequences,
            control,
            checkpoint_trigger,
            post_apply,
            reader: parts.wal.reader(),
            position,
            open: OpenTransactions::new(parts),
            changes_slots: false,
            hidden: Some(last_commit),
        }
    }

    /// Crash recovery: replays from the last checkpoint up to `end`, with no delay.
    pub fn recover(&mut self, end: Lsn, backend: &Backend) -> Result<()> {
        self.reopen_transactions()?;
        if let Some(target) = self.control.target() {
            let is_at_target = target.is_at(&self.log.state())?;
            if is_at_target {
                self.control.stop_at_target(target, self.position)?;
            }
        }
        self.advance(end, Duration::ZERO, backend).map(drop)
    }

    /// Reads again the chunks of the transactions that were open at the checkpoint.
    fn reopen_transactions(&mut self) -> Result<()> {
        let (mut position, open) = {
            let checkpoint = self.log.state();
            (checkpoint.restart(), checkpoint.open.clone())
        };
        while position < self.position {
            let header = self.reader.header(position)?;
            if matches!(Kind::of(&header)?, Kind::Chunk | Kind::Rollback) {
                let (record, body) = self.reader.record(&header)?;
                if let Record::Chunk(Chunk { xid, .. }) | Record::Rollback { xid, .. } = record
                    && open.contains_key(&xid)
                {
                    self.open.follow(&header, &record, body)?;
                }
            }
            position = header.end();
        }
        Ok(())
    }

    /// A standby's replay thread. It applies whatever is flushed, until it is told to finish or
    /// `backend` is terminated.
    pub fn run(mut self, backend: &Backend) -> Result<()> {
        let (wal, config, control) = (self.wal.clone(), self.config.clone(), self.control.clone());
        let positions = self.positions.clone();
        let committed = &positions.notifiers().committed;
        let notifiers =
            [wal.flush_notifier(), committed, config.changed(), control.pause_changed()];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
        self.changes_slots = true;
        while !control.is_finishing() {
            let delay = config.current().recovery_min_apply_delay;
            let (event, deadline) = match self.advance(wal.flushed(), delay, backend)? {
                Stop::AtEnd => (WaitEvent::new("Activity", "RecoveryWalStream"), None),
                Stop::Paused => (WaitEvent::new("IPC", "RecoveryPause"), None),
                Stop::Delayed(left) => {
                    (WaitEvent::new("Timeout", "RecoveryApplyDelay"), Some(world::now() + left))
                }
            };
            // Look again before sleeping. A wait for the checkpointer uses the same latch, and may
            // have used up a wake-up.
            let end = wal.flushed().min(positions.may_apply_up_to());
            let may_show = self.hidden.is_some() && self.position <= end;
            let is_idle = !may_show
                && (deadline.is_some() || control.must_stand_still() || self.position >= end);
            if is_idle && !control.is_finishing() {
                backend.sleep(event, deadline)?;
            }
        }
        self.advance(wal.flushed(), Duration::ZERO, backend).map(drop)
    }

    fn advance(&mut self, end: Lsn, delay: Duration, backend: &Backend) -> Result<Stop> {
        let mut reported = self.position;
        let stop = loop {
            backend.check()?;
            // The limit is read for each record, since a list of members can bring it into force.
            let limit = self.positions.may_apply_up_to();
            if let Some(commit) = self.hidden.take_if(|_| self.position <= limit) {
                self.positions.make_visible(commit);
                self.report_progress();
            }
            if self.control.must_stand_still() {
                break Stop::Paused;
            }
            // An election may have cut the log below `end`, and `limit` may be from after that cut.
            if self.position >= end.min(limit).min(self.wal.flushed()) {
                break Stop::AtEnd;
            }
            if let Some(stop) = self.replay_next(delay, backend)? {
                break stop;
            }
            self.positions.set_replayed(self.position);
            if self.position.bytes_since(reported) >= REPORT_EVERY_BYTES {
                reported = self.position;
                self.report_progress();
            }
        };
        if self.position > reported {
            self.report_progress();
        }
        Ok(stop)
    }

    fn report_progress(&self) {
        self.positions.notifiers().replay.notify();
        self.positions.notifiers().release.notify();
    }

    /// Applies one record, unless the recovery target or `delay` holds it back.
    fn replay_next(&mut self, delay: Duration, backend: &Backend) -> Result<Option<Stop>> {
        let header = self.reader.header(self.position)?;
        let (record, body) = self.reader.record(&header)?;
        let mut stop_after = None;
        if let Some(target) = self.control.target() {
            match target.judge(&header, &record, body) {
                Verdict::Apply => {}
                Verdict::StopAfter => stop_after = Some(target),
                Verdict::StopBefore => {
                    self.control.stop_at_target(target, self.position)?;
                    return Ok(Some(Stop::Paused));
                }
            }
        }
        if let Record::Commit(commit) = &record {
            if !delay.is_zero()
                && let Some(left) = delay.checked_sub(Timestamp::now().since(commit.time))
            {
                return Ok(Some(Stop::Delayed(left)));
            }
            self.checkpoint_trigger.admit_replay(backend)?;
        }

        let committed = self.open.follow(&header, &record, body)?;
        let mut slot_changes = Vec::new();
        let contents = match record {
            Record::Slots => {
                slot_changes = decode_slot_changes(body)?;
                Contents::Slots(&slot_changes)
            }
            Record::Roster => Contents::Roster(Arc::new(RosterRecord::decode(body)?)),
            Record::Sequence { counter, reserved } => {
                // The counter moves before the log's state does. A checkpoint in between could
                // otherwise cover this record and save the old value.
                self.sequences.replay(counter, reserved, body)?;
                Contents::Nothing
            }
            _ => match &committed {
                Some(Committed::Staged(staged)) => Contents::Changes(staged),
                Some(Committed::Batch(batch)) => Contents::Rows(batch),
                None => Contents::Nothing,
            },
        };
        let post_commit =
            self.log.replay(&header, &record, contents, stop_after.map(Target::name))?;
        self.position = header.end();

        match record {
            Record::Commit(commit) => {
                self.positions.make_visible(commit.number);
                self.post_apply.after_commit(post_commit)?;
            }
            Record::Startup { .. } => self.post_apply.after_startup()?,
            Record::Horizon { .. } => self.positions.notifiers().horizon.notify(),
            Record::Uploaded(uploaded) => {
                self.slots.note_archived(uploaded.span());
                self.slots.invalidate_unreadable()?;
            }
            Record::Slots if self.changes_slots => self.slots.replay(slot_changes),
            _ => {}
        }
        if let Some(target) = stop_after {
            self.control.stop_at_target(target, self.position)?;
        }
        self.checkpoint_trigger.request_if_due();
        Ok(None)
    }
}
