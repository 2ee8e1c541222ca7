//! Values as parts of keys.
//!
//! For values of one type, equal values have equal bytes, and no encoding is a prefix of another. A
//! key of several columns is therefore the concatenation of its parts. For nearly all types the
//! bytes also sort as the values do: see [`keeps_order`].
//!
//! "Biased" below means big-endian with the sign bit flipped.
//!
//! | Type | Bytes |
//! |---|---|
//! | `bool` | 0 or 1 |
//! | `int2`, `int4`, `int8` | biased, in 2, 4 and 8 bytes |
//! | `oid`, `pg_lsn` | big-endian, in 4 and 8 bytes |
//! | `timestamptz` | microseconds since 2000 UTC, biased, in 8 bytes |
//! | `interval` | microseconds, with 30 days to a month, biased, in 16 bytes |
//! | `float8` | the bits, big-endian: all flipped if negative, else only the sign; -0 as 0; NaN all ones |
//! | `text`, `name`, `bytea` | the bytes, with 0 written `01 01` and 1 written `01 02`, then `00` |
//! | `numeric` | 1 for -Infinity, 2 negative, 3 zero, 4 positive, 5 Infinity, 6 NaN; see below |
//!
//! A positive `numeric` continues with the power of ten of its first digit (biased, in 4 bytes),
//! its digits in ASCII without trailing zeros, and `00`. A negative `numeric` continues with the
//! same bytes for its magnitude, with every bit flipped. `docs/formats.md` has the forms of the
//! other types, which build on these.

use std::hash::Hasher;

use wakeline_types::Result;
use wakeline_types::codec::Decoder;

use crate::array::Shape;
use crate::{Numeric, Type, Value, calendar, json};

/// The byte that ends a record, or an array that is a plain list.
const END_OF_LIST: u8 = 0;
/// The byte that ends the elements of any other array. The array's shape follows it.
const SHAPE_FOLLOWS: u8 = 3;

/// Whether the keys of `ty` sort as its values do. If they do not, they can be used only to test
/// equality.
///
/// There are two exceptions. A `"char"` is encoded as its text form, in which a byte above 127
/// begins with a backslash. An array with an explicit shape should sort next to the plain list of
/// the same elements, but the encoding of lists leaves no room there.
pub fn keeps_order(ty: Type) -> bool {
    ty != Type::Char && ty.element().is_none()
}

/// Appends the key form of `value`, which is not null and is within the range of `ty`.
pub fn encode(ty: Type, value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Int(integer) => match ty {
            Type::Int2 => out.extend_from_slice(&(*integer as i16 ^ i16::MIN).to_be_bytes()),
            Type::Int4 => out.extend_from_slice(&(*integer as i32 ^ i32::MIN).to_be_bytes()),
            Type::Oid => out.extend_from_slice(&(*integer as u32).to_be_bytes()),
            _ => out.extend_from_slice(&(integer ^ i64::MIN).to_be_bytes()),
        },
        Value::Text(text) | Value::Char(text) | Value::Json(text) => {
            encode_bytes(text.as_bytes(), out)
        }
        Value::Padded(text) => encode_bytes(text.trim_end_matches(' ').as_bytes(), out),
        Value::Jsonb(text) => out.extend(json::key_of(text)),
        Value::Uuid(bytes) => out.extend_from_slice(bytes),
        Value::Named(oid, _) => out.extend_from_slice(&oid.0.to_be_bytes()),
        Value::Float4(float) => out.extend_from_slice(&ordered_bits((*float).into()).to_be_bytes()),
        Value::Date(at) => {
            out.extend_from_slice(&(calendar::to_days(*at) ^ i32::MIN).to_be_bytes())
        }
        Value::Time(micros) => out.extend_from_slice(&(micros ^ i64::MIN).to_be_bytes()),
        Value::Bytea(bytes) => encode_bytes(bytes, out),
        Value::Bool(truth) => out.push(u8::from(*truth)),
        Value::Float(float) => out.extend_from_slice(&ordered_bits(*float).to_be_bytes()),
        Value::Numeric(numeric) => encode_numeric(numeric, out),
        Value::Timestamp(at) | Value::Timestamptz(at) => {
            out.extend_from_slice(&(at.0 ^ i64::MIN).to_be_bytes())
        }
        Value::Interval(interval) => {
            out.extend_from_slice(&(interval.span_micros() ^ i128::MIN).to_be_bytes());
        }
        Value::Lsn(lsn) => out.extend_from_slice(&lsn.0.to_be_bytes()),
        Value::Array(array) => {
            for element in array.iter() {
                encode_nullable(element, out);
            }
            encode_shape(array.shape(), out);
        }
        Value::Network(network) => network.write_key(out),
        Value::Label(rank, _) => out.extend_from_slice(&(rank.0 ^ i32::MIN).to_be_bytes()),
        Value::Record(_) | Value::NamedRecord(_) => {
            for field in value.fields().unwrap_or_default() {
                encode_nullable(field, out);
            }
            out.push(END_OF_LIST);
        }
        Value::Null | Value::Void => {}
    }
}

