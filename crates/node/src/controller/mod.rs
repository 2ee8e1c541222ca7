//! The controller makes every change of role. Everything else only sends it events.
//!
//! | Event                       | Sent by                             | Handled in    |
//! |-----------------------------|-------------------------------------|---------------|
//! | Promote                     | An operator, or the end of recovery | `promotion`   |
//! | Switch over                 | An operator                         | `switchover`  |
//! | Follow another server       | An operator, or a switchover        | `mod`         |
//! | A newer timeline has begun  | A peer, or the greeter              | `peer_events` |
//! | Give or release a promise   | A candidate, or the greeter         | `peer_events` |
//! | Vote, follow, lead, resign  | The election thread of a member     | `elector`     |
//! | Join, remove, hand over     | An operator, or another member      | `membership`  |
//! | Leave the fenced role       | The greeter                         | `role`        |
//! | Stop                        | The node's shutdown                 | `mod`         |
//!
//! Each event is handled on its sender's thread, inside one [`RoleChange`](role::RoleChange), so
//! events never overlap.

mod canvass;
mod early_sending;
mod elector;
mod greeter;
mod membership;
mod peer_events;
mod promotion;
mod role;
mod switchover;

use std::sync::{Arc, Weak};

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::watch;
use wakeline_election::{Envelope, Event};
use wakeline_engine::{Engine, Running};
use wakeline_peers::{Address, ClusterKey, JoinOrder, NodeId, PeerRequest, PeerState};
use wakeline_proto::SwitchoverResponse;
use wakeline_rpc::{Joiner, PromotionKind, Roles};
use wakeline_settings::ConnInfo;
use wakeline_subscriber::Subscriber;
use wakeline_types::sync::{LockRank, Mutex, RankedMutex};
use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_walreceiver::{Receiver, SystemIdentity, find_upstream};

use self::greeter::Greeter;
use self::role::{NodeRole, RoleSlot};
use crate::archiving::ArchiveWorkers;
use crate::directory::{DataDirectory, RECOVERY_SIGNAL, unusable};
use crate::follow::pointed_at;
use crate::group::Group;
use crate::peers::Peers;
use crate::reload::Reloader;
use crate::signals::Signals;

/// The parts of the node that a change of role acts on.
pub(crate) struct NodeParts {
    pub directory: Arc<DataDirectory>,
    pub engine: Arc<Engine>,
    pub archive: Arc<ArchiveWorkers>,
    pub subscriber: Arc<Subscriber>,
    pub reloader: Reloader,
    pub requests: Signals,
    pub runtime: Handle,
    /// The settings on the command line.
    pub overrides: Vec<(String, String)>,
}

pub(crate) struct Controller {
    this: Weak<Controller>,
    node: NodeParts,
    peers: Peers,
    greeter: Arc<Greeter>,
    /// This is set while the node takes part in elections.
    group: Mutex<Option<Arc<Group>>>,
    /// Held by a promotion that stops the elections, until it has started them again.
    leaving_elections: Mutex<()>,
    join_order: Mutex<JoinOrder>,
    role: RankedMutex<RoleSlot>,
    /// The standby role owns its receiver. This handle is for status queries, which must not wait
    /// for a change of role.
    receiver: Mutex<Weak<Receiver>>,
    /// Whether the node is stopping. Each change of role marks the value as changed, so that health
    /// checks look again.
    is_stopping: watch::Sender<bool>,
}

impl Controller {
    /// Takes charge of an engine that has just started. A standby begins to receive.
    pub fn start(node: NodeParts, peers: Peers, running: Running) -> Result<Arc<Controller>> {
        let role = NodeRole::at_start(running, node.directory.role());
        let controller = Arc::new_cyclic(|this| Controller {
            this: this.clone(),
            group: Mutex::default(),
            leaving_elections: Mutex::default(),
            join_order: Mutex::default(),
            node,
            peers,
            greeter: Arc::default(),
            role: RankedMutex::new(LockRank::NodeRole, RoleSlot::new(role)),
            receiver: Mutex::default(),
            is_stopping: watch::Sender::new(false),
        });
        let mut change = controller.lock_role()?;
        // A primary that cannot fetch its log back yet starts fenced, and the greeter tries again.
        if !change.must_fetch_back() {
            change.settle()?;
            if change.holds_primary_role() {
                controller.found_group(&change)?;
            } else {
                controller.start_elections()?;
            }
        }
        drop(change);
        controller.greeter.start(controller.clone())?;
        Ok(controller)
    }

