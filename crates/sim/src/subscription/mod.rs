//! A subscriber: one more machine, outside the cluster, that applies a failover slot's stream with
//! the server's own apply worker. It is killed and loses power at times of its own.
//!
//! | File        | Holds                                                                |
//! |-------------|----------------------------------------------------------------------|
//! | `catalog`   | The publication and the subscription, which there is no SQL to make  |
//! | `socket`    | A connection over the simulated network                              |
//! | `transport` | The two ends of a stream: the real sender's link, and the worker's feed |

mod catalog;
mod socket;
mod transport;

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use wakeline_engine::{Connection, Engine, Opening, Role};
use wakeline_settings::{Config, Settings};
use wakeline_sql::subscriptions::Subscriptions;
use wakeline_subscriber::Subscriber;
use wakeline_types::disk::OsDisk;
use wakeline_types::{BackendKind, Error, Result, SqlState, Thread, TimelineId};

use self::catalog::NoSql;
use self::transport::Publisher;
use crate::clients::tolerate;
use crate::cluster::cluster;
use crate::disk::{SimulatedDisk, Unsynced};
use crate::history::Tx;
use crate::scheduler::{self, ProcessId, tally, trace, violate, wait_until};
use crate::settle::{converge, is_caught_up};
use crate::{chance, run, slots, tables};

/// The subscriber's number among the machines, which no node has.
pub const MACHINE: usize = 9;
const SLOT: &str = "subscriber";

/// How a subscriber's run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    HasLastCommit,
    /// The primary that the cluster ends with does not continue its log.
    ToldOfFork,
    /// Its slot was invalidated, with a cause that `slots` has judged.
    LostSlot,
}

/// What outlasts the subscriber's processes.
#[derive(Default)]
pub struct Subscription {
    pub disk: RefCell<SimulatedDisk>,
    /// The transactions that each read of its tables saw, in the order of their commits there.
    reads: RefCell<Vec<Vec<Tx>>>,
    ending: RefCell<Option<Ending>>,
}

fn directory() -> PathBuf {
    cluster().root.join("subscriber")
}

fn has_ended() -> bool {
    cluster().subscription.ending.borrow().is_some()
}

fn end(ending: Ending) {
    trace(format_args!("the subscriber ends: {ending:?}"));
    cluster().subscription.ending.borrow_mut().get_or_insert(ending);
}

/// Subscribes before any client has written, so that the tables need no copy. The thread ends when
/// the subscriber has the run's last commit, or can never get it.
pub fn start() -> Thread {
    let cluster = cluster();
    let published = cluster.on(cluster.primary.get(), |running| running.connect(catalog::publish));
    let Some(Ok(position)) = published else { violate("the publication could not be made") };
    converge("the standbys do not get the subscriber's slot", is_caught_up);

    std::fs::create_dir(directory()).expect("a directory");
    cluster.subscription.disk.replace(SimulatedDisk::new(cluster.root.join("subscriber's attic")));
    let setup = boot(move || {
        wakeline_engine::init(Arc::new(OsDisk), &directory(), 1)?;
        connect(&open_engine()?, |connection| catalog::subscribe(connection, position))?;
        scheduler::exit()
    });
    converge("the subscription is not made", || !scheduler::is_alive(setup));
    run::start("subscriber", supervise)
}

/// Starts a process on the subscriber's machine.
fn boot(main: impl FnOnce() -> Result<()> + 'static) -> ProcessId {
    let process = scheduler::new_process(MACHINE);
    scheduler::spawn(process, "main", move || {
        main()
            .unwrap_or_else(|cause| violate(format_args!("the subscriber could not run: {cause}")))
    });
    process
}

fn supervise() {
    let cluster = cluster();
    while !has_ended() {
        let process = boot(serve);
        wait_until(chance::millis(50..1500), has_ended);
        // Once the faults have stopped, it is left to finish.
        wait_until(std::time::Duration::MAX, || cluster.busy.get() || has_ended());
        scheduler::kill(process);
        if chance::one_in(2) {
            trace("the subscriber loses power");
            tally("power losses of the subscriber");
            let unsynced = chance::pick(&[Unsynced::Dropped, Unsynced::Torn]);
            cluster.subscription.disk.borrow_mut().lose_power(unsynced);
        }
        chance::pause(1..200);
    }
}

