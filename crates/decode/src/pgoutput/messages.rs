//! The bytes of `pgoutput`'s messages. Numbers are big-endian, and strings end with a zero.

use std::borrow::Cow;

use wakeline_catalog::{Column, ReplicaIdentity, Table};
use wakeline_types::{Lsn, Oid, Result, Timestamp, Xid};
use wakeline_value::row::Positions;
use wakeline_value::{Style, TextEncoding, row};

use crate::buffer::Buffer;
use crate::{RowChange, Transaction};

/// No flag is defined for the end of a transaction.
const NO_FLAGS: u8 = 0;

/// A value that can be written into a message.
pub(super) trait Part {
    fn write(self, out: &mut Vec<u8>);
}

macro_rules! parts {
    ($($ty:ty, $this:ident => $bytes:expr;)*) => {$(
        impl Part for $ty {
            #[inline]
            fn write(self, out: &mut Vec<u8>) {
                let $this = self;
                out.put($bytes);
            }
        }
    )*};
}

parts! {
    u8, byte => [byte];
    bool, flag => [u8::from(flag)];
    u16, count => count.to_be_bytes();
    u32, count => count.to_be_bytes();
    i32, number => number.to_be_bytes();
    Oid, id => id.0.to_be_bytes();
    // The protocol has room for the low half only.
    Xid, xid => (xid.0 as u32).to_be_bytes();
    Lsn, position => position.0.to_be_bytes();
    Timestamp, time => time.0.to_be_bytes();
}

/// A string in the consumer's encoding.
pub(super) struct Name<'a>(Cow<'a, [u8]>);

impl Name<'_> {
    pub fn new(text: &str, encoding: TextEncoding) -> Result<Name<'_>> {
        encoding.encode(text).map(Name)
    }
}

impl Part for Name<'_> {
    fn write(self, out: &mut Vec<u8>) {
        out.put(self.0).push(0);
    }
}

impl Part for &[u8] {
    fn write(self, out: &mut Vec<u8>) {
        out.put(self);
    }
}

impl<T: Part> Part for Option<T> {
    #[inline]
    fn write(self, out: &mut Vec<u8>) {
        self.into_iter().for_each(|part| part.write(out));
    }
}

/// Appends each [`Part`] to a buffer, and gives the buffer back.
macro_rules! compose {
    ($out:expr; $($part:expr),+ $(,)?) => {{
        let out: &mut Vec<u8> = $out;
        $($crate::pgoutput::messages::Part::write($part, out);)+
        out
    }};
}
pub(super) use compose;

/// The fields that every commit or prepare message has.
pub(super) struct Outcome<'a>(pub &'a Transaction);

impl Part for Outcome<'_> {
    fn write(self, out: &mut Vec<u8>) {
        compose!(out; NO_FLAGS, self.0.last_record, self.0.end, self.0.time);
    }
}

pub(super) fn write_rollback_prepared(
    transaction: &Transaction,
    gid: Name<'_>,
    (prepare_end, prepare_time): (Lsn, Timestamp),
    out: &mut Vec<u8>,
) {
    let Transaction { xid, end, time, .. } = *transaction;
    compose!(out; b'r', NO_FLAGS, prepare_end, end, prepare_time, time, xid, gid);
}

/// The body of a Relation message, without its tag and transaction id.
pub(super) fn describe(
    table: &Table,
    columns: &[usize],
    encoding: TextEncoding,
) -> Result<Vec<u8>> {
    let name = |text| Name::new(text, encoding);
    let mut out = Vec::new();
    let identity = table.replica_identity.letter().as_bytes();
    compose!(&mut out; table.id, name(&table.schema)?, name(&table.name)?, identity, columns.len() as u16);
    for &position in columns {
        let column = &table.columns[position];
        let is_key = table.identifies(position);
        compose!(&mut out; is_key, name(&column.name)?, column.type_id(), column.declared_typmod().0);
    }
    Ok(out)
}

/// The bodies of the Type messages that precede a table's description: one for each column of a type
/// that a user defined. As in PostgreSQL, a domain goes by the name of its base type.
pub(super) fn describe_types(
    table: &Table,
    columns: &[usize],
    encoding: TextEncoding,
) -> Result<Vec<Vec<u8>>> {
    let columns = columns.iter().map(|position| &table.columns[*position]);
    let describe = |(column, [schema, name]): (&Column, [&str; 2])| {
        let mut out = Vec::new();
        compose!(&mut out; column.type_id(), Name::new(schema, encoding)?, Name::new(name, encoding)?);
        Ok(out)
    };
    columns.filter_map(|column| Some((column, announced_name(column)?))).map(describe).collect()
}

fn announced_name(column: &Column) -> Option<[&str; 2]> {
    if let Some(foreign) = &column.foreign {
        return foreign.announced_name();
    }
    let schema = column.ty.user_type().map_or("", |ty| ty.schema());
    column.user_type().map(|_| [schema, column.ty.name()])
}

/// Writes the published columns of a table's rows.
pub(super) struct Rows<'a> {
    pub table: &'a Table,
    /// The positions of the published columns, in ascending order.
    pub columns: &'a [usize],
    pub style: &'a Style,
    /// Whether values take their binary forms.
    pub binary: bool,
    pub unchanged: Positions<'a>,
}

impl Rows<'_> {
    /// `xid` is for a change in a block of a stream.
    pub fn write(&self, xid: Option<Xid>, change: RowChange<'_>, out: &mut Vec<u8>) -> Result<()> {
        let (tag, old, new) = match change {
            RowChange::Insert { new } => (b'I', None, Some(new)),
            RowChange::Update { old, new } => (b'U', old, Some(new)),
            RowChange::Delete { old } => (b'D', old, None),
        };
        compose!(out; tag, xid, self.table.id);
        if let Some(old) = old {
            let is_whole = self.table.replica_identity == ReplicaIdentity::Full;
            self.write_tuple(if is_whole { b'O' } else { b'K' }, old, out)?;
        }
        new.map_or(Ok(()), |new| self.write_tuple(b'N', new, out))
    }

    fn write_tuple(&self, tag: u8, stored: &[u8], out: &mut Vec<u8>) -> Result<()> {
        compose!(out; tag, self.columns.len() as u16);
        let mut wanted = self.columns;
        for (position, field) in self.table.fields(stored)?.enumerate() {
            let (column, bytes) = field?;
            match wanted {
                [] => break,
                [next, rest @ ..] if *next == position => wanted = rest,
                _ => continue,
            }
            let encoding = self.style.encoding;
            match bytes {
                None if tag == b'N' && self.unchanged.contains(position) => out.push(b'u'),
                None => out.push(b'n'),
                Some(bytes) if self.binary => row::write_counted(out.put(b"b"), |out| {
                    column.require_binary_form()?;
                    let start = out.len();
                    row::write_field_binary(column.ty, bytes, out)?;
                    encoding.encode_written_binary(column.ty, out, start)
                })?,
                Some(bytes) => row::write_counted(out.put(b"t"), |out| {
                    let start = out.len();
                    row::write_field_text(column.ty, bytes, self.style, out)?;
                    encoding.encode_written(out, start)
                })?,
            }
        }
        Ok(())
    }
}
