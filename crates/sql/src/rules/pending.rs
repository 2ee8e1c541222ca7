//! The work that foreign keys leave for the end of a statement or of a transaction.
//!
//! An entry holds only key values, and is tested against the rows as they then are. So an entry stays
//! right whatever later happens to the row that made it.

use std::collections::BTreeMap;
use std::rc::Rc;

use wakeline_catalog::{Deferral, ForeignKey};
use wakeline_types::{Error, Oid, Result, SqlState, memory};
use wakeline_value::{Type, Value, row};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Event {
    /// A child got these values.
    ChildWritten,
    /// The parent with these values was deleted.
    ParentDeleted,
    /// A parent's values changed from the first half of these to the second half.
    ParentUpdated,
}

/// What the entries for one event of one foreign key share.
#[derive(Clone)]
pub(super) struct Topic {
    pub child: Oid,
    pub key: Oid,
    pub event: Event,
    pub types: Vec<Type>,
}

/// Entries in the order in which they were made. Each is a topic's index, a length and an encoded row.
#[derive(Default)]
pub(super) struct Queue {
    pub topics: Vec<Topic>,
    bytes: Vec<u8>,
}

const HEADER_BYTES: usize = 2 * size_of::<u32>();

/// The most that one queue holds. An entry for an integer key takes about 20 bytes.
const QUEUE_BYTES_MAX: usize = 2 << 30;

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn push<'a>(
        &mut self,
        (child, key, event): (Oid, Oid, Event),
        types: impl Iterator<Item = Type> + Clone,
        values: impl ExactSizeIterator<Item = &'a Value>,
    ) -> Result<()> {
        let is_same = |it: &Topic| {
            (it.key, it.event) == (key, event) && it.types.iter().copied().eq(types.clone())
        };
        let topic = self.topics.iter().rposition(is_same).unwrap_or_else(|| {
            self.topics.push(Topic { child, key, event, types: types.collect() });
            self.topics.len() - 1
        });
        let mut encoded = Vec::new();
        row::encode(values, &mut encoded);
        let length = self.bytes.len() + HEADER_BYTES + encoded.len();
        if length > QUEUE_BYTES_MAX {
            let message = "too many rows are waiting for their foreign keys to be checked";
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Change fewer rows at a time, or make the constraint immediate."));
        }
        if length > self.bytes.capacity() {
            memory::require_room(2 * length)?;
        }
        self.bytes
            .extend([topic, encoded.len()].into_iter().flat_map(|it| (it as u32).to_ne_bytes()));
        self.bytes.extend(encoded);
        Ok(())
    }

    /// Each entry's index in `topics`, and its values.
    pub fn entries(&self) -> impl Iterator<Item = Result<(usize, Vec<Value>)>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (topic, after) = rest.split_first_chunk()?;
            let (length, after) = after.split_first_chunk()?;
            let (encoded, after) = after.split_at(u32::from_ne_bytes(*length) as usize);
            rest = after;
            let topic = u32::from_ne_bytes(*topic) as usize;
            Some(decode(&self.topics[topic].types, encoded).map(|values| (topic, values)))
        })
    }
}

fn decode(types: &[Type], encoded: &[u8]) -> Result<Vec<Value>> {
    let value = |(ty, field): (&Type, Result<Option<&[u8]>>)| {
        field?.map_or(Ok(Value::Null), |bytes| row::decode_field(*ty, bytes))
    };
    types.iter().zip(row::Fields::new(encoded)?).map(value).collect()
}

/// What `SET CONSTRAINTS` has said. True stands for `DEFERRED`.
#[derive(Clone, Default)]
pub(super) struct Modes {
    pub all: Option<bool>,
    pub named: BTreeMap<Oid, bool>,
}

#[derive(Default)]
pub struct PendingChecks {
    pub(super) immediate: Queue,
    /// It only grows, so that a savepoint needs to keep only its length.
    pub(super) deferred: Queue,
    pub(super) modes: Option<Rc<Modes>>,
    /// Whether the current statement has a `WITH` query that changes rows.
    pub has_nested_changes: bool,
}

#[derive(Default)]
pub struct PendingMark {
    deferred_bytes: usize,
    modes: Option<Rc<Modes>>,
}

impl PendingChecks {
    pub(super) fn is_deferred(&self, key: &ForeignKey) -> bool {
        let said = self.modes.as_ref().and_then(|it| it.named.get(&key.id).copied().or(it.all));
        key.deferral != Deferral::NotDeferrable
            && said.unwrap_or(key.deferral == Deferral::InitiallyDeferred)
    }

    pub fn mark(&self) -> PendingMark {
        PendingMark { deferred_bytes: self.deferred.bytes.len(), modes: self.modes.clone() }
    }

    pub fn roll_back_to(&mut self, mark: &PendingMark) {
        self.immediate = Queue::default();
        self.deferred.bytes.truncate(mark.deferred_bytes);
        self.modes.clone_from(&mark.modes);
    }
}
