//! Creating and dropping indexes, sequences and schemas, and `CREATE TABLE AS`.

use std::sync::Arc;

use wakeline_catalog::{
    Column, IndexColumn, Object, PUBLIC, Privileges, Schema, Securable, Sequence, Series, Table,
};
use wakeline_engine::{LockMode, undefined_schema};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Type;

use super::constraints::{Uniqueness, add_index};
use super::define::{blank_table, skip_or_fail, skips_existing};
use super::grants::remove_default_privileges;
use super::ownership::new_owner;
use super::roles::hold;
use super::secured::Secured;
use super::{Outcome, Tag, definition, with_snapshot};
use crate::access::Need;
use crate::ast::{self, Definition, Name, QualifiedName, RoleName, SequenceOptions};
use crate::bind::{
    self, creation_schema, duplicate_column, existing_table, open_object_for, undefined_column,
    undefined_table,
};
use crate::context::Context;
use crate::execute;

pub(super) fn run(context: &mut Context, statement: &Definition) -> Result<Outcome> {
    match statement {
        Definition::Index { name, table, columns, unique, if_not_exists } => {
            definition(context, "CREATE INDEX", |context| {
                // This lock admits readers but blocks writers, whose rows the index would miss.
                let old = existing_table(context, table, LockMode::ShareRowExclusive)?;
                context.require_on_schema(
                    context.current_user(),
                    &old.schema,
                    Privileges::CREATE,
                )?;
                if let (Some(name), true) = (name, if_not_exists)
                    && skips_existing(context, &old.schema, name)?
                {
                    return Ok(());
                }
                let column = |(name, descending): &(Name, bool)| {
                    let (position, _) =
                        old.column_named(&name.text).ok_or_else(|| undefined_column(&old, name))?;
                    Ok(IndexColumn { position, descending: *descending })
                };
                let mut new = Table::clone(&old);
                let uniqueness = if *unique { Uniqueness::Index } else { Uniqueness::None };
                add_index(
                    context,
                    &mut new,
                    name.clone(),
                    columns.iter().map(column).collect::<Result<_>>()?,
                    uniqueness,
                )?;
                context.transaction()?.alter_and_index(&old, Arc::new(new))
            })
        }
        Definition::Sequence { name, options, if_not_exists } => {
            definition(context, "CREATE SEQUENCE", |context| {
                let schema = creation_schema(context, name)?;
                if *if_not_exists && skips_existing(context, &schema, &name.name)? {
                    return Ok(());
                }
                create_sequence(
                    context,
                    hold(context, &RoleName::CurrentUser)?,
                    &schema,
                    &name.name,
                    options.ty.unwrap_or(Type::Int8),
                    options,
                )
                .map(drop)
            })
        }
        Definition::Schema { name, owner, if_not_exists } => {
            definition(context, "CREATE SCHEMA", |context| {
                context.require_on_database(context.current_user(), Privileges::CREATE)?;
                let owner = new_owner(context, owner)?;
                let name = name.clone().unwrap_or_else(|| context.role_name(owner));
                create_schema(context, &name, owner, *if_not_exists)
            })
        }
        Definition::TableAs { table, columns, query, with_data, if_not_exists } => {
            context.transaction()?.require_writable("CREATE TABLE AS")?;
            let blank = blank_table(context, table, *if_not_exists)?;
            let rows = blank
                .map(|blank| create_table_as(context, blank, columns, query, *with_data))
                .transpose()?
                .flatten();
            let tag =
                if rows.is_some() { Tag::Counted("SELECT") } else { Tag::Plain("CREATE TABLE AS") };
            Ok(Outcome { tag, columns: None, rows })
        }
        Definition::DropIndexes { names, if_exists } => {
            definition(context, "DROP INDEX", |context| {
                names.iter().try_for_each(|name| drop_index(context, name, *if_exists))
            })
        }
        Definition::DropSequences { names, if_exists } => {
            definition(context, "DROP SEQUENCE", |context| {
                names.iter().try_for_each(|name| drop_sequence(context, name, *if_exists))
            })
        }
        Definition::DropSchemas { names, if_exists, cascade } => {
            definition(context, "DROP SCHEMA", |context| {
                names.iter().try_for_each(|name| drop_schema(context, name, *if_exists, *cascade))
            })
        }
    }
}

