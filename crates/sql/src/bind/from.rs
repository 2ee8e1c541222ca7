//! Binding `FROM`.

use wakeline_catalog::{Address, Object, Part, Privileges};
use wakeline_engine::RowLock;
use wakeline_expr::{Comparison, Expr, ExprKind, unify};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type};

use super::expr::{Clause, has_set};
use super::nesting::{Nesting, Reader};
use super::query::{locked_query, scope_of};
use super::relation::{Relation, read_relation};
use super::scope::{Scope, ScopeColumn};
use super::view::scan_view;
use super::with::scan_cte;
use crate::access::Need;
use crate::ast::{self, FromItem, JoinKind, JoinOn, Source};
use crate::plan::{LockedTable, Plan, Scan, Select, ViewScan, WrittenJoin, all_of};
use crate::views::SEQUENCE_COLUMNS;

/// What one join adds to the depth of a statement.
const JOIN_DEPTH: usize = 10;

const JOINED_COLUMNS_MAX: usize = 32_767;

pub fn from_list(nesting: Nesting, items: &[FromItem]) -> Result<(Plan, Scope)> {
    let Some((first, others)) = items.split_first() else {
        return Ok((Plan::one_row(Vec::new()), Scope::default()));
    };
    others.iter().try_fold(item(nesting, nesting, first)?, |left, right| {
        join(nesting, nesting, left, JoinKind::Inner, right, &JoinOn::Nothing)
    })
}

/// Binds one item of `FROM`. `lateral` is `nesting` plus the items to the left of this one, which
/// functions and `LATERAL` subqueries may refer to.
fn item(nesting: Nesting, lateral: Nesting, written: &FromItem) -> Result<(Plan, Scope)> {
    let (plan, scope) = match &written.source {
        Source::Relation(name) => match scan_cte(nesting, name) {
            Some(defined) => defined?,
            None => relation(
                nesting,
                name,
                nesting.locks.of(Some(written.alias.as_ref().unwrap_or(&name.name))),
            )?,
        },
        Source::Function { call, ordinality } => {
            table_function(lateral, call, written.alias.as_deref(), *ordinality)?
        }
        Source::Unnest { calls, ordinality } => multi_unnest(lateral, calls, *ordinality)?,
        Source::Query { query, lateral: sees_left } => {
            let seen = if *sees_left { lateral } else { nesting };
            let lock = nesting.locks.of(written.alias.as_deref());
            let bound = locked_query(Nesting { is_top: false, ..seen }, query, &[], lock)?;
            (bound.plan, scope_of(None, &bound.columns))
        }
        Source::Join(both) => {
            let left = item(nesting, lateral, &both.left)?;
            join(nesting, lateral, left, both.kind, &both.right, &both.on)?
        }
    };
    Ok((plan, scope.renamed(written.alias.as_ref(), &written.column_aliases)?))
}

fn relation(
    nesting: Nesting,
    name: &ast::QualifiedName,
    lock: Option<RowLock>,
) -> Result<(Plan, Scope)> {
    let context = nesting.context;
    let opened = |object: Object| {
        nesting.take_note(|notes| notes.relations.set(name, object.id()));
        let need = Need::Any(Privileges::UPDATE);
        match (lock, nesting.reader) {
            (None, _) | (_, Reader::Nobody) => Ok(()),
            (Some(_), Reader::Session) => context.require(&object, need),
            (Some(_), Reader::Role(role)) => context.require_of(role, &object, need),
        }
    };
    match read_relation(context, name, nesting.reader, lock.is_some())? {
        Relation::Table(table) if table.mirror.is_some() => {
            if lock.is_some() {
                return Err(table.read_only_error());
            }
            opened(Object::Table(table.clone()))?;
            let scope = Scope::of_table(&table);
            Ok((super::scan_mirror(context, table)?, scope))
        }
        Relation::Table(table) => {
            opened(Object::Table(table.clone()))?;
            let mut scope = Scope::of_table(&table);
            let mut scan = Scan::indexed(table.clone(), &*context.transaction()?)?;
            if let Some(lock) = lock {
                scan = scan.with_row_ids();
                scope.add_hidden(Type::Bytea);
                scope.locked.push(LockedTable { table, first: 0, lock });
            }
            Ok((Plan::Scan(scan.into()), scope))
        }
        Relation::View(view) => {
            opened(Object::View(view.clone()))?;
            scan_view(nesting, &view, lock)
        }
        Relation::Sequence(sequence) if lock.is_some() => {
            let message = format!("cannot lock rows in sequence \"{}\"", sequence.name);
            Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message))
        }
        Relation::Sequence(sequence) => {
            opened(Object::Sequence(sequence.clone()))?;
            let scope = Scope::new(Some(&sequence.name), SEQUENCE_COLUMNS);
            Ok((Plan::Sequence(sequence), scope))
        }
        Relation::System(view) => {
            let scope = Scope::new(Some(view.name), view.columns.iter().copied());
            let scan = ViewScan { view, key: None, kept_rows: Default::default() };
            Ok((Plan::View(scan.into()), scope.identified(view.id, view.schema)))
        }
    }
}

