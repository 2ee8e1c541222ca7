//! Failovers by a careless operator, who checks nothing first and fences no node.
//!
//! This operator promotes while the primary is healthy, picks the standby that is behind, promotes
//! two at once, and lets the service manager restart the old primary. With synchronous standbys the
//! operator never forces a standby's promotion, so the nodes themselves must refuse any promotion
//! that would lose a commit.

use std::time::Duration;

use wakeline_engine::Engine;
use wakeline_rpc::PromotionKind;
use wakeline_timeline::History;
use wakeline_types::TimelineId;

use crate::chance;
use crate::clients::tolerate;
use crate::cluster::{PATIENCE, Running, address, cluster};
use crate::disk::Unsynced;
use crate::operator::{has_file, point, way_to_primary};
use crate::run::start;
use crate::scheduler::{tally, trace, violate, wait_until};

/// Attempts one to three failovers, without letting the cluster settle between them.
pub fn fail_over() {
    let cluster = cluster();
    let mut has_promoted = false;
    for _ in 0..chance::pick(&[1, 1, 2, 3]) {
        let old = cluster.primary.get();
        let standbys = cluster.others(old);
        if chance::one_in(2) {
            cluster.nodes[old].held_down.set(true);
            cluster.crash(old, Some(Unsynced::Torn));
        }
        if chance::one_in(2) {
            // A node that is cut off falls behind. If it stays cut off, the candidate cannot ask it
            // for a promise.
            let lagging = chance::pick(&[old, chance::pick(&standbys)]);
            cluster.network.borrow_mut().fenced = Some(lagging);
            chance::pause(0..400);
            if chance::one_in(2) {
                cluster.network.borrow_mut().fenced = None;
            }
        }
        let candidates = if chance::one_in(4) { standbys } else { vec![chance::pick(&standbys)] };
        let is_forced = !cluster.shape.synchronous && chance::one_in(4);
        has_promoted |= try_promoting(&candidates, is_forced);
        cluster.network.borrow_mut().fenced = None;
        cluster.nodes[old].held_down.set(false);
        chance::pause(0..200);
    }
    if has_promoted {
        gather_around_primary();
    }
}

/// Promotes `candidate`, retrying after each refusal and each crash until it is a primary.
pub fn promote(candidate: usize) {
    if !wait_until(PATIENCE, || try_promoting(&[candidate], false)) {
        violate(format_args!("n{candidate} cannot be promoted"));
    }
}

/// Promotes all `candidates` at about the same time. Returns whether any became a primary. If so,
/// the node with the newest timeline history is recorded as the cluster's primary.
pub fn try_promoting(candidates: &[usize], is_forced: bool) -> bool {
    let candidates: Vec<_> = candidates
        .iter()
        .copied()
        .filter(|candidate| has_file(*candidate, "standby.signal"))
        .collect();
    let kind = if is_forced { PromotionKind::Forced } else { PromotionKind::Failover };
    ask_for_promotions(&candidates, &kind)
}

fn ask_for_promotions(nodes: &[usize], kind: &PromotionKind) -> bool {
    let cluster = cluster();
    let old = cluster.primary.get();
    let old_history = history_on_disk(old);
    // Until the outcome is known, any timeline may be about to end.
    let last_failover = cluster.history.borrow().last_failover;
    cluster.history.borrow_mut().last_failover = TimelineId(u32::MAX);
    let deposed = cluster.history.borrow().deposed.len();
    cluster.history.borrow_mut().deposed.extend(cluster.all());

    let ask = |&node: &usize| {
        let kind = kind.clone();
        start("promotion", move || ask_for_promotion(node, kind))
    };
    cluster.promoted.take();
    nodes.iter().map(ask).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join());

    let mut contenders = cluster.promoted.take();
    let history = &mut *cluster.history.borrow_mut();
    if contenders.is_empty() {
        history.last_failover = last_failover;
        history.deposed.truncate(deposed);
        return false;
    }
    tally("failovers");
    contenders.push((old, old_history));
    let is_unbeaten =
        |(_, one): &&(usize, History)| !contenders.iter().any(|(_, it)| it.supersedes(one));
    let (winner, newest) = contenders.iter().find(is_unbeaten).expect("one history is the newest");
    let timeline = newest.timeline();
    // If a loser has the winner's timeline number, their commits cannot be told apart. Commits on
    // that timeline may then be lost too.
    let has_twin = contenders.iter().any(|(_, it)| it != newest && it.timeline() == timeline);
    if has_twin {
        tally("two primaries on one timeline number");
    }
    history.last_failover = last_failover.max(TimelineId(timeline.0 + u32::from(has_twin)));
    cluster.primary.set(*winner);
    cluster.timeline.set(timeline);
    true
}

fn ask_for_promotion(node: usize, kind: PromotionKind) {
    let cluster = cluster();
    chance::pause(0..chance::pick(&[1, 20, 300]));
    trace(format_args!("promotes n{node}: {kind:?}"));
    let answer = cluster.on(node, move |running| tolerate(running.services.roles.promote(kind)));
    if answer == Some(None) {
        tally("promotions refused");
    }
    // After a crash, the next start either finishes the promotion or abandons it.
    let is_over = || !has_file(node, "wakeline.promoting") || cluster.nodes[node].held_down.get();
    if !wait_until(PATIENCE, is_over) {
        violate(format_args!("n{node} neither finishes its promotion nor forgets it"));
    }
}

/// The newest history in the directory of `node`, whether it is up or not.
pub fn history_on_disk(node: usize) -> History {
    let log = cluster().nodes[node].directory.join("pg_wal");
    let names = wakeline_types::disk::list_directory(&log).unwrap_or_default();
    let newest = names.iter().filter_map(|name| History::timeline_of_file(name)).max();
    let Some(timeline) = newest else { return History::first() };
    let text = std::fs::read_to_string(log.join(wakeline_timeline::history_file_name(timeline)));
    History::parse(timeline, &text.expect("a history file")).expect("a valid history")
}

