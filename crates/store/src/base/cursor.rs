//! Walks the versions in several runs, in either direction.

use std::cmp::Reverse;
use std::sync::Arc;

use wakeline_types::Result;

use super::block::{Block, Position};
use super::extent::{Extent, Run};
use super::files::{Caching, Files};
use crate::copies::{Slot, Stretch};
use crate::version::Entry;
use crate::{Direction, KeyRange};

/// One entry of one block.
struct Place {
    block: Arc<Block>,
    index: usize,
}

/// A position in one run.
struct Cursor {
    run: Run,
    extent: usize,
    /// The places in the extent's root, in a section and in a leaf.
    path: Vec<Place>,
}

pub(super) const LEVELS: usize = 3;

/// How a cursor moves and reads.
#[derive(Clone, Copy)]
struct Travel<'a> {
    files: &'a Files,
    direction: Direction,
    caching: Caching,
}

impl Direction {
    /// The index that follows `index` in a list of `length` items.
    fn after(self, index: usize, length: usize) -> Option<usize> {
        match self {
            Direction::Forward => Some(index + 1).filter(|next| *next < length),
            Direction::Backward => index.checked_sub(1),
        }
    }
}

impl Cursor {
    /// Opens a cursor at the edge of `range` from which `travel` enters it. Returns `None` if the
    /// run plainly has nothing in the range. Otherwise its first entry may still lie beyond it.
    fn seek(run: &Run, range: &KeyRange, travel: Travel<'_>) -> Result<Option<Cursor>> {
        let first = run.partition_point(|extent| extent.summary.last_key < range.start);
        let past = run.partition_point(|extent| extent.summary.first_key < range.end);
        if first >= past {
            return Ok(None);
        }
        let (extent, edge) = match travel.direction {
            Direction::Forward => (first, &range.start),
            Direction::Backward => (past - 1, &range.end),
        };
        let edge = (&edge[..], Reverse(u64::MAX));
        let mut cursor = Cursor { run: run.clone(), extent, path: Vec::with_capacity(LEVELS) };
        cursor.descend(travel, |block| block.seek(edge).min(block.len() - 1))?;
        let is_before_edge = cursor.position() < edge;
        let is_outside = is_before_edge == (travel.direction == Direction::Forward);
        Ok((!is_outside || cursor.advance(travel)?).then_some(cursor))
    }

    /// Extends the path down to a leaf. `choose` picks the entry in each block.
    fn descend(&mut self, travel: Travel<'_>, choose: impl Fn(&Block) -> usize) -> Result<()> {
        let extent: &Extent = &self.run[self.extent];
        while self.path.len() < LEVELS {
            let next = match self.path.last() {
                None => extent.summary.root,
                Some(parent) => parent.block.child(parent.index)?,
            };
            let caching = match travel.caching {
                Caching::KeepIfHot if self.path.len() < LEVELS - 1 => Caching::Keep,
                caching => caching,
            };
            let block = travel.files.block(extent, next, caching)?;
            self.path.push(Place { index: choose(&block), block });
        }
        Ok(())
    }

    /// Returns false at the end of the run, and the cursor must then be dropped.
    #[inline]
    fn advance(&mut self, travel: Travel<'_>) -> Result<bool> {
        let direction = travel.direction;
        loop {
            let (index, length) = match self.path.last_mut() {
                Some(place) => (&mut place.index, place.block.len()),
                None => (&mut self.extent, self.run.len()),
            };
            if let Some(next) = direction.after(*index, length) {
                *index = next;
                break;
            }
            if self.path.pop().is_none() {
                return Ok(false);
            }
        }
        if self.path.len() < LEVELS {
            let is_forward = direction == Direction::Forward;
            self.descend(travel, |block| if is_forward { 0 } else { block.len() - 1 })?;
        }
        Ok(true)
    }

    #[inline]
    fn entry(&self) -> Entry<'_> {
        let leaf = &self.path[LEVELS - 1];
        leaf.block.entry(leaf.index)
    }

    #[inline]
    fn position(&self) -> Position<'_> {
        let entry = self.entry();
        (entry.key, Reverse(entry.stamp))
    }
}

