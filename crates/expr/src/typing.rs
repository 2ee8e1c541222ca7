//! Constructors for the expressions that have their own typing rules in SQL, such as `CASE` and
//! `IN`.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Style, Type, Value};

use crate::cast::convert;
use crate::composite::{align_rows, require_alike_records};
use crate::resolve::no_such_operator;
use crate::{Coercion, Comparison, Expr, ExprKind, can_cast};

/// Whether two types are in the same family. Types from different families have no common type.
fn are_related(a: Type, b: Type) -> bool {
    let stands_alone = |ty| matches!(ty, Type::Char | Type::Enum(_));
    let category = |ty: Type| ty.as_array().category();
    a == b || category(a) == category(b) && !stands_alone(a) && !stands_alone(b)
}

/// The type to which all of `types` can be cast implicitly. On failure, returns the first two types
/// that have no common type. If two types can be cast to each other, as `varchar` and `char` can,
/// the earlier one wins.
pub(crate) fn common_type(types: impl IntoIterator<Item = Type>) -> Result<Type, [Type; 2]> {
    let converts = |from, to| can_cast(from, to, Coercion::Implicit);
    let mut known = types.into_iter().filter(|ty| *ty != Type::Unknown);
    let Some(mut common) = known.next() else { return Ok(Type::Text) };
    for ty in known {
        if !are_related(common, ty) || !converts(ty, common) && !converts(common, ty) {
            return Err([common, ty]);
        }
        if !converts(ty, common) {
            common = ty;
        }
    }
    Ok(common)
}

/// Converts the alternatives of `construct`, such as `CASE`, to one type, and returns it.
pub fn unify(construct: &str, alternatives: &mut [&mut Expr], style: &Style) -> Result<Type> {
    let ty = common_type(alternatives.iter().map(|each| each.ty)).map_err(|[a, b]| {
        if are_related(a, b) {
            let message = format!("{construct} could not convert type {b} to {a}");
            return Error::new(SqlState::CANNOT_COERCE, message);
        }
        let message = format!("{construct} types {a} and {b} cannot be matched");
        Error::new(SqlState::DATATYPE_MISMATCH, message)
    })?;
    convert_all(alternatives, ty, style)
}

/// Converts operands that are compared with each other to one type, and returns it.
pub(crate) fn unify_for_comparison(operands: &mut [&mut Expr], style: &Style) -> Result<Type> {
    let mut known = operands.iter().map(|each| each.ty).filter(|ty| *ty != Type::Unknown);
    let first = known.next().unwrap_or(Type::Text);
    let ty = known.try_fold(first, |a, b| {
        operand_type(a, b).ok_or_else(|| no_such_operator(Comparison::Equal.symbol(), &[a, b]))
    })?;
    convert_all(operands, ty, style)
}

fn convert_all(exprs: &mut [&mut Expr], ty: Type, style: &Style) -> Result<Type> {
    for expr in exprs {
        let original = std::mem::replace(*expr, Expr::null(ty));
        **expr = original.cast(ty, Coercion::Implicit, style)?;
    }
    Ok(ty)
}

/// The type to which a comparison converts its operands. Unlike their common type, it does not
/// depend on which operand comes first.
fn operand_type(a: Type, b: Type) -> Option<Type> {
    use Type::{Bpchar, Char, Float4, Float8, Oid, Text, Unknown, Varchar};
    let is_string = |ty: Type| ty.category() == Category::String || ty == Char;
    Some(match (a, b) {
        (Varchar | Unknown, Varchar | Unknown) => Text,
        (known, Unknown) | (Unknown, known) => known,
        (Varchar, Bpchar) | (Bpchar, Varchar) => Bpchar,
        _ if a != b && is_string(a) && is_string(b) => Text,
        _ => match common_type([a, b]).ok()? {
            // Compare in `double precision`, because a cast to `real` would round the other
            // operand.
            Float4 if a != b => Float8,
            ty if ty.is_oid_alias() => Oid,
            ty => ty,
        },
    })
}

/// The type in which values of `a` and `b` are compared, if they can be.
pub(crate) fn comparison_type(a: Type, b: Type) -> Option<Type> {
    operand_type(a, b).filter(|ty| ty.is_comparable() && ty.category() != Category::Pseudo)
}

/// Converts two operands to the type in which `comparison` compares them.
fn comparable(comparison: Comparison, a: Expr, b: Expr, style: &Style) -> Result<Box<[Expr; 2]>> {
    let tests_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
    if tests_equality && a.ty == Type::Xid && matches!(b.ty, Type::Int2 | Type::Int4) {
        return Ok(Box::new([a, b]));
    }
    if (a.ty, b.ty) == (Type::Record, Type::Record) {
        return require_alike_records(&a, &b).map(|()| Box::new([a, b]));
    }
    let ty = comparison_type(a.ty, b.ty)
        .filter(|ty| tests_equality || *ty != Type::Xid)
        .ok_or_else(|| no_such_operator(comparison.symbol(), &[a.ty, b.ty]))?;
    Ok(Box::new([a.cast(ty, Coercion::Implicit, style)?, b.cast(ty, Coercion::Implicit, style)?]))
}

