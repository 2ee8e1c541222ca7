//! The clock on each replayed horizon that passed somebody.

use std::time::{Duration, Instant};

use wakeline_store::Scope;
use wakeline_types::CommitNo;

/// Each horizon has a grace of its own, so a slot that keeps catching up is never given up.
#[derive(Debug, Default)]
pub struct Grace {
    running: Vec<(Scope, CommitNo, Instant)>,
}

impl Grace {
    pub fn start(&mut self, scope: Scope, horizon: CommitNo, now: Instant) {
        self.running.push((scope, horizon, now));
    }

    /// Forgets the horizons that no longer pass anybody. Nobody can fall behind one again.
    pub fn retain(&mut self, passes_somebody: impl Fn(Scope, CommitNo) -> bool) {
        self.running.retain(|(scope, horizon, _)| passes_somebody(*scope, *horizon));
    }

    /// Takes the horizons whose `delay` is over. No delay means that none ever is.
    pub fn take_expired(
        &mut self,
        now: Instant,
        delay: Option<Duration>,
    ) -> Vec<(Scope, CommitNo)> {
        let expired = self
            .running
            .extract_if(.., |(.., since)| delay.is_some_and(|delay| *since + delay <= now));
        expired.map(|(scope, horizon, _)| (scope, horizon)).collect()
    }

    pub fn next_expiry(&self, delay: Option<Duration>) -> Option<Instant> {
        Some(self.running.iter().map(|(.., since)| *since).min()? + delay?)
    }
}

#[cfg(test)]
mod tests {
    use wakeline_store::Class;
    use wakeline_types::Oid;

    use super::*;

    #[test]
    fn each_horizon_expires_on_its_own_clock_and_never_without_a_delay() {
        let scope = Scope { database: Oid(5), class: Class::Catalog };
        let (mut grace, start, second) = (Grace::default(), Instant::now(), Duration::from_secs(1));
        grace.start(scope, CommitNo(10), start);
        grace.start(scope, CommitNo(20), start + 5 * second);
        assert!(grace.take_expired(start + 999 * second, None).is_empty());
        assert_eq!(
            grace.take_expired(start + 31 * second, Some(30 * second)),
            [(scope, CommitNo(10))]
        );
        assert_eq!(grace.next_expiry(Some(30 * second)), Some(start + 35 * second));
        grace.retain(|_, horizon| horizon > CommitNo(25));
        assert_eq!(grace.next_expiry(Some(30 * second)), None);
    }
}
