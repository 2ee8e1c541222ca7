//! `wakeline stream`: reads a slot over gRPC, prints it, and stays connected across failovers.
//!
//! The main thread receives and writes, and may block on a slow reader. A worker thread keeps the
//! connection alive meanwhile. A position is acknowledged only after its line has been flushed,
//! and then only once [`Output::secure`] allows it: a file is synced, and a pipe has been read.

mod call;
mod file;
mod json;
mod output;
mod printer;
mod stdout;
mod token;

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use tokio::sync::watch;
use tokio::time::sleep;
use wakeline_auth::hosts::{self, Standing, address};
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::{ChangesResponse, CreateSlotRequest, StartChanges};
use wakeline_settings::ConnInfo;
use wakeline_types::{Backoff, Error, Lsn, Result, SqlState};

use self::call::Call;
use self::file::{OutputFile, Source};
use self::output::Output;
use self::printer::{Beginning, Lines, Printer};
use self::stdout::StandardOutput;
use self::token::Token;
use crate::failure::{Failure, Outcome, note};
use crate::peer::{self, Peer};
use crate::signals;
use crate::target::Target;

const APPLICATION_NAME: &str = "wakeline stream";
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long after a signal the process ends regardless, as it must if nobody reads its output.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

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

A transaction is acknowledged once it is on disk or has been read from the pipe, and the next
run goes on from there. What a reader has taken and not dealt with is lost if it dies, so use
--output where no line may be lost. A lost connection is made again, to any of the hosts, so
it carries on across a failover. Ctrl-C stops it after a last acknowledgement."
)]
pub struct Arguments {
    /// The slot, which is the server's record of how far you have read
    #[arg(short = 'S', long, value_name = "NAME")]
    slot: String,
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
    let hosts = arguments.target.resolve(APPLICATION_NAME).map_err(Failure::Usage)?;
    let (stop, stopping) = watch::channel(false);
    signals::on_stop(&[], move || {
        stop.send_replace(true);
        std::thread::sleep(STOP_TIMEOUT);
        std::process::exit(Failure::Interrupted.status().into());
    })?;
    let Some(path) = &arguments.output else {
        return print(arguments, hosts, Stop(stopping));
    };
    let file = Arc::new(OutputFile::open(path)?);
    let token = file.token()?;
    let source = file.source()?.filter(|_| token.is_some());
    let objection =
        |source: &Source| source.objection(hosts.database(), &arguments.tables, arguments.snapshot);
    if let Some(objection) = source.as_ref().and_then(objection) {
        let message = format!("\"{}\" {objection}", path.display());
        let error = Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        return Err(error.hint("Name a new file.").into());
    }
    let is_new_file = token.is_none();
    let arguments = Arguments { resume: token.or(arguments.resume), ..arguments };
    let mut consumer = Consumer {
        is_new_file,
        ..Consumer::new(arguments, hosts, &*file, Output::File(file.clone()))
    };
    if let Some(source) = source {
        consumer.system_id = Some(source.cluster);
        consumer.start.allow_missing_tables = source.names_all_of(&consumer.start.tables);
    }
    let outcome = peer::block_on(consumer.run(Stop(stopping)));
    if consumer.last_server.is_none() {
        return outcome;
    }
    drop(consumer);
    // Whoever reads the file next should not find half a transaction.
    outcome.and(file.settle().map_err(Failure::from))
}

/// Streams to standard output. It ends as soon as the reader has gone, so that the slot is free for
/// the next run even if there is nothing more to write.
fn print(arguments: Arguments, hosts: ConnInfo, stop: Stop) -> Outcome {
    let stdout = Arc::new(StandardOutput::open().map_err(Failure::output)?);
    let output = Output::Standard(stdout.clone());
    let mut consumer = Consumer::new(arguments, hosts, &*stdout, output);
    if stdout.has_reader() {
        let (hang_up, hung_up) = watch::channel(false);
        let watched = stdout.clone();
        let watch = move || hang_up.send_replace(watched.wait_for_hang_up().is_ok());
        let spawned = std::thread::Builder::new().spawn(watch);
        spawned.map_err(|cause| Failure::system("start a thread", cause))?;
        consumer.hung_up = hung_up;
    }
    peer::block_on(consumer.run(stop))
}

struct Stop(watch::Receiver<bool>);

impl Stop {
    /// Runs `work`, unless a signal has come or comes first.
    async fn unless_requested<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.0.wait_for(|requested| *requested) => None,
            result = work => Some(result),
        }
    }

    fn is_requested(&self) -> bool {
        *self.0.borrow()
    }
}

struct Consumer<W: Write> {
    hosts: ConnInfo,
    /// The one that it streamed from last.
    last_server: Option<ConnInfo>,
    /// The cluster of the first stream. A token means nothing in another.
    system_id: Option<u64>,
    /// What every call starts with, apart from who calls and from where.
    start: StartChanges,
    /// Only until the slot is known to exist. Making it again later would hide a gap.
    must_create_slot: bool,
    output: Output,
    /// This becomes true when the reader of standard output has closed its end.
    hung_up: watch::Receiver<bool>,
    /// Until its first line is written.
    is_new_file: bool,
    printer: Printer<BufWriter<W>>,
}

