//! The TLS configuration of an outgoing connection, from `sslmode` and the related options.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, ClientConfig, InvalidMessage, version};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::login::CLIENTS_REFUSAL;
use crate::password::blame_password_file;
use crate::pem::read_identity;
use crate::signatures::provider;
use crate::trust::{Trust, file_for};
use crate::verifier::Verifier;

pub const POSTGRESQL_ALPN: &[u8] = b"postgresql";
pub const HTTP2_ALPN: &[u8] = b"h2";
pub const HTTP1_ALPN: &[u8] = b"http/1.1";

/// How one attempt to connect uses TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    Off,
    /// Use TLS if the server offers it.
    Preferred,
    Required,
}

impl Encryption {
    /// The first attempt that `sslmode` asks for, and the attempt to make if the server refuses the
    /// first.
    pub fn attempts(server: &ConnInfo) -> (Encryption, Option<Encryption>) {
        match server.sslmode() {
            "disable" => (Encryption::Off, None),
            "allow" => (Encryption::Off, Some(Encryption::Required)),
            "prefer" => (Encryption::Preferred, Some(Encryption::Off)),
            _ => (Encryption::Required, None),
        }
    }

    /// Whether a retry with the other choice of encryption might succeed. That is so if the
    /// server's rules refused this connection, or if the server has no TLS. A failed handshake is
    /// never a reason to retry without TLS.
    pub fn may_explain(error: &Error) -> bool {
        let is_refusal = error.code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
        is_refusal && error.routine != Some(CLIENTS_REFUSAL) || error.routine == Some(NO_TLS)
    }

    /// Chooses the more informative of the errors of two attempts.
    pub fn telling(first: Error, second: Error) -> Error {
        let says_nothing_new = Encryption::may_explain(&second) && first.routine != Some(NO_TLS);
        if says_nothing_new { first } else { second }
    }
}

/// Marks the error of a server that does not speak TLS.
const NO_TLS: &str = "no_tls";

/// Calls `connect`. If that fails, calls it once more with the other choice of encryption, provided
/// that `sslmode` allows a retry and the retry might succeed.
pub fn with_encryption<T>(
    server: &ConnInfo,
    mut connect: impl FnMut(Encryption) -> Result<T>,
) -> Result<T> {
    let (first, second) = Encryption::attempts(server);
    let outcome = connect(first).or_else(|error| match second {
        Some(second) if Encryption::may_explain(&error) => {
            connect(second).map_err(|later| Encryption::telling(error, later))
        }
        _ => Err(error),
    });
    outcome.map_err(|error| blame_password_file(server, error))
}

/// The configuration and the server name that a `rustls` client needs, whether it is blocking or
/// asynchronous.
pub struct ClientTls {
    pub config: Arc<ClientConfig>,
    pub name: ServerName<'static>,
}

impl ClientTls {
    /// Reads the files that `server` names. `protocol` is offered by ALPN.
    pub fn new(server: &ConnInfo, protocol: &[u8]) -> Result<ClientTls> {
        let verifier = Verifier {
            trust: Trust::read(server)?,
            host: (server.sslmode() == "verify-full").then(|| server.host_name().to_owned()),
        };
        let bound = |key| server.get(key).map(str::to_ascii_lowercase);
        let versions = [(&version::TLS13, "tlsv1.3"), (&version::TLS12, "tlsv1.2")];
        let allowed = versions.into_iter().filter(|(_, name)| {
            bound("ssl_min_protocol_version").is_none_or(|least| *least <= **name)
                && bound("ssl_max_protocol_version").is_none_or(|most| **name <= *most)
        });
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&allowed.map(|(version, _)| version).collect::<Vec<_>>())
            .map_err(|cause| ClientTls::failure(server, cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        // As in libpq, a missing client certificate is not an error, because the server may not ask
        // for one.
        let chain = file_for(server, "sslcert", "postgresql.crt")
            .filter(|path| server.get("sslcertmode") != Some("disable") && path.exists());
        let mut config = match chain {
            Some(chain) => {
                let key = file_for(server, "sslkey", "postgresql.key").unwrap_or_default();
                let identity = SingleCertAndKey::from(read_identity(&chain, &key)?);
                builder.with_client_cert_resolver(Arc::new(identity))
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.to_vec()];
        config.enable_sni = server.get("sslsni").is_none_or(|value| value.starts_with('1'));
        // `rustls` uses this name only for SNI, and sends no SNI for an IP address. So if the host
        // is not a valid server name, a placeholder address turns SNI off.
        let name = ServerName::try_from(server.host_name().to_owned())
            .unwrap_or(IpAddr::from(Ipv4Addr::UNSPECIFIED).into());
        Ok(ClientTls { config: Arc::new(config), name })
    }

    /// The error for TLS that could not be set up.
    pub fn failure(server: &ConnInfo, cause: impl std::fmt::Display) -> Error {
        let host = server.host_name();
        let port = server.port();
        let message = format!("could not set up TLS with \"{host}\", port {port}: {cause}");
        Error::new(SqlState::UNABLE_TO_CONNECT, message).hint(
            "Check the server's certificate, and sslmode, sslrootcert and sslcrl. \
             Their files are in ~/.postgresql by default.",
        )
    }

    /// The error for a server that does not speak TLS.
    pub fn not_offered(server: &ConnInfo) -> Error {
        ClientTls::failure(server, "the server has it off")
            .hint("Set ssl = on there, or lower sslmode or PGSSLMODE here.")
            .routine(NO_TLS)
    }

    /// The error for a handshake with a server that had agreed to TLS.
    pub fn handshake_failure(server: &ConnInfo, cause: &io::Error) -> Error {
        match tls_fault(cause) {
            // Show the verifier's own message, without the prefix that `rustls` would add.
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::Other(fault))) => {
                ClientTls::failure(server, fault)
            }
            Some(rustls::Error::AlertReceived(
                AlertDescription::HandshakeFailure | AlertDescription::ProtocolVersion,
            )) => ClientTls::failure(server, cause).hint(
                "The server needs TLS 1.2 or 1.3, and a key of RSA, ECDSA or Ed25519. \
                 To do without TLS, use sslmode=disable.",
            ),
            _ => ClientTls::failure(server, cause),
        }
    }

    /// The error for a direct handshake, which starts without an `SSLRequest`. A server that has no
    /// TLS closes such a connection, or answers in another protocol.
    pub fn direct_handshake_failure(server: &ConnInfo, cause: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let hung_up = matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe);
        let not_tls = rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType);
        match hung_up || tls_fault(cause) == Some(&not_tls) {
            true => ClientTls::not_offered(server),
            false => ClientTls::handshake_failure(server, cause),
        }
    }
}

fn tls_fault(cause: &io::Error) -> Option<&rustls::Error> {
    cause.get_ref()?.downcast_ref()
}
