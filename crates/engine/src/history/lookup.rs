//! Finding a time or a position in history.

use std::sync::Arc;

use wakeline_history::{Clock, Entry};
use wakeline_types::{Backend, Error, Lsn, Oid, Result, Timestamp};
use wakeline_value::{Style, Value};
use wakeline_wal::{Kind, Record};

use super::HistoryKeeper;
use crate::log::LogState;
use crate::role::wrong_state;

/// How far back a slot can be rewound on this node.
#[derive(Clone, Copy, Debug)]
pub struct HistoryExtent {
    /// If this is false, history begins at the present.
    pub is_kept: bool,
    pub oldest_position: Lsn,
    /// Every commit of this time or later lies after `oldest_position`.
    pub oldest_time: Timestamp,
}

fn show(time: Timestamp) -> String {
    Value::from(time).to_text(&Style::default()).to_string()
}

impl HistoryExtent {
    /// The error for `asked`, a time or a position that lies before this history.
    fn excludes(self, asked: impl std::fmt::Display) -> Error {
        let HistoryExtent { is_kept, oldest_position, oldest_time } = self;
        let oldest_time = show(oldest_time);
        let message = format!(
            "{asked} is before the history, which begins at {oldest_time}, position {oldest_position}"
        );
        wrong_state(message).hint(match is_kept {
            true => {
                "Choose a later one. history_retention and archive_retention say how much is kept."
            }
            false => {
                "No history is kept. To keep it from now on, set history_retention or archive_url."
            }
        })
    }
}

/// A relay's consumers see its source's commit times, so those are the times that they ask by.
fn clock_of(state: &LogState, database: Option<Oid>) -> (Clock, Timestamp) {
    match database.and_then(|database| state.relays.get(&database)) {
        Some(since) => (Clock::Source, *since),
        None => (Clock::Local, Timestamp::default()),
    }
}

fn extent_of(state: &LogState, readable_from: Lsn, database: Option<Oid>) -> HistoryExtent {
    let oldest = state.history.oldest_within(readable_from).unwrap_or(state.entry_at(state.end));
    let (clock, known_since) = clock_of(state, database);
    HistoryExtent {
        is_kept: state.history.kept().is_some(),
        oldest_position: oldest.position,
        oldest_time: Timestamp(oldest.latest.by(clock).0.saturating_add(1)).max(known_since),
    }
}

impl HistoryKeeper {
    /// The history as a client of `database` sees it.
    pub fn extent(&self, database: Option<Oid>) -> HistoryExtent {
        let readable_from = self.readable_from();
        extent_of(&self.log.state(), readable_from, database)
    }

    /// A database that relays a source, if there is one.
    pub fn relay_database(&self) -> Option<Oid> {
        self.log.state().relays.keys().next().copied()
    }

    /// The latest time of any commit so far, by this cluster's clock.
    pub fn latest_commit_time(&self) -> Timestamp {
        let state = self.log.state();
        state.entry_at(state.end).latest.by(Clock::Local)
    }

    /// The entry from which every commit after `position` can be decoded.
    pub(crate) fn entry_for(&self, position: Lsn, database: Option<Oid>) -> Result<Entry> {
        let readable_from = self.readable_from();
        let state = self.log.state();
        let entry = state.history.at(position).filter(|entry| entry.restart >= readable_from);
        entry.ok_or_else(|| extent_of(&state, readable_from, database).excludes(position))
    }

    /// `wakeline_lsn_at`: the position before the first commit at or after `time`. If there is no such
    /// commit yet, it is the end of the log.
    pub fn position_at(
        &self,
        time: Timestamp,
        database: Option<Oid>,
        backend: &Arc<Backend>,
    ) -> Result<Lsn> {
        let (clock, span) = self.span_to_search(time, database)?;
        self.wal.wait_for_flush(span.end)?;
        let mut reader = self.wal.reader().on_behalf_of(backend);
        let mut search = || {
            let mut next = span.start;
            while next < span.end {
                let header = reader.header(next)?;
                if Kind::of(&header)? == Kind::Commit
                    && let (Record::Commit(commit), _) = reader.record(&header)?
                    && clock.time_of(commit.time, commit.origin.as_ref()) >= Some(time)
                {
                    break;
                }
                next = header.end();
            }
            Ok(next)
        };
        // If that history has been let go meanwhile, say so, rather than that a file is missing.
        search().map_err(|error| self.span_to_search(time, database).err().unwrap_or(error))
    }

    fn span_to_search(
        &self,
        time: Timestamp,
        database: Option<Oid>,
    ) -> Result<(Clock, std::ops::Range<Lsn>)> {
        let readable_from = self.readable_from();
        let state = self.log.state();
        let extent = extent_of(&state, readable_from, database);
        if time < extent.oldest_time {
            return Err(extent.excludes(show(time)));
        }
        let (clock, _) = clock_of(&state, database);
        let has_such_commit = state.entry_at(state.end).latest.by(clock) >= time;
        let entry = state.history.before_time(time, clock).filter(|_| has_such_commit);
        Ok((clock, entry.map_or(state.end, |entry| entry.position)..state.end))
    }
}
