//! `wakeline cluster`: a cluster on this machine, for people who test a consumer against failures.
//!
//! Only the ports and the settings are recorded. Roles and timelines are read from the nodes each
//! time, so `promote`, `switchover` and `kill -9` can be used on them too.

mod failover;
mod group;
mod network;
mod node;
mod plan;
mod rig;

use std::io;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use rustix::process::Signal;
use wakeline_peers::MEMBERS_MAX;
use wakeline_types::{Error, SqlState};

use self::node::Node;
use self::plan::Plan;
use self::rig::{Rig, wrong_state};
use crate::children;
use crate::failure::{Failure, Outcome, say};
use crate::server::parse_override;
use crate::sql::{Layout, Table, text_column};

/// The limit is low because each standby is a process with a dozen threads.
const STANDBYS_MAX: i64 = 16;

#[derive(Args)]
#[command(after_help = "\
Example:
  wakeline cluster up --members 3
  my-consumer \"$(wakeline cluster url)\" &
  wakeline cluster kill primary
  wakeline cluster start
  wakeline cluster partition primary
  wakeline cluster heal
  wakeline cluster down

The nodes are node1, node2 and so on, and \"primary\" means whichever is that. Their data and their
logs are in the cluster's directory. They listen on loopback, and trust whoever connects there.")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// The cluster's directory
    #[arg(short = 'D', long, value_name = "DIR", global = true)]
    #[arg(env = "WAKELINE_CLUSTER", default_value = "wakeline-cluster")]
    directory: PathBuf,
}

#[derive(Subcommand)]
enum Action {
    /// Make a cluster, start it in the background, and print its connection strings
    #[command(after_help = "\
Examples:
  wakeline cluster up --members 3
  wakeline cluster up --standbys 2 --sync --port 5433")]
    Up(UpArguments),
    /// Show each node's role and address
    List,
    /// Print the URL of whichever node is the primary, now or later; or that of one node
    #[command(after_help = "Example:\n  psql \"$(wakeline cluster url)\"")]
    Url {
        /// node1, node2, ... or primary
        node: Option<String>,
    },
    /// Kill the primary, have it replaced, and bring it back as a standby
    #[command(after_help = "Example:\n  wakeline cluster failover --leave-down")]
    Failover {
        /// Do not start the old primary again
        #[arg(long)]
        leave_down: bool,
    },
    /// End a node with SIGKILL, as a crash would
    #[command(after_help = "Example:\n  wakeline cluster kill primary")]
    Kill {
        /// node1, node2, ... or primary
        node: String,
    },
    /// Start a node again, or all that are down. A replaced primary comes back as a standby
    #[command(after_help = "Example:\n  wakeline cluster start node1")]
    Start {
        /// node1, node2, ... or primary
        node: Option<String>,
    },
    /// Freeze a node with SIGSTOP. Its connections stay open, and it answers nobody
    #[command(after_help = "Example:\n  wakeline cluster pause primary")]
    Pause {
        /// node1, node2, ... or primary
        node: String,
    },
    /// Let every paused node go on
    Resume,
    /// Cut these members off from the other members. Clients still reach them all
    #[command(after_help = "Example:\n  wakeline cluster partition primary")]
    Partition {
        /// node1, node2, ... or primary
        #[arg(required = true)]
        nodes: Vec<String>,
    },
    /// End the partition
    Heal,
    /// Run the proxy between the members. "up" and "start" do this in the background
    #[command(hide = true)]
    Network,
    /// End every node, and delete the cluster with its data
    Down,
}

#[derive(Args)]
struct UpArguments {
    /// Make a group of this many members, which elect their primary
    #[arg(long, value_name = "N", conflicts_with_all = ["standbys", "sync"])]
    #[arg(value_parser = clap::value_parser!(u16).range(2..=MEMBERS_MAX as i64))]
    members: Option<u16>,
    /// How many standbys, up to 16
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=STANDBYS_MAX))]
    standbys: u16,
    /// Make each commit wait for one standby, so that a failover takes none back
    #[arg(long)]
    sync: bool,
    /// The port of node1. The others get the next ones [default: any that are free]
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..=65535 - 2 * STANDBYS_MAX))]
    port: Option<u16>,
    /// Override a setting on every node; may be repeated
    #[arg(short = 'c', long = "set", value_name = "NAME=VALUE", value_parser = parse_override)]
    settings: Vec<(String, String)>,
}

pub fn run(Arguments { action, directory }: Arguments) -> Outcome {
    let open = || Rig::open(&directory);
    match action {
        Action::Up(arguments) => print_nodes(&Rig::create(&directory, plan(arguments)?)?),
        Action::List => print_nodes(&open()?),
        Action::Url { node: None } => say(open()?.url()),
        Action::Url { node: Some(name) } => say(open()?.node(&name)?.url()),
        Action::Failover { leave_down } => match open()? {
            rig if rig.plan.is_group() => group::fail_over(&rig, leave_down),
            rig => failover::run(&rig, leave_down),
        },
        Action::Pause { node } => pause(&open()?, &node),
        Action::Resume => resume(&open()?),
        Action::Partition { nodes } => partition(&open()?, &nodes),
        Action::Heal => heal(&open()?),
        Action::Network => network::run(&directory),
        Action::Kill { node } => kill(&open()?, &node),
        Action::Start { node } => start(&open()?, node.as_deref()),
        Action::Down => {
            open()?.destroy()?;
            say(format_args!("Ended the cluster, and deleted its files in {directory:?}."))
        }
    }
}

