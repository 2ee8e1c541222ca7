//! Binding `WITH`.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use wakeline_types::{Error, Result, SqlState};

use super::change::nested_change;
use super::combine::{common_columns, converted, side};
use super::nesting::Nesting;
use super::query::{locked_query, scope_of};
use super::scope::Scope;
use crate::ast::{self, Locate, QualifiedName, QueryBody, SetOperator, Statement};
use crate::output::ResultColumn;
use crate::plan::{CommonQuery, CommonTable, Plan, Producer, Query, Recursion, WorkingTable};

/// The queries that one `WITH` clause has defined so far.
pub struct CteScope<'a> {
    parent: Option<&'a CteScope<'a>>,
    entries: &'a [Entry],
}

struct Entry {
    name: String,
    columns: Vec<ResultColumn>,
    state: CteState,
    /// The value of [`Nesting::loops`] where the query was defined.
    loops: usize,
}

enum CteState {
    Table(Rc<CommonTable>),
    /// A data-modifying statement without `RETURNING`, which cannot be read.
    NoReturning,
    /// A recursive query, as its recursive term sees it. The flag is set once the term reads it.
    Working(Rc<WorkingTable>, Cell<bool>),
    /// A recursive query that is being bound, at a point where it may not refer to itself.
    InProgress,
    /// A query that comes later in a `WITH RECURSIVE` list.
    NotYetDefined,
}

/// Binds the queries of `with`, and then runs `bind` with their names in scope.
pub fn with<T>(
    nesting: Nesting,
    with: Option<&ast::With>,
    bind: impl FnOnce(Nesting) -> Result<T>,
) -> Result<T> {
    let inner = Nesting { is_top: false, ..nesting };
    let Some(with) = with else { return bind(inner) };
    let mut entries: Vec<Entry> = Vec::new();
    for table in &with.tables {
        nesting.deepen(table.depth)?;
        if entries.iter().any(|entry| entry.name == table.name.text) {
            let message =
                format!("WITH query name \"{}\" specified more than once", table.name.text);
            return Err(table.name.at.mark(Error::new(SqlState::DUPLICATE_ALIAS, message)));
        }
        entries.push(Entry::new(nesting, table, Vec::new(), CteState::NotYetDefined));
    }
    for (place, table) in with.tables.iter().enumerate() {
        entries[place].state = CteState::InProgress;
        let visible = if with.recursive { &entries[..] } else { &entries[..place] };
        let entry = with_ctes(nesting, visible, |nesting| define(nesting, table, with.recursive));
        entries[place] = entry.at(table.name.at)?;
    }
    let bound = with_ctes(inner, &entries, bind);
    for entry in &entries {
        if let CteState::Table(table) = &entry.state {
            table.is_in_scope.set(false);
        }
    }
    bound
}

fn with_ctes<T>(nesting: Nesting, entries: &[Entry], bind: impl FnOnce(Nesting) -> T) -> T {
    bind(Nesting { ctes: Some(&CteScope { parent: nesting.ctes, entries }), ..nesting })
}

impl Entry {
    fn new(
        nesting: Nesting,
        table: &ast::CommonTable,
        mut columns: Vec<ResultColumn>,
        state: CteState,
    ) -> Entry {
        for (column, alias) in columns.iter_mut().zip(&table.columns) {
            column.name.clone_from(&alias.text);
        }
        Entry { name: table.name.text.clone(), columns, state, loops: nesting.loops }
    }
}

fn define(nesting: Nesting, table: &ast::CommonTable, recursive: bool) -> Result<Entry> {
    let inner = Nesting { is_top: false, ..nesting };
    let ((producer, columns), dependencies) = nesting.with_dependencies(|| match &table.body {
        Statement::Query(query) => {
            let (Query { plan, columns }, is_volatile) =
                nesting.with_volatility(|| match recursive {
                    true => recursion(inner, table, query),
                    false => locked_query(inner, query, &[], None),
                })?;
            let is_inlinable =
                !is_volatile && !table.is_materialized && !matches!(plan, Plan::Recursion(_));
            let query = CommonQuery {
                is_inlinable,
                is_deterministic: is_inlinable && plan.is_deterministic(),
                bound: plan,
                width: columns.len(),
                planned: OnceCell::new(),
            };
            Ok((Producer::Query(query.into()), Some(columns)))
        }
        _ if !nesting.is_top => Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            "a WITH clause that changes data must be at the top level",
        )),
        statement => {
            let change = nested_change(inner, statement)?;
            let columns = change.returning.as_ref().map(|(columns, _)| columns.clone());
            Ok((Producer::Change(RefCell::new(Some(change.into()))), columns))
        }
    })?;
    let changes_data = matches!(producer, Producer::Change(_));
    let common = Rc::new(CommonTable {
        producer,
        dependencies,
        readers: Cell::new(0),
        references: Cell::new(0),
        is_in_scope: Cell::new(true),
        cached: RefCell::default(),
    });
    if changes_data {
        nesting.add_change(common.clone());
    }
    let Some(columns) = columns else {
        return Ok(Entry::new(nesting, table, Vec::new(), CteState::NoReturning));
    };
    // This checks that there are no more names than columns.
    scope_of(None, &columns).renamed(Some(&table.name.text), &table.columns)?;
    Ok(Entry::new(nesting, table, columns, CteState::Table(common)))
}

