//! Archiving the log, and recovering from the archive.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

struct Archive(TempDir);

impl Archive {
    fn new() -> Archive {
        Archive(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// It refuses a file that it already has, and every file while `broken` exists.
    fn archive_command(&self) -> String {
        let at = self.0.path().display();
        format!(
            "test ! -e {at}/broken && test ! -e {at}/%f && cp %p {at}/new.$$ && \
             echo %f >> {at}/order && mv {at}/new.$$ {at}/%f"
        )
    }

    fn restore_command(&self) -> String {
        format!("cp {}/%f %p 2>/dev/null", self.0.path().display())
    }

    /// The names that it has been given, in order.
    fn order(&self) -> Vec<String> {
        let order = fs::read_to_string(self.path("order")).unwrap_or_default();
        order.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    fn wait_for(&self, name: &str) {
        wait_until(&format!("{name} in the archive"), || self.path(name).exists());
    }

    /// Archives all that `node` has written.
    #[track_caller]
    fn catch_up_with(&self, node: &Node) {
        self.wait_for(&node.sql("SELECT pg_walfile_name(pg_switch_wal() - 1)"));
    }

    /// A running primary with an empty `notes`, and a copy of its directory from that moment.
    fn primary_and_backup(&self) -> (Node, Node) {
        let mut primary = Node::primary();
        primary.stop();
        configure(
            &primary,
            &[("archive_mode", "on"), ("archive_command", &self.archive_command())],
        );
        let backup = copy_of(&primary);
        primary.start();
        (primary, backup)
    }

    /// A copy of `backup` that is ready to recover from this archive, and archives nothing itself.
    fn restored(&self, backup: &Node, settings: &[(&str, &str)]) -> Node {
        let node = copy_of(backup);
        configure(&node, &[("archive_mode", "off"), ("restore_command", &self.restore_command())]);
        configure(&node, settings);
        fs::write(node.directory.join("recovery.signal"), "").unwrap();
        node
    }
}

fn configure(node: &Node, settings: &[(&str, &str)]) {
    let path = node.directory.join("postgresql.conf");
    let mut file = fs::OpenOptions::new().append(true).open(path).unwrap();
    settings.iter().for_each(|(name, value)| writeln!(file, "{name} = '{value}'").unwrap());
}

fn copy_of(stopped: &Node) -> Node {
    let copy = Node::vacant();
    Process::spawn(Command::new("cp").arg("-R").args([&stopped.directory, &copy.directory]))
        .succeeds();
    // As in a base backup, nothing says that it has been a primary.
    drop(fs::remove_file(copy.directory.join("wakeline.was_primary")));
    copy
}

fn as_standby(node: &Node) {
    fs::rename(node.directory.join("recovery.signal"), node.directory.join("standby.signal"))
        .unwrap();
}

fn names_in(directory: &Path) -> Vec<String> {
    wakeline_types::disk::list_directory(directory).unwrap()
}

#[track_caller]
fn start_and_be_promoted(node: &mut Node) {
    node.start();
    node.wait_for("SELECT pg_is_in_recovery()", "f");
}

#[track_caller]
fn start_and_pause(node: &mut Node) {
    node.start();
    node.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
}

#[track_caller]
fn refusal(node: &Node) -> String {
    Process::spawn(&mut node.start_command(&[])).fails_with(1)
}

#[test]
fn log_is_kept_through_failures_and_a_crash_and_then_archived_once_in_order() {
    let archive = Archive::new();
    fs::write(archive.path("broken"), "").unwrap();
    let (mut primary, _) = archive.primary_and_backup();
    let first = "000000010000000000000001";
    primary.write_log(4 * MB);
    primary.wait_for(
        "SELECT failed_count > 2, last_failed_wal FROM pg_stat_archiver",
        &format!("t|{first}"),
    );
    assert_eq!(primary.process().stderr().matches("archive_command failed").count(), 1);
    primary.kill();
    primary.start();
    primary.sql("CHECKPOINT");

    fs::remove_file(archive.path("broken")).unwrap();
    archive.catch_up_with(&primary);
    let order = archive.order();
    let expected: Vec<_> = (1..=order.len()).map(|n| format!("00000001{n:016X}")).collect();
    assert_eq!(order, expected);
    primary.wait_for("SELECT archived_count FROM pg_stat_archiver", &order.len().to_string());
    let log = primary.directory.join("pg_wal");
    wait_until("the first segment and its mark to go", || {
        primary.sql("CHECKPOINT");
        !log.join(first).exists() && !log.join(format!("archive_status/{first}.done")).exists()
    });
}

#[test]
fn archive_timeout_archives_a_commit_and_then_leaves_an_idle_server_alone() {
    let archive = Archive::new();
    let (primary, _) = archive.primary_and_backup();
    primary.insert(1, "soon archived");
    primary.set("archive_timeout", "1s");
    primary.wait_for("SELECT archived_count FROM pg_stat_archiver", "1");
    // What is being tested is that nothing happens as time passes.
    primary.sql("SELECT pg_sleep(2.5)");
    assert_eq!(archive.order().len(), 1);
}

#[test]
fn commands_that_hang_do_not_hold_up_shutdown() {
    let archive = Archive::new();
    let (mut primary, backup) = archive.primary_and_backup();
    primary.set("archive_command", "sleep 600");
    primary.sql("SELECT pg_switch_wal()");
    primary
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ArchiveCommand'", "1");
    primary.stop();

    let mut node = archive.restored(&backup, &[("restore_command", "touch began; sleep 600")]);
    node.start();
    wait_until("the command to begin", || node.directory.join("began").exists());
    node.stop();
}

#[test]
fn with_no_target_recovery_promotes_at_the_end_of_the_archive() {
    let archive = Archive::new();
    let (mut primary, backup) = archive.primary_and_backup();
    primary.insert(1, "in a full segment");
    primary.write_log(3 * MB);
    primary.insert(2, "archived by the shutdown");
    primary.stop();

    let mut node = archive.restored(&backup, &[("recovery_end_command", "touch ended; false")]);
    start_and_be_promoted(&mut node);
    node.insert(3, "on the new timeline");
    node.process().wait_for_stderr("recovery_end_command failed");
    assert!(node.directory.join("ended").exists());
    assert!(!node.directory.join("recovery.signal").exists());
    assert!(!names_in(&node.directory.join("pg_wal")).iter().any(|name| name.contains("restore")));
    node.kill();
    node.start();
    assert_eq!(node.ids(), "1 2 3");
}

#[test]
fn recovery_stops_at_each_kind_of_target_also_when_pg_wal_goes_further() {
    let archive = Archive::new();
    let (mut primary, backup) = archive.primary_and_backup();
    primary.insert(1, "before the position");
    let position = primary.end_of_log().to_string();
    let xid = primary
        .sql("INSERT INTO notes VALUES (2, 'the transaction') RETURNING pg_current_xact_id()");
    primary.insert(3, "before the time");
    let time = primary.sql("SELECT clock_timestamp()");
    primary.insert(4, "before the name");
    primary.sql("SELECT pg_create_restore_point('here')");
    primary.insert(5, "after them all");
    archive.catch_up_with(&primary);
    primary.kill();

    for (settings, ids) in [
        (&[("recovery_target", "immediate")][..], ""),
        (&[("recovery_target_lsn", &position)], "1"),
        (&[("recovery_target_xid", &xid), ("recovery_target_inclusive", "off")], "1"),
        (&[("recovery_target_xid", &xid)], "1 2"),
        (&[("recovery_target_time", &time)], "1 2 3"),
        (&[("recovery_target_name", "here")], "1 2 3 4"),
    ] {
        let mut node = archive.restored(&backup, settings);
        start_and_pause(&mut node);
        assert_eq!(node.ids(), ids, "{settings:?}");
        node.kill();
        start_and_pause(&mut node);
        node.stop();
        start_and_pause(&mut node);
        node.sql("SELECT pg_wal_replay_resume()");
        node.wait_for("SELECT pg_is_in_recovery()", "f");
        node.insert(9, "after the promotion");
        node.restart();
        assert_eq!(node.ids(), format!("{ids} 9").trim(), "{settings:?}");
    }
}

#[test]
fn a_node_that_shut_down_at_its_target_can_go_on_to_a_later_one() {
    let archive = Archive::new();
    let (primary, backup) = archive.primary_and_backup();
    for id in 1..=3 {
        primary.insert(id, "one of three");
        primary.sql(&format!("SELECT pg_create_restore_point('after {id}')"));
    }
    archive.catch_up_with(&primary);

    let settings = [("recovery_target_name", "after 1"), ("recovery_target_action", "shutdown")];
    let mut node = archive.restored(&backup, &settings);
    for _ in 0..2 {
        Process::spawn(&mut node.start_command(&[])).succeeds();
    }
    configure(&node, &[("recovery_target_name", "after 2"), ("recovery_target_action", "promote")]);
    start_and_be_promoted(&mut node);
    assert_eq!(node.ids(), "1 2");
}

#[test]
fn a_recovery_that_cannot_be_done_says_why_and_promotes_nothing() {
    let archive = Archive::new();
    let (primary, backup) = archive.primary_and_backup();
    primary.write_log(3 * MB);
    archive.catch_up_with(&primary);
    let refused = |settings: &[(&str, &str)], reason| {
        let node = archive.restored(&backup, settings);
        assert_contains(&refusal(&node), reason);
        assert!(node.directory.join("recovery.signal").exists());
    };
    refused(&[("recovery_target", "immediate"), ("recovery_target_xid", "9")], "more than one");
    refused(&[("recovery_target_name", "never made")], "before the recovery target");
    refused(&[("recovery_target_lsn", "0/100001")], "before this data is consistent");
    refused(&[("recovery_target_time", "2001-01-01")], "before this data is consistent");
    refused(&[("recovery_target_timeline", "7")], "no history file for timeline 7");
    refused(&[("restore_command", "")], "needs restore_command");
    refused(&[("restore_command", "./no-such-program")], "exit status: 127");
    let second = archive.path("000000010000000000000002");
    fs::write(&second, vec![7; MB as usize]).unwrap();
    refused(&[], "does not continue the log");
    fs::write(&second, "short").unwrap();
    refused(&[], "has 5 bytes");

    assert_eq!(primary.sqlstate("ALTER SYSTEM SET recovery_target_time = 'noon'"), "22023");
    assert_eq!(primary.sqlstate("SELECT pg_create_restore_point(repeat('n', 64))"), "22023");
}

#[test]
fn each_recovery_takes_a_free_timeline_and_later_ones_can_follow_any() {
    let archive = Archive::new();
    let (mut primary, backup) = archive.primary_and_backup();
    primary.insert(1, "shared");
    primary.sql("SELECT pg_create_restore_point('early')");
    primary.insert(2, "shared by the first and the third");
    primary.sql("SELECT pg_create_restore_point('late')");
    primary.insert(3, "on the first only");
    primary.stop();

    for (point, id, history) in
        [("early", 20, "00000002.history"), ("late", 30, "00000003.history")]
    {
        let mut node = archive.restored(&backup, &[("recovery_target_name", point)]);
        configure(&node, &[("recovery_target_timeline", "current"), ("archive_mode", "on")]);
        configure(&node, &[("recovery_target_action", "promote")]);
        start_and_be_promoted(&mut node);
        node.insert(id, "on a branch");
        archive.catch_up_with(&node);
        archive.wait_for(history);
        assert_eq!(node.sql("SELECT failed_count FROM pg_stat_archiver"), "0");
    }
    archive.wait_for("000000010000000000000001.partial");
    for (timeline, ids) in [("latest", "1 2 30"), ("2", "1 20"), ("current", "1 2 3")] {
        let mut node = archive.restored(&backup, &[("recovery_target_timeline", timeline)]);
        start_and_be_promoted(&mut node);
        assert_eq!(node.ids(), ids, "{timeline}");
    }

    // The log before a fork is in the child's first segment too.
    fs::remove_file(archive.path("000000010000000000000001")).unwrap();
    let mut node = archive.restored(&backup, &[("recovery_target_name", "early")]);
    start_and_pause(&mut node);
    assert_eq!(node.sql("SELECT pg_promote()"), "t");
    assert_eq!(node.ids(), "1");
    let history = fs::read_to_string(node.directory.join("pg_wal/00000004.history")).unwrap();
    assert_eq!(history.lines().count(), 1, "{history}");
}

#[test]
fn a_standby_takes_from_the_archive_what_its_primary_has_freed_and_then_streams() {
    let archive = Archive::new();
    let (primary, backup) = archive.primary_and_backup();
    primary.insert(1, "in the archive only");
    primary.write_log(3 * MB);
    archive.catch_up_with(&primary);
    wait_until("the primary to free its first segment", || {
        primary.sql("CHECKPOINT");
        !primary.directory.join("pg_wal/000000010000000000000001").exists()
    });
    primary.insert(2, "not archived");

    let mut standby = archive.restored(&backup, &[("primary_conninfo", &primary.port.conninfo())]);
    as_standby(&standby);
    standby.start();
    standby.catch_up_with(&primary);
    assert_eq!(standby.ids(), "1 2");
}

#[test]
fn a_standby_can_live_on_the_archive_alone() {
    let archive = Archive::new();
    let (primary, backup) = archive.primary_and_backup();
    let settings =
        [("archive_cleanup_command", "echo %r > needed"), ("wal_retrieve_retry_interval", "50ms")];
    let mut standby = archive.restored(&backup, &settings);
    as_standby(&standby);
    standby.start();
    primary.insert(1, "archived");
    archive.catch_up_with(&primary);
    standby.wait_for("SELECT count(*) FROM notes", "1");
    standby.sql("CHECKPOINT");
    wait_until("the clean-up command", || {
        fs::read_to_string(standby.directory.join("needed")).is_ok_and(|name| name.len() == 25)
    });

    standby.sql("SELECT pg_wal_replay_pause()");
    primary.insert(2, "archived just before the promotion");
    archive.catch_up_with(&primary);
    primary.insert(3, "never archived");
    assert_eq!(standby.sql("SELECT pg_promote()"), "t");
    assert_eq!(standby.ids(), "1 2");
}

#[test]
fn a_promoted_standby_archives_just_what_its_primary_had_not() {
    let archive = Archive::new();
    let (mut primary, backup) = archive.primary_and_backup();
    let standby = primary.standby();
    primary.insert(1, "archived by the primary");
    archive.catch_up_with(&primary);
    primary.wait_for("SELECT archived_count FROM pg_stat_archiver", "1");
    fs::write(archive.path("broken"), "").unwrap();
    primary.insert(2, "left to the standby");
    primary.write_log(3 * MB);
    standby.catch_up_with(&primary);
    standby.sql("CHECKPOINT");
    primary.kill();

    fs::remove_file(archive.path("broken")).unwrap();
    assert_eq!(standby.sql("SELECT pg_promote()"), "t");
    standby.insert(3, "on the new timeline");
    archive.catch_up_with(&standby);
    assert_eq!(archive.order()[1], "00000002.history");
    assert!(archive.order().iter().any(|name| name.ends_with(".partial")));
    assert_eq!(standby.sql("SELECT failed_count FROM pg_stat_archiver"), "0");

    let mut node = archive.restored(&backup, &[]);
    start_and_be_promoted(&mut node);
    assert_eq!(node.ids(), "1 2 3");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_backup_without_log_recovers_from_the_archive() {
    let archive = Archive::new();
    let (primary, _) = archive.primary_and_backup();
    primary.create_slot("kept");
    primary.insert(1, "before the backup");
    primary.write_log(2 * MB);
    let backup = Node::vacant();
    let flags = ["-X", "none", "-c", "fast", "-D", backup.directory.to_str().unwrap()];
    Process::spawn(&mut stock("pg_basebackup", &primary.port, &flags)).succeeds();

    let mut node = archive.restored(&backup, &[]);
    start_and_be_promoted(&mut node);
    assert_eq!(node.ids(), "1");
    assert_eq!(node.pending_changes("kept")[0], inserted(1, "before the backup"));
    assert_contains(&refusal(&Archive::new().restored(&backup, &[])), "the archive lacks");
}
