//! The manifest: the list of everything that the base holds. Replacing its file is the only step
//! that changes the base, so every change is atomic. `docs/formats.md` has its layout.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use wakeline_types::checksum::crc32c;
use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{CommitNo, Error, IoContext, Lsn, Oid, Result, SqlState};

use super::block::BlockRef;
use super::extent::{Extent, Garbage, Run, Summary};
use super::files::{DataFile, FileNo, FileSum};
use crate::{Key, MANIFEST_FILE, Space, damaged};

const MAGIC: &[u8] = b"wakeline store ";
const VERSION: u8 = b'2';

/// A commit that dropped a space, or with [`Space::whole`] a database. Its runs stay until the
/// horizon reaches that commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Retirement {
    pub space: Space,
    pub commit: CommitNo,
}

#[derive(Clone, Default)]
pub(super) struct Manifest {
    /// The base reflects no log beyond this position: neither a commit, nor a horizon by which
    /// versions have been removed.
    pub high_water: Lsn,
    /// The caller's checkpoint. It is empty before the first fold.
    pub checkpoint: Arc<[u8]>,
    pub retirements: Vec<Retirement>,
    /// The runs of each space, newest first. Of one key's versions, a newer run has the newer ones.
    pub spaces: BTreeMap<Space, Arc<[Run]>>,
}

impl Manifest {
    pub fn runs(&self, space: Space) -> &[Run] {
        self.spaces.get(&space).map_or(&[], |runs| runs)
    }

    /// Replaces the runs of `space` at `places` with `new`.
    pub fn splice(&mut self, space: Space, places: std::ops::Range<usize>, new: Option<Run>) {
        let mut runs = self.runs(space).to_vec();
        runs.splice(places, new);
        if runs.is_empty() {
            self.spaces.remove(&space);
        } else {
            self.spaces.insert(space, runs.into());
        }
    }

    pub fn extents(&self) -> impl Iterator<Item = &Arc<Extent>> {
        self.spaces.values().flat_map(|runs| extents_of(runs))
    }

    pub fn files(&self) -> BTreeMap<FileNo, Arc<DataFile>> {
        self.extents().map(|extent| (extent.file.number, extent.file.clone())).collect()
    }

    /// `next_file` is above the number of every file that has been made.
    pub fn encode(&self, next_file: FileNo) -> Vec<u8> {
        let mut body = Vec::new();
        put_numbers(&mut body, [self.high_water.0, next_file.0]);
        put_bytes(&mut body, &self.checkpoint);
        put_list(&mut body, self.retirements.iter(), |out, Retirement { space, commit }| {
            put_numbers(out, [space.database.0.into(), space.id.0.into(), commit.0]);
        });
        put_list(&mut body, self.files().values(), |out, file| {
            put_numbers(out, [file.number.0, file.sum().bytes, file.sum().checksum.into()]);
        });
        put_list(&mut body, self.spaces.iter(), |out, (space, runs)| {
            put_numbers(out, [space.database.0.into(), space.id.0.into()]);
            put_list(out, runs.iter(), |out, run| {
                put_list(out, run.iter(), |out, extent| put_extent(out, extent));
            });
        });
        let mut file = [MAGIC, &[VERSION, b'\n'], &body].concat();
        file.extend(crc32c(&file).to_le_bytes());
        file
    }

