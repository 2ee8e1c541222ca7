//! Replication origins: their names, and who is using each. The engine keeps their progress.

use std::sync::Arc;

use wakeline_catalog::{Handle, Object, OriginLog, ReplicationOrigin, View};
use wakeline_engine::{Engine, LockMode, Transaction};
use wakeline_types::{Backend, CommitNo, Error, Lsn, Oid, Origin, Result, SqlState};

use crate::{Subscriber, subscriptions};

pub const NAME_BYTES_MAX: usize = 512;

/// The right to record an origin's progress, until it is dropped.
pub struct OriginUse {
    subscriber: Arc<Subscriber>,
    id: Oid,
}

impl Drop for OriginUse {
    fn drop(&mut self) {
        self.subscriber.origin_users.lock().remove(&self.id);
    }
}

impl Subscriber {
    pub fn use_origin(self: &Arc<Self>, id: Oid, backend: &Backend) -> Result<OriginUse> {
        let mut users = self.origin_users.lock();
        if let Some(pid) = users.get(&id) {
            let message =
                format!("replication origin with ID {id} is already active for PID {pid}");
            return Err(Error::new(SqlState::OBJECT_IN_USE, message)
                .hint("If it is a subscription's, disable that first."));
        }
        users.insert(id, backend.pid);
        Ok(OriginUse { subscriber: self.clone(), id })
    }

    pub fn drop_origin(&self, transaction: &Transaction, name: &str) -> Result<()> {
        let found =
            transaction.lock_named(&Handle::Origin(name.to_owned()), LockMode::AccessExclusive)?;
        let origin = found.ok_or_else(|| undefined(name))?;
        let id = origin.id();
        let all = transaction.catalog(subscriptions);
        let user = match all.iter().find(|subscription| subscription.origin == id) {
            Some(subscription) => Some(format!("subscription \"{}\"", subscription.name)),
            None => self.origin_users.lock().get(&id).map(|pid| format!("PID {pid}")),
        };
        match user {
            Some(user) => {
                let message =
                    format!("could not drop replication origin with ID {id}, in use by {user}");
                Err(Error::new(SqlState::OBJECT_IN_USE, message))
            }
            None => transaction.remove(&origin),
        }
    }
}

pub(crate) fn origin_name(subscription: Oid) -> String {
    format!("pg_{subscription}")
}

pub fn all(catalog: View<'_>) -> Vec<Arc<ReplicationOrigin>> {
    catalog.objects().into_iter().filter_map(Object::into_origin).collect()
}

pub fn find(transaction: &Transaction, name: &str) -> Option<Oid> {
    transaction.catalog(|catalog| catalog.find(Handle::Origin(name.to_owned()))).map(|it| it.id())
}

pub fn undefined(name: &str) -> Error {
    Error::new(SqlState::UNDEFINED_OBJECT, format!("replication origin \"{name}\" does not exist"))
}

/// Creates an origin for `pg_replication_origin_create`, which may not use a reserved name.
pub fn create(transaction: &Transaction, name: &str) -> Result<Oid> {
    if name.starts_with("pg_") || ["any", "none"].iter().any(|it| name.eq_ignore_ascii_case(it)) {
        let message = format!("replication origin name \"{name}\" is reserved");
        return Err(Error::new(SqlState::RESERVED_NAME, message).detail(
            "Origin names \"any\", \"none\", and names starting with \"pg_\" are reserved.",
        ));
    }
    if name.len() > NAME_BYTES_MAX {
        return Err(Error::new(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            "replication origin name is too long",
        )
        .detail(format!("It can have at most {NAME_BYTES_MAX} bytes.")));
    }
    add(transaction, name.to_owned())
}

pub(crate) fn add(transaction: &Transaction, name: String) -> Result<Oid> {
    let id = transaction.new_id()?;
    let marks_rows_after = Some(CommitNo::default());
    let origin = ReplicationOrigin { id, name, log: None, marks_rows_after };
    transaction.create(Object::Origin(Arc::new(origin))).map(|()| id)
}

/// Locks and changes an origin's entry, unless it is gone.
pub(crate) fn change_origin(
    transaction: &Transaction,
    id: Oid,
    change: impl FnOnce(&mut ReplicationOrigin),
) -> Result<()> {
    let found = transaction.lock_object(id, LockMode::AccessExclusive)?;
    let Some(old) = found.and_then(Object::into_origin) else { return Ok(()) };
    let mut new = ReplicationOrigin::clone(&old);
    change(&mut new);
    transaction.alter(Object::Origin(Arc::new(new)))
}

/// Sets an origin's progress for `pg_replication_origin_advance`. The position is assumed to be in
/// the log of the server that its subscription next streams from.
pub fn advance(
    engine: &Engine,
    transaction: &Transaction,
    origin: Origin,
    position: Lsn,
) -> Result<()> {
    // Read the committed catalog. An uncommitted origin has no log, and its creator has it locked.
    let committed = engine.current_catalog().object(origin.id).and_then(Object::into_origin);
    if let Some(log) = committed.and_then(|committed| committed.log.clone()) {
        let log = OriginLog { is_overridden: true, ..log };
        change_origin(transaction, origin.id, |now| now.log = Some(log))?;
    }
    transaction.set_origin(Some(Origin { position: Some(position), ..origin }))
}
