//! Bloom filters, which spare a lookup the search of a file that lacks its key.

use wakeline_types::checksum::crc32c;

/// A filter has 16 bits for each key, which gives about one false positive in 200.
const KEYS_PER_WORD: usize = 4;

/// A key's hash. Stored filters depend on it, so it is part of the format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(key: &[u8]) -> Fingerprint {
        let mixed = u64::from(crc32c(key)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Fingerprint(mixed ^ mixed >> 29)
    }

    /// All of a key's bits are in one word, so that a test misses the CPU's cache only once.
    fn word(self, words: usize) -> usize {
        (((self.0 >> 32) * words as u64) >> 32) as usize
    }

    fn bits(self) -> u64 {
        (0..5).fold(0, |bits, probe| bits | 1 << (self.0 >> (6 * probe) & 63))
    }

    /// Whether the key may be one of those that `filter` was built from.
    pub fn may_be_in(self, filter: &[u8]) -> bool {
        let words = filter.as_chunks().0;
        let word = words.get(self.word(words.len())).copied().map_or(u64::MAX, u64::from_le_bytes);
        word & self.bits() == self.bits()
    }
}

pub(crate) fn build(fingerprints: &[Fingerprint]) -> Vec<u8> {
    let mut words = vec![0u64; fingerprints.len().div_ceil(KEYS_PER_WORD)];
    for fingerprint in fingerprints {
        let word = fingerprint.word(words.len());
        words[word] |= fingerprint.bits();
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}
