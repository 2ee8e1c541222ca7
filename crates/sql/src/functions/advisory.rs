//! Advisory locks.

use wakeline_engine::AdvisoryScope::{self, Session, Transaction};
use wakeline_engine::{AdvisoryKey, AdvisoryLock};
use wakeline_types::{Result, SqlState};
use wakeline_value::Value;

use super::{Section, ok};
use crate::context::Context;

#[rustfmt::skip]
pub(super) const ADVISORY: Section = &[
    ("pg_advisory_lock(int8) -> void, volatile; pg_advisory_lock(int4, int4) -> void, volatile",
     |context, v| lock(context, exclusive(v)?, Session)),
    ("pg_advisory_lock_shared(int8) -> void, volatile;
      pg_advisory_lock_shared(int4, int4) -> void, volatile",
     |context, v| lock(context, shared(v)?, Session)),
    ("pg_advisory_xact_lock(int8) -> void, volatile;
      pg_advisory_xact_lock(int4, int4) -> void, volatile",
     |context, v| lock(context, exclusive(v)?, Transaction)),
    ("pg_advisory_xact_lock_shared(int8) -> void, volatile;
      pg_advisory_xact_lock_shared(int4, int4) -> void, volatile",
     |context, v| lock(context, shared(v)?, Transaction)),

    ("pg_try_advisory_lock(int8) -> bool, volatile;
      pg_try_advisory_lock(int4, int4) -> bool, volatile",
     |context, v| try_lock(context, exclusive(v)?, Session)),
    ("pg_try_advisory_lock_shared(int8) -> bool, volatile;
      pg_try_advisory_lock_shared(int4, int4) -> bool, volatile",
     |context, v| try_lock(context, shared(v)?, Session)),
    ("pg_try_advisory_xact_lock(int8) -> bool, volatile;
      pg_try_advisory_xact_lock(int4, int4) -> bool, volatile",
     |context, v| try_lock(context, exclusive(v)?, Transaction)),
    ("pg_try_advisory_xact_lock_shared(int8) -> bool, volatile;
      pg_try_advisory_xact_lock_shared(int4, int4) -> bool, volatile",
     |context, v| try_lock(context, shared(v)?, Transaction)),

    ("pg_advisory_unlock(int8) -> bool, volatile; pg_advisory_unlock(int4, int4) -> bool, volatile",
     |context, v| unlock(context, exclusive(v)?)),
    ("pg_advisory_unlock_shared(int8) -> bool, volatile;
      pg_advisory_unlock_shared(int4, int4) -> bool, volatile",
     |context, v| unlock(context, shared(v)?)),
    ("pg_advisory_unlock_all() -> void, volatile", |context, _| {
        context.advisory_locks.unlock_all();
        Ok(Value::Void)
    }),
];

fn exclusive(arguments: &[Value]) -> Result<AdvisoryLock> {
    let key = match arguments {
        [first, second] => AdvisoryKey::Two(first.as_int()? as i32, second.as_int()? as i32),
        _ => AdvisoryKey::One(arguments[0].as_int()?),
    };
    Ok(AdvisoryLock { key, shared: false })
}

fn shared(arguments: &[Value]) -> Result<AdvisoryLock> {
    Ok(AdvisoryLock { shared: true, ..exclusive(arguments)? })
}

fn lock(context: &mut Context, lock: AdvisoryLock, scope: AdvisoryScope) -> Result<Value> {
    let transaction = context.transaction()?;
    context.advisory_locks.lock(&transaction, lock, scope, true).map(|_| Value::Void)
}

fn try_lock(context: &mut Context, lock: AdvisoryLock, scope: AdvisoryScope) -> Result<Value> {
    let transaction = context.transaction()?;
    ok(context.advisory_locks.lock(&transaction, lock, scope, false)?)
}

fn unlock(context: &mut Context, lock: AdvisoryLock) -> Result<Value> {
    let transaction = context.transaction()?;
    let was_held = context.advisory_locks.unlock(&transaction, lock);
    if !was_held {
        let mode = if lock.shared { "ShareLock" } else { "ExclusiveLock" };
        context.warn(SqlState::WARNING, format!("you don't own a lock of type {mode}"));
    }
    ok(was_held)
}
