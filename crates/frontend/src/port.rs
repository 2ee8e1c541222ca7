//! A client's socket, with a buffer each way. Every system call of a connection is made here.
//!
//! The socket stays in blocking mode, so that waiting for a command is one `recv`. Every other
//! call asks not to block, and waits on the backend's latch instead.

mod fields;
mod inbox;
mod messages;
mod outbox;
mod socket;

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, recv};
use rustls::ServerConnection;
use wakeline_auth::{ServerTls, describe_tls};
use wakeline_engine::{CommitWait, PendingCommit};
use wakeline_settings::{Settings, TcpOptions};
use wakeline_types::{Backend, Error, Interest, Pid, Result, SqlState, WaitEvent};
use wakeline_value::TextEncoding;

pub(crate) use self::fields::{Fields, violation};
pub(crate) use self::inbox::Inbox;
pub(crate) use self::inbox::{Kind, Message};
use self::inbox::{MAX_CONTROL_BYTES, MAX_MESSAGE_BYTES};
use self::outbox::Outbox;
use self::socket::Socket;
use crate::log;

pub(crate) struct Port {
    socket: Socket,
    /// The channel binding data, which ties a SCRAM exchange to the server's certificate.
    pub binding: Option<Arc<[u8]>>,
    peer: Option<SocketAddr>,
    /// The TCP options that the session last set. While this is `None`, the socket has the node's.
    tcp_options: Option<TcpOptions>,
    inbox: Inbox,
    pub outbox: Outbox,
    /// Whether the next commit may leave its wait to this port.
    pub commit_wait: CommitWait,
    hold: Option<Hold>,
}

/// Nothing is sent while a commit is pending, since what is queued after it reports success.
struct Hold {
    commit: PendingCommit,
    /// How much was queued before the commit.
    earlier_bytes: usize,
}

