//! Binding `INSERT`, `UPDATE` and `DELETE`, and column defaults.

use std::sync::Arc;

use wakeline_catalog::{Column, ColumnDefault, Identity, Object, Privileges, Table};
use wakeline_engine::LockMode;
use wakeline_expr::{Coercion, Expr, Subscript, can_cast};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Style;

use super::conflict::arbiters;
use super::expr::{Binder, Clause};
use super::from::from_list;
use super::nesting::Nesting;
use super::query::{Outputs, query_for, row_width};
use super::relation::usable_table;
use super::scope::{Scope, duplicate_column, undefined_column};
use super::stored::load_default;
use super::with::with;
use crate::access::Need;
use crate::ast::{self, Locate, QueryBody};
use crate::context::Context;
use crate::functions::next_value_call;
use crate::plan::{Action, Change, ConflictUpdate, Plan, Scan, Target, Upsert, columns_of};

/// The depth that one subscripted assignment, such as `SET a[1] = 2`, adds to a statement.
const PART_DEPTH: usize = 5;

/// The table that a statement changes, with the scope in which its expressions are bound.
struct Destination<'a> {
    table: Arc<Table>,
    scope: Scope,
    style: Style,
    nesting: Nesting<'a>,
    written: &'a ast::Destination,
    overriding: bool,
}

impl<'a> Destination<'a> {
    fn open(
        nesting: Nesting<'a>,
        written: &'a ast::Destination,
        privilege: Privileges,
    ) -> Result<Destination<'a>> {
        let context = nesting.context;
        let table = usable_table(context, &written.table, LockMode::RowExclusive, privilege)
            .at(written.table.at)?;
        let scope = Scope::of_table(&table).renamed(written.alias.as_ref(), &[])?;
        Ok(Destination {
            table,
            scope,
            style: context.style.clone(),
            nesting,
            written,
            overriding: false,
        })
    }

    fn require(&self, privilege: Privileges) -> Result<()> {
        self.nesting.context.require(&Object::Table(self.table.clone()), Need::Any(privilege))
    }

    /// Requires `SELECT` on the table if any of `exprs` reads one of its columns.
    fn check_reads<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<()> {
        let reads = columns_of(exprs).iter().any(|place| *place < self.table.columns.len());
        if reads { self.require(Privileges::SELECT) } else { Ok(()) }
    }

    fn place_of(&self, name: &ast::Name) -> Result<usize> {
        let column = self.table.column_named(&name.text);
        column.map(|(place, _)| place).ok_or_else(|| undefined_column(&self.table, name))
    }

    /// Binds `value`, which may be `DEFAULT`, as the new value of the column at `place`.
    fn value(
        &self,
        binder: &mut Binder,
        clause: Clause,
        place: usize,
        value: &ast::Expr,
    ) -> Result<Expr> {
        let column = &self.table.columns[place];
        match value.kind {
            ast::ExprKind::Default => column_default(self.nesting.context, column),
            _ if takes_only_default(column, self.overriding) => Err(generated_always(column)),
            _ => assigned(binder.bind(clause, value)?, column, &self.style).at(value.at),
        }
    }

    fn assignments(
        &self,
        binder: &mut Binder,
        written: &[(ast::Name, ast::Expr)],
    ) -> Result<Vec<(usize, Expr)>> {
        let mut assignments: Vec<(usize, Expr)> = Vec::new();
        let mut assigned_in_parts = Vec::new();
        for (name, value) in written {
            let place = self.place_of(name)?;
            let earlier = assignments.iter().position(|earlier| earlier.0 == place);
            let is_part = matches!(value.kind, ast::ExprKind::NewPart(..));
            if earlier.is_some() && !(is_part && assigned_in_parts.contains(&place)) {
                let message = format!("multiple assignments to same column \"{}\"", name.text);
                return Err(Error::new(SqlState::SYNTAX_ERROR, message));
            }
            let ast::ExprKind::NewPart(subscripts, new) = &value.kind else {
                assignments
                    .push((place, self.value(binder, Clause::plain("UPDATE"), place, value)?));
                continue;
            };
            // Each subscripted assignment to a column applies to the result of the previous one.
            self.nesting.deepen(PART_DEPTH)?;
            let column = &self.table.columns[place];
            if takes_only_default(column, false) {
                return Err(generated_always(column));
            }
            let whole = match earlier {
                Some(earlier) => assignments.remove(earlier).1,
                None => Expr::column(place, column.ty),
            };
            let replaced = binder.within(Clause::plain("UPDATE"), |binder| {
                with_new_part(binder, column, whole, subscripts, new)
            });
            assignments.push((place, replaced.at(value.at)?));
            assigned_in_parts.push(place);
        }
        self.check_reads(assignments.iter().map(|(_, value)| value))?;
        Ok(assignments)
    }

    /// Plans the scan for the rows that match `filter`. Also adds `others`, the tables of `FROM` or
    /// `USING`, to the scope.
    fn rows_where(
        &mut self,
        others: &[ast::FromItem],
        filter: Option<&ast::Expr>,
    ) -> Result<Target> {
        let mut joined = None;
        if !others.is_empty() {
            let (plan, scope) = from_list(self.nesting, others)?;
            joined = Some((plan, scope.width));
            self.scope = std::mem::take(&mut self.scope).beside(scope)?;
        }
        let mut binder = self.nesting.binder(&self.scope);
        let filter =
            filter.map(|each| binder.condition(Clause::plain("WHERE"), each)).transpose()?;
        self.check_reads(&filter)?;
        let scan = Scan::indexed(self.table.clone(), &*self.nesting.context.transaction()?)?;
        crate::plan::Planner::new(self.nesting.context).target(scan, filter, joined)
    }

    fn change(self, action: Action) -> Result<Change> {
        let returning = self.written.returning.as_ref().map(|targets| {
            let binder = &mut self.nesting.binder(&self.scope);
            let clause = Clause::RETURNING;
            let outputs = Outputs::bind(binder, clause, targets, &[])?;
            self.check_reads(&outputs.exprs)?;
            Ok((outputs.columns(), outputs.exprs))
        });
        Ok(Change {
            returning: returning.transpose()?,
            table: self.table,
            action,
            nested: Vec::new(),
        })
    }
}

