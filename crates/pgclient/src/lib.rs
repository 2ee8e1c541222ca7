//! A blocking client of the PostgreSQL protocol, for the command line and for subscriptions.
//!
//! A [`Connection`] logs in, and runs simple queries, `COPY TO STDOUT` and replication streams. Its
//! socket never blocks. Every wait goes through a [`Caller`], which lets a server interrupt it.
//!
//! Invariants:
//! - Nothing that a server sends causes a panic.
//! - Memory grows with the bytes that arrive, and never with the length that a header claims.
//!
//! Lock order: the lock of a [`WriteHalf`] is a leaf, held only for calls that do not block.

mod caller;
mod cancel;
mod connection;
mod fields;
mod query;
mod replication;
mod reply;
mod socket;

pub use caller::{Blocking, Caller, Wait};
pub use cancel::Canceller;
pub use connection::Connection;
pub use fields::{Fields, malformed, text};
pub use query::{Row, first_value};
pub use replication::{StatusUpdate, StreamMessage};
pub use reply::{Column, Reply, TransactionStatus};
pub use socket::{WriteHalf, connection_lost};
