//! Defining foreign keys, and `SET CONSTRAINTS`.

use wakeline_catalog::{
    Column, Deferral, ForeignKey, Object, OnCommit, Privileges, ReferentialAction, Table,
    is_temporary,
};
use wakeline_engine::LockMode;
use wakeline_expr::{Coercion, can_cast};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::fail;
use super::naming::constraint_name;
use crate::ast::{Name, QualifiedName, References};
use crate::bind::usable_table;
use crate::context::Context;
use crate::dictionary::undefined_object;
use crate::rules::set_deferred;

fn places(table: &Table, names: &[Name]) -> Result<Vec<usize>> {
    let place = |Name { text, .. }: &Name| match table.column_named(text) {
        Some((place, _)) => Ok(place),
        None => {
            let message =
                format!("column \"{text}\" referenced in foreign key constraint does not exist");
            fail(SqlState::UNDEFINED_COLUMN, message)
        }
    };
    names.iter().map(place).collect()
}

/// Whether `name` means `table`, which need not be in the catalog yet.
fn names_itself(context: &Context, table: &Table, name: &QualifiedName) -> bool {
    let has_it = |schema: &String| {
        *schema == table.schema
            || context.catalog(|it| it.relation(table.database, schema, &name.name)).is_some()
    };
    name.name == table.name
        && context.schemas_for(name).into_iter().find(has_it).as_ref() == Some(&table.schema)
}

pub fn add(
    context: &Context,
    table: &mut Table,
    given: Option<&String>,
    written: &References,
    not_valid: bool,
) -> Result<()> {
    // This lock keeps out the parent's writers, which would not yet know of the key.
    let other = (!names_itself(context, table, &written.parent))
        .then(|| {
            usable_table(
                context,
                &written.parent,
                LockMode::ShareRowExclusive,
                Privileges::REFERENCES,
            )
        })
        .transpose()?;
    let parent = other.as_deref().unwrap_or(table);
    require_same_lifetime(table, parent)?;
    let columns = places(table, &written.columns)?;
    let (parent_columns, parent_index) = referenced_key(parent, &written.parent_columns)?;
    if columns.len() != parent_columns.len() {
        let message = "number of referencing and referenced columns for foreign key disagree";
        return fail(SqlState::INVALID_FOREIGN_KEY, message);
    }
    let set_on_delete = places(table, &written.set_on_delete)?;
    if let Some(place) = set_on_delete.iter().find(|place| !columns.contains(place)) {
        let name = &table.columns[*place].name;
        let message = format!(
            "column \"{name}\" referenced in ON DELETE SET action must be part of foreign key"
        );
        return fail(SqlState::INVALID_COLUMN_REFERENCE, message);
    }
    use ReferentialAction::{Cascade, SetDefault, SetNull};
    let sets_columns = matches!(written.on_update, Cascade | SetNull | SetDefault)
        || matches!(written.on_delete, SetNull | SetDefault);
    if sets_columns && columns.iter().any(|place| table.columns[*place].generated.is_some()) {
        let message = "invalid action for foreign key constraint containing generated column";
        return fail(SqlState::SYNTAX_ERROR, message);
    }
    let key = ForeignKey {
        id: context.transaction()?.new_id()?,
        name: constraint_name(context, table, given, &columns, "fkey")?,
        columns,
        parent: parent.id,
        parent_columns,
        parent_index,
        matches_full: written.matches_full,
        on_update: written.on_update,
        on_delete: written.on_delete,
        set_on_delete,
        deferral: written.deferral,
        not_valid,
    };
    require_comparable(&key, table, parent)?;
    table.foreign_keys.push(key);
    Ok(())
}

