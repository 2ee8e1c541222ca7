//! Functions of timestamps and intervals.

use wakeline_types::{Result, Timestamp};
use wakeline_value::calendar::{self, SECOND_MICROS};
use wakeline_value::{Interval, Type, Value};

use super::{Call, Section, division_by_zero, ok};

#[rustfmt::skip]
pub(super) const TIME: Section = &[
    ("+(timestamptz, interval) -> timestamptz", |v, call| add(&v[0], v[1].as_interval()?, call)),
    ("+(interval, timestamptz) -> timestamptz", |v, call| add(&v[1], v[0].as_interval()?, call)),
    ("-(timestamptz, interval) -> timestamptz",
     |v, call| add(&v[0], v[1].as_interval()?.negate()?, call)),
    ("-(timestamptz, timestamptz) -> interval; -(timestamp, timestamp) -> interval",
     |v, _| ok(calendar::difference(v[0].as_timestamp()?, v[1].as_timestamp()?)?)),
    ("+(interval, interval) -> interval", |v, _| ok(v[0].as_interval()?.plus(v[1].as_interval()?)?)),
    ("-(interval, interval) -> interval",
     |v, _| ok(v[0].as_interval()?.plus(v[1].as_interval()?.negate()?)?)),
    ("-(interval) -> interval", |v, _| ok(v[0].as_interval()?.negate()?)),
    ("*(interval, float8) -> interval", |v, _| times(&v[0], v[1].as_float()?)),
    ("*(float8, interval) -> interval", |v, _| times(&v[1], v[0].as_float()?)),
    ("/(interval, float8) -> interval", |v, _| match v[1].as_float()? {
        0.0 => Err(division_by_zero()),
        divisor => ok(v[0].as_interval()?.scaled(|field| field / divisor)?),
    }),
    ("isfinite(timestamptz) -> bool; isfinite(timestamp) -> bool; isfinite(date) -> bool",
     |v, _| ok(calendar::is_finite(v[0].as_timestamp()?))),
    ("to_timestamp(float8) -> timestamptz", |v, _| from_unix(v[0].as_float()?)),
];

fn add(at: &Value, interval: Interval, call: &Call) -> Result<Value> {
    ok(calendar::add(at.as_timestamp()?, interval, call.style)?)
}

fn times(interval: &Value, factor: f64) -> Result<Value> {
    ok(interval.as_interval()?.scaled(|field| field * factor)?)
}

fn from_unix(seconds: f64) -> Result<Value> {
    let since_2000 = seconds - (Timestamp::UNIX_OFFSET_MICROS / SECOND_MICROS) as f64;
    match seconds {
        f64::INFINITY => ok(calendar::INFINITY),
        f64::NEG_INFINITY => ok(calendar::NEGATIVE_INFINITY),
        _ if seconds.is_nan() => Err(Type::Timestamptz.out_of_range()),
        _ => ok(calendar::timestamp((since_2000 * 1e6).round_ties_even() as i128)?),
    }
}
