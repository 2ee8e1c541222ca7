//! The fields of dates, times and intervals: `extract` and `date_trunc`.

use wakeline_types::{Error, Result, Timestamp};
use wakeline_value::calendar::{
    self, DAY_MICROS, HOUR_MICROS, LocalTime, MINUTE_MICROS, SECOND_MICROS,
};
use wakeline_value::{Numeric, Type, Value, Zone};

use super::{Call, Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const FIELDS: Section = &[
    ("extract(text, date) -> numeric; extract(text, time) -> numeric; extract(text, timestamp) -> numeric;
      extract(text, timestamptz) -> numeric; extract(text, interval) -> numeric",
     |v, call| ok(extract(v, call)?)),
    ("date_part(text, time) -> float8; date_part(text, timestamp) -> float8;
      date_part(text, timestamptz) -> float8; date_part(text, interval) -> float8",
     |v, call| ok(extract(v, call)?.map(|part| part.to_float()).transpose()?)),
    ("date_trunc(text, timestamptz) -> timestamptz", |v, call| ok(truncate(v, &call.style.zone)?)),
    ("date_trunc(text, timestamptz, text) -> timestamptz",
     |v, call| ok(truncate(v, &call.style.zone.resolve(v[2].as_text()?)?.into_zone())?)),
    ("date_trunc(text, timestamp) -> timestamp",
     |v, _| truncate(v, &Zone::utc()).map(Value::Timestamp)),
];

/// A unit's name in lower case, without a plural `s`.
fn unit(name: &Value) -> Result<String> {
    let name = name.as_text()?.to_ascii_lowercase();
    Ok(name.strip_suffix('s').unwrap_or(&name).to_owned())
}

fn unknown_unit(unit: &str, ty: Type) -> Error {
    const UNITS: &str = "century day decade dow doy hour isodow isoyear julian microsecond \
        millennium millisecond minute month quarter second timezone timezone_hour timezone_minute \
        week year";
    match UNITS.split(' ').any(|known| known == unit) {
        true => Error::unsupported(format_args!("the unit \"{unit}\" for type {ty}")),
        false => invalid_parameter(format!("unit \"{unit}\" not recognized for type {ty}")),
    }
}

/// Implements `extract`. For an infinite date or timestamp, the fields that only ever grow are
/// infinite, and the others are null.
fn extract(v: &[Value], call: &Call) -> Result<Option<Numeric>> {
    let name = unit(&v[0])?;
    let ty = call.signature.parameters[1].ty;
    let unit = name.as_str();
    let (whole, clock, epoch) = match v[1] {
        Value::Time(micros) => (None, micros, micros.into()),
        Value::Interval(interval) => {
            let years = i64::from(interval.months / 12);
            let months = interval.months % 12;
            // For `epoch` a year has 365.25 days, which is 126 hours more than twelve months of 30
            // days.
            let epoch = interval.span_micros() + i128::from(years) * i128::from(126 * HOUR_MICROS);
            let counts = [("year", years), ("month", months.into()), ("day", interval.days.into())];
            (
                counts.iter().find(|count| count.0 == unit).map(|count| count.1),
                interval.micros,
                epoch,
            )
        }
        _ => {
            let at = v[1].as_timestamp()?;
            if !calendar::is_finite(at) {
                let infinity = Numeric::from_float(f64::INFINITY.copysign(at.0 as f64))?;
                let grows = ["epoch", "year", "isoyear", "decade", "century", "millennium"];
                return Ok(grows.contains(&unit).then_some(infinity));
            }
            let offset =
                if ty == Type::Timestamptz { call.style.zone.offset_at(at).into() } else { 0 };
            let local = LocalTime::from_micros(at.0 + offset * SECOND_MICROS);
            let epoch = i128::from(at.0) + i128::from(Timestamp::UNIX_OFFSET_MICROS);
            let whole = match (ty, unit) {
                (Type::Date, "epoch") => Some((epoch / i128::from(SECOND_MICROS)) as i64),
                (Type::Timestamptz, "timezone") => Some(offset),
                (Type::Timestamptz, "timezone_hour") => Some(offset / 3600),
                (Type::Timestamptz, "timezone_minute") => Some(offset / 60 % 60),
                _ => calendar_field(unit, local)?,
            };
            (whole, local.micros_of_day, epoch)
        }
    };
    let (unscaled, scale) = match (whole, unit) {
        (Some(whole), _) => (whole.into(), 0),
        _ if ty == Type::Date => return Err(unknown_unit(unit, ty)),
        (_, "epoch") => (epoch, 6),
        (_, "hour") => ((clock / HOUR_MICROS).into(), 0),
        (_, "minute") => ((clock % HOUR_MICROS / MINUTE_MICROS).into(), 0),
        (_, "second") => ((clock % MINUTE_MICROS).into(), 6),
        (_, "millisecond") => ((clock % MINUTE_MICROS).into(), 3),
        (_, "microsecond") => ((clock % MINUTE_MICROS).into(), 0),
        _ => return Err(unknown_unit(unit, ty)),
    };
    Ok(Some(Numeric::scaled(unscaled, scale)))
}

pub(super) fn calendar_field(unit: &str, local: LocalTime) -> Result<Option<i64>> {
    // There is no year, century or millennium 0.
    let era = |years: i64| match local.year {
        1.. => (local.year + years - 1) / years,
        _ => -((years - local.year) / years),
    };
    let day = local.day_number()?;
    let since_monday = (day + 5).rem_euclid(7);
    // An ISO week belongs to the year that contains its Thursday.
    let thursday = LocalTime::from_micros((day - since_monday + 3) * DAY_MICROS);
    Ok(match unit {
        "year" => Some(era(1)),
        "century" => Some(era(100)),
        "millennium" => Some(era(1000)),
        "decade" => Some(local.year.div_euclid(10)),
        "quarter" => Some(i64::from(local.month + 2) / 3),
        "month" => Some(local.month.into()),
        "day" => Some(local.day.into()),
        "dow" => Some((since_monday + 1) % 7),
        "isodow" => Some(since_monday + 1),
        "doy" => Some(day - LocalTime { month: 1, day: 1, ..local }.day_number()? + 1),
        "week" => calendar_field("doy", thursday)?.map(|day| (day + 6) / 7),
        "isoyear" => calendar_field("year", thursday)?,
        _ => None,
    })
}

fn truncate(v: &[Value], zone: &Zone) -> Result<Timestamp> {
    let unit = unit(&v[0])?;
    let at = v[1].as_timestamp()?;
    if !calendar::is_finite(at) {
        return Ok(at);
    }
    let local = zone.local_time(at);
    let midnight = LocalTime { micros_of_day: 0, ..local };
    let within_day =
        |micros: i64| calendar::timestamp((at.0 - local.micros_of_day % micros).into());
    let new_year = |year| zone.instant(LocalTime { year, month: 1, day: 1, ..midnight });
    match unit.as_str() {
        "microsecond" => Ok(at),
        "millisecond" => within_day(1000),
        "second" => within_day(SECOND_MICROS),
        "minute" => within_day(MINUTE_MICROS),
        "hour" => within_day(HOUR_MICROS),
        "day" => zone.instant(midnight),
        "week" => {
            let day = local.day_number()?;
            zone.instant(LocalTime::from_micros((day - (day + 5).rem_euclid(7)) * DAY_MICROS))
        }
        "month" => zone.instant(LocalTime { day: 1, ..midnight }),
        "quarter" => {
            zone.instant(LocalTime { month: (local.month - 1) / 3 * 3 + 1, day: 1, ..midnight })
        }
        "year" => new_year(local.year),
        "decade" => new_year(local.year.div_euclid(10) * 10),
        "century" => new_year((local.year - 1).div_euclid(100) * 100 + 1),
        "millennium" => new_year((local.year - 1).div_euclid(1000) * 1000 + 1),
        _ => Err(unknown_unit(&unit, Type::Timestamptz)),
    }
}
