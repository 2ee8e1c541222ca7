//! A value in memory, its order, and its text form.

use std::cmp::Ordering;
use std::fmt;
use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;

use wakeline_types::{Error, Lsn, Result, SqlState, Timestamp};

use crate::{Interval, Numeric, Style, Type, bytea, number, timestamptz, truncate_name};

/// The most that one text or bytea value may hold.
pub const VALUE_BYTES_MAX: usize = 256 << 20;

/// Refuses a value of `bytes` bytes, before anyone allocates it.
pub fn check_value_size(bytes: usize) -> Result<()> {
    if bytes <= VALUE_BYTES_MAX {
        return Ok(());
    }
    Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "requested length too large")
        .detail(format!("A value can hold at most {} MB.", VALUE_BYTES_MAX >> 20)))
}

/// Cheap to clone. `==` tells apart what prints differently; SQL's equality is
/// [`compare`](Value::compare).
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    /// Any integer type, an `oid` or a transaction id.
    Int(i64),
    Float(f64),
    Numeric(Numeric),
    /// Also a `name`, an `inet`, and a literal whose type is still unknown.
    Text(Arc<str>),
    Bytea(Arc<[u8]>),
    Timestamptz(Timestamp),
    Interval(Interval),
    Lsn(Lsn),
    Array(Arc<[Value]>),
    Record(Arc<[Value]>),
    /// What a function returns when it has nothing to say. It is not null.
    Void,
}

impl Value {
    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    /// Reads the text form of a value of type `ty`.
    pub fn parse(ty: Type, text: &str, style: &Style) -> Result<Value> {
        Ok(match ty {
            Type::Bool => Value::Bool(parse_bool(text).ok_or_else(|| ty.invalid_input(text))?),
            Type::Int2 | Type::Int4 | Type::Int8 | Type::Oid | Type::Xid | Type::Xid8 => {
                Value::Int(number::parse_integer(ty, text)?)
            }
            Type::Numeric => Value::Numeric(text.parse()?),
            Type::Float8 => Value::Float(number::parse_float(text)?),
            Type::Text | Type::Unknown => text.into(),
            Type::Name => truncate_name(text).into(),
            Type::Bytea => bytea::parse(text)?.into(),
            Type::Timestamptz => Value::Timestamptz(timestamptz::parse(text, style)?),
            Type::Interval => Value::Interval(text.parse()?),
            Type::PgLsn => Value::Lsn(text.parse()?),
            Type::Inet => {
                text.parse::<IpAddr>().map_err(|_| ty.invalid_input(text))?.to_string().into()
            }
            Type::Void => Value::Void,
            Type::TextArray | Type::Record | Type::Any => {
                return Err(Error::unsupported(format_args!("input of type {ty}")));
            }
        })
    }

    /// Appends the text form. Null has none, and appends nothing.
    pub fn write_text(&self, style: &Style, out: &mut Vec<u8>) {
        match self {
            Value::Null | Value::Void => {}
            Value::Bool(truth) => out.push(if *truth { b't' } else { b'f' }),
            Value::Int(integer) => number::write_integer(*integer, out),
            Value::Float(float) => number::write_float(*float, out),
            Value::Numeric(numeric) => append(out, numeric),
            Value::Text(text) => out.extend_from_slice(text.as_bytes()),
            Value::Bytea(bytes) => bytea::write(bytes, out),
            Value::Timestamptz(at) => timestamptz::write(*at, style, out),
            Value::Interval(interval) => append(out, interval),
            Value::Lsn(lsn) => append(out, lsn),
            Value::Array(elements) => write_array(elements, style, out),
            Value::Record(fields) => write_record(fields, style, out),
        }
    }

    pub fn to_text(&self, style: &Style) -> String {
        let mut out = Vec::new();
        self.write_text(style, &mut out);
        String::from_utf8(out).expect("text forms are UTF-8")
    }

