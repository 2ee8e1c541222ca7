//! Swapping this primary with one of its standbys, which Raft would call the transferee.
//!
//! This node is a standby, on disk, before the other is asked to promote; and it takes writes again
//! only if the other certainly has not. So there are never two primaries, whatever fails.

use std::collections::BTreeSet;
use std::time::Duration;

use wakeline_engine::{Role, is_unreachable};
use wakeline_peers::{Address, Answer, PeerRole, Question};
use wakeline_proto::channel::Channel;
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::{block_on, within};
use wakeline_proto::{
    AwaitReplayRequest, Client, HandedSettings, Identity, PromoteRequest, SwitchoverResponse,
    from_status,
};
use wakeline_settings::{ConnInfo, SynchronousStandbys};
use wakeline_types::{BackendKind, Error, Lsn, Result, SqlState, world};
use wakeline_walreceiver::{Found, SystemIdentity, find_upstream};

use super::canvass::Canvass;
use super::role::{Intent, RoleChange};
use super::{Controller, NodeParts, no_longer_primary};
use crate::directory::{new_slot_name, unusable};
use crate::follow::pointed_at;
use crate::peers::REQUEST_TIME;

const CALL_TIME: Duration = Duration::from_secs(10);
/// How long commits in flight have to hear from their synchronous standbys.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);
/// Promotion copies the segment that the fork is in, while writes are paused. A segment that holds
/// more than this is switched beforehand.
const COPIED_BYTES: u64 = 1 << 20;

fn address(server: &ConnInfo) -> String {
    format!("{}:{}", server.host(), server.port())
}

fn failed(code: SqlState, outcome: &str, cause: &Error) -> Error {
    let error = Error::new(code, format!("the switchover failed, and {outcome}"))
        .detail(format!("The cause: {}.", cause.message));
    cause.hint.iter().fold(error, Error::hint)
}

fn unanswered(transferee: &Found, cause: &Error) -> Error {
    let transferee = address(&transferee.target);
    let outcome =
        format!("{transferee} is the primary if it is running as one; this server is a standby");
    failed(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, &outcome, cause)
        .hint("Both have every commit. If that server is not the primary, promote either one.")
}

