//! Reading the messages of `pgoutput`, in version 3 of its protocol.

use wakeline_decode::definitions::{NOTICE_TAG, Notice, from_json};
use wakeline_pgclient::{Fields, malformed};
use wakeline_types::{Lsn, Oid, Result, Timestamp};
use wakeline_value::Typmod;

/// A transaction's id on the publisher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RemoteXid(pub u32);

impl std::fmt::Display for RemoteXid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// The record that commits, prepares or rolls back a transaction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Finish {
    pub start: Lsn,
    pub end: Lsn,
    pub time: Timestamp,
}

#[derive(Debug)]
pub(crate) enum Message<'a> {
    /// Begins a transaction that will commit at `finish`, or be prepared there if `prepared`.
    Begin {
        xid: RemoteXid,
        finish: Lsn,
        prepared: bool,
    },
    Commit(Finish),
    Prepare(RemoteXid, Finish),
    FinishPrepared {
        xid: RemoteXid,
        finish: Finish,
        commit: bool,
    },
    StreamStart {
        xid: RemoteXid,
        first: bool,
    },
    StreamStop,
    /// Aborts a subtransaction, or the whole transaction if `subxid` equals `xid`.
    StreamAbort {
        xid: RemoteXid,
        subxid: RemoteXid,
    },
    StreamFinish {
        xid: RemoteXid,
        finish: Finish,
        prepared: bool,
    },
    /// The publisher replicated this transaction from another server, where it ended at `position`.
    Origin {
        name: &'a str,
        position: Lsn,
    },
    /// A message within a transaction. If streamed, its fields begin with its subtransaction's id.
    Content(Content<'a>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Content<'a> {
    pub tag: u8,
    pub fields: Fields<'a>,
}

#[derive(Debug)]
pub(crate) enum Change<'a> {
    Relation(Oid, RemoteRelation),
    Row(Oid, RowChange<'a>),
    Truncate {
        relations: Vec<Oid>,
        restart_identity: bool,
        cascade: bool,
    },
    Notice(Notice),
    /// The name of a column's type, or for a domain that of its base type.
    Type {
        id: Oid,
        schema: &'a str,
        name: &'a str,
    },
    /// A message from `pg_logical_emit_message`.
    Message {
        position: Lsn,
        prefix: &'a str,
        content: &'a [u8],
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum RowChange<'a> {
    Insert { new: Tuple<'a> },
    Update { old: Option<Tuple<'a>>, new: Tuple<'a> },
    Delete { old: Tuple<'a> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RemoteRelation {
    pub schema: String,
    pub name: String,
    /// The published columns, in the order of a tuple's values.
    pub columns: Vec<RemoteColumn>,
    pub identity: IdentityKind,
}

/// The kind of a table's replica identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IdentityKind {
    /// The primary key, if the table has one.
    PrimaryKey,
    Index,
    Full,
    Nothing,
}

impl IdentityKind {
    /// As in `pg_class.relreplident`.
    pub fn from_letter(letter: char) -> IdentityKind {
        match letter {
            'd' => IdentityKind::PrimaryKey,
            'i' => IdentityKind::Index,
            'f' => IdentityKind::Full,
            _ => IdentityKind::Nothing,
        }
    }
}

impl std::fmt::Display for RemoteRelation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RemoteColumn {
    pub name: String,
    pub ty: Oid,
    pub typmod: Typmod,
    /// Whether it is part of the replica identity.
    pub identifies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Datum<'a> {
    Null,
    /// A large value that an update left alone, and that the publisher therefore does not send.
    Unchanged,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

/// An iterator over the values of a row in a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuple<'a> {
    pub left: usize,
    fields: Fields<'a>,
}

impl<'a> Tuple<'a> {
    fn read(mut fields: Fields<'a>) -> Result<Tuple<'a>> {
        Ok(Tuple { left: fields.u16()?.into(), fields })
    }

    #[inline]
    fn datum(&mut self) -> Result<Datum<'a>> {
        let kind = match self.fields.u8()? {
            b'n' => return Ok(Datum::Null),
            b'u' => return Ok(Datum::Unchanged),
            b't' => Datum::Text,
            b'b' => Datum::Binary,
            _ => return Err(malformed("an unknown kind of value")),
        };
        let length = self.fields.u32()?;
        self.fields.bytes(length as usize).map(kind)
    }

    /// Skips the remaining values, and returns the fields that follow the tuple.
    fn rest(mut self) -> Result<Fields<'a>> {
        self.try_for_each(|datum| datum.map(drop)).map(|()| self.fields)
    }
}

impl<'a> Iterator for Tuple<'a> {
    type Item = Result<Datum<'a>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        Some(self.datum())
    }
}

impl Message<'_> {
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Message<'_>> {
        let mut fields = Fields(bytes);
        let xid = |fields: &mut Fields<'_>| fields.u32().map(RemoteXid);
        Ok(match fields.u8()? {
            tag @ (b'B' | b'b') => {
                let finish = Lsn(fields.u64()?);
                let prepared = tag == b'b';
                fields.bytes(if prepared { 16 } else { 8 })?;
                Message::Begin { xid: xid(&mut fields)?, finish, prepared }
            }
            b'C' => Message::Commit(finish(&mut fields)?),
            tag @ (b'P' | b'K' | b'p') => {
                let finish = finish(&mut fields)?;
                let xid = xid(&mut fields)?;
                match tag {
                    b'P' => Message::Prepare(xid, finish),
                    b'K' => Message::FinishPrepared { xid, finish, commit: true },
                    _ => Message::StreamFinish { xid, finish, prepared: true },
                }
            }
            b'r' => {
                // The fields are the prepare's end, the rollback's end, the prepare's time, and the
                // rollback's time.
                let prepare = finish(&mut fields)?;
                let finish = Finish { time: Timestamp(fields.u64()? as i64), ..prepare };
                Message::FinishPrepared { xid: xid(&mut fields)?, finish, commit: false }
            }
            b'S' => Message::StreamStart { xid: xid(&mut fields)?, first: fields.u8()? != 0 },
            b'E' => Message::StreamStop,
            b'A' => Message::StreamAbort { xid: xid(&mut fields)?, subxid: xid(&mut fields)? },
            b'c' => {
                let xid = xid(&mut fields)?;
                Message::StreamFinish { xid, finish: finish(&mut fields)?, prepared: false }
            }
            b'O' => {
                let position = Lsn(fields.u64()?);
                Message::Origin { name: fields.string()?, position }
            }
            tag => Message::Content(Content { tag, fields }),
        })
    }
}

