//! Opens a command's SQL connection.

use std::thread;
use std::time::{Duration, Instant};

use wakeline_auth::hosts;
use wakeline_pgclient::{Blocking, Connection};
use wakeline_settings::ConnInfo;
use wakeline_types::{Backoff, Result};

use crate::failure::note;

/// How long a server has to answer, unless the connection string has `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The shorter time that applies when there are other servers to try.
const NEXT_HOST_TIMEOUT: Duration = Duration::from_secs(5);
/// A wait shorter than this is not worth a message.
const QUIET_WAIT: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Connects to the first of the servers that answers and has the wanted role.
pub fn connect(info: &ConnInfo) -> Result<Connection> {
    let has_choice = hosts::attempts(info)?.len() > 1;
    let timeout = if has_choice { NEXT_HOST_TIMEOUT } else { CONNECT_TIMEOUT };
    let mut settings = vec![("client_encoding", "UTF8")];
    // The log and a base backup are the same in any time zone.
    if info.get("replication") != Some("true") {
        settings.extend(info.session_settings());
    }
    Connection::connect(info, &settings, timeout, Blocking, Ok)
}

/// Keeps trying for `limit` while the server is absent or still starting.
pub fn connect_patiently(info: &ConnInfo, limit: Duration) -> Result<Connection> {
    let began = Instant::now();
    let mut backoff = Backoff::QUICK;
    let mut announced = false;
    loop {
        match connect(info) {
            Err(error) if error.code.is_connection_error() && began.elapsed() < limit => {
                if began.elapsed() > QUIET_WAIT && !announced {
                    note(format_args!("Waiting up to {limit:?}: {}", error.message));
                    announced = true;
                }
                thread::sleep(backoff.next_pause(LONGEST_PAUSE));
            }
            outcome => return outcome,
        }
    }
}
