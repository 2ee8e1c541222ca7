//! Functions of dates, times of day, and timestamps without a zone.

use wakeline_types::{Error, Result, SqlState, Timestamp};
use wakeline_value::calendar::{
    self, DAY_MICROS, HOUR_MICROS, LocalTime, MINUTE_MICROS, SECOND_MICROS,
};
use wakeline_value::{Interval, Style, Type, Value, Zone};

use super::{Call, Section, ok};

#[rustfmt::skip]
pub(super) const DATES: Section = &[
    ("+(date, int4) -> date", |v, _| add_days(&v[0], v[1].as_int()?)),
    ("+(int4, date) -> date", |v, _| add_days(&v[1], v[0].as_int()?)),
    ("-(date, int4) -> date", |v, _| add_days(&v[0], -v[1].as_int()?)),
    ("-(date, date) -> int4", |v, _| {
        let days = |date: &Value| date.as_timestamp().map(|at| i64::from(calendar::to_days(at)));
        match calendar::is_finite(v[0].as_timestamp()?) && calendar::is_finite(v[1].as_timestamp()?) {
            true => ok(days(&v[0])? - days(&v[1])?),
            false => Err(Error::new(SqlState::DATETIME_FIELD_OVERFLOW, "cannot subtract infinite dates")),
        }
    }),
    ("+(date, time) -> timestamp", |v, _| add(&v[0], Interval::from_micros(v[1].as_int()?))),
    ("+(timestamp, interval) -> timestamp; +(date, interval) -> timestamp",
     |v, _| add(&v[0], v[1].as_interval()?)),
    ("+(interval, timestamp) -> timestamp; +(interval, date) -> timestamp",
     |v, _| add(&v[1], v[0].as_interval()?)),
    ("-(timestamp, interval) -> timestamp; -(date, interval) -> timestamp",
     |v, _| add(&v[0], v[1].as_interval()?.negate()?)),
    ("+(time, interval) -> time", |v, _| add_to_time(&v[0], v[1].as_interval()?.micros % DAY_MICROS)),
    ("+(interval, time) -> time", |v, _| add_to_time(&v[1], v[0].as_interval()?.micros % DAY_MICROS)),
    ("-(time, interval) -> time", |v, _| add_to_time(&v[0], -(v[1].as_interval()?.micros % DAY_MICROS))),
    ("-(time, time) -> interval", |v, _| ok(Interval::from_micros(v[0].as_int()? - v[1].as_int()?))),
    ("timezone(text, timestamptz) -> timestamp", to_local),
    ("timezone(text, timestamp) -> timestamptz", from_local),
    ("age(timestamp, timestamp) -> interval", |v, _| age(v, &Zone::utc())),
    ("age(timestamptz, timestamptz) -> interval", |v, call| age(v, &call.style.zone)),
    ("make_date(year int4, month int4, day int4) -> date", |v, _| date(v).map(Value::Date)),
    ("make_time(hour int4, min int4, sec float8) -> time", |v, _| time(v).map(Value::Time)),
    ("make_timestamp(int4, int4, int4, int4, int4, float8) -> timestamp;
      make_timestamptz(int4, int4, int4, int4, int4, float8) -> timestamptz", timestamp),
    ("make_interval(years int4 = 0, months int4 = 0, weeks int4 = 0, days int4 = 0, hours int4 = 0,
      mins int4 = 0, secs float8 = 0) -> interval", |v, _| {
        let whole = |place: usize| v[place].as_int().map(i128::from);
        let micros = Some(v[6].as_float()? * 1e6).filter(|micros| micros.abs() < 1e30);
        let micros = micros.ok_or_else(|| Type::Interval.out_of_range())?.round_ties_even() as i128;
        let clock = (whole(4)? * 60 + whole(5)?) * i128::from(MINUTE_MICROS) + micros;
        ok(Interval::fitted(whole(0)? * 12 + whole(1)?, whole(2)? * 7 + whole(3)?, clock)?)
    }),
];

