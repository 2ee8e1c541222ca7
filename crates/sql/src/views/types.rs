//! Types and collations.

use wakeline_catalog::SUPERUSER_ID;
use wakeline_value::Value::Null;
use wakeline_value::{Category, Type, Value};

use super::{Entry, NONE, oid, row};
use crate::dictionary::PG_CATALOG_ID;
use crate::execute::Row;

const DEFAULT_COLLATION: i64 = 100;
const C_COLLATION: i64 = 950;
const POSIX_COLLATION: i64 = 951;

pub const COLLATIONS: Entry = ("pg_collation", "oid oid, collname name, collnamespace oid", |_| {
    let all = [(DEFAULT_COLLATION, "default"), (C_COLLATION, "C"), (POSIX_COLLATION, "POSIX")];
    Ok(all.map(|(id, name)| row![id, name, oid(PG_CATALOG_ID)]).into())
});

pub(super) fn collation(ty: Type) -> i64 {
    match ty.element().unwrap_or(ty) {
        Type::Name => C_COLLATION,
        ty if ty.category() == Category::String => DEFAULT_COLLATION,
        _ => NONE,
    }
}

pub const TYPES: Entry = (
    "pg_type",
    "oid oid, typname name, typnamespace oid, typowner oid, typlen int2, typtype char,
     typcategory char, typisdefined bool, typdelim char, typrelid oid, typelem oid, typarray oid,
     typnotnull bool, typbasetype oid, typtypmod int4, typndims int4, typcollation oid,
     typdefault text, typinput regproc",
    |_| Ok(Type::ALL.iter().copied().map(describe).collect()),
);

#[rustfmt::skip]
fn describe(ty: Type) -> Row {
    let is_pseudo = ty.element().unwrap_or(ty).category() == Category::Pseudo;
    let category = match (ty, ty.category()) {
        (Type::Unknown, _) => "X",
        (Type::Char, _) => "Z",
        (Type::Int2Vector, _) => "A",
        (Type::Inet, _) => "I",
        (Type::RecordArray, _) | (_, Category::Pseudo) => "P",
        (_, Category::Boolean) => "B",
        (_, Category::Number) => "N",
        (_, Category::String) => "S",
        (_, Category::DateTime) => "D",
        (_, Category::Timespan) => "T",
        (_, Category::Array) => "A",
        (_, Category::Other) => "U",
    };
    let id = |ty: Option<Type>| ty.map_or(NONE, |ty| oid(ty.oid()));
    let length = i64::from(ty.length());
    let kind = if is_pseudo { "p" } else { "b" };
    row![
        oid(ty.oid()), ty.name(), oid(PG_CATALOG_ID), oid(SUPERUSER_ID), length, kind,
        category, true, ",", NONE, id(ty.as_array().element()), id(ty.array()),
        false, NONE, -1_i64, 0_i64, collation(ty),
        Null, Value::named(Type::Regproc, ty.input_function().0),
    ]
}
