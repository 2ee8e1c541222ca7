//! Reading the durations of ISO 8601: `P1Y2M3DT4H`, `P0001-02-03T04:05:06` and `P00010203T040506`.

use super::sum::{Quantity, Sum, Unit};
use crate::calendar::DAY_MICROS;
use crate::datetime::Fault;
use crate::number::{split_digits, split_sign};

/// The largest number accepted. A float represents every integer up to it exactly.
const NUMBER_MAX: f64 = 1e15;

/// The syntax of one half of a duration: the date before the `T`, or the time after it.
struct Half {
    /// The letters that follow numbers, as in `1Y2M`.
    designators: &'static [(char, Unit)],
    /// The units of numbers that have no letters, as in `0001-02-03`.
    units: [Unit; 3],
    separator: char,
    /// The number of digits in ISO 8601's basic format, which has no separators.
    basic_digits: usize,
    /// The unit of a fraction that follows the basic format.
    basic_fraction: Unit,
}

const DATE: Half = Half {
    designators: &[('Y', Unit::YEAR), ('M', Unit::Month), ('W', Unit::WEEK), ('D', Unit::DAY)],
    units: [Unit::YEAR, Unit::Month, Unit::DAY],
    separator: '-',
    basic_digits: 8,
    basic_fraction: Unit::Micros(DAY_MICROS),
};

const TIME: Half = Half {
    designators: &[('H', Unit::HOUR), ('M', Unit::MINUTE), ('S', Unit::SECOND)],
    units: [Unit::HOUR, Unit::MINUTE, Unit::SECOND],
    separator: ':',
    basic_digits: 6,
    basic_fraction: Unit::MICROSECOND,
};

/// Reads what follows the `P`.
pub(super) fn read(duration: &str) -> Result<Sum, Fault> {
    if duration.is_empty() {
        return Err(Fault::Syntax);
    }
    let mut sum = Sum::default();
    for (place, text) in duration.split('T').enumerate() {
        let half = if place == 0 { &DATE } else { &TIME };
        half.read(text, &mut sum)?;
    }
    Ok(sum)
}

impl Half {
    fn read(&self, text: &str, sum: &mut Sum) -> Result<(), Fault> {
        let mut rest = text;
        while !rest.is_empty() {
            let (quantity, after) = split_number(rest)?;
            let designated = self.designators.iter().find(|(letter, _)| after.starts_with(*letter));
            let Some((_, unit)) = designated else {
                let is_first = rest.len() == text.len();
                return if is_first { self.read_positional(text, sum) } else { Err(Fault::Syntax) };
            };
            sum.add(quantity, *unit)?;
            rest = &after[1..];
        }
        Ok(())
    }

    /// Parses numbers whose units are given by their positions. Trailing numbers may be left out.
    fn read_positional(&self, text: &str, sum: &mut Sum) -> Result<(), Fault> {
        let (Quantity { whole, fraction }, after) = split_number(text)?;
        if after.is_empty() && split_digits(split_sign(text).1).0.len() == self.basic_digits {
            for (count, unit) in
                [whole / 10_000, whole / 100 % 100, whole % 100].iter().zip(self.units)
            {
                sum.add(Quantity::whole(*count), unit)?;
            }
            return sum.add(Quantity { whole: 0, fraction }, self.basic_fraction);
        }
        let mut rest = text;
        for unit in self.units {
            let (quantity, after) = split_number(rest)?;
            sum.add(quantity, unit)?;
            if after.is_empty() {
                return Ok(());
            }
            rest = after.strip_prefix(self.separator).ok_or(Fault::Syntax)?;
        }
        Err(Fault::Syntax)
    }
}

/// Splits off a decimal number, which may have a minus sign and an exponent.
fn split_number(text: &str) -> Result<(Quantity, &str), Fault> {
    let (_, mut rest) = split_digits(text.strip_prefix('-').unwrap_or(text));
    if let Some(decimals) = rest.strip_prefix('.') {
        rest = split_digits(decimals).1;
    }
    if let Some(exponent) = rest.strip_prefix(['e', 'E']) {
        rest = split_digits(split_sign(exponent).1).1;
    }
    let number: f64 = text[..text.len() - rest.len()].parse().map_err(|_| Fault::Syntax)?;
    if number.abs() > NUMBER_MAX {
        return Err(Fault::FieldOverflow);
    }
    Ok((Quantity { whole: number as i64, fraction: number.fract() }, rest))
}
