//! The form in which a query holds many rows, in memory or in a temporary file. Unlike a [stored row](crate::row), it names
//! the kind of each value, so it can hold any value and be read with no types. It is never kept.

use std::sync::Arc;

use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{Error, Oid, Result, Timestamp};

use crate::array::{Array, Dimension, Shape};
use crate::row::{decode_field, encode_field, put_signed, signed};
use crate::{LabelRank, NamedFields, Type, Value, set_width};

const NULL: u8 = 0;
const VOID: u8 = 1;
const INTEGER: u8 = 2;
const TEXT: u8 = 3;
const DATE: u8 = 4;
const NAMED: u8 = 5;
const LABEL: u8 = 6;
const ARRAY: u8 = 7;
const RECORD: u8 = 8;
const NAMED_RECORD: u8 = 9;
/// The tags from this one on stand for the entries of `FIELD_TYPES`.
const FIRST_FIELD: u8 = 10;

/// The types whose values are packed as the fields of a stored row are.
const FIELD_TYPES: [Type; 17] = {
    use Type::*;
    [
        Timestamptz,
        Numeric,
        Bool,
        Uuid,
        Float8,
        Timestamp,
        Jsonb,
        Json,
        Bytea,
        Float4,
        Bpchar,
        Char,
        Time,
        Interval,
        PgLsn,
        Inet,
        Cidr,
    ]
};

pub fn pack(values: &[Value], out: &mut Vec<u8>) {
    put_varint(out, values.len() as u64);
    values.iter().for_each(|value| pack_value(value, out));
}

fn pack_value(value: &Value, out: &mut Vec<u8>) {
    let ty = match value {
        Value::Null => return out.push(NULL),
        Value::Void => return out.push(VOID),
        Value::Int(integer) => return pack_number(INTEGER, *integer, out),
        Value::Date(at) => return pack_number(DATE, at.0, out),
        Value::Text(text) => {
            out.push(TEXT);
            return put_bytes(out, text.as_bytes());
        }
        Value::Named(oid, name) => {
            pack_number(NAMED, oid.0.into(), out);
            return put_bytes(out, name.as_bytes());
        }
        Value::Label(rank, label) => {
            pack_number(LABEL, rank.0.into(), out);
            return put_bytes(out, label.as_bytes());
        }
        Value::Array(array) => {
            out.push(ARRAY);
            return pack_array(array, out);
        }
        Value::Record(fields) => {
            out.push(RECORD);
            return pack(fields, out);
        }
        Value::NamedRecord(fields) => {
            out.push(NAMED_RECORD);
            pack_array(&fields.names, out);
            return pack(&fields.values, out);
        }
        Value::Bool(_) => Type::Bool,
        Value::Float4(_) => Type::Float4,
        Value::Float(_) => Type::Float8,
        Value::Numeric(_) => Type::Numeric,
        Value::Bytea(_) => Type::Bytea,
        Value::Padded(_) => Type::Bpchar,
        Value::Char(_) => Type::Char,
        Value::Json(_) => Type::Json,
        Value::Jsonb(_) => Type::Jsonb,
        Value::Uuid(_) => Type::Uuid,
        Value::Time(_) => Type::Time,
        Value::Timestamp(_) => Type::Timestamp,
        Value::Timestamptz(_) => Type::Timestamptz,
        Value::Interval(_) => Type::Interval,
        Value::Lsn(_) => Type::PgLsn,
        Value::Network(network) if network.is_cidr => Type::Cidr,
        Value::Network(_) => Type::Inet,
    };
    let place = FIELD_TYPES.iter().position(|it| *it == ty).expect("the type is listed");
    out.push(FIRST_FIELD + place as u8);
    // The length comes first, and is filled in once it is known.
    let start = out.len() + size_of::<u32>();
    out.resize(start, 0);
    encode_field(value, out);
    let length = (out.len() - start) as u32;
    out[start - size_of::<u32>()..start].copy_from_slice(&length.to_le_bytes());
}

fn pack_number(tag: u8, number: i64, out: &mut Vec<u8>) {
    out.push(tag);
    put_signed(number, out);
}

fn pack_array(array: &Array, out: &mut Vec<u8>) {
    let dimensions = array.shape().dimensions();
    put_varint(out, dimensions.len() as u64);
    for dimension in dimensions {
        put_signed(dimension.lower(), out);
        put_varint(out, dimension.length() as u64);
    }
    pack(array, out);
}

/// Replaces `values` with the next list that was packed.
pub fn unpack(input: &mut Decoder<'_>, values: &mut Vec<Value>) -> Result<()> {
    unpack_after(input, 0, values)
}

