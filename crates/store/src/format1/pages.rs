//! The pages of LMDB's file. They have no checksums, so everything that is read is validated.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use wakeline_types::{Error, IoContext, Result};

use super::DATA_FILE;

pub(super) type PageNo = u64;
/// Describes what is wrong with a page, in words that complete the sentence "page N ...".
pub(super) type Fault = String;

const MAGIC: u32 = 0xBEEF_C0DE;
const VERSION: u32 = 1;
const PAGE_HEADER_BYTES: usize = 16;
const NODE_HEADER_BYTES: usize = 8;
const TREE_BYTES: usize = 48;
const META_BYTES: usize = 152;
/// The first two pages are the meta pages, which transactions write alternately.
pub(super) const FIRST_DATA_PAGE: PageNo = 2;
const NO_PAGE: PageNo = u64::MAX;
/// The greatest tree depth that LMDB's cursors support.
const MAX_DEPTH: u16 = 32;

const BRANCH_PAGE: u16 = 1;
const LEAF_PAGE: u16 = 2;
const OVERFLOW_PAGE: u16 = 4;
const META_PAGE: u16 = 8;
/// Flags of a leaf's node: its value is on overflow pages, or is the root of a named table.
pub(super) const LARGE_VALUE: u16 = 1;
pub(super) const TABLE_VALUE: u16 = 2;
const INTEGER_KEYS: u16 = 8;
/// The size of the map that format 1 was written through, and so the most that its file holds.
const MAP_BYTES: usize = 1 << 40;

// LMDB writes its structures in native byte order. Callers of these functions have checked the
// bounds.
fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes(bytes[at..].as_chunks().0[0])
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(bytes[at..].as_chunks().0[0])
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_ne_bytes(bytes[at..].as_chunks().0[0])
}

pub(super) fn damaged(why: impl std::fmt::Display) -> Error {
    crate::damaged(DATA_FILE, why)
}

#[derive(Clone, Copy)]
pub(super) struct Tree {
    pub root: Option<PageNo>,
    pub depth: u16,
    pub entries: u64,
}

