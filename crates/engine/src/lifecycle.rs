//! Making a data directory, recovering one, and shutting its engine down.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use wakeline_catalog::{Database, Object, SUPERUSER_ID};
use wakeline_settings::{Config, Settings, SynchronousCommit};
use wakeline_slots::Invalidation;
use wakeline_store::{Horizons, Store};
use wakeline_types::disk::{self, SharedDisk};
use wakeline_types::{BackendKind, Oid, Result, SystemId, memory, random_u64};
use wakeline_wal::{Author, Segments};

use crate::checkpoint::Checkpoint;
use crate::control::Control;
use crate::early_standbys::EarlyStandbys;
use crate::engine::Engine;
use crate::log::LogState;
use crate::offline::Offline;
use crate::replay::{REPLAYER, Replayer};
use crate::role::Role;
use crate::role_change::{self, Primary, Promotion, Running, Standby};
use crate::txn::{Transaction, TransactionOptions};

/// Clients take lower ids to mean "built in", as they are in PostgreSQL.
pub(crate) const FIRST_USER_ID: Oid = Oid(16384);
const FIRST_XID: u64 = 3;
const FIRST_DATABASE: Oid = Oid(5);
const CHECKPOINTER: &str = "checkpointer";

/// Makes a new cluster, with the database `postgres`, in an empty directory.
pub fn init(disk: SharedDisk, directory: &Path, segment_megabytes: u32) -> Result<()> {
    // The identifier is kept positive, since clients read it as a signed number.
    let control = Control { system: SystemId(random_u64() >> 1), segment_megabytes };
    let size = control.segment_size()?;
    disk::create_directory(directory)?;
    let start = Segments::open(disk.clone(), directory, control.system, size)?.create_first()?;
    let first = Checkpoint {
        state: LogState { end: start, ..LogState::default() },
        anchor: 0,
        confirmed: Default::default(),
        next_number: FIRST_XID,
        next_id: FIRST_USER_ID,
        sequences: BTreeMap::new(),
    };
    let store = Store::create(directory, Store::SMALL_BUDGET_BYTES)?;
    store.fold(store.seal(), &Horizons::new(), start, &first.encode())?;
    drop(store);

    let config = Arc::new(Config::fixed(Settings::default()));
    let running =
        Opening::recover(disk.clone(), directory, control, config, Role::Primary)?.start()?;
    let engine = running.engine();
    let backend = engine.backends().register(BackendKind::Worker("bootstrap"))?;
    let options = TransactionOptions::default();
    let transaction = Transaction::begin(engine.transactions(), &backend, FIRST_DATABASE, options);
    let database = Database::new(FIRST_DATABASE, "postgres", SUPERUSER_ID);
    transaction.create(Object::Database(Arc::new(database)))?;
    transaction.commit(SynchronousCommit::On)?;
    running.last_checkpoint()?;
    running.close()?;
    control.write(&*disk, directory)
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
        let author = if role == Role::Primary { Author::ThisNode } else { Author::Upstream };
        // Under `ulimit -d`, the rest of the cap is left to connections and their queries.
        let budget_bytes = config.current().memory_budget as usize;
        let budget_bytes = memory::cap().map_or(budget_bytes, |cap| budget_bytes.min(cap / 4));
        let early_standbys = EarlyStandbys::open(disk.clone(), directory)?;
        let offline = Offline::read(disk.clone(), directory, control, author, budget_bytes)?;
        offline.store.recover()?;
        let engine =
            Arc::new(Engine::load(disk, directory, offline, early_standbys, config, role)?);
        let mut opening = Opening { replayer: engine.replayer(), engine, role };
        opening.replay_log().inspect_err(|_| stop_threads(&opening.engine))?;
        Ok(opening)
    }

    fn replay_log(&mut self) -> Result<()> {
        let engine = &self.engine;
        // A long recovery needs checkpoints of its own, to keep its memory bounded.
        let checkpointer = engine.checkpointer().clone();
        engine.workers.spawn(CHECKPOINTER, move |backend| checkpointer.run(backend))?;
        let compactor = engine.checkpointer().compactor().clone();
        engine.workers.spawn("compactor", move |backend| compactor.run(backend))?;

        let backend = engine.backends().register(BackendKind::Worker(REPLAYER))?;
        // A delayed standby applies only what it must to be consistent.
        let is_delayed = self.role == Role::Standby
            && !engine.config().current().recovery_min_apply_delay.is_zero();
        let end = if is_delayed { engine.parts.store.high_water() } else { engine.wal().flushed() };
        // In a group, the store holds only committed log. A primary that starts has no majority to
        // ask: it is a group of one, or a copy.
        let is_primary = self.role == Role::Primary;
        engine.positions().assume_committed(if is_primary {
            end
        } else {
            engine.parts.store.high_water()
        });
        self.replayer.recover(end, &backend)?;
        recover_slots(engine)?;

        let commits = engine.commits().clone();
        engine.workers.spawn_flusher(move || commits.run_flusher())
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Moves a primary onto a new timeline before it writes anything.
    pub fn fork(&self, promotion: Promotion) -> Result<()> {
        role_change::fork(&self.engine, promotion)
    }

    /// A primary takes writes from now on, and a standby replays whatever is appended. The engine's
    /// threads run until [`Running::close`].
    pub fn start(self) -> Result<Running> {
        let Opening { engine, role, replayer } = self;
        let start = || {
            let running = match role {
                Role::Primary => Running::Primary(Primary::begin(engine.clone())?),
                Role::Standby => Running::Standby(Standby::begin(engine.clone(), replayer)?),
            };
            let keeper = engine.slot_keeper();
            engine.workers.spawn("slot keeper", move |backend| keeper.run(backend))?;
            Ok(running)
        };
        start().inspect_err(|_| stop_threads(&engine))
    }

    /// Starts a primary that must take no writes yet. It replays whatever is appended, as it would after
    /// a demotion, until [`Standby::resume_writing`].
    pub fn start_demoted(self) -> Result<Running> {
        Opening { role: Role::Standby, ..self }.start()
    }

    /// Ends the engine's threads, with no checkpoint.
    pub fn abandon(self) {
        stop_threads(&self.engine);
    }
}

