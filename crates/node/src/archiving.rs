//! The threads and commands by which a node writes to its archive and reads from it.

use std::sync::Arc;
use std::time::Duration;

use wakeline_archive::{Archiver, Pace, Restorer, Worker, unlisted_backend};
use wakeline_engine::{Engine, Role};
use wakeline_repository::{ArchivedLog, Uploader};
use wakeline_settings::Settings;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Result, TimelineId};

use crate::directory::{DataDirectory, RECOVERY_SIGNAL, unusable};

/// How long a shutdown lets each way of archiving go on.
const LAST_ROUND: Duration = Duration::from_secs(3);

pub(crate) struct ArchiveWorkers {
    engine: Arc<Engine>,
    archiver: Option<Archiver>,
    uploader: Uploader,
    workers: Mutex<Vec<Worker>>,
    /// Runs `restore_command` for a recovery from the archive alone.
    restorer: Arc<Backend>,
    /// Held for as long as the restorer may append to the log.
    restoring: Mutex<()>,
    /// Runs the commands that a promotion needs.
    promoter: Arc<Backend>,
}

impl ArchiveWorkers {
    pub fn start(engine: &Arc<Engine>) -> Result<ArchiveWorkers> {
        ArchivedLog::install(engine);
        let archive = ArchiveWorkers {
            engine: engine.clone(),
            archiver: Archiver::start(engine)?,
            uploader: Uploader::start(engine)?,
            workers: Mutex::default(),
            restorer: unlisted_backend("startup"),
            restoring: Mutex::default(),
            promoter: unlisted_backend("promotion"),
        };
        // Clean-up starts on a primary too, since that can become a standby without a restart.
        let engine = engine.clone();
        archive.spawn("archive cleanup", move |backend| {
            drop(wakeline_archive::run_cleanup_commands(&engine, backend));
        })?;
        Ok(archive)
    }

    /// Runs `work` on a thread that [`end_recovery`](Self::end_recovery) stops.
    pub fn spawn(
        &self,
        name: &'static str,
        work: impl FnOnce(&Backend) + Send + 'static,
    ) -> Result<()> {
        let worker = Worker::spawn(name, unlisted_backend(name), work)?;
        self.workers.lock().push(worker);
        Ok(())
    }

    /// Appends the archive to the log, up to its end or the recovery target.
    pub fn restore(&self) -> Result<()> {
        let engine = &*self.engine;
        let backend = &*self.restorer;
        let _only_writer = self.restoring.lock();
        backend.check()?;
        Restorer { engine, backend, pace: Pace::WithReplay, follows_copies: true }.run()?;
        let replay = engine.replay();
        let Some(target) = replay.recovery_target().filter(|_| !replay.is_at_target()) else {
            return Ok(());
        };
        let timeline = engine.wal().segments().timeline();
        Err(unusable(format!("the archive ends before the recovery target: {target}"))
            .detail(format!("It ends at {} on timeline {timeline}.", engine.positions().replayed()))
            .hint("Check the target and recovery_target_timeline, and that the log is archived."))
    }

    /// Once this returns, [`restore`](Self::restore) appends nothing more.
    pub fn stop_restoring(&self) {
        self.restorer.terminate(Backend::administrator_command());
        drop(self.restoring.lock());
    }

    /// The newest timeline that a promotion must not choose, given one that is `known`.
    pub fn newest_taken_timeline(&self, known: TimelineId) -> Result<TimelineId> {
        wakeline_archive::newest_archived_timeline(&self.engine, &self.promoter, known)
    }

    /// Takes what the archive has beyond this log. A fault there must not prevent a failover.
    pub fn restore_before_promotion(&self, follows_copies: bool) -> Result<()> {
        let backend = &*self.promoter;
        let restorer =
            Restorer { engine: &self.engine, backend, pace: Pace::AtOnce, follows_copies };
        if let Err(cause) = restorer.run() {
            backend.check()?;
            tracing::warn!("promoting without the rest of the archive: {cause}");
        }
        Ok(())
    }

    pub fn run_recovery_end_command(&self) {
        // The call fails only when a shutdown cuts it short.
        drop(wakeline_archive::run_end_command(&self.engine, &self.promoter));
    }

    /// Stops all that reads the archive. This is the first step of a shutdown, because a promotion
    /// may be waiting for a command.
    pub fn end_recovery(&self) {
        self.promoter.terminate(Backend::administrator_command());
        self.stop_restoring();
        let workers = std::mem::take(&mut *self.workers.lock());
        workers.iter().for_each(Worker::stop);
    }

    /// Gives the archiver and the uploader their last rounds. Call it once the clients have gone.
    pub fn finish(&self) {
        self.archiver.iter().for_each(|archiver| archiver.finish(LAST_ROUND));
        self.uploader.finish(LAST_ROUND);
    }
}

/// Checks the settings of recovery, and fetches any log that the engine cannot open without.
pub(crate) fn prepare_recovery(directory: &DataDirectory, settings: &Settings) -> Result<()> {
    settings.target()?;
    let has_command = !settings.restore_command.is_empty();
    if !has_command && directory.recovers_from_archive() {
        return Err(unusable(format!("\"{RECOVERY_SIGNAL}\" needs restore_command to be set"))
            .hint("Set it to a command such as 'cp /archive/%f %p'."));
    }
    if has_command && directory.role() == Role::Standby {
        wakeline_archive::fetch_needed_log(&directory.path, settings)?;
    }
    Ok(())
}
