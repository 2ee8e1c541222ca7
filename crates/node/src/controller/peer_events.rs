//! What this node does when a peer asks it something, or tells it of a newer timeline.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use wakeline_election::{Envelope, Event, Message};
use wakeline_engine::RosterRecord;
use wakeline_peers::{Address, PeerRequest, PeerRole, PeerState, Promise, Question, Successor};
use wakeline_rpc::Roles;
use wakeline_types::world::Safeguard;
use wakeline_types::{Lsn, Result, TimelineId};

use super::role::{Intent, RoleChange};
use super::{Controller, no_longer_primary};
use crate::directory::unusable;
use crate::identity::HeldPromise;

/// The most log in one answer.
const FETCH_BYTES: u64 = 1 << 20;

impl Controller {
    /// Carries out the request of a peer at `address`. Returns the log that it asked for, if any.
    pub(super) fn answer(&self, request: PeerRequest, address: &Address) -> Result<Bytes> {
        let PeerRequest { from, question } = request;
        match question {
            Question::Greet => self.learn_from(&from, address)?,
            Question::Promise { timeline } => self.give_promise(&from, timeline, address)?,
            Question::FetchLog { start, end } => return self.read_log_for(&from, start, end),
            Question::FinalEnd => self.restart_receiver()?,
            Question::Follow { primary } => self.follow(&primary)?,
            Question::HandOver => self.hand_over_to(from.id)?,
        }
        Ok(Bytes::new())
    }

    /// Acts on what the peer at `address` knows of a newer timeline. A primary becomes a standby,
    /// and a standby stops taking log from the old primary.
    pub(super) fn learn_from(&self, peer: &PeerState, address: &Address) -> Result<()> {
        if self.peers.identity.membership().is_some() {
            self.tell_election_of(peer, address);
            return Ok(());
        }
        // Most greetings bring no news, and must not wait for a change of role.
        if self.news_from(peer, address).is_none() {
            return Ok(());
        }
        let mut change = self.lock_role()?;
        let Some(successor) = self.news_from(peer, address) else { return Ok(()) };
        if change.holds_primary_role() {
            self.step_down(&mut change, successor);
        } else {
            change.stop_receiving()?;
            self.peers.identity.note_timeline(successor.timeline, &successor.address)?;
        }
        change.settle()
    }

    /// A member changes its role only through its election. A primary that was forced sends no
    /// heartbeats to the members that it has left behind, so its greeting counts as one.
    fn tell_election_of(&self, peer: &PeerState, address: &Address) {
        let history = self.node.engine.wal().segments().history();
        let Some((group, successor)) = self.group().zip(peer.successor_of(&history, address))
        else {
            return;
        };
        let timeline = successor.timeline;
        if peer.role == PeerRole::Primary && peer.history.timeline() == timeline {
            let envelope = Envelope {
                from: peer.id,
                to: group.id,
                contact: peer.contact.clone(),
                message: Message::Heartbeat { timeline, has_forked: true },
                healthy: BTreeSet::new(),
            };
            group.deliver(envelope, address.clone());
        } else {
            group.report(Event::SawTimeline(timeline));
        }
    }

    /// The timeline that `peer` knows to have replaced this node's, if this node has yet to act.
    fn news_from(&self, peer: &PeerState, address: &Address) -> Option<Successor> {
        let engine = &self.node.engine;
        let history = engine.wal().segments().history();
        let successor = peer.successor_of(&history, address)?;
        let must_act = if engine.in_recovery() {
            successor.timeline > history.timeline()
                && self.peers.identity.is_news(successor.timeline)
                && !self.peers.is_restoring()
        } else {
            Safeguard::StepDown.stands()
        };
        must_act.then_some(successor)
    }

