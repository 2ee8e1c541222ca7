//! What a given backlog of unfolded layers calls for: a checkpoint, a pause before a commit, or a
//! wait. This module reads no clock and does no I/O.

use std::time::Duration;

use wakeline_store::Backlog;

/// Every read searches every layer, so their number is limited as their memory is.
const MAX_LAYERS: usize = 48;
/// A checkpoint starts at a third of the limit on memory, or at either of these.
const DUE_LAYERS: usize = MAX_LAYERS / 4;
const DUE_SPILLED_BYTES: usize = 64 << 20;

/// Commits are slowed from this share of a limit on. Below it, one checkpoint's worth of layers is
/// being folded while the next fills, which is the usual state under load.
const SLOWED_FROM: f64 = 2.0 / 3.0;
/// Halfway from there to a limit, a commit pauses this long for each byte, or for adding a layer.
const PAUSE_FOR_A_BYTE: Duration = Duration::from_nanos(10);
const PAUSE_FOR_A_LAYER: Duration = Duration::from_millis(5);
/// The pauses grow towards the limit, up to this many times their length at halfway.
const STEEPEST: f64 = 50.0;

/// What a commit is about to add to the backlog.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub memory_bytes: usize,
    /// A large commit becomes a layer of its own.
    pub is_large: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BacklogLimits {
    pub memory_bytes: usize,
}

impl BacklogLimits {
    pub fn calls_for_checkpoint(self, backlog: Backlog) -> bool {
        backlog.memory_bytes >= self.memory_bytes / 3
            || backlog.spilled_bytes >= DUE_SPILLED_BYTES
            || backlog.layers >= DUE_LAYERS
    }

    fn shares(self, backlog: Backlog) -> [f64; 2] {
        [
            backlog.memory_bytes as f64 / self.memory_bytes as f64,
            backlog.layers as f64 / MAX_LAYERS as f64,
        ]
    }

    /// Whether any commit could have to pause or to wait.
    pub fn is_pressing(self, backlog: Backlog) -> bool {
        self.shares(backlog).into_iter().any(|share| share > SLOWED_FROM)
    }

    /// Whether a commit must wait for a checkpoint. Large commits stop first, which leaves the last
    /// of the room to small ones.
    pub fn is_full_for(self, backlog: Backlog, load: Load) -> bool {
        match load.is_large {
            true => {
                backlog.layers >= MAX_LAYERS || backlog.memory_bytes >= self.memory_bytes / 8 * 7
            }
            false => backlog.memory_bytes >= self.memory_bytes,
        }
    }

    /// How long a commit should pause. Each pays for its own load, so a bulk writer is slowed and
    /// the small commits beside it hardly are.
    pub fn pause_for(self, backlog: Backlog, load: Load) -> Duration {
        let [memory, layers] = self.shares(backlog).map(|share| {
            let progress = ((share - SLOWED_FROM) / (1.0 - SLOWED_FROM)).clamp(0.0, 1.0);
            (progress / (1.0 - progress)).min(STEEPEST)
        });
        PAUSE_FOR_A_BYTE.mul_f64(memory * load.memory_bytes as f64)
            + PAUSE_FOR_A_LAYER.mul_f64(if load.is_large { layers } else { 0.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: BacklogLimits = BacklogLimits { memory_bytes: 144 << 20 };
    const SMALL: Load = Load { memory_bytes: 200, is_large: false };
    const LARGE: Load = Load { memory_bytes: 4 << 20, is_large: true };

    fn megabytes(count: usize) -> Backlog {
        Backlog { memory_bytes: count << 20, ..Backlog::default() }
    }

    #[test]
    fn a_bulk_writer_is_slowed_more_and_more_and_then_stopped_while_small_commits_go_on() {
        let pauses = [96, 100, 110, 120].map(|count| LIMITS.pause_for(megabytes(count), LARGE));
        assert!(pauses[0].is_zero() && pauses.is_sorted_by(|one, next| one < next), "{pauses:?}");
        assert!(LIMITS.is_full_for(megabytes(130), LARGE));
        assert!(!LIMITS.is_full_for(megabytes(130), SMALL));
        assert!(LIMITS.pause_for(megabytes(130), SMALL) < Duration::from_micros(10));
        assert!(LIMITS.is_full_for(megabytes(144), SMALL));
    }

    #[test]
    fn the_number_of_layers_holds_back_only_commits_that_would_add_one() {
        let backlog = Backlog { layers: MAX_LAYERS, ..Backlog::default() };
        assert!(LIMITS.calls_for_checkpoint(backlog) && LIMITS.is_full_for(backlog, LARGE));
        assert!(!LIMITS.is_full_for(backlog, SMALL) && LIMITS.pause_for(backlog, SMALL).is_zero());
    }
}
