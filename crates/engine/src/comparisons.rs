//! Where a relay's consumers ask for a comparison with the source, and learn how the copies are doing.
//!
//! A migration can change a table's rows and send no message. Only a look at the source's catalog
//! reveals it, so each new consumer asks for one. The subscriber crate answers.

use std::collections::BTreeSet;

use wakeline_types::sync::Mutex;
use wakeline_types::{Notifier, Oid};

/// Requests are numbered in order. A comparison answers all that were made before it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(Default)]
pub struct Comparisons {
    state: Mutex<State>,
    pub changed: Notifier,
}

#[derive(Default)]
struct State {
    asked: Ticket,
    answered: Ticket,
    is_source_down: bool,
    /// The mirrors whose copies keep failing, so that nobody waits for them.
    failing: BTreeSet<Oid>,
}

impl Comparisons {
    pub fn ask(&self) -> Ticket {
        self.change(|state| {
            state.asked.0 += 1;
            state.asked
        })
    }

    pub fn last_asked(&self) -> Ticket {
        self.state.lock().asked
    }

    pub fn last_answered(&self) -> Ticket {
        self.state.lock().answered
    }

    pub fn answer(&self, ticket: Ticket) {
        self.change(|state| state.answered = state.answered.max(ticket));
    }

    pub fn set_source_down(&self, is_down: bool) {
        self.change(|state| state.is_source_down = is_down);
    }

    pub(crate) fn is_source_down(&self) -> bool {
        self.state.lock().is_source_down
    }

    pub(crate) fn is_failing(&self, table: Oid) -> bool {
        self.state.lock().failing.contains(&table)
    }

    pub fn set_failing(&self, table: Oid, is_failing: bool) {
        self.change(|state| match is_failing {
            true => state.failing.insert(table),
            false => state.failing.remove(&table),
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.state.lock());
        self.changed.notify();
        outcome
    }
}
