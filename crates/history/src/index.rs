//! The sparse index of places at which decoding can begin, and the rule for which of them are kept.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use wakeline_types::{CommitNo, Lsn, Timestamp, world};

use crate::{Clock, LatestTimes};

/// The least log between two entries. Finding a time reads the log between two of them.
const SPACING_BYTES_MIN: usize = 1 << 20;
/// Every checkpoint saves the index, so a long history spreads its entries out rather than pass this.
const ENTRIES_MAX: usize = 8192;

/// The start of a record, and what a slot needs in order to send every commit from there on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredEntry", into = "StoredEntry")]
pub struct Entry {
    pub position: Lsn,
    /// The first record of the oldest transaction that is open at `position`, or else `position`.
    pub restart: Lsn,
    pub last_commit: CommitNo,
    pub latest: LatestTimes,
}

/// Without the names of its fields, an entry takes half the room.
type StoredEntry = (Lsn, Lsn, CommitNo, LatestTimes);

impl From<StoredEntry> for Entry {
    fn from((position, restart, last_commit, latest): StoredEntry) -> Entry {
        Entry { position, restart, last_commit, latest }
    }
}

impl From<Entry> for StoredEntry {
    fn from(entry: Entry) -> StoredEntry {
        (entry.position, entry.restart, entry.last_commit, entry.latest)
    }
}

/// How much history every node is to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    /// The position of the oldest entry.
    pub from: Lsn,
    /// Where the log that stays on disk for history begins. It is `None` if the archive is to serve it all.
    pub on_disk_from: Option<Lsn>,
}

/// The history that a primary's settings ask for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// The commits from this time on stay on disk.
    pub since: Option<Timestamp>,
    /// Where the archive's log begins.
    pub archived_from: Option<Lsn>,
}

/// It has no entries while no history is kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Index {
    kept: Option<Kept>,
    entries: VecDeque<Entry>,
}

impl Index {
    pub fn kept(&self) -> Option<Kept> {
        self.kept
    }

    pub fn oldest(&self) -> Option<Entry> {
        self.entries.front().copied()
    }

    /// The oldest entry that needs no log before `readable_from`.
    pub fn oldest_within(&self, readable_from: Lsn) -> Option<Entry> {
        let unreadable = self.entries.partition_point(|entry| entry.restart < readable_from);
        self.entries.get(unreadable).copied()
    }

    fn newest_where(&self, is_early_enough: impl Fn(&Entry) -> bool) -> Option<Entry> {
        let count = self.entries.partition_point(is_early_enough);
        Some(self.entries[count.checked_sub(1)?])
    }

    /// The newest entry at or before `position`.
    pub fn at(&self, position: Lsn) -> Option<Entry> {
        self.newest_where(|entry| entry.position <= position)
    }

    /// The newest entry that comes before every commit of `time` or later.
    pub fn before_time(&self, time: Timestamp, clock: Clock) -> Option<Entry> {
        self.newest_where(|entry| entry.latest.by(clock) < time)
    }

    /// The newest entry that comes before `commit`.
    pub fn before_commit(&self, commit: CommitNo) -> Option<Entry> {
        self.newest_where(|entry| entry.last_commit < commit)
    }

    fn spacing_bytes(&self, end: Lsn) -> u64 {
        let span = self.oldest().map_or(0, |oldest| end.bytes_since(oldest.position));
        (span / (ENTRIES_MAX as u64 / 2)).max(world::threshold(SPACING_BYTES_MIN) as u64)
    }

    /// Whether the record that starts at `position` should get an entry.
    pub fn is_due(&self, position: Lsn) -> bool {
        let newest = self.entries.back();
        newest.is_some_and(|it| position.bytes_since(it.position) >= self.spacing_bytes(position))
    }

    pub fn add(&mut self, entry: Entry) {
        if self.entries.len() >= ENTRIES_MAX {
            let spacing = self.spacing_bytes(entry.position);
            let mut next = Lsn::ZERO;
            self.entries.retain(|each| {
                let stays = each.position >= next;
                if stays {
                    next = each.position + spacing;
                }
                stays
            });
        }
        self.entries.push_back(entry);
    }

