//! Opening a connection: TLS as `sslmode` says, and then proof of the password if there is one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};
use wakeline_auth::{
    Binding, Claim, ClientTls, Encryption, HTTP2_ALPN, Password, channel_binding, check_method,
    hosts, offers_tls, socket,
};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState, root_cause, world};

use crate::access_client::AccessClient;
use crate::{LoginRequest, from_status};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Lets a sender run this far ahead of a receiver, so that a round trip does not pace the stream.
const WINDOW_BYTES: u32 = 4 << 20;
/// With the default of 16 kB, a standby that is catching up spends more time on frames than on its
/// log.
const FRAME_BYTES: u32 = 512 << 10;

/// A socket, with or without TLS.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

fn unreachable(target: &ConnInfo, cause: impl std::fmt::Display) -> Error {
    let host = target.host();
    let port = target.port();
    let message = format!("could not connect to server at \"{host}\", port {port}: {cause}");
    Error::new(SqlState::UNABLE_TO_CONNECT, message).hint("Is the server running there?")
}

/// The servers of a connection string, completed from its service and the environment, in the order
/// in which to prefer them. There is at least one.
pub async fn servers(hosts: ConnInfo) -> Result<Vec<ConnInfo>> {
    let complete = move || {
        let hosts = hosts.with_environment()?;
        let mut servers = hosts.servers()?;
        hosts::balance(&hosts, &mut servers);
        Ok(servers)
    };
    // A simulated node reads no files here, and has no blocking threads to use.
    if world::simulated().is_some() { complete() } else { run_blocking(complete).await? }
}

/// Opens a connection to one of [`servers`]. Fails with 08001 if the server cannot be reached.
pub async fn connect(target: &ConnInfo) -> Result<Channel> {
    connect_as(target, Caller::User).await
}

/// Like [`connect`], for a caller that authenticates in another way. The options about passwords
/// and authentication methods are ignored.
pub async fn connect_without_login(target: &ConnInfo) -> Result<Channel> {
    connect_as(target, Caller::Anonymous).await
}

#[derive(Clone, Copy, PartialEq)]
enum Caller {
    User,
    Anonymous,
}

async fn connect_as(target: &ConnInfo, caller: Caller) -> Result<Channel> {
    let (first, second) = Encryption::attempts(target);
    let attempts = async {
        match (open(target, caller, first, second.is_some()).await, second) {
            (Err(error), Some(second)) if Encryption::may_explain(&error) => {
                open(target, caller, second, false)
                    .await
                    .map_err(|later| Encryption::telling(error, later))
            }
            (outcome, _) => outcome,
        }
    };
    let outcome = tokio::time::timeout(time_limit(target), attempts).await;
    outcome.unwrap_or_else(|_| Err(unreachable(target, "it did not answer in time")))
}

fn time_limit(target: &ConnInfo) -> Duration {
    target.connect_timeout().unwrap_or(DEFAULT_CONNECT_TIMEOUT)
}

/// Runs blocking `work`, such as reading files or hashing, outside the runtime's threads.
async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|cause| Error::new(SqlState::UNABLE_TO_CONNECT, cause.to_string()))
}

async fn open_socket(target: &ConnInfo) -> io::Result<TcpStream> {
    let server = target.clone();
    let addresses = tokio::task::spawn_blocking(move || socket::addresses(&server)).await??;
    // Divide the timeout among the addresses, so that one that never answers leaves time for the
    // others.
    let share = time_limit(target).div_f32(addresses.len().max(1) as f32);
    let mut failures = Vec::new();
    for address in addresses {
        match tokio::time::timeout(share, TcpStream::connect(address)).await {
            Ok(Ok(socket)) => return socket::configure(target, &socket).map(|()| socket),
            Ok(Err(cause)) => failures.push(cause),
            Err(elapsed) => failures.push(elapsed.into()),
        }
    }
    Err(socket::telling_failure(failures))
}

/// Loads the TLS configuration. As in libpq, a faulty certificate file is reported only if the
/// server offers TLS.
fn prepare_tls(target: &ConnInfo) -> Result<ClientTls> {
    ClientTls::new(target, HTTP2_ALPN).map_err(|fault| {
        let socket = socket::open(target, time_limit(target)).ok();
        match socket.and_then(|mut socket| offers_tls(&mut socket).ok()) {
            Some(false) => ClientTls::not_offered(target),
            _ => fault,
        }
    })
}

