//! Serves a running node's readers the log that has left its disk.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use wakeline_bucket::Access;
use wakeline_engine::Engine;
use wakeline_settings::ArchiveUrl;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Error, Lsn, Result, SqlState};
use wakeline_wal::{ArchiveReader, ArchivedBlock, LogArchive};

use crate::job::Job;
use crate::layout::{BlockSize, Piece};
use crate::repository::Repository;

/// A decoder goes back and forth between a commit and its chunks, and a chunk can span two blocks.
const RECENT_BLOCKS: usize = 3;

#[derive(Clone)]
pub struct ArchivedLog {
    engine: Weak<Engine>,
    /// The readers share one client, and so its connections.
    opened: Arc<Mutex<Option<Repository>>>,
}

impl ArchivedLog {
    /// Makes the readers of `engine` turn to whichever archive its `archive_url` names at the time.
    pub fn install(engine: &Arc<Engine>) {
        let archive = ArchivedLog { engine: Arc::downgrade(engine), opened: Arc::default() };
        engine.wal().segments().set_archive(Box::new(archive));
    }

    fn open(&self, url: &ArchiveUrl) -> Result<Repository> {
        if let Some(opened) = self.opened.lock().as_ref().filter(|opened| opened.url == *url) {
            return Ok(opened.clone());
        }
        let repository = Repository::open(url, Access::Read)?;
        *self.opened.lock() = Some(repository.clone());
        Ok(repository)
    }

    fn start_fetch(&self, url: &ArchiveUrl, piece: Piece) -> Result<Job<Vec<u8>>> {
        let (archive, url) = (self.clone(), url.clone());
        Job::start(move || {
            let repository = archive.open(&url)?;
            let content = repository.read_piece(piece)?;
            content.map(|content| content.log).ok_or_else(|| repository.missing(&piece.name()))
        })
    }
}

impl LogArchive for ArchivedLog {
    fn reader(&self) -> Box<dyn ArchiveReader> {
        Box::new(BlockReader { archive: self.clone(), recent: VecDeque::new(), ahead: None })
    }
}

struct BlockReader {
    archive: ArchivedLog,
    /// The block that was used last comes first.
    recent: VecDeque<ArchivedBlock>,
    ahead: Option<(Piece, Job<Vec<u8>>)>,
}

impl ArchiveReader for BlockReader {
    fn block(&mut self, position: Lsn, backend: Option<&Backend>) -> Result<Option<ArchivedBlock>> {
        let Some(engine) = self.archive.engine.upgrade() else { return Ok(None) };
        let segments = engine.wal().segments();
        let size = BlockSize::within(segments.size());
        let start = size.round_down(position);
        if let Some(place) = self.recent.iter().position(|block| block.start == start) {
            self.recent.make_contiguous()[..=place].rotate_right(1);
            return Ok(self.recent.front().cloned());
        }
        if position < engine.slots().readable_from() {
            return Ok(None);
        }
        let url = engine.config().current().archive().ok_or_else(|| no_url(position))?;
        let history = segments.history();
        let piece_at = |start: Lsn| Piece::ending_at(start + size.bytes(), &history, size);
        let piece = piece_at(start);
        let fetch = match self.ahead.take_if(|(ahead, _)| *ahead == piece) {
            Some((_, fetch)) => fetch,
            None => self.archive.start_fetch(&url, piece)?,
        };
        let is_reading_on = self.recent.iter().any(|block| block.start + size.bytes() == start);
        if is_reading_on && piece.end < segments.oldest() {
            let next = piece_at(piece.end);
            self.ahead = Some((next, self.archive.start_fetch(&url, next)?));
        }
        self.recent.truncate(RECENT_BLOCKS - 1);
        self.recent.push_front(ArchivedBlock { start, bytes: Arc::new(fetch.wait(backend)?) });
        Ok(self.recent.front().cloned())
    }
}

fn no_url(position: Lsn) -> Error {
    let message = format!("the log at {position} is in the archive, and archive_url is not set");
    Error::new(SqlState::CANNOT_CONNECT_NOW, message)
        .hint("Set archive_url on this node as it was on the primary, and reload.")
}
