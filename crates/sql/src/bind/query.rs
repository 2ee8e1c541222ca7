//! Binding `SELECT` and `VALUES`.

use wakeline_expr::{Coercion, Expr, ExprKind, unify};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use super::expr::{Binder, Clause, has_aggregate, has_set, intern};
use super::relation::{Relation, read_relation};
use super::scope::Scope;
use crate::ast::{self, Locate, Location, QueryBody, Source, Target};
use crate::context::Context;
use crate::output::ResultColumn;
use crate::plan::{self, Grouping, Plan, Query, Scan, Select, SortKey, Window};

/// The most that a select list, an `ORDER BY` or a `GROUP BY` may have.
const ENTRIES_MAX: usize = 1664;

pub fn query(context: &mut Context, query: &ast::Query) -> Result<Query> {
    query_for(context, query, &[])
}

/// A literal in the select list takes its type from `expected`, if that reaches so far.
pub(super) fn query_for(
    context: &mut Context,
    query: &ast::Query,
    expected: &[Type],
) -> Result<Query> {
    let style = &context.style.clone();
    let whole_rows;
    let (select, (source, scope)) = match &query.body {
        QueryBody::Select(select) => match &select.from {
            Some(item) => (&**select, from_item(context, item)?),
            None => (&**select, (Plan::one_row(Vec::new()), Scope::default())),
        },
        QueryBody::Values(rows) => {
            let targets = vec![Target::All { table: None, at: Location::default() }];
            whole_rows = ast::Select { targets, ..ast::Select::default() };
            (&whole_rows, values(rows, style)?)
        }
    };
    check_length("ORDER BY", query.order_by.len())?;
    check_length("GROUP BY", select.group_by.len())?;

    let binder = &mut Binder::new(&scope, style);
    let outputs = Outputs::bind(binder, &scope, Clause::OUTPUT, &select.targets, expected, style)?;
    let filter = select.filter.as_ref().map(|each| binder.condition(Clause::plain("WHERE"), each));
    let having = select.having.as_ref().map(|each| binder.condition(Clause::HAVING, each));
    let (filter, having) = (filter.transpose()?, having.transpose()?);
    let order = query.order_by.iter().map(|key| outputs.sort_key(binder, key, select.distinct));
    let order = order.collect::<Result<_>>()?;
    let keys = select.group_by.iter().map(|key| outputs.group_key(binder, &scope, key));
    let keys: Vec<_> = keys.collect::<Result<_>>()?;

    let columns = outputs.columns();
    let mut bound = Select {
        source,
        filter,
        grouping: None,
        sets: std::mem::take(&mut binder.sets),
        outputs: outputs.exprs,
        distinct: select.distinct,
        order,
        window: Window {
            offset: row_count(&scope, "OFFSET", query.offset.as_ref(), style)?,
            limit: row_count(&scope, "LIMIT", query.limit.as_ref(), style)?,
        },
    };
    if !keys.is_empty() || having.is_some() || !binder.aggregates.is_empty() {
        let aggregates = std::mem::take(&mut binder.aggregates);
        bound.grouping = Some(group(&mut bound, Grouping { keys, aggregates, having }, &scope)?);
    }
    Ok(Query { plan: plan::select(bound)?, columns })
}

fn check_length(list: &str, length: usize) -> Result<()> {
    if length <= ENTRIES_MAX {
        return Ok(());
    }
    let message = format!("{list} can have at most {ENTRIES_MAX} entries");
    Err(Error::new(SqlState::TOO_MANY_COLUMNS, message))
}

fn from_item(context: &mut Context, item: &ast::FromItem) -> Result<(Plan, Scope)> {
    let (plan, scope) = match &item.source {
        Source::Relation(name) => match read_relation(context, name)? {
            Relation::Table(table) => {
                let scope = Scope::of_table(&table);
                (Plan::Scan(Scan::whole(table)), scope)
            }
            Relation::View(view) => {
                (Plan::View(view), Scope::new(Some(view.name), view.columns.iter().copied()))
            }
        },
        Source::Function(call) => table_function(call, item.alias.as_deref(), &context.style)?,
        Source::Query(inner) => {
            let Query { plan, columns } = query(context, inner)?;
            (plan, Scope::new(None, columns.into_iter().map(|column| (column.name, column.ty))))
        }
    };
    Ok((plan, scope.renamed(item.alias.as_ref(), &item.column_aliases)?))
}

