//! Making this node the primary.
//!
//! | Kind       | Asks its peers        | Fork                             | The old primary      |
//! |------------|-----------------------|----------------------------------|----------------------|
//! | failover   | and needs promises    | lossless if it took the quorum   | is told              |
//! | forced     | and goes on without   | the same                         | is told              |
//! | switchover | no: its primary has   | lossless                         | has asked for it     |
//! | copy       | no                    | a copy, with a new cluster key   | is left as it is     |

use std::sync::atomic::Ordering;
use std::time::Duration;

use wakeline_engine::Promotion;
use wakeline_peers::Mandate;
use wakeline_proto::HandedSettings;
use wakeline_rpc::PromotionKind;
use wakeline_sql::Host;
use wakeline_timeline::ForkKind;
use wakeline_types::{Error, Lsn, Result, TimelineId, random_u64};

use crate::canvass::Canvass;
use crate::directory::{new_slot_name, unusable};
use crate::node::Node;
use crate::roles::no_longer_primary;

/// What a promotion has found out by the time that it forks.
struct Plan {
    kind: ForkKind,
    /// The new timeline takes the next number.
    highest_timeline: TimelineId,
    warnings: Vec<String>,
}

impl Node {
    /// Returns what the operator should know of a promotion that has succeeded.
    pub fn promote_as(&self, kind: PromotionKind) -> Result<Vec<String>> {
        let _role = self.lock_role()?;
        let is_primary = !self.engine.in_recovery();
        let last_fork = self.engine.wal().segments().history().forks().last().map(|it| it.position);
        let warnings = match kind {
            // The old primary repeats its request until it gets an answer.
            PromotionKind::Switchover { at, .. } if is_primary && Some(at) == last_fork => {
                return Ok(Vec::new());
            }
            PromotionKind::Forced if is_primary => self.move_past_promises()?,
            _ => self.promote_standby(&kind)?,
        };
        if !matches!(kind, PromotionKind::Switchover { .. }) {
            // The greeter goes on trying those that do not answer now.
            self.peers.greet(self.peers.known_addresses(&self.peers.state()));
        }
        self.run_recovery_end_command();
        Ok(warnings)
    }

    fn promote_standby(&self, kind: &PromotionKind) -> Result<Vec<String>> {
        self.engine.require_standby()?;
        let _candidacy = self.peers.stand();
        let plan = match kind {
            PromotionKind::Switchover { at, settings } => self.plan_switchover(*at, settings),
            PromotionKind::Detached => self.plan_copy(),
            _ if self.peers.is_restoring() => self.plan_copy(),
            PromotionKind::Failover => {
                Canvass::begin(self).and_then(|it| self.plan_failover(it, false))
            }
            PromotionKind::Forced => {
                Canvass::begin(self).and_then(|it| self.plan_failover(it, true))
            }
        };
        let promoted = plan.and_then(|plan| self.carry_out(plan));
        if promoted.is_err() && !self.directory.recovers_from_archive() {
            // The receiver may have been stopped, or this node's own promise taken back.
            self.stop_receiver();
            self.start_receiver()?;
        }
        promoted
    }

    /// A standby that has promised a timeline to a candidate which is gone takes no more log from
    /// this primary. It follows again once the primary is on a higher timeline still.
    fn move_past_promises(&self) -> Result<Vec<String>> {
        let _candidacy = self.peers.stand();
        let canvass = Canvass::begin(self)?;
        if canvass.highest_timeline() <= self.engine.wal().segments().timeline() {
            return Err(unusable("this server is already the primary".into())
                .detail("No standby that answers has promised a later timeline to another."));
        }
        self.engine.demote(Duration::ZERO)?;
        self.dismiss_slot_readers(&no_longer_primary());
        // The candidate may have become a primary, and served consumers, before it went.
        let highest_timeline = canvass.highest_timeline();
        let plan = Plan { kind: ForkKind::Failover, highest_timeline, warnings: Vec::new() };
        let promoted = self.carry_out(plan);
        if promoted.is_err() {
            self.engine.resume_writing()?;
        }
        promoted
    }

