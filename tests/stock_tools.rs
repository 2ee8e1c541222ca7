//! PostgreSQL 18's own programs against Wakeline, and Wakeline's output against PostgreSQL's.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;

fn run(program: &str, port: &Port, arguments: &[&str]) -> String {
    Process::spawn(&mut stock(program, port, arguments)).succeeds()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn psql(port: &Port, script: &str) -> String {
    let mut command = stock("psql", port, &["-X", "-v", "ON_ERROR_STOP=1"]);
    Process::spawn_with_input(&mut command, script.as_bytes()).succeeds()
}

fn create_slot(port: &Port) {
    run("pg_recvlogical", port, &["-d", "postgres", "-S", "s", "--create-slot"]);
}

fn receive_changes(port: &Port, end: &str) -> String {
    let options = ["-o", "include-xids=0", "-o", "skip-empty-xacts", "--endpos", end];
    let start = ["-d", "postgres", "-S", "s", "--start", "--no-loop", "-f", "-"];
    run("pg_recvlogical", port, &[&start[..], &options].concat())
}

/// A primary whose data is partly in its last checkpoint and partly only in the log.
fn used_primary() -> Node {
    let primary = Node::primary();
    primary.insert(1, "checkpointed");
    primary.write_log(2 * MB);
    primary.sql("CHECKPOINT");
    primary.insert(2, "logged");
    primary
}

fn base_backup(source: &Node, directory: &Path, flags: &[&str]) {
    run("pg_basebackup", &source.port, &[&["-D", text(directory), "-c", "fast"], flags].concat());
    run("pg_verifybackup", &source.port, &["-n", text(directory)]);
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_standby_made_by_pg_basebackup_feeds_pg_recvlogical() {
    let primary = used_primary();
    let mut standby = Node::vacant();
    base_backup(&primary, &standby.directory, &["-X", "stream", "-R", "-C", "--slot=copy"]);
    standby.start();
    create_slot(&standby.port);
    for id in [3, 4] {
        psql(&primary.port, &format!("INSERT INTO notes VALUES ({id}, 'streamed');"));
        let received = receive_changes(&standby.port, &primary.end_of_log().to_string());
        assert_eq!(received, format!("BEGIN\n{}\nCOMMIT\n", inserted(id, "streamed")));
        standby.wait_for_slot("s", "active", "f");
    }
    assert_eq!(standby.ids(), "1 2 3 4");
    run("pg_recvlogical", &standby.port, &["-S", "s", "--drop-slot"]);
    primary.wait_for_slot("copy", "active, catalog_xmin", "t|null");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_backup_that_the_server_compressed_is_whole_in_either_format() {
    let primary = used_primary();
    // Digests do not compress away, so that the archive fills many blocks of each format.
    primary.sql("CREATE TABLE noise AS SELECT md5(g::text) FROM generate_series(1, 30000) g");
    for (method, archive) in [
        ("gzip:1", "base.tar.gz"),
        ("lz4", "base.tar.lz4"),
        ("lz4:level=5", "base.tar.lz4"),
        ("zstd", "base.tar.zst"),
        ("zstd:level=-1,workers=2,long", "base.tar.zst"),
    ] {
        let compress = format!("--compress=server-{method}");
        let (mut copy, packed, plain) = (Node::vacant(), Node::vacant(), Node::vacant());
        base_backup(&primary, &copy.directory, &["-N", &compress]);
        copy.start();
        assert_eq!(copy.sql("SELECT count(*) FROM noise"), "30000");

        base_backup(&primary, &packed.directory, &["-N", "-Ft", "-X", "none", &compress]);
        let size = |path: &Path| fs::metadata(path).unwrap().len();
        base_backup(&primary, &plain.directory, &["-N", "-Ft", "-X", "none"]);
        let whole = size(&plain.directory.join("base.tar"));
        assert!(size(&packed.directory.join(archive)) < whole, "{method}");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_backup_with_fetched_log_starts_alone_as_a_primary() {
    let mut copy = Node::vacant();
    base_backup(&used_primary(), &copy.directory, &["-X", "fetch", "--manifest-checksums=sha256"]);
    copy.start();
    copy.insert(3, "new");
    assert_eq!(copy.ids(), "1 2 3");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_tar_backup_of_a_standby_unpacks_into_another_standby() {
    let primary = used_primary();
    let source = primary.standby();
    let mut copy = Node::vacant();
    let archives = copy.scratch.path().join("archives");
    base_backup(&source, &archives, &["-Ft", "-R", "-C", "--slot=copy"]);
    for (archive, into) in [("base.tar", ""), ("pg_wal.tar", "pg_wal")] {
        let into = copy.directory.join(into);
        fs::create_dir_all(&into).unwrap();
        Process::spawn(
            Command::new("tar").arg("-xf").arg(archives.join(archive)).current_dir(into),
        )
        .succeeds();
    }
    copy.start();
    primary.insert(3, "later");
    copy.wait_for("SELECT count(*) FROM notes", "3");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn pg_verifybackup_notices_a_changed_file() {
    let (primary, copy) = (Node::primary(), Node::vacant());
    base_backup(&primary, &copy.directory, &[]);
    let path = copy.directory.join("wakeline.control");
    fs::write(&path, fs::read(&path).unwrap().to_ascii_uppercase()).unwrap();
    let mut verify = stock("pg_verifybackup", &primary.port, &["-n", text(&copy.directory)]);
    assert_contains(&Process::spawn(&mut verify).fails_with(1), "checksum mismatch");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn pg_receivewal_archives_identical_segments_across_runs() {
    let primary = Node::primary();
    let archive = tempfile::tempdir().unwrap();
    primary.set("wal_keep_size", "64MB");
    primary.sql("SELECT pg_create_physical_replication_slot('archive', true)");
    for id in [1, 2] {
        primary.write_log(2 * MB);
        let end = primary.end_of_log().to_string();
        // It stops only on a byte beyond its end position.
        primary.insert(id, "a");
        let flags = ["-D", text(archive.path()), "-S", "archive", "--no-loop", "--endpos", &end];
        run("pg_receivewal", &primary.port, &flags);
        primary.wait_for_slot("archive", "active", "f");
    }
    let names = wakeline_types::disk::list_directory(archive.path()).unwrap();
    let whole: Vec<_> = names.iter().filter(|name| !name.ends_with(".partial")).collect();
    assert!(whole.len() >= 4 && names.len() <= whole.len() + 1, "{names:?}");
    for name in whole {
        let original = fs::read(primary.directory.join("pg_wal").join(name)).unwrap();
        assert!(fs::read(archive.path().join(name)).unwrap() == original, "{name} differs");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn psql_and_test_decoding_print_what_they_print_for_postgresql() {
    let (postgresql, mut wakeline) = (PostgreSql::start(), Node::initialised());
    wakeline.start();
    let [expected, actual] = [&postgresql.port, &wakeline.port].map(|port| {
        create_slot(port);
        let session = psql(port, include_str!("workload.sql"));
        let end = Connection::open(port, &[]).unwrap().sql("SELECT pg_current_wal_flush_lsn()");
        session + &receive_changes(port, &end)
    });
    for (expected, actual) in expected.lines().zip(actual.lines()) {
        assert_eq!(actual, expected);
    }
    assert_eq!(actual, expected);
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn our_sql_client_prints_tables_as_psql_does() {
    let primary = Node::primary();
    let script = "INSERT INTO notes VALUES (1, E'two\\nlines'), (20, E'a\\tb'), (300, NULL);
        SELECT body, id, body AS again FROM notes ORDER BY id; SELECT * FROM notes WHERE false;
        DELETE FROM notes;";
    let ours =
        Process::spawn_with_input(&mut primary.client("sql", &[]), script.as_bytes()).succeeds();
    assert_eq!(ours, psql(&primary.port, script));
}
