//! The thread that uploads a primary's log.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use wakeline_archive::{Worker, unlisted_backend};
use wakeline_engine::{Engine, SyncWait, UploadStatus};
use wakeline_settings::ArchiveUrl;
use wakeline_timeline::History;
use wakeline_types::{Backend, Backoff, Error, Latch, Lsn, Result, WaitEvent, world};

use crate::job::{self, Job};
use crate::layout::{BlockSize, Identity, Piece};
use crate::repository::{PieceContent, Repository, wrong_archive};
use crate::survey::{Survey, require_ours};
use crate::upkeep;

/// How long released log may wait for its block to fill. This leaves time for two more tries in a minute.
const TAIL_INTERVAL: Duration = Duration::from_secs(20);
/// The thread looks for new log this often, so that no commit has to wake it.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often a busy primary checks that the archive is still its own.
const OWNERSHIP_INTERVAL: Duration = Duration::from_secs(60);
const BLOCKS_AT_ONCE: u64 = 4;
const LONGEST_RETRY: Duration = Duration::from_secs(10);
pub(crate) const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), 2.0);
const IDLE: WaitEvent = WaitEvent::new("Activity", "ArchiverMain");

pub struct Uploader {
    worker: Worker,
    shared: Arc<Shared>,
}

/// What the uploader shares with the node and with the thread that takes backups.
#[derive(Default)]
pub(crate) struct Shared {
    is_finishing: AtomicBool,
    /// Set when the last round is over.
    finished: Latch,
    has_finished: AtomicBool,
    /// The log up to here is to be archived without waiting for its block to fill.
    urgent_to: AtomicU64,
    wake_uploader: Option<Arc<Latch>>,
}

impl Shared {
    pub fn hurry(&self, end: Lsn) {
        self.urgent_to.fetch_max(end.0, Ordering::AcqRel);
        self.wake_uploader.iter().for_each(|latch| latch.set());
    }
}

/// A stretch of time in which a node archives to one place, as the primary of one timeline.
#[derive(Clone, PartialEq)]
pub(crate) struct Term {
    pub url: ArchiveUrl,
    pub identity: Identity,
    pub history: Arc<History>,
}

impl Term {
    fn of(engine: &Engine) -> Option<Term> {
        let url = engine.config().current().archive()?;
        let segments = engine.wal().segments();
        let identity = Identity::of(segments.system(), segments.size());
        let term = Term { url, identity, history: segments.history() };
        (!engine.in_recovery()).then_some(term)
    }

    pub fn require_archive_is_ours(
        &self,
        repository: &Repository,
        backend: &Backend,
    ) -> Result<()> {
        let (repository, term) = (repository.clone(), self.clone());
        job::run(backend, move || require_ours(&repository, term.identity, &term.history))
    }
}

impl Uploader {
    /// The thread runs in every role, and sleeps unless the node is a primary with `archive_url`.
    pub fn start(engine: &Arc<Engine>) -> Result<Uploader> {
        let backend = unlisted_backend("uploader");
        let wake_uploader = Some(backend.latch().clone());
        let shared = Arc::new(Shared { wake_uploader, ..Shared::default() });
        let (engine, for_thread) = (engine.clone(), shared.clone());
        let worker = Worker::spawn("uploader", backend, move |backend| {
            // The only possible error is that the backend was terminated.
            drop(run(&engine, backend, &for_thread));
            for_thread.has_finished.store(true, Ordering::Release);
            for_thread.finished.set();
        })?;
        Ok(Uploader { worker, shared })
    }

    /// Uploads the last commits and stops the thread. It waits at most `limit` for the archive.
    pub fn finish(&self, limit: Duration) {
        let deadline = world::now() + limit;
        self.shared.is_finishing.store(true, Ordering::Release);
        self.shared.hurry(Lsn::MAX);
        while !self.shared.has_finished.load(Ordering::Acquire) && world::now() < deadline {
            self.shared.finished.wait(Some(deadline));
        }
        if !self.shared.has_finished.load(Ordering::Acquire) {
            tracing::warn!("the archive is slow, so the last log is left for the next start");
        }
        self.worker.stop();
    }
}

fn run(engine: &Arc<Engine>, backend: &Backend, shared: &Arc<Shared>) -> Result<()> {
    // A change of role counts as a change of settings.
    let _settings = engine.config().changed().subscribe(backend.latch());
    while !shared.is_finishing.load(Ordering::Acquire) {
        match Term::of(engine) {
            Some(term) => {
                let outcome = run_term(engine, backend, shared, &term);
                *engine.history().upload_status() = UploadStatus::default();
                outcome?;
            }
            None => backend.sleep(IDLE, None)?,
        }
    }
    Ok(())
}

