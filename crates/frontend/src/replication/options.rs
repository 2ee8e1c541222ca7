//! Takes a command's options by name, so that any left over can be refused as unknown.

use std::collections::BTreeMap;

use wakeline_types::Result;
use wakeline_value::{Style, Type, Value};

use super::lexer::syntax_error;

/// The options as they were written: each name, with its value if it has one.
pub(super) type OptionList = Vec<(String, Option<String>)>;

pub(super) struct Options(BTreeMap<String, Option<String>>);

impl Options {
    pub fn new(list: OptionList) -> Result<Options> {
        let mut options = BTreeMap::new();
        for (name, value) in list {
            if options.contains_key(&name) {
                return Err(syntax_error(format!("duplicate option \"{name}\"")));
            }
            options.insert(name, value);
        }
        Ok(Options(options))
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        let missing = || syntax_error(format!("{name} requires a parameter"));
        self.0.remove(name).map(|value| value.ok_or_else(missing)).transpose()
    }

    /// Takes a boolean option. It is false if absent, and true if present with no value.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        self.optional_flag(name).map(Option::unwrap_or_default)
    }

    pub fn optional_flag(&mut self, name: &str) -> Result<Option<bool>> {
        let read = |value: Option<String>| value.map_or(Some(true), |text| boolean(&text));
        let invalid = || syntax_error(format!("{name} requires a Boolean value"));
        self.0.remove(name).map(|value| read(value).ok_or_else(invalid)).transpose()
    }

    /// Refuses any option that has not been taken. `subject` names what the command makes, for the
    /// error message.
    pub fn finish(self, subject: &str) -> Result<()> {
        self.0.into_keys().next().map_or(Ok(()), |name| {
            Err(syntax_error(format!("unrecognized {subject} option: \"{name}\"")))
        })
    }
}

pub(super) fn boolean(text: &str) -> Option<bool> {
    Value::parse(Type::Bool, text, &Style::default()).ok().map(|value| value == Value::Bool(true))
}
