//! Runs one scenario from its seed to its outcome, or many scenarios in parallel.

use std::collections::BTreeMap;
use std::sync::Mutex;

use wakeline_proto::channel::Channel;
use wakeline_types::Thread;
use wakeline_types::world::{self, Safeguard};

use crate::cluster::{Cluster, Shape, address, cluster};
use crate::machine::Machine;
use crate::scheduler::{self, ProcessId, Record, elapsed, trace, violate};
use crate::settle::{converge, is_caught_up, settle};
use crate::{Drill, Strike, archive, chance, consumer, faults, group, network, operator, tables};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scenario {
    pub seed: u64,
    /// Whether the nodes form a group, and elect their primary.
    pub is_group: bool,
    /// One operation and one mishap, in place of the seed's workload and faults.
    pub sweep: Option<Strike>,
    /// A script, in place of the seed's workload and faults.
    pub drill: Option<Drill>,
    pub omitted: Option<Safeguard>,
    /// Whether to print each event. `traces_disk` also prints each call to a disk.
    pub traces: bool,
    pub traces_disk: bool,
}

impl Scenario {
    pub fn of(seed: u64) -> Scenario {
        Scenario { seed, ..Scenario::default() }
    }

    pub fn of_group(seed: u64) -> Scenario {
        Scenario { is_group: true, ..Scenario::of(seed) }
    }

    pub fn of_drill(drill: Drill, seed: u64) -> Scenario {
        Scenario { drill: Some(drill), is_group: drill.is_in_group(), ..Scenario::of(seed) }
    }

    /// The scenario that is most likely to miss `safeguard`, with that taken away.
    pub fn without(safeguard: Safeguard, seed: u64) -> Scenario {
        let is_group = matches!(
            safeguard,
            Safeguard::Majority
                | Safeguard::CompareLogs
                | Safeguard::PreVote
                | Safeguard::ApplyCommitted
        );
        let scenario = match Drill::aimed_at(safeguard) {
            Some(drill) => Scenario::of_drill(drill, seed),
            None => Scenario { is_group, ..Scenario::of(seed) },
        };
        Scenario { omitted: Some(safeguard), ..scenario }
    }

    pub(crate) fn is_scripted(self) -> bool {
        self.sweep.is_some() || self.drill.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub scenario: Scenario,
    /// A hash of the order and time of every turn, the path in every disk call, and every byte of
    /// log.
    pub digest: u64,
    /// The check that failed.
    pub violation: Option<String>,
    /// How often each kind of thing happened.
    pub tallies: BTreeMap<&'static str, u64>,
}

fn random_shape() -> Shape {
    let synchronous = chance::one_in(2);
    let nodes = 2 + chance::below(2);
    let by_name = if nodes == 2 { "FIRST 1 (n0, n1)" } else { "FIRST 1 (n0, n1, n2)" };
    let quorum = if synchronous { chance::pick(&["ANY 1 (*)", by_name]) } else { "" };
    Shape {
        nodes,
        members: 0,
        synchronous,
        threshold_shift: chance::pick(&[0, 9, 13]),
        settings: vec![
            ("synchronous_standby_names", quorum),
            ("max_wal_size", chance::pick(&["2MB", "1GB"])),
            ("checkpoint_timeout", chance::pick(&["1s", "2s", "5min"])),
            ("autovacuum_naptime", chance::pick(&["1s", "1min"])),
            ("max_standby_streaming_delay", chance::pick(&["0", "0", "100ms", "30s"])),
            ("wal_retrieve_retry_interval", "300ms"),
        ],
    }
}

pub fn run(scenario: Scenario) -> Outcome {
    // Prefer a directory in memory, which is much faster.
    let builder = || tempfile::Builder::new().prefix("wakeline-sim").clone();
    let root = builder().tempdir_in("/dev/shm").or_else(|_| builder().tempdir());
    let root = root.expect("a temporary directory");
    // The runtime never runs a task. It exists because the nodes' code needs a runtime handle.
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let _within_runtime = runtime.enter();
    chance::reseed(scenario.seed);
    let mut shape = match scenario {
        Scenario { sweep: Some(strike), .. } => strike.shape(),
        Scenario { drill: Some(drill), .. } => drill.shape(),
        Scenario { is_group: true, .. } => group::random_shape(),
        _ => random_shape(),
    };
    if !scenario.is_scripted() {
        shape.settings.extend(archive::random_settings());
    }
    Cluster::install(scenario, shape, root.path().canonicalize().expect("it exists"));
    world::enter(Some(&Machine));
    world::omit(scenario.omitted);
    Channel::simulate(Some(network::dial));
    wakeline_bucket::simulate(Some(archive::open));
    let Record { digest, violation, tallies } = scheduler::run(scenario.traces, move || {
        set_up();
        settle(match scenario {
            Scenario { sweep: Some(strike), .. } => strike.play(),
            Scenario { drill: Some(drill), .. } => drill.play(),
            _ => run_workload(),
        });
    });
    Channel::simulate(None);
    wakeline_bucket::simulate(None);
    world::omit(None);
    world::enter(None);
    Cluster::uninstall();
    Outcome { scenario, digest, violation, tallies }
}

/// Runs the scenarios on all cores. Passes each outcome to `each` as it arrives, and stops when
/// `each` returns false.
pub fn run_all(
    scenarios: impl Iterator<Item = Scenario> + Send,
    each: impl FnMut(Outcome) -> bool + Send,
) {
    let shared = Mutex::new((Some(scenarios), each));
    let lock = || shared.lock().expect("no outcome has caused a panic");
    let next = || lock().0.as_mut()?.next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(outcome) = next().map(run) {
                    let (scenarios, each) = &mut *lock();
                    if !each(outcome) {
                        *scenarios = None;
                    }
                }
            });
        }
    });
}

