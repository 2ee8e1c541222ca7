//! Making a data directory, recovering one, and the threads that run on it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{Database, Object};
use wakeline_peers::NodeId;
use wakeline_settings::{Config, Settings};
use wakeline_slots::{Invalidation, Slots};
use wakeline_store::{Horizons, Store};
use wakeline_types::disk::{self, SharedDisk};
use wakeline_types::sync::Mutex;
use wakeline_types::{
    Backend, BackendKind, Lsn, Notifier, Oid, Result, SqlState, SystemId, Thread, random_u64,
};
use wakeline_wal::{Author, Segments, Turn, Wal};

use crate::checkpoint::Checkpoint;
use crate::control::Control;
use crate::engine::{HaltOnPanic, halt};
use crate::journal::Journal;
use crate::offline::{self, Offline};
use crate::release::Release;
use crate::replay::{REPLAYER, Replayer};
use crate::sequences::Sequences;
use crate::target::Goal;
use crate::{Backends, Engine, Promotion, Role, Transaction, TransactionOptions};

/// As in PostgreSQL, where clients take lower numbers to mean "built in".
const FIRST_USER_ID: Oid = Oid(16384);
const FIRST_NUMBER: u64 = 3;
const FIRST_DATABASE: Oid = Oid(5);
/// The keeper looks at the disk each time the log has grown by this much.
const WATCH_EVERY_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Threads {
    workers: Mutex<Vec<(Arc<Backend>, Thread)>>,
    flusher: Mutex<Option<Thread>>,
    pub log_grew: Notifier,
}

/// An engine that has recovered its data directory, and has yet to take up its role. A primary has
/// written nothing so far, so it can still find out that it has been replaced.
///
/// Its threads are running, so end it with [`start`](Self::start) or [`abandon`](Self::abandon).
pub struct Opening {
    engine: Arc<Engine>,
    role: Role,
    replayer: Replayer,
}

impl Opening {
    pub fn new(
        disk: SharedDisk,
        directory: &Path,
        config: Arc<Config>,
        role: Role,
    ) -> Result<Opening> {
        Opening::recover(disk, directory, Control::read(directory)?, config, role)
    }

    fn recover(
        disk: SharedDisk,
        directory: &Path,
        control: Control,
        config: Arc<Config>,
        role: Role,
    ) -> Result<Opening> {
        let (engine, mut replayer) = Engine::load(disk, directory, control, config, role)?;
        let recovered =
            engine.spawn_worker("checkpointer", Engine::run_checkpointer).and_then(|()| {
                engine.recover(&mut replayer, role)?;
                let flusher = engine.clone();
                *engine.threads.flusher.lock() =
                    Some(spawn("flusher", move || flusher.run_flusher())?);
                Ok(())
            });
        recovered.inspect_err(|_| engine.stop_threads())?;
        Ok(Opening { engine, role, replayer })
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Makes the engine that of a node. Whenever it is a primary, it then logs a roster.
    pub fn identify_as(&self, node: NodeId) {
        self.engine.roster_keeping.node.get_or_init(|| node);
        self.engine.refresh_node_name();
    }

    /// Moves a primary onto a new timeline before it writes anything.
    pub fn fork(&self, promotion: Promotion) -> Result<()> {
        self.engine.fork(promotion)
    }

    /// A primary takes writes from now on, and a standby replays whatever is appended.
    pub fn start(self) -> Result<Arc<Engine>> {
        let Opening { engine, role, replayer } = self;
        let in_role = match role {
            Role::Primary => engine.begin_writing(),
            Role::Standby => engine.start_replay(replayer),
        };
        let started = in_role.and_then(|()| {
            engine.announce_role();
            engine.spawn_worker("slot keeper", Engine::run_keeper)
        });
        started.inspect_err(|_| engine.stop_threads())?;
        Ok(engine)
    }

    /// Ends the engine's threads, with no checkpoint.
    pub fn abandon(self) {
        self.engine.stop_threads();
    }
}

impl Engine {
    /// Makes a new cluster, with the database `postgres`, in an empty directory.
    pub fn init(disk: SharedDisk, directory: &Path, segment_megabytes: u32) -> Result<()> {
        // Kept positive, since clients read it as a signed number.
        let control = Control { system: SystemId(random_u64() >> 1), segment_megabytes };
        let size = control.segment_size()?;
        disk::create_directory(directory)?;
        let start =
            Segments::open(disk.clone(), directory, control.system, size)?.create_first()?;
        let journal = Journal { end: start, ..Journal::default() };
        let first = Checkpoint {
            journal,
            anchor: 0,
            confirmed: Default::default(),
            next_number: FIRST_NUMBER,
            next_id: FIRST_USER_ID,
            sequences: BTreeMap::new(),
        };
        let store = Store::open(directory)?;
        store.fold(store.seal(), &Horizons::new(), start, &first.encode())?;
        drop(store);
        disk.sync_directory(&directory.join(wakeline_store::DIRECTORY))?;

        let config = Arc::new(Config::fixed(Settings::default()));
        let engine =
            Opening::recover(disk.clone(), directory, control, config, Role::Primary)?.start()?;
        let backend = engine.backends.register(BackendKind::Worker("bootstrap"))?;
        let transaction =
            Transaction::begin(&engine, &backend, FIRST_DATABASE, TransactionOptions::default());
        let first = Database::new(FIRST_DATABASE, "postgres", wakeline_catalog::SUPERUSER_ID);
        transaction.create(Object::Database(Arc::new(first)))?;
        transaction.commit(wakeline_settings::SynchronousCommit::On)?;
        engine.stop_writing()?;
        engine.close()?;
        control.write(&*disk, directory)
    }

