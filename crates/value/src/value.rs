//! A value in memory, its order, and its text form.

use std::cmp::Ordering;
use std::convert::Infallible;
use std::fmt;
use std::io::Write;
use std::sync::Arc;

use wakeline_types::{Error, Lsn, Oid, Result, SqlState, Timestamp};

use crate::array::{self, Array};
use crate::json::{self, Json};
use crate::{
    Interval, Network, Numeric, Style, Type, bytea, datetime, float, number, truncate_name,
    utf8_text, uuid,
};

/// The most that one text or bytea value may hold.
pub const VALUE_BYTES_MAX: usize = 256 << 20;

/// Fails if a value of `bytes` bytes is too large, or if there is not enough memory for it. Call
/// this before allocating the value.
pub fn check_value_size(bytes: usize) -> Result<()> {
    /// A value is copied several times as it is built, shared, and then stored or sent.
    const COPIES: usize = 4;
    if bytes <= VALUE_BYTES_MAX {
        return wakeline_types::memory::require_room(COPIES * bytes);
    }
    Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "requested length too large")
        .detail(format!("A value can hold at most {} MB.", VALUE_BYTES_MAX >> 20)))
}

/// A SQL value, which is cheap to clone. `==` distinguishes values that print differently. For
/// SQL's equality, use [`compare`](Value::compare).
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    /// Any integer type, an `oid` or a transaction id.
    Int(i64),
    /// An `oid` with the name that it prints as, for `regclass` and the other alias types.
    Named(Oid, Arc<str>),
    Float4(f32),
    Float(f64),
    Numeric(Numeric),
    /// A `text`, a `varchar`, a `name`, or a literal whose type is still unknown.
    Text(Arc<str>),
    Bytea(Arc<[u8]>),
    /// A `char(n)`, whose trailing spaces are ignored in comparisons.
    Padded(Arc<str>),
    /// A `"char"`, which is held as its text form but sorts by its byte. The system views return
    /// their `"char"` columns, which are all ASCII, as [`Text`](Value::Text) instead.
    Char(Arc<str>),
    Json(Arc<str>),
    Jsonb(Arc<str>),
    Uuid([u8; 16]),
    /// A date, held as the [`Timestamp`](Value::Timestamp) of its midnight.
    Date(Timestamp),
    /// Microseconds since midnight.
    Time(i64),
    /// A timestamp without time zone, held as if it were in UTC.
    Timestamp(Timestamp),
    Timestamptz(Timestamp),
    Interval(Interval),
    Lsn(Lsn),
    Network(Network),
    /// A value of an enum. It holds all that sorting and printing need, so that a stored row can be
    /// read with no catalog.
    Label(LabelRank, Arc<str>),
    Array(Array),
    Record(Arc<[Value]>),
    /// A whole row of a table or a query.
    NamedRecord(Arc<NamedFields>),
    /// The result of a function that returns `void`. It is not null.
    Void,
}

/// The place of a label in its enum's order.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct LabelRank(pub i32);

#[derive(Debug, PartialEq)]
pub struct NamedFields {
    /// One `text` for each value.
    pub names: Array,
    pub values: Box<[Value]>,
}

impl Value {
    /// The fields of a record of either kind.
    pub fn fields(&self) -> Option<&[Value]> {
        match self {
            Value::Record(fields) => Some(fields),
            Value::NamedRecord(fields) => Some(&fields.values),
            _ => None,
        }
    }

    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    /// Makes this a copy of `other`. Operators reuse one row, so a place usually holds the kind of value
    /// that it is given, and an integer or a null then needs no drop and no move.
    #[inline]
    pub fn set(&mut self, other: &Value) {
        match other {
            Value::Int(integer) => self.set_int(*integer),
            Value::Null => self.set_null(),
            _ => *self = other.clone(),
        }
    }

    #[inline]
    pub fn set_int(&mut self, integer: i64) {
        match self {
            Value::Int(held) => *held = integer,
            _ => *self = Value::Int(integer),
        }
    }

