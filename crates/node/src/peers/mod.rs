//! This node among its peers: what it says of itself, and how it asks them.

mod conversation;
mod fetch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use wakeline_engine::Engine;
use wakeline_peers::{Address, Contact, PeerRequest, PeerRole, PeerState, Question, Successor};
use wakeline_proto::tasks::Task;
use wakeline_settings::ConnInfo;
use wakeline_timeline::ForkKind;
use wakeline_types::{Error, Latch, Notifier, Result, SqlState, world};

pub(crate) use self::conversation::{Conversation, Reply};
use crate::identity::Identity;

/// How long a promotion or a start waits for peers that may be gone.
const GREETING_TIME: Duration = Duration::from_secs(1);
/// How long to wait for a peer that is known to be running.
pub(crate) const REQUEST_TIME: Duration = Duration::from_secs(10);

/// The options of `primary_conninfo` that say how to log in, and that hold no secret.
const LOGIN_OPTIONS: [&str; 7] =
    ["user", "passfile", "sslmode", "sslrootcert", "sslcrl", "channel_binding", "require_auth"];

pub(crate) struct Peers {
    engine: Arc<Engine>,
    runtime: Handle,
    pub identity: Identity,
    /// Whether recovery reads the archive alone, which ends with this node as a copy.
    restores_archive: AtomicBool,
    is_candidate: AtomicBool,
    is_stopping: AtomicBool,
    stopped: Notifier,
}

/// Shows the node to its peers as a candidate, until it is dropped.
pub(crate) struct Candidacy<'a>(&'a Peers);

impl Drop for Candidacy<'_> {
    fn drop(&mut self) {
        self.0.is_candidate.store(false, Ordering::Release);
    }
}

/// The result of asking one peer. A peer that has answered can be asked more.
pub(crate) type Outcome = Result<(Conversation, Reply)>;

/// What a primary has learned from its peers before its first write.
pub(crate) struct Survey {
    /// The timeline that has replaced its own, if one has.
    pub successor: Option<Successor>,
    pub outcomes: BTreeMap<Address, Outcome>,
}

impl Peers {
    pub fn new(
        engine: Arc<Engine>,
        runtime: Handle,
        identity: Identity,
        restores_archive: bool,
    ) -> Peers {
        Peers {
            engine,
            runtime,
            identity,
            restores_archive: restores_archive.into(),
            is_candidate: false.into(),
            is_stopping: false.into(),
            stopped: Notifier::default(),
        }
    }

