//! The simulator runs that CI does. `tests/simulate` runs more, and can replay a failure from here.

use std::collections::BTreeMap;

use clap::ValueEnum;
use wakeline_types::world::Safeguard;

use crate::{Drill, Mishap, Operation, Scenario, run, run_all, sweep};

const SEEDS: u64 = 200;
const GROUP_SEEDS: u64 = 40;
const DRILL_SEEDS: u64 = 6;

/// Checks that no scenario fails, and that each of `expected` happens in some of them.
fn assert_clean(scenarios: impl Iterator<Item = Scenario> + Send, expected: &[&str]) {
    let mut failures = Vec::new();
    let mut totals = BTreeMap::<_, u64>::new();
    run_all(scenarios, |outcome| {
        failures.extend(outcome.violation.map(|it| (outcome.scenario, it)));
        outcome
            .tallies
            .into_iter()
            .for_each(|(what, count)| *totals.entry(what).or_default() += count);
        true
    });
    assert_eq!(failures, [], "see each with: tests/simulate replay SEED [--group | --drill NAME]");
    for what in expected {
        assert!(totals.contains_key(what), "no seed had any {what}");
    }
}

#[test]
fn groups_keep_every_promise_and_meet_every_fault() {
    let expected = ["elections", "pauses", "slow disks", "members replaced", "switchovers"];
    assert_clean((0..GROUP_SEEDS).map(Scenario::of_group), &expected);
}

#[test]
fn every_drill_passes() {
    let runs = |drill: &Drill| {
        let drill = *drill;
        (0..DRILL_SEEDS).map(move |seed| Scenario::of_drill(drill, seed))
    };
    assert_clean(Drill::value_variants().iter().flat_map(runs), &["elections"]);
}

#[test]
fn seeds_keep_every_promise_and_meet_every_fault() {
    let expected = [
        "commits",
        "prepares",
        "draws of numbers",
        "reads",
        "commits delivered",
        "snapshots delivered",
        "consumers told of a lost branch",
        "subscribers that followed a failover",
        "subscribers told of a fork",
        "power losses",
        "kills",
        "clean shutdowns",
        "failed writes and syncs",
        "writes refused by a full disk",
        "network faults",
        "reloads",
        "failovers",
        "switchovers",
        "restarts to rejoin",
        "promotions refused",
        "backups restored",
        "consumers told of a copy",
    ];
    assert_clean((0..SEEDS).map(Scenario::of), &expected);
}

#[test]
fn a_seed_replays_exactly() {
    let first: Vec<_> = (0..12).map(|seed| run(Scenario::of(seed))).collect();
    // Run again on other threads, where hash tables iterate in a different order.
    run_all((0..12).map(Scenario::of), |again| {
        assert_eq!(again, first[again.scenario.seed as usize]);
        true
    });
    assert!(first.windows(2).all(|pair| pair[0].digest != pair[1].digest));
}

/// Checks that some seed fails with `symptom` without the safeguard, and passes with it.
fn assert_needed(safeguard: Safeguard, symptom: &str) {
    let mut caught = None;
    run_all((0..2000).map(|seed| Scenario::without(safeguard, seed)), |outcome| {
        if outcome.violation.is_some_and(|violation| violation.contains(symptom)) {
            caught = Some(outcome.scenario);
        }
        caught.is_none()
    });
    let scenario = caught.expect("some seed notices");
    assert_eq!(run(Scenario { omitted: None, ..scenario }).violation, None);
}

#[test]
fn without_the_log_sync_a_commit_is_lost() {
    assert_needed(Safeguard::LogSync, "acknowledged commit lost");
}

#[test]
fn without_the_release_check_a_consumer_gets_what_a_failover_takes_back() {
    assert_needed(Safeguard::ReleaseCheck, "lost branch");
}

#[test]
fn without_the_reservation_a_new_slot_is_lost() {
    assert_needed(Safeguard::Reservation, "was lost to rows_removed");
}

#[test]
fn without_counting_promises_a_promotion_loses_a_commit() {
    assert_needed(Safeguard::PromiseCount, "lost");
}