/// A function as a table. Records are spread over columns.
fn table_function(call: &ast::Call, alias: Option<&str>, style: &Style) -> Result<(Plan, Scope)> {
    let (name, nothing) = (call.function.name.as_str(), Scope::default());
    let mut binder = Binder::new(&nothing, style);
    let result = binder.table_function(call)?;
    let fields = binder.fields_of(&result);
    let plan = match result.kind {
        ExprKind::SetElement(_) => Plan::Expand(Plan::one_row(Vec::new()).into(), binder.sets),
        _ if has_set(&result) => return Err(Error::unsupported("a set as an argument in FROM")),
        _ => Plan::one_row(vec![result.clone()]),
    };
    if fields.is_empty() {
        return Ok((plan, Scope::new(Some(name), [(alias.unwrap_or(name), result.ty)])));
    }
    let field = |(place, (_, ty)): (usize, &(&str, Type))| Expr {
        kind: ExprKind::Field(Expr::column(0, Type::Record).into(), place),
        ty: *ty,
    };
    let plan = Plan::Project(plan.into(), fields.iter().enumerate().map(field).collect());
    Ok((plan, Scope::new(Some(name), fields.iter().copied())))
}

/// The number of values in each row, which must be the same for all.
pub(super) fn row_width(rows: &[Vec<ast::Expr>]) -> Result<usize> {
    let width = rows.first().map_or(0, Vec::len);
    check_length("a row of VALUES", width)?;
    match rows.iter().find(|row| row.len() != width) {
        Some(row) => {
            Err(Error::new(SqlState::SYNTAX_ERROR, "VALUES lists must all be the same length"))
                .at(row.first().map(|value| value.at).unwrap_or_default())
        }
        None => Ok(width),
    }
}

fn values(rows: &[Vec<ast::Expr>], style: &Style) -> Result<(Plan, Scope)> {
    let (width, nothing) = (row_width(rows)?, Scope::default());
    let mut binder = Binder::new(&nothing, style);
    let mut bind = |value| binder.bind(Clause::plain("VALUES"), value);
    let bound = rows.iter().map(|row| row.iter().map(&mut bind).collect());
    let mut bound: Vec<Vec<Expr>> = bound.collect::<Result<_>>()?;
    let mut columns = Vec::with_capacity(width);
    for place in 0..width {
        let mut column: Vec<_> = bound.iter_mut().map(|row| &mut row[place]).collect();
        columns.push((format!("column{}", place + 1), unify("VALUES", &mut column, style)?));
    }
    Ok((Plan::Values(bound), Scope::new(None, columns)))
}

fn row_count(
    scope: &Scope,
    clause: &'static str,
    count: Option<&ast::Expr>,
    style: &Style,
) -> Result<Option<Expr>> {
    let Some(count) = count else { return Ok(None) };
    let bound = Binder::new(scope, style).bind(Clause::plain(clause), count)?;
    if bound.any(&mut |kind| matches!(kind, ExprKind::Column(_))) {
        let message = format!("argument of {clause} must not contain variables");
        return Err(count.at.mark(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message)));
    }
    bound.argument_of(clause, Type::Int8, style).map(Some).at(count.at)
}

/// A select list or a `RETURNING` list, with `*` spelled out.
#[derive(Default)]
pub(super) struct Outputs {
    names: Vec<String>,
    pub exprs: Vec<Expr>,
}

