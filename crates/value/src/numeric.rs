//! Exact decimal numbers.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode, Signed, ToPrimitive, Zero};
use wakeline_types::{Error, Result, SqlState};

use crate::Type;
use crate::number::{is_digit_groups, split_radix, split_sign};

/// The maximum number of digits before the decimal point.
pub(crate) const WHOLE_DIGITS_MAX: i64 = 131_072;
/// The maximum number of digits after the decimal point.
const SCALE_MAX: i64 = 16_383;
/// A quotient has at least this many significant digits, and at most this scale.
pub(crate) const QUOTIENT_DIGITS_MIN: i64 = 16;
pub(crate) const QUOTIENT_SCALE_MAX: i64 = 1000;

/// A `numeric`. It keeps its display scale, so 1.0 and 1.00 are equal under
/// [`compare`](Self::compare) but differ under `==`.
#[derive(Clone, Debug)]
pub struct Numeric(Form);

#[derive(Clone, Debug)]
enum Form {
    NegativeInfinity,
    /// The decimal's scale is the number of decimals shown, and is never negative.
    Finite(Arc<BigDecimal>),
    Infinity,
    NaN,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// Halves go away from zero.
    Nearest,
    TowardZero,
    Floor,
    Ceiling,
}

impl Numeric {
    /// `unscaled` with the decimal point moved `scale` places to the left.
    pub fn scaled(unscaled: i128, scale: u8) -> Numeric {
        Numeric(Form::Finite(Arc::new(BigDecimal::new(unscaled.into(), scale.into()))))
    }

    /// Converts a float, keeping 15 significant digits, which is all that a `float8` guarantees.
    pub fn from_float(float: f64) -> Result<Numeric> {
        if !float.is_finite() {
            return Ok(Numeric::special(float));
        }
        let decimal = BigDecimal::from_str(&format!("{float:.14e}")).map_err(|_| overflow())?;
        let decimal = decimal.normalized();
        Numeric::finite(&decimal, decimal.fractional_digit_count().max(0))
    }

    pub(crate) fn finite(decimal: &BigDecimal, scale: i64) -> Result<Numeric> {
        let (unscaled, own_scale) = decimal.as_bigint_and_scale();
        // Counting digits is slow, so first estimate from the bits. Each digit takes more than
        // three bits.
        let maybe_large = unscaled.bits() as i64 / 3 + 1 - own_scale > WHOLE_DIGITS_MAX;
        if maybe_large && decimal.digits() as i64 - own_scale > WHOLE_DIGITS_MAX {
            return Err(overflow());
        }
        let decimal = decimal.with_scale_round(scale.min(SCALE_MAX), RoundingMode::HalfUp);
        Ok(Numeric(Form::Finite(Arc::new(decimal))))
    }

    /// Converts the result of arithmetic on [`stand_in`](Self::stand_in) floats, when at least one
    /// operand was not finite.
    pub(crate) fn special(outcome: f64) -> Numeric {
        match outcome {
            f64::INFINITY => Numeric(Form::Infinity),
            f64::NEG_INFINITY => Numeric(Form::NegativeInfinity),
            _ if outcome.is_nan() => Numeric(Form::NaN),
            _ => Numeric::from(0),
        }
    }

    /// A float that behaves like this number in arithmetic with an infinity or a NaN.
    pub fn stand_in(&self) -> f64 {
        match &self.0 {
            Form::NegativeInfinity => f64::NEG_INFINITY,
            Form::Finite(decimal) if decimal.is_zero() => 0.0,
            Form::Finite(decimal) if decimal.is_negative() => -1.0,
            Form::Finite(_) => 1.0,
            Form::Infinity => f64::INFINITY,
            Form::NaN => f64::NAN,
        }
    }

    pub(crate) fn decimal(&self) -> Option<&BigDecimal> {
        match &self.0 {
            Form::Finite(decimal) => Some(decimal),
            _ => None,
        }
    }

    pub fn is_finite(&self) -> bool {
        self.decimal().is_some()
    }

    /// How many decimals it is shown with.
    pub fn decimals(&self) -> i64 {
        if let Form::Finite(decimal) = &self.0 { decimal.fractional_digit_count() } else { 0 }
    }

    pub fn is_negative(&self) -> bool {
        self.stand_in() < 0.0
    }

