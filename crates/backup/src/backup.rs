//! What goes into a base backup, and in which order.

use std::fs;
use std::sync::Arc;

use wakeline_engine::{BackupStart, Engine, control};
use wakeline_slots::LogHold;
use wakeline_store::BaseCopy;
use wakeline_timeline::History;
use wakeline_types::{Backend, Error, IoContext, Lsn, Result, SqlState, TimelineId, disk};

use crate::archive::{ArchiveWriter, BLOCK_BYTES, copying};
use crate::configuration::Configuration;
use crate::manifest::{ChecksumKind, Manifest};
use crate::throttle::Throttle;

/// The file that says where a backup came from. Its content is for people: recovery needs only the
/// store.
pub const LABEL_FILE: &str = "backup_label";

const MAX_LABEL_BYTES: usize = 1024;

/// The server's own directories. Local slots are not copied; failover slots are in the store.
const DIRECTORIES: [&str; 4] =
    [wakeline_store::DIRECTORY, wakeline_wal::DIRECTORY, wakeline_slots::DIRECTORY, "pg_tblspc"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BackupOptions {
    pub label: String,
    /// Whether the archive includes the log that the backup needs. If not, the client streams that
    /// log.
    pub include_log: bool,
    /// The checksum algorithm for the manifest, or `None` for no manifest.
    pub manifest: Option<ChecksumKind>,
    /// The rate limit, in kilobytes a second.
    pub max_rate_kb: Option<u32>,
}

/// A base backup in progress. It holds back the log, so keep it until the client has streamed the
/// log that it needs or has a slot that holds it.
pub struct Backup {
    engine: Arc<Engine>,
    backend: Arc<Backend>,
    options: BackupOptions,
    start: Lsn,
    /// Where the log that failover slots need begins.
    slots_need: Lsn,
    /// Where the log that is sent begins.
    log_from: Lsn,
    configuration: Configuration,
    /// The store's checkpoint, until it has been sent. It holds the files that are still to be sent.
    base: Option<BaseCopy>,
    base_bytes: u64,
    manifest: Option<String>,
    hold: Option<LogHold>,
}

impl Backup {
    /// Takes a checkpoint, on a primary or a standby.
    pub fn start(
        engine: &Arc<Engine>,
        backend: &Arc<Backend>,
        options: BackupOptions,
    ) -> Result<Backup> {
        if options.label.len() > MAX_LABEL_BYTES {
            let message = format!("backup label too long (max {MAX_LABEL_BYTES} bytes)");
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        let configuration = Configuration::read(engine.directory(), &DIRECTORIES)?;
        let BackupStart { redo, slots_need, log_from, base, hold } =
            engine.checkpointer().start_backup(backend)?;
        Ok(Backup {
            engine: engine.clone(),
            backend: backend.clone(),
            options,
            start: redo,
            slots_need,
            log_from,
            configuration,
            base_bytes: base.size,
            base: Some(base),
            manifest: None,
            hold: Some(hold),
        })
    }

    /// Leaves out the log from before the backup's start, for an archive that has all the log anyway.
    /// Returns where the log that failover slots need begins.
    pub fn leave_out_older_log(&mut self) -> Lsn {
        self.log_from = self.start;
        self.hold.take_if(|_| !self.options.include_log);
        self.slots_need
    }

    /// Where the log that the backup needs begins.
    pub fn start_position(&self) -> Lsn {
        self.start
    }

    pub fn timeline_at(&self, position: Lsn) -> TimelineId {
        self.engine.wal().segments().history().timeline_at(position)
    }

    /// The size of the archive, if no more log is written meanwhile.
    pub fn estimated_bytes(&self) -> u64 {
        let wal = self.engine.wal();
        let segments = self.segment_starts(wal.flushed()).count() as u64;
        let files = self.configuration.files.iter();
        let small: usize = files.map(|(_, content)| content.len() + 2 * BLOCK_BYTES).sum();
        self.base_bytes + segments * wal.segments().size().bytes() + small as u64
    }

    /// Passes the archive to `out`, in pieces of at most [`PIECE_BYTES`](crate::PIECE_BYTES).
    /// Returns the end of the log that the backup needs.
    pub fn write_archive(&mut self, out: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<Lsn> {
        let base = self.base.take().ok_or_else(|| {
            Error::new(SqlState::INTERNAL_ERROR, "a base backup can be sent only once")
        })?;
        let mut throttle = Throttle::new(self.options.max_rate_kb);
        let piece_bytes = throttle.piece_bytes();
        let mut send = |piece: &[u8]| {
            out(piece)?;
            throttle.pause_after(piece.len(), &self.backend)
        };
        let mut contents = Contents {
            archive: ArchiveWriter::new(piece_bytes, &mut send),
            manifest: Manifest::new(self.options.manifest.unwrap_or(ChecksumKind::None)),
        };

        contents.add_bytes(LABEL_FILE, self.label().as_bytes())?;
        contents.add_bytes("PG_VERSION", b"18\n")?;
        let configured = self.configuration.directories.iter().map(String::as_str);
        for directory in DIRECTORIES.into_iter().chain(configured) {
            contents.archive.directory(directory)?;
        }
        for (path, content) in &self.configuration.files {
            contents.add_bytes(path, content)?;
        }
        for mut file in base {
            contents.add(&file.path.clone(), file.size, |part| file.read(part))?;
        }

        let end = self.engine.wal().flushed();
        // Read the history once. After a promotion, a second read could name the segments
        // differently from the history files.
        let history = self.engine.wal().segments().history();
        self.add_history(&mut contents.archive, &history)?;
        self.add_log(&mut contents.archive, &history, end)?;
        let path = self.engine.directory().join(control::FILE);
        contents.add_bytes(control::FILE, &fs::read(&path).on("read file", &path)?)?;

        let Contents { archive, manifest } = contents;
        archive.finish()?;
        self.manifest = self
            .options
            .manifest
            .map(|_| manifest.finish(self.timeline_at(self.start), self.start, end));
        Ok(end)
    }

    /// The text of `backup_manifest`, if one was asked for, once the archive is written.
    pub fn manifest(&self) -> Option<&str> {
        self.manifest.as_deref()
    }

    fn label(&self) -> String {
        let start = self.start;
        let timeline = self.timeline_at(self.start);
        let file = self.engine.wal().segments().file_name(start);
        let role = if self.engine.in_recovery() { "standby" } else { "primary" };
        let label = self.options.label.replace(char::is_control, " ");
        format!(
            "START WAL LOCATION: {start} (file {file})\nBACKUP FROM: {role}\n\
             LABEL: {label}\nSTART TIMELINE: {timeline}\n"
        )
    }

    /// The start of each segment in the archive, if the log ends at `end`. Segments before the
    /// backup's start are included in any case, because failover slots and history need them and no
    /// client would stream them.
    fn segment_starts(&self, end: Lsn) -> impl Iterator<Item = Lsn> + use<> {
        let size = self.engine.wal().segments().size();
        let past = if self.options.include_log {
            end.max(self.start + 1)
        } else {
            size.round_down(self.start)
        };
        (size.round_down(self.log_from).0..past.0).step_by(size.bytes() as usize).map(Lsn)
    }

    fn add_history(&self, archive: &mut ArchiveWriter<'_>, history: &History) -> Result<()> {
        let segments = self.engine.wal().segments();
        for name in disk::list_directory(segments.directory())? {
            let timeline = History::timeline_of_file(&name);
            if let Some(timeline) = timeline.filter(|timeline| *timeline <= history.timeline()) {
                let text = segments.read_history(timeline)?;
                archive.file(&log_path(&name), text.len() as u64, copying(text.as_bytes()))?;
            }
        }
        Ok(())
    }

    /// Adds the log segments. Bytes after `end` are sent as zeros, because on disk they may be half
    /// written or left from a recycled file.
    fn add_log(&self, archive: &mut ArchiveWriter<'_>, history: &History, end: Lsn) -> Result<()> {
        let segments = self.engine.wal().segments();
        let mut reader = self.engine.wal().reader().without_archive();
        for mut position in self.segment_starts(end) {
            let size = segments.size();
            let path = log_path(&size.file_name(history.file_of(size.segment_of(position), size)));
            archive.file(&path, size.bytes(), |part| {
                let next = position + part.len() as u64;
                let log = if position < end { reader.bytes(position, next.min(end))? } else { &[] };
                let (used, unused) = part.split_at_mut(log.len());
                used.copy_from_slice(log);
                unused.fill(0);
                position = next;
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn log_path(name: &str) -> String {
    format!("{}/{name}", wakeline_wal::DIRECTORY)
}

/// Adds each file to both the archive and the manifest. Log files bypass this, because they have
/// their own checksums.
struct Contents<'a> {
    archive: ArchiveWriter<'a>,
    manifest: Manifest,
}

impl Contents<'_> {
    fn add(
        &mut self,
        path: &str,
        size: u64,
        mut fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut checksum = self.manifest.new_checksum();
        self.archive.file(path, size, |part| fill(part).map(|()| checksum.update(part)))?;
        self.manifest.add(path, size, checksum);
        Ok(())
    }

    fn add_bytes(&mut self, path: &str, content: &[u8]) -> Result<()> {
        self.add(path, content.len() as u64, copying(content))
    }
}
