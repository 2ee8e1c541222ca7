//! What the options of the textual plugins have in common.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

/// The options' names, each with its value if one was given.
pub type PluginOptions = [(String, Option<String>)];

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

pub(crate) fn unparsable(code: SqlState, name: &str, text: &str) -> Error {
    Error::new(code, format!("could not parse value \"{text}\" for parameter \"{name}\""))
}

pub(crate) fn unknown(name: &str, value: Option<&str>) -> Error {
    invalid(format!("option \"{name}\" = \"{}\" is unknown", value.unwrap_or("(null)")))
}

/// Parses a boolean option, in any spelling that `boolean` accepts. An option with no value is
/// true.
pub(crate) fn flag(name: &str, value: Option<&str>) -> Result<bool> {
    let Some(text) = value else { return Ok(true) };
    Value::parse(Type::Bool, text, &Style::default())
        .and_then(|parsed| parsed.as_bool())
        .map_err(|_| unparsable(SqlState::INVALID_PARAMETER_VALUE, name, text))
}
