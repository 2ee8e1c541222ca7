//! `wakeline member`: the members of a group.

use std::io;

use clap::{ArgAction, Args, Subcommand};
use wakeline_auth::hosts::none_would_do;
use wakeline_client::peer::Peer;
use wakeline_peers::Address;
use wakeline_proto::{Member, RemoveMemberRequest};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::failure::{Failure, Outcome, note, say};
use crate::runtime::block_on;
use crate::sql::{Layout, Table, text_column};
use crate::target::Target;

const HEADINGS: [&str; 4] = ["name", "address", "role", "voter"];

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline member list -p 5433
  wakeline member remove c -p 5433

Name any node of the group. To add a member, start it with `wakeline start --join`."
)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print help
    #[arg(long, action = ArgAction::Help, global = true)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// Show the members, and which is the primary
    #[command(after_help = "Example:\n  wakeline member list -p 5433")]
    List {
        /// Print only the rows, with | between the columns
        #[arg(long)]
        plain: bool,
    },
    /// Take a member out of the group, so that no majority needs it
    #[command(after_help = "Example:\n  wakeline member remove c -p 5433")]
    Remove {
        /// The member's name
        name: String,
    },
}

pub fn run(Arguments { action, target, .. }: Arguments) -> Outcome {
    let hosts = target.resolve("wakeline member").map_err(Failure::Usage)?;
    block_on(async {
        let node = best_informed(&hosts).await?;
        if node.identity.members.is_empty() {
            let message = "this cluster has no members";
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("A group begins when a server is started with --join.")
                .into());
        }
        match action {
            Action::List { plain } => list(&node, plain),
            Action::Remove { name } => remove(&node, name).await,
        }
    })
}

/// The primary of the group that `hosts` leads to or, if none answers, any of `hosts`.
async fn best_informed(hosts: &ConnInfo) -> Result<Peer> {
    let named = primary_or_first(hosts.servers()?).await?;
    if named.identity.primary || named.identity.members.is_empty() {
        return Ok(named);
    }
    let members: Vec<_> = named.identity.member_addresses().collect();
    let members = hosts.among(members.iter().map(|(host, port)| (host.as_str(), *port)))?;
    let primary = primary_or_first(members.servers()?).await.ok();
    Ok(primary.filter(|peer| peer.identity.primary).unwrap_or(named))
}

async fn primary_or_first(servers: Vec<ConnInfo>) -> Result<Peer> {
    let mut asking = tokio::task::JoinSet::from_iter(servers.into_iter().map(Peer::connect));
    let mut first = None;
    let mut failures = Vec::new();
    while let Some(Ok(answer)) = asking.join_next().await {
        match answer {
            Ok(peer) if peer.identity.primary => return Ok(peer),
            Ok(peer) => _ = first.get_or_insert(peer),
            Err(error) => failures.push(error),
        }
    }
    first.ok_or_else(|| none_would_do(failures))
}

fn list(node: &Peer, plain: bool) -> Outcome {
    let has_primary = node.identity.primary;
    if !has_primary {
        note(format_args!("warning: no primary answers, so this list may be out of date"));
    }
    let row = |member: &Member| {
        let address = Address { host: member.host.clone(), port: member.port as u16 };
        let role = if has_primary && member.primary { "primary" } else { "standby" };
        let voter = if member.voter { "yes" } else { "no" };
        [member.name.clone(), address.to_string(), role.into(), voter.into()].map(Some).into()
    };
    let layout = Layout { aligned: !plain, headings: !plain };
    let print = |out: &mut io::StdoutLock<'_>| {
        let mut table = Table::begin(HEADINGS.map(text_column).into(), layout, out)?;
        node.identity.members.iter().try_for_each(|member| table.add(row(member), out))?;
        table.end(out)
    };
    print(&mut io::stdout().lock()).map_err(Failure::output)
}

async fn remove(primary: &Peer, name: String) -> Outcome {
    if !primary.identity.primary {
        let message = "the group has no primary, so its list cannot change";
        return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint("Start a majority of the members. If they are gone for good, run \"wakeline promote --force\" on one that is left.")
            .into());
    }
    let request = RemoveMemberRequest { client: primary.client(), name: name.clone() };
    let after = primary.call(primary.cluster().remove_member(request)).await?;
    let voters = after.members.iter().filter(|member| member.voter).count();
    let plural = if voters == 1 { "" } else { "s" };
    say(format_args!("Removed \"{}\". The group has {voters} voter{plural}.", name.escape_debug()))
}
