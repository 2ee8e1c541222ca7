//! The layout of the base in LMDB. `docs/formats.md` describes its three tables.

use std::io::Write;
use std::ops::Bound::{Excluded, Included};
use std::path::{Path, PathBuf};

use heed::types::Bytes;
use heed::{
    CommitOrAbort, Database, Env, EnvOpenOptions, PutFlags, RoTxn, RwIter, RwTxn, WithoutTls,
};
use smallvec::SmallVec;
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{CommitNo, Error, Lsn, Result, SqlState};

use crate::check::{self, DamagedRanges};
use crate::key::PREFIX_BYTES;
use crate::merge::Source;
use crate::version::Entry;
use crate::{Direction, KeyRange, Op};

/// The size of LMDB's memory map, and so the most that the base can hold. It costs address space
/// and no memory. The map has a fixed size, because growing it would require every reader to stop.
pub(crate) const MAP_BYTES: usize = 1 << 40;
pub(crate) const MAX_READERS: u32 = 8192;

pub(crate) const HIGH_WATER: &[u8] = b"high-water";
pub(crate) const CHECKPOINT: &[u8] = b"checkpoint";

pub(crate) type Table = Database<'static, Bytes, Bytes>;
pub(crate) type VersionKey = SmallVec<[u8; 64]>;

pub(crate) struct Base {
    pub env: Env<WithoutTls>,
    pub path: PathBuf,
    /// Maps a key and an inverted commit number to a checksum, an op and a value.
    pub versions: Table,
    /// Holds a garbage note (scope, commit and key) for each version that superseded an older
    /// version which is still in `versions`.
    pub garbage: Table,
    state: Table,
    damaged_ranges: DamagedRanges,
}

/// The result of searching the base for a version of a key.
pub(crate) enum SeekResult<'a> {
    Found(Entry<'a>),
    /// The key has no such version. This holds the next key in the base, if there is one.
    NothingBefore(Option<&'a [u8]>),
    /// The key has no such version. The next key is unknown, because damage may hide it.
    Absent,
}

/// Converts LMDB's errors into Wakeline errors.
pub(crate) trait InBase<T> {
    fn in_base(self) -> Result<T>;
}

impl<T> InBase<T> for heed::Result<T> {
    fn in_base(self) -> Result<T> {
        self.map_err(|cause| match cause {
            heed::Error::Io(cause) => Error::io("use the store", crate::DATA_FILE.as_ref(), &cause),
            heed::Error::Mdb(heed::MdbError::MapFull) => {
                Error::new(SqlState::DISK_FULL, "the store has reached its limit of 1 TB")
            }
            cause => {
                Error::corrupt(format!("could not use the store \"{}\": {cause}", crate::DATA_FILE))
            }
        })
    }
}

/// Builds a key of the `versions` table. The stamp is inverted so that the newest version of a key
/// sorts first.
pub(crate) fn version_key(key: &[u8], stamp: u64) -> VersionKey {
    let mut bytes = SmallVec::from_slice(key);
    bytes.extend_from_slice(&(!stamp).to_be_bytes());
    bytes
}

fn checksum(key: &[u8], body: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(crc32c::crc32c(key), body).to_le_bytes()
}

/// Verifies a stored value, and returns it without its checksum. LMDB has no checksums, so every
/// value begins with a checksum of its key and its contents.
pub(crate) fn verified<'a>(key: &[u8], value: &'a [u8]) -> Result<&'a [u8]> {
    let split = value.split_first_chunk().filter(|(stored, body)| **stored == checksum(key, body));
    split.map(|(_, body)| body).ok_or_else(damaged)
}

pub(crate) fn damaged() -> Error {
    Error::corrupt(format!("file \"{}\" is damaged: a checksum does not match", crate::DATA_FILE))
        .hint("Restore the data directory from a backup, or from a standby.")
}

pub(crate) fn parse_version<'a>((key, value): (&'a [u8], &'a [u8])) -> Result<Entry<'a>> {
    let (op, value) = verified(key, value)?.split_first().ok_or_else(damaged)?;
    let split = key.split_last_chunk().filter(|(key, _)| key.len() >= PREFIX_BYTES);
    let (key, stamp) = split.ok_or_else(damaged)?;
    Ok(Entry { key, stamp: !u64::from_be_bytes(*stamp), op: Op::from_byte(*op)?, value })
}

/// Writes through a single cursor, so that LMDB finds a key near the previous key without searching
/// from the root.
pub(crate) struct Writer<'a>(RwIter<'a, Bytes, Bytes>);

impl<'a> Writer<'a> {
    pub fn new(table: Table, txn: &'a mut RwTxn<'_>) -> Result<Writer<'a>> {
        table.iter_mut(txn).in_base().map(Writer)
    }

    /// Writes `parts` as one checksummed value.
    #[allow(unsafe_code)]
    pub fn put(&mut self, key: &[u8], parts: &[&[u8]]) -> Result<()> {
        let sum =
            parts.iter().fold(crc32c::crc32c(key), |sum, part| crc32c::crc32c_append(sum, part));
        let length = 4 + parts.iter().map(|part| part.len()).sum::<usize>();
        let fill = |room: &mut heed::ReservedSpace<'_>| {
            room.write_all(&sum.to_le_bytes())?;
            parts.iter().try_for_each(|part| room.write_all(part))
        };
        // SAFETY: a write invalidates the references that were read through this cursor. A `Writer`
        // never reads, so there are none.
        let put =
            unsafe { self.0.put_current_reserved_with_flags(PutFlags::empty(), key, length, fill) };
        put.in_base().map(drop)
    }
}

