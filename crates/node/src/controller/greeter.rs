//! The thread that keeps trying the peers which this node has business with.
//!
//! - A primary greets each peer that is not streaming from it, until that peer has answered as a
//!   standby that knows of it. So an old primary is told as soon as it can be reached, or finds out
//!   by asking.
//! - A standby greets the candidate that holds its promise, until the promotion has an outcome.
//! - A standby greets an upstream that it has refused for being on an old timeline.
//! - A lone primary tries out the standbys to which it could send log early.
//! - A node that is fenced tries again to settle in a role.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use wakeline_peers::{Address, PeerRole, PeerState};
use wakeline_types::sync::Mutex;
use wakeline_types::{Backoff, Error, Latch, Result, SqlState, Thread, TimelineId, world};

use super::Controller;
use super::early_sending::EarlySending;
use crate::identity::HeldPromise;
use crate::peers::Outcome;

/// Nobody waits for a round, so a peer that is only slow gets longer than a promotion gives it.
const ROUND_TIME: Duration = Duration::from_secs(3);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), 2.0);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Greeter {
    latch: Arc<Latch>,
    /// Why the last change of role has left the node fenced, if it has.
    pub fenced_by: Mutex<Option<Error>>,
    outdated_upstreams: Mutex<BTreeSet<Address>>,
    thread: Mutex<Option<Thread>>,
}

impl Greeter {
    pub fn start(&self, controller: Arc<Controller>) -> Result<()> {
        let thread = Thread::spawn("greeter", move || Rounds::new(&controller).run())?;
        *self.thread.lock() = Some(thread);
        Ok(())
    }

    /// Has the thread look again, after a change of role or a new promise.
    pub fn note_role(&self, fenced_by: Option<Error>) {
        let is_fenced = fenced_by.is_some();
        let was_fenced = std::mem::replace(&mut *self.fenced_by.lock(), fenced_by).is_some();
        // A retry that has failed must not cut short the pause before the next one.
        if !(was_fenced && is_fenced) {
            self.latch.set();
        }
    }

    pub fn tell_outdated_upstream(&self, address: Address) {
        self.outdated_upstreams.lock().insert(address);
        self.latch.set();
    }

    /// Call it after [`Peers::stop`](crate::peers::Peers::stop).
    pub fn join(&self) {
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
    }
}

struct Rounds<'a> {
    controller: &'a Controller,
    /// The peers that need no more greeting while this node is the primary of `timeline`.
    settled: BTreeSet<Address>,
    timeline: TimelineId,
    early_sending: EarlySending,
    /// The last warning, which is kept so that it is not repeated at every round.
    warning: String,
}