    /// Sets this to the value of type `ty` that the UTF-8 in `text` spells, if that needs no more than copying
    /// a text or reading digits. Otherwise returns false, and leaves it to [`parse`](Self::parse).
    #[inline]
    pub fn set_plain(&mut self, ty: Type, text: &[u8]) -> bool {
        match ty {
            Type::Text | Type::Varchar => utf8_text(text).map(|text| *self = text.into()).is_ok(),
            _ => number::plain_integer(ty, text).map(|integer| self.set_int(integer)).is_some(),
        }
    }

    #[inline]
    pub fn set_null(&mut self) {
        if !self.is_null() {
            *self = Value::Null;
        }
    }

    /// Creates a one-dimensional array whose lower bound is 1. Fails as soon as it exceeds the size
    /// limit.
    pub fn array(items: impl IntoIterator<Item = Result<Value>>) -> Result<Value> {
        Array::list(items).map(Value::Array)
    }

    /// Converts an `oid` to a value of the alias type `ty`. Without the catalog, only types and
    /// their input functions get names. Any other `oid` prints as a number.
    pub fn named(ty: Type, oid: Oid) -> Value {
        let known = match ty {
            Type::Regtype => Type::from_oid(oid).map(Type::sql_name),
            Type::Regproc => crate::input_functions::find(|id, _| id == oid).map(|(_, name)| name),
            _ => None,
        };
        let name = match known {
            Some(name) => name.into(),
            None if oid.0 == 0 => "-".into(),
            None => oid.0.to_string().into(),
        };
        Value::Named(oid, name)
    }

    /// A `"char"`. Bytes beyond ASCII print in octal.
    pub fn from_char_byte(byte: u8) -> Value {
        let text = match byte {
            0 => String::new(),
            1..0x80 => char::from(byte).to_string(),
            _ => format!("\\{byte:03o}"),
        };
        Value::Char(text.into())
    }

    /// Reads the text form of a value of type `ty`. The label of an enum is read as `text`, which
    /// the catalog must then turn into a [`Label`](Value::Label).
    pub fn parse(ty: Type, text: &str, style: &Style) -> Result<Value> {
        Ok(match ty {
            Type::Bool => Value::Bool(parse_bool(text).ok_or_else(|| ty.invalid_input(text))?),
            Type::Int2 | Type::Int4 | Type::Int8 | Type::Oid | Type::Xid | Type::Xid8 => {
                Value::Int(number::parse_integer(ty, text)?)
            }
            Type::Numeric => Value::Numeric(text.parse()?),
            Type::Float4 => Value::Float4(float::parse_float(ty, text)?),
            Type::Float8 => Value::Float(float::parse_float(ty, text)?),
            Type::Text | Type::Varchar | Type::Unknown | Type::Enum(_) => text.into(),
            Type::Bpchar => Value::Padded(text.into()),
            Type::Char => Value::from_char_byte(char_byte(text)),
            Type::Json => json::validate(text).map(|_| Value::Json(text.into()))?,
            Type::Jsonb => Json::parse(text)?.to_value()?,
            Type::Uuid => Value::Uuid(uuid::parse(text).ok_or_else(|| ty.invalid_input(text))?),
            Type::Date => Value::Date(datetime::parse(ty, text, style)?),
            Type::Time => Value::Time(datetime::parse_time(text, style)?),
            Type::Timestamp => Value::Timestamp(datetime::parse(ty, text, style)?),
            Type::Name => truncate_name(text).into(),
            Type::Bytea => bytea::parse(text)?.into(),
            Type::Timestamptz => Value::Timestamptz(datetime::parse(ty, text, style)?),
            Type::Interval => Value::Interval(Interval::parse(text, style.forms.interval)?),
            Type::PgLsn => Value::Lsn(text.parse()?),
            Type::Inet | Type::Cidr => Network::parse(ty, text)?.into(),
            Type::Int2Vector | Type::OidVector => Value::vector(crate::vector_items(ty, text)?),
            Type::Void => Value::Void,
            _ if ty.is_oid_alias() && text.starts_with(|c: char| c.is_ascii_digit()) => {
                Value::named(ty, Oid(number::parse_integer(Type::Oid, text)? as u32))
            }
            _ if ty.is_oid_alias() && text == "-" => Value::named(ty, Oid(0)),
            Type::Regtype => Value::named(ty, parse_type_name(text)?.oid()),
            Type::Regproc => {
                let wanted = text.strip_prefix("pg_catalog.").unwrap_or(text);
                let found = crate::input_functions::find(|_, name| name == wanted);
                let Some((oid, _)) = found else {
                    return Err(Error::unsupported("a regproc other than a type's input function"));
                };
                Value::named(ty, oid)
            }
            _ => match ty.element() {
                Some(element) => array::text::parse(element, text, style)?.into(),
                None => return Err(Error::unsupported(format_args!("input of type {ty}"))),
            },
        })
    }

