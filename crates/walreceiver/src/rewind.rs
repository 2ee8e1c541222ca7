//! Cutting the losing end of a log after an election, while the standby goes on serving.

use std::sync::Arc;

use wakeline_engine::Engine;
use wakeline_timeline::History;
use wakeline_types::{Backend, Error, Lsn, Result, SqlState, WaitEvent};

/// Cuts the log at `position`, where it parts from the history of `upstream`. Returns false if the
/// later log has been applied here, which only a restart can undo.
pub(crate) fn cut_in_place(
    engine: &Engine,
    backend: &Backend,
    position: Lsn,
    upstream: &History,
) -> Result<bool> {
    let Some(tip) = engine.replay().cuttable_at(position)? else { return Ok(false) };
    let discarded = engine.wal().tip().end.bytes_since(position);
    let _no_senders = engine.senders().bar_physical();
    end_physical_senders(engine, backend)?;
    wakeline_backup::rejoin::cut_running(engine, tip, upstream)?;
    tracing::info!(
        "cut {discarded} bytes that no majority had from the log, to follow timeline {} from {position}",
        upstream.timeline()
    );
    Ok(true)
}

/// Streams and backups may have sent the log that is cut, so their clients must begin again.
fn end_physical_senders(engine: &Engine, waiter: &Backend) -> Result<()> {
    let physical = engine.senders().list().into_iter().filter(|sender| !sender.logical);
    let leaving: Vec<Arc<Backend>> = physical.map(|sender| sender.backend).collect();
    for backend in &leaving {
        let message = "terminating connection because an election has cut this server's log";
        backend.terminate(Error::new(SqlState::ADMIN_SHUTDOWN, message));
    }
    let backends = engine.backends();
    waiter.wait_for(WaitEvent::new("IPC", "BackendTermination"), &[backends.left()], || {
        Ok(leaving.iter().all(|it| backends.connection(it.pid).is_none()).then_some(()))
    })
}
