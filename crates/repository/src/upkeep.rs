//! The thread that takes backups and prunes the archive. It is apart from the uploader, so that a long
//! backup delays no log.

use std::sync::Arc;
use std::time::Duration;

use wakeline_archive::{Worker, unlisted_backend};
use wakeline_engine::{Engine, SyncWait};
use wakeline_types::{Backend, Lsn, Result, Timestamp, WaitEvent, world};

use crate::backups::BackupTaker;
use crate::job;
use crate::layout::{BLOCKS, BackupDescription, BackupId, BlockSize, PARTS, Piece, TAILS};
use crate::repository::Repository;
use crate::uploader::{BACKOFF, Shared, Term, report};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A shorter retention than four days gets this many backups in its span, in place of one a day.
const BACKUPS_IN_RETENTION: u32 = 4;
const LISTING_INTERVAL: Duration = Duration::from_secs(10 * 60);
const ROUND_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) fn start(
    engine: &Arc<Engine>,
    uploader: &Arc<Shared>,
    term: &Term,
    repository: &Repository,
) -> Result<Worker> {
    let backend = unlisted_backend("archive upkeep");
    let mut upkeep = Upkeep {
        engine: engine.clone(),
        backend: backend.clone(),
        uploader: uploader.clone(),
        term: term.clone(),
        repository: repository.clone(),
        backups: None,
        condemned: None,
        pruned_before: Lsn::ZERO,
    };
    // The only possible error is that the backend was terminated, which the uploader notices.
    Worker::spawn("archive upkeep", backend, move |_| drop(upkeep.run()))
}

struct Upkeep {
    engine: Arc<Engine>,
    backend: Arc<Backend>,
    uploader: Arc<Shared>,
    term: Term,
    repository: Repository,
    /// Every backup in the archive, the oldest first. It is `None` until they have been listed.
    backups: Option<Vec<BackupDescription>>,
    condemned: Option<Condemned>,
    pruned_before: Lsn,
}

/// Log that nothing needs any more. It is removed a round later, when the standbys have heard so.
#[derive(Clone, Copy)]
struct Condemned {
    before: Lsn,
    /// The end of the log that says so.
    logged_at: Lsn,
}

/// The oldest backup that must stay, if every time from `since` on is to be restorable.
fn oldest_needed(backups: &[BackupDescription], since: Timestamp) -> Option<&BackupDescription> {
    backups.iter().rfind(|backup| backup.finished <= since).or(backups.first())
}

impl Upkeep {
    fn run(&mut self) -> Result<()> {
        let engine = self.engine.clone();
        let _settings = engine.config().changed().subscribe(self.backend.latch());
        let mut backoff = BACKOFF;
        let mut listed_at = world::now();
        loop {
            let retention = engine.config().current().archive_retention;
            let backup_interval = (retention / BACKUPS_IN_RETENTION).min(DAY);
            let failure = self.round(retention, backup_interval).err();
            self.backend.check()?;
            let mut pause = backup_interval.min(ROUND_INTERVAL);
            // A failed request may have been carried out, and an operator may have removed objects.
            if failure.is_some() || world::now() >= listed_at + LISTING_INTERVAL {
                self.backups = None;
                listed_at = world::now();
            }
            match failure {
                Some(_) => pause = backoff.next_pause(pause),
                None => backoff.reset(),
            }
            let action = "take a backup or prune the archive";
            report(&mut engine.history().upload_status().upkeep_failure, failure, action);
            let event = WaitEvent::new("Activity", "ArchiverMain");
            self.backend.sleep(event, Some(world::now() + pause))?;
        }
    }

    fn round(&mut self, retention: Duration, backup_interval: Duration) -> Result<()> {
        if self.backups.is_none() {
            self.list_backups()?;
        }
        // Each is tried whatever becomes of the other: an archive that is full needs the pruning.
        let pruned = self.prune(retention);
        let backed_up = self.back_up_if_due(backup_interval);
        backed_up.and(pruned)
    }

    fn list_backups(&mut self) -> Result<()> {
        let repository = self.repository.clone();
        let list = move || repository.backups(|damage| tracing::warn!("{damage}"));
        self.backups = Some(job::run(&self.backend, list)?);
        Ok(())
    }

    fn backups_of_this_history(&self) -> Vec<BackupDescription> {
        let all = self.backups.iter().flatten().copied();
        all.filter(|backup| backup.lies_on(&self.term.history)).collect()
    }