#[test]
fn if_a_promise_is_not_kept_the_old_primary_acknowledges_a_commit_that_is_lost() {
    assert_needed(Safeguard::PromiseKept, "lost");
}

#[test]
fn without_fetching_from_the_furthest_standby_a_commit_is_lost() {
    assert_needed(Safeguard::Fetch, "lost");
}

#[test]
fn without_admission_a_new_standby_confirms_a_commit_that_is_lost() {
    assert_needed(Safeguard::Admission, "lost");
}

#[test]
fn without_stepping_down_two_primaries_remain() {
    assert_needed(Safeguard::StepDown, "two primaries remain");
}

#[test]
fn without_a_timeline_of_its_own_a_restored_backup_leaves_a_silent_gap() {
    assert_needed(Safeguard::CopyTimeline, "silent gap");
}

#[test]
fn without_keeping_apart_a_copy_deposes_its_original() {
    assert_needed(Safeguard::CopyApart, "deposed its original");
}

#[test]
fn without_the_majority_a_consumer_gets_what_an_election_takes_back() {
    assert_needed(Safeguard::Majority, "lost");
}

#[test]
fn without_waiting_for_the_first_record_an_inherited_commit_is_sent_and_lost() {
    assert_needed(Safeguard::FirstRecord, "lost");
}

#[test]
fn with_two_votes_each_a_timeline_has_two_winners() {
    assert_needed(Safeguard::VoteOnce, "two winners");
}

#[test]
fn without_comparing_logs_a_commit_is_lost() {
    assert_needed(Safeguard::CompareLogs, "lost");
}

#[test]
fn without_syncing_a_vote_a_commit_is_lost() {
    assert_needed(Safeguard::SyncVote, "lost");
}

#[test]
fn with_two_changes_of_voters_at_once_a_commit_is_lost() {
    assert_needed(Safeguard::OneChange, "lost");
}

#[test]
fn without_pre_votes_one_member_deposes_a_healthy_primary() {
    assert_needed(Safeguard::PreVote, "deposed a healthy primary");
}

#[test]
fn without_checking_its_majority_an_isolated_primary_stays() {
    assert_needed(Safeguard::CheckMajority, "does not step down");
}

#[test]
fn without_standing_again_a_member_that_lost_an_election_is_shut_out() {
    assert_needed(Safeguard::StandAgain, "do not follow one primary");
}

#[test]
fn replaying_uncommitted_log_costs_a_base_backup() {
    assert_needed(Safeguard::ApplyCommitted, "needed a base backup");
}

#[test]
fn without_a_majority_for_it_a_new_slot_can_be_taken_back() {
    assert_needed(Safeguard::SlotMajority, "reported as made");
}

#[test]
fn a_lone_primary_that_sends_unflushed_log_is_left_behind_its_consumers() {
    assert_needed(Safeguard::SendFlushed, "is ahead of the end of the log");
}

#[test]
fn a_lone_primary_that_does_not_fetch_back_what_it_sent_early_loses_its_standby() {
    assert_needed(Safeguard::FetchBack, "no convergence");
}

/// This test injects one mishap at each call. `tests/simulate sweep` injects all of them.
#[test]
fn every_operation_survives_a_crash_at_every_call_to_the_disk() {
    for operation in Operation::value_variants() {
        let outcomes = sweep(*operation, |call| vec![Mishap::ALL[call % 2]]);
        let failures: Vec<_> = outcomes.iter().filter(|it| it.violation.is_some()).collect();
        assert!(failures.is_empty(), "{failures:#?}");
        assert!(outcomes.len() >= 8, "{operation:?} has only {} calls", outcomes.len());
    }
}

#[test]
fn a_start_does_not_rely_on_what_a_killed_promotion_left_unsynced() {
    let outcomes = sweep(Operation::Promotion, |_| vec![Mishap::KillThenPowerLoss]);
    assert!(!outcomes.is_empty());
    assert_eq!(outcomes.iter().find(|outcome| outcome.violation.is_some()), None);
}
