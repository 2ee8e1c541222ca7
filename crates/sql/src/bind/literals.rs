//! Fixing the meaning of the dates and times in an expression that the catalog keeps as text.
//!
//! Every session that needs a default or a check reads its text again. What a literal such as
//! `'3/5/2024 14:00'` means depends on `DateStyle` and `TimeZone`, so it is respelt when the
//! expression is defined, in a form that all sessions read alike.

use std::collections::BTreeMap;

use wakeline_catalog::Table;
use wakeline_expr::Coercion;
use wakeline_types::Result;
use wakeline_value::{Category, IntervalForm, Style, Type, Value};

use super::expr::{Binder, Clause};
use super::scope::Scope;
use crate::syntax;

/// The text of an expression of type `ty`, with its literals respelt as `style` reads them. The
/// expression has been bound once already, and may mention the columns of `table`.
pub fn with_literals_fixed(
    text: &str,
    table: Option<&Table>,
    ty: Type,
    style: &Style,
) -> Result<String> {
    let scope = table.map(Scope::of_table).unwrap_or_default();
    let mut binder = Binder::new(&scope, style);
    binder.literal_types = Some(Vec::new());
    let bound =
        binder.bind(Clause::plain("stored expressions"), &syntax::parse_expression(text)?)?;
    bound.cast(ty, Coercion::Assignment, style)?;
    let literals = binder.literal_types.iter().flatten();
    let types: BTreeMap<_, _> =
        literals.filter_map(|(at, wanted)| Some((at.0, *wanted.get()?))).collect();
    syntax::respell_strings(text, |at, written| match types.get(&at.0) {
        Some(ty) => fixed_spelling(*ty, written, style),
        None => Ok(None),
    })
}

/// Gives nothing for a literal that can stay as it was written.
fn fixed_spelling(ty: Type, written: &str, style: &Style) -> Result<Option<String>> {
    let follows_style = match ty.element().unwrap_or(ty).category() {
        Category::DateTime => true,
        // Others stay, since a unit may follow them, as in `INTERVAL '3' DAY`.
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
