//! Expressions, as they were written.

use wakeline_expr::Subscript;
use wakeline_value::{Type, Typmod, Value};

use super::{Location, QualifiedName, Query, SortKey, Subquery, WindowSpec};

#[derive(Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub at: Location,
}

#[derive(Debug)]
pub enum ExprKind {
    /// A boolean, or a string or null whose type is still unknown.
    Literal(Value),
    /// Its text, with its sign: that decides which integer type it fits.
    Number(String),
    /// `$1` and so on.
    Parameter(usize),
    /// The keyword, where a column's value is expected.
    Default,
    Column {
        table: Option<String>,
        name: String,
    },
    Call(Call),
    Subquery(Subquery, Box<Query>),
    /// A prefix or infix operator, with its one or two operands.
    Operator(String, Vec<Expr>),
    Cast(Box<Expr>, Type, Typmod),
    Not(Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Is(Box<Expr>, Test),
    Distinct(Box<[Expr; 2]>),
    /// The operand and its two bounds.
    Between(Box<[Expr; 3]>),
    In(Box<Expr>, Vec<Expr>),
    Case {
        subject: Option<Box<Expr>>,
        arms: Vec<[Expr; 2]>,
        otherwise: Option<Box<Expr>>,
    },
    Choice(Choice, Vec<Expr>),
    Composite(Composite, Vec<Expr>),
    /// A value and the run of subscripts that follows it.
    Subscripted(Box<Expr>, Vec<Subscript<Expr>>),
    /// In `SET column[subscripts] = value`, the subscripts and the value.
    NewPart(Vec<Subscript<Expr>>, Box<Expr>),
    /// A field of a function's result.
    Field(Box<Expr>, String),
}

#[derive(Clone, Copy, Debug)]
pub enum Test {
    Null,
    /// `TRUE`, `FALSE` or `UNKNOWN`.
    Truth(Option<bool>),
}

/// The forms that make an array or a row, or take an array apart.
#[derive(Clone, Debug)]
pub enum Composite {
    Array,
    Row,
    /// `ANY` or `ALL`. The operands are the operator's left one and the array.
    Quantified {
        symbol: String,
        all: bool,
    },
}

/// The forms that look like calls, but give one of their operands.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Coalesce,
    NullIf,
    Greatest,
    Least,
}

impl Choice {
    pub fn name(self) -> &'static str {
        match self {
            Choice::Coalesce => "coalesce",
            Choice::NullIf => "nullif",
            Choice::Greatest => "greatest",
            Choice::Least => "least",
        }
    }
}

#[derive(Debug)]
pub struct Call {
    pub function: QualifiedName,
    pub arguments: Vec<(Option<String>, Expr)>,
    /// Written `name(*)`.
    pub star: bool,
    pub distinct: bool,
    pub filter: Option<Box<Expr>>,
    pub order_by: Vec<SortKey>,
    pub over: Option<Box<WindowSpec>>,
}

impl Call {
    /// The name of an argument that is marked so, and of a parameter that can take it.
    pub const VARIADIC: &str = "VARIADIC";
}
