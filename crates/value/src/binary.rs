//! The binary forms of the wire protocol.

use wakeline_types::{Error, Lsn, Oid, Result, SqlState, Timestamp};

use crate::array::{Array, Dimension, Shape, check_dimension_count};
use crate::calendar::{self, DAY_MICROS};
use crate::{Interval, Network, Numeric, Rounding, Style, Type, Value};

pub(crate) const JSONB_VERSION: u8 = 1;

/// The length that marks a null element of an array or a record.
pub(crate) const NULL_LENGTH: i32 = -1;

/// The signs of a `numeric`.
const POSITIVE: u16 = 0;
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const NEGATIVE_INFINITY: u16 = 0xf000;

impl Value {
    /// Appends the binary form of a value of type `ty`. Null has none, and appends nothing.
    pub fn write_binary(&self, ty: Type, out: &mut Vec<u8>) {
        match self {
            Value::Null | Value::Void => {}
            Value::Bool(truth) => out.push(u8::from(*truth)),
            Value::Int(integer) => {
                let width = usize::try_from(ty.length()).map_or(8, |width| width.min(8));
                out.extend(&integer.to_be_bytes()[8 - width..]);
            }
            Value::Named(oid, _) => out.extend(oid.0.to_be_bytes()),
            Value::Float4(float) => out.extend(float.to_be_bytes()),
            Value::Float(float) => out.extend(float.to_be_bytes()),
            Value::Numeric(numeric) => write_numeric(&numeric.to_string(), out),
            Value::Char(text) | Value::Text(text) if ty == Type::Char => {
                out.push(crate::value::char_byte(text));
            }
            Value::Text(text) if ty.is_vector() => crate::vector::write_binary(ty, text, out),
            Value::Network(network) => network.write_binary(out),
            Value::Label(_, label) => out.extend(label.as_bytes()),
            Value::Text(text) | Value::Padded(text) | Value::Char(text) | Value::Json(text) => {
                out.extend(text.as_bytes());
            }
            Value::Jsonb(text) => out.extend([JSONB_VERSION].iter().chain(text.as_bytes())),
            Value::Bytea(bytes) => out.extend_from_slice(bytes),
            Value::Uuid(bytes) => out.extend(bytes),
            Value::Date(at) => out.extend(calendar::to_days(*at).to_be_bytes()),
            Value::Time(micros) => out.extend(micros.to_be_bytes()),
            Value::Timestamp(at) | Value::Timestamptz(at) => out.extend(at.0.to_be_bytes()),
            Value::Interval(interval) => {
                out.extend(interval.micros.to_be_bytes());
                out.extend(interval.days.to_be_bytes());
                out.extend(interval.months.to_be_bytes());
            }
            Value::Lsn(lsn) => out.extend(lsn.0.to_be_bytes()),
            Value::Array(items) => {
                let element = ty.element().unwrap_or(Type::Text);
                write_array_header(element, items.shape(), items.iter().any(Value::is_null), out);
                for item in items.iter() {
                    write_member(item, element, out);
                }
            }
            // A record does not know the types of its fields, so each field is sent as `text`.
            Value::Record(_) | Value::NamedRecord(_) => {
                let fields = self.fields().unwrap_or_default();
                out.extend((fields.len() as u32).to_be_bytes());
                for field in fields {
                    out.extend(Type::Text.oid().0.to_be_bytes());
                    let text = (!field.is_null()).then(|| field.to_text(&Style::default()));
                    write_member(&text.into(), Type::Text, out);
                }
            }
        }
    }

    /// Reads the binary form of a value of type `ty`.
    pub fn parse_binary(ty: Type, bytes: &[u8]) -> Result<Value> {
        let mut input = Input(bytes);
        let value = input.value(ty)?;
        if input.0.is_empty() { Ok(value) } else { Err(malformed(ty)) }
    }
}

