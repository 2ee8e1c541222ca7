//! The functions that report a sequence's state without advancing it.

use std::sync::Arc;

use wakeline_catalog::{Privileges, Sequence};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;

use super::{Section, ok, record};
use crate::context::Context;
use crate::dictionary::{Dictionary, Relation};

#[rustfmt::skip]
pub(super) const SEQUENCE_STATE: Section = &[
    ("pg_sequence_last_value(regclass) -> int8, volatile",
     |context, v| ok(last_value(context, &*sequence_with_id(context, &v[0])?)?)),
    ("pg_get_sequence_data(regclass) -> (last_value int8, is_called bool), volatile", |context, v| {
        let found = sequence_with_id(context, &v[0]).ok();
        let Some(sequence) = found.filter(|it| has_any(context, it, Privileges::SELECT)) else {
            return Ok(record([Value::Null, Value::Null]));
        };
        let state = context.transaction()?.sequence_state(&sequence);
        Ok(record([state.last_value.into(), state.is_called.into()]))
    }),
];

/// The last value that a sequence returned. `None` if it is unused, or the user lacks privileges.
pub fn last_value(context: &Context, sequence: &Sequence) -> Result<Option<i64>> {
    let state = context.transaction()?.sequence_state(sequence);
    let may_know = has_any(context, sequence, Privileges::SELECT | Privileges::USAGE);
    Ok((state.is_called && may_know).then_some(state.last_value))
}

fn has_any(context: &Context, sequence: &Sequence, privileges: Privileges) -> bool {
    !(context.authority().privileges(&sequence.protection()) & privileges).is_empty()
}

fn sequence_with_id(context: &Context, regclass: &Value) -> Result<Arc<Sequence>> {
    let id = match regclass {
        Value::Named(id, _) => *id,
        number => Oid(number.as_int()? as u32),
    };
    match Dictionary::of(context)?.relation(id) {
        Some(Relation::Sequence(sequence)) => Ok(sequence),
        Some(other) => {
            let message = format!("\"{}\" is not a sequence", other.name());
            Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message))
        }
        None => Err(Error::new(SqlState::UNDEFINED_TABLE, format!("relation {id} does not exist"))),
    }
}