/// Opens a socket. Under TLS, also returns the channel binding data of the server's certificate.
async fn dial(target: ConnInfo, encrypted: bool) -> Result<(Box<dyn Transport>, Option<Vec<u8>>)> {
    let socket = open_socket(&target).await.map_err(|cause| unreachable(&target, cause))?;
    if !encrypted {
        return Ok((Box::new(socket), None));
    }
    let server = target.clone();
    let ClientTls { config, name } = run_blocking(move || prepare_tls(&server)).await??;
    let stream = TlsConnector::from(config).connect(name, socket).await;
    let stream = stream.map_err(|cause| ClientTls::direct_handshake_failure(&target, &cause))?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first());
    let binding = certificate.and_then(|certificate| channel_binding(certificate));
    Ok((Box::new(stream), binding))
}

/// Makes one attempt to connect. With `has_fallback`, it calls `Login` even without a password, to
/// learn now whether `pg_hba.conf` refuses this kind of encryption.
async fn open(
    target: &ConnInfo,
    caller: Caller,
    encryption: Encryption,
    has_fallback: bool,
) -> Result<Channel> {
    let encrypted = encryption != Encryption::Off;
    let (transport, binding) = dial(target.clone(), encrypted).await?;
    let logged_in = Arc::new(AtomicBool::new(false));
    let mut first = Some(transport);
    let server = target.clone();
    let has_login = logged_in.clone();
    // tonic reconnects when a connection is lost. A login holds for only one connection, so refuse
    // to reconnect after one.
    let connector = tower::service_fn(move |_| {
        let first = first.take();
        let server = server.clone();
        let has_login = has_login.clone();
        async move {
            match first {
                Some(transport) => Ok(TokioIo::new(transport)),
                None if has_login.load(Ordering::Relaxed) => {
                    Err(io::ErrorKind::NotConnected.into())
                }
                None => (dial(server, encrypted).await.map(|(again, _)| TokioIo::new(again)))
                    .map_err(|error| io::Error::other(error.message.clone())),
            }
        }
    });
    let host = target.host();
    let port = target.port();
    let authority = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let failed = |cause: tonic::transport::Error| unreachable(target, root_cause(&cause));
    let channel = Endpoint::from_shared(format!("http://{authority}:{port}"))
        .map_err(failed)?
        .connect_timeout(time_limit(target))
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_with_connector(connector)
        .await
        .map_err(failed)?;
    if caller == Caller::Anonymous {
        return Ok(channel);
    }

    let server = target.clone();
    let password = run_blocking(move || find_password(server)).await?;
    let binding = binding.filter(|_| target.get("channel_binding") != Some("disable"));
    let bound = binding.is_some();
    let proven = (password.is_some() || has_fallback)
        && log_in(&channel, target.user(), password, binding).await?;
    check_method(target, if proven { "scram-sha-256" } else { "none" }, proven && bound)?;
    logged_in.store(proven, Ordering::Relaxed);
    Ok(channel)
}

/// Finds the password. One connection serves both a database and replication, so the password
/// file's line for either is used.
fn find_password(target: ConnInfo) -> Option<Password> {
    let mut physical = target.clone();
    physical.set("replication", "true").ok()?;
    wakeline_auth::password(&target).or_else(|| wakeline_auth::password(&physical))
}

/// Runs a SCRAM exchange, unless the server wants no password. Returns whether a password was
/// proved.
async fn log_in(
    channel: &Channel,
    user: &str,
    password: Option<Password>,
    binding: Option<Vec<u8>>,
) -> Result<bool> {
    let mut service = AccessClient::new(channel.clone());
    let bound = binding.is_some();
    let binding = binding.map_or(Binding::Without, Binding::To);
    let claim = password.map(|password| Claim::new(password, binding)).transpose()?;
    let message = claim.as_ref().map(Claim::first_message).unwrap_or_default();
    let challenge = match service.login(LoginRequest { user: user.into(), message, bound }).await {
        // The server is of a release that predates passwords.
        Err(status) if status.code() == Code::Unimplemented => return Ok(false),
        answer => answer.map_err(from_status)?.into_inner().message,
    };
    let Some(claim) = claim.filter(|_| !challenge.is_empty()) else { return Ok(false) };
    let (message, expected) = run_blocking(move || claim.prove(&challenge)).await??;
    let request = LoginRequest { message, ..Default::default() };
    match service.login(request).await.map_err(from_status) {
        // The rule for the next call may be `trust`. If it is not, that call reports the error.
        Err(error) if error.code == SqlState::INVALID_PASSWORD => Ok(false),
        proof => expected.check(&proof?.into_inner().message).map(|()| true),
    }
}
