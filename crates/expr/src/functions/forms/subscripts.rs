//! The functions that implement subscripts. A slice has two operands for each dimension, and an
//! omitted bound is passed as `void`.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::array::{Array, Bounds};
use wakeline_value::json::{DEPTH_MAX, Json, Key};
use wakeline_value::{Style, Type, Value, check_value_size};

use crate::functions::array::or_empty;
use crate::functions::json::{follow, parse_index, place};
use crate::functions::{Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const SUBSCRIPTS: Section = &[
    ("element(anyarray, variadic int4) -> anyelement",
     |v, _| ok(v[0].as_array()?.element(&indexes(&v[1..])?).cloned())),
    ("name_byte(name, int4) -> char", |v, _| {
        let (name, place) = (v[0].as_text()?.as_bytes(), usize::try_from(v[1].as_int()?).ok());
        let place = place.filter(|place| *place <= wakeline_value::NAME_BYTES_MAX);
        ok(place.map(|place| Value::from_char_byte(name.get(place).copied().unwrap_or(0))))
    }),
    ("slice(anyarray, variadic any) -> anyarray", |v, _| ok(v[0].as_array()?.slice(&bounds(&v[1..]))?)),
    ("json_member(jsonb, variadic any) -> jsonb", |v, call| follow(&v[0], &v[1..], call)),

    ("with_element(anyarray, anyelement, variadic int4) -> anyarray, takes nulls",
     |v, _| ok(or_empty(&v[0]).with_element(&indexes(without_nulls(&v[2..])?)?, &v[1])?)),
    ("with_slice(anyarray, anyarray, variadic any) -> anyarray, takes nulls", |v, _| {
        let bounds = bounds(without_nulls(&v[2..])?);
        match &v[1] {
            Value::Array(source) => ok(Array::with_slice(&or_empty(&v[0]), &bounds, source)?),
            _ => ok(or_empty(&v[0])),
        }
    }),
    ("with_json_member(jsonb, jsonb, variadic any) -> jsonb, takes nulls",
     |v, _| with_json_member(&v[0], without_nulls(&v[2..])?, &v[1])),
];

fn indexes(subscripts: &[Value]) -> Result<Vec<i64>> {
    subscripts.iter().map(Value::as_int).collect()
}

fn bounds(subscripts: &[Value]) -> Vec<Bounds> {
    let (pairs, _) = subscripts.as_chunks::<2>();
    let given = |bound: &Value| bound.as_int().ok();
    pairs.iter().map(|[lower, upper]| Bounds { lower: given(lower), upper: given(upper) }).collect()
}

fn without_nulls(subscripts: &[Value]) -> Result<&[Value]> {
    if subscripts.iter().any(Value::is_null) {
        let message = "subscript in assignment must not be null";
        return Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message));
    }
    Ok(subscripts)
}

/// Puts `new` at `path`, and creates any missing objects and arrays along the path.
fn with_json_member(whole: &Value, path: &[Value], new: &Value) -> Result<Value> {
    if path.len() > DEPTH_MAX {
        let message = format!("an assignment to jsonb can have at most {DEPTH_MAX} subscripts");
        return Err(Error::new(SqlState::STATEMENT_TOO_COMPLEX, message));
    }
    let mut root = match (whole, path) {
        (Value::Null, [Value::Int(_), ..]) => Json::Array(Vec::new()),
        (Value::Null, _) => Json::Object(Default::default()),
        _ => Json::parse(whole.as_text()?)?,
    };
    let mut node = &mut root;
    let mut is_new = false;
    for step in path {
        let step = step.to_text(&Style::default());
        if is_new {
            *node = match parse_index(&step) {
                Some(_) => Json::Array(Vec::new()),
                None => Json::Object(Default::default()),
            };
        }
        node = match node {
            Json::Object(members) => {
                let key = Key::from(step.as_str());
                is_new = !members.contains_key(&key);
                members.entry(key).or_insert(Json::Null)
            }
            Json::Array(elements) => {
                let index = Value::parse(Type::Int4, &step, &Style::default())?.as_int()?;
                // An array that has just been created has no end to count from, so a negative index
                // means 0.
                let offset = offset_for(if is_new { index.max(0) } else { index }, elements.len())?;
                is_new = offset >= elements.len();
                if is_new {
                    check_value_size(offset * size_of::<Json>())?;
                    elements.resize(offset + 1, Json::Null);
                }
                &mut elements[offset]
            }
            _ => {
                return Err(invalid_parameter("cannot replace existing key")
                    .detail("The path leads through a scalar."));
            }
        };
    }
    *node = if new.is_null() { Json::Null } else { Json::parse(new.as_text()?)? };
    root.to_value()
}

/// The offset that an assignment to `index` writes. It may be past the end of the array, but not
/// before its start.
fn offset_for(index: i64, length: usize) -> Result<usize> {
    usize::try_from(index)
        .ok()
        .or_else(|| place(index, length))
        .ok_or_else(|| invalid_parameter(format!("path element is out of range: {index}")))
}
