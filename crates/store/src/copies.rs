//! Entries that a scan has copied out of their layers, so that it holds no lock while they are read.

use crate::Op;
use crate::merge::Source;
use crate::version::Entry;

/// Where some bytes start and end in a buffer.
pub(crate) type Span = (u32, u32);

#[inline]
pub(crate) fn part(bytes: &[u8], (start, end): Span) -> &[u8] {
    &bytes[start as usize..end as usize]
}

/// An entry whose key and value lie in buffers that it shares with others.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub stamp: u64,
    pub key: Span,
    pub value: Span,
    pub op: Op,
    /// Whether the entry before it in a block has the same key.
    pub repeats_key: bool,
}

impl Slot {
    #[inline]
    pub fn entry<'a>(&self, keys: &'a [u8], values: &'a [u8]) -> Entry<'a> {
        let Slot { stamp, op, .. } = *self;
        Entry { key: part(keys, self.key), stamp, op, value: part(values, self.value) }
    }
}

/// Entries that lie next to each other in a block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stretch<'a> {
    pub slots: &'a [Slot],
    pub keys: &'a [u8],
    pub values: &'a [u8],
}

#[derive(Default)]
pub(crate) struct Copies {
    slots: Vec<Slot>,
    keys: Vec<u8>,
    values: Vec<u8>,
}

fn append(buffer: &mut Vec<u8>, bytes: &[u8]) -> Span {
    /// Growing a buffer from nothing would cost a short scan more than its rows do.
    const FIRST_BYTES: usize = 1000;
    if buffer.is_empty() && !bytes.is_empty() {
        buffer.reserve(FIRST_BYTES);
    }
    let start = buffer.len();
    buffer.extend_from_slice(bytes);
    (start as u32, buffer.len() as u32)
}

impl Copies {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.keys.len() + self.values.len()
    }

    pub fn clear(&mut self) {
        self.slots.clear();
        self.keys.clear();
        self.values.clear();
    }

    pub fn push(&mut self, Entry { key, stamp, op, value }: Entry<'_>) {
        let (key, value) = (append(&mut self.keys, key), append(&mut self.values, value));
        self.slots.push(Slot { stamp, key, value, op, repeats_key: false });
    }

    /// Copies all the keys at once, and all the values.
    pub fn extend(&mut self, Stretch { slots, keys, values }: Stretch<'_>) {
        let Some((first, last)) = slots.first().zip(slots.last()) else { return };
        let (keys_start, _) = append(&mut self.keys, part(keys, (first.key.0, last.key.1)));
        let (values_start, _) =
            append(&mut self.values, part(values, (first.value.0, last.value.1)));
        let moved = |(start, end): Span, from: u32, to: u32| (start - from + to, end - from + to);
        self.slots.extend(slots.iter().map(|slot| Slot {
            key: moved(slot.key, first.key.0, keys_start),
            value: moved(slot.value, first.value.0, values_start),
            ..*slot
        }));
    }

    pub fn pop(&mut self) {
        if let Some(slot) = self.slots.pop() {
            self.keys.truncate(slot.key.0 as usize);
            self.values.truncate(slot.value.0 as usize);
        }
    }

    /// Drops deletions and placeholders.
    pub fn keep_rows(&mut self) {
        self.slots.retain(|slot| slot.stamp != Entry::UNSEEN && slot.op != Op::Delete);
    }

    pub fn keep_keys(&mut self, mut is_wanted: impl FnMut(&[u8]) -> bool) {
        self.slots.retain(|slot| is_wanted(part(&self.keys, slot.key)));
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<Entry<'_>> {
        self.slots.get(index).map(|slot| slot.entry(&self.keys, &self.values))
    }

    pub fn last(&self) -> Option<Entry<'_>> {
        self.get(self.len().checked_sub(1)?)
    }

    pub fn source(&self) -> Source<'_> {
        Box::new(self.slots.iter().map(|slot| Ok(slot.entry(&self.keys, &self.values))))
    }
}
