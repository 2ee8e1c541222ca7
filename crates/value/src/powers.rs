//! Roots, powers and logarithms of a `numeric`.
//!
//! Like a quotient, a result shows about 16 significant digits, and at least as many decimals as
//! its operands. It is computed with extra guard digits, and then rounded.

use std::f64::consts::{LN_10, LOG10_E};

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, One, Signed, ToPrimitive, Zero};
use wakeline_types::{Error, Result, SqlState};

use crate::Numeric;
use crate::numeric::{QUOTIENT_DIGITS_MIN, QUOTIENT_SCALE_MAX, WHOLE_DIGITS_MAX, overflow, scale};

const GUARD_DIGITS: i64 = 24;
/// The maximum number of digits before the point in a result that is computed by a series.
const SERIES_WHOLE_DIGITS_MAX: f64 = 2606.0;

fn root_of(square: &BigDecimal, decimals: i64) -> Result<Numeric> {
    let root = fixed(square, 2 * (decimals + 1)).sqrt();
    Numeric::finite(&BigDecimal::new(root, decimals + 1), decimals)
}

impl Numeric {
    pub fn sqrt(&self) -> Result<Numeric> {
        if self.is_negative() {
            return Err(no_real_power("cannot take square root of a negative number"));
        }
        let Some(square) = self.decimal() else { return Ok(self.clone()) };
        let shown = shown_scale(leading_power(square).div_euclid(4) * 2 + 1, &[square]);
        root_of(square, shown)
    }

    /// The square root of a number that is not negative, with as many decimals as that has.
    pub fn sqrt_at_own_scale(&self) -> Result<Numeric> {
        let root = |square: &BigDecimal| root_of(square, square.fractional_digit_count());
        self.decimal().map_or_else(|| Ok(self.clone()), root)
    }

    pub fn exp(&self) -> Result<Numeric> {
        match self.decimal() {
            Some(exponent) => shown_exp(exponent, &[exponent]),
            None => Ok(Numeric::special(self.stand_in().exp())),
        }
    }

    pub fn ln(&self) -> Result<Numeric> {
        let Some(number) = self.positive()? else { return Ok(self.clone()) };
        let shown = shown_scale(ln_power(number), &[number]);
        Numeric::finite(&ln(number, shown + GUARD_DIGITS), shown)
    }

    pub fn log(&self, base: &Numeric) -> Result<Numeric> {
        let Some((number, base)) = self.positive()?.zip(base.positive()?) else {
            return Ok(Numeric::special(self.stand_in() / base.stand_in()));
        };
        let shown = shown_scale(ln_power(number) - ln_power(base), &[number, base]);
        let decimals = shown + GUARD_DIGITS + 2 * (-ln_power(base)).clamp(0, QUOTIENT_SCALE_MAX);
        let divisor = fixed(&ln(base, decimals), decimals);
        if divisor.is_zero() {
            return Err(Error::new(SqlState::DIVISION_BY_ZERO, "division by zero"));
        }
        let quotient = fixed(&ln(number, decimals), 2 * decimals) / divisor;
        Numeric::finite(&BigDecimal::new(quotient, decimals), shown)
    }

    pub fn power(&self, exponent: &Numeric) -> Result<Numeric> {
        if self.stand_in() == 0.0 && exponent.is_negative() {
            return Err(no_real_power("zero raised to a negative power is undefined"));
        }
        if self.is_negative() && exponent.decimal().is_some_and(|each| !each.is_integer()) {
            return Err(no_real_power("a negative number has no real fractional power"));
        }
        let Some((base, exponent)) = self.decimal().zip(exponent.decimal()) else {
            return Numeric::from_float(self.to_float()?.powf(exponent.to_float()?));
        };
        let operands = [base, exponent];
        match exponent.to_i32().filter(|_| exponent.is_integer()) {
            Some(count) => whole_power(base, count, &operands),
            None if base.is_zero() => Numeric::finite(base, QUOTIENT_DIGITS_MIN),
            None if leading_power(exponent) > QUOTIENT_SCALE_MAX => Err(overflow()),
            None => {
                let product = |digits: i64| {
                    ln(&base.abs(), digits + GUARD_DIGITS + leading_power(exponent).max(0))
                        * exponent
                };
                let size = approximately(&product(0)) * LOG10_E;
                let whole_digits = size.clamp(0.0, SERIES_WHOLE_DIGITS_MAX) as i64;
                let digits = whole_digits + shown_scale(0, &operands);
                let magnitude = shown_exp(&product(digits), &operands)?;
                let is_negative = base.is_negative() && fixed(exponent, 0).bit(0);
                Ok(if is_negative { magnitude.negate() } else { magnitude })
            }
        }
    }

    /// Fails unless the number is positive or NaN. Returns its decimal value, or `None` if it is
    /// not finite.
    fn positive(&self) -> Result<Option<&BigDecimal>> {
        if self.stand_in() <= 0.0 {
            let message = "only a positive number has a logarithm";
            return Err(Error::new(SqlState::INVALID_ARGUMENT_FOR_LOGARITHM, message));
        }
        Ok(self.decimal())
    }
}

