//! The registry of live snapshots.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, CommitNo, Error, Notifier, Oid, Pid, SqlState, Timestamp};

const CANCELLATIONS_KEPT: usize = 32;

/// A database's row of `pg_stat_database_conflicts`, since the server started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConflictCounts {
    pub snapshot: u64,
    pub active_logical_slot: u64,
}

/// A reader that was cancelled because a replayed horizon passed its snapshot.
#[derive(Clone, Copy, Debug)]
pub struct Cancellation {
    pub time: Timestamp,
    pub pid: Pid,
    pub database: Oid,
}

struct Reader {
    backend: Arc<Backend>,
    database: Oid,
    snapshot: CommitNo,
    cancelled: bool,
    /// Set while other transactions may import the snapshot.
    exported: Option<Exporter>,
}

/// The kind of transaction that exported a snapshot.
#[derive(Clone, Copy, Debug)]
pub struct Exporter {
    pub serializable: bool,
    pub read_only: bool,
}

#[derive(Default)]
struct Registry {
    next_id: u64,
    readers: HashMap<u64, Reader>,
    counts: HashMap<Oid, ConflictCounts>,
    cancellations: VecDeque<Cancellation>,
}

#[derive(Default)]
pub struct Readers {
    registry: Mutex<Registry>,
    released: Notifier,
}

/// A registered snapshot. Clean-up keeps every version that it can see, until it is dropped.
pub struct Snapshot {
    readers: Arc<Readers>,
    id: u64,
    commit: CommitNo,
}

impl Snapshot {
    /// The last commit that the snapshot sees.
    pub fn commit(&self) -> CommitNo {
        self.commit
    }

    /// Exports the snapshot until it is withdrawn or dropped. Returns the id to
    /// [import](Readers::import) it by.
    pub fn export(&self, exporter: Exporter) -> u64 {
        self.set_exported(Some(exporter));
        self.id
    }

    pub fn withdraw(&self) {
        self.set_exported(None);
    }

    fn set_exported(&self, exported: Option<Exporter>) {
        if let Some(reader) = self.readers.registry.lock().readers.get_mut(&self.id) {
            reader.exported = exported;
        }
    }
}

impl Readers {
    /// Registers a snapshot at `visible()`, which is called under the lock. Otherwise a horizon
    /// computed between the call and the registration could pass the snapshot.
    pub fn take(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        database: Oid,
        visible: impl FnOnce() -> CommitNo,
    ) -> Snapshot {
        let mut registry = self.registry.lock();
        self.register(&mut registry, backend, database, visible())
    }

    /// Registers a copy of an exported snapshot, and returns it with its database and exporter. The
    /// lookup and the registration share one lock, so the original cannot end and release its
    /// versions in between.
    pub fn import(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        id: u64,
        commit: CommitNo,
    ) -> Option<(Snapshot, Oid, Exporter)> {
        let mut registry = self.registry.lock();
        let original = registry.readers.get(&id)?;
        let exporter =
            original.exported.filter(|_| original.snapshot == commit && !original.cancelled)?;
        let database = original.database;
        Some((self.register(&mut registry, backend, database, commit), database, exporter))
    }

    fn register(
        self: &Arc<Self>,
        registry: &mut Registry,
        backend: &Arc<Backend>,
        database: Oid,
        snapshot: CommitNo,
    ) -> Snapshot {
        let id = registry.next_id;
        let backend = backend.clone();
        registry.next_id += 1;
        let reader = Reader { backend, database, snapshot, cancelled: false, exported: None };
        registry.readers.insert(id, reader);
        Snapshot { readers: self.clone(), id, commit: snapshot }
    }

    /// The oldest snapshot in one database, or in any.
    pub fn oldest(&self, database: Option<Oid>) -> Option<CommitNo> {
        self.oldest_where(|reader| database.is_none_or(|database| reader.database == database))
    }

    /// A backend's `backend_xmin`.
    pub fn oldest_of(&self, pid: Pid) -> Option<CommitNo> {
        self.oldest_where(|reader| reader.backend.pid == pid)
    }

