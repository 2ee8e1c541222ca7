//! A whole server: its data directory, its one port, and the order in which its parts start and stop.
//!
//! Invariants:
//! - One process at a time holds a data directory.
//! - A directory is empty, marked unfinished, or whole. Nothing else in it is ever deleted.
//! - No client can make a shutdown wait for longer than a few seconds.
//!
//! No locks of its own.

mod directory;
mod listener;
mod logging;
mod node;
mod signals;

pub use node::{StartOptions, init, run};