/// Prepares a side of an outer join that may have no row. Where it is free to, this adds a value
/// that is never null, by which a missing row can be told from a row of nulls.
fn optional(plan: Plan, scope: &mut Scope) -> Result<Plan> {
    if let Some(locked) = scope.locked.first() {
        let clause = locked.lock.strength.statement().trim_start_matches("SELECT ");
        let message = format!("{clause} cannot be applied to the nullable side of an outer join");
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
    }
    scope.make_optional();
    if matches!(plan, Plan::Scan(_) | Plan::WrittenJoin(_)) {
        return Ok(plan);
    }
    let mut outputs: Vec<_> =
        (0..scope.width).map(|place| Expr::column(place, Type::Any)).collect();
    outputs.push(Expr::constant(1, Type::Int8));
    scope.add_hidden(Type::Int8);
    Ok(Plan::Select(Select::projection(plan, outputs).into()))
}

fn join(
    nesting: Nesting,
    lateral: Nesting,
    (mut left, mut left_scope): (Plan, Scope),
    kind: JoinKind,
    right: &FromItem,
    on: &JoinOn,
) -> Result<(Plan, Scope)> {
    nesting.deepen(JOIN_DEPTH)?;
    let ((mut right, mut right_scope), correlation) =
        lateral.with_outer_scope(&left_scope, |lateral| item(nesting, lateral, right))?;
    if !correlation.values.is_empty() && matches!(kind, JoinKind::Right | JoinKind::Full) {
        let message = "the right side of a RIGHT or FULL join cannot refer to the left";
        return Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message));
    }
    if matches!(kind, JoinKind::Right | JoinKind::Full) {
        left = optional(left, &mut left_scope)?;
    }
    if matches!(kind, JoinKind::Left | JoinKind::Full) {
        right = optional(right, &mut right_scope)?;
    }
    let widths = [left_scope.width, right_scope.width];
    let split = left_scope.columns.len();
    let mut scope = left_scope.beside(right_scope)?;
    if scope.width > JOINED_COLUMNS_MAX {
        let message = format!("joins can have at most {JOINED_COLUMNS_MAX} columns");
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    let style = &nesting.context.style;
    let unmerged = nesting.notes.map(|_| scope.clone());
    let condition = match on {
        JoinOn::Nothing => None,
        JoinOn::Condition(condition) => {
            Some(nesting.binder(&scope).condition(Clause::plain("JOIN/ON"), condition)?)
        }
        JoinOn::Using(names) => {
            merge(&mut scope, split, names.iter().map(|name| name.text.clone()), kind, style)?
        }
        JoinOn::Natural => {
            let (left, right) = scope.columns.split_at(split);
            let shared = left.iter().filter(|a| right.iter().any(|b| a.name == b.name));
            let names: Vec<_> = shared.map(|column| column.name.clone()).collect();
            nesting.take_note(|notes| notes.merged.set(on, names.clone()));
            merge(&mut scope, split, names.into_iter(), kind, style)?
        }
    };
    if let Some((scope, condition)) = unmerged.zip(condition.as_ref()) {
        let places = crate::plan::columns_of([condition]);
        let is_read =
            |it: &&ScopeColumn| places.iter().any(|at| it.value.kind == ExprKind::Column(*at));
        let read = scope.columns.iter().filter(is_read).filter_map(|it| scope.origin_of(&it.value));
        let address = |(object, position)| Address { object, part: Part::Column(position) };
        nesting.take_note(|notes| notes.uses.extend(read.map(address)));
    }
    let join = WrittenJoin { kind, sides: [left, right], widths, condition, lateral: correlation };
    Ok((Plan::WrittenJoin(join.into()), scope))
}

