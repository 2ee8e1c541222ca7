//! Keeps a stream open on whichever of the hosts will serve it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use wakeline_auth::hosts::{self, HostRole, address};
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::{ChangesResponse, CreateSlotRequest, StartChanges};
use wakeline_settings::ConnInfo;
use wakeline_types::{Backoff, Error, Lsn, Result, RetryClass, SqlState};

use crate::call::{Call, Durability};
use crate::peer::Peer;
use crate::tracker::Tracker;
use crate::{Batch, Cluster, Connected, Options};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Reads one slot. It connects at the first call of [`next`](Self::next), and again after any
/// [transient](is_transient) error, for as long as it takes.
pub struct Consumer {
    hosts: ConnInfo,
    options: Options,
    durability: Durability,
    tracker: Tracker,
    call: Option<Call>,
    last_server: Option<ConnInfo>,
    /// The hosts and ports of the group's members, as a server last listed them.
    members: Vec<(String, u16)>,
    backoff: Backoff,
    /// How long to wait before the next round of attempts to connect.
    pause: Option<Duration>,
    /// An error that came in the middle of a response. The events before it are returned first.
    deferred_error: Option<Error>,
}

#[derive(Debug)]
pub enum Step {
    Batch(Batch),
    /// The connection was lost or could not be made. The next call pauses, and tries again.
    Retrying(Error),
}

impl Consumer {
    /// `hosts` names the database, and should name the primary and its standbys. Of a group, any
    /// one node is enough.
    pub fn new(hosts: ConnInfo, mut options: Options) -> Consumer {
        options.create_slot &= options.resume.is_none();
        Consumer {
            hosts,
            tracker: Tracker::new(&options),
            options,
            durability: Arc::new(|position| position),
            call: None,
            last_server: None,
            members: Vec::new(),
            backoff: Backoff::QUICK,
            pause: None,
            deferred_error: None,
        }
    }

    /// For a program that acknowledges changes before they are safe, and makes them safe in bulk.
    ///
    /// `make_durable` gets the last acknowledged position, and returns how far the server may be
    /// told. It runs on another thread and may block. It is called again until it has caught up,
    /// and also before a server is sent a resume token.
    pub fn with_durability(
        self,
        make_durable: impl Fn(Lsn) -> Lsn + Send + Sync + 'static,
    ) -> Consumer {
        Consumer { durability: Arc::new(make_durable), ..self }
    }

    /// Waits for the next step. Returns `None` at [`Options::end`], and an error only if trying
    /// again cannot help. Dropping the future loses nothing, so it may be used in a `select!`.
    pub async fn next(&mut self) -> Result<Option<Step>> {
        match self.next_batch().await {
            Ok(batch) => Ok(batch.map(Step::Batch)),
            Err(error) => {
                self.call = None;
                if !is_transient(&error) {
                    return Err(error);
                }
                self.pause = Some(self.backoff.next_pause(LONGEST_PAUSE));
                Ok(Some(Step::Retrying(error)))
            }
        }
    }

    /// Lets the slot move to a [`Batch::position`]. The server hears of it in the background.
    ///
    /// A new connection has heard of no position, so acknowledge empty batches too.
    pub fn acknowledge(&mut self, position: Lsn) {
        if let Some(call) = &mut self.call {
            call.acknowledge(position);
        }
    }

