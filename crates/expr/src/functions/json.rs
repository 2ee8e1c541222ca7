//! Functions of `json` and `jsonb`. One implementation serves both types wherever it needs only
//! their text.

use std::collections::BTreeMap;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::array::{Array, Dimension};
use wakeline_value::json::{self, Json, Key};
use wakeline_value::{Style, Type, Value, check_value_size};

use super::array::flat;
use super::{Call, Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const JSON: Section = &[
    ("->(json, text) -> json; ->(json, int4) -> json; ->>(json, text) -> text; ->>(json, int4) -> text;
      ->(jsonb, text) -> jsonb; ->(jsonb, int4) -> jsonb;
      ->>(jsonb, text) -> text; ->>(jsonb, int4) -> text", |v, call| {
        let text = v[0].as_text()?;
        match (&v[0], json::kind(text), &v[1]) {
            (_, "array", Value::Int(_)) | (_, "object", Value::Text(_)) => follow(&v[0], &v[1..], call),
            (_, "array" | "object", _) => Ok(Value::Null),
            // To these operators, a scalar `jsonb` is an array that holds only itself.
            (Value::Jsonb(_), _, Value::Int(0 | -1)) => json::part(text, call.signature.result),
            _ => Ok(Value::Null),
        }
    }),
    ("#>(json, _text) -> json; #>>(json, _text) -> text;
      #>(jsonb, _text) -> jsonb; #>>(jsonb, _text) -> text",
     |v, call| follow(&v[0], v[1].as_array()?, call)),
    ("json_extract_path(json, variadic text) -> json; json_extract_path_text(json, variadic text) -> text;
      jsonb_extract_path(jsonb, variadic text) -> jsonb;
      jsonb_extract_path_text(jsonb, variadic text) -> text", |v, call| follow(&v[0], &v[1..], call)),
    ("json_typeof(json) -> text; jsonb_typeof(jsonb) -> text", |v, _| ok(json::kind(v[0].as_text()?))),
    ("json_array_length(json) -> int4; jsonb_array_length(jsonb) -> int4",
     |v, _| ok(json::elements(json::require("array", v[0].as_text()?)?)?.len() as i64)),
    ("to_json(any) -> json; to_jsonb(any) -> jsonb; array_to_json(anyarray) -> json;
      row_to_json(record) -> json",
     |v, call| Value::parse(call.signature.result, &to_json(&v[0], call.style)?, call.style)),
    ("array_to_json(anyarray, bool) -> json", |v, call| {
        let separator = if v[1].as_bool()? { ",\n " } else { "," };
        Ok(Value::Json(array_to_json(v[0].as_array()?, separator, call.style)?.into()))
    }),
    ("json_build_array(variadic any) -> json, takes nulls;
      jsonb_build_array(variadic any) -> jsonb, takes nulls", |v, call| {
        let items = v.iter().map(|item| to_json(item, call.style));
        Value::parse(call.signature.result, &enclose("[", items, ", ", "]")?, call.style)
    }),
    ("json_build_object(variadic any) -> json, takes nulls;
      jsonb_build_object(variadic any) -> jsonb, takes nulls",
     |v, call| Value::parse(call.signature.result, &enclose("{", pairs(v, call.style), ", ", "}")?, call.style)),

    ("@>(jsonb, jsonb) -> bool", |v, call| ok(contains_whole(&tree(&v[0])?, tree(&v[1])?, call)?)),
    ("<@(jsonb, jsonb) -> bool", |v, call| ok(contains_whole(&tree(&v[1])?, tree(&v[0])?, call)?)),
    ("?(jsonb, text) -> bool; jsonb_exists(jsonb, text) -> bool",
     |v, _| ok(names(&v[0])?.contains_key(&v[1].as_text()?.into()))),
    ("?|(jsonb, _text) -> bool", |v, _| {
        let names = names(&v[0])?;
        ok(keys(v[1].as_array()?).any(|key| names.contains_key(&key)))
    }),
    ("?&(jsonb, _text) -> bool", |v, _| {
        let names = names(&v[0])?;
        ok(keys(v[1].as_array()?).all(|key| names.contains_key(&key)))
    }),
    ("||(jsonb, jsonb) -> jsonb", |v, _| match (tree(&v[0])?, tree(&v[1])?) {
        (Json::Object(a), Json::Object(b)) => Json::Object(a.into_iter().chain(b).collect()),
        (a, b) => Json::Array([a, b].into_iter().flat_map(into_items).collect()),
    }.to_value()),
    ("-(jsonb, text) -> jsonb", |v, _| without(&v[0], &v[1..])),
    ("-(jsonb, _text) -> jsonb", |v, _| without(&v[0], flat(&v[1])?)),
    ("-(jsonb, int4) -> jsonb", |v, _| {
        json::require("array", v[0].as_text()?)?;
        edit(&v[0], &[v[1].as_int()?.to_string().into()], None, false)
    }),
    ("#-(jsonb, _text) -> jsonb", |v, _| edit(&v[0], flat(&v[1])?, None, false)),
    ("jsonb_set(jsonb, _text, jsonb, create_if_missing bool = true) -> jsonb",
     |v, _| edit(&v[0], flat(&v[1])?, Some(tree(&v[2])?), v[3].as_bool()?)),
    ("jsonb_strip_nulls(jsonb) -> jsonb", |v, _| strip_nulls(tree(&v[0])?).to_value()),
];

