//! Writes a tar archive as a stream of bounded pieces.

use tar::{EntryType, Header};
use wakeline_types::{Error, Result, SqlState, Timestamp};

/// The most bytes that are passed to the output in one call.
pub const PIECE_BYTES: usize = 256 << 10;

pub(crate) const BLOCK_BYTES: usize = 512;

/// The longest path in an archive. `pg_basebackup` supports none of tar's extensions for longer
/// paths.
pub(crate) const MAX_PATH_BYTES: usize = 98;

pub(crate) struct ArchiveWriter<'a> {
    out: &'a mut dyn FnMut(&[u8]) -> Result<()>,
    piece: Vec<u8>,
    filled: usize,
    unix_seconds: u64,
}

impl<'a> ArchiveWriter<'a> {
    pub fn new(piece_bytes: usize, out: &'a mut dyn FnMut(&[u8]) -> Result<()>) -> Self {
        let unix_seconds = (Timestamp::now().unix_micros() / 1_000_000).unsigned_abs();
        ArchiveWriter { out, piece: vec![0; piece_bytes], filled: 0, unix_seconds }
    }

    pub fn directory(&mut self, path: &str) -> Result<()> {
        self.header(path, EntryType::Directory, 0)
    }

    /// Adds a file of `size` bytes. `fill` is called with one buffer after another, and must fill
    /// each with the next bytes.
    pub fn file(
        &mut self,
        path: &str,
        size: u64,
        fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.header(path, EntryType::Regular, size)?;
        self.append(size, fill)?;
        self.zeros(size.next_multiple_of(BLOCK_BYTES as u64) - size)
    }

    pub fn finish(mut self) -> Result<()> {
        self.zeros(2 * BLOCK_BYTES as u64)?;
        (self.out)(&self.piece[..self.filled])
    }

    fn header(&mut self, path: &str, kind: EntryType, size: u64) -> Result<()> {
        if path.len() > MAX_PATH_BYTES {
            let message = format!("file name \"{path}\" is too long for a base backup");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint(format!("Rename it, so that its path has at most {MAX_PATH_BYTES} bytes.")));
        }
        // Clients recognise a directory by its trailing slash.
        let (name, mode) =
            if kind.is_dir() { (format!("{path}/"), 0o700) } else { (path.to_owned(), 0o600) };
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_mtime(self.unix_seconds);
        header.set_cksum();
        self.append(BLOCK_BYTES as u64, copying(header.as_bytes()))
    }

    fn zeros(&mut self, count: u64) -> Result<()> {
        self.append(count, |part| {
            part.fill(0);
            Ok(())
        })
    }

    fn append(
        &mut self,
        mut left: u64,
        mut fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        while left > 0 {
            if self.filled == self.piece.len() {
                (self.out)(&self.piece)?;
                self.filled = 0;
            }
            let length = left.min((self.piece.len() - self.filled) as u64) as usize;
            fill(&mut self.piece[self.filled..][..length])?;
            self.filled += length;
            left -= length as u64;
        }
        Ok(())
    }
}

/// Returns a `fill` function that copies from `content`.
pub(crate) fn copying(mut content: &[u8]) -> impl FnMut(&mut [u8]) -> Result<()> {
    move |part| {
        let (next, rest) = content.split_at(part.len());
        part.copy_from_slice(next);
        content = rest;
        Ok(())
    }
}
