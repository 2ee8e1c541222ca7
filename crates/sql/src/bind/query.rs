//! Binding `SELECT` and `VALUES`.

use wakeline_engine::RowLock;
use wakeline_expr::{Coercion, Expr, ExprKind, unify};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use super::combine::combination;
use super::expr::{Binder, Clause, has_aggregate, has_set, intern};
use super::from::from_list;
use super::nesting::{Locks, Nesting};
use super::scope::Scope;
use super::window::{Windows, has_window, misplaced_window};
use super::with::with;
use crate::ast::{self, Locate, Location, QueryBody, Target};
use crate::context::Context;
use crate::output::{ColumnSource, ResultColumn};
use crate::plan::{Grouping, LimitClause, Plan, Planner, Query, Select, SortKey};

/// The maximum number of entries in a select list, an `ORDER BY` or a `GROUP BY`.
pub(super) const ENTRIES_MAX: usize = 1664;

pub fn query(context: &mut Context, query: &ast::Query) -> Result<Query> {
    let (Query { plan, columns }, changes) =
        Nesting::top(context, |top| query_for(top, query, &[]))?;
    Ok(Query { plan: plan.completing(changes), columns })
}

/// Binds and plans a query. An untyped literal in the select list takes the type at the same position in
/// `expected`, if there is one.
pub(super) fn query_for(nesting: Nesting, query: &ast::Query, expected: &[Type]) -> Result<Query> {
    let Query { plan, columns } = locked_query(nesting, query, expected, None)?;
    Ok(Query { plan: Planner::new(nesting.context).query(plan, columns.len())?, columns })
}

/// Binds a query whose rows an enclosing query may lock with `inherited`. It is left unplanned, so that it
/// can be planned together with that query.
pub(super) fn locked_query(
    nesting: Nesting,
    query: &ast::Query,
    expected: &[Type],
    inherited: Option<RowLock>,
) -> Result<Query> {
    let nesting = Nesting { locks: Locks::default(), ..nesting };
    let is_locked = !query.locking.is_empty()
        || inherited.is_some() && matches!(query.body, QueryBody::Combination(_));
    if is_locked && !matches!(query.body, QueryBody::Select(_)) {
        return Err(Error::unsupported("FOR UPDATE of VALUES, UNION, INTERSECT or EXCEPT"));
    }
    with(nesting, query.with.as_ref(), |nesting| {
        let source = match &query.body {
            QueryBody::Select(written) => {
                let nesting =
                    Nesting { locks: Locks { clauses: &query.locking, inherited }, ..nesting };
                return select(
                    nesting,
                    query,
                    written,
                    from_list(nesting, &written.from)?,
                    expected,
                );
            }
            QueryBody::Values(rows) => values(nesting, rows)?,
            QueryBody::Combination(written) => {
                let combined = combination(nesting, written)?;
                if query.order_by.is_empty() && query.limit.is_none() && query.offset.is_none() {
                    return Ok(combined);
                }
                check_combined_order(&query.order_by)?;
                (combined.plan, scope_of(None, &combined.columns))
            }
        };
        let targets = vec![Target::All { schema: None, table: None, at: Location::default() }];
        select(nesting, query, &ast::Select { targets, ..Default::default() }, source, expected)
    })
}

fn check_combined_order(keys: &[ast::SortKey]) -> Result<()> {
    use ast::ExprKind::{Column, Literal, Number};
    let is_computed = |by: &&ast::Expr| !matches!(by.kind, Column { .. } | Literal(_) | Number(_));
    keys.iter().map(|key| &key.expr).find(is_computed).map_or(Ok(()), |by| {
        Err(by.at.mark(Error::unsupported("ordering UNION, INTERSECT or EXCEPT by an expression")))
    })
}

pub(super) fn scope_of(table: Option<&str>, columns: &[ResultColumn]) -> Scope {
    Scope::new(table, columns.iter().map(|column| (&column.name, column.ty)))
        .with_sources(|place| columns[place].source)
}

