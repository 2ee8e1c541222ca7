//! Runs in which the nodes are the members of a group. Nobody promotes a node after a failure. The
//! operator moves the primary and replaces members, whatever faults are striking meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use wakeline_engine::Engine;
use wakeline_peers::{Members, NodeId};
use wakeline_rpc::PromotionKind;
use wakeline_settings::SynchronousCommit;
use wakeline_types::TimelineId;

use crate::chance;
use crate::clients::{self, tolerate};
use crate::cluster::{PATIENCE, Shape, address, cluster};
use crate::operator::{self, has_file};
use crate::scheduler::{self, elapsed, tally, trace, violate, wait_until};
use crate::settle::{converge, is_caught_up};
use crate::tables::Plan;

/// How soon a healthy majority must take writes. It allows for several elections that fail.
const RECOVERY_TIME: Duration = Duration::from_secs(15);
/// This is long enough for any member to suspect its primary, and for that to check its majority.
const CUT_TIME: Duration = Duration::from_secs(4);

pub fn random_shape() -> Shape {
    let members = chance::pick(&[3, 3, 5]);
    Shape {
        nodes: members + usize::from(members == 3 && chance::one_in(3)),
        members,
        synchronous: true,
        threshold_shift: chance::pick(&[0, 9, 13]),
        settings: vec![
            ("election_timeout", chance::pick(&["150ms", "500ms"])),
            ("max_wal_size", chance::pick(&["2MB", "1GB"])),
            ("checkpoint_timeout", chance::pick(&["1s", "2s", "5min"])),
            ("autovacuum_naptime", chance::pick(&["1s", "1min"])),
            ("max_standby_streaming_delay", chance::pick(&["0", "0", "100ms", "30s"])),
        ],
    }
}

fn name(node: usize) -> String {
    format!("n{node}")
}

/// The list that a majority has, according to the newest primary.
fn members() -> Option<Members> {
    let cluster = cluster();
    let primary = Some(cluster.primary.get()).filter(|primary| cluster.is_primary(*primary))?;
    cluster.on(primary, |running| running.engine().roster().members())
}

pub fn all_have_votes() -> bool {
    members().is_some_and(|members| members.voters().count() == cluster().shape.members)
}

/// Keeps `Cluster::primary` at the primary of the newest timeline, and checks that no timeline has two.
pub fn watch_primaries() {
    let cluster = cluster();
    let mut primaries = BTreeMap::<TimelineId, Option<NodeId>>::new();
    let office = |engine: &Engine| {
        (!engine.in_recovery())
            .then(|| (engine.wal().segments().timeline(), engine.roster().node_id()))
    };
    loop {
        for node in cluster.all() {
            let Some(Some((timeline, id))) = cluster.peek(node, office) else { continue };
            if *primaries.entry(timeline).or_insert(id) != id {
                violate(format_args!("timeline {timeline} has two primaries"));
            }
            if timeline > cluster.timeline.get() {
                tally("elections");
                cluster.timeline.set(timeline);
                cluster.primary.set(node);
            }
        }
        chance::pause(5..15);
    }
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Maintain,
    /// Kills the primary, or cuts it off, just as other faults might.
    Depose,
    Promote,
    SwitchOver,
    /// A member loses its disk, and is replaced.
    Replace,
    /// A member loses only its node file, and joins again with its data.
    Forget,
    /// A running member is removed, and later joins again.
    RemoveRunning,
}

pub fn operate_until(end: Duration) {
    use Action::*;
    let mut actions = vec![Maintain, Maintain, Depose];
    let rest = [Depose, Depose, Promote, SwitchOver, Replace, Forget, RemoveRunning];
    actions.extend(rest.into_iter().filter(|_| chance::one_in(2)));
    while elapsed() < end {
        chance::pause(0..400);
        let cluster = cluster();
        let action = chance::pick(&actions);
        let primary = cluster.primary.get();
        let member = chance::below(cluster.shape.members);
        trace(format_args!("{action:?} with n{member}"));
        match action {
            Maintain => operator::maintain(),
            Depose if chance::one_in(2) => cluster.crash(primary, None),
            Depose => cluster.network.borrow_mut().isolate(primary, chance::millis(100..2000)),
            Promote => cluster.spawn_on(member, "command", |running| {
                if tolerate(running.services.roles.promote(PromotionKind::Failover)).is_some() {
                    tally("members promoted by hand");
                }
            }),
            SwitchOver => cluster.spawn_on(primary, "command", move |running| {
                if tolerate(running.services.roles.switch_over(&address([member]))).is_some() {
                    tally("switchovers");
                }
            }),
            Replace => replace(member, || cluster.wipe(member)),
            Forget => replace(member, || forget(member)),
            RemoveRunning => replace(member, || {
                wait_until(Duration::from_secs(1), || remove(member));
                chance::pause(0..500);
                forget(member);
            }),
        }
    }
}

fn forget(node: usize) {
    let cluster = cluster();
    cluster.nodes[node].held_down.set(true);
    cluster.crash(node, None);
    // The file is removed behind the simulated disk's back, so nothing of it may be left to undo.
    cluster.nodes[node].disk.borrow_mut().lose_power(crate::disk::Unsynced::Kept);
    std::fs::remove_file(cluster.nodes[node].directory.join("wakeline.node")).expect("a node file");
}

fn saved_id(node: usize) -> Option<NodeId> {
    serde_json::from_value(crate::failover::node_file(node)?["id"].take()).ok()
}

