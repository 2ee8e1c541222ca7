//! The nodes of a run: restarts them when they exit, and gives access to them while they are up.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use wakeline_engine::{Connection, Engine, is_unreachable};
use wakeline_node::{BackupUse, Exit, Signals, StartOptions, base_backup};
use wakeline_proto::tasks::block_on;
use wakeline_rpc::Services;
use wakeline_settings::ConnInfo;
use wakeline_types::{BackendKind, Result, TimelineId};

use crate::disk::{SimulatedDisk, Unsynced};
use crate::history::History;
use crate::machine::is_injected;
use crate::network::Network;
use crate::scheduler::{self, ProcessId, elapsed, tally, trace, violate, wait_until};
use crate::slots::SlotBook;
use crate::{Scenario, chance, clients};

pub const FIRST_PORT: u16 = 1000;
/// A timeout that is longer than any fault, and longer than any wait in the server.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The cluster's configuration, which is fixed for the whole run.
#[derive(Debug)]
pub struct Shape {
    pub nodes: usize,
    /// The first this many nodes are the members of a group. Any others only follow.
    pub members: usize,
    /// Whether commits and consumers wait for a standby.
    pub synchronous: bool,
    /// The server's size thresholds are shifted right by this many bits, so that small workloads
    /// reach them.
    pub threshold_shift: u32,
    pub settings: Vec<(&'static str, &'static str)>,
}

/// A node that is serving.
pub struct Running {
    pub services: Services,
    pub routes: tonic::service::Routes,
    pub signals: Signals,
}

#[derive(Default)]
pub struct Node {
    pub directory: PathBuf,
    pub disk: RefCell<SimulatedDisk>,
    process: Cell<Option<ProcessId>>,
    running: RefCell<Option<Rc<Running>>>,
    /// The `--follow` option that the node is started with, until a start succeeds.
    pub follow: RefCell<Option<ConnInfo>>,
    /// Whether the node becomes a member with `--join`.
    pub joins: Cell<bool>,
    /// The node's clock runs faster than true time by this many percent, or slower.
    pub clock_drift: Cell<i32>,
    /// Until this time, each sync takes up to 300 ms.
    pub disk_slow_until: Cell<Duration>,
    /// While this is set, the supervisor does not start the node.
    pub held_down: Cell<bool>,
    /// The node runs a restored backup and is not a member of the cluster. No client uses it.
    pub is_copy: Cell<bool>,
    /// The node's disk hangs when a promotion is about to fork the timeline. Wiping the node clears
    /// this.
    pub is_doomed: Cell<bool>,
    down_until: Cell<Duration>,
    power_loss: Cell<Option<Unsynced>>,
}

pub struct Cluster {
    pub scenario: Scenario,
    pub shape: Shape,
    pub root: PathBuf,
    pub nodes: Vec<Node>,
    pub network: RefCell<Network>,
    pub history: RefCell<History>,
    pub slots: RefCell<SlotBook>,
    pub archive: crate::archive::Archive,
    pub subscription: crate::subscription::Subscription,
    /// The node that the operator believes to be the primary.
    pub primary: Cell<usize>,
    pub timeline: Cell<TimelineId>,
    /// Completed promotions that the operator has not yet looked at.
    pub promoted: RefCell<Vec<(usize, wakeline_timeline::History)>>,
    /// Whether clients and consumers may begin new work.
    pub busy: Cell<bool>,
    /// When the last of the faults so far ends.
    pub calm_from: Cell<Duration>,
}

thread_local! {
    static CLUSTER: RefCell<Option<Rc<Cluster>>> = const { RefCell::new(None) };
}

pub fn cluster() -> Rc<Cluster> {
    CLUSTER.with_borrow(|cluster| cluster.clone().expect("a run has begun"))
}

pub fn address(nodes: impl IntoIterator<Item = usize>) -> ConnInfo {
    let ports: Vec<_> = nodes.into_iter().map(|it| (FIRST_PORT + it as u16).to_string()).collect();
    let hosts = vec!["127.0.0.1"; ports.len()].join(",");
    ConnInfo::parse(&format!("host={hosts} port={}", ports.join(","))).expect("a valid address")
}

impl Running {
    pub fn engine(&self) -> &Arc<Engine> {
        &self.services.engine
    }

