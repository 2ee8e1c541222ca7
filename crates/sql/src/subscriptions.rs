//! What SQL needs from the node's subscriber: running its commands, and the rows of its views.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use wakeline_engine::Transaction;
use wakeline_types::{Backend, Lsn, Oid, Pid, Result, Timestamp};

use crate::Statements;
use crate::origins::ActiveOrigins;

/// A node's subscriptions. `wakeline-subscriber` implements this.
pub trait Subscriptions: Send + Sync {
    /// Runs a command. Returns `false` if the subscription to alter or drop does not exist.
    fn run(self: Arc<Self>, session: CommandSession<'_>, command: Command<'_>) -> Result<bool>;

    fn active_origins(&self) -> ActiveOrigins;

    /// The apply worker, if it is running, and then the sync workers.
    fn workers(&self, subscription: Oid) -> Vec<WorkerStatus>;

    fn statistics(&self, subscription: Oid) -> Statistics;

    fn reset_statistics(&self, subscription: Oid);

    /// The progress of each table's copy, by table id.
    fn copies(&self, subscription: Oid) -> BTreeMap<Oid, CopyProgress>;
}

/// The session that runs a command. It has already checked the user's privileges.
pub struct CommandSession<'a> {
    pub backend: Arc<Backend>,
    pub transaction: Rc<Transaction>,
    /// Whether other statements share the transaction, which may then be rolled back.
    pub in_block: bool,
    pub sql: &'a mut dyn Statements,
}

pub enum Command<'a> {
    Create(NewSubscription<'a>),
    Alter { name: &'a str, alteration: Alteration<'a> },
    Drop { name: &'a str },
}

pub struct NewSubscription<'a> {
    pub name: &'a str,
    pub owner: Oid,
    pub conninfo: &'a str,
    pub publications: &'a [String],
    pub options: &'a OptionList,
}

pub enum Alteration<'a> {
    Enable(bool),
    Connection(&'a str),
    Set(&'a OptionList),
    SetPublications(&'a [String], &'a OptionList),
    AddPublications(&'a [String], &'a OptionList),
    DropPublications(&'a [String], &'a OptionList),
    Refresh(&'a OptionList),
    Skip(&'a OptionList),
    Rename(&'a str),
    Owner(Oid),
}

/// The options of a `WITH` clause: each name, and its value if one was given.
pub type OptionList = [(String, Option<String>)];

/// A row of `pg_stat_subscription`.
#[derive(Clone, Copy, Debug)]
pub struct WorkerStatus {
    pub pid: Pid,
    /// The table that a sync worker copies, or `None` for the apply worker.
    pub table: Option<Oid>,
    pub received: Option<Lsn>,
    pub last_message_sent: Option<Timestamp>,
    pub last_message_received: Option<Timestamp>,
}

/// A row of `pg_stat_subscription_stats`. It is not kept across a restart.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    pub apply_errors: u64,
    pub sync_errors: u64,
    pub conflicts: HashMap<Conflict, u64>,
    pub reset: Option<Timestamp>,
}

/// The last attempt to copy a table, since the server started.
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyProgress {
    pub rows: u64,
    /// The size of the rows in text format.
    pub bytes: u64,
    /// The publisher's estimate of the table's row count, if it has one.
    pub expected_rows: Option<u64>,
    /// The number of changes that were made during the copy, and applied after it.
    pub caught_up: u64,
    pub started: Timestamp,
    pub finished: Option<Timestamp>,
}

/// A way in which a remote change does not fit the local rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Conflict {
    InsertExists,
    UpdateExists,
    MultipleUniqueConflicts,
    UpdateMissing,
    DeleteMissing,
    UpdateOriginDiffers,
    DeleteOriginDiffers,
}

impl Conflict {
    /// PostgreSQL's name for the conflict.
    pub fn name(self) -> &'static str {
        match self {
            Conflict::InsertExists => "insert_exists",
            Conflict::UpdateExists => "update_exists",
            Conflict::MultipleUniqueConflicts => "multiple_unique_conflicts",
            Conflict::UpdateMissing => "update_missing",
            Conflict::DeleteMissing => "delete_missing",
            Conflict::UpdateOriginDiffers => "update_origin_differs",
            Conflict::DeleteOriginDiffers => "delete_origin_differs",
        }
    }
}
