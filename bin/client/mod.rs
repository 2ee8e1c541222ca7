//! A blocking client for PostgreSQL's simple query protocol.

mod log_stream;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::{DataRowBody, ErrorFields, Message, ParameterStatusBody};
use postgres_protocol::message::frontend;
use wakeline_auth::hosts::{self, Standing};
use wakeline_auth::{Encryption, Login, Stream, socket, with_encryption};
use wakeline_settings::ConnInfo;
use wakeline_types::{Backoff, Error, Result, Severity, SqlState};
use wakeline_value::Type;

pub use self::log_stream::LogMessage;
use crate::failure::note;

/// Applies when the connection string has no `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The same, when there are other servers to try.
const NEXT_HOST_TIMEOUT: Duration = Duration::from_secs(5);
/// A wait shorter than this is not worth a message.
const QUIET_WAIT: Duration = Duration::from_secs(1);
const READ_BYTES: usize = 64 << 10;

pub struct Client {
    socket: Stream,
    received: BytesMut,
    canceller: Canceller,
    server: ConnInfo,
    block: Block,
}

/// Whether the session is between `BEGIN` and its end.
#[derive(Clone, Copy)]
pub enum Block {
    None,
    Open,
    Failed,
}

/// One step of the answer to a query, which may hold several statements.
pub enum Reply {
    Columns(Vec<Column>),
    Row(Row),
    /// A statement has ended, with this command tag.
    Complete(String),
    Notice(Error),
    Failed(Error),
}

pub struct Column {
    pub name: String,
    pub type_oid: u32,
}

impl Column {
    pub fn text(name: &str) -> Column {
        Column { name: name.to_owned(), type_oid: Type::Text.oid().0 }
    }

    pub fn number(name: &str) -> Column {
        Column { name: name.to_owned(), type_oid: Type::Numeric.oid().0 }
    }
}

pub type Row = Vec<Option<String>>;

impl Client {
    /// Keeps trying for `patience` while the server is absent or still starting.
    pub fn connect_patiently(info: &ConnInfo, patience: Duration) -> Result<Client> {
        let began = Instant::now();
        let mut backoff = Backoff::QUICK;
        let mut announced = false;
        loop {
            match Client::connect(info) {
                Err(error) if error.code.is_connection_error() && began.elapsed() < patience => {
                    if began.elapsed() > QUIET_WAIT && !std::mem::replace(&mut announced, true) {
                        note(format_args!("Waiting up to {patience:?}: {}", error.message));
                    }
                    thread::sleep(backoff.next_pause(Duration::from_millis(200)));
                }
                outcome => return outcome,
            }
        }
    }

    /// Connects to the first of the servers that answers and has the wanted role.
    pub fn connect(info: &ConnInfo) -> Result<Client> {
        let (attempts, mut failures) = (hosts::attempts(info)?, Vec::new());
        let default = if attempts.len() > 1 { NEXT_HOST_TIMEOUT } else { CONNECT_TIMEOUT };
        let timeout = info.connect_timeout().unwrap_or(default);
        for (server, wanted) in attempts {
            match with_encryption(&server, |tls| Client::open(&server, tls, wanted, timeout)) {
                Err(error) if error.code.is_connection_error() => failures.push(error),
                outcome => return outcome,
            }
        }
        Err(hosts::none_would_do(failures))
    }

    fn open(info: &ConnInfo, tls: Encryption, wanted: &str, timeout: Duration) -> Result<Client> {
        let socket = socket::open(info, timeout).map_err(|cause| {
            let message = format!("could not connect to {}:{}: {cause}", info.host(), info.port());
            Error::new(SqlState::UNABLE_TO_CONNECT, message)
                .hint("Check that a server is running on that host and port.")
        })?;
        let address = socket.peer_addr().map_err(connection_lost)?;
        let socket = Stream::negotiate(info, socket, tls)?;
        let login = Login::new(info, &socket);
        let canceller = Canceller { address, process_id: 0, secret_key: 0 };
        let (received, server) = (BytesMut::new(), info.clone());
        let mut client = Client { socket, received, canceller, server, block: Block::None };
        let mut parameters = info.startup_parameters();
        parameters.push(("client_encoding", "UTF8"));
        // The log and a base backup are the same in any time zone.
        if info.get("replication") != Some("true") {
            parameters.extend(info.session_settings());
        }
        client.send(|buffer| frontend::startup_message(parameters, buffer))?;
        hosts::require(info, client.await_ready(login)?, wanted)?;
        client.socket.socket().set_read_timeout(None).map_err(connection_lost)?;
        client.socket.socket().set_write_timeout(None).map_err(connection_lost)?;
        Ok(client)
    }

