//! Functions of arrays.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::array::{Array, Bounds, Dimension, Shape, compare_lists, subscript_error};
use wakeline_value::{Type, Value, check_value_size, vector_items};

use super::{Call, Section, ok};

#[rustfmt::skip]
pub(super) const ARRAYS: Section = &[
    ("||(anyarray, anyarray) -> anyarray, takes nulls;
      array_cat(anyarray, anyarray) -> anyarray, takes nulls", |v, _| match v {
        [Value::Null, Value::Null] => Ok(Value::Null),
        _ => ok(or_empty(&v[0]).concatenate(&or_empty(&v[1]))?),
    }),
    ("||(anyarray, anyelement) -> anyarray, takes nulls;
      array_append(anyarray, anyelement) -> anyarray, takes nulls", |v, _| {
        let array = extensible(&v[0])?;
        with_lower_bound_of(&array, array.iter().chain([&v[1]]))
    }),
    ("||(anyelement, anyarray) -> anyarray, takes nulls;
      array_prepend(anyelement, anyarray) -> anyarray, takes nulls", |v, _| {
        let array = extensible(&v[1])?;
        if lower_bound(&array) == i64::from(i32::MIN) {
            return Err(Type::Int4.out_of_range());
        }
        with_lower_bound_of(&array, [&v[0]].into_iter().chain(array.iter()))
    }),
    ("@>(anyarray, anyarray) -> bool", |v, _| ok(found_in(&v[0], &v[1])?.all(|found| found))),
    ("<@(anyarray, anyarray) -> bool", |v, _| ok(found_in(&v[1], &v[0])?.all(|found| found))),
    ("&&(anyarray, anyarray) -> bool", |v, _| ok(found_in(&v[0], &v[1])?.any(|found| found))),

    ("cardinality(anyarray) -> int4", |v, _| ok(v[0].as_array()?.len() as i64)),
    ("array_length(anyarray, int4) -> int4", |v, _| ok(dimension(v)?.map(|it| it.length() as i64))),
    ("array_lower(anyarray, int4) -> int4", |v, _| ok(dimension(v)?.map(Dimension::lower))),
    ("array_upper(anyarray, int4) -> int4", |v, _| ok(dimension(v)?.map(Dimension::upper))),
    // Unlike an array, a vector has bounds even when it is empty.
    ("array_lower(int2vector, int4) -> int4", |v, _| ok((v[1].as_int()? == 1).then_some(0_i64))),
    ("array_upper(int2vector, int4) -> int4", |v, _| {
        let last = vector_items(Type::Int2Vector, v[0].as_text()?)?.len() as i64 - 1;
        ok((v[1].as_int()? == 1).then_some(last))
    }),
    ("array_ndims(anyarray) -> int4", |v, _| ok(shape(&v[0])?.map(|it| it.dimensions().len() as i64))),
    ("array_dims(anyarray) -> text", |v, _| ok(shape(&v[0])?.map(Shape::to_string))),

    ("array_position(anyarray, anyelement) -> int4, takes nulls;
      array_position(anyarray, anyelement, int4) -> int4, takes nulls", |v, _| position(v)),
    ("array_positions(anyarray, anyelement) -> _int4, takes nulls",
     |v, _| unless_null(&v[0], |array| Value::array(positions(array, &v[1])?.map(ok)))),
    ("array_remove(anyarray, anyelement) -> anyarray, takes nulls", |v, _| unless_null(&v[0], |array| {
        require_one_dimension(array, "removing elements from")?;
        with_lower_bound_of(array, array.iter().filter(|element| !same(element, &v[1])))
    })),
    ("array_replace(anyarray, anyelement, anyelement) -> anyarray, takes nulls",
     |v, _| unless_null(&v[0], |array| {
        ok(array.map(|element| Ok(if same(element, &v[1]) { &v[2] } else { element }.clone()))?)
    })),
    ("array_reverse(anyarray) -> anyarray", |v, _| {
        let array = v[0].as_array()?;
        with_rows(array, array.rows().rev())
    }),
    ("array_sort(anyarray) -> anyarray", |v, _| sort(v[0].as_array()?, false, false)),
    ("array_sort(array anyarray, descending bool) -> anyarray",
     |v, _| sort(v[0].as_array()?, v[1].as_bool()?, v[1].as_bool()?)),
    ("array_sort(array anyarray, descending bool, nulls_first bool) -> anyarray",
     |v, _| sort(v[0].as_array()?, v[1].as_bool()?, v[2].as_bool()?)),
    ("trim_array(anyarray, int4) -> anyarray", |v, _| trim(v[0].as_array()?, v[1].as_int()?)),
    ("array_fill(anyelement, _int4) -> anyarray, takes nulls;
      array_fill(anyelement, _int4, _int4) -> anyarray, takes nulls", |v, _| fill(v)),
    ("array_to_string(anyarray, text) -> text;
      array_to_string(anyarray, text, text) -> text, takes nulls", to_string),
    ("string_to_array(text, text) -> _text, takes nulls;
      string_to_array(text, text, text) -> _text, takes nulls", |v, _| from_string(v)),
];

/// The array in a value, or an empty array if the value is null.
pub(super) fn or_empty(array: &Value) -> Array {
    match array {
        Value::Array(array) => array.clone(),
        _ => Array::empty(),
    }
}

fn unless_null(array: &Value, compute: impl FnOnce(&Array) -> Result<Value>) -> Result<Value> {
    if array.is_null() { Ok(Value::Null) } else { compute(array.as_array()?) }
}

/// The shape of an array, unless it is empty.
fn shape(array: &Value) -> Result<Option<&Shape>> {
    let array = array.as_array()?;
    Ok((!array.is_empty()).then(|| array.shape()))
}

/// The dimension that the second argument names, if the first argument has it.
fn dimension(v: &[Value]) -> Result<Option<Dimension>> {
    Ok(v[0].as_array()?.shape().dimension(v[1].as_int()?))
}

/// The first subscript of the first dimension.
fn lower_bound(array: &Array) -> i64 {
    array.shape().dimension(1).map_or(1, Dimension::lower)
}

/// The array to which an element will be added. Fails if it has more than one dimension.
fn extensible(array: &Value) -> Result<Array> {
    let array = or_empty(array);
    if array.shape().dimensions().len() > 1 {
        let message = "argument must be empty or one-dimensional array";
        return Err(Error::new(SqlState::DATA_EXCEPTION, message));
    }
    Ok(array)
}

fn require_one_dimension(array: &Array, action: &str) -> Result<()> {
    if array.shape().dimensions().len() > 1 {
        return Err(Error::unsupported(format_args!("{action} a multidimensional array")));
    }
    Ok(())
}

/// Builds a one-dimensional array with the same lower bound as `model`.
fn with_lower_bound_of<'a>(
    model: &Array,
    elements: impl Iterator<Item = &'a Value> + Clone,
) -> Result<Value> {
    let shape = Shape::new(&[Dimension::new(lower_bound(model), elements.clone().count())?])?;
    ok(Array::new(shape, elements.cloned().map(Ok))?)
}

/// An array with the shape of `model`, and with its rows in a new order.
fn with_rows<'a>(model: &Array, rows: impl Iterator<Item = &'a [Value]>) -> Result<Value> {
    ok(Array::new(*model.shape(), rows.flatten().cloned().map(Ok))?)
}

/// Tests equality as `IS NOT DISTINCT FROM` does, so that null equals null.
fn same(a: &Value, b: &Value) -> bool {
    a.compare(b).is_eq()
}

/// Sorts along the first dimension. Only the rows of a one-dimensional array can be null.
fn sort(array: &Array, descending: bool, nulls_first: bool) -> Result<Value> {
    let rows_are_elements = array.shape().dimensions().len() == 1;
    let mut rows: Vec<_> = array.rows().collect();
    rows.sort_by(|a, b| {
        let has_null = rows_are_elements && (a[0].is_null() || b[0].is_null());
        let is_reversed = if has_null { nulls_first } else { descending };
        let order = compare_lists(a, b);
        if is_reversed { order.reverse() } else { order }
    });
    with_rows(array, rows.into_iter())
}

/// Takes `count` rows off the end of an array.
fn trim(array: &Array, count: i64) -> Result<Value> {
    let length = array.rows().len() as i64;
    if !(0..=length).contains(&count) {
        let message = format!("number of elements to trim must be between 0 and {length}");
        return Err(subscript_error(&message));
    }
    let upper = lower_bound(array) + length - 1 - count;
    ok(array.slice(&[Bounds { lower: None, upper: Some(upper) }])?)
}

/// Implements `array_fill`. The arguments are the element, the lengths of the dimensions, and
/// optionally their lower bounds.
fn fill(v: &[Value]) -> Result<Value> {
    let numbers = |list: &Value| -> Result<Vec<i64>> {
        if list.is_null() || list.as_array()?.iter().any(Value::is_null) {
            let message = "the lengths and lower bounds of an array cannot be null";
            return Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message));
        }
        flat(list)?.iter().map(Value::as_int).collect()
    };
    let lengths = numbers(&v[1])?;
    let lower_bounds = v.get(2).map_or_else(|| Ok(vec![1; lengths.len()]), numbers)?;
    if lower_bounds.len() != lengths.len() {
        return Err(subscript_error("wrong number of array subscripts")
            .detail("There must be as many lower bounds as lengths."));
    }
    let dimensions = lower_bounds.into_iter().zip(lengths);
    let dimensions = dimensions.map(|(lower, length)| Dimension::new(lower, length));
    let shape = Shape::new(&dimensions.collect::<Result<Vec<_>>>()?)?;
    check_value_size(shape.element_count().saturating_mul(v[0].memory_bytes()))?;
    ok(Array::new(shape, std::iter::repeat_n(&v[0], shape.element_count()).cloned().map(Ok))?)
}