    fn back_up_if_due(&mut self, interval: Duration) -> Result<()> {
        let history = self.engine.history();
        // A backup from before a gap in the log cannot be brought up to the present.
        let log_from = history.archived_span().start;
        let newest = self.backups_of_this_history().pop().filter(|it| it.start >= log_from);
        let announce = |backup: Option<BackupDescription>| {
            history.change_uploaded(self.term.history.timeline(), |uploaded| {
                uploaded.newest_backup = backup.map(|backup| backup.finished);
            });
        };
        announce(newest);
        let is_outdated = |backup: BackupDescription| {
            Timestamp::now().since(backup.finished) >= interval
                && history.latest_commit_time() > backup.id.began
        };
        if newest.is_none_or(is_outdated) {
            let taker = BackupTaker {
                engine: &self.engine,
                backend: &self.backend,
                repository: &self.repository,
                uploader: &self.uploader,
                history: &self.term.history,
            };
            let backup = taker.take()?;
            tracing::info!("archived a base backup, which needs the log from {}", backup.start);
            announce(Some(backup));
            self.backups.get_or_insert_default().push(backup);
        }
        Ok(())
    }

    fn prune(&mut self, retention: Duration) -> Result<()> {
        let released = self.engine.positions().released(SyncWait::QUORUM);
        if let Some(condemned) = self.condemned.filter(|it| it.logged_at <= released) {
            // A deposed primary may have finished a backup since the last listing, and that must go
            // in the same round as its log.
            self.list_backups()?;
            self.remove_before(condemned.before)?;
            self.condemned = None;
        }
        let since = Timestamp::now().back(retention);
        let backups = self.backups_of_this_history();
        let Some(oldest) = oldest_needed(&backups, since) else { return Ok(()) };
        let history = self.engine.history();
        let size = self.engine.wal().segments().size();
        // A restore brings back the slots of its backup, which need their log.
        let kept = backups.iter().filter(|backup| backup.finished >= oldest.finished);
        let for_backups = kept.map(|backup| backup.slots_from).fold(oldest.start, Lsn::min);
        let wanted = size.round_down(for_backups.min(history.need_since(since)));
        history.release_archive_before(self.term.history.timeline(), wanted);
        let before = wanted.min(history.archived_span().start);
        if before > self.pruned_before && self.condemned.is_none() {
            self.condemned = Some(Condemned { before, logged_at: self.engine.wal().tip().end });
        }
        let is_expired = |backup: &BackupDescription| {
            backup.id != oldest.id && backup.end <= oldest.end && backup.finished <= oldest.finished
        };
        let expired: Vec<_> = self.backups.iter().flatten().copied().filter(is_expired).collect();
        expired.into_iter().try_for_each(|backup| self.remove_backup(backup))
    }

    fn remove_backup(&mut self, backup: BackupDescription) -> Result<()> {
        self.term.require_archive_is_ours(&self.repository, &self.backend)?;
        let bucket = self.repository.bucket.clone();
        job::run(&self.backend, move || {
            // The description goes first, so that no restore begins on a backup that is half gone.
            bucket.remove(&[backup.id.description_name()])?;
            bucket.remove(&Vec::from_iter((0..backup.parts).map(|it| backup.id.part_name(it))))
        })?;
        self.backups.get_or_insert_default().retain(|each| each.id != backup.id);
        Ok(())
    }

    /// Removes the log of every timeline before `position`, and the parts of backups that were never
    /// finished. A recent one may be a deposed primary's that is still under way.
    fn remove_before(&mut self, position: Lsn) -> Result<()> {
        self.term.require_archive_is_ours(&self.repository, &self.backend)?;
        let repository = self.repository.clone();
        let size = BlockSize::within(self.engine.wal().segments().size());
        let described: Vec<_> = self.backups.iter().flatten().map(|backup| backup.id).collect();
        job::run(&self.backend, move || {
            let mut pieces =
                [repository.pieces(BLOCKS, size)?, repository.pieces(TAILS, size)?].concat();
            pieces.retain(|piece| piece.end <= position);
            pieces.sort_by_key(|piece| piece.end);
            let mut names: Vec<_> = pieces.into_iter().map(Piece::name).collect();
            let is_abandoned =
                |id: BackupId| !described.contains(&id) && Timestamp::now().since(id.began) > DAY;
            let parts = repository.bucket.list(PARTS)?.into_iter();
            names.extend(parts.filter(|name| BackupId::of_part(name).is_some_and(is_abandoned)));
            repository.bucket.remove(&names)
        })?;
        self.pruned_before = position;
        Ok(())
    }
}
