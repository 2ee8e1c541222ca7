//! The slots that have been invalidated since the server started.

use std::collections::VecDeque;

use wakeline_types::Timestamp;

use crate::{Invalidation, SlotName};

const RECENT_KEPT: usize = 32;

#[derive(Clone, Debug)]
pub struct Loss {
    pub time: Timestamp,
    pub slot: SlotName,
    pub reason: Invalidation,
}

#[derive(Clone, Debug, Default)]
pub struct Losses {
    /// The most recent invalidations, newest first.
    pub recent: VecDeque<Loss>,
    counts: [u64; Invalidation::ALL.len()],
}

impl Losses {
    pub(crate) fn note(&mut self, slot: &SlotName, reason: Invalidation) {
        self.recent.push_front(Loss { time: Timestamp::now(), slot: slot.clone(), reason });
        self.recent.truncate(RECENT_KEPT);
        self.counts[reason as usize] += 1;
    }

    pub fn count(&self, reason: Invalidation) -> u64 {
        self.counts[reason as usize]
    }
}
