//! `wakeline stream`: reads a slot over gRPC, prints it, and stays connected across failovers.
//!
//! The main thread receives and writes, and may block on a slow reader. A worker thread keeps the
//! connection alive meanwhile. A position reaches the server only through `written`, which is set
//! only after a flush: that is the whole of "acknowledged means written".

mod json;
mod printer;
mod token;

use std::io::{self, BufWriter, StdoutLock};
use std::time::Duration;

use clap::Args;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::changes_request::Request;
use wakeline_proto::{self as proto, ChangesRequest, ChangesResponse, from_status};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn, Result, SqlState};

use self::printer::Printer;
use self::token::Token;
use crate::backoff::Backoff;
use crate::failure::{Failure, Outcome, is_connection_error, note};
use crate::hosts::{self, Standing, address};
use crate::peer::{self, Peer};
use crate::signals;
use crate::target::Target;

const APPLICATION_NAME: &str = "wakeline stream";
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The position is repeated this often, so that a slow reader is not taken for a dead one.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// How long the server has to confirm the last acknowledgement.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(4);
/// How long after a signal the process ends regardless, as it must if nobody reads its output.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline stream -p 5434 --slot demo --create-slot
  wakeline stream -d 'host=localhost port=5434 dbname=shop' --slot audit >> changes.jsonl
  wakeline stream -d 'host=db1,db2 port=5433' --slot audit --resume 0/10004F8:1:0
  wakeline stream -p 5434 --slot demo --create-slot --endpos 0/0     (only makes the slot)

A transaction is acknowledged once it has been written out, and the next run goes on from
there. A lost connection is made again, to any of the hosts, so it carries on across a
failover. Ctrl-C stops it after a last acknowledgement."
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
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

pub fn run(arguments: Arguments) -> Outcome {
    let hosts = arguments.target.resolve(APPLICATION_NAME).map_err(Failure::Usage)?;
    let (stop, stopping) = watch::channel(false);
    signals::on_stop(&[], move || {
        stop.send_replace(true);
        std::thread::sleep(STOP_TIMEOUT);
        std::process::exit(Failure::Interrupted.status().into());
    })?;
    let output = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout().lock());
    let mut consumer = Consumer {
        hosts,
        last_server: None,
        system_id: None,
        slot: arguments.slot,
        must_create_slot: arguments.create_slot && arguments.resume.is_none(),
        printer: Printer::new(output, arguments.resume, arguments.endpos),
    };
    peer::block_on(consumer.run(Stop(stopping)))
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

struct Consumer {
    hosts: ConnInfo,
    /// The one that it streamed from last.
    last_server: Option<ConnInfo>,
    /// The cluster of the first stream. A token means nothing in another.
    system_id: Option<u64>,
    slot: String,
    /// Only until the slot is known to exist. Making it again later would hide a gap.
    must_create_slot: bool,
    printer: Printer<BufWriter<StdoutLock<'static>>>,
}

impl Consumer {
    async fn run(&mut self, mut stop: Stop) -> Outcome {
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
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
            stop.unless_requested(sleep(backoff.next_pause())).await;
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
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Name only a primary and its standbys."));
        }
        let mut service = ChangesClient::new(peer.channel.clone())
            .max_decoding_message_size(proto::MAX_RESPONSE_BYTES);
        let (client, database, slot) =
            (peer.client(), server.database().to_owned(), self.slot.clone());
        if self.must_create_slot {
            let (client, database, slot) = (client.clone(), database.clone(), slot.clone());
            let created = service.create_slot(proto::CreateSlotRequest { client, database, slot });
            match peer.call(created).await {
                Err(error) if error.code != SqlState::DUPLICATE_OBJECT => return Err(error),
                _ => self.must_create_slot = false,
            }
        }
        let resume = self.printer.resume().map(|token| token.0);
        let start = proto::StartChanges { client, database, slot, start: 0, resume };
        let (written, positions) = watch::channel(Lsn::ZERO);
        let (requests, outgoing) = mpsc::channel(1);
        tokio::spawn(send_requests(start, positions, requests));
        let responses = peer.call(service.stream_changes(ReceiverStream::new(outgoing))).await?;
        let mut call = Call { peer, written, responses };
        let first = call.next().await?;
        note(format_args!("Streaming slot \"{}\" from {}.", self.slot, address(&server)));
        (self.last_server, self.system_id) = (Some(server), system_id);
        Ok((call, first))
    }

    /// Prints until the end position or a signal.
    async fn follow(&mut self, opened: (Call, ChangesResponse), stop: &mut Stop) -> Outcome {
        let (mut call, mut response) = opened;
        loop {
            let progress = self.printer.print(response.events)?;
            if progress.reply_requested || progress.written > *call.written.borrow() {
                call.written.send_replace(progress.written);
            }
            if progress.finished {
                break;
            }
            match stop.unless_requested(call.next()).await {
                Some(next) => response = next?,
                None => break,
            }
        }
        Ok(call.finish().await?)
    }
}

/// One connection's stream.
struct Call {
    peer: Peer,
    written: watch::Sender<Lsn>,
    responses: Streaming<ChangesResponse>,
}

impl Call {
    async fn next(&mut self) -> Result<ChangesResponse> {
        let ended = || Error::new(SqlState::CONNECTION_FAILURE, "the server ended the stream");
        self.peer.while_alive(self.responses.message()).await?.ok_or_else(ended)
    }

    /// Closes our side, and waits until the server has applied the last acknowledgement.
    async fn finish(self) -> Result<()> {
        let Call { written, mut responses, peer: _peer } = self;
        drop(written);
        let drained = async {
            while responses.message().await.map_err(from_status)?.is_some() {}
            Ok(())
        };
        timeout(FAREWELL_TIMEOUT, drained).await.unwrap_or_else(|_| {
            let message = "the server did not confirm the last acknowledgement";
            Err(Error::new(SqlState::CONNECTION_FAILURE, message)
                .detail("The next run may repeat the last transactions."))
        })
    }
}

/// Sends the start, and then the newest written position whenever it is set, until either side
/// closes. Positions that come faster than the network takes them are merged.
async fn send_requests(
    start: proto::StartChanges,
    mut written: watch::Receiver<Lsn>,
    requests: mpsc::Sender<ChangesRequest>,
) {
    let mut request = Request::Start(start);
    while requests.send(ChangesRequest { request: Some(request) }).await.is_ok() {
        // A position that has not been seen is still delivered after its sender has gone.
        if let Ok(Err(_closed)) = timeout(REPORT_INTERVAL, written.changed()).await {
            return;
        }
        request = Request::Acknowledge(written.borrow_and_update().0);
    }
}

/// Whether trying again can help. After a recovery conflict it at least gets the lasting reason.
fn may_pass(error: &Error) -> bool {
    is_connection_error(error)
        || matches!(
            error.code,
            SqlState::OBJECT_IN_USE
                | SqlState::TOO_MANY_CONNECTIONS
                | SqlState::SERIALIZATION_FAILURE
        )
}
