//! Limits the rate at which a backup is sent.

use std::time::{Duration, Instant};

use wakeline_types::{Backend, Result, WaitEvent, world};

use crate::PIECE_BYTES;

/// A slow backup is sent in small pieces, so that it flows evenly.
const PIECES_A_SECOND: u64 = 8;

pub(crate) struct Throttle {
    bytes_a_second: Option<u64>,
    last_pause_ended: Instant,
}

impl Throttle {
    pub fn new(kilobytes_a_second: Option<u32>) -> Throttle {
        let bytes_a_second =
            kilobytes_a_second.filter(|rate| *rate > 0).map(|rate| u64::from(rate) << 10);
        Throttle { bytes_a_second, last_pause_ended: world::now() }
    }

    pub fn piece_bytes(&self) -> usize {
        let share = self.bytes_a_second.map_or(u64::MAX, |rate| rate / PIECES_A_SECOND);
        share.min(PIECE_BYTES as u64) as usize
    }

    /// Sleeps until `bytes` fit within the rate. Time lost to a slow client does not allow a burst
    /// later.
    pub fn pause_after(&mut self, bytes: usize, backend: &Backend) -> Result<()> {
        if let Some(rate) = self.bytes_a_second {
            let due = self.last_pause_ended + Duration::from_secs_f64(bytes as f64 / rate as f64);
            self.last_pause_ended = due.max(world::now());
            while world::now() < due {
                backend.sleep(WaitEvent::new("Timeout", "BaseBackupThrottle"), Some(due))?;
            }
        }
        backend.check()
    }
}