    /// Reads the manifest of a data directory. Returns it with the number for the next file.
    pub fn read(data_directory: &Path) -> Result<(Manifest, FileNo)> {
        let path = data_directory.join(MANIFEST_FILE);
        if !path.try_exists().on("open file", &path)? {
            return Err(damaged(MANIFEST_FILE, "it is missing"));
        }
        let file = std::fs::read(&path).on("read file", &path)?;
        let verified = file
            .split_last_chunk()
            .filter(|(content, checksum)| crc32c(content) == u32::from_le_bytes(**checksum));
        match verified.and_then(|(content, _)| content.strip_prefix(MAGIC)) {
            None => Err(damaged(MANIFEST_FILE, "its checksum does not match")),
            Some([VERSION, b'\n', body @ ..]) => Manifest::decode(&mut Decoder(body))
                .map_err(|cause| damaged(MANIFEST_FILE, &cause.message)),
            Some(_) => {
                let message = format!("file \"{MANIFEST_FILE}\" has a later format version than 2");
                Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .hint("Use the release of Wakeline that wrote it, or a later one."))
            }
        }
    }

    fn decode(input: &mut Decoder<'_>) -> Result<(Manifest, FileNo)> {
        let high_water = Lsn(input.varint()?);
        let next_file = FileNo(input.varint()?);
        let checkpoint = input.bytes()?.into();
        let retirements = list(input, |input| {
            Ok(Retirement { space: space(input)?, commit: CommitNo(input.varint()?) })
        })?;
        let files = list(input, |input| {
            let number = FileNo(input.varint()?);
            let sum = FileSum { bytes: input.varint()?, checksum: input.number()? };
            Ok((number, DataFile::finished(number, sum)))
        })?;
        let spaces = list(input, |input| {
            let run = |input: &mut Decoder<'_>| list(input, |input| extent(input, &files));
            Ok((space(input)?, list(input, run)?))
        })?;
        Ok((Manifest { high_water, checkpoint, retirements, spaces }, next_file))
    }
}

pub(super) fn extents_of(runs: &[Run]) -> impl Iterator<Item = &Arc<Extent>> {
    runs.iter().flat_map(|run| run.iter())
}

fn put_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    for number in numbers {
        put_varint(out, number);
    }
}

fn put_list<T>(
    out: &mut Vec<u8>,
    items: impl ExactSizeIterator<Item = T>,
    put: impl Fn(&mut Vec<u8>, T),
) {
    put_varint(out, items.len() as u64);
    for item in items {
        put(out, item);
    }
}

fn list<'a, T, List: FromIterator<T>>(
    input: &mut Decoder<'a>,
    item: impl Fn(&mut Decoder<'a>) -> Result<T>,
) -> Result<List> {
    (0..input.varint()?).map(|_| item(input)).collect()
}

fn space(input: &mut Decoder<'_>) -> Result<Space> {
    Ok(Space { database: Oid(input.number()?), id: Oid(input.number()?) })
}

fn put_extent(out: &mut Vec<u8>, Extent { file, offset, summary, .. }: &Extent) {
    put_numbers(out, [file.number.0, *offset]);
    put_bytes(out, &summary.first_key);
    put_bytes(out, &summary.last_key);
    put_numbers(
        out,
        [summary.last_stamp, summary.versions, summary.plain_bytes, summary.large_bytes],
    );
    let Garbage { versions, oldest, newest, deletions, large_bytes } = summary.garbage;
    put_numbers(out, [versions, oldest.0, newest.0, deletions, large_bytes]);
    summary.root.encode(out);
}

fn extent(input: &mut Decoder<'_>, files: &BTreeMap<FileNo, Arc<DataFile>>) -> Result<Arc<Extent>> {
    let file = files.get(&FileNo(input.varint()?));
    let file = file.ok_or_else(|| Error::corrupt("an extent is in a file that is not listed"))?;
    let offset = input.varint()?;
    let summary = Summary {
        first_key: Key::new(input.bytes()?),
        last_key: Key::new(input.bytes()?),
        last_stamp: input.varint()?,
        versions: input.varint()?,
        plain_bytes: input.varint()?,
        large_bytes: input.varint()?,
        garbage: Garbage {
            versions: input.varint()?,
            oldest: CommitNo(input.varint()?),
            newest: CommitNo(input.varint()?),
            deletions: input.varint()?,
            large_bytes: input.varint()?,
        },
        root: BlockRef::decode(input)?,
    };
    Ok(Extent::new(file.clone(), offset, summary))
}