    /// Appends the text form. Null has none, and appends nothing.
    pub fn write_text(&self, style: &Style, out: &mut Vec<u8>) {
        match self {
            Value::Null | Value::Void => {}
            Value::Bool(truth) => out.push(if *truth { b't' } else { b'f' }),
            Value::Int(integer) => number::write_integer(*integer, out),
            Value::Float4(float) => float::write_float(*float, f32::DIGITS, style, out),
            Value::Float(float) => float::write_float(*float, f64::DIGITS, style, out),
            Value::Numeric(numeric) => append(out, numeric),
            Value::Text(text)
            | Value::Padded(text)
            | Value::Char(text)
            | Value::Json(text)
            | Value::Jsonb(text)
            | Value::Label(_, text)
            | Value::Named(_, text) => out.extend_from_slice(text.as_bytes()),
            Value::Uuid(bytes) => uuid::write(bytes, out),
            Value::Date(at) => datetime::write(Type::Date, *at, style, out),
            Value::Time(micros) => append(out, datetime::Clock(*micros as u64)),
            Value::Timestamp(at) => datetime::write(Type::Timestamp, *at, style, out),
            Value::Bytea(bytes) => bytea::write(bytes, style.forms.bytea, out),
            Value::Timestamptz(at) => datetime::write(Type::Timestamptz, *at, style, out),
            Value::Interval(interval) => style.forms.interval.write(*interval, out),
            Value::Lsn(lsn) => append(out, lsn),
            Value::Array(array) => write_array(array, style, out),
            Value::Record(fields) => write_record(fields, style, out),
            Value::NamedRecord(fields) => write_record(&fields.values, style, out),
            Value::Network(network) => append(out, network),
        }
    }

    pub fn to_text(&self, style: &Style) -> String {
        let mut out = Vec::new();
        self.write_text(style, &mut out);
        String::from_utf8(out).expect("text forms are UTF-8")
    }

