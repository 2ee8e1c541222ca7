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
    /// The text of a number, including its sign, since the sign affects which integer type fits.
    Number(String),
    /// `$1` and so on.
    Parameter(usize),
    /// The keyword `DEFAULT`, in place of a column's value.
    Default,
    Column {
        schema: Option<String>,
        table: Option<String>,
        name: String,
    },
    /// `table.*`, outside a select list.
    WholeRow(String),
    Call(Call),
    Subquery(Subquery, Box<Query>),
    /// A prefix or infix operator, with its one or two operands.
    Operator(String, Vec<Expr>),
    Cast(Box<Expr>, TypeName),
    /// The operand and the name of its collation, unless that is the default.
    Collate(Box<Expr>, Option<String>),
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

#[derive(Clone, Debug)]
pub enum TypeName {
    BuiltIn(Type, Typmod),
    /// A name that only the catalog can know.
    User {
        name: QualifiedName,
        is_array: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Test {
    Null,
    /// For a row, this is not the opposite of `Null`.
    NotNull,
    /// `TRUE`, `FALSE` or `UNKNOWN`.
    Truth(Option<bool>),
}

/// The expressions that construct an array or a row, or compare a value with an array's elements.
#[derive(Clone, Debug)]
pub enum Composite {
    Array,
    Row,
    /// `ANY` or `ALL` of an array. The operands are the left side of the operator and the array.
    Quantified {
        symbol: String,
        all: bool,
    },
}

/// The conditional expressions, which look like function calls but return one of their operands.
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
    /// Whether the call was written with keywords, as `EXTRACT` and `CURRENT_DATE` are.
    pub has_own_syntax: bool,
}

impl Call {
    /// The name given to an argument marked `VARIADIC`, and to a parameter that accepts one.
    pub const VARIADIC: &str = "VARIADIC";
}
