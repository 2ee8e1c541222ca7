//! Horizons: a primary logs them, a standby holds them back by feedback, and both obey them.
//!
//! A horizon is a commit number. The row versions that were superseded at or before it may go.
//! [`Ledger`](wakeline_feedback::Ledger) has the rules, and this module gathers their inputs.

use std::sync::Arc;

use wakeline_conflict::Readers;
use wakeline_feedback::{Answer, Grant, Holds, Reservations, Senders, Ticket};
use wakeline_settings::Config;
use wakeline_slots::{Audience, Slots};
use wakeline_store::Horizons;
use wakeline_types::sync::{LockRank, Mutex, RankedMutex};
use wakeline_types::{CommitNo, Notifier, Oid};
use wakeline_wal::Record;

use crate::history::HistoryKeeper;
use crate::log::{Log, LogState};
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::role::RoleState;

/// What a standby asks its upstream to keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    pub holds: Holds,
    /// A request for a reservation that has no answer yet. `holds` already covers it.
    pub reservation: Option<Ticket>,
}

pub struct HorizonPlanner {
    config: Arc<Config>,
    role: Arc<RoleState>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    readers: Arc<Readers>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
    history: Arc<HistoryKeeper>,
    /// This lock is held from reading the holds until their horizon is in the log.
    proposing: RankedMutex<()>,
    reservations: Mutex<Reservations>,
    reservations_changed: Notifier,
}

impl HorizonPlanner {
    pub(crate) fn new(parts: &Parts, history: Arc<HistoryKeeper>) -> HorizonPlanner {
        HorizonPlanner {
            config: parts.config.clone(),
            role: parts.role.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            readers: parts.readers.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
            history,
            proposing: RankedMutex::new(LockRank::HorizonProposal, ()),
            reservations: Mutex::default(),
            reservations_changed: Notifier::default(),
        }
    }

    /// On a primary, logs a horizon for `database` if that would free any version.
    pub(crate) fn log_horizon(&self, database: Oid) {
        let _proposing = self.proposing.lock();
        // This is read first, because any snapshot or slot that the holds miss starts here or later.
        let visible = self.positions.visible();
        // History is read before the slots, because a rewind passes a hold from the one to the other.
        let holds = (self.history.holds())
            .and(Holds::snapshot(self.readers.oldest(Some(database))))
            .and(self.slots.holds(Audience::Cluster(database)))
            .and(self.senders.holds());
        if let Some(mut appender) = self.log.appender_if_primary()
            && let Some([rows, catalog]) = appender.ledger.next_horizon(database, holds, visible)
        {
            appender.append(&Record::Horizon { database, rows, catalog });
        }
    }

    /// Reads the log's state once it has every horizon that was computed before this call. Later
    /// horizons respect any hold that is in place when `read` returns.
    pub(crate) fn settled<T>(&self, read: impl FnOnce(&LogState) -> T) -> T {
        let _no_proposal = self.proposing.lock();
        read(&self.log.state())
    }

    /// What this node's own snapshots and slots need of `database`.
    pub(crate) fn local_holds(&self, database: Oid) -> Holds {
        Holds::snapshot(self.readers.oldest(Some(database)))
            .and(self.slots.holds(Audience::ThisNode(database)))
    }

    /// Lowers logged horizons to what this node's own readers allow. Clean-up goes no further, so a
    /// conflict delays clean-up and never replay.
    pub(crate) fn usable(&self, mut logged: Horizons) -> Horizons {
        for (scope, horizon) in &mut logged {
            *horizon = self.local_holds(scope.database).allow(scope.class, *horizon);
        }
        logged
    }

    /// This standby's needs, together with those of all the standbys below it.
    pub fn feedback(&self) -> Feedback {
        if !self.config.current().hot_standby_feedback {
            return Feedback::default();
        }
        let reservation = self.reservations.lock().pending();
        let holds = Holds::snapshot(Some(self.positions.visible()))
            .and(Holds::snapshot(self.readers.oldest(None)))
            .and(self.history.pinned())
            .and(self.slots.holds(Audience::Upstream))
            .and(self.senders.holds());
        Feedback { holds, reservation }
    }

    /// Asks the primary to confirm a `catalog_xmin` that a slot or a sender here already holds.
    pub fn ask_reservation(&self) -> Ticket {
        let ticket = self.reservations.lock().ask();
        self.reservations_changed.notify();
        ticket
    }

    /// Records the upstream's answer to a request.
    pub fn settle_reservation(&self, ticket: Ticket, answer: Answer) {
        self.reservations.lock().settle(ticket, answer);
        self.reservations_changed.notify();
    }

    /// Fires at each request and each answer. A change of settings can bring an answer too.
    pub fn reservations_changed(&self) -> &Notifier {
        &self.reservations_changed
    }

    /// The answer to a request for `wanted`, once there is one. A primary answers at once.
    pub fn reservation_answer(&self, ticket: Ticket, wanted: CommitNo) -> Option<Answer> {
        if !self.role.in_recovery() {
            return Some(Answer::Granted(self.settled(|state| Grant {
                catalog_xmin: state.ledger.highest_horizon().max(wanted),
                position: state.end,
            })));
        }
        if self.config.current().hot_standby_feedback {
            self.reservations.lock().answer(ticket)
        } else {
            Some(Answer::Refused)
        }
    }
}
