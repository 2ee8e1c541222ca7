//! One step of a transaction, as chunks and commits carry it.

use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{Error, Lsn, Oid, Result, Xid};

use crate::transaction::text;

/// Rows are named by `space`, the storage of a table, so applying them needs no catalog.
/// An `identity` holds the old values of the replica identity, or is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Insert {
        space: Oid,
        key: &'a [u8],
        row: &'a [u8],
    },
    /// `old_key` is empty when the key stays.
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
    /// A row copied into new storage, or an index entry. It is no news to a consumer.
    Rewrite {
        space: Oid,
        key: &'a [u8],
        row: &'a [u8],
    },
    /// An index entry goes.
    Unindex {
        space: Oid,
        key: &'a [u8],
    },
    /// For consumers only: the tables got their new storage by `Define` and `Retire`.
    Truncate {
        tables: Vec<Oid>,
        restart_identity: bool,
        cascade: bool,
    },
    /// A catalog object's new version.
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
    /// Nothing after this commit reads the space.
    Retire {
        space: Oid,
    },
    /// A stream gives this id to the changes that follow, up to the next such mark.
    Savepoint {
        xid: Xid,
    },
    /// For consumers only.
    Message {
        prefix: &'a str,
        content: &'a [u8],
    },
    /// For consumers only: where a sequence that the transaction defines stands.
    Advance {
        sequence: Oid,
        reserved: i64,
    },
}

impl<'a> Change<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |tag: u8, ids: &[Oid], parts: &[&[u8]]| {
            out.push(tag);
            ids.iter().for_each(|id| put_varint(out, id.0.into()));
            parts.iter().for_each(|part| put_bytes(out, part));
        };
        match *self {
            Change::Insert { space, key, row } => put(b'I', &[space], &[key, row]),
            Change::Update { space, key, old_key, identity, row } => {
                put(b'U', &[space], &[key, old_key, identity, row]);
            }
            Change::Delete { space, key, identity } => put(b'D', &[space], &[key, identity]),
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
                tables.iter().for_each(|table| put_varint(out, table.0.into()));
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

/// The changes in a run of log bytes, each with its own position.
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
        let change = Change::decode(&mut self.input).inspect_err(|_| self.input = Decoder(&[]));
        Some(change.map(|change| (position, change)))
    }
}
