//! `wakeline stream`: reads a slot over gRPC, prints it, and stays connected across failovers.
//!
//! The main thread receives and writes, and may block on a slow reader. A worker thread keeps the
//! connection alive meanwhile. A position is acknowledged only after its line has been flushed, and
//! the server hears of it only once the file has been synced, the pipe has been read or the
//! endpoint has answered.

mod endpoint;
mod file;
mod outbox;
mod output;
mod printer;
mod stdout;
mod stop;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, ValueEnum};
use tokio::sync::watch;
use wakeline_client::{Cluster, Options, Token};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn, SqlState, Timestamp};

use self::endpoint::{Address, Endpoint};
use self::file::{OutputFile, Source};
use self::output::Output;
use self::printer::Printer;
use self::stdout::StandardOutput;
use self::stop::Stop;
use crate::failure::{Failure, Outcome};
use crate::moment;
use crate::runtime::block_on;
use crate::target::Target;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline stream -p 5434 --slot demo --create-slot
  wakeline stream -d 'host=localhost port=5434 dbname=shop' --slot audit --output changes.jsonl
  wakeline stream -d shop --slot copy --create-slot --snapshot -t orders -t 'sales.*'
  wakeline stream -d 'host=db1,db2 port=5433' --slot audit --resume 0/10004F8:1:0
  wakeline stream -p 5434 --slot demo --create-slot --endpos 0/0     (only makes the slot)
  wakeline stream -d shop --since '2 hours ago' -t orders
  wakeline stream -d shop --slot hooks --create-slot --post https://example.com/changes

A transaction is acknowledged once it is on disk or has been read from the pipe, and the next
run goes on from there. What a reader has taken and not dealt with is lost if it dies, so use
--output where no line may be lost. A lost connection is made again, to any of the hosts, so
it carries on across a failover. Ctrl-C stops it after a last acknowledgement."
)]
pub struct Arguments {
    /// The slot, which is the server's record of how far you have read
    #[arg(short = 'S', long, value_name = "NAME", required_unless_present = "since")]
    slot: Option<String>,
    /// With no slot, begin at this time in the server's history, such as '2 hours ago'
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    #[arg(conflicts_with_all = ["slot", "create_slot", "snapshot"])]
    since: Option<Timestamp>,
    /// Create the slot unless it exists. It gets what commits from then on
    #[arg(long)]
    create_slot: bool,
    /// Go on after the line whose "resume" field this is, or fail if that would skip anything
    #[arg(long, value_name = "TOKEN")]
    resume: Option<Token>,
    /// Stop after the last transaction that commits at or before this position
    #[arg(short = 'E', long, value_name = "LSN")]
    endpos: Option<Lsn>,
    /// Append to this file, and go on from its end: each line once, whatever crashes
    #[arg(short = 'o', long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Send the lines to this HTTP endpoint, in batches, and try each until it gets a 2xx
    #[arg(long, value_name = "URL", conflicts_with = "output")]
    post: Option<String>,
    /// A header for those requests, as 'NAME: VALUE'. May be repeated
    #[arg(long = "header", value_name = "HEADER", requires = "post")]
    headers: Vec<String>,
    /// Begin with the rows that the tables have now, unless there is a place to go on from
    #[arg(long)]
    snapshot: bool,
    /// Only this table: TABLE, SCHEMA.TABLE or SCHEMA.*. May be repeated
    #[arg(short = 't', long = "table", value_name = "NAME")]
    tables: Vec<String>,
    /// Print these too, separated by commas
    #[arg(long, value_name = "KINDS", value_delimiter = ',')]
    include: Vec<Extra>,
    /// Leave out what was replicated here from another server
    #[arg(long)]
    only_local: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Extra {
    Schema,
    Sequences,
    Messages,
}

pub fn run(arguments: Arguments) -> Outcome {
    let hosts = arguments.target.resolve("wakeline stream").map_err(Failure::Usage)?;
    let stop = Stop::on_signal()?;
    let options = Options {
        slot: arguments.slot.unwrap_or_default(),
        since: arguments.since,
        create_slot: arguments.create_slot,
        resume: arguments.resume,
        end: arguments.endpos,
        snapshot: arguments.snapshot,
        tables: arguments.tables,
        schema_changes: arguments.include.contains(&Extra::Schema),
        sequences: arguments.include.contains(&Extra::Sequences),
        messages: arguments.include.contains(&Extra::Messages),
        only_local: arguments.only_local,
        ..Options::default()
    };
    match (&arguments.output, &arguments.post) {
        (Some(path), _) => stream_to_file(path, hosts, options, stop),
        (None, Some(url)) => post(Address::parse(url, &arguments.headers)?, hosts, options, stop),
        (None, None) => stream_to_stdout(hosts, options, stop),
    }
}

fn post(address: Address, hosts: ConnInfo, options: Options, stop: Stop) -> Outcome {
    block_on(async {
        let endpoint = Endpoint::start(address, format!("{}/{}", hosts.database(), options.slot))?;
        let output = Output::Endpoint(Arc::new(endpoint));
        Printer::new(std::io::sink(), output).run(hosts, options, stop).await
    })
}

fn stream_to_file(path: &Path, hosts: ConnInfo, mut options: Options, stop: Stop) -> Outcome {
    let file = Arc::new(OutputFile::open(path)?);
    let mut printer = Printer::new(&*file, Output::File(file.clone()));
    if let Some(token) = file.token()? {
        options.resume = Some(token);
        if let Some(source) = file.source()? {
            continue_from(&source, path, hosts.database(), &mut options)?;
        }
    } else {
        // Until the file has a token, a later run could not tell that the slot had been moved.
        options.first_heartbeat = true;
        printer.source = Some(Source {
            // The first server says which cluster it is.
            cluster: 0,
            database: hosts.database().to_owned(),
            tables: options.tables.clone(),
            snapshot: options.snapshot,
        });
    }
    let outcome = block_on(printer.run(hosts, options, stop));
    if !printer.has_connected {
        return outcome;
    }
    // Dropping the printer flushes it. Whoever reads the file next must not find half a transaction.
    drop(printer);
    outcome.and(file.cut_to_last_token().map_err(Failure::from))
}

/// Holds the stream to the source that an existing file names in its first line.
fn continue_from(source: &Source, path: &Path, database: &str, options: &mut Options) -> Outcome {
    if let Some(mismatch) = source.mismatch(database, &options.tables, options.snapshot) {
        let message = format!("\"{}\" {mismatch}", path.display());
        let error = Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        return Err(error.hint("Name a new file.").into());
    }
    let hint = "Name a server of the cluster that the file came from, or a new file.";
    options.cluster = Some(Cluster { system_id: source.cluster, hint });
    options.allow_missing_tables = source.names_all_of(&options.tables);
    Ok(())
}

/// Ends as soon as the reader has gone, so that the slot is free for the next run even if there is
/// nothing more to write.
fn stream_to_stdout(hosts: ConnInfo, options: Options, stop: Stop) -> Outcome {
    let stdout = Arc::new(StandardOutput::open().map_err(Failure::output)?);
    let mut printer = Printer::new(&*stdout, Output::Standard(stdout.clone()));
    if stdout.has_reader() {
        let (hang_up, hung_up) = watch::channel(false);
        let watched = stdout.clone();
        let watch = move || hang_up.send_replace(watched.wait_for_hang_up().is_ok());
        let spawned = std::thread::Builder::new().spawn(watch);
        spawned.map_err(|cause| Failure::system("start a thread", cause))?;
        printer.hung_up = hung_up;
    }
    block_on(printer.run(hosts, options, stop))
}
