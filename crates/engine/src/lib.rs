//! The database itself: transactions, locks, commit, replay, checkpoints and recovery.
//!
//! A client has a [`Connection`] and runs [`Transaction`]s on it, on its own thread. Four threads
//! belong to the [`Engine`]: the flusher, the checkpointer, the keeper of slots and conflicts, and
//! on a standby the replayer.
//!
//! Invariants:
//! - Commit numbers ascend in log order, and commits become visible in that order on every node.
//! - Commit, recovery and replay change shared state through one function, `Engine::apply`.
//! - Each spell as a primary is a [`Term`](role_change::Term). Nothing is appended for an earlier one.
//! - A transaction keeps its locks until its commit is visible.
//! - Nothing is removed past the logged horizon, nor past a snapshot or slot of this node.
//! - If the log or the store cannot be written, the process stops; recovery mends the rest.
//!
//! Lock order: `changing_role`, `checkpointing`, the slots' `saving`, `proposing`, the sequences,
//! the journal, the parked transactions, the release, the waiting commits, a row's stripe, the lock
//! table; then the locks of the crates below. No thread waits for another while it
//! holds any of these but the first three.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod admission;
mod advisory;
mod archiving;
mod backends;
mod check;
mod checkpoint;
mod commit;
mod connection;
pub mod control;
mod cursor;
mod ddl;
mod engine;
mod held;
mod holdback;
mod horizon;
mod indexes;
pub mod inspect;
mod journal;
mod keeper;
mod lifecycle;
mod locks;
mod logging;
mod offline;
mod prepared;
mod release;
mod replay;
mod retention;
mod role_change;
mod roster;
mod row_locks;
mod row_origin;
mod rows;
mod sequences;
mod slot_creation;
mod slot_log;
mod slot_snapshot;
mod slot_use;
mod snapshots;
mod staged;
mod target;
#[allow(clippy::disallowed_methods)]
pub mod testing;
#[cfg(test)]
mod tests;
mod transaction;
mod waiting;

pub use admission::Account;
pub use advisory::{AdvisoryKey, AdvisoryLock, AdvisoryLocks, AdvisoryScope};
pub use archiving::{ArchiverStatistics, Tally};
pub use backends::{Backends, Registered};
pub use check::{Expectations, check};
pub use checkpoint::BackupStart;
pub use connection::Connection;
pub use cursor::{Cursor, KeyFilter, RowId};
pub use ddl::undefined_schema;
pub use engine::{Engine, Role};
pub use horizon::Feedback;
pub use indexes::Upsert;
pub use journal::OriginProgress;
pub use lifecycle::Opening;
pub use locks::LockMode;
pub use logging::{CHUNK_BYTES, OpenTransaction};
pub use offline::Offline;
pub use prepared::PreparedTransaction;
pub use release::Guard;
pub use replay::PauseState;
pub use role_change::{Promotion, Recovered};
pub use roster::RosterRecord;
pub use rows::{MAX_ROW_BYTES, RowWait, describe_row};
pub use sequences::SequenceState;
pub use slot_creation::{NewSlot, SlotView};
pub use slot_snapshot::{SlotSnapshot, StoredRows};
pub use slot_use::{Lease, SlotAction, SlotCommand, SlotUse, Upstream, is_unreachable};
pub use snapshots::ExportedSnapshot;
pub use target::NeededLog;
pub use transaction::{Savepoint, StatementView, Transaction, TransactionOptions};
pub use wakeline_catalog::SUPERUSER;
pub use wakeline_store::Direction;
