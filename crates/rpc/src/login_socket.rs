//! One client's connection, and the authentication state that its calls share.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::transport::server::Connected;
use wakeline_auth::Exchange;
use wakeline_proto::Transport;
use wakeline_types::Oid;

pub struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) tls: Option<(&'static str, &'static str)>,
    pub(crate) binding: Option<Arc<[u8]>>,
    /// A SCRAM exchange that has begun, with its user's name and role.
    pub(crate) exchange: Mutex<Option<(String, Option<Oid>, Exchange)>>,
    /// The role whose password the client has proved to know.
    pub(crate) proven: Mutex<Option<Oid>>,
    /// Whether any call on this connection has been authorized.
    admitted: AtomicBool,
}

impl Peer {
    pub fn new(
        address: SocketAddr,
        tls: Option<(&'static str, &'static str)>,
        binding: Option<Arc<[u8]>>,
    ) -> Peer {
        Peer {
            address,
            tls,
            binding,
            exchange: Mutex::default(),
            proven: Mutex::default(),
            admitted: AtomicBool::new(false),
        }
    }

    pub(crate) fn admit(&self) {
        self.admitted.store(true, Ordering::Relaxed);
    }
}

/// A connection that closes itself unless one of its calls is authorized before the deadline.
pub struct LoginSocket {
    transport: Box<dyn Transport>,
    peer: Arc<Peer>,
    deadline: Pin<Box<Sleep>>,
    _permit: OwnedSemaphorePermit,
}

impl LoginSocket {
    pub fn new(
        transport: impl Transport,
        peer: Peer,
        deadline: Instant,
        permit: OwnedSemaphorePermit,
    ) -> LoginSocket {
        LoginSocket {
            transport: Box::new(transport),
            peer: Arc::new(peer),
            deadline: Box::pin(sleep_until(deadline)),
            _permit: permit,
        }
    }

    fn check_deadline(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Transport>> {
        let awaits_login = !self.peer.admitted.load(Ordering::Relaxed);
        match awaits_login && self.deadline.as_mut().poll(context).is_ready() {
            true => Err(io::ErrorKind::TimedOut.into()),
            false => Ok(Pin::new(&mut *self.transport)),
        }
    }
}

impl Connected for LoginSocket {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for LoginSocket {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context, into: &mut ReadBuf) -> Polled<()> {
        self.check_deadline(task)?.poll_read(task, into)
    }
}

impl AsyncWrite for LoginSocket {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Polled<usize> {
        self.check_deadline(task)?.poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        parts: &[io::IoSlice],
    ) -> Polled<usize> {
        self.check_deadline(task)?.poll_write_vectored(task, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.transport.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        self.check_deadline(task)?.poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Polled<()> {
        self.check_deadline(task)?.poll_shutdown(task)
    }
}
