//! Making this node the primary.
//!
//! | Kind       | Asks its peers        | Fork                             | The old primary      |
//! |------------|-----------------------|----------------------------------|----------------------|
//! | failover   | and needs promises    | lossless if it took the quorum   | is told              |
//! | forced     | and goes on without   | the same                         | is told              |
//! | switchover | no: its primary has   | lossless                         | has asked for it     |
//! | copy       | no                    | a copy, with a new cluster key   | is left as it is     |

use std::time::Duration;

use wakeline_engine::Promotion;
use wakeline_peers::{Mandate, commits_left_behind, is_stray_copy, judge_forcing};
use wakeline_proto::HandedSettings;
use wakeline_rpc::PromotionKind;
use wakeline_timeline::ForkKind;
use wakeline_types::{Error, Lsn, Result, TimelineId, random_u64};

use super::Controller;
use super::canvass::Canvass;
use super::role::{Intent, RoleChange};
use crate::directory::{new_slot_name, unusable};

const STRAY_COPY: &str = "this server follows nobody and no standby vouches for its log, so it has \
    become a copy, and leaves the original cluster as it is";

/// What a promotion has found out by the time that it forks.
struct Plan {
    kind: ForkKind,
    /// The new timeline takes the next number.
    highest_timeline: TimelineId,
    warnings: Vec<String>,
}

impl Controller {
    /// Returns what the operator should know of a promotion that has succeeded.
    pub(super) fn run_promotion(
        &self,
        change: &mut RoleChange<'_>,
        kind: PromotionKind,
    ) -> Result<Vec<String>> {
        let settled = change.settle();
        if !(change.must_fetch_back() && matches!(kind, PromotionKind::Forced)) {
            settled?;
        }
        let is_primary = change.holds_primary_role();
        let history = self.node.engine.wal().segments().history();
        let last_fork = history.forks().last().map(|fork| fork.position);
        let warnings = match kind {
            // The old primary repeats its request until it gets an answer.
            PromotionKind::Switchover { at, .. } if is_primary && Some(at) == last_fork => {
                return Ok(Vec::new());
            }
            PromotionKind::Forced if change.must_fetch_back() => self.give_up_lost_log(change)?,
            PromotionKind::Forced if is_primary => self.move_past_promises(change)?,
            _ => self.promote_standby(change, &kind)?,
        };
        if !matches!(kind, PromotionKind::Switchover { .. }) {
            // The greeter goes on trying the peers that do not answer now.
            self.peers.greet(self.peers.known_addresses(&self.peers.state()));
        }
        self.node.archive.run_recovery_end_command();
        Ok(warnings)
    }

    fn promote_standby(
        &self,
        change: &mut RoleChange<'_>,
        kind: &PromotionKind,
    ) -> Result<Vec<String>> {
        self.node.engine.role().require_standby()?;
        let _candidacy = self.peers.stand();
        let plan = match kind {
            PromotionKind::Switchover { at, settings } => {
                self.plan_switchover(change, *at, settings.as_ref())?
            }
            _ if self.peers.is_restoring() => self.plan_copy(change)?,
            PromotionKind::Detached => return self.detach(change),
            PromotionKind::Failover | PromotionKind::Forced => {
                let canvass = Canvass::begin(self, change)?;
                let settings = self.node.engine.config().current();
                let has_log_source =
                    !settings.primary_conninfo.is_empty() || !settings.restore_command.is_empty();
                let is_forced = matches!(kind, PromotionKind::Forced);
                if !is_forced && !has_log_source && is_stray_copy(canvass.ours(), canvass.answers())
                {
                    let mut warnings = vec![STRAY_COPY.to_owned()];
                    warnings.extend(self.detach(change)?);
                    return Ok(warnings);
                }
                self.plan_failover(change, canvass, is_forced)?
            }
        };
        self.carry_out(change, plan)
    }

