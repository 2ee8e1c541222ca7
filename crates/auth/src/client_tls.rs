//! What `sslmode` and its companions ask of an outgoing connection.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, version,
};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::certificate::{public_key, read_certificates, read_key, sole_name};

pub const POSTGRESQL_ALPN: &[u8] = b"postgresql";
pub const HTTP2_ALPN: &[u8] = b"h2";
pub const HTTP1_ALPN: &[u8] = b"http/1.1";

/// Where systems keep the authorities that `sslrootcert=system` means.
const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

/// `ring` lacks post-quantum key exchange, which is what `rustls` warns of. It needs only a C
/// compiler to build.
#[allow(deprecated)]
pub(crate) fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// How one attempt to connect uses TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    Off,
    /// If the server offers it.
    Preferred,
    Required,
}

fn mode(server: &ConnInfo) -> &str {
    let system = server.get("sslrootcert") == Some("system");
    server.get("sslmode").unwrap_or(if system { "verify-full" } else { "prefer" })
}

impl Encryption {
    /// The first attempt that `sslmode` asks for, and the one to make if that is turned away.
    pub fn attempts(server: &ConnInfo) -> (Encryption, Option<Encryption>) {
        match mode(server) {
            "disable" => (Encryption::Off, None),
            "allow" => (Encryption::Off, Some(Encryption::Required)),
            "prefer" => (Encryption::Preferred, Some(Encryption::Off)),
            _ => (Encryption::Required, None),
        }
    }

    /// Whether the other kind of connection might fare better.
    pub fn may_explain(error: &Error) -> bool {
        error.code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION
            || error.routine == Some(HANDSHAKE)
    }

    /// Which of two attempts' errors says more.
    pub fn telling(first: Error, second: Error) -> Error {
        let says_nothing_new = Encryption::may_explain(&second) && first.routine != Some(HANDSHAKE);
        if says_nothing_new { first } else { second }
    }
}

/// Marks the errors of setting up TLS.
const HANDSHAKE: &str = "tls_handshake";

/// Runs `connect`, and once more with the other choice if `sslmode` allows one and it might help.
pub fn with_encryption<T>(
    server: &ConnInfo,
    mut connect: impl FnMut(Encryption) -> Result<T>,
) -> Result<T> {
    let (first, second) = Encryption::attempts(server);
    connect(first).or_else(|error| match second {
        Some(second) if Encryption::may_explain(&error) => {
            connect(second).map_err(|later| Encryption::telling(error, later))
        }
        _ => Err(error),
    })
}

/// The two arguments of a `rustls` client, blocking or not.
pub struct ClientTls {
    pub config: Arc<ClientConfig>,
    pub name: ServerName<'static>,
}

impl ClientTls {
    /// Reads the files that `server` names. `protocol` is offered by ALPN.
    pub fn new(server: &ConnInfo, protocol: &[u8]) -> Result<ClientTls> {
        let provider = provider();
        let verifier = Verifier {
            trusted: trusted(server)?,
            check_name: mode(server) == "verify-full",
            algorithms: provider.signature_verification_algorithms,
        };
        let bound = |key| server.get(key).map(str::to_ascii_lowercase);
        let versions = [(&version::TLS13, "tlsv1.3"), (&version::TLS12, "tlsv1.2")];
        let allowed = versions.into_iter().filter(|(_, name)| {
            bound("ssl_min_protocol_version").is_none_or(|least| *least <= **name)
                && bound("ssl_max_protocol_version").is_none_or(|most| **name <= *most)
        });
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&allowed.map(|(version, _)| version).collect::<Vec<_>>())
            .map_err(|cause| ClientTls::failure(server, cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (server.get("sslcert"), server.get("sslkey")) {
            (Some(chain), Some(key)) if server.get("sslcertmode") != Some("disable") => builder
                .with_client_auth_cert(read_certificates(chain.as_ref())?, read_key(key.as_ref())?)
                .map_err(|cause| ClientTls::failure(server, cause))?,
            _ => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.to_vec()];
        config.enable_sni = server.get("sslsni") != Some("0");
        let name = ServerName::try_from(server.host_name().to_owned())
            .map_err(|cause| ClientTls::failure(server, cause))?;
        Ok(ClientTls { config: Arc::new(config), name })
    }

    /// The error for a handshake that failed.
    pub fn failure(server: &ConnInfo, cause: impl std::fmt::Display) -> Error {
        let (host, port) = (server.host_name(), server.port());
        let message = format!("could not set up TLS with \"{host}\", port {port}: {cause}");
        Error::new(SqlState::UNABLE_TO_CONNECT, message)
            .hint("Check the server's ssl setting and certificate, and sslmode and sslrootcert.")
            .routine(HANDSHAKE)
    }
}

/// The authorities to verify by. As in libpq, a root file that exists is used in every mode.
fn trusted(server: &ConnInfo) -> Result<Option<Trusted>> {
    let path = match server.get("sslrootcert") {
        Some("system") if mode(server) != "verify-full" => {
            let message = format!("sslmode={} is too weak for sslrootcert=system", mode(server));
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("Use sslmode=verify-full."));
        }
        Some("system") => (std::env::var_os("SSL_CERT_FILE").map(PathBuf::from))
            .or_else(|| SYSTEM_ROOTS.iter().map(PathBuf::from).find(|path| path.exists())),
        Some(path) => Some(path.into()),
        None => std::env::home_dir().map(|home| home.join(".postgresql/root.crt")),
    };
    let Some(path) = path.as_deref().filter(|path| Path::exists(path)) else {
        if !mode(server).starts_with("verify") {
            return Ok(None);
        }
        let path = path.unwrap_or_default();
        let message = format!("root certificate file \"{}\" does not exist", path.display());
        return Err(Error::new(SqlState::UNDEFINED_FILE, message)
            .hint("Name the authority's certificate with sslrootcert."));
    };
    if let Some(key) = ["sslcrl", "sslcrldir"].into_iter().find(|key| server.get(key).is_some()) {
        return Err(Error::unsupported(format_args!("connection option {key}")));
    }
    let (certificates, mut roots) = (read_certificates(path)?, RootCertStore::empty());
    roots.add_parsable_certificates(certificates.iter().cloned());
    Ok(Some(Trusted { certificates, roots }))
}

#[derive(Debug)]
struct Trusted {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

#[derive(Debug)]
struct Verifier {
    trusted: Option<Trusted>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Whether a certificate's only fault so far is that it is an authority's. Its dates are checked
/// before that.
fn is_authority(fault: &rustls::Error) -> bool {
    let rustls::Error::InvalidCertificate(CertificateError::Other(other)) = fault else {
        return false;
    };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(Trusted { certificates, roots }) = &self.trusted else {
            return Ok(ServerCertVerified::assertion());
        };
        let (parsed, all) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, all) {
            // What `openssl req -x509` makes is its own authority.
            Err(fault) if is_authority(&fault) && certificates.contains(certificate) => {}
            outcome => outcome?,
        }
        let named = sole_name(certificate).is_some_and(|s| s.eq_ignore_ascii_case(&name.to_str()));
        if self.check_name && !named {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    /// By the bare key, so that a version 1 certificate serves where none is verified.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate).ok_or(CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
