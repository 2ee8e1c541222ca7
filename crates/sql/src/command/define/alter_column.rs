//! `ALTER TABLE ... ALTER COLUMN`.

use std::sync::Arc;

use wakeline_catalog::{Address, Column, Object, Part, Table};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::alter::install;
use super::{columns, fail, foreign_keys, indexes, replica_identity, sequences, skip_or_fail};
use crate::ast::{self, ColumnChange, SequenceOptions, TypeName};
use crate::bind::{RowExpression, column_default, converted, set_default};
use crate::command::publications;
use crate::context::Context;
use crate::dictionary::Dictionary;
use crate::print::Spelling;
use crate::rules::{self, TableRules};

/// The error that a column `is` something, or `is not`.
fn unfit(code: SqlState, table: &Table, place: usize, is: &str) -> Error {
    Error::new(
        code,
        format!("column \"{}\" of relation \"{}\" {is}", table.columns[place].name, table.name),
    )
}

pub fn change(
    context: &mut Context,
    old: &Arc<Table>,
    place: usize,
    change: &ColumnChange,
) -> Result<()> {
    let mut table = Table::clone(old);
    let was = &old.columns[place];
    let refuse = |is| Err(unfit(SqlState::SYNTAX_ERROR, old, place, is));
    let lacking = |is| unfit(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, old, place, is);
    let sequence = was.owned_sequence.filter(|_| was.identity.is_some());
    match (change, sequence, &was.generated) {
        (ColumnChange::Default(_) | ColumnChange::NotNull(false), Some(_), _) => {
            return refuse("is an identity column");
        }
        (ColumnChange::Default(_), _, Some(_)) => return refuse("is a generated column"),
        (ColumnChange::Default(default), ..) => {
            set_default(context, &mut table.columns[place], default.as_ref())?
        }
        (ColumnChange::NotNull(true), ..) => table.columns[place].not_null = true,
        (ColumnChange::NotNull(false), ..) => {
            if old.key_columns().contains(&place) {
                return fail(
                    SqlState::INVALID_TABLE_DEFINITION,
                    format!("column \"{}\" is in a primary key", was.name),
                );
            }
            replica_identity::check_may_be_null(old, place)?;
            (table.columns[place].not_null, table.columns[place].not_null_name) = (false, None);
        }
        (ColumnChange::AddIdentity(..), Some(_), _) => {
            return Err(lacking("is already an identity column"));
        }
        (ColumnChange::AddIdentity(..), ..) if !was.not_null => {
            return Err(lacking("must be declared NOT NULL before identity can be added"));
        }
        (ColumnChange::AddIdentity(..), ..) if was.default.is_some() || was.generated.is_some() => {
            return Err(lacking("already has a default value"));
        }
        (ColumnChange::AddIdentity(kind, options), ..) => {
            columns::number(context, &mut table, place, Some(*kind), options)?;
        }
        (ColumnChange::SetIdentity(..), None, _) => {
            return Err(lacking("is not an identity column"));
        }
        (ColumnChange::SetIdentity(kind, options), Some(sequence), _) => {
            sequences::change(context, sequence, options)?;
            table.columns[place].identity = kind.or(was.identity);
        }
        (ColumnChange::DropIdentity { if_exists }, None, _) => {
            return skip_or_fail(context, *if_exists, lacking("is not an identity column"));
        }
        (ColumnChange::DropIdentity { .. }, Some(sequence), _) => {
            table.columns[place] =
                Column { identity: None, default: None, owned_sequence: None, ..was.clone() };
            install(context, old, table)?;
            return super::drop_all(context, &[Address::whole(sequence)], false);
        }
        (ColumnChange::SetExpression(_), _, None) => {
            return Err(lacking("is not a generated column"));
        }
        (ColumnChange::SetExpression(expr), _, Some(generated)) => {
            columns::generate(context, &mut table, place, expr, generated.is_virtual)?;
        }
        (ColumnChange::DropExpression { if_exists }, _, None) => {
            return skip_or_fail(context, *if_exists, lacking("is not a generated column"));
        }
        (ColumnChange::DropExpression { .. }, ..) if was.is_virtual() => {
            return Err(Error::unsupported("DROP EXPRESSION of a virtual generated column"));
        }
        (ColumnChange::DropExpression { .. }, ..) => table.columns[place].generated = None,
        (ColumnChange::Type { .. }, ..) => {}
    }
    install(context, old, table)
}

