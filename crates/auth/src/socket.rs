//! The TCP side of an outgoing connection: resolving a host, connecting, and detecting a dead
//! server.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;
use wakeline_settings::ConnInfo;

use crate::hosts::balance;

/// The default TCP keepalive settings. A query can be silent for a long time, so only TCP can
/// detect that the server has gone. That takes a minute with these values, and two hours with the
/// system's defaults.
const PROBE_SECONDS: u32 = 10;
const PROBE_COUNT: u32 = 5;

/// Resolves the host, and returns its addresses in the order in which to try them. This blocks.
pub fn addresses(server: &ConnInfo) -> io::Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> = (server.host(), server.port()).to_socket_addrs()?.collect();
    balance(server, &mut addresses);
    Ok(addresses)
}

/// The error to report when none of a host's addresses answered.
pub fn telling_failure(mut failures: Vec<io::Error>) -> io::Error {
    // Prefer "connection refused", which is more useful than an error about an address family that
    // this machine lacks.
    failures.sort_by_key(|failure| failure.kind() == io::ErrorKind::ConnectionRefused);
    failures.pop().unwrap_or_else(|| io::Error::other("the name has no address"))
}

/// Connects to the first address that answers within `timeout`. The socket's read and write
/// timeouts are also set to `timeout`.
pub fn open(server: &ConnInfo, timeout: Duration) -> io::Result<TcpStream> {
    let mut failures = Vec::new();
    for address in addresses(server)? {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(socket) => {
                configure(server, &socket)?;
                socket.set_read_timeout(Some(timeout))?;
                socket.set_write_timeout(Some(timeout))?;
                return Ok(socket);
            }
            Err(cause) => failures.push(cause),
        }
    }
    Err(telling_failure(failures))
}

/// Applies the `keepalives` options and `tcp_user_timeout`.
pub fn configure(server: &ConnInfo, socket: impl AsFd) -> io::Result<()> {
    // As in libpq, a value of zero or less keeps the system's default.
    let number = |key, default: u32| match server.number(key) {
        Some(given) => u32::try_from(given).ok().filter(|given| *given > 0),
        None => Some(default),
    };
    let probe_time = |key| number(key, PROBE_SECONDS).map(|it| Duration::from_secs(it.into()));
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, server.number("keepalives") != Some(0))?;
    if let Some(time) = probe_time("keepalives_idle") {
        sockopt::set_tcp_keepidle(&socket, time)?;
    }
    if let Some(time) = probe_time("keepalives_interval") {
        sockopt::set_tcp_keepintvl(&socket, time)?;
    }
    if let Some(count) = number("keepalives_count", PROBE_COUNT) {
        sockopt::set_tcp_keepcnt(&socket, count)?;
    }
    if let Some(milliseconds) = number("tcp_user_timeout", 0) {
        sockopt::set_tcp_user_timeout(&socket, milliseconds)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn the_socket_gets_the_keepalives_that_were_asked_for() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let settings_with = |options: &str| {
            let server = format!("host=127.0.0.1 port={port} {options}").parse().unwrap();
            let socket = open(&server, Duration::from_secs(60)).unwrap();
            (
                sockopt::socket_keepalive(&socket).unwrap(),
                sockopt::tcp_keepidle(&socket).unwrap().as_secs(),
                sockopt::tcp_keepintvl(&socket).unwrap().as_secs(),
                sockopt::tcp_keepcnt(&socket).unwrap(),
                sockopt::tcp_user_timeout(&socket).unwrap(),
            )
        };
        assert_eq!(settings_with(""), (true, 10, 10, 5, 0));
        assert_eq!(settings_with("keepalives=0"), (false, 10, 10, 5, 0));
        let all =
            "keepalives_idle=7 keepalives_interval=3 keepalives_count=2 tcp_user_timeout=9000";
        assert_eq!(settings_with(all), (true, 7, 3, 2, 9000));
        let systems = sockopt::tcp_keepidle(&listener).unwrap().as_secs();
        assert_eq!(settings_with("keepalives_idle=0").1, systems);
    }
}
