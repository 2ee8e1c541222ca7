//! Rewinds or replaces a closed data directory whose log has diverged from its upstream's.
//!
//! | A crash during                          | leaves                                          |
//! |-----------------------------------------|-------------------------------------------------|
//! | saving the lost transactions, or slots  | the log and the store as they were              |
//! | a base backup                           | the same, and a download that [`resume`] clears |
//! | the cut, or the exchange of directories | a plan, which [`resume`] carries out            |
//!
//! So no log is discarded before its transactions are saved, and no slot stays valid after commits
//! that it may have sent are gone.

mod lines;
mod lost;
mod plan;
mod shapes;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use wakeline_engine::{Engine, Offline};
use wakeline_slots::{Invalidation, Slots};
use wakeline_timeline::History;
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::{Lsn, Result, SystemId, world};
use wakeline_wal::{Author, Tip};

pub use lost::Lost;
use plan::Plan;
pub use plan::{is_unfinished, resume};

/// The subdirectory of a data directory that keeps what rejoins have discarded. It is left for
/// people to read and to empty.
pub const LOST_DIRECTORY: &str = "lost";

/// Cuts the log of a running standby at `tip`, on the last timeline that it shares with `upstream`.
/// Nothing after `tip` may have been applied, and nothing may be appending or sending it.
///
/// No majority had that log, so no client was told of it and no consumer got it. Nothing is saved.
pub fn cut_running(engine: &Engine, tip: Tip, upstream: &History) -> Result<()> {
    let segments = engine.wal().segments();
    let kept = last_shared(&segments.history(), upstream);
    engine.slots().invalidate(Invalidation::TimelineDiverged, |slot| {
        let logical = slot.state.logical.as_ref().filter(|logical| !logical.failover);
        logical.is_some_and(|logical| logical.confirmed_flush > tip.end)
    })?;
    engine.slots().cut_back_physical(tip.end)?;
    // Once the plan may be on disk, no log may be appended until it has gone. The next start would
    // otherwise cut that log too.
    let cut = || {
        Plan::cut(tip.end, &kept, segments.size()).commit(engine.directory())?;
        engine.wal().cut(kept.clone(), tip)?;
        let size = segments.size();
        wakeline_archive::unmark_from(segments.directory(), size, kept.timeline(), tip.end)?;
        plan::finish(engine.directory())
    };
    if let Err(cause) = cut() {
        tracing::error!(
            "stopping at once, and finishing the cut of the log at the next start: {cause}"
        );
        world::halt(&cause);
    }
    Ok(())
}

/// The newest timeline of `ours` that `upstream` has too.
fn last_shared(ours: &History, upstream: &History) -> History {
    let timelines = ours.forks().iter().map(|fork| fork.parent).chain([ours.timeline()]);
    timelines
        .rev()
        .filter_map(|timeline| ours.ancestor(timeline))
        .find(|history| upstream.ancestor(history.timeline()).as_ref() == Some(history))
        .unwrap_or_else(History::first)
}

fn cut_back_slots(slots: &Slots, position: Lsn, kept: &History) -> Result<()> {
    // The number of a discarded timeline may be reused for a different timeline.
    slots.invalidate(Invalidation::TimelineDiverged, |slot| {
        slot.state.logical.as_ref().is_some_and(|logical| logical.timeline > kept.timeline())
    })?;
    slots.cut_back_physical(position)
}

pub struct Rejoin {
    directory: PathBuf,
    offline: Offline,
    slots: Arc<Slots>,
}

impl Rejoin {
    pub fn open(directory: &Path, author: Author) -> Result<Rejoin> {
        let offline = Offline::open(Arc::new(OsDisk), directory, author)?;
        let slots = Slots::open(Arc::new(OsDisk), directory, offline.segments.oldest(), 0)?;
        Ok(Rejoin { directory: directory.to_owned(), offline, slots })
    }

    pub fn system(&self) -> SystemId {
        self.offline.segments.system()
    }

    pub fn history(&self) -> Arc<History> {
        self.offline.segments.history()
    }

    /// The end of the log.
    pub fn end(&self) -> Lsn {
        self.offline.tip.end
    }

    /// Whether the store is untouched by the log after `position`.
    pub fn can_cut(&self, position: Lsn) -> bool {
        self.offline.high_water() <= position
    }

    pub fn drop_physical_slots(&self) -> Result<()> {
        self.slots.drop_physical()
    }

    /// Saves the transactions that committed after `position`, and invalidates the local slots that
    /// may have sent any of them or passed that position. It is safe to repeat.
    pub fn save_lost(&self, position: Lsn) -> Result<Lost> {
        let path = self.lost_directory()?.join(format!("{}.jsonl", self.name(position)));
        let lost = lost::save(&self.offline, position, &path)?;
        // A slot does not record what it has sent, and a consumer may hold more than it
        // acknowledged. So any lost commit in the slot's database counts.
        self.slots.invalidate(Invalidation::TimelineDiverged, |slot| {
            slot.state.logical.as_ref().is_some_and(|logical| {
                logical.confirmed_flush > position || lost.may_touch(logical.database)
            })
        })?;
        Ok(lost)
    }

    /// Ends the log at `position`, on the last timeline that it shares with `upstream`.
    pub fn cut(self, position: Lsn, upstream: &History) -> Result<()> {
        let kept = last_shared(&self.history(), upstream);
        cut_back_slots(&self.slots, position, &kept)?;
        let plan = Plan::cut(position, &kept, self.offline.segments.size());
        self.carry_out(plan)
    }

    /// Calls `download` to [unpack](crate::unpack) a base backup into the directory that it is given.
    /// The node's own data is not touched, so a failure costs nothing.
    pub fn download(&self, download: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.lost_directory()?;
        download(&plan::download_directory(&self.directory))
            .inspect_err(|_| drop(plan::discard_download(&self.directory)))
    }

    /// Replaces the store and the log with the [downloaded](Self::download) ones. Returns the path
    /// of the old ones, which form a data directory of their own.
    pub fn replace(self, position: Lsn) -> Result<PathBuf> {
        // No slot survives, because the new log begins after the log that they need. A standby
        // creates its physical slot again.
        self.slots.drop_physical()?;
        self.slots.invalidate(Invalidation::TimelineDiverged, |_| true)?;
        let lost = self.lost_directory()?;
        let mut aside = self.name(position);
        while lost.join(&aside).exists() {
            aside.push('+');
        }
        let path = lost.join(&aside);
        self.carry_out(Plan::Replace { aside }).map(|()| path)
    }

    fn carry_out(self, plan: Plan) -> Result<()> {
        drop((self.offline, self.slots));
        plan.commit(&self.directory)?;
        resume(&self.directory)
    }

    /// Names the lost branch. The last record's checksum distinguishes two branches that diverged
    /// at the same position.
    fn name(&self, position: Lsn) -> String {
        let timeline = self.history().timeline();
        let checksum = self.offline.tip.checksum;
        format!("{:08X}-{:016X}-{checksum:08X}", timeline.0, position.0)
    }

    fn lost_directory(&self) -> Result<PathBuf> {
        let path = self.directory.join(LOST_DIRECTORY);
        disk::create_directory(&path)?;
        OsDisk.sync_directory(&self.directory).map(|()| path)
    }
}
