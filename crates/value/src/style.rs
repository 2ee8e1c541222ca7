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
    /// This follows from the database's locale, and is no setting.
    pub casing: Casing,
}

/// Which characters count as letters, and so have a case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Casing {
    /// The locale `C`.
    #[default]
    Ascii,
    /// The locale `C.UTF-8`, in which a character's other case is always one character.
    Unicode,
}

impl Casing {
    pub fn lower(self, character: char) -> char {
        match self {
            Casing::Ascii => character.to_ascii_lowercase(),
            // Only the dotted capital I has a longer lower case, whose first character is right.
            Casing::Unicode => character.to_lowercase().next().unwrap_or(character),
        }
    }

    pub fn upper(self, character: char) -> char {
        let mut mapped = character.to_uppercase();
        match (self, mapped.next(), mapped.next()) {
            (Casing::Ascii, ..) => character.to_ascii_uppercase(),
            (_, Some(only), None) => only,
            _ => character,
        }
    }

    pub fn is_alphanumeric(self, character: char) -> bool {
        character.is_ascii_alphanumeric() || self == Casing::Unicode && character.is_alphabetic()
    }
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
            casing: Casing::default(),
        }
    }

    /// This style with ISO dates, for output that ignores `DateStyle`, such as JSON.
    pub fn with_iso_dates(&self) -> Style {
        Style { dates: DateStyle { form: DateForm::Iso, ..self.dates }, ..self.clone() }
    }
}