    fn plan_switchover(&self, at: Lsn, settings: &Option<HandedSettings>) -> Result<Plan> {
        let end = self.engine.wal().tip().end;
        if at != end {
            return Err(unusable(format!("the log here ends at {end}, and not at {at}")));
        }
        if let Some(promise) = self.peers.state().outstanding_promise() {
            let (timeline, address) = (promise.timeline, &promise.address);
            return Err(unusable(format!("it has promised timeline {timeline} to {address}")));
        }
        let highest_timeline = self.highest_timeline_known_here()?;
        let config = self.engine.config();
        if let Some(handed) = settings {
            let HandedSettings { synchronous_standby_names, synchronized_standby_slots } = handed;
            config.alter_system("synchronous_standby_names", Some(synchronous_standby_names))?;
            config.alter_system("synchronized_standby_slots", Some(synchronized_standby_slots))?;
        }
        // The old primary takes over this node's slot name, and the two may be siblings one day.
        self.stop_receiver();
        config.alter_system("primary_slot_name", Some(&new_slot_name()))?;
        self.reload_configuration();
        Ok(Plan { kind: ForkKind::Lossless, highest_timeline, warnings: Vec::new() })
    }

    fn plan_copy(&self) -> Result<Plan> {
        // This comes first, so that an archive that cannot be asked leaves the standby as it was.
        let highest_timeline = self.highest_timeline_known_here()?;
        self.stop_receiver();
        self.restore_before_promotion()?;
        Ok(Plan { kind: ForkKind::Copy, highest_timeline, warnings: Vec::new() })
    }

    fn plan_failover(&self, mut canvass: Canvass<'_>, is_forced: bool) -> Result<Plan> {
        let mut overruled = None;
        let mut overrule = |refusal: Error| {
            if !is_forced {
                return Err(refusal);
            }
            overruled = Some(refusal);
            Ok(Mandate::Uncertain)
        };
        if !is_forced {
            canvass.judge()?;
        }
        let highest_timeline = self.highest_timeline_known_here()?.max(canvass.highest_timeline());
        let was_awaited = self.stop_receiver().is_some_and(|receiver| receiver.was_awaited());
        let wal = self.engine.wal();
        let streamed_timeline = wal.segments().timeline();

        // The log that is fetched can hold a roster that names more standbys.
        loop {
            canvass.take_promises(TimelineId(highest_timeline.0 + 1));
            wal.wait_for_flush(wal.tip().end)?;
            if let Err(refusal) = canvass.fetch_from_furthest() {
                overrule(refusal)?;
            }
            self.restore_before_promotion()?;
            wal.wait_for_flush(wal.tip().end)?;
            if !canvass.greet_new_peers()? {
                break;
            }
        }
        let mandate = canvass.judge().or_else(&mut overrule)?;
        let is_lossless = match mandate {
            _ if overruled.is_some() => false,
            Mandate::Quorum => true,
            // What the upstream said of its consumers holds for its own log, and for no other.
            Mandate::Unopposed => was_awaited && wal.segments().timeline() == streamed_timeline,
            Mandate::Uncertain => false,
        };
        Ok(Plan {
            kind: if is_lossless { ForkKind::Lossless } else { ForkKind::Failover },
            highest_timeline: highest_timeline.max(canvass.highest_timeline()),
            warnings: failover_warnings(&canvass, overruled),
        })
    }

    /// The highest timeline that an upstream has told of, or that the archive has.
    fn highest_timeline_known_here(&self) -> Result<TimelineId> {
        let earlier = TimelineId(self.newest_timeline.load(Ordering::Acquire));
        let current = self.receiver.lock().as_ref().map(|receiver| receiver.newest_timeline());
        let heard = earlier.max(current.unwrap_or_default());
        self.newest_taken_timeline(heard.max(self.peers.identity.lowest_timeline()))
    }

    /// Forks the log and takes writes. It fails only before the fork, and leaves nothing behind.
    fn carry_out(&self, plan: Plan) -> Result<Vec<String>> {
        let Plan { kind, highest_timeline, warnings } = plan;
        let id = random_u64();
        self.directory.begin_promotion(id)?;
        let promotion = Promotion { id, kind, newest_known: highest_timeline };
        let history = self.engine.promote(promotion, || self.directory.finish_promotion())?;
        self.peers.end_restoring();
        let fork = history.forks().last().map_or(Lsn::ZERO, |fork| fork.position);
        let what = if kind == ForkKind::Copy { "the primary of a copy" } else { "primary" };
        tracing::info!("promoted to {what}: timeline {} begins at {fork}", history.timeline());
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(warnings)
    }
}

fn failover_warnings(canvass: &Canvass<'_>, overruled: Option<Error>) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(refusal) = overruled {
        warnings.push(format!(
            "the promotion was forced, and may have lost acknowledged commits (it would have said: \
             {})",
            refusal.message
        ));
    }
    if canvass.ours().roster.is_none() {
        warnings.push(
            "the log is from an earlier release and names no peers, so none was asked or told; \
             make sure that the old primary is stopped"
                .to_owned(),
        );
    }
    warnings
}