/// Implements `timestamptz AT TIME ZONE zone`, which gives the local time in that zone.
fn to_local(v: &[Value], call: &Call) -> Result<Value> {
    let at = v[1].as_timestamp()?;
    if !calendar::is_finite(at) {
        return Ok(Value::Timestamp(at));
    }
    let offset = call.style.zone.resolve(v[0].as_text()?)?.offset_at(at);
    calendar::timestamp((at.0 + i64::from(offset) * SECOND_MICROS).into()).map(Value::Timestamp)
}

/// Implements `timestamp AT TIME ZONE zone`, which reads the timestamp as local time in that zone.
fn from_local(v: &[Value], call: &Call) -> Result<Value> {
    let local = v[1].as_timestamp()?;
    if !calendar::is_finite(local) {
        return ok(local);
    }
    ok(call.style.zone.resolve(v[0].as_text()?)?.instant(LocalTime::from_micros(local.0))?)
}

fn add(local: &Value, interval: Interval) -> Result<Value> {
    calendar::add(local.as_timestamp()?, interval, &Style::default()).map(Value::Timestamp)
}

fn add_days(date: &Value, days: i64) -> Result<Value> {
    let days = Interval::fitted(0, days.into(), 0)?;
    add(date, days)?.as_timestamp().map(Value::Date)
}

/// Adds microseconds to a time of day, wrapping around at midnight.
fn add_to_time(time: &Value, micros: i64) -> Result<Value> {
    Ok(Value::Time((time.as_int()? + micros).rem_euclid(DAY_MICROS)))
}

fn field_overflow() -> Error {
    Error::new(SqlState::DATETIME_FIELD_OVERFLOW, "date/time field value out of range")
}

/// Builds a date from a year, a month and a day. A negative year is BC.
fn date(v: &[Value]) -> Result<Timestamp> {
    let narrow = |field: &Value| i8::try_from(field.as_int()?).map_err(|_| field_overflow());
    let year = v[0].as_int()?;
    let month = narrow(&v[1])?;
    let day = narrow(&v[2])?;
    let date = LocalTime { year: year + i64::from(year < 0), month, day, micros_of_day: 0 };
    date.at_offset(0).ok().filter(|_| year != 0).ok_or_else(field_overflow)
}

fn time(v: &[Value]) -> Result<i64> {
    let micros = match (v[0].as_int()?, v[1].as_int()?, v[2].as_float()?) {
        (hours @ 0..=24, minutes @ 0..60, seconds @ 0.0..=60.0) => {
            let micros = (seconds * 1e6).round_ties_even() as i64;
            hours * HOUR_MICROS + minutes * MINUTE_MICROS + micros
        }
        _ => return Err(field_overflow()),
    };
    if micros <= DAY_MICROS { Ok(micros) } else { Err(field_overflow()) }
}

fn timestamp(v: &[Value], call: &Call) -> Result<Value> {
    let local = calendar::timestamp((date(v)?.0 + time(&v[3..])?).into())?;
    crate::cast::convert(
        Value::Timestamp(local),
        Type::Timestamp,
        call.signature.result,
        call.style,
    )
}

/// Implements `age`, which subtracts field by field. A borrowed month has the length of the earlier
/// timestamp's month.
fn age(v: &[Value], zone: &Zone) -> Result<Value> {
    let (a, b) = (v[0].as_timestamp()?, v[1].as_timestamp()?);
    if !calendar::is_finite(a) || !calendar::is_finite(b) {
        return Err(Error::unsupported("an infinite interval"));
    }
    let (later, earlier) = (zone.local_time(a.max(b)), zone.local_time(a.min(b)));
    let micros = later.micros_of_day - earlier.micros_of_day;
    let mut days = i32::from(later.day - earlier.day) - i32::from(micros < 0);
    let mut months =
        (later.year - earlier.year) as i32 * 12 + i32::from(later.month - earlier.month);
    if days < 0 {
        days += i32::from(earlier.days_in_month());
        months -= 1;
    }
    let age = Interval { months, days, micros: micros.rem_euclid(DAY_MICROS) };
    ok(if a < b { age.negate()? } else { age })
}
