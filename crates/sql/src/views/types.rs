//! Types, collations and extensions.

use wakeline_catalog::{Column, Handle, Object, SUPERUSER_ID, SourceType, TypeDefinition};
use wakeline_types::Oid;
use wakeline_value::Value::Null;
use wakeline_value::{Category, Type, Typmod, Value};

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
    if column.foreign.as_ref().is_some_and(|foreign| foreign.own.category != 'S') {
        return NONE;
    }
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

fn category(ty: Type) -> char {
    match (ty, ty.category()) {
        (Type::Unknown, _) => 'X',
        (Type::Char, _) => 'Z',
        (Type::Int2Vector | Type::OidVector, _) => 'A',
        (Type::RecordArray, _) | (_, Category::Pseudo) => 'P',
        (_, Category::Boolean) => 'B',
        (_, Category::Number) => 'N',
        (_, Category::String) => 'S',
        (_, Category::DateTime) => 'D',
        (_, Category::Timespan) => 'T',
        (_, Category::Array) => 'A',
        (_, Category::Enum) => 'E',
        (_, Category::Network) => 'I',
        (_, Category::Other) => 'U',
    }
}

/// A row of `pg_type`.
struct TypeRow {
    facts: SourceType,
    owner: Oid,
    is_preferred: bool,
    input: Oid,
    /// How a value is stored. For a domain it also has the default and the collation.
    value: Column,
}

impl TypeRow {
    /// Here a domain passes for an enum, which gives it its ids and its names. `definition` is the
    /// user's definition of the type or of its elements.
    fn of(named: Type, definition: Option<&TypeDefinition>) -> TypeRow {
        let domain = definition.and_then(|it| it.domain()).filter(|_| named.element().is_none());
        let value = domain.map_or_else(|| Column::new("", named), |domain| domain.value.clone());
        let facts = SourceType {
            kind: match named {
                _ if domain.is_some() => SourceType::DOMAIN,
                Type::Enum(_) => SourceType::ENUM,
                _ if named.element().unwrap_or(named).category() == Category::Pseudo => 'p',
                _ => 'b',
            },
            category: category(value.ty),
            length: value.ty.length(),
            not_null: value.not_null,
            element: named.as_array().element().map(Type::oid),
            array: named.array().map(Type::oid),
            base: domain.map(|_| (value.type_id(), value.declared_typmod())),
            ..SourceType::named(
                named.oid(),
                definition.map_or(PG_CATALOG, |it| &it.schema),
                named.name(),
            )
        };
        TypeRow {
            facts,
            owner: definition.map_or(SUPERUSER_ID, |it| it.owner),
            is_preferred: wakeline_expr::is_preferred(named),
            input: if domain.is_some() { Type::DOMAIN_INPUT } else { named.input_function() }.0,
            value,
        }
    }

    /// Drivers recognise an array by its input function. Any other type is read here as text is.
    fn of_source(facts: SourceType) -> TypeRow {
        let ty = if facts.is_array() { Type::TextArray } else { Type::Text };
        let stored_as = if facts.category == 'S' { ty } else { Type::Bytea };
        let input = if facts.base.is_some() { Type::DOMAIN_INPUT } else { ty.input_function() }.0;
        TypeRow {
            facts,
            owner: SUPERUSER_ID,
            is_preferred: false,
            input,
            // Only a type of strings has a collation.
            value: Column::new("", stored_as),
        }
    }
}

fn types(all: &Dictionary) -> Vec<TypeRow> {
    let built_in = Type::ALL.iter().map(|ty| TypeRow::of(*ty, None));
    let defined = all.types().into_iter().flat_map(|it| {
        [Type::Enum(it.reference()), Type::EnumArray(it.reference())]
            .map(|ty| TypeRow::of(ty, Some(&it)))
    });
    built_in.chain(defined).chain(all.source_types().into_iter().map(TypeRow::of_source)).collect()
}

pub const TYPES: Entry = view!("pg_type", |all| types(all), |row| {
    let TypeRow { facts, value, .. } = &row;
    let default = all.column_default(value)?;
    let no_function = || Value::named(Type::Regproc, Default::default());
}
    oid oid = oid(facts.id),
    typname name = facts.name.as_str(),
    typnamespace oid = all.schema_id(&facts.schema).map(oid),
    typowner oid = oid(row.owner),
    typlen int2 = i64::from(facts.length),
    typbyval bool = (1..=8).contains(&facts.length),
    typtype char = facts.kind.to_string(),
    typcategory char = facts.category.to_string(),
    typispreferred bool = row.is_preferred,
    typisdefined bool = true,
    typdelim char = facts.delimiter.to_string(),
    typrelid oid = NONE,
    typsubscript regproc = no_function(),
    typelem oid = facts.element.map_or(NONE, oid),
    typarray oid = facts.array.map_or(NONE, oid),
    typinput regproc = Value::named(Type::Regproc, row.input),
    typoutput regproc = no_function(),
    typreceive regproc = no_function(),
    typsend regproc = no_function(),
    typmodin regproc = no_function(),
    typmodout regproc = no_function(),
    typanalyze regproc = no_function(),
    typalign char = "i",
    typstorage char = storage(value.ty),
    typnotnull bool = facts.not_null,
    typbasetype oid = facts.base.map_or(NONE, |(id, _)| oid(id)),
    typtypmod int4 = i64::from(facts.base.map_or(Typmod::NONE, |(_, typmod)| typmod).0),
    typndims int4 = 0_i64,
    typcollation oid = collation_of(value),
    typdefaultbin text = default.clone(),
    typdefault text = default,
    typacl _text = Null,
);

/// The id, the type, the sort order and the text of each label.
fn labels(all: &Dictionary) -> Vec<(Oid, Oid, f32, String)> {
    let mut labels = Vec::new();
    for ty in all.types() {
        let own = ty.labels().into_iter().flat_map(|labels| &labels.0);
        labels.extend(own.map(|it| (it.id, ty.id, it.sort_order(), it.text.to_string())));
    }
    for ty in all.source_types() {
        let own = ty.labels.into_iter();
        labels.extend(own.map(|it| (it.id, ty.id, it.order.parse().unwrap_or_default(), it.text)));
    }
    labels
}

pub const LABELS: Entry = view!("pg_enum", |all| labels(all), |(id, ty, order, text)| {}
    oid oid = oid(id),
    enumtypid oid = oid(ty),
    enumsortorder float4 = Value::Float4(order),
    enumlabel name = text,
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
