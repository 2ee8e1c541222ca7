//! The database itself: transactions, locks, commit, replay, checkpoints and recovery.
//!
//! A client has a [`Connection`] and runs [`Transaction`]s on it, on its own thread. The state that
//! threads share is divided among owners, which the [`Engine`] builds and hands out. An owner knows
//! only those above it in this table, and never the engine.
//!
//! | Owner                  | Owns                                                   | Its rule, with no I/O |
//! |------------------------|--------------------------------------------------------|-----------------------|
//! | [`RoleState`]          | Whether the node may append                            |                       |
//! | [`LogPositions`]       | The replayed, visible, released and redo positions     | `feedback::Release`   |
//! | [`Log`]                | The WAL insert lock, and what the log adds up to       | `LogState`            |
//! | [`Commits`]            | The commits that are waiting, and group commit         | `CommitQueue`         |
//! | [`TransactionManager`] | Locks, sequences and prepared transactions             |                       |
//! | [`RosterKeeper`]       | The list of peers in the log                           | `peers::Roster`       |
//! | [`SyncRep`]            | Which standbys are synchronous                         | `feedback::Quorum`    |
//! | [`HistoryKeeper`]      | How much history is kept, and what the archive holds   | `history::Index`      |
//! | [`HorizonPlanner`]     | Horizons, feedback and reservations                    | `feedback::Ledger`    |
//! | [`Archiving`]          | How far `archive_command` has got                      |                       |
//! | [`Retention`]          | Which log is kept                                      | `slots::LogExtent`    |
//! | [`Checkpointer`]       | Checkpoints and clean-up                               | `CheckpointPolicy`    |
//! | [`ReplayControl`]      | Pauses, and the recovery target                        | `Target`              |
//! | `SlotKeeper`           | Saving slots, and recovery conflicts                   | `conflict::Resolver`  |
//!
//! Four threads belong to the engine: the flusher, the checkpointer, the slot keeper, and on a
//! standby the replayer.
//!
//! Invariants:
//! - Commit numbers ascend in log order, and commits become visible in that order on every node.
//! - Commit, recovery and replay change shared state through one function, `Log::apply`.
//! - Nothing is appended without a `WritePermit` of the current epoch, which only a primary has.
//! - A transaction keeps its locks until its commit is visible.
//! - Nothing is removed past the logged horizon, nor past a snapshot or slot of this node.
//! - If the log or the store cannot be written, the process stops, and recovery repairs the rest.
//!
//! [`LockRank`](wakeline_types::sync::LockRank) gives the order of the locks, and debug builds
//! check it.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod admission;
mod archiving;
mod backends;
mod backlog;
mod channels;
mod check;
mod checkpoint;
mod checkpoint_trigger;
mod commit;
mod comparisons;
mod connection;
pub mod control;
mod early_standbys;
mod engine;
mod halt;
mod history;
mod horizons;
pub mod inspect;
mod keeper;
mod lifecycle;
mod lock;
mod log;
mod offline;
mod parts;
mod pending_commit;
mod positions;
mod post_apply;
mod replay;
mod retention;
mod role;
mod role_change;
mod roster;
mod sequences;
mod slot_proxy;
mod slots;
mod staged;
mod statistics;
mod sync_rep;
mod table_copies;
mod table_writer;
#[allow(clippy::disallowed_methods)]
pub mod testing;
#[cfg(test)]
mod tests;
mod txn;
mod workers;

pub use admission::{Account, Admission};
pub use archiving::{ArchiverStatistics, Archiving, Tally};
pub use backends::{Backends, Registered};
pub use channels::{Channels, Notification};
pub use check::{Expectations, check};
pub use checkpoint::{BackupStart, Checkpointer};
pub use commit::{CommitWait, Commits};
pub use comparisons::{Comparisons, Ticket};
pub use connection::Connection;
pub use early_standbys::{EarlyStandbys, StandbyAddresses};
pub use engine::Engine;
pub use history::lookup::HistoryExtent;
pub use history::{HistoryKeeper, UploadStatus};
pub use horizons::{Feedback, HorizonPlanner};
pub use lifecycle::{Opening, init};
pub use lock::{AdvisoryKey, LockEntry, LockMode, Locked, RowStrength};
pub use log::{
    Counters, Log, OpenTransaction, OriginProgress, PreparedTransaction, RosterRecord,
    decode_slot_changes,
};
pub use offline::{NeededLog, Offline};
pub use pending_commit::PendingCommit;
pub use positions::{LogPositions, Notifiers};
pub use replay::{PauseState, Recovered, ReplayControl};
pub use retention::{Retention, SlotView};
pub use role::{Role, RoleState};
pub use role_change::{Primary, Promotion, Running, Standby};
pub use roster::RosterKeeper;
pub use sequences::SequenceState;
pub use slot_proxy::{Lease, SlotAction, SlotCommand, SlotProxy, is_unreachable};
pub use slots::{AwaitedCopies, NewSlot, SlotSnapshot, SlotUse, StoredRows};
pub use statistics::{DatabaseCounts, RowCounts, Statistics};
pub use sync_rep::SyncRep;
pub use table_copies::TableCopies;
pub use table_writer::{CompleteRow, RowRules, TableWriter};
pub use txn::{
    AdvisoryLock, AdvisoryLocks, AdvisoryScope, CHUNK_BYTES, Cursor, ExportedSnapshot, KeyFilter,
    MAX_ROW_BYTES, Mismatch, RelayedRow, RowId, RowLock, RowWait, Savepoint, StatementView,
    TableKey, Transaction, TransactionManager, TransactionOptions, Upsert, describe_row,
    describe_values, undefined_schema,
};
pub use wakeline_catalog::SUPERUSER;
pub use wakeline_feedback::SyncWait;
pub use wakeline_store::{Direction, Grant, Tails};
pub use wakeline_wal::RowAction;
