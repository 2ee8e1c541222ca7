//! Creating and emptying tables.

use std::sync::Arc;

use wakeline_catalog::{
    Address, Check, Column, ColumnDefault, Formula, IndexKey, Object, OnCommit, Part, Privileges,
    Securable, Table, is_temporary,
};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};

use super::columns::{self, push_column, require_storable};
use super::lookup::skips_existing;
use super::temporary::schema_for;
use super::{comments, constraints, fail, indexes, sequences};
use crate::access::Need;
use crate::ast::{self, LikeOption, Name, NewTable, QualifiedName, RoleName, Rule, TableElement};
use crate::bind::{self, RowExpression, open_in_mode, undefined_table, usable_table};
use crate::command::roles::hold;
use crate::command::{Outcome, Tag, with_snapshot};
use crate::context::Context;
use crate::execute;
use crate::plan::Action;

/// A new table with no columns, not yet in the catalog. Returns `None` if `IF NOT EXISTS` applies.
fn blank_table(context: &mut Context, new: &NewTable) -> Result<Option<Table>> {
    let transaction = context.transaction()?;
    let (schema, name) =
        (schema_for(context, &new.name.name, new.name.is_temporary)?, &new.name.name.name);
    if new.name.if_not_exists && skips_existing(context, &schema, name)? {
        return Ok(None);
    }
    if new.on_commit.is_some() && !is_temporary(&schema) {
        return fail(
            SqlState::INVALID_TABLE_DEFINITION,
            "ON COMMIT can only be used on temporary tables",
        );
    }
    let (id, space) = (transaction.new_id()?, transaction.new_id()?);
    let on_commit = new.on_commit.unwrap_or_default();
    context.temporary.on_commit.extend((on_commit != OnCommit::PreserveRows).then_some(id));
    let owner = hold(context, &RoleName::CurrentUser)?;
    Ok(Some(Table {
        owner,
        acl: context.initial_acl(Securable::Table, owner, Some(&schema)),
        options: indexes::stored_options(&new.options),
        is_unlogged: new.is_unlogged,
        on_commit,
        ..Table::new(id, transaction.database(), &schema, name, space)
    }))
}

pub fn create(context: &mut Context, create: &ast::CreateTable) -> Result<()> {
    let Some(mut table) = blank_table(context, &create.table)? else { return Ok(()) };
    let mut copied_comments = Vec::new();
    for element in &create.elements {
        match element {
            TableElement::Column(definition) => columns::append(context, &mut table, definition)?,
            TableElement::Like { source, including } => {
                copied_comments.extend(copy_from(context, &mut table, source, including)?);
            }
        }
    }
    for element in &create.elements {
        if let TableElement::Column(definition) = element {
            columns::finish(context, &mut table, definition)?;
        }
    }
    // The primary key comes first, so that it can absorb a unique constraint on the same columns. A
    // foreign key comes last, since it may refer to any of the keys.
    let mut all: Vec<_> = create.constraints.iter().collect();
    all.sort_by_key(|constraint| match &constraint.rule {
        Rule::Key(key) if key.is_primary => 0,
        Rule::ForeignKey(_) => 2,
        _ => 1,
    });
    for constraint in all {
        if !repeats_key(&table, constraint) {
            constraints::add(context, &mut table, constraint, false)?;
        }
    }
    super::naming::number_clashing_not_nulls(context, &mut table);
    let id = table.id;
    context.transaction()?.create(Object::Table(Arc::new(table)))?;
    copied_comments.into_iter().try_for_each(|(place, text)| {
        comments::set(context, Address { object: id, part: Part::Column(place) }, Some(&text))
    })
}

fn repeats_key(table: &Table, constraint: &ast::Constraint) -> bool {
    let (None, Rule::Key(key)) = (&constraint.name, &constraint.rule) else { return false };
    let is_same = |index: wakeline_catalog::Index| {
        let names = index.positions().map(|place| &table.columns[place].name);
        index.constraint && names.eq(key.columns.iter().map(|name| &name.text))
    };
    !key.is_primary && !key.nulls_not_distinct && table.all_indexes().any(is_same)
}