fn select(
    nesting: Nesting,
    query: &ast::Query,
    select: &ast::Select,
    (source, scope): (Plan, Scope),
    expected: &[Type],
) -> Result<Query> {
    check_length("DISTINCT ON", select.distinct_on.len())?;
    check_length("ORDER BY", query.order_by.len())?;
    check_length("GROUP BY", select.group_by.len())?;

    let binder = &mut nesting.binder(&scope);
    binder.windows = Windows::named(&select.windows)?;
    let outputs = Outputs::bind(binder, Clause::OUTPUT, &select.targets, expected)?;
    let filter = select.filter.as_ref().map(|each| binder.condition(Clause::plain("WHERE"), each));
    let having = select.having.as_ref().map(|each| binder.condition(Clause::HAVING, each));
    let filter = filter.transpose()?;
    let having = having.transpose()?;
    let order = query.order_by.iter().map(|key| outputs.sort_key(binder, key, select.distinct));
    let mut order = order.collect::<Result<_>>()?;
    let unique_keys = outputs.distinct_on(binder, &select.distinct_on, &mut order)?;
    let keys = select.group_by.iter().map(|key| outputs.group_key(binder, &scope, key));
    let keys: Vec<_> = keys.collect::<Result<_>>()?;

    let columns = outputs.columns();
    let mut bound = Select {
        source,
        filter,
        locking: None,
        grouping: None,
        windows: std::mem::take(&mut binder.windows.calls),
        sets: std::mem::take(&mut binder.sets),
        outputs: outputs.exprs,
        distinct: select.distinct,
        order,
        unique_keys,
        limit_clause: LimitClause {
            offset: row_count(nesting, &scope, "OFFSET", query.offset.as_ref())?,
            limit: row_count(nesting, &scope, "LIMIT", query.limit.as_ref())?,
        },
    };
    if !keys.is_empty() || having.is_some() || !binder.aggregates.is_empty() {
        let aggregates = std::mem::take(&mut binder.aggregates);
        bound.grouping = Some(group(&mut bound, Grouping { keys, aggregates, having }, binder)?);
    }
    for table in query.locking.iter().flat_map(|clause| &clause.tables) {
        scope.all(Some(&table.text)).at(table.at)?;
    }
    let mut locks = query.locking.iter().map(|clause| clause.lock).chain(nesting.locks.inherited);
    if let Some(lock) = locks.next() {
        nesting.note_side_effect();
        bound.lock_rows(lock.strength, scope.locked.clone(), scope.width)?;
    }
    Ok(Query { plan: Plan::Select(bound.into()), columns })
}

fn check_length(list: &str, length: usize) -> Result<()> {
    if length <= ENTRIES_MAX {
        return Ok(());
    }
    let message = format!("{list} can have at most {ENTRIES_MAX} entries");
    Err(Error::new(SqlState::TOO_MANY_COLUMNS, message))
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

fn values(nesting: Nesting, rows: &[Vec<ast::Expr>]) -> Result<(Plan, Scope)> {
    let width = row_width(rows)?;
    let nothing = Scope::default();
    let mut binder = nesting.binder(&nothing);
    let style = &nesting.context.style;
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
    nesting: Nesting,
    scope: &Scope,
    clause: &'static str,
    count: Option<&ast::Expr>,
) -> Result<Option<Expr>> {
    let Some(count) = count else { return Ok(None) };
    let bound = nesting.binder(scope).bind(Clause::plain(clause), count)?;
    if bound.any(&mut |kind| matches!(kind, ExprKind::Column(_))) {
        let message = format!("argument of {clause} must not contain variables");
        return Err(count.at.mark(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message)));
    }
    bound.argument_of(clause, Type::Int8, &nesting.context.style).map(Some).at(count.at)
}

