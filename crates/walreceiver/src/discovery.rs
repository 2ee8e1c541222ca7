//! Finding the node to follow among those that a connection string names.

use std::cmp::Reverse;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use wakeline_engine::Engine;
use wakeline_proto::channel::Channel;
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::{Task, block_on, within};
use wakeline_proto::{self as proto, Client, IdentifyRequest, from_status};
use wakeline_settings::ConnInfo;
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
        let theirs = identity.lineage.unwrap_or_default();
        let lineage =
            SystemIdentity { system: SystemId(theirs.system_id), history: theirs.parse_history()? };
        peer.map_or(Ok(()), |ours| ours.require_same_cluster(&lineage))?;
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
pub(crate) async fn discover(hosts: ConnInfo, ours: Option<SystemIdentity>) -> Result<Found> {
    let servers = proto::servers(hosts).await?;
    let has_choice = servers.len() > 1;
    let wanted = match servers[0].get("target_session_attrs") {
        Some("primary" | "read-write") => Some(true),
        Some("standby" | "read-only") => Some(false),
        _ => has_choice.then_some(true),
    };
    let is_suitable = |found: &Found| {
        let is_copy = ours.as_ref().is_some_and(|it| found.lineage.history.is_copy_of(&it.history));
        wanted.is_none_or(|primary| primary == found.primary) && !(has_choice && is_copy)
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
            Ok(found) if is_suitable(&found) => suitable.push((rank, found)),
            Ok(_) => {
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
    block_on(runtime, discover(hosts.clone(), ours.cloned()))
}
