//! Every connection and worker, for `pg_stat_activity`, signals and the connection limits.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use wakeline_settings::Settings;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, BackendKind, Error, Notifier, Oid, Pid, Result, SqlState};

/// Above any Linux process id, so that passing one of ours to `kill` by habit hits nothing.
const FIRST_PID: i32 = 5_000_000;

pub struct Backends {
    max_clients: usize,
    max_senders: usize,
    registry: Mutex<Registry>,
    left: Notifier,
}

#[derive(Default)]
struct Registry {
    all: BTreeMap<Pid, Arc<Backend>>,
    last_pid: i32,
    clients: usize,
    senders: usize,
    closed: bool,
}

impl Registry {
    fn count_of(&mut self, kind: BackendKind) -> Option<&mut usize> {
        match kind {
            BackendKind::Client => Some(&mut self.clients),
            BackendKind::Walsender => Some(&mut self.senders),
            BackendKind::Worker(_) => None,
        }
    }
}

/// A backend's place in the list, until it is dropped.
pub struct Registered {
    backends: Arc<Backends>,
    backend: Arc<Backend>,
}

impl Backends {
    pub(crate) fn new(settings: &Settings) -> Backends {
        Backends {
            max_clients: settings.max_connections,
            max_senders: settings.max_wal_senders,
            registry: Mutex::default(),
            left: Notifier::default(),
        }
    }

    /// Clients and senders have limits of their own, so neither can keep the other out.
    pub fn register(self: &Arc<Self>, kind: BackendKind) -> Result<Registered> {
        let mut registry = self.registry.lock();
        let refuse = |code, message: String| Err(Error::new(code, message).fatal());
        match kind {
            BackendKind::Worker(_) => {}
            _ if registry.closed => {
                return refuse(
                    SqlState::CANNOT_CONNECT_NOW,
                    "the database system is shutting down".into(),
                );
            }
            BackendKind::Client if registry.clients >= self.max_clients => {
                return refuse(
                    SqlState::TOO_MANY_CONNECTIONS,
                    "sorry, too many clients already".into(),
                );
            }
            BackendKind::Walsender if registry.senders >= self.max_senders => {
                let limit = self.max_senders;
                let message = format!(
                    "number of requested standby connections exceeds \"max_wal_senders\" (currently {limit})"
                );
                return refuse(SqlState::TOO_MANY_CONNECTIONS, message);
            }
            _ => {}
        }
        let pid = loop {
            registry.last_pid = registry.last_pid.wrapping_add(1).max(FIRST_PID);
            if !registry.all.contains_key(&Pid(registry.last_pid)) {
                break Pid(registry.last_pid);
            }
        };
        let backend = Backend::new(pid, kind);
        registry.all.insert(pid, backend.clone());
        if let Some(count) = registry.count_of(kind) {
            *count += 1;
        }
        Ok(Registered { backends: self.clone(), backend })
    }

    /// Turns away every new client and sender.
    pub fn close(&self) {
        self.registry.lock().closed = true;
    }

    pub fn list(&self) -> Vec<Arc<Backend>> {
        self.registry.lock().all.values().cloned().collect()
    }

    /// A client, a sender or a worker that connects out. The server's others take no signals from users.
    pub fn connection(&self, pid: Pid) -> Option<Arc<Backend>> {
        let backend = self.registry.lock().all.get(&pid).cloned();
        let connects =
            |name: &str| name == "walreceiver" || name.starts_with("logical replication");
        backend
            .filter(|backend| !matches!(backend.kind, BackendKind::Worker(name) if !connects(name)))
    }

    pub fn in_database(&self, database: Oid) -> Vec<Arc<Backend>> {
        let mut backends = self.list();
        backends.retain(|backend| backend.activity().database == Some(database));
        backends
    }

    /// Fires when a backend has gone.
    pub fn left(&self) -> &Notifier {
        &self.left
    }
}

impl Deref for Registered {
    type Target = Arc<Backend>;

    fn deref(&self) -> &Arc<Backend> {
        &self.backend
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let mut registry = self.backends.registry.lock();
        registry.all.remove(&self.backend.pid);
        if let Some(count) = registry.count_of(self.backend.kind) {
            *count -= 1;
        }
        drop(registry);
        self.backends.left.notify();
    }
}
