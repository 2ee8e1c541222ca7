//! What this node does when a peer asks it something, or tells it of a newer timeline.

use bytes::Bytes;
use wakeline_peers::{Address, PeerRequest, PeerRole, PeerState, Promise, Question};
use wakeline_types::world::Safeguard;
use wakeline_types::{Lsn, Result, TimelineId};

use crate::directory::unusable;
use crate::node::Node;

/// The most log in one answer.
const FETCH_BYTES: u64 = 1 << 20;

impl Node {
    /// Carries out the request of a peer at `address`. Returns the log that it asked for, if any.
    pub fn answer(&self, request: PeerRequest, address: &Address) -> Result<Bytes> {
        let PeerRequest { from, question } = request;
        match question {
            Question::Greet => self.hear(&from, address)?,
            Question::Promise { timeline } => self.give_promise(&from, timeline, address)?,
            Question::FetchLog { start, end } => return self.read_log_for(&from, start, end),
            Question::Follow { primary } => self.follow_server(&primary)?,
        }
        Ok(Bytes::new())
    }

    /// Acts on what the peer at `address` knows of a newer timeline. A primary becomes a standby,
    /// and a standby stops taking log from the old primary.
    pub fn hear(&self, peer: &PeerState, address: &Address) -> Result<()> {
        let successor = || {
            let history = self.engine.wal().segments().history();
            let successor = peer.successor_of(&history, address)?;
            let is_news = successor.timeline > history.timeline()
                && self.peers.identity.is_news(successor.timeline);
            let matters = match self.engine.in_recovery() {
                true => is_news && !self.peers.is_restoring(),
                false => Safeguard::StepDown.stands(),
            };
            matters.then_some(successor)
        };
        // Most greetings bring no news, and must not wait for a change of role.
        if successor().is_none() {
            return Ok(());
        }
        let _role = self.lock_role()?;
        let Some(successor) = successor() else { return Ok(()) };
        if !self.engine.in_recovery() {
            return self.step_down(&successor);
        }
        self.without_receiver(|| {
            self.peers.identity.note_timeline(successor.timeline, &successor.address)
        })
    }

    /// Gives the promise if this node is free to. Its state then shows whether it did.
    fn give_promise(
        &self,
        candidate: &PeerState,
        timeline: TimelineId,
        address: &Address,
    ) -> Result<()> {
        // Two candidates would otherwise wait for each other's lock.
        if self.peers.role() != PeerRole::Standby {
            return Ok(());
        }
        let _role = self.lock_role()?;
        self.without_receiver(|| {
            // With the receiver stopped, neither the history nor the log can change any more.
            let ours = self.peers.state();
            let is_high_enough = timeline > ours.history.timeline()
                && timeline >= self.peers.identity.lowest_timeline();
            if !is_high_enough
                || !ours.would_promise(candidate.id)
                || candidate.history.is_apart_from(&ours.history)
            {
                return Ok(());
            }
            let address = address.clone();
            tracing::info!("promised timeline {timeline} to {address}, which is being promoted");
            let promise = Promise { timeline, address, candidate: Some(candidate.id) };
            self.peers.identity.save_promise(Some(promise))
        })
    }

    fn read_log_for(&self, candidate: &PeerState, start: Lsn, end: Lsn) -> Result<Bytes> {
        let promise = self.peers.identity.promise();
        if promise.and_then(|promise| promise.candidate) != Some(candidate.id) {
            return Err(unusable(
                "only the holder of this node's promise may fetch its log".into(),
            ));
        }
        let wal = self.engine.wal();
        let end = end.min(wal.flushed());
        if start >= end {
            return Err(unusable(format!("the log here ends at {}", wal.flushed())));
        }
        let _hold = self.engine.slots().hold_log();
        wal.reader().bytes(start, end.min(start + FETCH_BYTES)).map(Bytes::copy_from_slice)
    }
}
