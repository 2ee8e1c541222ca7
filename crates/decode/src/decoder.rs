//! Reads a slot's log, a bounded step at a time.

use std::sync::Arc;

use wakeline_catalog::Catalog;
use wakeline_engine::{Connection, LogPositions, SlotUse};
use wakeline_slots::AcquiredSlot;
use wakeline_timeline::{Fork, History};
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};
use wakeline_wal::{HEADER_BYTES, Segments};

use crate::forks::{Reached, may_have_lost, require_before};
use crate::progress::Progress;
use crate::records::{Outcome, Records};
use crate::shapes::Shapes;
use crate::source::LiveLog;
use crate::{Consumer, TwoPhase, foreign_positions};

/// Some clients acknowledge, and resume from, a position one byte past what they were sent. A
/// position may be off by this much. Every record is longer, so the slack cannot hide one.
pub const SLACK_BYTES: u64 = HEADER_BYTES as u64 - 1;

/// What a slot is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Streaming from a consumer's position, which must be checked as it may be on a lost branch.
    Stream,
    Advance,
    Peek,
}

pub struct Decoder {
    slot: SlotUse,
    segments: Arc<Segments>,
    positions: Arc<LogPositions>,
    failover: bool,
    /// The slot's timeline when it was opened.
    timeline: TimelineId,
    plugin: String,
    /// The start of the next record, or of the one that is being sent.
    next: Lsn,
    confirmed: Lsn,
    /// Whether it was this consumer that made the slot decode two-phase commits.
    enabled_two_phase: bool,
    /// The log that has been read since the slot's statistics were last added to.
    unreported_bytes: u64,
    records: Records<Catalog>,
}

impl Decoder {
    /// Acquires a slot, to send the transactions that end after both `start` and the slot's
    /// confirmed position.
    pub fn open(connection: &Connection, slot: &str, start: Lsn) -> Result<Decoder> {
        Decoder::open_for(Purpose::Stream, connection, slot, start)
    }

    pub(crate) fn open_for(
        purpose: Purpose,
        connection: &Connection,
        slot: &str,
        start: Lsn,
    ) -> Result<Decoder> {
        let engine = connection.engine();
        let slot = connection.use_slot(slot, purpose != Purpose::Peek)?;
        let state = slot.slot().state()?;
        let database = connection.require_logical_decoding()?;
        let refuse =
            |message: String| Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        let (Some(logical), Some(restart), Some(catalog_xmin)) =
            (state.logical, state.restart_lsn, state.holds.catalog_xmin)
        else {
            return Err(refuse("cannot use physical replication slot for logical decoding".into()));
        };
        if logical.database != database {
            return Err(refuse(format!(
                "replication slot \"{}\" was not created in this database",
                slot.slot().name()
            )));
        }
        let history = engine.wal().segments().history();
        if purpose == Purpose::Stream {
            let reached =
                Reached { timeline: logical.timeline, confirmed: logical.confirmed_flush };
            require_before(reached.next_fork(&history), start)
                .map_err(|it| engine.positions().unless_fork_is_provisional(&history, it))?;
        }
        let end = engine.wal().tip().end;
        if !engine.in_recovery() && start > end + SLACK_BYTES {
            return Err(refuse(format!("requested starting point {start} is ahead of the end of the log at {end}"))
                .hint("The position is from another cluster, or from commits that this server does not have."));
        }
        if engine.current_catalog().relay_in(database).is_some() {
            if purpose == Purpose::Stream {
                foreign_positions::require_own(engine.wal(), &logical, restart, start)?;
            }
            if !logical.was_opened {
                slot.advance(AcquiredSlot::mark_opened)?;
            }
        }
        let start = start.max(logical.confirmed_flush).max(slot.confirmed_above());
        // Use the saved timeline if it is older. An earlier reader may have entered a timeline
        // without saving that, and this reader must then enter it again.
        let saved = slot.slot().saved_state()?.and_then(|saved| saved.logical);
        let timeline = saved.map_or(logical.timeline, |saved| saved.timeline.min(logical.timeline));
        let segments = engine.wal().segments().clone();
        let log = LiveLog {
            segments: segments.clone(),
            table_copies: engine.table_copies().clone(),
            backend: connection.backend().clone(),
        };
        let shapes = Shapes::new(engine.catalog().clone(), database);
        let progress = Progress::new(restart, catalog_xmin);
        let mut records = Records::new(Box::new(log), shapes, progress, start);
        records.two_phase_at = logical.two_phase_at;
        Ok(Decoder {
            slot,
            segments,
            positions: engine.positions().clone(),
            failover: logical.failover,
            timeline,
            plugin: logical.plugin,
            next: restart,
            confirmed: logical.confirmed_flush,
            enabled_two_phase: false,
            unreported_bytes: 0,
            records,
        })
    }

