//! The end of a run: the faults stop, the nodes must converge, and the history is checked.

use std::time::Duration;

use wakeline_engine::Engine;
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Lsn, Result, Thread};

use crate::clients::{self, tolerate};
use crate::cluster::{PATIENCE, Running, address, cluster};
use crate::run::start;
use crate::scheduler::{elapsed, tally, trace, violate, wait_until};
use crate::tables::{self, Plan};
use crate::{chance, failover};

/// If the cluster has not converged after this long, check for a standby whose upstream has removed
/// the log that it needs.
const STRAGGLING_TIME: Duration = Duration::from_secs(2);

pub fn settle(consumers: Vec<Thread>) {
    let cluster = cluster();
    trace("the faults stop");
    cluster.busy.set(false);
    cluster.nodes.iter().for_each(|node| node.disk.borrow_mut().trap = None);
    if cluster.scenario.is_group {
        crate::group::check_availability();
        cluster.slots.borrow_mut().upheavals += 1;
    }
    let primary = cluster.primary.get();
    converge("the clients do not finish", || {
        let none_prepared =
            || cluster.on(primary, |it| it.engine().log().prepared_transactions().is_empty());
        let idle = || cluster.history.borrow().writing == 0;
        is_caught_up() && idle() && none_prepared() == Some(true) && idle()
    });
    let committing = start("last commit", || {
        while !commit_last() {
            chance::pause(10..20)
        }
    });
    converge("the primary takes no commit", || committing.is_finished());
    converge("a consumer does not get the last commit", || {
        consumers.iter().all(Thread::is_finished)
    });
    let mut states = Vec::new();
    converge("the standbys do not catch up", || {
        let end = cluster.peek(primary, |it| it.wal().flushed()).filter(|_| is_caught_up());
        let state = |node| {
            cluster
                .on(node, move |running| tolerate(final_state(running, end.unwrap_or_default())))?
        };
        states = cluster.all().filter(|_| end.is_some()).map_while(state).collect();
        states.len() == cluster.nodes.len()
    });

    let ours = &states[primary];
    for (node, theirs) in states.iter().enumerate() {
        let common = ours.log.len().min(theirs.log.len());
        if ours.log[ours.log.len() - common..] != theirs.log[theirs.log.len() - common..] {
            violate(format_args!("the log of n{node} differs from the primary's"));
        }
        if (&ours.timelines, &ours.commits) != (&theirs.timelines, &theirs.commits) {
            violate(format_args!(
                "n{node} ends with {:?}, and the primary with {:?}",
                theirs.commits, ours.commits
            ));
        }
    }
    cluster.history.borrow().judge(&ours.commits, cluster.shape.synchronous);
    crate::subscription::judge(&ours.commits);
    crate::archive::judge();
}

/// Returns whether the commit was acknowledged. It has no timeout, so the run fails if a standby never
/// reports that it has replayed it.
fn commit_last() -> bool {
    let commit = |running: &Running| {
        let last = Some(cluster().history.borrow().next());
        cluster().history.borrow_mut().last = last;
        let level = SynchronousCommit::RemoteApply;
        tolerate(running.connect(|it| clients::commit(it, Plan::small(), level)))
    };
    cluster().on(cluster().primary.get(), commit).flatten().is_some()
}

struct FinalState {
    /// All of the log that the node still has.
    log: Vec<u8>,
    timelines: wakeline_timeline::History,
    commits: Vec<crate::history::Tx>,
}

fn final_state(running: &Running, end: Lsn) -> Result<FinalState> {
    let engine = running.engine();
    crate::slots::inspect(running)?;
    let hold = engine.slots().hold_log();
    let mut reader = engine.wal().reader();
    let mut log = Vec::new();
    let start = hold.raise(engine.wal().segments().oldest());
    while start + (log.len() as u64) < end {
        log.extend_from_slice(reader.bytes(start + log.len() as u64, end)?);
    }
    let timelines = engine.wal().segments().history().as_ref().clone();
    let commits = running.connect(|connection| tables::read(connection, Duration::ZERO))?;
    Ok(FinalState { log, timelines, commits })
}

fn position(node: usize) -> Option<(wakeline_types::TimelineId, Lsn)> {
    cluster()
        .peek(node, |engine| (engine.wal().segments().timeline(), engine.positions().applied()))
}

/// Whether there is one primary, and every other node has replayed all of the primary's log.
pub fn is_caught_up() -> bool {
    let cluster = cluster();
    let primary = cluster.primary.get();
    cluster.all().all(|node| {
        cluster.is_primary(node) == (node == primary) && position(node) == position(primary)
    })
}

pub fn converge(failure: &str, mut condition: impl FnMut() -> bool) {
    let deadline = elapsed() + PATIENCE;
    while !wait_until(STRAGGLING_TIME, &mut condition) {
        if elapsed() > deadline {
            let positions: Vec<_> = cluster().all().map(position).collect();
            violate(format_args!("no convergence: {failure}; the nodes are at {positions:?}"));
        }
        rebuild_stranded_standbys();
        if cluster().scenario.is_group {
            continue;
        }
        unlist_cascaded_standbys();
        // A node that was emptied can never take its promises back, or return what it was sent early.
        if !cluster().history.borrow().rebuilt.is_empty() {
            failover::move_past_promises();
            failover::give_up_lost_log();
        }
    }
}

/// With `*` in `synchronous_standby_names`, a standby that now follows another standby blocks the
/// admission of new standbys. The operator must take it off the roster.
fn unlist_cascaded_standbys() {
    let cluster = cluster();
    let standbys = cluster.others(cluster.primary.get());
    for (standby, upstream) in standbys.iter().zip(standbys.iter().rev()) {
        let only_upstream = address([*upstream]).to_string();
        let follows_it = |it: &Engine| it.config().current().primary_conninfo == only_upstream;
        if cluster.peek(*standby, follows_it) == Some(true) {
            failover::unlist(*standby);
        }
    }
}

/// Rebuilds a standby from a new backup if its slot was invalidated, or if it moved to an upstream
/// that had kept no log for it. A standby that is stuck for any other reason fails the run.
fn rebuild_stranded_standbys() {
    let cluster = cluster();
    let (upheavals, log_was_short) = {
        let book = cluster.slots.borrow();
        (book.upheavals, book.log_was_short)
    };
    for standby in
        cluster.others(cluster.primary.get()).into_iter().filter(|_| upheavals > 0 || log_was_short)
    {
        let Some((end, slot)) = cluster.peek(standby, |it| {
            (it.wal().flushed(), it.config().current().primary_slot_name.clone())
        }) else {
            continue;
        };
        let is_behind = position(standby) != position(cluster.primary.get());
        let has_dropped_it = |node: &usize| {
            let slot = slot.clone();
            let ask = move |running: &Running| {
                let engine = running.engine();
                engine.history().readable_from() > end
                    || engine.slots().get(&slot).is_ok_and(|it| it.state.invalidation.is_some())
            };
            cluster.on(*node, ask) == Some(true)
        };
        // A member takes a new backup by itself.
        if is_behind
            && standby >= cluster.shape.members
            && cluster.others(standby).iter().any(has_dropped_it)
        {
            trace(format_args!("makes n{standby} again from a backup"));
            tally(if log_was_short {
                "standbys rebuilt after a shortage"
            } else {
                "standbys rebuilt after a move"
            });
            cluster.slots.borrow_mut().upheavals += 2;
            cluster.rebuild(standby);
        }
    }
}
