//! The two roles as types, and the changes between them, which need no restart.
//!
//! An engine has exactly one [`Primary`] or one [`Standby`] value, and a change consumes it. A
//! change cannot fail half way: it completes, or the process stops and recovery settles the role.

use std::sync::Arc;
use std::time::Duration;

use wakeline_peers::ElectionCause;
use wakeline_settings::WalLevel;
use wakeline_timeline::ForkKind;
use wakeline_types::{Lsn, Result, TimelineId, random_u64, world};
use wakeline_wal::Record;

use crate::engine::Engine;
use crate::halt::halt;
use crate::log::FailoverSlotLog;
use crate::replay::{REPLAYER, Replayer};
use crate::role::Phase;

/// An engine that takes writes.
pub struct Primary(Arc<Engine>);

/// An engine that replays whatever is appended to its log from outside.
pub struct Standby(Arc<Engine>);

/// An engine that has started, in whichever role.
pub enum Running {
    Primary(Primary),
    Standby(Standby),
}

/// The new timeline that a promotion begins.
#[derive(Clone, Copy, Debug)]
pub struct Promotion {
    /// A random number that makes this promotion's history unlike any other's.
    pub id: u64,
    pub kind: ForkKind,
    /// The newest timeline that is known to be taken, here or elsewhere.
    pub newest_known: TimelineId,
}

impl Running {
    pub fn engine(&self) -> &Arc<Engine> {
        let (Running::Primary(Primary(engine)) | Running::Standby(Standby(engine))) = self;
        engine
    }
}

impl Standby {
    /// `replayer` goes on from where it stands.
    pub(crate) fn begin(engine: Arc<Engine>, replayer: Replayer) -> Result<Standby> {
        announce_role(&engine);
        engine.replay().begin();
        engine.workers.spawn(REPLAYER, |backend| replayer.run(backend))?;
        Ok(Standby(engine))
    }

    /// Replays all that has been received, forks a new timeline there, and takes writes. Nothing
    /// may be appending to the log. `on_fork` runs once no crash can undo the promotion.
    pub fn promote(self, promotion: Promotion, on_fork: impl FnOnce() -> Result<()>) -> Primary {
        let Standby(engine) = &self;
        let _changing = engine.role().hold();
        let promote = || {
            // A node of a group gets here only by force or as a copy, with no majority to ask.
            let is_forced_out = promotion.kind != ForkKind::Copy
                && engine.roster().newest()?.is_some_and(|it| !it.roster.members.is_empty());
            engine.positions().assume_committed(engine.wal().tip().end);
            self.finish_replay()?;
            self.note_promotion();
            fork(engine, promotion)?;
            on_fork()?;
            if is_forced_out {
                engine.roster().note_election(ElectionCause::Forced);
            }
            Primary::begin(engine.clone())
        };
        promote().unwrap_or_else(|cause| halt(&cause))
    }

    /// For the winner of an election: forks the log onto `timeline`, appends a first record, and
    /// begins to count what the members confirm. Returns the end of that record. Nothing may be
    /// appending to the log.
    ///
    /// The engine is still a standby, and replays the inherited log only when a majority has that
    /// record. So a winner that is deposed before then has nothing to undo.
    pub fn lead(&self, timeline: TimelineId) -> Result<Lsn> {
        let Standby(engine) = self;
        let wal = engine.wal();
        wal.wait_for_flush(wal.tip().end)?;
        engine.roster().begin_leading()?;
        let reason = ForkKind::Lossless.reason(random_u64());
        let history = wal.segments().history().forked(timeline, wal.tip().end, reason);
        engine.replay().follow_timeline(history)?;
        let first_record = wal.append(&Record::Padding).end();
        wal.wait_for_flush(first_record)?;
        engine.positions().start_leading(first_record);
        engine.sync_rep().review_standbys();
        Ok(first_record)
    }

    /// Takes writes, once a majority has the first record that [`lead`](Self::lead) appended.
    pub fn take_office(self, cause: ElectionCause) -> Primary {
        let Standby(engine) = &self;
        let _changing = engine.role().hold();
        let committed = engine.positions().confirmed().by_majority;
        assert!(committed >= engine.wal().tip().end, "a leader writes only once it is confirmed");
        let begin = || {
            self.finish_replay()?;
            let replayed = engine.log().state().end;
            assert_eq!(replayed, engine.wal().tip().end, "a leader has replayed all its log");
            self.note_promotion();
            engine.roster().note_election(cause);
            Primary::begin(engine.clone())
        };
        begin().unwrap_or_else(|cause| halt(&cause))
    }

    fn note_promotion(&self) {
        let Standby(engine) = self;
        engine.replay().note_promotion();
        let end = engine.log().state().end;
        engine.retention().note_promotion(end);
    }

