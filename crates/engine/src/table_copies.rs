//! A count of the table copies that subscribers have begun from this node.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct TableCopies(AtomicU64);

impl TableCopies {
    /// Call it before making the slot with which a subscriber copies a table.
    pub fn begin(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    /// If this has not moved by the time that a commit is decoded, every later copy has its rows.
    pub fn begun(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }
}
