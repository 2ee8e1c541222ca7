//! The operator, who does one thing at a time. Those that take care are here, and the careless
//! ones are in `failover` and `restore`.

use std::time::Duration;

use wakeline_engine::{Connection, Engine};
use wakeline_node::Request;
use wakeline_settings::ConnInfo;
use wakeline_settings::SynchronousCommit::Local;
use wakeline_types::{Backend, Result};

use crate::chance;
use crate::clients::{self, tolerate};
use crate::cluster::{PATIENCE, address, cluster};
use crate::consumer::{self, Kind};
use crate::failover::{
    fail_over, gather_around_primary, lose_candidate, promote, replace_and_fail_over,
};
use crate::restore::restore_backup;
use crate::run::start;
use crate::scheduler::{elapsed, tally, trace, violate, wait_until};
use crate::slots::upheaval;
use crate::tables::Plan;

/// How long the operator waits for a cluster to be fit for a change of role.
const FITNESS_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Action {
    Checkpoint,
    Vacuum,
    SwitchSegment,
    Reload,
    FailOver,
    SwitchOver,
    Repoint,
    /// A standby sends no feedback for a while, falls behind meanwhile, and is then asked for a slot.
    Lapse,
    LoseCandidate,
    ReplaceAndFailOver,
    RestoreBackup,
}

pub fn operate_until(end: Duration) {
    use Action::*;
    let mut actions = vec![Checkpoint, Vacuum, Reload];
    let rest = [SwitchSegment, SwitchSegment, FailOver, FailOver, SwitchOver, Repoint, Lapse];
    actions.extend(rest.into_iter().filter(|_| chance::one_in(2)));
    let rare = [LoseCandidate, ReplaceAndFailOver, RestoreBackup];
    actions.extend(rare.into_iter().filter(|_| chance::one_in(4)));
    while elapsed() < end {
        chance::pause(0..300);
        let (cluster, action) = (cluster(), chance::pick(&actions));
        let (primary, any) = (cluster.primary.get(), chance::below(cluster.nodes.len()));
        let standby = chance::pick(&cluster.others(primary));
        trace(format_args!("{action:?}"));
        match action {
            Checkpoint => command(any, |engine, backend| engine.checkpointer().checkpoint(backend)),
            Vacuum => vacuum(primary),
            SwitchSegment => command(primary, |engine, _| engine.log().switch_segment().map(drop)),
            Reload => reload(any),
            FailOver => upheaval(fail_over),
            SwitchOver => upheaval(|| switch_over(standby)),
            Repoint => upheaval(|| repoint(standby)),
            Lapse => lapse(standby),
            LoseCandidate => upheaval(|| lose_candidate(standby)),
            ReplaceAndFailOver => upheaval(|| replace_and_fail_over(standby)),
            RestoreBackup => upheaval(|| restore_backup(standby)),
        }
    }
}

/// Does one of the things that change no role.
pub fn maintain() {
    let cluster = cluster();
    let primary = cluster.primary.get();
    let any = chance::below(cluster.nodes.len());
    match chance::below(4) {
        0 => command(any, |engine, backend| engine.checkpointer().checkpoint(backend)),
        1 => vacuum(primary),
        2 => command(primary, |engine, _| engine.log().switch_segment().map(drop)),
        _ => reload(any),
    }
}

/// Moves the log on by many segments, so that lagging readers find theirs only in the archive.
pub fn switch_segments_until(end: Duration) {
    while elapsed() < end {
        chance::pause(50..400);
        let cluster = cluster();
        command(cluster.primary.get(), |engine, _| engine.log().switch_segment().map(drop));
        let any = chance::below(cluster.nodes.len());
        command(any, |engine, backend| engine.checkpointer().checkpoint(backend));
    }
}

pub fn command(node: usize, work: fn(&Engine, &Backend) -> Result<()>) {
    cluster()
        .on(node, move |running| tolerate(running.connect(|it| work(it.engine(), it.backend()))));
}

fn vacuum(node: usize) {
    command(node, |engine, backend| {
        engine.checkpointer().vacuum(engine.admission().database_named("postgres")?, None, backend)
    });
}

/// Returns whether the setting is durable and in force.
fn try_to_set(node: usize, name: &'static str, value: String) -> bool {
    trace(format_args!("sets {name} = '{value}' on n{node}"));
    let set = cluster().on(node, move |running| {
        let config = running.engine().config();
        tolerate(config.alter_system(name, Some(&value)))?;
        if let Some(problem) = config.reload().first() {
            violate(problem);
        }
        running.signals.send(Request::Reload);
        Some(())
    });
    tally("reloads");
    set.flatten().is_some()
}

fn reload(node: usize) {
    let (name, values): (_, &[&str]) = match chance::below(12) {
        0 => ("max_slot_wal_keep_size", &["0", "1MB"]),
        1 | 2 => ("wal_keep_size", &["0", "2MB"]),
        3 | 4 => ("recovery_min_apply_delay", &["0", "50ms", "400ms"]),
        5..8 => ("wal_sender_timeout", &["500ms", "2s", "1min"]),
        _ => ("wal_receiver_timeout", &["500ms", "2s", "1min"]),
    };
    cluster().slots.borrow_mut().log_was_short |= name == "max_slot_wal_keep_size";
    try_to_set(node, name, chance::pick(values).into());
}

