//! A deterministic simulator. It runs whole nodes, as `wakeline start` does, on a disk, a network and
//! a clock of its own, and checks what clients and consumers see. `docs/reliability.md` says how.
//!
//! Invariants:
//! - A run is one real thread. Every simulated thread is a coroutine, and one seeded generator makes
//!   every choice, so a [`Scenario`] always has the same [`Outcome`].
//! - Nothing outside a node's process holds a part of it while other threads run, so the end of a
//!   process closes all its files.
//!
//! No locks: state is in cells, which are never borrowed while another thread runs.

mod chance;
mod clients;
mod cluster;
mod consumer;
mod disk;
mod failover;
mod faults;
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
pub use run::{Outcome, Scenario, run, run_all};
pub use scheduler::trace;
pub use sweep::{Operation, Strike, sweep};