    /// SQL's order for two values of one type, under the C collation. Null sorts last.
    pub fn compare(&self, other: &Value) -> Ordering {
        match (self, other) {
            (Value::Int(a), Value::Int(b)) => a.cmp(b),
            (Value::Text(a), Value::Text(b)) => a.cmp(b),
            (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
            (Value::Float(a), Value::Float(b)) => {
                a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
            }
            (Value::Numeric(a), Value::Numeric(b)) => a.compare(b),
            (Value::Bytea(a), Value::Bytea(b)) => a.cmp(b),
            (Value::Timestamptz(a), Value::Timestamptz(b)) => a.cmp(b),
            (Value::Interval(a), Value::Interval(b)) => a.span_micros().cmp(&b.span_micros()),
            (Value::Lsn(a), Value::Lsn(b)) => a.cmp(b),
            (Value::Array(a), Value::Array(b)) | (Value::Record(a), Value::Record(b)) => {
                let mut orders = a.iter().zip(b.iter()).map(|(a, b)| a.compare(b));
                orders.find(|order| order.is_ne()).unwrap_or(a.len().cmp(&b.len()))
            }
            _ => self.is_null().cmp(&other.is_null()),
        }
    }

    /// About how much memory the value takes, for operators that must stay within a budget.
    pub fn memory_bytes(&self) -> usize {
        const ALLOCATION_BYTES: usize = 32;
        let shared = match self {
            Value::Text(text) => text.len(),
            Value::Bytea(bytes) => bytes.len(),
            Value::Numeric(numeric) => numeric.memory_bytes(),
            Value::Array(items) | Value::Record(items) => {
                items.iter().map(Value::memory_bytes).sum()
            }
            _ => return size_of::<Value>(),
        };
        size_of::<Value>() + ALLOCATION_BYTES + shared
    }
}

/// For each variant, a `From` and an accessor. An accessor's caller knows the type from binding,
/// so another variant is an internal error.
macro_rules! conversions {
    ($($variant:ident($owned:ty) $accessor:ident -> $borrowed:ty, $inner:ident => $get:expr;)*) => {$(
        impl From<$owned> for Value {
            fn from(inner: $owned) -> Value {
                Value::$variant(inner.into())
            }
        }

        impl Value {
            #[inline]
            pub fn $accessor(&self) -> Result<$borrowed> {
                match self {
                    Value::$variant($inner) => Ok($get),
                    _ => Err(mistyped(stringify!($variant))),
                }
            }
        }
    )*};
}

conversions! {
    Bool(bool) as_bool -> bool, truth => *truth;
    Int(i64) as_int -> i64, integer => *integer;
    Float(f64) as_float -> f64, float => *float;
    Numeric(Numeric) as_numeric -> &Numeric, numeric => numeric;
    Text(String) as_text -> &str, text => text;
    Bytea(Vec<u8>) as_bytea -> &[u8], bytes => bytes;
    Timestamptz(Timestamp) as_timestamp -> Timestamp, at => *at;
    Interval(Interval) as_interval -> Interval, interval => *interval;
    Lsn(Lsn) as_lsn -> Lsn, lsn => *lsn;
}

#[cold]
fn mistyped(expected: &str) -> Error {
    Error::new(SqlState::INTERNAL_ERROR, format!("a value is not of the expected kind {expected}"))
}

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::Text(text.into())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map_or(Value::Null, Into::into)
    }
}

pub(crate) fn append(out: &mut Vec<u8>, item: impl fmt::Display) {
    write!(out, "{item}").expect("writing to memory cannot fail");
}

fn parse_bool(text: &str) -> Option<bool> {
    let word = text.trim_ascii().to_ascii_lowercase();
    match word.as_str() {
        "" => None,
        "1" | "on" => Some(true),
        "0" | "of" | "off" => Some(false),
        word if "true".starts_with(word) || "yes".starts_with(word) => Some(true),
        word if "false".starts_with(word) || "no".starts_with(word) => Some(false),
        _ => None,
    }
}

fn write_array(elements: &[Value], style: &Style, out: &mut Vec<u8>) {
    out.push(b'{');
    for (index, element) in elements.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        match element.to_text(style) {
            _ if element.is_null() => out.extend_from_slice(b"NULL"),
            text if text.eq_ignore_ascii_case("null") => append(out, format_args!("\"{text}\"")),
            text => write_item(&text, b"{}", |_| b'\\', out),
        }
    }
    out.push(b'}');
}

fn write_record(fields: &[Value], style: &Style, out: &mut Vec<u8>) {
    out.push(b'(');
    for (index, field) in fields.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        if !field.is_null() {
            write_item(&field.to_text(style), b"()", |byte| byte, out);
        }
    }
    out.push(b')');
}

/// Writes a member of an array or a record, in quotes if it could be misread without them.
fn write_item(text: &str, brackets: &[u8], escape: fn(u8) -> u8, out: &mut Vec<u8>) {
    let special = |byte| b"\"\\, \t\n\r\x0b\x0c".contains(&byte) || brackets.contains(&byte);
    if !text.is_empty() && !text.bytes().any(special) {
        return out.extend_from_slice(text.as_bytes());
    }
    out.push(b'"');
    for byte in text.bytes() {
        if matches!(byte, b'"' | b'\\') {
            out.push(escape(byte));
        }
        out.push(byte);
    }
    out.push(b'"');
}
