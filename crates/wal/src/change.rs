//! The individual changes of a transaction, which make up the bodies of chunk and commit records.

use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{Error, Lsn, Oid, Result, Xid};

use crate::transaction::text;

/// One change that a transaction made.
///
/// A row is addressed by its `space` (the storage of a table), so a change can be applied without
/// the catalog. An `identity` holds the old values of the replica identity columns, or is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Insert {
        space: Oid,
        key: &'a [u8],
        row: &'a [u8],
    },
    /// `old_key` is empty if the update does not change the key.
    Update {
        space: Oid,
        key: &'a [u8],
        old_key: &'a [u8],
        identity: &'a [u8],
        row: &'a [u8],
    },
    Delete {
        space: Oid,
        key: &'a [u8],
        identity: &'a [u8],
    },
    /// Tells consumers of a change from a relay's source, and leaves the relay's copy alone. `row` and
    /// `identity` are empty where the source sent none. `unchanged` has a bit for each position whose
    /// value the source left out of `row`.
    Relayed {
        space: Oid,
        action: RowAction,
        identity: &'a [u8],
        row: &'a [u8],
        unchanged: &'a [u8],
    },
    /// Writes an index entry, or copies a row into new storage. A consumer sees a copied row only
    /// if it asks for table rewrites.
    Rewrite {
        space: Oid,
        key: &'a [u8],
        row: &'a [u8],
    },
    /// Removes an index entry, or a row of a relay's copy, without telling consumers.
    Unindex {
        space: Oid,
        key: &'a [u8],
    },
    /// Tells consumers of a `TRUNCATE`. Replay ignores it, because separate `Define` and `Retire`
    /// changes give the tables their new storage.
    Truncate {
        tables: Vec<Oid>,
        restart_identity: bool,
        cascade: bool,
    },
    /// Writes a new version of a catalog object.
    Define {
        database: Oid,
        object: Oid,
        replaces: bool,
        definition: &'a [u8],
    },
    Remove {
        database: Oid,
        object: Oid,
    },
    /// Drops a space. No snapshot after this commit reads it.
    Retire {
        space: Oid,
    },
    /// Marks the start of a subtransaction. A streamed transaction labels the changes that follow
    /// with this id, up to the next `Savepoint`.
    Savepoint {
        xid: Xid,
    },
    /// A logical decoding message. Only consumers use it.
    Message {
        prefix: &'a str,
        content: &'a [u8],
    },
    /// Tells consumers the position of a sequence that this transaction defines.
    Advance {
        sequence: Oid,
        reserved: i64,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum RowAction {
    #[default]
    Insert = b'I',
    Update = b'U',
    Delete = b'D',
}

impl RowAction {
    fn decode(bytes: &[u8]) -> Result<RowAction> {
        let all = [RowAction::Insert, RowAction::Update, RowAction::Delete];
        let found = all.into_iter().find(|action| bytes == [*action as u8]);
        found.ok_or_else(|| Error::corrupt("unknown kind of relayed change in the log"))
    }
}

impl<'a> Change<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |tag: u8, ids: &[Oid], parts: &[&[u8]]| {
            out.push(tag);
            for id in ids {
                put_varint(out, id.0.into());
            }
            for part in parts {
                put_bytes(out, part);
            }
        };
        match *self {
            Change::Insert { space, key, row } => put(b'I', &[space], &[key, row]),
            Change::Update { space, key, old_key, identity, row } => {
                put(b'U', &[space], &[key, old_key, identity, row]);
            }
            Change::Delete { space, key, identity } => put(b'D', &[space], &[key, identity]),
            Change::Relayed { space, action, identity, row, unchanged } => {
                put(b'F', &[space], &[&[action as u8], identity, row, unchanged]);
            }
            Change::Rewrite { space, key, row } => put(b'W', &[space], &[key, row]),
            Change::Define { database, object, replaces, definition } => {
                put(if replaces { b'A' } else { b'C' }, &[database, object], &[definition]);
            }
            Change::Remove { database, object } => put(b'X', &[database, object], &[]),
            Change::Unindex { space, key } => put(b'E', &[space], &[key]),
            Change::Retire { space } => put(b'R', &[space], &[]),
            Change::Message { prefix, content } => put(b'M', &[], &[prefix.as_bytes(), content]),
            Change::Savepoint { xid } => {
                out.push(b'S');
                put_varint(out, xid.0);
            }
            Change::Advance { sequence, reserved } => {
                put(b'N', &[sequence], &[]);
                put_varint(out, reserved as u64);
            }
            Change::Truncate { ref tables, restart_identity, cascade } => {
                out.extend([b'T', u8::from(restart_identity) | u8::from(cascade) << 1]);
                put_varint(out, tables.len() as u64);
                for table in tables {
                    put_varint(out, table.0.into());
                }
            }
        }
    }

    #[inline]
    fn decode(input: &mut Decoder<'a>) -> Result<Change<'a>> {
        let id = |input: &mut Decoder<'_>| input.number().map(Oid);
        Ok(match input.byte()? {
            b'I' => Change::Insert { space: id(input)?, key: input.bytes()?, row: input.bytes()? },
            b'U' => Change::Update {
                space: id(input)?,
                key: input.bytes()?,
                old_key: input.bytes()?,
                identity: input.bytes()?,
                row: input.bytes()?,
            },
            b'D' => {
                Change::Delete { space: id(input)?, key: input.bytes()?, identity: input.bytes()? }
            }
            b'F' => Change::Relayed {
                space: id(input)?,
                action: RowAction::decode(input.bytes()?)?,
                identity: input.bytes()?,
                row: input.bytes()?,
                unchanged: input.bytes()?,
            },
            b'W' => Change::Rewrite { space: id(input)?, key: input.bytes()?, row: input.bytes()? },
            tag @ (b'C' | b'A') => Change::Define {
                database: id(input)?,
                object: id(input)?,
                replaces: tag == b'A',
                definition: input.bytes()?,
            },
            b'X' => Change::Remove { database: id(input)?, object: id(input)? },
            b'E' => Change::Unindex { space: id(input)?, key: input.bytes()? },
            b'R' => Change::Retire { space: id(input)? },
            b'M' => Change::Message { prefix: text(input)?, content: input.bytes()? },
            b'S' => Change::Savepoint { xid: Xid(input.varint()?) },
            b'N' => Change::Advance { sequence: id(input)?, reserved: input.varint()? as i64 },
            b'T' => {
                let flags = input.byte()?;
                let tables = (0..input.varint()?).map(|_| id(input)).collect::<Result<_>>()?;
                Change::Truncate {
                    tables,
                    restart_identity: flags & 1 != 0,
                    cascade: flags & 2 != 0,
                }
            }
            tag => return Err(Error::corrupt(format!("unknown kind of change {tag} in the log"))),
        })
    }
}

/// Iterates over the changes encoded in a slice of the log, and gives the position of each.
pub struct Changes<'a> {
    input: Decoder<'a>,
    end: Lsn,
}

impl<'a> Changes<'a> {
    pub fn new(start: Lsn, bytes: &'a [u8]) -> Changes<'a> {
        Changes { input: Decoder(bytes), end: start + bytes.len() as u64 }
    }
}

impl<'a> Iterator for Changes<'a> {
    type Item = Result<(Lsn, Change<'a>)>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.input.is_empty() {
            return None;
        }
        let position = self.end.back(self.input.0.len() as u64);
        let change = Change::decode(&mut self.input);
        if change.is_err() {
            // The start of the next change is unknown, so the iteration ends here.
            self.input = Decoder(&[]);
        }
        Some(change.map(|change| (position, change)))
    }
}