impl Port {
    pub fn new(socket: TcpStream) -> Port {
        // This fails only on a socket that is already broken, which the first read will report.
        let _ = socket.set_nodelay(true);
        Port {
            peer: socket.peer_addr().ok(),
            socket: Socket { tcp: Arc::new(socket), tls: None },
            binding: None,
            tcp_options: None,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            commit_wait: CommitWait::Blocking,
            hold: None,
        }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Applies the session's settings that concern the connection: its encoding and its TCP
    /// options.
    pub fn follow_settings(&mut self, settings: &Settings) {
        self.outbox.encoding = settings.client_encoding;
        let options = settings.tcp_options();
        if self.tcp_options.replace(options) != Some(options) {
            options.apply(self.socket.tcp.as_fd());
        }
    }

    /// The encoding of the client's text, in both directions.
    pub fn encoding(&self) -> TextEncoding {
        self.outbox.encoding
    }

    /// The version and cipher suite, if the connection has TLS.
    pub fn tls(&self) -> Option<(&'static str, &'static str)> {
        self.socket.tls.as_deref().map(describe_tls)
    }

    /// Agrees to a request for TLS. The handshake is part of the next read.
    pub fn start_tls(&mut self, tls: ServerTls) -> Result<()> {
        // A man in the middle could have injected these bytes, and they would be taken for the
        // client's.
        if !self.inbox.is_empty() {
            return Err(violation("received unencrypted data after SSL request"));
        }
        let connection = ServerConnection::new(tls.config).map_err(handshake_failed)?;
        self.outbox.answer_encryption(true);
        self.send_now()?;
        self.continue_tls(connection, tls.binding);
        Ok(())
    }

    pub fn continue_tls(&mut self, connection: ServerConnection, binding: Option<Arc<[u8]>>) {
        self.socket.tls = Some(Box::new(connection));
        self.binding = binding;
    }

    /// Returns a function with which another thread can interrupt
    /// [`read_message`](Self::read_message). It shuts down reading only, so an error can still be
    /// sent.
    pub fn read_interrupter(&self) -> impl Fn() + Send + Sync + use<> {
        let socket = Arc::downgrade(&self.socket.tcp);
        move || drop(socket.upgrade().map(|socket| socket.shutdown(Shutdown::Read)))
    }

    /// Reads a start-up packet, which has a length but no type byte.
    pub fn read_first_packet(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        self.read_by(deadline, Inbox::take_first_packet)
    }

    /// Sends the queued authentication request, and reads the client's response.
    pub fn read_auth_response(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        self.read_by(deadline, Inbox::take_password)
    }

    fn read_by(
        &mut self,
        deadline: Instant,
        take: fn(&mut Inbox) -> Result<Option<Vec<u8>>>,
    ) -> Result<Vec<u8>> {
        loop {
            // Everything sent before a session begins fits in the socket's buffer, so this need not
            // wait.
            self.send_now()?;
            if let Some(packet) = take(&mut self.inbox)? {
                return self.limit_reads(None).map(|()| packet);
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                let message = "canceling authentication due to timeout";
                return Err(Error::new(SqlState::QUERY_CANCELED, message)
                    .hint("The client did not start up within authentication_timeout."));
            }
            self.limit_reads(Some(left))?;
            self.receive(RecvFlags::empty())?;
        }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.tcp.as_fd()
    }

    /// Whether input has been read from the socket, and not yet taken.
    pub fn holds_input(&self) -> bool {
        !self.inbox.is_empty() || self.socket.holds_input()
    }

    /// Reads what has arrived on the socket, without waiting.
    pub fn receive_now(&mut self) -> Result<()> {
        self.receive(RecvFlags::DONTWAIT).map(drop)
    }

    /// The next message, if all of it has been read from the socket.
    pub fn take_message(&mut self) -> Result<Option<Message>> {
        self.inbox.take_message(MAX_MESSAGE_BYTES)
    }

    /// Blocks until the next message is whole, or gives up at `deadline`.
    pub fn read_message(&mut self, deadline: Option<Instant>) -> Result<Option<Message>> {
        loop {
            if let Some(message) = self.take_message()? {
                return Ok(Some(message));
            }
            if let Some(deadline) = deadline
                && !self.socket.await_input(deadline).map_err(cannot_wait)?
            {
                return Ok(None);
            }
            self.receive(RecvFlags::empty())?;
        }
    }

    /// Waits for the next message in the middle of a statement. The wait can be interrupted.
    pub fn await_message(&mut self, backend: &Backend) -> Result<Message> {
        loop {
            backend.check()?;
            if let Some(message) = self.take_message()? {
                return Ok(message);
            }
            if !self.receive(RecvFlags::DONTWAIT)? {
                let event = WaitEvent::new("Client", "ClientRead");
                let deadline = backend.wake_by(None);
                backend.showing(event, || self.wait_until(Interest::Read, backend, deadline))?;
            }
        }
    }

    /// The next message of a replication stream, if it has arrived. All such messages are short.
    pub fn poll_message(&mut self) -> Result<Option<Message>> {
        loop {
            let message = self.inbox.take_message(MAX_CONTROL_BYTES)?;
            if message.is_some() || !self.receive(RecvFlags::DONTWAIT)? {
                return Ok(message);
            }
        }
    }

    pub fn hold_until(&mut self, commit: PendingCommit) {
        self.hold = Some(Hold { commit, earlier_bytes: self.outbox.backlog() });
    }

    /// Whether a commit is still pending. If so, the backend's latch is set when that may have changed.
    pub fn is_held(&mut self) -> Result<bool> {
        match self.hold.as_mut().map(|hold| hold.commit.poll()) {
            Some(Some(outcome)) => self.end_hold(outcome).map(|()| false),
            outcome => Ok(outcome.is_some()),
        }
    }

    /// Waits for the pending commit, if there is one.
    #[inline]
    pub fn await_commit(&mut self) -> Result<()> {
        let Some(hold) = &mut self.hold else { return Ok(()) };
        let outcome = hold.commit.wait();
        self.end_hold(outcome)
    }

    fn end_hold(&mut self, outcome: Result<()>) -> Result<()> {
        if let Some(hold) = self.hold.take().filter(|_| outcome.is_err()) {
            self.outbox.cut_back(hold.earlier_bytes);
        }
        outcome.map_err(Error::fatal)
    }

    /// Sends what the socket takes at once, after any pending commit. Returns whether that was all.
    pub fn send_now(&mut self) -> Result<bool> {
        self.await_commit()?;
        let mut send = || {
            while !self.outbox.unsent().is_empty() {
                let count = self.socket.write(self.outbox.unsent())?;
                self.outbox.mark_sent(count);
            }
            self.socket.flush()
        };
        match send() {
            Ok(()) => Ok(true),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(_) => Err(client_left()),
        }
    }

    /// Sends everything, unless the statement is interrupted while the client is not reading.
    pub fn send(&mut self, backend: &Backend) -> Result<()> {
        self.send_within(backend, None).map(drop)
    }

    /// Like [`send`](Self::send), but returns false once the client has read nothing for `timeout`.
    pub fn send_within(&mut self, backend: &Backend, timeout: Option<Duration>) -> Result<bool> {
        let mut left = usize::MAX;
        let mut deadline = None;
        while !self.send_now()? {
            backend.check()?;
            let now = Instant::now();
            let unsent = self.outbox.unsent().len();
            if unsent < left {
                left = unsent;
                deadline = timeout.map(|timeout| now + timeout);
            } else if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(false);
            }
            let event = WaitEvent::new("Client", "ClientWrite");
            let until = backend.wake_by(deadline);
            backend.showing(event, || self.wait_until(Interest::Write, backend, until))?;
        }
        Ok(true)
    }

