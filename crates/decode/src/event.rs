//! The events that a consumer receives, and the ways in which it can filter them.

use std::sync::Arc;

use wakeline_catalog::{Object, Sequence, Table, View};
use wakeline_types::{Lsn, Oid, Origin, Result, Timestamp, Xid};
use wakeline_value::row::Positions;

/// The transaction that an event belongs to. An event outside any has one with an `xid` of 0.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    pub xid: Xid,
    /// The time of the commit, the prepare or the abort. In a streamed block this is zero, and so
    /// are the positions.
    pub time: Timestamp,
    /// The start of the record that commits, prepares or aborts the transaction.
    pub last_record: Lsn,
    /// The end of that record: the position to acknowledge, and to resume from.
    pub end: Lsn,
    pub origin: Option<Origin>,
}

/// A version of the decoder's catalog. It differs between two events whenever their catalogs may
/// differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edition(pub(crate) u64);

/// The transaction, position and catalog of an event.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub transaction: &'a Transaction,
    /// For a change, its own position. For an event that opens a transaction or a block, the first
    /// change's position. For a commit, a prepare, an abort or an event outside any transaction,
    /// the end of the record.
    pub position: Lsn,
    /// In a block of a stream, the id of the savepoint that the change was made under, if any.
    /// Otherwise the transaction's.
    pub xid: Xid,
    pub database: Oid,
    /// The catalog as of the previous commit, plus the transaction's own earlier schema changes.
    pub catalog: View<'a>,
    /// Anything derived from `catalog` stays valid for as long as this is unchanged.
    pub edition: Edition,
    /// For a row change, the large values that a relay's source left out of the new row, and that the
    /// relay did not have. They are stored as nulls, but are not null.
    pub unchanged: Positions<'a>,
}

/// Rows are as stored; read them with [`Table::fields`]. An `old` row has only its replica
/// identity filled in, and an update has one only if that changed or is the whole row.
#[derive(Clone, Copy, Debug)]
pub enum RowChange<'a> {
    Insert { new: &'a [u8] },
    Update { old: Option<&'a [u8]>, new: &'a [u8] },
    Delete { old: Option<&'a [u8]> },
}

/// A transaction is sent in one of three ways, where `..` stands for its changes:
/// - whole: `Begin .. Commit`;
/// - when it is prepared: `BeginPrepare .. Prepare`, and later `CommitPrepared` or
///   `RollbackPrepared`;
/// - streamed while it runs: blocks of `StreamStart .. StreamStop`, with other transactions and
///   `StreamAbort`s between them, and then `StreamCommit`, `StreamPrepare` or its own
///   `StreamAbort`.
///
/// After an abort, a streamed transaction may be sent again under the same id, streamed or whole.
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
    /// A sequence may have handed out values up to `reserved`. The event is sent outside any
    /// transaction, before any commit that uses such a value. If a transaction creates or restarts
    /// the sequence, the event comes at the end of that transaction instead. `setval` and a clean
    /// shutdown can lower `reserved`.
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
    /// This can arrive for a transaction that was prepared before the slot decoded two-phase
    /// commits, and so was never sent.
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
    /// Undoes the changes that carried the context's `xid`. If that is the transaction's own id, it
    /// undoes all of them.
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
    /// Only if the slot already decodes two-phase commits.
    BySlot,
    /// Always. The slot is switched to decoding two-phase commits.
    Enable,
}

/// The events that a consumer is given only if it asks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interests {
    pub streaming: bool,
    /// Whether the consumer applies streamed blocks as they arrive, rather than at the commit.
    pub applies_early: bool,
    pub two_phase: TwoPhase,
    /// [`Event::Schema`].
    pub schema: bool,
    /// [`Event::Sequence`].
    pub sequences: bool,
    /// The rows that a table's rewrite copies, as inserts.
    pub rewrites: bool,
    /// Like `rewrites`, but only for a table that is [recomputed](Table::recomputed).
    pub recomputed: bool,
}

pub trait Consumer {
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()>;

    /// Must return the same value at every call.
    fn interests(&self) -> Interests {
        Interests::default()
    }

    /// A chunk that has only rows of unwanted tables is not read. Such rows still come when they
    /// share a record with anything else.
    fn wants_table(&mut self, _context: &Context<'_>, _table: &Arc<Table>) -> Result<bool> {
        Ok(true)
    }

    /// Whether a step should end before the next change. A short row can make a long message, so
    /// the size of a record does not bound the size of its output.
    fn is_full(&self) -> bool {
        false
    }

    /// Transactions and messages from an unwanted origin are skipped.
    fn wants_origin(&self, _origin: &Origin) -> bool {
        true
    }
}
