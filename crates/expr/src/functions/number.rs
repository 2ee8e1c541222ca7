//! Arithmetic.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Numeric, Rounding, Type, Value};

use super::{Call, Section, division_by_zero, ok};
use crate::cast::fit_integer;

/// The signatures of one operation for each of the three integer types.
macro_rules! for_integers {
    ($name:literal, 1) => {
        concat!($name, "(int2) -> int2;", $name, "(int4) -> int4;", $name, "(int8) -> int8")
    };
    ($name:literal, 2) => {
        concat!(
            concat!($name, "(int2, int2) -> int2;"),
            concat!($name, "(int4, int4) -> int4;"),
            concat!($name, "(int8, int8) -> int8"),
        )
    };
}

/// The signatures of an operator for the floating-point types. An operation on a `real` and any
/// other number is computed in `double precision`.
macro_rules! for_floats {
    ($name:literal) => {
        concat!(
            concat!($name, "(float4, float4) -> float4;", $name, "(float8, float8) -> float8;"),
            concat!($name, "(float4, float8) -> float8;", $name, "(float8, float4) -> float8"),
        )
    };
}

#[rustfmt::skip]
pub(super) const INTEGERS: Section = &[
    (for_integers!("+", 2), |v, call| integer(v, call, |a, b| Some(a + b))),
    (for_integers!("-", 2), |v, call| integer(v, call, |a, b| Some(a - b))),
    (for_integers!("*", 2), |v, call| integer(v, call, |a, b| Some(a * b))),
    (for_integers!("/", 2), |v, call| integer(v, call, i128::checked_div)),
    (for_integers!("%", 2), |v, call| integer(v, call, i128::checked_rem)),
    (for_integers!("mod", 2), |v, call| integer(v, call, i128::checked_rem)),
    (for_integers!("&", 2), |v, call| integer(v, call, |a, b| Some(a & b))),
    (for_integers!("|", 2), |v, call| integer(v, call, |a, b| Some(a | b))),
    (for_integers!("#", 2), |v, call| integer(v, call, |a, b| Some(a ^ b))),
    (for_integers!("~", 1), |v, _| ok(!v[0].as_int()?)),
    (for_integers!("+", 1), |v, _| Ok(v[0].clone())),
    (for_integers!("-", 1), |v, call| fit_integer(-wide(&v[0])?, call.signature.result)),
    (for_integers!("abs", 1), |v, call| fit_integer(wide(&v[0])?.abs(), call.signature.result)),
    ("<<(int2, int4) -> int2; <<(int4, int4) -> int4; <<(int8, int4) -> int8",
     |v, call| shift(v, call, |bits, count| bits << count)),
    (">>(int2, int4) -> int2; >>(int4, int4) -> int4; >>(int8, int4) -> int8",
     |v, call| shift(v, call, |bits, count| bits >> count)),
    ("to_hex(int4) -> text", |v, _| ok(format!("{:x}", v[0].as_int()? as i32))),
    ("to_hex(int8) -> text", |v, _| ok(format!("{:x}", v[0].as_int()?))),
];

