//! A cache of what a plugin computes once for each table, and then uses for every row.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use wakeline_catalog::Table;
use wakeline_types::{Oid, Result};

use crate::{Context, Edition};

/// Up to this many entries are kept even if stale.
const KEPT_TABLES: usize = 1024;

pub(crate) struct PerTable<T> {
    entries: BTreeMap<Oid, (Edition, T)>,
    /// At this size stale entries are removed. Those of dropped tables would otherwise stay for
    /// ever.
    sweep_at: usize,
}

impl<T> Default for PerTable<T> {
    fn default() -> Self {
        PerTable { entries: BTreeMap::new(), sweep_at: KEPT_TABLES }
    }
}

impl<T> PerTable<T> {
    /// Returns the table's entry. If there is none, or the catalog may have changed, calls `make`
    /// with the stale entry, if any.
    #[inline]
    pub fn get(
        &mut self,
        context: &Context<'_>,
        table: &Table,
        make: impl FnOnce(Option<&T>) -> Result<T>,
    ) -> Result<&mut T> {
        if self.entries.len() >= self.sweep_at {
            self.entries.retain(|_, (edition, _)| *edition == context.edition);
            self.sweep_at = KEPT_TABLES.max(2 * self.entries.len());
        }
        let entry = match self.entries.entry(table.id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => return Ok(&mut entry.insert((context.edition, make(None)?)).1),
        };
        if entry.0 != context.edition {
            *entry = (context.edition, make(Some(&entry.1))?);
        }
        Ok(&mut entry.1)
    }
}
