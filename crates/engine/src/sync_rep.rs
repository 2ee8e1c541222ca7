//! Synchronous replication on a primary: turning the standbys' reports into released log and
//! acknowledged commits.
//!
//! [`Quorum`] decides which standbys count, and [`Release`](wakeline_feedback::Release) how far
//! consumers may read. The log says from where on consumers must wait, so every node knows that.
//! How far the standbys have got is worked out here, and travels to them with the log.

use std::sync::Arc;
use std::time::Instant;

use wakeline_feedback::{Confirmed, Quorum, SenderStatus, Senders, SyncState, SyncWait};
use wakeline_settings::{Config, SynchronousCommit};
use wakeline_slots::Slots;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Lsn, Notifier, Pid, Result, world};
use wakeline_wal::{Record, Wal};

use crate::commit::{AWAITING_STANDBYS, Commits};
use crate::log::{Appender, Log};
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::role::RoleState;
use crate::roster::RosterKeeper;

pub struct SyncRep {
    config: Arc<Config>,
    role: Arc<RoleState>,
    wal: Arc<Wal>,
    log: Arc<Log>,
    positions: Arc<LogPositions>,
    slots: Arc<Slots>,
    senders: Arc<Senders>,
    commits: Arc<Commits>,
    roster: Arc<RosterKeeper>,
    /// The senders that commits waited for at the last review.
    members: Mutex<Vec<Pid>>,
    members_changed: Notifier,
}

impl SyncRep {
    pub(crate) fn new(parts: &Parts, commits: Arc<Commits>, roster: Arc<RosterKeeper>) -> SyncRep {
        SyncRep {
            config: parts.config.clone(),
            role: parts.role.clone(),
            wal: parts.wal.clone(),
            log: parts.log.clone(),
            positions: parts.positions.clone(),
            slots: parts.slots.clone(),
            senders: parts.senders.clone(),
            commits,
            roster,
            members: Mutex::default(),
            members_changed: Notifier::default(),
        }
    }

    /// Puts the settings that name standbys into force. Call it after each reload.
    pub fn apply_settings(&self) {
        self.roster.refresh_node_name();
        if let Some(mut appender) = self.log.appender_if_primary() {
            self.log_settings(&mut appender);
        }
        self.review_standbys();
        self.commits.release_waiters();
        self.positions.notifiers().release.notify();
    }

    /// Logs the roster, and which standbys consumers must wait for, if either has changed.
    pub(crate) fn log_settings(&self, appender: &mut Appender<'_>) {
        self.roster.log_if_changed(appender);
        let settings = self.config.current();
        let quorum = settings.synchronous_standbys().is_some();
        let slots = !settings.synchronized_slots().is_empty();
        if appender.sync_config.in_force() != (SyncWait { quorum, slots }) {
            appender.append(&Record::Guards { quorum, slots });
        }
        self.commits.await_quorum(quorum);
    }

    /// On a primary, releases the log and then the commits that the standbys' reports allow.
    pub fn review_standbys(&self) {
        self.review_majority();
        if self.role.in_recovery() || self.positions.sync_waits() == SyncWait::NONE {
            return;
        }
        self.roster.review_admissions();
        let by_slots = self.flushed_by_synchronized_slots();
        let (by_quorum, reached, members) = self
            .with_quorum(|quorum, senders| {
                let pids = senders.iter().map(|sender| sender.backend.pid);
                let members: Vec<_> = pids.filter(|pid| quorum.includes(*pid)).collect();
                (quorum.released(), quorum.reached(), members)
            })
            .unwrap_or_default();
        let earlier_members = std::mem::replace(&mut *self.members.lock(), members.clone());
        if earlier_members != members {
            // Every sender looks again. A consumer that has become a member stops waiting for the
            // quorum, and a standby is told its new `sync_state`.
            self.positions.notifiers().release.notify();
            self.members_changed.notify();
        }
        self.positions.confirm(Confirmed { by_quorum, by_slots, ..Confirmed::default() });
        self.commits.note_quorum(reached);
    }

    /// On the leader of a group, commits the log that a majority has flushed. This begins before
    /// the leader takes writes, since it may take none until its first record is committed.
    fn review_majority(&self) {
        let Some(first_record) = self.positions.leading_from() else { return };
        // The positions are read before the list. A position beyond a change of the list must be
        // counted by the new list, and the list is replaced before that change can be flushed.
        let own_flush = self.wal.flushed();
        let senders = self.senders.list();
        let members = self.roster.leaders_members();
        let own_id = self.roster.node_id();
        let reported = |id, position: fn(&SenderStatus) -> Option<Lsn>| {
            if Some(id) == own_id {
                return Some(own_flush);
            }
            let is_its = |it: &&SenderStatus| it.identity.as_ref().is_some_and(|it| it.id == id);
            // No standby has what it was never sent, whatever it says.
            senders.iter().filter(is_its).filter_map(|it| position(it).min(it.sent)).max()
        };
        let by_majority =
            members.committed(first_record, |id| reported(id, |it| it.positions.flushed));
        let replayed = members.reached_by_majority(|id| reported(id, |it| it.positions.replayed));
        self.positions.confirm(Confirmed { by_majority, ..Confirmed::default() });
        self.commits.note_majority(replayed.min(by_majority));
        self.roster.review_admissions();
    }

