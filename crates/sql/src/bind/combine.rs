//! Binding `UNION`, `INTERSECT` and `EXCEPT`.

use wakeline_expr::{Coercion, Expr, ExprKind, unify};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type};

use super::nesting::Nesting;
use super::query::{ENTRIES_MAX, locked_query};
use crate::ast::{self, SetOperator};
use crate::output::ResultColumn;
use crate::plan::{Plan, Query, Select};

pub fn combination(nesting: Nesting, written: &ast::Combination) -> Result<Query> {
    let ast::Combination { operator, all, sides: [left, right] } = written;
    let left = side(nesting, left)?;
    let right = side(nesting, right)?;
    let style = &nesting.context.style;
    let columns = common_columns(*operator, &left, &right, style)?;
    let sides = Box::new([converted(left, &columns, style)?, converted(right, &columns, style)?]);
    let plan = match operator {
        SetOperator::Union if *all => Plan::Append(sides),
        SetOperator::Union => Plan::Append(sides).distinct(),
        _ => Plan::SetOp { sides, keeps_common: *operator == SetOperator::Intersect, all: *all },
    };
    Ok(Query { plan, columns })
}

/// Binds one side of a set operation. Its literals keep the type `unknown`, so that the other side
/// can determine their types.
pub fn side(nesting: Nesting, query: &ast::Query) -> Result<Query> {
    static UNTYPED: [Type; ENTRIES_MAX] = [Type::Unknown; ENTRIES_MAX];
    locked_query(Nesting { is_top: false, ..nesting }, query, &UNTYPED, None)
}

pub fn common_columns(
    operator: SetOperator,
    left: &Query,
    right: &Query,
    style: &Style,
) -> Result<Vec<ResultColumn>> {
    if left.columns.len() != right.columns.len() {
        let message =
            format!("each {} query must have the same number of columns", operator.name());
        return Err(Error::new(SqlState::SYNTAX_ERROR, message));
    }
    let common = |(a, b): (&ResultColumn, &ResultColumn)| {
        let ty =
            unify(operator.name(), &mut [&mut Expr::null(a.ty), &mut Expr::null(b.ty)], style)?;
        let mut column = ResultColumn::computed(&a.name, ty);
        column.source.is_collated_c = a.source.is_collated_c || b.source.is_collated_c;
        column.source.foreign = a.source.foreign.filter(|_| a.source.foreign == b.source.foreign);
        Ok(column)
    };
    left.columns.iter().zip(&right.columns).map(common).collect()
}

/// The plan of `query`, with its output cast to the types of `columns`.
pub fn converted(query: Query, columns: &[ResultColumn], style: &Style) -> Result<Plan> {
    let pairs = || query.columns.iter().zip(columns);
    if pairs().all(|(from, to)| from.ty == to.ty) {
        return Ok(query.plan);
    }
    // Cast each parameter directly, because that is how its type is inferred.
    if let Plan::Select(select) = &query.plan {
        let is_parameter = |output: &Expr| matches!(output.kind, ExprKind::Parameter(_));
        for (output, to) in select.outputs.iter().zip(columns).filter(|pair| is_parameter(pair.0)) {
            output.clone().cast(to.ty, Coercion::Explicit, style)?;
        }
    }
    let convert = |(place, (from, to)): (_, (&ResultColumn, &ResultColumn))| {
        Expr::column(place, from.ty).settled().cast(to.ty, Coercion::Explicit, style)
    };
    let outputs = pairs().enumerate().map(convert).collect::<Result<_>>()?;
    Ok(Plan::Select(Select::projection(query.plan, outputs).into()))
}