/// A select list or a `RETURNING` list, with `*` expanded.
#[derive(Default)]
pub(super) struct Outputs {
    names: Vec<String>,
    sources: Vec<ColumnSource>,
    pub exprs: Vec<Expr>,
}

impl Outputs {
    pub fn bind(
        binder: &mut Binder,
        clause: Clause,
        targets: &[Target],
        expected: &[Type],
    ) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        let style = binder.style;
        for target in targets {
            match target {
                Target::All { schema, table, at } => {
                    let all = binder
                        .within(clause, |it| it.star(schema.as_deref(), table.as_deref()))
                        .at(*at)?;
                    outputs.add_expanded(binder, target, all);
                }
                Target::Fields(record) => {
                    let all = binder.spread(clause, record).at(record.at)?;
                    outputs.add_expanded(binder, target, all);
                }
                Target::Expr { expr, alias } => {
                    let (bound, collation) = binder.bind_with_collation(clause, expr)?;
                    let source = match &expr.kind {
                        ast::ExprKind::Cast(_, ty) => {
                            let typmod = super::typed_column(binder.context, "", ty)?.typmod;
                            ColumnSource { typmod, ..ColumnSource::default() }
                        }
                        _ => ColumnSource {
                            fields: binder.fields_of(&bound),
                            ..binder.scope.source_of(&bound)
                        },
                    };
                    outputs
                        .sources
                        .push(ColumnSource { is_collated_c: collation.is_c(), ..source });
                    let bound = match (bound.ty, expected.get(outputs.exprs.len())) {
                        (Type::Unknown, Some(Type::Unknown)) => Ok(bound),
                        (Type::Unknown, Some(ty)) => bound.cast(*ty, Coercion::Implicit, style),
                        _ => Ok(bound.settled()),
                    };
                    outputs.exprs.push(bound.at(expr.at)?);
                    let name = alias.clone().unwrap_or_else(|| column_name(expr).to_owned());
                    binder.take_note(|notes| notes.outputs.set(target, vec![(name.clone(), None)]));
                    outputs.names.push(name);
                }
            }
            check_length("a select list", outputs.exprs.len())?;
        }
        Ok(outputs)
    }

    fn add_expanded(
        &mut self,
        binder: &Binder,
        target: &Target,
        all: Vec<super::subquery::Expanded>,
    ) {
        let references = all.iter().map(|(name, _, reference)| (name.clone(), reference.clone()));
        binder.take_note(|notes| notes.outputs.set(target, references.collect()));
        for (name, value, _) in all {
            self.names.push(name);
            self.sources.push(binder.scope.source_of(&value));
            self.exprs.push(value);
        }
    }

    pub fn columns(&self) -> Vec<ResultColumn> {
        let all = self.names.iter().zip(&self.exprs).zip(&self.sources);
        all.map(|((name, expr), &source)| ResultColumn { name: name.clone(), ty: expr.ty, source })
            .collect()
    }

    /// The output expression that `key` refers to by position or by name, if any.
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
            ast::ExprKind::Column { table: None, name, .. } => {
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

    /// Makes `order` begin with the expressions of `DISTINCT ON`, and returns their number.
    fn distinct_on(
        &self,
        binder: &mut Binder,
        written: &[ast::Expr],
        order: &mut Vec<SortKey<Expr>>,
    ) -> Result<usize> {
        let mut keys = Vec::new();
        for key in written {
            let output = self.named_by("DISTINCT ON", key)?;
            intern(
                &mut keys,
                output.map_or_else(|| binder.bind(Clause::OUTPUT, key), Ok)?.settled(),
            );
        }
        let leading = order.iter().take_while(|key| keys.contains(&key.by)).count();
        keys.retain(|key| order[..leading].iter().all(|sorted| sorted.by != *key));
        if !keys.is_empty() && leading < order.len() {
            let message = "SELECT DISTINCT ON expressions must match initial ORDER BY expressions";
            return Err(written[0]
                .at
                .mark(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message)));
        }
        let count = leading + keys.len();
        order.extend(keys.into_iter().map(|by| SortKey {
            by,
            descending: false,
            nulls_first: false,
        }));
        Ok(count)
    }

    /// Binds a key of `GROUP BY`. Unlike in `ORDER BY`, an input column takes precedence over an
    /// output column of the same name.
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
            Some(output) if has_window(&output) => Err(misplaced_window("GROUP BY")),
            Some(output) if has_set(&output) => Err(Error::unsupported("a set in GROUP BY")),
            Some(output) => Ok(output),
        }
        .at(key.at)
    }
}

