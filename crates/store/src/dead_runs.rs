//! Runs of deleted keys that scans can step over.
//!
//! A table that is used as a queue has many deleted keys before its first row: one for each row
//! taken since the last clean-up. The first scan to pass those keys starts to watch the range for
//! writes. Later scans leave a mark where the first row is, and the scans after them begin there.

use parking_lot::Mutex;
use wakeline_types::{CommitNo, Result};

use crate::{Key, KeyRange};

/// Every commit checks every run, so only the newest few runs are kept.
const RUNS_MAX: usize = 16;

/// A scan that passes fewer deleted keys than this before its first row leaves no mark.
pub(crate) const LONG_RUN_KEYS: usize = if cfg!(test) { 2 } else { 64 };

/// Records that snapshots at or after `as_of` see no row between the start of the run and `end`.
#[derive(Clone)]
struct Mark {
    as_of: CommitNo,
    end: Key,
}

struct Run {
    /// The range from the start of the run to the first key under which a commit after
    /// `watched_after` has written a row.
    unwritten: KeyRange,
    watched_after: CommitNo,
    /// The newer mark, then the older. The older mark serves statements whose snapshots were taken
    /// before the newer mark was made.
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
    /// Shortens each run to end at the first row that this commit writes in it. This must happen
    /// before the commit becomes visible.
    pub fn publish(
        &self,
        commit: CommitNo,
        first_row_in: impl Fn(&KeyRange) -> Result<Option<Key>>,
    ) -> Result<()> {
        let Runs { runs, published } = &mut *self.0.lock();
        *published = commit;
        for Run { unwritten, marks: [newer, older], .. } in runs {
            let mut ends = [&mut unwritten.end, &mut newer.end, &mut older.end];
            ends.sort();
            let range = KeyRange { start: unwritten.start.clone(), end: ends[2].clone() };
            if let Some(row) = first_row_in(&range)? {
                for end in ends {
                    if row < *end {
                        *end = row.clone();
                    }
                }
            }
        }
        Ok(())
    }

    /// Discards every run, since searching the writes of a large commit could take unbounded time.
    pub fn publish_large(&self, commit: CommitNo) {
        *self.0.lock() = Runs { runs: Vec::new(), published: commit };
    }

    /// Returns the range from `start` in which `snapshot` is known to see no row, if there is one.
    pub fn from(&self, start: &Key, snapshot: CommitNo) -> Option<KeyRange> {
        let runs = &self.0.lock().runs;
        let marks =
            runs.iter().filter(|run| run.unwritten.start <= *start).flat_map(|run| &run.marks);
        let end = marks.filter(|mark| mark.as_of <= snapshot).map(|mark| &mark.end).max()?;
        (start < end).then(|| KeyRange { start: start.clone(), end: end.clone() })
    }

    /// Records that `snapshot` sees no row in `scanned` before `first_row`.
    pub fn note(&self, scanned: KeyRange, first_row: Key, snapshot: CommitNo) {
        let Runs { runs, published } = &mut *self.0.lock();
        match runs.iter_mut().find(|run| run.unwritten.start == scanned.start) {
            // The snapshot is older than the watch. A commit between the two could have written a
            // row that neither the scan nor the watch saw, so no mark can be made.
            Some(run) if snapshot < run.watched_after => {}
            Some(run) => {
                run.marks.swap(0, 1);
                let watched = std::mem::replace(&mut run.unwritten, scanned);
                run.marks[0] = Mark { as_of: snapshot, end: first_row.min(watched.end) };
                run.watched_after = *published;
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
