//! The queries nested in a statement: subqueries and `WITH` queries.
//!
//! Several nodes of a plan can share one nested query, and so share its cached result.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use wakeline_expr::{Bindings, Expr, ExprKind};
use wakeline_value::Type;

use super::{Change, Estimate, Hashing, Plan};
use crate::execute::{CachedResult, HashTable, RowBuffer, Spool};

/// The values that a correlated query reads from each row of the outer query.
#[derive(Clone, Default)]
pub struct Correlation {
    pub bindings: Bindings,
    pub values: Vec<Expr>,
}

/// The outer rows that a result depends on.
pub struct Dependencies(pub Vec<Bindings>);

impl Dependencies {
    /// A cached result is valid for as long as this version stays the same.
    pub fn version(&self) -> u64 {
        self.0.iter().map(Bindings::version).sum()
    }

    /// Whether a reference to each of the outer rows passes `test`.
    pub(super) fn all_pass(&self, test: &impl Fn(&Expr) -> bool) -> bool {
        self.0
            .iter()
            .all(|row| test(&Expr { kind: ExprKind::Outer(row.clone(), 0), ty: Type::Any }))
    }
}

pub struct Subquery {
    pub plan: Plan,
    pub estimate: Estimate,
    pub kind: SubqueryKind,
    /// How many of the expression's leading operands are compared with the subquery's rows. The
    /// remaining operands are the values for `bindings`.
    pub compared: usize,
    pub bindings: Bindings,
    pub dependencies: Dependencies,
    /// Whether it calls a volatile function, or locks rows.
    pub is_volatile: bool,
    /// Whether it is tested where a null counts as false, as in `WHERE`.
    pub null_is_false: Cell<bool>,
    pub key_set: Option<KeySet>,
    pub probe: Option<Probe>,
    pub hashed: Option<HashedPlan>,
    pub cached: RefCell<Option<(u64, Rc<CachedResult>)>>,
}

/// Another way to answer an `IN` or an `EXISTS`: by whether some values are among the rows of a query that
/// does not depend on the current row. Its rows can also serve as the keys of a scan.
pub struct KeySet {
    pub plan: Plan,
    pub estimate: Estimate,
    /// The values to look for, which read the operands of the subquery's expression.
    pub sought: Vec<Expr>,
    /// How often a correlated subquery runs before the set is built.
    pub runs_max: u64,
    /// The version of the subquery's dependencies, and how often it has run since they changed.
    pub runs: Cell<(u64, u64)>,
}

/// Another way to tell whether an `IN` is true: a plan for just the rows that equal the compared operands. It
/// cannot tell false from null.
pub struct Probe {
    pub plan: Plan,
    pub operands: Bindings,
}

/// Another plan for a correlated subquery, in case no key serves it well. It reads its source from a hash table.
pub struct HashedPlan {
    pub plan: Plan,
    /// About how many tested rows cost as much as building that table.
    pub building_rows: u64,
    /// What the runs of the ordinary plan have cost so far, and those of this one.
    pub direct_work: Cell<Work>,
    pub hashed_work: Cell<Work>,
    pub has_failed: Cell<bool>,
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub runs: u64,
    pub tested_rows: u64,
}

impl HashedPlan {
    /// The table is built once the ordinary runs have cost as much as that will. From then on, the plan that
    /// has tested fewer rows in a run is used.
    pub fn is_preferred(&self) -> bool {
        let (direct, hashed) = (self.direct_work.get(), self.hashed_work.get());
        let average = |work: Work| work.tested_rows / work.runs.max(1);
        !self.has_failed.get()
            && direct.tested_rows >= self.building_rows
            && average(hashed) <= average(direct)
    }
}

pub struct HashedRows {
    /// Its outer keys read no row, but only the values of enclosing queries.
    pub hashing: Hashing,
    pub table: OnceCell<Rc<HashTable>>,
}

pub enum SubqueryKind {
    Scalar,
    Exists,
    Array,
    /// `ARRAY(query)` where the query returns arrays, which gives an array with one more dimension.
    NestedArray,
    /// Whether a test holds for any row. The test reads the row followed by the compared operands.
    Any(Expr),
}

pub struct CommonTable {
    pub producer: Producer,
    pub dependencies: Dependencies,
    /// The number of scans of this query. With only one, the rows are streamed, not materialized.
    pub readers: Cell<usize>,
    /// How often the query's name has been written, and whether it can still be written again.
    pub references: Cell<usize>,
    pub is_in_scope: Cell<bool>,
    pub cached: RefCell<Option<(u64, Rc<RefCell<Spool>>)>>,
}

pub enum Producer {
    Query(Box<CommonQuery>),
    /// A data-modifying statement. It is taken out when it starts, since it must run only once.
    Change(RefCell<Option<Box<Change>>>),
}

pub struct CommonQuery {
    pub bound: Plan,
    pub width: usize,
    /// False if the query is volatile, recursive or `MATERIALIZED`.
    pub is_inlinable: bool,
    /// Whether it may be inlined, and any two plans of it give the same rows. With `LIMIT` they need not.
    pub is_deterministic: bool,
    /// The plan for all of its rows, and that plan's estimate. They are made when a scan first needs them.
    pub planned: OnceCell<(Plan, Estimate)>,
}

impl CommonTable {
    pub fn query(&self) -> Option<&CommonQuery> {
        if let Producer::Query(query) = &self.producer { Some(query) } else { None }
    }

    /// Whether the query may be planned in the place of its name, as a subquery would be. A scan within a
    /// subquery is planned as soon as that is bound, when a second reference may yet come.
    pub(super) fn may_inline(&self) -> bool {
        let runs_once = self.readers.get() == 1 && !self.is_in_scope.get();
        let allows = |it: &CommonQuery| it.is_inlinable && (it.is_deterministic || runs_once);
        self.references.get() == 1 && self.query().is_some_and(allows)
    }

    /// Whether a scan may be started again and again.
    pub(super) fn is_repeatable(&self) -> bool {
        self.readers.get() > 1 || self.query().is_some_and(|it| it.is_deterministic)
    }

    pub(super) fn estimate(&self) -> Estimate {
        let planned = self.query().and_then(|it| it.planned.get());
        planned.map_or(Estimate::streaming(1.0, 1.0), |(_, estimate)| *estimate)
    }
}

impl CommonQuery {
    pub fn plan(&self) -> &Plan {
        self.planned.get().map_or(&self.bound, |(plan, _)| plan)
    }
}

/// Returns the rows of `first`. Then runs `step` on the previous iteration's rows, until an
/// iteration returns none.
#[derive(Clone)]
pub struct Recursion {
    pub first: Plan,
    pub step: Plan,
    pub working: Rc<WorkingTable>,
    /// True for `UNION ALL`. Otherwise a row that has already been returned is dropped.
    pub all: bool,
}

/// The rows of a recursive query's previous iteration.
#[derive(Default)]
pub struct WorkingTable {
    pub rows: RefCell<Option<RowBuffer>>,
    /// Holds no values. It is set on each iteration, which invalidates dependent cached results.
    pub iteration: Bindings,
}
