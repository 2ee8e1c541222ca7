//! Turns SIGINT and SIGTERM into a request to stop after a last acknowledgement.

use std::time::Duration;

use tokio::sync::watch;

use crate::failure::{Failure, Outcome};
use crate::signals;

/// How long after a signal the process ends regardless, as it must if nobody reads its output.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Stop(watch::Receiver<bool>);

impl Stop {
    pub fn on_signal() -> Outcome<Stop> {
        let (request, requested) = watch::channel(false);
        signals::on_stop(&[], move || {
            request.send_replace(true);
            std::thread::sleep(STOP_TIMEOUT);
            std::process::exit(Failure::Interrupted.status().into());
        })?;
        Ok(Stop(requested))
    }

    /// Runs `work`, unless a signal has come or comes first.
    pub async fn unless_requested<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.0.wait_for(|requested| *requested) => None,
            result = work => Some(result),
        }
    }

    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }
}
