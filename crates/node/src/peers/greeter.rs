//! The thread that keeps trying the peers which this node has business with.
//!
//! - A primary greets each peer that is not streaming from it, until that peer has answered as a
//!   standby. So an old primary is told as soon as it can be reached, or finds out by asking.
//! - A standby greets the candidate that holds its promise, until the promotion has an outcome.
//! - A standby greets an upstream that it has refused for being on an old timeline.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use wakeline_peers::{Address, PeerRole, PeerState};
use wakeline_types::sync::Mutex;
use wakeline_types::{Latch, Result, SqlState, Thread, TimelineId, world};

use super::Outcome;
use crate::identity::HeldPromise;
use crate::node::Node;

/// Nobody waits for a round, so a peer that is only slow gets longer than a promotion gives it.
const ROUND_TIME: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Greeter {
    latch: Arc<Latch>,
    outdated_upstreams: Mutex<BTreeSet<Address>>,
    thread: Mutex<Option<Thread>>,
}

impl Greeter {
    pub fn start(&self, node: Arc<Node>) -> Result<()> {
        let thread = Thread::spawn("greeter", move || Rounds::new(&node).run())?;
        *self.thread.lock() = Some(thread);
        Ok(())
    }

    /// Has the thread look again, after a change of role or a new promise.
    pub fn wake(&self) {
        self.latch.set();
    }

    pub fn tell_outdated_upstream(&self, address: Address) {
        self.outdated_upstreams.lock().insert(address);
        self.wake();
    }

    /// Call it after [`Peers::stop`](super::Peers::stop).
    pub fn join(&self) {
        let thread = self.thread.lock().take();
        thread.into_iter().for_each(Thread::join);
    }
}

struct Rounds<'a> {
    node: &'a Node,
    /// The peers that need no more greeting while this node is the primary of `timeline`.
    settled: BTreeSet<Address>,
    timeline: TimelineId,
    /// The last thing that was warned of, so that it is not repeated at every round.
    warning: String,
}

impl Rounds<'_> {
    fn new(node: &Node) -> Rounds<'_> {
        let timeline = node.engine.wal().segments().timeline();
        Rounds { node, settled: BTreeSet::new(), timeline, warning: String::new() }
    }

    fn run(mut self) {
        let Node { peers, greeter, engine, .. } = self.node;
        let notifiers = [&peers.stopped, engine.senders().standby_left()];
        let _subscriptions = notifiers.map(|notifier| notifier.subscribe(&greeter.latch));
        let mut pause = FIRST_PAUSE;
        while !peers.is_stopping() {
            if self.round() {
                greeter.latch.wait(Some(world::now() + pause));
                pause = (pause * 2).min(LONGEST_PAUSE);
            } else {
                greeter.latch.wait(None);
                pause = FIRST_PAUSE;
            }
        }
    }

    /// Returns whether there was anyone to greet.
    fn round(&mut self) -> bool {
        let peers = &self.node.peers;
        let held = peers.identity.held();
        let ours = peers.state();
        let mut addresses = std::mem::take(&mut *self.node.greeter.outdated_upstreams.lock());
        if self.node.engine.in_recovery() {
            let undecided = ours.outstanding_promise().filter(|it| it.candidate.is_some());
            addresses.extend(undecided.map(|promise| promise.address.clone()));
        } else {
            addresses.extend(self.unsettled_peers(&ours));
        }
        if addresses.is_empty() {
            return false;
        }
        for (address, outcome) in peers.greet_within(ROUND_TIME, addresses) {
            if let Err(cause) = self.take_outcome(&ours, &held, &address, outcome)
                && !peers.is_stopping()
            {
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
        let mut addresses = self.node.peers.known_addresses(ours);
        let connected = self.node.engine.connected_standbys();
        for (id, address) in ours.roster.iter().flat_map(|roster| roster.addresses()) {
            if connected.contains(&id) {
                addresses.remove(address);
                // It is greeted again when it leaves, since it may be leaving to be promoted.
                self.settled.remove(address);
            }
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
        if held.promise.as_ref().is_some_and(|promise| promise.is_taken_back(&theirs)) {
            let _role = self.node.lock_role()?;
            self.node.without_receiver(|| self.node.release_promise(held))?;
        }
        self.node.hear(&theirs, address)?;

        let promise = theirs.outstanding_promise().filter(|it| it.is_outstanding(&ours.history));
        match promise.filter(|_| ours.role == PeerRole::Primary) {
            Some(promise) => self.warn(format!(
                "the standby {address} has promised timeline {} to {}, and takes no log from here; \
                 if that server is gone for good, run \"wakeline promote --force\" on this one",
                promise.timeline, promise.address
            )),
            None if theirs.role == PeerRole::Standby || theirs.id == ours.id => {
                self.settled.insert(address.clone());
            }
            None => {}
        }
        Ok(())
    }

    fn warn(&mut self, warning: String) {
        if self.warning != warning {
            tracing::warn!("{warning}");
            self.warning = warning;
        }
    }
}

impl Node {
    /// Forgets a promise that its candidate has taken back, unless it has been given again since
    /// it was `held`. The caller holds the role's lock.
    pub fn release_promise(&self, held: &HeldPromise) -> Result<()> {
        let identity = &self.peers.identity;
        let Some(promise) = held.promise.as_ref().filter(|_| identity.held() == *held) else {
            return Ok(());
        };
        tracing::info!(
            "{} has given up its promotion to timeline {}",
            promise.address,
            promise.timeline
        );
        identity.save_promise(None)
    }
}
