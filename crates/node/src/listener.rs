//! The one port. A connection's first byte tells gRPC from the PostgreSQL protocol.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use wakeline_frontend::Frontend;
use wakeline_settings::{Config, Settings};
use wakeline_types::{Error, Result, SqlState};

/// HTTP/2 begins "PRI". A PostgreSQL packet begins with the high byte of a small length.
const HTTP2_FIRST_BYTE: u8 = b'P';
const BACKLOG: u32 = 1024;
/// Threads beyond the connection limits, for cancel requests and for telling clients "too many".
const SPARE_THREADS: usize = 128;
/// Accepting fails when file descriptors run out, and only time mends that.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Must be called within the runtime.
pub(crate) fn bind(settings: &Settings) -> Result<Vec<TcpListener>> {
    let mut addresses: Vec<(IpAddr, bool)> = Vec::new();
    for host in settings.listen_hosts() {
        // Anything but an address is "localhost", and a machine need not have IPv6.
        let named = host.parse().map_or(
            vec![(Ipv4Addr::LOCALHOST.into(), true), (Ipv6Addr::LOCALHOST.into(), false)],
            |ip| vec![(ip, true)],
        );
        for (ip, required) in named {
            if addresses.iter().all(|(known, _)| *known != ip) {
                addresses.push((ip, required));
            }
        }
    }
    let mut listeners = Vec::new();
    for (ip, required) in addresses {
        let address = SocketAddr::new(ip, settings.port);
        match listen(address) {
            Ok(listener) => listeners.push(listener),
            Err(cause) if !required && cause.kind() != ErrorKind::AddrInUse => {}
            Err(cause) => {
                let code = if cause.kind() == ErrorKind::AddrInUse {
                    SqlState::OBJECT_IN_USE
                } else {
                    SqlState::IO_ERROR
                };
                return Err(Error::new(code, format!("could not listen on {address}: {cause}"))
                    .hint(format!(
                        "Is another server running on port {}? Choose another with -p.",
                        settings.port
                    )));
            }
        }
    }
    Ok(listeners)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Where connections go once the node is up.
pub(crate) struct Services {
    pub frontend: Arc<Frontend>,
    pub grpc: mpsc::Sender<TcpStream>,
}

pub(crate) struct Router {
    config: Arc<Config>,
    threads: Arc<Semaphore>,
    pub services: OnceLock<Services>,
}

impl Router {
    pub fn new(config: Arc<Config>) -> Arc<Router> {
        let settings = config.current();
        let threads = Arc::new(Semaphore::new(
            settings.max_connections + settings.max_wal_senders + SPARE_THREADS,
        ));
        Arc::new(Router { config, threads, services: OnceLock::new() })
    }

    pub async fn accept_from(self: Arc<Self>, listener: TcpListener) {
        let mut failing = false;
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    failing = false;
                    tokio::spawn(self.clone().route(socket));
                }
                Err(cause) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("could not accept a connection: {cause}");
                    }
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    /// A connection that cannot be served is closed.
    async fn route(self: Arc<Self>, socket: TcpStream) -> Option<()> {
        let (mut first, patience) = ([0], self.config.current().authentication_timeout);
        tokio::time::timeout(patience, socket.peek(&mut first))
            .await
            .ok()?
            .ok()
            .filter(|count| *count > 0)?;
        socket.set_nodelay(true).ok()?;
        if first[0] == HTTP2_FIRST_BYTE {
            return self.services.get()?.grpc.send(socket).await.ok();
        }
        let permit = tokio::time::timeout(patience, self.threads.clone().acquire_owned())
            .await
            .ok()?
            .ok()?;
        let socket = socket.into_std().ok()?;
        socket.set_nonblocking(false).ok()?;
        let frontend = self.services.get().map(|services| services.frontend.clone());
        let serve = move || {
            let _permit = permit;
            match frontend {
                Some(frontend) => frontend.serve(socket),
                None => wakeline_frontend::refuse(
                    socket,
                    &Error::new(SqlState::CANNOT_CONNECT_NOW, "the database system is starting up")
                        .fatal(),
                ),
            }
        };
        let spawned = std::thread::Builder::new()
            .name("connection".into())
            .stack_size(wakeline_sql::STACK_BYTES)
            .spawn(serve);
        spawned
            .map(drop)
            .inspect_err(|cause| {
                tracing::warn!("could not start a thread for a connection: {cause}")
            })
            .ok()
    }
}
