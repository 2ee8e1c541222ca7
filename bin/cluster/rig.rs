//! A local cluster's directory: making it, starting its nodes, and deleting it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use wakeline_settings::Config;
use wakeline_types::{Error, IoContext, SqlState, disk};

use super::node::Node;
use super::plan::{PLAN_FILE, Plan, no_cluster};
use super::{group, network};
use crate::children::{self, Launcher, Process, WAIT_TIMEOUT};
use crate::failure::{Failure, Outcome, note};

/// Each node writes its first log segment in full, so small segments make for a quick start.
const SEGMENT_MEGABYTES: u32 = 1;

pub struct Rig {
    pub directory: PathBuf,
    pub plan: Plan,
    pub nodes: Vec<Node>,
    pub launcher: Launcher,
    /// This lock keeps two commands from working on the cluster at once.
    _lock: File,
}

pub fn wrong_state(message: String, hint: impl Into<String>) -> Failure {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint).into()
}

impl Rig {
    /// Makes and starts a cluster, or leaves nothing behind.
    pub fn create(directory: &Path, plan: Plan) -> Outcome<Rig> {
        Config::load(&directory.join("node1"), &plan.settings).map_err(Failure::Usage)?;
        let is_new = !directory.exists();
        disk::create_directory(directory)?;
        let lock = lock(directory)?;
        if Plan::exists(directory) {
            let hint =
                "\"wakeline cluster start\" starts it, and \"wakeline cluster down\" deletes it.";
            return Err(wrong_state(format!("there is a cluster in {directory:?} already"), hint));
        }
        if directory.read_dir().on("read directory", directory)?.next().is_some() {
            return Err(wrong_state(
                format!("{directory:?} is not empty"),
                "Name another with -D.",
            ));
        }
        let rig = Rig::new(directory, plan, lock)?;
        match rig.populate() {
            Ok(()) => Ok(rig),
            Err(failure) if is_new => rig.destroy().and(Err(failure)),
            Err(failure) => rig.empty().and(Err(failure)),
        }
    }

    pub fn open(directory: &Path) -> Outcome<Rig> {
        let lock = directory.is_dir().then(|| lock(directory));
        let lock = lock.ok_or_else(|| no_cluster(directory))??;
        Rig::new(directory, Plan::read(directory)?, lock)
    }

    fn new(directory: &Path, plan: Plan, lock: File) -> Outcome<Rig> {
        let directory = directory.canonicalize().on("open directory", directory)?;
        let nodes = plan.nodes(&directory);
        Ok(Rig { launcher: Launcher::new(&directory, true)?, directory, plan, nodes, _lock: lock })
    }

    fn populate(&self) -> Outcome {
        self.plan.write(&self.directory)?;
        let first = &self.nodes[0].directory;
        wakeline_node::init(first, SEGMENT_MEGABYTES)?;
        if self.plan.is_group() {
            require_free_ports(&Vec::from_iter(&self.nodes))?;
            return group::form(self);
        }
        // The first node needs a slot once it is a standby. The others get theirs with their backups.
        Config::load(first, &[])?.alter_system("primary_slot_name", Some("standby_node1"))?;
        self.start(&Vec::from_iter(&self.nodes))
    }

    /// The primary's URL. It names every node, so it stays right through any failover.
    pub fn url(&self) -> String {
        let hosts = Vec::from_iter(self.nodes.iter().map(|it| format!("localhost:{}", it.port)));
        format!("postgresql://postgres@{}/postgres?target_session_attrs=primary", hosts.join(","))
    }

    pub fn node(&self, name: &str) -> Outcome<&Node> {
        if name == "primary" {
            return self.primary();
        }
        self.nodes.iter().find(|node| node.name == name).ok_or_else(|| {
            let error =
                Error::new(SqlState::UNDEFINED_OBJECT, format!("there is no node {name:?}"));
            Failure::Usage(error.hint(format!("Name {} or primary.", self.names().join(", "))))
        })
    }

    /// The primary, which outside a group need not be running. If two nodes claim the role, the one
    /// on the older timeline has been replaced.
    pub fn primary(&self) -> Outcome<&Node> {
        if self.plan.is_group() {
            return group::primary(self);
        }
        let claimants = self.nodes.iter().filter(|node| !node.is_standby());
        claimants.max_by_key(|node| node.timeline()).ok_or_else(|| {
            wrong_state("every node is a standby".into(), "Choose one for \"wakeline promote\".")
        })
    }

    pub fn is_primary(&self, node: &Node) -> bool {
        self.primary().is_ok_and(|primary| primary == node)
    }