    /// The slot's plugin.
    pub fn plugin(&self) -> &str {
        &self.plugin
    }

    pub fn slot(&self) -> &AcquiredSlot {
        self.slot.slot()
    }

    pub fn slot_use(&self) -> &SlotUse {
        &self.slot
    }

    /// Also skips the transactions that end at or before `position`. Call it before the first step.
    pub fn start_after(&mut self, position: Lsn) {
        self.records.start = self.records.start.max(position);
    }

    pub fn is_failover(&self) -> bool {
        self.failover
    }

    /// The newest timeline that the slot had been streamed from when it was opened.
    pub fn first_timeline(&self) -> TimelineId {
        self.timeline
    }

    /// The first fork that may have lost commits that the consumer received, among the forks that
    /// the slot had not passed when it was opened.
    pub(crate) fn lossy_fork_ahead(&self) -> Option<Fork> {
        let history = self.segments.history();
        let reached = Reached { timeline: self.timeline, confirmed: self.confirmed };
        reached.next_lossy_fork(&history).cloned()
    }

    /// The warning for a consumer that gave no position, if a failover may have lost commits that
    /// it received. A local slot needs none, because it has sent only what is in this node's own
    /// log.
    pub fn fork_warning(&self) -> Option<Error> {
        self.lossy_fork_ahead().filter(|_| self.failover).as_ref().map(may_have_lost)
    }

    /// Records in the slot that positions on the newest timeline of `history` are about to be sent.
    /// Returns whether that change would now survive a crash or a failover.
    pub fn enter_timeline(&mut self, history: &History) -> Result<bool> {
        let state = self.slot().state()?;
        let timeline = history.timeline();
        if let Some(logical) = state.logical.filter(|logical| logical.timeline < timeline) {
            let reached = Reached { timeline: logical.timeline, confirmed: self.confirmed };
            require_before(reached.next_fork(history), self.records.start)
                .map_err(|it| self.positions.unless_fork_is_provisional(history, it))?;
            self.skip_past_forks(history)?;
        }
        self.slot().save()?;
        let saved = self.slot().saved_state()?.and_then(|saved| saved.logical);
        Ok(!self.failover || saved.is_some_and(|saved| saved.timeline >= timeline))
    }

    /// From now on, the slot takes its reader's positions to be on the newest timeline of
    /// `history`.
    pub(crate) fn skip_past_forks(&mut self, history: &History) -> Result<()> {
        let mut state = self.slot().state()?;
        if let Some(logical) = &mut state.logical {
            logical.timeline = history.timeline();
        }
        self.slot.advance(|slot| slot.catch_up_with(&state))
    }

    /// Every transaction that ends at or before this has been sent whole, or was not asked for.
    pub fn position(&self) -> Lsn {
        self.next.max(self.confirmed)
    }

    pub fn confirmed(&self) -> Lsn {
        self.confirmed
    }

    pub fn in_transaction(&self) -> bool {
        self.records.in_transaction()
    }

