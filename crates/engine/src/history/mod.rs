//! Keeping history. A primary logs how much every node is to keep, by the rule of
//! [`Index`](wakeline_history::Index), and this module gathers that rule's inputs.

pub(crate) mod lookup;
mod uploads;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use wakeline_feedback::{Holds, Senders};
use wakeline_history::{Uploaded, Wanted};
use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_types::sync::{LockRank, Mutex, RankedMutex};
use wakeline_types::{CommitNo, Error, Lsn, Timestamp};
use wakeline_wal::{Record, Wal};

use crate::log::{Appender, Log};
use crate::parts::Parts;

/// What `history_retention = -1` means on a relay.
const RELAY_RETENTION: Duration = Duration::from_secs(24 * 60 * 60);

/// What this node's own archiving has come to, since it began to archive as a primary.
#[derive(Clone, Debug, Default)]
pub struct UploadStatus {
    /// The end of the archived log, with the last part of a block.
    pub archived: Lsn,
    /// Why log cannot be archived, while that lasts.
    pub failure: Option<Error>,
    /// Why a backup cannot be taken or the archive cannot be pruned, while that lasts.
    pub upkeep_failure: Option<Error>,
}

pub struct HistoryKeeper {
    config: Arc<Config>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
    /// The catalog that each rewind under way needs. The lock is held from deciding what history to let
    /// go of until that is in the log.
    pins: RankedMutex<Vec<CommitNo>>,
    /// A nearly full disk has made this node give up the log before this position.
    given_up_before: AtomicU64,
    /// What the last checkpoint says of the archive. A restart knows no more than that for sure.
    checkpointed: Mutex<Option<Uploaded>>,
    upload_status: Mutex<UploadStatus>,
}

/// Keeps a primary from letting go of any history, and adds to a standby's feedback, while a slot is
/// being rewound.
pub(crate) struct Pin<'a> {
    keeper: &'a HistoryKeeper,
    catalog_xmin: CommitNo,
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        let mut pins = self.keeper.pins.lock();
        if let Some(place) = pins.iter().position(|pin| *pin == self.catalog_xmin) {
            pins.swap_remove(place);
        }
    }
}

impl HistoryKeeper {
    /// The log must still be at the last checkpoint.
    pub(crate) fn new(parts: &Parts) -> HistoryKeeper {
        let uploaded = parts.log.state().uploaded;
        parts.slots.note_archived(uploaded.map(Uploaded::span).unwrap_or_default());
        HistoryKeeper {
            config: parts.config.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
            pins: RankedMutex::new(LockRank::HistoryPins, Vec::new()),
            given_up_before: 0.into(),
            checkpointed: Mutex::new(uploaded),
            upload_status: Mutex::default(),
        }
    }

    /// On a primary, logs any change in whether it archives, and in how much history is kept.
    pub fn review(&self) {
        let settings = self.config.current();
        let oldest = self.wal.segments().oldest();
        let pins = self.pins.lock();
        let Some(mut appender) = self.log.appender_if_primary() else { return };
        let archives = !settings.archive_url.is_empty();
        if let Some(uploaded) = Uploaded::switched(appender.uploaded, archives, oldest) {
            self.log_uploaded(&mut appender, uploaded);
        }
        if !pins.is_empty() || !appender.logical {
            return;
        }
        let by_default = if appender.relays.is_empty() { Duration::ZERO } else { RELAY_RETENTION };
        let retention = settings.history_retention.unwrap_or(by_default);
        let wanted = Wanted {
            since: (!retention.is_zero()).then(|| Timestamp::now().back(retention)),
            archived_from: appender.uploaded.filter(|it| it.is_active).map(|it| it.from),
        };
        let present = appender.entry_at(appender.end);
        let kept = appender.history.plan(wanted, self.readable_from(), present);
        if let Some(given_up) = appender.history.kept().filter(|_| kept.is_none()) {
            tracing::warn!(
                "the history since {} is given up, because neither history_retention nor archive_url is set",
                given_up.from
            );
        }
        if kept != appender.history.kept() {
            appender.append(&Record::History(kept));
        }
    }

    fn log_uploaded(&self, appender: &mut Appender<'_>, uploaded: Uploaded) {
        if appender.uploaded != Some(uploaded) {
            appender.append(&Record::Uploaded(uploaded));
            self.slots.note_archived(uploaded.span());
        }
    }

    /// The oldest log that this node can read. Without `archive_url`, that is the oldest on its disk.
    pub fn readable_from(&self) -> Lsn {
        let on_disk = self.wal.segments().oldest();
        let has_archive = !self.config.current().archive_url.is_empty();
        if has_archive { self.slots.readable_from() } else { on_disk }
    }

    /// What a horizon must leave of the catalog.
    pub(crate) fn holds(&self) -> Holds {
        let oldest = self.log.state().history.oldest();
        Holds { xmin: None, catalog_xmin: oldest.map(|entry| entry.last_commit) }
    }

    pub(crate) fn pin(&self, catalog_xmin: CommitNo) -> Pin<'_> {
        self.pins.lock().push(catalog_xmin);
        Pin { keeper: self, catalog_xmin }
    }

    pub(crate) fn pinned(&self) -> Holds {
        Holds { xmin: None, catalog_xmin: self.pins.lock().iter().copied().min() }
    }

    /// Where the log that this node keeps on disk for history begins.
    pub(crate) fn need_on_disk(&self) -> Lsn {
        let asked = self.log.state().history.kept().and_then(|kept| kept.on_disk_from);
        let given_up_before = Lsn(self.given_up_before.load(Ordering::Acquire));
        asked.unwrap_or(Lsn::MAX).max(given_up_before).max(self.wal.segments().oldest())
    }

    pub(crate) fn give_up_before(&self, position: Lsn) {
        self.given_up_before.fetch_max(position.0, Ordering::AcqRel);
    }
}
