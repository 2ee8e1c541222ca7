//! The rules for how much log is kept. Plain functions of positions and settings.

use wakeline_settings::Settings;
use wakeline_timeline::SegmentSize;
use wakeline_types::Lsn;

use crate::SlotState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WalStatus {
    /// Within `max_wal_size`.
    Reserved,
    /// Beyond it, and still kept.
    Extended,
    /// Past the cap: lost at the next checkpoint, unless it catches up.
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

    /// `wal_keep_size` outranks the cap: log that is kept anyway costs a slot nothing.
    fn cap_bytes(&self) -> Option<u64> {
        self.settings.max_slot_wal_keep_size.map(|cap| cap.max(self.settings.wal_keep_size))
    }

    /// Slots may not hold log before this.
    pub fn cap(&self) -> Lsn {
        self.cap_bytes().map_or(Lsn::ZERO, |bytes| self.keeping(bytes))
    }

    pub fn status(&self, slot: &SlotState) -> Option<WalStatus> {
        if slot.invalidation.is_some() {
            return Some(WalStatus::Lost);
        }
        slot.restart_lsn.map(|restart| match restart {
            _ if restart < self.cap() => WalStatus::Unreserved,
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
