//! Tells a service manager how the server is, over the socket in `NOTIFY_SOCKET`, as systemd's
//! `Type=notify` expects.
//!
//! The `sd-notify` crate is not used, because it cannot reach an abstract socket, and it blocks for
//! as long as the manager does not read.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// A manager that has stopped reading must not hold up the server.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) const READY: &str = "READY=1\n";
pub(crate) const STOPPING: &str = "STOPPING=1\n";

/// Does nothing unless a manager has asked.
pub(crate) fn tell(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return;
    };
    if let Err(cause) = send(&name, state) {
        tracing::warn!("could not notify the service manager at {name:?}: {cause}");
    }
}

fn send(name: &OsStr, state: &str) -> io::Result<()> {
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    socket.send_to_addr(state.as_bytes(), &address).map(drop)
}