    /// Writes stop first, and stay stopped even if the disk cannot record why.
    fn step_down(&self, change: &mut RoleChange<'_>, successor: Successor) {
        change.stop_writing(Duration::ZERO, Intent::StepDown(successor));
        self.dismiss_slot_readers();
        // Standbys that name several hosts then look for the primary again.
        let senders = self.node.engine.senders().list();
        for standby in senders.iter().filter(|sender| sender.identity.is_some()) {
            standby.backend.terminate(no_longer_primary());
        }
    }

    /// Gives the promise if this node is free to. Its state then shows whether it did.
    fn give_promise(
        &self,
        candidate: &PeerState,
        timeline: TimelineId,
        address: &Address,
    ) -> Result<()> {
        // Two candidates would otherwise wait for each other's lock.
        if self.peers.role() != PeerRole::Standby || self.peers.identity.membership().is_some() {
            return Ok(());
        }
        let mut change = self.begin_change()?;
        change.stop_receiving()?;
        // With the receiver stopped, neither the history nor the log can change any more.
        let ours = self.peers.state();
        let is_high_enough =
            timeline > ours.newest_timeline() && timeline >= self.peers.identity.lowest_timeline();
        if is_high_enough
            && ours.would_promise(candidate)
            && !candidate.history.is_apart_from(&ours.history)
        {
            let address = address.clone();
            tracing::info!("promised timeline {timeline} to {address}, which is being promoted");
            let promise = Promise { timeline, address, candidate: Some(candidate.id) };
            self.peers.identity.save_promise(Some(promise))?;
        }
        change.settle()
    }

    /// Forgets a promise if the state of its `candidate` shows that it has been taken back. `held`
    /// is the promise from before the candidate was asked: one that was given again since stands.
    pub(super) fn release_promise(
        &self,
        change: &mut RoleChange<'_>,
        held: &HeldPromise,
        candidate: &PeerState,
    ) -> Result<()> {
        let identity = &self.peers.identity;
        // A member's promise is its vote, which only a higher one replaces.
        let may_release = identity.held() == *held && identity.membership().is_none();
        let Some(promise) = held.taken_back_by(candidate).filter(|_| may_release) else {
            return Ok(());
        };
        let Promise { address, timeline, .. } = promise;
        tracing::info!("{address} has given up its promotion to timeline {timeline}");
        change.stop_receiving()?;
        // The promise may have replaced the note that the candidate's own timeline has begun. That
        // note comes back in the same write, so this node is never free to follow an older primary.
        let ours = self.node.engine.wal().segments().history();
        let begun = candidate.successor_of(&ours, address);
        let begun = begun.filter(|successor| successor.timeline > ours.timeline());
        identity.save_promise(begun.map(|it| Promise::to_primary(it.timeline, it.address)))
    }

    fn restart_receiver(&self) -> Result<()> {
        // A candidate may be waiting for the caller, which holds its own lock meanwhile.
        if self.peers.role() == PeerRole::Candidate {
            return Err(unusable("it is being promoted".into()));
        }
        let mut change = self.begin_change()?;
        change.stop_receiving()?;
        change.settle()
    }

    fn read_log_for(&self, caller: &PeerState, start: Lsn, end: Lsn) -> Result<Bytes> {
        let candidate = self.peers.identity.promise().and_then(|promise| promise.candidate);
        let is_primary = |logged: Arc<RosterRecord>| logged.roster.primary.id == caller.id;
        if candidate != Some(caller.id)
            && !self.node.engine.roster().newest()?.is_some_and(is_primary)
        {
            let message =
                "only this node's primary, or the holder of its promise, may fetch its log";
            return Err(unusable(message.into()));
        }
        let wal = self.node.engine.wal();
        let end = end.min(wal.flushed());
        if start >= end {
            return Err(unusable(format!("the log here ends at {}", wal.flushed())));
        }
        let _hold = self.node.engine.slots().hold_log();
        wal.reader().bytes(start, end.min(start + FETCH_BYTES)).map(Bytes::copy_from_slice)
    }
}
