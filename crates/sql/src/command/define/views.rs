//! `CREATE VIEW`.

use std::sync::Arc;

use wakeline_catalog::{Address, Column, Object, Securable, UserView, is_temporary};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Category, Type};

use super::fail;
use super::indexes::stored_options;
use super::temporary::schema_for;
use crate::access::Need;
use crate::ast::{CreateView, Name, QualifiedName, RoleName};
use crate::bind::{SpeltQuery, duplicate_column, open_in_mode, spell_query};
use crate::command::roles::hold;
use crate::context::Context;
use crate::output::ResultColumn;
use crate::print::Spelling;
use crate::syntax;

pub fn create(context: &mut Context, create: &CreateView) -> Result<()> {
    let names: Vec<_> = create.columns.iter().map(|name| name.text.clone()).collect();
    let SpeltQuery { text, uses, columns } =
        spell_query(context, &create.query, &names, Spelling::STORED)?;
    let columns = view_columns(context, &columns, &names)?;
    let name = &create.name.name;
    let is_of_temporary = |used: &Address| {
        context
            .catalog(|it| it.object(used.object))
            .is_some_and(|it| it.schema().is_some_and(is_temporary))
    };
    let must_be_temporary = uses.iter().any(is_of_temporary);
    if must_be_temporary && !create.name.is_temporary {
        context.notice(
            SqlState::SUCCESSFUL_COMPLETION,
            format!("view \"{}\" will be a temporary view", name.name),
        );
    }
    let schema = schema_for(context, name, create.name.is_temporary || must_be_temporary)?;
    let transaction = context.transaction()?;
    let options = stored_options(&create.options);
    let replaced = QualifiedName { schema: Some(schema.clone()), ..name.clone() };
    let old = create
        .or_replace
        .then(|| open_in_mode(context, &replaced, LockMode::AccessExclusive, Need::Ownership));
    let view = match old.transpose()?.flatten() {
        Some(Object::View(old)) => {
            require_compatible(&old.columns, &columns)?;
            let view =
                Arc::new(UserView { columns, query: text, uses, options, ..UserView::clone(&old) });
            let readers = readers_of(context, view.id)?;
            transaction.alter(Object::View(view.clone()))?;
            require_same_meaning(context, &readers).map(|()| view)?
        }
        Some(_) => {
            return fail(SqlState::WRONG_OBJECT_TYPE, format!("\"{}\" is not a view", name.name));
        }
        None => {
            let owner = hold(context, &RoleName::CurrentUser)?;
            let acl = context.initial_acl(Securable::Table, owner, Some(&schema));
            let (id, database, name) =
                (transaction.new_id()?, transaction.database(), name.name.clone());
            let view = Arc::new(UserView {
                id,
                database,
                schema,
                name,
                owner,
                acl,
                columns,
                query: text,
                uses,
                options,
            });
            transaction.create(Object::View(view.clone())).map(|()| view)?
        }
    };
    require_readable(context, &view)
}

fn respell(context: &Context, view: &UserView) -> Result<SpeltQuery> {
    spell_query(context, &syntax::parse_query(&view.query)?, &[], Spelling::STORED)
}

/// A view is stored as text, in which every name must keep one meaning.
fn ambiguous(view: &UserView) -> Error {
    Error::unsupported(format_args!("a name that would be ambiguous in view \"{}\"", view.name))
        .hint("Define the view with a distinct alias for each table, and with JOIN ... ON.")
}

/// Fails unless the stored query of `view` can be bound, and its columns have the view's types.
pub fn require_readable(context: &Context, view: &UserView) -> Result<()> {
    checked_text(context, view).map(drop)
}