    /// Whether two values of one type are stored alike. Equal ones may not be, as with `1.0` and
    /// `1.00`, or `0` and `-0`.
    pub fn is_identical(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::Float(a), Value::Float(b)) => a.to_bits() == b.to_bits(),
            (Value::Float4(a), Value::Float4(b)) => a.to_bits() == b.to_bits(),
            (Value::Array(a), Value::Array(b)) => {
                a.shape() == b.shape() && a.iter().zip(b.iter()).all(|(a, b)| a.is_identical(b))
            }
            _ => self == other,
        }
    }

    /// SQL's order for two values of one type, under the C collation. Null sorts last.
    #[inline]
    pub fn compare(&self, other: &Value) -> Ordering {
        match (self, other) {
            (Value::Int(a), Value::Int(b)) => a.cmp(b),
            _ => self.compare_other_kinds(other),
        }
    }

    fn compare_other_kinds(&self, other: &Value) -> Ordering {
        match (self, other) {
            (Value::Time(a), Value::Time(b)) => a.cmp(b),
            (Value::Text(a), Value::Text(b)) | (Value::Json(a), Value::Json(b)) => a.cmp(b),
            (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
            (Value::Float(a), Value::Float(b)) => {
                a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
            }
            (Value::Numeric(a), Value::Numeric(b)) => a.compare(b),
            (Value::Bytea(a), Value::Bytea(b)) => a.cmp(b),
            (Value::Float4(a), Value::Float4(b)) => {
                a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
            }
            (Value::Padded(a), Value::Padded(b)) => {
                a.trim_end_matches(' ').cmp(b.trim_end_matches(' '))
            }
            (Value::Jsonb(a), Value::Jsonb(b)) => json::key_of(a).cmp(&json::key_of(b)),
            (Value::Uuid(a), Value::Uuid(b)) => a.cmp(b),
            (Value::Named(a, _), Value::Named(b, _)) => a.0.cmp(&b.0),
            (Value::Date(a), Value::Date(b))
            | (Value::Timestamp(a), Value::Timestamp(b))
            | (Value::Timestamptz(a), Value::Timestamptz(b)) => a.cmp(b),
            (Value::Interval(a), Value::Interval(b)) => a.span_micros().cmp(&b.span_micros()),
            (Value::Lsn(a), Value::Lsn(b)) => a.cmp(b),
            (Value::Char(a), Value::Char(b)) => char_byte(a).cmp(&char_byte(b)),
            (Value::Char(a), Value::Text(b)) | (Value::Text(a), Value::Char(b)) => a.cmp(b),
            (Value::Array(a), Value::Array(b)) => a.compare(b),
            (Value::Label(a, _), Value::Label(b, _)) => a.cmp(b),
            (Value::Network(a), Value::Network(b)) => a.compare(*b),
            _ if let Some((a, b)) = self.fields().zip(other.fields()) => compare_lists(a, b),
            _ => self.is_null().cmp(&other.is_null()),
        }
    }

    /// About how much memory the value takes, for operators that must stay within a budget.
    pub fn memory_bytes(&self) -> usize {
        const ALLOCATION_BYTES: usize = 32;
        let shared = match self {
            Value::Text(text) | Value::Padded(text) | Value::Json(text) | Value::Jsonb(text) => {
                text.len()
            }
            Value::Bytea(bytes) => bytes.len(),
            Value::Numeric(numeric) => numeric.memory_bytes(),
            Value::Char(text) | Value::Label(_, text) => text.len(),
            Value::NamedRecord(fields) => fields.values.iter().map(Value::memory_bytes).sum(),
            Value::Array(array) => array.memory_bytes(),
            Value::Record(fields) => fields.iter().map(Value::memory_bytes).sum(),
            _ => return size_of::<Value>(),
        };
        size_of::<Value>() + ALLOCATION_BYTES + shared
    }
}

/// Defines a `From` conversion and an accessor for each variant. The caller of an accessor knows
/// the type from binding, so any other variant is an internal error.
macro_rules! conversions {
    ($($variant:ident $(| $other:ident)* ($owned:ty) $accessor:ident -> $borrowed:ty, $inner:ident => $get:expr;)*) => {$(
        impl From<$owned> for Value {
            fn from(inner: $owned) -> Value {
                Value::$variant(inner.into())
            }
        }

        impl Value {
            #[inline]
            pub fn $accessor(&self) -> Result<$borrowed> {
                match self {
                    Value::$variant($inner) $(| Value::$other($inner))* => Ok($get),
                    _ => Err(mistyped(stringify!($variant))),
                }
            }
        }
    )*};
}

