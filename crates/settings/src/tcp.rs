//! The TCP keepalive settings, with which the kernel detects that the other end of a connection has
//! gone.

use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType, socket, sockopt};

use crate::Settings;

/// Linux's maximums. Larger values are reduced to these.
const KEEPALIVE_TIME_MAX: Duration = Duration::from_secs(32_767);
const KEEPALIVE_COUNT_MAX: u32 = 127;

/// The values that a socket is given, with the system's defaults in place of those not set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpOptions {
    idle: Duration,
    interval: Duration,
    count: u32,
    user_timeout: Duration,
}

/// The system's defaults, read from a new socket. A socket option cannot be reset, so returning to
/// a default means setting it explicitly.
static SYSTEM_DEFAULTS: LazyLock<TcpOptions> = LazyLock::new(|| {
    let read = || -> rustix::io::Result<TcpOptions> {
        let unused = socket(AddressFamily::INET, SocketType::STREAM, None)?;
        Ok(TcpOptions {
            idle: sockopt::tcp_keepidle(&unused)?,
            interval: sockopt::tcp_keepintvl(&unused)?,
            count: sockopt::tcp_keepcnt(&unused)?,
            user_timeout: Duration::ZERO,
        })
    };
    // If reading fails, the values are zero. The kernel refuses zeros, so sockets then keep its
    // defaults.
    read().unwrap_or_default()
});

impl Settings {
    pub fn tcp_options(&self) -> TcpOptions {
        let system = *SYSTEM_DEFAULTS;
        TcpOptions {
            idle: self.tcp_keepalives_idle.unwrap_or(system.idle).min(KEEPALIVE_TIME_MAX),
            interval: self
                .tcp_keepalives_interval
                .unwrap_or(system.interval)
                .min(KEEPALIVE_TIME_MAX),
            count: self.tcp_keepalives_count.unwrap_or(system.count).min(KEEPALIVE_COUNT_MAX),
            user_timeout: self.tcp_user_timeout.unwrap_or(system.user_timeout),
        }
    }
}

impl TcpOptions {
    /// Turns keepalives on, with these values.
    pub fn apply(self, socket: BorrowedFd<'_>) {
        // These calls fail only on a socket that is already broken, and its next read reports that.
        let _ = sockopt::set_socket_keepalive(socket, true);
        let _ = sockopt::set_tcp_keepidle(socket, self.idle);
        let _ = sockopt::set_tcp_keepintvl(socket, self.interval);
        let _ = sockopt::set_tcp_keepcnt(socket, self.count);
        let _ = sockopt::set_tcp_user_timeout(socket, self.user_timeout.as_millis() as u32);
    }

    /// If `name` is one of the TCP settings, returns the value in effect. As in PostgreSQL, it is a
    /// plain number without a unit.
    pub(crate) fn show(self, name: &str) -> Option<String> {
        Some(match name {
            "tcp_keepalives_idle" => self.idle.as_secs().to_string(),
            "tcp_keepalives_interval" => self.interval.as_secs().to_string(),
            "tcp_keepalives_count" => self.count.to_string(),
            "tcp_user_timeout" => self.user_timeout.as_millis().to_string(),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_socket_takes_the_settings_and_can_go_back_to_the_defaults() {
        let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        let apply = |settings: &Settings| {
            settings.tcp_options().apply(socket.as_fd());
            assert!(sockopt::socket_keepalive(&socket).unwrap());
            [
                sockopt::tcp_keepidle(&socket).unwrap().as_secs() as u32,
                sockopt::tcp_keepintvl(&socket).unwrap().as_secs() as u32,
                sockopt::tcp_keepcnt(&socket).unwrap(),
                sockopt::tcp_user_timeout(&socket).unwrap(),
            ]
        };
        let defaults = apply(&Settings::default());
        let chosen = Settings {
            tcp_keepalives_idle: Some(Duration::from_secs(45)),
            tcp_keepalives_interval: Some(Duration::from_secs(100_000)),
            tcp_keepalives_count: Some(3),
            tcp_user_timeout: Some(Duration::from_secs(2)),
            ..Settings::default()
        };
        assert_eq!(apply(&chosen), [45, 32_767, 3, 2000]);
        assert_eq!(apply(&Settings::default()), defaults);
    }
}
