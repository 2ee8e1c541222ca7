//! What stands in for PostgreSQL's protocol between a node's real sender, with `pgoutput`, and the
//! subscriber's real apply worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::{Streaming, SubscriptionOptions, TwoPhaseState};
use wakeline_decode::open_plugin;
use wakeline_engine::Connection;
use wakeline_feedback::Positions;
use wakeline_subscriber::{
    PublisherConnection, Received, ReplicationStream, Status, SystemIdentity,
};
use wakeline_types::{
    Backend, Error, Lsn, Result, SqlState, TimelineId, Timestamp, WaitEvent, world,
};
use wakeline_value::Style;
use wakeline_walsender::{
    DataTransport, Inbound, LogicalStream, PluginTransport, Sender, Transport,
};

use super::catalog::PUBLICATION;
use super::socket::Socket;
use crate::chance;
use crate::cluster::{Running, cluster};
use crate::network::pipe;

/// A subscriber that hears nothing for this long tries another node.
const SILENCE: Duration = Duration::from_millis(1200);
const WAITING: WaitEvent = WaitEvent::new("Client", "ClientRead");

enum Request {
    Identify,
    Confirmed { slot: String },
    Start { slot: String, start: Lsn, options: Vec<(String, Option<String>)> },
    Status(Inbound),
}

enum Reply {
    SystemIdentity(SystemIdentity),
    Confirmed(Option<Lsn>),
    Started,
    Data(Vec<u8>),
    Keepalive { position: Lsn, wants_reply: bool },
    Failed(Error),
}

fn out_of_turn() -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, "a message came out of its turn")
}

/// The node's end.
struct Server<'a> {
    socket: &'a Socket<Request>,
    backend: &'a Backend,
}

fn serve(running: &Running, connection: &Connection, socket: &Socket<Request>) -> Result<()> {
    let (engine, backend) = (running.engine(), connection.backend());
    let (slot, start, options) = loop {
        match backend.wait_for(WAITING, &[], || socket.receive())? {
            Request::Identify => {
                let segments = engine.wal().segments();
                let history = segments.history().as_ref().clone();
                socket.send(Reply::SystemIdentity(SystemIdentity {
                    system: segments.system(),
                    history,
                }));
            }
            Request::Confirmed { slot } => {
                let logical = engine.slots().get(&slot).ok().and_then(|slot| slot.state.logical);
                socket.send(Reply::Confirmed(logical.map(|logical| logical.confirmed_flush)));
            }
            Request::Start { slot, start, options } => break (slot, start, options),
            Request::Status(_) => return Err(out_of_turn()),
        }
    };
    let sender = Sender::new(connection, running.services.shutdown.clone());
    let mut stream = LogicalStream::open(connection, &sender, &slot, start)?;
    let options = stream.take_options(&options)?;
    let mut plugin = open_plugin(stream.plugin(), &options, Style::default())?;
    plugin.attach(connection, &slot)?;
    socket.send(Reply::Started);
    stream
        .run(&mut PluginTransport { plugin, transport: &mut Server { socket, backend } })
        .map(drop)
}

impl Transport for Server<'_> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        match self.socket.receive()? {
            Some(Request::Status(status)) => Ok(Some(status)),
            Some(_) => Err(out_of_turn()),
            None => Ok(None),
        }
    }

    fn keepalive(&mut self, position: Lsn, wants_reply: bool) -> Result<()> {
        self.socket.send(Reply::Keepalive { position, wants_reply });
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        // The latch may have been used up by another wait since something arrived.
        if self.socket.is_quiet() {
            self.backend.latch().wait(deadline);
        }
        Ok(())
    }
}

impl DataTransport for Server<'_> {
    fn data(&mut self, _: Lsn, _: Lsn, bytes: &[u8]) -> Result<()> {
        self.socket.send(Reply::Data(bytes.to_vec()));
        Ok(())
    }
}

/// The subscriber's end.
pub struct Publisher {
    socket: Socket<Reply>,
    backend: Arc<Backend>,
    options: SubscriptionOptions,
    /// What has been read from the socket, and the message that was taken last.
    unread: VecDeque<Reply>,
    taken: Vec<u8>,
    reported: Status,
    last_heard: Instant,
}

