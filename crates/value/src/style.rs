//! The settings of a connection that change how values are written and read.

use wakeline_types::{Error, Result, SqlState};

use crate::{DateForm, DateStyle, Forms, TextEncoding, Zone};

#[derive(Clone, Debug)]
pub struct Style {
    pub zone: Zone,
    pub dates: DateStyle,
    pub forms: Forms,
    /// The client's encoding. Values are always written as UTF-8, and converted when they are sent.
    pub encoding: TextEncoding,
}

impl Default for Style {
    fn default() -> Style {
        Style::in_zone(Zone::utc())
    }
}

impl Style {
    /// Creates a style for a value of the `TimeZone` setting: an IANA name, hours east of
    /// Greenwich, or a POSIX rule, whose offsets count westward.
    pub fn new(time_zone: &str) -> Result<Style> {
        let zone = match time_zone.parse::<f64>() {
            Ok(hours) if hours.abs() <= 24.0 => Some(Zone::fixed((hours * 3600.0) as i32)),
            _ => Zone::named(time_zone),
        };
        zone.map(Style::in_zone).ok_or_else(|| {
            let message = format!("invalid value for parameter \"TimeZone\": \"{time_zone}\"");
            Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("Use a name such as UTC or Europe/Paris.")
        })
    }

    pub fn in_zone(zone: impl Into<Zone>) -> Style {
        Style {
            zone: zone.into(),
            dates: DateStyle::default(),
            forms: Forms::default(),
            encoding: TextEncoding::UTF8,
        }
    }

    /// This style with ISO dates, for output that ignores `DateStyle`, such as JSON.
    pub fn with_iso_dates(&self) -> Style {
        Style { dates: DateStyle { form: DateForm::Iso, ..self.dates }, ..self.clone() }
    }
}
