//! Choosing among the servers of a connection string, by `target_session_attrs` and
//! `load_balance_hosts`.

use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState, world};

/// The role that a server has reported for itself.
#[derive(Clone, Copy, Default)]
pub struct HostRole {
    pub standby: bool,
    /// Whether the server's sessions are read-only by default, even if it is a primary.
    pub read_only: bool,
}

/// Shuffles a list of servers, or of one server's addresses, if `load_balance_hosts` is `random`.
pub fn balance<T>(options: &ConnInfo, choices: &mut [T]) {
    if options.get("load_balance_hosts") == Some("random") {
        let seed = world::simulated().map_or_else(|| fastrand::u64(..), |world| world.random());
        fastrand::Rng::with_seed(seed).shuffle(choices);
    }
}

/// Lists the servers in the order in which to try them, each with the `target_session_attrs` value
/// that it must meet.
pub fn attempts(hosts: &ConnInfo) -> Result<Vec<(ConnInfo, &str)>> {
    let rounds = match hosts.get("target_session_attrs").unwrap_or("any") {
        "prefer-standby" => vec!["standby", "any"],
        wanted => vec![wanted],
    };
    let mut servers = hosts.servers()?;
    balance(hosts, &mut servers);
    let round = |wanted| servers.iter().map(move |server| (server.clone(), wanted));
    Ok(rounds.into_iter().flat_map(round).collect())
}

/// Fails unless the server's role meets `wanted`. The error has the same code as for an unreachable
/// server, because the role may change and a retry may succeed.
pub fn require(server: &ConnInfo, role: HostRole, wanted: &str) -> Result<()> {
    let what = match wanted {
        "primary" | "read-write" if role.standby => "is a standby",
        "read-write" if role.read_only => "is read-only",
        "standby" if !role.standby => "is a primary",
        "read-only" if !role.standby && !role.read_only => "takes writes",
        _ => return Ok(()),
    };
    Err(Error::new(SqlState::UNABLE_TO_CONNECT, format!("{} {what}", address(server)))
        .hint(format!("Name a server that suits target_session_attrs={wanted}.")))
}

/// Combines the errors of a round in which every server failed into one error.
pub fn none_would_do(mut failures: Vec<Error>) -> Error {
    if failures.len() == 1 {
        return failures.remove(0);
    }
    let reasons: Vec<_> = failures.iter().map(|failure| failure.message.as_str()).collect();
    Error::new(SqlState::UNABLE_TO_CONNECT, format!("no server would do: {}", reasons.join("; ")))
        .hint("Check that they are running. If the primary is lost, promote a standby, or wait for a group to elect one.")
}

pub fn address(server: &ConnInfo) -> String {
    match server.host() {
        host if host.contains(':') => format!("[{host}]:{}", server.port()),
        host => format!("{host}:{}", server.port()),
    }
}