    /// Sends everything, ignoring cancel requests, since no statement is running. Any other failure
    /// ends the connection.
    pub fn deliver(&mut self, backend: &Backend) -> Result<()> {
        loop {
            match self.send(backend) {
                Err(error) if error.code == SqlState::QUERY_CANCELED => {}
                outcome => return outcome.map_err(Error::fatal),
            }
        }
    }

    /// Sleeps until the latch is set, the client speaks, more can be sent, or `deadline` passes.
    pub fn wait(&self, backend: &Backend, deadline: Option<Instant>) -> Result<()> {
        if self.inbox.has_message() || self.socket.holds_input() {
            return Ok(());
        }
        let sending = !self.outbox.unsent().is_empty() || self.socket.holds_output();
        self.wait_until(
            if sending { Interest::ReadOrWrite } else { Interest::Read },
            backend,
            deadline,
        )
    }

    /// Logs why the connection ends and, if that does not block, tells the client. Does nothing if the
    /// client has gone.
    pub fn end_with(&mut self, pid: Option<Pid>, error: Error) {
        if error != client_left() {
            let error = error.fatal();
            log::failure(&error, pid, self.peer);
            self.outbox.report(&error);
            let _best_effort = self.send_now();
        }
    }

    /// Closes the connection, after discarding unread input. Closing with unread input causes a TCP
    /// reset, which could make the client lose the last error message.
    pub fn close(mut self) {
        if let Some(tls) = &mut self.socket.tls {
            tls.send_close_notify();
        }
        let _ = self.socket.flush();
        let _ = self.socket.tcp.shutdown(Shutdown::Write);
        let _ = recv(&*self.socket.tcp, &mut [0; 16 << 10], RecvFlags::DONTWAIT);
    }

    fn wait_until(
        &self,
        ready: Interest,
        backend: &Backend,
        deadline: Option<Instant>,
    ) -> Result<()> {
        backend
            .latch()
            .wait_on_socket(self.socket.tcp.as_fd(), ready, deadline)
            .map_err(cannot_wait)
    }

    fn limit_reads(&self, timeout: Option<Duration>) -> Result<()> {
        self.socket.tcp.set_read_timeout(timeout).map_err(cannot_wait)
    }

    /// Returns whether anything arrived.
    fn receive(&mut self, flags: RecvFlags) -> Result<bool> {
        match self.socket.read(self.inbox.room(), flags) {
            Ok(0) => Err(client_left()),
            Ok(count) => {
                self.inbox.mark_received(count);
                Ok(true)
            }
            Err(cause) => match cause.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(false),
                ErrorKind::InvalidData => Err(handshake_failed(cause)),
                _ => Err(client_left()),
            },
        }
    }
}

fn handshake_failed(cause: impl std::fmt::Display) -> Error {
    violation(format!("TLS failed: {cause}")).fatal()
}

/// The error that ends the work of a client that has gone. It is neither sent nor logged.
pub(crate) fn client_left() -> Error {
    Error::new(SqlState::CONNECTION_FAILURE, "connection to client lost").fatal()
}

fn cannot_wait(cause: io::Error) -> Error {
    let message = format!("could not wait for the client: {cause}");
    Error::new(SqlState::INSUFFICIENT_RESOURCES, message).fatal()
}

#[cfg(test)]
pub(crate) mod testing {
    use std::net::TcpListener;

    use super::*;

    /// Both ends of a new connection.
    pub fn connected() -> (Port, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (Port::new(listener.accept().unwrap().0), client)
    }
}

#[cfg(test)]
mod tests {
    use wakeline_types::BackendKind;

    use super::*;

    #[test]
    fn a_client_that_does_not_read_can_be_terminated() {
        let (mut port, _client) = testing::connected();
        let backend = Backend::new(Pid(1), BackendKind::Client);
        port.outbox.copy_data(b'd', &[&vec![0; 64 << 20]]);
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| port.deliver(&backend));
            while backend.activity().waiting.is_none() {
                std::thread::yield_now();
            }
            backend.cancel();
            backend.terminate(Backend::administrator_command());
            assert_eq!(sender.join().unwrap().unwrap_err().code, SqlState::ADMIN_SHUTDOWN);
        });
    }
}
