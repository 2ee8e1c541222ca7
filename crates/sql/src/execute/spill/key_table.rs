//! The distinct keys that an operator has seen, numbered in the order in which they came.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;
use wakeline_value::{Value, key};

use crate::execute::{Row, agree};

/// 2⁶⁴ divided by the golden ratio.
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
const CONSECUTIVE_BITS: u32 = 20;

/// Keys that are not distinct from each other have equal hashes. The high bits are the best mixed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hash(pub(super) u64);

impl Hash {
    #[inline(always)]
    pub fn of(key: &[Value]) -> Hash {
        // Ids are mostly consecutive. Fibonacci hashing gives those buckets of their own, so a probe
        // seldom follows a chain. Only the low bits are hashed so, because keys that lie a large
        // Fibonacci number apart would all fall in a few buckets.
        if let [Value::Int(integer)] = key {
            let low = *integer as u64 % (1 << CONSECUTIVE_BITS);
            let high = FixedState::default().hash_one(integer >> CONSECUTIVE_BITS);
            return Hash(low.wrapping_mul(GOLDEN_RATIO).wrapping_add(high));
        }
        let mut hasher = FixedState::default().build_hasher();
        key.iter().for_each(|value| key::hash(value, &mut hasher));
        Hash(hasher.finish())
    }

    /// `hashbrown` takes its bucket from the lowest bits, and its tag from the highest.
    fn for_table(self) -> u64 {
        self.0.rotate_left(26)
    }
}

/// All keys must have the same width. The table does not spill, so its user must count
/// [`entry_bytes`](Self::entry_bytes) against a budget.
#[derive(Default)]
pub struct KeyTable {
    numbers: hashbrown::HashTable<(Hash, usize)>,
    /// The values of all the keys, one key after another.
    values: Row,
    width: usize,
}

impl KeyTable {
    pub fn entry_bytes(key: &[Value]) -> usize {
        // A hash table that has just grown is more than half empty.
        2 * size_of::<(Hash, usize)>() + key.iter().map(Value::memory_bytes).sum::<usize>()
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    #[inline]
    pub fn find(&self, hash: Hash, key: &[Value]) -> Option<usize> {
        let is_it = |(its, number): &(Hash, usize)| *its == hash && agree(self.key(*number), key);
        self.numbers.find(hash.for_table(), is_it).map(|(_, number)| *number)
    }

    /// Adds a key that is not in the table, and returns its number.
    pub fn insert(&mut self, hash: Hash, key: &[Value]) -> usize {
        let number = self.len();
        self.numbers.insert_unique(hash.for_table(), (hash, number), |(hash, _)| hash.for_table());
        self.values.extend_from_slice(key);
        self.width = key.len();
        number
    }

    /// Adds a key unless it is in the table, and returns whether it was new.
    #[inline]
    pub fn insert_if_new(&mut self, key: &[Value]) -> bool {
        let hash = Hash::of(key);
        let is_new = self.find(hash, key).is_none();
        if is_new {
            self.insert(hash, key);
        }
        is_new
    }

    #[inline]
    fn key(&self, number: usize) -> &[Value] {
        &self.values[number * self.width..][..self.width]
    }

    pub fn keys(&self) -> impl Iterator<Item = &[Value]> {
        (0..self.len()).map(|number| self.key(number))
    }

    pub fn into_values(self) -> Row {
        self.values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_of_any_stride_spread_over_the_buckets() {
        const KEYS: i64 = 1 << 14;
        let fibonacci = std::iter::successors(Some((1, 2)), |(a, b)| Some((*b, a + b)));
        let strides =
            fibonacci.map(|(a, _): (i64, i64)| a).take(65).chain((0..45).map(|it| 1 << it));
        for stride in strides {
            let mut chains = vec![0; KEYS as usize];
            for number in 0..KEYS {
                chains[(Hash::of(&[Value::Int(number * stride)]).0 >> 50) as usize] += 1;
            }
            assert!(chains.iter().all(|length| *length < 64), "a stride of {stride}");
        }
    }
}
