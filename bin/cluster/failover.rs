//! `wakeline cluster failover`: the runbook for a lost primary, done as a cluster manager would.

use std::cmp::Reverse;

use wakeline_client::peer::Peer;
use wakeline_proto::PromoteRequest;
use wakeline_settings::ConnInfo;
use wakeline_types::Lsn;

use super::node::Node;
use super::rig::{Rig, streams, wrong_state};
use crate::failure::{Outcome, say};
use crate::runtime::block_on;

const RECEIVED: &str = "SELECT coalesce(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())";

pub fn run(rig: &Rig, leave_down: bool) -> Outcome {
    let old = rig.primary()?;
    let (standbys, absent): (Vec<&Node>, Vec<&Node>) =
        rig.nodes.iter().filter(|node| node.is_standby()).partition(|node| node.is_running());
    if standbys.is_empty() {
        let hint = "Start one with \"wakeline cluster start\", or make a cluster with --standbys.";
        return Err(wrong_state("no standby is running".into(), hint));
    }
    let absent = absent.first().filter(|_| rig.plan.sync);
    if let Some(absent) = absent {
        await_commits_of(rig, absent, old, standbys[0])?;
    }
    match old.kill()? {
        true => say(format_args!("Killed {old}, the primary."))?,
        false => say(format_args!("{old}, the primary, is down already."))?,
    }

    let mut ranked = Vec::new();
    for standby in &standbys {
        // Until its receiver has ended, more log can arrive.
        rig.wait(standby, "notice the loss", || Ok(!streams(standby, old)))?;
        ranked.push((Reverse((standby.timeline(), position(standby, RECEIVED)?)), *standby));
    }
    ranked.sort_by_key(|(progress, _)| *progress);
    let (_, successor) = ranked.remove(0);
    // A standby that is down cannot agree to the promotion, so that is forced. It is safe, because
    // `await_commits_of` has made sure that another standby has all its commits.
    promote(successor, absent.is_some())?;
    let timeline = successor.timeline();
    let fork = successor.fork()?;
    say(format_args!("{successor} is now the primary: timeline {timeline} begins at {fork}."))?;

    for (_, standby) in ranked {
        rig.wait(standby, "follow the new primary", || Ok(streams(standby, successor)))?;
        say(format_args!("{standby} follows it."))?;
    }
    if !leave_down {
        rig.start(&[old])?;
        say(format_args!("{old} has rejoined as a standby."))?;
    }
    rig.warn_of_waiting_commits()
}

fn promote(successor: &Node, force: bool) -> Outcome {
    let server = ConnInfo::parse(&successor.url())?;
    block_on(async {
        let peer = Peer::connect(server).await?;
        let request = PromoteRequest { client: peer.client(), force, ..PromoteRequest::default() };
        peer.call(peer.cluster().promote(request)).await?;
        Ok(())
    })
}

/// Waits until `standby` has all of the primary's log. A commit needs only one standby, so some
/// commits may so far be only on the primary and on the `absent` one.
fn await_commits_of(rig: &Rig, absent: &Node, primary: &Node, standby: &Node) -> Outcome {
    if !primary.is_running() {
        let message = format!("{absent} is down, and may have commits that the others lack");
        return Err(wrong_state(
            message,
            format!("Run \"wakeline cluster start {absent}\" first."),
        ));
    }
    let end = position(primary, "SELECT pg_current_wal_flush_lsn()")?;
    rig.wait(standby, "catch up", || Ok(position(standby, RECEIVED)? >= end))
}

fn position(node: &Node, query: &str) -> Outcome<Lsn> {
    Ok(node.connect()?.value(query)?.parse()?)
}
