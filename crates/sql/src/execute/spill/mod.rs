//! Holding more rows than fit in memory. Each structure here stays within a [`Budget`], and moves the rest
//! to a temporary file.

mod batches;
mod budget;
mod buffer;
mod file;
mod hash_table;
mod key_table;
mod sorter;

pub use self::batches::Batches;
pub use self::budget::{Budget, row_bytes};
pub use self::buffer::RowBuffer;
pub use self::hash_table::{HashTable, HashTableBuilder, Probe};
pub use self::key_table::{Hash, KeyTable};
pub use self::sorter::{Sorter, compare_rows};
