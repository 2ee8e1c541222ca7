//! The changes of role that elections ask for. The `elector` thread makes them, one at a time.

use std::sync::Arc;
use std::time::Duration;

use wakeline_election::{Action, Ballot, Election, Event};
use wakeline_peers::{Address, ElectionCause, Promise};
use wakeline_settings::PinnedUpstream;
use wakeline_types::world::{self, Safeguard};
use wakeline_types::{BackendKind, Lsn, Result, TimelineId};

use super::Controller;
use super::role::{Intent, RoleChange};
use crate::directory::{WAS_PRIMARY, unusable};
use crate::group::{Duty, Group, last_record, way_to_member};

/// The pause before a member tries again to follow, after a failure such as a full disk.
const RETRY_TIME: Duration = Duration::from_millis(200);

/// What the elector still has to do when no new duty has come.
enum Pending {
    Nothing,
    /// This member has won, and waits for a majority to flush its first record.
    Office {
        first_record: Lsn,
        cause: ElectionCause,
    },
    Retry {
        action: Action,
        address: Option<Address>,
    },
}

impl Controller {
    /// Begins to take part in elections, if this node is a member. A primary begins as the leader.
    pub(super) fn start_elections(&self) -> Result<()> {
        let identity = &self.peers.identity;
        let Some(membership) = identity.membership() else { return Ok(()) };
        let engine = &self.node.engine;
        let timeline = engine.wal().segments().timeline();
        let beginning = if engine.in_recovery() {
            Election::start(identity.id, timeline.max(identity.lowest_timeline()))
        } else {
            Election::found(identity.id, timeline)
        };
        let controller = self.this.upgrade().expect("the caller holds the controller");
        let group = Group::start(
            engine.clone(),
            self.node.runtime.clone(),
            (identity.id, membership.key),
            beginning,
            move |group| controller.run_elector(group),
        )?;
        *self.group.lock() = Some(group);
        Ok(())
    }

    /// A leader resigns first. The caller must not be within a change of role.
    pub(super) fn stop_elections(&self) {
        let group = self.group.lock().take();
        group.inspect(|group| group.stop());
    }

    pub fn group(&self) -> Option<Arc<Group>> {
        self.group.lock().clone()
    }

    fn run_elector(&self, group: &Group) {
        let positions = self.node.engine.positions();
        let latch = &group.duties.latch;
        let mut pending = Pending::Nothing;
        loop {
            pending = match (group.duties.take(), pending) {
                (Some(Duty::Stop), _) => return,
                (Some(Duty::Act { action, address }), _) => self.act(group, action, address),
                (None, Pending::Nothing) => {
                    latch.wait(None);
                    Pending::Nothing
                }
                (None, Pending::Retry { action, address }) => {
                    latch.wait(Some(world::now() + RETRY_TIME));
                    match group.duties.take() {
                        Some(Duty::Stop) => return,
                        Some(Duty::Act { action, address }) => self.act(group, action, address),
                        None => self.act(group, action, address),
                    }
                }
                (None, Pending::Office { first_record, cause }) => {
                    let _subscription = positions.notifiers().committed.subscribe(latch);
                    if positions.confirmed().by_majority < first_record {
                        latch.wait(None);
                        Pending::Office { first_record, cause }
                    } else {
                        if let Err(cause) = self.take_office(cause) {
                            tracing::warn!("could not become the primary: {cause}");
                            group.report(Event::Resign);
                        }
                        Pending::Nothing
                    }
                }
            };
        }
    }

    fn act(&self, group: &Group, action: Action, address: Option<Address>) -> Pending {
        let outcome = self.lock_role().and_then(|mut change| {
            self.stand_still(&mut change)?;
            let pending = match action {
                Action::Promise(ballot) => self.promise_vote(group, ballot, address.as_ref()),
                Action::Follow { timeline, .. } => self.follow_leader(timeline, address.as_ref()),
                Action::Lead { timeline, cause } => self.lead(group, &change, timeline, cause),
                Action::StepDown | Action::Send { .. } | Action::Arm(_) => Ok(Pending::Nothing),
            };
            pending.and_then(|pending| change.settle().map(|()| pending))
        });
        outcome.unwrap_or_else(|cause| {
            tracing::warn!("could not do this member's part in an election: {cause}");
            match action {
                Action::Follow { .. } => return Pending::Retry { action, address },
                Action::Lead { .. } => group.report(Event::Resign),
                // A vote that is not given costs one election.
                _ => {}
            }
            Pending::Nothing
        })
    }