fn tree(jsonb: &Value) -> Result<Json> {
    Json::parse(jsonb.as_text()?)
}

/// Converts an index to an offset in an array of `length`. A negative index counts from the end.
pub(super) fn place(index: i64, length: usize) -> Option<usize> {
    let place = usize::try_from(if index < 0 { index + length as i64 } else { index });
    place.ok().filter(|place| *place < length)
}

/// Parses a step of a path as an array index, which may have leading white space.
pub(super) fn parse_index(step: &str) -> Option<i64> {
    step.trim_ascii_start().parse::<i32>().ok().map(i64::from)
}

/// The part of `whole` at a path of keys and indexes, or null if there is none.
pub(super) fn follow(whole: &Value, path: &[Value], call: &Call) -> Result<Value> {
    let mut text = whole.as_text()?.trim_ascii();
    for step in path {
        call.backend.check()?;
        let step = Some(step.to_text(call.style)).filter(|_| !step.is_null());
        let part = match (json::kind(text), step) {
            ("object", Some(name)) => json::members(text)?
                .into_iter()
                .rfind(|member| member.0 == name)
                .map(|found| found.1),
            ("array", Some(index)) => {
                let elements = json::elements(text)?;
                parse_index(&index)
                    .and_then(|index| place(index, elements.len()))
                    .map(|at| elements[at])
            }
            _ => None,
        };
        let Some(part) = part else { return Ok(Value::Null) };
        text = part;
    }
    json::part(text, call.signature.result)
}

/// Joins `parts` between brackets, and fails if the text exceeds the size limit of a value.
pub(crate) fn enclose(
    open: &str,
    parts: impl Iterator<Item = Result<String>>,
    separator: &str,
    close: &str,
) -> Result<String> {
    let mut text = open.to_owned();
    for (index, part) in parts.enumerate() {
        text.extend([if index > 0 { separator } else { "" }, &part?]);
        check_value_size(text.len())?;
    }
    Ok(text + close)
}