/// How to find the end of a value's key form without decoding it.
#[derive(Clone, Copy)]
pub enum Width {
    Fixed(usize),
    /// It ends with its first zero byte.
    Terminated,
}

impl Width {
    /// Returns `None` for the types whose keys would have to be parsed.
    pub fn of(ty: Type) -> Option<Width> {
        Some(match ty {
            Type::Bool => Width::Fixed(1),
            Type::Int2 => Width::Fixed(2),
            Type::Int4 | Type::Date | Type::Enum(_) => Width::Fixed(4),
            Type::Int8 | Type::Timestamp | Type::Timestamptz => Width::Fixed(8),
            Type::Uuid => Width::Fixed(16),
            Type::Text | Type::Varchar | Type::Bpchar | Type::Bytea => Width::Terminated,
            _ => return None,
        })
    }

    /// What follows the value with which `key` begins.
    pub fn after(self, key: &[u8]) -> Option<&[u8]> {
        match self {
            Width::Fixed(bytes) => key.get(bytes..),
            Width::Terminated => key.get(key.iter().position(|byte| *byte == 0)? + 1..),
        }
    }
}

/// Whether [`decode_integer`] can read the keys of `ty`.
pub fn is_integer(ty: Type) -> bool {
    matches!(ty, Type::Int2 | Type::Int4 | Type::Int8)
}

/// Reads the key form of an integer of type `ty`.
#[inline]
pub fn decode_integer(ty: Type, input: &mut Decoder<'_>) -> Result<i64> {
    Ok(match ty {
        Type::Int2 => (i16::from_be_bytes(input.array()?) ^ i16::MIN).into(),
        Type::Int4 => (i32::from_be_bytes(input.array()?) ^ i32::MIN).into(),
        _ => i64::from_be_bytes(input.array()?) ^ i64::MIN,
    })
}

/// Hashes a value, or a null, so that values which [compare](Value::compare) as equal hash alike.
#[inline]
pub fn hash(value: &Value, hasher: &mut impl Hasher) {
    match value {
        Value::Null => hasher.write_u8(0),
        Value::Bool(truth) => hasher.write_u8(1 + u8::from(*truth)),
        Value::Int(integer) | Value::Time(integer) => hasher.write_i64(*integer),
        Value::Date(at) | Value::Timestamp(at) | Value::Timestamptz(at) => hasher.write_i64(at.0),
        Value::Text(text) | Value::Char(text) => hasher.write(text.as_bytes()),
        Value::Uuid(bytes) => hasher.write(bytes),
        _ => {
            let mut key = Vec::new();
            encode(Type::Any, value, &mut key);
            hasher.write(&key);
        }
    }
}

/// Appends a key that needs no type and may be null, as an element of an array may. Null sorts last.
pub fn encode_nullable(value: &Value, out: &mut Vec<u8>) {
    out.push(1 + u8::from(value.is_null()));
    encode(Type::Any, value, out);
}

fn encode_shape(shape: &Shape, out: &mut Vec<u8>) {
    if shape.is_list() {
        return out.push(END_OF_LIST);
    }
    out.extend([SHAPE_FOLLOWS, shape.dimensions().len() as u8]);
    for dimension in shape.dimensions() {
        encode(Type::Int4, &dimension.lower().into(), out);
        encode(Type::Int4, &dimension.upper().into(), out);
    }
}

pub(crate) fn encode_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    // Few values need an escape. This test has no early exit, so the compiler vectorises it.
    if bytes.iter().fold(true, |is_plain, byte| is_plain & (*byte > 1)) {
        out.extend_from_slice(bytes);
        return out.push(0);
    }
    for run in bytes.split_inclusive(|byte| *byte <= 1) {
        match run {
            [plain @ .., low @ 0..=1] => {
                out.extend_from_slice(plain);
                out.extend_from_slice(&[1, low + 1]);
            }
            _ => out.extend_from_slice(run),
        }
    }
    out.push(0);
}

fn ordered_bits(float: f64) -> u64 {
    match float {
        _ if float.is_nan() => u64::MAX,
        _ if float < 0.0 => !float.to_bits(),
        _ => float.to_bits() | 1 << 63,
    }
}

fn encode_numeric(numeric: &Numeric, out: &mut Vec<u8>) {
    let class = match numeric.stand_in() {
        f64::NEG_INFINITY => 1,
        -1.0 => 2,
        0.0 => 3,
        1.0 => 4,
        f64::INFINITY => 5,
        _ => 6,
    };
    out.push(class);
    let Some(decimal) = numeric.decimal().filter(|_| class != 3) else { return };
    let (unscaled, scale) = decimal.as_bigint_and_scale();
    let digits = unscaled.magnitude().to_string();
    let power = (digits.len() as i64 - 1 - scale) as i32;
    let start = out.len();
    out.extend_from_slice(&(power ^ i32::MIN).to_be_bytes());
    out.extend_from_slice(digits.trim_end_matches('0').as_bytes());
    out.push(0);
    if numeric.is_negative() {
        for byte in &mut out[start..] {
            *byte = !*byte;
        }
    }
}
