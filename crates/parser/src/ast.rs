//! Wakeline's own syntax tree, which holds a statement before any name in it is resolved.
//!
//! The tree can represent only what the server supports, so later stages cannot overlook a clause.

mod access;
mod copy;
mod definition;
mod expr;
mod publications;
mod query;
mod session;
mod subscription;

use wakeline_engine::LockMode;
use wakeline_settings::Isolation;
use wakeline_types::{Error, Result};

pub use self::access::*;
pub use self::definition::*;
pub use self::expr::*;
pub use self::publications::*;
pub use self::query::*;

pub use self::copy::{CopyDirection, CopyStatement, OptionValue};
pub use self::session::{Discard, FetchDirection, SessionStatement, WaitForLsn};
pub use self::subscription::{SubscriptionAction, SubscriptionOptions, SubscriptionStatement};

/// A byte offset in the query text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location(pub u32);

impl Location {
    /// Sets the position of `error` to this location, unless the error already has a position.
    pub fn mark(self, error: Error) -> Error {
        if error.position.is_some() { error } else { error.position(self.0 + 1) }
    }

    /// Converts the position of `error` from bytes to characters, which is what clients count. Call
    /// this once, just before the error is reported.
    pub fn count_characters(error: Error, text: &str) -> Error {
        let Some(position) = error.position else { return error };
        let before = &text[..text.floor_char_boundary(position.saturating_sub(1) as usize)];
        error.position(before.chars().count() as u32 + 1)
    }
}

pub trait Locate {
    fn at(self, location: Location) -> Self;
}

impl<T> Locate for Result<T> {
    fn at(self, location: Location) -> Self {
        self.map_err(|error| location.mark(error))
    }
}

/// An identifier, folded to lower case unless it was quoted, and truncated to the maximum length.
#[derive(Clone, Debug)]
pub struct Name {
    pub text: String,
    pub at: Location,
}

#[derive(Clone, Debug)]
pub struct QualifiedName {
    pub schema: Option<String>,
    pub name: String,
    pub at: Location,
}

impl std::fmt::Display for QualifiedName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{schema}."))?;
        f.write_str(&self.name)
    }
}

#[derive(Debug)]
pub enum Statement {
    Query(Query),
    Insert(Insert),
    Update(Update),
    Delete(Delete),
    Explain(Box<Statement>, ExplainOptions),
    Define(Definition),
    Truncate {
        tables: Vec<QualifiedName>,
        restart_identity: bool,
        cascade: bool,
    },
    Lock {
        tables: Vec<QualifiedName>,
        mode: LockMode,
        nowait: bool,
    },
    Role(RoleStatement),
    Publication(PublicationStatement),
    Database(DatabaseStatement),
    Subscription(SubscriptionStatement),
    Transaction(TransactionStatement),
    Session(SessionStatement),
    Copy(CopyStatement),
    /// `SET`, or without values, `SET ... TO DEFAULT`.
    Set {
        name: String,
        values: Vec<SettingValue>,
        local: bool,
    },
    /// `RESET` of one setting, or `RESET ALL` if there is no name.
    Reset(Option<String>),
    Show(Option<String>),
    /// `ALTER SYSTEM SET`. With no values it is `RESET`, and with no name either it is `RESET ALL`.
    AlterSystem {
        name: Option<String>,
        values: Vec<SettingValue>,
    },
    Vacuum(Vec<QualifiedName>),
    Analyze(Vec<QualifiedName>),
    /// `REINDEX` of this table or index, or of more than one.
    Reindex(Option<QualifiedName>),
    Checkpoint,
}

#[derive(Debug)]
pub enum SettingValue {
    Number(String),
    Text(String),
}

#[derive(Debug)]
pub enum TransactionStatement {
    Begin {
        modes: Vec<TransactionMode>,
        tag: &'static str,
    },
    Commit {
        chain: bool,
    },
    Rollback {
        chain: bool,
    },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// `PREPARE TRANSACTION`, with its identifier.
    Prepare(String),
    FinishPrepared {
        gid: String,
        commit: bool,
    },
    SetModes(Vec<TransactionMode>),
    SetSnapshot(String),
    SetDefaultModes(Vec<TransactionMode>),
}

#[derive(Clone, Copy, Debug)]
pub enum TransactionMode {
    Isolation(Isolation),
    ReadOnly(bool),
    /// `DEFERRABLE` or `NOT DEFERRABLE`. Neither has an effect, because a read-only transaction
    /// never has to wait for a safe snapshot.
    Deferrable,
}

#[derive(Debug)]
pub struct Query {
    pub with: Option<With>,
    pub body: QueryBody,
    pub order_by: Vec<SortKey>,
    pub limit: Option<Expr>,
    pub offset: Option<Expr>,
    pub locking: Vec<Locking>,
}

#[derive(Debug)]
pub enum QueryBody {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
    Combination(Box<Combination>),
}

#[derive(Debug, Default)]
pub struct Select {
    pub distinct: bool,
    pub distinct_on: Vec<Expr>,
    pub targets: Vec<Target>,
    pub from: Vec<FromItem>,
    pub filter: Option<Expr>,
    pub group_by: Vec<Expr>,
    pub having: Option<Expr>,
    pub windows: Vec<(Name, WindowSpec)>,
}

#[derive(Debug)]
pub enum Target {
    /// `(call).*`.
    Fields(Expr),
    /// `*` or `table.*`.
    All {
        schema: Option<String>,
        table: Option<String>,
        at: Location,
    },
    Expr {
        expr: Expr,
        alias: Option<String>,
    },
}

#[derive(Debug)]
pub struct SortKey {
    pub expr: Expr,
    pub descending: bool,
    pub nulls_first: bool,
}

#[derive(Debug)]
pub struct FromItem {
    pub source: Source,
    pub alias: Option<String>,
    pub column_aliases: Vec<Name>,
}

#[derive(Debug)]
pub enum Source {
    Relation(QualifiedName),
    Function {
        call: Call,
        ordinality: bool,
    },
    /// `unnest` of several arrays, split into one call for each array.
    Unnest {
        calls: Vec<Call>,
        ordinality: bool,
    },
    Query {
        query: Box<Query>,
        lateral: bool,
    },
    Join(Box<Join>),
}

/// The table that a statement changes, and what the statement returns of each row.
#[derive(Debug)]
pub struct Destination {
    pub with: Option<With>,
    pub table: QualifiedName,
    pub alias: Option<String>,
    pub returning: Option<Vec<Target>>,
}

#[derive(Debug)]
pub struct Insert {
    pub into: Destination,
    pub columns: Vec<Name>,
    pub source: Query,
    /// `OVERRIDING SYSTEM VALUE`.
    pub overriding: bool,
    pub on_conflict: Option<Box<OnConflict>>,
}

#[derive(Debug)]
pub struct Update {
    pub from: Vec<FromItem>,
    pub table: Destination,
    pub assignments: Vec<(Name, Expr)>,
    pub filter: Option<Expr>,
}

#[derive(Debug)]
pub struct Delete {
    pub using: Vec<FromItem>,
    pub from: Destination,
    pub filter: Option<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExplainOptions {
    /// Whether the statement is run and measured.
    pub analyze: bool,
    /// Whether estimates are shown.
    pub costs: bool,
    pub timing: bool,
    /// Whether the total times are shown, if the statement says.
    pub summary: Option<bool>,
}

impl Default for ExplainOptions {
    fn default() -> ExplainOptions {
        ExplainOptions { analyze: false, costs: true, timing: true, summary: None }
    }
}
