//! An engine in a directory of the caller's, for the tests and benchmarks of crates above.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{Column, Object, PUBLIC, PrimaryKey, Table};
use wakeline_settings::{Config, Settings, SynchronousCommit};
use wakeline_store::Direction;
use wakeline_types::disk::{OsDisk, SharedDisk};
use wakeline_types::sync::Mutex;
use wakeline_types::{BackendKind, Latch, Result};
use wakeline_value::{Type, Value};
use wakeline_wal::Incoming;

use crate::backends::Registered;
use crate::connection::Connection;
use crate::engine::Engine;
use crate::lifecycle::{Opening, init, stop_threads};
use crate::lock::LockMode;
use crate::role::Role;
use crate::role_change::{Promotion, Running};
use crate::txn::{KeyFilter, RowId, Transaction, TransactionOptions};

/// Dropping it stops the engine with no checkpoint, so the next engine must recover.
pub struct TestEngine {
    engine: Arc<Engine>,
    /// This is `None` only during a change of role.
    running: Mutex<Option<Running>>,
}

impl TestEngine {
    /// Opens `directory` as a primary, making a cluster with 1 MB segments there if it has none.
    pub fn primary(directory: &Path) -> TestEngine {
        if !directory.join(crate::control::FILE).exists() {
            init(Arc::new(OsDisk), directory, 1).expect("a new cluster");
        }
        TestEngine::open(directory, Role::Primary)
    }

    pub fn open(directory: &Path, role: Role) -> TestEngine {
        TestEngine::open_on(Arc::new(OsDisk), directory, Settings::default(), role)
    }

    pub fn open_on(
        disk: SharedDisk,
        directory: &Path,
        settings: Settings,
        role: Role,
    ) -> TestEngine {
        let config = Arc::new(Config::fixed(settings));
        let running = Opening::new(disk, directory, config, role).and_then(Opening::start);
        let running = running.expect("recovery");
        TestEngine { engine: running.engine().clone(), running: Mutex::new(Some(running)) }
    }

    /// Takes the checkpoint of an orderly shutdown.
    pub fn last_checkpoint(&self) {
        self.running.lock().as_ref().expect("a role").last_checkpoint().expect("a checkpoint");
    }

    pub fn demote(&self, grace: Duration) {
        let mut running = self.running.lock();
        let Some(Running::Primary(primary)) = running.take() else { panic!("it is no primary") };
        *running = Some(Running::Standby(primary.demote(grace)));
    }

    pub fn promote(&self, promotion: Promotion) {
        let mut running = self.running.lock();
        let Some(Running::Standby(standby)) = running.take() else { panic!("it is no standby") };
        *running = Some(Running::Primary(standby.promote(promotion, || Ok(()))));
    }

    /// Copies this node into `directory`, as a base backup would, and opens that as a standby.
    pub fn standby(&self, directory: &Path) -> TestEngine {
        let backup = self.checkpointer().start_backup(self.client().backend()).expect("a backup");
        let copy = |name: &Path| {
            std::fs::copy(self.directory().join(name), directory.join(name)).expect("a copy")
        };
        for name in [wakeline_store::DIRECTORY, wakeline_wal::DIRECTORY] {
            std::fs::create_dir(directory.join(name)).expect("a directory");
        }
        for mut file in backup.base {
            let mut content = vec![0; file.size as usize];
            file.read(&mut content).expect("a sound file");
            std::fs::write(directory.join(&file.path), content).expect("a copy of the store");
        }
        copy(crate::control::FILE.as_ref());
        for name in
            wakeline_types::disk::list_directory(self.wal().segments().directory()).expect("a list")
        {
            if self.wal().segments().size().parse_file_name(&name).is_some() {
                copy(&Path::new(wakeline_wal::DIRECTORY).join(name));
            }
        }
        TestEngine::open(directory, Role::Standby)
    }

    /// Copies the log that this standby lacks, and waits until it is replayed.
    pub fn catch_up(&self, upstream: &Engine) {
        let (mut incoming, mut reader) = (Incoming::new(self.wal()), upstream.wal().reader());
        let (mut position, end) = (incoming.tip().end, upstream.wal().flushed());
        while position < end {
            let bytes = reader.bytes(position, end).expect("retained log");
            incoming.accept(self.wal(), position, bytes).expect("the same history");
            position = position + bytes.len() as u64;
        }
        self.wait_for_replay();
    }

    /// Waits until all that this standby has received is replayed.
    pub fn wait_for_replay(&self) {
        let (latch, end) = (Arc::<Latch>::default(), self.wal().tip().end);
        let _subscription = self.positions().notifiers().replay.subscribe(&latch);
        while self.positions().replayed() < end {
            latch.wait(None);
        }
    }

    /// A connection to the database `postgres`.
    pub fn client(&self) -> TestClient {
        let backend = self.backends().register(BackendKind::Client).expect("room for a client");
        let database = self.admission().database_named("postgres").expect("the first database");
        let connection = Connection::new(self.engine.clone(), Arc::clone(&backend), Some(database))
            .expect("a connection");
        TestClient { connection, _backend: backend }
    }
}

impl Deref for TestEngine {
    type Target = Arc<Engine>;

    fn deref(&self) -> &Arc<Engine> {
        &self.engine
    }
}

impl Drop for TestEngine {
    fn drop(&mut self) {
        stop_threads(&self.engine);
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
            let blank = Table::new(
                transaction.new_id()?,
                transaction.database(),
                PUBLIC,
                name,
                transaction.new_id()?,
            );
            let key = PrimaryKey {
                id: transaction.new_id()?,
                name: format!("{name}_pkey"),
                tuning: Default::default(),
                columns: vec![0],
            };
            let table = Arc::new(Table { columns, primary_key: Some(key), ..blank });
            transaction.create(Object::Table(table.clone())).map(|()| table)
        })
    }
}

/// Opens a table that must exist.
pub fn open_table(transaction: &Transaction, name: &str, mode: LockMode) -> Result<Arc<Table>> {
    Ok(transaction
        .open(PUBLIC, name, mode)?
        .and_then(Object::into_table)
        .expect("the table exists"))
}

/// Every row of a table, in key order.
pub fn all_rows(transaction: &Transaction, table: &Arc<Table>) -> Result<Vec<(RowId, Vec<Value>)>> {
    let (mut cursor, mut rows, mut values) =
        (transaction.scan(table, &KeyFilter::ALL, Direction::Forward), Vec::new(), Vec::new());
    while let Some(id) = cursor.next_row(&mut values)? {
        rows.push((id, values.clone()));
    }
    Ok(rows)
}

/// Waits for what another thread is about to make true.
pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(std::time::Instant::now() < deadline, "waited a minute for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