    /// Undoes [`Primary::demote`], on the same timeline. No other node may have been promoted.
    pub fn resume_writing(self) -> Primary {
        let Standby(engine) = &self;
        let _changing = engine.role().hold();
        let resumed = self.finish_replay().and_then(|()| Primary::begin(engine.clone()));
        resumed.unwrap_or_else(|cause| halt(&cause))
    }

    /// Returns once the whole log is flushed and applied, and the replayer has gone.
    fn finish_replay(&self) -> Result<()> {
        let Standby(engine) = self;
        engine.wal().wait_for_flush(engine.wal().tip().end)?;
        engine.replay().finish();
        engine.workers.join(REPLAYER);
        Ok(())
    }
}

impl Primary {
    /// Ends recovery, in an engine that has applied its whole log and has no replayer.
    pub(crate) fn begin(engine: Arc<Engine>) -> Result<Primary> {
        engine.early_standbys().clear(engine.wal());
        let log = engine.log();
        drop(log.enter_phase(Phase::Promoting));
        let permit = engine.role().early_permit();
        let logical = engine.config().current().wal_level == WalLevel::Logical;

        let mut appender = log.appender(permit)?;
        appender.append(&Record::Startup { id: random_u64(), logical });
        engine.sync_rep().log_settings(&mut appender);
        engine.archiving().log_if_switched_off(&mut appender);
        engine.replay().end_recovery();
        drop(appender);
        // These records are flushed before any commit, so that no standby can miss a `wal_level`.
        engine.wal().wait_for_flush(engine.wal().tip().end)?;

        let slot_log = FailoverSlotLog { log: log.clone(), permit };
        engine.slots().keep_failover_slots_in(Some(Arc::new(slot_log)));
        engine.post_apply.after_startup()?;
        engine.transactions().restore_prepared()?;

        drop(log.enter_phase(Phase::Primary));
        announce_role(&engine);
        // A reload may have come since the settings were logged.
        engine.sync_rep().apply_settings();
        engine.history().review();
        Ok(Primary(engine))
    }

    /// Makes this primary the leader of a group in which it has the only vote.
    pub fn lead_alone(&self) -> Result<()> {
        let Primary(engine) = self;
        engine.roster().begin_leading()?;
        engine.positions().start_leading(engine.wal().flushed());
        Ok(())
    }

    /// Stops taking writes. Open transactions can no longer write or commit. Commits that wait for
    /// a synchronous standby get `grace` more, and their clients are then told that it is unknown
    /// whether they will last.
    pub fn demote(self, grace: Duration) -> Standby {
        let Primary(engine) = &self;
        let _changing = engine.role().hold();
        if let Err(cause) = engine.slots().save_exactly() {
            tracing::warn!("could not save the replication slots: {cause}");
        }
        engine.slots().keep_failover_slots_in(None);
        let (end, last_commit) = {
            let state = engine.log().enter_phase(Phase::Demoting);
            (state.end, state.last_commit)
        };
        engine.transactions().release_prepared();
        engine.wal().wait_for_flush(end).unwrap_or_else(|cause| halt(&cause));
        engine.early_standbys().clear(engine.wal());
        engine.commits().drain(world::now() + grace);
        engine.positions().stop_leading();

        // A standby shows every commit in its log. In a group, the replayer does that when it learns
        // that a majority has them.
        if engine.positions().may_apply_up_to() >= end {
            engine.positions().make_visible(last_commit);
        }
        let replayer = engine.replayer();
        drop(engine.log().enter_phase(Phase::Standby));
        Standby::begin(engine.clone(), replayer).unwrap_or_else(|cause| halt(&cause))
    }
}

/// Begins a new timeline at the end of the log that has been applied.
pub(crate) fn fork(engine: &Engine, promotion: Promotion) -> Result<()> {
    let tip = engine.log().state().tip();
    let ours = engine.wal().segments().history();
    let timeline = TimelineId(ours.timeline().max(promotion.newest_known).0 + 1);
    // A recovery target can lie before a fork that the log has already followed.
    let parent = ours.ancestor(ours.timeline_at(tip.end));
    let reason = promotion.kind.reason(promotion.id);
    let history = parent.as_ref().unwrap_or(&ours).forked(timeline, tip.end, reason);
    engine.positions().fork_at(tip.end);
    engine.wal().fork(history, tip)
}

/// Wakes every thread whose wait depends on the role.
fn announce_role(engine: &Engine) {
    let in_hot_standby = if engine.in_recovery() { "on" } else { "off" };
    engine.config().set_internal("in_hot_standby", in_hot_standby);
    engine.horizons().reservations_changed().notify();
    engine.positions().notifiers().replay.notify();
    engine.positions().notifiers().release.notify();
    engine.config().changed().notify();
}
