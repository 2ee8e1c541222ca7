//! Logical decoding: from the log to row changes, in commit order.
//!
//! A [`Decoder`] reads a slot and gives [`Event`]s to a [`Consumer`]. A [`Plugin`] turns events
//! into the messages of one output format. The log holds whole transactions, and a commit leads
//! to its chunks, so nothing is buffered, reordered or spilled.
//!
//! The code that turns records into events reads through two traits, [`LogSource`] and
//! [`CatalogAt`]. Only the code that handles slots uses the engine.
//!
//! Invariants:
//! - A transaction is sent if its commit, or for two-phase decoding its prepare, ends after the
//!   start position. It has the same changes whether it is streamed or sent whole.
//! - Rows are read with the catalog of the previous commit and their transaction's earlier DDL.
//! - Acknowledging [`Decoder::position`] skips nothing, and no acknowledgement goes past it.
//!
//! No locks of its own.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod buffer;
mod decoder;
pub mod definitions;
mod event;
mod foreign_positions;
mod forks;
mod functions;
mod options;
mod per_table;
mod pgoutput;
mod plugin;
mod progress;
mod records;
mod shapes;
mod source;
mod streams;
mod test_decoding;
#[cfg(test)]
mod tests;
mod wal2json;

pub use decoder::{Decoder, SLACK_BYTES};
pub use event::{Consumer, Context, Edition, Event, Interests, RowChange, Transaction, TwoPhase};
pub use forks::lost_branch;
pub use functions::{
    AWAITING_STANDBYS, ChangeRequest, advance_slot, copy_logical_slot, create_slot, read_changes,
};
pub use options::PluginOptions;
pub use plugin::{Encoding, NATIVE_PLUGIN, Output, Plugin, open_plugin};
pub use source::{CatalogAt, LogSource};
