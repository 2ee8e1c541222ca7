//! Restores a base backup as a primary on a standby's machine, while the original primary still
//! runs.

use std::time::Duration;

use wakeline_proto::ResumeToken;
use wakeline_settings::SynchronousCommit::Local;

use crate::chance;
use crate::clients::{self, tolerate};
use crate::cluster::cluster;
use crate::consumer::{Consumer, Kind};
use crate::failover::is_dispensable;
use crate::operator::{command, has_file};
use crate::scheduler::{tally, trace, violate, wait_until};
use crate::tables::Plan;

/// How long the operator waits for the backup to be taken and started.
const RESTORE_TIME: Duration = Duration::from_secs(2);

pub fn restore_backup(node: usize) {
    let cluster = cluster();
    let primary = cluster.primary.get();
    if !is_dispensable(node) {
        return;
    }
    let Some(consumer) = Consumer::create(Kind::Failover, primary) else { return };
    trace(format_args!("restores a backup on n{node}"));
    cluster.wipe(node);
    cluster.nodes[node].is_copy.set(true);
    cluster.nodes[node].held_down.set(false);
    if wait_until(RESTORE_TIME, || cluster.is_up(node)) {
        tally("backups restored");
        offer_later_position(&consumer, node);
        chance::pause(0..400);
    }
    if has_file(primary, "standby.signal") {
        violate(format_args!("the copy on n{node} has deposed its original"));
    }
    cluster.rebuild(node);
    consumer.discard();
}

/// Makes the consumer resume on the copy from a commit that only the original has. The copy must
/// refuse.
fn offer_later_position(consumer: &Consumer, copy: usize) {
    let cluster = cluster();
    let token = cluster.on(cluster.primary.get(), |running| {
        tolerate(running.connect(|it| clients::commit(it, Plan::small(), Local)))?;
        let wal = running.engine().wal();
        let history = wal.segments().history();
        let timeline = history.timeline().0;
        let branch = history.branch_id();
        Some(ResumeToken { position: wal.flushed().0, timeline, branch, snapshot: Vec::new() })
    });
    let Some(token) = token.flatten() else { return };
    // Move the copy's log past the token's position, so that only the timeline shows that the token
    // is not from the copy.
    command(copy, |engine, _| engine.log().switch_segment().map(drop));
    match consumer.peek(copy, token) {
        Ok(()) => {
            violate(format_args!("silent gap: the copy on n{copy} took the original's token"))
        }
        Err(error) if error.message.contains("lost branch") => tally("consumers told of a copy"),
        Err(_) => {}
    }
}
