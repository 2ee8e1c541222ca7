//! Plans, which are trees of operators that consume and produce rows.
//!
//! Binding makes a plan that says what to compute, and the [`Planner`] turns it into one that says how. A
//! plan borrows nothing, but it can be executed only once, because its [nested] queries cache their results.

mod access;
mod choice;
mod combination;
mod conditions;
mod cost;
mod explain;
mod fallback;
mod foresight;
mod gauge;
mod implication;
mod join;
mod join_graph;
mod join_inference;
mod join_order;
mod key_conditions;
mod late;
mod nested;
mod order;
mod planner;
mod pushdown;
mod ranges;
mod select;
mod show;
mod simplify;
mod skip;
mod subquery;
mod window;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Sequence, Table};
use wakeline_expr::{Aggregate, Expr, Function};

pub use self::access::{Access, IndexShape, KeyBound, NextKey, Prefix, Scan, Skip};
pub use self::conditions::{
    all_of, columns_of, conjuncts, is_repeatable, move_columns, reads_outer_row, size_in_bytes,
};
pub use self::cost::{Demand, Estimate};
pub use self::explain::Explanation;
pub use self::fallback::Fallback;
pub use self::gauge::Gauge;
pub use self::implication::standard_forms;
pub use self::join::{Hashing, Join, Lookup, Search, Target, WrittenJoin};
pub use self::nested::*;
pub use self::order::ScanOrder;
pub use self::planner::Planner;
pub use self::select::{Grouping, Select};
pub use self::window::{WindowCall, WindowFunction};
use crate::execute::Row;
use crate::functions::SetFunction;
use crate::output::ResultColumn;
use crate::views::SystemView;

#[derive(Clone)]
pub enum Plan {
    /// These two come from binding, and cannot run until they are planned.
    Select(Box<Select>),
    WrittenJoin(Box<WrittenJoin>),
    Values(Vec<Vec<Expr>>),
    Scan(Box<Scan>),
    Lock(Box<Lock>),
    View(Box<ViewScan>),
    /// The single row that holds a sequence's state.
    Sequence(Arc<Sequence>),
    Join(Box<Join>),
    /// Reads the rows of a `WITH` query.
    CteScan(Rc<CommonTable>),
    /// Reads the rows of a correlated subquery's source that may match the outer row.
    Hashed(Rc<HashedRows>),
    Recursion(Box<Recursion>),
    Working(Rc<WorkingTable>),
    /// After the input's last row, runs the data-modifying `WITH` queries to completion.
    Complete(Box<Plan>, Vec<Rc<CommonTable>>),
    Append(Box<[Plan; 2]>),
    /// `UNION ALL` of two sides that are sorted by the keys, which keeps that order.
    Merge(Box<[Plan; 2]>, Vec<SortKey<usize>>),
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
    /// Starts its input only if a condition holds that is the same for all rows. Computing the input's keys
    /// may otherwise fail.
    Guarded(Box<Plan>, Expr),
    Project(Box<Plan>, Vec<Expr>),
    /// Expands the set-returning calls in lockstep. Each output row holds one element of each set,
    /// followed by the input row.
    ProjectSet(Box<Plan>, Vec<SetCall>),
    /// One row for each group: its aggregates, and then its keys.
    Group {
        input: Box<Plan>,
        keys: Vec<Expr>,
        aggregates: Vec<AggregateCall>,
        /// The positions of the grouped columns by which the input is sorted. The groups keep that order.
        sorted_by: Vec<usize>,
    },
    /// Prepends the results of the window function calls to each row.
    Windows {
        input: Box<Plan>,
        calls: Vec<WindowCall>,
        /// The input is already sorted by this many keys of the first window.
        presorted: usize,
    },
    /// Removes duplicate rows. Only an order by the positions `sorted_by` is kept.
    Distinct {
        input: Box<Plan>,
        sorted_by: Vec<usize>,
    },
    /// Counts the rows and the time of its input.
    Measured(Box<Plan>, Rc<Gauge>),
    /// Sorts the rows, if there are keys, and then applies `OFFSET` and `LIMIT`.
    SortLimit {
        input: Box<Plan>,
        keys: Vec<SortKey<usize>>,
        /// The input is already sorted by this many of the keys.
        presorted: usize,
        limit_clause: Box<LimitClause>,
    },
}

impl Plan {
    pub fn one_row(values: Vec<Expr>) -> Plan {
        Plan::Values(vec![values])
    }

    pub fn distinct(self) -> Plan {
        Plan::Distinct { input: self.into(), sorted_by: Vec::new() }
    }

    pub fn completing(self, changes: Vec<Rc<CommonTable>>) -> Plan {
        if changes.is_empty() { self } else { Plan::Complete(self.into(), changes) }
    }

    /// Takes the plan, and leaves one that has no rows.
    pub fn take(&mut self) -> Plan {
        std::mem::replace(self, Plan::Values(Vec::new()))
    }

    /// If this plan only reads a table, its scan and the last filter above that.
    pub fn filtered_scan_mut(&mut self) -> Option<(&mut Scan, Option<&Expr>)> {
        match self {
            Plan::Scan(scan) => Some((scan, None)),
            Plan::Filter(input, filter) => Some((input.filtered_scan_mut()?.0, Some(filter))),
            Plan::Measured(input, _) => input.filtered_scan_mut(),
            _ => None,
        }
    }

    fn sort_limit(
        self,
        mut keys: Vec<SortKey<usize>>,
        presorted: usize,
        limit_clause: LimitClause,
    ) -> Plan {
        if presorted >= keys.len() {
            keys.clear();
        }
        if keys.is_empty() && limit_clause.is_empty() {
            return self;
        }
        Plan::SortLimit { input: self.into(), keys, presorted, limit_clause: limit_clause.into() }
    }

    fn filtered(self, condition: Option<Expr>) -> Plan {
        match condition {
            Some(condition) => Plan::Filter(self.into(), condition),
            None => self,
        }
    }
}

/// Reads a system view.
#[derive(Clone)]
pub struct ViewScan {
    pub view: &'static SystemView,
    /// The value of one of the view's key columns, if only the rows that have it are wanted.
    pub key: Option<Expr>,
    /// The rows are computed once, however often a subquery or a join reads them, unless `key` reads an outer row.
    pub kept_rows: Rc<OnceCell<Rc<[Row]>>>,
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

impl<By> SortKey<By> {
    pub fn ascending(by: By) -> SortKey<By> {
        SortKey { by, descending: false, nulls_first: false }
    }

    /// A key that sorts by something else, in the same way.
    pub fn with<Other>(&self, by: Other) -> SortKey<Other> {
        SortKey { by, descending: self.descending, nulls_first: self.nulls_first }
    }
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
    /// The input is already sorted by this many keys of `order`.
    pub presorted: usize,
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
