//! `wakeline promote` and `wakeline switchover`.

use std::net::IpAddr;
use std::time::Duration;

use clap::{ArgAction, Args};
use wakeline_auth::Encryption;
use wakeline_auth::hosts::{address, none_would_do};
use wakeline_client::peer::Peer;
use wakeline_proto::{Identity, PromoteRequest, SwitchoverRequest, SwitchoverResponse};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn, Result, SqlState};

use crate::failure::{Failure, Outcome, note, say};
use crate::runtime::block_on;
use crate::target::Target;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Example:
  wakeline promote -p 5434

Use it when the primary is lost. While the primary is running, use `wakeline switchover`, which
loses nothing.

The standby first asks the other standbys to stop confirming the old primary's commits, and fetches
what it lacks from them. It refuses if too few of those in synchronous_standby_names answer. An old
primary that can be reached, now or later, becomes a standby."
)]
pub struct PromoteArguments {
    /// Go on without the other standbys. This can lose acknowledged commits
    #[arg(long)]
    force: bool,
    /// Make a cluster of its own from this standby, and leave the primary as it is
    #[arg(long, conflicts_with = "force")]
    detach: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline switchover -p 5433 --to 'host=localhost port=5434'
  wakeline switchover -d 'host=db1,db2 port=5433'      (swaps the two, whichever is the primary)

The primary becomes a standby of the new one, and so do its other standbys. Nothing is lost.
If it fails, the message says which server is the primary."
)]
pub struct SwitchoverArguments {
    /// The standby, as the other servers reach it [default: the only other host of -d]
    #[arg(long, value_name = "CONNINFO")]
    to: Option<String>,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

pub fn promote(arguments: PromoteArguments) -> Outcome {
    let hosts = arguments.target.resolve("wakeline promote").map_err(Failure::Usage)?;
    let server = only_server(&hosts).map_err(Failure::Usage)?;
    block_on(async {
        let standby = Peer::connect(server.clone()).await?;
        let name = address(&server);
        let PromoteArguments { force, detach, .. } = arguments;
        if standby.identity.primary && !force {
            let message = format!("{name} is already a primary");
            return Err(wrong_role(message).hint("Name the standby to promote.").into());
        }
        let request =
            PromoteRequest { client: standby.client(), force, detach, ..Default::default() };
        let promoted = match standby.call(standby.cluster().promote(request)).await {
            Err(cause) if cause.code.is_connection_error() => match Peer::connect(server).await {
                Ok(peer) if peer.identity.primary && peer.timeline() > standby.timeline() => {
                    peer.identity
                }
                answer => {
                    let message = format!("the promotion was cut off: {}", cause.message);
                    return Err(Error::new(cause.code, message)
                        .detail(format!("Now {name} {}.", role(&answer)))
                        .hint("It may yet take effect. Running this again is harmless.")
                        .into());
                }
            },
            outcome => outcome?,
        };
        promoted.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        let role = if detach { "the primary of a cluster of its own" } else { "the primary" };
        say(format_args!("{name} is now {role}: {}.", newest_timeline(&promoted)?))
    })
}

pub fn switch_over(arguments: SwitchoverArguments) -> Outcome {
    let hosts = arguments.target.resolve("wakeline switchover").map_err(Failure::Usage)?;
    let servers = hosts.servers().map_err(Failure::Usage)?;
    let named = arguments.to.map(|text| only_server(&ConnInfo::parse(&text)?.with_service()?));
    let named = named.transpose().map_err(Failure::Usage)?;
    let unnamed = || {
        let error = Error::new(SqlState::INVALID_PARAMETER_VALUE, "which standby is to take over?");
        let hint = "Name it, as in --to 'host=localhost port=5434', or name just two hosts in -d.";
        Failure::Usage(error.hint(hint))
    };
    if named.is_none() && servers.len() != 2 {
        return Err(unnamed());
    }
    block_on(async {
        let primary = find_primary(&servers).await?;
        let mut successor = match named {
            Some(successor) => successor,
            None => {
                let other = servers.iter().find(|server| **server != primary.server);
                // Only the address is copied, because the servers save this as a standby's upstream.
                let other = other.ok_or_else(unnamed)?;
                let mut successor =
                    ConnInfo::default().at(other.host(), &other.port().to_string())?;
                // The TLS options are copied too, so that the servers check as much as we do.
                for key in ["sslmode", "sslrootcert"] {
                    successor.set(key, other.get(key).unwrap_or_default())?;
                }
                successor
            }
        };
        if successor.get("user").is_none() {
            successor.set("user", hosts.user())?;
        }
        require_private_connection(&primary.server, &successor)?;
        let request = SwitchoverRequest { client: primary.client(), to: successor.to_string() };
        match primary.call(primary.cluster().switchover(request)).await {
            Ok(response) => report(&primary.server, &successor, &response),
            // An error that the server sent has a detail. Without one, our connection broke.
            Err(cause) if cause.code.is_connection_error() && cause.detail.is_none() => {
                inquire(&primary.server, &successor, &cause).await
            }
            Err(cause) => Err(Failure::Refused(cause)),
        }
    })
}

/// Refuses to send a password in `successor` to the primary over a network without TLS.
fn require_private_connection(primary: &ConnInfo, successor: &ConnInfo) -> Result<()> {
    let host = primary.host();
    let is_local = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    let is_encrypted = Encryption::attempts(primary).0 == Encryption::Required;
    if is_local || is_encrypted || *successor == successor.without_secrets() {
        return Ok(());
    }
    let message = "the password in --to could cross the network in the clear";
    Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
        .hint("Add sslmode=require to -d, or put the password in the primary's ~/.pgpass."))
}

