//! The archive's part in a node's life: its threads, and how a recovery from it ends.

use std::sync::Arc;
use std::time::Duration;

use wakeline_archive::{Archiver, Pace, Restorer, Worker, unlisted_backend};
use wakeline_engine::{Engine, PauseState, Role};
use wakeline_rpc::PromotionKind;
use wakeline_settings::{Settings, TargetAction};
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Error, Result, SqlState, TimelineId, WaitEvent};

use crate::directory::{DataDirectory, RECOVERY_SIGNAL, STANDBY_SIGNAL, unusable};
use crate::node::Node;
use crate::signals::Request;

/// How long a shutdown lets the archiver go on.
const LAST_ROUND: Duration = Duration::from_secs(3);

pub(crate) struct Archiving {
    archiver: Option<Archiver>,
    workers: Mutex<Vec<Worker>>,
    /// Restores for `recovery.signal`, and holds the lock while it may append to the log.
    restorer: Arc<Backend>,
    restoring: Mutex<()>,
    /// Runs the commands of a promotion.
    promoter: Arc<Backend>,
    failure: Mutex<Option<Error>>,
}

impl Archiving {
    pub fn start(engine: &Arc<Engine>) -> Result<Archiving> {
        Ok(Archiving {
            archiver: Archiver::start(engine)?,
            workers: Mutex::default(),
            restorer: unlisted_backend("startup"),
            restoring: Mutex::default(),
            promoter: unlisted_backend("promotion"),
            failure: Mutex::default(),
        })
    }

    /// Once this returns, the recovery of `recovery.signal` appends nothing more.
    pub fn stop_restoring(&self) {
        self.restorer.terminate(Backend::administrator_command());
        drop(self.restoring.lock());
    }

    /// The first step of a shutdown, since a promotion may be waiting for a command.
    pub fn end_recovery(&self) {
        self.promoter.terminate(Backend::administrator_command());
        self.stop_restoring();
        let workers = std::mem::take(&mut *self.workers.lock());
        workers.iter().for_each(Worker::stop);
    }

    /// Call it once the clients have gone.
    pub fn finish(&self) {
        self.archiver.iter().for_each(|archiver| archiver.finish(LAST_ROUND));
    }

    /// An error if recovery has stopped the node.
    pub fn outcome(&self) -> Result<()> {
        self.failure.lock().take().map_or(Ok(()), Err)
    }
}

impl DataDirectory {
    /// Whether recovery reads the archive alone, and ends where that does.
    pub fn recovers_from_archive(&self) -> bool {
        self.has(RECOVERY_SIGNAL) && !self.has(STANDBY_SIGNAL)
    }

    /// Checks the settings of recovery, and fetches any log that the engine cannot open without.
    pub fn prepare_recovery(&self, settings: &Settings, role: Role) -> Result<()> {
        settings.target()?;
        match settings.restore_command.is_empty() {
            true if self.recovers_from_archive() => {
                Err(unusable(format!("\"{RECOVERY_SIGNAL}\" needs restore_command to be set"))
                    .hint("Set it to a command such as 'cp /archive/%f %p'."))
            }
            false if role == Role::Standby => {
                wakeline_archive::fetch_needed_log(&self.path, settings)
            }
            _ => Ok(()),
        }
    }
}

impl Node {
    /// Starts the source of a recovering node's log, and what waits for the end of its recovery.
    pub fn start_recovery(self: &Arc<Self>) -> Result<()> {
        let from_archive = self.directory.recovers_from_archive();
        if !from_archive {
            self.start_receiver()?;
        }
        if !from_archive && self.engine.recovery_target().is_none() {
            return Ok(());
        }
        let node = self.clone();
        self.spawn_worker("recovery", move |backend| {
            let restored = if from_archive { node.restore_archive() } else { Ok(()) };
            let ended = restored.and_then(|()| node.conclude_recovery(backend));
            // Somebody else has stopped or promoted the node.
            let overtaken = |cause: &Error| {
                [SqlState::ADMIN_SHUTDOWN, SqlState::CANNOT_CONNECT_NOW].contains(&cause.code)
                    || !node.engine.in_recovery()
            };
            if let Some(cause) = ended.err().filter(|cause| !overtaken(cause)) {
                *node.archiving.failure.lock() = Some(cause);
                node.requests.send(Request::Stop);
            }
        })
    }