impl Outputs {
    pub fn bind(
        binder: &mut Binder,
        scope: &Scope,
        clause: Clause,
        targets: &[Target],
        expected: &[Type],
        style: &Style,
    ) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        for target in targets {
            match target {
                Target::All { table, at } => {
                    scope.check_qualifier(table.as_deref()).at(*at)?;
                    if scope.table.is_none() && scope.columns.is_empty() {
                        let message = "SELECT * with no tables specified is not valid";
                        return Err(at.mark(Error::new(SqlState::SYNTAX_ERROR, message)));
                    }
                    for column in &scope.columns {
                        outputs.names.push(column.name.clone());
                        outputs.exprs.push(Expr::column(column.place, column.ty));
                    }
                }
                Target::Expr { expr, alias } => {
                    let bound = binder.bind(clause, expr)?;
                    let bound = match (bound.ty, expected.get(outputs.exprs.len())) {
                        (Type::Unknown, Some(ty)) => bound.cast(*ty, Coercion::Implicit, style),
                        _ => Ok(bound.settled()),
                    };
                    outputs.exprs.push(bound.at(expr.at)?);
                    outputs
                        .names
                        .push(alias.clone().unwrap_or_else(|| column_name(expr).to_owned()));
                }
            }
            check_length("a select list", outputs.exprs.len())?;
        }
        Ok(outputs)
    }

    pub fn columns(&self) -> Vec<ResultColumn> {
        let pairs = self.names.iter().zip(&self.exprs);
        pairs.map(|(name, expr)| ResultColumn { name: name.clone(), ty: expr.ty }).collect()
    }

    /// The output that `key` names by its number or its name, if it does.
    fn named_by(&self, clause: &str, key: &ast::Expr) -> Result<Option<Expr>> {
        let error = |code, message: String| Err(key.at.mark(Error::new(code, message)));
        let not_integer =
            || error(SqlState::SYNTAX_ERROR, format!("non-integer constant in {clause}"));
        match &key.kind {
            ast::ExprKind::Literal(_) => not_integer(),
            ast::ExprKind::Number(text) => {
                let Ok(Value::Int(number)) = Value::parse(Type::Int4, text, &Style::default())
                else {
                    return not_integer();
                };
                match usize::try_from(number - 1).ok().and_then(|place| self.exprs.get(place)) {
                    Some(output) => Ok(Some(output.clone())),
                    None => error(
                        SqlState::INVALID_COLUMN_REFERENCE,
                        format!("{clause} position {number} is not in select list"),
                    ),
                }
            }
            ast::ExprKind::Column { table: None, name } => {
                let pairs = self.names.iter().zip(&self.exprs);
                let mut matches = pairs.filter(|pair| pair.0 == name).map(|pair| pair.1);
                let first = matches.next();
                match matches.all(|other| Some(other) == first) {
                    true => Ok(first.cloned()),
                    false => error(
                        SqlState::AMBIGUOUS_COLUMN,
                        format!("{clause} \"{name}\" is ambiguous"),
                    ),
                }
            }
            _ => Ok(None),
        }
    }

    fn sort_key(
        &self,
        binder: &mut Binder,
        key: &ast::SortKey,
        distinct: bool,
    ) -> Result<SortKey<Expr>> {
        let by = match self.named_by("ORDER BY", &key.expr)? {
            Some(output) => output,
            None => binder.bind(Clause::OUTPUT, &key.expr)?.settled(),
        };
        if distinct && !self.exprs.contains(&by) {
            let message = "for SELECT DISTINCT, ORDER BY expressions must appear in select list";
            return Err(key.expr.at.mark(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message)));
        }
        Ok(SortKey { by, descending: key.descending, nulls_first: key.nulls_first })
    }

    /// Here, unlike in `ORDER BY`, an input column hides an output of the same name.
    fn group_key(&self, binder: &mut Binder, scope: &Scope, key: &ast::Expr) -> Result<Expr> {
        let output = match &key.kind {
            ast::ExprKind::Column { name, .. } if scope.has_column(name) => None,
            _ => self.named_by("GROUP BY", key)?,
        };
        match output {
            None => binder.bind(Clause::plain("GROUP BY"), key).map(Expr::settled),
            Some(output) if has_aggregate(&output) => Err(Error::new(
                SqlState::GROUPING_ERROR,
                "aggregate functions are not allowed in GROUP BY",
            )),
            Some(output) if has_set(&output) => Err(Error::unsupported("a set in GROUP BY")),
            Some(output) => Ok(output),
        }
        .at(key.at)
    }
}

/// Makes all that is computed after grouping read the grouped row: aggregates first, then keys.
fn group(select: &mut Select, mut grouping: Grouping, scope: &Scope) -> Result<Grouping> {
    let Grouping { keys, aggregates, having } = &mut grouping;
    // Grouped by its primary key, a table has one value in each group for every column.
    let by_primary_key = matches!(&select.source, Plan::Scan(scan) if {
        let is_key = |place: &usize| keys.iter().any(|key| key.kind == ExprKind::Column(*place));
        scan.table.primary_key.as_ref().is_some_and(|key| key.columns.iter().all(is_key))
    });
    let mut regroup = |kind: &ExprKind| {
        let key = match (keys.iter().position(|key| key.kind == *kind), kind) {
            (_, ExprKind::Aggregate(index)) => return Ok(Some(ExprKind::Column(*index))),
            (_, ExprKind::Constant(_)) => return Ok(None),
            (Some(key), _) => key,
            (None, ExprKind::Column(place)) if by_primary_key => {
                intern(keys, Expr::column(*place, Type::Any))
            }
            (None, ExprKind::Column(place)) => {
                let message = format!(
                    "column \"{}\" must appear in the GROUP BY clause \
                     or be used in an aggregate function",
                    scope.describe(*place)
                );
                return Err(Error::new(SqlState::GROUPING_ERROR, message));
            }
            _ => return Ok(None),
        };
        Ok(Some(ExprKind::Column(aggregates.len() + key)))
    };
    select.results_mut().chain(having).try_for_each(|expr| expr.rewrite(&mut regroup))?;
    Ok(grouping)
}

/// What a column without an alias is called.
fn column_name(expr: &ast::Expr) -> &str {
    own_name(expr).unwrap_or(match &expr.kind {
        ast::ExprKind::Cast(_, ty, _) => ty.element().unwrap_or(*ty).name(),
        ast::ExprKind::Case { .. } => "case",
        _ => "?column?",
    })
}

fn own_name(expr: &ast::Expr) -> Option<&str> {
    use ast::ExprKind::*;
    match &expr.kind {
        Column { name, .. } | Field(_, name) => Some(name),
        Call(call) => Some(&call.function.name),
        Choice(choice, _) => Some(choice.name()),
        Cast(inner, ..) | Case { otherwise: Some(inner), .. } => own_name(inner),
        _ => None,
    }
}
