//! The apply worker over a transport that its caller provides. The simulator runs it in this way,
//! because it has neither SQL nor PostgreSQL's protocol.

use std::sync::Arc;

use wakeline_catalog::Subscription;
use wakeline_types::{Backend, Lsn, Result, TimelineId};

use crate::apply::{Apply, slot_name};
use crate::publisher::Manners;
use crate::worker::{Job, Team};
use crate::{Feed, Language, Subscriber, SystemIdentity, resume};

/// A connection to a Wakeline publisher that has not begun to stream.
pub trait PublisherConnection {
    type Feed: Feed;

    fn identify(&mut self) -> Result<SystemIdentity>;

    /// What the slot has been told is safe, if there is such a slot.
    fn confirmed(&mut self, slot: &str) -> Result<Option<Lsn>>;

    /// Streams `pgoutput` from `start`, for as long as the publisher is on `timeline`.
    fn stream(self, slot: &str, timeline: TimelineId, start: Lsn) -> Result<Self::Feed>;
}

impl Subscriber {
    /// Does the work of the apply worker on the caller's thread, until it fails or the
    /// subscription changes. It copies no tables.
    pub fn apply_over(
        self: &Arc<Self>,
        mut transport: impl PublisherConnection,
        subscription: Arc<Subscription>,
        language: Arc<dyn Language>,
        backend: &Arc<Backend>,
    ) -> Result<()> {
        let board = self.board_of(subscription.id);
        let team = Team { subscriber: self.clone(), language, board };
        let job = &Job::new(team, subscription, backend)?;
        let (slot, lineage) = (slot_name(job)?, transport.identify()?);
        resume::require_continuation(job, &lineage)?;
        let start = resume::starting_point(job, slot, transport.confirmed(slot)?)?;
        let mut feed = transport.stream(slot, lineage.timeline(), start)?;
        Apply::new(job, Manners::WAKELINE, start)?.follow(&lineage, &mut feed)
    }
}
