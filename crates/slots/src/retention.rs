//! The rules for how much log is kept. They are functions of positions and settings, with no I/O.

use std::ops::Range;

use wakeline_settings::Settings;
use wakeline_timeline::SegmentSize;
use wakeline_types::Lsn;

use crate::SlotState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalStatus {
    /// Within `max_wal_size`.
    Reserved,
    /// Beyond `max_wal_size`, and still kept.
    Extended,
    /// Past `max_slot_wal_keep_size`. The slot is lost at the next checkpoint, unless it catches
    /// up.
    Unreserved,
    Lost,
}

impl WalStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            WalStatus::Reserved => "reserved",
            WalStatus::Extended => "extended",
            WalStatus::Unreserved => "unreserved",
            WalStatus::Lost => "lost",
        }
    }
}

/// How much log a checkpoint leaves, beyond what anybody is known to need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Only `wal_keep_size`.
    Needed,
    /// Up to half of `max_wal_size`. Memory forces checkpoints so often that a standby without a
    /// slot would otherwise lose its log at the slightest lag.
    Recent,
}

/// The oldest log that is needed for purposes other than slots.
#[derive(Clone, Copy, Debug)]
pub struct LogNeeds {
    /// The last checkpoint needs the log from here on: to recover, or because it knows of no copy in the
    /// archive.
    pub redo: Lsn,
    /// The log from here on has not been archived yet.
    pub archive: Lsn,
    /// See [`Siblings`](crate::Siblings).
    pub siblings: Option<Lsn>,
    /// The log from here on is kept for `history_retention`.
    pub history: Lsn,
}

/// The log that slots and standbys read from the archive, so that it need not stay on disk for them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offloaded(Range<Lsn>);

impl Offloaded {
    /// Where the log that a reader at `restart` needs on disk begins.
    pub fn need_on_disk(&self, restart: Lsn) -> Lsn {
        if self.0.contains(&restart) { self.0.end } else { restart }
    }
}

/// What a checkpoint does about old log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetentionPlan {
    /// Slots that hold log before this are invalidated, and such base backups are ended.
    pub slot_cap: Lsn,
    /// The log before this is removed, unless a remaining slot or base backup holds it.
    pub keep_from: Lsn,
}

/// The next step towards freeing old log, when the disk is nearly full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relief {
    /// History holds the oldest log, and gives up what lies before this position.
    ShortenHistory(Lsn),
    /// The slots with this restart position hold the oldest log, and nothing else needs it.
    InvalidateSlotsAt(Lsn),
    /// Recovery needs the oldest log, and another checkpoint may release it.
    Checkpoint,
    /// The archive or `wal_keep_size` needs the oldest log, and neither is ever overruled.
    Nothing,
}

/// Where the log ends, and the settings that measure back from there in whole segments.
#[derive(Clone, Copy)]
pub struct LogExtent<'a> {
    pub end: Lsn,
    pub size: SegmentSize,
    pub settings: &'a Settings,
}

