//! Using sequences in a transaction.

use wakeline_catalog::Sequence;
use wakeline_types::Result;

use super::transaction::Transaction;
use crate::role::WritePermit;
use crate::sequences::SequenceState;

impl Transaction {
    /// Makes this transaction's commit wait for the reservation that it is about to use. Another
    /// session may have logged that and never committed, so every use waits, and not only the first.
    fn rely_on_reservation(&self, function: &str) -> Result<WritePermit> {
        self.require_writable(function)?;
        self.xid()?;
        self.rely_on_log();
        self.permit()
    }

    /// `nextval`.
    pub fn next_value(&self, sequence: &Sequence) -> Result<i64> {
        let permit = self.rely_on_reservation("nextval()")?;
        self.manager.sequences.next_value(permit, sequence)
    }

    /// `setval`. Unless `is_called`, `value` is the next to be given.
    pub fn set_value(&self, sequence: &Sequence, value: i64, is_called: bool) -> Result<()> {
        let permit = self.rely_on_reservation("setval()")?;
        self.manager.sequences.set_value(permit, sequence, value, is_called)
    }

    /// Makes later values come after `value`, unless they do already.
    pub fn pass_value(&self, sequence: &Sequence, value: i64) -> Result<()> {
        self.manager.sequences.pass_value(self.permit()?, sequence, value)
    }

    /// No value beyond this one has been given out, if any has.
    pub fn reserved_value(&self, sequence: &Sequence) -> Option<i64> {
        self.manager.sequences.reserved(sequence)
    }

    /// Where `sequence` stands now, whatever the snapshot. A standby knows only what was reserved.
    pub fn sequence_state(&self, sequence: &Sequence) -> SequenceState {
        self.manager.sequences.state(sequence)
    }
}
