//! The tokio runtime of a command that speaks gRPC.

use tokio::runtime::{Builder, Runtime};

use crate::failure::{Failure, Outcome};

pub fn new_runtime() -> Outcome<Runtime> {
    let built = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    built.map_err(|cause| Failure::system("start a thread", cause))
}

/// Runs `work` on this thread, while another keeps its connections alive.
pub fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = new_runtime()?;
    let outcome = runtime.block_on(work);
    // A name look-up that is still under way must not delay the exit.
    runtime.shutdown_background();
    outcome
}
