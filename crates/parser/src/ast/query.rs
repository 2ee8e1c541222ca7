//! The nodes for `WITH`, set operations, joins, subqueries, `ON CONFLICT`, locking and windows.

use wakeline_types::Result;

use super::{Expr, FromItem, Name, Query, SortKey, Source, Statement};

#[derive(Debug)]
pub struct With {
    pub recursive: bool,
    pub tables: Vec<CommonTable>,
}

#[derive(Debug)]
pub struct CommonTable {
    pub name: Name,
    pub columns: Vec<Name>,
    /// A query, or an `INSERT`, `UPDATE` or `DELETE`.
    pub body: Statement,
    pub is_materialized: bool,
    /// The depth of the body's syntax tree.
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

/// The way in which an expression uses a subquery.
#[derive(Debug)]
pub enum Subquery {
    Scalar,
    Exists,
    Array,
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
    /// The columns and expressions of an index, and a condition that implies its predicate.
    Index(Vec<Expr>, Option<Expr>),
    Constraint(String),
}

#[derive(Debug)]
pub struct ConflictUpdate {
    pub assignments: Vec<(Name, Expr)>,
    pub filter: Option<Expr>,
}

/// `FOR UPDATE`, or a weaker lock.
#[derive(Debug)]
pub struct Locking {
    pub tables: Vec<Name>,
    pub lock: wakeline_engine::RowLock,
}

#[derive(Debug, Default)]
pub struct WindowSpec {
    /// The named window that this one extends.
    pub base: Option<Name>,
    /// True for `OVER name` without parentheses, which also uses the named window's frame.
    pub is_bare: bool,
    pub partition_by: Vec<Expr>,
    pub order_by: Vec<SortKey>,
    pub frame: Option<Frame<Expr>>,
}

/// A window frame: the rows of the partition that a window function reads for the current row.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame<Offset> {
    pub unit: FrameUnit,
    pub bounds: [FrameBound<Offset>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameUnit {
    Rows,
    /// `RANGE` or `GROUPS`, in which rows that are equal by `ORDER BY` count as one unit.
    Peers,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FrameBound<Offset> {
    UnboundedPreceding,
    Preceding(Offset),
    CurrentRow,
    Following(Offset),
    UnboundedFollowing,
}

impl<Offset> Frame<Offset> {
    pub fn try_map<T>(&self, mut convert: impl FnMut(&Offset) -> Result<T>) -> Result<Frame<T>> {
        let [start, end] = self.bounds.each_ref().map(|bound| match bound {
            FrameBound::UnboundedPreceding => Ok(FrameBound::UnboundedPreceding),
            FrameBound::Preceding(offset) => convert(offset).map(FrameBound::Preceding),
            FrameBound::CurrentRow => Ok(FrameBound::CurrentRow),
            FrameBound::Following(offset) => convert(offset).map(FrameBound::Following),
            FrameBound::UnboundedFollowing => Ok(FrameBound::UnboundedFollowing),
        });
        Ok(Frame { unit: self.unit, bounds: [start?, end?] })
    }
}
