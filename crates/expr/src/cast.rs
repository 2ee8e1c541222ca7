//! Which types convert to which, and how.

use wakeline_types::{Error, Oid, Result, SqlState, Timestamp};
use wakeline_value::array::Array;
use wakeline_value::calendar::{self, DAY_MICROS};
use wakeline_value::{
    Category, Interval, Network, Numeric, Style, Type, Typmod, Value, char_byte, json,
};

use crate::functions::{self, narrow_float};
use crate::{Expr, ExprKind};

/// The context of a cast. Each context allows every cast that the earlier ones allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coercion {
    /// A cast to the parameter type of an operator or a function.
    Implicit,
    /// A cast to the type of a column, on assignment.
    Assignment,
    Explicit,
}

pub fn can_cast(from: Type, to: Type, coercion: Coercion) -> bool {
    use Type::*;
    if let Some((from, to)) = from.as_array().element().zip(to.element()) {
        return can_cast(from, to, coercion);
    }
    let widening = |types: &[Type]| {
        let place = |ty| types.iter().position(|each| *each == ty);
        let (from, to) = place(from).zip(place(to))?;
        Some(if from < to { Coercion::Implicit } else { Coercion::Assignment })
    };
    let needed = match (from, to) {
        _ if from == to => Coercion::Implicit,
        (Unknown, _) | (_, Any) | (Name | Char, Text) => Coercion::Implicit,
        (Text | Varchar | Bpchar, Text | Varchar | Bpchar | Name) => Coercion::Implicit,
        (Int2 | Int4 | Int8, Oid) => Coercion::Implicit,
        (Text | Varchar, Regclass) => Coercion::Implicit,
        (Int2 | Int4 | Int8 | Oid, _) if to.is_oid_alias() => Coercion::Implicit,
        (_, Oid) if from.is_oid_alias() => Coercion::Implicit,
        (_, Int4 | Int8) if from == Oid || from.is_oid_alias() => Coercion::Assignment,
        (_, Text | Varchar | Bpchar | Name) | (Text | Varchar | Bpchar, Char) => {
            Coercion::Assignment
        }
        (Timestamp | Timestamptz | Interval, Time) | (Time, Interval) => Coercion::Assignment,
        (Json, Jsonb) | (Jsonb, Json) | (Inet, Cidr) => Coercion::Assignment,
        (Cidr, Inet) => Coercion::Implicit,
        (Text | Varchar | Bpchar | Name, _) | (Xid8, Xid) => Coercion::Explicit,
        (Bool | Char, Int4) | (Int4, Bool | Char) => Coercion::Explicit,
        (Jsonb, Bool | Int2 | Int4 | Int8 | Numeric | Float4 | Float8) => Coercion::Explicit,
        _ => match widening(&[Int2, Int4, Int8, Numeric, Float4, Float8])
            .or_else(|| widening(&[Date, Timestamp, Timestamptz]))
        {
            Some(needed) => needed,
            None => return false,
        },
    };
    needed <= coercion
}

impl Expr {
    /// Converts to type `to`. A literal of unknown type is parsed now, so that an invalid literal
    /// is an error even if no row evaluates it.
    pub fn cast(self, to: Type, coercion: Coercion, style: &Style) -> Result<Expr> {
        if !can_cast(self.ty, to, coercion) {
            let message = format!("cannot cast type {} to {to}", self.ty);
            return Err(Error::new(SqlState::CANNOT_COERCE, message));
        }
        if let (ExprKind::Parameter(wanted), Type::Unknown) = (&self.kind, self.ty)
            && !matches!(to, Type::Any | Type::Unknown)
        {
            let ty = *wanted.get_or_init(|| to);
            return Expr { ty, ..self }.cast(to, coercion, style);
        }
        let kind = match (self.ty, to, self.as_constant()) {
            (Type::Unknown, Type::Any, _) => return self.cast(Type::Text, coercion, style),
            (_, Type::Any, _) => return Ok(self),
            (from, to, _) if from == to => self.kind,
            (Type::Unknown, _, Some(literal)) if !to.is_looked_up() || literal.is_null() => {
                ExprKind::Constant(convert(literal.clone(), Type::Unknown, to, style)?)
            }
            // These casts change no value, so they add no node. The planner can then still
            // recognise a column.
            (Type::Int2, Type::Int4 | Type::Int8, _)
            | (Type::Int4, Type::Int8, _)
            | (Type::Name | Type::Varchar, Type::Text, _)
            | (Type::Text, Type::Varchar, _) => self.kind,
            _ => ExprKind::Cast(Box::new(self), to),
        };
        Ok(Expr { kind, ty: to })
    }

    /// Applies a type modifier, such as a length or a precision, to the value.
    pub fn fitted(self, typmod: Typmod, coercion: Coercion) -> Expr {
        if typmod.is_none() {
            return self;
        }
        let ty = self.ty;
        let typmod = Expr::constant(i64::from(typmod.0), Type::Int4);
        let explicit = Expr::constant(coercion == Coercion::Explicit, Type::Bool);
        functions::form("fit", vec![self, typmod, explicit], ty)
    }
}

