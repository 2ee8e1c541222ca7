//! A consistent copy of the base, taken while folds and compaction go on. Files never change, so a
//! copy is one manifest and a hold on each of its files, which ends once that file has been read.

use std::sync::Arc;

use wakeline_types::Result;

use super::Base;
use super::files::{DataFile, FileSum, Files};
use crate::MANIFEST_FILE;

/// An iterator over the files of the copy.
pub struct BaseCopy {
    /// The checkpoint that the copy holds.
    pub checkpoint: Arc<[u8]>,
    /// The size of all the files together.
    pub size: u64,
    files: std::vec::IntoIter<FileCopy>,
}

pub struct FileCopy {
    /// Relative to the data directory.
    pub path: String,
    pub size: u64,
    content: Content,
    read: FileSum,
}

enum Content {
    Manifest(Vec<u8>),
    Data(Arc<Files>, Arc<DataFile>),
}

impl Base {
    pub fn copy(&self) -> BaseCopy {
        let manifest = self.manifest();
        let encoded = manifest.encode(self.files.next_number());
        let listing = FileCopy {
            path: MANIFEST_FILE.into(),
            size: encoded.len() as u64,
            content: Content::Manifest(encoded),
            read: FileSum::default(),
        };
        // The newest files go first, because compaction is likely to replace them soonest.
        let data = manifest.files().into_values().rev().map(|it| FileCopy::of(&self.files, it));
        let files: Vec<_> = data.chain([listing]).collect();
        BaseCopy {
            checkpoint: manifest.checkpoint.clone(),
            size: files.iter().map(|file| file.size).sum(),
            files: files.into_iter(),
        }
    }
}

impl Iterator for BaseCopy {
    type Item = FileCopy;

    fn next(&mut self) -> Option<FileCopy> {
        self.files.next()
    }
}

impl FileCopy {
    pub(super) fn of(files: &Arc<Files>, file: Arc<DataFile>) -> FileCopy {
        FileCopy {
            path: file.number.path(),
            size: file.sum().bytes,
            content: Content::Data(files.clone(), file),
            read: FileSum::default(),
        }
    }

    /// Fills `part` with the file's next bytes, which must not go beyond its size. The call that
    /// reaches the end fails if any of the file was damaged.
    pub fn read(&mut self, part: &mut [u8]) -> Result<()> {
        let offset = self.read.bytes;
        match &self.content {
            Content::Manifest(bytes) => {
                part.copy_from_slice(&bytes[offset as usize..][..part.len()])
            }
            Content::Data(files, file) => files.read(file, offset, part)?,
        }
        self.read.add(part);
        match &self.content {
            Content::Data(_, file) if self.read.bytes == self.size && self.read != file.sum() => {
                Err(file.number.damaged("its checksum does not match"))
            }
            _ => Ok(()),
        }
    }
}
