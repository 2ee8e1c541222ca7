//! The logged horizons, and the later commits that left a dead version.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use wakeline_store::{Class, Horizons, Scope};
use wakeline_types::{CommitNo, Oid};

use crate::Holds;

/// Past this many, neighbouring commits are merged into spans. A horizon inside a span may then
/// name a commit that left no dead version, which is safe but less precise.
const MAX_SPANS: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct ScopeState {
    logged: CommitNo,
    /// The commits after `logged` that left a dead version, as the first and last commit of each
    /// span, in ascending order.
    kills: VecDeque<(CommitNo, CommitNo)>,
}

/// The horizon and the pending dead versions of each scope. Every node builds the same ledger from
/// the same records, so any node can be promoted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(Scope, ScopeState)>", into = "Vec<(Scope, ScopeState)>")]
pub struct Ledger(BTreeMap<Scope, ScopeState>);

impl From<Vec<(Scope, ScopeState)>> for Ledger {
    fn from(states: Vec<(Scope, ScopeState)>) -> Ledger {
        Ledger(states.into_iter().collect())
    }
}

impl From<Ledger> for Vec<(Scope, ScopeState)> {
    fn from(ledger: Ledger) -> Self {
        ledger.0.into_iter().collect()
    }
}

impl Ledger {
    /// Notes that `commit` superseded a version in `scope`.
    pub fn killed(&mut self, scope: Scope, commit: CommitNo) {
        let kills = &mut self.0.entry(scope).or_default().kills;
        if kills.back().is_some_and(|(_, last)| *last == commit) {
            return;
        }
        if kills.len() == MAX_SPANS {
            let pairs = kills.make_contiguous().chunks_exact(2);
            *kills = pairs.map(|pair| (pair[0].0, pair[1].1)).collect();
        }
        kills.push_back((commit, commit));
    }

    /// The databases with dead versions above their horizons.
    pub fn databases_with_dead_versions(&self) -> BTreeSet<Oid> {
        let states = self.0.iter().filter(|(_, state)| !state.kills.is_empty());
        states.map(|(scope, _)| scope.database).collect()
    }

    pub fn logged(&self, scope: Scope) -> CommitNo {
        self.0.get(&scope).map_or(CommitNo(0), |state| state.logged)
    }

    /// The newest commit up to `allowed` that left a dead version, or else the current horizon.
    fn propose(&self, scope: Scope, allowed: CommitNo) -> CommitNo {
        let kills = self.0.get(&scope).into_iter().flat_map(|state| &state.kills);
        let newest = kills.rev().find(|(first, _)| *first <= allowed);
        newest.map_or(self.logged(scope), |(_, last)| allowed.min(*last))
    }

    /// The horizons for rows and for the catalog that a primary should log for `database`, if
    /// either would move. They pass neither the `holds` nor the `visible` commit.
    pub fn next_horizon(
        &self,
        database: Oid,
        holds: Holds,
        visible: CommitNo,
    ) -> Option<[CommitNo; 2]> {
        let scopes = [Class::Rows, Class::Catalog].map(|class| Scope { database, class });
        let proposed = scopes.map(|scope| self.propose(scope, holds.allow(scope.class, visible)));
        (proposed != scopes.map(|scope| self.logged(scope))).then_some(proposed)
    }

    /// The highest horizon that has been logged, in any database.
    pub fn highest_horizon(&self) -> CommitNo {
        self.0.values().map(|state| state.logged).max().unwrap_or_default()
    }

    /// Applies a logged horizon. Returns whether it moved.
    pub fn advance(&mut self, scope: Scope, horizon: CommitNo) -> bool {
        if horizon <= self.logged(scope) {
            return false;
        }
        let state = self.0.entry(scope).or_default();
        state.logged = horizon;
        state.kills.retain(|(_, last)| *last > horizon);
        if let Some((first, _)) = state.kills.front_mut() {
            *first = CommitNo(horizon.0 + 1).max(*first);
        }
        true
    }

    pub fn horizons(&self) -> Horizons {
        self.0.iter().map(|(scope, state)| (*scope, state.logged)).collect()
    }

    /// Forgets each scope that has no pending dead versions and that `finished` picks, given its
    /// horizon.
    pub fn forget(&mut self, finished: impl Fn(Scope, CommitNo) -> bool) {
        self.0.retain(|scope, state| !state.kills.is_empty() || !finished(*scope, state.logged));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: Scope = Scope { database: Oid(5), class: Class::Rows };

    #[test]
    fn a_horizon_names_the_newest_commit_that_killed_something() {
        let mut ledger = Ledger::default();
        [10, 20].into_iter().for_each(|commit| ledger.killed(ROWS, CommitNo(commit)));
        assert_eq!(
            [9, 10, 19, 99].map(|allowed| ledger.propose(ROWS, CommitNo(allowed)).0),
            [0, 10, 10, 20]
        );
        assert_eq!(
            ledger.propose(Scope { class: Class::Catalog, ..ROWS }, CommitNo(99)),
            CommitNo(0)
        );
        assert!(
            ledger.advance(ROWS, CommitNo(20)) && ledger.databases_with_dead_versions().is_empty()
        );
        assert_eq!(
            ledger.propose(ROWS, CommitNo(5)),
            CommitNo(20),
            "a late hold moves nothing back"
        );
    }

    #[test]
    fn a_slot_holds_back_the_catalog_but_not_the_rows_and_nothing_is_logged_twice() {
        let catalog = Scope { class: Class::Catalog, ..ROWS };
        let mut ledger = Ledger::default();
        ledger.killed(ROWS, CommitNo(20));
        ledger.killed(catalog, CommitNo(20));
        let next = |ledger: &Ledger, holds| ledger.next_horizon(ROWS.database, holds, CommitNo(99));
        let slot = Holds::catalog(CommitNo(10));
        assert_eq!(next(&ledger, Holds::snapshot(Some(CommitNo(10)))), None);
        assert_eq!(next(&ledger, slot), Some([CommitNo(20), CommitNo(0)]));
        ledger.advance(ROWS, CommitNo(20));
        assert_eq!(next(&ledger, slot), None);
        assert_eq!(ledger.highest_horizon(), CommitNo(20));
    }

    #[test]
    fn a_long_hold_costs_bounded_memory_and_loses_no_kill() {
        let mut ledger = Ledger::default();
        (1..=100_000).for_each(|commit| ledger.killed(ROWS, CommitNo(commit * 2)));
        assert!(ledger.0[&ROWS].kills.len() <= MAX_SPANS);
        for allowed in (2..=200_000).step_by(9998).chain([200_000]).map(CommitNo) {
            assert_eq!(ledger.propose(ROWS, allowed), allowed);
            ledger.advance(ROWS, allowed);
        }
        assert!(ledger.databases_with_dead_versions().is_empty());
    }
}
