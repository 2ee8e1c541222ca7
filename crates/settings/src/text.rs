//! Validators for string settings. Each returns the value in the form that is stored and shown.

use std::net::IpAddr;

use jiff::tz::TimeZone;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Zone;

use crate::ConnInfo;
use crate::kind::invalid_value;
use crate::quantity::split_while;

const NAME_BYTES_MAX: usize = 63;

pub(crate) fn any(_name: &str, text: &str) -> Result<String> {
    Ok(text.to_owned())
}

/// Cleans a name that appears in logs and views. It is truncated to 63 bytes, and every byte that
/// is not printable ASCII is escaped.
pub(crate) fn label(_name: &str, text: &str) -> Result<String> {
    let mut label = String::new();
    for byte in text[..text.floor_char_boundary(NAME_BYTES_MAX)].bytes() {
        match byte {
            b' '..=b'~' => label.push(char::from(byte)),
            _ => label.push_str(&format!("\\x{byte:02x}")),
        }
    }
    Ok(label)
}

pub(crate) fn is_host_name(host: &str) -> bool {
    let in_name = |next: char| next.is_ascii_alphanumeric() || "-_.".contains(next);
    !host.is_empty() && host.chars().all(in_name)
}

pub(crate) fn host_names(name: &str, text: &str) -> Result<String> {
    if text.is_empty() || text.split(',').map(str::trim).all(is_host_name) {
        return Ok(text.to_owned());
    }
    Err(invalid_value(name, text).hint("List names, without ports, and with commas between."))
}

pub(crate) fn log_destination(name: &str, text: &str) -> Result<String> {
    let known = ["stderr", "jsonlog"].into_iter().find(|known| known.eq_ignore_ascii_case(text));
    known.map(str::to_owned).ok_or_else(|| invalid_value(name, text).hint("Use stderr or jsonlog."))
}

pub(crate) fn listen_addresses(name: &str, text: &str) -> Result<String> {
    for host in text.split(',').map(str::trim) {
        if !(is_host_name(host) || host == "*" || host.parse::<IpAddr>().is_ok()) {
            return Err(invalid_value(name, text)
                .hint("List names or addresses with commas between, or write '*' for all."));
        }
    }
    Ok(text.to_owned())
}

pub(crate) fn tls_version(name: &str, text: &str) -> Result<String> {
    let known = ["TLSv1.2", "TLSv1.3"].into_iter().find(|known| known.eq_ignore_ascii_case(text));
    known
        .map(str::to_owned)
        .ok_or_else(|| invalid_value(name, text).hint("Use TLSv1.2 or TLSv1.3."))
}

pub(crate) fn connection_string(name: &str, text: &str) -> Result<String> {
    // The text is left out of the error, as it may hold a password.
    ConnInfo::parse(text).map_err(|cause| {
        let code = match cause.code {
            SqlState::FEATURE_NOT_SUPPORTED => cause.code,
            _ => SqlState::INVALID_PARAMETER_VALUE,
        };
        let message = format!("invalid value for parameter \"{name}\": {}", cause.message);
        let error = Error::new(code, message);
        match &cause.hint {
            Some(hint) => error.hint(hint),
            None => error,
        }
    })?;
    Ok(text.to_owned())
}

pub(crate) fn slot_name(name: &str, text: &str) -> Result<String> {
    let message = || invalid_value(name, text).message.clone();
    if text.len() > NAME_BYTES_MAX {
        return Err(Error::new(SqlState::NAME_TOO_LONG, message())
            .hint(format!("A slot's name has at most {NAME_BYTES_MAX} characters.")));
    }
    if !text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
        return Err(Error::new(SqlState::INVALID_NAME, message())
            .hint("A slot's name is made of lower case letters, digits and underscores."));
    }
    Ok(text.to_owned())
}

