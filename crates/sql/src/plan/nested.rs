//! The queries nested in a statement: subqueries and `WITH` queries.
//!
//! Several nodes of a plan can share one nested query, and so share its cached result.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wakeline_expr::{Bindings, Expr};

use super::{Change, Estimate, Plan};
use crate::execute::{CachedResult, Row, Spool};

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
    pub key_set: Option<KeySet>,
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
    pub estimate: Estimate,
    pub dependencies: Dependencies,
    /// The number of scans of this query. With only one, the rows are streamed, not materialized.
    pub readers: Cell<usize>,
    pub cached: RefCell<Option<(u64, Rc<RefCell<Spool>>)>>,
}

pub enum Producer {
    Query(Plan),
    /// A data-modifying statement. It is taken out when it starts, since it must run only once.
    Change(RefCell<Option<Box<Change>>>),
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
    pub rows: RefCell<Vec<Row>>,
    /// Holds no values. It is set on each iteration, which invalidates dependent cached results.
    pub iteration: Bindings,
}
