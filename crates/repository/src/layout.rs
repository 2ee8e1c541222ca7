//! The names of the archive's objects, and the documents among them. This module does no I/O.

use std::fmt;

use serde::{Deserialize, Serialize};
use wakeline_timeline::{History, SegmentSize};
use wakeline_types::sealed::Format;
use wakeline_types::{Lsn, Result, SystemId, TimelineId, Timestamp, random_u64};

pub(crate) const IDENTITY: &str = "cluster/identity";
pub(crate) const TIMELINES: &str = "timelines";
/// Whole blocks of the log.
pub(crate) const BLOCKS: &str = "log";
/// The beginnings of blocks that were not full in time.
pub(crate) const TAILS: &str = "tail";
pub(crate) const BACKUPS: &str = "backups";
pub(crate) const PARTS: &str = "parts";

pub(crate) const IDENTITY_FORMAT: Format = Format { kind: "archive", version: 1 };
pub(crate) const TIMELINE_FORMAT: Format = Format { kind: "timeline", version: 1 };
pub(crate) const BACKUP_FORMAT: Format = Format { kind: "backup", version: 1 };

const BLOCK_BYTES_MAX: u64 = 4 << 20;
/// A backup's tar archive is cut into parts of this size, so that no upload needs to be multipart.
pub(crate) const PART_BYTES: usize = 8 << 20;

/// Whose archive it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub system: SystemId,
    pub segment_megabytes: u32,
}

impl Identity {
    pub fn of(system: SystemId, size: SegmentSize) -> Identity {
        Identity { system, segment_megabytes: (size.bytes() >> 20) as u32 }
    }

    pub fn segment_size(self) -> Result<SegmentSize> {
        SegmentSize::from_megabytes(self.segment_megabytes)
    }
}

/// The log is archived in blocks of this size. Every segment is a whole number of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockSize(u64);

impl BlockSize {
    pub fn within(size: SegmentSize) -> BlockSize {
        BlockSize(size.bytes().min(BLOCK_BYTES_MAX))
    }

    pub fn bytes(self) -> u64 {
        self.0
    }

    pub fn round_down(self, position: Lsn) -> Lsn {
        position.back(position.0 % self.0)
    }
}

/// A timeline, told apart from any other of the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Branch {
    pub timeline: TimelineId,
    pub id: u64,
}

impl Branch {
    pub fn newest_of(history: &History) -> Branch {
        Branch { timeline: history.timeline(), id: history.branch_id() }
    }

    /// The branch that wrote the byte before `end`.
    pub fn ending_at(end: Lsn, history: &History) -> Branch {
        let writer = history.ancestor(history.timeline_at(end.back(1)));
        Branch::newest_of(writer.as_ref().unwrap_or(history))
    }

    /// How far this branch's log is also that of `history`.
    pub fn shared_with(self, history: &History) -> Lsn {
        match history.ancestor(self.timeline) {
            Some(ancestor) if ancestor.branch_id() == self.id => {
                history.end_of(self.timeline).map_or(Lsn::MAX, |fork| fork.position)
            }
            _ => Lsn::ZERO,
        }
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08X}-{:016x}", self.timeline.0, self.id)
    }
}

pub(crate) fn timeline_name(history: &History) -> String {
    format!("{TIMELINES}/{}", Branch::newest_of(history))
}

/// An object that holds log: a whole block, or a tail, which is the beginning of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub start: Lsn,
    pub end: Lsn,
    pub is_tail: bool,
    /// The branch that wrote its last byte.
    pub branch: Branch,
}

impl Piece {
    /// The piece that ends at `end`, in the log of `history`.
    pub fn ending_at(end: Lsn, history: &History, size: BlockSize) -> Piece {
        Piece::of(end, Branch::ending_at(end, history), size)
    }

    fn of(end: Lsn, branch: Branch, size: BlockSize) -> Piece {
        let start = size.round_down(end.back(1));
        Piece { start, end, is_tail: end.bytes_since(start) < size.bytes(), branch }
    }

    pub fn name(self) -> String {
        let folder = if self.is_tail { TAILS } else { BLOCKS };
        format!("{folder}/{:016X}-{}.zst", self.end.0, self.branch)
    }