    /// Runs `work` as a client of the `postgres` database.
    pub fn connect<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let backend = self.engine().backends().register(BackendKind::Client)?;
        let database = self.engine().admission().database_named("postgres")?;
        work(&Connection::new(self.engine().clone(), Arc::clone(&backend), Some(database))?)
    }
}

/// Clears `Node::running` when the node's main thread ends, so that the node's state is dropped
/// inside its own process.
struct InService<'a>(&'a Node);

impl Drop for InService<'_> {
    fn drop(&mut self) {
        drop(self.0.running.take());
    }
}

impl Cluster {
    pub fn install(scenario: Scenario, shape: Shape, root: PathBuf) {
        let node = |index| Node {
            directory: root.join(format!("n{index}")),
            disk: RefCell::new(SimulatedDisk::new(root.join(format!("attic{index}")))),
            ..Node::default()
        };
        let nodes: Vec<_> = (0..shape.nodes).map(node).collect();
        nodes.iter().for_each(|node| std::fs::create_dir(&node.directory).expect("a directory"));
        let timeline = Cell::new(TimelineId::FIRST);
        let cluster = Cluster {
            scenario,
            shape,
            root,
            nodes,
            network: RefCell::default(),
            history: RefCell::default(),
            slots: RefCell::default(),
            archive: Default::default(),
            subscription: Default::default(),
            primary: Cell::new(0),
            timeline,
            promoted: RefCell::default(),
            busy: Cell::new(false),
            calm_from: Cell::default(),
        };
        CLUSTER.set(Some(Rc::new(cluster)));
    }

    pub fn uninstall() {
        CLUSTER.take();
    }

    pub fn all(&self) -> std::ops::Range<usize> {
        0..self.nodes.len()
    }

    pub fn others(&self, node: usize) -> Vec<usize> {
        self.all().filter(|other| *other != node).collect()
    }

    pub fn is_up(&self, node: usize) -> bool {
        self.nodes[node].running.borrow().is_some()
    }

    /// Each node's process, if all are up.
    pub fn processes(&self) -> Option<Vec<ProcessId>> {
        self.all().map(|node| self.nodes[node].process.get().filter(|_| self.is_up(node))).collect()
    }

    pub fn process_of(&self, node: usize) -> Option<ProcessId> {
        self.nodes[node].process.get()
    }

    pub fn await_up(&self, node: usize) {
        if !wait_until(PATIENCE, || self.is_up(node)) {
            violate(format_args!("n{node} does not come up"));
        }
    }

    /// Inspects a node's engine, if the node is up. `read` must take no lock, because taking one
    /// can switch to another thread.
    pub fn peek<T>(&self, node: usize, read: impl FnOnce(&Engine) -> T) -> Option<T> {
        self.nodes[node].running.borrow().as_ref().map(|running| read(running.engine()))
    }

    pub fn is_primary(&self, node: usize) -> bool {
        self.peek(node, |engine| !engine.in_recovery()) == Some(true)
    }

    /// Starts a thread in a node's process, if the node is up.
    pub fn spawn_on(&self, node: usize, name: &str, work: impl FnOnce(&Running) + 'static) {
        let process = self.nodes[node].process.get();
        let running = self.nodes[node].running.borrow().clone();
        if let Some((process, running)) = process.zip(running) {
            scheduler::spawn(process, name, move || work(&running));
        }
    }

