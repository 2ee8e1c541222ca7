//! Rows as the log and the store hold them.
//!
//! A row begins with a varint count of fields. Each field is then either the varint 0 for null, or
//! the varint `length + 1` followed by that many bytes. Varints are unsigned LEB128. A row can be
//! split into fields without knowing their types. The bytes of a field depend on its type:
//!
//! | Type | Bytes |
//! |---|---|
//! | `bool` | 0 or 1 |
//! | `int2`, `int4`, `int8`, `oid` | a zigzag varint: `n << 1 ^ n >> 63` |
//! | `float8` | the IEEE 754 bits, little-endian |
//! | `numeric` | its text form, in ASCII |
//! | `text`, `name` | UTF-8 |
//! | `bytea` | the bytes themselves |
//! | `timestamptz` | microseconds since 2000 UTC, 8 bytes little-endian; the extremes are infinite |
//! | `interval` | months, days and microseconds, as three zigzag varints |
//! | `pg_lsn` | a varint |
//!
//! `docs/formats.md` has the forms of the other types, which build on these.

use wakeline_types::codec::{Decoder, put_varint};
use wakeline_types::{Error, Lsn, Result, Timestamp};

use crate::array::{self, Array, DIMENSIONS_MAX, Dimension, Shape};
use crate::{
    Interval, LabelRank, Network, Style, Type, Value, binary, bytea, calendar, char_byte, number,
};

/// An array that is not a plain list begins with this varint, followed by its shape. No row can
/// have this many fields, so a reader that knows only lists refuses the array instead of misreading
/// it.
const SHAPE_FOLLOWS: u64 = u32::MAX as u64;

/// A set of positions in a row, with one bit for each from the lowest bit of the first byte on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Positions<'a>(pub &'a [u8]);

impl Positions<'_> {
    #[inline]
    pub fn contains(self, position: usize) -> bool {
        self.0.get(position / 8).is_some_and(|byte| byte & 1 << (position % 8) != 0)
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(bits: &mut Vec<u8>, position: usize) {
        bits.resize(bits.len().max(position / 8 + 1), 0);
        bits[position / 8] |= 1 << (position % 8);
    }
}

/// Appends a whole row.
pub fn encode<'a>(values: impl ExactSizeIterator<Item = &'a Value>, out: &mut Vec<u8>) {
    put_varint(out, values.len() as u64);
    for value in values {
        match value {
            Value::Null => put_field(None, out),
            Value::Text(text) => put_field(Some(text.as_bytes()), out),
            Value::Bytea(bytes) => put_field(Some(bytes), out),
            _ => {
                // Reserve one byte for the length, which is nearly always enough. A longer field is
                // written again below.
                let start = out.len();
                out.push(0);
                encode_field(value, out);
                match out.len() - start {
                    header @ ..0x80 => out[start] = header as u8,
                    _ => {
                        let field = out.split_off(start);
                        put_field(Some(&field[1..]), out);
                    }
                }
            }
        }
    }
}

/// Appends one field, in the form in which [`Fields`] yields it, with its length.
#[inline]
pub fn put_field(field: Option<&[u8]>, out: &mut Vec<u8>) {
    put_varint(out, field.map_or(0, |bytes| bytes.len() as u64 + 1));
    out.extend_from_slice(field.unwrap_or_default());
}

/// Appends the bytes of one field, without its length.
///
/// # Panics
/// If the value is of a kind that no storable type has.
#[inline]
pub fn encode_field(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        Value::Bool(truth) => out.push(u8::from(*truth)),
        Value::Int(integer) | Value::Time(integer) => put_signed(*integer, out),
        Value::Date(at) => put_signed(calendar::to_days(*at).into(), out),
        Value::Float4(float) => out.extend_from_slice(&float.to_le_bytes()),
        Value::Uuid(bytes) => out.extend_from_slice(bytes),
        Value::Array(array) => encode_array(array, out),
        Value::Float(float) => out.extend_from_slice(&float.to_le_bytes()),
        Value::Numeric(numeric) => crate::value::append(out, numeric),
        Value::Text(text)
        | Value::Padded(text)
        | Value::Char(text)
        | Value::Json(text)
        | Value::Jsonb(text) => out.extend_from_slice(text.as_bytes()),
        Value::Bytea(bytes) => out.extend_from_slice(bytes),
        Value::Timestamp(at) | Value::Timestamptz(at) => out.extend_from_slice(&at.0.to_le_bytes()),
        Value::Interval(interval) => {
            put_signed(interval.months.into(), out);
            put_signed(interval.days.into(), out);
            put_signed(interval.micros, out);
        }
        Value::Lsn(lsn) => put_varint(out, lsn.0),
        Value::Network(network) => network.write_binary(out),
        Value::Label(rank, label) => {
            put_signed(rank.0.into(), out);
            out.extend_from_slice(label.as_bytes());
        }
        Value::Named(..) | Value::Record(_) | Value::NamedRecord(_) | Value::Void => {
            panic!("{value:?} is not storable")
        }
    }
}

