//! The system catalog information functions.

use wakeline_catalog::{Address, Handle, Part, Protection, Securable};
use wakeline_expr::{Expr, ExprKind, ExternalId};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{
    Keyword, Reservation, TextEncoding, Type, Typmod, UserType, Value, quote_identifier,
};

use super::{SESSION_FUNCTIONS, Section, Set, SetSection, ok, record};
use crate::context::Context;
use crate::dictionary::{Dictionary, Relation};
use crate::print::Layout;
use crate::rules::DomainRules;
use crate::views::{UTF8, acl, comments_on};

#[rustfmt::skip]
pub(super) const CATALOG: Section = &[
    ("format_type(oid, int4) -> text, takes nulls", format_type),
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
    ("pg_type_is_visible(oid) -> bool", |context, v| ok(Dictionary::of(context)?.is_type_id_visible(id(&v[0])?))),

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
     |context, v| {
        let (all, layout) = (Dictionary::of(context)?, layout(&v[1])?);
        ok(all.constraint(id(&v[0])?).map(|it| all.constraint_definition(&it, layout)).transpose()?)
    }),
    ("pg_get_viewdef(oid, pretty bool = false) -> text; pg_get_viewdef(text, pretty bool = false) -> text;
      pg_get_viewdef(oid, int4) -> text", view_definition),
    ("pg_get_indexdef(oid, column int4 = 0, pretty bool = false) -> text", index_definition),
    ("pg_get_serial_sequence(text, text) -> text", serial_sequence),
    ("acldefault(char, oid) -> _text", default_acl),
    ("wakeline_domain_value(anyelement, oid) -> anyelement, takes nulls", |context, v| {
        let Some(ty) = Dictionary::of(context)?.object(id(&v[1])?).and_then(|it| it.into_type()) else {
            return Err(crate::dictionary::undefined_object("type", &v[1].to_text(&context.style)));
        };
        DomainRules::cached(context, ty.reference())?.verify(context, &v[0]).map(|()| v[0].clone())
    }),

    ("pg_relation_is_publishable(regclass) -> bool", |context, v| {
        let relation = Dictionary::of(context)?.relation(id(&v[0])?);
        ok(relation.map(|relation| relation.as_table().is_some_and(|table| table.is_streamed())))
    }),
    ("pg_get_replica_identity_index(regclass) -> regclass", |context, v| {
        let dictionary = Dictionary::of(context)?;
        let relation = dictionary.relation(id(&v[0])?);
        let key = relation.as_ref().and_then(Relation::as_table).and_then(|table| table.identity_index());
        ok(key.map(|key| dictionary.named(Type::Regclass, key)))
    }),

    ("obj_description(oid) -> text; obj_description(oid, name) -> text; shobj_description(oid, name) -> text",
     |context, v| description(context, &v[0], v.get(1), 0)),
    ("col_description(oid, int4) -> text", |context, v| description(context, &v[0], None, v[1].as_int()?)),
    ("pg_describe_object(oid, oid, int4) -> text", |context, v| {
        let (all, id) = (Dictionary::of(context)?, id(&v[1])?);
        let address = match (all.object(id), all.find(Handle::Part(id)), usize::try_from(v[2].as_int()? - 1)) {
            (Some(object), _, Ok(at)) => object.has(Part::Column(at)).then_some((id, Part::Column(at))),
            (Some(_), ..) => Some((id, Part::Whole)),
            (_, holder, _) => holder.map(|it| (it.id(), Part::Index(id))),
        };
        ok(address.map(|(object, part)| all.describe(Address { object, part })))
    }),
    ("pg_tablespace_location(oid) -> text", |_, _| ok("")),
    ("pg_collation_is_visible(oid) -> bool; pg_opclass_is_visible(oid) -> bool", |_, _| ok(true)),

    // No object is of these kinds, and PostgreSQL gives null for an id that it does not know.
    ("pg_get_statisticsobjdef_columns(oid) -> text; pg_get_statisticsobjdef(oid) -> text;
      pg_get_partkeydef(oid) -> text; pg_get_partition_constraintdef(oid) -> text;
      pg_get_triggerdef(oid, pretty bool = false) -> text; pg_get_ruledef(oid, pretty bool = false) -> text;
      pg_get_functiondef(oid) -> text; pg_get_function_result(oid) -> text;
      pg_get_function_arguments(oid) -> text; pg_get_function_identity_arguments(oid) -> text;
      pg_function_is_visible(oid) -> bool; pg_operator_is_visible(oid) -> bool;
      pg_opfamily_is_visible(oid) -> bool; pg_conversion_is_visible(oid) -> bool; pg_statistics_obj_is_visible(oid) -> bool;
      pg_ts_config_is_visible(oid) -> bool; pg_ts_dict_is_visible(oid) -> bool", |_, _| Ok(Value::Null)),

    ("enum_first(anyenum) -> anyenum, takes nulls", |context, v| ok(labels(context, v)?.first().cloned())),
    ("enum_last(anyenum) -> anyenum, takes nulls", |context, v| ok(labels(context, v)?.pop())),
    ("enum_range(anyenum) -> anyarray, takes nulls", |context, v| ok(labels(context, v)?)),
];

#[rustfmt::skip]
pub(super) const SETS: SetSection = &[
    ("pg_get_keywords() -> setof (word text, catcode char, barelabel bool, catdesc text, baredesc text)", keywords),
    ("pg_available_extensions() -> setof (name name, default_version text, comment text)", |_, _| {
        let all = super::EXTENSIONS.iter().map(|it| record([it.name, it.version, it.description].map(Value::from)));
        Ok(Box::new(all.collect::<Vec<_>>().into_iter()))
    }),
    ("pg_options_to_table(_text) -> setof (option_name text, option_value text)", |_, v| {
        let split = |option: &str| match option.split_once('=') {
            Some((name, value)) => record([name.into(), value.into()]),
            None => record([option.into(), Value::Null]),
        };
        let options = v[0].as_array()?.iter().filter_map(|option| option.as_text().ok());
        Ok(Box::new(options.map(split).collect::<Vec<_>>().into_iter()))
    }),
];

/// Wraps `value`, which is of the base type of `domain`, in a test of the domain's constraints.
pub fn domain_value_call(value: Expr, domain: UserType) -> Expr {
    let (place, function) = SESSION_FUNCTIONS
        .overloads("wakeline_domain_value")
        .next()
        .expect("the function is declared");
    let (ty, domain) = (value.ty, Expr::constant(i64::from(domain.id.0), Type::Oid));
    Expr {
        kind: ExprKind::External(ExternalId(place), &function.signature, vec![value, domain]),
        ty,
    }
}

/// The labels of an enum. The binder passes its id as the last argument, since a null has no type.
fn labels(context: &Context, v: &[Value]) -> Result<Vec<Value>> {
    let ty = Dictionary::of(context)?.object(id(&v[v.len() - 1])?).and_then(|it| it.into_type());
    Ok(ty
        .iter()
        .filter_map(|it| it.labels())
        .flat_map(|it| &it.0)
        .map(|label| label.value())
        .collect())
}

fn description(
    context: &Context,
    object: &Value,
    catalog: Option<&Value>,
    number: i64,
) -> Result<Value> {
    let catalog = catalog.map(Value::as_text).transpose()?;
    let mut all = comments_on(&Dictionary::of(context)?, id(object)?).into_iter();
    let found =
        all.find(|(at, _)| at.number == number && catalog.is_none_or(|name| name == at.catalog));
    ok(found.map(|(_, text)| text))
}

fn view_definition(context: &mut Context, v: &[Value]) -> Result<Value> {
    let all = Dictionary::of(context)?;
    let relation = match &v[0] {
        Value::Text(name) => Some(all.existing_relation(name)?),
        number => all.relation(id(number)?),
    };
    let layout = if v[1] == Value::Bool(false) { Layout::Plain } else { Layout::Pretty };
    let Some(Relation::View(view)) = relation else { return Ok(Value::Null) };
    ok(all.view_definition(&view, layout)?)
}

/// The privileges that an object has while its ACL is null. Types and functions have none here.
fn default_acl(context: &mut Context, v: &[Value]) -> Result<Value> {
    let kind = match &*v[0].to_text(&context.style) {
        "r" => Securable::Table,
        "s" => Securable::Sequence,
        "n" => Securable::Schema,
        "d" => Securable::Database,
        _ => return Value::array([]),
    };
    let protection = Protection { kind, owner: id(&v[1])?, acl: None };
    Ok(acl(context, &Some(protection.grants().collect())))
}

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

pub(super) fn id(value: &Value) -> Result<Oid> {
    match value {
        Value::Named(id, _) => Ok(*id),
        number => Ok(Oid(number.as_int()? as u32)),
    }
}

fn layout(pretty: &Value) -> Result<Layout> {
    Ok(if pretty.as_bool()? { Layout::Pretty } else { Layout::Plain })
}

fn format_type(context: &mut Context, v: &[Value]) -> Result<Value> {
    if v[0].is_null() {
        return Ok(Value::Null);
    }
    let (id, typmod) = (id(&v[0])?, v[1].as_int().ok().map(|number| Typmod(number as i32)));
    let name = Dictionary::of(context)?.type_name(id, typmod);
    ok(name.as_deref().unwrap_or(if id == Oid(0) { "-" } else { "???" }))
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

/// `pg_get_indexdef`: the whole definition for column 0, or else that column alone.
fn index_definition(context: &mut Context, v: &[Value]) -> Result<Value> {
    let dictionary = Dictionary::of(context)?;
    let Some(Relation::Index(table, index)) = dictionary.relation(id(&v[0])?) else {
        return Ok(Value::Null);
    };
    let layout = layout(&v[2])?;
    let place = match v[1].as_int()? {
        0 => return ok(dictionary.index_definition(&table, &index, layout)?),
        number => usize::try_from(number - 1).unwrap_or(usize::MAX),
    };
    match index.columns.get(place) {
        Some(column) => ok(dictionary.index_key(&table, column, layout)?),
        None => {
            let included = index.tuning.included.get(place - index.columns.len());
            ok(included
                .map(|at| quote_identifier(&table.columns[*at].name).into_owned())
                .unwrap_or_default())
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