pub(crate) fn identifier_list(name: &str, text: &str) -> Result<String> {
    match split_identifiers(text) {
        Some(_) => Ok(text.to_owned()),
        None => Err(invalid_value(name, text).hint("Separate the names with single commas.")),
    }
}

/// Reads `a, "B c"`. Names without quotes are folded to lower case.
pub fn split_identifiers(text: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        if !names.is_empty() {
            rest = rest.strip_prefix(',')?.trim_start();
        }
        let mut name = String::new();
        if rest.starts_with('"') {
            while let Some(quoted) = rest.strip_prefix('"') {
                let (part, after) = quoted.split_once('"')?;
                name.push_str(part);
                // Two quotes in a row stand for one quote in the name.
                if after.starts_with('"') {
                    name.push('"');
                }
                rest = after;
            }
        } else {
            let (bare, after) = split_while(rest, |next| next != ',' && !next.is_whitespace());
            if bare.is_empty() {
                return None;
            }
            name = bare.to_ascii_lowercase();
            rest = after;
        }
        names.push(name);
        rest = rest.trim_start();
    }
    Some(names)
}

pub(crate) fn time_zone(name: &str, text: &str) -> Result<String> {
    const OFFSET_HOURS_MAX: f64 = 24.0;
    let canonical = match text.parse::<f64>() {
        // A number counts hours east of Greenwich, whereas the POSIX form counts west.
        Ok(hours) if hours.abs() <= OFFSET_HOURS_MAX => {
            let minutes = (hours.abs() * 60.0).round() as u32;
            let offset = match (minutes / 60, minutes % 60) {
                (hours, 0) => format!("{hours:02}"),
                (hours, minutes) => format!("{hours:02}:{minutes:02}"),
            };
            let (east, west) = if hours < 0.0 { ('-', '+') } else { ('+', '-') };
            format!("<{east}{offset}>{west}{offset}")
        }
        _ => TimeZone::get(text)
            .ok()
            .and_then(|zone| zone.iana_name().map(str::to_owned))
            .unwrap_or_else(|| text.to_ascii_uppercase()),
    };
    match Zone::named(&canonical) {
        Some(_) => Ok(canonical),
        None => Err(invalid_value(name, text).hint("Name a time zone, such as Europe/Paris.")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_zones_are_named_and_placed_as_postgresql_does() {
        for (text, shown, minutes_east) in [
            ("utc", "UTC", 0),
            ("-3.5", "<-03:30>+03:30", -210),
            ("2", "<+02>-02", 120),
            ("+02:00", "+02:00", -120),
            ("utc+3", "UTC+3", -180),
            ("GMT-05:30", "GMT-05:30", 330),
        ] {
            assert_eq!(time_zone("TimeZone", text).as_deref(), Ok(shown));
            let offset = Zone::named(shown).unwrap().offset_at(wakeline_types::Timestamp(0));
            assert_eq!(offset, minutes_east * 60, "{text}");
        }
        for text in ["", "Mars/Olympus", "../../etc/passwd", "NaN", "1e9", "Etc/Unknown"] {
            assert!(time_zone("TimeZone", text).is_err(), "{text}");
        }
    }

    #[test]
    fn identifier_lists_keep_what_is_quoted() {
        let names = split_identifiers(r#" "$user" , Public,"a""B,c","""#).unwrap();
        assert_eq!(names, ["$user", "public", "a\"B,c", ""]);
        for text in ["a,,b", "a,", ",a", "a b", "\"a"] {
            assert_eq!(split_identifiers(text), None, "{text}");
        }
    }

    #[test]
    fn names_and_addresses_may_be_listened_on() {
        assert!(listen_addresses("l", "localhost, 127.0.0.2,::1,*,db-1.example.com").is_ok());
        for text in ["", "a,,b", "10.0.0.0/8", "localhost:5432"] {
            let error = listen_addresses("l", text).unwrap_err();
            assert_eq!(error.code, SqlState::INVALID_PARAMETER_VALUE, "{text}");
        }
    }
}
