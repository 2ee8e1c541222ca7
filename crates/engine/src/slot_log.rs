//! Failover slots as records in the log.

use wakeline_slots::{SlotChange, SlotLog};
use wakeline_types::{Error, Lsn, Result};
use wakeline_wal::{Payload, Record};

use crate::Engine;
use crate::journal::Journal;

impl Journal {
    /// Goes with applying the record that holds `changes`, under the same lock.
    pub(crate) fn change_slots(&mut self, changes: &[SlotChange]) {
        for change in changes {
            match change {
                SlotChange::Put(state) => {
                    self.failover_slots.insert(state.name.clone(), state.clone())
                }
                SlotChange::Drop(name) => self.failover_slots.remove(name),
            };
        }
    }
}

pub(crate) fn decode_slot_changes(body: &[u8]) -> Result<Vec<SlotChange>> {
    serde_json::from_slice(body)
        .map_err(|cause| Error::corrupt(format!("invalid slot record in the log: {cause}")))
}

/// The slots are given this log only while the node is a primary, and never during a save.
impl SlotLog for Engine {
    fn write(&self, changes: &[SlotChange]) -> Result<()> {
        let body = serde_json::to_vec(changes).expect("slots have string keys");
        let body = Payload::new(&body);
        let mut journal = self.journal.lock();
        let end = self.append(&mut journal, &Record::Slots, body).end();
        journal.change_slots(changes);
        drop(journal);
        self.wal.wait_for_flush(end)
    }

    fn quiet_since(&self) -> Lsn {
        let journal = self.lock_journal();
        let (first, last) = journal.slot_records;
        if last == journal.end { first } else { journal.end }
    }
}