    /// What a primary should keep. It can read the log from `readable_from` on, and `present` describes
    /// the end of that log. History that has been let go never comes back.
    pub fn plan(&self, wanted: Wanted, readable_from: Lsn, present: Entry) -> Option<Kept> {
        let within = |from: Lsn| self.oldest_within(from.max(readable_from)).unwrap_or(present);
        let on_disk = wanted.since.map(|since| {
            let recent = self.before_time(since, Clock::Local);
            recent.filter(|entry| entry.restart >= readable_from).unwrap_or(within(Lsn::ZERO))
        });
        let archived = wanted.archived_from.map(within);
        let from = on_disk.into_iter().chain(archived).map(|entry| entry.position).min()?;
        Some(Kept { from, on_disk_from: on_disk.map(|entry| entry.restart) })
    }

    /// Applies what a primary has logged. `present` describes the start of that record.
    pub fn keep(&mut self, kept: Option<Kept>, present: Entry) {
        self.kept = kept;
        let from = kept.map_or(Lsn::MAX, |kept| kept.from);
        self.entries.drain(..self.entries.partition_point(|entry| entry.position < from));
        if kept.is_some() && self.entries.is_empty() {
            self.entries.push_back(present);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    /// The entry at `megabytes`, in a log that has one commit, a second apart, in each megabyte.
    fn entry(megabytes: u64) -> Entry {
        let mut latest = LatestTimes::default();
        latest.note_commit(second(megabytes), None);
        let position = Lsn(megabytes * MB);
        Entry { position, restart: position, last_commit: CommitNo(megabytes), latest }
    }

    fn second(number: u64) -> Timestamp {
        Timestamp(number as i64 * 1_000_000)
    }

    fn index_of(megabytes: std::ops::RangeInclusive<u64>) -> Index {
        let first = entry(*megabytes.start());
        let mut index = Index::default();
        index.keep(Some(Kept { from: first.position, on_disk_from: None }), first);
        for next in megabytes.map(entry) {
            if index.is_due(next.position) {
                index.add(next);
            }
        }
        index
    }

    #[test]
    fn a_time_is_looked_for_from_before_its_own_commit_and_never_from_later() {
        let index = index_of(10..=20);
        let found = |time| index.before_time(second(time), Clock::Local);
        assert_eq!(
            [10, 11, 15, 99].map(found),
            [None, Some(entry(10)), Some(entry(14)), Some(entry(20))]
        );
    }

    #[test]
    fn a_terabyte_has_a_bounded_number_of_entries_that_are_evenly_spread() {
        let index = index_of(1..=MB);
        let positions: Vec<_> = index.entries.iter().map(|entry| entry.position).collect();
        let widest = positions.windows(2).map(|pair| pair[1].bytes_since(pair[0])).max().unwrap();
        assert!(positions.len() <= ENTRIES_MAX && widest <= 512 * MB, "{widest}");
        assert_eq!(index.oldest(), Some(entry(1)));
        assert!(serde_json::to_vec(&index).unwrap().len() < 600 << 10);
    }

    #[test]
    fn history_reaches_as_far_as_the_disk_or_the_archive_does_but_not_into_log_that_is_gone() {
        let index = index_of(10..=50);
        let plan = |since: Option<u64>, archived: Option<u64>, readable: u64| {
            let archived_from = archived.map(|it| Lsn(it * MB));
            let wanted = Wanted { since: since.map(second), archived_from };
            let kept = index.plan(wanted, Lsn(readable * MB), entry(51))?;
            Some((kept.from.0 / MB, kept.on_disk_from.map(|it| it.0 / MB)))
        };
        assert_eq!(plan(None, None, 0), None);
        assert_eq!(plan(Some(40), None, 0), Some((39, Some(39))));
        assert_eq!(plan(Some(5), None, 0), Some((10, Some(10))));
        assert_eq!(plan(Some(40), Some(20), 0), Some((20, Some(39))));
        assert_eq!(plan(None, Some(20), 0), Some((20, None)));
        assert_eq!(plan(Some(40), Some(20), 45), Some((45, Some(45))));
        assert_eq!(plan(Some(40), None, 51), Some((51, Some(51))));
    }
}
