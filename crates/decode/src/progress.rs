//! Maps an acknowledged position to the log and the catalog versions that the slot must still
//! retain.

use std::collections::{BTreeMap, VecDeque};

use wakeline_types::{CommitNo, Lsn, Xid};

/// At this many marks, every second one is dropped. An acknowledgement then frees a little less.
const MAX_MARKS: usize = 4096;

/// What a reader that has everything up to `position` still needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub position: Lsn,
    pub restart: Lsn,
    pub catalog_xmin: CommitNo,
}

pub(crate) struct Progress {
    /// The first record of each transaction that is open at the newest mark.
    open: BTreeMap<Xid, Lsn>,
    last_commit: CommitNo,
    /// The marks in ascending order. There is always one, and the first is at or before the
    /// confirmed position.
    marks: VecDeque<Mark>,
}

impl Progress {
    pub fn new(restart: Lsn, catalog_xmin: CommitNo) -> Progress {
        let first = Mark { position: restart, restart, catalog_xmin };
        Progress { open: BTreeMap::new(), last_commit: catalog_xmin, marks: [first].into() }
    }

    pub fn opened(&mut self, xid: Xid, start: Lsn) {
        self.open.entry(xid).or_insert(start);
    }

    pub fn ended(&mut self, xid: Xid, commit: Option<CommitNo>) {
        self.open.remove(&xid);
        self.last_commit = self.last_commit.max(commit.unwrap_or_default());
    }

    pub fn abort_all(&mut self, survive: impl Fn(Xid) -> bool) {
        self.open.retain(|xid, _| survive(*xid));
    }

    pub fn last_commit(&self) -> CommitNo {
        self.last_commit
    }

    /// Adds a mark for `position`, the end of a record, once everything before it has been decoded.
    pub fn reach(&mut self, position: Lsn) {
        if self.marks.len() == MAX_MARKS {
            self.marks = self.marks.iter().step_by(2).copied().collect();
        }
        let restart = self.open.values().copied().fold(position, Lsn::min);
        self.marks.push_back(Mark { position, restart, catalog_xmin: self.last_commit });
    }

    pub fn newest(&self) -> Mark {
        self.marks[self.marks.len() - 1]
    }

    /// The last mark at or before `position`. Earlier ones are forgotten.
    pub fn settle(&mut self, position: Lsn) -> Mark {
        let passed = self.marks.partition_point(|mark| mark.position <= position);
        self.marks.drain(..passed.saturating_sub(1));
        self.marks[0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restart_never_passes_a_transaction_open_at_the_acknowledged_position() {
        let mut progress = Progress::new(Lsn(10), CommitNo(1));
        progress.opened(Xid(2), Lsn(15));
        for commit in 3..20_000 {
            progress.ended(Xid(0), Some(CommitNo(commit)));
            progress.reach(Lsn(commit * 10));
        }
        progress.ended(Xid(2), Some(CommitNo(20_000)));
        progress.reach(Lsn(200_000));
        assert!(progress.marks.len() <= MAX_MARKS);
        let middle = progress.settle(Lsn(199_999));
        assert_eq!((middle.restart, middle.catalog_xmin), (Lsn(15), CommitNo(19_999)));
        assert_eq!(progress.settle(Lsn(200_001)).restart, Lsn(200_000));
    }
}
