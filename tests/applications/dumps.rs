//! Moving a database between Wakeline and PostgreSQL 18 with `pg_dump`.

use super::SHOP;
use crate::support::{Node, Port, PostgreSql, Process, stock};

/// A database of its own, since a test's node begins with a table.
const DATABASE: &str = "moved";

fn dump(port: &Port) -> String {
    let mut command = stock("pg_dump", port, &["--restrict-key=fixed", DATABASE]);
    let script = Process::spawn(&mut command).succeeds();
    let lines = script.lines().filter(|line| !line.starts_with("-- Dumped from"));
    lines.collect::<Vec<_>>().join("\n")
}

fn restore(port: &Port, script: &str) {
    let script = format!(
        "DROP DATABASE IF EXISTS {DATABASE}; CREATE DATABASE {DATABASE};\n\\c {DATABASE}\n{script}"
    );
    let mut command = stock("psql", port, &["-X", "-v", "ON_ERROR_STOP=1"]);
    Process::spawn_with_input(&mut command, script.as_bytes()).succeeds();
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_database_goes_to_postgresql_and_back_unchanged() {
    let (ours, theirs) = (Node::primary(), PostgreSql::start());
    restore(&ours.port, SHOP);
    restore(&theirs.port, SHOP);
    let (our_dump, their_dump) = (dump(&ours.port), dump(&theirs.port));
    assert!(our_dump.contains("ADD CONSTRAINT orders_user_id_fkey FOREIGN KEY"), "{our_dump}");

    restore(&theirs.port, &our_dump);
    assert_eq!(dump(&theirs.port), their_dump);
    restore(&ours.port, &their_dump);
    assert_eq!(dump(&ours.port), our_dump);
}
