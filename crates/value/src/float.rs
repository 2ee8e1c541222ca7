//! The text forms of floating-point numbers.

use std::fmt::LowerExp;
use std::io::Write;
use std::str::FromStr;

use wakeline_types::{Error, Result, SqlState};

use crate::value::append;
use crate::{Style, Type};

/// `f32` or `f64`.
pub(crate) trait Float: Copy + LowerExp + FromStr + Into<f64> {
    /// The absolute value of a finite number, as a mantissa and an exponent.
    fn binary(self) -> Binary;
}

impl Float for f32 {
    fn binary(self) -> Binary {
        Binary::from_bits(self.abs().to_bits().into(), f32::MANTISSA_DIGITS, f32::MIN_EXP)
    }
}

impl Float for f64 {
    fn binary(self) -> Binary {
        Binary::from_bits(self.abs().to_bits(), f64::MANTISSA_DIGITS, f64::MIN_EXP)
    }
}

/// The number `mantissa × 2^exponent`.
#[derive(Clone, Copy)]
pub(crate) struct Binary {
    mantissa: u64,
    exponent: i32,
}

impl Binary {
    fn from_bits(bits: u64, precision: u32, least_exponent: i32) -> Binary {
        let implicit_bit = 1 << (precision - 1);
        let fraction = bits % implicit_bit;
        let exponent = least_exponent - precision as i32;
        match (bits / implicit_bit) as i32 {
            0 => Binary { mantissa: fraction, exponent },
            biased => Binary { mantissa: implicit_bit + fraction, exponent: exponent + biased - 1 },
        }
    }

    /// The numbers halfway to the neighbouring floats, below and above. The float below a power of
    /// two is half as far away as the float above.
    fn midpoints(self) -> [Binary; 2] {
        let below = if self.mantissa.is_power_of_two() { 1 } else { 2 };
        [4 * self.mantissa - below, 4 * self.mantissa + 2]
            .map(|mantissa| Binary { mantissa, exponent: self.exponent - 2 })
    }
}

/// The number `digits × 10^exponent`.
#[derive(Clone, Copy)]
struct Decimal {
    digits: u64,
    exponent: i32,
}

impl Decimal {
    /// The absolute value of a finite number, rounded to `length` digits. With `None`, it has the
    /// fewest digits that parse back to the same float.
    fn of(number: impl Float, length: Option<usize>) -> Decimal {
        let mut buffer = std::io::Cursor::new([0; 32]);
        let written = match length {
            Some(length) => write!(buffer, "{number:.*e}", length - 1),
            None => write!(buffer, "{number:e}"),
        };
        written.expect("a float has at most 17 digits and an exponent");
        let text = str::from_utf8(&buffer.get_ref()[..buffer.position() as usize]);
        let parts = text.ok().and_then(|text| text.split_once('e'));
        let (mantissa, exponent) = parts.expect("a finite float has an exponent");
        let mut decimal = Decimal { digits: 0, exponent: exponent.parse().unwrap_or(0) };
        decimal.exponent += 1;
        for digit in mantissa.bytes().filter(u8::is_ascii_digit) {
            decimal.digits = decimal.digits * 10 + u64::from(digit - b'0');
            decimal.exponent -= 1;
        }
        decimal
    }

    /// The shortest decimal that is closer to `number` than to any other float, as PostgreSQL
    /// prints it.
    ///
    /// Rust's shortest form differs in two ways. It may lie exactly halfway to another float. And
    /// of two forms that are equally close, Rust takes the larger, whereas PostgreSQL takes the
    /// even one.
    fn shortest(number: impl Float) -> Decimal {
        let mut decimal = Decimal::of(number, None);
        if decimal.digits == 0 {
            return decimal;
        }
        let binary = number.binary();
        let mut length = decimal.digits.ilog10() as usize + 1;
        while binary.midpoints().iter().any(|midpoint| decimal.equals(*midpoint)) {
            length += 1;
            decimal = Decimal::of(number, Some(length));
        }
        let half_below =
            Decimal { digits: decimal.digits * 10 - 5, exponent: decimal.exponent - 1 };
        if decimal.digits % 2 == 1 && half_below.equals(binary) {
            let even = Decimal { digits: decimal.digits - 1, ..decimal };
            // Just below a power of two, the even form may be closer to the previous float, so
            // check that it parses back.
            if !binary.mantissa.is_power_of_two() || even.reads_back_as(number) {
                return even;
            }
        }
        decimal
    }

