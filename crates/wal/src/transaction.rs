//! The trailers of a transaction's records.

use wakeline_types::checksum::crc32c;
use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Origin, Result, SourceOrigin, Timestamp, Xid};

use crate::{Change, Changes};

/// A chunk that changes rows in more spaces than this does not list them in its trailer.
const MAX_LISTED_SPACES: usize = 256;

/// Refers to the chunk at `start`. Only its first `live_bytes` count, because a savepoint rollback
/// undid the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkRef {
    pub start: Lsn,
    pub live_bytes: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    pub database: Oid,
    pub xid: Xid,
    /// The spaces whose rows the chunk changes. `None` if there are too many, or if the chunk holds
    /// anything else that a consumer needs, such as DDL or a message.
    pub only_rows_of: Option<Vec<Oid>>,
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub database: Oid,
    pub xid: Xid,
    pub number: CommitNo,
    pub time: Timestamp,
    pub chunks: Vec<ChunkRef>,
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prepare {
    pub database: Oid,
    pub xid: Xid,
    pub time: Timestamp,
    /// The chunks that hold all of the transaction's changes.
    pub chunks: Vec<ChunkRef>,
    pub gid: String,
    pub owner: Oid,
    /// The counters of the sequences that the transaction creates. They must survive a restart.
    pub counters: Vec<Oid>,
    pub origin: Option<Origin>,
}

impl Chunk {
    pub fn of(database: Oid, xid: Xid, origin: Option<Origin>, changes: &[u8]) -> Chunk {
        Chunk { database, xid, only_rows_of: only_rows_of(changes), origin }
    }

    /// Encodes the trailer with a checksum of its own, so that a reader can verify it without
    /// reading the body.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let begin = out.len();
        put_numbers(out, [self.database.0.into(), self.xid.0, self.only_rows_of.is_some().into()]);
        put_ids(out, self.only_rows_of.as_deref().unwrap_or_default());
        put_origin(out, self.origin.as_ref());
        out.extend(crc32c(&out[begin..]).to_le_bytes());
    }

    pub(crate) fn decode(input: &mut Decoder<'_>) -> Result<Chunk> {
        let database = Oid(input.number()?);
        let xid = Xid(input.varint()?);
        let mut chunk = Chunk { database, xid, ..Chunk::default() };
        if let Some((rest, _checksum)) = input.0.split_last_chunk::<4>() {
            let input = &mut Decoder(rest);
            let listed = input.varint()? != 0;
            let spaces = ids(input)?;
            chunk.only_rows_of = listed.then_some(spaces);
            chunk.origin = origin(input)?;
        }
        Ok(chunk)
    }

    /// Decodes the trailer of a payload that has not been verified. Returns `None` unless the
    /// trailer has a valid checksum of its own.
    pub(crate) fn decode_unverified(trailer: &[u8]) -> Option<Chunk> {
        let (checked, checksum) = trailer.split_last_chunk()?;
        if crc32c(checked) != u32::from_le_bytes(*checksum) {
            return None;
        }
        Chunk::decode(&mut Decoder(trailer)).ok()
    }
}

fn only_rows_of(changes: &[u8]) -> Option<Vec<Oid>> {
    let mut spaces = Vec::new();
    for change in Changes::new(Lsn::ZERO, changes) {
        match change.ok()?.1 {
            Change::Insert { space, .. }
            | Change::Update { space, .. }
            | Change::Delete { space, .. }
            | Change::Relayed { space, .. } => {
                if let Err(place) = spaces.binary_search(&space) {
                    spaces.insert(place, space);
                }
            }
            Change::Rewrite { .. }
            | Change::Unindex { .. }
            | Change::Retire { .. }
            | Change::Savepoint { .. } => {}
            _ => return None,
        }
        if spaces.len() > MAX_LISTED_SPACES {
            return None;
        }
    }
    Some(spaces)
}

impl Commit {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        put_numbers(out, [self.database.0.into(), self.xid.0, self.number.0, self.time.0 as u64]);
        put_chunks(out, &self.chunks);
        put_origin(out, self.origin.as_ref());
    }

    pub(crate) fn decode(input: &mut Decoder<'_>) -> Result<Commit> {
        Ok(Commit {
            database: Oid(input.number()?),
            xid: Xid(input.varint()?),
            number: CommitNo(input.varint()?),
            time: Timestamp(input.varint()? as i64),
            chunks: chunks(input)?,
            origin: origin(input)?,
        })
    }
}

