//! The running state of the variance and the standard deviation.

use wakeline_types::Result;
use wakeline_value::{Numeric, Value};

use crate::functions::checked_float;

/// Which measure of spread an aggregate gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    SampleVariance,
    PopulationVariance,
    SampleDeviation,
    PopulationDeviation,
}

#[derive(Clone)]
pub(crate) enum Moments {
    Exact {
        sum: Numeric,
        sum_of_squares: Numeric,
    },
    /// Youngs and Cramer's method sums the squared deviations, since the difference of two large
    /// sums of squares would lose a float's digits.
    Rounded {
        sum: f64,
        squared_deviations: f64,
    },
}

fn exact(value: &Value) -> Result<Numeric> {
    match value {
        Value::Int(integer) => Ok(i128::from(*integer).into()),
        other => other.as_numeric().cloned(),
    }
}

impl Moments {
    pub fn of(first: &Value) -> Result<Moments> {
        if let Value::Float(sum) = *first {
            let squared_deviations = if sum.is_finite() { 0.0 } else { f64::NAN };
            return Ok(Moments::Rounded { sum, squared_deviations });
        }
        let sum = exact(first)?;
        Ok(Moments::Exact { sum_of_squares: sum.multiply(&sum)?, sum })
    }

    /// `count` includes `value`.
    pub fn add(&mut self, value: &Value, count: i64) -> Result<()> {
        match self {
            Moments::Exact { sum, sum_of_squares } => {
                let value = exact(value)?;
                *sum = sum.add(&value)?;
                *sum_of_squares = sum_of_squares.add(&value.multiply(&value)?)?;
            }
            Moments::Rounded { sum, squared_deviations } => {
                let (value, count) = (value.as_float()?, count as f64);
                let earlier = *sum;
                *sum += value;
                let deviation = value * count - *sum;
                *squared_deviations += deviation * deviation / (count * (count - 1.0));
                checked_float(squared_deviations.max(sum.abs()), [earlier, value])?;
            }
        }
        Ok(())
    }

    pub fn finish(self, spread: Spread, count: i64) -> Result<Value> {
        use Spread::*;
        let freedom = count - i64::from(matches!(spread, SampleVariance | SampleDeviation));
        let takes_root = matches!(spread, SampleDeviation | PopulationDeviation);
        match self {
            _ if freedom == 0 => Ok(Value::Null),
            Moments::Rounded { squared_deviations, .. } => {
                let variance = squared_deviations / freedom as f64;
                Ok(if takes_root { variance.sqrt() } else { variance }.into())
            }
            Moments::Exact { sum, sum_of_squares } => {
                let scaled = sum_of_squares.multiply(&i128::from(count).into())?;
                let numerator = scaled.subtract(&sum.multiply(&sum)?)?;
                if numerator.stand_in() == 0.0 {
                    return Ok(Numeric::from(0).into());
                }
                let variance =
                    numerator.divide(&(i128::from(count) * i128::from(freedom)).into())?;
                Ok(if takes_root { variance.sqrt_at_own_scale()? } else { variance }.into())
            }
        }
    }
}