impl Publisher {
    pub fn connect(node: usize, options: SubscriptionOptions, backend: &Arc<Backend>) -> Publisher {
        let (requests, inbound) = pipe(None, Some(node));
        let (outbound, replies) = pipe(Some(node), None);
        cluster().spawn_on(node, "walsender", move |running| {
            // No client uses a restored backup. A subscription would follow one that it names alone.
            if cluster().nodes[node].is_copy.get() {
                return;
            }
            drop(running.connect(|connection| {
                let socket = Socket::new(outbound, inbound, connection.backend().latch().clone());
                serve(running, connection, &socket)
                    .unwrap_or_else(|error| socket.send(Reply::Failed(error)));
                Ok(())
            }));
        });
        Publisher {
            socket: Socket::new(requests, replies, backend.latch().clone()),
            backend: backend.clone(),
            options,
            unread: VecDeque::new(),
            taken: Vec::new(),
            reported: Status::default(),
            last_heard: world::now(),
        }
    }

    fn ask(&mut self, request: Request) -> Result<Reply> {
        self.socket.send(request);
        loop {
            match self.socket.receive()? {
                Some(Reply::Failed(error)) => return Err(error),
                Some(reply) => return Ok(reply),
                None => self.wait(None)?,
            }
        }
    }

    fn send_status(&self, reply_requested: bool) {
        let (applied, flushed) = (self.reported.applied.nonzero(), self.reported.flushed.nonzero());
        let positions = Positions { written: applied, flushed, replayed: applied };
        self.socket.send(Request::Status(Inbound::Status { positions, reply_requested }));
    }
}

impl PublisherConnection for Publisher {
    type Stream = Publisher;

    fn identify(&mut self) -> Result<SystemIdentity> {
        let Reply::SystemIdentity(lineage) = self.ask(Request::Identify)? else {
            return Err(out_of_turn());
        };
        Ok(lineage)
    }

    fn confirmed(&mut self, slot: &str) -> Result<Option<Lsn>> {
        let Reply::Confirmed(position) = self.ask(Request::Confirmed { slot: slot.into() })? else {
            return Err(out_of_turn());
        };
        Ok(position)
    }

    fn stream(mut self, slot: &str, timeline: TimelineId, start: Lsn) -> Result<Publisher> {
        let options = [
            ("proto_version", "3".to_owned()),
            ("publication_names", PUBLICATION.to_owned()),
            ("streaming", (self.options.streaming != Streaming::Off).to_string()),
            ("two_phase", (self.options.two_phase == TwoPhaseState::Enabled).to_string()),
            ("wakeline_timeline", timeline.to_string()),
        ];
        let options = options.map(|(name, value)| (name.to_owned(), Some(value))).into();
        match self.ask(Request::Start { slot: slot.into(), start, options })? {
            Reply::Started => Ok(self),
            _ => Err(out_of_turn()),
        }
    }
}

impl ReplicationStream for Publisher {
    fn has_message(&self) -> bool {
        !self.unread.is_empty()
    }

    fn take(&mut self) -> Result<Received<'_>> {
        match self.unread.pop_front() {
            Some(Reply::Data(bytes)) => {
                self.taken = bytes;
                Ok(Received::Data(&self.taken))
            }
            Some(Reply::Keepalive { position, wants_reply }) => {
                Ok(Received::Keepalive { position, wants_reply })
            }
            Some(Reply::Failed(error)) => Err(error),
            _ => Err(out_of_turn()),
        }
    }

    fn fill(&mut self) -> Result<bool> {
        if cluster().busy.get() && chance::one_in(300) {
            return Err(Error::new(SqlState::CONNECTION_FAILURE, "the subscriber hangs up"));
        }
        let Some(reply) = self.socket.receive()? else { return Ok(false) };
        self.unread.push_back(reply);
        self.last_heard = world::now();
        Ok(true)
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        let limit = self.last_heard + SILENCE;
        if !self.socket.is_quiet() {
            Ok(())
        } else if world::now() >= limit {
            Err(Error::new(SqlState::CONNECTION_FAILURE, "the publisher is silent"))
        } else {
            self.backend.sleep(WAITING, Some(deadline.map_or(limit, |due| due.min(limit))))
        }
    }

    fn report(&mut self, status: Status, always: bool) -> Result<()> {
        if std::mem::replace(&mut self.reported, status) != status || always {
            self.send_status(false);
        }
        Ok(())
    }

    fn ask_for_position(&mut self) -> Result<()> {
        self.send_status(true);
        Ok(())
    }

    fn last_sent(&self) -> Timestamp {
        Timestamp::now()
    }

    fn has_synchronous_standbys(&mut self) -> Result<bool> {
        Ok(cluster().shape.synchronous)
    }
}
