//! Choosing among a connection string's servers, and logging in.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use wakeline_auth::hosts::{self, Standing};
use wakeline_auth::{Encryption, Login, Stream, socket, with_encryption};
use wakeline_settings::ConnInfo;
use wakeline_types::{Backend, Error, Result, SqlState, WaitEvent};

use super::wire::{Fields, Wire, connection_lost, malformed};
use super::{Client, pass_over, unsendable};

/// For each server, without `connect_timeout`.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The forms in which values are read here, and no limits that would cut a copy short.
const SESSION: [(&str, &str); 10] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("standard_conforming_strings", "on"),
    ("search_path", "pg_catalog"),
    ("statement_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
];

pub(super) struct Canceller {
    address: SocketAddr,
    /// The server's process and its secret.
    key: (i32, i32),
}

impl Canceller {
    /// Asks the server to end the running query, and waits for nothing.
    pub fn cancel(&self) {
        let (address, mut request) = (self.address, BytesMut::new());
        frontend::cancel_request(self.key.0, self.key.1, &mut request);
        let send =
            move || TcpStream::connect_timeout(&address, DEFAULT_TIMEOUT)?.write_all(&request);
        drop(std::thread::Builder::new().name("cancel".into()).spawn(send));
    }
}

impl Client {
    /// Connects to the first of the servers that answers and suits `target_session_attrs`.
    /// The service and the environment are this server's, which only a superuser can put to use.
    /// Cancelling or terminating `backend` ends this, and every later wait.
    pub fn connect(info: &ConnInfo, backend: &Arc<Backend>) -> Result<Client> {
        Client::connect_where(info, backend, |_| Ok(()))
    }

    /// The same, but `accept` looks at each such server first. An error of the kind that an absent
    /// server gives has the next one tried.
    pub(crate) fn connect_where(
        info: &ConnInfo,
        backend: &Arc<Backend>,
        mut accept: impl FnMut(&mut Client) -> Result<()>,
    ) -> Result<Client> {
        let (info, mut failures) = (info.clone().with_environment()?, Vec::new());
        for (server, wanted) in hosts::attempts(&info)? {
            let opened =
                with_encryption(&server, |tls| Client::open(&server, tls, wanted, backend));
            match opened.and_then(|mut client| accept(&mut client).map(|()| client)) {
                Err(error) if is_absence(&error) => {
                    backend.check().map(|()| failures.push(error))?
                }
                outcome => return outcome,
            }
        }
        Err(hosts::none_would_do(failures))
    }

    fn open(
        server: &ConnInfo,
        encryption: Encryption,
        wanted: &str,
        backend: &Arc<Backend>,
    ) -> Result<Client> {
        let timeout = server.connect_timeout().unwrap_or(DEFAULT_TIMEOUT);
        let stream = open_stream(server, encryption, timeout, backend)?;
        let address = stream.socket().peer_addr().map_err(connection_lost)?;
        let login = Login::new(server, &stream);
        let mut client = Client {
            wire: Wire::new(stream, backend)?,
            server: server.without_secrets(),
            server_version: String::new(),
            canceller: Canceller { address, key: (0, 0) },
            busy: false,
        };
        let parameters = server.startup_parameters();
        let mut startup = BytesMut::new();
        frontend::startup_message(parameters.into_iter().chain(SESSION), &mut startup)
            .map_err(unsendable)?;
        client.wire.send(&startup)?;
        let standing = client.log_in(login, Instant::now() + timeout)?;
        hosts::require(server, standing, wanted).map(|()| client)
    }

    fn log_in(&mut self, mut login: Login, deadline: Instant) -> Result<Standing> {
        let mut standing = Standing::default();
        loop {
            self.wire.await_message(Some(deadline))?;
            let (frame, mut reply) = (self.wire.take_frame().to_vec(), BytesMut::new());
            let message = Message::parse(&mut frame[..].into()).ok().flatten();
            let message = message.ok_or_else(|| malformed("an invalid message"))?;
            if login.answer(&message, &mut reply)? {
                self.wire.send(&reply)?;
                continue;
            }
            let mut fields = Fields(&frame[5..]);
            match frame[0] {
                b'Z' => return Ok(standing),
                b'K' => self.canceller.key = (fields.u32()? as i32, fields.u32()? as i32),
                b'S' => match (fields.string()?, fields.string()?) {
                    ("in_hot_standby", value) => standing.standby = value == "on",
                    ("default_transaction_read_only", value) => standing.read_only = value == "on",
                    ("server_version", value) => value.clone_into(&mut self.server_version),
                    _ => {}
                },
                tag => pass_over(tag, fields.0)?,
            }
        }
    }
}

/// Whether another server, or this one later, might answer.
fn is_absence(error: &Error) -> bool {
    matches!(
        error.code,
        SqlState::UNABLE_TO_CONNECT
            | SqlState::CONNECTION_FAILURE
            | SqlState::CANNOT_CONNECT_NOW
            | SqlState::ADMIN_SHUTDOWN
    )
}

/// Looking up a name cannot be interrupted, so another thread does all that blocks.
fn open_stream(
    server: &ConnInfo,
    encryption: Encryption,
    timeout: Duration,
    backend: &Backend,
) -> Result<Stream> {
    let (sender, outcome) = mpsc::channel();
    let (server, latch) = (server.clone(), backend.latch().clone());
    let open = move || {
        let socket = socket::open(&server, timeout).map_err(|cause| {
            Error::new(SqlState::UNABLE_TO_CONNECT, format!("{}: {cause}", hosts::address(&server)))
                .hint("Check that a server is running on that host and port.")
        });
        drop(sender.send(socket.and_then(|socket| Stream::negotiate(&server, socket, encryption))));
        latch.set();
    };
    crate::worker::spawn(std::thread::Builder::new().name("connect".into()), open)?;
    let event = WaitEvent::new("Client", "LibpqwalreceiverConnect");
    backend.wait_for(event, &[], || outcome.try_recv().ok().transpose())
}