impl Prepare {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        put_numbers(out, [self.database.0.into(), self.xid.0, self.time.0 as u64]);
        put_chunks(out, &self.chunks);
        put_bytes(out, self.gid.as_bytes());
        put_varint(out, self.owner.0.into());
        put_ids(out, &self.counters);
        put_origin(out, self.origin.as_ref());
    }

    pub(crate) fn decode(input: &mut Decoder<'_>) -> Result<Prepare> {
        Ok(Prepare {
            database: Oid(input.number()?),
            xid: Xid(input.varint()?),
            time: Timestamp(input.varint()? as i64),
            chunks: chunks(input)?,
            gid: text(input)?.to_owned(),
            owner: Oid(input.number()?),
            counters: ids(input)?,
            origin: origin(input)?,
        })
    }
}

pub(crate) fn put_numbers(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    for number in numbers {
        put_varint(out, number);
    }
}

fn put_ids(out: &mut Vec<u8>, ids: &[Oid]) {
    put_varint(out, ids.len() as u64);
    put_numbers(out, ids.iter().map(|id| id.0.into()));
}

fn ids(input: &mut Decoder<'_>) -> Result<Vec<Oid>> {
    (0..input.varint()?).map(|_| input.number().map(Oid)).collect()
}

fn put_chunks(out: &mut Vec<u8>, chunks: &[ChunkRef]) {
    put_varint(out, chunks.len() as u64);
    put_numbers(out, chunks.iter().flat_map(|chunk| [chunk.start.0, chunk.live_bytes.into()]));
}

fn chunks(input: &mut Decoder<'_>) -> Result<Vec<ChunkRef>> {
    (0..input.varint()?)
        .map(|_| Ok(ChunkRef { start: Lsn(input.varint()?), live_bytes: input.number()? }))
        .collect()
}

pub(crate) fn text<'a>(input: &mut Decoder<'a>) -> Result<&'a str> {
    str::from_utf8(input.bytes()?).map_err(|_| Error::corrupt("a name in the log is not UTF-8"))
}

const HAS_POSITION: u64 = 1;
const HAS_TIME: u64 = 2;
const IS_RELAYED: u64 = 4;
const HAS_SOURCE_ORIGIN: u64 = 8;

/// Encodes a replication origin, which must be the last field of its trailer. A local transaction
/// has no origin, and nothing is written.
pub(crate) fn put_origin(out: &mut Vec<u8>, origin: Option<&Origin>) {
    let Some(Origin { id, name, position, time, relayed }) = origin else { return };
    let parts = position.map_or(0, |_| HAS_POSITION) | time.map_or(0, |_| HAS_TIME);
    let parts = match relayed {
        None => parts,
        Some(SourceOrigin::Local) => parts | IS_RELAYED,
        Some(SourceOrigin::Replicated { .. }) => parts | IS_RELAYED | HAS_SOURCE_ORIGIN,
    };
    put_numbers(out, [id.0.into(), parts]);
    put_bytes(out, name.as_bytes());
    if let Some(position) = position {
        put_varint(out, position.0);
    }
    if let Some(time) = time {
        put_varint(out, time.0 as u64);
    }
    if let Some(SourceOrigin::Replicated { name, position }) = relayed {
        put_bytes(out, name.as_bytes());
        put_varint(out, position.0);
    }
}

pub(crate) fn origin(input: &mut Decoder<'_>) -> Result<Option<Origin>> {
    if input.is_empty() {
        return Ok(None);
    }
    let id = Oid(input.number()?);
    let parts = input.varint()?;
    let name = text(input)?.into();
    let position = if parts & HAS_POSITION != 0 { Some(Lsn(input.varint()?)) } else { None };
    let time = if parts & HAS_TIME != 0 { Some(Timestamp(input.varint()? as i64)) } else { None };
    let relayed = if parts & HAS_SOURCE_ORIGIN != 0 {
        Some(SourceOrigin::Replicated { name: text(input)?.into(), position: Lsn(input.varint()?) })
    } else {
        (parts & IS_RELAYED != 0).then_some(SourceOrigin::Local)
    };
    Ok(Some(Origin { id, name, position, time, relayed }))
}