/// Gives the column at `place` a new type and collation. That rewrites the table, unless the type is only wider.
pub fn change_type(
    context: &mut Context,
    old: &Arc<Table>,
    place: usize,
    (ty, collation): (&TypeName, Option<&String>),
    using: Option<&ast::Expr>,
) -> Result<()> {
    publications::check_type_may_change(context, old, place)?;
    refuse_readers(context, old, place)?;
    let was = &old.columns[place];
    let Column { ty, typmod, domain, foreign, collation, .. } =
        columns::stored_column(context, "", ty, collation)?;
    let column = Column { ty, typmod, domain, foreign, collation, missing: None, ..was.clone() };
    let value = converted(context, old, place, &column, using)?;
    column_default(context, &column).map_err(|error| match error.code {
        SqlState::DATATYPE_MISMATCH => {
            let message = format!(
                "default for column \"{}\" cannot be cast automatically to type {ty}",
                was.name
            );
            Error::new(error.code, message)
        }
        _ => error,
    })?;
    if let Some(sequence) = was.owned_sequence.filter(|_| was.identity.is_some()) {
        let ty = Some(TypeName::BuiltIn(ty, typmod));
        sequences::change(
            context,
            sequence,
            &SequenceOptions { ty, ..SequenceOptions::default() },
        )?;
    }
    // A check must be tested again if it could tell `text` from `varchar`.
    let is_checked = old.checks.iter().any(|it| it.condition.positions().any(|at| at == place));
    let keeps_values = using.is_none() && is_widened(was, &column) && (was.ty == ty || !is_checked);
    let mut new = Table::clone(old);
    new.columns[place] = column;
    indexes::recompile(context, &mut new)?;
    new.all_indexes().try_for_each(|index| indexes::require_ordered(&new, &index))?;
    let shape = new.clone();
    for check in new.checks.iter_mut().filter(|it| it.condition.positions().any(|at| at == place)) {
        check.condition =
            RowExpression::check(&shape).respelt(context, &check.condition, Spelling::STORED)?;
    }
    if keeps_values {
        new.columns[place].missing.clone_from(&was.missing);
        return context.transaction()?.alter(Object::Table(new.into()));
    }
    // Some casts depend on the session's time zone.
    let is_zoned = |ty| matches!(ty, Type::Timestamptz | Type::TimestamptzArray);
    new.recomputed = using.is_some() || is_zoned(was.ty) != is_zoned(ty);
    let valid = new.checks.iter().filter(|check| !check.not_valid).cloned().collect();
    let rules = TableRules::bind(context, &Arc::new(Table { checks: valid, ..new.clone() }))?;
    let new = context.transaction()?.rewrite(old, new, |values| {
        values[place] = value.eval(values, context)?;
        rules.complete(context, None, values)
    })?;
    check_keys_on(context, &new, place)
}

/// Whether the column `new` can use the stored values and keys of the column `old` unchanged.
fn is_widened(old: &Column, new: &Column) -> bool {
    let stored_as =
        |column: &Column| if column.ty == Type::Text { Type::Varchar } else { column.ty };
    stored_as(old) == stored_as(new)
        && old.typmod.fits_in(new.typmod, stored_as(old))
        && (new.domain.is_none() || new.domain == old.domain)
        && new.foreign == old.foreign
}

/// Fails if a view or a generated column reads the column at `place`.
fn refuse_readers(context: &Context, table: &Table, place: usize) -> Result<()> {
    let column = Address { object: table.id, part: Part::Column(place) };
    for edge in context.catalog(|catalog| catalog.dependents_of(column)) {
        let reader =
            match (context.catalog(|it| it.object(edge.dependent.object)), edge.dependent.part) {
                (Some(Object::View(_)), _) => "a view or rule",
                (_, Part::Column(_)) => "a generated column",
                _ => continue,
            };
        let dependent = Dictionary::of(context)?.describe(edge.dependent);
        let message = format!("cannot alter type of a column used by {reader}");
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .detail(format!("{dependent} depends on column \"{}\"", table.columns[place].name)));
    }
    Ok(())
}

/// Checks again each foreign key that has the column at `place` on either side.
fn check_keys_on(context: &mut Context, table: &Arc<Table>, place: usize) -> Result<()> {
    let transaction = context.transaction()?;
    let mut children = context.catalog(|catalog| catalog.children_of(table));
    children.retain(|child| child.id != table.id);
    for child in children.iter().chain([table]) {
        for key in &child.foreign_keys {
            let is_own = child.id == table.id && key.columns.contains(&place);
            if !(is_own || key.parent == table.id && key.parent_columns.contains(&place)) {
                continue;
            }
            transaction.lock_id(child.id, LockMode::ShareRowExclusive)?;
            let parent = transaction.lock_object(key.parent, LockMode::ShareRowExclusive)?;
            let parent = parent.and_then(Object::into_table);
            parent
                .map_or(Ok(()), |parent| foreign_keys::require_comparable(key, child, &parent))?;
            if !key.not_valid {
                rules::validate(context, child.id, key.id)?;
            }
        }
    }
    Ok(())
}
