//! `SET`, `SHOW`, `RESET` and `ALTER SYSTEM`.
//!
//! `transaction_isolation` and `transaction_read_only` are stored in the open transaction's
//! options, not with the other settings.

use wakeline_catalog::{denied, predefined};
use wakeline_engine::TransactionOptions;
use wakeline_expr::Expr;
use wakeline_settings::{Isolation, SessionSettings, is_private_tuning};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Type, Value, quote_identifier};

use crate::ast::{SettingValue, TransactionMode};
use crate::context::Context;
use crate::output::ResultColumn;
use crate::plan::{Plan, Query};

const ISOLATION: &str = "transaction_isolation";
const READ_ONLY: &str = "transaction_read_only";

pub fn default_options(context: &Context) -> TransactionOptions {
    let settings = context.settings.current();
    TransactionOptions {
        isolation: settings.default_transaction_isolation,
        read_only: settings.default_transaction_read_only,
    }
}

fn current_options(context: &Context) -> TransactionOptions {
    context.transaction.as_ref().map_or_else(|| default_options(context), |open| open.options())
}

pub fn set_modes(context: &Context, modes: &[TransactionMode]) -> Result<()> {
    let mut options = current_options(context);
    for mode in modes {
        match *mode {
            TransactionMode::Isolation(isolation) => options.isolation = isolation,
            TransactionMode::ReadOnly(read_only) => options.read_only = read_only,
            TransactionMode::Deferrable => {}
        }
    }
    context.transaction()?.set_options(options)
}

pub fn set_default_modes(context: &mut Context, modes: &[TransactionMode]) -> Result<()> {
    modes.iter().try_for_each(|mode| {
        let (name, value) = match *mode {
            TransactionMode::Isolation(level) => ("default_transaction_isolation", level.as_str()),
            TransactionMode::ReadOnly(on) => ("default_transaction_read_only", switch(on)),
            TransactionMode::Deferrable => return Ok(()),
        };
        context.settings.set(name, Some(value), false)
    })
}

fn switch(on: bool) -> &'static str {
    if on { "on" } else { "off" }
}

/// Whether the user may read a setting. A setting that may hold a password needs a superuser. Paths
/// and some tuning settings need `pg_read_all_settings`.
pub fn may_examine(context: &Context, name: &str) -> bool {
    const PATHS: [&str; 3] = ["data_directory", "hba_file", "unix_socket_directories"];
    match name {
        _ if name == "primary_conninfo" || name.ends_with("_command") => {
            context.authority().superuser && !context.is_confined()
        }
        _ if PATHS.contains(&name) || is_private_tuning(name) => {
            context.authority().acts_as(predefined::READ_ALL_SETTINGS)
        }
        _ => true,
    }
}

/// A setting's canonical name, and its value.
pub fn show(context: &Context, name: &str) -> Result<(String, String)> {
    let options = current_options(context);
    match name.to_ascii_lowercase().as_str() {
        ISOLATION => Ok((ISOLATION.into(), options.isolation.as_str().into())),
        READ_ONLY => Ok((READ_ONLY.into(), switch(options.read_only).into())),
        name if !may_examine(context, name) => Err(denied(format_args!("to examine \"{name}\""))),
        _ => context.settings.show(name),
    }
}

/// Sets a value, or without one, resets it.
pub fn assign(context: &mut Context, name: &str, value: Option<&str>, local: bool) -> Result<()> {
    use Isolation::*;
    if context.is_confined() {
        return Err(denied("to change a setting of a subscription's worker"));
    }
    let invalid = |value| {
        let message = format!("invalid value for parameter \"{name}\": \"{value}\"");
        Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
    };
    match (name.to_ascii_lowercase().as_str(), value) {
        (ISOLATION | READ_ONLY, None) => {
            let message = format!("parameter \"{name}\" cannot be reset");
            Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message))
        }
        (ISOLATION, Some(value)) => {
            let levels = [ReadUncommitted, ReadCommitted, RepeatableRead, Serializable];
            let level = levels.into_iter().find(|level| level.as_str().eq_ignore_ascii_case(value));
            set_modes(context, &[TransactionMode::Isolation(level.ok_or_else(|| invalid(value))?)])
        }
        (READ_ONLY, Some(value)) => {
            let on = Value::parse(Type::Bool, value, &context.style).map_err(|_| invalid(value))?;
            set_modes(context, &[TransactionMode::ReadOnly(on.as_bool()?)])
        }
        ("role", _) => context.set_role(value, local),
        ("session_authorization", _) => context.set_session_user(value, local),
        _ => {
            if !context.authority().superuser {
                SessionSettings::check_anyone_may_set(name)?;
            }
            context.settings.set(name, value, local).map(|()| context.follow_settings())
        }
    }
}

/// Joins the values of `SET` into one string. Returns `None` for no values, which means `DEFAULT`.
pub(super) fn joined(name: &str, values: &[SettingValue]) -> Result<Option<String>> {
    let lower_case = name.to_ascii_lowercase();
    let holds_names = lower_case == "search_path";
    let is_list = holds_names
        || lower_case.ends_with("_libraries")
        || ["datestyle", "listen_addresses", "log_connections", "temp_tablespaces"]
            .contains(&&*lower_case);
    if values.len() > 1 && !is_list {
        let message = format!("SET {name} takes only one argument");
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    let texts = values.iter().map(|value| match value {
        SettingValue::Text(text) if holds_names => quote_identifier(text),
        SettingValue::Text(text) | SettingValue::Number(text) => text.into(),
    });
    Ok((!values.is_empty()).then(|| texts.collect::<Vec<_>>().join(", ")))
}

pub(super) fn set(
    context: &mut Context,
    name: &str,
    values: &[SettingValue],
    local: bool,
) -> Result<()> {
    assign(context, name, joined(name, values)?.as_deref(), local)
}

pub(super) fn reset(context: &mut Context, name: Option<&str>) -> Result<()> {
    let Some(name) = name else {
        context.settings.reset_all();
        return Ok(());
    };
    assign(context, name, None, false)
}

pub(super) fn alter_system(
    context: &Context,
    name: Option<&str>,
    values: &[SettingValue],
) -> Result<()> {
    context.require_superuser("to run ALTER SYSTEM")?;
    let config = context.engine.config();
    match name {
        Some(name) => config.alter_system(name, joined(name, values)?.as_deref()),
        None => config.alter_system_reset_all(),
    }
}

pub(super) fn show_query(context: &Context, name: Option<&str>) -> Result<Query> {
    let text = |text: String| Expr::constant(text, Type::Text);
    let column = |name: &str| ResultColumn::computed(name, Type::Text);
    let Some(name) = name else {
        let rows = context.settings.rows().into_iter().filter(|row| may_examine(context, row.name));
        let rows =
            rows.map(|row| [row.name.to_owned(), row.value, row.description].map(text).into());
        let columns = ["name", "setting", "description"].map(column).into();
        return Ok(Query { plan: Plan::Values(rows.collect()), columns });
    };
    let (name, value) = show(context, name)?;
    Ok(Query { plan: Plan::one_row(vec![text(value)]), columns: vec![column(&name)] })
}
