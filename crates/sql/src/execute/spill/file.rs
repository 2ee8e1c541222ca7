//! An operator's temporary file.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::vec;

use wakeline_types::checksum::crc32c;
use wakeline_types::codec::{Decoder, put_bytes};
use wakeline_types::temporary::{Purpose, TemporarySpace};
use wakeline_types::{Error, IoContext, Result, SqlState};
use wakeline_value::{Value, packed};

use crate::context::Context;
use crate::execute::{Operator, Row};

/// Blocks are gathered into writes of this size.
const WRITE_BYTES: usize = 256 << 10;
/// The size at which a block of a tape is full.
pub const TAPE_BLOCK_BYTES: usize = 16 << 10;

/// Where a block lies in its file.
#[derive(Clone, Copy)]
pub struct Block {
    offset: u64,
    length: u32,
    checksum: u32,
}

/// Clones share the same file.
#[derive(Clone)]
pub struct SpillFile(Rc<RefCell<Contents>>);

struct Contents {
    file: File,
    space: TemporarySpace,
    written_bytes: u64,
    unwritten: Vec<u8>,
}

impl SpillFile {
    pub fn create(context: &Context) -> Result<SpillFile> {
        let space = context.engine.temporary_space(Purpose::Ordinary);
        let file = space.create_file()?;
        let contents = Contents { file, space, written_bytes: 0, unwritten: Vec::new() };
        Ok(SpillFile(Rc::new(contents.into())))
    }

    pub fn append(&self, bytes: &[u8]) -> Result<Block> {
        let contents = &mut *self.0.borrow_mut();
        let offset = contents.written_bytes + contents.unwritten.len() as u64;
        contents.unwritten.extend_from_slice(bytes);
        if contents.unwritten.len() >= WRITE_BYTES {
            contents.write()?;
        }
        let too_large = |_| {
            Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "a row is too large for a temporary file")
        };
        let length = bytes.len().try_into().map_err(too_large)?;
        Ok(Block { offset, length, checksum: crc32c(bytes) })
    }

    /// Replaces `bytes` with the contents of `block`.
    pub fn read(&self, block: Block, bytes: &mut Vec<u8>) -> Result<()> {
        let Contents { file, space, written_bytes, unwritten } = &*self.0.borrow();
        let length = block.length as usize;
        bytes.resize(length, 0);
        match block.offset.checked_sub(*written_bytes) {
            Some(start) => bytes.copy_from_slice(&unwritten[start as usize..][..length]),
            None => file
                .read_exact_at(bytes, block.offset)
                .on("read a temporary file in", space.directory())?,
        }
        if crc32c(bytes) != block.checksum {
            return Err(
                Error::corrupt("a temporary file of a query is damaged").hint("Check the disk.")
            );
        }
        Ok(())
    }
}

impl Contents {
    fn write(&mut self) -> Result<()> {
        let bytes = self.unwritten.len();
        self.space.take(bytes, "Free some space, raise work_mem, or ask for fewer rows.")?;
        let written = self.file.write_all_at(&self.unwritten, self.written_bytes);
        written.on("write a temporary file in", self.space.directory())?;
        self.written_bytes += bytes as u64;
        self.unwritten.clear();
        self.unwritten.shrink_to(2 * WRITE_BYTES);
        Ok(())
    }
}

/// Rows that are written once, and then read once in the same order. Several tapes can share a file.
pub struct Tape {
    file: SpillFile,
    blocks: Vec<Block>,
    last: Vec<u8>,
}

impl Tape {
    pub fn new(file: &SpillFile) -> Tape {
        Tape { file: file.clone(), blocks: Vec::new(), last: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty() && self.last.is_empty()
    }

    pub fn push(&mut self, row: &[Value]) -> Result<()> {
        packed::pack(row, &mut self.last);
        self.write_if_full()
    }

    /// Adds bytes for [`TapeReader::next_record`]. A tape holds either records or rows.
    pub fn push_record(&mut self, record: &[u8]) -> Result<()> {
        put_bytes(&mut self.last, record);
        self.write_if_full()
    }

    fn write_if_full(&mut self) -> Result<()> {
        if self.last.len() >= TAPE_BLOCK_BYTES {
            self.blocks.push(self.file.append(&self.last)?);
            self.last.clear();
        }
        Ok(())
    }

    pub fn rewind(mut self) -> Result<TapeReader> {
        if !self.last.is_empty() {
            self.blocks.push(self.file.append(&self.last)?);
        }
        Ok(TapeReader {
            file: self.file,
            blocks: self.blocks.into_iter(),
            block: Vec::new(),
            offset: 0,
        })
    }
}

pub struct TapeReader {
    file: SpillFile,
    blocks: vec::IntoIter<Block>,
    block: Vec<u8>,
    offset: usize,
}

impl TapeReader {
    pub fn next_record(&mut self, context: &Context) -> Result<Option<&[u8]>> {
        self.read(context, Decoder::bytes)
    }

    #[inline]
    fn read<'a, T>(
        &'a mut self,
        context: &Context,
        decode: impl FnOnce(&mut Decoder<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.offset == self.block.len() {
            context.backend.check()?;
            let Some(block) = self.blocks.next() else { return Ok(None) };
            self.file.read(block, &mut self.block)?;
            self.offset = 0;
        }
        let mut input = Decoder(&self.block[self.offset..]);
        let decoded = decode(&mut input)?;
        self.offset = self.block.len() - input.0.len();
        Ok(Some(decoded))
    }
}

impl Operator for TapeReader {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        Ok(self.read(context, |input| packed::unpack(input, row))?.is_some())
    }
}