fn encode_array(array: &Array, out: &mut Vec<u8>) {
    if !array.shape().is_list() {
        put_varint(out, SHAPE_FOLLOWS);
        put_varint(out, array.shape().dimensions().len() as u64);
        for dimension in array.shape().dimensions() {
            put_signed(dimension.lower(), out);
            put_varint(out, dimension.length() as u64);
        }
    }
    encode(array.iter(), out);
}

/// The shape and the elements of a stored array.
fn open_array(bytes: &[u8]) -> Result<(Shape, Fields<'_>)> {
    let mut decoder = Decoder(bytes);
    if decoder.varint()? != SHAPE_FOLLOWS {
        let elements = Fields::new(bytes)?;
        return Ok((Shape::list(elements.len()), elements));
    }
    let invalid = || Error::corrupt("a stored array has invalid dimensions");
    let mut room = [Dimension::default(); DIMENSIONS_MAX];
    let dimensions = room.get_mut(..decoder.number::<usize>()?).ok_or_else(invalid)?;
    for dimension in dimensions.iter_mut() {
        let lower = signed(&mut decoder)?;
        *dimension = Dimension::new(lower, decoder.varint()?).map_err(|_| invalid())?;
    }
    let elements = Fields::new(decoder.0)?;
    let shape = Shape::new(dimensions).ok().filter(|shape| shape.element_count() == elements.len());
    Ok((shape.ok_or_else(invalid)?, elements))
}

/// Like [`decode_field`], but [sets](Value::set) a value in place.
#[inline(always)]
pub fn decode_field_into(ty: Type, bytes: &[u8], value: &mut Value) -> Result<()> {
    if !matches!(ty, Type::Int2 | Type::Int4 | Type::Int8) {
        return decode_field(ty, bytes).map(|decoded| *value = decoded);
    }
    let mut decoder = Decoder(bytes);
    value.set_int(signed(&mut decoder)?);
    if decoder.is_empty() { Ok(()) } else { Err(damaged(ty)) }
}

#[inline]
pub fn decode_field(ty: Type, bytes: &[u8]) -> Result<Value> {
    let mut decoder = Decoder(bytes);
    let text = || str::from_utf8(bytes).map_err(|_| damaged(ty));
    let value = match ty {
        Type::Text | Type::Varchar | Type::Name => return Ok(text()?.into()),
        Type::Char => return Ok(Value::Char(text()?.into())),
        Type::Bpchar => return Ok(Value::Padded(text()?.into())),
        Type::Json => return Ok(Value::Json(text()?.into())),
        Type::Jsonb => return Ok(Value::Jsonb(text()?.into())),
        Type::Bytea => return Ok(Value::Bytea(bytes.into())),
        Type::Numeric => return text()?.parse().map(Value::Numeric).map_err(|_| damaged(ty)),
        Type::Inet | Type::Cidr => {
            return Network::from_binary(ty, bytes).map(Value::from).ok_or_else(|| damaged(ty));
        }
        Type::Enum(_) => {
            let rank = signed(&mut decoder)?.try_into().map_err(|_| damaged(ty))?;
            let label = str::from_utf8(decoder.0).map_err(|_| damaged(ty))?;
            return Ok(Value::Label(LabelRank(rank), label.into()));
        }
        Type::Bool => Value::Bool(decoder.byte()? != 0),
        Type::Int2 | Type::Int4 | Type::Int8 | Type::Oid => Value::Int(signed(&mut decoder)?),
        Type::Float8 => Value::Float(f64::from_le_bytes(decoder.array()?)),
        Type::Timestamptz => Value::Timestamptz(Timestamp(i64::from_le_bytes(decoder.array()?))),
        Type::Interval => Value::Interval(Interval {
            months: signed(&mut decoder)?.try_into().map_err(|_| damaged(ty))?,
            days: signed(&mut decoder)?.try_into().map_err(|_| damaged(ty))?,
            micros: signed(&mut decoder)?,
        }),
        Type::PgLsn => Value::Lsn(Lsn(decoder.varint()?)),
        Type::Float4 => Value::Float4(f32::from_le_bytes(decoder.array()?)),
        Type::Uuid => Value::Uuid(decoder.array()?),
        Type::Date => {
            let days = signed(&mut decoder)?.try_into().map_err(|_| damaged(ty))?;
            Value::Date(calendar::from_days(days).map_err(|_| damaged(ty))?)
        }
        Type::Time => Value::Time(signed(&mut decoder)?),
        Type::Timestamp => Value::Timestamp(Timestamp(i64::from_le_bytes(decoder.array()?))),
        _ => {
            let element = ty.element().ok_or_else(|| damaged(ty))?;
            let item =
                |field: Option<_>| field.map_or(Ok(Value::Null), |f| decode_field(element, f));
            let (shape, fields) = open_array(bytes)?;
            return Array::new(shape, fields.map(|field| item(field?))).map(Value::Array);
        }
    };
    if decoder.is_empty() { Ok(value) } else { Err(damaged(ty)) }
}