impl LogExtent<'_> {
    fn whole_segments(&self, bytes: u64) -> u64 {
        bytes - bytes % self.size.bytes()
    }

    /// The start of the oldest segment that keeping `bytes` behind the current one covers.
    pub fn keeping(&self, bytes: u64) -> Lsn {
        self.size.round_down(self.end).back(self.whole_segments(bytes))
    }

    /// `max_slot_wal_keep_size`, raised to `wal_keep_size`. A slot should not be lost over log that
    /// is kept anyway.
    fn cap_bytes(&self) -> Option<u64> {
        self.settings.max_slot_wal_keep_size.map(|cap| cap.max(self.settings.wal_keep_size))
    }

    /// Slots may not hold log before this.
    pub fn cap(&self) -> Lsn {
        self.cap_bytes().map_or(Lsn::ZERO, |bytes| self.keeping(bytes))
    }

    /// Which of the `archived` log no reader keeps on a disk whose log begins at `oldest`. While the disk
    /// `has_room`, they keep up to `max_wal_size` there, since that is quicker to read.
    pub fn offloaded(&self, archived: Range<Lsn>, oldest: Lsn, has_room: bool) -> Offloaded {
        let end = match (self.settings.archive_url.is_empty(), has_room) {
            // A node that cannot read the archive lets go of nothing more.
            (true, _) => oldest,
            (false, true) => self.keeping(self.settings.max_wal_size).max(self.cap()).max(oldest),
            (false, false) => Lsn::MAX,
        };
        let reaches_disk = archived.end >= oldest;
        if reaches_disk {
            Offloaded(archived.start..archived.end.min(end))
        } else {
            Offloaded::default()
        }
    }

    /// Plans a checkpoint's removal of old log. Log is kept for siblings only if the disk
    /// `has_room`.
    pub fn plan(&self, needs: LogNeeds, keep: Keep, has_room: bool) -> RetentionPlan {
        let for_recovery = self.size.round_down(needs.redo);
        let recent_bytes = if keep == Keep::Recent { self.settings.max_wal_size / 2 } else { 0 };
        let for_settings = self.keeping(self.settings.wal_keep_size.max(recent_bytes));
        let for_siblings =
            needs.siblings.filter(|_| has_room).map_or(Lsn::MAX, |need| need.max(self.cap()));
        let for_others = for_siblings.min(needs.archive).min(needs.history);
        RetentionPlan {
            // A slot past the cap is spared while recovery needs the same log.
            slot_cap: self.cap().min(for_recovery),
            keep_from: for_recovery.min(for_settings).min(for_others),
        }
    }

    /// When the disk has less than `reserve` bytes free, the log before this position is worth
    /// freeing even at the cost of a slot. If there is no log that old, something else is filling
    /// the disk.
    pub fn worth_freeing(&self, reserve: u64) -> Lsn {
        self.keeping((reserve / 8).max(2 * self.size.bytes()))
    }

    /// The next step that would let more of the log before `wanted` be removed.
    pub fn relief(&self, wanted: Lsn, needs: LogNeeds, oldest_slot: Option<Lsn>) -> Relief {
        let freeable = wanted.min(needs.archive).min(self.keeping(self.settings.wal_keep_size));
        let for_recovery = self.size.round_down(needs.redo);
        let for_history = self.size.round_down(needs.history);
        let for_slots = oldest_slot.map_or(Lsn::MAX, |restart| self.size.round_down(restart));
        match oldest_slot {
            _ if for_history < freeable.min(for_recovery).min(for_slots) => {
                // History goes a little at a time, because the disk may soon have room again.
                let step = self.end.bytes_since(wanted).max(self.size.bytes());
                Relief::ShortenHistory((for_history + step).min(for_slots).min(wanted))
            }
            Some(restart) if restart < freeable.min(for_recovery) => {
                Relief::InvalidateSlotsAt(restart)
            }
            _ if for_recovery < freeable => Relief::Checkpoint,
            _ => Relief::Nothing,
        }
    }

    /// The cap does not threaten a slot that `has_archive` to read from.
    pub fn status(&self, slot: &SlotState, has_archive: bool) -> Option<WalStatus> {
        if slot.invalidation.is_some() {
            return Some(WalStatus::Lost);
        }
        slot.restart_lsn.map(|restart| match restart {
            _ if restart < self.cap() && !has_archive => WalStatus::Unreserved,
            _ if restart < self.keeping(self.settings.max_wal_size) => WalStatus::Extended,
            _ => WalStatus::Reserved,
        })
    }

    /// How much more can be written before the slot is past the cap. Negative once it is.
    pub fn safe_bytes(&self, slot: &SlotState) -> Option<i64> {
        let allowed = self.whole_segments(self.cap_bytes()?) + self.size.bytes();
        let limit = self.size.round_down(slot.restart_lsn?) + allowed;
        Some(limit.0.wrapping_sub(self.end.0) as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    fn at(megabytes: u64) -> Lsn {
        Lsn(megabytes * MB)
    }

    /// A log of 1 MB segments that ends at 1,000 MB.
    fn extent(settings: &Settings) -> LogExtent<'_> {
        LogExtent { end: at(1000), size: SegmentSize::from_megabytes(1).unwrap(), settings }
    }

    fn recovery_from(megabytes: u64) -> LogNeeds {
        LogNeeds { redo: at(megabytes), archive: Lsn::MAX, siblings: None, history: Lsn::MAX }
    }

    #[test]
    fn the_log_is_kept_for_whoever_needs_the_most_but_for_siblings_only_while_there_is_room() {
        let settings = Settings { max_wal_size: 100 * MB, ..Settings::default() };
        let keep_from =
            |needs, keep, has_room| extent(&settings).plan(needs, keep, has_room).keep_from;
        let needs = recovery_from(990);
        assert_eq!(keep_from(needs, Keep::Needed, true), at(990));
        assert_eq!(keep_from(needs, Keep::Recent, true), at(950));
        assert_eq!(keep_from(LogNeeds { archive: at(10), ..needs }, Keep::Needed, false), at(10));
        let with_sibling = LogNeeds { siblings: Some(at(20)), ..needs };
        assert_eq!(keep_from(with_sibling, Keep::Needed, true), at(20));
        assert_eq!(keep_from(with_sibling, Keep::Needed, false), at(990));
    }

    #[test]
    fn a_slot_past_the_cap_is_spared_while_recovery_needs_its_log() {
        let settings = Settings { max_slot_wal_keep_size: Some(100 * MB), ..Settings::default() };
        let slot_cap =
            |redo| extent(&settings).plan(recovery_from(redo), Keep::Needed, true).slot_cap;
        assert_eq!([990, 500].map(slot_cap), [at(900), at(500)]);
    }

    #[test]
    fn history_gives_way_in_steps_and_before_a_slot_that_is_less_far_behind() {
        let settings = Settings::default();
        let relief = |history, slot| {
            let needs = LogNeeds { history: at(history), ..recovery_from(990) };
            extent(&settings).relief(at(900), needs, Some(at(slot)))
        };
        assert_eq!(relief(100, 500), Relief::ShortenHistory(at(200)));
        assert_eq!(relief(450, 500), Relief::ShortenHistory(at(500)));
        assert_eq!(relief(500, 500), Relief::InvalidateSlotsAt(at(500)));
    }

    #[test]
    fn a_slot_leaves_its_old_log_to_the_archive_only_on_a_node_that_can_read_it_there() {
        let without = Settings { max_wal_size: 100 * MB, ..Settings::default() };
        let with = Settings { archive_url: "file:///archive".into(), ..without.clone() };
        let need = |settings, archived_to, has_room, restart| {
            let offloaded = extent(settings).offloaded(at(10)..at(archived_to), at(50), has_room);
            offloaded.need_on_disk(at(restart))
        };
        assert_eq!(need(&with, 990, true, 20), at(900));
        assert_eq!(need(&with, 990, false, 20), at(990));
        assert_eq!(need(&with, 300, true, 20), at(300));
        assert_eq!(need(&with, 990, true, 5), at(5));
        assert_eq!([20, 60].map(|restart| need(&without, 990, true, restart)), [at(50), at(60)]);
    }

    #[test]
    fn near_a_full_disk_a_slot_goes_before_a_checkpoint_that_could_not_free_its_log() {
        let settings = Settings::default();
        let relief = |needs, slot| extent(&settings).relief(at(900), needs, Some(at(slot)));
        assert_eq!(relief(recovery_from(500), 100), Relief::InvalidateSlotsAt(at(100)));
        assert_eq!(relief(recovery_from(500), 600), Relief::Checkpoint);
        assert_eq!(relief(recovery_from(990), 950), Relief::Nothing);
        assert_eq!(
            relief(LogNeeds { archive: at(50), ..recovery_from(500) }, 100),
            Relief::Nothing
        );
    }
}
