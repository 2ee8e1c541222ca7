//! The engine builds the owners of its state, and hands them out. It decides nothing itself.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use wakeline_catalog::{Catalog, View};
use wakeline_conflict::Readers;
use wakeline_feedback::{Release, Senders};
use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_types::disk::{OsDisk, SharedDisk};
use wakeline_types::temporary::{Purpose, TemporarySpace};
use wakeline_types::{Result, Xid};
use wakeline_wal::Wal;

use crate::admission::Admission;
use crate::archiving::Archiving;
use crate::backends::Backends;
use crate::checkpoint::{Checkpoint, Checkpointer};
use crate::checkpoint_trigger::CheckpointTrigger;
use crate::commit::Commits;
use crate::comparisons::Comparisons;
use crate::early_standbys::{EarlyStandbys, StandbyAddresses};
use crate::history::HistoryKeeper;
use crate::horizons::HorizonPlanner;
use crate::keeper::SlotKeeper;
use crate::lock::LockManager;
use crate::log::{Counters, Log};
use crate::offline::Offline;
use crate::parts::Parts;
use crate::positions::LogPositions;
use crate::post_apply::PostApply;
use crate::replay::{ReplayControl, Replayer};
use crate::retention::Retention;
use crate::role::{Role, RoleState};
use crate::roster::RosterKeeper;
use crate::sequences::Sequences;
use crate::slot_proxy::SlotProxy;
use crate::sync_rep::SyncRep;
use crate::table_copies::TableCopies;
use crate::txn::TransactionManager;
use crate::workers::Workers;

pub struct Engine {
    directory: PathBuf,
    pub(crate) parts: Parts,
    pub(crate) sequences: Arc<Sequences>,
    pub(crate) post_apply: Arc<PostApply>,
    pub(crate) workers: Workers,
    comparisons: Comparisons,
    pub(crate) slot_proxy: OnceLock<Box<dyn SlotProxy>>,
    checkpoint_trigger: Arc<CheckpointTrigger>,
    commits: Arc<Commits>,
    transactions: Arc<TransactionManager>,
    roster: Arc<RosterKeeper>,
    sync_rep: Arc<SyncRep>,
    history: Arc<HistoryKeeper>,
    horizons: Arc<HorizonPlanner>,
    archiving: Arc<Archiving>,
    retention: Arc<Retention>,
    checkpointer: Arc<Checkpointer>,
    replay: Arc<ReplayControl>,
    admission: Admission,
    table_copies: Arc<TableCopies>,
}

/// Makes the parts as they were at the last checkpoint.
fn load_parts(
    disk: SharedDisk,
    directory: &Path,
    offline: Offline,
    early_standbys: EarlyStandbys,
    config: Arc<Config>,
) -> Result<(Parts, Sequences)> {
    let settings = config.current();
    let catalog = Arc::new(offline.catalog()?);
    let Offline { store, checkpoint, segments, tip } = offline;
    let Checkpoint { state, confirmed, next_number, next_id, sequences, .. } = checkpoint;
    let slots = Slots::open(disk, directory, segments.oldest(), settings.max_replication_slots)?;
    let store = Arc::new(store);
    let wal = Arc::new(Wal::new(segments, tip));
    let role = Arc::new(RoleState::new());

    let release = Release::new(state.sync_config, confirmed);
    let positions = Arc::new(LogPositions::new(role.clone(), wal.clone(), release));
    positions.note_checkpoint(state.restart(), state.end);
    positions.make_visible(state.last_commit);

    let log = Arc::new(Log::new(
        role.clone(),
        wal.clone(),
        store.clone(),
        catalog.clone(),
        positions.clone(),
        Counters::new(Xid(next_number), next_id),
        state,
    ));
    let sequences = Sequences::new(log.clone(), &sequences);
    let parts = Parts {
        backends: Arc::new(Backends::new(&settings)),
        readers: Arc::default(),
        senders: Arc::default(),
        early_standbys: Arc::new(early_standbys),
        config,
        wal,
        store,
        catalog,
        slots,
        role,
        positions,
        log,
    };
    Ok((parts, sequences))
}

