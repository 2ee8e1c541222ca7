//! An engine in a directory of the caller's, for the tests and benchmarks of crates above.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use wakeline_catalog::{Column, Object, PrimaryKey, Table};
use wakeline_settings::{Config, Settings, SynchronousCommit};
use wakeline_types::disk::OsDisk;
use wakeline_types::{BackendKind, Result};
use wakeline_value::Type;

use crate::{Connection, Engine, Registered, Role, Transaction, TransactionOptions};

/// Dropping it stops the engine with no checkpoint, so the next one must recover.
pub struct TestEngine(pub(crate) Arc<Engine>);

impl TestEngine {
    /// Opens `directory` as a primary, making a cluster with 1 MB segments there if it has none.
    pub fn primary(directory: &Path) -> TestEngine {
        if !directory.join(crate::control::FILE).exists() {
            Engine::init(Arc::new(OsDisk), directory, 1).expect("a new cluster");
        }
        TestEngine::open(directory, Role::Primary)
    }

    pub fn open(directory: &Path, role: Role) -> TestEngine {
        let config = Arc::new(Config::fixed(Settings::default()));
        TestEngine(Engine::open(Arc::new(OsDisk), directory, config, role).expect("recovery"))
    }

    /// A connection to the database `postgres`.
    pub fn client(&self) -> TestClient {
        let backend = self.backends.register(BackendKind::Client).expect("room for a client");
        let database = self.database_named("postgres").expect("the first database");
        let connection = Connection::new(self.0.clone(), Arc::clone(&backend), Some(database))
            .expect("a connection");
        TestClient { connection, _backend: backend }
    }
}

impl Deref for TestEngine {
    type Target = Arc<Engine>;

    fn deref(&self) -> &Arc<Engine> {
        &self.0
    }
}

impl Drop for TestEngine {
    fn drop(&mut self) {
        self.0.stop_threads();
    }
}

pub struct TestClient {
    connection: Connection,
    _backend: Registered,
}

impl Deref for TestClient {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl TestClient {
    /// Runs `work` as one statement in a transaction of its own.
    pub fn run<T>(&self, work: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        let transaction = self.begin(TransactionOptions::default())?;
        transaction.begin_statement();
        let outcome = work(&transaction)?;
        transaction.commit(SynchronousCommit::On).map(|()| outcome)
    }

    /// Creates a table whose first column is its primary key.
    pub fn create_table(&self, name: &str, columns: &[(&str, Type)]) -> Result<Arc<Table>> {
        self.run(|transaction| {
            let mut columns: Vec<_> =
                columns.iter().map(|(name, ty)| Column::new(*name, *ty)).collect();
            columns[0].not_null = true;
            let table = Arc::new(Table {
                id: transaction.new_id()?,
                database: transaction.database(),
                name: name.to_owned(),
                space: transaction.new_id()?,
                columns,
                primary_key: Some(PrimaryKey { name: format!("{name}_pkey"), columns: vec![0] }),
                replica_identity: Default::default(),
            });
            transaction.create(Object::Table(table.clone())).map(|()| table)
        })
    }
}
