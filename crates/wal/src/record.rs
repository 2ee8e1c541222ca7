//! The kinds of record, and the encoding of their payloads.
//!
//! A payload is a body, then a trailer, then the trailer's length. The changes go in the body, so
//! they can be checksummed before the commit lock is taken. The commit number is assigned under
//! that lock, and goes in the trailer.

use wakeline_history::{Kept, Uploaded};
use wakeline_types::codec::Decoder;
use wakeline_types::{CommitNo, Error, Lsn, Oid, Origin, Result, Timestamp, Xid};

use crate::transaction::{origin, put_numbers, put_origin};
use crate::{Chunk, Commit, Header, Prepare};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Startup = 1,
    Commit = 2,
    Chunk = 3,
    Abort = 4,
    Rollback = 5,
    Horizon = 6,
    Sequence = 7,
    Padding = 8,
    Slots = 9,
    Guards = 10,
    RestorePoint = 11,
    Archived = 12,
    Prepare = 13,
    RollbackPrepared = 14,
    Message = 15,
    Roster = 16,
    History = 17,
    Uploaded = 18,
}

impl Kind {
    pub fn of(header: &Header) -> Result<Kind> {
        use Kind::*;
        let known = [
            Startup,
            Commit,
            Chunk,
            Abort,
            Rollback,
            Horizon,
            Sequence,
            Padding,
            Slots,
            Guards,
            RestorePoint,
            Archived,
            Prepare,
            RollbackPrepared,
            Message,
            Roster,
            History,
            Uploaded,
        ];
        known.into_iter().find(|kind| *kind as u8 == header.kind).ok_or_else(|| {
            Error::corrupt(format!("unknown kind of record {} at {}", header.kind, header.start))
                .hint("A later release of Wakeline may have written it.")
        })
    }
}

/// A record's trailer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// A primary started. This aborts every open transaction that is not prepared. The random `id`
    /// makes the checksums of the following records differ from those of any other log that
    /// continues from the same position.
    Startup {
        id: u64,
        logical: bool,
    },
    /// The body holds the changes made since the last chunk.
    Commit(Commit),
    /// The body holds changes of a transaction that is still open.
    Chunk(Chunk),
    /// `PREPARE TRANSACTION`. The body holds the transaction's locks. A later `Commit` or
    /// `RollbackPrepared` record ends the transaction.
    Prepare(Prepare),
    RollbackPrepared {
        xid: Xid,
        time: Timestamp,
        origin: Option<Origin>,
    },
    /// The body holds one message, which belongs to no transaction.
    Message {
        database: Oid,
        origin: Option<Origin>,
    },
    /// A transaction that had logged chunks aborted.
    Abort {
        xid: Xid,
    },
    /// A savepoint rollback undid the transaction's changes at and after `from`. If `at_label` is
    /// set, the undone changes begin with a [`Savepoint`](crate::Change::Savepoint) change, so a
    /// streaming consumer can discard them by subtransaction id.
    Rollback {
        xid: Xid,
        from: Lsn,
        at_label: bool,
    },
    /// Clean-up may remove the row versions superseded at or before commit `rows`, and the catalog
    /// versions superseded at or before commit `catalog`.
    Horizon {
        database: Oid,
        rows: CommitNo,
        catalog: CommitNo,
    },
    /// A sequence may have handed out values up to `reserved`.
    Sequence {
        counter: Oid,
        reserved: i64,
    },
    /// The body fills the rest of a segment.
    Padding,
    /// The body holds changes to failover slots.
    Slots,
    /// Says whether, from this position on, consumers wait for the synchronous quorum (`quorum`)
    /// and for the standbys in `synchronized_standby_slots` (`slots`).
    Guards {
        quorum: bool,
        slots: bool,
    },
    /// The body holds the cluster key, and the primary's list of its peers.
    Roster,
    /// The body holds a name for this position, at which recovery can be told to stop.
    RestorePoint,
    /// The archive holds every file that was finished before the position `before`. `None` means
    /// that archiving has been turned off.
    Archived {
        before: Option<Lsn>,
    },
    /// How much history every node is to keep from now on, if any.
    History(Option<Kept>),
    /// What the archive of `archive_url` holds.
    Uploaded(Uploaded),
}

