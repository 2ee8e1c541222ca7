//! The relations and columns of the SQL standard's `information_schema`.

use wakeline_catalog::{Column, Identity, Object, Privileges, SourceType, is_temporary};
use wakeline_value::Value::Null;
use wakeline_value::{Category, Type, Typmod};

use super::{Entry, KeyedEntry, number, view};
use crate::dictionary::{Dictionary, PG_CATALOG, Relation};
use crate::print::Layout;

/// Whether the user owns `relation` or has some privilege on it.
pub(super) fn is_accessible(all: &Dictionary, relation: &Relation) -> bool {
    let authority = all.context.authority();
    let schema = relation.schema();
    let is_foreign =
        is_temporary(schema) && all.context.temporary_schema().as_deref() != Some(schema);
    !is_foreign
        && (authority.acts_as(relation.owner())
            || !authority.privileges(&relation.protection()).is_empty())
}

fn tables_and_views(all: &Dictionary) -> Vec<Relation> {
    let mut relations = all.relations();
    relations.retain(|it| {
        !matches!(it, Relation::Index(..) | Relation::Sequence(_)) && is_accessible(all, it)
    });
    relations
}

pub fn yes_or_no(truth: bool) -> &'static str {
    if truth { "YES" } else { "NO" }
}

pub const SCHEMAS: Entry = view!("information_schema.schemata",
    |all| all.schemas().into_iter().filter(|(_, name)| {
        let any = Privileges::USAGE | Privileges::CREATE;
        all.context.require_on_schema(all.context.current_user(), name, any).is_ok()
    }),
    |(_, name)| {}
    catalog_name name = all.database_name(),
    schema_name name = name.as_str(),
    schema_owner name = all.role_name(all.schema_protection(&name).owner),
    default_character_set_catalog name = Null,
    default_character_set_schema name = Null,
    default_character_set_name name = Null,
    sql_path varchar = Null,
);

pub const TABLES: KeyedEntry = view!("information_schema.tables" by table_name, |all| tables_and_views(all), |relation| {}
    table_catalog name = all.database_name(),
    table_schema name = relation.schema(),
    table_name name = relation.name(),
    table_type varchar = match relation.as_table() {
        _ if is_temporary(relation.schema()) => "LOCAL TEMPORARY",
        Some(_) => "BASE TABLE",
        None => "VIEW",
    },
    self_referencing_column_name name = Null,
    reference_generation varchar = Null,
    user_defined_type_catalog name = Null,
    user_defined_type_schema name = Null,
    user_defined_type_name name = Null,
    is_insertable_into varchar = yes_or_no(relation.as_table().is_some()),
    is_typed varchar = "NO",
    commit_action varchar = Null,
);

pub const VIEWS: Entry = view!("information_schema.views",
    |all| all.views().into_iter().filter(|it| is_accessible(all, &Relation::View(it.clone()))),
    |view| {
    let is_own = all.context.authority().acts_as(view.owner);
}
    table_catalog name = all.database_name(),
    table_schema name = view.schema.as_str(),
    table_name name = view.name.as_str(),
    view_definition varchar = is_own.then(|| all.view_definition(&view, Layout::Plain)).transpose()?,
    check_option varchar = "NONE",
    is_updatable varchar = "NO",
    is_insertable_into varchar = "NO",
    is_trigger_updatable varchar = "NO",
    is_trigger_deletable varchar = "NO",
    is_trigger_insertable_into varchar = "NO",
);

fn columns(all: &Dictionary) -> Vec<(Relation, usize, Column)> {
    let of_relation = |relation: Relation| {
        let live = relation.columns().into_iter().enumerate().filter(|(_, column)| !column.dropped);
        live.map(move |(place, column)| (relation.clone(), place, column))
    };
    tables_and_views(all).into_iter().flat_map(of_relation).collect()
}

fn foreign_data_type(ty: &SourceType) -> &str {
    match ty {
        _ if ty.is_array() => "ARRAY",
        _ if ty.is_built_in() => &ty.sql_name,
        _ => "USER-DEFINED",
    }
}

