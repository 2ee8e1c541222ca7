//! A candidate's dealings with its peers: asking them, taking their promises, and fetching the log
//! of the furthest. `wakeline_peers::judge_promotion` decides what their answers allow.

use std::collections::{BTreeMap, BTreeSet};

use wakeline_peers::{
    Address, Answer, Mandate, NodeId, PeerState, Question, furthest, highest_timeline,
    judge_promotion,
};
use wakeline_timeline::LogMatch;
use wakeline_types::{Result, TimelineId};

use super::Controller;
use super::role::RoleChange;
use crate::directory::unusable;
use crate::peers::Conversation;

/// The node must show as a candidate for as long as this lives.
pub(super) struct Canvass<'a> {
    controller: &'a Controller,
    /// This node's state, with the last roster in its log, replayed or not.
    ours: PeerState,
    greeted: BTreeSet<Address>,
    answers: Vec<Answer>,
    conversations: BTreeMap<NodeId, Conversation>,
    /// The peers that have been asked for their promise.
    asked: BTreeSet<NodeId>,
}

impl<'a> Canvass<'a> {
    /// Asks every known peer for its state, which binds none of them.
    pub fn begin(controller: &'a Controller, change: &mut RoleChange<'_>) -> Result<Canvass<'a>> {
        let mut canvass = Canvass {
            controller,
            ours: controller.peers.state(),
            greeted: BTreeSet::new(),
            answers: Vec::new(),
            conversations: BTreeMap::new(),
            asked: BTreeSet::new(),
        };
        canvass.greet_new_peers(change)?;
        Ok(canvass)
    }

    pub fn ours(&self) -> &PeerState {
        &self.ours
    }

    pub fn answers(&self) -> &[Answer] {
        &self.answers
    }

    /// Decides whether the promotion may go on. Until promises have been taken, the peers that
    /// would give one count as having done so.
    pub fn judge(&self) -> Result<Mandate> {
        judge_promotion(&self.ours, &self.answers)
    }

    /// The highest timeline that is in use or promised to another, here or on a peer.
    pub fn highest_timeline(&self) -> TimelineId {
        highest_timeline(&self.ours, &self.answers)
    }

    /// Reads this node's state again, and greets the peers that it or any answer has newly named.
    /// Returns whether there were any.
    pub fn greet_new_peers(&mut self, change: &mut RoleChange<'_>) -> Result<bool> {
        let peers = &self.controller.peers;
        let greeted_before = self.greeted.len();
        loop {
            self.read_own_state()?;
            let states = self.answers.iter().map(|answer| &answer.state).chain([&self.ours]);
            let mut known: BTreeSet<_> = states.flat_map(|it| peers.known_addresses(it)).collect();
            known.extend(self.ours.outstanding_promise().map(|promise| promise.address.clone()));
            // A standby of this node is on no roster, but the primary's setting may name it.
            let senders = self.controller.node.engine.senders().list();
            known.extend(
                senders.iter().filter_map(|it| Some(it.identity.as_ref()?.address.clone())),
            );
            let new = &known - &self.greeted;
            if new.is_empty() {
                return Ok(self.greeted.len() > greeted_before);
            }
            self.greeted.extend(new.iter().cloned());
            let held = peers.identity.held();
            for (address, outcome) in peers.greet(new) {
                match outcome {
                    Ok((conversation, reply)) => {
                        self.controller.release_promise(change, &held, &reply.state)?;
                        self.add_answer(address, conversation, reply.state);
                    }
                    Err(cause) => tracing::info!("could not ask {address}: {}", cause.message),
                }
            }
        }
    }

    /// Asks those that would promise, and have not been asked, to promise `timeline`.
    pub fn take_promises(&mut self, timeline: TimelineId) {
        let mut askable = Vec::new();
        let mut conversations = Vec::new();
        for answer in self.answers.iter_mut().filter(|answer| answer.promises) {
            if self.asked.insert(answer.state.id)
                && let Some(conversation) = self.conversations.remove(&answer.state.id)
            {
                conversations.push(conversation);
                askable.push(answer);
            }
        }
        let outcomes = self.controller.peers.ask(conversations, Question::Promise { timeline });
        for (answer, outcome) in askable.into_iter().zip(outcomes) {
            match outcome {
                Ok((conversation, reply)) => {
                    answer.promises = reply.state.has_promised(self.ours.id, timeline);
                    answer.state = reply.state;
                    self.conversations.insert(answer.state.id, conversation);
                }
                Err(cause) => {
                    answer.promises = false;
                    tracing::warn!("could not get the promise of {}: {cause}", answer.address);
                }
            }
        }
    }

    /// Appends what the furthest promiser has beyond this log. Nothing else may be appending.
    pub fn fetch_from_furthest(&mut self) -> Result<()> {
        self.read_own_state()?;
        let Some(source) = furthest(&self.ours, &self.answers).cloned() else { return Ok(()) };
        let Answer { address, state, .. } = &source;
        if self.ours.history.compare(self.ours.end, &state.history) != LogMatch::Follows {
            // There is nothing to continue this log with, and the next count says so.
            return Ok(());
        }
        tracing::info!("fetching the log from {} to {} from {address}", self.ours.end, state.end);
        let fetched = match self.conversations.remove(&state.id) {
            Some(conversation) => self.controller.peers.fetch_log(conversation, state),
            None => Err(unusable("its call has ended".into())),
        };
        fetched.map_err(|cause| {
            unusable(format!("cannot promote: {address} has more log, which could not be fetched"))
                .detail(format!("The cause: {}.", cause.message))
                .hint("Try again, or promote that server instead.")
        })
    }

    fn read_own_state(&mut self) -> Result<()> {
        self.ours = self.controller.peers.state();
        self.ours.roster =
            self.controller.node.engine.roster().newest()?.map(|it| it.roster.clone());
        Ok(())
    }

    fn add_answer(&mut self, address: Address, conversation: Conversation, state: PeerState) {
        // One node can be known by several addresses.
        let is_known = state.id == self.ours.id
            || self.answers.iter().any(|answer| answer.state.id == state.id);
        if is_known || state.history.is_apart_from(&self.ours.history) {
            return;
        }
        self.conversations.insert(state.id, conversation);
        self.answers.push(Answer { address, promises: state.would_promise(&self.ours), state });
    }
}