    /// Takes account of standbys' slots that may have been dropped or advanced by hand.
    pub(crate) fn review_slots(&self) {
        self.roster.review();
        self.review_standbys();
    }

    /// Takes a standby that is gone for good off the roster. `wanted` is its id or its address.
    pub fn drop_peer(&self, wanted: &str) -> Result<()> {
        self.roster.unlist_standby(wanted)?;
        self.review_standbys();
        Ok(())
    }

    /// How far all of `synchronized_standby_slots` have got. A missing slot has got nowhere.
    fn flushed_by_synchronized_slots(&self) -> Lsn {
        let position = |name: &String| {
            let slot = self.slots.get(name).ok()?.state;
            slot.restart_lsn.filter(|_| slot.is_physical())
        };
        let settings = self.config.current();
        settings.synchronized_slots().iter().map(position).min().flatten().unwrap_or_default()
    }

    /// Returns `None` unless this is a primary with synchronous standbys.
    fn with_quorum<T>(&self, read: impl FnOnce(&Quorum<'_>, &[SenderStatus]) -> T) -> Option<T> {
        if self.role.in_recovery() {
            return None;
        }
        let wanted = self.config.current().synchronous_standbys()?;
        let senders = self.senders.list();
        Some(read(&Quorum::new(&wanted, &senders), &senders))
    }

    /// Gives the connected synchronous standbys until `deadline` to flush the log so far.
    pub(crate) fn wait_briefly(&self, backend: &Backend, deadline: Instant) {
        let end = self.positions.applied();
        let _subscription = self.positions.notifiers().release.subscribe(backend.latch());
        while self.positions.released(SyncWait::QUORUM) < end
            && self.with_quorum(|quorum, _| quorum.has_physical_member()) == Some(true)
            && world::now() < deadline
        {
            backend.showing(AWAITING_STANDBYS, || backend.latch().wait(Some(deadline)));
        }
    }

    /// Whether `synchronous_standby_names` lists this name. Unlike
    /// [`is_synchronous`](Self::is_synchronous), it does not look at the senders.
    pub fn lists_name(&self, application_name: &str) -> bool {
        let wanted = self.config.current().synchronous_standbys();
        wanted.is_some_and(|wanted| wanted.lists(application_name))
    }

    /// Whether commits wait for the client of this sender.
    pub fn is_synchronous(&self, pid: Pid) -> bool {
        self.with_quorum(|quorum, _| quorum.includes(pid)) == Some(true)
    }

    /// The senders of the standbys without which no commit at the node's own level can complete.
    pub fn indispensable_senders(&self) -> Vec<SenderStatus> {
        if self.config.current().synchronous_commit <= SynchronousCommit::Local {
            return Vec::new();
        }
        let own_name = self.roster.node_name();
        let found =
            self.with_quorum(|quorum, _| quorum.indispensable(&own_name).cloned().collect());
        found.unwrap_or_default()
    }

    /// Fires when other senders than before are the ones that commits wait for.
    pub fn members_changed(&self) -> &Notifier {
        &self.members_changed
    }

    /// This sender's `sync_state`, if commits wait for any standby.
    pub fn sync_state(&self, pid: Pid) -> Option<SyncState> {
        self.with_quorum(|quorum, senders| {
            let sender = senders.iter().find(|sender| sender.backend.pid == pid)?;
            Some(quorum.priority_and_state(sender).1)
        })?
    }

    /// Whether this standby has all that is released to the consumers of failover slots.
    pub fn release_depends_on(&self, pid: Pid, slot: Option<&str>) -> bool {
        let is_synchronized =
            |slot| self.config.current().synchronized_slots().iter().any(|name| name == slot);
        self.with_quorum(|quorum, _| quorum.depends_on(pid)) == Some(true)
            || !self.role.in_recovery() && slot.is_some_and(is_synchronized)
    }

    /// The rows of `pg_stat_replication`, each with its `sync_priority` and `sync_state`.
    pub fn sender_views(&self) -> Vec<(SenderStatus, (usize, SyncState))> {
        let ranked = self.with_quorum(|quorum, senders| {
            let view = |sender: &SenderStatus| (sender.clone(), quorum.priority_and_state(sender));
            senders.iter().map(view).collect()
        });
        ranked.unwrap_or_else(|| {
            self.senders.list().into_iter().map(|sender| (sender, (0, SyncState::Async))).collect()
        })
    }

    /// Names the setting whose standbys keep a consumer waiting at `position`, if any do.
    pub fn describe_wait(&self, wait: SyncWait, position: Lsn) -> Option<String> {
        let settings = self.config.current();
        let has_more = position < self.positions.applied();
        let holds_back = |only| has_more && self.positions.released(only) <= position;
        if has_more && self.positions.committed() <= position {
            return Some("the group, of which a majority must have the log".into());
        }
        let (setting, value) = if wait.quorum && holds_back(SyncWait::QUORUM) {
            ("synchronous_standby_names", &settings.synchronous_standby_names)
        } else if wait.slots && holds_back(SyncWait::SLOTS) {
            ("synchronized_standby_slots", &settings.synchronized_standby_slots)
        } else {
            return None;
        };
        Some(if self.role.in_recovery() {
            format!("the primary's {setting}")
        } else {
            format!("{setting} = '{}'", value.escape_debug())
        })
    }
}