    /// Makes this standby a cluster of its own, while the original goes on. Its subscriptions are
    /// disabled, because they would take changes from the slots that the original reads.
    fn detach(&self, change: &mut RoleChange<'_>) -> Result<Vec<String>> {
        let plan = self.plan_copy(change)?;
        let disabled = self.node.subscriber.disable_all_after(|| self.carry_out(change, plan))?;
        let mut warnings = Vec::new();
        for name in disabled {
            warnings.push(format!(
                "subscription \"{}\" has been disabled, because its slot belongs to the original",
                name.escape_debug()
            ));
        }
        if self.node.engine.config().current().synchronous_standbys().is_some() {
            warnings.push(
                "commits here wait for synchronous_standby_names, and this copy has no standby yet"
                    .to_owned(),
            );
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(warnings)
    }

    /// A standby that has promised a timeline to a candidate which is gone takes no more log from
    /// this primary. It follows again once the primary is on a higher timeline still.
    fn move_past_promises(&self, change: &mut RoleChange<'_>) -> Result<Vec<String>> {
        let _candidacy = self.peers.stand();
        let highest_timeline = Canvass::begin(self, change)?.highest_timeline();
        if highest_timeline <= self.node.engine.wal().segments().timeline() {
            return Err(unusable("this server is already the primary".into())
                .detail("No standby that answers has promised a later timeline to another."));
        }
        change.stop_writing(Duration::ZERO, Intent::ResumeWriting);
        self.dismiss_slot_readers();
        // The candidate may have become a primary, and served consumers, before it went.
        let plan = Plan { kind: ForkKind::Failover, highest_timeline, warnings: Vec::new() };
        self.carry_out(change, plan)
    }

    /// A primary that cannot fetch its log back goes on in a new timeline. No commit in that log was
    /// acknowledged, and a node that turns up with some of it rejoins.
    fn give_up_lost_log(&self, change: &mut RoleChange<'_>) -> Result<Vec<String>> {
        let _candidacy = self.peers.stand();
        let known_to_peers = Canvass::begin(self, change)?.highest_timeline();
        let highest_timeline = self.highest_timeline_known_here(change)?.max(known_to_peers);
        let plan = Plan { kind: ForkKind::Failover, highest_timeline, warnings: Vec::new() };
        self.carry_out(change, plan)
    }

    fn plan_switchover(
        &self,
        change: &mut RoleChange<'_>,
        at: Lsn,
        handed: Option<&HandedSettings>,
    ) -> Result<Plan> {
        let engine = &self.node.engine;
        let end = engine.wal().tip().end;
        if at != end {
            return Err(unusable(format!("the log here ends at {end}, and not at {at}")));
        }
        if let Some(promise) = self.peers.state().outstanding_promise() {
            let message =
                format!("it has promised timeline {} to {}", promise.timeline, promise.address);
            return Err(unusable(message));
        }
        let highest_timeline = self.highest_timeline_known_here(change)?;
        let config = engine.config();
        if let Some(handed) = handed {
            let HandedSettings { synchronous_standby_names, synchronized_standby_slots } = handed;
            config.alter_system("synchronous_standby_names", Some(synchronous_standby_names))?;
            config.alter_system("synchronized_standby_slots", Some(synchronized_standby_slots))?;
        } else {
            self.require_own_sync_settings()?;
        }
        // The old primary takes over this node's slot name, and the two may be siblings one day.
        change.stop_receiving()?;
        config.alter_system("primary_slot_name", Some(&new_slot_name()))?;
        self.node.reloader.reload();
        Ok(Plan { kind: ForkKind::Lossless, highest_timeline, warnings: Vec::new() })
    }

    /// A primary that hands over no settings must not end synchronous replication in silence.
    fn require_own_sync_settings(&self) -> Result<()> {
        let in_force = self.node.engine.positions().sync_waits();
        let own = self.node.engine.config().current();
        let missing = if in_force.quorum && own.synchronous_standbys().is_none() {
            "synchronous_standby_names"
        } else if in_force.slots && own.synchronized_slots().is_empty() {
            "synchronized_standby_slots"
        } else {
            return Ok(());
        };
        Err(unusable(format!("the primary has {missing} set, and the standby has not"))
            .hint(format!("Set {missing} on the standby, and switch over again.")))
    }

    fn plan_copy(&self, change: &mut RoleChange<'_>) -> Result<Plan> {
        // This comes first, so that an archive that cannot be asked leaves the standby as it was.
        let highest_timeline = self.highest_timeline_known_here(change)?;
        change.stop_receiving()?;
        self.node.archive.restore_before_promotion(self.peers.is_restoring())?;
        Ok(Plan { kind: ForkKind::Copy, highest_timeline, warnings: Vec::new() })
    }

    fn plan_failover(
        &self,
        change: &mut RoleChange<'_>,
        mut canvass: Canvass<'_>,
        is_forced: bool,
    ) -> Result<Plan> {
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
        } else if canvass.ours().is_in_group() {
            judge_forcing(canvass.ours(), canvass.answers())?;
        }
        let highest_timeline =
            self.highest_timeline_known_here(change)?.max(canvass.highest_timeline());
        let was_awaited = change.stop_receiving()?.is_some_and(|receiver| receiver.was_awaited());
        let wal = self.node.engine.wal();
        let streamed_timeline = wal.segments().timeline();

        // The log that is fetched can hold a roster that names more standbys.
        loop {
            canvass.take_promises(TimelineId(highest_timeline.0 + 1));
            if let Err(refusal) = canvass.fetch_from_furthest() {
                overrule(refusal)?;
            }
            self.node.archive.restore_before_promotion(false)?;
            wal.wait_for_flush(wal.tip().end)?;
            if !canvass.greet_new_peers(change)? {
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
        let mut warnings = failover_warnings(&canvass, overruled);
        if mandate != Mandate::Quorum {
            warnings.extend(commits_left_behind(canvass.ours(), canvass.answers()));
        }
        Ok(Plan {
            kind: if is_lossless { ForkKind::Lossless } else { ForkKind::Failover },
            highest_timeline: highest_timeline.max(canvass.highest_timeline()),
            warnings,
        })
    }

    /// The highest timeline that an upstream has told of, that is promised, or that is archived.
    fn highest_timeline_known_here(&self, change: &RoleChange<'_>) -> Result<TimelineId> {
        let known = change.newest_heard_timeline().max(self.peers.identity.lowest_timeline());
        self.node.archive.newest_taken_timeline(known)
    }

    /// Forks the log of the fenced node, which then takes writes.
    fn carry_out(&self, change: &mut RoleChange<'_>, plan: Plan) -> Result<Vec<String>> {
        let Plan { kind, highest_timeline, warnings } = plan;
        change.promote(Promotion { id: random_u64(), kind, newest_known: highest_timeline })?;
        self.peers.end_restoring();
        let history = self.node.engine.wal().segments().history();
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
