//! Segment sizes, numbers and file names, as PostgreSQL's tools expect them.

use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentNo(pub u64);

impl SegmentNo {
    /// The log begins at segment 1, because clients take segment 0 to mean "none".
    pub const FIRST: SegmentNo = SegmentNo(1);

    pub fn next(self) -> SegmentNo {
        SegmentNo(self.0 + 1)
    }
}

/// A power of two from 1 MB to 1 GB, fixed at `init`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentSize(u64);

/// The timeline and the segment number that make up a segment's file name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentName {
    pub timeline: TimelineId,
    pub segment: SegmentNo,
}

impl SegmentSize {
    pub fn from_megabytes(megabytes: u32) -> Result<SegmentSize> {
        if !megabytes.is_power_of_two() || megabytes > 1024 {
            let message = format!("invalid WAL segment size: {megabytes} MB");
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("The size must be a power of two between 1 and 1024."));
        }
        Ok(SegmentSize(u64::from(megabytes) << 20))
    }

    pub fn bytes(self) -> u64 {
        self.0
    }

    pub fn segment_of(self, position: Lsn) -> SegmentNo {
        SegmentNo(position.0 / self.0)
    }

    pub fn offset_of(self, position: Lsn) -> u64 {
        position.0 % self.0
    }

    pub fn start_of(self, segment: SegmentNo) -> Lsn {
        Lsn(segment.0 * self.0)
    }

    /// The start of the segment that holds `position`.
    pub fn round_down(self, position: Lsn) -> Lsn {
        position.back(self.offset_of(position))
    }

    /// The bytes from `position` to the end of its segment.
    pub fn room_after(self, position: Lsn) -> u64 {
        self.0 - self.offset_of(position)
    }

    fn segments_per_4_gb(self) -> u64 {
        (1 << 32) / self.0
    }

    pub fn file_name(self, name: SegmentName) -> String {
        let high = name.segment.0 / self.segments_per_4_gb();
        let low = name.segment.0 % self.segments_per_4_gb();
        format!("{:08X}{high:08X}{low:08X}", name.timeline.0)
    }

    pub fn parse_file_name(self, name: &str) -> Option<SegmentName> {
        if name.len() != 24 || !name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F')) {
            return None;
        }
        let part = |at: usize| u32::from_str_radix(&name[at..at + 8], 16).ok();
        let (high, low) = (u64::from(part(8)?), u64::from(part(16)?));
        let segment = SegmentNo(high * self.segments_per_4_gb() + low);
        (low < self.segments_per_4_gb())
            .then_some(SegmentName { timeline: TimelineId(part(0)?), segment })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_split_the_position_at_four_gigabytes() {
        let position: Lsn = "2/A3001F00".parse().unwrap();
        for (megabytes, wanted) in
            [(16, "0000000300000002000000A3"), (1, "000000030000000200000A30")]
        {
            let size = SegmentSize::from_megabytes(megabytes).unwrap();
            let name = SegmentName { timeline: TimelineId(3), segment: size.segment_of(position) };
            assert_eq!(size.file_name(name), wanted);
            assert_eq!(size.parse_file_name(wanted), Some(name));
            assert_eq!(size.parse_file_name(&format!("{wanted}.partial")), None);
        }
    }

    #[test]
    fn only_powers_of_two_up_to_a_gigabyte_are_sizes() {
        for megabytes in [0, 3, 2048] {
            assert!(SegmentSize::from_megabytes(megabytes).is_err());
        }
    }
}
