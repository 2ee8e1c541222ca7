//! A deterministic simulator. It runs whole nodes, as `wakeline start` does, on a simulated disk,
//! network and clock, and checks what clients and consumers see. See `docs/reliability.md`.
//!
//! Invariants:
//! - A run is one real thread. Every simulated thread is a coroutine, and one seeded generator
//!   makes every choice, so a [`Scenario`] always has the same [`Outcome`].
//! - Code outside a node's process never holds the node's state while other threads run. A process
//!   that ends therefore closes all its files.
//!
//! No locks: state is in cells, which are never borrowed while another thread runs.

mod archive;
mod chance;
mod clients;
mod cluster;
mod consumer;
mod conversion;
mod disk;
mod drills;
mod failover;
mod faults;
mod group;
mod history;
mod machine;
mod network;
mod numbers;
mod operator;
mod restore;
mod run;
mod scheduler;
mod settle;
mod slots;
mod subscription;
mod sweep;
mod tables;
#[cfg(test)]
mod tests;

pub use disk::{Mishap, Unsynced};
pub use drills::Drill;
pub use run::{Outcome, Scenario, run, run_all};
pub use scheduler::trace;
pub use sweep::{Operation, Strike, sweep};
