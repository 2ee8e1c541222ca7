//! The node's role, and the steps from one role to another.
//!
//! ```text
//!            stop_writing                     settle
//! Primary -----------------> Fenced -------------------> Standby
//!         <-----------------        <-------------------
//!          promote, settle              stop_receiving
//! ```
//!
//! Every change passes through [`Fenced`]. The step into that role cannot fail, and the role
//! records how to leave it. So a change that fails at any point leaves a whole role: the node
//! settles as it intended, or stays fenced while the greeter tries again.

use std::sync::Arc;
use std::time::Duration;

use wakeline_engine::{Primary, Promotion, Role, Running, Standby};
use wakeline_peers::{ElectionCause, Successor};
use wakeline_types::sync::RankedGuard;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};
use wakeline_walreceiver::{Follower, Milestone, Receiver};

use super::{Controller, NodeParts};
use crate::directory::{PARTED, WAS_PRIMARY, unusable};
use crate::follow::follow_successor;
use crate::signals::Request;

pub(super) enum NodeRole {
    Primary(Primary),
    Standby {
        engine: Standby,
        /// A recovery from the archive alone has no receiver, nor has a member with no leader.
        receiver: Option<Arc<Receiver>>,
    },
    Fenced(Fenced),
}

/// A node that takes no writes and follows nobody, so its log stands still.
pub(super) struct Fenced {
    engine: Standby,
    next: Intent,
}

/// How a fenced node will settle, unless it is promoted first.
pub(super) enum Intent {
    /// Be a standby of the upstream in the settings.
    Receive,
    /// Record that this primary has been replaced, and be a standby of its successor.
    StepDown(Successor),
    /// Be the primary again, on the same timeline.
    ResumeWriting,
    /// Do so once no standby has log that this primary has lost in a crash.
    FetchBack,
}

impl NodeRole {
    /// `on_disk` is the role that the data directory gives the node.
    pub fn at_start(running: Running, on_disk: Role) -> NodeRole {
        let next = if on_disk == Role::Primary { Intent::FetchBack } else { Intent::Receive };
        match running {
            Running::Primary(primary) => NodeRole::Primary(primary),
            Running::Standby(engine) => NodeRole::Fenced(Fenced { engine, next }),
        }
    }
}

/// What the controller's lock protects.
pub(super) struct RoleSlot {
    /// This is `None` once the node has stopped, and for the length of one step.
    role: Option<NodeRole>,
    /// The newest timeline that any earlier receiver has heard of.
    newest_heard: TimelineId,
}

impl RoleSlot {
    pub fn new(role: NodeRole) -> RoleSlot {
        RoleSlot { role: Some(role), newest_heard: TimelineId::FIRST }
    }

    /// Gives up the role for good.
    pub fn stop(&mut self) -> Running {
        match self.take() {
            NodeRole::Primary(primary) => Running::Primary(primary),
            NodeRole::Fenced(fenced) => Running::Standby(fenced.engine),
            NodeRole::Standby { engine, receiver } => {
                receiver.inspect(|receiver| receiver.stop());
                Running::Standby(engine)
            }
        }
    }

    fn take(&mut self) -> NodeRole {
        self.role.take().expect("a node that has stopped changes no role")
    }
}

/// The sole right to change the role. Dropping it settles a node that has been left fenced.
pub(super) struct RoleChange<'a> {
    slot: RankedGuard<'a, RoleSlot>,
    controller: &'a Controller,
    /// The error of the last step, if that was an attempt to settle.
    failure_to_settle: Option<Error>,
}