    /// The nearest integer, or `None` if the number is not finite or does not fit.
    pub fn to_integer(&self) -> Option<i128> {
        self.decimal()?.with_scale_round(0, RoundingMode::HalfUp).to_i128()
    }

    pub fn to_float(&self) -> Result<f64> {
        crate::float::parse_float(Type::Float8, &self.to_string())
    }

    /// Compares in SQL's order, in which NaN equals itself and is greater than every other value.
    pub fn compare(&self, other: &Numeric) -> Ordering {
        match self.decimal().zip(other.decimal()) {
            Some((a, b)) => a.cmp(b),
            None => self.stand_in().total_cmp(&other.stand_in()),
        }
    }

    pub fn negate(&self) -> Numeric {
        match self.decimal() {
            Some(decimal) => Numeric(Form::Finite(Arc::new(-decimal))),
            None => Numeric::special(-self.stand_in()),
        }
    }

    pub fn add(&self, other: &Numeric) -> Result<Numeric> {
        match self.decimal().zip(other.decimal()) {
            Some((a, b)) => Numeric::finite(&(a + b), scale(a).max(scale(b))),
            None => Ok(Numeric::special(self.stand_in() + other.stand_in())),
        }
    }

    pub fn subtract(&self, other: &Numeric) -> Result<Numeric> {
        self.add(&other.negate())
    }

    pub fn multiply(&self, other: &Numeric) -> Result<Numeric> {
        match self.decimal().zip(other.decimal()) {
            Some((a, b)) => Numeric::finite(&(a * b), scale(a) + scale(b)),
            None => Ok(Numeric::special(self.stand_in() * other.stand_in())),
        }
    }

    pub fn divide(&self, divisor: &Numeric) -> Result<Numeric> {
        self.check_divisor(divisor)?;
        let Some((a, b)) = self.decimal().zip(divisor.decimal()) else {
            return Ok(Numeric::special(self.stand_in() / divisor.stand_in()));
        };
        let shown = quotient_scale(a, b);
        // Compute one extra decimal, truncated, which decides the rounding.
        let (dividend, _) = a.with_scale(shown + 1 + scale(b)).into_bigint_and_scale();
        let quotient = dividend / b.as_bigint_and_scale().0.as_ref();
        Numeric::finite(&BigDecimal::new(quotient, shown + 1), shown)
    }

    pub fn remainder(&self, divisor: &Numeric) -> Result<Numeric> {
        self.check_divisor(divisor)?;
        match (&self.0, &divisor.0) {
            (Form::Finite(a), Form::Finite(b)) => {
                Numeric::finite(&(a.as_ref() % b.as_ref()), scale(a).max(scale(b)))
            }
            (Form::Finite(_), Form::Infinity | Form::NegativeInfinity) => Ok(self.clone()),
            _ => Ok(Numeric(Form::NaN)),
        }
    }

    fn check_divisor(&self, divisor: &Numeric) -> Result<()> {
        if divisor.stand_in() == 0.0 && !matches!(self.0, Form::NaN) {
            return Err(Error::new(SqlState::DIVISION_BY_ZERO, "division by zero"));
        }
        Ok(())
    }

    /// Keeps `decimals` places; a negative count rounds to tens, hundreds and so on.
    pub fn round(&self, decimals: i64, rounding: Rounding) -> Result<Numeric> {
        let Some(decimal) = self.decimal() else { return Ok(self.clone()) };
        let mode = match rounding {
            Rounding::Nearest => RoundingMode::HalfUp,
            Rounding::TowardZero => RoundingMode::Down,
            Rounding::Floor => RoundingMode::Floor,
            Rounding::Ceiling => RoundingMode::Ceiling,
        };
        let decimals = decimals.clamp(-WHOLE_DIGITS_MAX - 1, SCALE_MAX);
        Numeric::finite(&decimal.with_scale_round(decimals, mode), decimals.max(0))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let bits = self.decimal().map_or(0, |decimal| decimal.as_bigint_and_scale().0.bits());
        size_of::<BigDecimal>() + bits as usize / 8
    }
}

pub(crate) fn scale(decimal: &BigDecimal) -> i64 {
    decimal.fractional_digit_count()
}

