//! The PostgreSQL protocol: start-up, queries and replication commands. Each connection brings a
//! thread, but those that are busy committing share a few of them.
//!
//! ```text
//! pool (who runs it) -> client (the command loop) -> wakeline-sql
//!                         |-> replication -> wakeline-walsender, wakeline-backup
//!                         `-> port (bytes and messages)
//! ```
//!
//! Invariants:
//! - Memory is allocated for the bytes that have arrived, never for a length that the client
//!   claims. A client that stops reading blocks its statement instead of filling a queue.
//! - A connection can be terminated wherever it waits.
//! - Only whole messages are queued, so an error can be reported at any point.
//! - A connection's locks and slots are free before its client sees it end.
//! - Nothing is sent, and no statement runs, while a connection's commit is pending.
//!
//! Its only locks are the pool's, and no statement runs under them.

mod authenticate;
mod client;
mod copy;
mod extended;
mod frontend;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod idle;
mod log;
mod pool;
mod port;
mod replication;
mod results;
mod startup;

pub use frontend::{Arrival, Frontend, refuse, refuse_unheard};
pub use pool::Pool;
