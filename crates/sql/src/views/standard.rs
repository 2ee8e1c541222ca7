//! The SQL standard's `information_schema`.

use wakeline_catalog::{Column, Identity};
use wakeline_value::{Type, Typmod};

use super::{Entry, row};
use crate::context::Context;
use crate::dictionary::{Dictionary, PG_CATALOG, Relation};

/// The tables and views that the user owns or has some privilege on.
fn tables_and_views(context: &Context, dictionary: &Dictionary) -> impl Iterator<Item = Relation> {
    let relations = dictionary.relations().into_iter();
    let authority = context.authority();
    relations.filter(move |each| {
        matches!(each, Relation::Table(_) | Relation::View(_))
            && (authority.acts_as(each.owner())
                || !authority.privileges(&each.protection()).is_empty())
    })
}

pub fn yes_or_no(truth: bool) -> &'static str {
    if truth { "YES" } else { "NO" }
}

pub const TABLES: Entry = (
    "information_schema.tables",
    "table_catalog name, table_schema name, table_name name, table_type varchar,
     is_insertable_into varchar, is_typed varchar",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let database = dictionary.database_name();
        let describe = |each: Relation| {
            let is_table = each.as_table().is_some();
            let kind = if is_table { "BASE TABLE" } else { "VIEW" };
            row![database.as_deref(), each.schema(), each.name(), kind, yes_or_no(is_table), "NO"]
        };
        Ok(tables_and_views(context, &dictionary).map(describe).collect())
    },
);

#[rustfmt::skip]
pub const COLUMNS: Entry = (
    "information_schema.columns",
    "table_catalog name, table_schema name, table_name name, column_name name,
     ordinal_position int4, column_default varchar, is_nullable varchar, data_type varchar,
     character_maximum_length int4, numeric_precision int4, numeric_precision_radix int4,
     numeric_scale int4, datetime_precision int4, udt_schema name, udt_name name,
     is_identity varchar, identity_generation varchar, is_generated varchar, is_updatable varchar",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let mut rows = Vec::new();
        let database = dictionary.database_name();
        for relation in tables_and_views(context, &dictionary) {
            let columns = (1_i64..).zip(relation.columns());
            for (number, column) in columns.filter(|(_, column)| !column.dropped) {
                let Column { ty, typmod, .. } = column;
                let data_type = if ty.element().is_some() { "ARRAY" } else { ty.sql_name() };
                let has_length = matches!(ty, Type::Varchar | Type::Bpchar) && !typmod.is_none();
                let [precision, radix, scale] = digits(ty, typmod);
                let generation = column.identity.map(|identity| match identity {
                    Identity::Always => "ALWAYS",
                    Identity::ByDefault => "BY DEFAULT",
                });
                let default = dictionary.column_default(&column)?;
                let updatable = yes_or_no(relation.as_table().is_some());
                rows.push(row![
                    database.as_deref(), relation.schema(), relation.name(), column.name,
                    number, default, yes_or_no(!column.not_null), data_type,
                    has_length.then(|| typmod.length() as i64), precision, radix,
                    scale, second_decimals(ty, typmod), PG_CATALOG, ty.name(),
                    yes_or_no(generation.is_some()), generation, "NEVER", updatable,
                ]);
            }
        }
        Ok(rows)
    },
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
        Type::Time | Type::Timestamp | Type::Timestamptz | Type::Interval => {
            Some(if typmod.is_none() { 6 } else { typmod.0.into() })
        }
        _ => None,
    }
}
