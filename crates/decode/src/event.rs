//! What a consumer is told, and what it may ask to be spared.

use std::sync::Arc;

use wakeline_catalog::{Object, Sequence, Table, View};
use wakeline_types::{Lsn, Oid, Origin, Result, Timestamp, Xid};

/// The transaction that an event belongs to. An event outside any has one with an `xid` of 0.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    pub xid: Xid,
    /// Of the commit, the prepare or the abort. Zero in a block of a stream, as are the positions.
    pub time: Timestamp,
    /// The start of the record that commits, prepares or aborts it.
    pub last_record: Lsn,
    /// The end of that record: the position to acknowledge, and to resume from.
    pub end: Lsn,
    pub origin: Option<Origin>,
}

/// Differs between two events whenever their catalogs may differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edition(pub(crate) u64);

/// Where an event stands.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub transaction: &'a Transaction,
    /// A change's own; the first change's for what opens a run of them; the record's end for what
    /// commits, prepares or aborts, and for an event outside any transaction.
    pub position: Lsn,
    /// In a block of a stream, the id of the savepoint that the change was made under, if any.
    /// Otherwise the transaction's.
    pub xid: Xid,
    pub database: Oid,
    /// As of the previous commit, with the transaction's own earlier schema changes.
    pub catalog: View<'a>,
    /// What was worked out from `catalog` holds for as long as this stays the same.
    pub edition: Edition,
}

/// Rows are as stored; read them with [`Table::fields`]. An `old` row has only its replica
/// identity filled in, and an update has one only if that changed or is the whole row.
#[derive(Clone, Copy, Debug)]
pub enum RowChange<'a> {
    Insert { new: &'a [u8] },
    Update { old: Option<&'a [u8]>, new: &'a [u8] },
    Delete { old: Option<&'a [u8]> },
}

/// A transaction comes in one of three ways, and its changes stand at each `..`:
/// - whole: `Begin .. Commit`;
/// - when it is prepared: `BeginPrepare .. Prepare`, and later `CommitPrepared` or
///   `RollbackPrepared`;
/// - streamed while it runs: blocks of `StreamStart .. StreamStop`, with other transactions and
///   `StreamAbort`s between them, and then `StreamCommit`, `StreamPrepare` or its own `StreamAbort`.
///
/// A stream that was aborted may begin again, or come whole, under the same id.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Begin,
    Commit,

    Row(&'a Arc<Table>, RowChange<'a>),
    Truncate {
        tables: &'a [Arc<Table>],
        restart_identity: bool,
        cascade: bool,
    },
    /// `pg_logical_emit_message`. Unless it is `transactional`, it is outside any transaction.
    Message {
        transactional: bool,
        prefix: &'a str,
        content: &'a [u8],
    },
    /// An object of this database is created (no `old`), changed, or dropped (no `new`). One
    /// statement may make several, and a change may be to its storage alone, as in a truncation.
    /// The context's catalog already has `new`.
    Schema {
        old: Option<&'a Object>,
        new: Option<&'a Object>,
    },
    /// Values up to `reserved` may have been handed out. This comes before any commit that holds
    /// one, outside any transaction; for a sequence that a transaction creates or restarts, it comes
    /// at the end of that transaction. `setval` and a clean shutdown can move it back.
    Sequence {
        transactional: bool,
        sequence: &'a Arc<Sequence>,
        reserved: i64,
    },

    BeginPrepare {
        gid: &'a str,
    },
    Prepare {
        gid: &'a str,
    },
    CommitPrepared {
        gid: &'a str,
    },
    /// It may come for a transaction that was prepared before the slot decoded two-phase commits.
    RollbackPrepared {
        gid: &'a str,
        prepare_end: Lsn,
        prepare_time: Timestamp,
    },

    /// `first` is set on a stream's first block.
    StreamStart {
        first: bool,
    },
    StreamStop,
    /// Takes back the changes that carried the context's `xid`; all, if that is the transaction's.
    StreamAbort,
    StreamCommit,
    StreamPrepare {
        gid: &'a str,
    },
}

/// Whether a consumer is given a prepared transaction before it commits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TwoPhase {
    #[default]
    Never,
    /// If its slot decodes two-phase commits.
    BySlot,
    /// Yes, and its slot does so from now on.
    Enable,
}

/// The events that a consumer is given only if it asks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interests {
    pub streaming: bool,
    /// It applies a stream's blocks as they come, rather than at the commit.
    pub applies_early: bool,
    pub two_phase: TwoPhase,
    /// [`Event::Schema`].
    pub schema: bool,
    /// [`Event::Sequence`].
    pub sequences: bool,
    /// The rows that a table's rewrite copies, as inserts.
    pub rewrites: bool,
    /// The same, but only those of a table that is [recomputed](Table::recomputed).
    pub recomputed: bool,
}

pub trait Consumer {
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()>;

    /// The same at every call.
    fn interests(&self) -> Interests {
        Interests::default()
    }

    /// A chunk that has only rows of unwanted tables is not read. Such rows still come when they
    /// share a record with anything else.
    fn wants_table(&mut self, _context: &Context<'_>, _table: &Arc<Table>) -> Result<bool> {
        Ok(true)
    }

    /// Whether a step should end before the next change. A short row can make a long message, so the
    /// size of a record is no bound on what comes of it.
    fn is_full(&self) -> bool {
        false
    }

    /// Nothing comes of a transaction or message from an unwanted origin.
    fn wants_origin(&self, _origin: &Origin) -> bool {
        true
    }
}
