//! Stopping, in an order that leaves standbys with everything. The waits add up to 14 s at most,
//! and 3 s more for each way of archiving. A change of role that is under way is finished first.

use std::sync::Arc;
use std::time::Duration;

use wakeline_feedback::{SenderState, SenderStatus};
use wakeline_types::{Backend, BackendKind, Latch, Result, world};

use crate::directory::PARTED;
use crate::node::Node;

/// The longest wait for clients to leave, and for standbys to get the last of the log.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);
/// The wait for a step that loses nothing if it is cut short. A consumer, for one, gets the rest from
/// its slot later.
pub(crate) const COURTESY_WAIT: Duration = Duration::from_secs(1);

fn is_streaming(sender: &SenderStatus) -> bool {
    !matches!(sender.state, SenderState::Startup | SenderState::Backup)
}

impl Node {
    /// Stops the clients and subscriptions, takes the last checkpoint, and then stops the logical
    /// senders and the physical ones.
    pub fn stop(&self) -> Result<()> {
        tracing::info!("shutting down");
        self.controller.announce_stop();
        self.engine.backends().close();
        self.archive.end_recovery();
        let running = self.controller.stop();
        self.terminate(self.connections_but(is_streaming), SHUTDOWN_WAIT);
        self.subscriber.stop();
        self.archive.finish();
        // A checkpoint would fold the log that is about to be cut, and force a base backup.
        if !self.directory.has(PARTED) {
            running.last_checkpoint()?;
        }

        self.shutdown.finish_logical();
        self.wait_for(&self.senders(|sender| sender.logical), COURTESY_WAIT);
        self.terminate(self.senders(|sender| sender.logical), COURTESY_WAIT);
        // The slots are saved here so that the standbys get the failover slots' last positions.
        let saved = self.engine.slots().save_exactly();
        self.shutdown.finish_physical();
        self.wait_for(&self.senders(is_streaming), SHUTDOWN_WAIT);
        self.terminate(self.connections_but(|_| false), COURTESY_WAIT);
        running.close().and(saved)
    }

    fn senders(&self, wanted: impl Fn(&SenderStatus) -> bool) -> Vec<Arc<Backend>> {
        self.engine
            .senders()
            .list()
            .into_iter()
            .filter(wanted)
            .map(|sender| sender.backend)
            .collect()
    }

    /// Every client and replication connection, less the senders that are `spared`.
    fn connections_but(&self, spared: impl Fn(&SenderStatus) -> bool) -> Vec<Arc<Backend>> {
        let spared: std::collections::HashSet<_> =
            self.senders(spared).iter().map(|backend| backend.pid).collect();
        let mut all = self.engine.backends().list();
        all.retain(|backend| {
            !matches!(backend.kind, BackendKind::Worker(_)) && !spared.contains(&backend.pid)
        });
        all
    }

    fn terminate(&self, backends: Vec<Arc<Backend>>, limit: Duration) {
        backends.iter().for_each(|backend| backend.terminate(Backend::administrator_command()));
        self.wait_for(&backends, limit);
    }

    fn wait_for(&self, leaving: &[Arc<Backend>], limit: Duration) {
        let backends = self.engine.backends();
        let latch = Arc::<Latch>::default();
        let deadline = world::now() + limit;
        let _subscription = backends.left().subscribe(&latch);
        for backend in leaving {
            while backends.connection(backend.pid).is_some() && world::now() < deadline {
                latch.wait(Some(deadline));
            }
        }
    }
}
