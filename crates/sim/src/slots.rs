//! Checks that each valid slot has its log and catalog, and that each invalidated slot was lost for
//! a documented reason.

use std::collections::BTreeMap;

use wakeline_catalog::PUBLIC;
use wakeline_engine::Engine;
use wakeline_slots::{Invalidation, SlotState};
use wakeline_types::{CommitNo, Result, TimelineId};

use crate::cluster::{Running, cluster};
use crate::scheduler::violate;
use crate::tables::{ENTRIES, RECENT};
use crate::{archive, machine};

/// Records the events that, according to the documentation, can invalidate a slot.
#[derive(Default)]
pub struct SlotBook {
    /// Counts the start and the end of each period in which standbys change their upstream or send
    /// no feedback. The count is odd during such a period.
    pub upheavals: u64,
    /// Whether a disk has been full, or `max_slot_wal_keep_size` set.
    pub log_was_short: bool,
    /// The commit that made the tables. A slot can be rewound to before it.
    pub tables_made: CommitNo,
    /// For each slot, `upheavals` when its creation began.
    upheavals_at_creation: BTreeMap<String, u64>,
}

impl SlotBook {
    pub fn new_name(&mut self) -> String {
        let name = format!("s{}", self.upheavals_at_creation.len());
        self.upheavals_at_creation.insert(name.clone(), self.upheavals);
        name
    }

    /// Whether feedback may have lapsed since the slot was asked for.
    pub fn was_exposed(&self, slot: &str) -> bool {
        let at_creation = self.upheavals_at_creation.get(slot);
        self.log_was_short
            || at_creation.is_some_and(|count| count % 2 == 1 || *count != self.upheavals)
    }
}

/// Runs `change`, during which feedback may not reach the primary.
pub fn upheaval(change: impl FnOnce()) {
    cluster().slots.borrow_mut().upheavals += 1;
    change();
    cluster().slots.borrow_mut().upheavals += 1;
}

fn judge_loss(slot: &SlotState, reason: Invalidation, engine: &Engine) {
    let cluster = cluster();
    let book = cluster.slots.borrow();
    let name = slot.name.as_str();
    let had_cause = match reason {
        Invalidation::WalRemoved if book.log_was_short => true,
        // A deposed primary may have advanced the slot on the lost branch, and then removed log
        // that the slot needs on the surviving branch.
        Invalidation::WalRemoved if slot.is_failover() => {
            engine.in_recovery() && cluster.history.borrow().deposed.contains(&machine::node())
        }
        // The primary prunes the archive without knowing of a standby's own slots. A primary that
        // was promoted may have lost the slot while it was a standby.
        Invalidation::WalRemoved => {
            let is_first_timeline =
                engine.wal().segments().history().timeline() == TimelineId::FIRST;
            archive::is_pruned() && (engine.in_recovery() || !is_first_timeline)
        }
        Invalidation::RowsRemoved => !slot.is_failover() && book.was_exposed(name),
        Invalidation::TimelineDiverged => {
            !slot.is_failover() && (book.upheavals > 0 || book.log_was_short)
        }
        Invalidation::WalLevelInsufficient | Invalidation::IdleTimeout => false,
    };
    if !had_cause {
        violate(format_args!("the protected slot {name} was lost to {}", reason.as_str()));
    }
}

/// Checks every slot of one node.
pub fn inspect(running: &Running) -> Result<()> {
    let engine = running.engine();
    // Read the oldest position before the slots. No slot is placed in log that has gone, so log that a
    // slot needs afterwards was there at this point.
    let oldest = engine.slots().readable_from();
    let was_replaying = engine.positions().is_replaying_old_log();
    for slot in engine.slots().list().into_iter().filter(|slot| !slot.creating) {
        let slot = slot.state;
        if let Some(reason) = slot.invalidation {
            // A member that has just started holds its failover slots as of its checkpoint, and may
            // have freed that log since. They are valid again once it has replayed their advance.
            let is_outdated = was_replaying && slot.is_failover();
            if !(is_outdated && reason == Invalidation::WalRemoved) {
                judge_loss(&slot, reason, engine);
            }
            continue;
        }
        let Some(restart) = slot.restart_lsn else { continue };
        let segments = engine.wal().segments();
        let flushed = engine.wal().flushed();
        let readable = restart >= flushed
            || match engine.wal().reader().bytes(restart, flushed) {
                Ok(_) => true,
                Err(error) => {
                    machine::is_injected(&error) || archive::was_pruned_by_another(restart)
                }
            };
        let has_catalog = slot.database().zip(slot.holds.catalog_xmin).is_none_or(|(id, xmin)| {
            let catalog =
                engine.catalog().view(xmin.max(cluster().slots.borrow().tables_made), None);
            [ENTRIES, RECENT].iter().all(|name| catalog.relation(id, PUBLIC, name).is_some())
        });
        let unmoved = || engine.slots().get(slot.name.as_str()).is_ok_and(|now| now.state == slot);
        if restart < oldest || !readable && unmoved() {
            let file = segments.file_name(restart);
            violate(format_args!("the valid slot {} lacks its log, in {file}", slot.name));
        }
        if !has_catalog && unmoved() {
            violate(format_args!("the valid slot {} lacks its catalog", slot.name));
        }
    }
    Ok(())
}
