//! The settings of the archive and of recovery targets.

use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId, Timestamp};
use wakeline_value::{DateOrder, Style, Type, Value};

use crate::Settings;
use crate::kind::{Words, booleans, invalid_value};

/// The longest name of a restore point.
pub const RESTORE_POINT_BYTES_MAX: usize = 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArchiveMode {
    Off,
    /// Archive only while the node is a primary.
    On,
    Always,
}

impl Words for ArchiveMode {
    const WORDS: &[(&str, Self)] =
        &[("always", Self::Always), ("on", Self::On), ("off", Self::Off)];
    const SYNONYMS: &[(&str, Self)] = &booleans(Self::On, Self::Off);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetAction {
    Pause,
    Promote,
    Shutdown,
}

impl Words for TargetAction {
    const WORDS: &[(&str, Self)] =
        &[("pause", Self::Pause), ("promote", Self::Promote), ("shutdown", Self::Shutdown)];
}

/// Where recovery stops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecoveryTarget {
    Immediate,
    Position(Lsn),
    Time(Timestamp),
    /// The low 32 bits of a transaction id, which is all that the type `xid` shows.
    Transaction(u32),
    Name(String),
}

impl std::fmt::Display for RecoveryTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Immediate => write!(f, "recovery_target = 'immediate'"),
            Self::Position(position) => write!(f, "recovery_target_lsn = '{position}'"),
            Self::Time(time) => {
                let time = Value::from(*time).to_text(&Style::default());
                write!(f, "recovery_target_time = '{time}'")
            }
            Self::Transaction(xid) => write!(f, "recovery_target_xid = '{xid}'"),
            Self::Name(name) => write!(f, "recovery_target_name = '{}'", name.escape_debug()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetTimeline {
    Latest,
    Current,
    Numbered(TimelineId),
}

impl Settings {
    /// The recovery target, if one is set. Fails if more than one is set.
    pub fn target(&self) -> Result<Option<RecoveryTarget>> {
        let name = &self.recovery_target_name;
        let targets = [
            (!self.recovery_target.is_empty()).then_some(RecoveryTarget::Immediate),
            self.recovery_target_lsn.parse().ok().map(RecoveryTarget::Position),
            parse_time(&self.recovery_target_time, &Style::in_zone(self.zone()))
                .map(RecoveryTarget::Time),
            xid(&self.recovery_target_xid).map(RecoveryTarget::Transaction),
            (!name.is_empty()).then(|| RecoveryTarget::Name(name.clone())),
        ];
        let mut set = targets.into_iter().flatten();
        match (set.next(), set.next()) {
            (Some(one), Some(other)) => Err(Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                "more than one recovery target is set",
            )
            .detail(format!("The settings have both {one} and {other}."))
            .hint("Keep one, and set the others to ''.")),
            (target, _) => Ok(target),
        }
    }

    pub fn target_timeline(&self) -> TargetTimeline {
        timeline(&self.recovery_target_timeline).unwrap_or(TargetTimeline::Latest)
    }
}

/// Parses a decimal number, or a hexadecimal one after `0x`. File names show timelines in
/// hexadecimal.
fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

fn xid(text: &str) -> Option<u32> {
    number(text).map(|xid| xid as u32)
}

/// Parses a time to recover or rewind to. Words such as `infinity` are refused, because they name no moment in the
/// log. So is a date such as `3/5/2024`, whose meaning depends on the order of day and month.
pub fn parse_time(text: &str, style: &Style) -> Option<Timestamp> {
    let mut day_first = style.clone();
    day_first.dates.order = DateOrder::Dmy;
    let time = Value::parse(Type::Timestamptz, text, style).ok()?;
    let is_clear = text.contains(|c: char| c.is_ascii_digit())
        && Value::parse(Type::Timestamptz, text, &day_first).as_ref() == Ok(&time);
    time.as_timestamp().ok().filter(|_| is_clear)
}

fn timeline(text: &str) -> Option<TargetTimeline> {
    match text {
        "latest" => Some(TargetTimeline::Latest),
        "current" => Some(TargetTimeline::Current),
        _ => {
            let number = u32::try_from(number(text)?).ok().filter(|number| *number > 0)?;
            Some(TargetTimeline::Numbered(TimelineId(number)))
        }
    }
}

fn checked(name: &str, text: &str, valid: bool, hint: &str) -> Result<String> {
    if valid { Ok(text.to_owned()) } else { Err(invalid_value(name, text).hint(hint)) }
}

pub(crate) fn check_immediate(name: &str, text: &str) -> Result<String> {
    checked(name, text, ["", "immediate"].contains(&text), "The only target here is 'immediate'.")
}

pub(crate) fn check_position(name: &str, text: &str) -> Result<String> {
    let valid = text.is_empty() || text.parse::<Lsn>().is_ok();
    checked(name, text, valid, "Write a position such as '0/3001F00'.")
}

pub(crate) fn check_time(name: &str, text: &str) -> Result<String> {
    let valid = text.is_empty() || parse_time(text, &Style::default()).is_some();
    checked(name, text, valid, "Write a time such as '2030-12-31 23:59:59+00'.")
}

pub(crate) fn check_xid(name: &str, text: &str) -> Result<String> {
    let valid = text.is_empty() || xid(text).is_some();
    checked(name, text, valid, "Write a number, as pg_current_xact_id() gives it.")
}

pub(crate) fn check_name(name: &str, text: &str) -> Result<String> {
    let hint = format!("The name of a restore point has at most {RESTORE_POINT_BYTES_MAX} bytes.");
    checked(name, text, text.len() <= RESTORE_POINT_BYTES_MAX, &hint)
}

pub(crate) fn check_timeline(name: &str, text: &str) -> Result<String> {
    checked(name, text, timeline(text).is_some(), "Write 'latest', 'current' or a number from 1.")
}

pub(crate) fn check_archive_command(name: &str, text: &str) -> Result<String> {
    check_command(name, text, "pf", "The placeholders are %p and %f. Write %% for a percent sign.")
}

pub(crate) fn check_restore_command(name: &str, text: &str) -> Result<String> {
    let hint = "The placeholders are %p, %f and %r. Write %% for a percent sign.";
    check_command(name, text, "pfr", hint)
}

pub(crate) fn check_cleanup_command(name: &str, text: &str) -> Result<String> {
    check_command(name, text, "r", "The only placeholder is %r. Write %% for a percent sign.")
}

fn check_command(name: &str, text: &str, letters: &str, hint: &str) -> Result<String> {
    let plain = text.replace("%%", " ");
    let valid = plain.split('%').skip(1).all(|rest| rest.starts_with(|c| letters.contains(c)));
    checked(name, text, valid, hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_may_use_only_its_own_placeholders() {
        assert!(check_archive_command("c", "cp %p /a/%f.$(date +%%s)%%%f").is_ok());
        for bad in ["cp %r", "date +%s", "trailing %", "%%%"] {
            assert!(check_archive_command("c", bad).is_err(), "{bad}");
        }
    }
}
