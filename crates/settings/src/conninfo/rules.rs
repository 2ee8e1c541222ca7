//! The keys of a connection string, and the values that each may have.

use wakeline_types::{Error, Result, SqlState};

/// What we can do with a key's values.
pub(super) enum Rule {
    /// Any value is honoured, or matters only to a feature that a refused value would ask for.
    Any,
    Port,
    Seconds,
    /// One name or address, reached by TCP.
    Host,
    /// The values that we honour, and the other valid ones.
    OneOf(&'static [&'static str], &'static [&'static str]),
    /// Methods of authentication, either all wanted or all barred by a `!`.
    Methods,
    Unsupported,
}

pub(super) fn rule(key: &str) -> Option<Rule> {
    Some(match key {
        "host" | "hostaddr" => Rule::Host,
        "port" => Rule::Port,
        "connect_timeout" => Rule::Seconds,
        "sslmode" => {
            Rule::OneOf(&["disable", "allow", "prefer", "require", "verify-ca", "verify-full"], &[])
        }
        "sslcertmode" => Rule::OneOf(&["disable", "allow"], &["require"]),
        "sslnegotiation" => Rule::OneOf(&["postgres", "direct"], &[]),
        "channel_binding" => Rule::OneOf(&["disable", "prefer", "require"], &[]),
        "require_auth" => Rule::Methods,
        "gssencmode" => Rule::OneOf(&["disable", "prefer"], &["require"]),
        "load_balance_hosts" => Rule::OneOf(&["disable", "random"], &[]),
        "target_session_attrs" => Rule::OneOf(
            &["any", "prefer-standby", "read-write", "read-only", "primary", "standby"],
            &[],
        ),
        "service" | "requirepeer" => Rule::Unsupported,
        "user" | "dbname" | "options" | "application_name" | "fallback_application_name" => {
            Rule::Any
        }
        "client_encoding" | "replication" | "password" | "passfile" => Rule::Any,
        "keepalives" | "keepalives_idle" | "keepalives_interval" | "keepalives_count" => Rule::Any,
        "tcp_user_timeout" | "min_protocol_version" | "max_protocol_version" => Rule::Any,
        "sslcompression" | "sslcert" | "sslkey" | "sslpassword" | "sslrootcert" => Rule::Any,
        "sslcrl" | "sslcrldir" | "sslsni" | "sslkeylogfile" => Rule::Any,
        "ssl_min_protocol_version" | "ssl_max_protocol_version" => Rule::Any,
        "krbsrvname" | "gsslib" | "gssdelegation" => Rule::Any,
        _ => return None,
    })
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
        Rule::Port if !matches!(value.parse::<u16>(), Ok(1..)) => {
            invalid("A port is a number from 1 to 65535.")
        }
        Rule::Seconds if value.parse::<i32>().is_err() => invalid("Give a number of seconds."),
        Rule::OneOf(honoured, others) if !honoured.contains(&value) => {
            let hint = format!("Use one of: {}.", honoured.join(", "));
            if others.contains(&value) { unsupported(&hint) } else { invalid(&hint) }
        }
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
        Rule::Unsupported => unsupported("Leave it out."),
        _ => Ok(()),
    }
}
