//! Counts of what this node's transactions have done since it started. They are kept only in memory.

use dashmap::DashMap;
use smallvec::SmallVec;
use wakeline_types::{Oid, Timestamp};

/// Rows that were written, whether or not their transactions committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowCounts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DatabaseCounts {
    pub commits: u64,
    pub rollbacks: u64,
    pub deadlocks: u64,
    pub rows: RowCounts,
}

impl RowCounts {
    fn add(&mut self, more: RowCounts) {
        self.inserted += more.inserted;
        self.updated += more.updated;
        self.deleted += more.deleted;
    }
}

/// One transaction's counts, which are added to the node's when it ends.
#[derive(Default)]
pub(crate) struct Tally {
    /// Sorted by table.
    tables: SmallVec<[(Oid, RowCounts); 4]>,
    pub has_committed: bool,
    /// The tables and databases that the transaction has dropped.
    pub dropped: Vec<Oid>,
}

impl Tally {
    pub fn of(&mut self, table: Oid) -> &mut RowCounts {
        let place =
            self.tables.binary_search_by_key(&table, |(id, _)| *id).unwrap_or_else(|place| {
                self.tables.insert(place, (table, RowCounts::default()));
                place
            });
        &mut self.tables[place].1
    }
}

pub struct Statistics {
    /// When the node started.
    pub since: Timestamp,
    databases: DashMap<Oid, DatabaseCounts, foldhash::fast::RandomState>,
    /// Each table's database, and its counts.
    tables: DashMap<Oid, (Oid, RowCounts), foldhash::fast::RandomState>,
}

impl Default for Statistics {
    fn default() -> Statistics {
        Statistics {
            since: Timestamp::now(),
            databases: DashMap::default(),
            tables: DashMap::default(),
        }
    }
}

impl Statistics {
    pub fn of_database(&self, database: Oid) -> DatabaseCounts {
        self.databases.get(&database).map(|counts| *counts).unwrap_or_default()
    }

    pub fn of_table(&self, table: Oid) -> RowCounts {
        self.tables.get(&table).map(|entry| entry.1).unwrap_or_default()
    }

    pub fn count_deadlock(&self, database: Oid) {
        self.databases.entry(database).or_default().deadlocks += 1;
    }

    /// `exists` says whether a table that the transaction wrote is still there.
    pub(crate) fn add(&self, database: Oid, tally: &Tally, exists: impl Fn(Oid) -> bool) {
        let mut total = RowCounts::default();
        for (table, counts) in &tally.tables {
            total.add(*counts);
            if self.tables.contains_key(table) || exists(*table) {
                self.tables
                    .entry(*table)
                    .or_insert((database, RowCounts::default()))
                    .1
                    .add(*counts);
            }
        }
        let mut counts = self.databases.entry(database).or_default();
        counts.rows.add(total);
        counts.commits += u64::from(tally.has_committed);
        counts.rollbacks += u64::from(!tally.has_committed);
        drop(counts);
        for id in tally.dropped.iter().filter(|_| tally.has_committed) {
            self.tables.remove(id);
            if self.databases.remove(id).is_some() {
                self.tables.retain(|_, (database, _)| database != id);
            }
        }
    }
}
