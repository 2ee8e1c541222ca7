//! Reads a Wakeline slot from Rust, and carries on across broken connections and failovers.
//!
//! Make a [`Consumer`], and call [`Consumer::next`] in a loop on a tokio runtime. Deal with each
//! [`Batch`], and then [acknowledge](Consumer::acknowledge) it. `examples/print_changes.rs` is a
//! whole program, and `wakeline stream` is built on this crate.
//!
//! Invariants:
//! - One consumer returns each change once, even if a connection breaks within a transaction.
//! - It fails with 55000 rather than skip a change.
//! - The slot moves only to positions that the program has acknowledged.
//!
//! No locks.

mod batch;
mod call;
mod consumer;
mod convert;
mod options;
pub mod peer;
mod token;
mod tracker;

pub use batch::{Batch, Connected, Event};
pub use consumer::{Consumer, Step, is_transient};
pub use options::{Cluster, Options};
pub use token::Token;
pub use wakeline_changes::{self as changes, Change};
pub use wakeline_settings::ConnInfo;
pub use wakeline_types::{Error, Lsn, Result, SqlState};