/// Brings the slots into line with the log that has been recovered.
fn recover_slots(engine: &Engine) -> Result<()> {
    let slots = engine.slots();
    let logged = engine.log().state().failover_slots.clone();
    slots.recover(logged.into_values());
    engine.post_apply.invalidate_below_logical()?;
    let oldest = slots.readable_from();
    slots.invalidate(Invalidation::WalRemoved, |slot| {
        slot.state.restart_lsn.is_some_and(|restart| restart < oldest)
    })?;
    // A crash may have come between the drop of a database and that of its slots. An id that has
    // not been given out yet is of a database that a delayed replay has not reached.
    let catalog = engine.current_catalog();
    let next_id = engine.log().counters().next_object_id();
    slots.drop_in_databases(|database| database < next_id && catalog.database(database).is_none())
}

impl Running {
    /// Call it once the clients and the receiver have gone. Senders can go on afterwards.
    pub fn last_checkpoint(&self) -> Result<()> {
        let engine = self.engine();
        engine.workers.terminate();
        if let Some(permit) = engine.role().permit() {
            engine.sequences.return_unused(permit)?;
        }
        engine.wal().wait_for_flush(engine.wal().tip().end)?;
        let backend = engine.backends().register(BackendKind::Worker(CHECKPOINTER))?;
        let end = engine.log().state().end;
        // A deposed primary's last log may yet be cut, so the next start must be able to leave it out.
        if engine.positions().committed() < end {
            return Ok(());
        }
        engine.checkpointer().fold(&backend)
    }

    /// Saves the slots as the senders left them, and ends the engine's last thread.
    pub fn close(self) -> Result<()> {
        let engine = self.engine();
        engine.workers.terminate();
        let saved = engine.slots().save_exactly();
        if let Running::Primary(_) = self {
            engine.early_standbys().clear(engine.wal());
        }
        stop_threads(engine);
        saved
    }
}

/// Stops as a crash would, except that what has been appended is flushed.
pub(crate) fn stop_threads(engine: &Engine) {
    engine.workers.terminate();
    engine.wal().close();
    engine.workers.join_flusher();
}
