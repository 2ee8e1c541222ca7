//! Prints what the consumer delivers, and acknowledges it once it has been flushed.

use std::io::{self, BufWriter, Write};

use tokio::sync::watch;
use wakeline_client::changes::json::write_line;
use wakeline_client::{Batch, Connected, Consumer, Options, Step, is_transient};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn};

use super::file::Source;
use super::output::Output;
use super::stop::Stop;
use crate::failure::{Failure, Outcome, note};
use crate::moment;

const BUFFER_BYTES: usize = 64 << 10;

pub struct Printer<W: Write> {
    out: BufWriter<W>,
    output: Output,
    /// The first line of a new file, until it is written.
    pub source: Option<Source>,
    /// This becomes true when the reader of standard output has closed its end.
    pub hung_up: watch::Receiver<bool>,
    /// A server has accepted the stream at least once.
    pub has_connected: bool,
}

impl<W: Write> Printer<W> {
    /// `out` must write to `output`, unless that is an endpoint.
    pub fn new(out: W, output: Output) -> Self {
        Printer {
            out: BufWriter::with_capacity(BUFFER_BYTES, out),
            output,
            source: None,
            hung_up: watch::channel(false).1,
            has_connected: false,
        }
    }

    /// Prints until the end position, a signal, or an error that trying again cannot cure.
    pub async fn run(&mut self, hosts: ConnInfo, options: Options, mut stop: Stop) -> Outcome {
        let subject = match options.since {
            Some(time) => format!("the commits since {}", moment::show(time)),
            None => format!("slot \"{}\"", options.slot),
        };
        let output = self.output.clone();
        let mut consumer = Consumer::new(hosts, options)
            .with_durability(move |flushed| output.make_durable(flushed));
        let mut announced = None;
        loop {
            let is_connected = consumer.is_connected();
            let step = tokio::select! {
                biased;
                step = stop.unless_requested(consumer.next()) => step.unwrap_or(Ok(None))?,
                Ok(_) = self.hung_up.wait_for(|hung_up| *hung_up), if is_connected => {
                    return Err(Failure::OutputClosed);
                }
            };
            let error = match step {
                Some(Step::Batch(batch)) => {
                    if let Some(connected) = &batch.connected {
                        self.begin_connection(connected, &subject)?;
                        announced = None;
                    }
                    if self.print(&batch, &mut stop).await? {
                        consumer.acknowledge(batch.position);
                    }
                    continue;
                }
                Some(Step::Retrying(error)) => error,
                None if !is_connected => return Ok(()),
                None => {
                    self.output.drain(&mut stop).await?;
                    // Syncing first keeps a slow disk from being taken for a silent server.
                    self.output.make_durable(Lsn::ZERO);
                    match consumer.finish().await {
                        Err(error) if is_transient(&error) => error,
                        outcome => return Ok(outcome?),
                    }
                }
            };
            if stop.is_requested() {
                return Err(error.into());
            }
            // Each reason is announced once, and not at each attempt.
            if announced.replace(error.code) != Some(error.code) {
                note(format_args!("Waiting, and trying again: {error}"));
            }
        }
    }

    fn begin_connection(&mut self, connected: &Connected, subject: &str) -> Outcome {
        // The file is cut only now. Had the server refused its token, the lines after that token
        // could not have been fetched again.
        if let Some(file) = self.output.file().filter(|_| !self.has_connected) {
            file.cut_to_last_token()?;
        }
        self.has_connected = true;
        note(format_args!("Streaming {subject} from {}.", connected.address));
        if let Some(source) = self.source.take() {
            let source = Source { cluster: connected.system_id.unwrap_or_default(), ..source };
            self.write_and_flush(|out| write_line(out, &source))?;
            // After a power cut, this line shows that a file with a hole in it is ours.
            self.output.make_durable(Lsn::ZERO);
        }
        Ok(())
    }

    /// Returns false if a signal came while the batch waited for room.
    async fn print(&mut self, batch: &Batch, stop: &mut Stop) -> Outcome<bool> {
        for warning in &batch.warnings {
            note(format_args!("WARNING: {warning}"));
        }
        if let Output::Endpoint(endpoint) = &self.output {
            return Ok(stop.unless_requested(endpoint.send(batch)).await.transpose()?.is_some());
        }
        self.write_and_flush(|out| batch.events.iter().try_for_each(|it| write_line(out, it)))?;
        self.output.note_flushed(batch.position);
        Ok(true)
    }

    fn write_and_flush(
        &mut self,
        write: impl FnOnce(&mut BufWriter<W>) -> io::Result<()>,
    ) -> Outcome {
        let written = write(&mut self.out).and_then(|()| self.out.flush());
        written.map_err(|cause| match self.output.file() {
            Some(file) => Error::io("write to file", file.path(), &cause).into(),
            None => Failure::output(cause),
        })
    }
}
