//! The timer for `transaction_timeout`.
//!
//! As in PostgreSQL, it starts when a transaction opens or when the setting is turned on within
//! one. Turning the setting off stops it. Any other change takes effect in the next transaction.

use std::time::{Duration, Instant};

use wakeline_types::Backend;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransactionTimer {
    /// No transaction is open, or the open one has begun to commit.
    #[default]
    Stopped,
    /// A transaction is open, and has no limit.
    Unlimited,
    Running,
}

impl TransactionTimer {
    pub fn start(&mut self, backend: &Backend, timeout: Option<Duration>) {
        self.stop(backend);
        *self = TransactionTimer::Unlimited;
        self.follow(backend, timeout);
    }

    /// Starts or stops the timer if the setting has been turned on or off.
    pub fn follow(&mut self, backend: &Backend, timeout: Option<Duration>) {
        match (*self, timeout) {
            (TransactionTimer::Unlimited, Some(timeout)) => {
                backend.set_transaction_deadline(Some(Instant::now() + timeout));
                *self = TransactionTimer::Running;
            }
            (TransactionTimer::Running, None) => {
                backend.set_transaction_deadline(None);
                *self = TransactionTimer::Unlimited;
            }
            _ => {}
        }
    }

    pub fn stop(&mut self, backend: &Backend) {
        if std::mem::take(self) == TransactionTimer::Running {
            backend.set_transaction_deadline(None);
        }
    }
}
