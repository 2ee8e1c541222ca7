//! Writes and reads each kind of object. Every method blocks on the bucket.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use wakeline_bucket::{Access, Bucket, Creation};
use wakeline_settings::ArchiveUrl;
use wakeline_timeline::History;
use wakeline_types::sealed::Format;
use wakeline_types::{Error, Lsn, Result, SqlState};

use crate::layout::{self, BackupDescription, BackupId, BlockSize, Identity, PART_BYTES, Piece};

/// The quickest level costs a commit least, and saves most of what any level would.
const COMPRESSION_LEVEL: i32 = 1;
const POSITION_BYTES: usize = size_of::<u64>();

#[derive(Clone)]
pub(crate) struct Repository {
    pub url: ArchiveUrl,
    pub bucket: Arc<dyn Bucket>,
}

pub(crate) struct PieceContent {
    pub log: Vec<u8>,
    /// The archive had every block before this when the piece was written. Several blocks are uploaded at
    /// once, so only this tells one that was lost from one that never arrived.
    pub complete_to: Lsn,
}

pub(crate) fn wrong_archive(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

impl Repository {
    pub fn open(url: &ArchiveUrl, access: Access) -> Result<Repository> {
        Ok(Repository { url: url.clone(), bucket: wakeline_bucket::open(url, access)? })
    }

    pub fn missing(&self, name: &str) -> Error {
        let message = format!("the archive at {} lacks \"{name}\"", self.url);
        Error::new(SqlState::UNDEFINED_FILE, message)
            .hint("Check the URL, and that nothing else removes objects from the archive.")
    }

    pub fn damaged(&self, name: &str, why: impl std::fmt::Display) -> Error {
        Error::corrupt(format!("\"{name}\" in the archive at {} is damaged: {why}", self.url))
            .hint("Put back a sound copy of it. wakeline check --archive lists all the damage.")
    }

    /// Creates an object. One that exists will do if `is_same` says so, as after a try whose answer was lost.
    fn write_once(
        &self,
        name: &str,
        content: Vec<u8>,
        is_same: impl FnOnce() -> Result<Option<bool>>,
    ) -> Result<()> {
        if self.bucket.create(name, content)? == Creation::Created {
            return Ok(());
        }
        match is_same()? {
            Some(true) => Ok(()),
            Some(false) => Err(wrong_archive(format!(
                "the archive at {} has other bytes as \"{name}\"",
                self.url
            ))
            .detail("Two servers have written different log on one timeline.")
            .hint("A data directory that was copied needs an archive_url of its own.")),
            None => {
                let message = format!("\"{name}\" was being written or removed by someone else");
                Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message))
            }
        }
    }

    fn write_document(&self, name: &str, sealed: Vec<u8>) -> Result<()> {
        let is_same = || Ok(self.bucket.read(name)?.map(|theirs| theirs == sealed));
        self.write_once(name, sealed.clone(), is_same)
    }

    fn read_document<T: DeserializeOwned>(&self, name: &str, format: Format) -> Result<Option<T>> {
        let open = |bytes: Vec<u8>| {
            format.open(&bytes, name.as_ref()).map_err(|error| match error.code {
                SqlState::DATA_CORRUPTED => self.damaged(name, "it fails its checksum"),
                _ => error,
            })
        };
        self.bucket.read(name)?.map(open).transpose()
    }

    fn compress(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let compress = || {
            let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
            compressor.include_checksum(true)?;
            compressor.compress(bytes)
        };
        compress().map_err(|cause| {
            Error::new(SqlState::INTERNAL_ERROR, format!("could not compress: {cause}"))
        })
    }

    fn read_compressed(&self, name: &str, bytes_max: usize) -> Result<Option<Vec<u8>>> {
        let expand = |bytes: Vec<u8>| zstd::bulk::decompress(&bytes, bytes_max);
        self.bucket.read(name)?.map(expand).transpose().map_err(|cause| self.damaged(name, cause))
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        self.read_document(layout::IDENTITY, layout::IDENTITY_FORMAT)
    }

    /// The identity of an archive that must already be in use.
    pub fn require_identity(&self) -> Result<Identity> {
        self.identity()?.ok_or_else(|| {
            Error::new(SqlState::UNDEFINED_FILE, format!("there is no archive at {}", self.url))
                .hint("Give the URL exactly as archive_url has it.")
        })
    }

    pub fn write_identity(&self, identity: Identity) -> Result<()> {
        self.write_document(layout::IDENTITY, layout::IDENTITY_FORMAT.seal(&identity))
    }

    pub fn write_timeline(&self, history: &History) -> Result<()> {
        self.write_document(&layout::timeline_name(history), layout::TIMELINE_FORMAT.seal(history))
    }

    /// The history of the timeline that supersedes all the others in the archive.
    pub fn newest_timeline(&self) -> Result<Option<History>> {
        let mut names = self.bucket.list(layout::TIMELINES)?;
        // A name begins with the timeline's number, and only the highest number can win.
        let number = |name: &str| u32::from_str_radix(name.split(['/', '-']).nth(1)?, 16).ok();
        let highest = names.iter().filter_map(|name| number(name)).max();
        names.retain(|name| highest.is_some() && number(name) == highest);
        let mut newest = None::<History>;
        for name in names {
            let history = self.read_document::<History>(&name, layout::TIMELINE_FORMAT)?;
            let history = history.ok_or_else(|| self.missing(&name))?;
            if newest.as_ref().is_none_or(|newest| history.supersedes(newest)) {
                newest = Some(history);
            }
        }
        Ok(newest)
    }

    pub fn pieces(&self, folder: &str, size: BlockSize) -> Result<Vec<Piece>> {
        Ok(self.bucket.list(folder)?.iter().filter_map(|name| Piece::parse(name, size)).collect())
    }

    pub fn write_piece(&self, piece: Piece, content: PieceContent) -> Result<()> {
        let PieceContent { log: mut bytes, complete_to } = content;
        let log_bytes = bytes.len();
        bytes.extend(complete_to.0.to_le_bytes());
        let is_same = || Ok(self.read_piece(piece)?.map(|theirs| theirs.log == bytes[..log_bytes]));
        self.write_once(&piece.name(), self.compress(&bytes)?, is_same)
    }

    pub fn read_piece(&self, piece: Piece) -> Result<Option<PieceContent>> {
        let name = piece.name();
        let log_bytes = piece.end.bytes_since(piece.start) as usize;
        let Some(mut log) = self.read_compressed(&name, log_bytes + POSITION_BYTES)? else {
            return Ok(None);
        };
        let position = log.get(log_bytes..).and_then(|rest| rest.try_into().ok());
        let position = position.ok_or_else(|| self.damaged(&name, "it is too short"))?;
        log.truncate(log_bytes);
        Ok(Some(PieceContent { log, complete_to: Lsn(u64::from_le_bytes(position)) }))
    }

    pub fn write_part(&self, id: BackupId, number: u32, bytes: &[u8]) -> Result<()> {
        let is_same = || Ok(Some(self.read_part(id, number)? == bytes));
        self.write_once(&id.part_name(number), self.compress(bytes)?, is_same)
    }

    pub fn read_part(&self, id: BackupId, number: u32) -> Result<Vec<u8>> {
        let name = id.part_name(number);
        self.read_compressed(&name, PART_BYTES)?.ok_or_else(|| self.missing(&name))
    }

    pub fn write_backup(&self, backup: &BackupDescription) -> Result<()> {
        self.write_document(&backup.id.description_name(), layout::BACKUP_FORMAT.seal(backup))
    }

    /// Reads the description of every backup, from the oldest backup to the newest. One that is damaged
    /// goes to `on_damage`, so that it does not hide the others.
    pub fn backups(&self, mut on_damage: impl FnMut(Error)) -> Result<Vec<BackupDescription>> {
        let mut backups = Vec::<BackupDescription>::new();
        for name in self.bucket.list(layout::BACKUPS)? {
            match self.read_document::<BackupDescription>(&name, layout::BACKUP_FORMAT) {
                Err(damage) if damage.code == SqlState::DATA_CORRUPTED => on_damage(damage),
                found => backups.extend(found?),
            }
        }
        backups.sort_by_key(|backup| (backup.end, backup.finished));
        Ok(backups)
    }
}
