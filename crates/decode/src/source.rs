//! The log and the catalog that decoding reads, and their implementations for a running node.

use std::sync::Arc;

use wakeline_catalog::{Catalog, Draft, View};
use wakeline_engine::TableCopies;
use wakeline_types::{Backend, CommitNo};
use wakeline_wal::{Reader, Segments};

/// A log that can be decoded.
pub trait LogSource: Send + Sync {
    /// Opens a reader. A decoder opens one, and reads every record through it.
    fn reader(&self) -> Reader;

    /// How many table copies subscribers have begun on this log's node. A transaction's stream may
    /// have to restart when the count changes. A log that serves no copies can return a constant.
    fn table_copies_begun(&self) -> u64;
}

/// A catalog that can be read as of a past commit.
pub trait CatalogAt: Send + Sync {
    /// The catalog as of `commit`, plus the uncommitted schema changes in `draft`.
    fn view_at<'a>(&'a self, commit: CommitNo, draft: &'a Draft) -> View<'a>;

    /// The newest commit that changed the catalog. Returning a later commit is safe, and only makes
    /// the decoder clear its caches more often.
    fn last_change(&self) -> CommitNo;
}

/// The log of a running node.
pub(crate) struct LiveLog {
    pub segments: Arc<Segments>,
    pub table_copies: Arc<TableCopies>,
    pub backend: Arc<Backend>,
}

impl LogSource for LiveLog {
    fn reader(&self) -> Reader {
        Reader::new(self.segments.clone()).on_behalf_of(&self.backend)
    }

    fn table_copies_begun(&self) -> u64 {
        self.table_copies.begun()
    }
}

impl CatalogAt for Catalog {
    #[inline]
    fn view_at<'a>(&'a self, commit: CommitNo, draft: &'a Draft) -> View<'a> {
        self.view(commit, Some(draft))
    }

    fn last_change(&self) -> CommitNo {
        Catalog::last_change(self)
    }
}
