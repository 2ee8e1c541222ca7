//! Releases the rows that logical slots hold for abandoned snapshots.

use std::time::Duration;

use wakeline_types::Timestamp;

use crate::Slots;

impl Slots {
    /// Releases the snapshot rows of each slot that has been unused for `timeout`. The slot itself
    /// stays valid. Returns the time until the next snapshot expires.
    pub fn expire_snapshots(&self, timeout: Option<Duration>) -> Option<Duration> {
        let timeout = timeout?;
        let now = Timestamp::now();
        let mut expired = Vec::new();
        let mut next = None;
        let mut table = self.table.lock();
        let has_copies = table.log.is_none();
        for slot in table.slots.values_mut() {
            // Only the primary knows whether a failover slot is in use. So a standby's copy
            // releases only a hold that a reader on this node added, and keeps the logged one.
            let logged = slot.saved.as_ref().filter(|saved| has_copies && saved.is_failover());
            let kept = logged.and_then(|logged| logged.holds.xmin);
            let holds_rows = slot.live.logical.is_some() && slot.live.holds.xmin.is_some();
            if !holds_rows || slot.user.is_some() || slot.live.holds.xmin == kept {
                continue;
            }
            let left = timeout.saturating_sub(now.since(slot.inactive_since));
            if left.is_zero() {
                slot.live.holds.xmin = kept;
                expired.push(slot.live.name.clone());
            } else {
                next = Some(left.min(next.unwrap_or(left)));
            }
        }
        table.unsaved |= !expired.is_empty();
        drop(table);
        for name in expired {
            tracing::warn!(
                "replication slot \"{name}\" gives up its unfinished snapshot; see idle_snapshot_timeout"
            );
            self.changed.notify();
        }
        next
    }
}
