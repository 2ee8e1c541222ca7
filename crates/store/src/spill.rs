//! What a write set has spilled: sorted versions in unlinked temporary files. The files are mapped,
//! so they use page cache and no heap. They are unlinked, so a crash leaves nothing behind.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::Mmap;
use wakeline_types::checksum::{crc32c, crc32c_append};
use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::disk::{self, Disk, OpenFile, OsDisk};
use wakeline_types::{Error, Result};

use crate::estimate::{Sorted, index_at};
use crate::filter::{self, Fingerprint};
use crate::version::Entry;
use crate::{Key, KeyRange, Op, Space, Version};

/// A file has this ending in the moment between its creation and its unlinking.
const SUFFIX: &str = ".spill";
const BUFFER_BYTES: usize = 256 << 10;
/// The size at which a spill starts a new file. It bounds the offsets and fingerprints that are held
/// in memory while a file is written.
const PIECE_BYTES: usize = 32 << 20;

/// Where write sets spill.
pub(crate) struct SpillDirectory {
    path: PathBuf,
    files_made: AtomicU64,
}

impl SpillDirectory {
    pub fn new(path: &Path) -> SpillDirectory {
        SpillDirectory { path: path.to_owned(), files_made: 0.into() }
    }

    fn create_unlinked(&self) -> Result<OpenFile> {
        let number = self.files_made.fetch_add(1, Ordering::Relaxed);
        let file = OsDisk.create(&self.path.join(format!("{number}{SUFFIX}")))?;
        OsDisk.remove(&file.path).map(|()| file)
    }

    /// Removes the files whose unlinking a crash prevented or undid.
    pub fn remove_strays(&self) -> Result<()> {
        let names = disk::list_directory(&self.path)?;
        let mut strays = names.iter().filter(|name| name.ends_with(SUFFIX));
        strays.try_for_each(|name| OsDisk.remove(&self.path.join(name)))
    }
}

/// One file of a spill. It holds the entries, then the offset of each entry, then a Bloom filter.
struct Piece {
    map: Mmap,
    count: usize,
    offsets_at: usize,
    last_key: Key,
    checksum: u32,
}

impl Piece {
    fn input(&self, index: usize) -> Decoder<'_> {
        let offset = u32::from_ne_bytes(self.map[self.offsets_at..].as_chunks().0[index]);
        Decoder(&self.map[offset as usize..])
    }

    fn key(&self, index: usize) -> &[u8] {
        self.input(index).bytes().unwrap_or_default()
    }

    fn entry(&self, index: usize) -> Result<Entry<'_>> {
        let mut input = self.input(index);
        let key = input.bytes()?;
        let stamp = input.varint()?;
        let op = Op::from_byte(input.byte()?)?;
        Ok(Entry { key, stamp, op, value: input.bytes()? })
    }

    fn may_hold(&self, fingerprint: Fingerprint) -> bool {
        fingerprint.may_be_in(&self.map[self.offsets_at + 4 * self.count..])
    }

    /// The index of the first entry at or after `key`.
    fn seek(&self, key: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.key(middle) < key { low = middle + 1 } else { high = middle }
        }
        low
    }
}

/// One or more pieces whose key ranges ascend and do not overlap.
pub(crate) struct Spill {
    pieces: Vec<Piece>,
    /// The number of rounds of merging that produced this spill.
    pub level: u32,
}

