//! Takes a base backup into the archive.

use std::sync::Arc;
use std::time::Duration;

use wakeline_backup::{Backup, BackupOptions};
use wakeline_engine::Engine;
use wakeline_timeline::History;
use wakeline_types::{Backend, Result, Timestamp, WaitEvent, world};

use crate::job::{self, Job};
use crate::layout::{BackupDescription, BackupId, Branch, PART_BYTES};
use crate::repository::Repository;
use crate::uploader::{BACKOFF, Shared};

/// A part is tried this often before the whole backup is given up. The pauses add up to about 13 s.
const PART_TRIES: usize = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How often a finished backup looks whether its log has been archived.
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Cuts a stream into parts, and uploads each while the next is being read.
struct Parts<'a> {
    repository: &'a Repository,
    backend: &'a Backend,
    id: BackupId,
    count: u32,
    total_bytes: u64,
    filling: Vec<u8>,
    uploading: Option<Job<()>>,
}

impl Parts<'_> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.filling.len() + bytes.len() > PART_BYTES {
            self.upload()?;
        }
        self.filling.extend_from_slice(bytes);
        self.total_bytes += bytes.len() as u64;
        Ok(())
    }

    fn await_upload(&mut self) -> Result<()> {
        self.uploading.take().map_or(Ok(()), |upload| upload.wait(Some(self.backend)))
    }

    fn upload(&mut self) -> Result<()> {
        self.await_upload()?;
        let (repository, id, number) = (self.repository.clone(), self.id, self.count);
        let bytes = std::mem::take(&mut self.filling);
        self.count += 1;
        self.uploading = Some(Job::start(move || {
            let mut backoff = BACKOFF;
            for _ in 1..PART_TRIES {
                match repository.write_part(id, number, &bytes) {
                    Err(cause) if cause.code.is_connection_error() => {
                        world::sleep(backoff.next_pause(LONGEST_PAUSE))
                    }
                    outcome => return outcome,
                }
            }
            repository.write_part(id, number, &bytes)
        })?);
        Ok(())
    }
}

pub(crate) struct BackupTaker<'a> {
    pub engine: &'a Arc<Engine>,
    pub backend: &'a Arc<Backend>,
    pub repository: &'a Repository,
    pub uploader: &'a Shared,
    pub history: &'a History,
}

impl BackupTaker<'_> {
    /// Returns once the backup can be restored.
    pub fn take(&self) -> Result<BackupDescription> {
        let id = BackupId::new(Timestamp::now());
        let mut parts = Parts {
            repository: self.repository,
            backend: self.backend,
            id,
            count: 0,
            total_bytes: 0,
            filling: Vec::new(),
            uploading: None,
        };
        let description = self.upload_parts(&mut parts).inspect_err(|_| {
            // These may be what has filled the archive. If they stay, pruning takes them later.
            let names: Vec<_> = (0..parts.count).map(|number| id.part_name(number)).collect();
            let bucket = self.repository.bucket.clone();
            drop(job::run(self.backend, move || bucket.remove(&names)));
        })?;

        self.uploader.hurry(description.end);
        while self.engine.history().upload_status().archived < description.end {
            let event = WaitEvent::new("IPC", "BackupWaitWalArchive");
            self.backend.sleep(event, Some(world::now() + LOG_POLL_INTERVAL))?;
        }
        let repository = self.repository.clone();
        job::run(self.backend, move || repository.write_backup(&description))?;
        Ok(description)
    }

    fn upload_parts(&self, parts: &mut Parts<'_>) -> Result<BackupDescription> {
        let options = BackupOptions { label: "archive_url".into(), ..BackupOptions::default() };
        let mut backup = Backup::start(self.engine, self.backend, options)?;
        let slots_from = backup.leave_out_older_log();
        let end = backup.write_archive(&mut |bytes| parts.write(bytes))?;
        let latest_commit = self.engine.history().latest_commit_time();
        parts.upload()?;
        parts.await_upload()?;
        Ok(BackupDescription {
            id: parts.id,
            finished: Timestamp::now(),
            start: backup.start_position(),
            end,
            branch: Branch::ending_at(end, self.history),
            slots_from,
            latest_commit,
            parts: parts.count,
            bytes: parts.total_bytes,
        })
    }
}