    /// Recovers a data directory and starts the engine's threads. They hold the engine, so end it
    /// with [`stop_writing`](Self::stop_writing) and [`close`](Self::close).
    pub fn open(
        disk: SharedDisk,
        directory: &Path,
        config: Arc<Config>,
        role: Role,
    ) -> Result<Arc<Engine>> {
        Opening::new(disk, directory, config, role)?.start()
    }

    /// Builds the engine as of its last checkpoint, with no thread running.
    pub(crate) fn load(
        disk: SharedDisk,
        directory: &Path,
        control: Control,
        config: Arc<Config>,
        role: Role,
    ) -> Result<(Arc<Engine>, Replayer)> {
        let author = if role == Role::Primary { Author::ThisNode } else { Author::Upstream };
        let Offline { store, checkpoint, segments, tip } =
            Offline::read(disk.clone(), directory, control, author)?;
        let journal = &checkpoint.journal;
        let engine = Arc::new(Engine {
            directory: directory.to_owned(),
            slots: Slots::open(
                disk,
                directory,
                segments.oldest(),
                config.current().max_replication_slots,
            )?,
            wal: Wal::new(segments, tip),
            parked: Mutex::default(),
            archiving: Default::default(),
            goal: Goal::new(&config.current(), role, journal.end.max(store.high_water()?))?,
            catalog: offline::load_catalog(&store, journal.last_commit)?,
            store,
            readers: Arc::default(),
            senders: Arc::default(),
            backends: Arc::new(Backends::new(&config.current())),
            config,
            locks: Default::default(),
            row_locks: Default::default(),
            sequences: Sequences::new(&checkpoint.sequences),
            journal: Mutex::new(journal.clone()),
            waiting: Default::default(),
            next_number: checkpoint.next_number.into(),
            next_id: checkpoint.next_id.0.into(),
            copies_begun: 0.into(),
            visible: journal.last_commit.0.into(),
            in_recovery: true.into(),
            replay: Default::default(),
            term: 0.into(),
            changing_role: Mutex::new(()),
            release: Release::new(journal.guards, checkpoint.confirmed),
            roster_keeping: Default::default(),
            upstream: Default::default(),
            siblings: Default::default(),
            proposing: Mutex::new(()),
            horizon_moved: Notifier::default(),
            reservations: Mutex::default(),
            reservations_changed: Notifier::default(),
            checkpoints: Default::default(),
            threads: Threads::default(),
        });
        engine.checkpoints.resume_from(journal);
        let replayer = Replayer::resume(&engine, journal)?;
        Ok((engine, replayer))
    }

