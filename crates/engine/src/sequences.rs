//! Sequence counters. They are outside transactions, and are logged some values ahead, so a crash
//! or a failover may skip values, but never repeats one whose transaction was acknowledged.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use wakeline_catalog::{Sequence, Series};
use wakeline_types::codec::{Decoder, put_varint};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_wal::Record;

use crate::role_change::Term;
use crate::{Engine, Transaction};

const LOGGED_AHEAD: i64 = 32;

/// What the log and the checkpoints keep of a counter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Reservation {
    /// Values up to this one may have been given out.
    UpTo(i64),
    /// `setval` has named the `next` value, and `previous` is one step before it.
    Before { previous: i64, next: i64 },
}

impl Reservation {
    fn limit(self) -> i64 {
        match self {
            Reservation::UpTo(limit) | Reservation::Before { previous: limit, .. } => limit,
        }
    }
}

#[derive(Clone, Copy)]
struct Counter {
    last: i64,
    reservation: Reservation,
}

impl Counter {
    /// A counter that has used up its reservation, as one must be assumed to have after a crash.
    fn at_end_of(reservation: Reservation) -> Counter {
        Counter { last: reservation.limit(), reservation }
    }
}

/// Where a sequence stands: the row that it has when it is read as a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceState {
    pub last_value: i64,
    /// If this is false, `last_value` is the next to be given.
    pub is_called: bool,
    /// How many more values can be given before another record is logged.
    pub log_count: i64,
}

pub(crate) struct Sequences(Mutex<BTreeMap<Oid, Counter>>);

impl Sequences {
    pub fn new(reservations: &BTreeMap<Oid, Reservation>) -> Sequences {
        let counters = reservations.iter().map(|(id, each)| (*id, Counter::at_end_of(*each)));
        Sequences(Mutex::new(counters.collect()))
    }

    /// Applies a record that [`Engine::log_reservation`] wrote.
    pub fn replay(&self, counter: Oid, reserved: i64, body: &[u8]) -> Result<()> {
        let reservation = match body {
            [] => Reservation::UpTo(reserved),
            _ => Reservation::Before { previous: reserved, next: Decoder(body).varint()? as i64 },
        };
        self.0.lock().insert(counter, Counter::at_end_of(reservation));
        Ok(())
    }

    pub fn reservations(&self) -> BTreeMap<Oid, Reservation> {
        self.0.lock().iter().map(|(id, counter)| (*id, counter.reservation)).collect()
    }

    pub fn reserved_of(&self, counter: Oid) -> Option<i64> {
        self.0.lock().get(&counter).map(|counter| counter.reservation.limit())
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
    /// Call it with the counters locked, so that no commit with one of the values precedes the record.
    fn log_reservation(&self, term: Term, counter: Oid, reservation: Reservation) -> Result<()> {
        let mut body = Vec::new();
        if let Reservation::Before { next, .. } = reservation {
            put_varint(&mut body, next as u64);
        }
        let record = Record::Sequence { counter, reserved: reservation.limit() };
        self.log(term, &record, &body).map(drop)
    }

    /// So that a clean restart skips no values.
    pub(crate) fn return_unused_sequence_values(&self) {
        for (id, counter) in self.sequences.0.lock().iter_mut() {
            if counter.last != counter.reservation.limit() {
                counter.reservation = Reservation::UpTo(counter.last);
                drop(self.log_reservation(self.term(), *id, counter.reservation));
            }
        }
    }
}

/// The value that follows `known`, and whether the sequence starts a new cycle with it.
fn step(sequence: &Sequence, known: Option<Counter>) -> Result<(i64, bool)> {
    let Series { start, increment, minimum, maximum, cycle } = sequence.series;
    let stepped = match known {
        None => Some(start),
        Some(Counter { reservation: Reservation::Before { next, .. }, .. }) => Some(next),
        Some(Counter { last, .. }) => last.checked_add(increment),
    };
    match stepped.filter(|next| (minimum..=maximum).contains(next)) {
        Some(next) => Ok((next, false)),
        None if cycle => Ok((if increment > 0 { minimum } else { maximum }, true)),
        None => {
            let (which, limit) =
                if increment > 0 { ("maximum", maximum) } else { ("minimum", minimum) };
            let name = &sequence.name;
            let message =
                format!("nextval: reached {which} value of sequence \"{name}\" ({limit})");
            Err(Error::new(SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED, message))
        }
    }
}

impl Transaction {
    /// Makes this transaction's commit wait for the reservation that it is about to use. Another
    /// session may have logged that and never committed, so every use waits, and not only the first.
    fn rely_on_reservation(&self, function: &str) -> Result<()> {
        self.require_writable(function)?;
        self.xid()?;
        self.rely_on_log();
        Ok(())
    }