fn open_engine() -> Result<Arc<Engine>> {
    let config = Arc::new(Config::fixed(Settings::default()));
    let running = Opening::new(Arc::new(OsDisk), &directory(), config, Role::Primary)?.start()?;
    Ok(running.engine().clone())
}

fn connect<T>(engine: &Arc<Engine>, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    let backend = engine.backends().register(BackendKind::Client)?;
    let database = engine.admission().database_named("postgres")?;
    work(&Connection::new(engine.clone(), Arc::clone(&backend), Some(database))?)
}

/// The life of one process: a reader, and an apply worker that tries one node after another.
fn serve() -> Result<()> {
    let (cluster, engine) = (cluster(), open_engine()?);
    let readers_engine = engine.clone();
    scheduler::spawn(scheduler::process(), "reader", move || {
        loop {
            read(&readers_engine);
            chance::pause(0..200);
        }
    });
    let subscription = engine.current_catalog().subscriptions().remove(0);
    let subscriber = Subscriber::new(engine.clone());
    loop {
        chance::pause(0..120);
        let node = chance::below(cluster.nodes.len());
        let is_final = cluster.history.borrow().last.is_some() && node == cluster.primary.get();
        let backend = engine.backends().register(BackendKind::Worker("apply"))?;
        let publisher = Publisher::connect(node, subscription.options.clone(), &backend);
        let outcome =
            subscriber.apply_over(publisher, subscription.clone(), Arc::new(NoSql), &backend);
        let conflicts = subscriber.statistics(subscription.id).conflicts;
        if !conflicts.is_empty() {
            violate(format_args!("the subscriber met conflicts: {conflicts:?}"));
        }
        if let Some(ending) = outcome.err().and_then(|error| judge_error(error, node))
            && is_final
        {
            read(&engine);
            end(ending);
        }
    }
}

fn read(engine: &Arc<Engine>) {
    let seen = connect(engine, |connection| tables::read(connection, std::time::Duration::ZERO));
    let Some(seen) = tolerate(seen) else { return };
    let cluster = cluster();
    if cluster.history.borrow().last.is_some_and(|last| seen.contains(&last)) {
        end(Ending::HasLastCommit);
    }
    cluster.history.borrow_mut().read(seen.clone());
    cluster.subscription.reads.borrow_mut().push(seen);
}

/// Returns how the run ends if the last primary gives this error. One without cause ends it now.
fn judge_error(error: Error, node: usize) -> Option<Ending> {
    let says = |text| error.message.contains(text);
    if error.code == SqlState::PROTOCOL_VIOLATION
        || says("there is a gap")
        || says("another cluster")
    {
        violate(format_args!("the subscriber cannot follow n{node}: {error}"));
    }
    let ending = if says("lost branch") || says("has followed timeline") {
        tally("publishers refused by the subscriber");
        Some(Ending::ToldOfFork)
    } else if says("can no longer access") {
        cluster().on(node, slots::inspect);
        Some(Ending::LostSlot)
    } else {
        None
    };
    tolerate::<()>(Err(error));
    ending
}

/// Checks the subscriber against `survivors`, the commits that the cluster ends with. The history
/// has already checked each read as it does any other.
pub fn judge(survivors: &[Tx]) {
    let cluster = cluster();
    let Some(ending) = *cluster.subscription.ending.borrow() else { return };
    let reads = cluster.subscription.reads.borrow();
    let has_failed_over = cluster.history.borrow().last_failover > TimelineId::FIRST;
    let may_lose_commits = has_failed_over && !cluster.shape.synchronous;
    if let Some(read) = reads.iter().find(|read| !may_lose_commits && !survivors.starts_with(read))
    {
        violate(format_args!("the subscriber had {read:?}, which is no prefix of {survivors:?}"));
    }
    match ending {
        Ending::HasLastCommit => {
            let read = reads.last().map_or(&[][..], Vec::as_slice);
            if !survivors.starts_with(read) {
                violate(format_args!(
                    "the subscriber ends with {read:?}, in place of {survivors:?}"
                ));
            }
            tally(if has_failed_over {
                "subscribers that followed a failover"
            } else {
                "subscribers that reached the end"
            });
        }
        Ending::ToldOfFork if may_lose_commits => tally("subscribers told of a fork"),
        Ending::ToldOfFork => {
            violate("the subscriber is on a lost branch, though none was released")
        }
        Ending::LostSlot => tally("subscribers that lost their slot"),
    }
}