    pub(crate) fn recover(&self, replayer: &mut Replayer, role: Role) -> Result<()> {
        let backend = self.backends.register(BackendKind::Worker(REPLAYER))?;
        // A delayed standby applies only what it must to be consistent.
        let delayed = role == Role::Standby
            && self.config.current().recovery_min_apply_delay > Duration::ZERO;
        let end = if delayed { self.store.high_water()? } else { self.wal.flushed() };
        self.compare_checkpoint_with_target()?;
        replayer.recover_to(self, &backend, end)?;

        let logged = self.journal.lock().failover_slots.clone();
        self.slots.recover(logged.into_values());
        self.invalidate_below_logical()?;
        let oldest = self.wal.segments().oldest();
        self.slots.invalidate(Invalidation::WalRemoved, |slot| {
            slot.state.restart_lsn.is_some_and(|restart| restart < oldest)
        })?;
        // A crash may have come between a database's drop and its slots'. A higher id is of a
        // database that a delayed replay has not reached.
        let (catalog, unseen) =
            (self.current_catalog(), self.next_id.load(std::sync::atomic::Ordering::Acquire));
        self.slots.drop_in_databases(|database| {
            database.0 < unseen && catalog.database(database).is_none()
        })
    }

    fn run_flusher(&self) {
        while self.wal.wait_for_appends() {
            self.flush();
        }
    }

    /// Flushes the log on the caller's thread.
    pub fn flush_in_turn(&self, _turn: Turn<'_>) {
        let _all_or_halt = HaltOnPanic;
        self.flush();
    }

    fn flush(&self) {
        let tell = |Range { start, end }: Range<Lsn>| {
            self.reveal();
            if !self.in_recovery() {
                self.release.moved.notify();
            }
            let size = self.wal.segments().size();
            if size.segment_of(start) != size.segment_of(end) {
                self.archiving.files_changed.notify();
            }
            if start.0 / WATCH_EVERY_BYTES != end.0 / WATCH_EVERY_BYTES {
                self.threads.log_grew.notify();
                self.request_checkpoint_if_due();
            }
        };
        self.wal.flush(tell).unwrap_or_else(|cause| halt(&cause));
    }

    pub(crate) fn spawn_worker(
        self: &Arc<Self>,
        name: &'static str,
        work: impl FnOnce(&Engine, &Backend) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (engine, registered) =
            (self.clone(), self.backends.register(BackendKind::Worker(name))?);
        let backend = Arc::clone(&registered);
        let thread = spawn(name, move || match work(&engine, &registered) {
            Err(cause) if cause.code != SqlState::ADMIN_SHUTDOWN => halt(&cause),
            _ => {}
        })?;
        self.threads.workers.lock().push((backend, thread));
        Ok(())
    }

    /// Waits for a worker that has been told to end.
    pub(crate) fn join_worker(&self, name: &'static str) {
        let named: Vec<_> = self
            .threads
            .workers
            .lock()
            .extract_if(.., |(backend, _)| backend.kind == BackendKind::Worker(name))
            .collect();
        named.into_iter().for_each(|(_, thread)| thread.join());
    }

    /// Newest first, because the replayer may be waiting for the checkpointer.
    fn stop_workers(&self) {
        let workers = std::mem::take(&mut *self.threads.workers.lock());
        for (backend, thread) in workers.into_iter().rev() {
            backend.terminate(Backend::administrator_command());
            thread.join();
        }
    }

    /// Stops as a crash would, except that what was appended is flushed.
    pub(crate) fn stop_threads(&self) {
        self.stop_workers();
        self.wal.close();
        let flusher = self.threads.flusher.lock().take();
        flusher.into_iter().for_each(Thread::join);
    }

    /// The last checkpoint. Call it once the clients and the receiver have gone; senders can go on.
    pub fn stop_writing(&self) -> Result<()> {
        let _no_role_change = self.changing_role.lock();
        self.stop_workers();
        if !self.in_recovery() {
            self.return_unused_sequence_values();
        }
        self.wal.wait_for_flush(self.wal.tip().end)?;
        self.fold(&*self.backends.register(BackendKind::Worker("checkpointer"))?)
    }

    /// Saves the slots as the senders left them, and ends the last thread.
    pub fn close(&self) -> Result<()> {
        self.stop_workers();
        let saved = self.slots.save_exactly();
        self.stop_threads();
        saved
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread> {
    let guarded = move || {
        let _vital = HaltOnPanic;
        work();
    };
    Thread::spawn(name, guarded)
}
