//! The settings of a connection that change how values are written and read.

use jiff::tz::{Offset, TimeZone};
use wakeline_types::{Error, Result, SqlState, Timestamp};

use crate::Forms;
use crate::calendar::{DAY_MICROS, DAYS_IN_400_YEARS, LocalTime, SECOND_MICROS};
use crate::number::split_sign;

#[derive(Clone, Debug)]
pub struct Style {
    time_zone: TimeZone,
    pub forms: Forms,
}

impl Default for Style {
    fn default() -> Style {
        Style::in_zone(TimeZone::UTC)
    }
}

impl Style {
    /// Takes what the `TimeZone` setting takes: an IANA name, hours east of Greenwich, or a POSIX
    /// rule, whose offsets count westward.
    pub fn new(time_zone: &str) -> Result<Style> {
        let fixed = |seconds| Offset::from_seconds(seconds).ok().map(TimeZone::fixed);
        let hours = || time_zone.parse::<f64>().ok().filter(|hours| hours.is_finite());
        let zone = hours()
            .map(|hours| fixed((hours * 3600.0) as i32))
            .unwrap_or_else(|| Style::named(time_zone).map(|style| style.time_zone))
            .or_else(|| fixed(-parse_offset(time_zone)?));
        zone.map(Style::in_zone).ok_or_else(|| {
            let message = format!("invalid value for parameter \"TimeZone\": \"{time_zone}\"");
            Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("Use a name such as UTC or Europe/Paris.")
        })
    }

    /// Takes what `AT TIME ZONE` takes, where even a bare offset counts westward.
    pub fn at_zone(name: &str) -> Result<Style> {
        let fixed = || Offset::from_seconds(-parse_offset(name)?).ok().map(TimeZone::fixed);
        Style::named(name).or_else(|| fixed().map(Style::in_zone)).ok_or_else(|| {
            let message = format!("time zone \"{name}\" not recognized");
            Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
        })
    }

    pub fn in_zone(time_zone: TimeZone) -> Style {
        Style { time_zone, forms: Forms::default() }
    }

    pub(crate) fn named(name: &str) -> Option<Style> {
        let zone = TimeZone::get(name).or_else(|_| TimeZone::posix(name)).ok();
        zone.filter(|zone| !zone.is_unknown()).map(Style::in_zone)
    }

    /// The seconds by which local clocks are ahead of UTC at a finite time.
    pub fn offset_at(&self, at: Timestamp) -> i32 {
        // The zone database ends in the year 9999, but its rules repeat with the calendar.
        const CYCLE_MICROS: i64 = DAYS_IN_400_YEARS * DAY_MICROS;
        let micros =
            if at.0 > 2 * CYCLE_MICROS { CYCLE_MICROS + at.0 % CYCLE_MICROS } else { at.0 };
        let unix_seconds = Timestamp(micros).unix_micros().div_euclid(SECOND_MICROS);
        let instant = jiff::Timestamp::from_second(unix_seconds).unwrap_or(jiff::Timestamp::MIN);
        self.time_zone.to_offset(instant).seconds()
    }

    /// What local clocks show at a finite time.
    pub fn local_time(&self, at: Timestamp) -> LocalTime {
        LocalTime::from_micros(at.0 + i64::from(self.offset_at(at)) * SECOND_MICROS)
    }

    /// When local clocks show `local`. A time that they skip is read with the offset from before
    /// the change, and one that they show twice with the offset from after it.
    pub fn instant(&self, local: LocalTime) -> Result<Timestamp> {
        let wall = local.at_offset(0)?.0;
        let [before, after] =
            [-DAY_MICROS, DAY_MICROS].map(|shift| self.offset_at(Timestamp(wall + shift)));
        let later_reading = Timestamp(wall - i64::from(after) * SECOND_MICROS);
        local.at_offset(if self.offset_at(later_reading) == after { after } else { before })
    }
}

/// Reads `+HH`, `+HHMM`, `+HH:MM` or `+HH:MM:SS` as seconds.
pub(crate) fn parse_offset(text: &str) -> Option<i32> {
    let (negative, digits) = split_sign(text);
    if !digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b':') {
        return None;
    }
    let parts: Vec<u16> = digits.split(':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let [hours, minutes, seconds] = match parts[..] {
        [joined] if digits.len() > 2 => [joined / 100, joined % 100, 0],
        [hours] => [hours, 0, 0],
        [hours, minutes] => [hours, minutes, 0],
        [hours, minutes, seconds] => [hours, minutes, seconds],
        _ => return None,
    }
    .map(i32::from);
    let total = hours * 3600 + minutes * 60 + seconds;
    (minutes < 60 && seconds < 60).then_some(if negative { -total } else { total })
}
