//! Computing a row's entry in an index.
//!
//! An entry's key is the indexed values; and then the row's key too, unless the entry must be unique.
//! So uniqueness is the same lock, and the same test, as for a primary key.

use std::borrow::Cow;
use std::rc::Rc;

use smallvec::SmallVec;
use wakeline_catalog::{Index, Table};
use wakeline_expr::Detached;
use wakeline_types::Result;
use wakeline_value::Value;

use super::key_filter::encode_entry;
use super::loaded_index::LoadedIndex;
use super::transaction::Transaction;

/// The values that a row has in an index.
pub(super) struct IndexedValues<'a> {
    pub values: SmallVec<[Cow<'a, Value>; 2]>,
    pub must_be_unique: bool,
}

impl IndexedValues<'_> {
    pub fn entry_key(&self, table: &Table, index: &Index, row_key: &[u8]) -> Vec<u8> {
        let mut bytes = encode_entry(table, index, self.values.iter().map(AsRef::as_ref));
        bytes.extend_from_slice(if self.must_be_unique { &[] } else { row_key });
        bytes
    }
}

impl Transaction {
    /// Returns `None` if the row has no entry in `index`.
    pub(super) fn indexed_values<'a>(
        &self,
        table: &Table,
        index: &Index,
        row: &'a [Value],
    ) -> Result<Option<IndexedValues<'a>>> {
        let values: SmallVec<_> = if index.is_plain() {
            index.positions().map(|position| Cow::Borrowed(&row[position])).collect()
        } else if index.is_built() {
            let LoadedIndex { keys, predicate, style } = &*self.load_index(table, index)?;
            let environment = &mut Detached { style, backend: &self.backend };
            if !predicate.as_ref().map_or(Ok(true), |it| it.holds(row, environment))? {
                return Ok(None);
            }
            keys.iter()
                .map(|key| key.eval(row, environment).map(Cow::Owned))
                .collect::<Result<_>>()?
        } else {
            return Ok(None);
        };
        let must_be_unique = index.unique
            && (index.nulls_not_distinct || !values.iter().any(|it: &Cow<Value>| it.is_null()));
        Ok(Some(IndexedValues { values, must_be_unique }))
    }

    fn load_index(&self, table: &Table, index: &Index) -> Result<Rc<LoadedIndex>> {
        // An index whose expressions change is built again, in another space.
        if let Some(loaded) = self.loaded_indexes.borrow().get(&index.space) {
            return Ok(loaded.clone());
        }
        let style = self.catalog(|catalog| catalog.style_of(table.database));
        let loaded = Rc::new(LoadedIndex::new(table, index, style)?);
        self.loaded_indexes.borrow_mut().insert(index.space, loaded.clone());
        Ok(loaded)
    }
}
