//! Where the lines go, and when they are safe enough there to be acknowledged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use wakeline_types::{Backoff, Lsn};

use super::endpoint::Endpoint;
use super::file::OutputFile;
use super::stdout::{LastLines, StandardOutput};
use super::stop::Stop;
use crate::failure::{Failure, Outcome, note};

/// The kernel does not announce that a reader has taken bytes, so it is asked at least this often.
const LONGEST_POLL: Duration = Duration::from_millis(250);
/// How long the reader has to take the last lines after a signal.
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(1);
/// A wait for the reader that lasts this long is explained.
const QUIET_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Output {
    File(Arc<OutputFile>),
    Standard(Arc<StandardOutput>),
    Endpoint(Arc<Endpoint>),
}

impl Output {
    pub fn file(&self) -> Option<&OutputFile> {
        match self {
            Output::File(file) => Some(file),
            Output::Standard(_) | Output::Endpoint(_) => None,
        }
    }

    /// Notes that every line up to `position` has been written and flushed.
    pub fn note_flushed(&self, position: Lsn) {
        if let Output::Standard(stdout) = self {
            stdout.note_flushed(position);
        }
    }

    /// Returns how much of what is `flushed` may be acknowledged. It blocks while a file is synced.
    /// A failure ends the process, because another sync could succeed without the lost pages.
    pub fn make_durable(&self, flushed: Lsn) -> Lsn {
        match self {
            Output::File(file) => {
                file.sync();
                flushed
            }
            Output::Endpoint(endpoint) => endpoint.delivered(),
            Output::Standard(stdout) => stdout.taken().unwrap_or_else(|cause| {
                let failure = Failure::system("sync standard output", cause);
                let status = failure.status();
                failure.report();
                std::process::exit(status.into())
            }),
        }
    }

    /// Waits until the reader has taken every line. After a signal it waits only briefly.
    pub async fn drain(&self, stop: &mut Stop) -> Outcome {
        if let Output::Endpoint(endpoint) = self
            && stop.unless_requested(endpoint.drain()).await.is_none()
            && timeout(GRACE_AFTER_SIGNAL, endpoint.drain()).await.is_err()
        {
            note("The last lines have not been accepted, so the next run posts them again.");
        }
        let Output::Standard(stdout) = self else { return Ok(()) };
        let mut backoff = Backoff::QUICK;
        let mut explain_at = Some(Instant::now() + QUIET_WAIT);
        let mut give_up_at = None;
        loop {
            let now = Instant::now();
            if stop.is_requested() {
                give_up_at.get_or_insert(now + GRACE_AFTER_SIGNAL);
            }
            match stdout.last_lines().map_err(Failure::output)? {
                LastLines::Taken => return Ok(()),
                // Ctrl-C stops the whole pipeline, so the reader's end is no surprise then.
                LastLines::Lost if stop.is_requested() => return Ok(()),
                LastLines::Lost => return Err(Failure::OutputClosed),
                LastLines::Unread => {}
            }
            if give_up_at.is_some_and(|deadline| now >= deadline) {
                note("The last lines have not been read, so the next run prints them again.");
                return Ok(());
            }
            if explain_at.take_if(|time| now >= *time).is_some() {
                note("Waiting for the last lines to be read, before acknowledging them.");
            }
            sleep(backoff.next_pause(LONGEST_POLL)).await;
        }
    }
}
