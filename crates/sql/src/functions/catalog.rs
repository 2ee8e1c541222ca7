//! The system catalog information functions.

use wakeline_catalog::Object;
use wakeline_engine::{Direction, KeyFilter, LockMode};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{
    Keyword, Reservation, TextEncoding, Type, Typmod, Value, quote_identifier, row,
};

use super::{Section, Set, SetSection, ok, record};
use crate::context::Context;
use crate::dictionary::{Dictionary, Layout, Relation};
use crate::views::UTF8;

#[rustfmt::skip]
pub(super) const CATALOG: Section = &[
    ("format_type(oid, int4) -> text, takes nulls", |_, v| format_type(&v[0], &v[1])),
    ("pg_get_userbyid(oid) -> name", |context, v| {
        let id = id(&v[0])?;
        let name = Dictionary::of(context)?.role_name(id);
        ok(name.unwrap_or_else(|| format!("unknown (OID={id})")))
    }),
    ("pg_encoding_to_char(int4) -> name",
     |_, v| ok(TextEncoding::name_of(v[0].as_int()?).unwrap_or_default())),
    ("pg_char_to_encoding(name) -> int4",
     |_, v| ok(TextEncoding::number_of(v[0].as_text()?).map_or(-1, i64::from))),
    ("pg_client_encoding() -> name", |context, _| ok(context.style.encoding.name())),
    ("getdatabaseencoding() -> name", |_, _| ok(TextEncoding::name_of(UTF8))),
    ("current_schemas(bool) -> _name", |context, v| {
        let path = Dictionary::of(context)?.search_path(v[0].as_bool()?);
        Ok(Value::Array(path.into_iter().map(Value::from).collect()))
    }),
    ("pg_table_is_visible(oid) -> bool", |context, v| {
        let dictionary = Dictionary::of(context)?;
        ok(dictionary.relation(id(&v[0])?).map(|relation| dictionary.is_visible(&relation)))
    }),
    ("pg_type_is_visible(oid) -> bool", |_, v| ok(Type::from_oid(id(&v[0])?).map(|_| true))),

    ("to_regclass(text) -> regclass", |context, v| try_look_up(context, Type::Regclass, &v[0])),
    ("to_regrole(text) -> regrole", |context, v| try_look_up(context, Type::Regrole, &v[0])),
    ("to_regtype(text) -> regtype", |context, v| try_look_up(context, Type::Regtype, &v[0])),
    ("to_regnamespace(text) -> regnamespace",
     |context, v| try_look_up(context, Type::Regnamespace, &v[0])),

    ("pg_get_expr(text, oid, pretty bool = false) -> text", |context, v| match layout(&v[2])? {
        Layout::Plain => Ok(v[0].clone()),
        Layout::Pretty => ok(Dictionary::of(context)?.prettified(v[0].as_text()?, id(&v[1])?)),
    }),
    ("pg_get_constraintdef(oid, pretty bool = false) -> text",
     |context, v| ok(Dictionary::of(context)?.constraint_definition(id(&v[0])?, layout(&v[1])?)?)),
    ("pg_get_indexdef(oid, column int4 = 0, pretty bool = false) -> text", index_definition),
    ("pg_get_serial_sequence(text, text) -> text", serial_sequence),
    ("pg_table_size(regclass) -> int8, volatile", table_size),

    ("pg_relation_is_publishable(regclass) -> bool", |context, v| {
        let relation = Dictionary::of(context)?.relation(id(&v[0])?);
        ok(relation.map(|relation| relation.as_table().is_some()))
    }),
    ("pg_get_replica_identity_index(regclass) -> regclass", |context, v| {
        let dictionary = Dictionary::of(context)?;
        let relation = dictionary.relation(id(&v[0])?);
        let key = relation.as_ref().and_then(Relation::as_table).and_then(|table| table.identity_index());
        ok(key.map(|key| dictionary.named(Type::Regclass, key)))
    }),

    // Nothing has a comment, and there are no statistics objects.
    ("obj_description(oid) -> text; obj_description(oid, name) -> text;
      shobj_description(oid, name) -> text; col_description(oid, int4) -> text;
      pg_get_statisticsobjdef_columns(oid) -> text", |_, _| Ok(Value::Null)),
];

pub(super) const KEYWORDS: SetSection = &[(
    "pg_get_keywords() -> setof (word text, catcode char, barelabel bool, catdesc text, baredesc text)",
    keywords,
)];

fn keywords(_: &mut Context, _: &[Value]) -> Result<Box<dyn Set>> {
    let mut keywords: Vec<_> = Keyword::all().collect();
    keywords.sort_by_key(|keyword| keyword.word);
    let describe = |keyword: Keyword| {
        let (code, category) = match keyword.reservation {
            Reservation::Unreserved => ("U", "unreserved"),
            Reservation::ColumnName => ("C", "unreserved (cannot be function or type name)"),
            Reservation::FunctionName => ("T", "reserved (can be function or type name)"),
            Reservation::Reserved => ("R", "reserved"),
        };
        let is_bare = keyword.is_bare_label();
        let label = if is_bare { "can be bare label" } else { "requires AS" };
        record([keyword.word.into(), code.into(), is_bare.into(), category.into(), label.into()])
    };
    Ok(Box::new(keywords.into_iter().map(describe).collect::<Vec<_>>().into_iter()))
}

/// The total size of a table's visible rows. All tables share one file, so this scans the table.
fn table_size(context: &mut Context, v: &[Value]) -> Result<Value> {
    let transaction = context.transaction()?;
    let id = id(&v[0])?;
    let Some(table) = Dictionary::of(context)?.table(id) else { return Ok(Value::Null) };
    let locked = transaction.open(&table.schema, &table.name, LockMode::AccessShare)?;
    let Some(table) = locked.and_then(Object::into_table).filter(|table| table.id == id) else {
        return Ok(Value::Null);
    };
    let mut rows = transaction.scan(&table, &KeyFilter::ALL, Direction::Forward);
    let mut values = Vec::new();
    let mut encoded = Vec::new();
    let mut bytes = 0;
    while rows.next_row(&mut values)?.is_some() {
        encoded.clear();
        row::encode(values.iter(), &mut encoded);
        bytes += encoded.len() as i64;
    }
    ok(bytes)
}

fn id(value: &Value) -> Result<Oid> {
    match value {
        Value::Named(id, _) => Ok(*id),
        number => Ok(Oid(number.as_int()? as u32)),
    }
}

fn layout(pretty: &Value) -> Result<Layout> {
    Ok(if pretty.as_bool()? { Layout::Pretty } else { Layout::Plain })
}

fn format_type(ty: &Value, typmod: &Value) -> Result<Value> {
    if ty.is_null() {
        return Ok(Value::Null);
    }
    match (Type::from_oid(id(ty)?), typmod) {
        (None, _) => ok(if id(ty)? == Oid(0) { "-" } else { "???" }),
        (Some(ty), Value::Null) => ok(ty.sql_name()),
        (Some(ty), typmod) => ok(Typmod(typmod.as_int()? as i32).format(ty)),
    }
}

fn try_look_up(context: &Context, alias: Type, name: &Value) -> Result<Value> {
    let absent = [
        SqlState::UNDEFINED_TABLE,
        SqlState::UNDEFINED_OBJECT,
        SqlState::INVALID_SCHEMA_NAME,
        SqlState::INVALID_NAME,
    ];
    match Dictionary::of(context)?.look_up(alias, name.as_text()?) {
        Err(error) if absent.contains(&error.code) => Ok(Value::Null),
        found => found,
    }
}

/// `pg_get_indexdef`: the whole definition for column 0, or else that column's name.
fn index_definition(context: &mut Context, v: &[Value]) -> Result<Value> {
    let dictionary = Dictionary::of(context)?;
    let Some(Relation::Index(table, index)) = dictionary.relation(id(&v[0])?) else {
        return Ok(Value::Null);
    };
    match v[1].as_int()? {
        0 => ok(dictionary.index_definition(&table, &index, layout(&v[2])?)),
        number => {
            let position = usize::try_from(number - 1).ok().and_then(|n| index.positions().nth(n));
            let name = position.map(|at| quote_identifier(&table.columns[at].name).to_string());
            ok(name.unwrap_or_default())
        }
    }
}

fn serial_sequence(context: &mut Context, v: &[Value]) -> Result<Value> {
    let dictionary = Dictionary::of(context)?;
    let name = v[1].as_text()?;
    let relation = dictionary.existing_relation(v[0].as_text()?)?;
    let column = relation.columns().into_iter().find(|each| !each.dropped && each.name == name);
    let column = column.ok_or_else(|| {
        let message =
            format!("column \"{name}\" of relation \"{}\" does not exist", relation.name());
        Error::new(SqlState::UNDEFINED_COLUMN, message)
    })?;
    let sequence = column.owned_sequence.and_then(|id| dictionary.relation(id));
    ok(sequence.map(|sequence| sequence.qualified_name()))
}