fn data_type(ty: Type) -> &'static str {
    match ty {
        Type::Enum(_) => "USER-DEFINED",
        _ if ty.element().is_some() => "ARRAY",
        _ => ty.sql_name(),
    }
}

fn character_length(Column { ty, typmod, .. }: &Column) -> Option<i64> {
    (matches!(ty, Type::Varchar | Type::Bpchar) && !typmod.is_none())
        .then(|| typmod.length() as i64)
}

fn octet_length(column: &Column) -> Option<i64> {
    const CHARACTER_BYTES_MAX: i64 = 4;
    const UNLIMITED: i64 = 1 << 30;
    let is_text = column.ty.category() == Category::String && column.ty != Type::Name;
    is_text
        .then(|| character_length(column).map_or(UNLIMITED, |length| length * CHARACTER_BYTES_MAX))
}

pub const COLUMNS: KeyedEntry = view!("information_schema.columns" by table_name, |all| columns(all), |(relation, place, column)| {
    let [precision, radix, scale] = digits(column.ty, column.typmod);
    let foreign = column.foreign.as_deref();
    let base = foreign.map(|foreign| foreign.base().0);
    let domain = match foreign {
        Some(it) => it.own.base.map(|_| [&*it.own.schema, &it.own.name]),
        None => column.domain.map(|domain| [domain.schema(), domain.name()]),
    };
    let sequence = column.identity.and(column.owned_sequence).and_then(|id| all.object(id));
    let series = sequence.and_then(Object::into_sequence).map(|sequence| sequence.series);
    let generation = relation.as_table().map(|table| all.generation_expression(table, &column));
}
    table_catalog name = all.database_name(),
    table_schema name = relation.schema(),
    table_name name = relation.name(),
    column_name name = column.name.as_str(),
    ordinal_position int4 = number(place),
    column_default varchar = all.column_default(&column)?,
    is_nullable varchar = yes_or_no(
        !column.not_null && !all.context.catalog(|it| it.domains_of(&column))?.iter().any(|it| it.domain().is_some_and(|it| it.value.not_null))
    ),
    data_type varchar = base.map_or(data_type(column.ty), foreign_data_type),
    character_maximum_length int4 = character_length(&column),
    character_octet_length int4 = octet_length(&column),
    numeric_precision int4 = precision,
    numeric_precision_radix int4 = radix,
    numeric_scale int4 = scale,
    datetime_precision int4 = second_decimals(column.ty, column.typmod),
    interval_type varchar = Null,
    interval_precision int4 = Null,
    character_set_catalog name = Null,
    character_set_schema name = Null,
    character_set_name name = Null,
    collation_catalog name = column.collation.as_ref().and(all.database_name()),
    collation_schema name = column.collation.as_ref().map(|_| PG_CATALOG),
    collation_name name = column.collation.as_deref(),
    domain_catalog name = domain.and(all.database_name()),
    domain_schema name = domain.map(|[schema, _]| schema),
    domain_name name = domain.map(|[_, name]| name),
    udt_catalog name = all.database_name(),
    udt_schema name = base.map_or(column.ty.user_type().map_or(PG_CATALOG, |ty| ty.schema()), |base| &base.schema),
    udt_name name = base.map_or(column.ty.name(), |base| &base.name),
    scope_catalog name = Null,
    scope_schema name = Null,
    scope_name name = Null,
    maximum_cardinality int4 = Null,
    dtd_identifier name = number(place).to_string(),
    is_self_referencing varchar = "NO",
    is_identity varchar = yes_or_no(column.identity.is_some()),
    identity_generation varchar = column.identity.map(|it| if it == Identity::Always { "ALWAYS" } else { "BY DEFAULT" }),
    identity_start varchar = series.map(|it| it.start.to_string()),
    identity_increment varchar = series.map(|it| it.increment.to_string()),
    identity_maximum varchar = series.map(|it| it.maximum.to_string()),
    identity_minimum varchar = series.map(|it| it.minimum.to_string()),
    identity_cycle varchar = yes_or_no(series.is_some_and(|it| it.cycle)),
    is_generated varchar = if column.generated.is_some() { "ALWAYS" } else { "NEVER" },
    generation_expression varchar = generation.transpose()?.flatten(),
    is_updatable varchar = yes_or_no(relation.as_table().is_some()),
);