fn set_up() {
    let cluster = cluster();
    trace(format_args!("{:?}", cluster.shape));
    for node in cluster.all() {
        let upstream = match node {
            0 => None,
            _ if node < cluster.shape.members => None,
            2 if chance::one_in(3) => Some(address([1])),
            _ => Some(operator::way_to_primary()),
        };
        cluster.nodes[node].follow.replace(upstream);
        cluster.nodes[node].joins.set((1..cluster.shape.members).contains(&node));
        if cluster.scenario.is_group {
            cluster.nodes[node].clock_drift.set(chance::pick(&[0, 0, -25, 30]));
        }
        let supervisor = cluster.clone();
        scheduler::spawn(ProcessId::OUTSIDE, "supervisor", move || supervisor.supervise(node));
        cluster.await_up(node);
        if node == 0 && cluster.on(0, |running| running.connect(tables::create)) != Some(Ok(())) {
            violate("the tables could not be made");
        }
    }
    let tables_made = cluster.peek(0, |engine| engine.positions().visible());
    cluster.slots.borrow_mut().tables_made = tables_made.unwrap_or_default();
    if cluster.scenario.is_group {
        scheduler::spawn(ProcessId::OUTSIDE, "watcher", group::watch_primaries);
        converge("the members do not get their votes", group::all_have_votes);
    }
    converge("the standbys do not start", is_caught_up);
}

pub fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Thread {
    Thread::spawn(name, work).expect("a simulated thread")
}

/// Runs the seed's workload and faults. Returns the consumers' threads.
fn run_workload() -> Vec<Thread> {
    let subscriber = chance::one_in(2).then(crate::subscription::start);
    cluster().busy.set(true);
    let is_group = cluster().scenario.is_group;
    let end = elapsed() + chance::millis(if is_group { 1500..4000 } else { 700..2500 });
    // In a group, an election can interrupt the standbys' feedback at any moment.
    cluster().slots.borrow_mut().upheavals += u64::from(is_group);
    let consumers =
        [true, true, false].map(|stays| start("consumer", move || consumer::consume(stays)));
    if archive::is_in_use() {
        start("padder", move || operator::switch_segments_until(end));
    }
    let faults = start("faults", move || faults::strike_until(end));
    let operate_until = if is_group { group::operate_until } else { operator::operate_until };
    start("operator", move || operate_until(end)).join();
    faults.join();
    if chance::one_in(3) {
        faults::blackout();
    }
    consumers.into_iter().chain(subscriber).collect()
}