pub fn insert(context: &mut Context, insert: &ast::Insert) -> Result<Change> {
    whole(context, |top| with(top, insert.into.with.as_ref(), |at| insertion(at, insert)))
}

pub fn update(context: &mut Context, update: &ast::Update) -> Result<Change> {
    whole(context, |top| with(top, update.table.with.as_ref(), |at| updating(at, update)))
}

pub fn delete(context: &mut Context, delete: &ast::Delete) -> Result<Change> {
    whole(context, |top| with(top, delete.from.with.as_ref(), |at| deletion(at, delete)))
}

fn whole(context: &Context, bind: impl FnOnce(Nesting) -> Result<Change>) -> Result<Change> {
    Nesting::top(context, bind).map(|(change, nested)| Change { nested, ..change })
}

/// Binds an `INSERT`, `UPDATE` or `DELETE` that is the body of a `WITH` query.
pub(super) fn nested_change(nesting: Nesting, statement: &ast::Statement) -> Result<Change> {
    use ast::Statement::{Delete, Insert, Update};
    match statement {
        Insert(it) => with(nesting, it.into.with.as_ref(), |at| insertion(at, it)),
        Update(it) => with(nesting, it.table.with.as_ref(), |at| updating(at, it)),
        Delete(it) => with(nesting, it.from.with.as_ref(), |at| deletion(at, it)),
        _ => Err(Error::unsupported("this statement in WITH")),
    }
}