fn create_table_as(
    context: &mut Context,
    mut table: Table,
    names: &[Name],
    query: &ast::Query,
    with_data: bool,
) -> Result<Option<execute::Rows>> {
    let bound = with_snapshot(context, |context| bind::query(context, query))?;
    if names.len() > bound.columns.len() {
        return Err(Error::new(SqlState::SYNTAX_ERROR, "too many column names were specified"));
    }
    for (place, output) in bound.columns.iter().enumerate() {
        let name = names
            .get(place)
            .cloned()
            .unwrap_or(Name { text: output.name.clone(), at: Default::default() });
        if table.column_named(&name.text).is_some() {
            return Err(duplicate_column(&name));
        }
        if !output.ty.is_storable() {
            return Err(Error::unsupported(format_args!("a column of type {}", output.ty)));
        }
        table
            .columns
            .push(Column { typmod: output.source.typmod, ..Column::new(name.text, output.ty) });
    }
    let table = Arc::new(table);
    context.transaction()?.create(Object::Table(table.clone()))?;
    with_data
        .then(|| {
            execute::start_change(
                context,
                table,
                crate::plan::Action::Insert(bound.plan),
                Vec::new(),
            )
        })
        .transpose()
}

pub(super) fn create_sequence(
    context: &Context,
    owner: Oid,
    schema: &str,
    name: &str,
    ty: Type,
    options: &SequenceOptions,
) -> Result<Oid> {
    let invalid = |message: String| Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
    if !matches!(ty, Type::Int2 | Type::Int4 | Type::Int8) {
        return invalid("sequence type must be smallint, integer, or bigint".into());
    }
    let range = ty.integer_range();
    let increment = options.increment.unwrap_or(1);
    let minimum = options.minimum.unwrap_or(if increment > 0 { 1 } else { *range.start() });
    let maximum = options.maximum.unwrap_or(if increment > 0 { *range.end() } else { -1 });
    let start = options.start.unwrap_or(if increment > 0 { minimum } else { maximum });
    if increment == 0 {
        return invalid("INCREMENT must not be zero".into());
    }
    if minimum >= maximum || !range.contains(&minimum) || !range.contains(&maximum) {
        return invalid(format!(
            "MINVALUE ({minimum}) must be less than MAXVALUE ({maximum}), and both must fit type {ty}"
        ));
    }
    if !(minimum..=maximum).contains(&start) {
        return invalid(format!(
            "START value ({start}) must be between MINVALUE ({minimum}) and MAXVALUE ({maximum})"
        ));
    }
    let transaction = context.transaction()?;
    let id = transaction.new_id()?;
    let counter = transaction.new_id()?;
    let database = transaction.database();
    let series = Series { start, increment, minimum, maximum, cycle: options.cycle };
    let sequence = Sequence {
        id,
        database,
        schema: schema.to_owned(),
        name: name.to_owned(),
        series,
        counter,
        ty,
        owner,
        acl: context.initial_acl(Securable::Sequence, owner, Some(schema)),
    };
    transaction.create(Object::Sequence(Arc::new(sequence))).map(|()| id)
}

fn open_to_drop(context: &Context, name: &QualifiedName) -> Result<Option<Object>> {
    open_object_for(context, name, Need::Drop, |transaction, schema, name| {
        transaction.open(schema, name, LockMode::AccessExclusive)
    })
}

fn wrong_kind(name: &QualifiedName, kind: &str) -> Error {
    Error::new(SqlState::WRONG_OBJECT_TYPE, format!("\"{}\" is not {kind}", name.name))
}

fn depended_on(message: String, hint: &str) -> Error {
    Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message).hint(hint)
}

