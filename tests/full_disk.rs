//! A full disk costs no acknowledged commit, and the server recovers once there is room.

use crate::support::*;

fn start(node: &mut Node, quota: &Quota, flags: &[&str]) {
    node.start_as(&mut quota.apply(&node.start_command(flags)));
}

fn check(node: &Node, quota: &Quota) {
    Process::spawn(&mut quota.apply(&node.check_command())).succeeds();
}

/// Rows of 40 kB, from `first` on, until one is refused. Returns the last that was acknowledged.
fn write_until_refused(node: &Node, first: u32, rows_per_checkpoint: u32) -> u32 {
    let mut writer = node.connect();
    for id in first..first + 1000 {
        let insert =
            format!("INSERT INTO notes SELECT g, {NOISY_BODY} FROM generate_series({id}, {id}) g");
        let checkpoint = (id % rows_per_checkpoint == 0).then_some("CHECKPOINT");
        for statement in checkpoint.into_iter().chain([insert.as_str()]) {
            let answer = writer.query(statement);
            if answer.closed || answer.error.is_some() {
                assert!(answer.error.is_none_or(|error| error.code == "53100"));
                return id - 1;
            }
        }
    }
    panic!("the disk never filled");
}

/// The server goes on, or has said why it stopped.
fn end_without_room(node: &mut Node) {
    let is_up = |node: &Node| Connection::open(&node.port, &[]).is_ok();
    if is_up(node) {
        node.kill();
    } else {
        assert_contains(&node.process().fails_with(1), "53100");
    }
}

fn primary_survives(mut primary: Node, mut quota: Quota, rounds: &[(u64, u32)]) {
    let mut init = wakeline(&["init", "--wal-segsize", "1", "-D"]);
    Process::spawn(&mut quota.apply(init.arg(&primary.directory))).succeeds();
    start(&mut primary, &quota, &[]);
    primary.sql(CREATE_NOTES);
    primary.create_slot("s");
    let mut count = 0;
    for &(room, rows_per_checkpoint) in rounds {
        primary.stop();
        quota.leave(room);
        start(&mut primary, &quota, &["-c", "max_slot_wal_keep_size=1GB"]);
        let acknowledged = write_until_refused(&primary, count + 1, rows_per_checkpoint);
        end_without_room(&mut primary);
        check(&primary, &quota);

        quota.lift();
        start(&mut primary, &quota, &[]);
        count = primary.sql("SELECT count(*) FROM notes").parse().unwrap();
        // The commit that was in flight may have gone either way.
        assert!((acknowledged..=acknowledged + 1).contains(&count), "{count} of {acknowledged}");
    }
    let inserts = "SELECT count(*) FROM pg_logical_slot_peek_changes('s', NULL, NULL) \
                   WHERE data LIKE 'table%'";
    assert_eq!(primary.sql(inserts), count.to_string());
    assert!(count > 0);
}

#[test]
fn a_primary_runs_out_of_room_for_its_log_and_for_its_store() {
    let primary = Node::vacant();
    let quota = Quota::small_disk(&primary, 40 * MB);
    primary_survives(primary, quota, &[(MB / 4, 1), (MB * 3 / 2, 200), (2 * MB, 70), (MB / 2, 3)]);
}

#[test]
fn a_limit_on_the_size_of_files_is_one_more_full_disk() {
    primary_survives(Node::vacant(), Quota::file_size(), &[(2 * MB, 70)]);
}

#[test]
fn a_standby_that_runs_out_of_room_catches_up_afterwards() {
    let (primary, mut standby) = (Node::primary(), Node::vacant());
    let mut quota = Quota::small_disk(&standby, 40 * MB);
    start(&mut standby, &quota, &["--follow", &primary.port.conninfo()]);
    standby.stop();
    quota.leave(2 * MB);
    start(&mut standby, &quota, &["-c", "max_wal_size=2MB"]);
    primary
        .sql(&format!("INSERT INTO notes SELECT g, {NOISY_BODY} FROM generate_series(1, 150) g"));
    assert_contains(&standby.process().fails_with(1), "53100");
    check(&standby, &quota);

    quota.lift();
    start(&mut standby, &quota, &[]);
    standby.catch_up_with(&primary);
    assert_eq!(standby.sql("SELECT count(*), sum(length(body)) FROM notes"), "150|6000000");
}

/// A node with the slot `s`, which is far enough behind for the disk guard to give it up. Its disk has 200
/// MB, so the guard acts below 20 MB.
fn node_with_a_lagging_slot() -> (Node, Quota) {
    let mut node = Node::vacant();
    let quota = Quota::small_disk(&node, 200 * MB);
    let mut init = wakeline(&["init", "--wal-segsize", "1", "-D"]);
    Process::spawn(&mut quota.apply(init.arg(&node.directory))).succeeds();
    start(&mut node, &quota, &[]);
    node.sql(CREATE_NOTES);
    node.create_slot("s");
    node.write_log(8 * MB);
    (node, quota)
}

fn insert_megabytes(first: u32, last: u32) -> String {
    format!(
        "INSERT INTO notes SELECT -g, repeat('x', 1000000) FROM generate_series({first}, {last}) g"
    )
}

/// Whether `quota` shows as free space. A limit on the size of files does not, and so refuses nothing here.
fn leave_if_measurable(quota: &mut Quota, bytes: u64) -> bool {
    let is_measurable = matches!(quota, Quota::Tmpfs { .. });
    quota.leave(bytes);
    is_measurable
}

#[test]
fn reading_a_slot_by_sql_stops_short_of_the_disk_guard_and_can_go_on_in_parts() {
    let (node, mut quota) = node_with_a_lagging_slot();
    (1..=30).for_each(|id| drop(node.sql(&insert_megabytes(id, id))));
    let read = |function: &str, changes: &str| {
        format!("SELECT count(*) > 0 FROM pg_logical_slot_{function}_changes('s', NULL, {changes})")
    };
    if leave_if_measurable(&mut quota, 38 * MB) {
        assert_eq!(node.sqlstate(&read("get", "NULL")), "53100");
        let spill =
            "SET work_mem = '1MB'; SELECT count(*) FROM (SELECT * FROM notes ORDER BY body) s";
        assert_eq!(node.sqlstate(spill), "53100");
    }
    while node.sql(&read("get", "30")) == "t" {}
    assert_eq!(node.sql(&read("peek", "NULL")), "f");
    assert_eq!(node.slot("s", "invalidation_reason IS NULL"), "t");
}

#[test]
fn a_subscriber_with_no_room_for_a_streamed_transaction_waits_for_its_commit() {
    let publisher = Node::primary();
    publisher.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    let (mut subscriber, mut quota) = node_with_a_lagging_slot();
    subscriber.sql(&format!(
        "CREATE SUBSCRIPTION follower CONNECTION '{}' PUBLICATION everything
         WITH (streaming = on, copy_data = false)",
        publisher.port.conninfo()
    ));
    let is_short_of_room = leave_if_measurable(&mut quota, 45 * MB);
    let mut writer = publisher.connect();
    writer.sql(&format!("BEGIN; {}", insert_megabytes(1, 30)));
    if is_short_of_room {
        subscriber.process().wait_for_stderr("streaming off, since the disk has no room");
    }
    writer.sql(&format!("ROLLBACK; {}", insert_megabytes(1, 2)));
    subscriber.wait_for("SELECT count(*) FROM notes WHERE id < 0", "2");
    assert_eq!(subscriber.slot("s", "invalidation_reason IS NULL"), "t");
}