/// `LIKE`. Returns the comments that the new columns are to get, by position.
fn copy_from(
    context: &Context,
    table: &mut Table,
    name: &QualifiedName,
    including: &[LikeOption],
) -> Result<Vec<(usize, String)>> {
    let source = open_in_mode(context, name, LockMode::AccessShare, Need::Any(Privileges::SELECT))?;
    let source = source.ok_or_else(|| undefined_table("relation", name))?;
    let includes = |option| including.contains(&option);
    let first = table.columns.len();
    let live: Vec<_> = source.columns().iter().enumerate().filter(|(_, it)| !it.dropped).collect();
    let moved = |place: usize| first + live.partition_point(|(each, _)| *each < place);
    let moved_formula = |formula: &Formula| {
        let columns = formula.columns.iter().map(|(place, name)| (moved(*place), name.clone()));
        Formula { columns: columns.collect(), ..formula.clone() }
    };
    for &(place, original) in &live {
        let mut column =
            Column { owned_sequence: None, identity: None, missing: None, ..original.clone() };
        if original.identity.is_some() || !includes(LikeOption::Defaults) {
            (column.default, column.default_uses) = (None, Vec::new());
        }
        column.generated.take_if(|_| !includes(LikeOption::Generated));
        column.generated.iter_mut().for_each(|it| it.formula = moved_formula(&it.formula));
        push_column(table, column, &Name { text: original.name.clone(), at: name.at })?;
        if let (Some(ColumnDefault::Sequence(id)), true) =
            (&original.default, original.identity.is_some() && includes(LikeOption::Identity))
        {
            columns::number(
                context,
                table,
                moved(place),
                original.identity,
                &sequences::options_of(context, *id),
            )?;
        }
    }
    if let Object::Table(source) = &source {
        for check in source.checks.iter().filter(|_| includes(LikeOption::Constraints)) {
            let (id, condition) =
                (context.transaction()?.new_id()?, moved_formula(&check.condition));
            constraints::insert_check(&mut table.checks, Check { id, condition, ..check.clone() });
        }
        for mut index in source.all_indexes().filter(|_| includes(LikeOption::Indexes)) {
            for column in &mut index.columns {
                if let IndexKey::Position(place) = &mut column.key {
                    *place = moved(*place);
                }
            }
            index.tuning.included.iter_mut().for_each(|place| *place = moved(*place));
            for computed in index.computed_mut() {
                let reader = RowExpression {
                    wanted: computed.compiled.ty(),
                    ..RowExpression::index_key(table)
                };
                *computed = reader.compile(context, moved_formula(&computed.formula))?;
            }
            let is_primary = source.is_primary_key(index.id);
            indexes::add(context, table, None, index, is_primary)?;
        }
    }
    let all = context.catalog(|catalog| catalog.comments_on(source.id()));
    let of_columns = all.iter().filter(|_| includes(LikeOption::Comments)).filter_map(|comment| {
        let Part::Column(place) = comment.subject.part else { return None };
        Some((moved(place), comment.text.clone()))
    });
    Ok(of_columns.collect())
}

pub fn create_as(
    context: &mut Context,
    new: &NewTable,
    names: &[Name],
    query: &ast::Query,
    with_data: bool,
) -> Result<Outcome> {
    let unfilled = Outcome { tag: Tag::Plain("CREATE TABLE AS"), columns: None, rows: None };
    context.transaction()?.require_writable("CREATE TABLE AS")?;
    let Some(mut table) = blank_table(context, new)? else { return Ok(unfilled) };
    let bound = with_snapshot(context, |context| bind::query(context, query))?;
    if names.len() > bound.columns.len() {
        return fail(SqlState::SYNTAX_ERROR, "too many column names were specified");
    }
    for (place, output) in bound.columns.iter().enumerate() {
        let own = || Name { text: output.name.clone(), at: Default::default() };
        let name = names.get(place).cloned().unwrap_or_else(own);
        require_storable(output.ty)?;
        let column = super::views::column_for(context, &name.text, output);
        push_column(&mut table, column, &name)?;
    }
    let table = Arc::new(table);
    context.transaction()?.create(Object::Table(table.clone()))?;
    if !with_data {
        return Ok(unfilled);
    }
    let rows = execute::start_change(context, table, Action::Insert(bound.plan), Vec::new())?;
    Ok(Outcome { tag: Tag::Counted("SELECT"), columns: None, rows: Some(rows) })
}

pub fn truncate(
    context: &mut Context,
    names: &[QualifiedName],
    restart_identity: bool,
    cascade: bool,
) -> Result<()> {
    let transaction = context.transaction()?;
    let mut tables: Vec<Arc<Table>> = Vec::new();
    for name in names {
        let table = usable_table(context, name, LockMode::AccessExclusive, Privileges::TRUNCATE)?;
        tables.extend(tables.iter().all(|it| it.id != table.id).then_some(table));
    }
    let mut next = 0;
    while let Some(parent) = tables.get(next).cloned() {
        next += 1;
        for child in context.catalog(|catalog| catalog.children_of(&parent)) {
            if tables.iter().any(|table| table.id == child.id) {
                continue;
            }
            if !cascade {
                let message = "cannot truncate a table referenced in a foreign key constraint";
                return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                    .detail(format!("Table \"{}\" references \"{}\".", child.name, parent.name))
                    .hint(format!(
                        "Truncate table \"{}\" at the same time, or use TRUNCATE ... CASCADE.",
                        child.name
                    )));
            }
            context.require(&Object::Table(child.clone()), Need::Any(Privileges::TRUNCATE))?;
            let message = format!("truncate cascades to table \"{}\"", child.name);
            context.notice(SqlState::SUCCESSFUL_COMPLETION, message);
            let locked = transaction.lock_object(child.id, LockMode::AccessExclusive)?;
            tables.extend(locked.and_then(Object::into_table));
        }
    }
    for table in tables.iter().filter(|_| restart_identity) {
        if table.columns.iter().any(|column| column.owned_sequence.is_some()) {
            context.require(&Object::Table(table.clone()), Need::Ownership)?;
        }
    }
    transaction.truncate(&tables, restart_identity, cascade)
}
