//! Plans: trees of operators, each of which turns rows into rows.
//!
//! A plan borrows nothing, but it is for one execution: its [nested] queries keep their results.

mod access;
mod explain;
mod join;
mod nested;
mod select;
mod window;

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Sequence, Table};
use wakeline_expr::{Aggregate, Expr, Function};

pub use self::access::{KeyBound, Scan};
pub use self::explain::Explanation;
pub use self::join::{Join, Method, Search, Side, all_of, columns_of, move_columns};
pub use self::nested::*;
pub use self::select::{Grouping, Select, select};
pub use self::window::{WindowCall, WindowFunction};
use crate::functions::SetFunction;
use crate::output::ResultColumn;
use crate::views::SystemView;

#[derive(Clone)]
pub enum Plan {
    Values(Vec<Vec<Expr>>),
    Scan(Scan),
    Lock(Box<Lock>),
    View(&'static SystemView),
    /// The one row that says where a sequence stands.
    Sequence(Arc<Sequence>),
    Join(Box<Join>),
    /// A table of `WITH`.
    Common(Rc<CommonTable>),
    Recursion(Box<Recursion>),
    Working(Rc<WorkingTable>),
    /// After the last row, runs to their end the tables of `WITH` that change data.
    Complete(Box<Plan>, Vec<Rc<CommonTable>>),
    Append(Box<[Plan; 2]>),
    /// `INTERSECT`, or else `EXCEPT`.
    Compare {
        sides: Box<[Plan; 2]>,
        keeps_common: bool,
        all: bool,
    },
    /// Puts each row's number after it.
    Number(Box<Plan>),
    /// Keeps the first of each run of rows that agree in these places.
    Unique(Box<Plan>, Vec<usize>),
    Filter(Box<Plan>, Expr),
    Project(Box<Plan>, Vec<Expr>),
    /// Repeats each row for the elements of the sets, in step, and puts those in front of it.
    Expand(Box<Plan>, Vec<SetCall>),
    /// One row for each group: its aggregates, and then its keys.
    Group {
        input: Box<Plan>,
        keys: Vec<Expr>,
        aggregates: Vec<AggregateCall>,
    },
    /// Puts the results of the calls in front of each row.
    Windows(Box<Plan>, Vec<WindowCall>),
    /// Keeps the order of first appearance.
    Distinct(Box<Plan>),
    /// Sorts, if there are keys, and gives the rows in the window.
    Arrange {
        input: Box<Plan>,
        keys: Vec<SortKey<usize>>,
        window: Window,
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

/// `By` is an expression until planning makes it a place in the row.
#[derive(Clone, PartialEq)]
pub struct SortKey<By> {
    pub by: By,
    pub descending: bool,
    pub nulls_first: bool,
}

/// `OFFSET` and `LIMIT`.
#[derive(Clone, Default)]
pub struct Window {
    pub offset: Option<Expr>,
    pub limit: Option<Expr>,
}

/// An `INSERT`, `UPDATE` or `DELETE`.
#[derive(Clone)]
pub struct Change {
    pub table: Arc<Table>,
    pub action: Action,
    /// Computed from each row as it was inserted, updated or deleted.
    pub returning: Option<(Vec<ResultColumn>, Vec<Expr>)>,
    /// The statement's tables of `WITH` that change data.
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
    /// The other tables, as the inner side of a join. Only a row with a match is changed, and the
    /// statement's expressions read its first match after its own columns.
    pub others: Option<Box<Search>>,
}

/// An `INSERT` with `ON CONFLICT`.
#[derive(Clone)]
pub struct Upsert {
    pub source: Plan,
    pub arbiters: Vec<wakeline_types::Oid>,
    pub update: Option<ConflictUpdate>,
}

/// Its expressions read the row that is there, followed by the one that was proposed.
#[derive(Clone)]
pub struct ConflictUpdate {
    pub assignments: Vec<(usize, Expr)>,
    pub filter: Option<Expr>,
}

/// `FOR UPDATE`: a table's matching rows, in order, each locked only as it is asked for.
#[derive(Clone)]
pub struct Lock {
    pub scan: Scan,
    pub filter: Option<Expr>,
    pub order: Vec<SortKey<Expr>>,
    pub wait: wakeline_engine::RowWait,
}