    /// Every live snapshot, with the backend that has it.
    pub fn list(&self) -> Vec<(CommitNo, Arc<Backend>)> {
        let registry = self.registry.lock();
        registry.readers.values().map(|reader| (reader.snapshot, reader.backend.clone())).collect()
    }

    fn oldest_where(&self, counts: impl Fn(&Reader) -> bool) -> Option<CommitNo> {
        let registry = self.registry.lock();
        registry
            .readers
            .values()
            .filter(|reader| counts(reader))
            .map(|reader| reader.snapshot)
            .min()
    }

    /// Fires whenever a snapshot ends, so subscribe only while waiting for one.
    pub fn released(&self) -> &Notifier {
        &self.released
    }

    /// Cancels the readers of `database` that `horizon` has passed.
    pub fn cancel_before(&self, database: Oid, horizon: CommitNo) {
        let mut victims = HashMap::default();
        let mut registry = self.registry.lock();
        for reader in registry.readers.values_mut() {
            if reader.database == database && reader.snapshot < horizon && !reader.cancelled {
                // Mark the backend under the lock. Otherwise the mark could outlive this snapshot
                // and cancel the backend's next one.
                reader.cancelled = true;
                reader.backend.mark_conflict(snapshot_conflict());
                victims.insert(reader.backend.pid, reader.backend.clone());
            }
        }
        registry.counts.entry(database).or_default().snapshot += victims.len() as u64;
        for &pid in victims.keys() {
            registry.cancellations.push_front(Cancellation {
                time: Timestamp::now(),
                pid,
                database,
            });
            registry.cancellations.truncate(CANCELLATIONS_KEPT);
        }
        drop(registry);
        victims.values().for_each(|backend| backend.wake());
    }

    /// The number of readers cancelled so far, in all databases.
    pub fn cancelled(&self) -> u64 {
        self.registry.lock().counts.values().map(|counts| counts.snapshot).sum()
    }

    /// The most recent cancellations, newest first.
    pub fn cancellations(&self) -> Vec<Cancellation> {
        self.registry.lock().cancellations.iter().copied().collect()
    }

    pub fn count_slot_conflict(&self, database: Oid) {
        self.registry.lock().counts.entry(database).or_default().active_logical_slot += 1;
    }

    pub fn conflicts(&self, database: Oid) -> ConflictCounts {
        self.registry.lock().counts.get(&database).copied().unwrap_or_default()
    }
}

fn snapshot_conflict() -> Error {
    Error::new(SqlState::SERIALIZATION_FAILURE, "canceling statement due to conflict with recovery")
        .detail("User query might have needed to see row versions that must be removed.")
        .hint("Trying again can help. To prevent this, turn hot_standby_feedback on, or raise max_standby_streaming_delay.")
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let mut registry = self.readers.registry.lock();
        if let Some(ended) = registry.readers.remove(&self.id).filter(|reader| reader.cancelled) {
            let same_backend =
                |other: &Reader| other.cancelled && other.backend.pid == ended.backend.pid;
            if !registry.readers.values().any(same_backend) {
                ended.backend.clear_conflict();
            }
        }
        drop(registry);
        self.readers.released.notify();
    }
}

#[cfg(test)]
mod tests {
    use wakeline_types::BackendKind;

    use super::*;

    #[test]
    fn only_passed_readers_of_the_database_are_cancelled_and_only_while_they_read() {
        let readers = Arc::<Readers>::default();
        let backends = [1, 2, 3].map(|pid| Backend::new(Pid(pid), BackendKind::Client));
        let passed = readers.take(&backends[0], Oid(5), || CommitNo(9));
        let _at_the_horizon = readers.take(&backends[1], Oid(5), || CommitNo(10));
        let _elsewhere = readers.take(&backends[2], Oid(6), || CommitNo(1));
        (0..2).for_each(|_| readers.cancel_before(Oid(5), CommitNo(10)));
        assert_eq!(
            backends.each_ref().map(|backend| backend.check().is_err()),
            [true, false, false]
        );
        assert_eq!(readers.conflicts(Oid(5)).snapshot, 1);
        assert_eq!(readers.oldest(Some(Oid(5))), Some(CommitNo(9)), "it holds until it lets go");
        drop(passed);
        assert!(backends[0].check().is_ok());
    }
}
