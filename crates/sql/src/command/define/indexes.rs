//! Creating indexes, and the storage parameters of indexes and tables.

use std::sync::Arc;

use wakeline_catalog::{
    Computed, Index, IndexColumn, IndexKey, IndexTuning, Object, Part, PrimaryKey, Privileges,
    Table,
};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Oid, Result, SqlState};

use super::lookup::{self, Found, place_of, skips_existing};
use super::naming::unused_name;
use super::{fail, skip_or_fail};
use crate::access::Need;
use crate::ast::{self, ExprKind, Name, ObjectKind, OptionChange, QualifiedName, StorageOption};
use crate::bind::{RowExpression, existing_table, undefined_table};
use crate::command::roles::ALTER_LOCK;
use crate::context::Context;
use crate::dictionary::{INDEX_METHODS, undefined_object};
use crate::print::Spelling;

const INDEX_COLUMNS_MAX: usize = 32;

pub fn create(context: &mut Context, create: &ast::CreateIndex) -> Result<()> {
    // This lock admits readers but blocks writers, whose rows the index would miss.
    let old = existing_table(context, &create.table, LockMode::ShareRowExclusive)?;
    context.require_on_schema(context.current_user(), &old.schema, Privileges::CREATE)?;
    if let (Some(name), true) = (&create.name, create.if_not_exists)
        && skips_existing(context, &old.schema, name)?
    {
        return Ok(());
    }
    let method = create.method.clone().filter(|method| method != "btree");
    if let Some(method) = &method {
        accept_unbuilt(context, method, create.unique)?;
    }
    let columns = create.keys.iter().map(|item| index_column(context, &old, item));
    let included = create.included.iter().map(|name| place_of(&old, name));
    let predicate = create.predicate.as_ref();
    let index = Index {
        unique: create.unique,
        nulls_not_distinct: create.nulls_not_distinct,
        predicate: predicate
            .map(|it| computed(context, RowExpression::index_predicate(&old), it))
            .transpose()?,
        method,
        tuning: IndexTuning {
            included: included.collect::<Result<_>>()?,
            options: stored_options(&create.options),
        },
        ..Index::new(Oid(0), String::new(), Oid(0), columns.collect::<Result<_>>()?)
    };
    let mut new = Table::clone(&old);
    add(context, &mut new, create.name.as_ref(), index, false)?;
    context.transaction()?.alter_and_index(&old, Arc::new(new))
}

fn accept_unbuilt(context: &mut Context, method: &str, unique: bool) -> Result<()> {
    if INDEX_METHODS.iter().all(|(_, known)| *known != method) {
        return Err(undefined_object("access method", method));
    }
    if unique {
        let message = format!("access method \"{method}\" does not support unique indexes");
        return fail(SqlState::FEATURE_NOT_SUPPORTED, message);
    }
    let message =
        format!("the {method} index is recorded but not built, so queries will not use it");
    context.notice(SqlState::SUCCESSFUL_COMPLETION, message);
    Ok(())
}

fn computed(context: &Context, reader: RowExpression, expr: &ast::Expr) -> Result<Computed> {
    reader.compile(context, reader.formula(context, expr)?)
}

fn index_column(context: &Context, table: &Table, item: &ast::IndexItem) -> Result<IndexColumn> {
    // Every collation sorts alike, so that of the key as a whole changes nothing.
    let expr = match &item.expr.kind {
        ExprKind::Collate(operand, _) => operand,
        _ => &item.expr,
    };
    let key = match &expr.kind {
        ExprKind::Column { table: None, name, .. } => {
            IndexKey::Position(place_of(table, &Name { text: name.clone(), at: item.expr.at })?)
        }
        _ => IndexKey::Expression(computed(context, RowExpression::index_key(table), expr)?.into()),
    };
    let (descending, moves_nulls) = (item.descending, item.nulls_first != item.descending);
    let column = IndexColumn { key, descending, moves_nulls, operator_class: None };
    // PostgreSQL does not print a default class, even if the statement named it.
    let default = crate::dictionary::default_operator_class(column.ty(table));
    let operator_class = item.operator_class.clone().filter(|name| *name != default);
    Ok(IndexColumn { operator_class, ..column })
}

