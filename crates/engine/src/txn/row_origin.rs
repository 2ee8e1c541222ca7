//! The replication origin that wrote a version of a row.
//!
//! A transaction with an origin appends the origin's id, as a varint, after the fields of each row
//! that it writes. A row says how many fields it has, so whoever reads only those is not affected.

use wakeline_types::codec::{Decoder, put_varint};
use wakeline_types::{Oid, Result};

use super::transaction::Transaction;

impl Transaction {
    pub(super) fn append_origin(&self, row: &mut Vec<u8>) {
        if let Some(origin) = &self.work.borrow().changes.origin {
            put_varint(row, origin.id.0.into());
        }
    }
}

/// Returns `None` for a row that was written with no origin.
pub(super) fn origin_of(row: &[u8]) -> Result<Option<Oid>> {
    let mut decoder = Decoder(row);
    for _ in 0..decoder.number::<usize>()? {
        let header: usize = decoder.number()?;
        decoder.take(header.saturating_sub(1))?;
    }
    if decoder.is_empty() { Ok(None) } else { decoder.number().map(Oid).map(Some) }
}
