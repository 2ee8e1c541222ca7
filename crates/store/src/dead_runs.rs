//! Runs of deleted keys that scans can step over.
//!
//! A queue's reader looks for the first row, behind every row that was taken since the last
//! clean-up. The first scan to wade through those leaves a mark, and the next begin there.

use parking_lot::Mutex;
use wakeline_types::{CommitNo, Result};

use crate::{Key, KeyRange, WriteSet};

/// Each commit looks at every run, so only the newest few are kept.
const RUNS_MAX: usize = 16;

/// A scan that passes fewer deleted keys than this before its first row leaves no mark.
pub(crate) const LONG_RUN_KEYS: usize = if cfg!(test) { 2 } else { 64 };

/// No snapshot from `as_of` on has a row between its run's start and `end`.
#[derive(Clone)]
struct Mark {
    as_of: CommitNo,
    end: Key,
}

struct Run {
    /// From its start to the first key that any commit after `watched_after` has given a row.
    unwritten: KeyRange,
    watched_after: CommitNo,
    /// The older serves the statements that were already running when the newer was made.
    marks: [Mark; 2],
}

#[derive(Default)]
struct Runs {
    runs: Vec<Run>,
    published: CommitNo,
}

#[derive(Default)]
pub(crate) struct DeadRuns(Mutex<Runs>);

impl DeadRuns {
    /// Cuts each run short at the first row that a commit puts in it, before that is visible.
    pub fn publish(&self, commit: CommitNo, writes: &WriteSet, is_small: bool) -> Result<()> {
        let Runs { runs, published } = &mut *self.0.lock();
        *published = commit;
        // A search of it could take any time.
        runs.retain(|_| is_small);
        for Run { unwritten, marks: [newer, older], .. } in runs {
            let mut ends = [&mut unwritten.end, &mut newer.end, &mut older.end];
            ends.sort();
            let range = KeyRange { start: unwritten.start.clone(), end: ends[2].clone() };
            if let Some(row) = writes.first_row_in(&range)? {
                ends.into_iter().filter(|end| row < **end).for_each(|end| *end = row.clone());
            }
        }
        Ok(())
    }

    /// The keys from `start` on that are known to have no row, if there are any.
    pub fn from(&self, start: &Key, snapshot: CommitNo) -> Option<KeyRange> {
        let runs = &self.0.lock().runs;
        let marks =
            runs.iter().filter(|run| run.unwritten.start <= *start).flat_map(|run| &run.marks);
        let end = marks.filter(|mark| mark.as_of <= snapshot).map(|mark| &mark.end).max()?;
        (start < end).then(|| KeyRange { start: start.clone(), end: end.clone() })
    }

    /// Notes that `snapshot` has no row in `scanned` before `first_row`.
    pub fn note(&self, scanned: KeyRange, first_row: Key, snapshot: CommitNo) {
        let Runs { runs, published } = &mut *self.0.lock();
        match runs.iter_mut().find(|run| run.unwritten.start == scanned.start) {
            // Of the commits that the scan did not see, some came before the watch began.
            Some(run) if snapshot < run.watched_after => {}
            Some(run) => {
                run.marks.swap(0, 1);
                let end = first_row.min(std::mem::replace(&mut run.unwritten, scanned).end);
                (run.marks[0], run.watched_after) = (Mark { as_of: snapshot, end }, *published);
            }
            None => {
                let nothing = Mark { as_of: CommitNo::MAX, end: scanned.start.clone() };
                let marks = [nothing.clone(), nothing];
                runs.truncate(RUNS_MAX - 1);
                runs.insert(0, Run { unwritten: scanned, watched_after: *published, marks });
            }
        }
    }
}