fn drop_index(context: &mut Context, name: &QualifiedName, if_exists: bool) -> Result<()> {
    let mut table = match open_to_drop(context, name)? {
        Some(Object::Table(table)) if table.name != name.name => Table::clone(&table),
        Some(_) => return Err(wrong_kind(name, "an index")),
        None => {
            return skip_or_fail(
                context,
                if_exists,
                Error::new(SqlState::UNDEFINED_OBJECT, format!("index \"{name}\" does not exist")),
            );
        }
    };
    let Some(place) =
        table.indexes.iter().position(|index| index.name == name.name && !index.constraint)
    else {
        let message = format!(
            "cannot drop index {0} because constraint {0} on table {1} requires it",
            name.name, table.name
        );
        return Err(depended_on(message, "Drop the constraint instead."));
    };
    table.indexes.remove(place);
    context.transaction()?.alter(Object::Table(Arc::new(table)))
}

fn drop_sequence(context: &mut Context, name: &QualifiedName, if_exists: bool) -> Result<()> {
    let id = match open_to_drop(context, name)? {
        Some(Object::Sequence(sequence)) => sequence.id,
        Some(_) => return Err(wrong_kind(name, "a sequence")),
        None => return skip_or_fail(context, if_exists, undefined_table("sequence", name)),
    };
    let transaction = context.transaction()?;
    let tables = transaction.catalog(|catalog| catalog.tables(transaction.database()));
    if tables
        .iter()
        .flat_map(|table| &table.columns)
        .any(|column| column.owned_sequence == Some(id))
    {
        return Err(depended_on(
            format!("cannot drop sequence {} because a column depends on it", name.name),
            "Drop the column instead.",
        ));
    }
    transaction.drop_sequence(id)
}

fn create_schema(context: &mut Context, name: &str, owner: Oid, if_not_exists: bool) -> Result<()> {
    if name.starts_with("pg_") {
        let message = format!("unacceptable schema name \"{name}\"");
        return Err(Error::new(SqlState::RESERVED_NAME, message)
            .detail("The prefix \"pg_\" is reserved for system schemas."));
    }
    let transaction = context.transaction()?;
    let database = transaction.database();
    if name != "information_schema"
        && !transaction.catalog(|catalog| catalog.has_schema(database, name))
    {
        return transaction.create(Object::Schema(Arc::new(Schema {
            id: transaction.new_id()?,
            database,
            name: name.to_owned(),
            owner,
            acl: context.initial_acl(Securable::Schema, owner, None),
        })));
    }
    let message = format!("schema \"{name}\" already exists");
    if !if_not_exists {
        return Err(Error::new(SqlState::DUPLICATE_SCHEMA, message));
    }
    context.notice(SqlState::DUPLICATE_SCHEMA, format!("{message}, skipping"));
    Ok(())
}

pub(super) fn drop_schema(
    context: &mut Context,
    name: &str,
    if_exists: bool,
    cascade: bool,
) -> Result<()> {
    let transaction = context.transaction()?;
    let check_owner =
        || Secured::schema(context, name).map_or(Ok(()), |it| it.require_owner(context));
    check_owner()?;
    let id = transaction.lock_schema(name, LockMode::AccessExclusive)?;
    check_owner()?;
    let mut contents = transaction.catalog(|catalog| catalog.objects());
    contents.retain(|object| {
        object.database() == transaction.database() && object.schema() == Some(name)
    });
    if !cascade && !contents.is_empty() {
        return Err(depended_on(
            format!("cannot drop schema {name} because other objects depend on it"),
            "Use DROP ... CASCADE to drop the dependent objects too.",
        ));
    }
    let id = match id {
        Some(id) => id,
        None if [PUBLIC, "pg_catalog", "information_schema"].contains(&name) => {
            return Err(Error::unsupported(format_args!("dropping the schema {name}")));
        }
        None => return skip_or_fail(context, if_exists, undefined_schema(name)),
    };
    // Drop tables first, since that also drops the sequences that they own.
    contents.sort_by_key(|object| !matches!(object, Object::Table(_)));
    for object in contents {
        match transaction.open(name, object.name(), LockMode::AccessExclusive)? {
            Some(Object::Table(table)) => transaction.drop_table(&table)?,
            Some(other) => transaction.drop_sequence(other.id())?,
            None => {}
        }
    }
    remove_default_privileges(context, |defaults| defaults.schema.as_deref() == Some(name))?;
    transaction.drop_schema(id)
}
