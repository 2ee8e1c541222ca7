//! Swapping this primary with one of its standbys.
//!
//! This node is a standby, on disk, before the other is asked to promote; and it takes writes again
//! only if the other certainly has not. So there are never two primaries, whatever fails.

use std::collections::BTreeSet;
use std::time::Duration;

use wakeline_engine::{Role, is_unreachable};
use wakeline_peers::{Address, Answer, PeerRole, Question};
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::{block_on, within};
use wakeline_proto::wire::Wire;
use wakeline_proto::{
    AwaitReplayRequest, Client, HandedSettings, Identity, PromoteRequest, SwitchoverResponse,
    from_status,
};
use wakeline_settings::{ConnInfo, SynchronousStandbys};
use wakeline_sql::Host;
use wakeline_types::{BackendKind, Error, Lsn, Result, SqlState, world};
use wakeline_walreceiver::{Found, Lineage, find_upstream};

use crate::canvass::Canvass;
use crate::directory::{new_slot_name, unusable};
use crate::follow::pointed_at;
use crate::node::Node;
use crate::peers::REQUEST_TIME;
use crate::roles::no_longer_primary;

const CALL_TIME: Duration = Duration::from_secs(10);
/// How long commits in flight have to hear from their synchronous standbys.
const SETTLING_TIME: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);
/// Promotion copies the fork's segment, so more than this of it is not left for the pause.
const COPIED_BYTES: u64 = 1 << 20;

fn address(server: &ConnInfo) -> String {
    format!("{}:{}", server.host(), server.port())
}

fn failed(code: SqlState, outcome: &str, cause: &Error) -> Error {
    let error = Error::new(code, format!("the switchover failed, and {outcome}"))
        .detail(format!("The cause: {}.", cause.message));
    cause.hint.iter().fold(error, Error::hint)
}

