//! A whole server: its data directory, its one port, and the order in which its parts start and stop.
//!
//! Invariants:
//! - One process at a time holds a data directory.
//! - A directory is empty, marked unfinished, or whole. Nothing else in it is ever deleted.
//! - A promise is on disk, and the receiver obeys it, before the candidate hears of it.
//! - No client can make a shutdown wait for longer than a few seconds.
//!
//! Lock order: the node's `role`, which is held through a change of role, then its receiver.

mod archiving;
mod canvass;
mod check;
mod directory;
mod faults;
mod follow;
mod identity;
mod listener;
mod logging;
mod node;
mod opening;
mod peers;
mod promotion;
mod rejoin;
mod roles;
mod shutdown;
mod signals;
mod supervisor;
mod switchover;

pub use check::check;
pub use directory::backup::{BackupUse, base_backup};
pub use node::{Exit, StartOptions, init, run, run_hosted};
pub use signals::{Request, Signals};
pub use wakeline_subscriber::Relay;
