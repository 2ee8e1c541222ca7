//! The clients of each node. They call the engine as the SQL layer does, and they die with the
//! node's process.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use wakeline_engine::{Connection, Engine, TransactionOptions};
use wakeline_settings::SynchronousCommit::{self, Local, Off, On, RemoteApply, RemoteWrite};
use wakeline_types::{Result, SqlState, world};

use crate::cluster::{Cluster, Running, cluster};
use crate::history::{Request, Tx};
use crate::machine::is_injected;
use crate::scheduler::{tally, trace, violate};
use crate::tables::{self, Plan};
use crate::{chance, numbers, slots};

const WRITERS: usize = 3;

/// The last commit that this process has acknowledged, or shown to a reader.
type Latest = Rc<Cell<Option<Tx>>>;

type Task = Box<dyn Fn(&Running) -> Result<()>>;

pub fn start(cluster: &Cluster, node: usize) {
    let latest = Latest::default();
    let repeat = |name, pause: usize, work: Task| {
        cluster.spawn_on(node, name, move |running| {
            loop {
                chance::pause(0..if self::cluster().busy.get() { pause } else { pause.max(400) });
                tolerate(work(running));
            }
        });
    };
    for latest in std::iter::repeat_n(latest.clone(), WRITERS) {
        repeat("writer", 160, Box::new(move |running| write(running, &latest)));
    }
    repeat("reader", 500, Box::new(move |running| read(running, &latest)));
    repeat("coordinator", 250, Box::new(finish_prepared));
    repeat("inspector", 300, Box::new(slots::inspect));
}

/// Turns an error that clients must expect during faults into `None`. Any other error fails the
/// run.
pub fn tolerate<T>(outcome: Result<T>) -> Option<T> {
    let error = match outcome {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    let expected = matches!(&error.code.as_str()[..2], "08" | "25" | "40" | "55" | "57");
    // A merge asks how much room there is, so a full disk can refuse it before any write fails.
    let lacks_room = error.code == wakeline_types::SqlState::DISK_FULL;
    if !expected && !lacks_room && !is_injected(&error) {
        violate(format_args!("a client got: {error}"));
    }
    trace(format_args!("{} ({})", error.message, error.code));
    None
}

/// Counts a client in `History::writing` until this guard is dropped.
struct Writing;

impl Writing {
    fn begin() -> Writing {
        cluster().history.borrow_mut().writing += 1;
        Writing
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        cluster().history.borrow_mut().writing -= 1;
    }
}

pub fn request(connection: &Connection, level: SynchronousCommit) -> Request {
    Request { level, timeline: connection.engine().wal().segments().timeline() }
}

/// Commits one transaction, and returns it if the commit was acknowledged.
pub fn commit(connection: &Connection, plan: Plan, level: SynchronousCommit) -> Result<Tx> {
    let cluster = cluster();
    let _writing = Writing::begin();
    let tx = cluster.history.borrow_mut().begin(plan.clone(), true);
    let transaction = tables::write(connection, tx, &plan)?;
    let request = request(connection, level);
    cluster.history.borrow_mut().committing(tx, request);
    trace(format_args!("commits {tx:?} at {level:?}"));
    let before = connection.engine().wal().tip().end;
    let processes = cluster.processes();
    transaction.commit(level)?;
    // Check only if no node has restarted. A standby may replay the commit and then lose that
    // progress in a crash.
    let is_steady = processes.is_some() && processes == cluster.processes();
    if level == RemoteApply && cluster.shape.synchronous && is_steady {
        let has_replayed = |it: &Engine| {
            !std::ptr::eq(it, &**connection.engine()) && it.positions().applied() > before
        };
        if !cluster.all().any(|node| cluster.peek(node, has_replayed) == Some(true)) {
            violate(format_args!("{tx:?} is acknowledged, and no standby has replayed it"));
        }
    }
    cluster.history.borrow_mut().acknowledged(tx, request);
    trace(format_args!("{tx:?} is acknowledged"));
    tally("commits");
    Ok(tx)
}

/// Writes and prepares one transaction. The coordinator later commits it if `is_wanted`, and
/// otherwise rolls it back.
pub fn prepare(
    connection: &Connection,
    plan: Plan,
    level: SynchronousCommit,
    is_wanted: bool,
) -> Result<()> {
    let cluster = cluster();
    let _writing = Writing::begin();
    let tx = cluster.history.borrow_mut().begin(plan.clone(), is_wanted);
    let transaction = tables::write(connection, tx, &plan)?;
    let request = request(connection, level.max(Local));
    transaction.prepare(&tx.0.to_string(), wakeline_catalog::SUPERUSER_ID, level)?;
    if is_wanted {
        cluster.history.borrow_mut().acknowledged(tx, request);
    }
    trace(format_args!("{tx:?} is prepared"));
    tally("prepares");
    Ok(())
}

fn write(running: &Running, latest: &Latest) -> Result<()> {
    if !cluster().busy.get() || running.engine().in_recovery() {
        return Ok(());
    }
    let _writing = Writing::begin();
    running.connect(|connection| {
        // A short timeout cancels some waits for a standby. Such a commit must not be acknowledged.
        let timeout = chance::millis(0..if chance::one_in(5) { 20 } else { 2000 });
        connection.backend().set_statement_deadline(Some(world::now() + timeout));
        let plan = Plan::random();
        let level = chance::pick(&[Off, Local, RemoteWrite, On, On, On, RemoteApply]);
        match chance::below(15) {
            0 => {
                let tx = cluster().history.borrow_mut().begin(plan.clone(), false);
                tables::write(connection, tx, &plan).map(drop)
            }
            1 | 2 => prepare(connection, plan, level, !chance::one_in(3)),
            3..6 => numbers::draw(connection, level),
            _ => commit(connection, plan, level).map(|tx| latest.set(Some(tx))),
        }
    })
}

fn finish_prepared(running: &Running) -> Result<()> {
    if running.engine().in_recovery() {
        return Ok(());
    }
    for prepared in running.engine().log().prepared_transactions() {
        let cluster = cluster();
        let tx = Tx(prepared.gid.parse().expect("a number"));
        let _writing = Writing::begin();
        let is_wanted = cluster.history.borrow().is_wanted(tx);
        running.connect(|connection| {
            connection
                .backend()
                .set_statement_deadline(Some(world::now() + chance::millis(1..2000)));
            let transaction = connection.begin(TransactionOptions::default())?;
            if is_wanted {
                cluster.history.borrow_mut().committing(tx, request(connection, On));
            }
            trace(format_args!("finishes {tx:?}, committing it: {is_wanted}"));
            match transaction.finish_prepared(&prepared.gid, is_wanted, On) {
                Err(error) if error.code == SqlState::UNDEFINED_OBJECT => return Ok(()),
                outcome => outcome?,
            }
            if is_wanted {
                cluster.history.borrow_mut().acknowledged(tx, request(connection, On));
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn read(running: &Running, latest: &Latest) -> Result<()> {
    if !cluster().busy.get() {
        return Ok(());
    }
    let hold = if chance::one_in(4) { chance::millis(0..400) } else { Duration::ZERO };
    let known = latest.get();
    let seen = running.connect(|connection| tables::read(connection, hold))?;
    if let Some(known) = known.filter(|known| !seen.contains(known)) {
        violate(format_args!("a read lacks {known:?}, which this node had already shown"));
    }
    trace(format_args!("reads {} commits, up to {:?}", seen.len(), seen.last()));
    tally("reads");
    latest.set(seen.last().copied());
    cluster().history.borrow_mut().read(seen);
    Ok(())
}
