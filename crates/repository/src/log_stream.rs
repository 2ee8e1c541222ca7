//! Reads an archive's log in order, with no server, and tells its end from a gap in it.

use std::collections::{BTreeMap, VecDeque};

use wakeline_bucket::Access;
use wakeline_settings::ArchiveUrl;
use wakeline_timeline::{History, SegmentSize};
use wakeline_types::{Lsn, Result, SystemId};

use crate::job::Job;
use crate::layout::{BLOCKS, BlockSize, Piece, TAILS, TIMELINES};
use crate::repository::{PieceContent, Repository};

const FETCHES_AT_ONCE: usize = 4;
/// A running primary replaces its tail, so a tail that has gone is looked for again this often.
const LISTINGS_MAX: usize = 5;

/// The log of the newest timeline in an archive, and of that timeline's ancestors.
pub(crate) struct LogStream {
    pub repository: Repository,
    pub system: SystemId,
    pub segment_size: SegmentSize,
    pub history: History,
    size: BlockSize,
    /// For the start of each block, the piece that has the most of it.
    pieces: BTreeMap<Lsn, Piece>,
    fetches: VecDeque<(Piece, Job<Option<PieceContent>>)>,
    listings: usize,
}

impl LogStream {
    /// List the backups first. The log is listed here, and then covers all of them.
    pub fn open(repository: Repository) -> Result<LogStream> {
        let identity = repository.require_identity()?;
        let segment_size = identity.segment_size()?;
        let history = repository.newest_timeline()?.ok_or_else(|| repository.missing(TIMELINES))?;
        let mut stream = LogStream {
            repository,
            system: identity.system,
            segment_size,
            history,
            size: BlockSize::within(segment_size),
            pieces: BTreeMap::new(),
            fetches: VecDeque::new(),
            listings: 0,
        };
        stream.list()?;
        Ok(stream)
    }

    fn list(&mut self) -> Result<()> {
        self.listings += 1;
        self.pieces.clear();
        // Tails come first, because one is removed only after its block is there.
        for folder in [TAILS, BLOCKS] {
            for piece in self.repository.pieces(folder, self.size)? {
                let end = piece.end_within(&self.history);
                let best = self.pieces.get(&piece.start).map(|it| it.end_within(&self.history));
                if end > best.unwrap_or(piece.start) {
                    self.pieces.insert(piece.start, piece);
                }
            }
        }
        Ok(())
    }

    /// Where the first piece after `position` begins.
    pub fn start_after(&self, position: Lsn) -> Option<Lsn> {
        self.pieces.range(position + 1..).next().map(|(start, _)| *start)
    }

    /// Whether every block of `span` is listed, and whole.
    pub fn has_all(&self, span: std::ops::Range<Lsn>) -> bool {
        let is_whole =
            |piece: &&Piece| !piece.is_tail && piece.end_within(&self.history) == piece.end;
        let whole =
            self.pieces.range(span.clone()).map(|(_, piece)| piece).filter(is_whole).count();
        whole as u64 * self.size.bytes() == span.end.bytes_since(span.start)
    }

    /// The end of the last piece. The log ends before that if the primary died in the middle of uploads.
    pub fn listed_end(&self) -> Lsn {
        self.pieces.last_key_value().map_or(Lsn::ZERO, |(_, it)| it.end_within(&self.history))
    }

    /// Returns the log from `position` to the end of its block at most, or `None` at the end of the log.
    pub fn read(&mut self, position: Lsn) -> Result<Option<Vec<u8>>> {
        let piece = self.pieces.get(&self.size.round_down(position)).copied();
        let Some(piece) = piece.filter(|piece| piece.end_within(&self.history) > position) else {
            return self.require_end_at(position).map(|()| None);
        };
        let Some(PieceContent { mut log, .. }) = self.fetch(piece)? else {
            if !piece.is_tail || self.listings == LISTINGS_MAX {
                return Err(self.repository.missing(&piece.name()));
            }
            self.list()?;
            return self.read(position);
        };
        log.truncate(piece.end_within(&self.history).bytes_since(piece.start) as usize);
        log.drain(..position.bytes_since(piece.start) as usize);
        Ok(Some(log))
    }

    fn require_end_at(&self, position: Lsn) -> Result<()> {
        let Some((_, last)) = self.pieces.range(position + 1..).next_back() else { return Ok(()) };
        let content = self.repository.read_piece(*last)?;
        if content.is_some_and(|content| content.complete_to <= position) {
            return Ok(());
        }
        let block_end = self.size.round_down(position) + self.size.bytes();
        Err(self.repository.missing(&Piece::ending_at(block_end, &self.history, self.size).name()))
    }

    fn fetch(&mut self, piece: Piece) -> Result<Option<PieceContent>> {
        if self.fetches.front().is_some_and(|(next, _)| *next != piece) {
            self.fetches.clear();
        }
        let wanted = self.pieces.range(piece.start..).take(FETCHES_AT_ONCE);
        for (_, &ahead) in wanted.skip(self.fetches.len()) {
            let repository = self.repository.clone();
            self.fetches.push_back((ahead, Job::start(move || repository.read_piece(ahead))?));
        }
        let (_, fetch) = self.fetches.pop_front().expect("the piece is the first of those wanted");
        fetch.wait(None)
    }
}

/// Opens an archive that a primary has already written to.
pub(crate) fn open_existing(url: &ArchiveUrl) -> Result<Repository> {
    let repository = Repository::open(url, Access::Read)?;
    repository.require_identity()?;
    Ok(repository)
}
