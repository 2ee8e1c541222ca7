//! The released position: how far consumers may read, so that no failover takes it back.
//!
//! The log says from where on consumers must wait, so every node knows that without asking. How
//! far the awaited standbys have got is worked out by the primary, and travels down with the log.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use wakeline_feedback::{Confirmed, Quorum, SenderStatus, SyncState};
use wakeline_types::sync::Mutex;
use wakeline_types::world::Safeguard;
use wakeline_types::{Backend, Lsn, Notifier, Pid, WaitEvent, world};
use wakeline_wal::{Payload, Record};

use crate::Engine;

/// Whom one consumer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    /// The standbys of `synchronous_standby_names`.
    pub quorum: bool,
    /// The standbys of `synchronized_standby_slots`.
    pub slots: bool,
}

/// From where on each of the two has been in force, if it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Guards {
    pub quorum_since: Option<Lsn>,
    pub slots_since: Option<Lsn>,
}

impl Guards {
    pub fn set(&mut self, quorum: bool, slots: bool, position: Lsn) {
        self.quorum_since = quorum.then(|| self.quorum_since.unwrap_or(position));
        self.slots_since = slots.then(|| self.slots_since.unwrap_or(position));
    }

    fn in_force(self) -> Guard {
        Guard { quorum: self.quorum_since.is_some(), slots: self.slots_since.is_some() }
    }
}

pub(crate) struct Release {
    state: Mutex<(Guards, Confirmed)>,
    /// The senders that commits wait for. All are woken when these change: a consumer among them
    /// waits for nobody, and a standby is told its state.
    members: Mutex<Vec<Pid>>,
    pub moved: Notifier,
    /// Fires when a primary makes commits visible.
    pub revealed: Notifier,
}

impl Release {
    pub fn new(guards: Guards, confirmed: Confirmed) -> Release {
        Release {
            state: Mutex::new((guards, confirmed)),
            members: Mutex::default(),
            moved: Notifier::default(),
            revealed: Notifier::default(),
        }
    }

    pub fn set_guards(&self, guards: Guards) {
        self.state.lock().0 = guards;
    }

    /// What was confirmed beyond a fork was another log.
    pub fn cut_back(&self, fork: Lsn) {
        let confirmed = &mut self.state.lock().1;
        *confirmed = confirmed.up_to(fork);
    }
}

impl Engine {
    /// How far a consumer that waits for `guard` may read.
    pub fn released(&self, guard: Guard) -> Lsn {
        // In this order: a guard is in place before any log after its record is applied.
        let applied = self.applied();
        if !Safeguard::ReleaseCheck.stands() {
            return applied;
        }
        let (guards, confirmed) = *self.release.state.lock();
        let limit = |wanted: bool, since: Option<Lsn>, reached: Lsn| {
            since.filter(|_| wanted).map_or(Lsn::MAX, |since| since.max(reached))
        };
        applied.min(limit(guard.quorum, guards.quorum_since, confirmed.by_quorum)).min(limit(
            guard.slots,
            guards.slots_since,
            confirmed.by_slots,
        ))
    }

    /// Fires after [`applied`](Self::applied) or [`released`](Self::released) may have moved.
    pub fn release_notifier(&self) -> &Notifier {
        &self.release.moved
    }

    /// Whom the primary waits for, as of the log that is applied here.
    pub fn guards(&self) -> Guard {
        self.release.state.lock().0.in_force()
    }

    pub fn confirmed(&self) -> Confirmed {
        self.release.state.lock().1
    }

    /// Takes word of how far the awaited standbys have got, within this node's log.
    pub fn confirm(&self, confirmed: Confirmed) {
        let mut state = self.release.state.lock();
        let before = state.1;
        state.1 = before.or(confirmed);
        let moved = state.1 != before;
        drop(state);
        if moved {
            self.release.moved.notify();
        }
    }

    /// Puts the settings that name standbys into force. Call it after each reload.
    pub fn apply_settings(&self) {
        self.refresh_node_name();
        let mut journal = self.journal.lock();
        if self.term().is_primary() {
            self.log_roster(&mut journal);
            self.log_guards(&mut journal);
        }
        drop(journal);
        self.review_standbys();
        self.reveal();
        self.release.moved.notify();
    }

    pub(crate) fn log_guards(&self, journal: &mut crate::journal::Journal) {
        let settings = self.config.current();
        let (quorum, slots) =
            (settings.synchronous_standbys().is_some(), !settings.synchronized_slots().is_empty());
        if journal.guards.in_force() != (Guard { quorum, slots }) {
            self.append(journal, &Record::Guards { quorum, slots }, Payload::new(&[]));
        }
        self.waiting.await_quorum(quorum);
    }

