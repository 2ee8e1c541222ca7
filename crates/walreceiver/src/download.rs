//! A base backup from the upstream, as a plain reader of its archive.

use std::io::{self, Read};
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::Handle;
use tonic::Streaming;
use wakeline_proto::replication_client::ReplicationClient;
use wakeline_proto::tasks::{block_on, within};
use wakeline_proto::{BaseBackupRequest, BaseBackupResponse, Client, from_status};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

/// The limit is long because the upstream sends nothing while it runs a checkpoint.
const SILENCE_LIMIT: Duration = Duration::from_secs(600);

/// Reads a base backup's archive. Reads block, so use this outside the runtime.
pub struct BackupDownload<'a> {
    runtime: &'a Handle,
    stream: Streaming<BaseBackupResponse>,
    unread: Bytes,
    done_bytes: u64,
    progress: &'a mut dyn FnMut(u64, u64),
    failure: Option<Error>,
}

fn await_upstream<T>(
    runtime: &Handle,
    step: impl Future<Output = Result<T, tonic::Status>>,
) -> Result<T> {
    let outcome = block_on(runtime, within(SILENCE_LIMIT, step));
    let silent = || {
        Error::new(SqlState::CONNECTION_FAILURE, "the upstream server sent nothing for ten minutes")
    };
    outcome.ok_or_else(silent)?.map_err(from_status)
}

impl<'a> BackupDownload<'a> {
    /// Starts the backup. The upstream creates the physical `slot` once it has sent everything.
    /// `progress` is called with the bytes received and the estimated total.
    pub fn start(
        runtime: &'a Handle,
        upstream: &ConnInfo,
        slot: &str,
        progress: &'a mut dyn FnMut(u64, u64),
    ) -> Result<BackupDownload<'a>> {
        let found = crate::find_upstream(runtime, upstream, None)?;
        let mut client = ReplicationClient::new(found.channel);
        let request = BaseBackupRequest {
            client: Some(Client::new(upstream, "wakeline base backup")),
            slot: slot.to_owned(),
        };
        let stream = await_upstream(runtime, client.base_backup(request))?.into_inner();
        Ok(BackupDownload {
            runtime,
            stream,
            unread: Bytes::new(),
            done_bytes: 0,
            progress,
            failure: None,
        })
    }

    /// Ends the download, given the `outcome` of reading the archive. If the call failed, returns
    /// that error as the real cause. Otherwise waits for the call's status, which follows the
    /// archive.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        self.failure.take().map_or(outcome, Err)?;
        while self.fetch()? {}
        (self.progress)(self.done_bytes, self.done_bytes);
        Ok(())
    }

    fn fetch(&mut self) -> Result<bool> {
        let Some(part) = await_upstream(self.runtime, self.stream.message())? else {
            return Ok(false);
        };
        self.done_bytes += part.archive.len() as u64;
        (self.progress)(self.done_bytes, part.total_bytes.max(self.done_bytes + 1));
        self.unread = part.archive;
        Ok(true)
    }
}

impl Read for BackupDownload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            if !self
                .fetch()
                .map_err(|cause| io::Error::other(self.failure.insert(cause).clone()))?
            {
                return Ok(0);
            }
        }
        let part = self.unread.split_to(buffer.len().min(self.unread.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}