fn only_server(hosts: &ConnInfo) -> Result<ConnInfo> {
    let [server] = hosts.servers()?.try_into().map_err(|_| {
        Error::new(SqlState::INVALID_PARAMETER_VALUE, "only one standby can become the primary")
            .hint("Name one host and one port.")
    })?;
    Ok(server)
}

/// If two servers claim to be the primary, the one on the older timeline has been replaced.
async fn find_primary(servers: &[ConnInfo]) -> Outcome<Peer> {
    let asking: Vec<_> = servers.iter().cloned().map(Peer::connect).map(tokio::spawn).collect();
    let mut peers = Vec::new();
    let mut failures = Vec::new();
    for answer in asking {
        match answer.await.map_err(|cause| Failure::system("ask a server", cause))? {
            Ok(peer) => peers.push(peer),
            Err(error) if error.code.is_connection_error() => failures.push(error),
            Err(error) => return Err(error.into()),
        }
    }
    if peers.is_empty() {
        return Err(none_would_do(failures).into());
    }
    let standbys = peers.iter().map(|peer| format!("{} is a standby", address(&peer.server)));
    let seen: Vec<_> = standbys.chain(failures.iter().map(|error| error.message.clone())).collect();
    let primary = peers.into_iter().filter(|peer| peer.identity.primary).max_by_key(Peer::timeline);
    primary.ok_or_else(|| {
        wrong_role(format!("found no primary: {}", seen.join("; ")))
            .hint("Name the primary in -d. If it is lost, use \"wakeline promote\".")
            .into()
    })
}

fn report(old: &ConnInfo, new: &ConnInfo, response: &SwitchoverResponse) -> Outcome {
    let old = address(old);
    let new = address(new);
    let fork = Lsn(response.fork);
    let timeline = response.timeline;
    say(format_args!("{new} is now the primary: timeline {timeline} begins at {fork}."))?;
    say(format_args!("Writes paused for {:.1?}.", Duration::from_micros(response.pause_micros)))?;
    say(format_args!("{old} is now its standby."))?;
    for standby in &response.repointed {
        say(format_args!("Repointed {standby}."))?;
    }
    for reason in &response.not_repointed {
        say(format_args!("Not repointed, and still following {old}: {reason}"))?;
    }
    Ok(())
}

/// Asks both servers for their roles, to learn how a switchover ended whose answer was lost.
async fn inquire(old: &ConnInfo, new: &ConnInfo, cause: &Error) -> Outcome {
    let (former, successor) = tokio::join!(Peer::connect(old.clone()), Peer::connect(new.clone()));
    let old = address(old);
    let new = address(new);
    let roles = format!("{old} {}, and {new} {}", role(&former), role(&successor));
    let is_primary = |answer: &Result<Peer>| answer.as_ref().is_ok_and(|it| it.identity.primary);
    let hint = match (is_primary(&former), &successor) {
        (false, Ok(successor)) if successor.identity.primary => {
            say(format_args!(
                "{new} is now the primary: {}.",
                newest_timeline(&successor.identity)?
            ))?;
            return say(format_args!(
                "The call was cut off, so check the other standbys. {old} {}.",
                role(&former)
            ));
        }
        (true, _) => "The switchover may still be under way. Look again before you repeat it.",
        (false, _) => "Start whichever is down. If neither is then the primary, promote one.",
    };
    Err(Error::new(cause.code, format!("the switchover was cut off: {roles}"))
        .detail(format!("The cause: {}.", cause.message))
        .hint(hint)
        .into())
}

fn role(answer: &Result<Peer>) -> &'static str {
    match answer {
        Ok(peer) if peer.identity.primary => "is the primary",
        Ok(_) => "is a standby",
        Err(_) => "does not answer",
    }
}

fn newest_timeline(identity: &Identity) -> Result<String> {
    let history = identity.lineage.clone().unwrap_or_default().parse_history()?;
    let fork = history.forks().last().map_or(Lsn::ZERO, |fork| fork.position);
    Ok(format!("timeline {} begins at {fork}", history.timeline()))
}

fn wrong_role(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}
