//! `wakeline status`: the whole cluster, from any node of it.

mod cluster;
mod crawl;
mod text;
mod verdict;

use clap::{ArgAction, Args};
use wakeline_monitor::report::Level;

use self::cluster::Cluster;
use crate::failure::{Failure, Outcome, say};
use crate::runtime::block_on;
use crate::target::Target;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline status -p 5433
  wakeline status -d 'postgresql://watcher@db1:5432,db2:5432'     (either may be down)
  wakeline status -p 5433 --json | jq -r .failover.summary

It finds the other nodes through their upstreams and standbys, and connects to each with the
same options. The role needs pg_monitor or REPLICATION.

Exit status: 0 no warnings, 5 warnings, 3 no node answered, 1 refused, 2 wrong usage."
)]
pub struct Arguments {
    /// Print one JSON document, with each node's whole report
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

pub fn run(arguments: Arguments) -> Outcome {
    let hosts = arguments.target.resolve("wakeline status").map_err(Failure::Usage)?;
    block_on(async {
        let cluster = Cluster::of(crawl::crawl(&hosts).await?);
        say(match arguments.json {
            true => serde_json::to_string_pretty(&cluster).expect("it has only text for keys"),
            false => text::describe(&cluster),
        })?;
        match cluster.concerns.iter().any(|each| each.concern.level == Level::Warning) {
            true => Err(Failure::Warned),
            false => Ok(()),
        }
    })
}
