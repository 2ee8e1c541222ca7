//! Ending a recovery that has an end: the end of the archive, or a recovery target.

use std::sync::Arc;

use wakeline_engine::PauseState;
use wakeline_rpc::{PromotionKind, Roles};
use wakeline_settings::TargetAction;
use wakeline_types::{Backend, Error, Result, SqlState, WaitEvent};

use crate::node::Node;
use crate::signals::Request;

const RECOVERY_PAUSE: WaitEvent = WaitEvent::new("IPC", "RecoveryPause");

/// Starts the thread that waits for the end of recovery, if this node's recovery has one.
pub(crate) fn watch(node: &Arc<Node>) -> Result<()> {
    let from_archive = node.directory.recovers_from_archive();
    let has_target = node.engine.replay().recovery_target().is_some();
    if !node.engine.in_recovery() || !(from_archive || has_target) {
        return Ok(());
    }
    let archive = node.archive.clone();
    let node = node.clone();
    archive.spawn("recovery", move |backend| {
        let restored = if from_archive { node.archive.restore() } else { Ok(()) };
        match restored.and_then(|()| conclude(&node, backend)) {
            Err(cause) if !is_overtaken(&node, &cause) => node.fail(cause),
            _ => {}
        }
    })
}

/// Whether the error says only that someone else has stopped or promoted the node.
fn is_overtaken(node: &Node, cause: &Error) -> bool {
    matches!(cause.code, SqlState::ADMIN_SHUTDOWN | SqlState::CANNOT_CONNECT_NOW)
        || !node.engine.in_recovery()
}

/// Waits for the target, if there is one, and carries out `recovery_target_action`.
fn conclude(node: &Node, backend: &Backend) -> Result<()> {
    let engine = &node.engine;
    let replay = engine.replay();
    if replay.recovery_target().is_some() {
        let notifiers = [&engine.positions().notifiers().replay, replay.pause_changed()];
        let wait_until = |ready: &dyn Fn() -> Result<bool>| {
            backend.wait_for(RECOVERY_PAUSE, &notifiers, || Ok(ready()?.then_some(())))
        };
        wait_until(&|| engine.role().require_standby().map(|()| replay.is_at_target()))?;
        match engine.config().current().recovery_target_action {
            TargetAction::Promote => {}
            TargetAction::Pause => {
                tracing::info!("paused at the target; pg_wal_replay_resume() ends recovery");
                wait_until(&|| Ok(replay.pause_state()? == PauseState::Running))?;
            }
            TargetAction::Shutdown => {
                node.requests.send(Request::Stop);
                return Ok(());
            }
        }
    }
    node.controller.promote(PromotionKind::Detached).map(drop)
}
