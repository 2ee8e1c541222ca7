//! `generate_series`.

use std::cmp::Ordering;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Interval, Numeric, Style, Value, calendar};

use super::{Set, SetSection};
use crate::context::Context;

pub(super) const SERIES: SetSection = &[(
    "generate_series(int4, int4, step int4 = 1) -> setof int4;
     generate_series(int8, int8, step int8 = 1) -> setof int8;
     generate_series(numeric, numeric, step numeric = 1) -> setof numeric;
     generate_series(timestamp, timestamp, interval) -> setof timestamp;
     generate_series(timestamptz, timestamptz, interval) -> setof timestamptz",
    |_, v| Series::open(v[0].clone(), v[1].clone(), v[2].clone()),
)];

struct Series {
    /// `None` once adding the step has overflowed.
    next: Option<Value>,
    last: Value,
    step: Value,
    /// How a value past the end of the series compares with `last`.
    beyond: Ordering,
}

impl Series {
    fn open(first: Value, last: Value, step: Value) -> Result<Box<dyn Set>> {
        let invalid = |message| Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        let is_endless = |value: &&Value| matches!(value, Value::Numeric(n) if !n.is_finite());
        if [&first, &last, &step].iter().any(is_endless) {
            return invalid("the start, stop and step of a series must be finite");
        }
        let beyond = step.compare(&match step {
            Value::Numeric(_) => Numeric::from(0).into(),
            Value::Interval(_) => Interval::default().into(),
            _ => Value::Int(0),
        });
        if beyond.is_eq() {
            return invalid("step size cannot equal zero");
        }
        Ok(Box::new(Series { next: Some(first), last, step, beyond }))
    }

    fn after(&self, value: &Value, style: &Style) -> Result<Option<Value>> {
        Ok(match &self.step {
            Value::Int(step) => value.as_int()?.checked_add(*step).map(Value::Int),
            Value::Interval(step) if let Value::Timestamp(local) = value => {
                Some(Value::Timestamp(calendar::add(*local, *step, &Style::default())?))
            }
            Value::Interval(step) => {
                Some(calendar::add(value.as_timestamp()?, *step, style)?.into())
            }
            step => Some(value.as_numeric()?.add(step.as_numeric()?)?.into()),
        })
    }
}

impl Set for Series {
    fn next(&mut self, context: &mut Context) -> Result<Option<Value>> {
        let current = self.next.take().filter(|next| next.compare(&self.last) != self.beyond);
        if let Some(current) = &current {
            self.next = self.after(current, &context.style)?;
        }
        Ok(current)
    }
}
