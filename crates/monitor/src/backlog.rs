//! Measures lag in seconds from the log itself, as the age of the first commit after a position.
//! Unlike a round-trip time, this keeps growing when a reader has frozen or disconnected.

use std::collections::HashMap;

use wakeline_types::{Lsn, Result, Timestamp};
use wakeline_wal::{Kind, Reader, Record};

use crate::report::Lag;

/// A search gives up after this many records, which is about 4 GB of one transaction's chunks.
const RECORDS_SEARCHED_MAX: usize = 4096;
/// The least age of a commit. An age of 0 means "no commit", so a commit from a clock that is ahead
/// must not get it.
const SECONDS_MIN: f64 = 1e-6;

pub(crate) struct Backlog {
    reader: Reader,
    /// The end of the log to search, which must be flushed.
    end: Lsn,
    now: Timestamp,
    /// A cache of results, because many slots are often at the same position.
    known: HashMap<Lsn, Option<f64>>,
}

impl Backlog {
    pub fn new(reader: Reader, end: Lsn, now: Timestamp) -> Backlog {
        Backlog { reader: reader.without_archive(), end, now, known: HashMap::new() }
    }

    pub fn after(&mut self, position: Lsn) -> Lag {
        self.after_or_from(position, None)
    }

    /// The lag after a position that may lie anywhere within a record.
    pub fn after_any(&mut self, position: Lsn) -> Lag {
        let next_record = self.reader.record_from(position, self.end).ok();
        let seconds = next_record.and_then(|next| self.search(next, position).ok().flatten());
        Lag { bytes: self.end.bytes_since(position), seconds }
    }

    /// The lag after `position`. A consumer may acknowledge a position inside a record, in which
    /// case the search begins at `earlier`.
    pub fn after_or_from(&mut self, position: Lsn, earlier: Option<Lsn>) -> Lag {
        let seconds = self.known.get(&position).copied().flatten().or_else(|| {
            let mut starts = std::iter::once(position).chain(earlier);
            starts.find_map(|start| self.search(start, position).ok()).flatten()
        });
        self.known.insert(position, seconds);
        Lag { bytes: self.end.bytes_since(position), seconds }
    }

    /// The age of the first commit after `position`, searching from `next`. Fails if no record
    /// starts at `next`, or if that log has been removed.
    fn search(&mut self, mut next: Lsn, position: Lsn) -> Result<Option<f64>> {
        for _ in 0..RECORDS_SEARCHED_MAX {
            if next >= self.end {
                return Ok(Some(0.0));
            }
            let header = self.reader.header(next)?;
            next = header.end();
            if next <= position || !matches!(Kind::of(&header)?, Kind::Commit | Kind::Prepare) {
                continue;
            }
            let time = match self.reader.record(&header)?.0 {
                Record::Commit(commit) => commit.time,
                Record::Prepare(prepare) => prepare.time,
                _ => continue,
            };
            return Ok(Some(self.now.since(time).as_secs_f64().max(SECONDS_MIN)));
        }
        Ok(None)
    }
}