    /// Moves the slot to `position`, but no further than has been read. The slot is saved later.
    pub fn acknowledge(&mut self, position: Lsn) -> Result<()> {
        self.confirmed = self.confirmed.max(position.min(self.position()));
        self.release(false)
    }

    /// Like [`acknowledge`](Self::acknowledge), for a position that may lie within the next record.
    pub fn skip_to(&mut self, position: Lsn) -> Result<()> {
        self.confirmed = self.confirmed.max(position);
        self.release(false)
    }

    /// Lets the slot release log that has nothing for this database. The consumer was sent nothing
    /// for that log, so it may never acknowledge it.
    pub fn release_quiet_log(&mut self) -> Result<()> {
        let unheld = self
            .records
            .progress
            .newest()
            .restart
            .bytes_since(self.slot().state()?.restart_lsn.unwrap_or_default());
        let quiet = self.records.last_relevant_end <= self.confirmed && !self.in_transaction();
        if quiet && unheld >= self.segments.size().bytes() { self.release(true) } else { Ok(()) }
    }

    fn release(&mut self, all_read: bool) -> Result<()> {
        let transactions = std::mem::take(&mut self.records.committed_count);
        let log_bytes = std::mem::take(&mut self.unreported_bytes);
        self.slot().count_decoded(wakeline_slots::Decoded { transactions, log_bytes })?;
        let progress = &mut self.records.progress;
        let mark = if all_read { progress.newest() } else { progress.settle(self.confirmed) };
        self.slot.advance(|slot| {
            // Set this every time, because on a standby replay may have restored an older slot
            // state.
            if self.enabled_two_phase {
                slot.set_two_phase(self.records.two_phase_at)?;
            }
            slot.confirm(self.confirmed, mark.restart, mark.catalog_xmin)
        })
    }

    /// Decodes one record that ends at or before `limit`, or one chunk, stopping early if the
    /// consumer is full. Returns the bytes of log that it read, which are 0 only if there is no
    /// such record.
    pub fn step(&mut self, limit: Lsn, consumer: &mut impl Consumer) -> Result<u64> {
        self.try_step(limit, consumer).map_err(|error| self.explain(error))
    }

    /// A slot that was invalidated or has moved on no longer keeps what this reader needs. The client is
    /// then told of that, and not of the missing log or catalog.
    fn explain(&self, error: Error) -> Error {
        let restart = match self.slot().state() {
            Ok(state) => state.restart_lsn,
            Err(invalidation) => return invalidation,
        };
        // A standby's copy of a failover slot may have been behind when this reader began. Replay then
        // moves it on, and it no longer keeps the log that the reader is skipping through.
        let was_overtaken = restart > Some(self.records.progress.newest().restart);
        if error.code != SqlState::UNDEFINED_FILE || !was_overtaken {
            return error;
        }
        let message =
            format!("replication slot \"{}\" has moved on while it was read", self.slot().name());
        Error::new(SqlState::CANNOT_CONNECT_NOW, message).hint("Connect again. Nothing is lost.")
    }

    fn try_step(&mut self, limit: Lsn, consumer: &mut impl Consumer) -> Result<u64> {
        if self.records.two_phase_at.is_none() && consumer.interests().two_phase == TwoPhase::Enable
        {
            self.records.two_phase_at = Some(self.records.start);
            self.enabled_two_phase = true;
            self.release(false)?;
            self.slot().save()?;
        }
        let limit =
            if self.in_transaction() { Lsn::MAX } else { limit.min(self.slot.readable_end()) };
        if self.next >= limit {
            return Ok(0);
        }
        let header = self.records.header(self.next)?;
        if header.end() > limit {
            return Ok(0);
        }
        if let Outcome::Partly(bytes) = self.records.read(&header, consumer)? {
            return Ok(bytes);
        }
        self.next = header.end();
        self.records.progress.reach(self.next);
        self.unreported_bytes += self.next.bytes_since(header.start);
        Ok(self.next.bytes_since(header.start))
    }
}
