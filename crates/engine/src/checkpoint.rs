//! Checkpoints: fold what has committed into the base, clean up, and free old log.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use wakeline_feedback::Confirmed;
use wakeline_slots::LogHold;
use wakeline_store::{Backlog, BaseCopy, Class, DATA_FILE, Horizons, Scope, Store};
use wakeline_types::sealed::Format;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, CommitNo, Error, Lsn, Notifier, Oid, Result, WaitEvent, world};

use crate::Engine;
use crate::engine::{HaltOnPanic, halt};
use crate::holdback;
use crate::journal::Journal;
use crate::retention::Keep;
use crate::sequences::Reservation;

const FORMAT: Format = Format { kind: "checkpoint", version: 1 };

/// A checkpoint starts when any of these is reached.
const DUE: Backlog = Backlog { memory_bytes: 48 << 20, spilled_bytes: 64 << 20, layers: 12 };
/// Commits wait while any of these is, which bounds memory and the cost of a read.
const FULL: Backlog = Backlog { memory_bytes: 144 << 20, spilled_bytes: usize::MAX, layers: 48 };

fn reaches(backlog: Backlog, limit: Backlog) -> bool {
    backlog.memory_bytes >= limit.memory_bytes
        || backlog.spilled_bytes >= limit.spilled_bytes
        || backlog.layers >= limit.layers
}

/// What recovery starts from. It goes into the base with a fold's last batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub journal: Journal,
    /// See [`wakeline_wal::anchor`].
    pub anchor: u32,
    /// A lower bound, until the standbys or the upstream have been heard again.
    pub confirmed: Confirmed,
    pub next_number: u64,
    pub next_id: Oid,
    pub sequences: BTreeMap<Oid, Reservation>,
}

impl Checkpoint {
    pub fn encode(&self) -> Vec<u8> {
        FORMAT.seal(self)
    }