    /// Only the controller calls this, within a change of role.
    pub fn stand(&self) -> Candidacy<'_> {
        self.is_candidate.store(true, Ordering::Release);
        Candidacy(self)
    }

    /// Whether a promotion would leave out log that the cluster has, and so must make a copy.
    pub fn is_restoring(&self) -> bool {
        self.restores_archive.load(Ordering::Acquire)
            || self.engine.replay().recovery_target().is_some()
    }

    /// Notes that this node has become a primary, which ends any recovery from the archive.
    pub fn end_restoring(&self) {
        self.restores_archive.store(false, Ordering::Release);
    }

    pub fn role(&self) -> PeerRole {
        if self.is_candidate.load(Ordering::Acquire) {
            PeerRole::Candidate
        } else if !self.engine.in_recovery() {
            PeerRole::Primary
        } else if self.is_restoring() {
            PeerRole::Restoring
        } else {
            PeerRole::Standby
        }
    }

    pub fn state(&self) -> PeerState {
        // The role is read first. A promiser that is told of no candidacy and of the old history
        // takes its promise back, so it must never get the old history of a finished promotion.
        let role = self.role();
        let promise = self.identity.promise();
        let end = self.engine.wal().flushed();
        let history = self.engine.wal().segments().history().as_ref().clone();
        let settings = self.engine.config().current();
        PeerState {
            id: self.identity.id,
            name: self.engine.roster().node_name(),
            contact: Contact::of(&settings),
            role,
            history,
            end,
            promise,
            roster: self.engine.roster().applied().map(|logged| logged.roster.clone()),
            login_options: login_options(&settings.upstream()).to_string(),
        }
    }

    /// The nodes in `state`'s roster, and the hosts that this node has followed. A copy knows
    /// neither its original nor any of that cluster's standbys.
    pub fn known_addresses(&self, state: &PeerState) -> BTreeSet<Address> {
        let listed = state.roster.iter().flat_map(|roster| roster.addresses());
        let listed = listed.filter(|(id, _)| *id != self.identity.id);
        let mut addresses: BTreeSet<_> = listed.map(|(_, address)| address.clone()).collect();
        let settings = self.engine.config().current();
        let is_copy = state.history.forks().last().is_some_and(|it| it.kind() == ForkKind::Copy);
        let has_left_upstream = is_copy && state.role == PeerRole::Primary;
        if !settings.primary_conninfo.is_empty() && !has_left_upstream {
            let upstreams = settings.upstream().servers().unwrap_or_default();
            addresses.extend(upstreams.iter().map(Address::of));
        }
        addresses
    }

    /// Exchanges states with all of `addresses` at once, for [`GREETING_TIME`] at most.
    pub fn greet(&self, addresses: BTreeSet<Address>) -> Vec<(Address, Outcome)> {
        self.greet_within(GREETING_TIME, addresses)
    }

    pub fn greet_within(
        &self,
        limit: Duration,
        addresses: BTreeSet<Address>,
    ) -> Vec<(Address, Outcome)> {
        let Ok(Some(key)) = self.engine.roster().cluster_key() else { return Vec::new() };
        let request = PeerRequest { from: self.state(), question: Question::Greet };
        let upstream = self.engine.config().current().upstream();
        let greetings = addresses.iter().map(|address| {
            let server = way_to_peer(&upstream, address);
            let request = request.clone();
            async move {
                let mut conversation = Conversation::open(&server?, key).await?;
                conversation.ask(&request).await.map(|reply| (conversation, reply))
            }
        });
        let outcomes = self.gather(limit, greetings);
        addresses.into_iter().zip(outcomes).collect()
    }

    /// Puts `question` to peers that have been greeted, all at once.
    pub fn ask(&self, conversations: Vec<Conversation>, question: Question) -> Vec<Outcome> {
        let request = PeerRequest { from: self.state(), question };
        let questions = conversations.into_iter().map(|mut conversation| {
            let request = request.clone();
            async move { conversation.ask(&request).await.map(|reply| (conversation, reply)) }
        });
        self.gather(REQUEST_TIME, questions)
    }

    pub fn ask_one(&self, conversation: Conversation, question: Question) -> Outcome {
        self.ask(vec![conversation], question).remove(0)
    }

    /// For a primary that has yet to take a write: greets its peers, and the standbys at `also`.
    pub fn survey<'a>(&self, also: impl Iterator<Item = &'a Address>) -> Survey {
        let mut ours = self.state();
        ours.role = PeerRole::Primary;
        let mut addresses = self.known_addresses(&ours);
        addresses.extend(also.cloned());
        let outcomes: BTreeMap<_, _> = self.greet(addresses).into_iter().collect();
        let successors = outcomes.iter().filter_map(|(address, outcome)| {
            let (_, reply) = outcome.as_ref().ok()?;
            reply.state.successor_of(&ours.history, address)
        });
        Survey { successor: successors.max_by_key(|successor| successor.timeline), outcomes }
    }

    /// Ends every wait for a peer, now and from now on.
    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Release);
        self.stopped.notify();
    }

    pub fn stopped(&self) -> &Notifier {
        &self.stopped
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Acquire)
    }

    /// Runs `calls` side by side. Those that outlast `limit` are given up.
    fn gather(
        &self,
        limit: Duration,
        calls: impl Iterator<Item = impl Future<Output = Outcome> + Send + 'static>,
    ) -> Vec<Outcome> {
        let latch = Arc::<Latch>::default();
        let _subscription = self.stopped.subscribe(&latch);
        let deadline = world::now() + limit;
        let start = |call| {
            let (sender, outcome) = oneshot::channel::<Outcome>();
            let latch = latch.clone();
            let task = Task::spawn(&self.runtime, async move {
                drop(sender.send(call.await));
                latch.set();
            });
            (task, outcome)
        };
        let running: Vec<_> = calls.map(start).collect();
        while running.iter().any(|(_, outcome)| outcome.is_empty())
            && world::now() < deadline
            && !self.is_stopping()
        {
            latch.wait(Some(deadline));
        }
        let silent = |_| Err(Error::new(SqlState::CONNECTION_FAILURE, "it did not answer in time"));
        running
            .into_iter()
            .map(|(_, mut outcome)| outcome.try_recv().unwrap_or_else(silent))
            .collect()
    }
}

/// Only those options of `server` that say how to log in.
pub(crate) fn login_options(server: &ConnInfo) -> ConnInfo {
    let mut options = ConnInfo::default();
    for key in LOGIN_OPTIONS {
        options.set(key, server.get(key).unwrap_or_default()).expect("it was a valid option");
    }
    options
}

/// A peer is reached with TLS if the upstream is, and trusted by the same authorities. Its name is
/// not checked, since its address is often just the one that its connections come from. The
/// cluster key proves who it is.
fn way_to_peer(upstream: &ConnInfo, address: &Address) -> Result<ConnInfo> {
    let mut server = ConnInfo::default().at(&address.host, &address.port.to_string())?;
    match (upstream.get("sslmode"), upstream.get("sslrootcert")) {
        (_, Some("system")) => server.set("sslmode", "require")?,
        (Some("require" | "verify-ca" | "verify-full"), authorities) => {
            server.set("sslmode", "require")?;
            server.set("sslrootcert", authorities.unwrap_or_default())?;
        }
        _ => {}
    }
    Ok(server)
}
