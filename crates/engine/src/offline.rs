//! A data directory with no engine on it: its last checkpoint, and its log checked against that.

use std::path::Path;
use std::sync::Arc;

use wakeline_catalog::{Catalog, Object};
use wakeline_store::{Store, format1};
use wakeline_timeline::{History, SegmentSize};
use wakeline_types::disk::{Disk, OsDisk, SharedDisk};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, SystemId};
use wakeline_wal::{Author, Segments, Tip};

use crate::checkpoint::Checkpoint;
use crate::control::Control;

/// It holds the store open, so drop it before opening an engine or moving the files.
pub struct Offline {
    pub(crate) store: Store,
    pub(crate) checkpoint: Checkpoint,
    pub segments: Arc<Segments>,
    /// The end of the log.
    pub tip: Tip,
}

/// The log that a data directory must have before it can be recovered.
#[derive(Clone, Copy, Debug)]
pub struct NeededLog {
    pub system: SystemId,
    pub size: SegmentSize,
    /// Where the log that failover slots need begins. They are invalidated without it.
    pub slots_from: Lsn,
    pub from: Lsn,
    pub to: Lsn,
}

impl NeededLog {
    /// No engine may have the directory open.
    pub fn of(directory: &Path) -> Result<NeededLog> {
        let control = Control::read(directory)?;
        let store = open_store(&OsDisk, directory, control, Store::SMALL_BUDGET_BYTES)?;
        let state = Checkpoint::of(&store)?.state;
        Ok(NeededLog {
            system: control.system,
            size: control.segment_size()?,
            slots_from: state.slot_restarts().fold(state.restart(), Lsn::min),
            from: state.restart(),
            to: state.end.max(store.high_water()),
        })
    }
}

impl Offline {
    pub fn open(disk: SharedDisk, directory: &Path, author: Author) -> Result<Offline> {
        Offline::read(disk, directory, Control::read(directory)?, author, Store::SMALL_BUDGET_BYTES)
    }

    /// The directory's cluster and history, without opening its store or reading its log.
    pub fn identify(disk: SharedDisk, directory: &Path) -> Result<(SystemId, Arc<History>)> {
        let control = Control::read(directory)?;
        let segments = Segments::open(disk, directory, control.system, control.segment_size()?)?;
        Ok((control.system, segments.history()))
    }

    pub(crate) fn read(
        disk: SharedDisk,
        directory: &Path,
        control: Control,
        author: Author,
        budget_bytes: usize,
    ) -> Result<Offline> {
        let store = open_store(&*disk, directory, control, budget_bytes)?;
        let checkpoint = Checkpoint::of(&store)?;
        let state = &checkpoint.state;

        let segments = Segments::open(disk, directory, control.system, control.segment_size()?)?;
        match wakeline_wal::anchor(&segments, state.end) {
            Ok(anchor) if anchor == checkpoint.anchor => {}
            Err(cause) if cause.code != SqlState::UNDEFINED_FILE => return Err(cause),
            _ => {
                let what = "the last checkpoint is missing or damaged";
                return Err(lacks_log(&segments, state.end, what));
            }
        }
        let tip = wakeline_wal::recover(&segments, state.restart(), state.tip(), author)?;
        // A base that is ahead of its log holds parts of commits, and can never become consistent.
        if tip.end < store.high_water() {
            let what = "the log ends before what the store already holds";
            return Err(lacks_log(&segments, tip.end, what));
        }
        Ok(Offline { store, checkpoint, segments, tip })
    }

    /// The store reflects no log beyond this, so the log can be cut anywhere from here on.
    pub fn high_water(&self) -> Lsn {
        self.store.high_water()
    }

    /// The end of the log that the last checkpoint covers.
    pub fn checkpoint_end(&self) -> Lsn {
        self.checkpoint.state.end
    }

    /// The catalog as of the last checkpoint, with the older versions that clean-up has left.
    pub fn catalog(&self) -> Result<Catalog> {
        load_catalog(&self.store, self.checkpoint.state.last_commit)
    }
}

/// Opens the store, and first converts it if an earlier release wrote it.
fn open_store(
    disk: &dyn Disk,
    directory: &Path,
    control: Control,
    budget_bytes: usize,
) -> Result<Store> {
    if format1::is_present(directory) {
        format1::convert(directory)?;
        // The new version in the control file keeps that release out, before its store is gone.
        control.write(disk, directory)?;
        format1::retire(directory)?;
    }
    Store::open(directory, budget_bytes)
}

pub(crate) fn lacks_log(segments: &Segments, position: Lsn, what: &str) -> Error {
    Error::corrupt(format!(
        "{what}, at {position} in log file \"{}\"",
        segments.file_name(position)
    ))
    .hint("Restore that file. A base backup needs -X stream, -X fetch, or an archive to recover from.")
}

/// A converted store can hold versions from after its checkpoint. They come again by replay.
fn load_catalog(store: &Store, up_to: CommitNo) -> Result<Catalog> {
    let catalog = Catalog::default();
    let versions = store.catalog_versions()?.into_iter().rev();
    for (key, version) in versions.filter(|(_, version)| version.commit <= up_to) {
        let id = key.try_into().map_err(|_| Error::corrupt("a catalog row has an invalid key"))?;
        let object = version.is_row().then(|| Object::decode(&version.value)).transpose()?;
        catalog.put(version.commit, Oid(u32::from_be_bytes(id)), object);
    }
    Ok(catalog)
}
