//! What an operator asks of a group: to add a member, to remove one, and to move the primary.

use std::collections::BTreeSet;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_election::Event;
use wakeline_engine::Role;
use wakeline_peers::{
    Address, ClusterKey, Contact, Member, Members, NodeId, Question, judge_forcing,
};
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::block_on;
use wakeline_proto::{Client, PromoteRequest, SwitchoverResponse, from_status};
use wakeline_rpc::{Joiner, PromotionKind};
use wakeline_settings::{ConnInfo, PinnedUpstream};
use wakeline_types::{Backend, BackendKind, Error, Latch, Lsn, Result, SqlState, world};
use wakeline_walreceiver::{SystemIdentity, find_upstream};

use super::canvass::Canvass;
use super::role::RoleChange;
use super::{Controller, NodeParts};
use crate::directory::unusable;
use crate::group::Group;
use crate::identity::Membership;

/// How long the primary tries to connect to a node that asks to join.
const PROBE_TIME: Duration = Duration::from_secs(3);
/// How long a candidate has to catch up before the primary hands over to it, and again after.
const CATCH_UP_TIME: Duration = Duration::from_secs(3);
/// How long commits in flight have to hear from the majority when the primary hands over.
const SETTLING_TIME: Duration = Duration::from_secs(1);

fn not_primary() -> Error {
    Error::new(SqlState::CANNOT_CONNECT_NOW, "this server is not the primary")
        .hint("Ask the primary, or try again when the group has elected one.")
}

impl Controller {
    pub(super) fn admit(&self, joiner: Joiner, backend: &Backend) -> Result<ClusterKey> {
        let engine = &self.node.engine;
        if engine.in_recovery() {
            return Err(not_primary());
        }
        if let Some(theirs) = &joiner.identity {
            require_same_cluster(&SystemIdentity::of(engine), theirs)?;
        }
        let founder = self.as_founder(&joiner.primary);
        let with_joiner = |members: &Members| {
            self.join_order.lock().admit(&joiner.member.address, joiner.sent, world::now())?;
            let first = Members::from_iter([founder.clone()]);
            let members = if members.is_empty() { &first } else { members };
            members.with(joiner.member.clone(), &self.connected())
        };
        // A name that is taken is the likelier mistake, so it is reported before the address is tried.
        with_joiner(&engine.roster().members())?;
        require_reachable(&joiner.member.address)?;
        if self.group().is_some() {
            engine.roster().change_members(backend, with_joiner)?;
        } else {
            // The list comes first. A primary that finds itself listed after a crash finishes this.
            let change = self.begin_change()?;
            engine.roster().change_members(backend, with_joiner)?;
            self.found_group(&change)?;
        }
        tracing::info!(
            "\"{}\" at {} is joining the group",
            joiner.member.name,
            joiner.member.address
        );
        self.drop_slots_of_former_members();
        engine.roster().cluster_key()?.ok_or_else(not_primary)
    }

