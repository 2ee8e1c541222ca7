//! Expressions kept in the catalog for readers that have no SQL parser.
//!
//! An expression is stored as a flat list in postfix order, so its JSON stays shallow however deep
//! the expression is. A function is identified by its name and parameter types, and constants are
//! stored as text, so the form stays valid across releases.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};
use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Style, Type, UserType, Value, row};

use crate::functions::{ASCII_FUNCTIONS, FORM_FUNCTIONS};
use crate::{
    Comparison, Environment, Expr, ExprKind, ExternalId, FUNCTIONS, PureFunction, Quantifier,
};

/// The limit on the depth of a stored expression. It is evaluated recursively, on threads with less
/// stack than those that run statements.
const DEPTH_MAX: usize = 200;

/// An expression of a row's columns, constants and pure functions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredExpr(Vec<Step>);

/// An operation, the type of its result, and how many earlier results it takes as operands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Step(Operation, Type, usize);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Constant(Option<String>),
    /// A constant of an enum or of its array, as a row stores it. Its text would need the catalog.
    Labels(Vec<u8>),
    Column(usize),
    Call(String, Vec<Type>),
    /// A call whose operands have the collation `C`.
    AsciiCall(String, Vec<Type>),
    Cast(Type),
    Compare(String),
    Distinct,
    IsNull,
    Not,
    And,
    Or,
    In(Vec<Option<String>>),
    /// `Any` and `All` take the test of one element as a third operand.
    Any,
    All,
    Case,
    Coalesce,
    Greatest,
    Least,
    With,
    Subject,
}

impl StoredExpr {
    /// Fails if `expr` needs more than its input row.
    pub fn new(expr: &Expr) -> Result<StoredExpr> {
        let mut steps = Vec::new();
        flatten(expr, DEPTH_MAX, &mut steps)?;
        Ok(StoredExpr(steps))
    }

    pub fn load(&self) -> Result<Expr> {
        let mut results: Vec<Expr> = Vec::new();
        for Step(operation, ty, operands) in &self.0 {
            let operands =
                results.split_off(results.len().checked_sub(*operands).ok_or_else(damaged)?);
            results.push(Expr { kind: build(operation, *ty, operands)?, ty: *ty });
        }
        exactly(results).map(|[whole]| whole)
    }

    /// The type of the result.
    pub fn ty(&self) -> Type {
        self.0.last().map_or(Type::Unknown, |step| step.1)
    }

    /// Applies `replace` to each enum that the expression mentions.
    pub fn map_user_types(&mut self, replace: impl Fn(UserType) -> UserType) {
        for Step(operation, ty, _) in &mut self.0 {
            *ty = ty.map_user_type(&replace);
            if let Operation::Cast(to) = operation {
                *to = to.map_user_type(&replace);
            }
        }
    }
}

fn flatten(expr: &Expr, depth: usize, steps: &mut Vec<Step>) -> Result<()> {
    let depth = depth.checked_sub(1).ok_or_else(|| {
        let message = format!("a stored expression can be nested at most {DEPTH_MAX} deep");
        Error::new(SqlState::STATEMENT_TOO_COMPLEX, message)
    })?;
    let mut operands: Vec<&Expr> = expr.operands().iter().collect();
    let operation = match &expr.kind {
        ExprKind::Constant(value) if expr.ty.user_type().is_some() && !value.is_null() => {
            let mut bytes = Vec::new();
            row::encode_field(value, &mut bytes);
            Operation::Labels(bytes)
        }
        ExprKind::Constant(value) => Operation::Constant(to_stored_text(value)),
        ExprKind::Column(place) => Operation::Column(*place),
        ExprKind::Call(function, _) => {
            let is_ascii = function.signature.has_ascii_case;
            let call = if is_ascii { Operation::AsciiCall } else { Operation::Call };
            call(function.signature.name.to_owned(), parameter_types(function))
        }
        ExprKind::Cast(_, to) => Operation::Cast(*to),
        ExprKind::Compare(comparison, _) => Operation::Compare(comparison.symbol().to_owned()),
        ExprKind::Distinct(_) => Operation::Distinct,
        ExprKind::IsNull(_) => Operation::IsNull,
        ExprKind::Not(_) => Operation::Not,
        ExprKind::And(_) => Operation::And,
        ExprKind::Or(_) => Operation::Or,
        ExprKind::In(_, members) => Operation::In(members.iter().map(to_stored_text).collect()),
        ExprKind::Quantified(_, quantifier) => {
            operands.push(&quantifier.test);
            if quantifier.all { Operation::All } else { Operation::Any }
        }
        ExprKind::Case(_) => Operation::Case,
        ExprKind::Coalesce(_) => Operation::Coalesce,
        ExprKind::Extreme(Ordering::Greater, _) => Operation::Greatest,
        ExprKind::Extreme(..) => Operation::Least,
        ExprKind::With(_) => Operation::With,
        ExprKind::Subject => Operation::Subject,
        _ => return Err(needs_session()),
    };
    for operand in &operands {
        flatten(operand, depth, steps)?;
    }
    steps.push(Step(operation, expr.ty, operands.len()));
    Ok(())
}