fn run_term(
    engine: &Arc<Engine>,
    backend: &Backend,
    shared: &Arc<Shared>,
    term: &Term,
) -> Result<()> {
    let _segments = engine.positions().notifiers().segments.subscribe(backend.latch());
    let mut session = None;
    let mut backoff = BACKOFF;
    let mut retry_at = None;
    while Term::of(engine).as_ref() == Some(term) {
        let is_last_round = shared.is_finishing.load(Ordering::Acquire);
        if is_last_round || retry_at.is_none_or(|time| world::now() >= time) {
            let mut round = || match &mut session {
                Some(session) => Session::upload(session, backend),
                None => {
                    session.insert(Session::begin(engine, backend, shared, term)?).upload(backend)
                }
            };
            let failure = round().err();
            backend.check()?;
            retry_at = failure.is_some().then(|| world::now() + backoff.next_pause(LONGEST_RETRY));
            if failure.is_none() {
                backoff.reset();
            }
            // An archive that has merely been unreachable need not be listed again.
            session.take_if(|_| failure.as_ref().is_some_and(|it| !it.code.is_connection_error()));
            report(&mut engine.history().upload_status().failure, failure, "archive the log");
        }
        if is_last_round {
            break;
        }
        backend.sleep(IDLE, Some(retry_at.unwrap_or(world::now() + POLL_INTERVAL)))?;
    }
    Ok(())
}

/// Records the outcome of a try, and logs it unless it is like the last.
pub(crate) fn report(last: &mut Option<Error>, failure: Option<Error>, action: &str) {
    match (&*last, &failure) {
        (Some(last), Some(new)) if last.message == new.message => {}
        (_, Some(new)) => tracing::warn!("could not {action}, and will keep trying: {new}"),
        (Some(_), None) => tracing::info!("it is possible again to {action}"),
        (None, None) => {}
    }
    *last = failure;
}

/// The uploads to an archive that has been surveyed.
struct Session {
    engine: Arc<Engine>,
    shared: Arc<Shared>,
    term: Term,
    repository: Repository,
    size: BlockSize,
    /// The start of the first block that is not archived.
    next_block: Lsn,
    /// The end of the last block or tail that was uploaded.
    archived: Lsn,
    tails: Vec<Piece>,
    /// Since when there has been released log beyond `archived`.
    waiting_since: Option<Instant>,
    ownership_checked_at: Instant,
    upkeep: Worker,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.upkeep.stop();
    }
}

impl Session {
    fn begin(
        engine: &Arc<Engine>,
        backend: &Backend,
        shared: &Arc<Shared>,
        term: &Term,
    ) -> Result<Session> {
        let history = engine.history();
        history.review();
        let Term { url, identity, history: ours } = term.clone();
        let survey = job::run(backend, move || Survey::make(&url, identity, &ours))?;

        let _keep_log = engine.slots().hold_log();
        let segments = engine.wal().segments();
        let held = survey.confirm(history.archived_span(), segments.oldest());
        require_log_of_slots(engine, &term.url, held.start)?;
        if held.start > history.archived_span().start {
            let (url, start) = (&term.url, held.start);
            tracing::warn!(
                "the archive at {url} lacks the log before {start}, so that history is given up"
            );
        }
        history.change_uploaded(term.history.timeline(), |uploaded| {
            uploaded.newest_backup.take_if(|_| held.start > uploaded.from);
            (uploaded.from, uploaded.to) = (held.start, held.end);
        });
        history.upload_status().archived = held.end;

        let size = BlockSize::within(segments.size());
        let Survey { repository, tails, .. } = survey;
        // A new primary's first records show a restore which timeline has won.
        shared.hurry(engine.wal().flushed());
        Ok(Session {
            upkeep: upkeep::start(engine, shared, term, &repository)?,
            engine: engine.clone(),
            shared: shared.clone(),
            term: term.clone(),
            repository,
            size,
            next_block: held.end,
            archived: held.end,
            tails,
            waiting_since: None,
            ownership_checked_at: world::now(),
        })
    }

    /// How far no failover can take the log back. It is `None` once the term is over.
    fn released(&self) -> Option<Lsn> {
        let released = self.engine.positions().released(SyncWait::QUORUM);
        (Term::of(&self.engine).as_ref() == Some(&self.term)).then_some(released)
    }

