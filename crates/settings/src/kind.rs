//! The [`Kind`] trait, which parses and shows the values of a setting, and its simplest
//! implementations.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{DateStyle, TextEncoding};

/// Parses and shows values of type `T`. `name` is the name of the setting, for error messages.
pub(crate) trait Kind<T> {
    fn parse(&self, name: &str, text: &str) -> Result<T>;

    /// The form that `SHOW` gives. It parses back to the same value.
    fn show(&self, value: &T) -> String;

    /// The form that `pg_settings` gives, in which a quantity is a plain number without a unit
    /// suffix.
    fn show_bare(&self, value: &T) -> String {
        self.show(value)
    }

    fn shape(&self) -> Shape;
}

/// The values that a setting accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shape {
    Bool,
    Integer {
        unit: Option<&'static str>,
        min: i64,
        max: i64,
    },
    /// The limits are formatted as `pg_settings` shows them.
    Real {
        unit: Option<&'static str>,
        min: String,
        max: String,
    },
    Enum(Vec<&'static str>),
    String,
}

impl Shape {
    /// The `unit` column of `pg_settings`.
    pub fn unit(&self) -> Option<&'static str> {
        match self {
            Shape::Integer { unit, .. } | Shape::Real { unit, .. } => *unit,
            Shape::Bool | Shape::Enum(_) | Shape::String => None,
        }
    }

    /// The `vartype` column of `pg_settings`.
    pub fn type_name(&self) -> &'static str {
        match self {
            Shape::Bool => "bool",
            Shape::Integer { .. } => "integer",
            Shape::Real { .. } => "real",
            Shape::Enum(_) => "enum",
            Shape::String => "string",
        }
    }
}

pub(crate) fn invalid_value(name: &str, text: &str) -> Error {
    let message = format!("invalid value for parameter \"{name}\": \"{text}\"");
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

pub(crate) fn unsupported_value(name: &str, text: &str, supported: &str) -> Error {
    Error::unsupported(format_args!("{name} = '{text}'"))
        .hint(format!("The supported value is '{supported}'."))
}

pub(crate) struct Switch;

impl Kind<bool> for Switch {
    fn parse(&self, name: &str, text: &str) -> Result<bool> {
        let word = text.to_ascii_lowercase();
        let begins = |whole: &str| !word.is_empty() && whole.starts_with(&word);
        let on = ["on", "true", "yes", "1"].into_iter().any(begins);
        let off = ["off", "false", "no", "0"].into_iter().any(begins);
        if on == off {
            let message = format!("parameter \"{name}\" requires a Boolean value");
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint(format!("Write on or off instead of \"{text}\".")));
        }
        Ok(on)
    }

    fn show(&self, value: &bool) -> String {
        if *value { "on" } else { "off" }.to_owned()
    }

    fn shape(&self) -> Shape {
        Shape::Bool
    }
}

/// An enum with a word for each value.
pub(crate) trait Words: Copy + PartialEq + 'static {
    const WORDS: &'static [(&'static str, Self)];
    /// Other spellings, which are accepted but never shown.
    const SYNONYMS: &'static [(&'static str, Self)] = &[];
    /// Words that PostgreSQL accepts and we cannot honour.
    const UNSUPPORTED: &'static [&'static str] = &[];

    fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(_, value)| *value == self).expect("every value has a word").0
    }
}

/// The other ways to write `on` and `off`.
pub(crate) const fn booleans<T: Copy>(on: T, off: T) -> [(&'static str, T); 6] {
    [("true", on), ("yes", on), ("1", on), ("false", off), ("no", off), ("0", off)]
}

pub(crate) struct Choice;

impl<T: Words> Kind<T> for Choice {
    fn parse(&self, name: &str, text: &str) -> Result<T> {
        let mut known = T::WORDS.iter().chain(T::SYNONYMS);
        if let Some((_, value)) = known.find(|(word, _)| word.eq_ignore_ascii_case(text)) {
            return Ok(*value);
        }
        let error = match T::UNSUPPORTED.iter().any(|word| word.eq_ignore_ascii_case(text)) {
            true => Error::unsupported(format_args!("{name} = '{text}'")),
            false => invalid_value(name, text),
        };
        Err(error.hint(format!("Available values: {}.", words::<T>().join(", "))))
    }

    fn show(&self, value: &T) -> String {
        value.word().to_owned()
    }

    fn shape(&self) -> Shape {
        Shape::Enum(words::<T>())
    }
}

fn words<T: Words>() -> Vec<&'static str> {
    T::WORDS.iter().map(|(word, _)| *word).collect()
}

