//! `wakeline init` and `wakeline start`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use wakeline_node::{Exit, Relay, StartOptions};
use wakeline_settings::{Config, ConnInfo};

use crate::connect::connect_patiently;
use crate::failure::{Failure, Outcome, note};
use crate::progress::Progress;

/// How long a new standby waits for its upstream, which a script may have started just before.
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(after_help = "\
Example:
  wakeline init -D data --wal-segsize 64

The new cluster has a superuser and a database, both named postgres. It trusts every
connection, and listens on loopback only. `wakeline start` does all this by itself when its
directory is empty, so you need `init` only to choose a segment size or edit settings first.")]
pub struct InitArguments {
    /// The data directory, which must be empty or absent
    #[arg(short = 'D', long = "pgdata", value_name = "DIR", env = "PGDATA")]
    directory: PathBuf,
    /// The size of each log file: a power of two from 1 to 1024
    #[arg(long, value_name = "MB", default_value_t = 16, value_parser = parse_segment_mb)]
    wal_segsize: u32,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  wakeline start -D primary -p 5433
  wakeline start -D primary -p 5433 -c max_slot_wal_keep_size=10GB
  wakeline start -D standby -p 5434 --follow 'host=localhost port=5433 user=postgres'
  wakeline start -D b -p 5434 -c cluster_name=b --join 'host=localhost port=5433'
  wakeline start -D relay -p 5435 --relay 'host=db user=cdc dbname=shop' --publication orders

A directory with a standby.signal file starts as a standby. SIGINT (Ctrl-C) and SIGTERM stop
the server cleanly. SIGHUP makes it read its settings again.")]
pub struct StartArguments {
    /// The data directory. An empty or absent one is initialised, or filled by --follow or --join
    #[arg(short = 'D', long = "pgdata", value_name = "DIR", env = "PGDATA")]
    directory: PathBuf,
    /// The port to listen on [default: the port setting, 5432]
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Override a setting; may be repeated
    #[arg(short = 'c', long = "set", value_name = "NAME=VALUE", value_parser = parse_override)]
    overrides: Vec<(String, String)>,
    /// Be a standby of this server (or of the primary among several), and take a base backup from it if DIR is empty
    #[arg(long, value_name = "CONNINFO")]
    follow: Option<String>,
    /// Be a member of this server's group, which elects its primary. A member ignores it
    #[arg(long, value_name = "CONNINFO", conflicts_with = "follow")]
    join: Option<String>,
    /// Copy and follow the published tables of this PostgreSQL or Wakeline, through one slot there
    #[arg(long, value_name = "CONNINFO", requires = "publication", conflicts_with = "follow")]
    relay: Option<String>,
    /// A publication to relay; may be repeated, or be several with commas between
    #[arg(long, value_name = "NAME", requires = "relay", value_delimiter = ',')]
    publication: Vec<String>,
}

pub fn init(arguments: InitArguments) -> Outcome {
    wakeline_node::init(&arguments.directory, arguments.wal_segsize)?;
    let directory = arguments.directory.display();
    note(format_args!("Initialised \"{directory}\". Next: wakeline start -D '{directory}'"));
    Ok(())
}

pub fn start(arguments: StartArguments) -> Outcome {
    let StartArguments { directory, port, mut overrides, follow, join, relay, publication } =
        arguments;
    overrides.extend(port.map(|port| ("port".to_owned(), port.to_string())));
    let follow = follow.as_deref().map(ConnInfo::parse).transpose().map_err(Failure::Usage)?;
    if let Some(upstream) = follow.as_ref().filter(|_| is_vacant(&directory)) {
        // Check the settings first, so that a typo is not found only after a wait and a backup.
        Config::load(&directory, &overrides)?;
        await_upstream(upstream)?;
    }
    let join = join.as_deref().map(ConnInfo::parse).transpose().map_err(Failure::Usage)?;
    relay.as_deref().map(ConnInfo::parse).transpose().map_err(Failure::Usage)?;
    let publications = publication.iter().map(|name| name.trim().to_owned()).collect();
    let relay = relay.map(|conninfo| Relay { conninfo, publications });
    let mut progress = Progress::new("copying the", false);
    let options = StartOptions {
        directory: directory.clone(),
        overrides: overrides.clone(),
        follow,
        join,
        relay,
    };
    let mut report = |done, total| progress.show("base backup", done, total);
    match wakeline_node::run(options, &mut report)? {
        Exit::Asked => Ok(()),
        Exit::ToRejoin => Err(start_again(&directory, &overrides).into()),
    }
}

/// Replaces this process with a new server, which keeps its process id. Returns only on failure.
fn start_again(directory: &Path, overrides: &[(String, String)]) -> wakeline_types::Error {
    use std::os::unix::process::CommandExt;
    let program = std::env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .or_else(|| std::env::args_os().next().map(Into::into))
        .unwrap_or_default();
    let mut command = std::process::Command::new(&program);
    command.arg("start").arg("-D").arg(directory);
    for (name, value) in overrides {
        command.arg("-c").arg(format!("{name}={value}"));
    }
    wakeline_types::Error::io("run", &program, &command.exec())
        .hint("Start the server again, and it will rejoin.")
}

fn is_vacant(directory: &Path) -> bool {
    match directory.read_dir() {
        Ok(mut entries) => entries.next().is_none(),
        Err(cause) => cause.kind() == std::io::ErrorKind::NotFound,
    }
}

/// Waits until the upstream answers at all. It may refuse this SQL session and still allow the backup.
fn await_upstream(upstream: &ConnInfo) -> Outcome {
    let mut upstream = upstream.clone().with_environment().map_err(Failure::Usage)?;
    if upstream.servers()?.len() > 1 && upstream.get("target_session_attrs").is_none() {
        // Of several servers, a standby follows the primary.
        upstream.set("target_session_attrs", "primary")?;
    }
    match connect_patiently(&upstream, UPSTREAM_TIMEOUT) {
        Err(error) if error.code.is_connection_error() => Err(error.into()),
        _ => Ok(()),
    }
}

fn parse_segment_mb(text: &str) -> Result<u32, &'static str> {
    let valid = |megabytes: &u32| megabytes.is_power_of_two() && *megabytes <= 1024;
    text.parse().ok().filter(valid).ok_or("give a power of two from 1 to 1024, without a unit")
}

pub fn parse_override(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as in wal_keep_size=1GB")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