impl Engine {
    /// Builds the engine as of its last checkpoint, with no thread running. Each owner is given
    /// only owners that were built before it.
    pub(crate) fn load(
        disk: SharedDisk,
        directory: &Path,
        offline: Offline,
        early_standbys: EarlyStandbys,
        config: Arc<Config>,
        role: Role,
    ) -> Result<Engine> {
        let (parts, sequences) = load_parts(disk, directory, offline, early_standbys, config)?;
        let sequences = Arc::new(sequences);
        let locks = Arc::new(LockManager::default());
        let post_apply = Arc::new(PostApply::new(&parts, sequences.clone()));
        let trigger = Arc::new(CheckpointTrigger::new(&parts));
        let commits =
            Arc::new(Commits::new(&parts, locks.clone(), trigger.clone(), post_apply.clone()));
        let transactions =
            TransactionManager::new(&parts, locks, sequences.clone(), commits.clone());
        let roster = Arc::new(RosterKeeper::new(&parts));
        let sync_rep = SyncRep::new(&parts, commits.clone(), roster.clone());
        let history = Arc::new(HistoryKeeper::new(&parts));
        let horizons = Arc::new(HorizonPlanner::new(&parts, history.clone()));
        let archiving = Arc::new(Archiving::new(&parts));
        let retention = Arc::new(Retention::new(
            &parts,
            role,
            archiving.clone(),
            history.clone(),
            trigger.clone(),
        ));
        let checkpointer = Checkpointer::new(
            &parts,
            sequences.clone(),
            history.clone(),
            horizons.clone(),
            retention.clone(),
            trigger.clone(),
        );
        Ok(Engine {
            directory: directory.to_owned(),
            workers: Workers::new(parts.backends.clone()),
            replay: Arc::new(ReplayControl::new(&parts, role)?),
            admission: Admission::new(&parts),
            comparisons: Comparisons::default(),
            slot_proxy: OnceLock::new(),
            table_copies: Arc::default(),
            checkpoint_trigger: trigger,
            transactions: Arc::new(transactions),
            sync_rep: Arc::new(sync_rep),
            checkpointer: Arc::new(checkpointer),
            parts,
            sequences,
            post_apply,
            commits,
            roster,
            history,
            horizons,
            archiving,
            retention,
        })
    }

    /// Makes a replayer that stands at the end of the applied log.
    pub(crate) fn replayer(&self) -> Replayer {
        Replayer::new(
            &self.parts,
            self.sequences.clone(),
            self.replay.clone(),
            self.checkpoint_trigger.clone(),
            self.post_apply.clone(),
        )
    }

    pub(crate) fn slot_keeper(&self) -> SlotKeeper {
        SlotKeeper::new(
            &self.parts,
            self.history.clone(),
            self.horizons.clone(),
            self.retention.clone(),
            self.sync_rep.clone(),
            self.post_apply.clone(),
        )
    }

    /// Gives a standby its way to the failover slots on the primary. It can be set only once.
    pub fn set_slot_proxy(&self, proxy: Box<dyn SlotProxy>) {
        drop(self.slot_proxy.set(proxy));
    }

    /// True on a standby, and on a primary until it has recovered.
    pub fn in_recovery(&self) -> bool {
        self.parts.role.in_recovery()
    }

    /// The catalog as a statement that began now would see it.
    pub fn current_catalog(&self) -> View<'_> {
        self.parts.catalog.view(self.parts.positions.visible(), None)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn temporary_space(&self, purpose: Purpose) -> TemporarySpace {
        TemporarySpace::new(
            Arc::new(OsDisk),
            &self.directory,
            self.config().current().slot_disk_reserve,
            purpose,
        )
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.parts.config
    }

    pub fn wal(&self) -> &Wal {
        &self.parts.wal
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.parts.catalog
    }

    pub fn slots(&self) -> &Arc<Slots> {
        &self.parts.slots
    }

    pub fn readers(&self) -> &Arc<Readers> {
        &self.parts.readers
    }

    pub fn senders(&self) -> &Arc<Senders> {
        &self.parts.senders
    }

    pub fn backends(&self) -> &Arc<Backends> {
        &self.parts.backends
    }

    pub fn role(&self) -> &RoleState {
        &self.parts.role
    }

    pub fn positions(&self) -> &Arc<LogPositions> {
        &self.parts.positions
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.parts.log
    }

    pub fn commits(&self) -> &Arc<Commits> {
        &self.commits
    }

    pub fn transactions(&self) -> &Arc<TransactionManager> {
        &self.transactions
    }

    pub fn roster(&self) -> &RosterKeeper {
        &self.roster
    }

    pub fn early_standbys(&self) -> &EarlyStandbys {
        &self.parts.early_standbys
    }

    /// On a primary, makes `wanted` the standbys that are sent log early.
    pub fn send_early_to(&self, wanted: StandbyAddresses) -> Result<()> {
        self.parts.early_standbys.replace(self.wal(), self.role(), wanted)
    }

    pub fn sync_rep(&self) -> &SyncRep {
        &self.sync_rep
    }

    pub fn history(&self) -> &HistoryKeeper {
        &self.history
    }

    pub fn horizons(&self) -> &HorizonPlanner {
        &self.horizons
    }

    pub fn archiving(&self) -> &Archiving {
        &self.archiving
    }

    pub fn retention(&self) -> &Retention {
        &self.retention
    }

    pub fn checkpointer(&self) -> &Arc<Checkpointer> {
        &self.checkpointer
    }

    pub fn replay(&self) -> &ReplayControl {
        &self.replay
    }

    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    pub fn comparisons(&self) -> &Comparisons {
        &self.comparisons
    }

    pub fn table_copies(&self) -> &Arc<TableCopies> {
        &self.table_copies
    }
}
