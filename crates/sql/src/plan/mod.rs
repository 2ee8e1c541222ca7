//! Plans, which are trees of operators that consume and produce rows.
//!
//! A plan borrows nothing, but it can be executed only once, because its [nested] queries cache
//! their results.

mod access;
mod explain;
mod join;
mod nested;
mod select;
mod window;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Sequence, Table};
use wakeline_expr::{Aggregate, Expr, Function};

pub use self::access::{IndexShape, KeyBound, Scan};
pub use self::explain::Explanation;
pub use self::join::{Join, Method, Search, Side, all_of, columns_of, conjuncts, move_columns};
pub use self::nested::*;
pub use self::select::{Grouping, Select, select};
pub use self::window::{WindowCall, WindowFunction};
use crate::execute::Row;
use crate::functions::SetFunction;
use crate::output::ResultColumn;
use crate::views::SystemView;

#[derive(Clone)]
pub enum Plan {
    Values(Vec<Vec<Expr>>),
    Scan(Scan),
    Lock(Box<Lock>),
    /// A system view. Its rows are computed once, however often a subquery or a join reads them.
    View(&'static SystemView, Rc<OnceCell<Rc<[Row]>>>),
    /// The single row that holds a sequence's state.
    Sequence(Arc<Sequence>),
    Join(Box<Join>),
    /// Reads the rows of a `WITH` query.
    CteScan(Rc<CommonTable>),
    Recursion(Box<Recursion>),
    Working(Rc<WorkingTable>),
    /// After the input's last row, runs the data-modifying `WITH` queries to completion.
    Complete(Box<Plan>, Vec<Rc<CommonTable>>),
    Append(Box<[Plan; 2]>),
    /// `INTERSECT` if `keeps_common` is set, and otherwise `EXCEPT`.
    SetOp {
        sides: Box<[Plan; 2]>,
        keeps_common: bool,
        all: bool,
    },
    /// `WITH ORDINALITY`: appends each row's number to it.
    Ordinality(Box<Plan>),
    /// Keeps the first of each run of rows that are equal at these positions.
    Unique(Box<Plan>, Vec<usize>),
    Filter(Box<Plan>, Expr),
    Project(Box<Plan>, Vec<Expr>),
    /// Expands the set-returning calls in lockstep. Each output row holds one element of each set,
    /// followed by the input row.
    ProjectSet(Box<Plan>, Vec<SetCall>),
    /// One row for each group: its aggregates, and then its keys.
    Group {
        input: Box<Plan>,
        keys: Vec<Expr>,
        aggregates: Vec<AggregateCall>,
    },
    /// Prepends the results of the window function calls to each row.
    Windows(Box<Plan>, Vec<WindowCall>),
    /// Removes duplicate rows, and keeps the rest in order of first appearance.
    Distinct(Box<Plan>),
    /// Sorts the rows, if there are keys, and then applies `OFFSET` and `LIMIT`.
    SortLimit {
        input: Box<Plan>,
        keys: Vec<SortKey<usize>>,
        limit_clause: LimitClause,
    },
}

impl Plan {
    pub fn one_row(values: Vec<Expr>) -> Plan {
        Plan::Values(vec![values])
    }

    pub fn completing(self, changes: Vec<Rc<CommonTable>>) -> Plan {
        if changes.is_empty() { self } else { Plan::Complete(self.into(), changes) }
    }

    fn filtered(self, condition: Option<Expr>) -> Plan {
        match condition {
            Some(condition) => Plan::Filter(self.into(), condition),
            None => self,
        }
    }
}

#[derive(Clone)]
pub struct Query {
    pub plan: Plan,
    pub columns: Vec<ResultColumn>,
}

#[derive(Clone, PartialEq)]
pub struct SetCall {
    pub function: &'static SetFunction,
    pub arguments: Vec<Expr>,
}

#[derive(Clone, PartialEq)]
pub struct AggregateCall {
    pub function: &'static Function<Aggregate>,
    pub arguments: Vec<Expr>,
    pub distinct: bool,
    pub order: Vec<SortKey<Expr>>,
    pub filter: Option<Expr>,
}

/// `By` is an expression until planning replaces it with a position in the row.
#[derive(Clone, PartialEq)]
pub struct SortKey<By> {
    pub by: By,
    pub descending: bool,
    pub nulls_first: bool,
}

/// `OFFSET` and `LIMIT`.
#[derive(Clone, Default)]
pub struct LimitClause {
    pub offset: Option<Expr>,
    pub limit: Option<Expr>,
}

/// An `INSERT`, `UPDATE` or `DELETE`.
#[derive(Clone)]
pub struct Change {
    pub table: Arc<Table>,
    pub action: Action,
    /// The columns of `RETURNING`, and their expressions, which read each changed row.
    pub returning: Option<(Vec<ResultColumn>, Vec<Expr>)>,
    /// The statement's data-modifying `WITH` queries.
    pub nested: Vec<Rc<CommonTable>>,
}

#[derive(Clone)]
pub enum Action {
    /// The plan's rows have a value for every column of the table, dropped ones too.
    Insert(Plan),
    Upsert(Upsert),
    Update {
        target: Target,
        assignments: Vec<(usize, Expr)>,
    },
    Delete(Target),
}

/// The rows that an `UPDATE` or a `DELETE` changes.
#[derive(Clone)]
pub struct Target {
    pub scan: Scan,
    pub filter: Option<Expr>,
    /// The tables of `FROM` or `USING`, as the inner side of a join. Only a row with a match is
    /// changed. The statement's expressions read the row's columns followed by its first match.
    pub others: Option<Box<Search>>,
}

/// An `INSERT` with `ON CONFLICT`.
#[derive(Clone)]
pub struct Upsert {
    pub source: Plan,
    pub arbiters: Vec<wakeline_types::Oid>,
    pub update: Option<ConflictUpdate>,
}

/// `DO UPDATE`. Its expressions read the existing row followed by the `excluded` row.
#[derive(Clone)]
pub struct ConflictUpdate {
    pub assignments: Vec<(usize, Expr)>,
    pub filter: Option<Expr>,
}

/// `FOR UPDATE` and its kin. Returns the rows of `input` in order, and locks the tables' rows that
/// make up each when it is fetched.
#[derive(Clone)]
pub struct Lock {
    pub input: Plan,
    pub tables: Vec<LockedTable>,
    /// What to test again if a row has changed by the time that it is locked. Inner joins come first.
    pub rechecks: Vec<Recheck>,
    pub order: Vec<SortKey<Expr>>,
}

#[derive(Clone)]
pub struct LockedTable {
    pub table: Arc<Table>,
    /// The position of the table's first column. The id of its row follows its last column.
    pub first: usize,
    pub lock: wakeline_engine::RowLock,
}

#[derive(Clone)]
pub struct Recheck {
    pub condition: Expr,
    /// For an outer join, the positions that become null if the condition fails. Otherwise the row is
    /// left out.
    pub optional: Option<std::ops::Range<usize>>,
}
