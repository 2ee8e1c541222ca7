//! How a [`Reader`](crate::Reader) gets the log that has left the disk.

use std::sync::Arc;

use wakeline_types::{Backend, Lsn, Result};

/// A stretch of the log that lies within one segment.
#[derive(Clone)]
pub struct ArchivedBlock {
    pub start: Lsn,
    pub bytes: Arc<Vec<u8>>,
}

pub trait LogArchive: Send + Sync {
    fn reader(&self) -> Box<dyn ArchiveReader>;
}

/// One reader's way into the archive, which may cache blocks and fetch ahead.
pub trait ArchiveReader: Send + Sync {
    /// Fetches the block that holds `position`. It returns `None` only if the archive never claimed to
    /// have that log: a block that is missing or damaged is an error. Interrupting `backend` ends the wait.
    fn block(&mut self, position: Lsn, backend: Option<&Backend>) -> Result<Option<ArchivedBlock>>;
}