    /// Runs `work` in a node's process. Returns `None` if the node is down, or dies before `work`
    /// finishes.
    pub fn on<T: 'static>(
        &self,
        node: usize,
        work: impl FnOnce(&Running) -> T + 'static,
    ) -> Option<T> {
        let (sender, outcome) = oneshot::channel();
        self.spawn_on(node, "command", |running| drop(sender.send(work(running))));
        block_on(&Handle::current(), outcome).ok()
    }

    /// Kills a node's process. With `power_loss`, the machine also loses power and is unreachable
    /// for a while.
    pub fn crash(&self, index: usize, power_loss: Option<Unsynced>) {
        let node = &self.nodes[index];
        let downtime = chance::millis(1..400);
        tally(if power_loss.is_some() { "power losses" } else { "kills" });
        node.down_until.set(elapsed() + downtime);
        if power_loss.is_some() {
            node.power_loss.set(node.power_loss.get().or(power_loss));
            self.network.borrow_mut().isolate(index, downtime);
        }
        node.process.get().into_iter().for_each(scheduler::kill);
    }

    /// Empties a node's directory, and keeps it down.
    pub fn wipe(&self, index: usize) {
        let node = &self.nodes[index];
        node.held_down.set(true);
        self.history.borrow_mut().rebuilt.push(index);
        self.crash(index, None);
        node.disk.borrow_mut().lose_power(Unsynced::Kept);
        std::fs::remove_dir_all(&node.directory)
            .and_then(|()| std::fs::create_dir(&node.directory))
            .expect("a directory");
        node.follow.take();
        node.is_copy.set(false);
        node.is_doomed.set(false);
    }

    /// Empties a node's directory, and has it take a base backup.
    pub fn rebuild(&self, index: usize) {
        self.wipe(index);
        self.nodes[index].follow.replace(Some(address([self.primary.get()])));
        self.nodes[index].held_down.set(false);
    }

    /// Keeps a node running, as a service manager would.
    pub fn supervise(self: Rc<Self>, index: usize) {
        let node = &self.nodes[index];
        loop {
            wait_until(Duration::MAX, || {
                !node.held_down.get() && elapsed() >= node.down_until.get()
            });
            match node.power_loss.take() {
                Some(unsynced) => node.disk.borrow_mut().lose_power(unsynced),
                None if chance::one_in(2) => node.disk.borrow_mut().evict(),
                None => {}
            }
            let process = scheduler::new_process(index);
            let (alive, ended) = oneshot::channel::<()>();
            node.process.set(Some(process));
            scheduler::spawn(process, "main", move || {
                let _alive = alive;
                cluster().run_node(index);
                scheduler::exit();
            });
            drop(block_on(&Handle::current(), ended));
            debug_assert!(!scheduler::is_alive(process));
            chance::pause(1..100);
        }
    }

    fn run_node(&self, index: usize) {
        let node = &self.nodes[index];
        let signals = Signals::default();
        let _in_service = InService(node);
        let mut overrides: Vec<_> = self
            .shape
            .settings
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect();
        overrides.push(("port".into(), address([index]).port().to_string()));
        overrides.push(("cluster_name".into(), format!("n{index}")));
        let directory = node.directory.clone();
        let follow = node.follow.borrow().clone();
        let join = crate::group::should_join(index).then(|| address(self.others(index)));
        let is_joining = join.is_some();
        let is_new = !directory.join(wakeline_engine::control::FILE).exists();
        if is_new && node.is_copy.get() {
            let source = address([self.primary.get()]);
            let runtime = Handle::current();
            let taken =
                base_backup(&directory, &runtime, &source, &BackupUse::Copy, &mut |_, _| {});
            if let Err(cause) = taken {
                return trace(&cause);
            }
        } else if is_new && follow.is_none() && !is_joining {
            wakeline_node::init(&directory, 1).unwrap_or_else(|cause| violate(cause));
        }
        trace(format_args!(
            "starts{}",
            follow.as_ref().map_or(String::new(), |it| format!(", to follow {it}"))
        ));
        tally("starts");
        let serve = |services: Services| {
            let routes = services.clone().routes();
            let signals = signals.clone();
            node.running.replace(Some(Rc::new(Running { services, routes, signals })));
            node.follow.take();
            if !node.is_copy.get() {
                clients::start(self, index);
            }
        };
        let options = StartOptions { directory, overrides, follow, join, relay: None };
        match wakeline_node::run_hosted(options, &Handle::current(), &signals, &serve) {
            Ok(Exit::Asked) => tally("clean shutdowns"),
            Ok(Exit::ToRejoin) => tally("restarts to rejoin"),
            Err(cause) if is_injected(&cause) || is_new && is_unreachable(&cause) => trace(&cause),
            // The group may be electing, or may still list this node's earlier self.
            Err(cause)
                if is_joining
                    && matches!(&cause.code.as_str()[..2], "08" | "28" | "42" | "55" | "57") =>
            {
                trace(&cause)
            }
            // A full disk or `max_slot_wal_keep_size` can end the base backup of a new standby.
            Err(cause) if cause.code.as_str() == "53400" && self.slots.borrow().log_was_short => {
                trace(&cause)
            }
            // The only host in `--follow` that answered was an outdated primary.
            Err(cause) if cause.message.contains("on an older timeline") => trace(&cause),
            Err(cause) => violate(format_args!("n{index} could not run: {cause}")),
        }
    }
}
