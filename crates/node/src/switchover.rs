//! Swapping this primary with one of its standbys.
//!
//! This node is a standby, on disk, before the other is asked to promote; and it takes writes again
//! only if the other certainly has not. So there are never two primaries, whatever fails.

use std::net::SocketAddr;
use std::time::Duration;

use wakeline_engine::{Role, is_unreachable};
use wakeline_proto::cluster_client::ClusterClient;
use wakeline_proto::tasks::{block_on, within};
use wakeline_proto::wire::Wire;
use wakeline_proto::{
    AwaitReplayRequest, Client, FollowRequest, Identity, PromoteRequest, SwitchoverResponse,
    from_status,
};
use wakeline_settings::ConnInfo;
use wakeline_sql::Host;
use wakeline_types::{BackendKind, Error, Lsn, Result, SqlState, world};
use wakeline_walreceiver::{Found, Lineage, find_upstream};

use crate::directory::{new_slot_name, unusable};
use crate::node::Node;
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
        let heir = self.prepare(to).map_err(|cause| failed(cause.code, &still_here, &cause))?;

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
        let promoted = match ready.map(|()| self.promote_heir(&heir, fork)) {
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
            self.repoint_standbys(&heir, &mut response);
            self.engine.slots().drop_physical()
        });
        tidied.map(|()| response).map_err(|cause| {
            failed(cause.code, &format!("{} is the primary", address(&heir.target)), &cause)
        })
    }

    /// All that can be checked and done while writes go on.
    fn prepare(&self, to: &ConnInfo) -> Result<Found> {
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

        // This node takes the heir's place and name, so that settings which name it still hold.
        let own = ConnInfo::parse(&config.current().primary_conninfo)?;
        let mut upstream = if own.servers()?.len() > 1
            && own.servers()?.iter().any(|known| address(known) == address(to))
        {
            own
        } else {
            to.clone()
        };
        upstream.set(
            "application_name",
            if config.current().cluster_name.is_empty() { &heir.application_name } else { "" },
        )?;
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
        Ok(heir)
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
    fn promote_heir(&self, heir: &Found, fork: Lsn) -> Result<Identity> {
        let (deadline, mut unanswered) = (world::now() + CALL_TIME, None);
        loop {
            let request = PromoteRequest { client: client(&heir.target), planned_at: fork.0 };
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
    fn repoint_standbys(&self, heir: &Found, response: &mut SwitchoverResponse) {
        for sender in self.engine.senders().list() {
            let peer = sender.backend.activity().client;
            let Some(standby) =
                peer.zip(sender.standby_port).map(|(peer, port)| SocketAddr::new(peer.ip(), port))
            else {
                continue;
            };
            let told = heir
                .target
                .at(&standby.ip().to_string(), &standby.port().to_string())
                .and_then(|server| {
                    let found = find_upstream(&self.runtime, &server, None)?;
                    let request = FollowRequest {
                        client: client(&server),
                        host: heir.target.host().to_owned(),
                        port: heir.target.port().into(),
                    };
                    // The heir's own connection may not have gone yet.
                    if found.primary {
                        Ok(false)
                    } else {
                        self.call(service(&found.channel).follow(request)).map(|_| true)
                    }
                });
            match told {
                Ok(repointed) => response.repointed.extend(repointed.then(|| standby.to_string())),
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
