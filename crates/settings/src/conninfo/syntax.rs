//! Parses either form of a connection string into keys and values.

use wakeline_types::{Error, Result, SqlState};

use crate::quantity::split_while;

pub(super) fn malformed(message: impl Into<String>) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, message)
}

pub(super) fn parse_pairs(text: &str) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        let (key, after) = split_while(rest, |next| next != '=' && !next.is_ascii_whitespace());
        let after = after.trim_ascii_start().strip_prefix('=').ok_or_else(|| {
            malformed(format!("missing \"=\" after \"{key}\" in connection string"))
                .hint("Write it as in 'host=localhost port=5432 user=postgres'.")
        })?;
        let mut characters = after.trim_ascii_start().chars();
        let quoted = characters.as_str().starts_with('\'');
        if quoted {
            characters.next();
        }
        let mut value = String::new();
        loop {
            match characters.next() {
                None if quoted => {
                    return Err(malformed(format!("the value of \"{key}\" has no closing quote")));
                }
                None => break,
                Some('\'') if quoted => break,
                Some(space) if space.is_ascii_whitespace() && !quoted => break,
                Some('\\') => value.extend(characters.next()),
                Some(ordinary) => value.push(ordinary),
            }
        }
        pairs.push((key.to_owned(), value));
        rest = characters.as_str().trim_ascii_start();
    }
    Ok(pairs)
}

pub(super) fn strip_scheme(text: &str) -> Option<&str> {
    text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://"))
}

/// Reads `[user[:password]@][host][:port][,...][/database][?key=value&...]`. Any part may be
/// missing, which general URL parsers do not allow.
pub(super) fn parse_url(url: &str) -> Result<Vec<(String, String)>> {
    let (login, url) = split_login(url);
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (address, database) = url.split_once('/').unwrap_or((url, ""));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let addresses = address.split(',').map(split_address).collect::<Result<Vec<_>>>()?;
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.into_iter().unzip();
    // If no host has a port, leave `port` unset, so that a flag or the environment can supply it.
    let any_port = ports.iter().any(|port| !port.is_empty());
    let host = hosts.join(",");
    let port = if any_port { ports.join(",") } else { String::new() };
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &host),
        ("port", &port),
        ("dbname", database),
    ];
    pairs.retain(|(_, value)| !value.is_empty());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let missing = || malformed(format!("missing \"=\" after \"{parameter}\" in URL"));
        pairs.push(match parameter.split_once('=').ok_or_else(missing)? {
            // This is how JDBC's URLs ask for TLS.
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    let decoded = |(key, value)| {
        Option::zip(percent_decode(key), percent_decode(value)).ok_or_else(|| {
            malformed(format!("invalid percent-encoding in the URL's \"{key}\""))
                .hint("Write a percent sign as %25.")
        })
    };
    pairs.into_iter().map(decoded).collect()
}

/// Splits a URL into its `user:password` part and the rest. As in libpq, that part ends at an `@`
/// before the first `/`, so a password may contain `?`. A host cannot contain `@`, so if there are
/// several, all but the last belong to the password.
fn split_login(url: &str) -> (&str, &str) {
    let before_path = url.split_once('/').map_or(url, |(before, _)| before);
    let Some(first) = before_path.find('@') else { return ("", url) };
    let query = before_path[first..].find('?').map_or(before_path.len(), |offset| first + offset);
    let last = before_path[..query].rfind('@').unwrap_or(first);
    (&url[..last], &url[last + 1..])
}

fn split_address(address: &str) -> Result<(&str, &str)> {
    match address.strip_prefix('[') {
        Some(bracketed) => (bracketed.split_once("]:"))
            .or_else(|| Some((bracketed.strip_suffix(']')?, "")))
            .filter(|(host, _)| !host.is_empty())
            .ok_or_else(|| malformed(format!("invalid IPv6 address \"{address}\" in URL"))),
        None => Ok(address.split_once(':').unwrap_or((address, ""))),
    }
}

/// As in libpq, spaces around a part are dropped.
fn percent_decode(text: &str) -> Option<String> {
    let mut parts = text.trim_matches(' ').split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
