//! The archiver's thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use wakeline_engine::Engine;
use wakeline_settings::{ArchiveMode, Settings};
use wakeline_timeline::{History, SegmentNo, history_file_name};
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::sync::Mutex;
use wakeline_types::{
    Backend, BackendKind, Backoff, Lsn, Result, SqlState, TimelineId, WaitEvent, world,
};

use crate::Worker;
use crate::command::ShellCommand;
use crate::fetch::{SKIPPED_TIMELINES_MAX, Source, skipped_history};
use crate::status::{self, Finished};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), 2.0);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub struct Archiver {
    worker: Worker,
    finishing: Arc<AtomicBool>,
    /// Disconnects when the thread ends.
    ended: Mutex<mpsc::Receiver<()>>,
}

impl Archiver {
    /// Starts the archiver, or returns `None` if `archive_mode` is off. The thread keeps running
    /// when the node changes role.
    pub fn start(engine: &Arc<Engine>) -> Result<Option<Archiver>> {
        if engine.config().current().archive_mode == ArchiveMode::Off {
            return Ok(None);
        }
        let registered = engine.backends().register(BackendKind::Worker("archiver"))?;
        let finishing = Arc::<AtomicBool>::default();
        let (running, ended) = mpsc::channel();
        let engine = engine.clone();
        let told_to_finish = finishing.clone();
        let worker = Worker::spawn("archiver", Arc::clone(&registered), move |backend| {
            let _while_running = (running, registered);
            // The only possible error is that the backend was terminated.
            drop(Rounds { engine: &engine, backend, logged: None }.run(&told_to_finish));
        })?;
        Ok(Some(Archiver { worker, finishing, ended: Mutex::new(ended) }))
    }

    /// Archives the last commits and stops the thread. It waits at most `limit` for the archiving.
    pub fn finish(&self, limit: Duration) {
        self.finishing.store(true, Ordering::Release);
        self.worker.wake();
        if self.ended.lock().recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("the archiver is cut short, and will go on at the next start");
        }
        self.worker.stop();
    }
}

/// The state that decides what there is to archive. A new round is needed only when it changes.
#[derive(PartialEq)]
struct ArchiveInputs {
    segment: SegmentNo,
    timeline: TimelineId,
    oldest: Lsn,
    in_recovery: bool,
    archived_upstream: Option<Lsn>,
}

struct Rounds<'a> {
    engine: &'a Engine,
    backend: &'a Backend,
    /// The last failure that was logged. A successful round clears it.
    logged: Option<String>,
}

