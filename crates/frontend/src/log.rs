//! Decides which of a client's errors are also written to the server's log.

use std::net::SocketAddr;

use wakeline_types::{Error, Pid, SqlState};

/// Whether the fault is the server's (its resources, its files or its code) and not the client's.
pub(crate) fn is_server_fault(error: &Error) -> bool {
    ["53", "58", "XX"].iter().any(|class| error.code.as_str().starts_with(class))
}

pub(crate) fn failure(error: &Error, pid: Option<Pid>, client: Option<SocketAddr>) {
    let pid = pid.map(|pid| pid.0);
    let client = client.map(tracing::field::display);
    if is_server_fault(error) {
        tracing::error!(pid, client, "{error}");
    } else if [SqlState::ADMIN_SHUTDOWN, SqlState::CANNOT_CONNECT_NOW].contains(&error.code) {
        tracing::info!(pid, client, "{error}");
    } else {
        tracing::warn!(pid, client, "{error}");
    }
}
