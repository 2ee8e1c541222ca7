//! Sequence counters. They are outside transactions, and are logged some values ahead, so a crash
//! may skip values but never repeats one that a commit holds.

use std::collections::{BTreeMap, HashMap, HashSet};

use parking_lot::Mutex;
use wakeline_catalog::Sequence;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Type;
use wakeline_wal::Record;

use crate::{Engine, Transaction};

const LOGGED_AHEAD: i64 = 32;

#[derive(Clone, Copy, Default)]
struct Counter {
    last: i64,
    reserved: i64,
}

pub(crate) struct Sequences(Mutex<HashMap<Oid, Counter>>);

impl Sequences {
    pub fn new(reserved: &BTreeMap<Oid, i64>) -> Sequences {
        let sequences = Sequences(Mutex::default());
        reserved.iter().for_each(|(counter, reserved)| sequences.restore(*counter, *reserved));
        sequences
    }

    pub fn restore(&self, counter: Oid, reserved: i64) {
        self.0.lock().insert(counter, Counter { last: reserved, reserved });
    }

    pub fn reserved(&self) -> BTreeMap<Oid, i64> {
        self.0.lock().iter().map(|(id, counter)| (*id, counter.reserved)).collect()
    }

    pub fn forget(&self, counters: &[Oid]) {
        for counter in counters {
            self.0.lock().remove(counter);
        }
    }

    /// Drops the counters of aborted transactions, whose ids may be given out again.
    pub fn keep_only(&self, counters: HashSet<Oid>) {
        self.0.lock().retain(|counter, _| counters.contains(counter));
    }
}

impl Engine {
    /// So that a clean restart skips no values.
    pub(crate) fn return_unused_sequence_values(&self) {
        for (id, counter) in self
            .sequences
            .0
            .lock()
            .iter_mut()
            .filter(|(_, counter)| counter.last < counter.reserved)
        {
            counter.reserved = counter.last;
            drop(self.log(
                self.term(),
                &Record::Sequence { counter: *id, reserved: counter.last },
                &[],
            ));
        }
    }
}

impl Transaction {
    /// `nextval`.
    pub fn next_value(&self, sequence: &Sequence) -> Result<i64> {
        self.require_writable("nextval()")?;
        // With an id this transaction's commit is flushed, and the reservation before it.
        self.xid()?;
        let maximum = match sequence.ty {
            Type::Int2 => i16::MAX.into(),
            Type::Int4 => i32::MAX.into(),
            _ => i64::MAX,
        };
        let mut counters = self.engine.sequences.0.lock();
        let counter = counters.entry(sequence.counter).or_default();
        if counter.last >= maximum {
            let message = format!(
                "nextval: reached maximum value of sequence \"{}\" ({maximum})",
                sequence.name
            );
            return Err(Error::new(SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED, message));
        }
        let next = counter.last + 1;
        if next > counter.reserved {
            // Under the lock, so that no commit with one of these values precedes the record.
            let reserved = next.saturating_add(LOGGED_AHEAD).min(maximum);
            self.engine.log(
                self.term,
                &Record::Sequence { counter: sequence.counter, reserved },
                &[],
            )?;
            counter.reserved = reserved;
        }
        counter.last = next;
        Ok(counter.last)
    }
}
