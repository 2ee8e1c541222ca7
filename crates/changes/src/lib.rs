//! A committed change as a Rust value, and its one JSON form.
//!
//! `wakeline stream` prints these, and a node that rejoins saves its lost transactions as these.
//! The JSON is what [`serde::Serialize`] gives with `serde_json`. `docs/stream-command.md` describes it.
//!
//! Invariants:
//! - Fields and columns keep their order, and numbers keep every digit.
//! - A change is written piece by piece, so a large row is never copied.
//!
//! No locks.

mod change;
pub mod json;
mod table;
mod value;

pub use change::{Change, Message, Origin, RowChange, SchemaChange, Transaction};
pub use table::{Column, Table, TableName};
pub use value::Value;
