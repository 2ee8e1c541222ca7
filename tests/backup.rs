//! Base backups taken by `--follow`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::support::*;

/// Zero in every committed state, since each transfer takes from one row what it gives another.
const IMBALANCE: &str = "SELECT sum(balance) FROM accounts";
const FINGERPRINT: &str = "SELECT count(*), sum(balance * id) FROM accounts";

fn bank() -> Node {
    let primary = Node::primary();
    primary.sql("CREATE TABLE accounts (id int PRIMARY KEY, balance bigint, filler text)");
    primary
        .sql("INSERT INTO accounts SELECT g, 0, repeat('f', 500) FROM generate_series(1, 8000) g");
    primary
}

/// Runs `work` while transfers commit on `primary`, and both nodes checkpoint and clean up.
fn under_load<T>(primary: &Node, source: &Node, work: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    let stop = AtomicBool::new(false);
    let rounds = || (0..).take_while(|_| !stop.load(Ordering::SeqCst));
    let (mut writer, mut on_source) = (primary.connect(), source.connect());
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        scope.spawn(|| {
            for round in rounds() {
                let (from, to) = (round * 7 % 8000 + 1, round * 131 % 8000 + 1);
                writer.sql(&format!(
                    "UPDATE accounts SET balance = balance - 5 WHERE id = {from}; \
                     UPDATE accounts SET balance = balance + 5 WHERE id = {to}"
                ));
                if round % 20 == 0 {
                    writer.sql("VACUUM");
                    writer.sql("CHECKPOINT");
                }
            }
        });
        scope.spawn(|| rounds().for_each(|_| drop(on_source.sql("CHECKPOINT"))));
        work()
    })
}

#[test]
fn a_backup_of_a_busy_primary_is_consistent_from_its_first_query() {
    let primary = bank();
    let standby = under_load(&primary, &primary, || {
        let standby = primary.standby();
        (0..5).for_each(|_| assert_eq!(standby.sql(IMBALANCE), "0"));
        standby
    });
    standby.catch_up_with(&primary);
    assert_eq!(standby.sql(FINGERPRINT), primary.sql(FINGERPRINT));
}

#[test]
fn a_backup_of_a_busy_standby_makes_a_cascade() {
    let primary = bank();
    let middle = primary.standby();
    let last = under_load(&primary, &middle, || {
        let last = middle.standby();
        (0..5).for_each(|_| assert_eq!(last.sql(IMBALANCE), "0"));
        last
    });
    last.catch_up_with(&primary);
    assert_eq!(last.sql(FINGERPRINT), primary.sql(FINGERPRINT));
    assert_eq!(primary.sql("SELECT count(*) FROM pg_stat_replication"), "1");
}

#[test]
fn a_backup_carries_the_start_of_a_transaction_that_is_still_open() {
    let primary = Node::primary();
    let mut loader = primary.connect();
    loader.sql(
        "BEGIN; INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, 4000) g",
    );
    primary.sql("CHECKPOINT");
    let standby = primary.standby();
    assert_eq!(standby.ids(), "");
    loader.sql("COMMIT");
    standby.wait_for("SELECT count(*) FROM notes", "4000");
}

#[test]
fn each_follower_has_one_slot_that_keeps_its_log_while_it_is_away() {
    let primary = Node::primary();
    let (mut away, present) = (primary.standby(), primary.standby());
    assert_ne!(away.upstream_slot(), present.upstream_slot());
    away.stop();
    primary.write_log(4 * MB);
    primary.insert(1, "a");
    present.catch_up_with(&primary);
    primary.sql("CHECKPOINT");
    away.start_with(&["--follow", &primary.port.conninfo()]);
    away.wait_for("SELECT id FROM notes", "1");
    let slots = "SELECT slot_type, active, temporary FROM pg_replication_slots";
    assert_eq!(primary.sql(slots), "physical|t|f\nphysical|t|f");
}

#[test]
fn a_copy_does_not_inherit_the_slots_of_other_standbys() {
    let primary = Node::primary();
    primary.sql("SELECT pg_create_physical_replication_slot('other', true)");
    assert_eq!(primary.standby().sql("SELECT slot_name FROM pg_replication_slots"), "");
}

#[test]
fn a_settings_file_that_a_crash_tore_during_a_backup_is_discarded() {
    let primary = Node::primary();
    let mut standby = Node::vacant();
    std::fs::create_dir(&standby.directory).unwrap();
    std::fs::write(standby.directory.join("wakeline.unfinished"), "").unwrap();
    std::fs::write(standby.directory.join("postgresql.auto.conf"), "primary_slot_name").unwrap();
    standby.start_with(&["--follow", &primary.port.conninfo()]);
    assert_eq!(standby.sql("SELECT pg_is_in_recovery()"), "t");
}

#[test]
fn a_follower_killed_during_its_backup_starts_over() {
    let primary = bank();
    primary.write_log(16 * MB);
    let mut standby = Node::vacant();
    let follow = ["--follow", &primary.port.conninfo()];
    standby.launch(&follow);
    wait_until("the backup to begin", || standby.directory.join("base").exists());
    standby.kill();
    standby.start_with(&follow);
    standby.catch_up_with(&primary);
    assert_eq!(standby.sql(FINGERPRINT), primary.sql(FINGERPRINT));
}
