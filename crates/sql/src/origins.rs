//! Replication origins: their catalog entries, and which backend is using each. The engine keeps
//! their progress.

use std::sync::Arc;

use dashmap::{DashMap, Entry};
use wakeline_catalog::{Handle, Object, OriginLog, ReplicationOrigin};
use wakeline_engine::{Engine, LockMode, Transaction};
use wakeline_types::{Backend, CommitNo, Error, Lsn, Oid, Origin, Pid, Result, SqlState};

const NAME_BYTES_MAX: usize = 512;

/// The origins that are in use, each with the backend that is using it. Clones share one map.
#[derive(Clone, Default)]
pub struct ActiveOrigins(Arc<DashMap<Oid, Pid>>);

/// The right to record an origin's progress. Dropping it releases the origin.
pub struct OriginUse {
    active: ActiveOrigins,
    id: Oid,
}

impl Drop for OriginUse {
    fn drop(&mut self) {
        self.active.0.remove(&self.id);
    }
}

impl ActiveOrigins {
    /// Reserves an origin for `backend`. Fails if the origin is already in use.
    pub fn acquire(&self, id: Oid, backend: &Backend) -> Result<OriginUse> {
        match self.0.entry(id) {
            Entry::Occupied(user) => {
                let pid = user.get();
                let message =
                    format!("replication origin with ID {id} is already active for PID {pid}");
                Err(Error::new(SqlState::OBJECT_IN_USE, message)
                    .hint("If it is a subscription's, disable that first."))
            }
            Entry::Vacant(free) => {
                free.insert(backend.pid);
                Ok(OriginUse { active: self.clone(), id })
            }
        }
    }

    /// Removes an origin from the catalog, unless a subscription or a backend is using it.
    pub fn drop_origin(&self, transaction: &Transaction, name: &str) -> Result<()> {
        let found =
            transaction.lock_named(&Handle::Origin(name.to_owned()), LockMode::AccessExclusive)?;
        let origin = found.ok_or_else(|| undefined(name))?;
        let id = origin.id();
        let all = transaction.catalog(|catalog| catalog.subscriptions());
        let user = match all.iter().find(|subscription| subscription.origin == id) {
            Some(subscription) => Some(format!("subscription \"{}\"", subscription.name)),
            None => self.0.get(&id).map(|user| format!("PID {}", user.value())),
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

pub(crate) fn find(transaction: &Transaction, name: &str) -> Option<Oid> {
    transaction.catalog(|catalog| catalog.find(Handle::Origin(name.to_owned()))).map(|it| it.id())
}

pub(crate) fn undefined(name: &str) -> Error {
    Error::new(SqlState::UNDEFINED_OBJECT, format!("replication origin \"{name}\" does not exist"))
}

/// Creates an origin for `pg_replication_origin_create`, which may not use a reserved name.
pub(crate) fn create(transaction: &Transaction, name: &str) -> Result<Oid> {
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

/// Creates an origin under any name, even one that is reserved for subscriptions.
pub fn add(transaction: &Transaction, name: String) -> Result<Oid> {
    let id = transaction.new_id()?;
    let marks_rows_after = Some(CommitNo::default());
    let origin = ReplicationOrigin { id, name, log: None, marks_rows_after };
    transaction.create(Object::Origin(Arc::new(origin))).map(|()| id)
}

/// Locks and changes an origin's entry, unless it is gone.
pub fn change_origin(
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
pub(crate) fn advance(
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
