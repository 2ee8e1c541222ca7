//! PostgreSQL's tuning settings, which configure components that this server does not have.
//!
//! They are validated, stored and shown as in PostgreSQL, so that its files, clients and scripts
//! work here. They have no effect, so a value that could change a result is refused.

mod table;

use wakeline_types::Result;

use self::table::TUNING;
use crate::kind::{Kind, Switch, Text, booleans, invalid_value, unsupported_value};
use crate::quantity::{Number, Real, Unit};
use crate::{Context, SettingRow, Settings, Shape, text};

const DESCRIPTION: &str = "Changes nothing, as it tunes a part of PostgreSQL that is not here.";

pub(crate) struct Tuning {
    pub name: &'static str,
    pub context: Context,
    /// PostgreSQL's default value.
    default: &'static str,
    values: Values,
}

/// What a setting accepts.
enum Values {
    Bool,
    Integer(Unit, i64, i64),
    Fraction(Unit, f64, f64),
    OneOf(&'static [&'static str]),
    Any,
    /// Any text. Only roles that may read all settings can see the value.
    Private,
    /// Only the default value, because other values would change results.
    Default(&'static Values),
    /// One of these names. Any other would refer to a locale, a tablespace or a similar object that
    /// this server lacks. A file may use any name, because `initdb` writes the locales of its own
    /// machine.
    Present(&'static [&'static str]),
}

/// A checked value.
pub(crate) struct Reading {
    /// As `SHOW` gives it.
    shown: String,
    /// As `pg_settings` gives it.
    bare: String,
    shape: Shape,
}

/// Whether `name` is a tuning setting whose value is visible only to roles that may read all
/// settings.
pub fn is_private_tuning(name: &str) -> bool {
    Tuning::find(name).is_some_and(|tuning| matches!(tuning.values, Values::Private))
}

impl Tuning {
    pub fn find(name: &str) -> Option<&'static Tuning> {
        TUNING.iter().find(|tuning| tuning.name.eq_ignore_ascii_case(name))
    }

    pub fn read(&self, text: &str) -> Result<Reading> {
        self.read_as(&self.values, text)
    }

    pub fn is_harmless_in_file(&self, text: &str) -> bool {
        !matches!(self.values, Values::Default(_)) || self.read(text).is_ok()
    }

    pub fn show(&self, settings: &Settings) -> String {
        self.value_in(settings).shown
    }

    /// The setting's row in `pg_settings`. `reset` holds the values that `RESET` would give.
    pub fn row(&self, current: &Settings, reset: &Settings) -> SettingRow {
        let Reading { shown, bare, shape } = self.value_in(current);
        SettingRow {
            name: self.name,
            value: shown,
            setting: bare,
            description: DESCRIPTION.to_owned(),
            context: self.context.as_str(),
            shape,
            boot_value: self.default.to_owned(),
            reset_value: self.value_in(reset).bare,
        }
    }

    fn value_in(&self, settings: &Settings) -> Reading {
        let text = settings.tuning.get(self.name).map_or(self.default, String::as_str);
        self.read(text).expect("a value that has been checked")
    }

    fn read_as(&self, values: &Values, text: &str) -> Result<Reading> {
        match *values {
            Values::Bool => self.read_with(Switch, text),
            Values::Integer(unit, min, max) => self.read_with::<i64>(Number(unit, min..=max), text),
            Values::Fraction(unit, min, max) => self.read_with(Real(unit, min..=max), text),
            Values::OneOf(words) => self.read_with(Word(words), text),
            Values::Any | Values::Private => self.read_with(Text(text::any), text),
            Values::Default(values) => {
                let reading = self.read_as(values, text)?;
                match reading.shown.eq_ignore_ascii_case(self.default) {
                    true => Ok(reading),
                    false => Err(unsupported_value(self.name, text, self.default)),
                }
            }
            Values::Present(names) if names.iter().any(|name| name.eq_ignore_ascii_case(text)) => {
                self.read_as(&Values::Any, text)
            }
            Values::Present(_) => Err(unsupported_value(self.name, text, self.default)),
        }
    }

    fn read_with<T>(&self, kind: impl Kind<T>, text: &str) -> Result<Reading> {
        let value = kind.parse(self.name, text)?;
        Ok(Reading { shown: kind.show(&value), bare: kind.show_bare(&value), shape: kind.shape() })
    }
}

/// One of these words. Where `on` and `off` are among them, their other spellings are accepted.
struct Word(&'static [&'static str]);

impl Kind<&'static str> for Word {
    fn parse(&self, name: &str, text: &str) -> Result<&'static str> {
        let mut synonyms = booleans("on", "off").into_iter();
        let synonym = synonyms.find(|(synonym, _)| synonym.eq_ignore_ascii_case(text));
        let wanted = synonym.map_or(text, |(_, word)| word);
        self.0.iter().copied().find(|word| word.eq_ignore_ascii_case(wanted)).ok_or_else(|| {
            invalid_value(name, text).hint(format!("Available values: {}.", self.0.join(", ")))
        })
    }

    fn show(&self, value: &&'static str) -> String {
        (*value).to_owned()
    }

    fn shape(&self) -> Shape {
        Shape::Enum(self.0.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_is_valid_and_no_name_is_one_of_ours() {
        for tuning in TUNING {
            assert_eq!(tuning.read(tuning.default).unwrap().bare, tuning.default);
            let ours = crate::definitions().iter().any(|ours| ours.name == tuning.name);
            assert!(!ours, "{}", tuning.name);
        }
    }
}
