//! `EXPLAIN`, which plans a statement and does not run it.

use wakeline_expr::Expr;
use wakeline_types::{Error, Result};
use wakeline_value::Type;

use crate::ast::Statement;
use crate::bind;
use crate::context::Context;
use crate::output::ResultColumn;
use crate::plan::{Explanation, Plan, Query};

pub fn explain(context: &mut Context, statement: &Statement) -> Result<Query> {
    let mut explanation = Explanation::default();
    match statement {
        Statement::Query(query) => explanation.plan(&bind::query(context, query)?.plan),
        Statement::Insert(insert) => explanation.change(&bind::insert(context, insert)?),
        Statement::Update(update) => explanation.change(&bind::update(context, update)?),
        Statement::Delete(delete) => explanation.change(&bind::delete(context, delete)?),
        _ => return Err(Error::unsupported("EXPLAIN of anything but a query or a change of rows")),
    }
    let rows = explanation.lines.into_iter().map(|line| vec![Expr::constant(line, Type::Text)]);
    let columns = vec![ResultColumn::computed("QUERY PLAN", Type::Text)];
    Ok(Query { plan: Plan::Values(rows.collect()), columns })
}
