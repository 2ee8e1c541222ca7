//! Decides when a standby stops waiting for the readers and slots that a replayed horizon has
//! passed. This module reads no clock and does no I/O.

use std::time::{Duration, Instant};

use wakeline_store::{Horizons, Scope};
use wakeline_types::CommitNo;

/// A horizon that has passed the snapshot of some reader or slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub scope: Scope,
    pub horizon: CommitNo,
}

/// Tracks the conflicts. Each horizon has its own grace period, so a slot that keeps catching up is
/// never invalidated.
#[derive(Debug, Default)]
pub struct Resolver {
    seen: Horizons,
    /// The conflicts that are unresolved, each with the time at which its horizon was first seen.
    pending: Vec<(Conflict, Instant)>,
}

impl Resolver {
    /// Starts the grace period of each new horizon, and forgets the horizons that no longer pass
    /// any reader or slot. These cannot conflict again, because no new snapshot is older than a
    /// replayed horizon.
    pub fn observe(
        &mut self,
        logged: Horizons,
        now: Instant,
        passes_somebody: impl Fn(Conflict) -> bool,
    ) {
        for (&scope, &horizon) in &logged {
            if self.seen.get(&scope) != Some(&horizon) {
                self.pending.push((Conflict { scope, horizon }, now));
            }
        }
        self.seen = logged;
        self.pending.retain(|(conflict, _)| passes_somebody(*conflict));
    }

    /// The conflicts whose `grace` period is over. With `None`, the period never ends. A conflict
    /// stays due until it is [noted as resolved](Self::note_resolved), so a failed attempt is
    /// retried.
    pub fn due(&self, now: Instant, grace: Option<Duration>) -> Vec<Conflict> {
        let is_over = |since: Instant| grace.is_some_and(|grace| since + grace <= now);
        let due = self.pending.iter().filter(|(_, since)| is_over(*since));
        due.map(|(conflict, _)| *conflict).collect()
    }

    /// Forgets a conflict. Call this once its readers are cancelled and its slots are durably
    /// invalid.
    pub fn note_resolved(&mut self, resolved: Conflict) {
        self.pending.retain(|(conflict, _)| *conflict != resolved);
    }

    /// When the next conflict becomes due.
    pub fn next_deadline(&self, grace: Option<Duration>) -> Option<Instant> {
        let oldest = self.pending.iter().map(|(_, since)| *since).min()?;
        Some(oldest + grace?)
    }
}

#[cfg(test)]
mod tests {
    use wakeline_store::Class;
    use wakeline_types::Oid;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const GRACE: Option<Duration> = Some(Duration::from_secs(30));

    fn conflict(database: u32, horizon: u64) -> Conflict {
        let scope = Scope { database: Oid(database), class: Class::Catalog };
        Conflict { scope, horizon: CommitNo(horizon) }
    }

    fn logged(conflicts: &[Conflict]) -> Horizons {
        conflicts.iter().map(|conflict| (conflict.scope, conflict.horizon)).collect()
    }

    #[test]
    fn each_horizon_expires_on_its_own_clock_and_never_without_a_limit() {
        let mut resolver = Resolver::default();
        let start = Instant::now();
        resolver.observe(logged(&[conflict(5, 10)]), start, |_| true);
        resolver.observe(logged(&[conflict(5, 20)]), start + 5 * SECOND, |_| true);
        assert_eq!(resolver.due(start + 999 * SECOND, None), []);
        assert_eq!(resolver.due(start + 31 * SECOND, GRACE), [conflict(5, 10)]);
        resolver.note_resolved(conflict(5, 10));
        assert_eq!(resolver.next_deadline(GRACE), Some(start + 35 * SECOND));
    }

    #[test]
    fn a_slot_that_keeps_catching_up_is_never_given_up() {
        let mut resolver = Resolver::default();
        let start = Instant::now();
        for round in 1..10 {
            let now = start + 20 * round * SECOND;
            let newest = conflict(5, round.into());
            resolver.observe(logged(&[newest]), now, |conflict| conflict == newest);
            assert_eq!(resolver.due(now, GRACE), []);
        }
    }

    #[test]
    fn conflicts_that_could_not_be_resolved_are_due_again() {
        let mut resolver = Resolver::default();
        let start = Instant::now();
        let both = [conflict(5, 10), conflict(6, 10)];
        resolver.observe(logged(&both), start, |_| true);
        let later = start + 30 * SECOND;
        assert_eq!(resolver.due(later, GRACE), both);
        resolver.note_resolved(both[0]);
        resolver.observe(logged(&both), later, |_| true);
        assert_eq!(resolver.due(later, GRACE), [both[1]]);
    }
}
