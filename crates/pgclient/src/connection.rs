//! Chooses among a connection string's servers, and logs in.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres_protocol::message::backend::{
    BACKEND_KEY_DATA_TAG, Message, PARAMETER_STATUS_TAG, READY_FOR_QUERY_TAG,
};
use postgres_protocol::message::frontend;
use wakeline_auth::hosts::{self, HostRole};
use wakeline_auth::{Encryption, Login, with_encryption};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::socket::{Socket, connection_lost};
use crate::{Blocking, Caller, Canceller, TransactionStatus, malformed};

/// A session on one server.
pub struct Connection<C: Caller = Blocking> {
    pub(crate) socket: Socket<C>,
    pub(crate) is_busy: bool,
    pub(crate) transaction_status: TransactionStatus,
    server: ConnInfo,
    server_version: String,
    canceller: Canceller,
}

impl<C: Caller> Connection<C> {
    /// Connects to the first of the servers that answers and suits `target_session_attrs`, and
    /// returns what `accept` makes of that connection. If `accept` fails as an absent server does,
    /// the next server is tried.
    ///
    /// `settings` go into the start-up message. Each server gets `default_timeout` to answer, unless
    /// the connection string has `connect_timeout`.
    pub fn connect<T>(
        hosts: &ConnInfo,
        settings: &[(&str, &str)],
        default_timeout: Duration,
        caller: C,
        mut accept: impl FnMut(Self) -> Result<T>,
    ) -> Result<T> {
        let mut failures = Vec::new();
        for (server, wanted) in hosts::attempts(hosts)? {
            let timeout = server.connect_timeout().unwrap_or(default_timeout);
            let opened = with_encryption(&server, |encryption| {
                let mut connection = Self::dial(&server, encryption, timeout, caller.clone())?;
                let role = connection.log_in(settings, Instant::now() + timeout)?;
                hosts::require(&server, role, wanted)?;
                Ok(connection)
            });
            match opened.and_then(&mut accept) {
                Err(error) if C::tries_next_host(error.code) => failures.push(error),
                outcome => return outcome,
            }
            caller.check()?;
        }
        Err(hosts::none_would_do(failures))
    }

    fn dial(server: &ConnInfo, tls: Encryption, timeout: Duration, caller: C) -> Result<Self> {
        let stream = caller.dial(server, tls, timeout)?;
        let address = stream.socket().peer_addr().map_err(connection_lost)?;
        Ok(Connection {
            socket: Socket::new(stream, caller)?,
            is_busy: false,
            transaction_status: TransactionStatus::Idle,
            server: server.clone(),
            server_version: String::new(),
            canceller: Canceller { address, process_id: 0, secret_key: 0 },
        })
    }

    fn log_in(&mut self, settings: &[(&str, &str)], deadline: Instant) -> Result<HostRole> {
        let mut login = self.socket.writer.with_stream(|stream| Login::new(&self.server, stream));
        let parameters = self.server.startup_parameters().into_iter();
        let mut startup = BytesMut::new();
        frontend::startup_message(parameters.chain(settings.iter().copied()), &mut startup)
            .map_err(unsendable)?;
        self.socket.writer.send(&startup)?;

        let mut role = HostRole::default();
        loop {
            let mut frame = self.socket.receive(Some(deadline))?;
            let message = Message::parse(&mut frame.whole.into()).ok().flatten();
            let message = message.ok_or_else(|| malformed("an invalid message"))?;
            let mut reply = BytesMut::new();
            if login.answer(&message, &mut reply)? {
                self.socket.writer.send(&reply)?;
                continue;
            }
            match frame.tag {
                READY_FOR_QUERY_TAG => return Ok(role),
                BACKEND_KEY_DATA_TAG => {
                    self.canceller.process_id = frame.body.u32()? as i32;
                    self.canceller.secret_key = frame.body.u32()? as i32;
                }
                PARAMETER_STATUS_TAG => match (frame.body.string()?, frame.body.string()?) {
                    ("in_hot_standby", value) => role.standby = value == "on",
                    ("default_transaction_read_only", value) => role.read_only = value == "on",
                    ("server_version", value) => value.clone_into(&mut self.server_version),
                    _ => {}
                },
                _ => frame.pass_over::<C>()?,
            }
        }
    }

    /// The server that was chosen, with all the options of the connection string.
    pub fn server(&self) -> &ConnInfo {
        &self.server
    }

    /// The PostgreSQL release that the server is, or follows.
    pub fn major_version(&self) -> u32 {
        let mut numbers = self.server_version.split(|each: char| !each.is_ascii_digit());
        numbers.next().and_then(|major| major.parse().ok()).unwrap_or(0)
    }

    pub fn is_wakeline(&self) -> bool {
        self.server_version.contains("Wakeline")
    }

    /// Whether the server is working on a query, and so would not notice that its client has gone.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller
    }

    pub fn caller(&self) -> &C {
        &self.socket.caller
    }

    pub fn caller_mut(&mut self) -> &mut C {
        &mut self.socket.caller
    }
}

impl<C: Caller> Drop for Connection<C> {
    fn drop(&mut self) {
        let mut farewell = BytesMut::new();
        frontend::terminate(&mut farewell);
        // A failure does not matter, because the message only spares the server a line in its log.
        drop(self.socket.writer.send(&farewell));
    }
}

pub(crate) fn unsendable(cause: std::io::Error) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, format!("could not encode a message: {cause}"))
}
