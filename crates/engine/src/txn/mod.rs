//! Transactions: what they read, write and lock, and how they end.
//!
//! `transaction` has the type and its life. Each of the other files adds the methods for one job.

mod advisory;
mod changes;
mod covering;
mod cursor;
mod databases;
mod ddl;
mod index_keys;
mod indexes;
mod key_filter;
mod loaded_index;
mod logging;
mod manager;
mod mirror_rows;
mod mirrors;
mod prepared;
mod row_locks;
mod row_origin;
mod rows;
mod sequences;
mod snapshots;
mod transaction;

pub use self::advisory::{AdvisoryLock, AdvisoryLocks, AdvisoryScope};
pub use self::changes::CHUNK_BYTES;
pub use self::cursor::{Cursor, RowId};
pub use self::ddl::undefined_schema;
pub use self::indexes::Upsert;
pub(crate) use self::key_filter::space_of;
pub use self::key_filter::{KeyFilter, TableKey};
pub use self::manager::TransactionManager;
pub use self::mirror_rows::{Mismatch, RelayedRow};
pub(crate) use self::mirrors::AWAITING_COPY;
pub use self::row_locks::{RowLock, RowWait};
pub use self::rows::{MAX_ROW_BYTES, describe_row, describe_values};
pub use self::snapshots::ExportedSnapshot;
pub use self::transaction::{Savepoint, StatementView, Transaction, TransactionOptions};