/// Binds a query of `WITH RECURSIVE`, which need not refer to itself.
fn recursion(nesting: Nesting, table: &ast::CommonTable, query: &ast::Query) -> Result<Query> {
    let is_plain = query.order_by.is_empty() && query.limit.is_none() && query.offset.is_none();
    let union = match &query.body {
        QueryBody::Combination(union) if is_plain && union.operator == SetOperator::Union => union,
        _ => return locked_query(nesting, query, &[], None),
    };
    with(nesting, query.with.as_ref(), |nesting| {
        let style = &nesting.context.style;
        let working = Rc::<WorkingTable>::default();
        let first = side(nesting, &union.sides[0])?;
        let first_columns = common_columns(SetOperator::Union, &first, &first, style)?;
        let repeated = Nesting { loops: nesting.loops + 1, ..nesting };
        let state = CteState::Working(working.clone(), Cell::new(false));
        let itself = [Entry::new(repeated, table, first_columns, state)];
        let step = with_ctes(repeated, &itself, |nesting| side(nesting, &union.sides[1]))?;
        nesting.forget(&working.iteration);

        let recurs = matches!(&itself[0].state, CteState::Working(_, read) if read.get());
        let columns = common_columns(SetOperator::Union, &first, &step, style)?;
        let changed = columns.iter().zip(&itself[0].columns).find(|(all, one)| all.ty != one.ty);
        if let Some((all, one)) = changed.filter(|_| recurs) {
            let message = format!(
                "column \"{}\" of recursive query \"{}\" starts as {} but becomes {}",
                one.name, table.name.text, one.ty, all.ty
            );
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
        }
        let first = converted(first, &columns, style)?;
        let step = converted(step, &columns, style)?;
        let plan = match (recurs, union.all) {
            (true, all) => Plan::Recursion(Recursion { first, step, working, all }.into()),
            (false, true) => Plan::Append([first, step].into()),
            (false, false) => Plan::Append([first, step].into()).distinct(),
        };
        Ok(Query { plan, columns })
    })
}

/// Plans a scan of the `WITH` query called `name`. Returns `None` if there is no such query.
pub fn scan_cte(nesting: Nesting, name: &QualifiedName) -> Option<Result<(Plan, Scope)>> {
    let clauses = std::iter::successors(nesting.ctes, |ctes| ctes.parent);
    let mut entries = clauses.flat_map(|ctes| ctes.entries);
    let entry = entries.find(|entry| name.schema.is_none() && entry.name == name.name)?;
    let plan = match &entry.state {
        CteState::Table(table) => {
            table.dependencies.0.iter().for_each(|bindings| nesting.note(bindings));
            // A reader that may run repeatedly counts as two, so that the rows are materialized.
            table.readers.update(|readers| readers + 1 + usize::from(nesting.loops > entry.loops));
            table.references.update(|references| references + 1);
            Ok(Plan::CteScan(table.clone()))
        }
        CteState::Working(working, read) if nesting.loops == entry.loops && !read.replace(true) => {
            nesting.note(&working.iteration);
            Ok(Plan::Working(working.clone()))
        }
        CteState::Working(..) | CteState::InProgress => Err(Error::new(
            SqlState::INVALID_RECURSION,
            format!(
                "\"{name}\" can read itself only once, in FROM of the last term of a plain UNION"
            ),
        )),
        CteState::NoReturning => Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            format!("WITH query \"{name}\" has no RETURNING clause"),
        )),
        CteState::NotYetDefined => {
            Err(Error::unsupported("reading a WITH query before its definition"))
        }
    };
    Some(plan.map(|plan| (plan, scope_of(Some(&entry.name), &entry.columns))).at(name.at))
}
