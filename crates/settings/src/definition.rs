//! The definition of a setting, and the lookup of settings by name.

use wakeline_types::{Error, Result, SqlState};

use crate::table::TABLE;
use crate::tuning::Tuning;
use crate::{Settings, Shape};

/// The longest value that any setting takes.
const VALUE_BYTES_MAX: usize = 64 << 10;

/// When a setting may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Context {
    /// Never. The setting only reports a fact.
    Internal,
    /// When the server starts.
    Start,
    /// Also when the files are reloaded.
    Reload,
    /// Also in a superuser's start-up message.
    Connect,
    /// Also in a superuser's session, with `SET`.
    Superuser,
    /// Also in anyone's session.
    User,
}

impl Context {
    /// The `context` column of `pg_settings`.
    pub fn as_str(self) -> &'static str {
        match self {
            Context::Internal => "internal",
            Context::Start => "postmaster",
            Context::Reload => "sighup",
            Context::Connect => "superuser-backend",
            Context::Superuser => "superuser",
            Context::User => "user",
        }
    }

    /// Fails unless the setting `name`, which has this context, may change on `occasion`.
    pub(crate) fn check_changeable(self, name: &str, occasion: Context) -> Result<()> {
        let (refusal, hint) = match self {
            context if context >= occasion => return Ok(()),
            Context::Internal => ("changed", "It can only be shown."),
            Context::Start => {
                ("changed without restarting the server", "It is read at start-up only.")
            }
            Context::Reload => {
                ("changed now", "Use ALTER SYSTEM, and then SELECT pg_reload_conf().")
            }
            Context::Connect => {
                ("set after connection start", "Put it among the options of the connection.")
            }
            Context::Superuser | Context::User => return Err(for_superusers(name)),
        };
        let message = format!("parameter \"{name}\" cannot be {refusal}");
        Err(Error::new(SqlState::CANT_CHANGE_RUNTIME_PARAM, message).hint(hint))
    }
}

pub(crate) fn for_superusers(name: &str) -> Error {
    let message = format!("permission denied to set parameter \"{name}\"");
    Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message).hint("Only a superuser may set it.")
}

#[derive(Debug)]
pub struct Definition {
    pub name: &'static str,
    pub context: Context,
    /// Whether clients are told of each change with a ParameterStatus message.
    pub reported: bool,
    /// As `SHOW` gives it.
    pub default: &'static str,
    /// The lines of the doc comment on the setting's field in [`Settings`].
    pub(crate) documentation: &'static [&'static str],
    pub(crate) shape: fn() -> Shape,
    pub(crate) parse_into: fn(&mut Settings, name: &str, text: &str) -> Result<()>,
    pub(crate) copy: fn(from: &Settings, to: &mut Settings),
    pub(crate) show: fn(&Settings) -> String,
    pub(crate) show_bare: fn(&Settings) -> String,
}

impl Definition {
    pub fn description(&self) -> String {
        self.documentation.concat().trim_start().to_owned()
    }

    pub fn shape(&self) -> Shape {
        (self.shape)()
    }

    /// Parses `text` and stores it in `settings`, which is unchanged if the value is invalid.
    pub(crate) fn assign(&self, settings: &mut Settings, text: &str) -> Result<()> {
        check_length(self.name, text)?;
        (self.parse_into)(settings, self.name, text)
    }
}

/// Every setting, grouped by subject.
pub fn definitions() -> &'static [Definition] {
    TABLE
}