/// How many decimals a quotient shows. Clients see this, so it follows PostgreSQL, which
/// estimates the quotient's size from the leading groups of four digits.
fn quotient_scale(dividend: &BigDecimal, divisor: &BigDecimal) -> i64 {
    let leading_group = |decimal: &BigDecimal| {
        if decimal.is_zero() {
            return (0, BigInt::zero());
        }
        let place = (decimal.digits() as i64 - 1 - scale(decimal)).div_euclid(4);
        (place, decimal.abs().with_scale(-4 * place).into_bigint_and_scale().0)
    };
    let (dividend_place, dividend_group) = leading_group(dividend);
    let (divisor_place, divisor_group) = leading_group(divisor);
    let place = dividend_place - divisor_place - i64::from(dividend_group <= divisor_group);
    let wanted = (QUOTIENT_DIGITS_MIN - 4 * place).max(scale(dividend)).max(scale(divisor));
    wanted.min(QUOTIENT_SCALE_MAX)
}

pub(crate) fn overflow() -> Error {
    Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "value overflows numeric format")
}

impl From<i128> for Numeric {
    fn from(integer: i128) -> Numeric {
        Numeric::scaled(integer, 0)
    }
}

impl PartialEq for Numeric {
    fn eq(&self, other: &Numeric) -> bool {
        self.compare(other).is_eq() && self.decimal().map(scale) == other.decimal().map(scale)
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::NegativeInfinity => f.write_str("-Infinity"),
            Form::Finite(decimal) => decimal.write_plain_string(f),
            Form::Infinity => f.write_str("Infinity"),
            Form::NaN => f.write_str("NaN"),
        }
    }
}

impl FromStr for Numeric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Numeric> {
        if let Some(plain) = parse_short(text) {
            return Ok(plain);
        }
        let invalid = || Type::Numeric.invalid_input(text);
        let (negative, unsigned) = split_sign(text.trim_ascii());
        let is = |word: &str| unsigned.eq_ignore_ascii_case(word);
        let magnitude = if text.trim_ascii().eq_ignore_ascii_case("nan") {
            Numeric(Form::NaN)
        } else if is("infinity") || is("inf") {
            Numeric(Form::Infinity)
        } else {
            let (radix, digits, scale) = split_digits(unsigned).ok_or_else(invalid)?;
            let digits = digits.trim_start_matches('0');
            let too_long = digits.len() as i64 - scale > WHOLE_DIGITS_MAX && !digits.is_empty();
            if too_long || scale > SCALE_MAX {
                return Err(overflow());
            }
            let decimal = match BigInt::parse_bytes(digits.as_bytes(), radix) {
                Some(unscaled) => BigDecimal::new(unscaled, scale),
                None => BigDecimal::zero(),
            };
            Numeric::finite(&decimal, scale.max(0))?
        };
        Ok(if negative { magnitude.negate() } else { magnitude })
    }
}

/// Reads a number such as `-12.50`, which is how nearly every stored one is written, if it has few digits.
fn parse_short(text: &str) -> Option<Numeric> {
    let (negative, unsigned) = split_sign(text);
    let (mut unscaled, mut decimals) = (0_i64, None);
    for (place, byte) in unsigned.bytes().enumerate() {
        match byte {
            b'0'..=b'9' => {
                unscaled = unscaled.checked_mul(10)?.checked_add((byte - b'0').into())?
            }
            b'.' if place > 0 && decimals.is_none() => {
                decimals = Some(u8::try_from(unsigned.len() - place - 1).ok()?)
            }
            _ => return None,
        }
    }
    let unscaled = if negative { -unscaled } else { unscaled };
    (!unsigned.is_empty()).then(|| Numeric::scaled(unscaled.into(), decimals.unwrap_or(0)))
}

/// The radix, the bare digits and the scale of an unsigned number.
fn split_digits(text: &str) -> Option<(u32, String, i64)> {
    let (radix, text) = split_radix(text);
    if radix != 10 {
        return is_digit_groups(text, radix).then(|| (radix, text.replace('_', ""), 0));
    }
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let (negative, exponent) = split_sign(exponent);
    let valid = [whole, fraction].iter().all(|part| part.is_empty() || is_digit_groups(part, 10))
        && whole.len() + fraction.len() > 0
        && is_digit_groups(exponent, 10);
    let exponent = i64::from(exponent.replace('_', "").parse().unwrap_or(i32::MAX));
    let fraction = fraction.replace('_', "");
    let scale = fraction.len() as i64 + if negative { exponent } else { -exponent };
    valid.then(|| (10, whole.replace('_', "") + &fraction, scale))
}
