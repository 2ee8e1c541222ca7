//! CRC-32C, the checksum of everything that is stored.

use crc_fast::{CrcAlgorithm, Digest};

#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of some earlier bytes followed by `bytes`, given the checksum of the earlier ones.
#[inline]
pub fn crc32c_append(earlier: u32, bytes: &[u8]) -> u32 {
    // A finished checksum is the complement of the state from which it came.
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!earlier));
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bit_by_bit(bytes: &[u8]) -> u32 {
        let shift = |state: u32, _| state >> 1 ^ if state & 1 == 1 { 0x82F6_3B78 } else { 0 };
        !bytes.iter().fold(!0, |state, byte| (0..8).fold(state ^ u32::from(*byte), shift))
    }

    /// The library chooses its method by the length and the alignment of the input.
    #[test]
    fn the_checksum_is_the_same_for_every_length_alignment_and_split() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        let all: Vec<u8> = (0..70_000u32).map(|n| (n.wrapping_mul(n) >> 7) as u8).collect();
        for length in (0..1200).chain([4096, 8191, 65_537]) {
            let bytes = &all[length % 67..][..length];
            let (earlier, later) = bytes.split_at(length / 3);
            let expected = bit_by_bit(bytes);
            assert_eq!(crc32c(bytes), expected, "{length} bytes");
            assert_eq!(crc32c_append(crc32c(earlier), later), expected, "{length} bytes");
        }
    }
}
