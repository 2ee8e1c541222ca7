//! Runs async work on the runtime while the backend's thread waits, so that the wait can be
//! interrupted.

use tokio::runtime::Handle;
use tokio::sync::oneshot::{self, error::TryRecvError};

use wakeline_engine::Engine;
use wakeline_proto::tasks::Task;
use wakeline_types::{Backend, Error, Result, SqlState};

/// Runs a call to the upstream. If this node stops being a standby or `primary_conninfo` changes,
/// the call fails as a lost connection, because the old upstream may never answer. `sleep` waits on
/// the backend's latch.
pub(crate) fn call_upstream<T: Send + 'static>(
    runtime: &Handle,
    engine: &Engine,
    backend: &Backend,
    sleep: impl Fn() -> Result<()>,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let (sender, mut outcome) = oneshot::channel();
    let latch = backend.latch().clone();
    let _task = Task::spawn(runtime, async move {
        drop(sender.send(call.await));
        latch.set();
    });
    let _subscription = engine.config().changed().subscribe(backend.latch());
    let before = engine.config().current();
    loop {
        match outcome.try_recv() {
            Ok(outcome) => return outcome,
            Err(TryRecvError::Empty)
                if engine.in_recovery()
                    && engine.config().current().primary_conninfo == before.primary_conninfo =>
            {
                sleep()?
            }
            Err(_) => {
                return Err(Error::new(
                    SqlState::CONNECTION_FAILURE,
                    "this node's upstream has changed",
                ));
            }
        }
    }
}