pub const DOMAINS: Entry = view!("information_schema.domains",
    |all| all.types().iter().filter_map(|ty| Some((ty, &ty.domain()?.value))),
    |(ty, value)| {
    let [precision, radix, scale] = digits(value.ty, value.typmod);
}
    domain_catalog name = all.database_name(),
    domain_schema name = ty.schema.as_str(),
    domain_name name = ty.name.as_str(),
    data_type varchar = data_type(value.ty),
    character_maximum_length int4 = character_length(value),
    character_octet_length int4 = octet_length(value),
    collation_name name = value.collation.as_deref(),
    numeric_precision int4 = precision,
    numeric_precision_radix int4 = radix,
    numeric_scale int4 = scale,
    datetime_precision int4 = second_decimals(value.ty, value.typmod),
    domain_default varchar = all.column_default(value)?,
    udt_catalog name = all.database_name(),
    udt_schema name = value.ty.user_type().map_or(PG_CATALOG, |ty| ty.schema()),
    udt_name name = value.ty.name(),
);

/// The sequence of an identity column is left out, as it is a part of its column.
pub const SEQUENCES: Entry = view!("information_schema.sequences",
    |all| all.sequences().into_iter().filter(|sequence| {
        let owners = all.context.catalog(|catalog| catalog.referrers(sequence.id));
        let mut columns = owners.iter().flat_map(Object::columns);
        !columns.any(|it| it.identity.is_some() && it.owned_sequence == Some(sequence.id))
            && is_accessible(all, &Relation::Sequence(sequence.clone()))
    }),
    |sequence| {
    let [precision, radix, scale] = digits(sequence.ty, Typmod::NONE);
}
    sequence_catalog name = all.database_name(),
    sequence_schema name = sequence.schema.as_str(),
    sequence_name name = sequence.name.as_str(),
    data_type varchar = sequence.ty.sql_name(),
    numeric_precision int4 = precision,
    numeric_precision_radix int4 = radix,
    numeric_scale int4 = scale,
    start_value varchar = sequence.series.start.to_string(),
    minimum_value varchar = sequence.series.minimum.to_string(),
    maximum_value varchar = sequence.series.maximum.to_string(),
    increment varchar = sequence.series.increment.to_string(),
    cycle_option varchar = yes_or_no(sequence.series.cycle),
);

/// A number's precision, the base in which that is counted, and its scale.
fn digits(ty: Type, typmod: Typmod) -> [Option<i64>; 3] {
    match ty {
        _ if ty.is_integer() => [Some(i64::from(ty.length()) * 8), Some(2), Some(0)],
        Type::Float4 => [Some(f32::MANTISSA_DIGITS.into()), Some(2), None],
        Type::Float8 => [Some(f64::MANTISSA_DIGITS.into()), Some(2), None],
        Type::Numeric if typmod.is_none() => [None, Some(10), None],
        Type::Numeric => {
            let (precision, scale) = typmod.precision_and_scale();
            [Some(precision.into()), Some(10), Some(scale.into())]
        }
        _ => [None; 3],
    }
}

fn second_decimals(ty: Type, typmod: Typmod) -> Option<i64> {
    match ty {
        Type::Date => Some(0),
        Type::Interval => Some(typmod.interval_decimals().unwrap_or(6).into()),
        Type::Time | Type::Timestamp | Type::Timestamptz => {
            Some(if typmod.is_none() { 6 } else { typmod.0.into() })
        }
        _ => None,
    }
}