/// The versions of several runs within a range. Going forward, they come in key order and the
/// newest of a key first. Going backward, they come in the opposite order.
pub(super) struct RunMerge {
    /// Sorted so that the cursor with the current entry is last.
    cursors: Vec<Cursor>,
    range: KeyRange,
    direction: Direction,
    caching: Caching,
}

impl RunMerge {
    pub fn new(
        files: &Files,
        runs: &[Run],
        range: KeyRange,
        direction: Direction,
        caching: Caching,
    ) -> Result<RunMerge> {
        let mut merge = RunMerge { cursors: Vec::new(), range, direction, caching };
        for run in runs {
            if let Some(cursor) = Cursor::seek(run, &merge.range, merge.travel(files))? {
                merge.cursors.push(cursor);
                merge.place_last();
            }
        }
        Ok(merge)
    }

    fn travel<'a>(&self, files: &'a Files) -> Travel<'a> {
        Travel { files, direction: self.direction, caching: self.caching }
    }

    /// Moves the last cursor to its place. It usually stays, because one run tends to supply many
    /// keys in a row.
    #[inline]
    fn place_last(&mut self) {
        let is_forward = self.direction == Direction::Forward;
        for index in (1..self.cursors.len()).rev() {
            let is_less = self.cursors[index].position() < self.cursors[index - 1].position();
            if is_less == is_forward {
                break;
            }
            self.cursors.swap(index, index - 1);
        }
    }

    #[inline]
    pub fn current(&self) -> Option<Entry<'_>> {
        self.cursors.last().map(Cursor::entry).filter(|entry| match self.direction {
            Direction::Forward => *entry.key < *self.range.end,
            Direction::Backward => *entry.key >= *self.range.start,
        })
    }

    /// Moves past up to `most` of the next entries in the current leaf, and returns them. It stops at an
    /// entry that repeats a key, is newer than `snapshot`, or lies beyond the range or another run's next
    /// entry. Going backward, it passes none.
    pub fn pass_new_keys(&mut self, snapshot: u64, most: usize) -> Stretch<'_> {
        let (Direction::Forward, Some((cursor, others))) =
            (self.direction, self.cursors.split_last_mut())
        else {
            return Stretch::default();
        };
        let range_end = (&self.range.end[..], Reverse(u64::MAX));
        let end = others.last().map_or(range_end, |next| next.position().min(range_end));
        let Place { block, index } = &mut cursor.path[LEVELS - 1];
        let rest = block.stretch_from(*index + 1);
        let is_before_end =
            |slot: &Slot| (slot.entry(rest.keys, rest.values).key, Reverse(slot.stamp)) < end;
        // Where runs are interleaved, the very next entry is often beyond the end.
        if !rest.slots.first().is_some_and(is_before_end) {
            return Stretch::default();
        }
        let is_plain = |slot: &&Slot| !slot.repeats_key && slot.stamp <= snapshot;
        let mut slots = &rest.slots[..rest.slots.iter().take(most).take_while(is_plain).count()];
        if !slots.last().is_some_and(is_before_end) {
            slots = &slots[..slots.partition_point(is_before_end)];
        }
        *index += slots.len();
        Stretch { slots, ..rest }
    }

    /// After an error the merge must be dropped.
    #[inline]
    pub fn advance(&mut self, files: &Files) -> Result<()> {
        let travel = self.travel(files);
        let Some(cursor) = self.cursors.last_mut() else { return Ok(()) };
        if cursor.advance(travel)? {
            self.place_last();
        } else {
            self.cursors.pop();
        }
        Ok(())
    }
}

/// A [`RunMerge`] with the files that it reads, for use outside the base.
pub(crate) struct Walk<'a> {
    pub(super) files: &'a Files,
    pub(super) merge: RunMerge,
}

impl Walk<'_> {
    #[inline]
    pub fn current(&self) -> Option<Entry<'_>> {
        self.merge.current()
    }

    /// See [`RunMerge::pass_new_keys`].
    pub fn pass_new_keys(&mut self, snapshot: u64, most: usize) -> Stretch<'_> {
        self.merge.pass_new_keys(snapshot, most)
    }

    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        self.merge.advance(self.files)
    }
}
