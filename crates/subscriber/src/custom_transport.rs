//! The apply worker over a transport that its caller provides. The simulator runs it in this way,
//! because it has neither SQL nor PostgreSQL's protocol.

use std::sync::Arc;

use wakeline_catalog::Subscription;
use wakeline_sql::SessionFactory;
use wakeline_types::{Backend, Lsn, Result, TimelineId};

use crate::apply::{Apply, Progress, slot_name};
use crate::publisher::Quirks;
use crate::worker::{Job, WorkerEnv};
use crate::{ReplicationStream, Subscriber, SystemIdentity, resume};

/// A connection to a Wakeline publisher that has not begun to stream.
pub trait PublisherConnection {
    type Stream: ReplicationStream;

    fn identify(&mut self) -> Result<SystemIdentity>;

    /// The slot's `confirmed_flush_lsn`, if the slot exists.
    fn confirmed(&mut self, slot: &str) -> Result<Option<Lsn>>;

    /// Streams `pgoutput` from `start`, for as long as the publisher is on `timeline`.
    fn stream(self, slot: &str, timeline: TimelineId, start: Lsn) -> Result<Self::Stream>;
}

impl Subscriber {
    /// Does the work of the apply worker on the caller's thread, until it fails or the
    /// subscription changes. It copies no tables.
    pub fn apply_over(
        self: &Arc<Self>,
        mut transport: impl PublisherConnection,
        subscription: Arc<Subscription>,
        sessions: Arc<dyn SessionFactory>,
        backend: &Arc<Backend>,
    ) -> Result<()> {
        let shared = self.shared_state(subscription.id);
        let env = WorkerEnv { subscriber: self.clone(), sessions, shared };
        let job = &Job::new(env, subscription, backend)?;
        let slot = slot_name(job)?;
        let identity = transport.identify()?;
        resume::require_continuation(job, &identity)?;
        let start = resume::starting_point(job, slot, transport.confirmed(slot)?)?;
        let mut stream = transport.stream(slot, identity.timeline(), start)?;
        let progress = Progress::new(job, Quirks::WAKELINE, start);
        Apply::new(job, Quirks::WAKELINE)?.follow(progress, &identity, &mut stream)
    }
}