/// Like [`unpack`], but the list goes after the first `kept` places of `values`.
#[inline]
pub fn unpack_after(input: &mut Decoder<'_>, kept: usize, values: &mut Vec<Value>) -> Result<()> {
    let count: usize = input.number()?;
    if count > input.0.len() {
        return Err(damaged(()));
    }
    set_width(values, kept + count);
    for value in &mut values[kept..] {
        match input.byte()? {
            NULL => value.set_null(),
            INTEGER => value.set_int(signed(input)?),
            tag => *value = unpack_value(tag, input)?,
        }
    }
    Ok(())
}

/// Reads a value that is neither null nor an integer.
fn unpack_value(tag: u8, input: &mut Decoder<'_>) -> Result<Value> {
    let text =
        |input: &mut Decoder<'_>| str::from_utf8(input.bytes()?).map(Arc::from).map_err(damaged);
    Ok(match tag {
        VOID => Value::Void,
        DATE => Value::Date(Timestamp(signed(input)?)),
        TEXT => Value::Text(text(input)?),
        NAMED => Value::Named(Oid(signed(input)?.try_into().map_err(damaged)?), text(input)?),
        LABEL => Value::Label(LabelRank(signed(input)?.try_into().map_err(damaged)?), text(input)?),
        ARRAY => Value::Array(unpack_array(input)?),
        RECORD => Value::Record(unpack_list(input)?.into()),
        NAMED_RECORD => {
            let names = unpack_array(input)?;
            Value::NamedRecord(NamedFields { names, values: unpack_list(input)?.into() }.into())
        }
        tag => {
            let ty = FIELD_TYPES.get(usize::from(tag - FIRST_FIELD)).ok_or_else(|| damaged(()))?;
            let length = u32::from_le_bytes(input.array()?);
            decode_field(*ty, input.take(length as usize)?)?
        }
    })
}

fn unpack_list(input: &mut Decoder<'_>) -> Result<Vec<Value>> {
    let mut values = Vec::new();
    unpack(input, &mut values).map(|()| values)
}

fn unpack_array(input: &mut Decoder<'_>) -> Result<Array> {
    let mut dimensions = Vec::new();
    for _ in 0..input.varint()? {
        dimensions.push(Dimension::new(signed(input)?, input.varint()?)?);
    }
    Array::new(Shape::new(&dimensions)?, unpack_list(input)?.into_iter().map(Ok))
}

fn damaged<Cause>(_: Cause) -> Error {
    Error::corrupt("a row that a query had set aside is damaged")
        .hint("Check the disk and the memory.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Style;

    #[test]
    fn every_kind_of_value_comes_back_as_it_was() {
        let written = [
            (Type::Bool, "t"),
            (Type::Int8, "-9223372036854775808"),
            (Type::Float4, "-0"),
            (Type::Float8, "1e308"),
            (Type::Numeric, "1.500"),
            (Type::Numeric, "-Infinity"),
            (Type::Text, "é"),
            (Type::Bytea, "\\x00ff"),
            (Type::Bpchar, "a  "),
            (Type::Char, "c"),
            (Type::Json, "{ }"),
            (Type::Jsonb, "[1.0]"),
            (Type::Uuid, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
            (Type::Date, "infinity"),
            (Type::Time, "24:00"),
            (Type::Timestamp, "1999-01-08 04:05"),
            (Type::Timestamptz, "-infinity"),
            (Type::Interval, "1 mon -2 days"),
            (Type::PgLsn, "1/2"),
            (Type::Inet, "::1/64"),
            (Type::Cidr, "10.0.0.0/8"),
            (Type::Regtype, "int4"),
            (Type::TextArray, "[0:1][2:2]={{a},{NULL}}"),
            (Type::TextArray, "{}"),
        ];
        let parse = |(ty, text)| Value::parse(ty, text, &Style::default()).unwrap();
        let mut values = Vec::from(written.map(parse));
        values.extend([Value::Null, Value::Void, Value::Label(LabelRank(-3), "low".into())]);
        let named = NamedFields { names: vec!["a".into()].into(), values: [1_i64.into()].into() };
        values.extend([Value::Record(values.clone().into()), Value::NamedRecord(named.into())]);

        let mut bytes = Vec::new();
        pack(&values, &mut bytes);
        assert_eq!(unpack_list(&mut Decoder(&bytes)).unwrap(), values);
        assert!(unpack_list(&mut Decoder(&bytes[..bytes.len() - 1])).is_err());
    }
}