impl Record {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) -> Kind {
        let begin = out.len();
        let mut put = |kind: Kind, numbers: &[u64]| {
            put_numbers(out, numbers.iter().copied());
            kind
        };
        let kind = match *self {
            Record::Startup { id, logical } => put(Kind::Startup, &[id, logical.into()]),
            Record::Commit(ref commit) => {
                commit.encode(out);
                Kind::Commit
            }
            Record::Chunk(ref chunk) => {
                chunk.encode(out);
                Kind::Chunk
            }
            Record::Prepare(ref prepare) => {
                prepare.encode(out);
                Kind::Prepare
            }
            Record::RollbackPrepared { xid, time, ref origin } => {
                put_numbers(out, [xid.0, time.0 as u64]);
                put_origin(out, origin.as_ref());
                Kind::RollbackPrepared
            }
            Record::Message { database, ref origin } => {
                put_numbers(out, [database.0.into()]);
                put_origin(out, origin.as_ref());
                Kind::Message
            }
            Record::Abort { xid } => put(Kind::Abort, &[xid.0]),
            Record::Rollback { xid, from, at_label } => {
                put(Kind::Rollback, &[xid.0, from.0, at_label.into()])
            }
            Record::Horizon { database, rows, catalog } => {
                put(Kind::Horizon, &[database.0.into(), rows.0, catalog.0])
            }
            Record::Sequence { counter, reserved } => {
                put(Kind::Sequence, &[counter.0.into(), reserved as u64])
            }
            Record::Padding => Kind::Padding,
            Record::Slots => Kind::Slots,
            Record::Roster => Kind::Roster,
            Record::RestorePoint => Kind::RestorePoint,
            Record::Archived { before } => put(Kind::Archived, &[before.unwrap_or(Lsn::ZERO).0]),
            Record::History(None) => Kind::History,
            Record::History(Some(Kept { from, on_disk_from })) => {
                put(Kind::History, &[from.0, on_disk_from.unwrap_or(Lsn::ZERO).0])
            }
            Record::Uploaded(Uploaded { from, to, is_active, newest_backup }) => {
                let backup_time = newest_backup.unwrap_or_default().0 as u64;
                put(Kind::Uploaded, &[from.0, to.0, is_active.into(), backup_time])
            }
            Record::Guards { quorum, slots } => put(Kind::Guards, &[quorum.into(), slots.into()]),
        };
        let length = (out.len() - begin) as u32;
        out.extend(length.to_le_bytes());
        kind
    }

    /// Splits a payload into its trailer and its body.
    pub(crate) fn decode<'a>(header: &Header, payload: &'a [u8]) -> Result<(Record, &'a [u8])> {
        let (body, trailer) = payload
            .split_last_chunk()
            .and_then(|(rest, length)| {
                rest.split_at_checked(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?)
            })
            .ok_or_else(|| Error::corrupt(format!("malformed record at {}", header.start)))?;
        let input = &mut Decoder(trailer);
        let record = match Kind::of(header)? {
            Kind::Startup => Record::Startup { id: input.varint()?, logical: input.varint()? != 0 },
            Kind::Commit => Record::Commit(Commit::decode(input)?),
            Kind::Chunk => Record::Chunk(Chunk::decode(input)?),
            Kind::Prepare => Record::Prepare(Prepare::decode(input)?),
            Kind::RollbackPrepared => Record::RollbackPrepared {
                xid: Xid(input.varint()?),
                time: Timestamp(input.varint()? as i64),
                origin: origin(input)?,
            },
            Kind::Message => {
                Record::Message { database: Oid(input.number()?), origin: origin(input)? }
            }
            Kind::Abort => Record::Abort { xid: Xid(input.varint()?) },
            Kind::Rollback => Record::Rollback {
                xid: Xid(input.varint()?),
                from: Lsn(input.varint()?),
                at_label: !input.is_empty() && input.varint()? != 0,
            },
            Kind::Horizon => Record::Horizon {
                database: Oid(input.number()?),
                rows: CommitNo(input.varint()?),
                catalog: CommitNo(input.varint()?),
            },
            Kind::Sequence => {
                Record::Sequence { counter: Oid(input.number()?), reserved: input.varint()? as i64 }
            }
            Kind::Padding => Record::Padding,
            Kind::Slots => Record::Slots,
            Kind::Roster => Record::Roster,
            Kind::RestorePoint => Record::RestorePoint,
            Kind::Archived => {
                Record::Archived { before: Some(Lsn(input.varint()?)).filter(|at| *at > Lsn::ZERO) }
            }
            Kind::History if input.is_empty() => Record::History(None),
            Kind::History => Record::History(Some(Kept {
                from: Lsn(input.varint()?),
                on_disk_from: Lsn(input.varint()?).nonzero(),
            })),
            Kind::Uploaded => Record::Uploaded(Uploaded {
                from: Lsn(input.varint()?),
                to: Lsn(input.varint()?),
                is_active: input.varint()? != 0,
                newest_backup: Some(Timestamp(input.varint()? as i64)).filter(|time| time.0 != 0),
            }),
            Kind::Guards => {
                Record::Guards { quorum: input.varint()? != 0, slots: input.varint()? != 0 }
            }
        };
        Ok((record, body))
    }
}
