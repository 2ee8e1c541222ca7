//! When the checkpointer acts, and what it does then. This module reads no clock and does no I/O.

use std::time::{Duration, Instant};

use wakeline_settings::Settings;
use wakeline_slots::Keep;
use wakeline_store::Horizons;

use crate::checkpoint_trigger::Request;

/// How soon a checkpoint is tried again, after it was put off for a standby that lags.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Memory that is given back has to be faulted in again, so a bulk load does not do it at each fold.
const GIVE_BACK_INTERVAL: Duration = Duration::from_secs(10);

/// One checkpoint, and the clean-up that follows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    /// Whether it is put off while no standby has the log that it would cover.
    pub waits_for_standby: bool,
    pub keep: Keep,
    /// Whether the memory that it frees is then returned to the kernel.
    pub gives_memory_back: bool,
    /// Whether it counts as the one that `checkpoint_timeout` asks for.
    is_timed: bool,
    horizons: Horizons,
    began: Instant,
}

pub(super) struct CheckpointPolicy {
    last_timed: Instant,
    last_nap: Instant,
    last_given_back: Instant,
    /// The horizons that the last clean-up reached.
    cleaned_to: Horizons,
    /// Since when a checkpoint has been put off for a standby.
    put_off_since: Option<Instant>,
}

impl CheckpointPolicy {
    pub fn new(now: Instant) -> CheckpointPolicy {
        CheckpointPolicy {
            last_timed: now,
            last_nap: now,
            last_given_back: now,
            cleaned_to: Horizons::new(),
            put_off_since: None,
        }
    }

    fn is_timed(&self, now: Instant, settings: &Settings) -> bool {
        now >= self.last_timed + settings.checkpoint_timeout
    }

    /// Begins a round. Returns whether a primary should first log new horizons, as autovacuum.
    pub fn begin_round(
        &mut self,
        now: Instant,
        settings: &Settings,
        request: Option<Request>,
    ) -> bool {
        let nap_is_over = now >= self.last_nap + settings.autovacuum_naptime;
        if nap_is_over {
            self.last_nap = now;
        }
        settings.autovacuum && (nap_is_over || request.is_some() || self.is_timed(now, settings))
    }

    /// Returns the checkpoint that is due, if any. `horizons` says how far clean-up may go now.
    pub fn plan(
        &mut self,
        now: Instant,
        settings: &Settings,
        request: Option<Request>,
        horizons: Horizons,
    ) -> Option<Plan> {
        let is_timed = self.is_timed(now, settings);
        let frees_versions = horizons.iter().any(|(scope, horizon)| {
            *horizon > self.cleaned_to.get(scope).copied().unwrap_or_default()
        });
        if !is_timed && request.is_none() && !frees_versions {
            self.put_off_since = None;
            return None;
        }
        let is_overdue =
            self.put_off_since.is_some_and(|since| now >= since + settings.checkpoint_timeout);
        let needs_space = request == Some(Request::DiskSpace);
        Some(Plan {
            waits_for_standby: request.is_none() && !is_overdue,
            keep: if is_timed || needs_space { Keep::Needed } else { Keep::Recent },
            gives_memory_back: now >= self.last_given_back + GIVE_BACK_INTERVAL,
            is_timed,
            horizons,
            began: now,
        })
    }

    pub fn note_done(&mut self, plan: Plan) {
        self.cleaned_to = plan.horizons;
        self.put_off_since = None;
        if plan.gives_memory_back {
            self.last_given_back = plan.began;
        }
        if plan.is_timed {
            self.last_timed = plan.began;
        }
    }

    pub fn note_put_off(&mut self, plan: Plan) {
        self.put_off_since.get_or_insert(plan.began);
    }

    /// When the next round begins, unless a request or a horizon comes first.
    pub fn next_round(&self, now: Instant, settings: &Settings) -> Instant {
        let checkpoint = match self.put_off_since {
            Some(_) => now + RETRY_AFTER,
            None => self.last_timed + settings.checkpoint_timeout,
        };
        checkpoint.min(self.last_nap + settings.autovacuum_naptime)
    }
}

#[cfg(test)]
mod tests {
    use wakeline_store::{Class, Scope};
    use wakeline_types::{CommitNo, Oid};

    use super::*;

    fn horizon(commit: u64) -> Horizons {
        [(Scope { database: Oid(5), class: Class::Rows }, CommitNo(commit))].into_iter().collect()
    }

    #[test]
    fn an_idle_node_checkpoints_only_at_its_timeout_and_then_frees_all_the_log_it_can() {
        let settings = Settings::default();
        let start = Instant::now();
        let mut policy = CheckpointPolicy::new(start);
        assert!(!policy.begin_round(start, &settings, None));
        assert_eq!(policy.plan(start, &settings, None, Horizons::new()), None);

        let later = start + settings.checkpoint_timeout;
        assert!(policy.begin_round(later, &settings, None));
        let plan = policy.plan(later, &settings, None, Horizons::new()).unwrap();
        assert_eq!(plan.keep, Keep::Needed);
        policy.note_done(plan);
        assert_eq!(policy.plan(later, &settings, None, Horizons::new()), None);
    }

    #[test]
    fn each_horizon_causes_one_checkpoint() {
        let settings = Settings::default();
        let now = Instant::now();
        let mut policy = CheckpointPolicy::new(now);
        let plan = policy.plan(now, &settings, None, horizon(7)).unwrap();
        assert_eq!(plan.keep, Keep::Recent);
        policy.note_done(plan);
        assert_eq!(policy.plan(now, &settings, None, horizon(7)), None);
        assert!(policy.plan(now, &settings, None, horizon(8)).is_some());
    }

    #[test]
    fn a_lagging_standby_puts_a_checkpoint_off_for_one_timeout_at_most() {
        let settings = Settings::default();
        let start = Instant::now();
        let mut policy = CheckpointPolicy::new(start);
        let plan = policy.plan(start, &settings, None, horizon(7)).unwrap();
        assert!(plan.waits_for_standby);
        policy.note_put_off(plan);
        assert_eq!(policy.next_round(start, &settings), start + RETRY_AFTER);

        let later = start + settings.checkpoint_timeout;
        assert!(!policy.plan(later, &settings, None, horizon(7)).unwrap().waits_for_standby);
    }

    #[test]
    fn a_request_waits_for_no_standby_and_one_for_space_keeps_no_spare_log() {
        let settings = Settings::default();
        let now = Instant::now();
        for (request, keep) in
            [(Request::Backlog, Keep::Recent), (Request::DiskSpace, Keep::Needed)]
        {
            let mut policy = CheckpointPolicy::new(now);
            let plan = policy.plan(now, &settings, Some(request), Horizons::new()).unwrap();
            assert_eq!((plan.waits_for_standby, plan.keep), (false, keep));
        }
    }
}