pub(crate) fn convert(value: Value, from: Type, to: Type, style: &Style) -> Result<Value> {
    let integer = |integer: i128| fit_integer(integer, to);
    match (value, to) {
        (Value::Null, _) => Ok(Value::Null),
        (value, _) if from == to => Ok(value),
        (Value::Char(text) | Value::Text(text), Type::Int4) if from == Type::Char => {
            integer((char_byte(&text) as i8).into())
        }
        (Value::Text(text), _) if from.is_vector() && to.element().is_some() => {
            convert(Array::from_vector(from, &text)?.into(), from.as_array(), to, style)
        }
        (Value::Network(network), Type::Inet) => Ok(Network { is_cidr: false, ..network }.into()),
        (Value::Network(network), Type::Cidr) => {
            Ok(Network { is_cidr: true, ..network.masked() }.into())
        }
        (Value::Network(network), Type::Text | Type::Varchar | Type::Bpchar) => {
            Value::parse(to, &network.with_prefix(), style)
        }
        (Value::Text(text) | Value::Char(text) | Value::Json(text), _) => {
            Value::parse(to, &text, style)
        }
        (Value::Padded(text), _) => Value::parse(to, text.trim_end_matches(' '), style),
        (Value::Bool(truth), Type::Int4) => integer(truth.into()),
        (Value::Bool(truth), _) => Value::parse(to, &truth.to_string(), style),
        (value, Type::Text) => Ok(value.to_text(style).into()),
        (value, _) if to.category() == Category::String => {
            Value::parse(to, &value.to_text(style), style)
        }
        (Value::Array(array), _) if let Some((from, to)) = from.element().zip(to.element()) => {
            array.map(|element| convert(element.clone(), from, to, style)).map(Value::Array)
        }
        (Value::Jsonb(text), _) => from_jsonb(&text, to, style),
        (Value::Timestamptz(at), _) => from_local(calendar::to_local(at, style)?, to, style),
        (Value::Date(local) | Value::Timestamp(local), _) => from_local(local, to, style),
        (Value::Time(micros), _) => Ok(Interval::from_micros(micros).into()),
        (Value::Interval(interval), _) => Ok(Value::Time(interval.micros.rem_euclid(DAY_MICROS))),
        (Value::Named(oid, _), _) => convert(Value::Int(oid.0.into()), Type::Oid, to, style),
        (number @ Value::Int(_), _) if to.is_oid_alias() => {
            Ok(Value::named(to, Oid(convert(number, from, Type::Oid, style)?.as_int()? as u32)))
        }
        (Value::Int(number), Type::Char) => match i8::try_from(number) {
            Ok(byte) => Ok(Value::from_char_byte(byte as u8)),
            Err(_) => Err(to.out_of_range()),
        },
        (Value::Int(number), Type::Float4) => Ok(Value::Float4(number as f32)),
        (Value::Float(float), Type::Float4) => narrow_float(float),
        (Value::Numeric(numeric), Type::Float4) => Value::parse(to, &numeric.to_string(), style),
        // Round to the six digits that a `real` guarantees.
        (Value::Float4(float), Type::Numeric) => {
            Numeric::from_float(format!("{float:.5e}").parse().unwrap_or(f64::NAN)).map(Value::from)
        }
        (Value::Float4(float), _) => convert(f64::from(float).into(), Type::Float8, to, style),
        (Value::Int(number), Type::Bool) => Ok((number != 0).into()),
        (Value::Int(number), Type::Numeric) => Ok(Numeric::from(i128::from(number)).into()),
        (Value::Int(number), Type::Float8) => Ok((number as f64).into()),
        // A cast between signed and unsigned 32-bit types keeps the bits.
        (Value::Int(number), Type::Oid | Type::Xid) if from != Type::Int8 => {
            integer((number as u32).into())
        }
        (Value::Int(number), Type::Int4) if from == Type::Oid => integer((number as i32).into()),
        (Value::Int(number), _) => integer(number.into()),
        (Value::Float(float), Type::Numeric) => Numeric::from_float(float).map(Value::from),
        (Value::Float(float), _) if float.is_nan() => Err(to.out_of_range()),
        (Value::Float(float), _) => integer(float.round_ties_even() as i128),
        (Value::Numeric(numeric), Type::Float8) => numeric.to_float().map(Value::from),
        (Value::Numeric(numeric), _) if !numeric.is_finite() => Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            format!("cannot convert {numeric} to {to}"),
        )),
        (Value::Numeric(numeric), _) => integer(numeric.to_integer().unwrap_or(i128::MAX)),
        _ => Err(Error::new(SqlState::CANNOT_COERCE, format!("cannot cast type {from} to {to}"))),
    }
}

fn from_local(local: Timestamp, to: Type, style: &Style) -> Result<Value> {
    Ok(match to {
        Type::Date => Value::Date(calendar::from_days(calendar::to_days(local))?),
        Type::Time if !calendar::is_finite(local) => Value::Null,
        Type::Time => Value::Time(local.0.rem_euclid(DAY_MICROS)),
        Type::Timestamp => Value::Timestamp(local),
        _ => calendar::from_local(local, style)?.into(),
    })
}

fn from_jsonb(text: &str, to: Type, style: &Style) -> Result<Value> {
    match (text.as_bytes().first(), to) {
        (_, Type::Json) | (Some(b't' | b'f'), Type::Bool) => Value::parse(to, text, style),
        (Some(b'n'), _) => Ok(Value::Null),
        (Some(b'-' | b'0'..=b'9'), _) if to != Type::Bool => {
            convert(Value::Numeric(text.parse()?), Type::Numeric, to, style)
        }
        _ => {
            let message = format!("cannot cast jsonb {} to type {to}", json::kind(text));
            Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message))
        }
    }
}

#[inline]
pub(crate) fn fit_integer(integer: i128, ty: Type) -> Result<Value> {
    match i64::try_from(integer) {
        Ok(integer) if ty.integer_range().contains(&integer) => Ok(Value::Int(integer)),
        _ => Err(ty.out_of_range()),
    }
}