/// What a name refers to.
pub(crate) enum Parameter {
    Known(&'static Definition),
    Tuning(&'static Tuning),
    /// A custom setting, in which an application stores any string. Its name contains a dot, and is
    /// kept in lower case.
    Custom(String),
}

impl Parameter {
    pub(crate) fn find(name: &str) -> Result<Parameter> {
        if let Some(definition) = TABLE.iter().find(|known| known.name.eq_ignore_ascii_case(name)) {
            return Ok(Parameter::Known(definition));
        }
        if !name.contains('.') {
            return Tuning::find(name).map(Parameter::Tuning).ok_or_else(|| unrecognized(name));
        }
        check_length("name", name)?;
        if !name.split('.').all(is_identifier) {
            let message = format!("invalid configuration parameter name \"{name}\"");
            return Err(Error::new(SqlState::INVALID_NAME, message)
                .hint("A name of your own is identifiers joined by dots, such as app.tenant."));
        }
        Ok(Parameter::Custom(name.to_ascii_lowercase()))
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Parameter::Known(definition) => definition.name,
            Parameter::Tuning(tuning) => tuning.name,
            Parameter::Custom(name) => name,
        }
    }

    pub(crate) fn context(&self) -> Context {
        match self {
            Parameter::Known(definition) => definition.context,
            Parameter::Tuning(tuning) => tuning.context,
            Parameter::Custom(_) => Context::User,
        }
    }

    pub(crate) fn check_changeable(&self, occasion: Context) -> Result<()> {
        self.context().check_changeable(self.name(), occasion)
    }

    pub(crate) fn assign(&self, settings: &mut Settings, text: &str) -> Result<()> {
        match self {
            Parameter::Known(definition) => definition.assign(settings, text),
            Parameter::Tuning(tuning) => {
                check_length(tuning.name, text)?;
                tuning.read(text)?;
                settings.tuning.insert(tuning.name, text.to_owned());
                Ok(())
            }
            Parameter::Custom(name) => {
                check_length(name, text)?;
                settings.custom.insert(name.clone(), text.to_owned());
                Ok(())
            }
        }
    }
}

fn check_length(name: &str, text: &str) -> Result<()> {
    if text.len() > VALUE_BYTES_MAX {
        let message = format!("value for parameter \"{name}\" is too long");
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
            .hint(format!("The limit is {VALUE_BYTES_MAX} bytes.")));
    }
    Ok(())
}

fn is_identifier(word: &str) -> bool {
    let letter = |next: char| next.is_ascii_alphabetic() || next == '_' || !next.is_ascii();
    word.starts_with(letter)
        && word.chars().all(|next| letter(next) || next.is_ascii_digit() || next == '$')
}

/// The setting whose name is `name`, or differs from it by at most two typing mistakes.
pub(crate) fn nearest(name: &str) -> Option<&'static str> {
    const TYPOS_MAX: usize = 2;
    if let Some(known) = TABLE.iter().find(|known| known.name == name) {
        return Some(known.name);
    }
    let alike = TABLE.iter().filter(|known| known.name.len().abs_diff(name.len()) <= TYPOS_MAX);
    let (typos, known) = alike.map(|known| (edit_distance(known.name, name), known.name)).min()?;
    (typos <= TYPOS_MAX).then_some(known)
}

pub(crate) fn unrecognized(name: &str) -> Error {
    let message = format!("unrecognized configuration parameter \"{name}\"");
    Error::new(SqlState::UNDEFINED_OBJECT, message).hint(match nearest(name) {
        Some(known) => format!("Did you mean \"{known}\"?"),
        None => "SHOW ALL lists the settings that this server has.".to_owned(),
    })
}

fn edit_distance(one: &str, other: &str) -> usize {
    let mut row: Vec<usize> = (0..=other.len()).collect();
    for left in one.bytes() {
        let mut diagonal = row[0];
        row[0] += 1;
        for (column, right) in other.bytes().enumerate() {
            let replaced = diagonal + usize::from(!left.eq_ignore_ascii_case(&right));
            diagonal = row[column + 1];
            row[column + 1] = replaced.min(diagonal + 1).min(row[column] + 1);
        }
    }
    row[other.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_written_as_they_are_shown() {
        let defaults = Settings::default();
        for definition in definitions() {
            assert_eq!((definition.show)(&defaults), definition.default, "{}", definition.name);
        }
    }

    #[test]
    fn a_typo_is_answered_with_the_nearest_name() {
        let hint = unrecognized("Max_Conections").hint.clone();
        assert_eq!(hint.as_deref(), Some("Did you mean \"max_connections\"?"));
    }
}
