//! The expression tree.

use std::cmp::Ordering;
use std::sync::{Arc, OnceLock};

use wakeline_types::Result;
use wakeline_value::{Type, Value};

use crate::{Bindings, Nested, PureFunction, Quantifier, Signature, Volatility};

#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub kind: ExprKind,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ExprKind {
    Constant(Value),
    /// A parameter of a statement that is being prepared. It has no value yet.
    Parameter(WantedType),
    /// The nth parameter in a cached plan. Each execution substitutes its value.
    Argument(usize),
    /// The value at this index of the input row.
    Column(usize),
    /// The result of a query's nth aggregate. Planning makes it a column.
    Aggregate(usize),
    /// A row of a query's nth set-returning call. Planning makes it a column.
    SetElement(usize),
    /// The result of a query's nth window call. Planning makes it a column.
    Window(usize),
    /// A value from the current row of an enclosing query.
    Outer(Bindings, usize),
    /// A subquery, with the values that it needs from the input row.
    Subquery(Nested, Vec<Expr>),
    Call(&'static PureFunction, Vec<Expr>),
    /// A function that the [`Environment`](crate::Environment) runs.
    External(ExternalId, &'static Signature, Vec<Expr>),
    Cast(Box<Expr>, Type),
    Compare(Comparison, Box<[Expr; 2]>),
    /// `IS DISTINCT FROM`.
    Distinct(Box<[Expr; 2]>),
    IsNull(Box<Expr>),
    Not(Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    /// `IN` a list of constants, which are sorted and distinct, with any null last. The list is shared,
    /// since a join copies the plan of its lookup for each row.
    In(Box<Expr>, Arc<[Value]>),
    /// `ANY` or `ALL`, with its left operand and its array.
    Quantified(Box<[Expr; 2]>, Box<Quantifier>),
    /// Alternating conditions and results, followed by the result if no condition holds.
    Case(Vec<Expr>),
    Coalesce(Vec<Expr>),
    /// `GREATEST` (with `Greater`) or `LEAST` (with `Less`).
    Extreme(Ordering, Vec<Expr>),
    Field(Box<Expr>, usize),
    /// Evaluates the first expression once, and then the second, in which `Subject` stands for the
    /// first's value.
    With(Box<[Expr; 2]>),
    /// The value that the nearest enclosing `With` computed.
    Subject,
}

/// The inferred type of a parameter whose type was not declared. The first cast of the parameter
/// sets it.
pub type WantedType = Arc<OnceLock<Type>>;

/// Identifies a function to the [`Environment`](crate::Environment) that provides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExternalId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    pub fn from_symbol(symbol: &str) -> Option<Comparison> {
        use Comparison::*;
        let all = [Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual];
        all.into_iter().find(|comparison| comparison.symbol() == symbol)
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Comparison::Equal => "=",
            Comparison::NotEqual => "<>",
            Comparison::Less => "<",
            Comparison::LessOrEqual => "<=",
            Comparison::Greater => ">",
            Comparison::GreaterOrEqual => ">=",
        }
    }

    #[inline]
    pub fn holds(self, order: Ordering) -> bool {
        match self {
            Comparison::Equal => order.is_eq(),
            Comparison::NotEqual => order.is_ne(),
            Comparison::Less => order.is_lt(),
            Comparison::LessOrEqual => order.is_le(),
            Comparison::Greater => order.is_gt(),
            Comparison::GreaterOrEqual => order.is_ge(),
        }
    }

    /// The comparison that holds where this one is false.
    pub fn negated(self) -> Comparison {
        match self {
            Comparison::Equal => Comparison::NotEqual,
            Comparison::NotEqual => Comparison::Equal,
            Comparison::Less => Comparison::GreaterOrEqual,
            Comparison::LessOrEqual => Comparison::Greater,
            Comparison::Greater => Comparison::LessOrEqual,
            Comparison::GreaterOrEqual => Comparison::Less,
        }
    }

    /// The comparison that says the same with its operands swapped.
    pub fn mirrored(self) -> Comparison {
        match self {
            Comparison::Less => Comparison::Greater,
            Comparison::LessOrEqual => Comparison::GreaterOrEqual,
            Comparison::Greater => Comparison::Less,
            Comparison::GreaterOrEqual => Comparison::LessOrEqual,
            symmetric => symmetric,
        }
    }
}

/// A node's operands as a slice, shared or mutable.
macro_rules! operands {
    ($kind:expr, $one:path, $($borrow:tt)+) => {{
        use ExprKind::*;
        match $kind {
            Constant(_) | Column(_) | Aggregate(_) | SetElement(_) | Subject => $($borrow)+ [],
            Window(_) | Outer(..) => $($borrow)+ [],
            Subquery(_, all) => $($borrow)+ all[..],
            Parameter(_) | Argument(_) => $($borrow)+ [],
            Cast(one, _) | IsNull(one) | Not(one) | In(one, _) | Field(one, _) => {
                $one($($borrow)+ **one)
            }
            Compare(_, pair) | Distinct(pair) | With(pair) | Quantified(pair, _) => $($borrow)+ pair[..],
            Call(_, all) | External(_, _, all) | And(all) | Or(all) | Case(all) | Coalesce(all)
            | Extreme(_, all) => $($borrow)+ all[..],
        }
    }};
}

impl Expr {
    pub fn constant(value: impl Into<Value>, ty: Type) -> Expr {
        Expr { kind: ExprKind::Constant(value.into()), ty }
    }

    pub fn null(ty: Type) -> Expr {
        Expr::constant(Value::Null, ty)
    }

    pub fn column(place: usize, ty: Type) -> Expr {
        Expr { kind: ExprKind::Column(place), ty }
    }

    pub fn boolean(kind: ExprKind) -> Expr {
        Expr { kind, ty: Type::Bool }
    }

    pub fn as_constant(&self) -> Option<&Value> {
        match &self.kind {
            ExprKind::Constant(value) => Some(value),
            _ => None,
        }
    }

    pub fn operands(&self) -> &[Expr] {
        operands!(&self.kind, std::slice::from_ref, &)
    }

    pub fn operands_mut(&mut self) -> &mut [Expr] {
        operands!(&mut self.kind, std::slice::from_mut, &mut)
    }

    /// Whether `test` holds for any node of the tree.
    pub fn any(&self, test: &mut impl FnMut(&ExprKind) -> bool) -> bool {
        test(&self.kind) || self.operands().iter().any(|operand| operand.any(test))
    }

    /// Calls `replace` on each node, from the top down. The search does not descend into a node
    /// that has been replaced.
    pub fn rewrite(
        &mut self,
        replace: &mut impl FnMut(&ExprKind) -> Result<Option<ExprKind>>,
    ) -> Result<()> {
        match replace(&self.kind)? {
            Some(kind) => self.kind = kind,
            None => {
                for operand in self.operands_mut() {
                    operand.rewrite(replace)?;
                }
            }
        }
        Ok(())
    }

    /// Whether the expression can have side effects, or give different results within one
    /// statement.
    pub fn is_volatile(&self) -> bool {
        self.any(&mut |kind| match kind {
            ExprKind::External(_, signature, _) => signature.volatility == Volatility::Volatile,
            _ => false,
        })
    }

    /// Whether the expression has the same value for every row of one execution of its query.
    pub fn is_invariant(&self) -> bool {
        use ExprKind::{Aggregate, Column, SetElement, Window};
        !self.is_volatile()
            && !self.any(&mut |kind| {
                matches!(kind, Column(_) | Aggregate(_) | SetElement(_) | Window(_))
            })
    }
}
