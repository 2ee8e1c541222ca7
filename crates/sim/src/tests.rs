//! The simulator runs that CI does. `tests/simulate` runs more, and can replay a failure from here.

use std::collections::BTreeMap;

use clap::ValueEnum;
use wakeline_types::world::Safeguard;

use crate::{Mishap, Operation, Scenario, run, run_all, sweep};

const SEEDS: u64 = 200;
const GROUP_SEEDS: u64 = 40;

/// Checks that no scenario fails, and that each of `expected` happens in some of them.
fn assert_clean(scenarios: impl Iterator<Item = Scenario> + Send, expected: &[&str]) {
    let mut failures = Vec::new();
    let mut totals = BTreeMap::<_, u64>::new();
    run_all(scenarios, |outcome| {
        failures.extend(outcome.violation.map(|it| (outcome.scenario.seed, it)));
        outcome
            .tallies
            .into_iter()
            .for_each(|(what, count)| *totals.entry(what).or_default() += count);
        true
    });
    assert_eq!(failures, [], "see each with: tests/simulate replay SEED [--group]");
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
    run_all(
        (0..2000).map(|seed| Scenario { omitted: Some(safeguard), ..Scenario::of(seed) }),
        |outcome| {
            if outcome.violation.is_some_and(|violation| violation.contains(symptom)) {
                caught = Some(outcome.scenario.seed);
            }
            caught.is_none()
        },
    );
    let seed = caught.expect("some seed notices");
    assert_eq!(run(Scenario::of(seed)).violation, None);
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
