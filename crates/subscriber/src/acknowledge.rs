//! Which of the publisher's positions can no longer be lost here.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use wakeline_engine::{Engine, OriginProgress, SyncWait};
use wakeline_feedback::SenderState;
use wakeline_types::{Lsn, world};

use crate::Feed;

/// Past this many, the newest entry is replaced, which only delays an acknowledgement.
const PENDING_MAX: usize = 1024;
/// The least time between two looks at the publisher's `synchronous_standby_names`.
const LOOK_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Acknowledgements {
    /// Logged and not yet safe, in order.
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

    /// The publisher's position, given that the log here is safe up to `local`.
    pub fn safe(&mut self, local: impl FnOnce() -> Lsn) -> Lsn {
        let local = if self.is_waiting() { local() } else { Lsn::ZERO };
        while let Some(reached) = self.pending.pop_front_if(|first| first.local <= local) {
            self.safe = reached.remote;
        }
        self.safe
    }
}

/// How far the log is flushed, released, and on every standby that streams it.
pub(crate) fn safe_log(engine: &Engine) -> Lsn {
    let senders = engine.senders().list();
    let standbys = senders.iter().filter(|sender| {
        !sender.logical && matches!(sender.state, SenderState::Catchup | SenderState::Streaming)
    });
    let flushed = standbys.filter_map(|standby| standby.positions.flushed);
    flushed.fold(engine.positions().released(SyncWait { quorum: true, slots: true }), Lsn::min)
}

/// Whether the publisher's commits wait for acknowledgements, even those that send nothing here.
/// The stream does not tell, so while a position goes unacknowledged the setting is looked at again.
pub(crate) struct Synchrony {
    pub is_awaited: bool,
    /// When it was last looked at, and how far the stream had got.
    looked: (Instant, Lsn),
}

impl Synchrony {
    pub fn new() -> Synchrony {
        Synchrony { is_awaited: false, looked: (world::now(), Lsn::ZERO) }
    }

    pub fn next_look(&self, unlogged: Option<Lsn>) -> Option<Instant> {
        let (then, position) = self.looked;
        (!self.is_awaited && unlogged > Some(position)).then_some(then + LOOK_EVERY)
    }

    /// If the publisher cannot be asked, it is taken to be waiting, which only costs some log.
    pub fn look(&mut self, feed: &mut impl Feed, position: Lsn) {
        self.is_awaited = feed.has_synchronous_standbys().unwrap_or(true);
        self.looked = (world::now(), position);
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