/// The elements of an array that is used as a plain list. Fails if it has more than one dimension.
pub(super) fn flat(array: &Value) -> Result<&[Value]> {
    let array = array.as_array()?;
    if array.shape().dimensions().len() > 1 {
        return Err(subscript_error("wrong number of array subscripts")
            .detail("The array must have one dimension."));
    }
    Ok(array)
}

/// For each of `wanted`, whether `array` has it. A null is never found.
fn found_in<'a>(array: &'a Value, wanted: &'a Value) -> Result<impl Iterator<Item = bool> + 'a> {
    let mut sorted: Vec<_> = array.as_array()?.iter().collect();
    sorted.sort_by(|a, b| a.compare(b));
    Ok(wanted.as_array()?.iter().map(move |item| {
        !item.is_null() && sorted.binary_search_by(|each| each.compare(item)).is_ok()
    }))
}

/// The subscripts at which `array` has `wanted`.
fn positions(array: &Array, wanted: &Value) -> Result<impl Iterator<Item = i64>> {
    require_one_dimension(array, "searching for elements in")?;
    let numbered = (lower_bound(array)..).zip(array.iter());
    Ok(numbered.filter(|(_, element)| same(element, wanted)).map(|(subscript, _)| subscript))
}

/// Implements `array_position`. The arguments are the array, the element, and optionally the
/// subscript at which to start.
fn position(v: &[Value]) -> Result<Value> {
    let array = or_empty(&v[0]);
    let mut positions = positions(&array, &v[1])?;
    match v.get(2) {
        Some(Value::Int(start)) => ok(positions.find(|position| position >= start)),
        Some(_) if !array.is_empty() => {
            Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, "initial position must not be null"))
        }
        _ => ok(positions.next()),
    }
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
