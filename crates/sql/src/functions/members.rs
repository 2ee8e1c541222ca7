//! The set-returning functions that expand an array or a JSON value.

use wakeline_types::Result;
use wakeline_value::array::Dimension;
use wakeline_value::{Type, Value, json};

use super::{Set, SetSection, record};

#[rustfmt::skip]
pub(super) const MEMBERS: SetSection = &[
    ("unnest(anyarray) -> setof anyelement", |_, v| set(v[0].as_array()?.iter().cloned().map(Ok))),
    ("_pg_expandarray(_int2) -> setof (x int2, n int4);
      _pg_expandarray(_int4) -> setof (x int4, n int4);
      _pg_expandarray(_oid) -> setof (x oid, n int4);
      _pg_expandarray(_text) -> setof (x text, n int4)", |_, v| {
        let numbered = v[0].as_array()?.iter().zip(1_i64..);
        set(numbered.map(|(x, n)| Ok(record([x.clone(), n.into()]))))
    }),
    ("generate_subscripts(anyarray, int4) -> setof int4", |_, v| {
        set(subscripts(v)?.map(|subscript| Ok(subscript.into())))
    }),
    ("generate_subscripts(anyarray, int4, bool) -> setof int4", |_, v| {
        let subscripts = subscripts(v)?.map(|subscript| Ok(subscript.into()));
        if v[2].as_bool()? { set(subscripts.rev()) } else { set(subscripts) }
    }),
    ("json_array_elements(json) -> setof value json", |_, v| elements(&v[0], Type::Json)),
    ("jsonb_array_elements(jsonb) -> setof value jsonb", |_, v| elements(&v[0], Type::Jsonb)),
    ("json_array_elements_text(json) -> setof value text;
      jsonb_array_elements_text(jsonb) -> setof value text", |_, v| elements(&v[0], Type::Text)),
    ("json_each(json) -> setof (key text, value json)", |_, v| each(&v[0], Type::Json)),
    ("jsonb_each(jsonb) -> setof (key text, value jsonb)", |_, v| each(&v[0], Type::Jsonb)),
    ("json_each_text(json) -> setof (key text, value text);
      jsonb_each_text(jsonb) -> setof (key text, value text)", |_, v| each(&v[0], Type::Text)),
    ("json_object_keys(json) -> setof text; jsonb_object_keys(jsonb) -> setof text",
     |_, v| set(members(&v[0])?.map(|(name, _)| Ok(name.into())))),
];

fn set(values: impl Iterator<Item = Result<Value>>) -> Result<Box<dyn Set>> {
    Ok(Box::new(values.collect::<Result<Vec<_>>>()?.into_iter()))
}

/// The subscripts of the first argument, along the dimension that the second names.
fn subscripts(v: &[Value]) -> Result<impl DoubleEndedIterator<Item = i64>> {
    let dimension = v[0].as_array()?.shape().dimension(v[1].as_int()?);
    Ok(dimension.into_iter().flat_map(Dimension::subscripts))
}

fn elements(array: &Value, ty: Type) -> Result<Box<dyn Set>> {
    let elements = json::elements(json::require("array", array.as_text()?)?)?;
    set(elements.into_iter().map(|text| json::part(text, ty)))
}

fn members(object: &Value) -> Result<impl Iterator<Item = (String, &str)>> {
    json::members(json::require("object", object.as_text()?)?).map(Vec::into_iter)
}

fn each(object: &Value, ty: Type) -> Result<Box<dyn Set>> {
    set(members(object)?.map(|(name, text)| Ok(record([name.into(), json::part(text, ty)?]))))
}