    /// Closes the connection, once the server has applied the last acknowledgement. If that fails,
    /// [`next`](Self::next) connects again.
    pub async fn finish(&mut self) -> Result<()> {
        if let Some(error) = self.deferred_error.take() {
            return Err(error);
        }
        match self.call.take() {
            Some(call) => call.finish().await,
            None => Ok(()),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.call.is_some()
    }

    async fn next_batch(&mut self) -> Result<Option<Batch>> {
        if let Some(error) = self.deferred_error.take() {
            return Err(error);
        }
        let mut batch = Batch::default();
        let response = match &mut self.call {
            Some(_) if self.tracker.has_ended() => return Ok(None),
            Some(call) => call.next().await?,
            None => {
                let (connected, response) = self.connect().await?;
                batch.connected = Some(connected);
                response
            }
        };
        self.deferred_error = self.tracker.read(response.events, &mut batch).err();
        Ok(Some(batch))
    }

    /// Tries each server once.
    async fn connect(&mut self) -> Result<(Connected, ChangesResponse)> {
        if let Some(pause) = self.pause.take() {
            sleep(pause).await;
        }
        let hosts = self.hosts.with_members(&self.members)?;
        let members_before = self.members.clone();
        let mut attempts = hosts::attempts(&hosts)?;
        // The server that has just failed is the likeliest to keep us waiting, so it goes last.
        attempts.sort_by_key(|(server, wanted)| {
            (*wanted == "any", Some(server) == self.last_server.as_ref())
        });
        let mut failures = Vec::new();
        for (server, wanted) in attempts {
            match self.connect_to(server, wanted).await {
                Err(error) if is_transient(&error) => failures.push(error),
                outcome => return outcome,
            }
        }
        if members_before.is_empty() && !self.members.is_empty() {
            // A member that would not do has named the others.
            return Box::pin(self.connect()).await;
        }
        Err(hosts::none_would_do(failures))
    }

    /// Returns when the server has accepted the stream, which it shows by a first response.
    async fn connect_to(
        &mut self,
        server: ConnInfo,
        wanted: &str,
    ) -> Result<(Connected, ChangesResponse)> {
        let peer = Peer::connect(server.clone()).await?;
        let role = HostRole { standby: !peer.identity.primary, read_only: false };
        let address = address(&server);
        let system_id = peer.identity.lineage.as_ref().map(|lineage| lineage.system_id);
        if let Some(cluster) = self.options.cluster
            && Some(cluster.system_id) != system_id
        {
            let message = format!("{address} belongs to another cluster");
            let error = Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
            return Err(error.hint(cluster.hint));
        }
        if !peer.identity.members.is_empty() {
            self.members = peer.identity.member_addresses().collect();
        }
        hosts::require(&server, role, wanted)?;
        if self.options.create_slot {
            self.create_slot(&peer).await?;
            // Making the slot again later would hide a gap.
            self.options.create_slot = false;
        }
        let start = StartChanges {
            client: peer.client(),
            resume: self.tracker.restart().map(|token| token.0),
            ..self.options.start_request(self.hosts.database())
        };
        let mut call = Call::open(peer, start, self.durability.clone()).await?;
        let first = call.next().await?;

        // The tables' names have proved to be spelled right, and one may be dropped later.
        self.options.allow_missing_tables = true;
        let hint = "Name only a primary and its standbys.";
        self.options.cluster = system_id.map(|system_id| Cluster { system_id, hint });
        self.last_server = Some(server);
        self.call = Some(call);
        self.backoff.reset();
        Ok((Connected { address, system_id }, first))
    }

    async fn create_slot(&self, peer: &Peer) -> Result<()> {
        let request = CreateSlotRequest {
            client: peer.client(),
            database: self.hosts.database().to_owned(),
            slot: self.options.slot.clone(),
            tables: self.options.tables.clone(),
        };
        let mut service = ChangesClient::new(peer.channel.clone());
        match peer.call(service.create_slot(request)).await {
            Err(error) if error.code != SqlState::DUPLICATE_OBJECT => Err(error),
            _ => Ok(()),
        }
    }
}

/// Whether a consumer tries again after this error. After a recovery conflict, another try at least
/// gets the lasting reason.
pub fn is_transient(error: &Error) -> bool {
    use RetryClass::{Conflict, InUse, Overloaded, Rejected, Unavailable};
    matches!(error.code.retry_class(), Unavailable | Rejected | Overloaded | InUse | Conflict)
}
