//! Horizons: logging them on a primary, asking for them from a standby, and obeying them on both.

use wakeline_feedback::{Answer, Grant, Holds, Ticket};
use wakeline_slots::Audience;
use wakeline_store::{Class, Horizons, Scope};
use wakeline_types::{CommitNo, Notifier, Oid};
use wakeline_wal::Record;

use crate::Engine;

/// What a standby tells its upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    pub holds: Holds,
    /// A request that `holds` cover, and that waits for its answer.
    pub reservation: Option<Ticket>,
}

impl Engine {
    /// Logs a horizon for `database`, if anything that nobody needs has died since the last.
    pub(crate) fn log_horizon(&self, database: Oid) {
        let proposing = self.proposing.lock();
        // Read first: a snapshot or slot that the holds below miss starts here or later.
        let visible = self.visible();
        let holds = Holds::snapshot(self.readers.oldest(Some(database)))
            .and(self.slots.holds(Audience::Cluster(database)))
            .and(self.senders.holds());
        let journal = self.journal.lock();
        let [(rows, rows_moved), (catalog, catalog_moved)] =
            [Class::Rows, Class::Catalog].map(|class| {
                let scope = Scope { database, class };
                let horizon = journal.ledger.propose(scope, holds.allow(class, visible));
                (horizon, horizon > journal.ledger.logged(scope))
            });
        drop(journal);
        if rows_moved || catalog_moved {
            // A node that has just been demoted has nothing more to log.
            drop(self.log(self.term(), &Record::Horizon { database, rows, catalog }, &[]));
        }
        drop(proposing);
    }

    /// What this node's own snapshots and slots need of `database`.
    pub(crate) fn local_holds(&self, database: Oid) -> Holds {
        Holds::snapshot(self.readers.oldest(Some(database)))
            .and(self.slots.holds(Audience::ThisNode(database)))
    }

    /// Holds logged horizons back to what this node's own readers allow. Nothing is removed past
    /// these, so a conflict delays clean-up and never replay.
    pub(crate) fn usable(&self, mut logged: Horizons) -> Horizons {
        for (scope, horizon) in &mut logged {
            *horizon = self.local_holds(scope.database).allow(scope.class, *horizon);
        }
        logged
    }

    /// This standby's needs, with those of all below it.
    pub fn feedback(&self) -> Feedback {
        if !self.config.current().hot_standby_feedback {
            return Feedback::default();
        }
        let reservation = self.reservations.lock().pending();
        let holds = Holds::snapshot(Some(self.visible()))
            .and(Holds::snapshot(self.readers.oldest(None)))
            .and(self.slots.holds(Audience::Upstream))
            .and(self.senders.holds());
        Feedback { holds, reservation }
    }

    /// Asks the primary to confirm a `catalog_xmin` that is already in a slot or a sender here.
    pub fn ask_reservation(&self) -> Ticket {
        let ticket = self.reservations.lock().ask();
        self.reservations_changed.notify();
        ticket
    }

    /// Records the upstream's answer.
    pub fn settle_reservation(&self, ticket: Ticket, answer: Answer) {
        self.reservations.lock().settle(ticket, answer);
        self.reservations_changed.notify();
    }

    /// Fires on each request and answer. A change of settings can bring an answer too.
    pub fn reservations_changed(&self) -> &Notifier {
        &self.reservations_changed
    }

    /// The answer to a request for `wanted`, once there is one. A primary has it at once.
    pub fn reservation_answer(&self, ticket: Ticket, wanted: CommitNo) -> Option<Answer> {
        if self.in_recovery() {
            let sends_feedback = self.config.current().hot_standby_feedback;
            return if sends_feedback {
                self.reservations.lock().answer(ticket)
            } else {
                Some(Answer::Refused)
            };
        }
        // A horizon that was computed before the hold was in place is appended before this.
        let _proposing = self.proposing.lock();
        let journal = self.lock_journal();
        let catalog_xmin = journal.ledger.horizons().into_values().fold(wanted, CommitNo::max);
        Some(Answer::Granted(Grant { catalog_xmin, position: journal.end }))
    }
}
