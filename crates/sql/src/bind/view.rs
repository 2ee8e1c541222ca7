//! Binding a view, which is read as a subquery with its owner's privileges.

use wakeline_catalog::UserView;
use wakeline_engine::RowLock;
use wakeline_types::{Error, Result};

use super::nesting::{Nesting, Reader};
use super::query::locked_query;
use super::scope::Scope;
use crate::plan::Plan;
use crate::syntax;

/// What a view adds to the depth of a statement, and what each level of its parentheses adds.
const VIEW_DEPTH: usize = 40;
const LEVEL_DEPTH: usize = 4;

pub(super) fn scan_view(
    nesting: Nesting,
    view: &UserView,
    lock: Option<RowLock>,
) -> Result<(Plan, Scope)> {
    nesting.deepen(VIEW_DEPTH + LEVEL_DEPTH * deepest_parenthesis(&view.query))?;
    let reader = match nesting.reader {
        Reader::Nobody => Reader::Nobody,
        _ if runs_as_invoker(view) => Reader::Role(nesting.context.current_user()),
        _ => Reader::Role(view.owner),
    };
    let inner = Nesting { frame: None, ctes: None, notes: None, is_top: false, reader, ..nesting };
    let bound = syntax::parse_query(&view.query)
        .and_then(|query| locked_query(inner, &query, &[], lock))
        .map_err(Error::without_position)?;
    Ok((bound.plan, Scope::of_columns(view.id, [&view.schema, &view.name], &view.columns)))
}

pub fn runs_as_invoker(view: &UserView) -> bool {
    let value = view.options.iter().find_map(|option| option.strip_prefix("security_invoker="));
    value.is_some_and(|value| {
        let truth =
            wakeline_value::Value::parse(wakeline_value::Type::Bool, value, &Default::default());
        truth == Ok(true.into())
    })
}

fn deepest_parenthesis(text: &str) -> usize {
    let outside_quotes = text.split('\'').step_by(2).flat_map(str::bytes);
    let depths = outside_quotes.scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'(')).saturating_sub(usize::from(byte == b')'));
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}
