//! The options of `pgoutput`.

use std::ops::RangeInclusive;

use wakeline_settings::split_identifiers;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::truncate_name;

use crate::PluginOptions;
use crate::options::invalid;

const VERSIONS: RangeInclusive<u32> = 1..=4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Streaming {
    #[default]
    Off,
    On,
    /// Like `On`, but an abort also carries its position and time.
    Parallel,
}

#[derive(Default)]
pub(super) struct Options {
    /// The names, sorted and without duplicates.
    pub publications: Vec<String>,
    pub binary: bool,
    pub messages: bool,
    pub streaming: Streaming,
    pub two_phase: bool,
    /// Whether to leave out what was replicated here from elsewhere.
    pub only_local: bool,
    /// These two ask for [notices](crate::definitions::Notice).
    pub ddl: bool,
    pub sequences: bool,
}

impl Options {
    pub fn parse(given: &PluginOptions) -> Result<Options> {
        let mut options = Options::default();
        let mut version = None;
        let mut publications = None;
        for (index, (name, value)) in given.iter().enumerate() {
            if given[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(syntax("conflicting or redundant options")
                    .detail(format!("The option \"{name}\" is given twice.")));
            }
            let value = value.as_deref();
            let text = || value.ok_or_else(|| syntax(format!("{name} requires a parameter")));
            let flag =
                || boolean(value).ok_or_else(|| syntax(format!("{name} requires a Boolean value")));
            match name.as_str() {
                "proto_version" => version = Some(parse_version(text()?)?),
                "publication_names" => publications = Some(parse_names(text()?)?),
                "binary" => options.binary = flag()?,
                "messages" => options.messages = flag()?,
                "streaming" => options.streaming = parse_streaming(value)?,
                "two_phase" => options.two_phase = flag()?,
                "wakeline_ddl" => options.ddl = flag()?,
                "wakeline_sequences" => options.sequences = flag()?,
                "origin" => options.only_local = parse_origin(text()?)?,
                _ => return Err(invalid(format!("unrecognized pgoutput option: {name}"))),
            }
        }
        let missing = |name| invalid(format!("option \"{name}\" missing"));
        let version = version.ok_or_else(|| missing("proto_version"))?;
        options.publications = publications.ok_or_else(|| missing("publication_names"))?;
        options.check_version(version).map(|()| options)
    }

    fn check_version(&self, version: u32) -> Result<()> {
        if !VERSIONS.contains(&version) {
            let (limit, side) = match version < *VERSIONS.start() {
                true => (VERSIONS.start(), "higher"),
                false => (VERSIONS.end(), "lower"),
            };
            let message = format!(
                "client sent proto_version={version} but server only supports protocol {limit} or {side}"
            );
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let features = [
            (self.streaming == Streaming::On, "streaming", 2),
            (self.streaming == Streaming::Parallel, "parallel streaming", 4),
            (self.two_phase, "two-phase commit", 3),
        ];
        match features.into_iter().find(|(asked, _, since)| *asked && version < *since) {
            Some((_, feature, since)) => Err(invalid(format!(
                "requested proto_version={version} does not support {feature}, need {since} or higher"
            ))),
            None => Ok(()),
        }
    }
}

fn syntax(message: impl Into<String>) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, message)
}

/// Parses a boolean option. An option with no value is true.
fn boolean(value: Option<&str>) -> Option<bool> {
    match value.unwrap_or("on").to_ascii_lowercase().as_str() {
        "true" | "on" | "1" => Some(true),
        "false" | "off" | "0" => Some(false),
        _ => None,
    }
}

fn parse_version(text: &str) -> Result<u32> {
    let number: i128 = text.trim_start().parse().map_err(|_| invalid("invalid proto_version"))?;
    number.try_into().map_err(|_| invalid(format!("proto_version \"{text}\" out of range")))
}

fn parse_names(text: &str) -> Result<Vec<String>> {
    let mut names = split_identifiers(text).filter(|names| !names.is_empty()).ok_or_else(|| {
        Error::new(SqlState::INVALID_NAME, "invalid publication_names syntax")
            .hint("Give one name or more, with commas between them.")
    })?;
    names.iter_mut().for_each(|name| name.truncate(truncate_name(name).len()));
    names.sort();
    names.dedup();
    Ok(names)
}

fn parse_streaming(value: Option<&str>) -> Result<Streaming> {
    match boolean(value) {
        Some(true) => Ok(Streaming::On),
        Some(false) => Ok(Streaming::Off),
        None if value.is_some_and(|text| text.eq_ignore_ascii_case("parallel")) => {
            Ok(Streaming::Parallel)
        }
        None => Err(syntax("streaming requires a Boolean value or \"parallel\"")),
    }
}

fn parse_origin(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "none" => Ok(true),
        "any" => Ok(false),
        _ => Err(invalid(format!("unrecognized origin value: \"{text}\""))
            .hint("Use \"any\" or \"none\".")),
    }
}
