//! The one port. A connection's first bytes tell the PostgreSQL protocol, HTTP/2 (which carries
//! gRPC) and HTTP/1 apart; or if it begins with TLS, the protocol that the handshake names does.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use wakeline_auth::{Gate, HTTP1_ALPN, HTTP2_ALPN, POSTGRESQL_ALPN, describe_tls};
use wakeline_frontend::{Arrival, Frontend};
use wakeline_proto::Transport;
use wakeline_rpc::{LoginSocket, Peer, refuse_http};
use wakeline_settings::{Config, Settings};
use wakeline_sql::STACK_BYTES;
use wakeline_types::{Error, Result, SqlState, memory};

/// HTTP/1 begins with a method in capitals, and a PostgreSQL packet with a small length.
const HTTP2_START: &[u8; 3] = b"PRI";
const TLS_FIRST_BYTE: u8 = 0x16;
const BACKLOG: u32 = 1024;
/// Threads beyond the connection limits, for cancel requests and for telling clients "too many".
const SPARE_THREADS: usize = 128;
/// gRPC connections beyond two for each sender, for tools and for clients that have yet to log in.
const SPARE_LINKS: usize = 1024;
const HTTP1_CONNECTIONS_MAX: usize = 256;
/// Long enough for a burst of connections to pass, and not for clients that never log in.
const THREAD_PATIENCE: Duration = Duration::from_secs(2);
const REFUSAL_STACK_BYTES: usize = 256 << 10;
/// Accepting fails when file descriptors run out, and only time cures that.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Must be called within the runtime.
pub(crate) fn bind(settings: &Settings) -> Result<Vec<TcpListener>> {
    let mut addresses: Vec<(IpAddr, bool)> = Vec::new();
    for host in settings.listen_hosts() {
        // A machine need not have IPv6.
        let both = |v4: Ipv4Addr, v6: Ipv6Addr| vec![(v4.into(), true), (v6.into(), false)];
        let named = match host {
            "*" => both(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
            _ if host.eq_ignore_ascii_case("localhost") => {
                both(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)
            }
            _ => {
                let found = (host, 0).to_socket_addrs().map_err(|cause| {
                    let message = format!("could not find \"{host}\" of listen_addresses: {cause}");
                    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                })?;
                found.enumerate().map(|(rank, address)| (address.ip(), rank == 0)).collect()
            }
        };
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
    if address.is_ipv6() {
        // Or its wildcard would claim the IPv4 one too.
        rustix::net::sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn starting() -> Error {
    Error::new(SqlState::CANNOT_CONNECT_NOW, "the database system is starting up")
}

/// Where connections go once the node is up.
pub(crate) struct Services {
    pub frontend: Arc<Frontend>,
    pub grpc: mpsc::Sender<LoginSocket>,
    pub http: wakeline_rpc::Services,
}

pub(crate) struct Router {
    config: Arc<Config>,
    gate: Arc<Gate>,
    threads: Arc<Semaphore>,
    links: Arc<Semaphore>,
    requests: Semaphore,
    pub services: OnceLock<Services>,
}

impl Router {
    pub fn new(config: Arc<Config>, gate: Arc<Gate>) -> Arc<Router> {
        let settings = config.current();
        let threads = Arc::new(Semaphore::new(
            settings.max_connections + settings.max_wal_senders + SPARE_THREADS,
        ));
        let links = Arc::new(Semaphore::new(2 * settings.max_wal_senders + SPARE_LINKS));
        let requests = Semaphore::new(HTTP1_CONNECTIONS_MAX);
        Arc::new(Router { config, gate, threads, links, requests, services: OnceLock::new() })
    }

    pub async fn accept_from(self: Arc<Self>, listener: TcpListener) {
        let mut failing = false;
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    failing = false;
                    let settings = self.config.current();
                    settings.tcp_options().apply(socket.as_fd());
                    let deadline = Instant::now() + settings.authentication_timeout;
                    tokio::spawn(timeout_at(deadline, self.clone().route(socket, deadline)));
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
    async fn route(self: Arc<Self>, socket: TcpStream, deadline: Instant) -> Option<()> {
        let (mut first, address) = ([0; HTTP2_START.len()], socket.peer_addr().ok()?);
        let count = socket.peek(&mut first).await.ok().filter(|count| *count > 0)?;
        socket.set_nodelay(true).ok()?;
        match first[0] {
            _ if HTTP2_START.starts_with(&first[..count]) => {
                self.serve_grpc(socket, Peer::new(address, None, None), deadline).await
            }
            b'A'..=b'Z' => self.serve_http(socket, address, None).await,
            TLS_FIRST_BYTE => {
                let tls = self.gate.tls()?;
                let stream = TlsAcceptor::from(tls.config).accept(socket).await.ok()?;
                let agreed = Some(describe_tls(stream.get_ref().1));
                // Only HTTP/1 is older than ALPN.
                match stream.get_ref().1.alpn_protocol().unwrap_or(HTTP1_ALPN) {
                    HTTP1_ALPN => self.serve_http(stream, address, agreed).await,
                    HTTP2_ALPN => {
                        self.serve_grpc(stream, Peer::new(address, agreed, tls.binding), deadline)
                            .await
                    }
                    POSTGRESQL_ALPN => {
                        let (socket, connection) = stream.into_inner();
                        let tls = Some((connection, tls.binding));
                        self.serve_sql(Arrival { socket: socket.into_std().ok()?, tls }).await
                    }
                    _ => None,
                }
            }
            _ => self.serve_sql(Arrival { socket: socket.into_std().ok()?, tls: None }).await,
        }
    }

    async fn serve_grpc(
        &self,
        socket: impl Transport,
        peer: Peer,
        deadline: Instant,
    ) -> Option<()> {
        let place = self.links.clone().try_acquire_owned().ok()?;
        self.services.get()?.grpc.send(LoginSocket::new(socket, peer, deadline, place)).await.ok()
    }

    async fn serve_http(
        &self,
        socket: impl Transport,
        address: SocketAddr,
        tls: Option<(&'static str, &'static str)>,
    ) -> Option<()> {
        let full = |_| Error::new(SqlState::TOO_MANY_CONNECTIONS, "too many HTTP connections");
        // Strangers take no place, so they cannot make a balancer's checks fail.
        let admitted = self.gate.require_known(address.ip()).and_then(|()| {
            Ok((
                self.services.get().ok_or_else(starting)?,
                self.requests.try_acquire().map_err(full)?,
            ))
        });
        match admitted {
            Ok((services, _place)) => {
                services.http.serve_http(socket, Peer::new(address, tls, None)).await
            }
            Err(refusal) => refuse_http(socket, &refusal).await,
        }
        Some(())
    }

    async fn serve_sql(&self, arrival: Arrival) -> Option<()> {
        let Ok(Ok(permit)) = timeout(THREAD_PATIENCE, self.threads.clone().acquire_owned()).await
        else {
            let full =
                Error::new(SqlState::TOO_MANY_CONNECTIONS, "sorry, too many clients already")
                    .detail("Too many connections are waiting to authenticate.");
            wakeline_frontend::refuse_unheard(arrival, &full);
            return None;
        };
        arrival.socket.set_nonblocking(false).ok()?;
        let frontend = self.services.get().map(|it| it.frontend.clone()).ok_or_else(starting);
        // A cap on memory counts the whole of a stack, however little of it is used.
        let frontend = frontend.and_then(|it| memory::require_room(STACK_BYTES).map(|()| it));
        let (gate, stack) =
            (self.gate.clone(), frontend.as_ref().map_or(REFUSAL_STACK_BYTES, |_| STACK_BYTES));
        let serve = move || {
            let _permit = permit;
            match frontend {
                Ok(frontend) => frontend.serve(arrival),
                Err(refusal) => wakeline_frontend::refuse(arrival, &gate, &refusal),
            }
        };
        let spawned =
            std::thread::Builder::new().name("connection".into()).stack_size(stack).spawn(serve);
        spawned
            .map(drop)
            .inspect_err(|cause| {
                tracing::warn!("could not start a thread for a connection: {cause}")
            })
            .ok()
    }
}