impl Base {
    #[allow(unsafe_code)]
    pub fn open(directory: &Path) -> Result<Base> {
        let path = directory.join("data.mdb");
        let damaged_ranges = check::before_opening(&path)?;
        crate::disk_full::reserve_readers(directory)?;
        let mut options = EnvOpenOptions::new().read_txn_without_tls();
        options.map_size(MAP_BYTES).max_readers(MAX_READERS).max_dbs(3);
        // SAFETY: LMDB maps the file. The data directory's lock keeps other writers out.
        let env = unsafe { options.open(directory) }.in_base()?;
        let created = env.create_databases_and_commit(env.write_txn().in_base()?, |opener, txn| {
            let mut table = |name| opener.create_database::<Bytes, Bytes>(txn, Some(name));
            Ok(CommitOrAbort::<_, ()>::Commit((
                table("versions")?,
                table("garbage")?,
                table("state")?,
            )))
        });
        let (versions, garbage, state) = created.in_base()?.unwrap_commit();
        Ok(Base { env, path, versions, garbage, state, damaged_ranges })
    }

    pub fn read(&self) -> Result<RoTxn<'_, WithoutTls>> {
        self.env.read_txn().in_base()
    }

    pub fn newest<'a>(
        &self,
        txn: &'a RoTxn<'_>,
        key: &[u8],
        up_to: CommitNo,
    ) -> Result<Option<Entry<'a>>> {
        Ok(match self.seek(txn, key, up_to)? {
            SeekResult::Found(entry) => Some(entry),
            SeekResult::NothingBefore(_) | SeekResult::Absent => None,
        })
    }

    pub fn seek<'a>(
        &self,
        txn: &'a RoTxn<'_>,
        key: &[u8],
        up_to: CommitNo,
    ) -> Result<SeekResult<'a>> {
        let start = version_key(key, up_to.0);
        let next = self.versions.get_greater_than_or_equal_to(txn, &start).in_base()?;
        let key_of = |(stored, _): (&'a [u8], _)| &stored[..stored.len().saturating_sub(8)];
        let found = next.filter(|next| key_of(*next) == key);
        if !self.damaged_ranges.is_empty() {
            let oldest = version_key(key, 0);
            let end = found.map_or(&oldest[..], |(stored, _)| stored);
            self.damaged_ranges.refuse(&start, end)?;
        }
        Ok(match found {
            Some(found) => SeekResult::Found(parse_version(found)?),
            None if self.damaged_ranges.is_empty() => SeekResult::NothingBefore(next.map(key_of)),
            None => SeekResult::Absent,
        })
    }

    pub fn all_in<'a>(
        &self,
        txn: &'a RoTxn<'_>,
        range: &KeyRange,
        direction: Direction,
    ) -> Result<Source<'a>> {
        self.damaged_ranges.refuse(&range.start, &range.end)?;
        let bounds = (Included(&range.start[..]), Excluded(&range.end[..]));
        let parse = |pair: heed::Result<_>| parse_version(pair.in_base()?);
        Ok(match direction {
            Direction::Forward => Box::new(self.versions.range(txn, &bounds).in_base()?.map(parse)),
            Direction::Backward => {
                Box::new(self.versions.rev_range(txn, &bounds).in_base()?.map(parse))
            }
        })
    }

    fn state<'a>(&self, txn: &'a RoTxn<'_>, name: &[u8]) -> Result<Option<&'a [u8]>> {
        self.state.get(txn, name).in_base()?.map(|value| verified(name, value)).transpose()
    }

    pub fn checkpoint(&self, txn: &RoTxn<'_>) -> Result<Option<Vec<u8>>> {
        Ok(self.state(txn, CHECKPOINT)?.map(<[u8]>::to_vec))
    }

    pub fn set_checkpoint(&self, txn: &mut RwTxn<'_>, checkpoint: &[u8]) -> Result<()> {
        Writer::new(self.state, txn)?.put(CHECKPOINT, &[checkpoint])
    }

    pub fn high_water(&self, txn: &RoTxn<'_>) -> Result<Lsn> {
        let Some(bytes) = self.state(txn, HIGH_WATER)? else { return Ok(Lsn::ZERO) };
        Ok(Lsn(u64::from_be_bytes(bytes.try_into().map_err(|_| damaged())?)))
    }

    /// Begins a write transaction, and raises the high-water mark in it. Every write begins here,
    /// so the base never holds data from log beyond its mark.
    pub fn write(&self, high_water: Lsn) -> Result<RwTxn<'_>> {
        OsDisk.admit_transaction(&self.path)?;
        let mut txn = self.env.write_txn().in_base()?;
        if self.high_water(&txn)? < high_water {
            Writer::new(self.state, &mut txn)?.put(HIGH_WATER, &[&high_water.0.to_be_bytes()])?;
        }
        Ok(txn)
    }
}
