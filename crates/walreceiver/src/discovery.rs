//! Finding the node to follow among those that a connection string names.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use wakeline_engine::Engine;
use wakeline_peers::{Address, MEMBER_USER, NodeId, Session};
use wakeline_proto::channel::Channel;
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::{Task, block_on, within};
use wakeline_proto::{self as proto, Client, IdentifyRequest, from_status};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_timeline::History;
use wakeline_types::{Error, Lsn, Result, SqlState, SystemId};

const ANSWER_TIME: Duration = Duration::from_secs(10);
/// Once one host is suitable, how long to wait for each further answer, which may offer a newer
/// timeline.
const STRAGGLER_TIME: Duration = Duration::from_millis(200);

/// A node's system identifier and timeline history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemIdentity {
    pub system: SystemId,
    pub history: History,
}

impl SystemIdentity {
    pub fn of(engine: &Engine) -> SystemIdentity {
        let segments = engine.wal().segments();
        SystemIdentity { system: segments.system(), history: History::clone(&segments.history()) }
    }

    pub fn to_message(&self) -> proto::Lineage {
        proto::Lineage::new(self.system, &self.history)
    }

    /// Refuses an `upstream` of another cluster.
    pub fn require_same_cluster(&self, upstream: &SystemIdentity) -> Result<()> {
        if self.system == upstream.system {
            return Ok(());
        }
        let message = "database system identifier differs between the primary and standby";
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(format!("The primary's identifier is {}, the standby's identifier is {}.", upstream.system, self.system))
            .hint("They are different clusters. Correct primary_conninfo, or make the standby from a backup of that server."))
    }

    /// Refuses to give up the log after `position` for an `upstream` that is only a copy, such as
    /// an old backup that was started in the place of the primary.
    pub fn require_no_copy(&self, upstream: &SystemIdentity, position: Lsn) -> Result<()> {
        if !upstream.history.is_copy_of(&self.history) {
            return Ok(());
        }
        let message = format!("the upstream server is a copy, and lacks the log after {position}");
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail("It was started from a backup, recovered from the archive, or detached.")
            .hint("To keep the later commits, promote this standby. To follow the copy, make this standby again in an empty directory."))
    }
}

/// A node, as it described itself.
#[derive(Clone, Debug)]
pub struct Found {
    /// The connection string, reduced to this node's host.
    pub target: ConnInfo,
    pub channel: Channel,
    pub lineage: SystemIdentity,
    pub primary: bool,
    /// The oldest position in the node's log. `flushed` is the log's end.
    pub oldest: Lsn,
    pub flushed: Lsn,
    pub application_name: String,
    pub slot: String,
    /// The role that the node logs in as when it is a standby.
    pub user: String,
    /// Where the members of its group are.
    pub members: Vec<Address>,
    pub member_ids: Vec<NodeId>,
    pub is_member: bool,
}

/// The servers among which to look for an upstream.
#[derive(Clone, PartialEq)]
pub(crate) struct Hosts {
    named: ConnInfo,
    /// The members of a group that this node only follows. Any of them may be the primary.
    members: Vec<Address>,
}

impl Hosts {
    pub fn of(engine: &Engine, settings: &Settings) -> Result<Hosts> {
        let named = ConnInfo::parse(&settings.primary_conninfo)?;
        if named.get("user") == Some(MEMBER_USER) {
            // A member streams only from the leader that it has promised to.
            let key = engine.roster().cluster_key()?.ok_or_else(Session::stranger)?;
            return Ok(Hosts { named: key.sign(named)?, members: Vec::new() });
        }
        // Replay waits for word from a primary, so the way to one may be in log that is unreplayed.
        let members = if engine.positions().needs_majority() {
            engine.roster().newest()?.map(|it| it.roster.members.clone()).unwrap_or_default()
        } else {
            engine.roster().members()
        };
        Ok(Hosts { named, members: members.iter().map(|it| it.address.clone()).collect() })
    }

    pub fn is_empty(&self) -> bool {
        self.named == ConnInfo::default()
    }
}

async fn identify(target: ConnInfo, peer: Option<SystemIdentity>) -> Result<Found> {
    let silent =
        format!("the server at \"{}\", port {} did not answer", target.host(), target.port());
    let ask = async {
        let channel = Channel::open(&target).await?;
        let request = IdentifyRequest {
            client: Some(Client::new(&target, "")),
            peer: peer.as_ref().map(SystemIdentity::to_message),
        };
        let identity = ClusterClient::new(channel.clone())
            .identify(request)
            .await
            .map_err(from_status)?
            .into_inner();
        let theirs = identity.lineage.clone().unwrap_or_default();
        let lineage =
            SystemIdentity { system: SystemId(theirs.system_id), history: theirs.parse_history()? };
        peer.map_or(Ok(()), |ours| ours.require_same_cluster(&lineage))?;
        let members =
            identity.member_addresses().map(|(host, port)| Address { host, port }).collect();
        let member_ids = identity.members.iter().map(|member| NodeId(member.node_id)).collect();
        let is_member = !identity.member_name.is_empty();
        let proto::Identity { primary, oldest, flushed, application_name, slot, user, .. } =
            identity;
        Ok(Found {
            target,
            channel,
            lineage,
            primary,
            oldest: Lsn(oldest),
            flushed: Lsn(flushed),
            application_name,
            slot,
            user,
            members,
            member_ids,
            is_member,
        })
    };
    within(ANSWER_TIME, ask)
        .await
        .unwrap_or_else(|| Err(Error::new(SqlState::UNABLE_TO_CONNECT, silent)))
}

