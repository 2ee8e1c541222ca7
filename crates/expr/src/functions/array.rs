//! Functions of arrays.

use wakeline_types::Result;
use wakeline_value::{Value, check_value_size, vector_items};

use super::{Call, Section, ok};

#[rustfmt::skip]
pub(super) const ARRAYS: Section = &[
    ("||(anyarray, anyarray) -> anyarray, takes nulls;
      array_cat(anyarray, anyarray) -> anyarray, takes nulls", |v, _| match v {
        [Value::Null, Value::Null] => Ok(Value::Null),
        _ => collect(items(&v[0]).iter().chain(items(&v[1]))),
    }),
    ("||(anyarray, anyelement) -> anyarray, takes nulls;
      array_append(anyarray, anyelement) -> anyarray, takes nulls",
     |v, _| collect(items(&v[0]).iter().chain([&v[1]]))),
    ("||(anyelement, anyarray) -> anyarray, takes nulls;
      array_prepend(anyelement, anyarray) -> anyarray, takes nulls",
     |v, _| collect([&v[0]].into_iter().chain(items(&v[1])))),
    ("@>(anyarray, anyarray) -> bool", |v, _| ok(found_in(&v[0], &v[1]).all(|found| found))),
    ("<@(anyarray, anyarray) -> bool", |v, _| ok(found_in(&v[1], &v[0]).all(|found| found))),
    ("&&(anyarray, anyarray) -> bool", |v, _| ok(found_in(&v[0], &v[1]).any(|found| found))),
    ("cardinality(anyarray) -> int4", |v, _| ok(items(&v[0]).len() as i64)),
    ("array_length(anyarray, int4) -> int4; array_upper(anyarray, int4) -> int4", |v, _| ok(extent(v))),
    ("array_lower(anyarray, int4) -> int4; array_ndims(anyarray) -> int4",
     |v, _| ok(extent(v).and(Some(1)))),
    ("array_lower(int2vector, int4) -> int4", |v, _| ok((v[1].as_int()? == 1).then_some(0_i64))),
    ("array_upper(int2vector, int4) -> int4", |v, _| {
        let last = vector_items(v[0].as_text()?)?.len() as i64 - 1;
        ok((v[1].as_int()? == 1).then_some(last))
    }),
    ("array_dims(anyarray) -> text", |v, _| ok(extent(v).map(|last| format!("[1:{last}]")))),
    ("array_position(anyarray, anyelement) -> int4, takes nulls", |v, _| ok(positions(v).next())),
    ("array_positions(anyarray, anyelement) -> _int4, takes nulls",
     |v, _| unless_null(&v[0], Value::array(positions(v).map(ok)))),
    ("array_remove(anyarray, anyelement) -> anyarray, takes nulls",
     |v, _| unless_null(&v[0], collect(items(&v[0]).iter().filter(|item| !same(item, &v[1]))))),
    ("array_replace(anyarray, anyelement, anyelement) -> anyarray, takes nulls", |v, _| {
        let replaced = items(&v[0]).iter().map(|item| if same(item, &v[1]) { &v[2] } else { item });
        unless_null(&v[0], collect(replaced))
    }),
    ("array_reverse(anyarray) -> anyarray", |v, _| collect(items(&v[0]).iter().rev())),
    ("array_sort(anyarray) -> anyarray", |v, _| collect(sorted(&v[0]))),
    ("array_to_string(anyarray, text) -> text;
      array_to_string(anyarray, text, text) -> text, takes nulls", to_string),
    ("string_to_array(text, text) -> _text, takes nulls;
      string_to_array(text, text, text) -> _text, takes nulls", |v, _| from_string(v)),
];

/// A null array has none.
fn items(array: &Value) -> &[Value] {
    match array {
        Value::Array(items) => items,
        _ => &[],
    }
}

fn collect<'a>(items: impl IntoIterator<Item = &'a Value>) -> Result<Value> {
    Value::array(items.into_iter().cloned().map(Ok))
}

fn unless_null(array: &Value, result: Result<Value>) -> Result<Value> {
    if array.is_null() { Ok(Value::Null) } else { result }
}

/// Here null equals null.
fn same(a: &Value, b: &Value) -> bool {
    a.compare(b).is_eq()
}

fn sorted(array: &Value) -> Vec<&Value> {
    let mut sorted: Vec<_> = items(array).iter().collect();
    sorted.sort_by(|a, b| a.compare(b));
    sorted
}

/// For each of `wanted`, whether `array` has it. A null is never found.
fn found_in<'a>(array: &'a Value, wanted: &'a Value) -> impl Iterator<Item = bool> + 'a {
    let sorted = sorted(array);
    items(wanted).iter().map(move |item| {
        !item.is_null() && sorted.binary_search_by(|each| each.compare(item)).is_ok()
    })
}

/// The length along a dimension, if the array has it. An empty one has no dimensions.
fn extent(v: &[Value]) -> Option<i64> {
    let length = items(&v[0]).len() as i64;
    (length > 0 && v.get(1).is_none_or(|dimension| *dimension == Value::Int(1))).then_some(length)
}

fn positions(v: &[Value]) -> impl Iterator<Item = i64> {
    (1..).zip(items(&v[0])).filter(|(_, item)| same(item, &v[1])).map(|(place, _)| place)
}

fn to_string(v: &[Value], call: &Call) -> Result<Value> {
    let (Value::Array(items), Value::Text(separator)) = (&v[0], &v[1]) else {
        return Ok(Value::Null);
    };
    let shown = items.iter().map(|item| v.get(2).filter(|_| item.is_null()).unwrap_or(item));
    let mut joined = String::new();
    for (index, item) in shown.filter(|item| !item.is_null()).enumerate() {
        joined.extend([if index > 0 { separator } else { "" }, &item.to_text(call.style)]);
        check_value_size(joined.len())?;
    }
    ok(joined)
}

fn from_string(v: &[Value]) -> Result<Value> {
    let Value::Text(text) = &v[0] else { return Ok(Value::Null) };
    let item = |part: &str| ok(Some(Value::from(part)).filter(|part| Some(part) != v.get(2)));
    match &v[1] {
        _ if text.is_empty() => Value::array([]),
        Value::Text(separator) if separator.is_empty() => Value::array([item(text)]),
        Value::Text(separator) => Value::array(text.split(&**separator).map(item)),
        _ => Value::array(text.split_inclusive(|_| true).map(item)),
    }
}
