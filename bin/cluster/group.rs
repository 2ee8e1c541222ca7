//! What differs when the nodes of a local cluster are members of a group: they join instead of
//! following, and nobody has to promote one.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::node::Node;
use super::rig::{Rig, streams, wrong_state};
use crate::children::{self, WAIT_TIMEOUT, program};
use crate::failure::{Outcome, note, say};

/// The name of the proxy's log.
pub const NETWORK: &str = "network";

/// Starts the first node, and has the others join it one at a time.
pub fn form(rig: &Rig) -> Outcome {
    start_network(rig)?;
    let first = children::conninfo(&[rig.nodes[0].peer_port]);
    for node in &rig.nodes {
        let join = ["--join", &first];
        let flags = if node.is_initialised() { &[][..] } else { &join };
        let mut process = rig.spawn(node, flags)?;
        rig.launcher.connect(&mut process, node.port)?;
        process.leave_running();
    }
    let voters = "SELECT count(*) FROM wakeline_members WHERE voter";
    let everyone = rig.nodes.len().to_string();
    rig.wait(&rig.nodes[0], "give every member its vote", || {
        Ok(rig.nodes[0].connect()?.value(voters)? == everyone)
    })
}

/// Starts members again. If they make a majority, this waits until they stream from its primary.
pub fn start(rig: &Rig, nodes: &[&Node]) -> Outcome {
    start_network(rig)?;
    let processes = nodes.iter().map(|node| rig.spawn(node, &[]));
    for (node, mut process) in nodes.iter().zip(processes.collect::<Outcome<Vec<_>>>()?) {
        rig.launcher.connect(&mut process, node.port)?;
        process.leave_running();
    }
    let majority = majority(rig);
    for node in nodes.iter().filter(|node| majority.contains(node)) {
        let has_its_place = |primary| *node == primary || streams(node, primary);
        rig.wait(node, "find the primary", || Ok(elected(&majority).is_some_and(has_its_place)))?;
    }
    Ok(())
}

fn start_network(rig: &Rig) -> Outcome {
    let mut command = Command::new(program()?);
    command.args(["cluster", "network", "-D"]).arg(&rig.directory);
    command.stdout(Stdio::null()).process_group(0);
    let mut process = rig.launcher.spawn(NETWORK, &mut command)?;
    // A proxy that finds another one running ends at once, and successfully.
    let is_listening = || rig.nodes.iter().all(|node| !children::is_free(node.peer_port));
    let started = rig.launcher.poll(|| match process.child.try_wait() {
        Ok(Some(status)) => Ok(Some(status.success())),
        _ => Ok(is_listening().then_some(true)),
    })?;
    if started != Some(true) {
        return Err(process.failure("did not start"));
    }
    process.leave_running();
    Ok(())
}

/// The members that are running and can reach each other, if they are a majority. Otherwise none.
fn majority(rig: &Rig) -> Vec<&Node> {
    let active = rig.nodes.iter().filter(|node| node.is_running() && !node.is_paused());
    let (apart, rest): (Vec<&Node>, Vec<&Node>) = active.partition(|node| node.is_partitioned());
    [apart, rest].into_iter().find(|side| side.len() > rig.nodes.len() / 2).unwrap_or_default()
}

/// Every member's directory says that it is a standby, so only the running servers can tell.
fn elected<'a>(members: &[&'a Node]) -> Option<&'a Node> {
    let is_primary = |node: &&Node| {
        let answer = node.connect().and_then(|mut it| it.value("SELECT pg_is_in_recovery()"));
        answer.is_ok_and(|in_recovery| in_recovery == "f")
    };
    members.iter().copied().filter(is_primary).max_by_key(|node| node.timeline())
}

/// The primary of the majority. This waits for an election that is under way.
pub fn primary(rig: &Rig) -> Outcome<&Node> {
    let majority = majority(rig);
    if majority.is_empty() {
        let hint = "Bring members back with \"wakeline cluster start\", \"resume\" or \"heal\".";
        return Err(wrong_state("the group has no majority, and so no primary".into(), hint));
    }
    rig.launcher.poll(|| Ok(elected(&majority)))?.ok_or_else(|| {
        let hint = format!("The logs are in {:?}.", rig.directory);
        wrong_state(format!("the group has elected no primary in {WAIT_TIMEOUT:?}"), hint)
    })
}

/// Kills the primary, and watches the others replace it.
pub fn fail_over(rig: &Rig, leave_down: bool) -> Outcome {
    let old = primary(rig)?;
    if majority(rig).len() - 1 <= rig.nodes.len() / 2 {
        let hint = "Bring members back with \"wakeline cluster start\", \"resume\" or \"heal\".";
        return Err(wrong_state(format!("without {old}, no majority would be left"), hint));
    }
    old.kill()?;
    say(format_args!("Killed {old}, the primary."))?;
    let successor = primary(rig)?;
    let (timeline, fork) = (successor.timeline(), successor.fork()?);
    say(format_args!("{successor} has been elected: timeline {timeline} begins at {fork}."))?;
    if !leave_down {
        rig.start(&[old])?;
        say(format_args!("{old} has rejoined as a standby."))?;
    }
    Ok(())
}

pub fn warn_of_lost_majority(rig: &Rig) {
    if majority(rig).is_empty() {
        note("No majority of the members can reach each other, so the group takes no writes.");
    }
}