/// The kind of `DateStyle`. A value may give only the output format, or only the field order.
pub(crate) struct Dates;

impl Dates {
    /// Applies `text` to the `current` style. The word `default` stands for `reset`.
    pub(crate) fn change(current: DateStyle, text: &str, reset: DateStyle) -> Result<DateStyle> {
        current.changed(text, reset).ok_or_else(|| {
            invalid_value("DateStyle", text)
                .hint("Name one of ISO, SQL, Postgres and German, or one of MDY, DMY and YMD, or one of each.")
        })
    }
}

impl Kind<DateStyle> for Dates {
    fn parse(&self, _: &str, text: &str) -> Result<DateStyle> {
        Dates::change(DateStyle::default(), text, DateStyle::default())
    }

    fn show(&self, value: &DateStyle) -> String {
        value.to_string()
    }

    fn shape(&self) -> Shape {
        Shape::String
    }
}

/// A string setting. The function validates a value, and returns it in canonical form.
pub(crate) struct Text(pub fn(name: &str, text: &str) -> Result<String>);

impl Kind<String> for Text {
    fn parse(&self, name: &str, text: &str) -> Result<String> {
        self.0(name, text)
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn shape(&self) -> Shape {
        Shape::String
    }
}

pub(crate) struct EncodingName;

impl Kind<TextEncoding> for EncodingName {
    fn parse(&self, name: &str, text: &str) -> Result<TextEncoding> {
        TextEncoding::named(text)?.ok_or_else(|| {
            invalid_value(name, text).hint("Name an encoding, such as UTF8, LATIN1 or WIN1252.")
        })
    }

    fn show(&self, value: &TextEncoding) -> String {
        value.name().to_owned()
    }

    fn shape(&self) -> Shape {
        Shape::String
    }
}

/// A setting that supports only one value, in any spelling that the inner kind accepts.
pub(crate) struct Only<K>(pub K, pub &'static str);

impl<T, K: Kind<T>> Kind<T> for Only<K> {
    fn parse(&self, name: &str, text: &str) -> Result<T> {
        let Only(kind, supported) = self;
        let value = kind.parse(name, text)?;
        match kind.show(&value).eq_ignore_ascii_case(supported) {
            true => kind.parse(name, supported),
            false => Err(unsupported_value(name, text, supported)),
        }
    }

    fn show(&self, value: &T) -> String {
        self.0.show(value)
    }

    fn show_bare(&self, value: &T) -> String {
        self.0.show_bare(value)
    }

    fn shape(&self) -> Shape {
        self.0.shape()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_takes_any_unambiguous_beginning() {
        for (text, value) in [("ON", true), ("tr", true), ("1", true), ("of", false), ("n", false)]
        {
            assert_eq!(Switch.parse("s", text), Ok(value), "{text}");
        }
        for text in ["", "o", "2", "onn"] {
            assert!(Switch.parse("s", text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_single_valued_setting_tells_nonsense_from_the_unsupported() {
        let kind = Only(Switch, "on");
        assert_eq!(kind.parse("s", "yes"), Ok(true));
        assert_eq!(kind.parse("s", "no").unwrap_err().code, SqlState::FEATURE_NOT_SUPPORTED);
        assert_eq!(kind.parse("s", "maybe").unwrap_err().code, SqlState::INVALID_PARAMETER_VALUE);
    }
}
