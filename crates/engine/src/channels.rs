//! The channels of `LISTEN` and `NOTIFY`. They are this node's alone, and nothing is logged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use wakeline_types::{Backend, Error, Oid, Pid, SqlState};

/// A listener that leaves this much unread is disconnected, so that it cannot fill the memory or hold
/// up those who notify.
const UNREAD_BYTES_MAX: usize = 256 << 20;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Notification {
    pub sender: Pid,
    pub channel: String,
    pub payload: String,
}

impl Notification {
    pub fn memory_bytes(&self) -> usize {
        2 * size_of::<Notification>() + self.channel.len() + self.payload.len()
    }
}

struct Listener {
    backend: Arc<Backend>,
    database: Oid,
    channels: BTreeSet<String>,
    unread: Vec<Arc<Notification>>,
    unread_bytes: usize,
}

/// The lock is held only to wake or terminate a backend.
#[derive(Default)]
pub struct Channels(Mutex<BTreeMap<Pid, Listener>>);

impl Channels {
    /// Makes `channels` the only ones that `backend` listens on.
    pub fn listen(&self, backend: &Arc<Backend>, database: Oid, channels: &BTreeSet<String>) {
        let listeners = &mut *self.0.lock();
        if channels.is_empty() {
            listeners.remove(&backend.pid);
            return;
        }
        let listener = listeners.entry(backend.pid).or_insert_with(|| Listener {
            backend: backend.clone(),
            database,
            channels: BTreeSet::new(),
            unread: Vec::new(),
            unread_bytes: 0,
        });
        listener.channels.clone_from(channels);
    }

    /// Passes on the notifications of a transaction that has committed.
    pub fn notify(&self, database: Oid, notifications: &[Arc<Notification>]) {
        for listener in self.0.lock().values_mut().filter(|it| it.database == database) {
            let before = listener.unread.len();
            for each in notifications.iter().filter(|it| listener.channels.contains(&it.channel)) {
                listener.unread_bytes += each.memory_bytes();
                listener.unread.push(each.clone());
            }
            if listener.unread_bytes > UNREAD_BYTES_MAX {
                listener.backend.terminate(too_many_unread());
                listener.channels.clear();
                listener.unread = Vec::new();
            } else if listener.unread.len() > before {
                listener.backend.latch().set();
            }
        }
    }

    pub fn take_unread(&self, listener: Pid) -> Vec<Arc<Notification>> {
        self.0.lock().get_mut(&listener).map_or_else(Vec::new, |listener| {
            listener.unread_bytes = 0;
            std::mem::take(&mut listener.unread)
        })
    }
}

fn too_many_unread() -> Error {
    let megabytes = UNREAD_BYTES_MAX >> 20;
    let message =
        format!("terminating connection because {megabytes} MB of notifications are unread");
    Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
        .hint("A listener gets its notifications only between transactions.")
}