    pub fn receiver(&self) -> Option<Arc<Receiver>> {
        self.receiver.lock().upgrade()
    }

    /// Why the last change of role has left the node fenced, if it has.
    pub fn fenced_by(&self) -> Option<Error> {
        self.greeter.fenced_by.lock().clone()
    }

    /// The value says whether the node is stopping, and is marked as changed with the role.
    pub fn watch_role(&self) -> watch::Receiver<bool> {
        self.is_stopping.subscribe()
    }

    /// Fails the health checks, so that load balancers turn away from this node.
    pub fn announce_stop(&self) {
        self.is_stopping.send_replace(true);
    }

    /// Waits for a change of role that is under way, refuses all later events, and stops the
    /// receiver. Returns the engine in its last role, for the caller to close.
    pub fn stop(&self) -> Running {
        self.stop_elections();
        let running = self.role.lock().stop();
        // A change of role that was under way may have started them again.
        self.stop_elections();
        self.peers.stop();
        self.greeter.join();
        running
    }

    /// Ends the connections that a former primary cannot go on serving: those of consumers, which
    /// have no lease on their slots, and those of the standbys that lease a slot here.
    fn dismiss_slot_readers(&self) {
        let engine = &self.node.engine;
        let slots = engine.slots().list().into_iter().filter(|slot| slot.state.is_failover());
        for reader in slots.filter_map(|slot| engine.backends().connection(slot.active_pid?)) {
            reader.terminate(no_longer_primary());
        }
    }
}

fn no_longer_primary() -> Error {
    Error::new(
        SqlState::ADMIN_SHUTDOWN,
        "terminating connection because this server is no longer the primary",
    )
    .hint("Connect again, naming all the servers.")
}

impl Roles for Controller {
    fn promote(&self, kind: PromotionKind) -> Result<Vec<String>> {
        match self.group() {
            Some(group) => self.promote_member(&group, kind),
            None => self.run_promotion(&mut self.lock_role()?, kind),
        }
    }

    fn switch_over(&self, to: &ConnInfo) -> Result<SwitchoverResponse> {
        match self.group() {
            Some(_) => self.switch_over_in_group(to),
            None => self.run_switchover(&mut self.begin_change()?, to),
        }
    }

    /// Points this standby at `primary` for good, if that server lets it in.
    fn follow(&self, primary: &Address) -> Result<()> {
        let NodeParts { directory, engine, runtime, reloader, .. } = &self.node;
        let mut change = self.begin_change()?;
        engine.role().require_standby()?;
        if self.group().is_some() {
            return Err(unusable("a member follows the primary that its group elects".into()));
        }
        if directory.recovers_from_archive() {
            return Err(unusable("this server recovers from the archive, and follows none".into())
                .hint(format!(
                    "Replace \"{RECOVERY_SIGNAL}\" with \"standby.signal\", and restart."
                )));
        }
        let config = engine.config();
        let current = ConnInfo::parse(&config.current().primary_conninfo)?.with_service()?;
        let server = current.at(&primary.host, &primary.port.to_string())?;
        find_upstream(runtime, &server, Some(&SystemIdentity::of(engine)))?;
        let upstream = pointed_at(&current, primary)?;

        change.stop_receiving()?;
        config.alter_system("primary_conninfo", Some(&upstream.to_string()))?;
        reloader.reload();
        change.settle()
    }

    fn answer_peer(&self, request: PeerRequest, address: &Address) -> Result<(PeerState, Bytes)> {
        let log = self.answer(request, address)?;
        Ok((self.peers.state(), log))
    }

    fn admit_member(&self, joiner: Joiner, backend: &Backend) -> Result<ClusterKey> {
        self.admit(joiner, backend)
    }

    fn remove_member(&self, name: &str, backend: &Arc<Backend>) -> Result<()> {
        self.remove(name, backend)
    }

    fn member_key(&self) -> Option<ClusterKey> {
        self.group().map(|group| group.key)
    }

    fn deliver(&self, envelope: Envelope, address: Address) -> bool {
        self.group().map(|group| group.deliver(envelope, address)).is_some()
    }

    fn hang_up(&self, member: NodeId) {
        self.group().inspect(|group| group.report(Event::HungUp(member)));
    }
}