impl Controller {
    /// Begins a change from whatever role the node has, the fenced one included.
    pub(super) fn lock_role(&self) -> Result<RoleChange<'_>> {
        let slot = self.role.lock();
        if slot.role.is_none() {
            let message = "the database system is shutting down";
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message));
        }
        Ok(RoleChange { slot, controller: self, failure_to_settle: None })
    }

    /// Begins a change from the role of primary or standby. It fails on a fenced node that cannot
    /// finish its earlier change.
    pub(super) fn begin_change(&self) -> Result<RoleChange<'_>> {
        let mut change = self.lock_role()?;
        change.settle()?;
        Ok(change)
    }

    /// Takes a fenced node to the role that it intends to have.
    pub(super) fn settle(&self) -> Result<()> {
        self.begin_change().map(drop)
    }

    fn start_receiver(&self) -> Result<Option<Arc<Receiver>>> {
        let NodeParts { directory, engine, runtime, requests, .. } = &self.node;
        let is_member = self.peers.identity.membership().is_some();
        let has_no_leader = is_member && engine.config().current().primary_conninfo.is_empty();
        if has_no_leader || directory.recovers_from_archive() {
            return Ok(None);
        }
        let directory = directory.clone();
        let requests = requests.clone();
        let greeter = self.greeter.clone();
        let report = move |milestone| {
            let noted = match milestone {
                Milestone::Streaming => directory.clear(WAS_PRIMARY),
                Milestone::Parted => {
                    directory.mark(PARTED).map(|()| requests.send(Request::Restart))
                }
                Milestone::OutdatedPrimary(address) => {
                    return greeter.tell_outdated_upstream(address);
                }
            };
            noted.unwrap_or_else(|cause| tracing::warn!("{cause}"));
        };
        let identity = &self.peers.identity;
        let follower = Follower { id: identity.id, promise: identity.promise(), is_member };
        let receiver =
            Arc::new(Receiver::start(engine.clone(), runtime.clone(), follower, report)?);
        *self.receiver.lock() = Arc::downgrade(&receiver);
        Ok(Some(receiver))
    }

    /// Makes a former primary's directory and settings those of a standby of `successor`.
    fn record_step_down(&self, successor: &Successor) -> Result<()> {
        let NodeParts { directory, engine, reloader, .. } = &self.node;
        follow_successor(directory, engine.config(), &self.peers.identity, successor)?;
        engine.slots().drop_physical()?;
        reloader.reload();
        Ok(())
    }
}

