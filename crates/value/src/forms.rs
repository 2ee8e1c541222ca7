//! The alternative text forms that a session can choose. Each of them is also accepted as input.

use crate::Interval;
use crate::datetime::Clock;
use crate::value::append;

/// What `bytea_output`, `IntervalStyle` and `extra_float_digits` ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forms {
    pub bytea: ByteaForm,
    pub interval: IntervalForm,
    /// If set, floats are rounded to this many digits fewer than their type always preserves.
    /// `None` prints the shortest exact form.
    pub float_digits_dropped: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ByteaForm {
    #[default]
    Hex,
    Escape,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IntervalForm {
    #[default]
    Postgres,
    Verbose,
    Iso8601,
    SqlStandard,
}

impl IntervalForm {
    pub(crate) fn write(self, interval: Interval, out: &mut Vec<u8>) {
        match self {
            IntervalForm::Postgres => append(out, interval),
            IntervalForm::Verbose => write_verbose(Parts::of(interval), out),
            IntervalForm::Iso8601 => write_iso_8601(Parts::of(interval), out),
            IntervalForm::SqlStandard => write_sql_standard(interval, out),
        }
    }
}

/// The SQL standard allows either years and months, or days and a time, with a single sign. Any
/// other interval is written with all three parts, each with its own sign.
fn write_sql_standard(Interval { months, days, micros }: Interval, out: &mut Vec<u8>) {
    let fields = [months.into(), days.into(), micros];
    let [month_sign, day_sign, time_sign] = fields.map(|field| if field < 0 { '-' } else { '+' });
    let is_negative = fields.iter().any(|field| *field < 0);
    let is_positive = fields.iter().any(|field| *field > 0);
    let years = format!("{}-{}", months.unsigned_abs() / 12, months.unsigned_abs() % 12);
    let days = days.unsigned_abs();
    let clock = Clock(micros.unsigned_abs()).to_string();
    let clock = clock.strip_prefix('0').unwrap_or(&clock);
    let sign = if is_negative { "-" } else { "" };
    match fields {
        [0, 0, 0] => out.push(b'0'),
        [_, 0, 0] => append(out, format_args!("{sign}{years}")),
        [0, 0, _] => append(out, format_args!("{sign}{clock}")),
        [0, _, _] if is_negative != is_positive => {
            append(out, format_args!("{sign}{days} {clock}"))
        }
        _ => append(out, format_args!("{month_sign}{years} {day_sign}{days} {time_sign}{clock}")),
    }
}

/// Years, months, days, hours, minutes and seconds, each in millionths.
struct Parts([i64; 6]);

const ONE: i64 = 1_000_000;

impl Parts {
    fn of(Interval { months, days, micros }: Interval) -> Parts {
        let months = i64::from(months);
        let minutes = micros / (60 * ONE);
        let [years, months, days, hours, minutes] =
            [months / 12, months % 12, days.into(), minutes / 60, minutes % 60].map(|n| n * ONE);
        Parts([years, months, days, hours, minutes, micros % (60 * ONE)])
    }
}

/// Writes a number of millionths as a decimal, without trailing zeros.
fn write_millionths(number: i64, out: &mut Vec<u8>) {
    let sign = if number < 0 { "-" } else { "" };
    let size = number.abs();
    append(out, format_args!("{sign}{}", size / ONE));
    if size % ONE != 0 {
        append(out, format_args!(".{:06}", size % ONE));
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Writes the `postgres_verbose` form. If the first nonzero part is negative, all parts are negated
/// and `ago` is added.
fn write_verbose(Parts(parts): Parts, out: &mut Vec<u8>) {
    let Some(sign) = parts.iter().find(|part| **part != 0).map(|first| first.signum()) else {
        return append(out, "@ 0");
    };
    out.push(b'@');
    for (part, unit) in parts.into_iter().zip(["year", "mon", "day", "hour", "min", "sec"]) {
        if part != 0 {
            out.push(b' ');
            write_millionths(part * sign, out);
            let is_one = part * sign == ONE || unit == "sec" && part.abs() == ONE;
            append(out, format_args!(" {unit}{}", if is_one { "" } else { "s" }));
        }
    }
    append(out, if sign < 0 { " ago" } else { "" });
}

fn write_iso_8601(Parts(parts): Parts, out: &mut Vec<u8>) {
    if parts == [0; 6] {
        return append(out, "PT0S");
    }
    out.push(b'P');
    for (index, (part, unit)) in parts.into_iter().zip(*b"YMDHMS").enumerate() {
        // `T` separates the date from the time, if there is a time.
        if index == 3 && parts[3..] != [0; 3] {
            out.push(b'T');
        }
        if part != 0 {
            write_millionths(part, out);
            out.push(unit);
        }
    }
}
