//! The functions that need a session, and the set-returning functions. To add a function, add an
//! entry to one of the sections.

mod advisory;
mod backends;
mod catalog;
mod changes;
mod extensions;
mod guards;
mod log;
mod members;
mod monitoring;
mod origins;
mod privileges;
mod publications;
mod published;
mod sequence_state;
mod sequences;
mod series;
mod session;
mod sizes;
mod slots;
mod uuids;

use std::sync::LazyLock;

use wakeline_expr::{Function, FunctionTable};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

pub use self::catalog::domain_value_call;
pub use self::extensions::{EXTENSIONS, provider_of};
pub use self::guards::Guard;
pub use self::origins::SessionOrigin;
pub use self::sequence_state::last_value;
pub use self::sequences::{find_sequence, next_value_call};
use crate::context::Context;

type Body = fn(&mut Context, &[Value]) -> Result<Value>;
type Section = &'static [(&'static str, Body)];

type SetBody = fn(&mut Context, &[Value]) -> Result<Box<dyn Set>>;
type SetSection = &'static [(&'static str, SetBody)];

pub type SetFunction = Function<SetBody>;

pub static SESSION_FUNCTIONS: LazyLock<FunctionTable<Body>> = LazyLock::new(|| {
    FunctionTable::new(&[
        session::SESSION,
        sequences::SEQUENCES,
        sequence_state::SEQUENCE_STATE,
        catalog::CATALOG,
        privileges::PRIVILEGES,
        backends::BACKENDS,
        log::LOG,
        origins::ORIGINS,
        published::DEFINITIONS,
        slots::SLOTS,
        sizes::SIZES,
        monitoring::MONITORING,
        extensions::RANDOM,
        uuids::UUIDS,
        advisory::ADVISORY,
    ])
});

pub static SET_FUNCTIONS: LazyLock<FunctionTable<SetBody>> = LazyLock::new(|| {
    FunctionTable::new(&[
        series::SERIES,
        members::MEMBERS,
        catalog::SETS,
        session::CHANNELS,
        publications::PUBLICATIONS,
        log::LOG_FILES,
        changes::CHANGES,
    ])
});

/// The values that one call of a set-returning function returns, one at a time.
pub trait Set {
    fn next(&mut self, context: &mut Context) -> Result<Option<Value>>;
}

impl Set for std::vec::IntoIter<Value> {
    fn next(&mut self, _: &mut Context) -> Result<Option<Value>> {
        Ok(Iterator::next(self))
    }
}

/// Converts `value` to the result of a function body.
fn ok(value: impl Into<Value>) -> Result<Value> {
    Ok(value.into())
}

fn record<const N: usize>(fields: [Value; N]) -> Value {
    Value::Record(fields.into())
}

/// Fails if `argument` is null. This is for a function that accepts nulls in its other arguments.
fn required<'a>(argument: &'a Value, what: &str) -> Result<&'a Value> {
    match argument {
        Value::Null => {
            Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, format!("{what} must not be null")))
        }
        _ => Ok(argument),
    }
}