fn no_real_power(message: &str) -> Error {
    Error::new(SqlState::INVALID_ARGUMENT_FOR_POWER_FUNCTION, message)
}

/// The number of decimals to show for a result of about ten to the given `power`.
fn shown_scale(power: i64, operands: &[&BigDecimal]) -> i64 {
    let scales = operands.iter().map(|operand| scale(operand));
    scales.fold(QUOTIENT_DIGITS_MIN.saturating_sub(power), i64::max).min(QUOTIENT_SCALE_MAX)
}

/// `number` as a fixed-point integer with `decimals` places, truncated.
fn fixed(number: &BigDecimal, decimals: i64) -> BigInt {
    number.with_scale(decimals).into_bigint_and_scale().0
}

/// The power of ten of the first digit.
fn leading_power(number: &BigDecimal) -> i64 {
    if number.is_zero() { 0 } else { number.digits() as i64 - 1 - scale(number) }
}

fn approximately(number: &BigDecimal) -> f64 {
    number.with_prec(17).to_scientific_notation().parse().unwrap_or(f64::NAN)
}

/// An approximation of the base-10 logarithm of the absolute value.
fn log10(number: &BigDecimal) -> f64 {
    let power = leading_power(number);
    approximately(&(number.abs() * BigDecimal::new(BigInt::one(), power))).log10() + power as f64
}

/// An approximation of the power of ten of `ln(number)`.
fn ln_power(number: &BigDecimal) -> i64 {
    let from_one = number - BigDecimal::one();
    match from_one.abs() <= BigDecimal::new(BigInt::one(), 1) {
        true => leading_power(&from_one),
        false => (log10(number) * LN_10).abs().log10() as i64,
    }
}

fn shown_exp(exponent: &BigDecimal, operands: &[&BigDecimal]) -> Result<Numeric> {
    let size = approximately(exponent) * LOG10_E;
    let shown = shown_scale(size as i64, operands);
    match size {
        SERIES_WHOLE_DIGITS_MAX.. => Err(overflow()),
        _ if size < -2.0 - shown as f64 => Numeric::finite(&BigDecimal::zero(), shown),
        _ => Numeric::finite(&exp(exponent, size as i64 + shown + GUARD_DIGITS), shown),
    }
}

/// Computes e to the `exponent`. The exponent is halved until its Taylor series converges quickly,
/// and the sum is then squared once for each halving.
fn exp(exponent: &BigDecimal, digits: i64) -> BigDecimal {
    let halvings = fixed(exponent, 0).bits() + 16;
    let decimals = digits + halvings as i64;
    let one = fixed(&BigDecimal::one(), decimals);
    let small = fixed(exponent, decimals) >> halvings;
    let mut sum = BigInt::zero();
    let mut term = one.clone();
    let mut count = 0u32;
    while !term.is_zero() {
        sum += &term;
        count += 1;
        term = term * &small / &one / count;
    }
    let root = BigDecimal::new(sum, decimals);
    (0..halvings).fold(root, |root, _| root.square().with_prec(decimals as u64))
}

/// Computes the natural logarithm by Newton's method. Each step doubles the number of correct
/// decimals.
fn ln(number: &BigDecimal, decimals: i64) -> BigDecimal {
    let mut guess = BigDecimal::new(((log10(number) * LN_10 * 1e9) as i64).into(), 9);
    let mut correct_decimals = 6;
    while correct_decimals < 2 * decimals {
        correct_decimals *= 2;
        let kept = correct_decimals.min(decimals) + 2;
        let ratio = number.with_prec(kept as u64 + 2) * exp(&-&guess, kept);
        guess = (guess + ratio - BigDecimal::one()).with_scale(kept);
    }
    guess
}

/// Raises `base` to an integer power by repeated squaring.
fn whole_power(base: &BigDecimal, count: i32, operands: &[&BigDecimal]) -> Result<Numeric> {
    let size = if base.is_zero() { 0.0 } else { f64::from(count) * log10(base) };
    let shown = shown_scale(size as i64, operands);
    if size > WHOLE_DIGITS_MAX as f64 {
        return Err(overflow());
    }
    if size < -2.0 - shown as f64 || base.is_zero() && count != 0 {
        return Numeric::finite(&BigDecimal::zero(), shown);
    }
    let digits = (size as i64 + shown + GUARD_DIGITS) as u64;
    let cut = |number: BigDecimal| {
        if number.digits() > digits { number.with_prec(digits) } else { number }
    };
    let magnitude = count.unsigned_abs();
    let mut power = BigDecimal::one();
    for bit in (0..u32::BITS - magnitude.leading_zeros()).rev() {
        power = cut(if magnitude >> bit & 1 == 1 { power.square() * base } else { power.square() });
    }
    if count < 0 {
        let (unscaled, scale) = power.into_bigint_and_scale();
        power = BigDecimal::new(fixed(&BigDecimal::one(), shown + 1 + scale) / unscaled, shown + 1);
    }
    Numeric::finite(&power, shown)
}