/// Rewrites the expressions that are evaluated after grouping to read the grouped row, which holds
/// the aggregates followed by the keys.
fn group(select: &mut Select, mut grouping: Grouping, binder: &Binder) -> Result<Grouping> {
    let scope = binder.scope;
    let Grouping { keys, aggregates, having } = &mut grouping;
    // If a table's primary key is grouped, its other columns are functionally dependent on it, and
    // may be used without being grouped.
    let grouped: Vec<_> = keys.iter().map(|key| key.kind.clone()).collect();
    let by_primary_key = |place| {
        let is_grouped = |place: &usize| grouped.contains(&ExprKind::Column(*place));
        let key = scope.key_for(place).filter(|key| key.places.iter().all(is_grouped));
        binder.take_note(|notes| notes.uses.extend(key.map(|key| key.address)));
        key.is_some()
    };
    let mut regroup = |kind: &ExprKind| {
        let key = match (keys.iter().position(|key| key.kind == *kind), kind) {
            (_, ExprKind::Aggregate(index)) => return Ok(Some(ExprKind::Column(*index))),
            (_, ExprKind::Constant(_)) => return Ok(None),
            (Some(key), _) => key,
            (None, ExprKind::Column(place)) if by_primary_key(*place) => {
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

/// The name of an output column that has no alias.
fn column_name(expr: &ast::Expr) -> &str {
    own_name(expr).unwrap_or(match &expr.kind {
        ast::ExprKind::Cast(_, ast::TypeName::BuiltIn(ty, _)) => ty.element().unwrap_or(*ty).name(),
        ast::ExprKind::Cast(_, ast::TypeName::User { name, .. }) => &name.name,
        ast::ExprKind::Case { .. } => "case",
        ast::ExprKind::Subscripted(whole, _) | ast::ExprKind::Collate(whole, _) => {
            column_name(whole)
        }
        _ => "?column?",
    })
}

fn own_name(expr: &ast::Expr) -> Option<&str> {
    use ast::ExprKind::*;
    match &expr.kind {
        Column { name, .. } | Field(_, name) | WholeRow(name) => Some(name),
        Call(call) => Some(&call.function.name),
        Choice(choice, _) => Some(choice.name()),
        Composite(ast::Composite::Array, _) => Some("array"),
        Composite(ast::Composite::Row, _) => Some("row"),
        Subscripted(whole, _) | Collate(whole, _) => own_name(whole),
        Cast(inner, ..) | Case { otherwise: Some(inner), .. } => own_name(inner),
        Subquery(ast::Subquery::Array, _) => Some("array"),
        Subquery(ast::Subquery::Exists, _) => Some("exists"),
        Subquery(ast::Subquery::Scalar, query) => first_column_name(query),
        _ => None,
    }
}

fn first_column_name(query: &ast::Query) -> Option<&str> {
    match &query.body {
        QueryBody::Select(select) => match select.targets.first()? {
            Target::Expr { expr, alias } => alias.as_deref().or_else(|| Some(column_name(expr))),
            Target::All { .. } | Target::Fields(_) => None,
        },
        QueryBody::Values(_) => Some("column1"),
        QueryBody::Combination(both) => first_column_name(&both.sides[0]),
    }
}