impl Spill {
    /// Writes `entries`, which must be in key order, as a spill. Returns `None` if there are none.
    pub fn write<'a>(
        directory: &SpillDirectory,
        level: u32,
        entries: impl Iterator<Item = Result<Entry<'a>>>,
    ) -> Result<Option<Spill>> {
        let mut pieces = Vec::new();
        let mut entries = entries.peekable();
        while entries.peek().is_some() {
            let mut writer = PieceWriter::new(directory)?;
            let mut last_key: &[u8] = &[];
            // All versions of a key go in the same piece, so that a lookup searches only one piece.
            while let Some(entry) = entries.next_if(|next| {
                writer.written < PIECE_BYTES || next.as_ref().is_ok_and(|next| next.key == last_key)
            }) {
                let entry = entry?;
                writer.push(entry)?;
                last_key = entry.key;
            }
            pieces.push(writer.finish(last_key)?);
        }
        Ok((!pieces.is_empty()).then_some(Spill { pieces, level }))
    }

    /// Appends `later` to this spill if all of its keys come after this spill's keys. Otherwise returns
    /// `later` to the caller. A sorted load always appends, and so never has to merge spills.
    pub fn extend(&mut self, later: Spill) -> Option<Spill> {
        if !self.ends_before(later.pieces[0].key(0)) {
            return Some(later);
        }
        self.pieces.extend(later.pieces);
        None
    }

    /// Fails if the files no longer hold what was written. Call it before their versions are stored
    /// anywhere else, under a new checksum that would vouch for the damage.
    pub fn verify(&self) -> Result<()> {
        match self.pieces.iter().all(|piece| crc32c(&piece.map) == piece.checksum) {
            true => Ok(()),
            false => Err(Error::corrupt("a temporary file of a large transaction is damaged")
                .hint("Check the disk. The log still has whatever was committed.")),
        }
    }

    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.map.len()).sum()
    }

    #[inline]
    pub fn ends_before(&self, key: &[u8]) -> bool {
        self.pieces.last().is_none_or(|last| *last.last_key < *key)
    }

    fn pieces_from(&self, key: &[u8]) -> &[Piece] {
        &self.pieces[self.pieces.partition_point(|piece| *piece.last_key < *key)..]
    }

    pub fn all_of<'a>(
        &'a self,
        key: &[u8],
        fingerprint: Fingerprint,
    ) -> impl Iterator<Item = Result<Entry<'a>>> {
        let piece = self.pieces_from(key).first().filter(|piece| piece.may_hold(fingerprint));
        piece.into_iter().flat_map(move |piece| {
            let same =
                (piece.seek(key)..piece.count).take_while(move |index| piece.key(*index) == key);
            same.map(|index| piece.entry(index))
        })
    }

    pub fn all_in<'a>(
        &'a self,
        range: &KeyRange,
    ) -> impl DoubleEndedIterator<Item = Result<Entry<'a>>> + use<'a> {
        let pieces = self.pieces_from(&range.start);
        let pieces = &pieces[..pieces.partition_point(|piece| piece.key(0) < &range.end[..])];
        let range = range.clone();
        pieces.iter().flat_map(move |piece| {
            (piece.seek(&range.start)..piece.seek(&range.end)).map(|index| piece.entry(index))
        })
    }
}

impl Spill {
    /// Each piece that has entries in `range`, with their indexes.
    fn stretches(&self, range: &KeyRange) -> impl Iterator<Item = (&Piece, Range<usize>)> {
        let pieces = self.pieces_from(&range.start).iter();
        let overlapping = pieces.take_while(|piece| piece.key(0) < &range.end[..]);
        let stretches = overlapping.map(|it| (it, it.seek(&range.start)..it.seek(&range.end)));
        stretches.filter(|(_, indexes)| !indexes.is_empty())
    }
}

impl Sorted for Spill {
    fn count(&self, range: &KeyRange) -> Result<f64> {
        Ok(self.stretches(range).map(|(_, indexes)| indexes.len() as f64).sum())
    }

    fn sample(&self, space: Space, fraction: f64) -> Result<Option<Version>> {
        let whole = KeyRange::with_prefix(space, &[]);
        let Some((piece, indexes)) = self.stretches(&whole).max_by_key(|it| it.1.len()) else {
            return Ok(None);
        };
        Ok(Some(piece.entry(indexes.start + index_at(fraction, indexes.len()))?.to_version()))
    }
}

struct PieceWriter {
    file: OpenFile,
    buffer: Vec<u8>,
    /// The bytes in the file and in the buffer.
    written: usize,
    checksum: u32,
    offsets: Vec<u32>,
    fingerprints: Vec<Fingerprint>,
}

impl PieceWriter {
    fn new(directory: &SpillDirectory) -> Result<PieceWriter> {
        Ok(PieceWriter {
            file: directory.create_unlinked()?,
            buffer: Vec::new(),
            written: 0,
            checksum: 0,
            offsets: Vec::new(),
            fingerprints: Vec::new(),
        })
    }

    fn push(&mut self, entry: Entry<'_>) -> Result<()> {
        let offset = u32::try_from(self.written).map_err(|_| {
            let message = "one transaction wrote over 4 GB of versions of one row";
            Error::new(wakeline_types::SqlState::PROGRAM_LIMIT_EXCEEDED, message)
        })?;
        self.offsets.push(offset);
        self.fingerprints.push(Fingerprint::of(entry.key));
        let before = self.buffer.len();
        put_bytes(&mut self.buffer, entry.key);
        put_varint(&mut self.buffer, entry.stamp);
        self.buffer.push(entry.op as u8);
        put_bytes(&mut self.buffer, entry.value);
        self.written += self.buffer.len() - before;
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        OsDisk.write(&self.file, (self.written - self.buffer.len()) as u64, &self.buffer)?;
        self.checksum = crc32c_append(self.checksum, &self.buffer);
        self.buffer.clear();
        Ok(())
    }

    fn finish(mut self, last_key: &[u8]) -> Result<Piece> {
        let offsets_at = self.written;
        let before = self.buffer.len();
        self.buffer.extend(self.offsets.iter().flat_map(|offset| offset.to_ne_bytes()));
        self.buffer.extend(filter::build(&self.fingerprints));
        self.written += self.buffer.len() - before;
        self.flush()?;
        Ok(Piece {
            map: disk::map_file(&self.file.file, &self.file.path)?,
            count: self.offsets.len(),
            offsets_at,
            last_key: Key::new(last_key),
            checksum: self.checksum,
        })
    }
}
