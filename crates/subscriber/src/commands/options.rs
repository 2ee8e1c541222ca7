//! The options that the commands take.

use wakeline_catalog::{Streaming, SubscriptionOptions, TwoPhaseState};
use wakeline_settings::SynchronousCommit;
use wakeline_slots::SlotName;
use wakeline_sql::subscriptions::OptionList;
use wakeline_types::{Error, Lsn, Result, SqlState};

/// The options that have not been consumed yet.
pub(super) struct Options<'a>(Vec<(&'a str, Option<&'a str>)>);

pub(super) fn syntax_error(message: impl Into<String>) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, message)
}

fn parse_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "1" => Some(true),
        "false" | "off" | "0" => Some(false),
        _ => None,
    }
}

impl<'a> Options<'a> {
    /// Lets `read` consume the options that it knows, and fails if any is left over.
    pub fn read<T>(
        written: &'a OptionList,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut names = std::collections::HashSet::new();
        if !written.iter().all(|(name, _)| names.insert(name)) {
            return Err(syntax_error("conflicting or redundant options"));
        }
        let mut options =
            Options(written.iter().map(|(name, value)| (&**name, value.as_deref())).collect());
        let outcome = read(&mut options)?;
        match options.0.first() {
            Some((name, _)) => {
                Err(syntax_error(format!("unrecognized subscription parameter: \"{name}\"")))
            }
            None => Ok(outcome),
        }
    }

    fn take(&mut self, name: &str) -> Option<Option<&'a str>> {
        Some(self.0.remove(self.0.iter().position(|(each, _)| *each == name)?).1)
    }

    fn text(&mut self, name: &str) -> Result<Option<&'a str>> {
        let lacking = || syntax_error(format!("{name} requires a parameter"));
        self.take(name).map(|value| value.ok_or_else(lacking)).transpose()
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        let invalid = || syntax_error(format!("{name} requires a Boolean value"));
        self.take(name)
            .map(|value| value.map_or(Some(true), parse_bool).ok_or_else(invalid))
            .transpose()
    }

    /// Consumes the `lsn` option of `SKIP`. The inner `None` stands for `NONE`.
    pub fn position(&mut self) -> Result<Option<Option<Lsn>>> {
        let parse = |text: &str| match text {
            "none" => Ok(None),
            _ => text.parse::<Lsn>()?.nonzero().map(Some).ok_or_else(|| {
                Error::new(
                    SqlState::INVALID_PARAMETER_VALUE,
                    format!("invalid WAL location (LSN): {text}"),
                )
            }),
        };
        self.text("lsn")?.map(parse).transpose()
    }

    /// Consumes the options that are stored in the catalog, and applies them to `kept`.
    pub fn change(&mut self, kept: &mut SubscriptionOptions) -> Result<()> {
        for (name, flag) in [
            ("binary", &mut kept.binary),
            ("disable_on_error", &mut kept.disable_on_error),
            ("run_as_owner", &mut kept.run_as_owner),
            ("create_tables", &mut kept.create_tables),
            ("ddl", &mut kept.ddl),
            ("sequences", &mut kept.sequences),
        ] {
            *flag = self.flag(name)?.unwrap_or(*flag);
        }
        kept.failover = self.flag("failover")?.or(kept.failover);
        kept.password_optional =
            self.flag("password_required")?.map_or(kept.password_optional, |it| !it);
        kept.two_phase = match (self.flag("two_phase")?, kept.two_phase) {
            (Some(true), TwoPhaseState::Disabled) => TwoPhaseState::Pending,
            (Some(false), _) => TwoPhaseState::Disabled,
            (_, state) => state,
        };
        match self.text("slot_name")? {
            Some("none") => kept.slot_name = None,
            Some(name) => kept.slot_name = Some(SlotName::new(name)?.as_str().to_owned()),
            None => {}
        }
        if let Some(level) = self.text("synchronous_commit")? {
            kept.synchronous_commit =
                Some(level.parse::<SynchronousCommit>().map(|_| level.to_owned())?);
        }
        if let Some(value) = self.take("streaming") {
            kept.streaming = match value.map_or(Some(true), parse_bool) {
                Some(true) => Streaming::On,
                Some(false) => Streaming::Off,
                None if value.is_some_and(|it| it.eq_ignore_ascii_case("parallel")) => {
                    Streaming::Parallel
                }
                None => {
                    return Err(syntax_error("streaming requires a Boolean value or \"parallel\""));
                }
            };
        }
        if let Some(origin) = self.text("origin")? {
            kept.local_only = origin.eq_ignore_ascii_case("none");
            if !kept.local_only && !origin.eq_ignore_ascii_case("any") {
                let message = format!("unrecognized origin value: \"{origin}\"");
                return Err(
                    Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint("Use any or none.")
                );
            }
        }
        Ok(())
    }
}