impl RoleChange<'_> {
    /// Whether the node is the primary, or is a primary that has not finished giving that up.
    pub fn holds_primary_role(&self) -> bool {
        match &self.slot.role {
            Some(NodeRole::Primary(_)) => true,
            Some(NodeRole::Fenced(fenced)) => !matches!(fenced.next, Intent::Receive),
            Some(NodeRole::Standby { .. }) | None => false,
        }
    }

    pub fn must_fetch_back(&self) -> bool {
        matches!(&self.slot.role, Some(NodeRole::Fenced(Fenced { next: Intent::FetchBack, .. })))
    }

    /// The newest timeline that an upstream has told this process of.
    pub fn newest_heard_timeline(&self) -> TimelineId {
        let current = self.controller.receiver().map(|receiver| receiver.newest_timeline());
        self.slot.newest_heard.max(current.unwrap_or(TimelineId::FIRST))
    }

    /// Fences a primary. Commits that wait for a synchronous standby get `grace` more. On a node
    /// that is already fenced, it only changes the intent.
    pub fn stop_writing(&mut self, grace: Duration, next: Intent) {
        let engine = match self.slot.take() {
            NodeRole::Primary(primary) => primary.demote(grace),
            NodeRole::Fenced(fenced) => fenced.engine,
            NodeRole::Standby { .. } => unreachable!("a standby takes no writes"),
        };
        self.fence(engine, next);
    }

    /// Fences a standby, and flushes what it has received. Its next receiver starts afresh, under
    /// the promise and the settings that there are by then. Returns the receiver that was stopped.
    ///
    /// It does nothing to a primary.
    pub fn stop_receiving(&mut self) -> Result<Option<Arc<Receiver>>> {
        let (engine, receiver) = match self.slot.take() {
            NodeRole::Standby { engine, receiver } => (engine, receiver),
            other => {
                self.slot.role = Some(other);
                return Ok(None);
            }
        };
        self.controller.node.archive.stop_restoring();
        if let Some(receiver) = &receiver {
            receiver.stop();
            self.slot.newest_heard = self.slot.newest_heard.max(receiver.newest_timeline());
        }
        *self.controller.receiver.lock() = Default::default();
        self.fence(engine, Intent::Receive);
        let wal = self.controller.node.engine.wal();
        wal.wait_for_flush(wal.tip().end).map(|()| receiver)
    }

    /// Changes how a fenced node will settle.
    pub fn intend(&mut self, next: Intent) {
        let fenced = self.take_fenced();
        self.fence(fenced.engine, next);
    }

    /// Forks the log of a fenced node, which then takes writes. It can fail only before the fork.
    pub fn promote(&mut self, promotion: Promotion) -> Result<()> {
        let directory = &self.controller.node.directory;
        directory.begin_promotion(promotion.id)?;
        let fenced = self.take_fenced();
        let primary = fenced.engine.promote(promotion, || directory.finish_promotion());
        self.slot.role = Some(NodeRole::Primary(primary));
        self.failure_to_settle = None;
        Ok(())
    }

    /// Forks the log of a fenced member that has won `timeline`. Returns the end of its first record.
    pub fn lead(&self, timeline: TimelineId) -> Result<Lsn> {
        match &self.slot.role {
            Some(NodeRole::Fenced(fenced)) => fenced.engine.lead(timeline),
            _ => unreachable!("a change of role fences the node first"),
        }
    }

    /// Makes a fenced member the primary, once a majority has its first record.
    pub fn take_office(&mut self, cause: ElectionCause) {
        let primary = self.take_fenced().engine.take_office(cause);
        self.slot.role = Some(NodeRole::Primary(primary));
    }

    /// Makes a primary the leader of a group in which it has the only vote.
    pub fn lead_alone(&self) -> Result<()> {
        match &self.slot.role {
            Some(NodeRole::Primary(primary)) => primary.lead_alone(),
            _ => Err(unusable("this server is no longer the primary".into())),
        }
    }

    /// Takes a fenced node to the role that it intends to have. After a failure it is still fenced.
    pub fn settle(&mut self) -> Result<()> {
        let outcome = self.try_to_settle();
        self.failure_to_settle = outcome.clone().err();
        outcome
    }

    fn try_to_settle(&mut self) -> Result<()> {
        let controller = self.controller;
        let Some(NodeRole::Fenced(fenced)) = &mut self.slot.role else { return Ok(()) };
        let had_to_fetch_back = matches!(fenced.next, Intent::FetchBack);
        if had_to_fetch_back {
            fenced.next = controller.fetch_back()?.map_or(Intent::ResumeWriting, Intent::StepDown);
        }
        if let Intent::StepDown(successor) = &fenced.next {
            controller.record_step_down(successor)?;
            fenced.next = Intent::Receive;
        }
        let settled = if let Intent::ResumeWriting = fenced.next {
            controller.node.directory.set_role(Role::Primary)?;
            NodeRole::Primary(self.take_fenced().engine.resume_writing())
        } else {
            let receiver = controller.start_receiver()?;
            NodeRole::Standby { engine: self.take_fenced().engine, receiver }
        };
        self.slot.role = Some(settled);
        // The crash may have interrupted the founding of a group.
        if had_to_fetch_back && self.holds_primary_role() {
            controller.found_group(self)
        } else {
            Ok(())
        }
    }

    fn fence(&mut self, engine: Standby, next: Intent) {
        self.slot.role = Some(NodeRole::Fenced(Fenced { engine, next }));
        self.failure_to_settle = None;
    }

    fn take_fenced(&mut self) -> Fenced {
        match self.slot.take() {
            NodeRole::Fenced(fenced) => fenced,
            _ => unreachable!("a change of role fences the node first"),
        }
    }
}

impl Drop for RoleChange<'_> {
    fn drop(&mut self) {
        // The greeter tries again, and reports the failure if that lasts.
        let fenced_by = self.failure_to_settle.take().or_else(|| self.settle().err());
        self.controller.greeter.note_role(fenced_by);
        self.controller.is_stopping.send_modify(|_| {});
    }
}