    /// Returns `None` for a name that Wakeline does not give.
    pub fn parse(name: &str, size: BlockSize) -> Option<Piece> {
        let mut numbers = name.split(['/', '-', '.']).skip(1).map(|it| u64::from_str_radix(it, 16));
        let mut next = || numbers.next()?.ok();
        let end = Lsn(next()?).nonzero()?;
        let branch = Branch { timeline: TimelineId(next()?.try_into().ok()?), id: next()? };
        Some(Piece::of(end, branch, size)).filter(|piece| piece.name() == name)
    }

    /// Where the part of this piece ends that is the log of `history`. A failover may have taken back the rest.
    pub fn end_within(self, history: &History) -> Lsn {
        self.end.min(self.branch.shared_with(history))
    }
}

/// Names a backup by when it began, and by a random number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BackupId {
    pub began: Timestamp,
    random: u64,
}

impl BackupId {
    pub fn new(began: Timestamp) -> BackupId {
        BackupId { began, random: random_u64() }
    }

    pub fn description_name(self) -> String {
        format!("{BACKUPS}/{self}")
    }

    pub fn part_name(self, number: u32) -> String {
        format!("{PARTS}/{self}-{number:08}.zst")
    }

    /// The backup that the part `name` belongs to.
    pub fn of_part(name: &str) -> Option<BackupId> {
        let mut fields = name.split(['/', '-', '.']).skip(1);
        let began = Timestamp::from_unix_micros(fields.next()?.parse().ok()?);
        let id = BackupId { began, random: u64::from_str_radix(fields.next()?, 16).ok()? };
        (id.part_name(fields.next()?.parse().ok()?) == name).then_some(id)
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:016x}", self.began.unix_micros(), self.random)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct BackupDescription {
    pub id: BackupId,
    pub finished: Timestamp,
    /// The log from `start` to `end` makes the backup consistent.
    pub start: Lsn,
    pub end: Lsn,
    /// The branch that wrote the byte before `end`.
    pub branch: Branch,
    /// Where the log that its failover slots need begins.
    pub slots_from: Lsn,
    /// No commit before `end` is later than this, so it can be restored to any time from this on.
    pub latest_commit: Timestamp,
    pub parts: u32,
    /// The size of its tar archive.
    pub bytes: u64,
}

impl BackupDescription {
    pub fn lies_on(&self, history: &History) -> bool {
        self.end <= self.branch.shared_with(history)
    }
}

#[cfg(test)]
mod tests {
    use wakeline_timeline::ForkKind;

    use super::*;

    #[test]
    fn a_block_with_a_fork_in_it_has_a_name_for_each_primary_and_the_old_one_counts_up_to_the_fork()
    {
        let size = BlockSize::within(SegmentSize::from_megabytes(16).unwrap());
        let (fork, end) = (Lsn(0x500000), Lsn(0x800000));
        let old = History::first();
        let new = old.forked(TimelineId(2), fork, ForkKind::Failover.reason(7));
        let twin = old.forked(TimelineId(2), fork, ForkKind::Failover.reason(8));
        let pieces = [&old, &new, &twin].map(|history| Piece::ending_at(end, history, size));
        assert_eq!(pieces[1].name(), "log/0000000000800000-00000002-0000000000000007.zst");
        assert_eq!(pieces.map(|piece| piece.end_within(&new)), [fork, end, Lsn::ZERO]);
    }

    #[test]
    fn only_our_own_names_are_read_back() {
        let size = BlockSize::within(SegmentSize::from_megabytes(1).unwrap());
        let tail = Piece::ending_at(Lsn(0x100123), &History::first(), size);
        assert_eq!(Piece::parse(&tail.name(), size), Some(tail));
        for stray in
            [tail.name() + ".bak", tail.name().replace(TAILS, BLOCKS), "log/.DS_Store".into()]
        {
            assert_eq!(Piece::parse(&stray, size), None);
        }
        let id = BackupId::new(Timestamp(5));
        assert_eq!(BackupId::of_part(&id.part_name(3)), Some(id));
        assert_eq!(BackupId::of_part("parts/notes.txt"), None);
    }
}
