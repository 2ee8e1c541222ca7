//! The parts of the tree that put queries and tables together.

use super::{Expr, FromItem, Name, Query, Source, Statement};

#[derive(Debug)]
pub struct With {
    pub recursive: bool,
    pub tables: Vec<CommonTable>,
}

#[derive(Debug)]
pub struct CommonTable {
    pub name: Name,
    pub columns: Vec<Name>,
    /// A query or a change.
    pub body: Statement,
    /// Of the body's tree.
    pub depth: usize,
}

#[derive(Debug)]
pub struct Combination {
    pub operator: SetOperator,
    pub all: bool,
    pub sides: [Query; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetOperator {
    Union,
    Intersect,
    Except,
}

impl SetOperator {
    pub fn name(self) -> &'static str {
        match self {
            SetOperator::Union => "UNION",
            SetOperator::Intersect => "INTERSECT",
            SetOperator::Except => "EXCEPT",
        }
    }
}

impl FromItem {
    pub fn of(source: Source) -> FromItem {
        FromItem { source, alias: None, column_aliases: Vec::new() }
    }
}

#[derive(Debug)]
pub struct Join {
    pub kind: JoinKind,
    pub left: FromItem,
    pub right: FromItem,
    pub on: JoinOn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
}

#[derive(Debug)]
pub enum JoinOn {
    Nothing,
    Condition(Expr),
    Using(Vec<Name>),
    Natural,
}

/// What an expression asks of a query.
#[derive(Debug)]
pub enum Subquery {
    Scalar,
    Exists,
    /// `ANY` or `ALL`. `IN` is `= ANY`.
    Compared {
        operand: Box<Expr>,
        symbol: String,
        all: bool,
    },
}

#[derive(Debug)]
pub struct OnConflict {
    pub target: ConflictTarget,
    /// `None` is `DO NOTHING`.
    pub update: Option<ConflictUpdate>,
}

#[derive(Debug)]
pub enum ConflictTarget {
    Any,
    Columns(Vec<Name>),
    Constraint(String),
}

#[derive(Debug)]
pub struct ConflictUpdate {
    pub assignments: Vec<(Name, Expr)>,
    pub filter: Option<Expr>,
}

/// `FOR UPDATE`.
#[derive(Debug)]
pub struct Locking {
    pub tables: Vec<Name>,
    pub wait: wakeline_engine::RowWait,
}
