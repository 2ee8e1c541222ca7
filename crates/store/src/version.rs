//! One version of a row.

use wakeline_types::{CommitNo, Error, Result};

/// What a commit did to a key. A writer that waited for the commit uses this to learn what became
/// of the row that it had seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Op {
    /// The key had no row, so no version is superseded.
    Insert = 1,
    Update = 2,
    /// The value is the row's new key if it moved, and otherwise empty.
    Delete = 3,
    /// The row was deleted, and another took its key.
    Replace = 4,
    /// The row moved to another key, and another took this one.
    Displace = 5,
}

impl Op {
    #[inline]
    pub(crate) fn from_byte(byte: u8) -> Result<Op> {
        let known = [Op::Insert, Op::Update, Op::Delete, Op::Replace, Op::Displace];
        let op = known.get(usize::from(byte.wrapping_sub(1)));
        op.copied().ok_or_else(|| Error::corrupt("unknown row version"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// [`CommitNo::MAX`] for the reader's own write.
    pub commit: CommitNo,
    pub op: Op,
    pub value: Vec<u8>,
}

impl Version {
    pub fn is_row(&self) -> bool {
        self.op != Op::Delete
    }
}

/// A version, borrowed from the layer that holds it. Its `stamp` is a commit number or, within a
/// write set, the order of the write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry<'a> {
    pub key: &'a [u8],
    pub stamp: u64,
    pub op: Op,
    pub value: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The stamp of a placeholder entry, which stands for a key that has no visible version. No
    /// commit has this number.
    pub const UNSEEN: u64 = 0;

    pub fn unseen(key: &'a [u8]) -> Entry<'a> {
        Entry { key, stamp: Entry::UNSEEN, op: Op::Delete, value: &[] }
    }

    pub fn bytes(self) -> usize {
        self.key.len() + self.value.len()
    }

    pub fn to_version(self) -> Version {
        Version { commit: CommitNo(self.stamp), op: self.op, value: self.value.to_vec() }
    }

    /// The net effect of one transaction's writes to a key, given in any order.
    #[inline]
    pub fn net(writes: impl Iterator<Item = Entry<'a>>) -> Option<Entry<'a>> {
        let mut last: Option<Entry> = None;
        let mut first_delete: Option<Entry> = None;
        let mut updated = false;
        for write in writes {
            updated |= write.op == Op::Update;
            if write.op == Op::Delete && first_delete.is_none_or(|first| write.stamp < first.stamp)
            {
                first_delete = Some(write);
            }
            if last.is_none_or(|last| write.stamp > last.stamp) {
                last = Some(write);
            }
        }
        let last = last?;
        Some(match first_delete {
            Some(delete) if last.op == Op::Delete => Entry { value: delete.value, ..last },
            Some(delete) if delete.value.is_empty() => Entry { op: Op::Replace, ..last },
            Some(_) => Entry { op: Op::Displace, ..last },
            None => Entry { op: if updated { Op::Update } else { Op::Insert }, ..last },
        })
    }
}
