//! The WAL senders of this node, and what each one's client last reported.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use wakeline_peers::{NodeId, StandbyIdentity};
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, Error, Lsn, Notifier, Pid, Result, SqlState, Timestamp};

use crate::{Holds, Lag};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderState {
    Startup,
    Catchup,
    Streaming,
    Backup,
    Stopping,
}

impl SenderState {
    pub fn as_str(self) -> &'static str {
        match self {
            SenderState::Startup => "startup",
            SenderState::Catchup => "catchup",
            SenderState::Streaming => "streaming",
            SenderState::Backup => "backup",
            SenderState::Stopping => "stopping",
        }
    }
}

/// The positions that a receiver has reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Positions {
    pub written: Option<Lsn>,
    pub flushed: Option<Lsn>,
    pub replayed: Option<Lsn>,
}

impl Positions {
    pub fn up_to(self, limit: Lsn) -> Positions {
        let [written, flushed, replayed] =
            [self.written, self.flushed, self.replayed].map(|it| it.map(|it| it.min(limit)));
        Positions { written, flushed, replayed }
    }
}

/// A row of `pg_stat_replication`.
#[derive(Clone)]
pub struct SenderStatus {
    pub backend: Arc<Backend>,
    pub application_name: String,
    pub state: SenderState,
    /// Whether the sender's latest stream was logical rather than physical.
    pub logical: bool,
    pub sent: Option<Lsn>,
    pub positions: Positions,
    pub lag: Lag,
    pub reply_time: Option<Timestamp>,
    /// The port that the client serves on, if it is a Wakeline standby.
    pub standby_port: Option<u16>,
    /// The standby's identity, once its stream has been accepted.
    pub identity: Option<Arc<StandbyIdentity>>,
    /// Whether the primary's roster has admitted the standby, so that `*` in
    /// `synchronous_standby_names` matches it.
    pub admitted: bool,
    /// Feedback from a client that has no slot to keep it in. These holds end with the connection.
    pub holds: Holds,
}

#[derive(Default)]
pub struct Senders {
    list: Mutex<BTreeMap<Pid, SenderStatus>>,
    holds_changed: Notifier,
    flushes_changed: Notifier,
    standby_left: Notifier,
    is_barred: AtomicBool,
}

/// Keeps new physical streams and backups from starting, until it is dropped.
pub struct PhysicalBar<'a>(&'a Senders);

impl Drop for PhysicalBar<'_> {
    fn drop(&mut self) {
        self.0.is_barred.store(false, Ordering::SeqCst);
    }
}

/// A sender's entry in the list. Dropping this removes the entry.
pub struct SenderEntry {
    senders: Arc<Senders>,
    pid: Pid,
}

impl Senders {
    pub fn register(self: &Arc<Self>, backend: &Arc<Backend>) -> SenderEntry {
        let status = SenderStatus {
            backend: backend.clone(),
            application_name: backend.activity().application_name.clone(),
            state: SenderState::Startup,
            logical: false,
            sent: None,
            positions: Positions::default(),
            lag: Lag::default(),
            reply_time: None,
            standby_port: None,
            identity: None,
            admitted: false,
            holds: Holds::default(),
        };
        self.list.lock().insert(backend.pid, status);
        SenderEntry { senders: self.clone(), pid: backend.pid }
    }

    pub fn list(&self) -> Vec<SenderStatus> {
        self.list.lock().values().cloned().collect()
    }

    /// For a cut of the log. A sender that is not in a later [`list`](Self::list) will see the bar.
    pub fn bar_physical(&self) -> PhysicalBar<'_> {
        self.is_barred.store(true, Ordering::SeqCst);
        PhysicalBar(self)
    }

    pub fn require_unbarred(&self) -> Result<()> {
        if self.is_barred.load(Ordering::SeqCst) {
            let message = "this server is cutting its log after an election";
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message));
        }
        Ok(())
    }

    /// Marks the standbys that the roster has admitted, and no others.
    pub fn set_admitted(&self, is_admitted: impl Fn(NodeId) -> bool) {
        for sender in self.list.lock().values_mut() {
            sender.admitted = sender.identity.as_ref().is_some_and(|it| is_admitted(it.id));
        }
    }

    /// Fires when the stream of a standby ends.
    pub fn standby_left(&self) -> &Notifier {
        &self.standby_left
    }

    /// How far each physical standby that has reported has flushed the log.
    pub fn flushed_by_standbys(&self) -> Vec<Lsn> {
        let list = self.list.lock();
        let standbys = list.values().filter(|sender| !sender.logical);
        standbys.filter_map(|sender| sender.positions.flushed).collect()
    }

    pub fn holds(&self) -> Holds {
        self.list.lock().values().map(|sender| sender.holds).fold(Holds::default(), Holds::and)
    }

    /// Fires when a standby reports a flush, or a sender ends.
    pub fn flushes_changed(&self) -> &Notifier {
        &self.flushes_changed
    }

    pub fn holds_changed(&self) -> &Notifier {
        &self.holds_changed
    }
}

impl SenderEntry {
    pub fn update(&self, change: impl FnOnce(&mut SenderStatus)) {
        let mut has_flushed = false;
        let holds_changed = self.senders.list.lock().get_mut(&self.pid).is_some_and(|status| {
            let before = status.holds;
            let flushed = status.positions.flushed;
            change(status);
            has_flushed = !status.logical && status.positions.flushed != flushed;
            status.holds != before
        });
        if has_flushed {
            self.senders.flushes_changed.notify();
        }
        if holds_changed {
            self.senders.holds_changed.notify();
        }
    }
}

impl Drop for SenderEntry {
    fn drop(&mut self) {
        let status = self.senders.list.lock().remove(&self.pid);
        if status.is_some_and(|status| status.identity.is_some()) {
            self.senders.standby_left.notify();
        }
        self.senders.flushes_changed.notify();
        self.senders.holds_changed.notify();
    }
}