/// Asks the primary to remove a member. Returns whether that has been answered.
pub fn remove(node: usize) -> bool {
    let cluster = cluster();
    let removed = cluster.on(cluster.primary.get(), move |running| {
        running.connect(|it| running.services.roles.remove_member(&name(node), it.backend()))
    });
    removed == Some(Ok(()))
}

/// Has `lose` take a member's promises away. The node then starts again with `--join` at once, and
/// must be refused until its old self has been removed.
fn replace(node: usize, lose: impl FnOnce()) {
    let cluster = cluster();
    let Some(old) = members().and_then(|members| Some(members.named(&name(node))?.id)) else {
        return;
    };
    lose();
    cluster.history.borrow_mut().replaced.push(node);
    cluster.nodes[node].joins.set(true);
    cluster.nodes[node].held_down.set(false);
    chance::pause(0..500);
    let is_replaced = || {
        let Some(members) = members() else { return false };
        let own = saved_id(node);
        match members.named(&name(node)) {
            Some(listed) if Some(listed.id) == own => return listed.is_voter,
            // A member that was removed while it ran may have joined again before it lost its file.
            Some(listed) if listed.id == old || listed.is_voter => drop(remove(node)),
            // A late removal has struck the new member, which joins again at a start with `--join`.
            None if own.is_some() && chance::one_in(4) => cluster.crash(node, None),
            _ => {}
        }
        false
    };
    if !wait_until(PATIENCE, is_replaced) {
        violate(format_args!("n{node} cannot be replaced"));
    }
    tally("members replaced");
}

/// Once the faults have stopped, checks what a group promises of its availability.
pub fn check_availability() {
    let cluster = cluster();
    match chance::below(3) {
        0 => lose_minority(),
        1 => isolate_primary(),
        _ => deafen_standby(),
    }
    await_calm();
    let has_set_data_aside = |node: &usize| {
        let lost = std::fs::read_dir(cluster.nodes[*node].directory.join("lost"));
        lost.into_iter().flatten().flatten().any(|entry| entry.path().is_dir())
    };
    let may_lack_log =
        cluster.slots.borrow().log_was_short || !cluster.history.borrow().rebuilt.is_empty();
    // Nobody keeps log for a member between its removal and its new join.
    let mut kept = cluster.all().filter(|node| !cluster.history.borrow().replaced.contains(node));
    if let Some(node) = kept.find(has_set_data_aside).filter(|_| !may_lack_log) {
        violate(format_args!("n{node} needed a base backup to rejoin"));
    }
}

pub fn await_calm() {
    let cluster = cluster();
    wait_until(PATIENCE, || {
        elapsed() >= cluster.calm_from.get() && cluster.network.borrow().is_calm()
    });
    // A member that was cut off may have promised a timeline, which takes one more election.
    loop {
        converge("the members do not follow one primary", is_caught_up);
        let timeline = cluster.timeline.get();
        chance::pause(1500..1600);
        if timeline == cluster.timeline.get() && is_caught_up() {
            return;
        }
    }
}

fn lose_minority() {
    let cluster = cluster();
    let first = chance::below(cluster.shape.members);
    let lost: Vec<_> =
        (0..cluster.shape.members / 2).map(|it| (first + it) % cluster.shape.members).collect();
    trace(format_args!("loses {lost:?} for now"));
    for node in &lost {
        cluster.nodes[*node].held_down.set(true);
        cluster.crash(*node, None);
    }
    let commits = || {
        let committed = cluster.on(cluster.primary.get(), |running| {
            let is_primary = !running.engine().in_recovery();
            let commit = |it: &_| clients::commit(it, Plan::small(), SynchronousCommit::On);
            is_primary && tolerate(running.connect(commit)).is_some()
        });
        committed == Some(true)
    };
    if !wait_until(RECOVERY_TIME, commits) {
        violate("a healthy majority takes no writes");
    }
    lost.iter().for_each(|node| cluster.nodes[*node].held_down.set(false));
}

pub fn isolate_primary() {
    let cluster = cluster();
    await_calm();
    let primary = cluster.primary.get();
    trace(format_args!("isolates the primary n{primary}"));
    cluster.network.borrow_mut().isolate(primary, CUT_TIME);
    // The wait ends before the cut does, since news of a successor would depose it too.
    if !wait_until(CUT_TIME * 3 / 4, || !cluster.is_primary(primary)) {
        violate("a primary with no majority does not step down");
    }
}

fn deafen_standby() {
    let cluster = cluster();
    await_calm();
    let primary = cluster.primary.get();
    let timeline = cluster.timeline.get();
    let standby = (primary + 1) % cluster.shape.members;
    trace(format_args!("n{standby} stops hearing the primary"));
    cluster.network.borrow_mut().cut(Some(primary), Some(standby), CUT_TIME);
    if wait_until(CUT_TIME, || cluster.timeline.get() != timeline) {
        violate("one member has deposed a healthy primary");
    }
}

/// Stops every thread of a node for a while, as SIGSTOP or a migrating virtual machine would.
pub fn pause(node: usize, time: Duration) {
    tally("pauses");
    if let Some(process) = cluster().process_of(node) {
        scheduler::pause(process, time);
    }
}

/// Whether `node` should be started with `--join`.
pub fn should_join(node: usize) -> bool {
    cluster().nodes[node].joins.get() && (!has_file(node, "wakeline.node") || chance::one_in(2))
}