/// Points the standbys at the new primary, after a delay. Most former primaries must find the new
/// primary by themselves.
pub fn gather_around_primary() {
    let cluster = cluster();
    let primary = cluster.primary.get();
    chance::pause(0..400);
    for node in cluster.others(primary) {
        let was_primary = has_file(node, "wakeline.was_primary");
        if !was_primary || chance::one_in(3) {
            point(node, if was_primary { way_to_primary() } else { address([primary]) });
            chance::pause(0..100);
        }
    }
    let is_primary = |node: &usize| {
        has_file(*node, wakeline_engine::control::FILE) && !has_file(*node, "standby.signal")
    };
    if !wait_until(PATIENCE, || !cluster.others(primary).iter().any(is_primary)) {
        violate(format_args!("two primaries remain: n{primary} has not replaced them all"));
    }
}

/// Destroys a candidate's machine in the middle of its promotion, after other nodes may have
/// promised it a timeline.
pub fn lose_candidate(candidate: usize) {
    let cluster = cluster();
    if !is_dispensable(candidate) {
        return;
    }
    cluster.nodes[candidate].is_doomed.set(true);
    cluster.spawn_on(candidate, "command", |running| {
        tolerate(running.services.roles.promote(PromotionKind::Failover));
    });
    chance::pause(20..100);
    trace(format_args!("loses n{candidate} in its promotion"));
    cluster.rebuild(candidate);
    // A node may still be saving a promise that the candidate asked for.
    chance::pause(500..600);
    if !wait_until(PATIENCE, move_past_promises) {
        violate("a promise to a lost candidate cannot be moved past");
    }
}

/// Forces the primary past any promise of a later timeline. Returns true if there was none.
pub fn move_past_promises() -> bool {
    let cluster = cluster();
    let primary = cluster.primary.get();
    if !cluster.others(primary).into_iter().any(has_promised_later_timeline) {
        return true;
    }
    if cluster.is_primary(primary) && ask_for_promotions(&[primary], &PromotionKind::Forced) {
        tally("primaries forced past a promise");
    }
    chance::pause(50..200);
    false
}

/// Forces the primary on if it is waiting to fetch log back from a standby that has been emptied.
pub fn give_up_lost_log() {
    let cluster = cluster();
    let primary = cluster.primary.get();
    let is_fenced = cluster.peek(primary, Engine::in_recovery) == Some(true)
        && !has_file(primary, "standby.signal");
    let ids: Vec<_> =
        cluster.all().filter_map(|node| cluster.peek(node, |it| it.roster().node_id())?).collect();
    let awaits_emptied = move |running: &Running| {
        let engine = running.engine();
        let listed = engine.early_standbys().listed(engine.wal().segments().timeline());
        listed.is_ok_and(|listed| listed.keys().any(|id| !ids.contains(id)))
    };
    if is_fenced
        && cluster.processes().is_some()
        && cluster.on(primary, awaits_emptied) == Some(true)
        && ask_for_promotions(&[primary], &PromotionKind::Forced)
    {
        tally("primaries forced past a lost standby");
    }
}

/// The document in a node's `wakeline.node`.
pub fn node_file(node: usize) -> Option<serde_json::Value> {
    let text = std::fs::read_to_string(cluster().nodes[node].directory.join("wakeline.node"));
    serde_json::from_str(text.ok()?.split_once('\n')?.1).ok()
}

fn has_promised_later_timeline(node: usize) -> bool {
    let cluster = cluster();
    let promised = node_file(node).and_then(|saved| saved["promise"]["timeline"].as_u64());
    promised.is_some_and(|timeline| timeline > cluster.timeline.get().0.into())
}

/// Whether `node` can be taken away: no other standby has it as its only upstream.
pub fn is_dispensable(node: usize) -> bool {
    let cluster = cluster();
    let only_node = address([node]).to_string();
    let follows_others = |other: &usize| {
        *other == cluster.primary.get()
            || cluster.peek(*other, |it| it.config().current().primary_conninfo != only_node)
                == Some(true)
    };
    cluster.others(node).iter().all(follows_others)
}

/// Retires and rebuilds one standby while the other is cut off, and then promotes the one that was
/// cut off.
pub fn replace_and_fail_over(retired: usize) {
    let cluster = cluster();
    let primary = cluster.primary.get();
    let Some(other) = cluster.others(primary).into_iter().find(|node| *node != retired) else {
        return;
    };
    if !is_dispensable(retired) {
        return;
    }
    cluster.wipe(retired);
    wait_until(Duration::from_millis(300), || unlist(retired));
    chance::pause(20..100);
    cluster.network.borrow_mut().fenced = Some(other);
    cluster.rebuild(retired);
    chance::pause(300..900);
    cluster.nodes[primary].held_down.set(true);
    cluster.crash(primary, Some(Unsynced::Torn));
    cluster.network.borrow_mut().fenced = Some(retired);
    let has_promoted = try_promoting(&[other], false);
    cluster.network.borrow_mut().fenced = None;
    cluster.nodes[primary].held_down.set(false);
    if has_promoted {
        gather_around_primary();
    }
}

/// Takes `node` off the primary's roster. Returns whether this call removed it.
pub fn unlist(node: usize) -> bool {
    let cluster = cluster();
    let listed_as = wakeline_peers::Address::of(&address([node])).to_string();
    let unlisted =
        cluster.on(cluster.primary.get(), move |it| it.engine().sync_rep().drop_peer(&listed_as));
    unlisted == Some(Ok(()))
}