    fn await_ready(&mut self, mut login: Login) -> Result<Standing> {
        let mut standing = Standing::default();
        loop {
            let (message, mut reply) = (self.receive()?, BytesMut::new());
            if login.answer(&message, &mut reply)? {
                self.write(&reply)?;
            }
            match message {
                Message::ReadyForQuery(_) => return Ok(standing),
                Message::ParameterStatus(status) => {
                    let on = status.value().map_err(malformed)? == "on";
                    match status.name().map_err(malformed)? {
                        "in_hot_standby" => standing.standby = on,
                        "default_transaction_read_only" => standing.read_only = on,
                        _ => {}
                    }
                }
                Message::BackendKeyData(key) => {
                    self.canceller.process_id = key.process_id();
                    self.canceller.secret_key = key.secret_key();
                }
                Message::ErrorResponse(body) => return Err(report(body.fields())?),
                _ => {}
            }
        }
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller
    }

    /// The one that answered, of those that were named.
    pub fn server(&self) -> &ConnInfo {
        &self.server
    }

    pub fn block(&self) -> Block {
        self.block
    }

    /// Follow it with [`next_reply`](Self::next_reply) until that gives `None`.
    pub fn send_query(&mut self, query: &str) -> Result<()> {
        if query.contains('\0') {
            let message = "the statement contains a zero byte";
            return Err(Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
                .hint("Save the file as UTF-8."));
        }
        self.send(|buffer| frontend::query(query, buffer))
    }

    /// `None` when the query has ended. After an `Err` the connection is of no more use.
    pub fn next_reply(&mut self) -> Result<Option<Reply>> {
        let reply = loop {
            match self.receive()? {
                Message::ReadyForQuery(ready) => {
                    self.block = match ready.status() {
                        b'T' => Block::Open,
                        b'E' => Block::Failed,
                        _ => Block::None,
                    };
                    return Ok(None);
                }
                Message::RowDescription(body) => {
                    let columns = body.fields().map(|field| {
                        Ok(Column { name: field.name().to_owned(), type_oid: field.type_oid() })
                    });
                    break Reply::Columns(columns.collect().map_err(malformed)?);
                }
                Message::DataRow(body) => break Reply::Row(row(&body).map_err(malformed)?),
                Message::CommandComplete(body) => {
                    break Reply::Complete(body.tag().map_err(malformed)?.to_owned());
                }
                Message::NoticeResponse(body) => break Reply::Notice(report(body.fields())?),
                Message::ErrorResponse(body) => match report(body.fields())? {
                    error if error.is_fatal() => return Err(error),
                    error => break Reply::Failed(error),
                },
                Message::ParameterStatus(status) => require_utf8(&status)?,
                Message::EmptyQueryResponse | Message::NotificationResponse(_) => {}
                Message::CopyInResponse(_) => {
                    self.send(|buffer| frontend::copy_fail("the client sends no data", buffer))?;
                    break self.pass_over_copy()?;
                }
                Message::CopyOutResponse(_) => break self.pass_over_copy()?,
                _ => return Err(no_copying()),
            }
        };
        Ok(Some(reply))
    }

    /// Reads to the end of a `COPY`, so that the session can go on.
    fn pass_over_copy(&mut self) -> Result<Reply> {
        while !matches!(self.receive()?, Message::CommandComplete(_) | Message::ErrorResponse(_)) {}
        Ok(Reply::Failed(no_copying()))
    }

