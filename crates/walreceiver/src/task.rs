//! Waiting on a backend's own thread for work on the runtime, so that interrupts are heard.

use tokio::runtime::Handle;
use tokio::sync::oneshot::{self, error::TryRecvError};

use wakeline_engine::Engine;
use wakeline_proto::tasks::Task;
use wakeline_types::{Backend, Error, Result, SqlState, WaitEvent};

/// Runs a call to the upstream. It is given up, as a lost connection, if this node stops being a
/// standby or is pointed elsewhere: the old upstream may never answer.
pub(crate) fn call_upstream<T: Send + 'static>(
    runtime: &Handle,
    engine: &Engine,
    backend: &Backend,
    event: WaitEvent,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let ((sender, mut outcome), latch) = (oneshot::channel(), backend.latch().clone());
    let _task = Task::spawn(runtime, async move {
        drop(sender.send(call.await));
        latch.set();
    });
    let before = engine.config().current();
    backend.wait_for(event, &[engine.config().changed()], || match outcome.try_recv() {
        Ok(outcome) => outcome.map(Some),
        Err(TryRecvError::Empty)
            if engine.in_recovery()
                && engine.config().current().primary_conninfo == before.primary_conninfo =>
        {
            Ok(None)
        }
        Err(_) => Err(Error::new(SqlState::CONNECTION_FAILURE, "this node's upstream has changed")),
    })
}