impl Rounds<'_> {
    fn run(&mut self, finishing: &AtomicBool) -> Result<()> {
        let engine = self.engine;
        let notifiers = [
            &engine.positions().notifiers().segments,
            &engine.positions().notifiers().replay,
            engine.config().changed(),
        ];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(self.backend.latch()));
        let mut seen: Option<(ArchiveInputs, Arc<Settings>)> = None;
        let mut backoff = BACKOFF;
        let mut retry_at = None;
        let mut switched_at = world::now();
        loop {
            let settings = engine.config().current();
            let now = world::now();
            if finishing.load(Ordering::Acquire) {
                if !settings.archive_command.is_empty() {
                    self.report(engine.log().switch_segment_if_used())?;
                }
                let outcome = self.round(&settings);
                return self.report(outcome).map(drop);
            }
            let switch_at = settings.archive_timeout.map(|timeout| switched_at + timeout);
            if switch_at.is_some_and(|due| due <= now) {
                switched_at = now;
                self.report(engine.log().switch_segment_if_used())?;
                continue;
            }
            let inputs = self.inputs();
            let due = seen.as_ref().is_none_or(|(before, settings_before)| {
                !Arc::ptr_eq(settings_before, &settings)
                    || retry_at.map_or(*before != inputs, |due| due <= now)
            });
            if !due {
                let deadline = retry_at.into_iter().chain(switch_at).min();
                self.backend.sleep(WaitEvent::new("Activity", "ArchiverMain"), deadline)?;
                continue;
            }
            if seen.is_some_and(|(before, _)| before.segment != inputs.segment)
                && retry_at.is_none()
            {
                switched_at = now;
            }
            let outcome = self.round(&settings);
            seen = Some((inputs, settings));
            if self.report(outcome)? {
                backoff.reset();
                retry_at = None;
                if self.logged.take().is_some() {
                    tracing::info!("archiving works again");
                }
            } else {
                retry_at = Some(world::now() + backoff.next_pause(LONGEST_RETRY));
            }
        }
    }

    /// The end of the log that may be archived. A recovery target may still cut off log that has not
    /// been replayed, and an election may cut off log that is not committed.
    fn end(&self) -> Lsn {
        self.engine.positions().applied().min(self.engine.positions().committed())
    }

    fn inputs(&self) -> ArchiveInputs {
        let segments = self.engine.wal().segments();
        let in_recovery = self.engine.in_recovery();
        ArchiveInputs {
            segment: segments.size().segment_of(self.end()),
            timeline: segments.timeline(),
            oldest: segments.oldest(),
            in_recovery,
            archived_upstream: in_recovery
                .then(|| self.engine.archiving().archived_by_primary())
                .flatten(),
        }
    }

    /// Logs a failure, unless it repeats the previous one. Returns whether `outcome` was a success.
    fn report(&mut self, outcome: Result<()>) -> Result<bool> {
        let Err(cause) = outcome else { return Ok(true) };
        if cause.code == SqlState::ADMIN_SHUTDOWN {
            return Err(cause);
        }
        let text = cause.to_string();
        if self.logged.as_ref() != Some(&text) {
            tracing::warn!("could not archive the log, which is kept until that works: {text}");
        }
        self.logged = Some(text);
        Ok(false)
    }

    /// Archives every finished file, and lets checkpoints remove the log that the archiver no
    /// longer needs.
    fn round(&mut self, settings: &Settings) -> Result<()> {
        let engine = self.engine;
        let segments = self.engine.wal().segments();
        status::remove_stale_marks(segments)?;
        let end = self.end();
        let archived = engine.archiving().archived_by_primary();
        if !engine.archiving().is_active() {
            // A standby keeps the log that it would have to archive if it were promoted now.
            engine.archiving().release_before(archived.unwrap_or(end));
            return Ok(());
        }
        let mut files = status::unmarked(segments, engine.archiving().kept_from(), end)?;
        // Skip the files that the primary has archived. With `always`, this node has its own
        // archive and needs them all.
        if let (ArchiveMode::On, Some(archived)) = (settings.archive_mode, archived) {
            files.retain(|file| file.last >= archived);
        }
        let mut left_over = end;
        let mut outcome = Ok(());
        let reached = |left_over, rest: &[Finished]| {
            rest.iter().map(|file| file.last).fold(left_over, Lsn::min)
        };
        self.announce(reached(left_over, &files), false);
        if settings.archive_command.is_empty() {
            return Ok(());
        }
        for (index, file) in files.iter().enumerate() {
            let inherited = file.timeline < segments.timeline();
            match self.archive(file, inherited, settings) {
                Ok(()) => self.announce(reached(left_over, &files[index + 1..]), true),
                // The archive may keep refusing a file of an earlier timeline as a duplicate. That
                // must not hold up newer log.
                Err(cause) if inherited && cause.code != SqlState::ADMIN_SHUTDOWN => {
                    left_over = left_over.min(file.last);
                    outcome = outcome.and(Err(cause.hint(
                        "An earlier primary may have archived this file. \
                         With restore_command set, this node can see that.",
                    )));
                }
                Err(cause) => return Err(cause),
            }
        }
        outcome
    }

    /// Records that every file that was finished before `position` is archived, and releases that
    /// log.
    fn announce(&self, position: Lsn, file_is_new: bool) {
        if self
            .engine
            .archiving()
            .archived_by_primary()
            .is_none_or(|told| file_is_new && told < position)
        {
            self.engine.archiving().log_progress(position);
        }
        self.engine.archiving().release_before(position);
    }

    /// `restore_command` cannot list the archive, so recovery finds later timelines by trying their
    /// numbers. This archives a file every few numbers, among those that lost elections have skipped.
    fn bridge_gap_before(&self, timeline: TimelineId, settings: &Settings) -> Result<()> {
        let engine = self.engine;
        let history = engine.wal().segments().history().ancestor(timeline);
        let parent = history.and_then(|history| Some(history.forks().last()?.parent));
        let Some(parent) = parent.filter(|_| !engine.roster().members().is_empty()) else {
            return Ok(());
        };
        let path = format!("{}/{}skipped", wakeline_wal::DIRECTORY, wakeline_wal::STAGING_PREFIX);
        let numbers = (parent.0..timeline.0).step_by(SKIPPED_TIMELINES_MAX as usize + 1).skip(1);
        for skipped in numbers.map(TimelineId) {
            OsDisk.replace(&engine.directory().join(&path), skipped_history(skipped).as_bytes())?;
            let name = history_file_name(skipped);
            let values = [('p', path.as_str()), ('f', name.as_str())];
            let command = ShellCommand::new("archive_command", &settings.archive_command, &values);
            // An earlier try may have archived it. If the archive is down, the next file fails too.
            if let Err(cause) = command.succeed(engine.directory(), self.backend, "ArchiveCommand")
            {
                self.backend.check()?;
                tracing::warn!("could not archive \"{name}\", for a skipped timeline: {cause}");
            }
        }
        Ok(())
    }

    fn archive(&self, file: &Finished, inherited: bool, settings: &Settings) -> Result<()> {
        let engine = self.engine;
        let name = file.name.as_str();
        let log_directory = engine.wal().segments().directory();
        // The old primary may have archived the file and died before it could log that.
        if inherited && Source::of(engine, settings, self.backend).holds_copy_of(name)? {
            return status::mark_done(log_directory, name);
        }
        if History::timeline_of_file(name).is_some() {
            self.bridge_gap_before(file.timeline, settings)?;
        }
        let path = format!("{}/{name}", wakeline_wal::DIRECTORY);
        let values = [('p', path.as_str()), ('f', name)];
        ShellCommand::new("archive_command", &settings.archive_command, &values)
            .succeed(engine.directory(), self.backend, "ArchiveCommand")
            .and_then(|()| status::mark_done(log_directory, name))
            .inspect(|()| engine.archiving().statistics().archived.add(name))
            .inspect_err(|_| engine.archiving().statistics().failed.add(name))
    }
}
