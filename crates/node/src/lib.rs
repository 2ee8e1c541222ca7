//! A whole server: its data directory, its one port, and the order in which its parts start and stop.
//!
//! Invariants:
//! - One process at a time holds a data directory.
//! - A directory is empty, marked unfinished, or whole. Nothing else in it is ever deleted.
//! - A promise is on disk, and the receiver obeys it, before the candidate hears of it.
//! - No client can make a shutdown wait for longer than a few seconds.
//! - The node is a primary, a standby or fenced, and only the `controller` changes that.

mod archiving;
mod check;
mod controller;
mod directory;
mod faults;
mod follow;
mod group;
mod identity;
mod join;
mod listener;
mod logging;
mod node;
mod opening;
mod peers;
mod process;
mod recovery_end;
mod rejoin;
mod reload;
mod shutdown;
mod signals;
mod supervisor;

pub use check::check;
pub use directory::backup::{BackupUse, base_backup, restore};
pub use process::{Exit, StartOptions, init, run, run_hosted};
pub use signals::{Request, Signals};
pub use wakeline_subscriber::Relay;
