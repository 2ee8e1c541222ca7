//! The functions of sequences.

use std::sync::Arc;

use wakeline_catalog::{Object, Privileges, Sequence};
use wakeline_engine::LockMode;
use wakeline_expr::{Expr, ExprKind, ExternalId};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Type, Value};

use super::{SESSION_FUNCTIONS, Section, ok};
use crate::access::Need;
use crate::bind::{open_object_for, undefined_table};
use crate::context::Context;
use crate::syntax;

#[rustfmt::skip]
pub(super) const SEQUENCES: Section = &[
    ("nextval(oid) -> int8, volatile; nextval(text) -> int8, volatile", |context, v| {
        let sequence = find_sequence(context, &v[0])?;
        if v.get(1) != Some(&FOR_IDENTITY) {
            require(context, &sequence, Privileges::USAGE | Privileges::UPDATE)?;
        }
        let value = context.transaction()?.next_value(&sequence)?;
        context.sequence_values.insert(sequence.id, value);
        context.last_sequence = Some(sequence.id);
        ok(value)
    }),
    ("setval(sequence oid, value int8, is_called bool = true) -> int8, volatile;
      setval(sequence text, value int8, is_called bool = true) -> int8, volatile", |context, v| {
        let sequence = find_sequence(context, &v[0])?;
        let value = v[1].as_int()?;
        let is_called = v[2].as_bool()?;
        require(context, &sequence, Privileges::UPDATE)?;
        context.transaction()?.set_value(&sequence, value, is_called)?;
        context.sequence_values.extend(is_called.then_some((sequence.id, value)));
        ok(value)
    }),
    ("lastval() -> int8, volatile", |context, _| {
        let last = context.last_sequence.and_then(|id| context.sequence_values.get(&id));
        if let Some(Object::Sequence(it)) = context.catalog(|all| all.object(context.last_sequence?)) {
            require(context, &it, Privileges::USAGE | Privileges::SELECT)?;
        }
        ok(*last.ok_or_else(|| Error::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            "lastval is not yet defined in this session",
        ))?)
    }),
    ("currval(oid) -> int8, volatile; currval(text) -> int8, volatile", |context, v| {
        let sequence = find_sequence(context, &v[0])?;
        require(context, &sequence, Privileges::USAGE | Privileges::SELECT)?;
        ok(*context.sequence_values.get(&sequence.id).ok_or_else(|| Error::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("currval of sequence \"{}\" is not yet defined in this session", sequence.name),
        ))?)
    }),
];

/// A second argument of `nextval`, which SQL cannot pass. It skips the privilege check, because an
/// identity column's sequence is part of its table.
const FOR_IDENTITY: Value = Value::Bool(true);

fn require(context: &Context, sequence: &Sequence, any: Privileges) -> Result<()> {
    context.authority().require(&sequence.protection(), &sequence.name, any)
}

/// The default of a serial or identity column.
pub fn next_value_call(sequence: Oid, is_identity: bool) -> Expr {
    let (place, by_id) =
        SESSION_FUNCTIONS.overloads("nextval").next().expect("nextval is declared");
    let mut arguments = vec![Expr::constant(i64::from(sequence.0), Type::Oid)];
    arguments.extend(is_identity.then(|| Expr::constant(FOR_IDENTITY, Type::Bool)));
    let kind = ExprKind::External(ExternalId(place), &by_id.signature, arguments);
    Expr { kind, ty: by_id.signature.result }
}

/// The sequence with this id or name.
pub fn find_sequence(context: &Context, which: &Value) -> Result<Arc<Sequence>> {
    let object = match which {
        Value::Int(id) => {
            let transaction = context.transaction()?;
            transaction.lock_again(Oid(*id as u32), LockMode::RowExclusive)?;
            let object = transaction.catalog(|catalog| catalog.object(Oid(*id as u32)));
            object.filter(|object| object.database() == transaction.database()).ok_or_else(
                || Error::new(SqlState::UNDEFINED_TABLE, format!("relation {id} does not exist")),
            )?
        }
        name => {
            let name = syntax::parse_relation_name(name.as_text()?)?;
            open_object_for(context, &name, Need::SchemaUsage, |transaction, schema, name| {
                transaction.open(schema, name, LockMode::RowExclusive)
            })?
            .ok_or_else(|| undefined_table("relation", &name))?
        }
    };
    match object {
        Object::Sequence(sequence) => Ok(sequence),
        other => {
            let message = format!("\"{}\" is not a sequence", other.name());
            Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message))
        }
    }
}
