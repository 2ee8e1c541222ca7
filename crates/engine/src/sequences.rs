//! Sequence counters. They are outside transactions, and are logged some values ahead, so a crash
//! may skip values but never repeats one that a commit holds.

use std::collections::{BTreeMap, HashSet};

use wakeline_catalog::{Sequence, Series};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Oid, Result, SqlState};

use wakeline_wal::Record;

use crate::{Engine, Transaction};

const LOGGED_AHEAD: i64 = 32;

#[derive(Clone, Copy)]
struct Counter {
    last: i64,
    reserved: i64,
}

pub(crate) struct Sequences(Mutex<BTreeMap<Oid, Counter>>);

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

    pub fn reserved_of(&self, counter: Oid) -> Option<i64> {
        self.0.lock().get(&counter).map(|counter| counter.reserved)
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
            .filter(|(_, counter)| counter.last != counter.reserved)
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
        let Series { start, increment, minimum, maximum, cycle } = sequence.series;
        let mut counters = self.engine.sequences.0.lock();
        let known = counters.get(&sequence.counter).copied();
        let stepped = known.map_or(Some(start), |known| known.last.checked_add(increment));
        let (next, wrapped) = match stepped.filter(|next| (minimum..=maximum).contains(next)) {
            Some(next) => (next, false),
            None if cycle => (if increment > 0 { minimum } else { maximum }, true),
            None => {
                let (which, limit) =
                    if increment > 0 { ("maximum", maximum) } else { ("minimum", minimum) };
                let message = format!(
                    "nextval: reached {which} value of sequence \"{}\" ({limit})",
                    sequence.name
                );
                return Err(Error::new(SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED, message));
            }
        };
        let covers = |reserved: &i64| {
            !wrapped && if increment > 0 { next <= *reserved } else { next >= *reserved }
        };
        let reserved = match known.map(|known| known.reserved).filter(covers) {
            Some(reserved) => reserved,
            None => {
                // Under the lock, so that no commit with one of these values precedes the record.
                let reserved = next
                    .saturating_add(increment.saturating_mul(LOGGED_AHEAD))
                    .clamp(minimum, maximum);
                self.engine.log(
                    self.term,
                    &Record::Sequence { counter: sequence.counter, reserved },
                    &[],
                )?;
                reserved
            }
        };
        counters.insert(sequence.counter, Counter { last: next, reserved });
        Ok(next)
    }

    /// No value beyond this has been handed out, if any has.
    pub fn reserved_value(&self, sequence: &Sequence) -> Option<i64> {
        self.engine.sequences.reserved_of(sequence.counter)
    }

    /// Makes later values come after `value`, unless they do already.
    pub fn pass_value(&self, sequence: &Sequence, value: i64) -> Result<()> {
        let Series { start, increment, minimum, maximum, .. } = sequence.series;
        let (mut counters, last) = (self.engine.sequences.0.lock(), value.clamp(minimum, maximum));
        let known = counters.get(&sequence.counter).map(|counter| counter.last);
        if last.cmp(&known.unwrap_or(start.saturating_sub(increment))) == increment.cmp(&0) {
            let record = Record::Sequence { counter: sequence.counter, reserved: last };
            self.engine.log(self.term, &record, &[])?;
            counters.insert(sequence.counter, Counter { last, reserved: last });
        }
        Ok(())
    }

    /// `setval`. Unless `is_called`, `value` is the next to be given.
    pub fn set_value(&self, sequence: &Sequence, value: i64, is_called: bool) -> Result<()> {
        self.require_writable("setval()")?;
        self.xid()?;
        let Series { increment, minimum, maximum, .. } = sequence.series;
        let last = if is_called { Some(value) } else { value.checked_sub(increment) };
        let last = last.filter(|_| (minimum..=maximum).contains(&value)).ok_or_else(|| {
            let message = format!(
                "setval: value {value} is out of bounds for sequence \"{}\" ({minimum}..{maximum})",
                sequence.name
            );
            Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
        })?;
        let mut counters = self.engine.sequences.0.lock();
        self.engine.log(
            self.term,
            &Record::Sequence { counter: sequence.counter, reserved: last },
            &[],
        )?;
        counters.insert(sequence.counter, Counter { last, reserved: last });
        Ok(())
    }
}