/// Converts any value to JSON text.
pub(crate) fn to_json(value: &Value, style: &Style) -> Result<String> {
    Ok(match value {
        Value::Null => "null".into(),
        Value::Bool(truth) => truth.to_string(),
        Value::Json(text) | Value::Jsonb(text) => text.to_string(),
        Value::Array(array) => array_to_json(array, ",", style)?,
        Value::Record(fields) => {
            let member = |(place, field)| Ok(format!("\"f{place}\":{}", to_json(field, style)?));
            enclose("{", (1..).zip(fields.iter()).map(member), ",", "}")?
        }
        Value::NamedRecord(fields) => {
            let member = |(name, field): (&Value, _)| {
                Ok(format!("{}:{}", json::quote(name.as_text()?), to_json(field, style)?))
            };
            enclose("{", fields.names.iter().zip(&fields.values).map(member), ",", "}")?
        }
        Value::Int(_) | Value::Float4(_) | Value::Float(_) | Value::Numeric(_) => {
            let text = value.to_text(style);
            if text.ends_with(|c: char| c.is_ascii_digit()) { text } else { json::quote(&text) }
        }
        Value::Date(_) => json::quote(&value.to_text(&style.with_iso_dates())),
        Value::Timestamp(_) | Value::Timestamptz(_) => {
            let mut text = value.to_text(&style.with_iso_dates()).replacen(' ', "T", 1);
            // In JSON, a time zone offset always includes its minutes.
            let end = text.trim_end_matches(" BC").len();
            if matches!(text.as_bytes()[end - 3], b'+' | b'-') {
                text.insert_str(end, ":00");
            }
            json::quote(&text)
        }
        _ => json::quote(&value.to_text(style)),
    })
}

/// An array as JSON, with `separator` between the rows of its first dimension. Its bounds are lost.
fn array_to_json(array: &Array, separator: &str, style: &Style) -> Result<String> {
    let rows =
        array.rows().map(|row| array_row_to_json(row, array.shape().row_dimensions(), style));
    enclose("[", rows, separator, "]")
}

/// Converts one row of an array to JSON. A row without `dimensions` is a single element.
fn array_row_to_json(row: &[Value], dimensions: &[Dimension], style: &Style) -> Result<String> {
    let Some((first, inner)) = dimensions.split_first() else { return to_json(&row[0], style) };
    let rows = row.chunks(row.len() / first.length());
    enclose("[", rows.map(|row| array_row_to_json(row, inner, style)), ",", "]")
}

/// Converts alternating keys and values to the members of a JSON object.
pub(crate) fn pairs(values: &[Value], style: &Style) -> impl Iterator<Item = Result<String>> {
    values.chunks(2).map(|pair| match pair {
        [Value::Null, _] => Err(Error::new(
            SqlState::NULL_VALUE_NOT_ALLOWED,
            "the name of a member must not be null",
        )),
        [
            Value::Array(_)
            | Value::Record(_)
            | Value::NamedRecord(_)
            | Value::Json(_)
            | Value::Jsonb(_),
            _,
        ] => Err(invalid_parameter("the name of a member must be a scalar")),
        [name, value] => {
            let name = to_json(name, style)?;
            let name = if name.starts_with('"') { name } else { json::quote(&name) };
            Ok(format!("{name} : {}", to_json(value, style)?))
        }
        _ => Err(invalid_parameter("argument list must have even number of elements")),
    })
}

/// Implements `@>`. Only at the top level can an array contain a scalar that is not wrapped in an
/// array.
fn contains_whole(whole: &Json, part: Json, call: &Call) -> Result<bool> {
    match (whole, &part) {
        (Json::Array(_), Json::Null | Json::Bool(_) | Json::Number(_) | Json::String(_)) => {
            contains(whole, &Json::Array(vec![part]), call)
        }
        _ => contains(whole, &part, call),
    }
}

fn contains(whole: &Json, part: &Json, call: &Call) -> Result<bool> {
    Ok(match (whole, part) {
        (Json::Object(members), Json::Object(wanted)) => {
            for (key, part) in wanted {
                if !members.get(key).map_or(Ok(false), |member| contains(member, part, call))? {
                    return Ok(false);
                }
            }
            true
        }
        (Json::Array(items), Json::Array(wanted)) => {
            for part in wanted {
                call.backend.check()?;
                let mut outcomes = items.iter().map(|item| contains(item, part, call));
                if !outcomes.find(|outcome| !matches!(outcome, Ok(false))).unwrap_or(Ok(false))? {
                    return Ok(false);
                }
            }
            true
        }
        (Json::Null, Json::Null) => true,
        (Json::Bool(a), Json::Bool(b)) => a == b,
        (Json::String(a), Json::String(b)) => a == b,
        (Json::Number(a), Json::Number(b)) => a.compare(b).is_eq(),
        _ => false,
    })
}

