//! Adding up the quantities that the text of an interval gives.

use super::{Interval, MONTH_DAYS};
use crate::calendar::{DAY_MICROS, HOUR_MICROS, MINUTE_MICROS, SECOND_MICROS};
use crate::datetime::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    /// A unit that is this many microseconds long.
    Micros(i64),
    Days(i32),
    Month,
    Years(i32),
}

impl Unit {
    pub const MICROSECOND: Unit = Unit::Micros(1);
    pub const MILLISECOND: Unit = Unit::Micros(1000);
    pub const SECOND: Unit = Unit::Micros(SECOND_MICROS);
    pub const MINUTE: Unit = Unit::Micros(MINUTE_MICROS);
    pub const HOUR: Unit = Unit::Micros(HOUR_MICROS);
    pub const DAY: Unit = Unit::Days(1);
    pub const WEEK: Unit = Unit::Days(7);
    pub const YEAR: Unit = Unit::Years(1);
}

/// A number split into a whole part and a fraction of the same sign, so that the whole part stays
/// exact.
#[derive(Clone, Copy, Debug)]
pub(super) struct Quantity {
    pub whole: i64,
    pub fraction: f64,
}

impl Quantity {
    pub fn whole(whole: i64) -> Quantity {
        Quantity { whole, fraction: 0.0 }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    years: i32,
    months: i32,
    days: i32,
    pub micros: i64,
}

impl Sum {
    /// Adds a quantity. A fraction of a year is rounded to months, and other fractions carry into
    /// smaller units.
    pub fn add(&mut self, Quantity { whole, fraction }: Quantity, unit: Unit) -> Result<(), Fault> {
        match unit {
            Unit::Micros(size) => {
                increase(&mut self.micros, whole, size)?;
                self.add_micros(fraction * size as f64)
            }
            Unit::Days(size) => {
                increase(&mut self.days, whole, size.into())?;
                self.add_days(fraction * f64::from(size))
            }
            Unit::Month => {
                increase(&mut self.months, whole, 1)?;
                self.add_days(fraction * MONTH_DAYS as f64)
            }
            Unit::Years(size) => {
                increase(&mut self.years, whole, size.into())?;
                let months = (fraction * f64::from(size) * 12.0).round_ties_even();
                increase(&mut self.months, months as i64, 1)
            }
        }
    }

    fn add_days(&mut self, days: f64) -> Result<(), Fault> {
        increase(&mut self.days, days as i64, 1)?;
        self.add_micros(days.fract() * DAY_MICROS as f64)
    }

    /// Adds microseconds, rounded to the nearest. An exact half rounds towards zero.
    fn add_micros(&mut self, micros: f64) -> Result<(), Fault> {
        let rounded = if micros.fract().abs() > 0.5 { micros.round() } else { micros.trunc() };
        increase(&mut self.micros, rounded as i64, 1)
    }

    pub fn negated(self) -> Result<Sum, Fault> {
        let mut negated = Sum::default();
        increase(&mut negated.years, self.years.into(), -1)?;
        increase(&mut negated.months, self.months.into(), -1)?;
        increase(&mut negated.days, self.days.into(), -1)?;
        increase(&mut negated.micros, self.micros, -1)?;
        Ok(negated)
    }

    pub fn to_interval(self) -> wakeline_types::Result<Interval> {
        let months = i128::from(self.years) * 12 + i128::from(self.months);
        Interval::fitted(months, self.days.into(), self.micros.into())
    }
}

/// Adds `count` times `size` to a field. The amount must fit the field's type, and so must the sum.
fn increase<T>(field: &mut T, count: i64, size: i64) -> Result<(), Fault>
where
    T: Copy + Into<i128> + TryFrom<i128>,
{
    let fit = |number: i128| T::try_from(number).map_err(|_| Fault::FieldOverflow);
    let amount = fit(i128::from(count) * i128::from(size))?;
    *field = fit((*field).into() + amount.into())?;
    Ok(())
}