    /// On a primary, releases the consumers and then the commits that its standbys' reports allow.
    pub fn review_standbys(&self) {
        let guards = self.guards();
        if self.in_recovery() || !(guards.quorum || guards.slots) {
            return;
        }
        self.review_admissions();
        let settings = self.config.current();
        let position = |name: &String| {
            self.slots.get(name).ok().filter(|slot| slot.state.logical.is_none())?.state.restart_lsn
        };
        let by_slots =
            settings.synchronized_slots().iter().map(position).min().flatten().unwrap_or_default();
        let (by_quorum, reached, members) = self
            .with_quorum(|quorum, senders| {
                let pids = senders.iter().map(|sender| sender.backend.pid);
                let members: Vec<_> = pids.filter(|pid| quorum.includes(*pid)).collect();
                (quorum.released(), quorum.reached(), members)
            })
            .unwrap_or_default();
        if std::mem::replace(&mut *self.release.members.lock(), members.clone()) != members {
            self.release.moved.notify();
        }
        self.confirm(Confirmed { by_quorum, by_slots });
        if self.waiting.reach(reached) {
            self.reveal();
        }
    }

    /// `None` unless this is a primary with synchronous standbys.
    fn with_quorum<T>(&self, read: impl FnOnce(&Quorum<'_>, &[SenderStatus]) -> T) -> Option<T> {
        let wanted =
            self.config.current().synchronous_standbys().filter(|_| !self.in_recovery())?;
        let senders = self.senders.list();
        Some(read(&Quorum::new(&wanted, &senders), &senders))
    }

    /// Gives the synchronous standbys that are connected until `deadline` to flush the log so far.
    pub(crate) fn offer_to_standbys(&self, backend: &Backend, deadline: Instant) {
        let (end, _subscription) = (self.applied(), self.release.moved.subscribe(backend.latch()));
        while self.released(Guard { quorum: true, slots: false }) < end
            && self.with_quorum(|quorum, _| quorum.has_physical_member()) == Some(true)
            && world::now() < deadline
        {
            backend
                .showing(WaitEvent::new("IPC", "SyncRep"), || backend.latch().wait(Some(deadline)));
        }
    }

    /// Whether commits may come to wait for a consumer of this name. Quicker than the next.
    pub fn names_consumer(&self, application_name: &str) -> bool {
        self.config
            .current()
            .synchronous_standbys()
            .is_some_and(|wanted| wanted.lists(application_name))
    }

    /// Whether commits wait for this sender's client.
    pub fn is_synchronous(&self, pid: Pid) -> bool {
        self.with_quorum(|quorum, _| quorum.includes(pid)) == Some(true)
    }

    /// This sender's `sync_state`, if commits wait for any standby.
    pub fn sync_state(&self, pid: Pid) -> Option<SyncState> {
        self.with_quorum(|quorum, senders| {
            let sender = senders.iter().find(|sender| sender.backend.pid == pid)?;
            Some(quorum.standing(sender).1)
        })?
    }

    /// Whether no consumer of a failover slot gets anything that this standby lacks.
    pub fn release_depends_on(&self, pid: Pid, slot: Option<&str>) -> bool {
        let synchronized =
            |slot| self.config.current().synchronized_slots().iter().any(|name| name == slot);
        self.with_quorum(|quorum, _| quorum.depends_on(pid)) == Some(true)
            || !self.in_recovery() && slot.is_some_and(synchronized)
    }

    /// The rows of `pg_stat_replication`, each with its `sync_priority` and `sync_state`.
    pub fn sender_views(&self) -> Vec<(SenderStatus, (usize, SyncState))> {
        self.with_quorum(|quorum, senders| {
            senders.iter().map(|sender| (sender.clone(), quorum.standing(sender))).collect()
        })
        .unwrap_or_else(|| {
            self.senders.list().into_iter().map(|sender| (sender, (0, SyncState::Async))).collect()
        })
    }

    /// Says whom a consumer at `position` waits for, if anyone.
    pub fn awaited_by(&self, guard: Guard, position: Lsn) -> Option<String> {
        let (settings, applied) = (self.config.current(), self.applied());
        let holds_back = |only: Guard| self.released(only) <= position && position < applied;
        let (setting, value) = match guard {
            Guard { quorum: true, .. } if holds_back(Guard { quorum: true, slots: false }) => {
                ("synchronous_standby_names", &settings.synchronous_standby_names)
            }
            Guard { slots: true, .. } if holds_back(Guard { quorum: false, slots: true }) => {
                ("synchronized_standby_slots", &settings.synchronized_standby_slots)
            }
            _ => return None,
        };
        Some(if self.in_recovery() {
            format!("the primary's {setting}")
        } else {
            format!("{setting} = '{}'", value.escape_debug())
        })
    }
}