fn into_items(json: Json) -> Vec<Json> {
    match json {
        Json::Array(items) => items,
        other => vec![other],
    }
}

fn keys(names: &[Value]) -> impl Iterator<Item = Key> {
    names.iter().filter(|name| !name.is_null()).flat_map(Value::as_text).map(Key::from)
}

/// The keys that `?` tests: the members of an object or, in any other value, the top-level strings.
fn names(jsonb: &Value) -> Result<BTreeMap<Key, Json>> {
    let name = |item| match item {
        Json::String(name) => Some((name.as_str().into(), Json::Null)),
        _ => None,
    };
    Ok(match tree(jsonb)? {
        Json::Object(members) => members,
        other => into_items(other).into_iter().filter_map(name).collect(),
    })
}

fn without(jsonb: &Value, names: &[Value]) -> Result<Value> {
    let mut json = tree(jsonb)?;
    let names: std::collections::BTreeSet<_> = keys(names).collect();
    match &mut json {
        Json::Object(members) => members.retain(|key, _| !names.contains(key)),
        Json::Array(items) => items.retain(
            |item| !matches!(item, Json::String(text) if names.contains(&text.as_str().into())),
        ),
        _ => return Err(invalid_parameter("cannot delete from scalar")),
    }
    json.to_value()
}

/// Puts `new` at `path`, or deletes what is there if `new` is `None`.
fn edit(jsonb: &Value, path: &[Value], new: Option<Json>, create: bool) -> Result<Value> {
    let mut whole = tree(jsonb)?;
    if !matches!(whole, Json::Array(_) | Json::Object(_)) {
        return Err(invalid_parameter("cannot follow a path in a scalar"));
    }
    if path.iter().any(Value::is_null) {
        return Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, "a step of the path is null"));
    }
    edit_within(&mut whole, path, new, create)?;
    whole.to_value()
}

fn edit_within(json: &mut Json, path: &[Value], new: Option<Json>, create: bool) -> Result<()> {
    let [step, rest @ ..] = path else { return Ok(()) };
    match json {
        Json::Object(members) => {
            let key = Key::from(step.as_text()?);
            match (members.get_mut(&key), new) {
                (Some(inner), new) if !rest.is_empty() => edit_within(inner, rest, new, create)?,
                (Some(inner), Some(new)) => *inner = new,
                (Some(_), None) => drop(members.remove(&key)),
                (None, Some(new)) if rest.is_empty() && create => drop(members.insert(key, new)),
                (None, _) => {}
            }
        }
        Json::Array(items) => {
            let index = Value::parse(Type::Int4, step.as_text()?, &Style::default())?.as_int()?;
            match (place(index, items.len()), new) {
                (Some(at), new) if !rest.is_empty() => {
                    edit_within(&mut items[at], rest, new, create)?
                }
                (Some(at), Some(new)) => items[at] = new,
                (Some(at), None) => drop(items.remove(at)),
                (None, Some(new)) if rest.is_empty() && create => {
                    items.insert(if index < 0 { 0 } else { items.len() }, new);
                }
                (None, _) => {}
            }
        }
        _ => {}
    }
    Ok(())
}

fn strip_nulls(json: Json) -> Json {
    match json {
        Json::Array(items) => Json::Array(items.into_iter().map(strip_nulls).collect()),
        Json::Object(members) => {
            let kept = members.into_iter().filter(|(_, value)| !matches!(value, Json::Null));
            Json::Object(kept.map(|(key, value)| (key, strip_nulls(value))).collect())
        }
        scalar => scalar,
    }
}
