//! Gaps: ranges that hold only deleted keys, which scans can step over.
//!
//! A table that is used as a queue has a deleted key for each row taken since the last clean-up. A scan that reads
//! a whole batch of those notes a gap, and every commit cuts the rows that it writes out of the gaps.

use parking_lot::Mutex;
use wakeline_types::{CommitNo, Result};

use crate::{Direction, Key, KeyRange};

/// Every commit checks every gap, so only those that were used last are kept.
const GAPS_MAX: usize = 32;

struct Gap {
    range: KeyRange,
    /// Snapshots at or after this see no row in the range.
    as_of: CommitNo,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The range is still being searched for rows.
    Proposed,
    Proven,
    /// It is what follows a row that was written in a proven gap.
    Remnant,
}

#[derive(Default)]
struct Known {
    /// The most recently used comes first.
    gaps: Vec<Gap>,
    published: CommitNo,
}

#[derive(Default)]
pub(crate) struct Gaps(Mutex<Known>);

impl Gaps {
    /// Cuts the rows of a commit out of the gaps. Call it once the commit is in its layer, and before any snapshot
    /// includes it.
    pub fn publish(
        &self,
        commit: CommitNo,
        first_row_in: impl Fn(&KeyRange) -> Result<Option<Key>>,
    ) -> Result<()> {
        let Known { gaps, published } = &mut *self.0.lock();
        *published = commit;
        for place in (0..gaps.len()).rev() {
            while let gap = &mut gaps[place]
                && !gap.range.is_empty()
                && let Some(row) = first_row_in(&gap.range)?
            {
                let before = gap.cut_through(row);
                gaps.extend(before);
            }
        }
        gaps.retain(|gap| !gap.range.is_empty());
        gaps.truncate(GAPS_MAX);
        Ok(())
    }

    /// Forgets every gap, since searching the writes of a large commit could take unbounded time.
    pub fn publish_large(&self, commit: CommitNo) {
        *self.0.lock() = Known { gaps: Vec::new(), published: commit };
    }

    /// The start of `unread`, going in `direction`, in which `snapshot` is known to see no row.
    pub fn at_start_of(
        &self,
        unread: &KeyRange,
        direction: Direction,
        snapshot: CommitNo,
    ) -> Option<KeyRange> {
        let gaps = &mut self.0.lock().gaps;
        let holds_start = |KeyRange { start, end }: &KeyRange| match direction {
            Direction::Forward => (start..end).contains(&&unread.start),
            Direction::Backward => *start < unread.end && unread.end <= *end,
        };
        let place = gaps.iter().position(|gap| {
            gap.state != State::Proposed && gap.as_of <= snapshot && holds_start(&gap.range)
        })?;
        gaps[..=place].rotate_right(1);
        Some(unread.clone().from(gaps[0].range.clone(), true).to(gaps[0].range.clone(), true))
    }

    /// Notes `range`, in which `snapshot` sees no row, as a gap. If there have been commits since, `has_row` must
    /// first find none with the newer snapshot that it is given.
    ///
    /// The range is listed before that search. So a commit is either seen by the search, or meets the range here.
    pub fn note(
        &self,
        range: &KeyRange,
        snapshot: CommitNo,
        has_row: impl FnOnce(CommitNo) -> Result<bool>,
    ) -> Result<()> {
        // A reader at `CommitNo::MAX` sees new commits as it goes, so its scan proves nothing about any one snapshot.
        if snapshot == CommitNo::MAX {
            return Ok(());
        }
        let as_of = {
            let Known { gaps, published } = &mut *self.0.lock();
            let as_of = snapshot.max(*published);
            gaps.truncate(GAPS_MAX - 1);
            gaps.insert(0, Gap { range: range.clone(), as_of, state: State::Proposed });
            as_of
        };
        let has_row = if as_of == snapshot { Ok(false) } else { has_row(as_of) };
        let gaps = &mut self.0.lock().gaps;
        let is_ours = |gap: &mut Gap| {
            gap.state == State::Proposed && gap.as_of == as_of && gap.range == *range
        };
        let ours = gaps.extract_if(.., is_ours).next();
        if let Some(gap) = ours.filter(|_| matches!(has_row, Ok(false))) {
            // The new gap is joined to its neighbours only later, since statements that have already begun may be
            // too old for it.
            join_neighbours(gaps);
            gaps.insert(0, Gap { state: State::Proven, ..gap });
        }
        has_row.map(drop)
    }
}

impl Gap {
    /// Makes the gap begin after `row`, and returns what came before that, if it is worth keeping.
    fn cut_through(&mut self, row: Key) -> Option<Gap> {
        if self.state == State::Proposed {
            self.range.end = self.range.start.clone();
            return None;
        }
        let start = std::mem::replace(&mut self.range.start, row.clone().past_prefix());
        let before = Gap { range: KeyRange { start, end: row }, ..*self };
        self.state = State::Remnant;
        // If this gap was already a remnant, the part before `row` lies between two new keys. New keys mostly ascend,
        // so that part seldom has a deleted key, and is not kept.
        (before.state == State::Proven).then_some(before)
    }

    fn touches(&self, other: &Gap) -> bool {
        self.state != State::Proposed
            && other.state != State::Proposed
            && self.range.start <= other.range.end
            && other.range.start <= self.range.end
    }
}

fn join_neighbours(gaps: &mut Vec<Gap>) {
    for gap in std::mem::take(gaps) {
        let Some(joined) = gaps.iter_mut().find(|it| it.touches(&gap)) else {
            gaps.push(gap);
            continue;
        };
        let KeyRange { start, end } = joined.range.clone();
        *joined = Gap {
            range: KeyRange { start: start.min(gap.range.start), end: end.max(gap.range.end) },
            as_of: joined.as_of.max(gap.as_of),
            state: State::Proven,
        };
    }
}
