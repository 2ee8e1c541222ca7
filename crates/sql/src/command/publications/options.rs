//! A publication's `WITH` options.

use wakeline_catalog::{Actions, Publication};
use wakeline_settings::split_identifiers;
use wakeline_types::{Error, Result, SqlState};

use crate::ast::{Name, PublicationOption};

pub fn apply(publication: &mut Publication, options: &[PublicationOption]) -> Result<()> {
    for (place, (name, value)) in options.iter().enumerate() {
        if options[..place].iter().any(|(earlier, _)| earlier.text == name.text) {
            return Err(name.at.mark(invalid("conflicting or redundant options")));
        }
        let value = value.as_deref();
        match name.text.as_str() {
            "publish" => publication.actions = actions(required(name, value)?)?,
            "publish_via_partition_root" => publication.via_partition_root = truth(name, value)?,
            "publish_generated_columns" => publication.generated_columns = generated(value)?,
            other => {
                return Err(invalid(format!("unrecognized publication parameter: \"{other}\"")));
            }
        }
    }
    Ok(())
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, message)
}

fn required<'a>(name: &Name, value: Option<&'a str>) -> Result<&'a str> {
    value.ok_or_else(|| invalid(format!("{} requires a parameter", name.text)))
}

fn actions(list: &str) -> Result<Actions> {
    let mut actions = Actions::default();
    let words = split_identifiers(list);
    for word in words.ok_or_else(|| invalid("invalid list syntax in parameter \"publish\""))? {
        match word.as_str() {
            "insert" => actions.insert = true,
            "update" => actions.update = true,
            "delete" => actions.delete = true,
            "truncate" => actions.truncate = true,
            other => {
                let message =
                    format!("unrecognized value for publication option \"publish\": \"{other}\"");
                return Err(invalid(message).hint("Use insert, update, delete or truncate."));
            }
        }
    }
    Ok(actions)
}

fn truth(name: &Name, value: Option<&str>) -> Result<bool> {
    match value.map(str::to_ascii_lowercase).as_deref() {
        None | Some("true" | "on" | "1") => Ok(true),
        Some("false" | "off" | "0") => Ok(false),
        Some(_) => Err(invalid(format!("{} requires a Boolean value", name.text))),
    }
}

fn generated(value: Option<&str>) -> Result<bool> {
    match value.unwrap_or_default() {
        word if word.eq_ignore_ascii_case("stored") => Ok(true),
        word if word.eq_ignore_ascii_case("none") => Ok(false),
        other => Err(invalid(format!(
            "invalid value for publication parameter \"publish_generated_columns\": \"{other}\""
        ))
        .detail("Valid values are \"none\" and \"stored\".")),
    }
}
