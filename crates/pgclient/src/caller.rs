//! What differs between the programs that use a connection.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use wakeline_auth::{Encryption, Stream, socket};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Interest, Result, SqlState};

use crate::socket::connection_lost;

/// Decides how a connection waits, and what becomes of the server's reports. The defaults suit a
/// command that has nothing else to do.
pub trait Caller: Clone {
    /// A larger message from the server is an error.
    const MESSAGE_BYTES_MAX: usize = usize::MAX;

    /// Connects to one server and sets up TLS. Both block.
    fn dial(&self, server: &ConnInfo, encryption: Encryption, timeout: Duration) -> Result<Stream>;

    /// Sleeps until the socket is ready or the deadline passes. It may return sooner.
    fn wait(&mut self, wait: Wait<'_>) -> Result<()>;

    /// Fails if the caller has been told to stop.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether to go on to the next host after this failure to connect.
    fn tries_next_host(code: SqlState) -> bool {
        code.is_connection_error()
    }

    /// Turns an error that the server reported into the caller's own.
    fn on_error(error: Error) -> Error {
        error
    }

    fn on_notice(_notice: Error) {}
}

pub struct Wait<'a> {
    pub socket: BorrowedFd<'a>,
    /// This is `Read` if everything has been sent.
    pub interest: Interest,
    pub deadline: Option<Instant>,
    /// How much has arrived since the last wait.
    pub received_bytes: usize,
}

/// A caller that waits on the socket alone.
#[derive(Clone, Copy)]
pub struct Blocking;

impl Caller for Blocking {
    fn dial(&self, server: &ConnInfo, encryption: Encryption, timeout: Duration) -> Result<Stream> {
        let socket = socket::open(server, timeout).map_err(|cause| {
            let host = server.host();
            let port = server.port();
            let message = format!("could not connect to {host}:{port}: {cause}");
            Error::new(SqlState::UNABLE_TO_CONNECT, message)
                .hint("Check that a server is running on that host and port.")
        })?;
        Stream::negotiate(server, socket, encryption)
    }

    fn wait(&mut self, wait: Wait<'_>) -> Result<()> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, wait.interest != Interest::Read);
        let left = wait.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut [PollFd::new(&wait.socket, flags)], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(cause) => Err(connection_lost(cause.into())),
        }
    }
}
