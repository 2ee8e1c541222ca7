//! The queries within a statement: subqueries, and the tables of `WITH`.
//!
//! Several places of a plan can share one of these, and with it the result that it keeps.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wakeline_expr::{Bindings, Expr};

use super::{Change, Plan};
use crate::execute::{KeptAnswer, Row, Spool};

/// What an inner query takes from each row of an outer one.
#[derive(Clone, Default)]
pub struct Correlation {
    pub bindings: Bindings,
    pub values: Vec<Expr>,
}

/// The outer rows that a result depends on.
pub struct Dependencies(pub Vec<Bindings>);

impl Dependencies {
    /// A kept result is good for as long as this stays the same.
    pub fn version(&self) -> u64 {
        self.0.iter().map(Bindings::version).sum()
    }
}

pub struct Subquery {
    pub plan: Plan,
    pub answer: Answer,
    /// How many of the expression's operands are for the test. The others are for the bindings.
    pub compared: usize,
    pub bindings: Bindings,
    pub dependencies: Dependencies,
    pub kept: RefCell<Option<(u64, Rc<KeptAnswer>)>>,
}

pub enum Answer {
    Scalar,
    Exists,
    Array,
    /// An array whose rows are the arrays that the query gives.
    NestedArray,
    /// Whether a test holds for any row. It reads the row, followed by the compared operands.
    Any(Expr),
}

pub struct CommonTable {
    pub producer: Producer,
    pub dependencies: Dependencies,
    /// A query with a single reader streams to it, and keeps nothing.
    pub readers: Cell<usize>,
    pub kept: RefCell<Option<(u64, Rc<RefCell<Spool>>)>>,
}

pub enum Producer {
    Query(Plan),
    /// Taken when it starts, since it must run only once.
    Change(RefCell<Option<Box<Change>>>),
}

/// Gives the rows of `first`, and then runs `step` on the latest rows until there are none.
#[derive(Clone)]
pub struct Recursion {
    pub first: Plan,
    pub step: Plan,
    pub working: Rc<WorkingTable>,
    /// Otherwise a row that has been given already is dropped.
    pub all: bool,
}

/// The rows of a recursion's previous round.
#[derive(Default)]
pub struct WorkingTable {
    pub rows: RefCell<Vec<Row>>,
    /// Holds no values, but is set for each round, so that results can depend on it.
    pub round: Bindings,
}
