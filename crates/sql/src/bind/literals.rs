//! Making the date and time literals of a stored expression independent of session settings.
//!
//! The catalog stores defaults and checks as text, which every session parses again. The meaning of
//! a literal such as `'3/5/2024 14:00'` depends on `DateStyle` and `TimeZone`. So when the
//! expression is defined, the literal is rewritten in a form that all sessions read alike.

use std::collections::BTreeMap;

use wakeline_catalog::Table;
use wakeline_expr::{Coercion, Expr};
use wakeline_types::{Error, Result};
use wakeline_value::{Category, IntervalForm, Style, Type, Value};

use super::expr::{Binder, Clause};
use super::scope::Scope;
use crate::syntax;

/// Returns the text of an expression of type `ty`, with its date and time literals rewritten to
/// keep the meaning that they have under `style`. The expression must have been bound successfully
/// before. It may refer to the columns of `table`.
pub fn with_literals_fixed(
    text: &str,
    table: Option<&Table>,
    ty: Type,
    style: &Style,
) -> Result<String> {
    let scope = table.map(Scope::of_table).unwrap_or_default();
    let bind = |binder: &mut Binder, text: &str| {
        let expr = syntax::parse_expression(text)?;
        binder.bind(Clause::plain("stored expressions"), &expr)?.cast(
            ty,
            Coercion::Assignment,
            style,
        )
    };
    let original = bind(&mut Binder::new(&scope, style), text)?;
    if !involves_time(&original) {
        return Ok(text.to_owned());
    }

    // Bind the literals as parameters, to learn which type is inferred for each.
    let mut binder = Binder::new(&scope, style);
    binder.literal_types = Some(Vec::new());
    bind(&mut binder, text).map_err(|_| two_types())?;
    let literals = binder.literal_types.iter().flatten();
    let types: BTreeMap<_, _> =
        literals.filter_map(|(at, wanted)| Some((at.0, *wanted.get()?))).collect();
    let fixed = syntax::respell_strings(text, |at, written| match types.get(&at.0) {
        Some(ty) => fixed_spelling(*ty, written, style),
        None => Ok(None),
    })?;

    // The trees are compared as text, since a NaN in one is not equal to itself.
    let rebound = bind(&mut Binder::new(&scope, style), &fixed)?;
    if format!("{rebound:?}") == format!("{original:?}") { Ok(fixed) } else { Err(two_types()) }
}

fn involves_time(expr: &Expr) -> bool {
    let category = expr.ty.element().unwrap_or(expr.ty).category();
    matches!(category, Category::DateTime | Category::Timespan)
        || expr.operands().iter().any(involves_time)
}

/// The error for a literal on the left of `BETWEEN` or `IN` that is parsed as a different type in
/// each comparison. No single rewritten form would suit all of them.
fn two_types() -> Error {
    Error::unsupported("a literal that is read as two types in a stored expression")
        .hint("Cast the literal before BETWEEN or IN to one type.")
}

/// The literal in a form that no setting affects, or `None` if it can stay as it was written.
fn fixed_spelling(ty: Type, written: &str, style: &Style) -> Result<Option<String>> {
    let follows_style = match ty.element().unwrap_or(ty).category() {
        Category::DateTime => true,
        // Rewrite an interval only if `IntervalStyle` affects it. The others must stay as they are,
        // since a unit may follow them, as in `INTERVAL '3' DAY`.
        Category::Timespan => {
            let mut standard = Style::default();
            standard.forms.interval = IntervalForm::SqlStandard;
            Value::parse(ty, written, &standard) != Value::parse(ty, written, &Style::default())
        }
        _ => false,
    };
    if !follows_style {
        return Ok(None);
    }
    Ok(Some(Value::parse(ty, written, style)?.to_text(&Style::default())))
}