#[rustfmt::skip]
pub(super) const NUMERICS: Section = &[
    ("+(numeric, numeric) -> numeric", |v, _| numeric(v, Numeric::add)),
    ("-(numeric, numeric) -> numeric", |v, _| numeric(v, Numeric::subtract)),
    ("*(numeric, numeric) -> numeric", |v, _| numeric(v, Numeric::multiply)),
    ("/(numeric, numeric) -> numeric", |v, _| numeric(v, Numeric::divide)),
    ("%(numeric, numeric) -> numeric; mod(numeric, numeric) -> numeric",
     |v, _| numeric(v, Numeric::remainder)),
    ("+(numeric) -> numeric", |v, _| Ok(v[0].clone())),
    ("-(numeric) -> numeric", |v, _| ok(v[0].as_numeric()?.negate())),
    ("abs(numeric) -> numeric", |v, _| match v[0].as_numeric()? {
        negative if negative.is_negative() => ok(negative.negate()),
        _ => Ok(v[0].clone()),
    }),
    ("round(numeric) -> numeric; round(numeric, int4) -> numeric",
     |v, _| round(v, Rounding::Nearest)),
    ("trunc(numeric) -> numeric; trunc(numeric, int4) -> numeric",
     |v, _| round(v, Rounding::TowardZero)),
    ("floor(numeric) -> numeric", |v, _| round(v, Rounding::Floor)),
    ("ceil(numeric) -> numeric; ceiling(numeric) -> numeric", |v, _| round(v, Rounding::Ceiling)),
    ("sign(numeric) -> numeric", |v, _| {
        ok(Numeric::from_float(v[0].as_numeric()?.stand_in().clamp(-1.0, 1.0))?)
    }),
    ("div(numeric, numeric) -> numeric", |v, _| numeric(v, |a, b| {
        a.subtract(&a.remainder(b)?)?.divide(b)?.round(0, Rounding::TowardZero)
    })),
    ("^(numeric, numeric) -> numeric; power(numeric, numeric) -> numeric;
      pow(numeric, numeric) -> numeric", |v, _| numeric(v, Numeric::power)),
    ("sqrt(numeric) -> numeric", |v, _| ok(v[0].as_numeric()?.sqrt()?)),
    ("exp(numeric) -> numeric", |v, _| ok(v[0].as_numeric()?.exp()?)),
    ("ln(numeric) -> numeric", |v, _| ok(v[0].as_numeric()?.ln()?)),
    ("log(numeric) -> numeric; log10(numeric) -> numeric",
     |v, _| ok(v[0].as_numeric()?.log(&10.into())?)),
    ("log(numeric, numeric) -> numeric", |v, _| numeric(v, |base, number| number.log(base))),
];

#[rustfmt::skip]
pub(super) const FLOATS: Section = &[
    (for_floats!("+"), |v, call| float(v, call, |a, b| Ok(a + b))),
    (for_floats!("-"), |v, call| float(v, call, |a, b| Ok(a - b))),
    (for_floats!("*"), |v, call| float(v, call, |a, b| no_underflow(a * b, [a, b]))),
    (for_floats!("/"), |v, call| float(v, call, |a, b| match b == 0.0 && !a.is_nan() {
        true => Err(division_by_zero()),
        false => no_underflow(a / b, [a, b]),
    })),
    ("^(float8, float8) -> float8; power(float8, float8) -> float8; pow(float8, float8) -> float8",
     |v, call| float(v, call, power)),
    ("exp(float8) -> float8", |v, _| {
        let exponent = v[0].as_float()?;
        checked_float(no_underflow(exponent.exp(), [exponent; 2])?, [exponent; 2])
    }),
    ("ln(float8) -> float8", |v, _| logarithm(&v[0], f64::ln)),
    ("log(float8) -> float8; log10(float8) -> float8", |v, _| logarithm(&v[0], f64::log10)),
    ("pi() -> float8", |_, _| ok(std::f64::consts::PI)),
    ("sign(float8) -> float8",
     |v, _| ok(v[0].as_float()?.partial_cmp(&0.0).map_or(0.0, |order| f64::from(order as i8)))),
    ("-(float4) -> float4", |v, _| narrow_float(-widened(&v[0])?)),
    ("abs(float4) -> float4", |v, _| narrow_float(widened(&v[0])?.abs())),
    ("sqrt(float8) -> float8", |v, _| match v[0].as_float()? {
        ..0.0 => Err(no_real_power("cannot take square root of a negative number")),
        square => ok(square.sqrt()),
    }),
    ("+(float8) -> float8", |v, _| Ok(v[0].clone())),
    ("-(float8) -> float8", |v, _| ok(-v[0].as_float()?)),
    ("abs(float8) -> float8", |v, _| ok(v[0].as_float()?.abs())),
    ("round(float8) -> float8", |v, _| ok(v[0].as_float()?.round_ties_even())),
    ("trunc(float8) -> float8", |v, _| ok(v[0].as_float()?.trunc())),
    ("floor(float8) -> float8", |v, _| ok(v[0].as_float()?.floor())),
    ("ceil(float8) -> float8; ceiling(float8) -> float8", |v, _| ok(v[0].as_float()?.ceil())),
];

#[inline]
fn wide(value: &Value) -> Result<i128> {
    value.as_int().map(i128::from)
}

/// Applies an integer `operation`, which returns `None` for a division by zero. It works in 128
/// bits, so 64-bit operands cannot overflow it.
#[inline]
fn integer(v: &[Value], call: &Call, operation: fn(i128, i128) -> Option<i128>) -> Result<Value> {
    let result = operation(wide(&v[0])?, wide(&v[1])?).ok_or_else(division_by_zero)?;
    fit_integer(result, call.signature.result)
}

/// Applies a bit shift. Both the shift count and the result wrap around.
fn shift(v: &[Value], call: &Call, operation: fn(i64, i64) -> i64) -> Result<Value> {
    let bits = v[0].as_int()?;
    let count = v[1].as_int()?;
    ok(match call.signature.result {
        Type::Int2 => i64::from(operation(bits, count & 31) as i16),
        Type::Int4 => i64::from(operation(bits, count & 31) as i32),
        _ => operation(bits, count & 63),
    })
}

fn numeric(v: &[Value], operation: fn(&Numeric, &Numeric) -> Result<Numeric>) -> Result<Value> {
    ok(operation(v[0].as_numeric()?, v[1].as_numeric()?)?)
}

fn round(v: &[Value], rounding: Rounding) -> Result<Value> {
    ok(v[0].as_numeric()?.round(v.get(1).map_or(Ok(0), Value::as_int)?, rounding)?)
}

fn widened(value: &Value) -> Result<f64> {
    match value {
        Value::Float4(float) => Ok((*float).into()),
        _ => value.as_float(),
    }
}

fn float(v: &[Value], call: &Call, operation: fn(f64, f64) -> Result<f64>) -> Result<Value> {
    let (a, b) = (widened(&v[0])?, widened(&v[1])?);
    match call.signature.result {
        Type::Float4 => narrow_float(operation(a, b)?),
        _ => checked_float(operation(a, b)?, [a, b]),
    }
}

fn logarithm(value: &Value, operation: fn(f64) -> f64) -> Result<Value> {
    match value.as_float()? {
        ..=0.0 => {
            let message = "only a positive number has a logarithm";
            Err(Error::new(SqlState::INVALID_ARGUMENT_FOR_LOGARITHM, message))
        }
        positive => ok(operation(positive)),
    }
}

/// Fails with an overflow if finite operands gave an infinite result.
pub(crate) fn checked_float(result: f64, operands: [f64; 2]) -> Result<Value> {
    if result.is_infinite() && operands.iter().all(|operand| operand.is_finite()) {
        return Err(Error::new(
            SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
            "value out of range: overflow",
        ));
    }
    ok(result)
}

/// Rounds to the nearest `real`. Fails if that overflows to infinity or underflows to zero.
pub(crate) fn narrow_float(float: f64) -> Result<Value> {
    let narrow = float as f32;
    checked_float(no_underflow(narrow.into(), [float; 2])?, [float; 2])?;
    Ok(Value::Float4(narrow))
}

fn no_underflow(result: f64, operands: [f64; 2]) -> Result<f64> {
    if result == 0.0 && operands.iter().all(|operand| operand.is_finite() && *operand != 0.0) {
        return Err(Error::new(
            SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
            "value out of range: underflow",
        ));
    }
    Ok(result)
}

fn power(base: f64, exponent: f64) -> Result<f64> {
    if base == 0.0 && exponent < 0.0 {
        return Err(no_real_power("zero raised to a negative power is undefined"));
    }
    if base < 0.0 && exponent.is_finite() && exponent.fract() != 0.0 {
        return Err(no_real_power("a negative number has no real fractional power"));
    }
    no_underflow(base.powf(exponent), [base, exponent])
}

fn no_real_power(message: &str) -> Error {
    Error::new(SqlState::INVALID_ARGUMENT_FOR_POWER_FUNCTION, message)
}
