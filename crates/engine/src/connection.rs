//! A backend's attachment to a database.

use std::sync::Arc;

use wakeline_catalog::Object;
use wakeline_types::{Backend, Error, Oid, Result};

use crate::admission::no_such_database;
use crate::engine::Engine;
use crate::lock::{HeldLocks, LockMode, Target, WaitPolicy};
use crate::txn::{Transaction, TransactionOptions};

/// Dropping it drops the temporary slots that it made.
pub struct Connection {
    engine: Arc<Engine>,
    backend: Arc<Backend>,
    database: Option<Oid>,
}

/// Runs `read` under a lock that waits for any transaction which is changing the object `id`.
fn with_object_locked<T>(
    engine: &Engine,
    backend: &Arc<Backend>,
    id: Oid,
    read: impl FnOnce() -> T,
) -> Result<T> {
    let locks = engine.transactions().locks();
    let mut held = HeldLocks::new(locks, Some(backend.pid));
    held.lock(locks, backend, Target::Object(id), LockMode::AccessShare, WaitPolicy::Forever)?;
    let outcome = read();
    held.release(locks);
    Ok(outcome)
}

impl Connection {
    /// A physical replication connection has no `database`.
    pub fn new(
        engine: Arc<Engine>,
        backend: Arc<Backend>,
        database: Option<Oid>,
    ) -> Result<Connection> {
        if let Some(id) = database {
            // The lock waits for a DROP DATABASE on this node. A replayed drop takes no lock, but it
            // becomes visible before it looks for connections. This connection shows itself before
            // it looks for the database, so at least one of the two sees the other.
            with_object_locked(&engine, &backend, id, || backend.activity().database = Some(id))?;
            if engine.current_catalog().database(id).is_none() {
                return Err(no_such_database(id).detail("It seems to have just been dropped."));
            }
        }
        Ok(Connection { engine, backend, database })
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    pub fn database(&self) -> Option<Oid> {
        self.database
    }

    /// An object as it is once any transaction that is creating, changing or dropping it has ended.
    pub fn await_object(&self, id: Oid) -> Result<Option<Object>> {
        let engine = &self.engine;
        with_object_locked(engine, &self.backend, id, || engine.current_catalog().object(id))
    }

    /// Fails unless the role that logged in could `SELECT` from a table or a sequence. A connection
    /// that the server made for itself has no role, and may read anything.
    pub fn require_readable(&self, relation: &Object) -> Result<()> {
        let Some(role) = self.backend.activity().role else { return Ok(()) };
        // The privileges are the present ones, however old the snapshot that `relation` came from.
        let catalog = self.engine.current_catalog();
        let latest = catalog.object(relation.id());
        catalog.require_readable(role, latest.as_ref().unwrap_or(relation))
    }

    pub fn begin(&self, options: TransactionOptions) -> Result<Transaction> {
        let database = self
            .database
            .ok_or_else(|| Error::unsupported("SQL on a physical replication connection"))?;
        Ok(Transaction::begin(self.engine.transactions(), &self.backend, database, options))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.engine.slots().drop_owned_by(self.backend.pid);
    }
}