fn finish(fields: &mut Fields<'_>) -> Result<Finish> {
    let _flags = fields.u8()?;
    let start = Lsn(fields.u64()?);
    let end = Lsn(fields.u64()?);
    Ok(Finish { start, end, time: Timestamp(fields.u64()? as i64) })
}

impl<'a> Content<'a> {
    /// Whether this is a relation message, which stays valid for later transactions too.
    pub fn is_relation(&self) -> bool {
        self.tag == b'R'
    }

    /// For a streamed message, the id of its subtransaction, or else of the transaction itself.
    pub fn subtransaction(mut self) -> Result<RemoteXid> {
        self.fields.u32().map(RemoteXid)
    }

    pub fn is_notice(&self) -> bool {
        self.tag == NOTICE_TAG
    }

    /// The message type's name in PostgreSQL's error messages.
    pub fn kind(&self) -> &'static str {
        match self.tag {
            b'I' => "INSERT",
            b'U' => "UPDATE",
            b'D' => "DELETE",
            b'T' => "TRUNCATE",
            b'R' => "RELATION",
            NOTICE_TAG => "DEFINITION",
            _ => "MESSAGE",
        }
    }

    #[inline]
    pub fn parse(self) -> Result<Change<'a>> {
        let Content { tag, mut fields } = self;
        Ok(match tag {
            b'I' | b'U' | b'D' => Change::Row(Oid(fields.u32()?), row_change(tag, fields)?),
            b'R' => Change::Relation(Oid(fields.u32()?), relation(fields)?),
            b'T' => {
                let count = fields.u32()?;
                let flags = fields.u8()?;
                let relations = (0..count).map(|_| fields.u32().map(Oid)).collect::<Result<_>>()?;
                Change::Truncate {
                    relations,
                    restart_identity: flags & 2 != 0,
                    cascade: flags & 1 != 0,
                }
            }
            NOTICE_TAG => Change::Notice(from_json(fields.0)?),
            b'Y' => Change::Type {
                id: Oid(fields.u32()?),
                schema: fields.string()?,
                name: fields.string()?,
            },
            b'M' => {
                let (_flags, position, prefix) =
                    (fields.u8()?, Lsn(fields.u64()?), fields.string()?);
                let length = fields.u32()?;
                Change::Message { position, prefix, content: fields.bytes(length as usize)? }
            }
            _ => return Err(malformed(format_args!("a change of type {:?}", char::from(tag)))),
        })
    }
}

fn row_change(tag: u8, mut fields: Fields<'_>) -> Result<RowChange<'_>> {
    let marker = fields.u8()?;
    let first = Tuple::read(fields)?;
    match (tag, marker) {
        (b'I', b'N') => Ok(RowChange::Insert { new: first }),
        (b'U', b'N') => Ok(RowChange::Update { old: None, new: first }),
        (b'U', b'K' | b'O') => {
            let mut rest = first.rest()?;
            let _marker = rest.u8()?;
            Ok(RowChange::Update { old: Some(first), new: Tuple::read(rest)? })
        }
        (b'D', b'K' | b'O') => Ok(RowChange::Delete { old: first }),
        _ => Err(malformed("a change without its row")),
    }
}

fn relation(mut fields: Fields<'_>) -> Result<RemoteRelation> {
    let schema = fields.string()?.to_owned();
    let name = fields.string()?.to_owned();
    let identity = IdentityKind::from_letter(fields.u8()?.into());
    let columns = (0..fields.u16()?).map(|_| {
        let identifies = fields.u8()? & 1 != 0;
        let name = fields.string()?.to_owned();
        let ty = Oid(fields.u32()?);
        let typmod = Typmod(fields.u32()? as i32);
        Ok(RemoteColumn { name, ty, typmod, identifies })
    });
    Ok(RemoteRelation { schema, name, identity, columns: columns.collect::<Result<_>>()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(bytes: &[u8]) -> Result<Vec<Datum<'_>>> {
        let Message::Content(content) = Message::parse(bytes)? else { panic!("not a change") };
        let Change::Row(Oid(7), RowChange::Update { old: Some(old), new }) = content.parse()?
        else {
            panic!("not an update")
        };
        old.chain(new).collect()
    }

    #[test]
    fn an_update_gives_both_rows_and_any_part_of_one_is_an_error() {
        let update = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02b\0\0\0\x01\x02u";
        let wanted = [Datum::Text(b"1"), Datum::Null, Datum::Binary(&[2]), Datum::Unchanged];
        assert_eq!(values(update).unwrap(), wanted);
        for length in 0..update.len() {
            assert_eq!(values(&update[..length]).unwrap_err().code.as_str(), "08P01");
        }
    }
}