/// Appends a stored field's text form, without building a [`Value`] that would allocate.
#[inline]
pub fn write_field_text(ty: Type, bytes: &[u8], style: &Style, out: &mut Vec<u8>) -> Result<()> {
    match ty {
        Type::Text
        | Type::Varchar
        | Type::Bpchar
        | Type::Name
        | Type::Char
        | Type::Numeric
        | Type::Json
        | Type::Jsonb => out.extend_from_slice(bytes),
        Type::Bytea => bytea::write(bytes, style.forms.bytea, out),
        Type::Int2 | Type::Int4 | Type::Int8 => {
            number::write_integer(signed(&mut Decoder(bytes))?, out);
        }
        _ => match ty.element() {
            Some(element) => write_array_text(element, bytes, style, out)?,
            None => decode_field(ty, bytes)?.write_text(style, out),
        },
    }
    Ok(())
}

fn write_array_text(element: Type, bytes: &[u8], style: &Style, out: &mut Vec<u8>) -> Result<()> {
    let (shape, fields) = open_array(bytes)?;
    array::text::write(&shape, fields, out, |field, out| {
        write_field_text(element, field, style, out)
    })
}

/// Appends a stored field's binary form, without building a [`Value`] that would allocate.
#[inline]
pub fn write_field_binary(ty: Type, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let text = || str::from_utf8(bytes).map_err(|_| damaged(ty));
    match ty {
        Type::Text | Type::Varchar | Type::Bpchar | Type::Name | Type::Json | Type::Bytea => {
            out.extend_from_slice(bytes);
        }
        Type::Jsonb => {
            out.push(binary::JSONB_VERSION);
            out.extend_from_slice(bytes);
        }
        Type::Char => out.push(char_byte(text()?)),
        Type::Numeric => binary::write_numeric(text()?, out),
        _ => match ty.element() {
            Some(element) => write_array_binary(element, bytes, out)?,
            None => decode_field(ty, bytes)?.write_binary(ty, out),
        },
    }
    Ok(())
}

fn write_array_binary(element: Type, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let (shape, items) = open_array(bytes)?;
    let has_null = items.clone().any(|item| matches!(item, Ok(None)));
    binary::write_array_header(element, &shape, has_null, out);
    for item in items {
        match item? {
            Some(item) => write_counted(out, |out| write_field_binary(element, item, out))?,
            None => out.extend(binary::NULL_LENGTH.to_be_bytes()),
        }
    }
    Ok(())
}

/// Appends the output of `write`, preceded by its length as the wire protocol's four-byte integer.
#[inline]
pub fn write_counted(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    write(out)?;
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

/// Iterates over the fields of a row, yielding each field's bytes or `None` for null. The iteration
/// ends after the first error.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    decoder: Decoder<'a>,
    left: usize,
}

impl<'a> Fields<'a> {
    #[inline]
    pub fn new(row: &'a [u8]) -> Result<Fields<'a>> {
        let mut decoder = Decoder(row);
        let left = decoder.number()?;
        if left > decoder.0.len() {
            return Err(Error::corrupt("a stored row is shorter than its fields"));
        }
        Ok(Fields { decoder, left })
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<Option<&'a [u8]>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let field = self.decoder.number().and_then(|header: usize| {
            header.checked_sub(1).map(|length| self.decoder.take(length)).transpose()
        });
        if field.is_err() {
            self.left = 0;
        }
        Some(field)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Fields<'_> {}

#[inline]
pub(crate) fn put_signed(integer: i64, out: &mut Vec<u8>) {
    put_varint(out, (integer << 1 ^ integer >> 63) as u64);
}

#[inline]
pub(crate) fn signed(decoder: &mut Decoder<'_>) -> Result<i64> {
    decoder.varint().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[cold]
fn damaged(ty: Type) -> Error {
    Error::corrupt(format!("a stored field is not a valid {ty}"))
}