    fn reads_back_as<F: Float>(self, number: F) -> bool {
        let read = format!("{}e{}", self.digits, self.exponent).parse::<F>();
        read.is_ok_and(|read| read.into() == number.into().abs())
    }

    /// Compares exactly. Two positive numbers are equal if they have the same power of two and the
    /// same odd part.
    fn equals(self, binary: Binary) -> bool {
        let odd_part = |number: u64| number >> number.trailing_zeros();
        let twos = self.exponent + self.digits.trailing_zeros() as i32;
        if twos != binary.exponent + binary.mantissa.trailing_zeros() as i32 {
            return false;
        }
        let fives = 5u64.checked_pow(self.exponent.unsigned_abs());
        let (smaller, larger) = match self.exponent {
            0.. => (odd_part(self.digits), odd_part(binary.mantissa)),
            _ => (odd_part(binary.mantissa), odd_part(self.digits)),
        };
        fives.and_then(|fives| smaller.checked_mul(fives)) == Some(larger)
    }

    /// Writes the number. Scientific notation is used below 0.0001, and if the whole part has more
    /// than `plain_digits` digits.
    fn write(self, plain_digits: u32, out: &mut Vec<u8>) {
        if self.digits == 0 {
            return out.push(b'0');
        }
        let mut buffer = itoa::Buffer::new();
        let padded = buffer.format(self.digits);
        let whole_digits = padded.len() as i32 + self.exponent;
        let digits = padded.trim_end_matches('0');
        if !(-3..=plain_digits as i32).contains(&whole_digits) {
            let (first, rest) = digits.split_at(1);
            let point = if rest.is_empty() { "" } else { "." };
            return append(out, format_args!("{first}{point}{rest}e{:+03}", whole_digits - 1));
        }
        match usize::try_from(whole_digits) {
            Ok(width) if width >= digits.len() => append(out, format_args!("{digits:0<width$}")),
            Ok(point @ 1..) => {
                append(out, format_args!("{}.{}", &digits[..point], &digits[point..]))
            }
            _ => {
                let width = digits.len() + whole_digits.unsigned_abs() as usize;
                append(out, format_args!("0.{digits:0>width$}"));
            }
        }
    }
}

/// Writes a float, rounded if `style` asks for that. `digits` is the number of decimal digits that
/// its type always preserves.
pub(crate) fn write_float(number: impl Float, digits: u32, style: &Style, out: &mut Vec<u8>) {
    let float: f64 = number.into();
    if float.is_nan() {
        return append(out, "NaN");
    }
    if float.is_sign_negative() {
        out.push(b'-');
    }
    match style.forms.float_digits_dropped {
        _ if float.is_infinite() => append(out, "Infinity"),
        None => Decimal::shortest(number).write(digits, out),
        Some(dropped) => {
            let kept = digits.saturating_sub(dropped).max(1);
            Decimal::of(number, Some(kept as usize)).write(kept, out);
        }
    }
}

pub(crate) fn parse_float<F: Float>(ty: Type, text: &str) -> Result<F> {
    let number: F = text.trim_ascii().parse().map_err(|_| ty.invalid_input(text))?;
    let float: f64 = number.into();
    let mut mantissa = text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E'));
    if (float.is_infinite() || float == 0.0) && mantissa.any(|byte| matches!(byte, b'1'..=b'9')) {
        let message = format!("\"{text}\" is out of range for type {ty}");
        return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
    }
    Ok(number)
}
