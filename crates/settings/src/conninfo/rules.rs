//! The options of a connection string, their environment variables, and the values that each may have.

use wakeline_types::{Error, Result, SqlState};

use super::ConnInfo;

/// The values that an option accepts.
pub(super) enum Rule {
    /// Any value is accepted. Either the option is honoured, or it affects only a feature that no
    /// accepted option can turn on.
    Any,
    Port,
    /// An integer up to this maximum. Zero or less selects the system's default.
    AtMost(i32),
    /// One name or address, reached by TCP.
    Host,
    /// One of the supported values in the first list. The second list has the values that libpq
    /// accepts but Wakeline does not support.
    OneOf(&'static [&'static str], &'static [&'static str]),
    /// A version of TLS, no older than the one at this index of [`TLS_VERSIONS`].
    TlsVersion(usize),
    /// A list of authentication methods. Either every method has a `!` prefix, which forbids it, or
    /// none has.
    Methods,
    Unsupported,
}

const TLS_VERSIONS: [&str; 4] = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
const OLDEST_SPOKEN_TLS: usize = 2;

const SSL_MODES: &[&str] = &["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
const ROLES: &[&str] = &["any", "prefer-standby", "read-write", "read-only", "primary", "standby"];
const NUMBER: Rule = Rule::AtMost(i32::MAX);
/// Linux's maximums for the time before and between keepalive probes, and for their number.
const PROBE_SECONDS: Rule = Rule::AtMost(32_767);
const PROBE_COUNT: Rule = Rule::AtMost(127);

/// Every option of libpq 18, with the environment variable that supplies its default. `PGPASSWORD`
/// is not listed, because its value is kept apart from the options.
#[rustfmt::skip]
pub(super) const OPTIONS: &[(&str, Option<&str>, Rule)] = &[
    ("service", Some("PGSERVICE"), Rule::Any),
    ("host", Some("PGHOST"), Rule::Host),
    ("hostaddr", Some("PGHOSTADDR"), Rule::Host),
    ("port", Some("PGPORT"), Rule::Port),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS"), Rule::OneOf(ROLES, &[])),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS"), Rule::OneOf(&["disable", "random"], &[])),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT"), NUMBER),
    ("keepalives", None, NUMBER),
    ("keepalives_idle", None, PROBE_SECONDS),
    ("keepalives_interval", None, PROBE_SECONDS),
    ("keepalives_count", None, PROBE_COUNT),
    ("tcp_user_timeout", None, NUMBER),

    ("user", Some("PGUSER"), Rule::Any),
    ("dbname", Some("PGDATABASE"), Rule::Any),
    ("options", Some("PGOPTIONS"), Rule::Any),
    ("application_name", Some("PGAPPNAME"), Rule::Any),
    ("fallback_application_name", None, Rule::Any),
    ("client_encoding", Some("PGCLIENTENCODING"), Rule::Any),
    ("replication", None, Rule::Any),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION"), Rule::OneOf(&["3.0"], &["3.2", "latest"])),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION"), Rule::OneOf(&["3.0", "3.2", "latest"], &[])),

    ("password", None, Rule::Any),
    ("passfile", Some("PGPASSFILE"), Rule::Any),
    ("require_auth", Some("PGREQUIREAUTH"), Rule::Methods),
    ("channel_binding", Some("PGCHANNELBINDING"), Rule::OneOf(&["disable", "prefer", "require"], &[])),
    ("scram_client_key", None, Rule::Unsupported),
    ("scram_server_key", None, Rule::Unsupported),
    ("oauth_issuer", None, Rule::Unsupported),
    ("oauth_client_id", None, Rule::Unsupported),
    ("oauth_client_secret", None, Rule::Unsupported),
    ("oauth_scope", None, Rule::Unsupported),
    // As in libpq, `requirepeer` has no effect on a TCP connection.
    ("requirepeer", Some("PGREQUIREPEER"), Rule::Any),
    ("gssencmode", Some("PGGSSENCMODE"), Rule::OneOf(&["disable", "prefer"], &["require"])),
    ("krbsrvname", Some("PGKRBSRVNAME"), Rule::Any),
    ("gsslib", Some("PGGSSLIB"), Rule::Any),
    ("gssdelegation", Some("PGGSSDELEGATION"), Rule::Any),

    ("sslmode", Some("PGSSLMODE"), Rule::OneOf(SSL_MODES, &[])),
    ("sslnegotiation", Some("PGSSLNEGOTIATION"), Rule::OneOf(&["postgres", "direct"], &[])),
    ("sslrootcert", Some("PGSSLROOTCERT"), Rule::Any),
    ("sslcrl", Some("PGSSLCRL"), Rule::Any),
    ("sslcrldir", Some("PGSSLCRLDIR"), Rule::Any),
    ("sslcert", Some("PGSSLCERT"), Rule::Any),
    ("sslkey", Some("PGSSLKEY"), Rule::Any),
    // This has no effect, because an encrypted key is refused when it is read.
    ("sslpassword", None, Rule::Any),
    ("sslcertmode", Some("PGSSLCERTMODE"), Rule::OneOf(&["disable", "allow"], &["require"])),
    ("sslsni", Some("PGSSLSNI"), Rule::Any),
    // This only offers compression, which no server since PostgreSQL 14 accepts.
    ("sslcompression", Some("PGSSLCOMPRESSION"), Rule::Any),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION"), Rule::TlsVersion(0)),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION"), Rule::TlsVersion(OLDEST_SPOKEN_TLS)),
    ("sslkeylogfile", None, Rule::Unsupported),
];