impl Tree {
    pub fn parse(bytes: &[u8], flags: u16) -> Option<Tree> {
        let bytes: &[u8; TREE_BYTES] = bytes.try_into().ok()?;
        let root = Some(u64_at(bytes, 40)).filter(|root| *root != NO_PAGE);
        let depth = u16_at(bytes, 6);
        let entries = u64_at(bytes, 32);
        let valid =
            u16_at(bytes, 4) == flags && depth <= MAX_DEPTH && root.is_some() == (depth > 0);
        valid.then_some(Tree { root, depth, entries })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Meta {
    pub page_bytes: usize,
    pub free_list: Tree,
    /// Holds the root of each named table.
    pub tables: Tree,
    pub last_page: PageNo,
    transaction: u64,
}

impl Meta {
    fn read(file: &File, number: PageNo, offset: u64) -> Result<Meta> {
        let mut bytes = [0; META_BYTES];
        file.read_exact_at(&mut bytes, offset)
            .map_err(|cause| damaged(format_args!("page {number} cannot be read: {cause}")))?;
        Meta::parse(&bytes, number)
            .ok_or_else(|| damaged(format_args!("page {number} is not a valid meta page")))
    }

    fn parse(bytes: &[u8; META_BYTES], number: PageNo) -> Option<Meta> {
        let meta = Meta {
            page_bytes: u32_at(bytes, 40) as usize,
            free_list: Tree::parse(&bytes[40..][..TREE_BYTES], INTEGER_KEYS)?,
            tables: Tree::parse(&bytes[88..][..TREE_BYTES], 0)?,
            last_page: u64_at(bytes, 136),
            transaction: u64_at(bytes, 144),
        };
        let valid = (u64_at(bytes, 0), u16_at(bytes, 10)) == (number, META_PAGE)
            && (u32_at(bytes, 16), u32_at(bytes, 20)) == (MAGIC, VERSION)
            && meta.page_bytes.is_power_of_two()
            && (512..=1 << 16).contains(&meta.page_bytes)
            && meta.last_page < (MAP_BYTES / meta.page_bytes) as u64
            && (meta.transaction % 2 == number || meta.transaction == 0);
        valid.then_some(meta)
    }
}

pub(super) struct Pages {
    file: File,
    pub file_bytes: u64,
    /// The newer of the two meta pages.
    pub meta: Meta,
}

impl Pages {
    pub fn open(path: &Path) -> Result<Pages> {
        let file = File::open(path).on("open file", path)?;
        let file_bytes = file.metadata().on("measure", path)?.len();
        let even = Meta::read(&file, 0, 0)?;
        let odd = Meta::read(&file, 1, even.page_bytes as u64)?;
        // LMDB uses the meta page with the higher transaction number, so damage to that number
        // could bring back an old state.
        if even.transaction.abs_diff(odd.transaction) > 1 || even.page_bytes != odd.page_bytes {
            return Err(damaged("its meta pages, 0 and 1, disagree"));
        }
        let meta = if odd.transaction > even.transaction { odd } else { even };
        Ok(Pages { file, file_bytes, meta })
    }

    pub fn offset_of(&self, number: PageNo) -> u64 {
        number.saturating_mul(self.meta.page_bytes as u64)
    }

    pub fn damage_at(&self, number: PageNo, table: &str, fault: &str) -> Error {
        let offset = self.offset_of(number);
        damaged(format_args!("page {number} (byte {offset}, table \"{table}\") {fault}"))
    }

    fn read(&self, number: PageNo, kind: u16, length: usize) -> Result<Vec<u8>, Fault> {
        if self.offset_of(number).saturating_add(length as u64) > self.file_bytes {
            return Err("goes beyond the end of the file".into());
        }
        let mut bytes = vec![0; length];
        self.file
            .read_exact_at(&mut bytes, self.offset_of(number))
            .map_err(|cause| format!("cannot be read: {cause}"))?;
        match (u64_at(&bytes, 0), u16_at(&bytes, 10)) == (number, kind) {
            true => Ok(bytes),
            false => Err("has an invalid header".into()),
        }
    }

    pub fn read_tree_page(&self, number: PageNo, is_leaf: bool) -> Result<TreePage, Fault> {
        let kind = if is_leaf { LEAF_PAGE } else { BRANCH_PAGE };
        self.read(number, kind, self.meta.page_bytes).map(|bytes| TreePage { bytes, is_leaf })
    }

    /// Reads a value that is stored on overflow pages. Returns the value and its number of pages.
    pub fn read_large_value(&self, first: PageNo, length: usize) -> Result<(Vec<u8>, u64), Fault> {
        let pages = u32_at(&self.read(first, OVERFLOW_PAGE, PAGE_HEADER_BYTES)?, 12) as usize;
        if PAGE_HEADER_BYTES + length > pages * self.meta.page_bytes {
            return Err("begins a value that is longer than its pages".into());
        }
        let mut value = self.read(first, OVERFLOW_PAGE, PAGE_HEADER_BYTES + length)?;
        value.drain(..PAGE_HEADER_BYTES);
        Ok((value, pages as u64))
    }
}

pub(super) struct TreePage {
    bytes: Vec<u8>,
    is_leaf: bool,
}

pub(super) struct Node<'a> {
    pub key: &'a [u8],
    pub flags: u16,
    /// In a leaf, the value's length. In a branch, the low half of the child's number.
    pub size: u32,
    /// The value, or the number of its first overflow page.
    pub data: &'a [u8],
}

impl Node<'_> {
    pub fn child(&self) -> PageNo {
        u64::from(self.flags) << 32 | u64::from(self.size)
    }

    pub fn overflow_page(&self) -> PageNo {
        u64_at(self.data, 0)
    }
}

impl TreePage {
    /// Parses the page's nodes. A valid page has at least one.
    pub fn nodes(&self) -> Result<Vec<Node<'_>>, Fault> {
        // The nodes' offsets end at `lower`, and the nodes begin at `upper`.
        let lower = usize::from(u16_at(&self.bytes, 12));
        let upper = usize::from(u16_at(&self.bytes, 14));
        if lower <= PAGE_HEADER_BYTES || lower % 2 == 1 || lower > upper || upper > self.bytes.len()
        {
            return Err("has an invalid header".into());
        }
        let offsets = (PAGE_HEADER_BYTES..lower).step_by(2).map(|at| u16_at(&self.bytes, at));
        let node = |offset: usize| self.node_at(offset).filter(|_| offset >= upper);
        offsets
            .map(|offset| node(offset.into()).ok_or_else(|| "has an entry out of bounds".into()))
            .collect()
    }

    fn node_at(&self, offset: usize) -> Option<Node<'_>> {
        let (header, rest) = self.bytes.get(offset..)?.split_at_checked(NODE_HEADER_BYTES)?;
        let size = u32_at(header, 0);
        let flags = u16_at(header, 4);
        let (key, rest) = rest.split_at_checked(u16_at(header, 6).into())?;
        let data_bytes = match self.is_leaf {
            false => 0,
            true if flags == LARGE_VALUE => size_of::<PageNo>(),
            true => size as usize,
        };
        Some(Node { key, flags, size, data: rest.get(..data_bytes)? })
    }
}
