//! The engine's side of `archive_url`: what the archive holds, and what may leave the disk or the archive.

use std::ops::Range;

use wakeline_history::{Clock, Uploaded};
use wakeline_slots::{Audience, Invalidation, SlotStatus};
use wakeline_types::sync::MutexGuard;
use wakeline_types::{Lsn, Oid, Result, TimelineId, Timestamp};

use super::{HistoryKeeper, UploadStatus};

impl HistoryKeeper {
    /// What the archive holds, unless the primary does not archive.
    pub fn uploaded(&self) -> Option<Uploaded> {
        self.log.state().uploaded.filter(|uploaded| uploaded.is_active)
    }

    /// The log that the archive was last said to hold, even if archiving has since been turned off.
    pub fn archived_span(&self) -> Range<Lsn> {
        self.log.state().uploaded.map(Uploaded::span).unwrap_or_default()
    }

    /// How far the log is in the archive. A standby hears only of whole blocks.
    pub fn archived_end(&self) -> Option<Lsn> {
        let end = self.uploaded()?.to;
        Some(end.max(self.upload_status().archived))
    }

    pub fn upload_status(&self) -> MutexGuard<'_, UploadStatus> {
        self.upload_status.lock()
    }

    /// Logs a change in what the archive holds. It does nothing unless this node still archives as the
    /// primary of `timeline`.
    pub fn change_uploaded(&self, timeline: TimelineId, change: impl FnOnce(&mut Uploaded)) {
        let _no_pruning = self.pins.lock();
        self.log_change(timeline, change);
    }

    fn log_change(&self, timeline: TimelineId, change: impl FnOnce(&mut Uploaded)) {
        if let Some(mut appender) = self.log.appender_if_primary()
            && let Some(mut uploaded) = appender.uploaded.filter(|uploaded| uploaded.is_active)
            && self.wal.segments().timeline() == timeline
        {
            change(&mut uploaded);
            self.log_uploaded(&mut appender, uploaded);
        }
    }

    /// Where the log begins that decodes the commits from `time` on, and that the standbys' own slots need.
    pub fn need_since(&self, time: Timestamp) -> Lsn {
        let for_standbys = self.need_of_standbys();
        let state = self.log.state();
        let recent = state.history.before_time(time, Clock::Local).or(state.history.oldest());
        recent.map_or(Lsn::MAX, |entry| entry.restart).min(for_standbys)
    }

    /// Where the log begins that the standbys' own slots need. Those are known here only by the catalog
    /// that they hold.
    pub fn need_of_standbys(&self) -> Lsn {
        let any_database = Oid::default();
        let standbys = self.slots.holds(Audience::Cluster(any_database)).and(self.senders.holds());
        standbys.catalog_xmin.map_or(Lsn::MAX, |commit| {
            self.log.state().history.before_commit(commit).map_or(Lsn::ZERO, |entry| entry.restart)
        })
    }

    /// On a restored primary, logs that no log is in an archive, and invalidates the slots that lack theirs.
    pub fn forget_archive(&self) -> Result<()> {
        let oldest = self.wal.segments().oldest();
        let Some(mut appender) = self.log.appender_if_primary() else { return Ok(()) };
        let nothing = Uploaded { from: oldest, to: oldest, is_active: false, newest_backup: None };
        self.log_uploaded(&mut appender, nothing);
        drop(appender);
        let lacks_log = |slot: &SlotStatus| slot.state.restart_lsn.is_some_and(|it| it < oldest);
        self.slots.invalidate(Invalidation::WalRemoved, lacks_log)?;
        self.wal.wait_for_flush(self.wal.tip().end)
    }

    /// Lets go of the archived log before `wanted`, as far as slots allow. It may be removed once the log
    /// so far has been released, since a failover could otherwise bring back a slot that needs it.
    pub fn release_archive_before(&self, timeline: TimelineId, wanted: Lsn) {
        let pins = self.pins.lock();
        if pins.is_empty() {
            let size = self.wal.segments().size();
            self.log_change(timeline, |uploaded| {
                uploaded.from = self.slots.raise_archive_floor(wanted, |at| size.round_down(at));
            });
        }
        drop(pins);
        self.review();
    }

    pub(crate) fn note_checkpoint(&self, uploaded: Option<Uploaded>) {
        *self.checkpointed.lock() = uploaded;
    }

    /// The log that a restart would still know to be in the archive. Only that may leave the disk.
    pub(crate) fn durably_archived(&self) -> Range<Lsn> {
        let now = self.archived_span();
        let then = self.checkpointed.lock().map(Uploaded::span).unwrap_or_default();
        now.start.max(then.start)..now.end.min(then.end)
    }
}