fn build(operation: &Operation, ty: Type, operands: Vec<Expr>) -> Result<ExprKind> {
    let only = |operands| exactly(operands).map(|[only]| Box::new(only));
    let pair = |operands| exactly(operands).map(Box::new);
    Ok(match operation {
        Operation::Constant(text) => ExprKind::Constant(read(text, ty)?),
        Operation::Labels(bytes) => ExprKind::Constant(row::decode_field(ty, bytes)?),
        Operation::Column(place) => ExprKind::Column(*place),
        Operation::Call(name, types) | Operation::AsciiCall(name, types) => {
            let is_ascii = matches!(operation, Operation::AsciiCall(..));
            let table = if is_ascii { &ASCII_FUNCTIONS } else { &FUNCTIONS };
            let mut overloads = table.overloads(name).chain(FORM_FUNCTIONS.overloads(name));
            let found = overloads.find(|(_, function)| parameter_types(function) == *types);
            ExprKind::Call(found.ok_or_else(damaged)?.1, operands)
        }
        Operation::Cast(to) => ExprKind::Cast(only(operands)?, *to),
        Operation::Compare(symbol) => {
            ExprKind::Compare(Comparison::from_symbol(symbol).ok_or_else(damaged)?, pair(operands)?)
        }
        Operation::Distinct => ExprKind::Distinct(pair(operands)?),
        Operation::IsNull => ExprKind::IsNull(only(operands)?),
        Operation::Not => ExprKind::Not(only(operands)?),
        Operation::And => ExprKind::And(operands),
        Operation::Or => ExprKind::Or(operands),
        Operation::In(members) => {
            let operand = only(operands)?;
            let members =
                members.iter().map(|text| read(text, operand.ty)).collect::<Result<_>>()?;
            ExprKind::In(operand, members)
        }
        Operation::Any | Operation::All => {
            let [left, array, test] = exactly(operands)?;
            let quantifier = Quantifier { all: *operation == Operation::All, test };
            ExprKind::Quantified([left, array].into(), quantifier.into())
        }
        Operation::Case => ExprKind::Case(operands),
        Operation::Coalesce => ExprKind::Coalesce(operands),
        Operation::Greatest => ExprKind::Extreme(Ordering::Greater, operands),
        Operation::Least => ExprKind::Extreme(Ordering::Less, operands),
        Operation::With => ExprKind::With(pair(operands)?),
        Operation::Subject => ExprKind::Subject,
    })
}

fn parameter_types(function: &PureFunction) -> Vec<Type> {
    let signature = &function.signature;
    signature.parameters.iter().map(|parameter| parameter.ty).chain(signature.variadic).collect()
}

fn to_stored_text(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.to_text(&Style::default()))
}

fn read(text: &Option<String>, ty: Type) -> Result<Value> {
    text.as_ref().map_or(Ok(Value::Null), |text| Value::parse(ty, text, &Style::default()))
}

fn exactly<const N: usize>(operands: Vec<Expr>) -> Result<[Expr; N]> {
    operands.try_into().map_err(|_| damaged())
}

fn damaged() -> Error {
    Error::corrupt("invalid expression in the catalog")
}

fn needs_session() -> Error {
    Error::unsupported("a stored expression that needs more than a row")
}

/// An [`Environment`] without a session, which is all that a stored expression needs.
pub struct Detached<'a> {
    pub style: &'a Style,
    pub backend: &'a Backend,
}

impl Environment for Detached<'_> {
    fn style(&self) -> &Style {
        self.style
    }

    fn backend(&self) -> &Backend {
        self.backend
    }

    fn call(&mut self, _: ExternalId, _: &[Value]) -> Result<Value> {
        Err(needs_session())
    }
}
