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
