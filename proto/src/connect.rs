//! Opening a connection: TLS as `sslmode` says, and then proof of the password if there is one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::Code;
use tonic::transport::{Channel, Endpoint};
use wakeline_auth::{ClientTls, Encryption, HTTP2_ALPN, Password, channel_binding, check_method};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::access_client::AccessClient;
use crate::{LoginRequest, from_status, root_cause};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Lets a sender run this far ahead of a receiver, so that a round trip does not pace the stream.
const WINDOW_BYTES: u32 = 4 << 20;
/// With the default of 16 kB, a standby that catches up spends more on frames than on its log.
const FRAME_BYTES: u32 = 512 << 10;

/// A socket, with or without TLS.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

fn unreachable(target: &ConnInfo, cause: impl std::fmt::Display) -> Error {
    let (host, port) = (target.host(), target.port());
    let message = format!("could not connect to server at \"{host}\", port {port}: {cause}");
    Error::new(SqlState::UNABLE_TO_CONNECT, message).hint("Is the server running there?")
}

/// Opens a connection. Failure to reach the server is 08001.
pub async fn connect(target: &ConnInfo) -> Result<Channel> {
    let (first, second) = Encryption::attempts(target);
    let attempts = async {
        match (open(target, first, second.is_some()).await, second) {
            (Err(error), Some(second)) if Encryption::may_explain(&error) => {
                open(target, second, false).await.map_err(|later| Encryption::telling(error, later))
            }
            (outcome, _) => outcome,
        }
    };
    let limit = target.connect_timeout().unwrap_or(DEFAULT_CONNECT_TIMEOUT);
    let outcome = tokio::time::timeout(limit, attempts).await;
    outcome.unwrap_or_else(|_| Err(unreachable(target, "it did not answer in time")))
}

/// Reads files or hashes, away from the runtime's threads.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|cause| Error::new(SqlState::UNABLE_TO_CONNECT, cause.to_string()))
}

/// A socket, and if it has TLS, what ties a login to the server's certificate.
async fn dial(target: ConnInfo, encrypted: bool) -> Result<(Box<dyn Transport>, Option<Vec<u8>>)> {
    let socket = TcpStream::connect((target.host(), target.port())).await;
    let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
    let socket = socket.map_err(|cause| unreachable(&target, cause))?;
    if !encrypted {
        return Ok((Box::new(socket), None));
    }
    let server = target.clone();
    let ClientTls { config, name } = aside(move || ClientTls::new(&server, HTTP2_ALPN)).await??;
    let stream = TlsConnector::from(config).connect(name, socket).await;
    let stream = stream.map_err(|cause| ClientTls::failure(&target, cause))?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first());
    let binding = certificate.and_then(|certificate| channel_binding(certificate));
    Ok((Box::new(stream), binding))
}

/// With `has_choice`, it finds out now whether the server's rules refuse this kind of connection.
async fn open(target: &ConnInfo, encryption: Encryption, has_choice: bool) -> Result<Channel> {
    let encrypted = encryption != Encryption::Off;
    let (transport, binding) = dial(target.clone(), encrypted).await?;
    let logged_in = Arc::new(AtomicBool::new(false));
    let (mut first, server, is_spent) = (Some(transport), target.clone(), logged_in.clone());
    // A channel dials again when its connection is lost, but a login does not outlive its own.
    let connector = tower::service_fn(move |_| {
        let (first, server, is_spent) = (first.take(), server.clone(), is_spent.clone());
        async move {
            match first {
                Some(transport) => Ok(TokioIo::new(transport)),
                None if is_spent.load(Ordering::Relaxed) => Err(io::ErrorKind::NotConnected.into()),
                None => (dial(server, encrypted).await.map(|(again, _)| TokioIo::new(again)))
                    .map_err(|error| io::Error::other(error.message.clone())),
            }
        }
    });
    let (host, port) = (target.host(), target.port());
    let authority = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let failed = |cause: tonic::transport::Error| unreachable(target, root_cause(&cause));
    let channel = Endpoint::from_shared(format!("http://{authority}:{port}"))
        .map_err(failed)?
        .connect_timeout(target.connect_timeout().unwrap_or(DEFAULT_CONNECT_TIMEOUT))
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_with_connector(connector)
        .await
        .map_err(failed)?;

    let server = target.clone();
    let password = aside(move || find_password(server)).await?;
    let binding = binding.filter(|_| target.get("channel_binding") != Some("disable"));
    let bound = binding.is_some();
    let proven = (password.is_some() || has_choice)
        && log_in(&channel, target.user(), password, binding).await?;
    check_method(target, if proven { "scram-sha-256" } else { "none" }, proven && bound)?;
    logged_in.store(proven, Ordering::Relaxed);
    Ok(channel)
}

/// One connection serves a database and replication alike, so a line for either will do.
fn find_password(target: ConnInfo) -> Option<Password> {
    let mut physical = target.clone();
    physical.set("replication", "true").ok()?;
    wakeline_auth::password(&target).or_else(|| wakeline_auth::password(&physical))
}

/// Returns whether a password was proved. A server that wants none is sent no proof.
async fn log_in(
    channel: &Channel,
    user: &str,
    password: Option<Password>,
    binding: Option<Vec<u8>>,
) -> Result<bool> {
    let (mut service, bound) = (AccessClient::new(channel.clone()), binding.is_some());
    let binding =
        binding.map_or(ChannelBinding::unsupported(), ChannelBinding::tls_server_end_point);
    let scram = password.map(|password| ScramSha256::new(password.expose(), binding));
    let message = scram.as_ref().map(|scram| scram.message().to_vec()).unwrap_or_default();
    let challenge = match service.login(LoginRequest { user: user.into(), message, bound }).await {
        // A server from before there were passwords.
        Err(status) if status.code() == Code::Unimplemented => return Ok(false),
        answer => answer.map_err(from_status)?.into_inner().message,
    };
    let Some(mut scram) = scram.filter(|_| !challenge.is_empty()) else { return Ok(false) };
    let failed = |cause: io::Error| {
        Error::new(SqlState::PROTOCOL_VIOLATION, format!("could not authenticate: {cause}"))
    };
    let mut scram =
        aside(move || scram.update(&challenge).map(|()| scram)).await?.map_err(failed)?;
    let request = LoginRequest { message: scram.message().to_vec(), ..Default::default() };
    match service.login(request).await.map_err(from_status) {
        // The rule for the call that follows may trust this user. If not, that call says so.
        Err(error) if error.code == SqlState::INVALID_PASSWORD => Ok(false),
        proof => scram.finish(&proof?.into_inner().message).map(|()| true).map_err(failed),
    }
}