/// Checks `view` as [`require_readable`] does, and returns its query as it is now understood.
fn checked_text(context: &Context, view: &UserView) -> Result<String> {
    let read = respell(context, view).map_err(|error| match error.code {
        SqlState::UNDEFINED_COLUMN | SqlState::AMBIGUOUS_COLUMN => {
            ambiguous(view).detail(error.message.clone())
        }
        _ => error.without_position().context(format!("the query of view \"{}\"", view.name)),
    })?;
    match read.columns.iter().map(|it| it.ty).eq(view.columns.iter().map(|it| it.ty)) {
        true => Ok(read.text),
        false => {
            Err(Error::unsupported(format_args!("storing the query of view \"{}\"", view.name))
                .hint("Cast its columns to their types."))
        }
    }
}

/// The views that read a relation, each with its query as it is now understood.
pub fn readers_of(context: &Context, relation: Oid) -> Result<Vec<(Arc<UserView>, String)>> {
    let views =
        context.catalog(|it| it.referrers(relation)).into_iter().filter_map(Object::into_view);
    views.map(|view| respell(context, &view).map(|read| (view, read.text))).collect()
}

/// Fails if a new column has captured a name in one of the views that [`readers_of`] returned.
pub fn require_same_meaning(context: &Context, readers: &[(Arc<UserView>, String)]) -> Result<()> {
    for (view, before) in readers {
        if checked_text(context, view)? != *before {
            return Err(ambiguous(view));
        }
    }
    Ok(())
}

/// The column that holds `output`. It has the declared type and the collation of the column that it shows.
pub fn column_for(context: &Context, name: &str, output: &ResultColumn) -> Column {
    let shown = output.source.column.and_then(|(id, number)| {
        context.catalog(|it| it.object(id))?.columns().get(usize::from(number) - 1).cloned()
    });
    let (domain, foreign, collation) =
        shown.map_or((None, None, None), |it| (it.domain, it.foreign, it.collation));
    let is_c = output.source.is_collated_c && output.ty != Type::Name;
    let collation = is_c.then(|| collation.unwrap_or_else(|| "C".to_owned()));
    Column {
        typmod: output.source.typmod,
        domain,
        foreign,
        collation,
        ..Column::new(name, output.ty)
    }
}

fn view_columns(
    context: &Context,
    outputs: &[ResultColumn],
    names: &[String],
) -> Result<Vec<Column>> {
    if names.len() > outputs.len() {
        return fail(
            SqlState::SYNTAX_ERROR,
            "CREATE VIEW specifies more column names than columns",
        );
    }
    let mut columns: Vec<Column> = Vec::new();
    for (place, output @ ResultColumn { name, ty, .. }) in outputs.iter().enumerate() {
        let name = names.get(place).unwrap_or(name);
        if columns.iter().any(|column| column.name == *name) {
            return Err(duplicate_column(&Name { text: name.clone(), at: Default::default() }));
        }
        if ty.element().unwrap_or(*ty) == Type::Record {
            return Err(Error::unsupported("a row as the column of a view")
                .hint("List its fields, or convert it with to_jsonb."));
        }
        if ty.element().unwrap_or(*ty).category() == Category::Pseudo {
            return fail(
                SqlState::INVALID_TABLE_DEFINITION,
                format!("column \"{name}\" has pseudo-type {ty}"),
            );
        }
        columns.push(column_for(context, name, output));
    }
    Ok(columns)
}

/// Other views may read a view that is replaced, so it can only gain columns at its end.
fn require_compatible(old: &[Column], new: &[Column]) -> Result<()> {
    let refuse = |message| fail(SqlState::INVALID_TABLE_DEFINITION, message);
    if new.len() < old.len() {
        return refuse("cannot drop columns from view".to_owned());
    }
    for (old, new) in old.iter().zip(new) {
        let (name, [from, to]) = (&old.name, [old, new].map(|it| it.typmod.format(it.ty)));
        if *name != new.name {
            return refuse(format!(
                "cannot change name of view column \"{name}\" to \"{}\"",
                new.name
            ));
        }
        if (old.ty, old.typmod) != (new.ty, new.typmod) {
            return refuse(format!(
                "cannot change data type of view column \"{name}\" from {from} to {to}"
            ));
        }
    }
    Ok(())
}