    /// `nextval`.
    pub fn next_value(&self, sequence: &Sequence) -> Result<i64> {
        self.rely_on_reservation("nextval()")?;
        let Series { increment, minimum, maximum, .. } = sequence.series;
        let mut counters = self.engine.sequences.0.lock();
        let known = counters.get(&sequence.counter).copied();
        let (next, wrapped) = step(sequence, known)?;
        let covers = |limit: i64| if increment > 0 { next <= limit } else { next >= limit };
        let reservation = match known.map(|known| known.reservation) {
            Some(reservation @ Reservation::UpTo(limit)) if !wrapped && covers(limit) => {
                reservation
            }
            _ => {
                let ahead = next.saturating_add(increment.saturating_mul(LOGGED_AHEAD));
                let reservation = Reservation::UpTo(ahead.clamp(minimum, maximum));
                self.engine.log_reservation(self.term, sequence.counter, reservation)?;
                reservation
            }
        };
        counters.insert(sequence.counter, Counter { last: next, reservation });
        Ok(next)
    }

    /// No value beyond this has been handed out, if any has.
    pub fn reserved_value(&self, sequence: &Sequence) -> Option<i64> {
        self.engine.sequences.reserved_of(sequence.counter)
    }

    /// Where `sequence` stands now, whatever the snapshot. A standby knows only what was reserved.
    pub fn sequence_state(&self, sequence: &Sequence) -> SequenceState {
        let uncalled = |last_value| SequenceState { last_value, is_called: false, log_count: 0 };
        match self.engine.sequences.0.lock().get(&sequence.counter).copied() {
            None => uncalled(sequence.series.start),
            Some(Counter { reservation: Reservation::Before { next, .. }, .. }) => uncalled(next),
            Some(Counter { last, reservation: Reservation::UpTo(limit) }) => {
                let ahead = limit.abs_diff(last) / sequence.series.increment.unsigned_abs();
                SequenceState { last_value: last, is_called: true, log_count: ahead as i64 }
            }
        }
    }

    /// Makes later values come after `value`, unless they do already.
    pub fn pass_value(&self, sequence: &Sequence, value: i64) -> Result<()> {
        let Series { start, increment, minimum, maximum, .. } = sequence.series;
        let (mut counters, last) = (self.engine.sequences.0.lock(), value.clamp(minimum, maximum));
        let known = counters.get(&sequence.counter).map(|counter| counter.last);
        if last.cmp(&known.unwrap_or(start.saturating_sub(increment))) == increment.cmp(&0) {
            let reservation = Reservation::UpTo(last);
            self.engine.log_reservation(self.term, sequence.counter, reservation)?;
            counters.insert(sequence.counter, Counter::at_end_of(reservation));
        }
        Ok(())
    }

    /// `setval`. Unless `is_called`, `value` is the next to be given.
    pub fn set_value(&self, sequence: &Sequence, value: i64, is_called: bool) -> Result<()> {
        self.rely_on_reservation("setval()")?;
        let Series { increment, minimum, maximum, .. } = sequence.series;
        if !(minimum..=maximum).contains(&value) {
            let message = format!(
                "setval: value {value} is out of bounds for sequence \"{}\" ({minimum}..{maximum})",
                sequence.name
            );
            return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
        }
        let reservation = match is_called {
            true => Reservation::UpTo(value),
            false => Reservation::Before { previous: value.saturating_sub(increment), next: value },
        };
        let mut counters = self.engine.sequences.0.lock();
        self.engine.log_reservation(self.term, sequence.counter, reservation)?;
        counters.insert(sequence.counter, Counter::at_end_of(reservation));
        Ok(())
    }
}
