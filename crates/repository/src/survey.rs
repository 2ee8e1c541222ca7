//! What a primary makes sure of before it writes to an archive: that the archive is its own, and which
//! of its log is there.

use std::collections::BTreeSet;
use std::ops::Range;

use wakeline_bucket::Access;
use wakeline_settings::ArchiveUrl;
use wakeline_timeline::History;
use wakeline_types::{Lsn, Result};

use crate::layout::{BLOCKS, BlockSize, Identity, Piece, TAILS};
use crate::repository::{Repository, wrong_archive};

pub(crate) struct Survey {
    pub repository: Repository,
    /// The starts of the whole blocks that are of this node's history.
    blocks: BTreeSet<Lsn>,
    pub tails: Vec<Piece>,
    size: BlockSize,
}

/// Fails unless a primary on `ours` may write to the archive and prune it.
pub(crate) fn require_ours(
    repository: &Repository,
    identity: Identity,
    ours: &History,
) -> Result<()> {
    let url = &repository.url;
    let own_url = "Set archive_url to a place of this cluster's own.";
    if repository.require_identity()? != identity {
        let message = format!("the archive at {url} belongs to another cluster");
        return Err(wrong_archive(message).hint(own_url));
    }
    match repository.newest_timeline()? {
        Some(theirs) if theirs.is_apart_from(ours) => {
            let message = format!(
                "the archive at {url} belongs to the cluster that this one was copied from"
            );
            Err(wrong_archive(message).hint(own_url))
        }
        Some(theirs) if theirs.supersedes(ours) => {
            let timeline = theirs.timeline();
            let message =
                format!("the archive at {url} has gone on to another timeline, {timeline}");
            Err(wrong_archive(message)
                .hint("Another node has been promoted. If that one is gone for good, choose a new archive_url."))
        }
        _ => Ok(()),
    }
}

impl Survey {
    /// Opens the archive, and claims it if it is empty.
    pub fn make(url: &ArchiveUrl, identity: Identity, ours: &History) -> Result<Survey> {
        let repository = Repository::open(url, Access::Write)?;
        if repository.identity()?.is_none() {
            repository.write_identity(identity)?;
        }
        require_ours(&repository, identity, ours)?;
        repository.write_timeline(ours)?;
        let size = BlockSize::within(identity.segment_size()?);
        let list = |folder| -> Result<Vec<Piece>> {
            let mut pieces = repository.pieces(folder, size)?;
            pieces.retain(|piece| piece.end_within(ours) == piece.end);
            Ok(pieces)
        };
        let blocks = list(BLOCKS)?.iter().map(|block| block.start).collect();
        let tails = list(TAILS)?;
        Ok(Survey { repository, blocks, tails, size })
    }

    /// The part of the `claimed` log that is really there, and that leads without a gap to the log on
    /// disk, which begins at `oldest`.
    pub fn confirm(&self, claimed: Range<Lsn>, oldest: Lsn) -> Range<Lsn> {
        let step = self.size.bytes();
        let mut held = claimed.start.max(oldest)..claimed.start.max(oldest);
        while held.start > claimed.start && self.blocks.contains(&held.start.back(step)) {
            held.start = held.start.back(step);
        }
        while held.end < claimed.end && self.blocks.contains(&held.end) {
            held.end = held.end + step;
        }
        held
    }
}
