//! The archive of `archive_url`, in a directory. `s3` has the tests that need an S3 server.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::support::*;

struct Archive(TempDir);

impl Archive {
    fn new() -> Archive {
        Archive(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("archive")
    }

    fn url(&self) -> String {
        format!("file://{}", self.path().display())
    }

    fn objects(&self, folder: &str) -> Vec<PathBuf> {
        let names = wakeline_types::disk::list_directory(&self.path().join(folder)).unwrap();
        names.iter().map(|name| self.path().join(folder).join(name)).collect()
    }

    fn primary(&self) -> Node {
        let primary = Node::primary();
        primary.set("max_wal_size", "2MB");
        primary.set("archive_url", &self.url());
        primary.wait_for_archive();
        primary
    }

    #[track_caller]
    fn restored(&self, flags: &[&str]) -> Node {
        let mut node = Node::vacant();
        Process::spawn(&mut node.restore_command(&self.url(), flags)).succeeds();
        node.start();
        node
    }

    #[track_caller]
    fn refusal(&self, flags: &[&str]) -> String {
        Process::spawn(&mut Node::vacant().restore_command(&self.url(), flags)).fails_with(1)
    }

    fn check(&self) -> Process {
        Process::spawn(&mut wakeline(&["check", "--archive", &self.url()]))
    }
}

/// Writes enough that the log so far is only in the archive.
#[track_caller]
fn offload(primary: &Node) {
    primary.churn(8);
    primary.wait_for_archive();
    primary.sql("CHECKPOINT");
    assert!(primary.segments_kept() <= 4);
}

#[track_caller]
fn wait_for_warning(node: &Node, wanted: &str) {
    wait_until(wanted, || node.report()["concerns"].to_string().contains(wanted));
}

#[test]
fn a_stalled_consumer_and_an_absent_standby_read_from_the_archive_after_a_crash() {
    let archive = Archive::new();
    let mut primary = archive.primary();
    primary.set("max_slot_wal_keep_size", "2MB");
    let mut standby = primary.standby();
    primary.create_slot("stalled");
    standby.stop();
    primary.insert(1, "one");
    primary.sql("INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(2, 5000) g");
    offload(&primary);
    primary.kill();
    assert_contains(&Process::spawn(&mut primary.check_command()).succeeds(), "needs the archive");
    primary.start();

    assert_eq!(primary.slot("stalled", "wal_status"), "extended");
    assert_eq!(primary.pending_notes("stalled").len(), 5000);
    standby.start();
    standby.catch_up_with(&primary);
    standby.take_over_from(&mut primary);
    offload(&standby);
    assert_eq!(standby.pending_notes("stalled").len(), 5000);
    archive.check().succeeds();
}

#[test]
fn history_reaches_back_over_the_archive() {
    let archive = Archive::new();
    let primary = archive.primary();
    let then = primary.moment();
    primary.insert(1, "one");
    primary.sql("DROP TABLE notes");
    offload(&primary);
    primary.create_slot("again");
    primary.rewind_to("again", &then);
    assert_eq!(primary.pending_notes("again"), [inserted(1, "one")]);
}

#[test]
fn a_restore_goes_to_a_time_on_either_side_of_a_failover_or_to_the_end() {
    let archive = Archive::new();
    let mut primary = archive.primary();
    let mut standby = primary.standby();
    primary.create_slot("feed");
    primary.insert(1, "one");
    let before_failover = primary.moment();
    primary.insert(2, "two");
    standby.take_over_from(&mut primary);
    standby.insert(3, "three");
    let after_failover = standby.moment();
    standby.write_log(3 * MB);
    standby.insert(4, "four");
    let after_all = standby.moment();
    // A clean stop archives the last commits, though their block is not full.
    standby.stop();

    assert_eq!(archive.restored(&["--to", &before_failover]).ids(), "1");
    assert_eq!(archive.restored(&["--to", &after_failover]).ids(), "1 2 3");
    let last = archive.restored(&[]);
    last.insert(5, "five");
    assert_eq!((last.ids(), last.pending_notes("feed").len()), ("1 2 3 4 5".into(), 5));
    assert_eq!(last.sql("SHOW archive_url"), "");
    assert_contains(&archive.refusal(&["--to", "1 year ago"]), "before the oldest time");
    assert_contains(&archive.refusal(&["--to", &after_all]), "has no commit after");
}

#[test]
fn a_commit_is_archived_in_time_with_no_padding_of_the_log() {
    let archive = Archive::new();
    let mut primary = archive.primary();
    primary.set("archive_timeout", "1s");
    for id in 1..=2 {
        let before = primary.end_of_log();
        primary.insert(id, "soon");
        let end = primary.end_of_log();
        primary.wait_for(&format!("SELECT archived_lsn >= '{end}' FROM wakeline_history"), "t");
        assert!(primary.end_of_log() < before + 1000);
    }
    wait_until("the earlier tail to go", || archive.objects("tail").len() == 1);
    primary.kill();
    assert_eq!(archive.restored(&[]).ids(), "1 2");
}

#[test]
fn an_archive_that_is_away_blocks_no_commit_and_costs_no_log() {
    let archive = Archive::new();
    let primary = archive.primary();
    primary.set("max_slot_wal_keep_size", "2MB");
    primary.create_slot("stalled");
    let elsewhere = archive.0.path().join("unmounted");
    fs::rename(archive.path(), &elsewhere).unwrap();
    primary.insert(1, "one");
    primary.churn(8);
    wait_for_warning(&primary, "Archiving fails");
    assert_eq!(primary.metric("wakeline_archive_failing"), 1.0);
    assert!(primary.segments_kept() >= 8);
    Process::spawn(&mut primary.client("status", &[])).fails_with(5);

    fs::rename(&elsewhere, archive.path()).unwrap();
    offload(&primary);
    assert_eq!(primary.pending_notes("stalled"), [inserted(1, "one")]);
    assert_eq!(archive.restored(&[]).ids(), "1");
}

#[test]
fn a_missing_or_damaged_object_is_an_error_and_never_the_end_of_the_log() {
    let archive = Archive::new();
    let primary = archive.primary();
    primary.create_slot("stalled");
    offload(&primary);
    let block = &archive.objects("log")[3];
    let name = block.file_name().unwrap().to_str().unwrap();
    let mut bytes = fs::read(block).unwrap();
    let peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('stalled', NULL, NULL)";

    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(block, bytes).unwrap();
    for sqlstate in ["XX001", "58P01"] {
        assert_eq!(primary.sqlstate(peek), sqlstate);
        assert_contains(&archive.refusal(&[]), name);
        let mut check = archive.check();
        check.fails_with(4);
        assert_contains(&check.stdout(), name);
        drop(fs::remove_file(block));
    }
}

#[test]
fn pruning_keeps_what_a_slot_or_the_newest_backup_needs() {
    let archive = Archive::new();
    let primary = archive.primary();
    primary.create_slot("stalled");
    primary.insert(1, "one");
    offload(&primary);
    let first_backup = archive.objects("backups").remove(0);
    let needed_block = archive.objects("log").remove(2);
    primary.set("archive_retention", "1s");
    wait_until("the first backup to go", || !first_backup.exists());
    assert_eq!(primary.pending_notes("stalled"), [inserted(1, "one")]);

    primary.sql("SELECT pg_drop_replication_slot('stalled')");
    // A backup keeps the log of its slots, so a newer one must take its place.
    primary.insert(9, "nine");
    wait_until("the slot's log to go", || !needed_block.exists());
    primary.set("archive_retention", "7d");
    primary.insert(2, "two");
    primary.wait_for_archive();
    assert_eq!(archive.restored(&[]).ids(), "1 2 9");
}

#[test]
fn a_backup_that_a_deposed_primary_finishes_late_is_pruned_with_its_log() {
    let archive = Archive::new();
    let primary = archive.primary();
    let late = archive.objects("backups").remove(0);
    let description = std::fs::read(&late).unwrap();
    primary.set("archive_retention", "1s");
    primary.insert(1, "one");
    wait_until("the first backup to go", || !late.exists());

    std::fs::write(&late, description).unwrap();
    offload(&primary);
    wait_until("the late backup to go", || !late.exists());
}

#[test]
fn a_forgotten_or_mistyped_url_costs_no_slot() {
    let archive = Archive::new();
    let mut primary = archive.primary();
    primary.create_slot("stalled");
    primary.insert(1, "one");
    offload(&primary);
    let peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('stalled', NULL, NULL)";

    primary.stop();
    primary.start_with(&["-c", "archive_url="]);
    primary.churn(2);
    wait_for_warning(&primary, "needs archived log, and archive_url is not set");
    assert_eq!(primary.sqlstate(peek), "57P03");
    primary.stop();
    primary.start_with(&["-c", &format!("archive_url={}-typo", archive.url())]);
    wait_for_warning(&primary, "lacks log that slot");
    primary.churn(2);

    primary.restart();
    offload(&primary);
    assert_eq!(primary.pending_notes("stalled"), [inserted(1, "one")]);
    archive.check().succeeds();
}

#[test]
fn a_mistyped_url_costs_no_slot_of_a_standby() {
    let archive = Archive::new();
    let primary = archive.primary();
    let standby = primary.standby();
    standby.sql("SELECT pg_create_logical_replication_slot('local', 'test_decoding')");
    primary.insert(1, "one");
    offload(&primary);

    primary.set("archive_url", &format!("{}-typo", archive.url()));
    wait_for_warning(&primary, "lacks log that a slot of a standby needs");
    primary.set("archive_url", &archive.url());
    offload(&primary);
    assert_eq!(standby.pending_notes("local"), [inserted(1, "one")]);
}

#[test]
fn a_restore_to_a_time_undoes_what_was_done_to_slots_since() {
    let archive = Archive::new();
    let mut primary = archive.primary();
    primary.create_slot("feed");
    primary.insert(1, "one");
    let before_the_mistake = primary.moment();
    primary.sql("SELECT pg_drop_replication_slot('feed')");
    primary.insert(2, "two");
    primary.stop();

    let restored = archive.restored(&["--to", &before_the_mistake]);
    assert_eq!(restored.pending_notes("feed"), [inserted(1, "one")]);
}

#[test]
fn a_restored_node_takes_writes_and_leaves_the_originals_subscription_alone() {
    let archive = Archive::new();
    let publisher = Node::primary();
    publisher.sql("CREATE PUBLICATION nothing");
    let mut original = Node::primary();
    let connection = publisher.port.conninfo();
    original
        .sql(&format!("CREATE SUBSCRIPTION feed CONNECTION '{connection}' PUBLICATION nothing"));
    let _standby = original.standby();
    original.set("synchronous_standby_names", "*");
    original.set("archive_url", &archive.url());
    original.wait_for_archive();
    original.stop();

    let restored = archive.restored(&[]);
    restored.insert(1, "one");
    assert_eq!(restored.sql("SELECT subenabled FROM pg_subscription"), "f");
}

#[test]
fn a_restore_falls_back_on_an_older_backup() {
    let archive = Archive::new();
    let mut primary = archive.primary();
    let first_parts = archive.objects("parts");
    primary.insert(1, "one");
    primary.set("archive_retention", "8s");
    wait_until("a second backup", || archive.objects("backups").len() == 2);
    primary.stop();

    let later_parts = archive.objects("parts").into_iter().filter(|it| !first_parts.contains(it));
    later_parts.for_each(|part| fs::remove_file(part).unwrap());
    assert_eq!(archive.restored(&[]).ids(), "1");
}

#[test]
fn neither_a_stranger_nor_a_copy_writes_to_the_archive() {
    let archive = Archive::new();
    let primary = archive.primary();
    let stranger = Node::primary();
    stranger.set("archive_url", &archive.url());
    wait_for_warning(&stranger, "belongs to another cluster");

    let mut copy = Node::vacant();
    Process::spawn(primary.client("basebackup", &["-D"]).arg(&copy.directory)).succeeds();
    copy.start();
    copy.insert(9, "of the copy");
    wait_for_warning(&copy, "that this one was copied from");
    copy.stop();
    primary.insert(1, "of the original");
    primary.wait_for_archive();
    assert_eq!(archive.restored(&[]).ids(), "1");
}

#[test]
fn without_credentials_for_s3_nothing_is_asked_of_anyone_and_status_says_so() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut primary = Node::initialised();
    let mut command = primary.start_command(&[]);
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env("AWS_METADATA_ENDPOINT", format!("http://127.0.0.1:{port}"));
    primary.start_as(&mut command);
    primary.set("archive_url", &seaweed::Seaweed::url_through(port, "nothing"));
    wait_until("a warning", || primary.report()["concerns"].to_string().contains("no credentials"));
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}
