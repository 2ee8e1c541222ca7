//! A member's part in elections: the thread that drives the state machine of `wakeline-election`.
//!
//! ```text
//! Peers.Elect --> inbox --> election thread --> links --> the other members
//!                   ^             |
//!                   |             v  duties, in order
//!                   `------ elector thread (the controller)
//! ```
//!
//! The election thread never waits for the disk or for a change of role, so heartbeats go on while
//! the log is slow. Whatever needs the disk is a [`Duty`] for the controller's own thread.

mod driver;
mod link;

use std::collections::BTreeSet;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use tokio::runtime::Handle;
use wakeline_election::{Action, Election, Envelope, Event, LastRecord};
use wakeline_engine::Engine;
use wakeline_peers::{Address, ClusterKey, MEMBER_USER, NodeId};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_types::sync::Mutex;
use wakeline_types::{Latch, Notifier, Result, Thread};

use self::driver::Driver;

/// Messages beyond this many are dropped, as a network might drop them.
const INBOX_MESSAGES: usize = 1024;

/// A queue whose reader waits on a latch, since the simulator must see every wait.
pub(crate) struct Mailbox<T> {
    sender: Sender<T>,
    receiver: Receiver<T>,
    pub latch: Arc<Latch>,
}

impl<T> Mailbox<T> {
    fn new() -> Mailbox<T> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Mailbox { sender, receiver, latch: Arc::default() }
    }

    fn post(&self, item: T) {
        // The mailbox holds its own receiver, so this cannot fail.
        drop(self.sender.send(item));
        self.latch.set();
    }

    pub fn take(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }
}

enum Input {
    Message { envelope: Envelope, address: Address },
    Event(Event),
    Stop,
}

/// What the controller must do for the election.
pub(crate) enum Duty {
    /// `address` is that of the member that the action names, if it names one.
    Act {
        action: Action,
        address: Option<Address>,
    },
    Stop,
}

/// What this member believes now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct GroupStatus {
    pub leader: Option<NodeId>,
    pub is_candidate: bool,
    /// The members that the leader has heard from lately, itself included.
    pub healthy: BTreeSet<NodeId>,
    /// How many times an operator's request to stand has been acted on.
    pub stands: u64,
}

pub(crate) struct Group {
    pub id: NodeId,
    pub key: ClusterKey,
    inbox: Mailbox<Input>,
    pub duties: Mailbox<Duty>,
    status: Mutex<GroupStatus>,
    pub status_changed: Notifier,
    threads: Mutex<Vec<Thread>>,
}

impl Group {
    /// Starts the election thread, and a thread that runs `elector` until it takes [`Duty::Stop`].
    pub fn start(
        engine: Arc<Engine>,
        runtime: Handle,
        (id, key): (NodeId, ClusterKey),
        beginning: (Election, Vec<Action>),
        elector: impl FnOnce(&Group) + Send + 'static,
    ) -> Result<Arc<Group>> {
        let group = Arc::new(Group {
            id,
            key,
            inbox: Mailbox::new(),
            duties: Mailbox::new(),
            status: Mutex::default(),
            status_changed: Notifier::default(),
            threads: Mutex::default(),
        });
        let its_group = group.clone();
        let elector = Thread::spawn("elector", move || elector(&its_group))?;
        group.threads.lock().push(elector);
        let its_group = group.clone();
        let drive = move || Driver::new(its_group, engine, runtime, beginning).run();
        let driver =
            Thread::spawn("election", drive).inspect_err(|_| group.duties.post(Duty::Stop))?;
        group.threads.lock().push(driver);
        Ok(group)
    }

    pub fn deliver(&self, envelope: Envelope, address: Address) {
        if envelope.to == self.id && self.inbox.receiver.len() < INBOX_MESSAGES {
            self.inbox.post(Input::Message { envelope, address });
        }
    }

    pub fn report(&self, event: Event) {
        self.inbox.post(Input::Event(event));
    }

    pub fn status(&self) -> GroupStatus {
        self.status.lock().clone()
    }

    /// Returns when the duties that were due have been carried out, and both threads have ended.
    pub fn stop(&self) {
        self.inbox.post(Input::Stop);
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(Thread::join);
    }
}

/// The last record that `engine` has flushed.
pub(crate) fn last_record(engine: &Engine) -> LastRecord {
    let end = engine.wal().flushed();
    LastRecord { timeline: engine.wal().segments().history().timeline_at(end.back(1)), end }
}

/// How to reach the member at `address`. A node that serves TLS insists on it from the others. No
/// certificate is checked, since the proof of the cluster key is bound to the connection.
pub(crate) fn way_to_member(settings: &Settings, address: &Address) -> Result<ConnInfo> {
    let mut server = ConnInfo::default().at(&address.host, &address.port.to_string())?;
    server.set("user", MEMBER_USER)?;
    server.set("sslmode", if settings.ssl { "require" } else { "prefer" })?;
    server.set("channel_binding", if settings.ssl { "require" } else { "prefer" })?;
    Ok(server)
}