conversions! {
    Bool(bool) as_bool -> bool, truth => *truth;
    Int | Time (i64) as_int -> i64, integer => *integer;
    Float(f64) as_float -> f64, float => *float;
    Numeric(Numeric) as_numeric -> &Numeric, numeric => numeric;
    Network(Network) as_network -> Network, network => *network;
    Text | Padded | Char | Json | Jsonb (String) as_text -> &str, text => text;
    Bytea(Vec<u8>) as_bytea -> &[u8], bytes => bytes;
    Timestamptz | Timestamp | Date (Timestamp) as_timestamp -> Timestamp, at => *at;
    Interval(Interval) as_interval -> Interval, interval => *interval;
    Array(Array) as_array -> &Array, array => array;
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

impl From<Vec<Value>> for Value {
    fn from(elements: Vec<Value>) -> Value {
        Value::Array(elements.into())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Value {
        value.map_or(Value::Null, Into::into)
    }
}

/// Gives a row `width` values, and keeps those that it has, for the caller to [set](Value::set).
#[inline]
pub fn set_width(row: &mut Vec<Value>, width: usize) {
    if row.len() != width {
        row.resize_with(width, Value::default);
    }
}

/// The first pair of values that differ decides. If there is none, the shorter list comes first.
pub fn compare_lists(a: &[Value], b: &[Value]) -> Ordering {
    let mut orders = a.iter().zip(b).map(|(a, b)| a.compare(b));
    orders.find(|order| order.is_ne()).unwrap_or(a.len().cmp(&b.len()))
}

pub(crate) fn append(out: &mut Vec<u8>, item: impl fmt::Display) {
    write!(out, "{item}").expect("writing to memory cannot fail");
}

/// The byte that the text of a `"char"` stands for.
pub fn char_byte(text: &str) -> u8 {
    let octal = text.strip_prefix('\\').filter(|digits| digits.len() == 3);
    let escaped = octal.and_then(|digits| u8::from_str_radix(digits, 8).ok());
    escaped.or(text.bytes().next()).unwrap_or(0)
}

/// Parses a type name as SQL spells it. A type modifier is ignored.
fn parse_type_name(text: &str) -> Result<Type> {
    let lower = text.trim_ascii().to_ascii_lowercase();
    let name = lower.strip_prefix("pg_catalog.").unwrap_or(&lower);
    let element = name.strip_suffix("[]");
    let name = element.unwrap_or(name);
    let modified = name.split_once('(').zip(name.split_once(')'));
    let name = modified.map_or(name.into(), |((before, _), (_, after))| [before, after].concat());
    let ty = Type::from_keywords(name.trim()).or(Type::from_name(name.trim().trim_matches('"')));
    ty.and_then(|ty| if element.is_some() { ty.array() } else { Some(ty) }).ok_or_else(|| {
        Error::new(SqlState::UNDEFINED_OBJECT, format!("type \"{text}\" does not exist"))
    })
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

fn write_array(array: &Array, style: &Style, out: &mut Vec<u8>) {
    let elements = array.iter().map(|element| Ok((!element.is_null()).then_some(element)));
    let Ok(()) = array::text::write(array.shape(), elements, out, |element, out| {
        element.write_text(style, out);
        Ok::<(), Infallible>(())
    });
}

fn write_record(fields: &[Value], style: &Style, out: &mut Vec<u8>) {
    out.push(b'(');
    for (index, field) in fields.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        if !field.is_null() {
            let start = out.len();
            field.write_text(style, out);
            if needs_quotes(&out[start..], b"()") {
                quote(start, |byte| byte, out);
            }
        }
    }
    out.push(b')');
}

/// Quotes the array element that `out` has from `start` on, if it could be misread otherwise.
pub(crate) fn quote_element(start: usize, out: &mut Vec<u8>) {
    if out[start..].eq_ignore_ascii_case(b"null") || needs_quotes(&out[start..], b"{}") {
        quote(start, |_| b'\\', out);
    }
}

fn needs_quotes(item: &[u8], brackets: &[u8]) -> bool {
    let special = |byte| b"\"\\, \t\n\r\x0b\x0c".contains(byte) || brackets.contains(byte);
    item.is_empty() || item.iter().any(special)
}

fn quote(start: usize, escape: fn(u8) -> u8, out: &mut Vec<u8>) {
    let end = out.len();
    out.push(b'"');
    for at in start..end {
        let byte = out[at];
        if matches!(byte, b'"' | b'\\') {
            out.push(escape(byte));
        }
        out.push(byte);
    }
    out.push(b'"');
    out.drain(start..end);
}