/// Asks every host at once, and picks the suitable one on the newest timeline.
///
/// If there are several hosts, by default only a primary is suitable, because standbys that list
/// each other could otherwise form a cycle. A copy of the cluster is suitable only if it is the
/// only host.
///
/// A node that follows a group also asks the members, and moves on from a member that it names
/// when that one is not the primary.
pub(crate) async fn discover(hosts: Hosts, ours: Option<SystemIdentity>) -> Result<Found> {
    let mut heard_of = BTreeSet::new();
    let outcome = ask_all(hosts.clone(), ours.clone(), &mut heard_of).await;
    let has_news = heard_of.iter().any(|member| !hosts.members.contains(member));
    if outcome.is_ok() || hosts.members.is_empty() || !has_news {
        return outcome;
    }
    // The primary has joined the group since this node last had its list.
    let hosts = Hosts { members: heard_of.into_iter().collect(), ..hosts };
    ask_all(hosts, ours, &mut BTreeSet::new()).await
}

/// One round of [`discover`]. The members that unsuitable servers name are added to `heard_of`.
async fn ask_all(
    hosts: Hosts,
    ours: Option<SystemIdentity>,
    heard_of: &mut BTreeSet<Address>,
) -> Result<Found> {
    let mut servers = proto::servers(hosts.named).await?;
    let named_count = servers.len();
    let wanted = match servers[0].get("target_session_attrs") {
        Some("primary" | "read-write") => Some(true),
        Some("standby" | "read-only") => Some(false),
        _ => (named_count > 1).then_some(true),
    };
    let follows_group = !hosts.members.is_empty() && wanted != Some(false);
    for member in hosts.members.iter().filter(|_| follows_group) {
        servers.push(servers[0].at(&member.host, &member.port.to_string())?);
    }
    let is_suitable = |rank: usize, found: &Found| {
        let is_named = rank < named_count;
        let has_role = match wanted {
            Some(primary) => primary == found.primary,
            None => found.primary || is_named && !(follows_group && found.is_member),
        };
        let is_copy = ours.as_ref().is_some_and(|it| found.lineage.history.is_copy_of(&it.history));
        has_role && (!is_copy || is_named && named_count == 1)
    };
    let runtime = Handle::current();
    let (answers, mut answered) = mpsc::unbounded_channel();
    let _asking: Vec<_> = servers
        .into_iter()
        .enumerate()
        .map(|(rank, server)| {
            let answer = identify(server, ours.clone());
            let answers = answers.clone();
            Task::spawn(&runtime, async move { drop(answers.send((Reverse(rank), answer.await))) })
        })
        .collect();
    drop(answers);
    let role = if wanted == Some(false) { "standby" } else { "primary" };
    let none_suitable =
        || Error::new(SqlState::CANNOT_CONNECT_NOW, format!("none of the servers is a {role}"));
    let mut failure = none_suitable();
    let mut suitable = Vec::new();
    let mut any_answered = false;
    while let Some(Some((rank, answer))) =
        within(if suitable.is_empty() { Duration::MAX } else { STRAGGLER_TIME }, answered.recv())
            .await
    {
        match answer {
            Ok(found) if is_suitable(rank.0, &found) => suitable.push((rank, found)),
            Ok(found) => {
                heard_of.extend(found.members);
                any_answered = true;
                failure = none_suitable();
            }
            Err(error) if !any_answered => failure = error,
            Err(_) => {}
        }
    }
    let is_replaced = |found: &Found| {
        let history = &found.lineage.history;
        let mut others = suitable.iter().map(|(_, other)| &other.lineage.history);
        others.any(|other| other.supersedes(history) || history.is_copy_of(other))
    };
    let best = suitable.iter().max_by_key(|(rank, found)| (!is_replaced(found), *rank));
    best.map(|(_, found)| found.clone()).ok_or(failure)
}

/// Finds the server to follow among `hosts`. If `ours` is given, refuses a server of another
/// cluster, and a server that would not let this node stream its log. This blocks, so call it
/// outside the runtime.
pub fn find_upstream(
    runtime: &Handle,
    hosts: &ConnInfo,
    ours: Option<&SystemIdentity>,
) -> Result<Found> {
    block_on(runtime, discover(Hosts { named: hosts.clone(), members: Vec::new() }, ours.cloned()))
}