impl Node {
    fn call<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    ) -> Result<T> {
        let outcome = block_on(&self.runtime, within(CALL_TIME, call));
        let silent =
            || Error::new(SqlState::CONNECTION_FAILURE, "the standby did not answer in time");
        outcome.ok_or_else(silent)?.map(tonic::Response::into_inner).map_err(from_status)
    }

    /// The caller holds the role's lock.
    pub fn hand_over(&self, to: &ConnInfo) -> Result<SwitchoverResponse> {
        let still_here = format!(
            "the server on port {} is still the primary",
            self.engine.config().current().port
        );
        if self.engine.in_recovery() {
            return Err(unusable("this server is a standby".into())
                .hint("Ask the primary for a switchover."));
        }
        let _candidacy = self.peers.stand();
        let (heir, settings) =
            self.prepare(to).map_err(|cause| failed(cause.code, &still_here, &cause))?;
        let standbys = self.standby_addresses();

        let paused = world::now();
        self.engine.demote(SETTLING_TIME)?;
        let fork = self.engine.wal().flushed();
        let ready =
            self.directory.set_role(Role::Standby).and_then(|()| self.await_replay(&heir, fork));
        // Pooled connections would otherwise stay here, and have every write refused.
        let clients = self
            .engine
            .backends()
            .list()
            .into_iter()
            .filter(|backend| backend.kind == BackendKind::Client);
        clients.for_each(|client| client.terminate(no_longer_primary()));
        self.dismiss_slot_readers(&no_longer_primary());
        let promoted = match ready.map(|()| self.promote_heir(&heir, fork, &settings)) {
            Ok(Ok(promoted)) => promoted,
            Ok(Err(cause)) if is_unreachable(&cause) => {
                self.start_receiver()?;
                let outcome = format!(
                    "{} is the primary if it is running as one; this server is a standby",
                    address(&heir.target)
                );
                return Err(failed(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, &outcome, &cause)
                    .hint("Both have every commit. If that server is not the primary, promote either one."));
            }
            // Someone else may have promoted it since it was checked.
            Err(cause) | Ok(Err(cause))
                if !is_unreachable(&cause)
                    && find_upstream(&self.runtime, &heir.target, None)
                        .is_ok_and(|found| found.primary) =>
            {
                self.start_receiver()?;
                let outcome = format!(
                    "{} was promoted meanwhile; this server is a standby",
                    address(&heir.target)
                );
                return Err(failed(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, &outcome, &cause).hint("Commits that had not reached it are saved in this server's \"lost\" directory."));
            }
            Err(cause) | Ok(Err(cause)) => {
                self.directory
                    .set_role(Role::Primary)
                    .and_then(|()| self.engine.resume_writing())?;
                return Err(failed(cause.code, &still_here, &cause));
            }
        };
        let mut response = SwitchoverResponse {
            timeline: promoted.lineage.unwrap_or_default().timeline,
            fork: fork.0,
            pause_micros: (world::now() - paused).as_micros() as u64,
            ..Default::default()
        };
        tracing::info!("switched over: {} is the primary, from {fork}", address(&heir.target));
        self.take_slot_of(&heir);
        let tidied = self.start_receiver().and_then(|()| {
            self.repoint_standbys(&heir, standbys, &mut response);
            self.engine.slots().drop_physical()
        });
        tidied.map(|()| response).map_err(|cause| {
            failed(cause.code, &format!("{} is the primary", address(&heir.target)), &cause)
        })
    }

    /// All that can be checked and done while writes go on. Returns the heir, and its settings.
    fn prepare(&self, to: &ConnInfo) -> Result<(Found, HandedSettings)> {
        if to.servers()?.len() > 1 {
            return Err(unusable("a switchover needs one standby to be named".into()));
        }
        let (heir, ours) = (find_upstream(&self.runtime, to, None)?, Lineage::of(&self.engine));
        heir.lineage.require_same_cluster(&ours)?;
        if heir.primary || heir.lineage != ours {
            return Err(unusable(format!("{} is not a standby of this server", address(to))));
        }
        let (wal, config) = (self.engine.wal(), self.engine.config());
        self.await_replay(&heir, wal.flushed())?;

        self.require_no_rival()?;

        let mut upstream = self.way_to_stream_from(&heir, to)?;
        let settings = config.current();
        let mut names = settings.synchronous_standby_names.clone();
        if settings.cluster_name.is_empty() {
            // This node takes the heir's name, so that settings which name the standby still hold.
            upstream.set("application_name", &heir.application_name)?;
        } else {
            upstream.set("application_name", "")?;
            let quorum = settings.synchronous_standbys();
            let names_only_heir = |quorum: &SynchronousStandbys| {
                quorum.lists(&heir.application_name) && !quorum.lists(&settings.cluster_name)
            };
            if let Some(quorum) = quorum.filter(names_only_heir) {
                names = quorum.renaming(&heir.application_name, &settings.cluster_name).to_string();
            }
        }
        let handed = HandedSettings {
            synchronous_standby_names: names,
            synchronized_standby_slots: settings.synchronized_standby_slots.clone(),
        };
        config.alter_system("primary_conninfo", Some(&upstream.to_string()))?;

        self.reload_configuration();
        if config.current().primary_conninfo != upstream.to_string() {
            return Err(unusable("primary_conninfo could not be changed".into()).hint(
                "Do not set it on the command line, and mend any fault in the configuration files.",
            ));
        }

        if wal.segments().size().offset_of(wal.flushed()) > COPIED_BYTES {
            self.engine.switch_segment()?;
        }
        // Twice, since more is written during the first wait.
        (0..2).try_for_each(|_| self.await_replay(&heir, wal.flushed()))?;
        Ok((heir, handed))
    }

    /// Fails if a standby is being promoted, or has promised a later timeline to one.
    fn require_no_rival(&self) -> Result<()> {
        let timeline = self.engine.wal().segments().timeline();
        let canvass = Canvass::begin(self)?;
        let is_candidate = |answer: &Answer| answer.state.role == PeerRole::Candidate;
        if canvass.highest_timeline() > timeline || canvass.answers().iter().any(is_candidate) {
            return Err(unusable("a standby is being promoted, or has been".into())
                .hint("Look at the roles of all the servers with \"wakeline status\"."));
        }
        Ok(())
    }

    /// The first connection string with which the heir lets this node in as a standby. It tries
    /// the options that this node has used before, then those of `to`, and then `to` with the
    /// role that the heir itself streams as.
    fn way_to_stream_from(&self, heir: &Found, to: &ConnInfo) -> Result<ConnInfo> {
        let own =
            ConnInfo::parse(&self.engine.config().current().primary_conninfo)?.with_service()?;
        let mut ways = Vec::new();
        if own != ConnInfo::default() {
            ways.push(pointed_at(&own, &Address::of(to))?);
        }
        ways.push(to.clone());
        if !heir.user.is_empty() && heir.user != to.user() {
            let mut as_heir = to.without_secrets();
            as_heir.set("user", &heir.user)?;
            ways.push(as_heir);
        }
        let ours = Lineage::of(&self.engine);
        let mut refusals = Vec::new();
        for way in ways {
            let server = way.at(to.host_name(), &to.port().to_string())?;
            let server = if way.servers()?.len() > 1 { &server } else { &way };
            match find_upstream(&self.runtime, server, Some(&ours)) {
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
        let identities = self.engine.senders().list().into_iter().filter_map(|it| it.identity);
        identities.map(|identity| identity.address.clone()).collect()
    }

    /// Only once the heir is promoted, and so has given the name up: two standbys of one upstream
    /// cannot share a slot.
    fn take_slot_of(&self, heir: &Found) {
        let name = if heir.slot.is_empty() { new_slot_name() } else { heir.slot.clone() };
        match self.engine.config().alter_system("primary_slot_name", Some(&name)) {
            Ok(()) => self.reload_configuration(),
            Err(cause) => tracing::warn!("could not set primary_slot_name to \"{name}\": {cause}"),
        }
    }

    fn await_replay(&self, heir: &Found, position: Lsn) -> Result<()> {
        let request = AwaitReplayRequest { client: client(&heir.target), position: position.0 };
        self.call(service(&heir.channel).await_replay(request)).map(drop)
    }

    /// An unanswered request may have worked, so it is repeated until there is an answer.
    fn promote_heir(&self, heir: &Found, fork: Lsn, settings: &HandedSettings) -> Result<Identity> {
        let (deadline, mut unanswered) = (world::now() + CALL_TIME, None);
        loop {
            let request = PromoteRequest {
                client: client(&heir.target),
                planned_at: fork.0,
                settings: Some(settings.clone()),
                ..PromoteRequest::default()
            };
            match self.call(service(&heir.channel).promote(request)) {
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

    /// One that cannot be told goes on following this node, and so still gets the whole log.
    fn repoint_standbys(
        &self,
        heir: &Found,
        standbys: BTreeSet<Address>,
        response: &mut SwitchoverResponse,
    ) {
        let primary =
            Address { host: heir.target.host_name().to_owned(), port: heir.target.port() };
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

fn service(channel: &Wire) -> ClusterClient<Wire> {
    ClusterClient::new(channel.clone())
}

fn client(server: &ConnInfo) -> Option<Client> {
    Some(Client::new(server, "wakeline switchover"))
}