fn lapse(standby: usize) {
    if !cluster().is_up(standby) {
        return;
    }
    upheaval(|| {
        try_to_set(standby, "hot_standby_feedback", "off".into());
        command(standby, |engine, _| engine.replay().pause(true));
        let ddl = |it: &Connection| {
            clients::commit(it, Plan { adds_column: true, ..Plan::small() }, Local)
        };
        cluster().on(cluster().primary.get(), move |running| tolerate(running.connect(ddl)));
        chance::pause(100..500);
        vacuum(cluster().primary.get());
        if !wait_until(PATIENCE, || {
            cluster().is_up(standby) && try_to_set(standby, "hot_standby_feedback", "on".into())
        }) {
            violate(format_args!("n{standby} does not come up"));
        }
    });
    start("consumer", move || consumer::visit(Kind::Local(standby), standby));
    chance::pause(0..200);
    command(standby, |engine, _| engine.replay().pause(false));
}

pub fn has_file(node: usize, name: &str) -> bool {
    cluster().nodes[node].directory.join(name).exists()
}

/// Makes `node` a standby of `upstream`: by a reload if it is one already, or else by `--follow`.
pub fn point(node: usize, upstream: ConnInfo) {
    let cluster = cluster();
    let is_standby = cluster.is_up(node) && has_file(node, "standby.signal");
    if !(is_standby && try_to_set(node, "primary_conninfo", upstream.to_string())) {
        cluster.nodes[node].follow.replace(Some(upstream));
        cluster.crash(node, None);
    }
    cluster.nodes[node].held_down.set(false);
}

/// The primary alone, or every node.
pub fn way_to_primary() -> ConnInfo {
    let cluster = cluster();
    if chance::one_in(3) { address(cluster.all()) } else { address([cluster.primary.get()]) }
}

fn repoint(standby: usize) {
    let cluster = cluster();
    let (primary, direct) = (cluster.primary.get(), address([cluster.primary.get()]).to_string());
    let follows_primary = |node: &usize| {
        cluster.peek(*node, |it| it.config().current().primary_conninfo == direct) == Some(true)
    };
    let middle =
        cluster.others(standby).into_iter().filter(|node| *node != primary).find(follows_primary);
    if cluster.is_up(standby) {
        point(standby, middle.map_or_else(way_to_primary, |middle| address([middle])));
    }
}

/// Whether `node` is a standby on the newest timeline, which could start without its upstream.
fn is_fit(node: usize) -> bool {
    let cluster = cluster();
    let current =
        |it: &Engine| it.in_recovery() && it.wal().segments().timeline() == cluster.timeline.get();
    cluster.peek(node, current) == Some(true) && !has_file(node, "wakeline.was_primary")
}

fn standbys_are_fit(patience: Duration) -> bool {
    let standbys = cluster().others(cluster().primary.get());
    wait_until(patience, || standbys.iter().all(|node| is_fit(*node)))
}

/// Whether `node` is up as a primary, if only as one that waits for its standby after a power loss.
fn is_promoted(node: usize) -> bool {
    let is_waiting = has_file(node, "wakeline.early_standbys") && !has_file(node, "standby.signal");
    cluster().is_primary(node) || cluster().is_up(node) && is_waiting
}

/// `node` must be up.
fn crown(node: usize) {
    let cluster = cluster();
    cluster.primary.set(node);
    cluster
        .timeline
        .set(cluster.peek(node, |it| it.wal().segments().timeline()).expect("it is up"));
}

pub fn switch_over(heir: usize) {
    let cluster = cluster();
    let old = cluster.primary.get();
    if !standbys_are_fit(FITNESS_TIME) {
        return;
    }
    let answer = cluster
        .on(old, move |running| tolerate(running.services.roles.switch_over(&address([heir]))));
    if answer.flatten().is_some() {
        tally("switchovers");
        cluster.await_up(heir);
        if !is_promoted(heir) {
            violate(format_args!("n{heir} is no primary after the switchover"));
        }
        return crown(heir);
    }
    if wait_until(FITNESS_TIME, || cluster.is_primary(old)) {
        return;
    }
    // Nobody knows how far it got. Once neither node can act on it any more, the heir can be asked.
    cluster.nodes[old].held_down.set(true);
    cluster.crash(old, None);
    cluster.network.borrow_mut().reset(old);
    cluster.crash(heir, None);
    let standbys = cluster.others(old);
    if !wait_until(PATIENCE, || is_promoted(heir) || standbys.iter().all(|node| is_fit(*node))) {
        violate("the standbys do not come up after a failed switchover");
    }
    if is_promoted(heir) {
        crown(heir);
    } else if cluster.on(heir, |running| lists_predecessor(running.engine())) == Some(true) {
        // The switchover cannot have begun, and a promotion would rightly wait for the predecessor.
        return cluster.nodes[old].held_down.set(false);
    } else {
        promote(heir);
    }
    cluster.nodes[old].held_down.set(false);
    gather_around_primary();
    point(old, way_to_primary());
}

/// Whether this standby was made again and has yet to stream, so that its roster still lists the standby
/// that it replaces.
fn lists_predecessor(engine: &Engine) -> bool {
    let (own, port) = (engine.roster().node_id(), engine.config().current().port);
    let logged = engine.roster().newest().ok().flatten();
    let mut standbys = logged.iter().flat_map(|logged| &logged.roster.standbys);
    standbys.any(|it| it.address.port == port && Some(it.id) != own)
}
