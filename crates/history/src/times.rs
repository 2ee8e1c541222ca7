//! The clocks by which a commit is found.

use serde::{Deserialize, Serialize};
use wakeline_types::{Origin, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// When this cluster's primary committed.
    Local,
    /// When a relay's source committed. The relay's own commits have no such time.
    Source,
}

impl Clock {
    /// The time of a commit that was logged at `logged`, on behalf of `origin`.
    pub fn time_of(self, logged: Timestamp, origin: Option<&Origin>) -> Option<Timestamp> {
        match self {
            Clock::Local => Some(logged),
            Clock::Source => origin.filter(|origin| origin.relayed.is_some())?.time,
        }
    }
}

/// The latest time of any commit so far, by each clock. A clock can be set back, so these maxima
/// ascend where the commits' own times may not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LatestTimes(Timestamp, Timestamp);

impl LatestTimes {
    pub fn by(self, clock: Clock) -> Timestamp {
        match clock {
            Clock::Local => self.0,
            Clock::Source => self.1,
        }
    }

    pub fn note_commit(&mut self, logged: Timestamp, origin: Option<&Origin>) {
        self.0 = self.0.max(logged);
        self.1 = self.1.max(Clock::Source.time_of(logged, origin).unwrap_or_default());
    }
}