fn insertion(nesting: Nesting, insert: &ast::Insert) -> Result<Change> {
    let into = Destination {
        overriding: insert.overriding,
        ..Destination::open(nesting, &insert.into, Privileges::INSERT)?
    };
    let table = &into.table;
    let style = &into.style;
    let mut places = Vec::new();
    for name in &insert.columns {
        let place = into.place_of(name)?;
        if places.contains(&place) {
            return Err(duplicate_column(name));
        }
        places.push(place);
    }
    if places.is_empty() {
        places.extend(table.live_columns().map(|(place, _)| place));
    }
    let check_width = |width: usize| {
        match width {
            _ if width > places.len() => Err("INSERT has more expressions than target columns"),
            _ if width < insert.columns.len() => {
                Err("INSERT has more target columns than expressions")
            }
            _ => Ok(width),
        }
        .map_err(|message| Error::new(SqlState::SYNTAX_ERROR, message))
    };

    let mut types: Vec<_> = places.iter().map(|place| table.columns[*place].ty).collect();
    let source = match &insert.source {
        // In a plain `VALUES` list, each value is cast straight to its column's type. The rows are
        // not first resolved to a common type.
        ast::Query {
            with: None,
            body: QueryBody::Values(rows),
            order_by,
            limit: None,
            offset: None,
            locking,
        } if order_by.is_empty() && locking.is_empty() => {
            types.truncate(check_width(row_width(rows)?)?);
            let nothing = Scope::default();
            let binder = &mut nesting.binder(&nothing);
            let mut bind = |(place, value): (&usize, _)| {
                into.value(binder, Clause::plain("VALUES"), *place, value)
            };
            let rows = rows.iter().map(|row| places.iter().zip(row).map(&mut bind).collect());
            Plan::Values(rows.collect::<Result<_>>()?)
        }
        source => {
            let query = query_for(nesting, source, &types)?;
            let mut given = places[..check_width(query.columns.len())?]
                .iter()
                .map(|place| &table.columns[*place]);
            if let Some(column) = given.find(|column| takes_only_default(column, insert.overriding))
            {
                return Err(generated_always(column));
            }
            types = query.columns.iter().map(|column| column.ty).collect();
            query.plan
        }
    };
    let fill = |(place, column): (usize, &Column)| match places[..types.len()]
        .iter()
        .position(|given| *given == place)
    {
        Some(index) => assigned(Expr::column(index, types[index]), column, style),
        None => column_default(nesting.context, column),
    };
    let whole_row = table.columns.iter().enumerate().map(fill).collect::<Result<_>>()?;
    let source = Plan::Project(source.into(), whole_row);
    let Some(written) = &insert.on_conflict else { return into.change(Action::Insert(source)) };
    let into = Destination { overriding: false, ..into };
    if written.update.is_some() || !matches!(written.target, ast::ConflictTarget::Any) {
        into.require(Privileges::SELECT)?;
    }
    let update = written.update.as_ref().map(|update| {
        into.require(Privileges::UPDATE)?;
        let proposed = Scope::of_table(&into.table).renamed(Some(&"excluded".to_owned()), &[])?;
        let scope = into.scope.clone().beside(proposed)?;
        let binder = &mut nesting.binder(&scope);
        let filter =
            update.filter.as_ref().map(|each| binder.condition(Clause::plain("WHERE"), each));
        Ok(ConflictUpdate {
            filter: filter.transpose()?,
            assignments: into.assignments(binder, &update.assignments)?,
        })
    });
    let arbiters = arbiters(&mut nesting.binder(&into.scope), &into.table, &written.target)?;
    let update = update.transpose()?;
    into.change(Action::Upsert(Upsert { source, arbiters, update }))
}

fn updating(nesting: Nesting, update: &ast::Update) -> Result<Change> {
    let mut table = Destination::open(nesting, &update.table, Privileges::UPDATE)?;
    let target = table.rows_where(&update.from, update.filter.as_ref())?;
    let binder = &mut nesting.binder(&table.scope);
    let assignments = table.assignments(binder, &update.assignments)?;
    table.change(Action::Update { target, assignments })
}

fn deletion(nesting: Nesting, delete: &ast::Delete) -> Result<Change> {
    let mut from = Destination::open(nesting, &delete.from, Privileges::DELETE)?;
    let target = from.rows_where(&delete.using, delete.filter.as_ref())?;
    from.change(Action::Delete(target))
}

