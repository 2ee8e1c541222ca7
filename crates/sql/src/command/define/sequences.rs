//! Creating and altering sequences.

use std::sync::Arc;

use wakeline_catalog::{Object, Securable, Sequence, Series};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Type;

use super::lookup::{self, place_of, skips_existing};
use super::temporary::schema_for;
use super::{fail, skip_or_fail};
use crate::access::Need;
use crate::ast::{Name, NewName, ObjectKind, QualifiedName, RoleName, SequenceOptions};
use crate::bind::{existing_table, typed_column, undefined_table};
use crate::command::roles::hold;
use crate::context::Context;

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    fail(SqlState::INVALID_PARAMETER_VALUE, message)
}

pub fn create(context: &mut Context, new: &NewName, options: &SequenceOptions) -> Result<()> {
    let schema = schema_for(context, &new.name, new.is_temporary)?;
    if new.if_not_exists && skips_existing(context, &schema, &new.name.name)? {
        return Ok(());
    }
    let owner = hold(context, &RoleName::CurrentUser)?;
    let sequence = add(context, owner, [&schema, &new.name.name], Type::Int8, options)?;
    options
        .owned_by
        .as_ref()
        .map_or(Ok(()), |column| set_owning_column(context, &sequence, column.as_ref()))
}

/// Creates a sequence of the type `ty`, unless `options` name another.
pub fn add(
    context: &Context,
    owner: Oid,
    [schema, name]: [&str; 2],
    ty: Type,
    options: &SequenceOptions,
) -> Result<Arc<Sequence>> {
    let ty = type_of(context, options, ty)?;
    let transaction = context.transaction()?;
    let sequence = Arc::new(Sequence {
        series: series(ty, options, None)?,
        id: transaction.new_id()?,
        database: transaction.database(),
        schema: schema.to_owned(),
        name: name.to_owned(),
        counter: transaction.new_id()?,
        ty,
        owner,
        acl: context.initial_acl(Securable::Sequence, owner, Some(schema)),
        cache: options.cache.filter(|cache| *cache != 1),
    });
    transaction.create(Object::Sequence(sequence.clone()))?;
    options.restart.flatten().map_or(Ok(()), |value| move_to(context, &sequence, value, false))?;
    Ok(sequence)
}

fn type_of(context: &Context, options: &SequenceOptions, otherwise: Type) -> Result<Type> {
    let ty = options
        .ty
        .as_ref()
        .map_or(Ok(otherwise), |it| typed_column(context, "", it).map(|it| it.ty))?;
    if ty.is_integer() {
        Ok(ty)
    } else {
        invalid("sequence type must be smallint, integer, or bigint")
    }
}

/// The series that `options` make of that of `old`, or of the defaults.
fn series(ty: Type, options: &SequenceOptions, old: Option<&Sequence>) -> Result<Series> {
    let range = ty.integer_range();
    let was = old.map(|it| it.series);
    // A bound that was that of the old type follows the type.
    let kept = |bound: fn(Series) -> i64, of_type: fn(Type) -> i64| {
        old.map(
            |it| if bound(it.series) == of_type(it.ty) { of_type(ty) } else { bound(it.series) },
        )
    };
    let increment = options.increment.or(was.map(|it| it.increment)).unwrap_or(1);
    let minimum =
        options.minimum.unwrap_or(kept(|it| it.minimum, |ty| *ty.integer_range().start()));
    let maximum = options.maximum.unwrap_or(kept(|it| it.maximum, |ty| *ty.integer_range().end()));
    let minimum = minimum.unwrap_or(if increment > 0 { 1 } else { *range.start() });
    let maximum = maximum.unwrap_or(if increment > 0 { *range.end() } else { -1 });
    let first = if increment > 0 { minimum } else { maximum };
    let start = options.start.or(was.map(|it| it.start)).unwrap_or(first);
    if increment == 0 {
        return invalid("INCREMENT must not be zero");
    }
    if options.cache.is_some_and(|cache| cache < 1) {
        return invalid("CACHE must be greater than zero");
    }
    if minimum >= maximum || !range.contains(&minimum) || !range.contains(&maximum) {
        return invalid(format!(
            "MINVALUE ({minimum}) must be less than MAXVALUE ({maximum}), and both must fit type {ty}"
        ));
    }
    let series = Series {
        start,
        increment,
        minimum,
        maximum,
        cycle: options.cycle.or(was.map(|it| it.cycle)).unwrap_or(false),
    };
    require_within(series, "START", start).map(|()| series)
}

fn require_within(Series { minimum, maximum, .. }: Series, what: &str, value: i64) -> Result<()> {
    match (minimum..=maximum).contains(&value) {
        true => Ok(()),
        false => invalid(format!(
            "{what} value ({value}) must be between MINVALUE ({minimum}) and MAXVALUE ({maximum})"
        )),
    }
}