    /// This primary as the first member of a group. `found_at` is where the joiner has reached it.
    fn as_founder(&self, found_at: &Address) -> Member {
        let settings = self.node.engine.config().current();
        let address = Contact::of(&settings).advertised().unwrap_or_else(|| found_at.clone());
        let name = Some(settings.cluster_name.clone()).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| address.to_string());
        Member { id: self.peers.identity.id, name, address, is_voter: true }
    }

    /// Makes a primary that its own log lists as the only voter a member, and the leader.
    pub(super) fn found_group(&self, change: &RoleChange<'_>) -> Result<()> {
        let NodeParts { engine, directory, .. } = &self.node;
        let identity = &self.peers.identity;
        let is_listed = engine.roster().members().is_voter(identity.id);
        let Some(key) =
            engine.roster().cluster_key()?.filter(|_| is_listed && self.group().is_none())
        else {
            return Ok(());
        };
        change.lead_alone()?;
        if identity.membership().is_none() {
            identity.save_membership(Some(Membership::new(key, &self.node.overrides)))?;
        }
        engine.config().pin_upstream(Some(PinnedUpstream::default()));
        self.start_elections()?;
        // A member always starts as a standby, even if its node file is lost.
        directory.set_role(Role::Standby)
    }

    pub(super) fn remove(&self, name: &str, backend: &Arc<Backend>) -> Result<()> {
        let engine = &self.node.engine;
        if engine.roster().members().is_empty() {
            return Err(unusable("this cluster has no members".into())
                .hint("A group begins when a server is started with --join."));
        }
        let group = self.group().filter(|_| !engine.in_recovery()).ok_or_else(not_primary)?;
        engine.roster().change_members(backend, |members| {
            members.without(name, group.id, &(&self.connected() & &group.status().healthy))
        })?;
        tracing::info!("\"{name}\" has been removed from the group");
        self.drop_slots_of_former_members();
        Ok(())
    }

    /// A former member that is still streaming keeps its slot, as a standby with no vote.
    fn drop_slots_of_former_members(&self) {
        let engine = &self.node.engine;
        let listed =
            Vec::from_iter(engine.roster().leaders_members().ids().map(NodeId::member_slot));
        let drop_all = || -> Result<()> {
            let backend = engine.backends().register(BackendKind::Worker("elector"))?;
            for slot in engine.slots().list() {
                let name = slot.state.name.as_str();
                let is_former = NodeId::is_member_slot(name) && !listed.iter().any(|it| it == name);
                if is_former && slot.state.logical.is_none() && slot.active_pid.is_none() {
                    engine.slots().drop_slot(name, &backend, false)?;
                }
            }
            Ok(())
        };
        if let Err(cause) = drop_all() {
            tracing::warn!("could not drop the slot of a former member: {cause}");
        }
    }

    /// This node, and the standbys that stream from it.
    fn connected(&self) -> BTreeSet<NodeId> {
        let standbys = self.node.engine.roster().connected_standbys();
        standbys.into_iter().chain([self.peers.identity.id]).collect()
    }

    pub(super) fn promote_member(&self, group: &Group, kind: PromotionKind) -> Result<Vec<String>> {
        if !self.node.engine.in_recovery() {
            return Err(unusable("this server is already the primary".into()));
        }
        match kind {
            PromotionKind::Failover => self.stand_for_election(group).map(|()| Vec::new()),
            PromotionKind::Switchover { .. } => {
                Err(unusable("a member becomes the primary only by election".into()))
            }
            PromotionKind::Forced | PromotionKind::Detached => self.promote_without_election(kind),
        }
    }

    /// A primary that is running is asked to stop writing first. Its log would otherwise be ahead of
    /// this one at any moment, and this member would lose.
    fn stand_for_election(&self, group: &Group) -> Result<()> {
        let engine = &self.node.engine;
        let members = engine.roster().members();
        if !members.is_voter(group.id) {
            return Err(unusable("cannot promote: this server has no vote in its group".into())
                .hint("A member that has joined gets its vote when it has caught up. One that was removed must be started with --join."));
        }
        let leader = group.status().leader.and_then(|leader| members.get(leader));
        let greeted = self.peers.greet(leader.map(|it| it.address.clone()).into_iter().collect());
        for (conversation, _) in greeted.into_iter().filter_map(|(_, outcome)| outcome.ok()) {
            match self.peers.ask_one(conversation, Question::HandOver) {
                Err(refusal) if refusal.code == SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE => {
                    return Err(refusal);
                }
                _ => {}
            }
        }

        let latch = Arc::<Latch>::default();
        let notifiers = [&group.status_changed, engine.config().changed(), self.peers.stopped()];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(&latch));
        let stands_before = group.status().stands;
        group.report(Event::Stand);
        while engine.in_recovery() {
            let status = group.status();
            let may_win = status.is_candidate || status.leader == Some(group.id);
            if status.stands > stands_before && !may_win || self.peers.is_stopping() {
                return Err(unusable("cannot promote: this server has lost the election".into())
                    .detail("A majority of the voters must be running, and have no more log than it.")
                    .hint("\"wakeline member list\" shows the primary. If a majority is gone for good, use --force."));
            }
            latch.wait(None);
        }
        Ok(())
    }

    /// On the primary: stops writing, lets `candidate` catch up, and resigns.
    pub(super) fn hand_over_to(&self, candidate: NodeId) -> Result<()> {
        let engine = &self.node.engine;
        let Some(group) = self.group().filter(|_| !engine.in_recovery()) else { return Ok(()) };
        if !self.await_flush_by(candidate, engine.wal().flushed(), world::now() + CATCH_UP_TIME) {
            return Err(unusable(
                "cannot promote: this server has not caught up with the primary".into(),
            )
            .hint("The primary goes on. Try again when this server is streaming from it."));
        }
        let mut change = self.begin_change()?;
        if change.holds_primary_role() {
            self.resign_office(&mut change, SETTLING_TIME);
            self.await_flush_by(candidate, engine.wal().flushed(), world::now() + CATCH_UP_TIME);
            group.report(Event::Resign);
        }
        Ok(())
    }

    fn await_flush_by(&self, standby: NodeId, end: Lsn, deadline: Instant) -> bool {
        let senders = self.node.engine.senders();
        let latch = Arc::<Latch>::default();
        let _subscription = senders.flushes_changed().subscribe(&latch);
        let has_flushed = || {
            senders.list().iter().any(|sender| {
                sender.identity.as_ref().is_some_and(|it| it.id == standby)
                    && sender.positions.flushed >= Some(end)
            })
        };
        while !has_flushed() && world::now() < deadline {
            latch.wait(Some(deadline));
        }
        has_flushed()
    }

    /// A switchover in a group is a promotion of the other member.
    pub(super) fn switch_over_in_group(&self, to: &ConnInfo) -> Result<SwitchoverResponse> {
        let NodeParts { engine, runtime, .. } = &self.node;
        if engine.in_recovery() {
            return Err(unusable("this server is a standby".into())
                .hint("Ask the primary for a switchover."));
        }
        let transferee = find_upstream(runtime, to, None)?;
        transferee.lineage.require_same_cluster(&SystemIdentity::of(engine))?;
        let client = Some(Client::new(&transferee.target, "wakeline switchover"));
        let request = PromoteRequest { client, ..PromoteRequest::default() };
        let began = world::now();
        let promoted = block_on(runtime, ClusterClient::new(transferee.channel).promote(request));
        let history = promoted.map_err(from_status)?.into_inner().lineage.unwrap_or_default();
        let fork = history.parse_history()?.forks().last().map_or(Lsn::ZERO, |fork| fork.position);
        Ok(SwitchoverResponse {
            timeline: history.timeline,
            fork: fork.0,
            pause_micros: (world::now() - began).as_micros() as u64,
            ..SwitchoverResponse::default()
        })
    }

    /// Makes a group of one, or with `Detached` a copy that is in no group.
    fn promote_without_election(&self, kind: PromotionKind) -> Result<Vec<String>> {
        let _alone = self.leaving_elections.lock();
        if !self.node.engine.in_recovery() {
            return Err(unusable("this server is already the primary".into()));
        }
        let is_forced = kind == PromotionKind::Forced;
        if is_forced {
            // This is asked first too, so that a refusal does not take this member out of elections.
            let canvass = Canvass::begin(self, &mut self.begin_change()?)?;
            judge_forcing(canvass.ours(), canvass.answers())?;
        }
        self.stop_elections();
        let mut change = self.lock_role()?;
        let promoted = self.run_promotion(&mut change, kind);
        let engine = &self.node.engine;
        if engine.in_recovery() {
            self.start_elections()?;
        } else if engine.roster().members().is_empty() {
            self.peers.identity.save_membership(None)?;
            engine.config().pin_upstream(None);
        } else {
            self.found_group(&change)?;
            self.drop_slots_of_former_members();
        }
        promoted
    }
}

fn require_same_cluster(ours: &SystemIdentity, theirs: &SystemIdentity) -> Result<()> {
    let reason = if theirs.system != ours.system {
        format!("Its system identifier is {}, and the group's is {}.", theirs.system, ours.system)
    } else if theirs.history.is_apart_from(&ours.history) {
        "One of the two is a copy of the other, and has been a cluster of its own since.".to_owned()
    } else {
        return Ok(());
    };
    Err(unusable("cannot join: the data directory belongs to another cluster".into())
        .detail(reason)
        .hint("Correct --join, or name an empty directory."))
}

/// A member that the others cannot reach could vote for nobody. A simulated node opens no port.
fn require_reachable(address: &Address) -> Result<()> {
    if world::simulated().is_some() {
        return Ok(());
    }
    let connect = || {
        let mut outcome = Err(std::io::ErrorKind::NotFound.into());
        for socket in (address.host.as_str(), address.port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&socket, PROBE_TIME));
        }
        outcome
    };
    connect().map(drop).map_err(|cause| {
        unusable(format!("cannot join: the primary cannot reach this server at {address}"))
            .detail(format!("The cause: {cause}."))
            .hint("Set listen_addresses so that the other members can connect, and advertised_address if they must use another address.")
    })
}
