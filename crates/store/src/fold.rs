//! Writes to the base: folds layers into it, and removes the versions that no snapshot can read.
//!
//! When a version supersedes an older version, the fold removes the older version at once if the
//! horizon allows. Otherwise the fold writes a note in the `garbage` table. Notes are ordered by
//! commit, so the cost of clean-up is proportional to what it frees.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Included};

use heed::RwTxn;
use wakeline_types::{CommitNo, Lsn, Oid, Result, world};

use crate::base::{self, Base, InBase, Writer, version_key};
use crate::key::PREFIX_BYTES;
use crate::merge::Merge;
use crate::version::Entry;
use crate::{Class, Key, Op, Scope, Space};

/// Limits on the size of one write transaction. They bound its dirty pages, and the free pages that
/// it leaves behind.
const BATCH_KEYS: usize = if cfg!(test) { 50 } else { 100_000 };
const BATCH_BYTES: usize = 16 << 20;

/// The key of a garbage note begins with a scope (5 bytes) and a commit number (8 bytes).
const NOTE_PREFIX_BYTES: usize = 5 + 8;

/// For each scope, the oldest snapshot that may still be in use. A scope with no entry keeps all of
/// its versions.
pub type Horizons = BTreeMap<Scope, CommitNo>;

fn note_key(scope: Scope, commit: u64, key: &[u8]) -> Vec<u8> {
    let class = [u8::from(scope.class == Class::Catalog)];
    [&scope.database.0.to_be_bytes()[..], &class, &commit.to_be_bytes(), key].concat()
}

/// Verifies a garbage note, and returns its commit number and its key.
fn parse_note<'a>((note, value): (&'a [u8], &[u8])) -> Result<(u64, &'a [u8])> {
    base::verified(note, value)?;
    if note.len() < NOTE_PREFIX_BYTES + PREFIX_BYTES {
        return Err(base::damaged());
    }
    Ok((u64::from_be_bytes(note[5..].as_chunks().0[0]), &note[NOTE_PREFIX_BYTES..]))
}

/// The work of one write transaction. It is collected first, so that each table can be written in
/// its own key order.
#[derive(Default)]
struct Batch<'a> {
    /// For each of these entries, the stored versions of its key up to its stamp are removed before
    /// anything is written.
    removals: Vec<Entry<'a>>,
    versions: Vec<Entry<'a>>,
    /// Each of these entries supersedes a version that must stay for now, and so gets a garbage
    /// note.
    noted: Vec<Entry<'a>>,
    bytes: usize,
}

impl<'a> Batch<'a> {
    /// Adds the versions of one key, which must be ordered newest first.
    fn add(&mut self, versions: &[Entry<'a>], horizons: &Horizons) {
        let Some(&newest) = versions.first() else { return };
        if Space::retired_by(newest.key).is_some() {
            // A retired space is always left to clean-up, because some of its rows may be in a
            // later batch.
            self.noted.push(newest);
            return;
        }
        let horizon = horizons.get(&Space::of(newest.key).scope()).map_or(0, |horizon| horizon.0);
        let (recent, settled) =
            versions.split_at(versions.partition_point(|version| version.stamp > horizon));
        if settled.iter().any(|version| version.op != Op::Insert) {
            self.removals.push(settled[0]);
        }
        // Of the versions at or before the horizon, only the newest can still be read.
        let settled_row = settled.first().filter(|newest| newest.op != Op::Delete);
        for version in recent.iter().chain(settled_row) {
            self.versions.push(*version);
            self.bytes += version.key.len() + version.value.len();
        }
        self.noted.extend(recent.iter().filter(|version| version.op != Op::Insert));
    }
}

impl Base {
    /// Writes one batch of `merge` to the base. Returns whether more may remain.
    pub fn fold_batch(
        &self,
        txn: &mut RwTxn<'_>,
        merge: &mut Merge<'_>,
        horizons: &Horizons,
    ) -> Result<bool> {
        let mut batch = Batch::default();
        let mut keys_left = world::threshold(BATCH_KEYS);
        while keys_left > 0
            && batch.bytes < BATCH_BYTES
            && let Some(versions) = merge.next_key()?
        {
            versions.sort_unstable_by_key(|version| Reverse(version.stamp));
            let seen = versions.partition_point(|version| version.stamp != Entry::UNSEEN);
            batch.add(&versions[..seen], horizons);
            keys_left -= 1;
        }
        for settled in &batch.removals {
            self.remove_up_to(txn, settled.key, settled.stamp)?;
        }
        let mut versions = Writer::new(self.versions, txn)?;
        for Entry { key, stamp, op, value } in &batch.versions {
            versions.put(&version_key(key, *stamp), &[&[*op as u8], value])?;
        }
        drop(versions);
        // The sort is stable, so that the notes of one commit stay in key order.
        batch.noted.sort_by_key(|entry| entry.stamp);
        let mut notes = Writer::new(self.garbage, txn)?;
        for Entry { key, stamp, .. } in &batch.noted {
            notes.put(&note_key(Space::of(key).scope(), *stamp, key), &[])?;
        }
        Ok(keys_left == 0 || batch.bytes >= BATCH_BYTES)
    }

