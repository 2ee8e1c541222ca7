//! A past time, as people type it: `2 hours ago`, or `2030-12-31 23:59:59+00`.

use jiff::tz::TimeZone;
use jiff::{Span, ZonedDateTime};
use wakeline_types::Timestamp;
use wakeline_value::{Style, Value, Zone};

/// The zone of this machine, in which a time without one is read and every time is shown.
fn local_style() -> Style {
    let now = ZonedDateTime::now();
    let named = TimeZone::system().iana_name().and_then(Zone::named);
    Style::in_zone(named.unwrap_or_else(|| Zone::fixed(now.offset().seconds())))
}

pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    // A span can only mean the past here, with or without its "ago".
    let before_now = |span: Span| ZonedDateTime::now().checked_sub(span.abs()).ok();
    let time = match text.to_lowercase().parse::<Span>() {
        Ok(span) => {
            before_now(span).map(|it| Timestamp::from_unix_micros(it.timestamp().as_microsecond()))
        }
        Err(_) => wakeline_settings::parse_time(text, &local_style()),
    };
    match time {
        Some(time) if time > Timestamp::now() => {
            Err("that time has not come yet; does it need its zone, such as +02?")
        }
        Some(time) => Ok(time),
        None => Err("write a time such as '2 hours ago' or '2030-12-31 23:59:59+00'"),
    }
}

/// Writes a time with its zone, so that it also serves as an SQL literal.
pub fn show(time: Timestamp) -> String {
    Value::from(time).to_text(&local_style()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_is_counted_back_from_now_however_it_is_written() {
        for text in ["2 hours ago", "2h", " 2 Hours Ago ", "120 minutes ago", "1h 60m ago"] {
            let time = parse(text).unwrap();
            assert_eq!(Timestamp::now().since(time).as_secs() / 60, 120, "{text}");
        }
    }

    #[test]
    fn a_time_must_be_past_and_must_have_one_meaning() {
        for text in ["2000-01-01 02:00:01+02", "2000-01-01T00:00:01Z"] {
            assert_eq!(parse(text), Ok(Timestamp(1_000_000)));
        }
        assert_eq!(parse(&show(Timestamp(7))), Ok(Timestamp(7)));
        for text in ["2999-01-01", "3/5/2024", "infinity", "soon", ""] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