    /// On a primary too, which can become a standby without a restart.
    pub fn start_archive_cleanup(&self) -> Result<()> {
        let engine = self.engine.clone();
        self.spawn_worker("archive cleanup", move |backend| {
            drop(wakeline_archive::run_cleanup_commands(&engine, backend));
        })
    }

    fn spawn_worker(
        &self,
        name: &'static str,
        work: impl FnOnce(&Backend) + Send + 'static,
    ) -> Result<()> {
        let worker = Worker::spawn(name, unlisted_backend(name), work)?;
        self.archiving.workers.lock().push(worker);
        Ok(())
    }

    fn restore_archive(&self) -> Result<()> {
        let (engine, backend) = (&*self.engine, &*self.archiving.restorer);
        let _only_writer = self.archiving.restoring.lock();
        backend.check()?;
        Restorer { engine, backend, pace: Pace::WithReplay, follows_copies: true }.run()?;
        let Some(target) = engine.recovery_target().filter(|_| !engine.at_recovery_target()) else {
            return Ok(());
        };
        let timeline = engine.wal().segments().timeline();
        Err(unusable(format!("the archive ends before the recovery target: {target}"))
            .detail(format!("It ends at {} on timeline {timeline}.", engine.replayed()))
            .hint("Check the target and recovery_target_timeline, and that the log is archived."))
    }

    /// Waits for the target, if there is one, and does what is to be done there.
    fn conclude_recovery(self: &Arc<Self>, backend: &Backend) -> Result<()> {
        let engine = &self.engine;
        if engine.recovery_target().is_some() {
            let notifiers = [engine.replay_notifier(), engine.pause_notifier()];
            let wait_until = |ready: &dyn Fn() -> Result<bool>| {
                let event = WaitEvent::new("IPC", "RecoveryPause");
                backend.wait_for(event, &notifiers, || Ok(ready()?.then_some(())))
            };
            wait_until(&|| engine.require_standby().map(|()| engine.at_recovery_target()))?;
            match engine.config().current().recovery_target_action {
                TargetAction::Promote => {}
                TargetAction::Pause => {
                    tracing::info!("paused at the target; pg_wal_replay_resume() ends recovery");
                    wait_until(&|| Ok(engine.pause_state()? == PauseState::Running))?;
                }
                TargetAction::Shutdown => {
                    self.requests.send(Request::Stop);
                    return Ok(());
                }
            }
        }
        self.promote_as(PromotionKind::Detached).map(drop)
    }

    /// The newest timeline that a promotion must not choose, given one that is `known`.
    pub fn newest_taken_timeline(&self, known: TimelineId) -> Result<TimelineId> {
        wakeline_archive::newest_archived_timeline(&self.engine, &self.archiving.promoter, known)
    }

    /// Takes what the archive has beyond this log. A fault there must not prevent a failover.
    pub fn restore_before_promotion(&self) -> Result<()> {
        let (engine, backend) = (&*self.engine, &*self.archiving.promoter);
        let follows_copies = self.peers.is_restoring();
        let restorer = Restorer { engine, backend, pace: Pace::AtOnce, follows_copies };
        if let Err(cause) = restorer.run() {
            backend.check()?;
            tracing::warn!("promoting without the rest of the archive: {cause}");
        }
        Ok(())
    }

    pub fn run_recovery_end_command(&self) {
        // It fails only when a shutdown cuts it short.
        drop(wakeline_archive::run_end_command(&self.engine, &self.archiving.promoter));
    }
}