fn takes_only_default(column: &Column, overriding: bool) -> bool {
    column.generated.is_some() || column.identity == Some(Identity::Always) && !overriding
}

fn generated_always(column: &Column) -> Error {
    let message = format!("column \"{}\" can only be given its DEFAULT", column.name);
    let error = Error::new(SqlState::GENERATED_ALWAYS, message);
    match column.generated {
        Some(_) => error.detail("It is a generated column."),
        None => error
            .detail("It is an identity column defined as GENERATED ALWAYS.")
            .hint("An INSERT can say OVERRIDING SYSTEM VALUE."),
    }
}

/// The expressions that build a full row of `table` from a `COPY` row, which has values only for
/// the columns at `places`. The other columns get their defaults.
pub fn copied_row(context: &Context, table: &Table, places: &[usize]) -> Result<Vec<Expr>> {
    let fill = |(place, column): (usize, &Column)| match places.iter().position(|p| *p == place) {
        Some(index) => assigned(Expr::column(index, column.ty), column, &context.style),
        None => column_default(context, column),
    };
    table.columns.iter().enumerate().map(fill).collect()
}

/// Converts `value` for storing in `column`.
pub fn assigned(value: Expr, column: &Column, style: &Style) -> Result<Expr> {
    if !can_cast(value.ty, column.ty, Coercion::Assignment) {
        let Column { name, ty, .. } = column;
        let message =
            format!("column \"{name}\" is of type {ty} but expression is of type {}", value.ty);
        return Err(Error::new(SqlState::DATATYPE_MISMATCH, message).hint("Cast the expression."));
    }
    let value = value.cast(column.ty, Coercion::Assignment, style)?;
    Ok(value.fitted(column.typmod, Coercion::Assignment))
}

/// Builds an expression for `whole`, a value of `column`, with the element or slice at `subscripts`
/// replaced by `new`.
fn with_new_part(
    binder: &mut Binder,
    column: &Column,
    whole: Expr,
    subscripts: &[Subscript<ast::Expr>],
    new: &ast::Expr,
) -> Result<Expr> {
    let part = binder.part(whole, subscripts)?;
    let target = Column { typmod: column.typmod, ..Column::new(&column.name, part.ty) };
    let new = assigned(binder.expr(new)?, &target, binder.style)?;
    Ok(part.replaced_by(new))
}

/// For `ALTER COLUMN TYPE`: the expression that computes the value of the new `column` from an old
/// row of `table`, in which the column is at `place`.
pub fn converted(
    context: &Context,
    table: &Table,
    place: usize,
    column: &Column,
    using: Option<&ast::Expr>,
) -> Result<Expr> {
    let style = &context.style;
    let Some(using) = using else {
        let old = Expr::column(place, table.columns[place].ty);
        return assigned(old, column, style).map_err(|error| error.hint("Say how with USING."));
    };
    let scope = Scope::of_table(table);
    assigned(
        Binder::new(context, &scope).bind(Clause::plain("transform expressions"), using)?,
        column,
        style,
    )
}

/// The expression for the default of a column, or else of its domain. It is null if there is none,
/// or if the column was dropped.
pub fn column_default(context: &Context, column: &Column) -> Result<Expr> {
    match column.default.as_ref().filter(|_| !column.dropped) {
        Some(ColumnDefault::Sequence(id)) => {
            assigned(next_value_call(*id, column.identity.is_some()), column, &context.style)
        }
        Some(ColumnDefault::Expression(text) | ColumnDefault::Foreign(text)) => {
            load_default(context, column, text)
        }
        None => {
            let Some(domain) = column.domain.filter(|_| !column.dropped) else {
                return Ok(Expr::null(column.ty));
            };
            let definition = context.catalog(|catalog| catalog.type_definition(domain))?;
            let value = definition.domain().map(|domain| column_default(context, &domain.value));
            value.unwrap_or(Ok(Expr::null(column.ty)))
        }
    }
}
