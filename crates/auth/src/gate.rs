//! A server's current `pg_hba.conf` rules and TLS certificate, which apply to every protocol on its
//! port.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::sign::SingleCertAndKey;
use rustls::{CipherSuite, ProtocolVersion, ServerConfig, ServerConnection, version};
use wakeline_settings::Settings;
use wakeline_types::{Error, Result, SqlState};

use crate::pem::read_identity;
use crate::signatures::provider;
use crate::{
    Attempt, HTTP1_ALPN, HTTP2_ALPN, Method, POSTGRESQL_ALPN, Rule, RulesFile, Target,
    channel_binding,
};

pub struct Gate {
    /// The rules, and whether they came from a file rather than from the built-in defaults.
    rules: RwLock<(Arc<[Rule]>, bool)>,
    tls: RwLock<Option<ServerTls>>,
}

#[derive(Clone)]
pub struct ServerTls {
    pub config: Arc<ServerConfig>,
    /// The channel binding data that ties a SCRAM exchange to this certificate.
    pub binding: Option<Arc<[u8]>>,
}

fn config_error(message: String) -> Error {
    Error::new(SqlState::CONFIG_FILE_ERROR, message)
}

impl Gate {
    pub fn load(settings: &Settings) -> Result<Gate> {
        Ok(Gate { rules: read_rules(settings)?.into(), tls: read_tls(settings)?.into() })
    }

    /// Reloads the rules and the TLS files, and returns the errors to log. A part that fails to
    /// load keeps its old configuration.
    pub fn reload(&self, settings: &Settings) -> Vec<Error> {
        let rules = read_rules(settings).and_then(|(rules, from_file)| {
            let mut current = self.rules.write();
            // If the file has disappeared, do not fall back to the default rules, which trust every
            // local connection.
            if current.1 && !from_file {
                return Err(config_error(format!("file \"{}\" is missing", settings.hba_file)));
            }
            *current = (rules, from_file);
            Ok(())
        });
        let mut errors = Vec::new();
        if let Err(error) = rules {
            errors.push(error.detail("The old rules stay in force."));
        }
        match read_tls(settings) {
            Ok(tls) => *self.tls.write() = tls,
            Err(error) => errors.push(error.detail("TLS stays as it was.")),
        }
        errors
    }

    pub fn tls(&self) -> Option<ServerTls> {
        self.tls.read().clone()
    }

    /// Fails unless some rule could accept a connection from `address`, with or without TLS.
    pub fn require_known(&self, address: IpAddr) -> Result<()> {
        let rules = self.rules.read().0.clone();
        // The database `all` does not match physical replication, so each kind has its own answer.
        let could_accept = |is_physical| {
            let mut matching =
                rules.iter().filter(|rule| rule.covers(address) && rule.concerns(is_physical));
            let deciding =
                matching.find(|rule| rule.method().is_some() || rule.is_for_everyone(is_physical));
            deciding.and_then(Rule::method).is_some()
        };
        if could_accept(false) || could_accept(true) {
            return Ok(());
        }
        let message = format!("pg_hba.conf lets nobody in from host \"{address}\"");
        Err(Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message))
    }

    /// The method by which the connection must authenticate. Fails with SQLSTATE 28000 if no rule
    /// matches, or if the matching rule is `reject`.
    pub fn method(&self, attempt: &Attempt) -> Result<Method> {
        let rules = self.rules.read().0.clone();
        let rule = rules.iter().find(|rule| rule.applies_to(attempt));
        rule.and_then(Rule::method).ok_or_else(|| {
            let Attempt { address, user, .. } = attempt;
            let (what, to) = match attempt.target {
                Target::Database(name) => ("", format!(", database \"{name}\"")),
                Target::Replication => ("replication ", String::new()),
            };
            let verdict = match (rule, what) {
                (Some(_), _) => format!("pg_hba.conf rejects {what}connection for"),
                (None, "") => "no pg_hba.conf entry for".to_owned(),
                (None, _) => "no pg_hba.conf entry for replication connection from".to_owned(),
            };
            let how = if attempt.encrypted { "SSL" } else { "no" };
            let message =
                format!("{verdict} host \"{address}\", user \"{user}\"{to}, {how} encryption");
            Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
        })
    }
}

fn read_rules(settings: &Settings) -> Result<(Arc<[Rule]>, bool)> {
    let RulesFile { path, lines } = RulesFile::read(settings)?;
    let name = path.as_deref().unwrap_or(Path::new("")).display();
    if lines.is_empty() {
        return Err(config_error(format!("file \"{name}\" has no rules, so nobody could connect")));
    }
    let located = |(number, rule): (u32, Result<Rule, String>)| {
        rule.map_err(|fault| {
            config_error(format!("{fault}, in file \"{name}\" line {number}"))
                .hint("A line reads: host DATABASE USER ADDRESS/LENGTH METHOD.")
        })
    };
    Ok((lines.into_iter().map(located).collect::<Result<_>>()?, path.is_some()))
}

fn read_tls(settings: &Settings) -> Result<Option<ServerTls>> {
    if !settings.ssl {
        return Ok(None);
    }
    let [chain_path, key_path] = [&settings.ssl_cert_file, &settings.ssl_key_file]
        .map(|name| Path::new(&settings.data_directory).join(name));
    let identity = read_identity(&chain_path, &key_path)?;
    let binding = channel_binding(&identity.cert[0]).map(Into::into);
    let versions: &[_] = match settings.ssl_min_protocol_version.as_str() {
        "TLSv1.3" => &[&version::TLS13],
        _ => &[&version::TLS13, &version::TLS12],
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .map_err(|cause| config_error(format!("could not set up TLS: {cause}")))?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    config.alpn_protocols = [POSTGRESQL_ALPN, HTTP2_ALPN, HTTP1_ALPN].map(<[u8]>::to_vec).into();
    config.send_tls13_tickets = 0;
    Ok(Some(ServerTls { config: Arc::new(config), binding }))
}

/// The version and the cipher suite that a connection has agreed on.
pub fn describe_tls(connection: &ServerConnection) -> (&'static str, &'static str) {
    let is_newest = connection.protocol_version() == Some(ProtocolVersion::TLSv1_3);
    let suite = connection.negotiated_cipher_suite().map(|suite| suite.suite());
    let name = suite.as_ref().and_then(CipherSuite::as_str).unwrap_or_default();
    (if is_newest { "TLSv1.3" } else { "TLSv1.2" }, name)
}