impl Controller {
    fn call<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    ) -> Result<T> {
        let outcome = block_on(&self.node.runtime, within(CALL_TIME, call));
        let silent =
            || Error::new(SqlState::CONNECTION_FAILURE, "the standby did not answer in time");
        outcome.ok_or_else(silent)?.map(tonic::Response::into_inner).map_err(from_status)
    }

    pub(super) fn run_switchover(
        &self,
        change: &mut RoleChange<'_>,
        to: &ConnInfo,
    ) -> Result<SwitchoverResponse> {
        let NodeParts { engine, directory, .. } = &self.node;
        if !change.holds_primary_role() {
            return Err(unusable("this server is a standby".into())
                .hint("Ask the primary for a switchover."));
        }
        let _candidacy = self.peers.stand();
        let (transferee, settings) =
            self.prepare(change, to).map_err(|cause| self.called_off(&cause))?;
        let standbys = self.standby_addresses();

        let paused = world::now();
        change.stop_writing(SETTLING_TIME, Intent::ResumeWriting);
        let fork = engine.wal().flushed();
        let ready =
            directory.set_role(Role::Standby).and_then(|()| self.await_replay(&transferee, fork));
        self.dismiss_clients();
        if let Err(cause) = ready {
            return Err(self.undo(change, &transferee, &cause));
        }

        // Once the request is sent, the other node may be the primary.
        change.intend(Intent::Receive);
        let promoted = match self.promote_transferee(&transferee, fork, &settings) {
            Ok(promoted) => promoted,
            Err(cause) if is_unreachable(&cause) => return Err(unanswered(&transferee, &cause)),
            Err(cause) => return Err(self.undo(change, &transferee, &cause)),
        };
        let mut response = SwitchoverResponse {
            timeline: promoted.lineage.unwrap_or_default().timeline,
            fork: fork.0,
            pause_micros: (world::now() - paused).as_micros() as u64,
            ..Default::default()
        };
        let outcome = format!("{} is the primary", address(&transferee.target));
        tracing::info!("switched over: {outcome}, from {fork}");
        self.take_slot_of(&transferee);
        let tidied = change.settle().and_then(|()| {
            self.repoint_standbys(&transferee, standbys, &mut response);
            engine.slots().drop_physical()
        });
        tidied.map(|()| response).map_err(|cause| failed(cause.code, &outcome, &cause))
    }

    /// Pooled connections would otherwise stay here, and have every write refused.
    pub(super) fn dismiss_clients(&self) {
        let backends = self.node.engine.backends().list();
        for client in backends.iter().filter(|backend| backend.kind == BackendKind::Client) {
            client.terminate(no_longer_primary());
        }
        self.dismiss_slot_readers();
    }

    /// Takes writes again after a `cause` that shows that this switchover promoted nobody. Returns
    /// the error for the operator.
    fn undo(&self, change: &mut RoleChange<'_>, transferee: &Found, cause: &Error) -> Error {
        // Someone else may have promoted the standby since it was checked.
        let is_promoted = !is_unreachable(cause)
            && find_upstream(&self.node.runtime, &transferee.target, None)
                .is_ok_and(|it| it.primary);
        if is_promoted {
            change.intend(Intent::Receive);
            let transferee = address(&transferee.target);
            let outcome = format!("{transferee} was promoted meanwhile; this server is a standby");
            return failed(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, &outcome, cause).hint(
                "Commits that had not reached it are saved in this server's \"lost\" directory.",
            );
        }
        change.intend(Intent::ResumeWriting);
        match change.settle() {
            Ok(()) => self.called_off(cause),
            Err(obstacle) => {
                let outcome = "this server will take writes again as soon as it can";
                failed(obstacle.code, outcome, &obstacle)
            }
        }
    }

    fn called_off(&self, cause: &Error) -> Error {
        let port = self.node.engine.config().current().port;
        failed(cause.code, &format!("the server on port {port} is still the primary"), cause)
    }

    /// Does all that can be checked and done while writes go on. Returns the standby that is to take
    /// over, and the settings to hand to it.
    fn prepare(
        &self,
        change: &mut RoleChange<'_>,
        to: &ConnInfo,
    ) -> Result<(Found, HandedSettings)> {
        if to.servers()?.len() > 1 {
            return Err(unusable("a switchover needs one standby to be named".into()));
        }
        let transferee = find_upstream(&self.node.runtime, to, None)?;
        let ours = SystemIdentity::of(&self.node.engine);
        transferee.lineage.require_same_cluster(&ours)?;
        if transferee.primary || transferee.lineage != ours {
            return Err(unusable(format!("{} is not a standby of this server", address(to))));
        }
        let wal = self.node.engine.wal();
        let config = self.node.engine.config();
        self.await_replay(&transferee, wal.flushed())?;

        self.require_no_rival(change)?;

        let mut upstream = self.way_to_stream_from(&transferee, to)?;
        let settings = config.current();
        let mut names = settings.synchronous_standby_names.clone();
        if settings.cluster_name.is_empty() {
            // This node takes the transferee's name, so that settings which name the standby still hold.
            upstream.set("application_name", &transferee.application_name)?;
        } else {
            upstream.set("application_name", "")?;
            let quorum = settings.synchronous_standbys();
            let names_only_transferee = |quorum: &SynchronousStandbys| {
                quorum.lists(&transferee.application_name) && !quorum.lists(&settings.cluster_name)
            };
            if let Some(quorum) = quorum.filter(names_only_transferee) {
                names = quorum
                    .renaming(&transferee.application_name, &settings.cluster_name)
                    .to_string();
            }
        }
        let handed = HandedSettings {
            synchronous_standby_names: names,
            synchronized_standby_slots: settings.synchronized_standby_slots.clone(),
        };
        config.alter_system("primary_conninfo", Some(&upstream.to_string()))?;

        self.node.reloader.reload();
        if config.current().primary_conninfo != upstream.to_string() {
            return Err(unusable("primary_conninfo could not be changed".into()).hint(
                "Do not set it on the command line, and correct any fault in the configuration files.",
            ));
        }

        if wal.segments().size().offset_of(wal.flushed()) > COPIED_BYTES {
            self.node.engine.log().switch_segment()?;
        }
        // The wait is repeated, since more is written during the first one.
        (0..2).try_for_each(|_| self.await_replay(&transferee, wal.flushed()))?;
        Ok((transferee, handed))
    }

    /// Fails if a standby is being promoted, or has promised a later timeline to one.
    fn require_no_rival(&self, change: &mut RoleChange<'_>) -> Result<()> {
        let timeline = self.node.engine.wal().segments().timeline();
        let canvass = Canvass::begin(self, change)?;
        let is_candidate = |answer: &Answer| answer.state.role == PeerRole::Candidate;
        if canvass.highest_timeline() > timeline || canvass.answers().iter().any(is_candidate) {
            return Err(unusable("a standby is being promoted, or has been".into())
                .hint("Look at the roles of all the servers with \"wakeline status\"."));
        }
        Ok(())
    }

    /// The first connection string with which the transferee lets this node in as a standby. It tries
    /// the options that this node has used before, then those of `to`, and then `to` with the
    /// role that the transferee itself streams as.
    fn way_to_stream_from(&self, transferee: &Found, to: &ConnInfo) -> Result<ConnInfo> {
        let own = ConnInfo::parse(&self.node.engine.config().current().primary_conninfo)?
            .with_service()?;
        let mut ways = Vec::new();
        if own != ConnInfo::default() {
            ways.push(pointed_at(&own, &Address::of(to))?);
        }
        ways.push(to.clone());
        if !transferee.user.is_empty() && transferee.user != to.user() {
            let mut as_transferee = to.without_secrets();
            as_transferee.set("user", &transferee.user)?;
            ways.push(as_transferee);
        }
        let ours = SystemIdentity::of(&self.node.engine);
        let mut refusals = Vec::new();
        for way in ways {
            let server = way.at(to.host_name(), &to.port().to_string())?;
            let server = if way.servers()?.len() > 1 { &server } else { &way };
            match find_upstream(&self.node.runtime, server, Some(&ours)) {
                Ok(_) => return Ok(way),
                Err(cause) if is_unreachable(&cause) && way == *to => return Err(cause),
                Err(refusal) => refusals.push(refusal.message.clone()),
            }
        }
        refusals.dedup();
        let message = format!(
            "{} would not let this server in as a standby ({})",
            address(to),
            refusals.join("; ")
        );
        Err(Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message).hint(
            "Give that server's pg_hba.conf a \"replication\" line for this one, and put the \
             password in this server's password file, or in its own primary_conninfo.",
        ))
    }

    /// Where the standbys that are streaming from this node are reached.
    fn standby_addresses(&self) -> BTreeSet<Address> {
        let identities = self.node.engine.senders().list().into_iter().filter_map(|it| it.identity);
        identities.map(|identity| identity.address.clone()).collect()
    }

    /// Takes over the transferee's slot name. Call it only once the transferee has been promoted and has given
    /// the name up, because two standbys of one upstream cannot share a slot.
    fn take_slot_of(&self, transferee: &Found) {
        let name =
            if transferee.slot.is_empty() { new_slot_name() } else { transferee.slot.clone() };
        match self.node.engine.config().alter_system("primary_slot_name", Some(&name)) {
            Ok(()) => self.node.reloader.reload(),
            Err(cause) => tracing::warn!("could not set primary_slot_name to \"{name}\": {cause}"),
        }
    }

    fn await_replay(&self, transferee: &Found, position: Lsn) -> Result<()> {
        let request =
            AwaitReplayRequest { client: client(&transferee.target), position: position.0 };
        self.call(service(&transferee.channel).await_replay(request)).map(drop)
    }

    /// An unanswered request may have worked, so it is repeated until there is an answer.
    fn promote_transferee(
        &self,
        transferee: &Found,
        fork: Lsn,
        settings: &HandedSettings,
    ) -> Result<Identity> {
        let deadline = world::now() + CALL_TIME;
        let mut unanswered = None;
        loop {
            let request = PromoteRequest {
                client: client(&transferee.target),
                planned_at: fork.0,
                settings: Some(settings.clone()),
                ..PromoteRequest::default()
            };
            match self.call(service(&transferee.channel).promote(request)) {
                Err(cause) if is_unreachable(&cause) && world::now() < deadline => {
                    unanswered = Some(cause)
                }
                // A refusal says nothing of an earlier request, which may still be under way.
                Err(cause) => return Err(unanswered.unwrap_or(cause)),
                promoted => return promoted,
            }
            world::sleep(RETRY);
        }
    }

    /// A standby that cannot be told goes on following this node, and so still gets the whole log.
    fn repoint_standbys(
        &self,
        transferee: &Found,
        standbys: BTreeSet<Address>,
        response: &mut SwitchoverResponse,
    ) {
        let primary = Address {
            host: transferee.target.host_name().to_owned(),
            port: transferee.target.port(),
        };
        for (standby, outcome) in self.peers.greet_within(REQUEST_TIME, standbys) {
            let told = match outcome {
                Ok((_, reply)) if reply.state.role == PeerRole::Primary => continue,
                Ok((conversation, _)) => {
                    self.peers.ask_one(conversation, Question::Follow { primary: primary.clone() })
                }
                Err(cause) => Err(cause),
            };
            match told {
                Ok(_) => response.repointed.push(standby.to_string()),
                Err(cause) => response.not_repointed.push(format!("{standby}: {}", cause.message)),
            }
        }
    }
}

fn service(channel: &Channel) -> ClusterClient<Channel> {
    ClusterClient::new(channel.clone())
}

fn client(server: &ConnInfo) -> Option<Client> {
    Some(Client::new(server, "wakeline switchover"))
}
