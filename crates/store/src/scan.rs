//! Range scans. Each batch takes its locks and seeks afresh, so a slow reader holds no lock between
//! batches.

use wakeline_types::{CommitNo, Result, world};

use crate::base::Caching;
use crate::copies::Copies;
use crate::key::PREFIX_BYTES;
use crate::merge::{Merge, Source, directed};
use crate::store::Layer;
use crate::version::Entry;
use crate::{Key, KeyRange, Op, Store, Tails, View};

/// The first batch is small so that `LIMIT 1` is cheap. Later batches grow.
const FIRST_BATCH_KEYS: usize = if cfg!(test) { 16 } else { 32 };
const MAX_BATCH_KEYS: usize = 2048;
const MAX_BATCH_BYTES: usize = 1 << 20;
/// After this many versions of one key, a seek is cheaper than walking through the rest.
const WALKED_VERSIONS_MAX: usize = if cfg!(test) { 3 } else { 48 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    pub(crate) fn before(self, a: &[u8], b: &[u8]) -> bool {
        if self == Direction::Forward { a < b } else { a > b }
    }

    /// Splits `range` into the part up to and including `key`, and the rest.
    fn split(self, range: &KeyRange, key: &[u8]) -> (KeyRange, KeyRange) {
        let cut =
            if self == Direction::Forward { Key::new(key).past_prefix() } else { Key::new(key) };
        let low = KeyRange { start: range.start.clone(), end: cut.clone() };
        let high = KeyRange { start: cut, end: range.end.clone() };
        if self == Direction::Forward { (low, high) } else { (high, low) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub key: &'a [u8],
    /// [`CommitNo::MAX`] for the reader's own write.
    pub commit: CommitNo,
    pub value: &'a [u8],
}

pub struct Scan {
    remaining: KeyRange,
    direction: Direction,
    batch_keys: usize,
    rows: Copies,
    next_row: usize,
    recent: Copies,
    folded: Copies,
    /// A scan fills the cache only at its start, so that a long one leaves the cache as it was.
    caching: Caching,
    has_read: bool,
}

impl Scan {
    pub fn new(range: KeyRange, direction: Direction) -> Scan {
        Scan {
            remaining: range,
            direction,
            batch_keys: world::threshold(FIRST_BATCH_KEYS),
            rows: Copies::default(),
            next_row: 0,
            recent: Copies::default(),
            folded: Copies::default(),
            caching: Caching::KeepIfHot,
            has_read: false,
        }
    }

    /// Whether the current batch is used up while part of the range is still unread.
    #[inline]
    pub fn needs_batch(&self) -> bool {
        self.next_row == self.rows.len() && !self.remaining.is_empty()
    }

    /// Returns the next row of the current batch.
    #[inline]
    pub fn next_row(&mut self) -> Option<Row<'_>> {
        let entry = self.rows.get(self.next_row)?;
        self.next_row += 1;
        Some(Row {
            key: &entry.key[PREFIX_BYTES..],
            commit: CommitNo(entry.stamp),
            value: entry.value,
        })
    }

    /// Reads the next batch. The work is bounded, so a batch may have no rows although the range
    /// has more.
    pub fn read_batch(&mut self, store: &Store, view: View<'_>) -> Result<()> {
        // Most scans end within their first batch, so only the later ones look for gaps.
        if !std::mem::replace(&mut self.has_read, true) {
            return self.merge_batch(store, view);
        }
        // Gaps describe committed data, so they apply only to a range in which the reader has not written.
        let is_as_committed = |range: &KeyRange| {
            view.own.map_or(Ok(true), |(set, _)| set.read().touches(range).map(|touches| !touches))
        };
        while self.needs_batch()
            && let Some(gap) =
                store.gaps.at_start_of(&self.remaining, self.direction, view.snapshot)
            && is_as_committed(&gap)?
        {
            self.jump_to(if self.direction == Direction::Forward { gap.end } else { gap.start });
        }
        let unread = self.remaining.clone();
        self.merge_batch(store, view)?;
        if !self.rows.is_empty() || self.remaining.is_empty() {
            return Ok(());
        }
        let passed = match self.direction {
            Direction::Forward => unread.to(self.remaining.clone(), false),
            Direction::Backward => unread.from(self.remaining.clone(), false),
        };
        if !is_as_committed(&passed)? {
            return Ok(());
        }
        store.gaps.note(&passed, view.snapshot, |snapshot| {
            Scan::new(passed.clone(), self.direction).finds_row(store, View::committed(snapshot))
        })
    }

    fn finds_row(mut self, store: &Store, view: View<'_>) -> Result<bool> {
        while self.needs_batch() {
            self.merge_batch(store, view)?;
        }
        Ok(self.next_row().is_some())
    }

    /// Leaves out the keys that come before `bound`. The next batch is small again, as the scan may soon have
    /// what it wants.
    fn jump_to(&mut self, bound: Key) {
        let KeyRange { start, end } = &mut self.remaining;
        match self.direction {
            Direction::Forward => *start = bound.max(start.clone()),
            Direction::Backward => *end = bound.min(end.clone()),
        }
        self.batch_keys = world::threshold(FIRST_BATCH_KEYS);
    }

    /// Drops the rows that `tails` does not want from a batch that has just been read. If its last row is one of
    /// those, the next batch begins where a row could be wanted again.
    ///
    /// So a skip scan seeks about once for each head if there are few, and reads on if there are many.
    pub fn skip(&mut self, tails: &Tails) {
        let last = self.rows.last();
        if let Some(bound) = last.and_then(|last| tails.end_of_unwanted(last.key, self.direction)) {
            self.jump_to(bound);
        }
        self.rows.keep_keys(|key| tails.want(key));
    }

    /// Merges all layers into the next batch of rows.
    fn merge_batch(&mut self, store: &Store, view: View<'_>) -> Result<()> {
        let direction = self.direction;
        let snapshot = view.snapshot.0;
        let layers = store.layers();
        let (mut range, mut rest) = self.copy_recent(&layers[0], snapshot);
        if let Some(last) = self.copy_folded(store, &range, snapshot)? {
            (range, rest) = direction.split(&self.remaining, &last);
            while self.recent.last().is_some_and(|entry| direction.before(&last, entry.key)) {
                self.recent.pop();
            }
        }
        let sealed: Vec<_> = layers[1..].iter().map(|layer| layer.read()).collect();
        let own = view.own.map(|(set, before)| (set.read(), before));

        let mut sources = Vec::new();
        sources.extend((!self.recent.is_empty()).then(|| self.recent.source()));
        for layer in &sealed {
            sources.extend(layer.visible_in(&range, direction, view.snapshot)?);
        }
        if let Some((set, before)) = &own {
            sources.push(set.net_in(&range, direction, *before, CommitNo::MAX.0)?);
        }
        let mut merge = Merge::new(sources, direction)?;
        self.next_row = 0;
        let mut keys_left = self.batch_keys;
        if self.batch_keys == MAX_BATCH_KEYS {
            self.caching = Caching::Discard;
        }
        self.batch_keys = MAX_BATCH_KEYS.min(self.batch_keys * 4);

        // Most of a large table is only in the base, whose batch then needs no second copy.
        if merge.is_empty() {
            std::mem::swap(&mut self.rows, &mut self.folded);
            self.remaining = rest;
            self.rows.keep_rows();
            return Ok(());
        }
        merge.advance(self.folded.source())?;
        self.rows.clear();
        while let Some(versions) = merge.next_key()? {
            let visible = |entry: &&Entry<'_>| {
                (1..=snapshot).contains(&entry.stamp) || entry.stamp == u64::MAX
            };
            let newest = versions.iter().filter(visible).max_by_key(|entry| entry.stamp);
            if let Some(row) = newest.filter(|entry| entry.op != Op::Delete) {
                self.rows.push(*row);
            }
            keys_left -= 1;
            if keys_left == 0 || self.rows.bytes() >= MAX_BATCH_BYTES {
                self.remaining = direction.split(&self.remaining, versions[0].key).1;
                return Ok(());
            }
        }
        self.remaining = rest;
        Ok(())
    }

    /// Copies a batch out of the base: for each key, its newest version in the snapshot, or a
    /// placeholder. Returns the batch's last key, unless it covers all of `range`.
    fn copy_folded(
        &mut self,
        store: &Store,
        range: &KeyRange,
        snapshot: u64,
    ) -> Result<Option<Key>> {
        let batch = &mut self.folded;
        batch.clear();
        let mut unread = range.clone();
        loop {
            let mut is_cut_short = false;
            let mut versions = 0;
            let mut walk = store.base.walk(&unread, self.direction, self.caching)?;
            while versions < WALKED_VERSIONS_MAX
                && let Some(entry) = walk.current()
            {
                let is_visible = entry.stamp <= snapshot;
                match batch.last().filter(|last| last.key == entry.key) {
                    Some(last) => {
                        versions += 1;
                        if is_visible && entry.stamp > last.stamp {
                            batch.pop();
                            batch.push(entry);
                        }
                    }
                    None if batch.len() == self.batch_keys || batch.bytes() >= MAX_BATCH_BYTES => {
                        is_cut_short = true;
                        break;
                    }
                    None => {
                        versions = 1;
                        batch.push(if is_visible { entry } else { Entry::unseen(entry.key) });
                        batch.extend(walk.pass_new_keys(snapshot, self.batch_keys - batch.len()));
                    }
                }
                walk.advance()?;
            }
            let has_stopped = is_cut_short || versions >= WALKED_VERSIONS_MAX;
            let Some(last) = batch.last().filter(|_| has_stopped) else { return Ok(None) };
            let key = Key::new(last.key);
            if is_cut_short {
                return Ok(Some(key));
            }
            // Going forward, the first visible version is the one. Otherwise it has to be looked up.
            if self.direction == Direction::Backward || last.stamp == Entry::UNSEEN {
                let found = store.base.newest(&key, CommitNo(snapshot), |it| it.to_version())?;
                batch.pop();
                batch.push(found.as_ref().map_or(Entry::unseen(&key), |version| Entry {
                    key: &key,
                    stamp: version.commit.0,
                    op: version.op,
                    value: &version.value,
                }));
            }
            unread = self.direction.split(&unread, &key).1;
        }
    }

    /// Copies a batch out of the layer that commits write to, so that its lock is not held while
    /// the base is read. Returns the range that the copy covers, and the rest of the scan's range.
    fn copy_recent(&mut self, layer: &Layer, snapshot: u64) -> (KeyRange, KeyRange) {
        self.recent.clear();
        if let Layer::Commits(commits) = layer {
            let commits = commits.read();
            let mut keys = commits.versions.newest_in(&self.remaining, snapshot);
            for count in 1.. {
                let next = if self.direction == Direction::Forward {
                    keys.next()
                } else {
                    keys.next_back()
                };
                let Some((key, version)) = next else { break };
                if let Some(version) = version {
                    self.recent.push(version);
                }
                if count == self.batch_keys || self.recent.bytes() >= MAX_BATCH_BYTES {
                    return self.direction.split(&self.remaining, key);
                }
            }
        }
        let end = self.remaining.end.clone();
        (self.remaining.clone(), KeyRange { start: end.clone(), end })
    }
}

impl crate::store::LayerGuard<'_> {
    fn visible_in(
        &self,
        range: &KeyRange,
        direction: Direction,
        snapshot: CommitNo,
    ) -> Result<Option<Source<'_>>> {
        Ok(match self {
            Self::Commits(commits) => {
                let keys = commits.versions.newest_in(range, snapshot.0);
                Some(directed(
                    keys.map(move |(key, version)| Ok(version.unwrap_or(Entry::unseen(key)))),
                    direction,
                ))
            }
            Self::Transaction(commit, _) if *commit > snapshot => None,
            Self::Transaction(commit, set) => {
                Some(set.net_in(range, direction, crate::Stamp::MAX, commit.0)?)
            }
        })
    }
}