fn plan(arguments: UpArguments) -> Outcome<Plan> {
    let UpArguments { members, standbys, sync, port, settings } = arguments;
    let refuse = |message: String, hint| {
        Err(Failure::Usage(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint(hint)))
    };
    if sync && standbys == 0 {
        return refuse("--sync needs a standby".into(), "Give --standbys 1 or more.");
    }
    let reserved = ["port", "cluster_name", "primary_conninfo", "primary_slot_name"];
    let reserved = [&reserved[..], members.map_or(&[], |_| &["advertised_address"])].concat();
    if let Some((name, _)) = settings.iter().find(|it| reserved.contains(&&*it.0.to_lowercase())) {
        return refuse(format!("each node has its own {name}"), "Leave that -c out.");
    }
    let node_count = members.unwrap_or(standbys + 1);
    let port_count = node_count + members.unwrap_or(0);
    let first_port = port.map_or_else(|| children::free_ports(port_count), Ok)?;
    let mut ports = Vec::from_iter((0..port_count).map(|offset| first_port + offset));
    let proxy_ports = ports.split_off(node_count.into());
    Ok(Plan { ports, proxy_ports, sync, settings })
}

fn kill(rig: &Rig, name: &str) -> Outcome {
    let node = rig.node(name)?;
    match node.kill()? {
        true => say(format_args!("Killed {node}."))?,
        false => say(format_args!("{node} is down already."))?,
    }
    rig.warn_of_waiting_commits()
}

fn pause(rig: &Rig, name: &str) -> Outcome {
    let node = rig.node(name)?;
    if !node.signal(Signal::STOP)? {
        return Err(wrong_state(
            format!("{node} is down"),
            "\"wakeline cluster start\" starts it.",
        ));
    }
    rig.wait(node, "stop", || Ok(node.is_paused()))?;
    say(format_args!("Paused {node}."))?;
    rig.warn_of_waiting_commits()
}

fn resume(rig: &Rig) -> Outcome {
    let paused = Vec::from_iter(rig.nodes.iter().filter(|node| node.is_paused()));
    if paused.is_empty() {
        return say("No node is paused.");
    }
    paused.iter().try_for_each(|node| {
        node.signal(Signal::CONT)?;
        say(format_args!("Resumed {node}."))
    })
}

/// Replaces any earlier partition.
fn partition(rig: &Rig, names: &[String]) -> Outcome {
    if !rig.plan.is_group() {
        let hint = "Make a cluster with \"wakeline cluster up --members 3\".";
        return Err(wrong_state("only the members of a group can be partitioned".into(), hint));
    }
    let apart = names.iter().map(|name| rig.node(name)).collect::<Outcome<Vec<_>>>()?;
    rig.nodes.iter().try_for_each(|node| node.set_partitioned(apart.contains(&node)))?;
    let names = Vec::from_iter(apart.iter().map(|node| node.name.as_str()));
    say(format_args!("Cut {} off from the other members.", names.join(" and ")))?;
    rig.warn_of_waiting_commits()
}

fn heal(rig: &Rig) -> Outcome {
    rig.nodes.iter().try_for_each(|node| node.set_partitioned(false))?;
    say("Every node can reach every other.")
}

fn start(rig: &Rig, name: Option<&str>) -> Outcome {
    let mut nodes = match name {
        Some(name) => vec![rig.node(name)?],
        None => rig.nodes.iter().collect(),
    };
    nodes.retain(|node| !node.is_running());
    if nodes.is_empty() {
        return say(name.map_or("All are running.".into(), |name| format!("{name} is running.")));
    }
    rig.start(&nodes)?;
    nodes.iter().try_for_each(|node| say(format_args!("Started {node}, as {}.", role(rig, node))))
}

fn role(rig: &Rig, node: &Node) -> &'static str {
    match (node.is_running(), rig.is_primary(node)) {
        (false, _) => "down",
        _ if node.is_paused() => "paused",
        (true, true) if node.is_partitioned() => "primary, partitioned",
        _ if node.is_partitioned() => "partitioned",
        (true, true) => "primary",
        (true, false) if node.is_standby() => "standby",
        (true, false) => "replaced primary",
    }
}

fn print_nodes(rig: &Rig) -> Outcome {
    let print = |out: &mut io::StdoutLock<'_>| {
        let columns = ["node", "role", "url"].map(text_column).into();
        let mut table = Table::begin(columns, Layout { aligned: true, headings: false }, out)?;
        for node in &rig.nodes {
            table.add(
                [node.to_string(), role(rig, node).into(), node.url()].map(Some).into(),
                out,
            )?;
        }
        table.end(out)
    };
    print(&mut io::stdout().lock()).map_err(Failure::output)?;
    say(format_args!("Whichever is the primary:\n {}", rig.url()))
}
