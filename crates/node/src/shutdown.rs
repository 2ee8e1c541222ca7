//! Stopping, in an order that leaves standbys with everything. The waits add up to 14 s at most,
//! and 3 s more if there is an archiver. A change of role that is under way is finished first.

use std::sync::Arc;
use std::time::Duration;

use wakeline_feedback::{SenderState, SenderStatus};
use wakeline_types::{Backend, BackendKind, Latch, Result, world};

use crate::node::Node;

/// The longest wait for clients to leave, and for standbys to get the last of the log.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);
/// The wait for what loses nothing by being cut short: a consumer's slot sends the rest again.
pub(crate) const COURTESY_WAIT: Duration = Duration::from_secs(1);

pub(crate) fn is_streaming(sender: &SenderStatus) -> bool {
    !matches!(sender.state, SenderState::Startup | SenderState::Backup)
}

impl Node {
    /// Clients, subscriptions, the last checkpoint, logical senders, physical senders.
    pub fn stop(&self) -> Result<()> {
        tracing::info!("shutting down");
        self.standing.send_replace(true);
        let engine = &self.engine;
        engine.backends().close();
        self.archiving.end_recovery();
        *self.role.lock() = true;
        self.peers.stop();
        self.greeter.join();
        self.terminate(self.connections_but(is_streaming), SHUTDOWN_WAIT);
        self.subscriber.stop();
        self.stop_receiver();
        self.archiving.finish();
        // A checkpoint would fold the log that is about to be cut, and force a base backup.
        if !self.directory.has(crate::directory::PARTED) {
            engine.stop_writing()?;
        }

        self.shutdown.finish_logical();
        self.wait_for(&self.senders(|sender| sender.logical), COURTESY_WAIT);
        self.terminate(self.senders(|sender| sender.logical), COURTESY_WAIT);
        // Now, so that the standbys get the failover slots' last positions too.
        let saved = engine.slots().save_exactly();
        self.shutdown.finish_physical();
        self.wait_for(&self.senders(is_streaming), SHUTDOWN_WAIT);
        self.terminate(self.connections_but(|_| false), COURTESY_WAIT);
        engine.close().and(saved)
    }

    pub fn senders(&self, wanted: impl Fn(&SenderStatus) -> bool) -> Vec<Arc<Backend>> {
        self.engine
            .senders()
            .list()
            .into_iter()
            .filter(wanted)
            .map(|sender| sender.backend)
            .collect()
    }

    /// Every client and replication connection, less the senders that are `spared`.
    pub fn connections_but(&self, spared: impl Fn(&SenderStatus) -> bool) -> Vec<Arc<Backend>> {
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
        let (backends, latch, deadline) =
            (self.engine.backends(), Arc::<Latch>::default(), world::now() + limit);
        let _subscription = backends.left().subscribe(&latch);
        for backend in leaving {
            while backends.connection(backend.pid).is_some() && world::now() < deadline {
                latch.wait(Some(deadline));
            }
        }
    }
}
