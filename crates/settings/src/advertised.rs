//! The setting `advertised_address`.

use std::net::{IpAddr, Ipv6Addr};

use wakeline_types::Result;

use crate::kind::invalid_value;
use crate::text::is_host_name;
use crate::{ConnInfo, Settings};

/// Whether `host` is a host's name or an IP address, and so safe to put in a connection string.
pub fn is_host(host: &str) -> bool {
    is_host_name(host) || host.parse::<IpAddr>().is_ok()
}

/// Reads `host`, `host:port` or `[IPv6 address]:port`.
fn parse(text: &str) -> Option<(&str, Option<u16>)> {
    if is_host(text) {
        return Some((text, None));
    }
    let (host, port) = text.rsplit_once(':')?;
    let port = port.parse().ok().filter(|port| *port > 0)?;
    let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse::<Ipv6Addr>().ok().map(|_| inner)?,
        None => Some(host).filter(|host| is_host(host) && !host.contains(':'))?,
    };
    Some((host, Some(port)))
}

pub(crate) fn check(name: &str, text: &str) -> Result<String> {
    let text = text.trim();
    if text.is_empty() || parse(text).is_some() {
        return Ok(text.to_owned());
    }
    Err(invalid_value(name, text).hint("Write 'db1', 'db1:5433' or '[2001:db8::1]:5433'."))
}

impl Settings {
    /// The host and the port at which other nodes reach this node. The host is `None` unless
    /// `advertised_address` is set.
    pub fn advertised_host_and_port(&self) -> (Option<String>, u16) {
        let (host, port) = parse(&self.advertised_address).unzip();
        (host.map(str::to_owned), port.flatten().unwrap_or(self.port))
    }

    /// `primary_conninfo`, completed from its service and from the environment, which may read
    /// files. If that fails, the result is empty, and the walreceiver reports the error.
    pub fn upstream(&self) -> ConnInfo {
        let given = ConnInfo::parse(&self.primary_conninfo);
        given.and_then(ConnInfo::with_environment).unwrap_or_default()
    }

    /// The `application_name` under which this node connects to its upstream when it is a standby.
    /// This may read files.
    pub fn standby_name(&self) -> String {
        let upstream = self.upstream();
        let own = Some(self.cluster_name.as_str()).filter(|name| !name.is_empty());
        upstream.application_name().or(own).unwrap_or("walreceiver").to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_optional_and_an_ipv6_address_needs_brackets_before_one() {
        assert_eq!(parse("db1.example"), Some(("db1.example", None)));
        assert_eq!(parse("db1:5433"), Some(("db1", Some(5433))));
        assert_eq!(parse("::1"), Some(("::1", None)));
        assert_eq!(parse("[::1]:1"), Some(("::1", Some(1))));
        for bad in ["", "a,b", "a b", "db1:0", "db1:x", ":5433", "[db1]:1", "/run/socket"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
