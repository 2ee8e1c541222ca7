//! Becoming a member of a group with `--join`, and starting as one.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_engine::{Offline, Role, control};
use wakeline_peers::{Address, ClusterKey, Contact, NodeId, Promise};
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::block_on;
use wakeline_proto::{Client, JoinRequest, from_status};
use wakeline_settings::{Config, ConnInfo, PinnedUpstream, Settings};
use wakeline_timeline::History;
use wakeline_types::disk::OsDisk;
use wakeline_types::{Backoff, Error, Result, SqlState, TimelineId, Timestamp, world};
use wakeline_walreceiver::{Found, SystemIdentity, find_upstream};

use crate::directory::backup::BackupUse;
use crate::directory::{DataDirectory, PARTED, RECOVERY_SIGNAL, unusable};
use crate::group::way_to_member;
use crate::identity::{Identity, Membership};

/// How long a join waits for a server that is starting, or for a group to elect its primary.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The answer of a primary that has listed this node.
struct Admitted {
    key: ClusterKey,
    primary: Address,
    timeline: TimelineId,
}

/// Makes the node in `directory` a member of the group that `hosts` leads to, under a new id. A vacant
/// directory is filled with a base backup. The node's port must be open.
///
/// A crash leaves a member with no vote on the list, which the next try replaces.
pub(crate) fn join(
    directory: &DataDirectory,
    hosts: &ConnInfo,
    settings: &Settings,
    overrides: &[(String, String)],
    runtime: &Handle,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let data = if directory.has(control::FILE) {
        let (system, history) = Offline::identify(Arc::new(OsDisk), &directory.path)?;
        Some(SystemIdentity { system, history: History::clone(&history) })
    } else {
        None
    };
    let id = NodeId::random();
    let Admitted { key, primary, timeline } =
        ask_to_join(runtime, hosts, settings, id, data.as_ref())?;
    if data.is_none() {
        // A new node has no certificate of its own yet, so it goes by what the operator has asked for.
        let insists_on_tls =
            matches!(hosts.get("sslmode"), Some("require" | "verify-ca" | "verify-full"));
        let settings = Settings { ssl: insists_on_tls, ..settings.clone() };
        let source = key.sign(way_to_member(&settings, &primary)?)?;
        directory.fill_from(
            runtime,
            &source,
            &BackupUse::Member { slot: id.member_slot() },
            progress,
        )?;
    }
    directory.set_role(Role::Standby)?;
    let promise = Promise::to_primary(timeline, primary);
    Identity::create_member(&directory.path, id, promise, Membership::new(key, overrides))
}

/// Returns false if the primary of the group answers, and has removed the member `id`.
pub(crate) fn may_be_listed(runtime: &Handle, hosts: &ConnInfo, id: NodeId) -> bool {
    find_primary(runtime, hosts).map_or(true, |primary| primary.member_ids.contains(&id))
}

/// The overrides that take a member's recovery targets away. A member always starts as a standby,
/// so targets that a past recovery left in its files would stop its replay short of its log.
pub(crate) fn without_recovery_targets(
    directory: &DataDirectory,
    config: &Config,
) -> Result<Vec<(String, String)>> {
    if directory.has(RECOVERY_SIGNAL) {
        return Err(unusable(format!("a member of a group cannot obey \"{RECOVERY_SIGNAL}\""))
            .hint("Remove that file, and recover a base backup in a directory of its own."));
    }
    let settings = config.current();
    let targets = [
        ("recovery_target", &settings.recovery_target, ""),
        ("recovery_target_lsn", &settings.recovery_target_lsn, ""),
        ("recovery_target_name", &settings.recovery_target_name, ""),
        ("recovery_target_time", &settings.recovery_target_time, ""),
        ("recovery_target_xid", &settings.recovery_target_xid, ""),
        ("recovery_target_timeline", &settings.recovery_target_timeline, "latest"),
    ];
    let mut overrides = Vec::new();
    for (name, _, default) in targets.into_iter().filter(|(_, value, default)| value != default) {
        tracing::warn!("ignoring {name}: a member of a group replays all its log");
        overrides.push((name.to_owned(), default.to_owned()));
    }
    Ok(overrides)
}

/// Prepares a member's start. It starts as a standby, and follows nobody until it hears of a leader.
/// Only a member that must rewind first turns to the last leader that it knew.
pub(crate) fn prepare_member(
    directory: &DataDirectory,
    identity: &Identity,
    config: &Config,
    overrides: &[(String, String)],
) -> Result<()> {
    let Some(saved) = identity.membership() else { return Ok(()) };
    let membership = Membership::new(saved.key, overrides);
    if membership != saved {
        identity.save_membership(Some(membership))?;
    }
    if directory.role() == Role::Primary {
        directory.set_role(Role::Standby)?;
    }
    let mut upstream = PinnedUpstream::default();
    if let Some(promise) = identity.promise().filter(|_| directory.has(PARTED)) {
        upstream.conninfo = way_to_member(&config.current(), &promise.address)?.to_string();
        upstream.slot = identity.id.member_slot();
    }
    config.pin_upstream(Some(upstream));
    Ok(())
}

/// Asks the group of any server in `hosts` to list the node `id`. That node's port must be open, and
/// `data` says whose data it already has.
fn ask_to_join(
    runtime: &Handle,
    hosts: &ConnInfo,
    settings: &Settings,
    id: NodeId,
    data: Option<&SystemIdentity>,
) -> Result<Admitted> {
    let deadline = world::now() + PATIENCE;
    let mut backoff = Backoff::QUICK;
    loop {
        let asked = find_primary(runtime, hosts).and_then(|primary| {
            let contact = Contact::of(settings);
            let request = JoinRequest {
                client: Some(Client::new(&primary.target, "wakeline join")),
                name: settings.cluster_name.clone(),
                node_id: id.0,
                host: contact.host.unwrap_or_default(),
                port: contact.port.into(),
                primary_host: primary.target.host().to_owned(),
                primary_port: primary.target.port().into(),
                lineage: data.map(SystemIdentity::to_message),
                sent_unix_micros: Timestamp::now().unix_micros(),
            };
            let answer = block_on(runtime, ClusterClient::new(primary.channel).join(request));
            let key = serde_json::from_slice(&answer.map_err(from_status)?.into_inner().key);
            let invalid = |_| Error::new(SqlState::PROTOCOL_VIOLATION, "the primary sent no key");
            Ok(Admitted {
                key: key.map_err(invalid)?,
                primary: Address::of(&primary.target),
                timeline: primary.lineage.history.timeline(),
            })
        });
        match asked {
            Err(cause) if cause.code.is_connection_error() && world::now() < deadline => {
                world::sleep(backoff.next_pause(LONGEST_PAUSE));
            }
            outcome => return outcome,
        }
    }
}

/// Any node of a group knows where its members are.
fn find_primary(runtime: &Handle, hosts: &ConnInfo) -> Result<Found> {
    let found = find_upstream(runtime, hosts, None)?;
    if found.primary {
        return Ok(found);
    }
    if found.members.is_empty() {
        let message = format!("cannot join {}, which is a standby", Address::of(&found.target));
        return Err(unusable(message).hint("Name its primary in --join."));
    }
    let members = found.members.iter().map(|member| (member.host.as_str(), member.port));
    let mut members = found.target.among(members)?;
    members.set("target_session_attrs", "primary")?;
    find_upstream(runtime, &members, None)
}
