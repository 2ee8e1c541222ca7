//! Applying the log from disk: crash recovery, and a standby's endless version of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use wakeline_store::Stamp;
use wakeline_types::sync::Mutex;
use wakeline_types::{
    Backend, Error, Lsn, Notifier, Oid, Result, SqlState, Timestamp, WaitEvent, Xid, world,
};
use wakeline_wal::{Chunk, Header, Kind, Reader, Record};

use crate::journal::Journal;
use crate::slot_log::decode_slot_changes;
use crate::staged::Staged;
use crate::target::Verdict;
use crate::{Engine, RosterRecord};

pub(crate) const REPLAYER: &str = "startup";

/// While catching up, waiters hear of progress this often rather than after each record.
const REPORT_EVERY_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PauseState {
    #[default]
    Running,
    Requested,
    Paused,
}

#[derive(Default)]
pub(crate) struct ReplayControl {
    replayed: AtomicU64,
    pub progress: Notifier,
    pause: Mutex<PauseState>,
    /// Mirrors `pause != Running`, which is tested for each record.
    pausing: AtomicBool,
    pause_changed: Notifier,
    /// Tells the replayer to apply all that there is, pause and delay notwithstanding, and end.
    finishing: AtomicBool,
    /// Where this node stood when it was last promoted.
    pub at_promotion: Mutex<Option<crate::Recovered>>,
}

impl ReplayControl {
    /// Stops at a recovery target. Whoever sees `position` replayed also sees `reached`, and
    /// whoever sees that also sees the pause.
    pub fn stand_at(&self, position: Lsn, paused: bool, reached: &AtomicBool) {
        let mut state = self.pause.lock();
        reached.store(true, Ordering::Release);
        self.replayed.store(position.0, Ordering::Release);
        if paused && !self.finishing.load(Ordering::Acquire) {
            *state = PauseState::Paused;
            self.pausing.store(true, Ordering::Release);
        }
    }
}

impl Engine {
    /// The end of the last record that was applied from the log.
    pub fn replayed(&self) -> Lsn {
        Lsn(self.replay.replayed.load(Ordering::Acquire))
    }

    /// Fires after [`replayed`](Self::replayed) moves.
    pub fn replay_notifier(&self) -> &Notifier {
        &self.replay.progress
    }

    pub fn require_standby(&self) -> Result<()> {
        if !self.in_recovery() {
            return Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                "recovery is not in progress",
            )
            .hint("Recovery control functions can only be executed during recovery."));
        }
        Ok(())
    }

    /// Pauses or resumes replay. The log is still received.
    pub fn pause_replay(&self, pause: bool) -> Result<()> {
        self.require_standby()?;
        let mut state = self.replay.pause.lock();
        *state = match *state {
            _ if !pause => PauseState::Running,
            PauseState::Running => PauseState::Requested,
            pausing => pausing,
        };
        self.replay.pausing.store(pause, Ordering::Release);
        drop(state);
        self.replay.pause_changed.notify();
        Ok(())
    }

    /// Fires after replay is paused or resumed.
    pub fn pause_notifier(&self) -> &Notifier {
        &self.replay.pause_changed
    }

    pub fn pause_state(&self) -> Result<PauseState> {
        self.require_standby().map(|()| *self.replay.pause.lock())
    }

    pub(crate) fn start_replay(self: &Arc<Self>, replayer: Replayer) -> Result<()> {
        self.replay.finishing.store(false, Ordering::Release);
        self.spawn_worker(REPLAYER, |engine, backend| replayer.follow(engine, backend))
    }

    /// Returns once all that is flushed is applied, and the replayer has gone.
    pub(crate) fn finish_replay(&self) {
        self.replay.finishing.store(true, Ordering::Release);
        drop(self.pause_replay(false));
        self.join_worker(REPLAYER);
    }

    fn report_replay(&self) {
        self.replay.progress.notify();
        self.release.moved.notify();
    }

    /// Whether replay must stand still, which it then counts as doing.
    fn acknowledge_pause(&self) -> bool {
        self.replay.pausing.load(Ordering::Acquire)
            && !self.replay.finishing.load(Ordering::Acquire)
            && {
                let mut state = self.replay.pause.lock();
                if *state == PauseState::Requested {
                    *state = PauseState::Paused;
                }
                *state == PauseState::Paused
            }
    }
}