    pub fn of(store: &Store) -> Result<Checkpoint> {
        let missing = || Error::corrupt(format!("file \"{DATA_FILE}\" holds no checkpoint"));
        Checkpoint::decode(&store.checkpoint()?.ok_or_else(missing)?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Checkpoint> {
        FORMAT.open(bytes, DATA_FILE.as_ref())
    }
}

#[derive(Default)]
pub(crate) struct Checkpoints {
    /// Held through a fold, or one batch of clean-up. It guards the last commit folded.
    checkpointing: Mutex<CommitNo>,
    /// The last checkpoint's redo position, and the end of the log that it covers.
    redo: AtomicU64,
    end: AtomicU64,
    wanted: AtomicBool,
    full: AtomicBool,
    wake: Notifier,
    pub finished: Notifier,
}

impl Checkpoints {
    pub fn resume_from(&self, journal: &Journal) {
        self.finish(&mut self.checkpointing.lock(), journal);
    }

    fn finish(&self, folded: &mut CommitNo, journal: &Journal) {
        *folded = journal.last_commit;
        self.redo.store(journal.restart().0, Ordering::Release);
        self.end.store(journal.end.0, Ordering::Release);
    }

    pub fn redo(&self) -> Lsn {
        Lsn(self.redo.load(Ordering::Acquire))
    }

    fn end(&self) -> Lsn {
        Lsn(self.end.load(Ordering::Acquire))
    }

    pub fn request(&self) {
        if !self.wanted.swap(true, Ordering::AcqRel) {
            self.wake.notify();
        }
    }
}

/// The store for a base backup, and where its log begins.
pub struct BackupStart {
    pub redo: Lsn,
    /// Where the log that failover slots need begins: `redo`, or earlier.
    pub slots_need: Lsn,
    pub base: BaseCopy,
    /// Keeps the log from `slots_need` on. The copy needs it up to the flushed position, read afterwards.
    pub hold: LogHold,
}

impl Engine {
    /// `CHECKPOINT`, on the caller's thread. It logs no horizon, so it cancels nobody.
    pub fn checkpoint(&self, backend: &Backend) -> Result<()> {
        self.fold(backend)?;
        self.free_log(Keep::Needed)?;
        self.clean(backend, || false)
    }

    /// `VACUUM`: removes at once every dead version in `database` that nobody needs.
    pub fn vacuum(&self, database: Oid, backend: &Backend) -> Result<()> {
        self.require_primary()?;
        // Otherwise a slot that has just advanced would still hold its saved position.
        self.slots.save()?;
        self.log_horizon(database);
        self.fold(backend)?;
        self.clean(backend, || false)
    }

    pub fn start_backup(&self, backend: &std::sync::Arc<Backend>) -> Result<BackupStart> {
        let hold = self.slots.hold_log();
        self.fold(backend)?;
        let base = self.store.copy_base()?;
        let journal = Checkpoint::decode(&base.checkpoint)?.journal;
        let (redo, restarts) = (
            journal.restart(),
            journal.failover_slots.values().filter_map(|slot| slot.restart_lsn),
        );
        // A slot whose log is no longer here is lost to the copy too.
        let oldest = hold.raise(Lsn::ZERO);
        let slots_need =
            hold.raise(restarts.filter(|restart| *restart >= oldest).fold(redo, Lsn::min));
        hold.expend_with(backend);
        Ok(BackupStart { redo, slots_need, base, hold })
    }

    /// Makes everything applied so far durable in the base.
    pub(crate) fn fold(&self, backend: &Backend) -> Result<()> {
        self.fold_if(backend, |_| true).map(drop)
    }

    /// Folds unless `allowed` refuses the end of the log that it would cover. Returns whether it did.
    fn fold_if(&self, backend: &Backend, allowed: impl Fn(Lsn) -> bool) -> Result<bool> {
        let mut folded = backend.showing(WaitEvent::new("IPC", "CheckpointDone"), || {
            self.checkpoints.checkpointing.lock()
        });
        let _all_or_halt = HaltOnPanic;
        let (journal, sealed) = {
            let journal = self.lock_journal();
            if journal.end == self.checkpoints.end() {
                return Ok(true);
            }
            (journal.clone(), self.store.seal())
        };
        let end = journal.end;
        self.wal.wait_for_flush(end)?;
        if !allowed(end) {
            return Ok(false);
        }
        // Read after the cut, so these cover all before it; replay sets what came after.
        let checkpoint = Checkpoint {
            next_number: self.next_number.load(Ordering::Acquire),
            next_id: Oid(self.next_id.load(Ordering::Acquire)),
            sequences: self.sequences.reservations(),
            confirmed: self.confirmed().up_to(end),
            anchor: wakeline_wal::anchor(self.wal.segments(), end)
                .unwrap_or_else(|cause| halt(&cause)),
            journal,
        };
        let horizons = self.usable(checkpoint.journal.ledger.horizons());
        self.store
            .fold(sealed, &horizons, end, &checkpoint.encode())
            .unwrap_or_else(|cause| halt(&cause));
        self.checkpoints.finish(&mut folded, &checkpoint.journal);
        drop(folded);
        self.checkpoints.full.store(false, Ordering::Release);
        self.checkpoints.finished.notify();
        Ok(true)
    }

    /// Removes what the horizons free, a batch at a time, so that folds can come between.
    fn clean(&self, backend: &Backend, give_way: impl Fn() -> bool) -> Result<()> {
        self.clean_if(backend, |_| true, give_way).map(drop)
    }

    /// Clean-up raises the store's high-water mark as a fold does, so it can be refused likewise.
    fn clean_if(
        &self,
        backend: &Backend,
        allowed: impl Fn(Lsn) -> bool,
        give_way: impl Fn() -> bool,
    ) -> Result<bool> {
        let (logged, logged_by) = {
            let journal = self.journal.lock();
            (journal.ledger.horizons(), journal.end)
        };
        self.wal.wait_for_flush(logged_by)?;
        if !allowed(logged_by) {
            return Ok(false);
        }
        let usable = self.usable(logged);
        let catalog_horizon =
            |database| usable.get(&Scope { database, class: Class::Catalog }).copied();
        self.catalog.prune(|database| catalog_horizon(database).unwrap_or_default());
        let settled = loop {
            backend.check()?;
            let folded = self.checkpoints.checkpointing.lock();
            let horizons: Horizons =
                usable.iter().map(|(scope, horizon)| (*scope, (*horizon).min(*folded))).collect();
            if !self.store.clean_some(&horizons, logged_by).unwrap_or_else(|cause| halt(&cause)) {
                break horizons;
            }
            wakeline_types::sync::MutexGuard::unlock_fair(folded);
            if give_way() {
                return Ok(true);
            }
        };
        let latest = self.catalog.view(CommitNo::MAX, None);
        let finished = |scope: Scope, logged| {
            latest.object(scope.database).is_none() && settled.get(&scope) == Some(&logged)
        };
        self.journal.lock().ledger.forget(finished);
        Ok(true)
    }

    pub(crate) fn request_checkpoint_if_due(&self) {
        let backlog = self.store.backlog();
        if reaches(backlog, FULL) {
            self.checkpoints.full.store(true, Ordering::Release);
        }
        if self.checkpoint_is_due(backlog) {
            self.checkpoints.request();
        }
    }

    fn checkpoint_is_due(&self, backlog: Backlog) -> bool {
        let to_recover = self.applied().bytes_since(self.checkpoints.end());
        reaches(backlog, DUE) || to_recover >= self.config.current().max_wal_size / 2
    }

    /// Back-pressure, for one who is about to commit.
    pub(crate) fn wait_for_checkpointer(&self, backend: &Backend) -> Result<()> {
        if !self.checkpoints.full.load(Ordering::Acquire) {
            return Ok(());
        }
        backend.wait_for(
            WaitEvent::new("IPC", "CheckpointDone"),
            &[&self.checkpoints.finished],
            || {
                let full = reaches(self.store.backlog(), FULL);
                if full {
                    self.checkpoints.request();
                }
                Ok((!full).then_some(()))
            },
        )
    }

    /// The checkpointer's thread. An idle node finds nothing to do at its two timers.
    pub(crate) fn run_checkpointer(&self, backend: &Backend) -> Result<()> {
        let notifiers = [&self.checkpoints.wake, &self.horizon_moved, self.config.changed()];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
        let (mut last_timed, mut last_nap) = (world::now(), world::now());
        let mut cleaned_to = Horizons::new();
        // Since when a checkpoint has been waiting for a standby.
        let mut put_off: Option<Instant> = None;
        loop {
            let (settings, now) = (self.config.current(), world::now());
            let timed = now >= last_timed + settings.checkpoint_timeout;
            let napped = now >= last_nap + settings.autovacuum_naptime;
            // Requests pile up during a fold, for a backlog that it has since cleared.
            let wanted = self.checkpoints.wanted.swap(false, Ordering::AcqRel)
                && self.checkpoint_is_due(self.store.backlog());
            if (timed || napped || wanted)
                && settings.autovacuum
                && !self.in_recovery()
                && !self.siblings.may_be_reconnecting()
            {
                let untidy = self.journal.lock().ledger.untidy();
                untidy.into_iter().for_each(|database| self.log_horizon(database));
            }
            let logged = self.journal.lock().ledger.horizons();
            let usable = self.usable(logged);
            let freed = usable.iter().any(|(scope, horizon)| {
                *horizon > cleaned_to.get(scope).copied().unwrap_or_default()
            });
            if timed || wanted || freed {
                let must_fold = || {
                    self.checkpoints.wanted.load(Ordering::Acquire)
                        && self.checkpoint_is_due(self.store.backlog())
                };
                let overdue =
                    put_off.is_some_and(|since| now >= since + settings.checkpoint_timeout);
                let allowed =
                    |end| wanted || overdue || self.await_standby(end, backend, must_fold);
                // Asked before the cut too, since each cut that is given up leaves a layer behind.
                let folded = allowed(self.applied()) && self.fold_if(backend, allowed)?;
                if let Err(cause) = self.free_log(if timed { Keep::Needed } else { Keep::Recent }) {
                    tracing::warn!("could not free old log: {cause}");
                }
                if folded && self.clean_if(backend, allowed, must_fold)? {
                    (cleaned_to, put_off) = (usable, None);
                    last_timed = if timed { now } else { last_timed };
                } else {
                    put_off = put_off.or(Some(now));
                }
            } else {
                put_off = None;
            }
            last_nap = if napped { now } else { last_nap };
            let checkpoint = match put_off {
                Some(_) => world::now() + holdback::RETRY_AFTER,
                None => last_timed + settings.checkpoint_timeout,
            };
            let next = checkpoint.min(last_nap + settings.autovacuum_naptime);
            backend.sleep(WaitEvent::new("Activity", "CheckpointerMain"), Some(next))?;
        }
    }
}
