//! The replication origin that wrote a version of a row.
//!
//! A transaction with an origin appends the origin's id, as a varint, after the fields of each row
//! that it writes. A row says how many fields it has, so whoever reads only those is not affected.

use wakeline_types::codec::put_varint;

use crate::Transaction;

impl Transaction {
    pub(crate) fn append_origin(&self, row: &mut Vec<u8>) {
        if let Some(origin) = &self.work.borrow().logged.origin {
            put_varint(row, origin.id.0.into());
        }
    }
}