impl Rounds<'_> {
    fn new(controller: &Controller) -> Rounds<'_> {
        let timeline = controller.node.engine.wal().segments().timeline();
        Rounds {
            controller,
            settled: BTreeSet::new(),
            timeline,
            early_sending: EarlySending::default(),
            warning: String::new(),
        }
    }

    fn run(mut self) {
        let Controller { peers, greeter, node, .. } = self.controller;
        let notifiers = [
            peers.stopped(),
            node.engine.senders().standby_left(),
            node.engine.sync_rep().members_changed(),
            node.engine.config().changed(),
        ];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(&greeter.latch));
        let mut backoff = BACKOFF;
        while !peers.is_stopping() {
            let is_fenced = self.retry_role();
            let has_trials_left = self.review_early_standbys();
            let has_greeted = self.greet();
            if is_fenced || has_greeted || has_trials_left {
                greeter.latch.wait(Some(world::now() + backoff.next_pause(LONGEST_PAUSE)));
            } else {
                greeter.latch.wait(None);
                backoff.reset();
            }
        }
    }

    /// Tries to finish a change of role that has failed. Returns whether the node is still fenced.
    fn retry_role(&mut self) -> bool {
        if self.controller.fenced_by().is_none() {
            return false;
        }
        let Err(cause) = self.controller.settle() else { return false };
        self.warn(format!(
            "this server takes no writes and follows nobody until it can finish its change of \
             role, and keeps trying: {cause}"
        ));
        true
    }

    /// Returns whether that must be done again.
    fn review_early_standbys(&mut self) -> bool {
        self.early_sending.review(self.controller).unwrap_or_else(|cause| {
            self.warn(format!("could not save the list of early standbys: {cause}"));
            true
        })
    }

    /// Returns whether there was anyone to greet.
    fn greet(&mut self) -> bool {
        let Controller { peers, greeter, node, .. } = self.controller;
        let held = peers.identity.held();
        let ours = peers.state();
        let mut addresses = std::mem::take(&mut *greeter.outdated_upstreams.lock());
        if node.engine.in_recovery() {
            let is_member = peers.identity.membership().is_some();
            let undecided =
                ours.outstanding_promise().filter(|it| it.candidate.is_some() && !is_member);
            addresses.extend(undecided.map(|promise| promise.address.clone()));
        } else {
            addresses.extend(self.unsettled_peers(&ours));
        }
        if addresses.is_empty() {
            return false;
        }
        for (address, outcome) in peers.greet_within(ROUND_TIME, addresses) {
            if let Err(cause) = self.take_outcome(&ours, &held, &address, outcome) {
                self.warn(format!("could not act on the answer of {address}: {cause}"));
            }
        }
        true
    }

    fn unsettled_peers(&mut self, ours: &PeerState) -> BTreeSet<Address> {
        if self.timeline != ours.history.timeline() {
            self.timeline = ours.history.timeline();
            self.settled.clear();
        }
        let mut addresses = self.controller.peers.known_addresses(ours);
        let connected = self.controller.node.engine.roster().connected_standbys();
        for (id, address) in ours.roster.iter().flat_map(|roster| roster.addresses()) {
            if connected.contains(&id) {
                addresses.remove(address);
                // The standby is greeted again when it leaves, since it may be leaving to be promoted.
                self.settled.remove(address);
            }
        }
        // Heartbeats tell the members all that they need.
        let members = ours.roster.iter().flat_map(|roster| roster.members.iter());
        for member in members {
            addresses.remove(&member.address);
        }
        &addresses - &self.settled
    }

    /// `held` is this node's promise from before the greeting was sent.
    fn take_outcome(
        &mut self,
        ours: &PeerState,
        held: &HeldPromise,
        address: &Address,
        outcome: Outcome,
    ) -> Result<()> {
        let theirs = match outcome {
            Ok((_, reply)) => reply.state,
            Err(cause) => {
                // Another cluster's node has the address now, or a copy does.
                if cause.code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION {
                    self.settled.insert(address.clone());
                }
                return Ok(());
            }
        };
        if held.taken_back_by(&theirs).is_some() {
            let mut change = self.controller.begin_change()?;
            self.controller.release_promise(&mut change, held, &theirs)?;
        }
        self.controller.learn_from(&theirs, address)?;

        // A standby whose roster does not name this primary might not tell it of a promotion.
        let knows_us = theirs.roster.as_ref().is_some_and(|roster| {
            roster.primary.id == ours.id && roster.timeline == ours.history.timeline()
        });
        let promise = theirs.outstanding_promise().filter(|it| it.is_outstanding(&ours.history));
        match promise.filter(|_| ours.role == PeerRole::Primary && !ours.is_in_group()) {
            Some(promise) => self.warn(format!(
                "the standby {address} has promised timeline {} to {}, and takes no log from here; \
                 if that server is gone for good, run \"wakeline promote --force\" on this one",
                promise.timeline, promise.address
            )),
            None if theirs.role == PeerRole::Standby && knows_us || theirs.id == ours.id => {
                self.settled.insert(address.clone());
            }
            None => {}
        }
        Ok(())
    }

    fn warn(&mut self, warning: String) {
        if self.warning != warning && !self.controller.peers.is_stopping() {
            tracing::warn!("{warning}");
            self.warning = warning;
        }
    }
}