fn write_member(value: &Value, ty: Type, out: &mut Vec<u8>) {
    let start = out.len() + 4;
    out.extend(NULL_LENGTH.to_be_bytes());
    if !value.is_null() {
        value.write_binary(ty, out);
        let length = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
}

/// Appends the header of an array's binary form.
pub(crate) fn write_array_header(element: Type, shape: &Shape, has_null: bool, out: &mut Vec<u8>) {
    let header = [shape.dimensions().len() as u32, has_null.into(), element.oid().0];
    out.extend(header.iter().flat_map(|word| word.to_be_bytes()));
    for dimension in shape.dimensions() {
        out.extend((dimension.length() as i32).to_be_bytes());
        out.extend((dimension.lower() as i32).to_be_bytes());
    }
}

/// Appends the binary form of a `numeric`, given its text form. The header holds the number of
/// base-10000 digits, the weight of the first digit, the sign and the scale. The digits follow.
pub(crate) fn write_numeric(text: &str, out: &mut Vec<u8>) {
    let (sign, digits) = match text {
        "NaN" => (NAN, ""),
        "Infinity" => (INFINITY, ""),
        "-Infinity" => (NEGATIVE_INFINITY, ""),
        text => text.strip_prefix('-').map_or((POSITIVE, text), |rest| (NEGATIVE, rest)),
    };
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let number =
        |digits: &[u8]| digits.iter().fold(0, |sum, each| sum * 10 + u16::from(each & 0xf));
    let padded = |digits: &[u8]| number(digits) * 10u16.pow(4 - digits.len() as u32);
    let groups = (whole.as_bytes().rchunks(4).rev().map(number))
        .chain(fraction.as_bytes().chunks(4).map(padded));
    let leading = groups.clone().take_while(|group| *group == 0).count();
    let significant = groups.clone().rev().skip_while(|group| *group == 0).count();
    let count = significant.saturating_sub(leading);
    let weight = if count == 0 { 0 } else { whole.len().div_ceil(4) as i32 - 1 - leading as i32 };
    let header = [count as u16, weight as u16, sign, fraction.len() as u16];
    out.extend(
        header.into_iter().chain(groups.skip(leading).take(count)).flat_map(u16::to_be_bytes),
    );
}

fn malformed(ty: Type) -> Error {
    let message = format!("incorrect binary data format for type {ty}");
    Error::new(SqlState::INVALID_BINARY_REPRESENTATION, message)
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let short = || Error::new(SqlState::PROTOCOL_VIOLATION, "a binary value ends too soon");
        self.0.split_off(..count).ok_or_else(short)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    fn word(&mut self) -> Result<u16> {
        self.bytes().map(u16::from_be_bytes)
    }

    fn int4(&mut self) -> Result<i32> {
        self.bytes().map(i32::from_be_bytes)
    }

    fn int8(&mut self) -> Result<i64> {
        self.bytes().map(i64::from_be_bytes)
    }

    fn timestamp(&mut self) -> Result<Timestamp> {
        match Timestamp(self.int8()?) {
            at @ (calendar::INFINITY | calendar::NEGATIVE_INFINITY) => Ok(at),
            at => calendar::timestamp(at.0.into()),
        }
    }

    fn text(&mut self, ty: Type) -> Result<Value> {
        let text = str::from_utf8(std::mem::take(&mut self.0)).ok();
        let text = text.filter(|text| !text.contains('\0')).ok_or_else(|| {
            let message = "invalid byte sequence for encoding \"UTF8\"";
            Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
        })?;
        Value::parse(ty, text, &Style::default())
    }

    fn value(&mut self, ty: Type) -> Result<Value> {
        use Type::*;
        Ok(match ty {
            Bool => (self.bytes()? != [0]).into(),
            Int2 => Value::Int((self.word()? as i16).into()),
            Int4 => Value::Int(self.int4()?.into()),
            Int8 | Xid8 => Value::Int(self.int8()?),
            Oid | Xid => Value::Int((self.int4()? as u32).into()),
            _ if ty.is_oid_alias() => Value::named(ty, self::Oid(self.int4()? as u32)),
            Float4 => Value::Float4(f32::from_be_bytes(self.bytes()?)),
            Float8 => Value::Float(f64::from_be_bytes(self.bytes()?)),
            Numeric => self.numeric()?.into(),
            Char => Value::from_char_byte(u8::from_be_bytes(self.bytes()?)),
            Jsonb if self.bytes()? != [JSONB_VERSION] => return Err(malformed(ty)),
            Text | Varchar | Bpchar | Name | Unknown | Json | Jsonb | Enum(_) => self.text(ty)?,
            Inet | Cidr => {
                let network = Network::from_binary(ty, std::mem::take(&mut self.0));
                network.ok_or_else(|| malformed(ty))?.into()
            }
            Bytea => Value::Bytea(std::mem::take(&mut self.0).into()),
            Uuid => Value::Uuid(self.bytes()?),
            Date => Value::Date(calendar::from_days(self.int4()?)?),
            Time => match self.int8()? {
                micros @ 0..=DAY_MICROS => Value::Time(micros),
                _ => return Err(ty.out_of_range()),
            },
            Timestamp => Value::Timestamp(self.timestamp()?),
            Timestamptz => Value::Timestamptz(self.timestamp()?),
            Interval => {
                let micros = self.int8()?;
                let days = self.int4()?;
                let months = self.int4()?;
                self::Interval { months, days, micros }.into()
            }
            PgLsn => Lsn(self.int8()? as u64).into(),
            Void => Value::Void,
            _ => match ty.element() {
                Some(element) => self.array(ty, element)?.into(),
                None => return Err(Error::unsupported(format_args!("binary input of type {ty}"))),
            },
        })
    }

    fn numeric(&mut self) -> Result<Numeric> {
        let count = self.word()?;
        let weight = self.word()?;
        let sign = self.word()?;
        let scale = self.word()?;
        let mut text = String::from(match sign {
            POSITIVE => "0",
            NEGATIVE => "-0",
            NAN => return "NaN".parse(),
            INFINITY => return "Infinity".parse(),
            NEGATIVE_INFINITY => return "-Infinity".parse(),
            _ => return Err(malformed(Type::Numeric)),
        });
        for _ in 0..count {
            match self.word()? {
                group @ ..10_000 => text += &format!("{group:04}"),
                _ => return Err(malformed(Type::Numeric)),
            }
        }
        let exponent = 4 * (i64::from(weight as i16) + 1 - i64::from(count));
        format!("{text}e{exponent}").parse::<Numeric>()?.round(scale.into(), Rounding::TowardZero)
    }

    fn array(&mut self, ty: Type, element: Type) -> Result<Array> {
        let dimension_count = usize::try_from(self.int4()?).map_err(|_| malformed(ty))?;
        check_dimension_count(dimension_count)?;
        // This flag says whether any element is null. It is validated but not used, because each
        // element's length also shows that.
        if !matches!(self.int4()?, 0 | 1) {
            return Err(malformed(ty));
        }
        let oid = self.int4()? as u32;
        if Oid(oid) != element.oid() {
            let message = format!("binary array has elements of type {oid}, not of {element}");
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
        }
        let mut dimensions = Vec::with_capacity(dimension_count);
        for _ in 0..dimension_count {
            let length = self.int4()?;
            dimensions.push(Dimension::new(self.int4()?.into(), length)?);
        }
        let shape = Shape::new(&dimensions)?;
        let elements = (0..shape.element_count()).map(|_| match self.int4()? {
            NULL_LENGTH => Ok(Value::Null),
            length => {
                let bytes = usize::try_from(length).ok().and_then(|end| self.0.split_off(..end));
                Value::parse_binary(element, bytes.ok_or_else(|| malformed(ty))?)
            }
        });
        Array::new(shape, elements)
    }
}