impl<W: Write> Consumer<W> {
    fn new(arguments: Arguments, hosts: ConnInfo, out: W, output: Output) -> Self {
        let Arguments { slot, tables, snapshot, only_local, include, resume, .. } = arguments;
        let out = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, out);
        Consumer {
            start: StartChanges {
                database: hosts.database().to_owned(),
                slot,
                tables,
                snapshot,
                only_local,
                schema_changes: include.contains(&Extra::Schema),
                sequences: include.contains(&Extra::Sequences),
                messages: include.contains(&Extra::Messages),
                ..StartChanges::default()
            },
            hosts,
            last_server: None,
            system_id: None,
            must_create_slot: arguments.create_slot && resume.is_none(),
            output,
            hung_up: watch::channel(false).1,
            is_new_file: false,
            printer: Printer::new(
                Lines { out, file: arguments.output },
                Beginning { token: resume, snapshot },
                arguments.endpos,
            ),
        }
    }

    async fn run(&mut self, mut stop: Stop) -> Outcome {
        let mut backoff = Backoff::QUICK;
        let mut announced = None;
        loop {
            let error = match stop.unless_requested(self.open()).await {
                None => return Ok(()),
                Some(Err(error)) => error,
                Some(Ok(call)) => {
                    backoff.reset();
                    announced = None;
                    match self.follow(call, &mut stop).await {
                        Err(Failure::Error(error)) => error,
                        outcome => return outcome,
                    }
                }
            };
            if !may_pass(&error) || stop.is_requested() {
                return Err(error.into());
            }
            // Once for each reason, not for each attempt.
            if announced.replace(error.code) != Some(error.code) {
                note(format_args!("Waiting, and trying again: {error}"));
            }
            stop.unless_requested(sleep(backoff.next_pause(LONGEST_PAUSE))).await;
        }
    }

    /// Tries each server once.
    async fn open(&mut self) -> Result<(Call, ChangesResponse)> {
        let (hosts, mut failures) = (self.hosts.clone(), Vec::new());
        let mut attempts = hosts::attempts(&hosts)?;
        // The server that has just failed is the likeliest to keep us waiting.
        attempts.sort_by_key(|(server, wanted)| {
            (*wanted == "any", Some(server) == self.last_server.as_ref())
        });
        for (server, wanted) in attempts {
            match self.open_at(server, wanted).await {
                Err(error) if may_pass(&error) => failures.push(error),
                outcome => return outcome,
            }
        }
        Err(hosts::none_would_do(failures))
    }

    /// Returns when the server has accepted the stream, which it shows by a first response.
    async fn open_at(&mut self, server: ConnInfo, wanted: &str) -> Result<(Call, ChangesResponse)> {
        let peer = Peer::connect(server.clone()).await?;
        let standing = Standing { standby: !peer.identity.primary, read_only: false };
        hosts::require(&server, standing, wanted)?;
        let system_id = peer.identity.lineage.as_ref().map(|lineage| lineage.system_id);
        if self.system_id.is_some() && self.system_id != system_id {
            let message = format!("{} belongs to another cluster", address(&server));
            let hint = match self.last_server {
                Some(_) => "Name only a primary and its standbys.",
                None => "Name a server of the cluster that the file came from, or a new file.",
            };
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint));
        }
        let client = peer.client();
        if self.must_create_slot {
            let StartChanges { database, slot, tables, .. } = self.start.clone();
            let mut service = ChangesClient::new(peer.channel.clone());
            let created = service.create_slot(CreateSlotRequest {
                client: client.clone(),
                database,
                slot,
                tables,
            });
            match peer.call(created).await {
                Err(error) if error.code != SqlState::DUPLICATE_OBJECT => return Err(error),
                _ => self.must_create_slot = false,
            }
        }
        let resume = self.printer.resume().map(|token| token.0);
        let start = StartChanges { client, resume, ..self.start.clone() };
        let mut call = Call::open(peer, start, self.output.clone()).await?;
        let first = call.next().await?;
        // Not sooner: if the server refuses the token, what follows it cannot be fetched again.
        if let (Some(file), None) = (self.output.file(), &self.last_server) {
            file.settle()?;
        }
        note(format_args!("Streaming slot \"{}\" from {}.", self.start.slot, address(&server)));
        // The names have proved to be spelled right, and one may be dropped later.
        self.start.allow_missing_tables = true;
        (self.last_server, self.system_id) = (Some(server), system_id);
        Ok((call, first))
    }

    /// Prints until the end position or a signal.
    async fn follow(&mut self, opened: (Call, ChangesResponse), stop: &mut Stop) -> Outcome {
        let (mut call, mut response) = opened;
        if std::mem::take(&mut self.is_new_file) {
            self.printer.introduce(&Source {
                cluster: self.system_id.unwrap_or_default(),
                database: self.start.database.clone(),
                tables: self.start.tables.clone(),
                snapshot: self.start.snapshot,
            })?;
            // It is by this line that a file with a hole in it is known for ours.
            self.output.secure(Lsn::ZERO);
        }
        loop {
            let progress = self.printer.print(response.events)?;
            self.output.note_flushed(progress.written);
            call.report(&progress);
            if progress.finished {
                break;
            }
            response = tokio::select! {
                biased;
                next = stop.unless_requested(call.next()) => match next {
                    Some(next) => next?,
                    None => break,
                },
                Ok(_) = self.hung_up.wait_for(|hung_up| *hung_up) => {
                    return Err(Failure::OutputClosed);
                }
            };
        }
        self.output.drain(stop).await?;
        // Here, so that a slow disk is not taken for a server that does not confirm.
        self.output.secure(Lsn::ZERO);
        Ok(call.finish().await?)
    }
}

/// Whether trying again can help. After a recovery conflict it at least gets the lasting reason.
fn may_pass(error: &Error) -> bool {
    use wakeline_types::RetryClass::{Conflict, InUse, Overloaded, Rejected, Unavailable};
    matches!(error.code.retry_class(), Unavailable | Rejected | Overloaded | InUse | Conflict)
}