/// Gives `index` its ids and its name, and adds it to the table's definition.
pub fn add(
    context: &Context,
    table: &mut Table,
    given: Option<&String>,
    mut index: Index,
    is_primary: bool,
) -> Result<()> {
    if index.columns.len() + index.tuning.included.len() > INDEX_COLUMNS_MAX {
        let message = format!("cannot use more than {INDEX_COLUMNS_MAX} columns in an index");
        return fail(SqlState::TOO_MANY_COLUMNS, message);
    }
    require_ordered(table, &index)?;
    let columns = index.column_names(table);
    let columns: Vec<_> = columns.iter().map(String::as_str).collect();
    index.name = given.cloned().unwrap_or_else(|| match (is_primary, index.constraint) {
        (true, _) => unused_name(context, table, &[], "pkey"),
        (_, true) => unused_name(context, table, &columns, "key"),
        _ => unused_name(context, table, &columns, "idx"),
    });
    let transaction = context.transaction()?;
    index.id = transaction.new_id()?;
    if is_primary {
        return make_primary(table, index);
    }
    index.space = transaction.new_id()?;
    table.indexes.push(index);
    Ok(())
}

pub fn require_ordered(table: &Table, index: &Index) -> Result<()> {
    let mut types =
        index.columns.iter().filter(|_| index.is_built()).map(|column| column.ty(table));
    match types
        .find(|ty| !ty.is_comparable() || !ty.is_storable() && *ty != wakeline_value::Type::Name)
    {
        Some(ty) => {
            fail(SqlState::UNDEFINED_OBJECT, format!("{ty} has no order, so it cannot be indexed"))
        }
        None => Ok(()),
    }
}

pub fn make_primary(table: &mut Table, index: Index) -> Result<()> {
    if table.primary_key.is_some() {
        let message = format!("multiple primary keys for table \"{}\" are not allowed", table.name);
        return fail(SqlState::INVALID_TABLE_DEFINITION, message);
    }
    let columns: Vec<_> = index.positions().collect();
    if columns.iter().any(|place| table.columns[*place].is_virtual()) {
        return Err(Error::unsupported("a primary key on a virtual generated column"));
    }
    columns.iter().for_each(|place| table.columns[*place].not_null = true);
    table.primary_key =
        Some(PrimaryKey { id: index.id, name: index.name, columns, tuning: index.tuning });
    Ok(())
}

/// Compiles the expressions of the table's indexes again, after a type that they use has changed.
pub fn recompile(context: &Context, table: &mut Table) -> Result<()> {
    let shape = table.clone();
    for computed in table.indexes.iter_mut().flat_map(Index::computed_mut) {
        let reader =
            RowExpression { wanted: computed.compiled.ty(), ..RowExpression::index_key(&shape) };
        *computed = reader
            .compile(context, reader.respelt(context, &computed.formula, Spelling::STORED)?)?;
    }
    Ok(())
}

/// Storage parameters as the catalog keeps them.
pub fn stored_options(options: &[StorageOption]) -> Vec<String> {
    options
        .iter()
        .map(|(name, value)| format!("{name}={}", value.as_deref().unwrap_or("true")))
        .collect()
}

pub fn edit_options(stored: &mut Vec<String>, change: &OptionChange) {
    let (OptionChange::Set(named) | OptionChange::Reset(named)) = change;
    stored.retain(|it| named.iter().all(|(name, _)| it.split('=').next() != Some(name)));
    if let OptionChange::Set(options) = change {
        stored.extend(stored_options(options));
    }
}

pub fn change_options(
    context: &mut Context,
    name: &QualifiedName,
    if_exists: bool,
    change: &OptionChange,
) -> Result<()> {
    let Some(found) = lookup::open(context, ObjectKind::Index, name, ALTER_LOCK, Need::Ownership)?
    else {
        return skip_or_fail(context, if_exists, undefined_table("relation", name));
    };
    let Found { mut object, part } = found.require_kind(ObjectKind::Index, name)?;
    if let (Object::Table(table), Part::Index(id)) = (&mut object, part) {
        let Table { primary_key, indexes, .. } = Arc::make_mut(table);
        let key = primary_key.iter_mut().map(|it| (it.id, &mut it.tuning));
        let all = key.chain(indexes.iter_mut().map(|it| (it.id, &mut it.tuning)));
        all.filter(|it| it.0 == id)
            .for_each(|(_, tuning)| edit_options(&mut tuning.options, change));
    }
    context.transaction()?.alter(object)
}
