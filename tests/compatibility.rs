//! What users already have goes on working: their data directories, and their gRPC clients.

mod protocol;

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// The killed server that `fixtures/make-directory` left, in the first format.
pub fn format_1() -> Node {
    unpack("format-1.tar.gz")
}

pub fn unpack(fixture: &str) -> Node {
    let node = Node::vacant();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture);
    let mut unpack = Command::new("tar");
    Process::spawn(unpack.arg("-xzf").arg(archive).arg("-C").arg(node.scratch.path())).succeeds();
    node
}

#[test]
fn a_directory_of_the_first_format_opens_with_all_that_it_held() {
    let mut node = format_1();
    assert_contains(&Process::spawn(&mut node.check_command()).succeeds(), "No damage");
    node.start();
    assert_eq!(node.timeline(), 2);
    let typed = "t|-2|9000000000|1.5|-0.25|12.34|é|ab |\\x0001ff|\
        a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|2024-02-29|23:59:01|2024-02-29 01:02:03|\
        2024-02-29 01:02:03+00|1 mon 2 days 00:00:03|{\"a\": 1}|{\"b\": [true]}|1/2|{1,NULL}";
    for (query, expected) in [
        ("SELECT * FROM shop.orders ORDER BY id", "1|rope|3\n2|lantern|1\n100|compass|1"),
        ("SELECT id FROM shop.orders WHERE item = 'lantern'", "2"),
        ("SELECT * FROM keyless ORDER BY since", "folded|7\nonly logged|8"),
        ("SELECT * FROM typed", typed),
        ("SELECT nextval('shop.orders_id_seq') > 4", "t"),
        ("SELECT datname FROM pg_database ORDER BY 1", "other\npostgres\ntemplate0\ntemplate1"),
        ("SELECT has_table_privilege('reader', 'keyless', 'SELECT')", "t"),
        ("SELECT rolpassword LIKE 'SCRAM%' FROM pg_authid WHERE rolname = 'reader'", "t"),
        ("SELECT tablename, rowfilter FROM pg_publication_tables", "orders|(id > 1)"),
        ("SELECT subname, subenabled FROM pg_subscription", "idle|f"),
        (
            "SELECT slot_name, slot_type, failover, wal_status FROM pg_replication_slots ORDER BY 1",
            "everywhere|logical|t|reserved\nhere|logical|f|reserved\nphysical|physical|f|reserved",
        ),
    ] {
        assert_eq!(node.sql(query), expected, "{query}");
    }
    // Keys are encoded today as they were then, or these would not collide.
    assert_eq!(node.sqlstate("INSERT INTO typed SELECT * FROM typed"), "23505");
    assert_eq!(node.sqlstate("INSERT INTO shop.orders VALUES (9, 'rope', 1)"), "23505");
    assert_eq!(node.sqlstate("INSERT INTO shop.orders VALUES (9, 'oar', 0)"), "23514");
}

#[test]
fn a_store_of_the_first_format_is_converted_once_and_then_keeps_the_old_release_out() {
    let mut node = unpack("format-1-store.tar.gz");
    node.start();
    node.process().wait_for_stderr("converted the store");
    let rows = "SELECT count(*), sum(length(body)) FROM kept";
    assert_eq!(node.sql(rows), "281|14302");
    node.sql("VACUUM");
    node.stop();
    assert!(!node.directory.join("base/data.mdb").exists());
    let control = std::fs::read_to_string(node.directory.join("wakeline.control")).unwrap();
    assert!(control.starts_with("wakeline directory 2 "));
    assert_contains(&Process::spawn(&mut node.check_command()).succeeds(), "No damage");
    node.start();
    assert_eq!(node.sql(rows), "281|14302");
}

#[test]
fn its_prepared_transaction_commits_and_its_slots_decode_across_the_fork() {
    let mut node = format_1();
    node.start();
    assert_eq!(node.sql("SELECT gid FROM pg_prepared_xacts"), "waiting");
    node.sql("COMMIT PREPARED 'waiting'");
    let before_the_fork = [
        "table shop.orders: INSERT: id[integer]:1 item[text]:'rope' quantity[integer]:2",
        "table shop.orders: INSERT: id[integer]:2 item[text]:'lantern' quantity[integer]:1",
        "table shop.orders: INSERT: id[integer]:3 item[text]:'tar' quantity[integer]:5",
        "table shop.orders: UPDATE: id[integer]:1 item[text]:'rope' quantity[integer]:3",
        "table shop.orders: DELETE: id[integer]:3",
    ];
    let after_it = [
        "table public.keyless: INSERT: note[text]:'folded'",
        "table public.keyless: INSERT: note[text]:'only logged' since[integer]:8",
        "table shop.orders: INSERT: id[integer]:100 item[text]:'compass' quantity[integer]:1",
        "table shop.orders: INSERT: id[integer]:4 item[text]:'anchor' quantity[integer]:1",
    ];
    node.restart();
    assert_eq!(node.sql("SELECT item FROM shop.orders WHERE id = 4"), "anchor");
    assert_eq!(node.pending_changes("everywhere"), [&before_the_fork[..], &after_it].concat());
    assert_eq!(node.pending_changes("here"), after_it);
    let all = node.sql("SELECT data FROM pg_logical_slot_peek_changes('here', NULL, NULL)");
    assert_contains(&all, "prefix: audit, sz: 5 content:hello");
}