    fn names(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.name.as_str()).collect()
    }

    /// Starts nodes, and waits until they answer. If the primary is up, this also waits until the
    /// standbys stream from it.
    pub fn start(&self, nodes: &[&Node]) -> Outcome {
        require_free_ports(nodes)?;
        if self.plan.is_group() {
            return group::start(self, nodes);
        }
        let primary = self.primary()?;
        let (first, standbys): (Vec<&Node>, Vec<&Node>) =
            nodes.iter().partition(|node| node.name == primary.name);
        for node in first {
            let mut process = self.spawn(node, &[])?;
            self.launcher.connect(&mut process, node.port)?;
            process.leave_running();
        }
        let primary_is_up = primary.is_running();
        if let Some(node) = standbys.iter().find(|node| !node.is_standby() && !primary_is_up) {
            let message = format!("{node} must rejoin the primary, {primary}, which is down");
            return Err(wrong_state(message, format!("Start {primary} first.")));
        }
        let processes = standbys.iter().map(|node| self.spawn_standby(node));
        for (node, mut process) in standbys.iter().zip(processes.collect::<Outcome<Vec<_>>>()?) {
            self.launcher.connect(&mut process, node.port)?;
            if primary_is_up {
                self.launcher
                    .wait_for(&mut process, || Ok(streams(node, primary).then_some(())))?;
            }
            process.leave_running();
        }
        Ok(())
    }

    /// A standby names every node, so it finds each new primary by itself.
    fn spawn_standby(&self, node: &Node) -> Outcome<Process> {
        let others = self.plan.ports.iter().copied().filter(|port| *port != node.port);
        self.spawn(node, &["--follow", &children::conninfo(&Vec::from_iter(others))])
    }

    pub fn spawn(&self, node: &Node, role_flags: &[&str]) -> Outcome<Process> {
        let mut settings = vec![format!("cluster_name={node}")];
        // The list includes this node, because a switchover hands one node's name to another.
        let quorum = format!("synchronous_standby_names=ANY 1 ({})", self.names().join(", "));
        settings.extend(self.plan.sync.then_some(quorum));
        let through_proxy = format!("advertised_address=127.0.0.1:{}", node.peer_port);
        settings.extend(self.plan.is_group().then_some(through_proxy));
        settings.extend(self.plan.settings.iter().map(|(name, value)| format!("{name}={value}")));
        let mut flags = Vec::from_iter(settings.iter().flat_map(|setting| ["-c", setting]));
        flags.extend(role_flags);
        self.launcher.spawn_server(&node.name, node.port, &flags)
    }

    /// Waits until `is_met`. `goal` completes the sentence "`node` did not ..." if it never is.
    pub fn wait(
        &self,
        node: &Node,
        goal: &str,
        mut is_met: impl FnMut() -> Outcome<bool>,
    ) -> Outcome {
        self.launcher.poll(|| Ok(is_met()?.then_some(())))?.ok_or_else(|| {
            let hint = format!("Its log is {:?}.", self.launcher.log_path(&node.name));
            wrong_state(format!("{node} did not {goal} in {WAIT_TIMEOUT:?}"), hint)
        })
    }

    pub fn warn_of_waiting_commits(&self) -> Outcome {
        let has_standby = self.nodes.iter().any(|node| node.is_standby() && node.is_running());
        if self.plan.is_group() {
            group::warn_of_lost_majority(self);
        } else if self.plan.sync && !has_standby && self.primary()?.is_running() {
            note("No standby is running, so commits wait until \"wakeline cluster start\".");
        }
        Ok(())
    }

    /// Kills the nodes and deletes their files. The directory stays if it holds anything else.
    pub fn destroy(self) -> Outcome {
        self.empty()?;
        match fs::remove_dir(&self.directory) {
            Err(cause) if cause.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => Ok(removed.on("remove", &self.directory)?),
        }
    }

    fn empty(&self) -> Outcome {
        for node in self.nodes.iter().filter(|node| node.directory.exists()) {
            let _lock = node.evict()?;
            fs::remove_dir_all(&node.directory).on("remove", &node.directory)?;
        }
        self.nodes.iter().try_for_each(|node| node.set_partitioned(false))?;
        let logs = self.names().into_iter().chain([group::NETWORK]);
        let logs = logs.map(|name| self.launcher.log_path(name));
        for file in logs.chain([self.directory.join(PLAN_FILE)]).filter(|file| file.exists()) {
            fs::remove_file(&file).on("remove", &file)?;
        }
        network::await_end(&self.directory)
    }
}

fn require_free_ports(nodes: &[&Node]) -> Outcome {
    let Some(Node { name, port, .. }) = nodes.iter().find(|it| !children::is_free(it.port)) else {
        return Ok(());
    };
    let message = format!("port {port}, which is for {name}, is not free");
    Err(wrong_state(message, "Stop what listens there, or use another --port."))
}

/// Whether `standby` is streaming from `primary`, on the primary's timeline.
pub fn streams(standby: &Node, primary: &Node) -> bool {
    let port = primary.peer_port;
    let timeline = primary.timeline();
    let query = format!(
        "SELECT count(*) FROM pg_stat_wal_receiver \
         WHERE sender_port = {port} AND received_tli = {timeline}"
    );
    standby.connect().and_then(|mut client| client.value(&query)).is_ok_and(|count| count == "1")
}

fn lock(directory: &Path) -> Outcome<File> {
    let lock = File::open(directory).on("open directory", directory)?;
    // A server's own directory is locked for as long as it runs.
    if directory.join(wakeline_engine::control::FILE).exists() {
        let message = format!("{directory:?} is one server's data directory");
        return Err(wrong_state(message, "A cluster's directory is the one above its nodes'."));
    }
    lock.lock().on("lock directory", directory)?;
    Ok(lock)
}
