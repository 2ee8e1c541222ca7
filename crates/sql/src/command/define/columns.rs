//! Adding a column to a table's definition.

use wakeline_catalog::{Column, ColumnDefault, Generated, Identity, MAX_COLUMNS, Table};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::naming::unused_name;
use super::{fail, sequences};
use crate::ast::{self, ColumnDefinition, Name, SequenceOptions, TypeName, ValueSource};
use crate::bind::{
    RowExpression, assigned, duplicate_column, is_immutable, require_collatable, set_default,
    typed_column,
};
use crate::context::Context;

/// A column of the type `ty`, which must be one that rows can hold.
pub fn stored_column(
    context: &Context,
    name: &str,
    ty: &TypeName,
    collation: Option<&String>,
) -> Result<Column> {
    let column = typed_column(context, name, ty)?;
    require_storable(column.ty)?;
    if collation.is_some() {
        require_collatable(column.ty)?;
    }
    Ok(Column { collation: collation.cloned().or(column.collation.clone()), ..column })
}

pub fn require_storable(ty: Type) -> Result<()> {
    match ty.is_storable() {
        true => Ok(()),
        false => Err(Error::unsupported(format_args!("a column of type {ty}"))),
    }
}

pub fn push_column(table: &mut Table, column: Column, written: &Name) -> Result<()> {
    if table.column_named(&column.name).is_some() {
        return Err(duplicate_column(written));
    }
    if table.columns.len() == MAX_COLUMNS {
        return fail(
            SqlState::TOO_MANY_COLUMNS,
            format!("tables can have at most {MAX_COLUMNS} columns"),
        );
    }
    table.columns.push(column);
    Ok(())
}

/// Adds a column, and creates the sequence of a serial or identity column. A generated column's
/// expression is left to [`generate`], since it may read columns that come later.
pub fn append(context: &Context, table: &mut Table, definition: &ColumnDefinition) -> Result<()> {
    let ColumnDefinition { name, ty, not_null, not_null_name, source, collation } = definition;
    let column = stored_column(context, &name.text, ty, collation.as_ref())?;
    let column = Column { not_null: *not_null, not_null_name: not_null_name.clone(), ..column };
    push_column(table, column, name)?;
    let place = table.columns.len() - 1;
    match source {
        Some(ValueSource::Default(expr)) => {
            set_default(context, &mut table.columns[place], Some(expr))
        }
        Some(ValueSource::Serial) => {
            number(context, table, place, None, &SequenceOptions::default())
        }
        Some(ValueSource::Identity(kind, options)) => {
            number(context, table, place, Some(*kind), options)
        }
        Some(ValueSource::Generated { .. }) | None => Ok(()),
    }
}

/// Creates a sequence that belongs to the column at `place`, and gives it its values.
pub fn number(
    context: &Context,
    table: &mut Table,
    place: usize,
    identity: Option<Identity>,
    options: &SequenceOptions,
) -> Result<()> {
    let column = &table.columns[place];
    if !column.ty.is_integer() || column.domain.is_some() {
        let message = "identity column type must be smallint, integer, or bigint";
        return fail(SqlState::INVALID_PARAMETER_VALUE, message);
    }
    if options.name.iter().flat_map(|given| &given.schema).any(|schema| *schema != table.schema) {
        let message = "an identity sequence outside its table's schema is not supported";
        return fail(SqlState::FEATURE_NOT_SUPPORTED, message);
    }
    let derived = || unused_name(context, table, &[&column.name], "seq");
    let name = options.name.as_ref().map_or_else(derived, |given| given.name.clone());
    let id = sequences::add(context, table.owner, [&table.schema, &name], column.ty, options)?.id;
    let column = &mut table.columns[place];
    (column.default, column.owned_sequence) = (Some(ColumnDefault::Sequence(id)), Some(id));
    column.identity = identity;
    Ok(())
}

/// Makes `expr` the expression of the generated column at `place`.
pub fn generate(
    context: &Context,
    table: &mut Table,
    place: usize,
    expr: &ast::Expr,
    is_virtual: bool,
) -> Result<()> {
    let column = &table.columns[place];
    let reader = RowExpression::value_of(table, column);
    let formula = reader.formula(context, expr)?;
    if !is_immutable(&assigned(reader.load(context, &formula)?, column, &context.style)?) {
        return fail(SqlState::INVALID_OBJECT_DEFINITION, "generation expression is not immutable");
    }
    // PostgreSQL refuses this too, so a dump that had it could not be restored there.
    let has_user_type = |at: usize| table.columns[at].user_type().is_some();
    if is_virtual && formula.positions().chain([place]).any(has_user_type) {
        let message = "a virtual generated column cannot use an enum or a domain";
        return fail(SqlState::FEATURE_NOT_SUPPORTED, message);
    }
    table.columns[place].generated = Some(Generated { formula, is_virtual });
    let generated = table.live_columns().filter_map(|(_, column)| column.generated.as_ref());
    let mut inputs = generated.flat_map(|it| it.formula.positions()).map(|at| &table.columns[at]);
    match inputs.find(|input| input.generated.is_some()) {
        Some(Column { name, .. }) => {
            let message =
                format!("cannot use generated column \"{name}\" in column generation expression");
            fail(SqlState::INVALID_OBJECT_DEFINITION, message)
        }
        None => Ok(()),
    }
}

/// Calls [`generate`] if `definition`, which has been appended, is that of a generated column.
pub fn finish(context: &Context, table: &mut Table, definition: &ColumnDefinition) -> Result<()> {
    let Some(ValueSource::Generated { expr, is_virtual }) = &definition.source else {
        return Ok(());
    };
    let place = super::lookup::place_of(table, &definition.name)?;
    generate(context, table, place, expr, *is_virtual)
}