    fn remove_up_to(&self, txn: &mut RwTxn<'_>, key: &[u8], stamp: u64) -> Result<()> {
        let (newest, oldest) = (version_key(key, stamp), version_key(key, 0));
        self.versions
            .delete_range(txn, &(Included(&newest[..]), Included(&oldest[..])))
            .in_base()
            .map(drop)
    }

    /// Removes the versions that one batch of garbage notes refers to, taking the notes of `scope`
    /// up to `horizon`. Returns whether there were any notes.
    pub fn clean_batch(&self, scope: Scope, horizon: CommitNo, high_water: Lsn) -> Result<bool> {
        let mut notes = self.due_notes(scope, horizon)?;
        if notes.is_empty() {
            return Ok(false);
        }
        notes.sort_unstable();
        let mut txn = self.write(high_water)?;
        let mut budget = world::threshold(BATCH_KEYS);
        for (key, commit) in notes {
            match Space::retired_by(&key) {
                Some(prefix) if !self.remove_prefix(&mut txn, &prefix, &mut budget)? => continue,
                Some(_) => {}
                None => {
                    // The version that left the note stays, unless it is a deletion.
                    let noted = self.newest(&txn, &key, CommitNo(commit))?;
                    let stays =
                        noted.is_some_and(|found| found.stamp == commit && found.op != Op::Delete);
                    self.remove_up_to(&mut txn, &key, commit - u64::from(stays))?;
                }
            }
            self.garbage.delete(&mut txn, &note_key(scope, commit, &key)).in_base()?;
        }
        txn.commit().in_base().map(|()| true)
    }

    fn due_notes(&self, scope: Scope, horizon: CommitNo) -> Result<Vec<(Key, u64)>> {
        let txn = self.read()?;
        let first = note_key(scope, 0, &[]);
        let past = note_key(scope, horizon.0.saturating_add(1), &[]);
        let notes =
            self.garbage.range(&txn, &(Included(&first[..]), Excluded(&past[..]))).in_base()?;
        let owned = |pair: heed::Result<_>| {
            parse_note(pair.in_base()?).map(|(commit, key)| (Key::new(key), commit))
        };
        notes.take(world::threshold(BATCH_KEYS / 4)).map(owned).collect()
    }

    /// Removes up to `budget` versions under `prefix`. Returns whether that was all of them.
    fn remove_prefix(
        &self,
        txn: &mut RwTxn<'_>,
        prefix: &[u8],
        budget: &mut usize,
    ) -> Result<bool> {
        let mut last = None;
        for pair in self.versions.prefix_iter(txn, prefix).in_base()?.take(*budget) {
            last = Some(pair.in_base()?.0);
            *budget -= 1;
        }
        if let Some(last) = last.map(<[u8]>::to_vec) {
            self.versions.delete_range(txn, &(Included(prefix), Included(&last[..]))).in_base()?;
        }
        Ok(*budget > 0)
    }

    /// Adds the number of garbage notes in each space of `database` to `counts`.
    pub fn count_notes(&self, database: Oid, counts: &mut HashMap<Space, u64>) -> Result<()> {
        let txn = self.read()?;
        for pair in self.garbage.prefix_iter(&txn, &database.0.to_be_bytes()).in_base()? {
            let (_, key) = parse_note(pair.in_base()?)?;
            *counts.entry(Space::of(key)).or_default() += 1;
        }
        Ok(())
    }
}
