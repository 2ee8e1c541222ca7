//! A lone primary's dealings with its [early standbys](wakeline_engine::EarlyStandbys): choosing them, and
//! fetching back what a power loss has left with them alone.

use std::collections::{BTreeMap, BTreeSet};

use wakeline_engine::StandbyAddresses;
use wakeline_peers::{Address, NodeId, PeerState, Question, Successor};
use wakeline_types::{Error, Pid, Result};

use super::Controller;
use crate::directory::unusable;
use crate::peers::{Outcome, Survey};

/// A standby that fails this many trials in one connection is not tried again until it reconnects.
const TRIALS_MAX: u32 = 5;

/// Keeps the early standbys up to date. They are those that ordinary commits cannot do without, so that
/// waiting for one after a power loss costs little. Each must first pass a trial fetch.
#[derive(Default)]
pub(super) struct EarlySending {
    /// By the sender that serves the standby.
    failed_trials: BTreeMap<Pid, u32>,
}

impl EarlySending {
    /// Returns whether a trial has failed that is to be repeated.
    pub fn review(&mut self, controller: &Controller) -> Result<bool> {
        let engine = &controller.node.engine;
        let mut senders = engine.sync_rep().indispensable_senders();
        senders.retain(|_| controller.group().is_none());
        self.failed_trials.retain(|pid, _| senders.iter().any(|it| it.backend.pid == *pid));
        let current = engine.early_standbys().current();
        let mut wanted = StandbyAddresses::new();
        let mut must_retry = false;
        for sender in &senders {
            let Some(standby) = &sender.identity else { continue };
            let (id, address) = (standby.id, &standby.address);
            let failures = self.failed_trials.entry(sender.backend.pid).or_default();
            if current.get(&id) != Some(address) {
                if *failures == TRIALS_MAX {
                    continue;
                }
                if let Err(cause) = controller.try_fetching(id, address) {
                    *failures += 1;
                    must_retry |= *failures < TRIALS_MAX;
                    if *failures == TRIALS_MAX {
                        tracing::info!(
                            "the standby {address} is sent only flushed log, because this server could not \
                             fetch any back from it: {}",
                            cause.message
                        );
                    }
                    continue;
                }
            }
            wanted.insert(id, address.clone());
        }
        if wanted != current {
            engine.send_early_to(wanted)?;
        }
        Ok(must_retry)
    }
}

impl Controller {
    /// Fetches one byte from a standby, to prove that this node can reach it and is let in.
    fn try_fetching(&self, id: NodeId, address: &Address) -> Result<()> {
        let greeted = self.peers.greet(BTreeSet::from([address.clone()])).pop();
        let (conversation, reply) = answer_of(id, greeted.map(|(_, outcome)| outcome))?;
        let end = reply.state.end;
        self.peers.ask_one(conversation, Question::FetchLog { start: end.back(1), end }).map(drop)
    }

    /// For a fenced primary: appends whatever log its early standbys have beyond its own. It fails unless all
    /// of them answer. If a peer says that this primary has been replaced, it returns the successor instead.
    pub(super) fn fetch_back(&self) -> Result<Option<Successor>> {
        let engine = &self.node.engine;
        let mut awaited = engine.early_standbys().listed(engine.wal().segments().timeline())?;
        // A standby that has been let in to stream had no more log than this node.
        let connected = engine.roster().connected_standbys();
        awaited.retain(|id, _| !connected.contains(id));
        let Survey { successor, mut outcomes } = self.peers.survey(awaited.values());
        if successor.is_some() {
            return Ok(successor);
        }
        for (id, address) in awaited {
            let greeting = answer_of(id, outcomes.remove(&address));
            self.fetch_back_from(&address, greeting).map_err(|cause| unheard(&address, &cause))?;
        }
        Ok(None)
    }

    fn fetch_back_from(&self, address: &Address, greeting: Outcome) -> Result<()> {
        let (conversation, reply) = self.peers.ask_one(greeting?.0, Question::FinalEnd)?;
        let PeerState { history, end, .. } = &reply.state;
        let wal = self.node.engine.wal();
        if *history != *wal.segments().history() {
            return Err(unusable(format!("it is on timeline {}", history.timeline())));
        }
        if *end > wal.flushed() {
            tracing::info!("fetching back the log from {} to {end} from {address}", wal.flushed());
        }
        self.peers.fetch_log(conversation, &reply.state)
    }
}

/// The outcome of a greeting, if it was the node `id` that answered. There is none without a cluster key.
fn answer_of(id: NodeId, outcome: Option<Outcome>) -> Outcome {
    let (conversation, reply) =
        outcome.ok_or_else(|| unusable("it could not be asked".into()))??;
    if reply.state.id != id {
        return Err(unusable("another node has its address now".into()));
    }
    Ok((conversation, reply))
}

fn unheard(address: &Address, cause: &Error) -> Error {
    unusable(format!("the standby {address} may have log that this primary lost in its crash"))
        .detail(format!("That log could not be fetched: {}.", cause.message))
        .hint("Start that standby. If it is gone for good, run \"wakeline promote --force\" on this server.")
}