fn move_to(context: &Context, sequence: &Sequence, value: i64, is_called: bool) -> Result<()> {
    require_within(sequence.series, "RESTART", value)?;
    context.transaction()?.set_value(sequence, value, is_called)
}

/// The options that would make a sequence like the one with this id.
pub fn options_of(context: &Context, id: Oid) -> SequenceOptions {
    let found = context.catalog(|catalog| catalog.object(id)).and_then(Object::into_sequence);
    found.map_or_else(SequenceOptions::default, |it| SequenceOptions {
        start: Some(it.series.start),
        increment: Some(it.series.increment),
        minimum: Some(Some(it.series.minimum)),
        maximum: Some(Some(it.series.maximum)),
        cycle: Some(it.series.cycle),
        cache: it.cache,
        ..SequenceOptions::default()
    })
}

pub fn alter(
    context: &mut Context,
    name: &QualifiedName,
    if_exists: bool,
    options: &SequenceOptions,
) -> Result<()> {
    let kind = ObjectKind::Sequence;
    match lookup::open(context, kind, name, LockMode::ShareRowExclusive, Need::Ownership)? {
        Some(found) => change(context, found.require_kind(kind, name)?.object.id(), options),
        None => skip_or_fail(context, if_exists, undefined_table("relation", name)),
    }
}

pub fn change(context: &Context, id: Oid, options: &SequenceOptions) -> Result<()> {
    let transaction = context.transaction()?;
    // This lock keeps out `nextval`, which would go on with the old counter.
    let Some(Object::Sequence(old)) = transaction.lock_object(id, LockMode::ShareRowExclusive)?
    else {
        return Ok(());
    };
    let ty = type_of(context, options, old.ty)?;
    let cache = options.cache.or(old.cache).filter(|cache| *cache != 1);
    let mut new =
        Sequence { series: series(ty, options, Some(&old))?, ty, cache, ..Sequence::clone(&old) };
    let state = transaction.sequence_state(&old);
    let position = match options.restart {
        Some(value) => Some((value.unwrap_or(new.series.start), false)),
        None => (new.series != old.series).then_some((state.last_value, state.is_called)),
    };
    if position.is_some() {
        new.counter = transaction.new_id()?;
    }
    if new != *old {
        transaction.alter(Object::Sequence(Arc::new(new.clone())))?;
    }
    position.map_or(Ok(()), |(value, is_called)| move_to(context, &new, value, is_called))?;
    options
        .owned_by
        .as_ref()
        .map_or(Ok(()), |column| set_owning_column(context, &new, column.as_ref()))
}

/// `OWNED BY`.
fn set_owning_column(
    context: &Context,
    sequence: &Sequence,
    column: Option<&(QualifiedName, Name)>,
) -> Result<()> {
    let owners = context.catalog(|catalog| catalog.referrers(sequence.id));
    let mut columns = owners.iter().flat_map(Object::columns);
    if columns.any(|it| it.owned_sequence == Some(sequence.id) && it.identity.is_some()) {
        return fail(
            SqlState::FEATURE_NOT_SUPPORTED,
            "cannot change ownership of identity sequence",
        );
    }
    disown(context, sequence.id)?;
    let Some((name, column)) = column else { return Ok(()) };
    let mut table = existing_table(context, name, LockMode::AccessExclusive)?;
    if (table.owner, &table.schema) != (sequence.owner, &sequence.schema) {
        let message =
            "sequence must have the same owner and schema as the table that it is linked to";
        return fail(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
    }
    let place = place_of(&table, column)?;
    if Arc::make_mut(&mut table).columns[place].owned_sequence.replace(sequence.id).is_some() {
        return Err(Error::unsupported("a column that owns two sequences")
            .hint("Drop the other sequence first, or make it OWNED BY NONE."));
    }
    context.transaction()?.alter(Object::Table(table))
}

/// Makes a sequence belong to no column.
pub fn disown(context: &Context, sequence: Oid) -> Result<()> {
    let transaction = context.transaction()?;
    let owns =
        |it: &Object| it.columns().iter().any(|column| column.owned_sequence == Some(sequence));
    for owner in context.catalog(|catalog| catalog.referrers(sequence)).into_iter().filter(owns) {
        if let Some(Object::Table(mut table)) =
            transaction.lock_object(owner.id(), LockMode::AccessExclusive)?
        {
            for column in &mut Arc::make_mut(&mut table).columns {
                column.owned_sequence.take_if(|id| *id == sequence);
            }
            transaction.alter(Object::Table(table))?;
        }
    }
    Ok(())
}