    /// Stops writing, receiving and counting. The member then follows nobody until it is told to.
    fn stand_still(&self, change: &mut RoleChange<'_>) -> Result<()> {
        self.node.engine.positions().stop_leading();
        if change.holds_primary_role() {
            self.resign_office(change, Duration::ZERO);
        }
        let stopped = change.stop_receiving();
        self.node.engine.config().pin_upstream(Some(PinnedUpstream::default()));
        stopped.map(drop)
    }

    /// Stops taking writes. Commits that are waiting get `grace` more to hear from the majority.
    pub(super) fn resign_office(&self, change: &mut RoleChange<'_>, grace: Duration) {
        change.stop_writing(grace, Intent::Receive);
        tracing::info!("stepped down, and takes no more writes");
        self.dismiss_clients();
        // Standbys that only follow then look for the new primary. A member moves when it is told.
        let engine = &self.node.engine;
        let members = engine.roster().leaders_members();
        for sender in engine.senders().list() {
            if sender.identity.is_some_and(|standby| members.get(standby.id).is_none()) {
                sender.backend.terminate(super::no_longer_primary());
            }
        }
    }

    fn promise_vote(
        &self,
        group: &Group,
        ballot: Ballot,
        address: Option<&Address>,
    ) -> Result<Pending> {
        let address = address.cloned().ok_or_else(unlisted)?;
        let promise =
            Promise { timeline: ballot.timeline, address, candidate: Some(ballot.candidate) };
        if Safeguard::SyncVote.stands() {
            self.peers.identity.save_promise(Some(promise))?;
        }
        group.report(Event::Promised { ballot, last_record: last_record(&self.node.engine) });
        Ok(Pending::Nothing)
    }

    fn follow_leader(&self, timeline: TimelineId, address: Option<&Address>) -> Result<Pending> {
        let address = address.ok_or_else(unlisted)?;
        let identity = &self.peers.identity;
        // The address is kept too, since a restart that must rewind compares its log with that node.
        let promise = Promise::to_primary(timeline, address.clone());
        if identity.promise().as_ref() != Some(&promise) && Safeguard::SyncVote.stands() {
            identity.save_promise(Some(promise))?;
        }
        let engine = &self.node.engine;
        if self.node.directory.has(WAS_PRIMARY) {
            // The standbys of these slots have gone to the new primary.
            engine.slots().drop_physical()?;
        }
        let conninfo = way_to_member(&engine.config().current(), address)?.to_string();
        let slot = identity.id.member_slot();
        engine.config().pin_upstream(Some(PinnedUpstream { conninfo, slot }));
        Ok(Pending::Nothing)
    }

    fn lead(
        &self,
        group: &Group,
        change: &RoleChange<'_>,
        timeline: TimelineId,
        cause: ElectionCause,
    ) -> Result<Pending> {
        let first_record = change.lead(timeline)?;
        tracing::info!("won the election for timeline {timeline}: {}", cause.describe());
        group.report(Event::Forked(timeline));
        Ok(Pending::Office { first_record, cause })
    }

    fn take_office(&self, cause: ElectionCause) -> Result<()> {
        let mut change = self.begin_change()?;
        self.node.directory.mark(WAS_PRIMARY)?;
        change.stop_receiving()?;
        change.take_office(cause);
        let history = self.node.engine.wal().segments().history();
        let fork = history.forks().last().map_or(Lsn::ZERO, |fork| fork.position);
        tracing::info!("elected as the primary: timeline {} begins at {fork}", history.timeline());
        if let Err(cause) = self.keep_log_for_members() {
            tracing::warn!("could not make a slot for a member that is away: {cause}");
        }
        Ok(())
    }

    /// Makes a slot for each member that is away, so that it can catch up when it returns.
    fn keep_log_for_members(&self) -> Result<()> {
        let engine = &self.node.engine;
        let backend = engine.backends().register(BackendKind::Worker("elector"))?;
        let connection =
            wakeline_engine::Connection::new(engine.clone(), Arc::clone(&backend), None)?;
        let oldest = engine.wal().segments().oldest();
        let members = engine.roster().leaders_members();
        for member in members.ids().filter(|member| *member != self.peers.identity.id) {
            let name = member.member_slot();
            if engine.slots().get(&name).is_err() {
                connection.create_physical_slot_at(&name, false, Some(oldest))?;
            }
        }
        Ok(())
    }
}

fn unlisted() -> wakeline_types::Error {
    unusable("the member has no known address".into())
}