/// For `USING` and `NATURAL`: merges the left and right columns of each of `names` into one, and
/// returns the condition that they are equal. The right side's columns begin at `split`.
fn merge(
    scope: &mut Scope,
    split: usize,
    names: impl Iterator<Item = String>,
    kind: JoinKind,
    style: &Style,
) -> Result<Option<Expr>> {
    let mut right = scope.columns.split_off(split);
    let mut merged = Vec::<ScopeColumn>::new();
    let mut conditions = Vec::new();
    for name in names {
        if merged.iter().any(|column| column.name == name) {
            let message = format!("column name \"{name}\" appears more than once in USING clause");
            return Err(Error::new(SqlState::DUPLICATE_COLUMN, message));
        }
        let mut a = take_column(&mut scope.columns, &name, "left")?;
        let mut b = take_column(&mut right, &name, "right")?;
        conditions.push(a.clone().compare(Comparison::Equal, b.clone(), style)?);
        let ty = unify("JOIN/USING", &mut [&mut a, &mut b], style)?;
        let value = match kind {
            JoinKind::Inner | JoinKind::Left => a,
            JoinKind::Right => b,
            JoinKind::Full => Expr { kind: ExprKind::Coalesce(vec![a, b]), ty },
        };
        merged.push(ScopeColumn { name, value });
    }
    scope.columns.splice(..0, merged);
    scope.columns.append(&mut right);
    Ok(all_of(conditions))
}

fn take_column(columns: &mut Vec<ScopeColumn>, name: &str, side: &str) -> Result<Expr> {
    let mut matches = columns.extract_if(.., |column| column.name == name);
    let (code, fault) = match (matches.next(), matches.next()) {
        (Some(column), None) => return Ok(column.value),
        (None, _) => (SqlState::UNDEFINED_COLUMN, "does not exist"),
        _ => (SqlState::AMBIGUOUS_COLUMN, "appears more than once"),
    };
    Err(Error::new(code, format!("join column \"{name}\" {fault} in the {side} table")))
}

/// Binds `unnest` of several arrays. Each of `calls` produces one column, and shorter arrays are
/// padded with nulls.
fn multi_unnest(nesting: Nesting, calls: &[ast::Call], ordinality: bool) -> Result<(Plan, Scope)> {
    let nothing = Scope::default();
    let mut binder = nesting.binder(&nothing);
    let column = |call| {
        let result = binder.table_function(call)?;
        let ExprKind::SetElement(place) = result.kind else {
            return Err(Error::unsupported("this form of unnest"));
        };
        Ok(Expr::column(place, result.ty))
    };
    let outputs = calls.iter().map(column).collect::<Result<Vec<_>>>()?;
    let mut columns: Vec<_> = outputs.iter().map(|output| ("unnest", output.ty)).collect();
    let mut plan = Plan::Project(
        Plan::ProjectSet(Plan::one_row(Vec::new()).into(), binder.sets).into(),
        outputs,
    );
    if ordinality {
        columns.push(("ordinality", Type::Int8));
        plan = Plan::Ordinality(plan.into());
    }
    Ok((plan, Scope::new(Some("unnest"), columns)))
}

/// Binds a function in `FROM`. If it returns records, each field becomes a column.
fn table_function(
    nesting: Nesting,
    call: &ast::Call,
    alias: Option<&str>,
    ordinality: bool,
) -> Result<(Plan, Scope)> {
    let name = call.function.name.as_str();
    let nothing = Scope::default();
    let mut binder = nesting.binder(&nothing);
    let result = binder.table_function(call)?;
    let mut columns = binder.fields_of(&result).to_vec();
    let result_name = match result.kind {
        ExprKind::SetElement(place) => binder.sets[place].function.signature.result_name,
        _ => None,
    };
    let mut plan = match result.kind {
        ExprKind::SetElement(_) => Plan::ProjectSet(Plan::one_row(Vec::new()).into(), binder.sets),
        _ if has_set(&result) => return Err(Error::unsupported("a set as an argument in FROM")),
        _ => Plan::one_row(vec![result.clone()]),
    };
    if columns.is_empty() {
        columns.push((result_name.or(alias).unwrap_or(name), result.ty));
    } else {
        let field = |(place, (_, ty)): (usize, &(&str, Type))| Expr {
            kind: ExprKind::Field(Expr::column(0, Type::Record).into(), place),
            ty: *ty,
        };
        plan = Plan::Project(plan.into(), columns.iter().enumerate().map(field).collect());
    }
    if ordinality {
        columns.push(("ordinality", Type::Int8));
        plan = Plan::Ordinality(plan.into());
    }
    let mut scope = Scope::new(Some(name), columns);
    scope.results.extend(result_name.and(Some(0)));
    Ok((plan, scope))
}
