//! Wall-clock time, as PostgreSQL's protocols carry it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Microseconds since 2000-01-01 00:00 UTC.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// The Unix time of `Timestamp(0)`.
    pub const UNIX_OFFSET_MICROS: i64 = 946_684_800_000_000;

    pub fn now() -> Timestamp {
        if let Some(world) = crate::world::simulated() {
            return world.timestamp();
        }
        let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Timestamp(unix.as_micros() as i64 - Self::UNIX_OFFSET_MICROS)
    }

    pub fn unix_micros(self) -> i64 {
        self.0.saturating_add(Self::UNIX_OFFSET_MICROS)
    }

    pub fn from_unix_micros(micros: i64) -> Timestamp {
        Timestamp(micros.saturating_sub(Self::UNIX_OFFSET_MICROS))
    }

    pub fn back(self, time: Duration) -> Timestamp {
        Timestamp(self.0.saturating_sub(time.as_micros().try_into().unwrap_or(i64::MAX)))
    }

    /// The time from `earlier` to this timestamp, or zero if `earlier` is not before it.
    pub fn since(self, earlier: Timestamp) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}
