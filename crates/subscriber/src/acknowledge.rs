//! Which of the publisher's positions can no longer be lost here.

use std::collections::VecDeque;

use wakeline_engine::{Engine, Guard, OriginProgress};
use wakeline_feedback::SenderState;
use wakeline_types::Lsn;

/// Past this many, the newest entry is replaced, which only delays an acknowledgement.
const PENDING_MAX: usize = 1024;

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
    flushed.fold(engine.released(Guard { quorum: true, slots: true }), Lsn::min)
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
