//! What a consumer is told.

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_types::{Lsn, Result, Timestamp, Xid};

#[derive(Clone, Copy, Debug)]
pub struct Transaction {
    pub xid: Xid,
    pub time: Timestamp,
    /// The end of the commit record: the position to acknowledge, and to resume from.
    pub end: Lsn,
}

/// Rows are as stored; read them with [`Table::fields`]. An `old` row has only its replica
/// identity filled in, and an update has one only if that changed or is the whole row.
#[derive(Clone, Copy, Debug)]
pub enum RowChange<'a> {
    Insert { new: &'a [u8] },
    Update { old: Option<&'a [u8]>, new: &'a [u8] },
    Delete { old: Option<&'a [u8]> },
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Begin,
    Row(&'a Arc<Table>, RowChange<'a>),
    Truncate { tables: &'a [Arc<Table>], restart_identity: bool, cascade: bool },
    Commit,
}

pub trait Consumer {
    /// `position` is a change's own; for `Begin` the first change's, and for `Commit` the end.
    fn consume(&mut self, transaction: &Transaction, position: Lsn, event: Event<'_>)
    -> Result<()>;
}