pub(crate) struct Replayer {
    reader: Reader,
    position: Lsn,
    open: HashMap<Xid, Staged>,
    /// False during recovery, when the slot file is newer than the records being replayed.
    live: bool,
}

/// Why [`Replayer::advance`] stopped.
enum Halted {
    AtEnd,
    Paused,
    Delayed(Duration),
}

impl Replayer {
    /// Rebuilds the transactions that were open at the checkpoint, and stands at its end.
    pub fn resume(engine: &Engine, checkpoint: &Journal) -> Result<Replayer> {
        let mut replayer = Replayer {
            reader: engine.wal.reader(),
            position: checkpoint.restart(),
            open: HashMap::default(),
            live: false,
        };
        while replayer.position < checkpoint.end {
            let header = replayer.reader.header(replayer.position)?;
            if matches!(Kind::of(&header)?, Kind::Chunk | Kind::Rollback)
                && let (
                    record @ (Record::Chunk(Chunk { xid, .. }) | Record::Rollback { xid, .. }),
                    body,
                ) = replayer.reader.record(&header)?
                && checkpoint.open.contains_key(&xid)
            {
                stage(engine, &mut replayer.open, &header, &record, body)?;
            }
            replayer.position = header.end();
        }
        engine.replay.replayed.store(checkpoint.end.0, Ordering::Release);
        Ok(replayer)
    }

    /// For a node that has applied its whole log itself.
    pub fn at_end(engine: &Engine, end: Lsn) -> Replayer {
        engine.replay.replayed.store(end.0, Ordering::Release);
        Replayer {
            reader: engine.wal.reader(),
            position: end,
            open: HashMap::default(),
            live: false,
        }
    }

    /// Replays to `end`, with no delay.
    pub fn recover_to(&mut self, engine: &Engine, backend: &Backend, end: Lsn) -> Result<()> {
        self.advance(engine, backend, end, Duration::ZERO).map(drop)
    }

    /// Replays whatever is flushed, until `backend` is terminated or replay is told to finish.
    pub fn follow(mut self, engine: &Engine, backend: &Backend) -> Result<()> {
        let notifiers =
            [engine.wal.flush_notifier(), engine.config.changed(), &engine.replay.pause_changed];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
        self.live = true;
        loop {
            if engine.replay.finishing.load(Ordering::Acquire) {
                return self.recover_to(engine, backend, engine.wal.flushed());
            }
            let delay = engine.config.current().recovery_min_apply_delay;
            let (event, deadline) =
                match self.advance(engine, backend, engine.wal.flushed(), delay)? {
                    Halted::AtEnd => (WaitEvent::new("Activity", "RecoveryWalStream"), None),
                    Halted::Paused => (WaitEvent::new("IPC", "RecoveryPause"), None),
                    Halted::Delayed(left) => {
                        (WaitEvent::new("Timeout", "RecoveryApplyDelay"), Some(world::now() + left))
                    }
                };
            // Waiting for the checkpointer uses the same latch, and may have taken a wake-up.
            let idle = deadline.is_some()
                || engine.acknowledge_pause()
                || engine.at_recovery_target()
                || self.position >= engine.wal.flushed();
            if idle && !engine.replay.finishing.load(Ordering::Acquire) {
                backend.sleep(event, deadline)?;
            }
        }
    }

    fn advance(
        &mut self,
        engine: &Engine,
        backend: &Backend,
        end: Lsn,
        delay: Duration,
    ) -> Result<Halted> {
        let mut reported = self.position;
        let halted = loop {
            backend.check()?;
            if engine.acknowledge_pause() || engine.at_recovery_target() {
                break Halted::Paused;
            }
            if self.position >= end {
                break Halted::AtEnd;
            }
            if let Some(left) = self.replay_next(engine, backend, delay)? {
                break Halted::Delayed(left);
            }
            engine.replay.replayed.store(self.position.0, Ordering::Release);
            if self.position.bytes_since(reported) >= REPORT_EVERY_BYTES {
                reported = self.position;
                engine.report_replay();
            }
        };
        if self.position > reported {
            engine.report_replay();
        }
        Ok(halted)
    }

