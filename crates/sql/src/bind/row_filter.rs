//! Binding a publication's row filter, which must not depend on settings.
//!
//! A walsender evaluates the filter long after the row was written, with its own settings. A
//! subscriber also sends the filter's text back to copy the table. Both must get the same result.

use wakeline_catalog::{Filter, Table};
use wakeline_expr::{Expr, ExprKind, StoredExpr};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Type};

use super::expr::{Binder, Clause};
use super::scope::Scope;
use super::{RowExpression, purity::follows_settings};
use crate::ast::{self, Locate};
use crate::context::Context;
use crate::dictionary::Dictionary;
use crate::plan::columns_of;

const MUTABLE: &str = "User-defined or built-in mutable functions are not allowed.";
const NOT_SIMPLE: &str = "Only columns, constants, built-in operators, built-in data types, \
    built-in collations, and immutable built-in functions are allowed.";

pub fn row_filter(context: &Context, table: &Table, condition: &ast::Expr) -> Result<Filter> {
    let invalid = |detail| {
        let message = "invalid publication WHERE expression";
        condition.at.mark(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message).detail(detail))
    };
    let bound = Binder::new(context, &Scope::of_table(table))
        .bind(Clause::plain("WHERE"), condition)?
        .argument_of("PUBLICATION WHERE", Type::Bool, &context.style)
        .at(condition.at)?;
    if let Some(detail) = rejection_reason(&bound) {
        return Err(invalid(detail));
    }
    let mut columns = columns_of([&bound]);
    columns.sort_unstable();
    columns.dedup();
    let filter = Filter { condition: StoredExpr::new(&bound)?, columns };
    let text = Dictionary::of(context)?.row_filter(table, &filter);
    let read_back = |text: String| {
        RowExpression::check(table).bind_written(context, &crate::syntax::parse_expression(&text)?)
    };
    match text.and_then(read_back) {
        Ok(_) => Ok(filter),
        Err(_) => Err(invalid("It is too complex to be printed for subscribers and read back.")),
    }
}

fn rejection_reason(expr: &Expr) -> Option<&'static str> {
    let own = match &expr.kind {
        ExprKind::External(..) => Some(MUTABLE),
        ExprKind::Call(function, _)
            if matches!(function.signature.name, "element" | "slice" | "json_member") =>
        {
            Some(NOT_SIMPLE)
        }
        ExprKind::Call(function, operands) => {
            follows_settings(function.signature.name, operands).then_some(MUTABLE)
        }
        ExprKind::Cast(operand, to) => cast_rejection_reason(operand.ty, *to),
        ExprKind::Quantified(_, quantifier) => rejection_reason(&quantifier.test),
        ExprKind::Field(..) => Some(NOT_SIMPLE),
        _ => None,
    };
    let is_built_in = expr.ty.is_storable() && expr.ty.user_type().is_none();
    let is_plain = is_built_in || matches!(expr.ty, Type::Unknown | Type::Record);
    own.or((!is_plain).then_some(NOT_SIMPLE))
        .or_else(|| expr.operands().iter().find_map(rejection_reason))
}

fn cast_rejection_reason(from: Type, to: Type) -> Option<&'static str> {
    let is_string = |ty: Type| ty.category() == Category::String || ty == Type::Char;
    match from.element().zip(to.element()) {
        Some((from, to)) => cast_rejection_reason(from, to),
        None if is_string(from) != is_string(to) && from != Type::Bool => Some(NOT_SIMPLE),
        None => [from, to].contains(&Type::Timestamptz).then_some(MUTABLE),
    }
}