pub(super) fn rule(key: &str) -> Option<&'static Rule> {
    OPTIONS.iter().find(|(name, ..)| *name == key).map(|(.., rule)| rule)
}

fn tls_version(name: &str) -> Option<usize> {
    TLS_VERSIONS.iter().position(|known| known.eq_ignore_ascii_case(name))
}

pub(super) fn check(rule: &Rule, key: &str, value: &str) -> Result<()> {
    let invalid = |hint: &str| {
        let message = format!("invalid value \"{value}\" for connection option \"{key}\"");
        Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint(hint))
    };
    let unsupported = |hint: &str| {
        Err(Error::unsupported(format_args!("connection option {key}={value}")).hint(hint))
    };
    let in_host = |next: char| next.is_alphanumeric() || "-_.:%".contains(next);
    match rule {
        _ if value.contains('\0') => {
            let message = format!("connection option \"{key}\" contains a zero byte");
            Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message))
        }
        Rule::Host | Rule::Port if value.contains(',') => value
            .split(',')
            .filter(|part| !part.is_empty())
            .try_for_each(|part| check(rule, key, part)),
        Rule::Host if value.starts_with(['/', '@']) => {
            unsupported("There are no Unix-domain sockets. Use host=localhost.")
        }
        Rule::Host if !value.chars().all(in_host) => invalid("Give a host's name or address."),
        Rule::Port if !matches!(value.trim().parse::<u16>(), Ok(1..)) => {
            invalid("A port is a number from 1 to 65535.")
        }
        Rule::AtMost(most) => match value.trim().parse::<i32>() {
            Err(_) => invalid("Give a whole number, without a unit."),
            Ok(number) if number > *most => invalid(&format!("Give at most {most}.")),
            Ok(_) => Ok(()),
        },
        Rule::OneOf(honoured, others) if !honoured.contains(&value) => {
            let hint = format!("Use one of: {}.", honoured.join(", "));
            if others.contains(&value) { unsupported(&hint) } else { invalid(&hint) }
        }
        Rule::TlsVersion(oldest) => match tls_version(value) {
            None => invalid("Use TLSv1.2 or TLSv1.3."),
            Some(version) if version < *oldest => unsupported("Use TLSv1.2 or TLSv1.3."),
            Some(_) => Ok(()),
        },
        Rule::Methods => {
            const METHODS: [&str; 7] =
                ["scram-sha-256", "md5", "password", "none", "gss", "sspi", "oauth"];
            let prefix = if value.starts_with('!') { "!" } else { "" };
            let known =
                |part: &str| part.strip_prefix(prefix).is_some_and(|m| METHODS.contains(&m));
            match value.split(',').all(known) {
                true => Ok(()),
                false => invalid("List methods such as scram-sha-256, with ! before all or none."),
            }
        }
        // The value is left out, because it may be a secret.
        Rule::Unsupported => {
            Err(Error::unsupported(format_args!("connection option {key}")).hint("Leave it out."))
        }
        _ => Ok(()),
    }
}

/// Refuses options that contradict each other. Call this once all the options are known.
pub(super) fn check_together(info: &ConnInfo) -> Result<()> {
    let refuse = |message: String, hint: &str| {
        Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint(hint))
    };
    let mode = info.sslmode();
    if info.get("sslrootcert") == Some("system") && mode != "verify-full" {
        let message = format!("sslmode={mode} is too weak for sslrootcert=system");
        return refuse(message, "Use sslmode=verify-full.");
    }
    let may_be_plain = matches!(mode, "disable" | "allow" | "prefer");
    if info.get("sslnegotiation") == Some("direct") && may_be_plain {
        let message = format!("sslmode={mode} is too weak for sslnegotiation=direct");
        return refuse(message, "Use sslmode=require, verify-ca or verify-full.");
    }
    let oldest = info.get("ssl_min_protocol_version").and_then(tls_version);
    let newest = info.get("ssl_max_protocol_version").and_then(tls_version);
    if oldest.zip(newest).is_some_and(|(oldest, newest)| oldest > newest) {
        let message = "ssl_min_protocol_version is above ssl_max_protocol_version";
        return refuse(message.to_owned(), "Leave one of them out.");
    }
    info.servers().map(drop)
}
