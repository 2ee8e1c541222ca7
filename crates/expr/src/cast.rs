//! Which types convert to which, and how.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Numeric, Style, Type, Value};

use crate::{Expr, ExprKind};

/// How clearly a conversion was asked for. Each allows all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coercion {
    /// To fit an operator or a function.
    Implicit,
    /// To fit a column.
    Assignment,
    Explicit,
}

pub fn can_cast(from: Type, to: Type, coercion: Coercion) -> bool {
    use Type::*;
    let width = |ty| [Int2, Int4, Int8, Numeric, Float8].iter().position(|each| *each == ty);
    let needed = match (from, to) {
        _ if from == to => Coercion::Implicit,
        (Unknown, _) | (_, Any) | (Text, Name) | (Name, Text) => Coercion::Implicit,
        (Int2 | Int4 | Int8, Oid) => Coercion::Implicit,
        (Oid, Int4 | Int8) | (_, Text | Name) => Coercion::Assignment,
        (Text | Name, _) | (Bool, Int4) | (Int4, Bool) | (Xid8, Xid) => Coercion::Explicit,
        _ => match width(from).zip(width(to)) {
            Some((from, to)) if from < to => Coercion::Implicit,
            Some(_) => Coercion::Assignment,
            None => return false,
        },
    };
    needed <= coercion
}

impl Expr {
    /// Converts to type `to`. A literal of unknown type is read now, so that a bad one is an error
    /// even if no row needs it.
    pub fn cast(self, to: Type, coercion: Coercion, style: &Style) -> Result<Expr> {
        if !can_cast(self.ty, to, coercion) {
            let message = format!("cannot cast type {} to {to}", self.ty);
            return Err(Error::new(SqlState::CANNOT_COERCE, message));
        }
        let kind = match (self.ty, to, self.as_constant()) {
            (Type::Unknown, Type::Any, _) => return self.cast(Type::Text, coercion, style),
            (_, Type::Any, _) => return Ok(self),
            (from, to, _) if from == to => self.kind,
            (Type::Unknown, _, Some(literal)) => {
                ExprKind::Constant(convert(literal.clone(), Type::Unknown, to, style)?)
            }
            // These change no value, so a column stays a column that the planner can recognise.
            (Type::Int2, Type::Int4 | Type::Int8, _)
            | (Type::Int4, Type::Int8, _)
            | (Type::Name, Type::Text, _) => self.kind,
            _ => ExprKind::Cast(Box::new(self), to),
        };
        Ok(Expr { kind, ty: to })
    }
}

pub(crate) fn convert(value: Value, from: Type, to: Type, style: &Style) -> Result<Value> {
    let integer = |integer: i128| fit_integer(integer, to);
    match (value, to) {
        (Value::Null, _) => Ok(Value::Null),
        (Value::Text(text), _) => Value::parse(to, &text, style),
        (Value::Bool(truth), Type::Int4) => integer(truth.into()),
        (Value::Bool(truth), _) => Ok(truth.to_string().into()),
        (value, Type::Text) => Ok(value.to_text(style).into()),
        (value, _) if to.category() == Category::String => {
            Value::parse(to, &value.to_text(style), style)
        }
        (Value::Int(number), Type::Bool) => Ok((number != 0).into()),
        (Value::Int(number), Type::Numeric) => Ok(Numeric::from(i128::from(number)).into()),
        (Value::Int(number), Type::Float8) => Ok((number as f64).into()),
        // Between 32-bit types of different sign, the bits are kept.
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

#[inline]
pub(crate) fn fit_integer(integer: i128, ty: Type) -> Result<Value> {
    match i64::try_from(integer) {
        Ok(integer) if ty.integer_range().contains(&integer) => Ok(Value::Int(integer)),
        _ => Err(ty.out_of_range()),
    }
}