    /// Applies one record, or returns how much longer `delay` holds it back.
    fn replay_next(
        &mut self,
        engine: &Engine,
        backend: &Backend,
        delay: Duration,
    ) -> Result<Option<Duration>> {
        let header = self.reader.header(self.position)?;
        let (record, body) = self.reader.record(&header)?;
        let verdict = engine.goal.judge(&header, &record, body);
        if verdict == Verdict::StopBefore {
            return engine.reach_target(self.position).map(|()| None);
        }
        if let Record::Commit(commit) = &record {
            if !delay.is_zero()
                && let Some(left) = delay.checked_sub(Timestamp::now().since(commit.time))
            {
                return Ok(Some(left));
            }
            engine.wait_for_checkpointer(backend)?;
        }
        let staged = stage(engine, &mut self.open, &header, &record, body)?;
        // Before the journal moves, or a checkpoint in between would save the old value.
        if let Record::Sequence { counter, reserved } = record {
            engine.sequences.replay(counter, reserved, body)?;
        }
        let slot_changes =
            if record == Record::Slots { decode_slot_changes(body)? } else { Vec::new() };
        let roster = (record == Record::Roster).then(|| RosterRecord::decode(body)).transpose()?;
        let mut journal = engine.journal.lock();
        let aftermath = engine.apply(&mut journal, &header, &record, staged.as_ref());
        journal.change_slots(&slot_changes);
        if let Some(roster) = roster {
            journal.roster = Some(Arc::new(roster));
        }
        if verdict == Verdict::StopAfter {
            engine.goal.note_stop(&mut journal);
        }
        drop(journal);
        self.position = header.end();
        match record {
            Record::Commit(commit) => {
                engine.visible.store(commit.number.0, Ordering::Release);
                engine.finish_commit(aftermath)?;
            }
            Record::Startup { .. } => engine.finish_startup()?,
            Record::Horizon { .. } => engine.horizon_moved.notify(),
            Record::Slots if self.live => engine.slots.replay(slot_changes),

            _ => {}
        }
        if verdict == Verdict::StopAfter {
            engine.reach_target(self.position)?;
        }
        engine.request_checkpoint_if_due();
        Ok(None)
    }
}

/// Brings the open transactions up to date with a record. Returns the one that it commits.
fn stage(
    engine: &Engine,
    open: &mut HashMap<Xid, Staged>,
    header: &Header,
    record: &Record,
    body: &[u8],
) -> Result<Option<Staged>> {
    let add_changes = |staged: &mut Staged, database: Oid| {
        staged.replay(engine, database, header.payload_start(), body)
    };
    match *record {
        Record::Chunk(Chunk { database, xid, .. }) => {
            add_changes(open.entry(xid).or_default(), database)?
        }
        Record::Commit(ref commit) => {
            let mut staged = match open.remove(&commit.xid) {
                Some(staged) => staged,
                None if commit.chunks.is_empty() => Staged::default(),
                // It was prepared before a start-up or a change of role.
                None if engine.journal.lock().prepared.contains_key(&commit.xid) => {
                    Staged::from_chunks(engine, commit.database, &commit.chunks)?
                }
                None => {
                    let message =
                        format!("the commit at {} lacks its earlier changes", header.start);
                    return Err(Error::corrupt(message));
                }
            };
            add_changes(&mut staged, commit.database)?;
            return Ok(Some(staged));
        }
        Record::Rollback { xid, from, .. } => {
            open.entry(xid).or_default().undo(Stamp(from.0), Stamp(header.start.0))
        }
        Record::Abort { xid } | Record::RollbackPrepared { xid, .. } => drop(open.remove(&xid)),
        Record::Startup { .. } => open.clear(),
        Record::Horizon { .. }
        | Record::Sequence { .. }
        | Record::Padding
        | Record::Prepare(_)
        | Record::Message { .. }
        | Record::RestorePoint
        | Record::Archived { .. }
        | Record::Slots
        | Record::Roster
        | Record::Guards { .. } => {}
    }
    Ok(None)
}
