//! Functions of timestamps and intervals.

use wakeline_types::{Error, Result, Timestamp};
use wakeline_value::calendar::{self, HOUR_MICROS, LocalTime, MINUTE_MICROS, SECOND_MICROS};
use wakeline_value::{Interval, Numeric, Style, Type, Value};

use super::{Call, Section, division_by_zero, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const TIME: Section = &[
    ("+(timestamptz, interval) -> timestamptz", |v, call| add(&v[0], v[1].as_interval()?, call)),
    ("+(interval, timestamptz) -> timestamptz", |v, call| add(&v[1], v[0].as_interval()?, call)),
    ("-(timestamptz, interval) -> timestamptz",
     |v, call| add(&v[0], v[1].as_interval()?.negate()?, call)),
    ("-(timestamptz, timestamptz) -> interval",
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
    ("isfinite(timestamptz) -> bool", |v, _| ok(calendar::is_finite(v[0].as_timestamp()?))),
    ("to_timestamp(float8) -> timestamptz", |v, _| from_unix(v[0].as_float()?)),
    ("extract(text, timestamptz) -> numeric; extract(text, interval) -> numeric",
     |v, call| ok(extract(v, call.style)?)),
    ("date_part(text, timestamptz) -> float8; date_part(text, interval) -> float8",
     |v, call| ok(extract(v, call.style)?.map(|part| part.to_float()).transpose()?)),
    ("date_trunc(text, timestamptz) -> timestamptz",
     |v, call| truncate(&unit(&v[0])?, v[1].as_timestamp()?, call.style)),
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

/// A unit's name in lower case and the singular.
fn unit(name: &Value) -> Result<String> {
    let name = name.as_text()?.to_ascii_lowercase();
    Ok(name.strip_suffix('s').unwrap_or(&name).to_owned())
}

fn unknown_unit(unit: &str, ty: Type) -> Error {
    const OTHERS: &str = "century decade dow doy isodow isoyear julian microsecond millennium \
                          millisecond quarter timezone timezone_hour timezone_minute week";
    match OTHERS.split(' ').any(|other| other == unit) {
        true => Error::unsupported(format_args!("the unit \"{unit}\" for type {ty}")),
        false => invalid_parameter(format!("unit \"{unit}\" not recognized for type {ty}")),
    }
}

/// A field of a timestamp or an interval. An infinite timestamp has only those that never wrap.
fn extract(v: &[Value], style: &Style) -> Result<Option<Numeric>> {
    let unit = unit(&v[0])?;
    let whole = |number: i64| Ok(Some(i128::from(number).into()));
    let (ty, [year, month, day], clock, epoch) = match v[1] {
        Value::Interval(interval) => {
            let (years, months) = (i64::from(interval.months / 12), interval.months % 12);
            // Here a year has 365.25 days, which is 126 hours more than twelve months of 30.
            let epoch = interval.span_micros() + i128::from(years) * i128::from(126 * HOUR_MICROS);
            (Type::Interval, [years, months.into(), interval.days.into()], interval.micros, epoch)
        }
        Value::Timestamptz(at) if !calendar::is_finite(at) => {
            let infinity = Numeric::from_float(f64::INFINITY.copysign(at.0 as f64))?;
            return Ok(matches!(unit.as_str(), "epoch" | "year").then_some(infinity));
        }
        _ => {
            let at = v[1].as_timestamp()?;
            let local = style.local_time(at);
            match unit.as_str() {
                "dow" => return whole((local.day_number()? + 6).rem_euclid(7)),
                "timezone" => return whole(style.offset_at(at).into()),
                _ => {}
            }
            let year = local.year - i64::from(local.year <= 0);
            let epoch = i128::from(at.0) + i128::from(Timestamp::UNIX_OFFSET_MICROS);
            let date = [year, local.month.into(), local.day.into()];
            (Type::Timestamptz, date, local.micros_of_day, epoch)
        }
    };
    let in_minute = clock % MINUTE_MICROS;
    match unit.as_str() {
        "epoch" => Ok(Some(Numeric::scaled(epoch, 6))),
        "year" => whole(year),
        "month" => whole(month),
        "day" => whole(day),
        "hour" => whole(clock / HOUR_MICROS),
        "minute" => whole(clock % HOUR_MICROS / MINUTE_MICROS),
        "second" => Ok(Some(Numeric::scaled(in_minute.into(), 6))),
        "millisecond" => Ok(Some(Numeric::scaled(in_minute.into(), 3))),
        "microsecond" => whole(in_minute),
        _ => Err(unknown_unit(&unit, ty)),
    }
}

fn truncate(unit: &str, at: Timestamp, style: &Style) -> Result<Value> {
    if !calendar::is_finite(at) {
        return ok(at);
    }
    let local = style.local_time(at);
    let midnight = LocalTime { micros_of_day: 0, ..local };
    let within_day = |micros: i64| Timestamp(at.0 - local.micros_of_day % micros);
    ok(match unit {
        "microsecond" => at,
        "millisecond" => within_day(1000),
        "second" => within_day(SECOND_MICROS),
        "minute" => within_day(MINUTE_MICROS),
        "hour" => within_day(HOUR_MICROS),
        "day" => style.instant(midnight)?,
        "month" => style.instant(LocalTime { day: 1, ..midnight })?,
        "year" => style.instant(LocalTime { month: 1, day: 1, ..midnight })?,
        _ => return Err(unknown_unit(unit, Type::Timestamptz)),
    })
}
