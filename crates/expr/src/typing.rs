//! Constructors for the forms of expression that SQL types by rules of their own.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Style, Type, Value};

use crate::composite::align_rows;
use crate::resolve::no_such_operator;
use crate::{Coercion, Comparison, Expr, ExprKind, can_cast};

/// The type that all of `types` convert to, or the first two that have none.
pub(crate) fn common_type(types: impl IntoIterator<Item = Type>) -> Result<Type, [Type; 2]> {
    let mut common = Type::Unknown;
    for ty in types {
        // Of types that convert both ways, text and oid lose nothing.
        let stays =
            matches!((common, ty), (Type::Text | Type::Oid, _) | (Type::Bpchar, Type::Varchar));
        let widens = can_cast(common, ty, Coercion::Implicit) && !stays;
        if widens && ty != Type::Unknown {
            common = ty;
        } else if !can_cast(ty, common, Coercion::Implicit) {
            return Err([common, ty]);
        }
    }
    Ok(if common == Type::Unknown { Type::Text } else { common })
}

/// Converts the alternatives of `construct`, such as `CASE`, to one type, and returns it.
pub fn unify(construct: &str, alternatives: &mut [&mut Expr], style: &Style) -> Result<Type> {
    let ty = common_type(alternatives.iter().map(|each| each.ty)).map_err(|[a, b]| {
        let message = format!("{construct} types {a} and {b} cannot be matched");
        Error::new(SqlState::DATATYPE_MISMATCH, message)
    })?;
    for alternative in alternatives {
        let original = std::mem::replace(*alternative, Expr::null(ty));
        **alternative = original.cast(ty, Coercion::Implicit, style)?;
    }
    Ok(ty)
}

/// Converts two operands to the type in which `comparison` compares them.
fn comparable(comparison: Comparison, a: Expr, b: Expr, style: &Style) -> Result<Box<[Expr; 2]>> {
    let tests_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
    if tests_equality && a.ty == Type::Xid && matches!(b.ty, Type::Int2 | Type::Int4) {
        return Ok(Box::new([a, b]));
    }
    let ty = common_type([a.ty, b.ty])
        .ok()
        .map(|ty| match ty {
            // A `real` would round the other operand.
            Type::Float4
                if [a.ty, b.ty].iter().any(|t| !matches!(t, Type::Float4 | Type::Unknown)) =>
            {
                Type::Float8
            }
            Type::Varchar => Type::Text,
            _ if ty.is_oid_alias() && a.ty != Type::Unknown && b.ty != Type::Unknown => Type::Oid,
            _ => ty,
        })
        .filter(|ty| ty.is_comparable())
        .filter(|ty| ty.category() != Category::Pseudo && (tests_equality || *ty != Type::Xid))
        .ok_or_else(|| no_such_operator(comparison.symbol(), &[a.ty, b.ty]))?;
    Ok(Box::new([a.cast(ty, Coercion::Implicit, style)?, b.cast(ty, Coercion::Implicit, style)?]))
}

impl Expr {
    /// Checks that this can be the argument of `construct`, such as `WHERE`, which takes a `ty`.
    pub fn argument_of(self, construct: &str, ty: Type, style: &Style) -> Result<Expr> {
        if !can_cast(self.ty, ty, Coercion::Assignment) {
            let message =
                format!("argument of {construct} must be type {ty}, not type {}", self.ty);
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
        }
        self.cast(ty, Coercion::Assignment, style)
    }

    /// Makes a literal that nothing has given a type into text.
    pub fn settled(self) -> Expr {
        Expr { ty: if self.ty == Type::Unknown { Type::Text } else { self.ty }, ..self }
    }

    pub fn compare(self, comparison: Comparison, other: Expr, style: &Style) -> Result<Expr> {
        if self.is_row() && other.is_row() {
            return self.compare_rows(comparison, other, style);
        }
        let pair = comparable(comparison, self, other, style)?;
        Ok(Expr::boolean(ExprKind::Compare(comparison, pair)))
    }

    pub fn distinct_from(mut self, mut other: Expr, style: &Style) -> Result<Expr> {
        if self.is_row() && other.is_row() {
            align_rows(&mut [&mut self, &mut other], style)?;
            return Ok(Expr::boolean(ExprKind::Distinct([self, other].into())));
        }
        Ok(Expr::boolean(ExprKind::Distinct(comparable(Comparison::Equal, self, other, style)?)))
    }

    pub fn negated_if(self, negated: bool) -> Expr {
        if negated { Expr::boolean(ExprKind::Not(Box::new(self))) } else { self }
    }

    /// Builds an expression that mentions this one many times but evaluates it once.
    pub fn shared(self, build: impl FnOnce(&Expr) -> Result<Expr>) -> Result<Expr> {
        use ExprKind::{Argument, Column, Constant, Parameter, Subject};
        if matches!(self.kind, Constant(_) | Parameter(_) | Argument(_) | Column(_) | Subject) {
            return build(&self);
        }
        let body = build(&Expr { kind: ExprKind::Subject, ty: self.ty })?;
        Ok(Expr { ty: body.ty, kind: ExprKind::With(Box::new([self, body])) })
    }

    /// `self IN (list)`. A list of literals is searched by bisection.
    pub fn member_of(self, list: Vec<Expr>, style: &Style) -> Result<Expr> {
        if self.is_row() && list.iter().all(Expr::is_row) {
            return self.member_of_rows(list, style);
        }
        let common = common_type([&self].into_iter().chain(&list).map(|each| each.ty));
        let literals = list.iter().all(|member| member.as_constant().is_some());
        if let Some(ty) = common.ok().filter(|ty| {
            literals
                && !ty.is_looked_up()
                && ty.is_comparable()
                && ty.category() != Category::Pseudo
        }) {
            let mut sorted = Vec::with_capacity(list.len());
            for member in &list {
                sorted.push(match member.as_constant() {
                    Some(value) if member.ty == ty => value.clone(),
                    Some(value) => crate::cast::convert(value.clone(), member.ty, ty, style)?,
                    None => Value::Null,
                });
            }
            sorted.sort_by(Value::compare);
            sorted.dedup_by(|a, b| a.compare(b).is_eq());
            let operand = Box::new(self.cast(ty, Coercion::Implicit, style)?);
            return Ok(Expr::boolean(ExprKind::In(operand, sorted)));
        }
        self.shared(|subject| {
            let equal = |member| subject.clone().compare(Comparison::Equal, member, style);
            Ok(Expr::boolean(ExprKind::Or(list.into_iter().map(equal).collect::<Result<_>>()?)))
        })
    }

    /// A searched `CASE`, from its conditions with their results.
    pub fn case(mut arms: Vec<[Expr; 2]>, mut otherwise: Expr, style: &Style) -> Result<Expr> {
        let mut results = vec![&mut otherwise];
        results.extend(arms.iter_mut().map(|[_, result]| result));
        let ty = unify("CASE", &mut results, style)?;
        let parts = arms.into_iter().flatten().chain([otherwise]).collect();
        Ok(Expr { kind: ExprKind::Case(parts), ty })
    }
}
