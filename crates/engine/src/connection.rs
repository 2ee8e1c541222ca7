//! A backend's attachment to a database.

use std::sync::Arc;

use wakeline_types::{Backend, Error, Oid, Result, SqlState};

use crate::held::Held;
use crate::locks::{Patience, Target};
use crate::{Engine, LockMode, Transaction, TransactionOptions};

/// Dropping it drops the temporary slots that it made.
pub struct Connection {
    engine: Arc<Engine>,
    backend: Arc<Backend>,
    database: Option<Oid>,
}

fn no_such_database(name: impl std::fmt::Display) -> Error {
    Error::new(SqlState::INVALID_CATALOG_NAME, format!("database \"{name}\" does not exist"))
}

impl Engine {
    pub fn database_named(&self, name: &str) -> Result<Oid> {
        let found = self.current_catalog().database_named(name);
        found.map(|database| database.id).ok_or_else(|| no_such_database(name))
    }
}

impl Connection {
    /// A physical replication connection has no `database`.
    pub fn new(
        engine: Arc<Engine>,
        backend: Arc<Backend>,
        database: Option<Oid>,
    ) -> Result<Connection> {
        if let Some(id) = database {
            // The lock waits out a drop in progress here. A replayed drop takes none, but it is
            // visible before it looks for connections, and this one shows itself before it looks.
            let mut held = Held::new(&engine);
            let locked = held.lock(
                &engine,
                &backend,
                Target::Object(id),
                LockMode::AccessShare,
                Patience::Forever,
            );
            backend.activity().database = locked.is_ok().then_some(id);
            held.release(&engine);
            locked?;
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
    pub fn await_object(&self, id: Oid) -> Result<Option<wakeline_catalog::Object>> {
        let (engine, mut held) = (&self.engine, Held::new(&self.engine));
        let locked = held.lock(
            engine,
            &self.backend,
            Target::Object(id),
            LockMode::AccessShare,
            Patience::Forever,
        );
        let object = engine.current_catalog().object(id);
        held.release(engine);
        locked.map(|()| object)
    }

    pub fn begin(&self, options: TransactionOptions) -> Result<Transaction> {
        let database = self
            .database
            .ok_or_else(|| Error::unsupported("SQL on a physical replication connection"))?;
        Ok(Transaction::begin(&self.engine, &self.backend, database, options))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.engine.slots.drop_owned_by(self.backend.pid);
    }
}
