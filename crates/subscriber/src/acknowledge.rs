//! Tracks which publisher positions are durable here, and so may be acknowledged.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use wakeline_engine::{Engine, OriginProgress, SyncWait};
use wakeline_feedback::SenderState;
use wakeline_types::{Lsn, world};

use crate::ReplicationStream;

/// The most entries kept. Beyond it the newest is replaced, which only delays an acknowledgement.
const PENDING_MAX: usize = 1024;
/// The least time between two checks of the publisher's `synchronous_standby_names`.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Acknowledgements {
    /// Commits that are logged but could still be lost, in log order.
    pending: VecDeque<OriginProgress>,
    safe: Lsn,
}

impl Acknowledgements {
    pub fn logged(&mut self, progress: OriginProgress) {
        if progress.remote > self.pending.back().map_or(self.safe, |last| last.remote) {
            self.pending.truncate(PENDING_MAX - 1);
            self.pending.push_back(progress);
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The publisher position that may be acknowledged, given that the local log is safe up to
    /// `local`.
    pub fn safe(&mut self, local: impl FnOnce() -> Lsn) -> Lsn {
        let local = if self.is_waiting() { local() } else { Lsn::ZERO };
        while let Some(reached) = self.pending.pop_front_if(|first| first.local <= local) {
            self.safe = reached.remote;
        }
        self.safe
    }
}

/// The position up to which the local log is flushed, released, and on every streaming standby.
pub(crate) fn safe_log(engine: &Engine) -> Lsn {
    let senders = engine.senders().list();
    let standbys = senders.iter().filter(|sender| {
        !sender.logical && matches!(sender.state, SenderState::Catchup | SenderState::Streaming)
    });
    let flushed = standbys.filter_map(|standby| standby.positions.flushed);
    flushed.fold(engine.positions().released(SyncWait { quorum: true, slots: true }), Lsn::min)
}

/// Tracks whether the publisher uses synchronous replication. If it does, even commits that send
/// nothing here wait for an acknowledgement. The stream does not say, so the setting is queried
/// again while a position goes unacknowledged.
pub(crate) struct SyncRepProbe {
    pub is_awaited: bool,
    /// The time of the last check, and the stream's position at that time.
    last_check: (Instant, Lsn),
}

impl SyncRepProbe {
    pub fn new() -> SyncRepProbe {
        SyncRepProbe { is_awaited: false, last_check: (world::now(), Lsn::ZERO) }
    }

    pub fn next_check(&self, unlogged: Option<Lsn>) -> Option<Instant> {
        let (then, position) = self.last_check;
        (!self.is_awaited && unlogged > Some(position)).then_some(then + CHECK_INTERVAL)
    }

    /// If the query fails, the publisher is assumed to be waiting. That costs only some extra log.
    pub fn check(&mut self, stream: &mut impl ReplicationStream, position: Lsn) {
        self.is_awaited = stream.has_synchronous_standbys().unwrap_or(true);
        self.last_check = (world::now(), position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_safe_only_when_its_commit_is_however_many_wait() {
        let mut all = Acknowledgements::default();
        for number in 1..=5000 {
            all.logged(OriginProgress { remote: Lsn(number * 7), local: Lsn(number * 10) });
        }
        assert_eq!(all.pending.len(), PENDING_MAX);
        assert_eq!(all.safe(|| Lsn(9)), Lsn::ZERO);
        assert_eq!(all.safe(|| Lsn(29)), Lsn(14));
        assert!(all.safe(|| Lsn(49_999)) < Lsn(35_000));
        assert_eq!(all.safe(|| Lsn(50_000)), Lsn(35_000));
        assert!(!all.is_waiting());
    }
}