    /// Runs a query and gathers its rows.
    pub fn query(&mut self, query: &str) -> Result<Vec<Row>> {
        self.send_query(query)?;
        let mut outcome = Ok(Vec::new());
        while let Some(reply) = self.next_reply()? {
            match (reply, &mut outcome) {
                (Reply::Row(row), Ok(rows)) => rows.push(row),
                (Reply::Failed(error), _) => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }

    /// The first value of a query's result. It is empty if there is none, or it is null.
    pub fn value(&mut self, query: &str) -> Result<String> {
        self.query(query).map(first_value)
    }

    fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut buffer = BytesMut::new();
        encode(&mut buffer).map_err(malformed)?;
        self.write(&buffer)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.write_all(bytes).and_then(|()| self.socket.flush()).map_err(connection_lost)
    }

    fn receive(&mut self) -> Result<Message> {
        loop {
            match self.parse()? {
                Some(message) => return Ok(message),
                None => self.read_more().map_err(connection_lost)?,
            }
        }
    }

    fn parse(&mut self) -> Result<Option<Message>> {
        // Every tag is a letter or a digit. Checking it first keeps another protocol's bytes from
        // being believed as a length.
        if self.received.first().is_some_and(|tag| !tag.is_ascii_alphanumeric()) {
            return Err(malformed(io::ErrorKind::InvalidData.into()));
        }
        Message::parse(&mut self.received).map_err(malformed)
    }

    fn read_more(&mut self) -> io::Result<()> {
        let mut chunk = [0; READ_BYTES];
        match self.socket.read(&mut chunk) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => self.received.extend_from_slice(&chunk[..length]),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
        Ok(())
    }
}

/// This client speaks only UTF-8, so it cannot go on once a script has set another encoding.
fn require_utf8(status: &ParameterStatusBody) -> Result<()> {
    match (status.name().map_err(malformed)?, status.value().map_err(malformed)?) {
        ("client_encoding", encoding) if !matches!(encoding, "UTF8" | "SQL_ASCII") => {
            Err(Error::unsupported(format_args!("client_encoding={encoding} in this client"))
                .hint("Save the script as UTF-8 and remove its SET client_encoding. Or use psql.")
                .fatal())
        }
        _ => Ok(()),
    }
}

fn no_copying() -> Error {
    Error::unsupported("COPY or streaming in this client")
        .hint("Use psql for COPY, and wakeline stream for changes.")
}

pub fn first_value(rows: Vec<Row>) -> String {
    rows.into_iter().flatten().next().flatten().unwrap_or_default()
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut farewell = BytesMut::new();
        frontend::terminate(&mut farewell);
        // It only spares the server a line in its log.
        let _ = self.write(&farewell);
    }
}

/// Cancels a client's running statement, from any thread.
#[derive(Clone, Copy)]
pub struct Canceller {
    address: SocketAddr,
    process_id: i32,
    secret_key: i32,
}

impl Canceller {
    pub fn cancel(&self) -> io::Result<()> {
        let mut request = BytesMut::new();
        frontend::cancel_request(self.process_id, self.secret_key, &mut request);
        TcpStream::connect_timeout(&self.address, QUIET_WAIT)?.write_all(&request)
    }
}

fn row(body: &DataRowBody) -> io::Result<Row> {
    let text = |range| String::from_utf8_lossy(&body.buffer()[range]).into_owned();
    body.ranges().map(|range| Ok(range.map(text))).collect()
}

/// Reads the fields of an ErrorResponse or a NoticeResponse.
fn report(fields: ErrorFields<'_>) -> Result<Error> {
    let fields: Vec<(u8, String)> = fields
        .map(|field| Ok((field.type_(), String::from_utf8_lossy(field.value_bytes()).into_owned())))
        .collect()
        .map_err(malformed)?;
    let field = |tag| fields.iter().find(|field| field.0 == tag).map(|field| field.1.as_str());
    let code = field(b'C').and_then(SqlState::parse).unwrap_or(SqlState::INTERNAL_ERROR);
    let severity = match field(b'V').or(field(b'S')) {
        Some("FATAL" | "PANIC") => Severity::Fatal,
        Some("ERROR") => Severity::Error,
        Some("WARNING") => Severity::Warning,
        _ => Severity::Notice,
    };
    let error = Error::new(code, field(b'M').unwrap_or_default()).severity(severity);
    let error = field(b'D').into_iter().fold(error, Error::detail);
    let error = field(b'H').into_iter().fold(error, Error::hint);
    Ok(field(b'P').and_then(|text| text.parse().ok()).into_iter().fold(error, Error::position))
}

fn connection_lost(cause: io::Error) -> Error {
    let message = match cause.kind() {
        io::ErrorKind::UnexpectedEof => "the server closed the connection".to_owned(),
        io::ErrorKind::WouldBlock => "the server did not answer in time".to_owned(),
        _ => format!("the connection to the server was lost: {cause}"),
    };
    Error::new(SqlState::CONNECTION_FAILURE, message)
}

fn malformed(cause: io::Error) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("invalid protocol message: {cause}"))
        .hint("Check that the port is that of a Wakeline or PostgreSQL server.")
}
