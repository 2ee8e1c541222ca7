//! `EXPLAIN`, which shows the plan of a statement, and with `ANALYZE` also runs it.

use std::time::{Duration, Instant};

use wakeline_expr::Expr;
use wakeline_types::{Error, Result};
use wakeline_value::Type;

use super::Bound;
use super::session::with_arguments;
use crate::ast::{ExplainOptions, SessionStatement, Statement};
use crate::bind::Parameters;
use crate::context::Context;
use crate::execute::Row;
use crate::output::ResultColumn;
use crate::plan::{Explanation, Plan, Query};
use crate::prepared::require_same_types;

pub fn explain(
    context: &mut Context,
    statement: &Statement,
    options: ExplainOptions,
) -> Result<Query> {
    let began = Instant::now();
    context.is_measuring = options.analyze;
    let bound = bind(context, statement);
    context.is_measuring = false;
    let unsupported = || Error::unsupported("EXPLAIN of anything but a query or a change of rows");
    let bound = bound?.ok_or_else(unsupported)?;
    let timed = |label: &str, time: Duration| {
        format!("{label} Time: {:.3} ms", time.as_secs_f64() * 1000.0)
    };
    let mut summary = vec![timed("Planning", began.elapsed())];
    let explanation = match &bound {
        Bound::Query(query) => Explanation::of_query(&query.plan, &context.style),
        Bound::Change(change) => Explanation::of_change(change, &context.style),
    };
    if options.analyze {
        let began = Instant::now();
        if let Some(mut rows) = bound.start(context)?.rows {
            let mut row = Row::new();
            while rows.next(context, &mut row)? {}
        }
        summary.push(timed("Execution", began.elapsed()));
    }
    let mut lines = explanation.lines(options);
    if options.summary.unwrap_or(options.analyze) {
        lines.append(&mut summary);
    }
    let rows = lines.into_iter().map(|line| vec![Expr::constant(line, Type::Text)]);
    let columns = vec![ResultColumn::computed("QUERY PLAN", Type::Text)];
    Ok(Query { plan: Plan::Values(rows.collect()), columns })
}

/// A prepared statement is planned for the given values, as its first execution would be.
fn bind(context: &mut Context, statement: &Statement) -> Result<Option<Bound>> {
    let Statement::Session(SessionStatement::Execute { name, arguments }) = statement else {
        return Bound::of(context, statement);
    };
    let prepared = context.prepared.get(name)?;
    let (statement, values) = with_arguments(context, name, &prepared, arguments)?;
    let bound =
        context.with_parameters(Parameters::Given(values), |context| Bound::of(context, statement));
    let bound = bound.map_err(Error::without_position)?;
    if let Some(bound) = &bound {
        require_same_types(prepared.columns.as_deref(), bound.columns())?;
    }
    Ok(bound)
}
