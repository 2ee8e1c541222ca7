//! Reading a row's values from its index entry alone, which spares the lookup of the row.
//!
//! Only leading integer columns are read so. The key forms of other types lose detail, such as a scale.

use smallvec::SmallVec;
use wakeline_catalog::{Index, Table};
use wakeline_store::Row;
use wakeline_types::Result;
use wakeline_types::codec::Decoder;
use wakeline_value::{Value, key, set_width};

/// In an index entry, one of these bytes comes before each value.
pub(super) const PRESENT: u8 = 1;
pub(super) const NULL: u8 = 2;

/// The positions of the columns that an entry's key begins with, and those that its row's key begins with.
pub(super) struct Covering {
    in_entry: SmallVec<[usize; 4]>,
    in_row_key: SmallVec<[usize; 4]>,
}

impl Covering {
    /// Returns `None` unless the entries of `index` have every column that is `wanted`.
    pub fn of(table: &Table, index: &Index, wanted: &[bool]) -> Option<Covering> {
        let is_integer = |position: &usize| key::is_integer(table.columns[*position].ty);
        let in_entry =
            index.columns.iter().map_while(|it| it.position().filter(is_integer)).collect();
        let in_row_key = table.sorted_by().iter().copied().take_while(is_integer).collect();
        let covering = Covering { in_entry, in_row_key };
        let has = |position| {
            covering.in_entry.contains(&position) || covering.in_row_key.contains(&position)
        };
        (0..wanted.len()).all(|position| !wanted[position] || has(position)).then_some(covering)
    }

    pub fn decode(&self, table: &Table, entry: Row<'_>, values: &mut Vec<Value>) -> Result<()> {
        set_width(values, table.columns.len());
        let is_read = |position: &usize| {
            self.in_entry.contains(position) || self.in_row_key.contains(position)
        };
        for (position, value) in values.iter_mut().enumerate() {
            if !value.is_null() && !is_read(&position) {
                value.set_null();
            }
        }
        let (mut entry_key, mut row_key) = (Decoder(entry.key), Decoder(entry.value));
        for &position in &self.in_entry {
            let (ty, value) = (table.columns[position].ty, &mut values[position]);
            match entry_key.byte()? {
                PRESENT => value.set_int(key::decode_integer(ty, &mut entry_key)?),
                _ => value.set_null(),
            }
        }
        for &position in &self.in_row_key {
            values[position]
                .set_int(key::decode_integer(table.columns[position].ty, &mut row_key)?);
        }
        Ok(())
    }
}
