//! Types, collations and extensions.

use std::sync::Arc;

use wakeline_catalog::{Column, Handle, Object, SUPERUSER_ID, TypeDefinition};
use wakeline_value::Value::Null;
use wakeline_value::{Category, Type, Value};

use super::{Entry, NONE, oid, view};
use crate::dictionary::{Dictionary, PG_CATALOG, PG_CATALOG_ID};
use crate::functions::EXTENSIONS;

/// Every collation sorts by bytes. The ids are PostgreSQL's.
const COLLATION_IDS: [(i64, &str); 5] =
    [(100, "default"), (950, "C"), (951, "POSIX"), (962, "ucs_basic"), (811, "pg_c_utf8")];

pub const COLLATIONS: Entry = view!("pg_collation", |_| COLLATION_IDS, |(id, name)| {}
    oid oid = id,
    collname name = name,
    collnamespace oid = oid(PG_CATALOG_ID),
    collowner oid = oid(SUPERUSER_ID),
    collprovider char = if name == "default" { "d" } else { "b" },
    collisdeterministic bool = true,
    collencoding int4 = -1_i64,
    collcollate text = Null,
    collctype text = Null,
    colllocale text = Null,
    collicurules text = Null,
    collversion text = Null,
);

pub(super) fn collation_of(column: &Column) -> i64 {
    let name = match (column.collation.as_deref(), column.ty.element().unwrap_or(column.ty)) {
        (Some(declared), _) => declared,
        (_, Type::Name) => "C",
        (_, ty) if ty.category() == Category::String => "default",
        _ => return NONE,
    };
    COLLATION_IDS.iter().find(|it| it.1 == name).map_or(COLLATION_IDS[1].0, |it| it.0)
}

/// How PostgreSQL would store a value. A column that agrees with its type adds nothing to a dump.
pub(super) fn storage(ty: Type) -> &'static str {
    match ty {
        _ if ty.length() > 0 => "p",
        Type::Numeric | Type::Inet | Type::Cidr => "m",
        _ => "x",
    }
}

fn category(ty: Type) -> &'static str {
    match (ty, ty.category()) {
        (Type::Unknown, _) => "X",
        (Type::Char, _) => "Z",
        (Type::Int2Vector | Type::OidVector, _) => "A",
        (Type::RecordArray, _) | (_, Category::Pseudo) => "P",
        (_, Category::Boolean) => "B",
        (_, Category::Number) => "N",
        (_, Category::String) => "S",
        (_, Category::DateTime) => "D",
        (_, Category::Timespan) => "T",
        (_, Category::Array) => "A",
        (_, Category::Enum) => "E",
        (_, Category::Network) => "I",
        (_, Category::Other) => "U",
    }
}

/// Each type, and the user's definition of it or of its elements. Here a domain passes for an enum,
/// which gives it its ids and its names.
fn types(all: &Dictionary) -> Vec<(Type, Option<Arc<TypeDefinition>>)> {
    let defined = all.types().into_iter().flat_map(|it| {
        [Type::Enum(it.reference()), Type::EnumArray(it.reference())]
            .map(|ty| (ty, Some(it.clone())))
    });
    Type::ALL.iter().map(|ty| (*ty, None)).chain(defined).collect()
}

pub const TYPES: Entry = view!("pg_type", |all| types(all), |(named, definition)| {
    let domain = definition.as_ref().and_then(|it| it.domain()).filter(|_| named.element().is_none());
    let value = domain.map_or_else(|| Column::new("", named), |domain| domain.value.clone());
    let id = |ty: Option<Type>| ty.map_or(NONE, |ty| oid(ty.oid()));
    let default = all.column_default(&value)?;
    let no_function = || Value::named(Type::Regproc, Default::default());
    let input = if domain.is_some() { Type::DOMAIN_INPUT } else { named.input_function() };
}
    oid oid = oid(named.oid()),
    typname name = named.name(),
    typnamespace oid = all.schema_id(definition.as_ref().map_or(PG_CATALOG, |it| &it.schema)).map(oid),
    typowner oid = oid(definition.as_ref().map_or(SUPERUSER_ID, |it| it.owner)),
    typlen int2 = i64::from(value.ty.length()),
    typbyval bool = (1..=8).contains(&value.ty.length()),
    typtype char = match named {
        _ if domain.is_some() => "d",
        Type::Enum(_) => "e",
        _ if named.element().unwrap_or(named).category() == Category::Pseudo => "p",
        _ => "b",
    },
    typcategory char = category(value.ty),
    typispreferred bool = wakeline_expr::is_preferred(named),
    typisdefined bool = true,
    typdelim char = ",",
    typrelid oid = NONE,
    typsubscript regproc = no_function(),
    typelem oid = id(named.as_array().element()),
    typarray oid = id(named.array()),
    typinput regproc = Value::named(Type::Regproc, input.0),
    typoutput regproc = no_function(),
    typreceive regproc = no_function(),
    typsend regproc = no_function(),
    typmodin regproc = no_function(),
    typmodout regproc = no_function(),
    typanalyze regproc = no_function(),
    typalign char = "i",
    typstorage char = storage(value.ty),
    typnotnull bool = value.not_null,
    typbasetype oid = domain.map_or(NONE, |_| oid(value.type_id())),
    typtypmod int4 = i64::from(value.declared_typmod().0),
    typndims int4 = 0_i64,
    typcollation oid = collation_of(&value),
    typdefaultbin text = default.clone(),
    typdefault text = default,
    typacl _text = Null,
);

pub const LABELS: Entry = view!("pg_enum",
    |all| all.types().iter().flat_map(|ty| ty.labels().into_iter().flat_map(|it| &it.0).map(|it| (ty.id, it))),
    |(ty, label)| {}
    oid oid = oid(label.id),
    enumtypid oid = oid(ty),
    enumsortorder float4 = Value::Float4(label.sort_order()),
    enumlabel name = &*label.text,
);

pub const INSTALLED_EXTENSIONS: Entry = view!("pg_extension", |all| all.objects().filter_map(Object::into_extension), |it| {}
    oid oid = oid(it.id),
    extname name = it.name.as_str(),
    extowner oid = oid(it.owner),
    extnamespace oid = all.schema_id(&it.schema).map(oid),
    extrelocatable bool = true,
    extversion text = EXTENSIONS.iter().find(|known| known.name == it.name).map(|known| known.version),
    extconfig _oid = Null,
    extcondition _text = Null,
);

pub const AVAILABLE_EXTENSIONS: Entry = view!("pg_available_extensions", |all| EXTENSIONS, |known| {
    let database = all.context.connection.database().unwrap_or_default();
    let installed = all.find(Handle::Extension { database, name: known.name.to_owned() });
}
    name name = known.name,
    default_version text = known.version,
    installed_version text = installed.map(|_| known.version),
    comment text = known.description,
);
