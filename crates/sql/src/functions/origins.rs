//! The replication origin functions, and the origin that a session has set up.

use wakeline_engine::{Engine, TransactionOptions};
use wakeline_types::{Error, Lsn, Oid, Origin, Result, SqlState};
use wakeline_value::Value;

use super::{Section, ok};
use crate::context::Context;
use crate::origins::{self, OriginUse};

pub struct SessionOrigin {
    /// Its position and time come from the last call of `pg_replication_origin_xact_setup`.
    origin: Origin,
    _use: OriginUse,
}

impl Context {
    /// Marks the open transaction with the session's origin. If the transaction is `ending` and has
    /// written anything, its commit also advances the origin.
    pub fn mark_origin(&self, ending: bool) -> Result<()> {
        let Some(SessionOrigin { origin, .. }) = &self.origin else { return Ok(()) };
        let Some(transaction) = &self.transaction else { return Ok(()) };
        let reached = self.engine.log().origin_progress(origin.id).map(|progress| progress.remote);
        let position = origin.position.filter(|position| ending && Some(*position) > reached);
        transaction.set_origin(Some(Origin { position, ..origin.clone() }))
    }
}

#[rustfmt::skip]
pub(super) const ORIGINS: Section = &[
    ("pg_replication_origin_create(text) -> oid, volatile", |context, v| {
        require_primary(context)?;
        ok(i64::from(origins::create(&*context.transaction()?, v[0].as_text()?)?.0))
    }),
    ("pg_replication_origin_drop(text) -> void, volatile", |context, v| {
        require_primary(context)?;
        let active = context.host.subscriber().active_origins();
        active.drop_origin(&*context.transaction()?, v[0].as_text()?)?;
        Ok(Value::Void)
    }),
    ("pg_replication_origin_oid(text) -> oid", |context, v| {
        ok(origins::find(&*context.transaction()?, v[0].as_text()?).map(|id| i64::from(id.0)))
    }),
    ("pg_replication_origin_session_setup(text) -> void, volatile", |context, v| {
        require_primary(context)?;
        if context.origin.is_some() {
            return Err(wrong_state("cannot setup replication origin when one is already setup"));
        }
        let (origin, _use) = acquire(context, v[0].as_text()?)?;
        context.origin = Some(SessionOrigin { origin, _use });
        context.mark_origin(false).map(|()| Value::Void)
    }),
    ("pg_replication_origin_session_reset() -> void, volatile", |context, _| {
        session_origin(context)?;
        context.origin = None;
        context.transaction()?.set_origin(None).map(|()| Value::Void)
    }),
    ("pg_replication_origin_session_is_setup() -> bool, volatile",
     |context, _| ok(context.origin.is_some())),
    ("pg_replication_origin_session_progress(bool) -> pg_lsn, volatile", |context, v| {
        let id = session_origin(context)?.id;
        progress(&context.engine, id, v[0].as_bool()?)
    }),
    ("pg_replication_origin_xact_setup(pg_lsn, timestamptz) -> void, volatile", |context, v| {
        let origin = session_origin(context)?;
        let position = v[0].as_lsn()?.nonzero();
        let time = if let Value::Timestamptz(time) = v[1] { Some(time) } else { None };
        origin.position = position;
        origin.time = time;
        Ok(Value::Void)
    }),
    ("pg_replication_origin_xact_reset() -> void, volatile", |context, _| {
        if let Some(SessionOrigin { origin, .. }) = &mut context.origin {
            origin.position = None;
            origin.time = None;
        }
        Ok(Value::Void)
    }),
    ("pg_replication_origin_advance(text, pg_lsn) -> void, volatile",
     |context, v| advance(context, v[0].as_text()?, v[1].as_lsn()?).map(|()| Value::Void)),
    ("pg_replication_origin_progress(text, bool) -> pg_lsn, volatile", |context, v| {
        progress(&context.engine, existing(context, v[0].as_text()?)?, v[1].as_bool()?)
    }),
    ("pg_stat_reset_subscription_stats(oid) -> void, volatile, takes nulls", |context, v| {
        let all = context.transaction()?.catalog(|catalog| catalog.subscriptions());
        let is_meant = |id: &Oid| v[0].is_null() || v[0] == Value::Int(id.0.into());
        let ids = all.iter().map(|subscription| subscription.id).filter(is_meant);
        ids.for_each(|id| context.host.subscriber().reset_statistics(id));
        Ok(Value::Void)
    }),
];

fn wrong_state(message: &str) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

fn require_primary(context: &Context) -> Result<()> {
    let message = "cannot manipulate replication origins during recovery";
    let refusal = Error::new(SqlState::READ_ONLY_SQL_TRANSACTION, message);
    if context.engine.in_recovery() { Err(refusal) } else { Ok(()) }
}

fn session_origin(context: &mut Context) -> Result<&mut Origin> {
    let session = context.origin.as_mut().map(|session| &mut session.origin);
    session.ok_or_else(|| wrong_state("no replication origin is configured"))
}

fn existing(context: &Context, name: &str) -> Result<Oid> {
    origins::find(&*context.transaction()?, name).ok_or_else(|| origins::undefined(name))
}

fn acquire(context: &Context, name: &str) -> Result<(Origin, OriginUse)> {
    let id = existing(context, name)?;
    let taken = context.host.subscriber().active_origins().acquire(id, &context.backend)?;
    Ok((Origin { id, name: name.into(), position: None, time: None, relayed: None }, taken))
}

/// Advances an origin in a separate transaction, so that the caller's rollback does not undo it.
fn advance(context: &Context, name: &str, position: Lsn) -> Result<()> {
    require_primary(context)?;
    let (origin, _use) = acquire(context, name)?;
    let transaction = context.connection.begin(TransactionOptions::default())?;
    origins::advance(&context.engine, &transaction, origin, position)?;
    transaction.commit(context.settings.current().synchronous_commit)
}

fn progress(engine: &Engine, origin: Oid, flush: bool) -> Result<Value> {
    let progress = engine.log().origin_progress(origin);
    if let Some(progress) = progress.filter(|_| flush) {
        engine.wal().wait_for_flush(progress.local)?;
    }
    ok(progress.map(|progress| progress.remote))
}
