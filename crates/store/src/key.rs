//! Keys: a database, a space within it, and the row's own key.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use wakeline_types::{CommitNo, Oid};

/// The maximum length of a row key. It bounds the index blocks and the manifest, which hold keys.
pub const MAX_KEY_BYTES: usize = 128 << 10;
pub(crate) const PREFIX_BYTES: usize = 8;
/// A key of up to this length needs no allocation.
const INLINE_BYTES: usize = 24;

/// A contiguous range of keys: the storage of one table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Space {
    pub database: Oid,
    pub id: Oid,
}

/// Which of the two horizons governs a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Class {
    Rows,
    Catalog,
}

/// The versions that one horizon governs: either the rows or the catalog of one database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub database: Oid,
    pub class: Class,
}

/// For each scope, the oldest snapshot that may still be in use. A scope with no entry keeps all of
/// its versions.
pub type Horizons = BTreeMap<Scope, CommitNo>;

impl Space {
    const CATALOG: Oid = Oid(0);
    /// The space of tombstones, each of which retires (drops) a whole space. The tombstone for this
    /// space itself retires the whole database.
    const RETIRED: Oid = Oid(u32::MAX);

    /// A database's catalog objects, keyed by their ids.
    pub fn catalog(database: Oid) -> Space {
        Space { database, id: Space::CATALOG }
    }

    /// Every space of `database`, for [`retirement`](Self::retirement).
    pub fn whole(database: Oid) -> Space {
        Space { database, id: Space::RETIRED }
    }

    #[inline]
    pub fn key(self, row_key: &[u8]) -> Key {
        let length = PREFIX_BYTES + row_key.len();
        let mut bytes = match length <= INLINE_BYTES {
            true => SmallVec::from_buf_and_len([0; INLINE_BYTES], length),
            false => SmallVec::from_elem(0, length),
        };
        let prefix = u64::from(self.database.0) << 32 | u64::from(self.id.0);
        bytes[..PREFIX_BYTES].copy_from_slice(&prefix.to_be_bytes());
        bytes[PREFIX_BYTES..].copy_from_slice(row_key);
        Key(bytes)
    }

    /// The key of this space's tombstone. A commit that deletes this key drops the whole space.
    pub fn retirement(self) -> Key {
        Space::whole(self.database).key(&self.id.0.to_be_bytes())
    }

    #[inline]
    pub(crate) fn of(key: &[u8]) -> Space {
        let word = |index: usize| Oid(u32::from_be_bytes(key.as_chunks().0[index]));
        Space { database: word(0), id: word(1) }
    }

    /// If `key` is a tombstone, returns the space that it retires.
    pub(crate) fn retired_by(key: &[u8]) -> Option<Space> {
        let Space { database, id } = Space::of(key);
        let retired = key[PREFIX_BYTES..].first_chunk().filter(|_| id == Space::RETIRED)?;
        Some(Space { database, id: Oid(u32::from_be_bytes(*retired)) })
    }

    pub fn scope(self) -> Scope {
        let class = if self.id == Space::CATALOG { Class::Catalog } else { Class::Rows };
        Scope { database: self.database, class }
    }
}

/// A row's full key.
#[derive(Debug, PartialEq, Eq)]
pub struct Key(SmallVec<[u8; INLINE_BYTES]>);

// This copies a slice, because a derived `Clone` would copy one byte at a time.
impl Clone for Key {
    #[inline]
    fn clone(&self) -> Key {
        Key::new(self)
    }
}

// This compares slices, because a derived `Ord` would compare one byte at a time.
impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Key) -> Ordering {
        self.0[..].cmp(&other.0[..])
    }
}

impl PartialOrd for Key {
    #[inline]
    fn partial_cmp(&self, other: &Key) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Key {
    pub fn new(bytes: &[u8]) -> Key {
        Key(SmallVec::from_slice(bytes))
    }

    pub fn space(&self) -> Space {
        Space::of(self)
    }

    pub fn row_key(&self) -> &[u8] {
        &self.0[PREFIX_BYTES..]
    }

    /// The smallest byte string that sorts after every string with this key as its prefix.
    pub(crate) fn past_prefix(mut self) -> Key {
        while self.0.last() == Some(&u8::MAX) {
            self.0.pop();
        }
        match self.0.last_mut() {
            Some(last) => *last += 1,
            None => self.0.resize(PREFIX_BYTES, u8::MAX),
        }
        self
    }
}

impl Deref for Key {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// The keys from `start` (inclusive) to `end` (exclusive).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub(crate) start: Key,
    pub(crate) end: Key,
}

impl KeyRange {
    /// The keys of `space` that begin with `prefix`.
    pub fn with_prefix(space: Space, prefix: &[u8]) -> KeyRange {
        let start = space.key(prefix);
        KeyRange { end: start.clone().past_prefix(), start }
    }

    /// Leaves out the keys before `bound`, and those within it too unless `inclusive`.
    pub fn from(mut self, bound: KeyRange, inclusive: bool) -> KeyRange {
        self.start = self.start.max(if inclusive { bound.start } else { bound.end });
        self
    }

    /// Leaves out the keys after `bound`, and those within it too unless `inclusive`.
    pub fn to(mut self, bound: KeyRange, inclusive: bool) -> KeyRange {
        self.end = self.end.min(if inclusive { bound.end } else { bound.start });
        self
    }

    pub(crate) fn everything() -> KeyRange {
        KeyRange { start: Key::new(&[0]), end: Key::new(&[]).past_prefix() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.start >= self.end
    }
}
