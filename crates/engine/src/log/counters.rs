//! The counters that give out transaction ids, commit numbers and object ids.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use wakeline_types::{CommitNo, Error, Oid, Result, SqlState, Xid};

/// The store gives the ids at the top of the range meanings of its own.
const LAST_OBJECT_ID: u32 = u32::MAX - 16;

/// Replay raises the counters past each number that it meets, so a promoted standby repeats none.
pub struct Counters {
    /// Transaction ids and commit numbers come from this one counter.
    next_number: AtomicU64,
    next_object_id: AtomicU32,
}

impl Counters {
    pub(crate) fn new(next_xid: Xid, next_object_id: Oid) -> Counters {
        Counters { next_number: next_xid.0.into(), next_object_id: next_object_id.0.into() }
    }

    /// The id that the next transaction would get. `age()` measures from it.
    pub fn next_xid(&self) -> Xid {
        Xid(self.next_number.load(Ordering::Acquire))
    }

    pub(crate) fn next_object_id(&self) -> Oid {
        Oid(self.next_object_id.load(Ordering::Acquire))
    }

    pub(crate) fn take_xid(&self) -> Xid {
        Xid(self.next_number.fetch_add(1, Ordering::AcqRel))
    }

    pub(super) fn take_commit_number(&self) -> CommitNo {
        CommitNo(self.take_xid().0)
    }

    pub(crate) fn take_object_id(&self) -> Result<Oid> {
        let step = |id| (id < LAST_OBJECT_ID).then_some(id + 1);
        let taken = self.next_object_id.fetch_update(Ordering::AcqRel, Ordering::Acquire, step);
        let used_up = |_| Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "object ids are used up");
        taken.map(Oid).map_err(used_up)
    }

    pub(super) fn pass_number(&self, used: u64) {
        self.next_number.fetch_max(used + 1, Ordering::AcqRel);
    }

    pub(crate) fn pass_object_id(&self, used: Oid) {
        self.next_object_id.fetch_max(used.0 + 1, Ordering::AcqRel);
    }
}
