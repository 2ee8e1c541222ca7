//! The counters of sequences. They are outside transactions, and are logged some values ahead. So a
//! crash or a failover may skip values, but never repeats one whose transaction was acknowledged.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_catalog::{Sequence, Series};
use wakeline_types::codec::{Decoder, put_varint};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_wal::Record;

use crate::log::Log;
use crate::role::WritePermit;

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
    /// A counter that has used up its reservation, as every counter is assumed to have in a crash.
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

pub(crate) struct Sequences {
    log: Arc<Log>,
    counters: RankedMutex<BTreeMap<Oid, Counter>>,
}

impl Sequences {
    pub fn new(log: Arc<Log>, reservations: &BTreeMap<Oid, Reservation>) -> Sequences {
        let counters = reservations.iter().map(|(id, each)| (*id, Counter::at_end_of(*each)));
        Sequences { log, counters: RankedMutex::new(LockRank::Sequences, counters.collect()) }
    }

    /// The caller has the counters locked, so that no commit that uses one of the reserved values
    /// can come before this record.
    fn log(&self, permit: WritePermit, counter: Oid, reservation: Reservation) -> Result<()> {
        let mut body = Vec::new();
        if let Reservation::Before { next, .. } = reservation {
            put_varint(&mut body, next as u64);
        }
        let record = Record::Sequence { counter, reserved: reservation.limit() };
        self.log.append(permit, &record, &body).map(drop)
    }

    /// Applies a Sequence record.
    pub fn replay(&self, counter: Oid, reserved: i64, body: &[u8]) -> Result<()> {
        let reservation = match body {
            [] => Reservation::UpTo(reserved),
            _ => Reservation::Before { previous: reserved, next: Decoder(body).varint()? as i64 },
        };
        self.counters.lock().insert(counter, Counter::at_end_of(reservation));
        Ok(())
    }

    pub fn reservations(&self) -> BTreeMap<Oid, Reservation> {
        self.counters.lock().iter().map(|(id, counter)| (*id, counter.reservation)).collect()
    }

    /// No value beyond this one has been given out, if any has.
    pub fn reserved(&self, sequence: &Sequence) -> Option<i64> {
        self.counters.lock().get(&sequence.counter).map(|counter| counter.reservation.limit())
    }

    pub fn state(&self, sequence: &Sequence) -> SequenceState {
        let uncalled = |last_value| SequenceState { last_value, is_called: false, log_count: 0 };
        match self.counters.lock().get(&sequence.counter).copied() {
            None => uncalled(sequence.series.start),
            Some(Counter { reservation: Reservation::Before { next, .. }, .. }) => uncalled(next),
            Some(Counter { last, reservation: Reservation::UpTo(limit) }) => {
                let ahead = limit.abs_diff(last) / sequence.series.increment.unsigned_abs();
                SequenceState { last_value: last, is_called: true, log_count: ahead as i64 }
            }
        }
    }

    pub fn next_value(&self, permit: WritePermit, sequence: &Sequence) -> Result<i64> {
        let Series { increment, minimum, maximum, .. } = sequence.series;
        let mut counters = self.counters.lock();
        let known = counters.get(&sequence.counter).copied();
        let (next, wrapped) = step(sequence, known)?;
        let covers = |limit: i64| if increment > 0 { next <= limit } else { next >= limit };
        let reservation = match known.map(|known| known.reservation) {
            Some(current @ Reservation::UpTo(limit)) if !wrapped && covers(limit) => current,
            _ => {
                let ahead = next.saturating_add(increment.saturating_mul(LOGGED_AHEAD));
                let reservation = Reservation::UpTo(ahead.clamp(minimum, maximum));
                self.log(permit, sequence.counter, reservation)?;
                reservation
            }
        };
        counters.insert(sequence.counter, Counter { last: next, reservation });
        Ok(next)
    }

    /// Makes later values come after `value`, unless they do already.
    pub fn pass_value(&self, permit: WritePermit, sequence: &Sequence, value: i64) -> Result<()> {
        let Series { start, increment, minimum, maximum, .. } = sequence.series;
        let value = value.clamp(minimum, maximum);
        let mut counters = self.counters.lock();
        let known = counters.get(&sequence.counter).map(|counter| counter.last);
        let last = known.unwrap_or(start.saturating_sub(increment));
        let is_further = value.cmp(&last) == increment.cmp(&0);
        if is_further {
            let reservation = Reservation::UpTo(value);
            self.log(permit, sequence.counter, reservation)?;
            counters.insert(sequence.counter, Counter::at_end_of(reservation));
        }
        Ok(())
    }

    /// Unless `is_called`, `value` is the next to be given.
    pub fn set_value(
        &self,
        permit: WritePermit,
        sequence: &Sequence,
        value: i64,
        is_called: bool,
    ) -> Result<()> {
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
        let mut counters = self.counters.lock();
        self.log(permit, sequence.counter, reservation)?;
        counters.insert(sequence.counter, Counter::at_end_of(reservation));
        Ok(())
    }

    /// Gives back the values that were reserved and not used, so that a clean restart skips none.
    pub fn return_unused(&self, permit: WritePermit) -> Result<()> {
        for (id, counter) in self.counters.lock().iter_mut() {
            if counter.last != counter.reservation.limit() {
                counter.reservation = Reservation::UpTo(counter.last);
                self.log(permit, *id, counter.reservation)?;
            }
        }
        Ok(())
    }

    pub fn forget(&self, counters: &[Oid]) {
        for counter in counters {
            self.counters.lock().remove(counter);
        }
    }

    /// Drops the counters of aborted transactions, whose ids may be given out again.
    pub fn keep_only(&self, counters: HashSet<Oid>) {
        self.counters.lock().retain(|counter, _| counters.contains(counter));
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