/// Casts the members of an `IN` list that do not depend on the row to their common type with the
/// operand. This does nothing unless there are several such members and they have a common type.
fn unify_members(operand: Type, list: &mut [Expr], style: &Style) -> Result<()> {
    use ExprKind::{Aggregate, Column, Window};
    let reads_row = |member: &Expr| {
        member.any(&mut |kind| matches!(kind, Column(_) | Aggregate(_) | Window(_)))
    };
    let mut fixed: Vec<_> = list.iter_mut().filter(|member| !reads_row(member)).collect();
    let types = std::iter::once(operand).chain(fixed.iter().map(|member| member.ty));
    let Some(ty) = common_type(types).ok().filter(|_| fixed.len() > 1) else { return Ok(()) };
    for member in &mut fixed {
        **member = match member.as_constant() {
            // A constant is converted now and stays a constant, so that the list can use a binary
            // search.
            Some(value) if !ty.is_looked_up() => {
                Expr::constant(convert(value.clone(), member.ty, ty, style)?, ty)
            }
            _ => (**member).clone().cast(ty, Coercion::Implicit, style)?,
        };
    }
    Ok(())
}

impl Expr {
    /// Casts this to `ty`, as the argument of a `construct` such as `WHERE`. Fails if there is no
    /// assignment cast.
    pub fn argument_of(self, construct: &str, ty: Type, style: &Style) -> Result<Expr> {
        if !can_cast(self.ty, ty, Coercion::Assignment) {
            let message =
                format!("argument of {construct} must be type {ty}, not type {}", self.ty);
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
        }
        self.cast(ty, Coercion::Assignment, style)
    }

    /// Gives the type `text` to a literal whose type is still unknown.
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

    /// Builds an expression that may refer to this one many times, but evaluates it only once.
    pub fn shared(self, build: impl FnOnce(&Expr) -> Result<Expr>) -> Result<Expr> {
        use ExprKind::{Argument, Column, Constant, Parameter, Subject};
        if matches!(self.kind, Constant(_) | Parameter(_) | Argument(_) | Column(_) | Subject) {
            return build(&self);
        }
        let body = build(&Expr { kind: ExprKind::Subject, ty: self.ty })?;
        Ok(Expr { ty: body.ty, kind: ExprKind::With(Box::new([self, body])) })
    }

    /// Builds `self IN (list)`. A list of literals uses a binary search.
    pub fn member_of(self, mut list: Vec<Expr>, style: &Style) -> Result<Expr> {
        if self.is_row() && list.iter().all(Expr::is_row) {
            return self.member_of_rows(list, style);
        }
        unify_members(self.ty, &mut list, style)?;
        let compared_as = |member: &Expr| comparison_type(self.ty, member.ty);
        if let Some(ty) = list.first().and_then(compared_as).filter(|ty| !ty.is_looked_up())
            && list.iter().all(|it| it.as_constant().is_some() && compared_as(it) == Some(ty))
        {
            let members = list.iter().filter_map(|member| {
                member.as_constant().map(|value| convert(value.clone(), member.ty, ty, style))
            });
            let members = members.collect::<Result<_>>()?;
            return Ok(self.cast(ty, Coercion::Implicit, style)?.one_of(members));
        }
        self.shared(|subject| {
            let equal = |member| subject.clone().compare(Comparison::Equal, member, style);
            Ok(Expr::boolean(ExprKind::Or(list.into_iter().map(equal).collect::<Result<_>>()?)))
        })
    }

    /// Builds a test of whether this equals any of `members`, which must have the same type.
    pub fn one_of(self, mut members: Vec<Value>) -> Expr {
        members.sort_by(Value::compare);
        members.dedup_by(|a, b| a.compare(b).is_eq());
        Expr::boolean(ExprKind::In(Box::new(self), members.into()))
    }

    /// `NULLIF(self, excluded)`. Its result is the value as it was converted for the comparison.
    pub fn null_if(self, excluded: Expr, style: &Style) -> Result<Expr> {
        let own = self.ty;
        let other = excluded.ty;
        // PostgreSQL has cross-type operators for these types, so it compares them without a cast.
        let is_compared_as_it_is = own.is_integer() && other.is_integer()
            || matches!(own, Type::Name | Type::Float4)
            || own.category() == Category::DateTime;
        let value = match comparison_type(own, other).filter(|_| !is_compared_as_it_is) {
            Some(ty) => self.cast(ty, Coercion::Implicit, style)?,
            None => self,
        };
        value.shared(|subject| {
            let equal = subject.clone().compare(Comparison::Equal, excluded, style)?;
            Expr::case(vec![[equal, Expr::null(subject.ty)]], subject.clone(), style)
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
