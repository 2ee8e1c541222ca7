//! Sorted runs of versions in unlinked temporary files. The files are mapped, so they use page
//! cache and no heap. They are unlinked, so a crash leaves nothing behind.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use memmap2::Mmap;
use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{IoContext, Result, disk};

use crate::version::Entry;
use crate::{Key, KeyRange, Op};

/// The size at which a run starts a new file. It bounds the offsets and fingerprints that are held
/// in memory while a file is written.
const PIECE_BYTES: usize = 32 << 20;
/// The Bloom filter has 16 bits for each key, which gives about one false positive in 200.
const KEYS_PER_FILTER_WORD: usize = 4;

/// A key's hash, for the Bloom filters.
#[derive(Clone, Copy)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(key: &[u8]) -> Fingerprint {
        let mixed = u64::from(crc32c::crc32c(key)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Fingerprint(mixed ^ mixed >> 29)
    }

    fn word(self, words: usize) -> usize {
        (((self.0 >> 32) * words as u64) >> 32) as usize
    }

    fn bits(self) -> u64 {
        (0..5).fold(0, |bits, probe| bits | 1 << (self.0 >> (6 * probe) & 63))
    }
}

/// One file of a run. It holds the entries, then the offset of each entry, then a Bloom filter.
struct Piece {
    map: Mmap,
    count: usize,
    offsets_at: usize,
    last_key: Key,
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
        let words = self.map[self.offsets_at + 4 * self.count..].as_chunks().0;
        let word = u64::from_ne_bytes(words[fingerprint.word(words.len())]);
        word & fingerprint.bits() == fingerprint.bits()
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

/// A sorted run: one or more pieces whose key ranges ascend and do not overlap.
pub(crate) struct Run {
    pieces: Vec<Piece>,
    /// The number of rounds of merging that produced this run.
    pub level: u32,
}

impl Run {
    /// Writes `entries`, which must be in key order, as a run. Returns `None` if there are none.
    pub fn write<'a>(
        directory: &Path,
        level: u32,
        entries: impl Iterator<Item = Result<Entry<'a>>>,
    ) -> Result<Option<Run>> {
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
                writer.push(entry).on("write a temporary file in", directory)?;
                last_key = entry.key;
            }
            pieces.push(writer.finish(directory, last_key)?);
        }
        Ok((!pieces.is_empty()).then_some(Run { pieces, level }))
    }

    /// Appends `later` to this run if all of its keys come after this run's keys. Otherwise returns
    /// `later` to the caller. A sorted load always appends, and so never has to merge runs.
    pub fn extend(&mut self, later: Run) -> Option<Run> {
        if !self.ends_before(later.pieces[0].key(0)) {
            return Some(later);
        }
        self.pieces.extend(later.pieces);
        None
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

struct PieceWriter {
    file: BufWriter<File>,
    written: usize,
    offsets: Vec<u32>,
    fingerprints: Vec<Fingerprint>,
    head: Vec<u8>,
}

impl PieceWriter {
    fn new(directory: &Path) -> Result<PieceWriter> {
        let file = tempfile::tempfile_in(directory).on("create a temporary file in", directory)?;
        let file = BufWriter::with_capacity(256 << 10, file);
        Ok(PieceWriter {
            file,
            written: 0,
            offsets: Vec::new(),
            fingerprints: Vec::new(),
            head: Vec::new(),
        })
    }

    fn push(&mut self, entry: Entry<'_>) -> std::io::Result<()> {
        let offset = u32::try_from(self.written).map_err(|_| {
            std::io::Error::other("one transaction wrote over 4 GB of versions of one row")
        })?;
        self.offsets.push(offset);
        self.fingerprints.push(Fingerprint::of(entry.key));
        self.head.clear();
        put_bytes(&mut self.head, entry.key);
        put_varint(&mut self.head, entry.stamp);
        self.head.push(entry.op as u8);
        put_varint(&mut self.head, entry.value.len() as u64);
        self.written += self.head.len() + entry.value.len();
        self.file.write_all(&self.head)?;
        self.file.write_all(entry.value)
    }

    fn finish(mut self, directory: &Path, last_key: &[u8]) -> Result<Piece> {
        let count = self.offsets.len();
        let mut filter = vec![0u64; count.div_ceil(KEYS_PER_FILTER_WORD)];
        for fingerprint in &self.fingerprints {
            let word = fingerprint.word(filter.len());
            filter[word] |= fingerprint.bits();
        }
        let offsets = self.offsets.iter().flat_map(|offset| offset.to_ne_bytes());
        let index: Vec<u8> =
            offsets.chain(filter.iter().flat_map(|word| word.to_ne_bytes())).collect();
        let written = self.file.write_all(&index).and_then(|()| self.file.flush());
        written.on("write a temporary file in", directory)?;
        Ok(Piece {
            map: disk::map_file(self.file.get_ref(), directory)?,
            count,
            offsets_at: self.written,
            last_key: Key::new(last_key),
        })
    }
}