    fn upload(&mut self, backend: &Backend) -> Result<()> {
        // The upkeep thread is terminated when its backup holds too much log, so it is started again.
        if self.upkeep.has_ended() {
            self.upkeep = upkeep::start(&self.engine, &self.shared, &self.term, &self.repository)?;
        }
        while let Some(released) = self.released().filter(|released| *released > self.archived) {
            let now = world::now();
            if now >= self.ownership_checked_at + OWNERSHIP_INTERVAL {
                self.term.require_archive_is_ours(&self.repository, backend)?;
                self.ownership_checked_at = now;
            }
            let timeout = self.engine.config().current().archive_timeout.unwrap_or(TAIL_INTERVAL);
            let is_overdue =
                now >= *self.waiting_since.get_or_insert(now) + timeout.min(TAIL_INTERVAL);
            let is_urgent = Lsn(self.shared.urgent_to.load(Ordering::Acquire)) > self.archived;
            match released.bytes_since(self.next_block) / self.size.bytes() {
                0 if is_overdue || is_urgent => return self.upload_tail(released, backend),
                0 => break,
                blocks => self.upload_blocks(blocks.min(BLOCKS_AT_ONCE), backend)?,
            }
        }
        Ok(())
    }

    fn start_upload(&self, end: Lsn) -> Result<(Piece, Job<()>)> {
        let piece = Piece::ending_at(end, &self.term.history, self.size);
        let log = self.engine.wal().reader().without_archive().bytes(piece.start, end)?.to_vec();
        let content = PieceContent { log, complete_to: self.next_block };
        let repository = self.repository.clone();
        Ok((piece, Job::start(move || repository.write_piece(piece, content))?))
    }

    fn upload_blocks(&mut self, count: u64, backend: &Backend) -> Result<()> {
        let ends = (1..=count).map(|number| self.next_block + number * self.size.bytes());
        let uploads = ends.map(|end| self.start_upload(end)).collect::<Result<Vec<_>>>()?;
        for (block, upload) in uploads {
            upload.wait(Some(backend))?;
            self.next_block = block.end;
        }
        let timeline = self.term.history.timeline();
        self.engine.history().change_uploaded(timeline, |uploaded| uploaded.to = self.next_block);
        self.note_archived(self.next_block, backend)
    }

    fn upload_tail(&mut self, end: Lsn, backend: &Backend) -> Result<()> {
        let (tail, upload) = self.start_upload(end)?;
        upload.wait(Some(backend))?;
        self.tails.push(tail);
        self.waiting_since = None;
        self.note_archived(end, backend)
    }

    /// Publishes the progress, and removes the tails that it has made useless.
    fn note_archived(&mut self, end: Lsn, backend: &Backend) -> Result<()> {
        self.archived = self.archived.max(end);
        self.engine.history().upload_status().archived = self.archived;
        let is_useless = |tail: &mut Piece| tail.end < end;
        let useless: Vec<_> = self.tails.extract_if(.., is_useless).map(Piece::name).collect();
        if useless.is_empty() {
            return Ok(());
        }
        let bucket = self.repository.bucket.clone();
        // A bucket may forbid removals. Pruning takes whatever is left here, and reports that.
        drop(job::run(backend, move || bucket.remove(&useless)));
        backend.check()
    }
}

/// A mistyped or changed `archive_url` must not cost a slot the log that it has in the earlier archive.
fn require_log_of_slots(engine: &Engine, url: &ArchiveUrl, held_from: Lsn) -> Result<()> {
    let needed_in_archive =
        engine.slots().readable_from()..held_from.min(engine.wal().segments().oldest());
    let is_stranded = |restart: Lsn| needed_in_archive.contains(&restart);
    let mut slots = engine.slots().list().into_iter().map(|slot| slot.state);
    let standbys_need = engine.history().need_of_standbys().max(needed_in_archive.start);
    let slot = match slots.find(|slot| slot.restart_lsn.is_some_and(is_stranded)) {
        Some(slot) => format!("slot \"{}\"", slot.name),
        None if is_stranded(standbys_need) => "a slot of a standby".to_owned(),
        None => return Ok(()),
    };
    let message = format!("the archive at {url} lacks log that {slot} needs");
    Err(wrong_archive(message)
        .hint("Correct archive_url, or copy the earlier archive there, or drop the slot."))
}
