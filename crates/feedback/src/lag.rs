//! Measures lag: the time from this node flushing a position to a standby reporting it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use wakeline_types::Lsn;

use crate::Positions;

/// Past this many, every other sample is dropped, and lag is measured more coarsely.
const MAX_SAMPLES: usize = 1024;

/// The write, flush and replay lag. Each is `None` while the standby is caught up and no log is
/// being written.
pub type Lag = [Option<Duration>; 3];

#[derive(Default)]
pub struct LagTracker {
    samples: VecDeque<(Lsn, Instant)>,
    newest: Lsn,
    reported: [Option<Lsn>; 3],
    lag: Lag,
}

impl LagTracker {
    /// Notes that the log up to `position` is ready to be sent.
    pub fn sample(&mut self, position: Lsn, now: Instant) {
        if position > self.newest {
            if self.samples.len() == MAX_SAMPLES {
                self.samples = self.samples.iter().step_by(2).copied().collect();
            }
            self.newest = position;
            self.samples.push_back((position, now));
        }
    }

    pub fn report(&mut self, positions: Positions, now: Instant) -> Lag {
        let reported = [positions.written, positions.flushed, positions.replayed];
        if reported == self.reported && self.samples.is_empty() {
            self.lag = Lag::default();
        }
        for ((lag, position), before) in self.lag.iter_mut().zip(reported).zip(self.reported) {
            let passed = self.samples.partition_point(|(sampled, _)| Some(*sampled) <= position);
            // If the position has advanced, use the newest sample that it has passed. If it is
            // stuck, use the next sample, so that the lag keeps growing.
            let index = if position > before && passed > 0 { passed - 1 } else { passed };
            *lag = position.and(self.samples.get(index).map(|(_, at)| now - *at).or(*lag));
        }
        self.reported = reported;
        let slowest = reported.into_iter().flatten().min().unwrap_or_default();
        self.samples.drain(..self.samples.partition_point(|(sampled, _)| *sampled <= slowest));
        self.lag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_grows_while_replay_is_stuck_and_vanishes_when_all_is_quiet() {
        let mut tracker = LagTracker::default();
        let start = Instant::now();
        tracker.sample(Lsn(20), start);
        let mut report = |seconds, replayed| {
            let positions = Positions {
                written: Some(Lsn(20)),
                flushed: Some(Lsn(20)),
                replayed: Some(Lsn(replayed)),
            };
            tracker
                .report(positions, start + Duration::from_secs(seconds))
                .map(|lag| lag.map(|lag| lag.as_secs()))
        };
        assert_eq!(report(1, 10), [Some(1); 3]);
        assert_eq!(report(5, 10), [Some(1), Some(1), Some(5)]);
        assert_eq!(report(6, 20), [Some(1), Some(1), Some(6)]);
        assert_eq!(report(9, 20), [None; 3]);
    }
}