fn require_same_lifetime(child: &Table, parent: &Table) -> Result<()> {
    if parent.on_commit == OnCommit::DeleteRows && child.on_commit != OnCommit::DeleteRows {
        let message = "unsupported ON COMMIT and foreign key combination";
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message).hint(
            "Each commit empties the referenced table, so give this one ON COMMIT DELETE ROWS too.",
        ));
    }
    let message = match (is_temporary(&child.schema), is_temporary(&parent.schema)) {
        (true, false) => "constraints on temporary tables may reference only temporary tables",
        _ if child.is_streamed() && !parent.is_streamed() => {
            "constraints on permanent tables may reference only permanent tables"
        }
        (false, true) => {
            "constraints on unlogged tables may reference only permanent or unlogged tables"
        }
        _ => return Ok(()),
    };
    fail(SqlState::INVALID_TABLE_DEFINITION, message)
}

/// The positions of the parent's columns `names`, or of its primary key, and the index on them.
fn referenced_key(parent: &Table, names: &[Name]) -> Result<(Vec<usize>, wakeline_types::Oid)> {
    let name = &parent.name;
    if names.is_empty() {
        let key = parent.primary_key.as_ref().map(|key| (key.columns.clone(), key.id));
        let message = format!("there is no primary key for referenced table \"{name}\"");
        return key.ok_or_else(|| Error::new(SqlState::UNDEFINED_OBJECT, message));
    }
    let wanted = places(parent, names)?;
    let mut sorted = wanted.clone();
    sorted.sort_unstable();
    let mut unique = parent.all_indexes().filter(|index| index.unique && index.is_plain());
    let index = unique.find(|index| {
        let mut places: Vec<_> = index.positions().collect();
        places.sort_unstable();
        places == sorted
    });
    let message = format!(
        "there is no unique constraint matching given keys for referenced table \"{name}\""
    );
    index
        .map(|index| (wanted, index.id))
        .ok_or_else(|| Error::new(SqlState::INVALID_FOREIGN_KEY, message))
}

pub fn require_comparable(key: &ForeignKey, child: &Table, parent: &Table) -> Result<()> {
    let fits = |from: Type, to: Type| {
        let both = |test: fn(Type) -> bool| test(from) && test(to);
        can_cast(from, to, Coercion::Implicit)
            || both(Type::is_integer)
            || both(|ty| matches!(ty, Type::Float4 | Type::Float8))
            || both(|ty| matches!(ty, Type::Date | Type::Timestamp | Type::Timestamptz))
    };
    for (own, other) in key.columns.iter().zip(&key.parent_columns) {
        let (Column { name: a, ty: from, .. }, Column { name: b, ty: to, .. }) =
            (&child.columns[*own], &parent.columns[*other]);
        if !fits(*from, *to) {
            let message = format!("foreign key constraint \"{}\" cannot be implemented", key.name);
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message).detail(format!(
                "Key columns \"{a}\" of the referencing table and \"{b}\" of the referenced table are of \
                 incompatible types: {from} and {to}."
            )));
        }
    }
    Ok(())
}

pub fn set_constraints(
    context: &mut Context,
    names: &[QualifiedName],
    is_deferred: bool,
) -> Result<()> {
    if names.is_empty() {
        return set_deferred(context, None, is_deferred);
    }
    let database = context.transaction()?.database();
    let objects = context.catalog(|catalog| catalog.objects()).into_iter();
    let tables: Vec<_> =
        objects.filter_map(Object::into_table).filter(|it| it.database == database).collect();
    let mut keys = Vec::new();
    for name in names {
        let has_it = |table: &Table| table.constraints().any(|(_, each)| each == name.name);
        let holders = |schema: &String| -> Vec<_> {
            tables.iter().filter(|it| it.schema == *schema && has_it(it)).collect()
        };
        let found = context.schemas_for(name).iter().map(holders).find(|all| !all.is_empty());
        for table in found.ok_or_else(|| undefined_object("constraint", &name.name))? {
            let key = table.foreign_keys.iter().find(|key| key.name == name.name);
            match key.filter(|key| key.deferral != Deferral::NotDeferrable) {
                Some(key) => keys.push(key.id),
                None if is_deferred => {
                    let message = format!("constraint \"{}\" is not deferrable", name.name);
                    return fail(SqlState::WRONG_OBJECT_TYPE, message);
                }
                None => {}
            }
        }
    }
    set_deferred(context, Some(&keys), is_deferred)
}
