//! `wakeline start --relay`, in front of real PostgreSQL.

mod copies;
mod generated;
mod moving;
mod pair;
mod streams;

use crate::support::*;

const ONE_SLOT: &str = "SELECT count(*), bool_and(failover) FROM pg_replication_slots";
const HAS_FAILOVER_SLOTS: &str = "SELECT current_setting('server_version_num')::int >= 170000";
const COPIED: &str = "follows its source";

fn flags<'a>(source: &'a str, publication: &'a str) -> [&'a str; 4] {
    ["--relay", source, "--publication", publication]
}

/// Follows `pgbench_history`, where each transaction leaves one row, across the relay's restarts.
struct Auditor {
    slot: String,
    stream: Option<Consumer>,
    last_commit: Lsn,
    transactions: usize,
    balance: i64,
}

impl Auditor {
    fn read(&mut self, relay: &Node, up_to: usize) {
        let (slot, last_commit) = (&self.slot, &self.last_commit);
        let stream = self.stream.get_or_insert_with(|| {
            let mut connection = relay.replication();
            let options = r#"("include-xids" '0', "skip-empty-xacts")"#;
            connection
                .query(&format!("START_REPLICATION SLOT {slot} LOGICAL {last_commit} {options}"));
            Consumer { connection, last_commit: *last_commit }
        });
        while self.transactions < up_to {
            let lines = stream.next_transaction();
            assert_eq!(lines.len(), 4, "a transaction keeps its bounds: {lines:?}");
            let delta = lines[3].split("delta[integer]:").nth(1).unwrap().split(' ').next();
            self.balance += delta.unwrap().parse::<i64>().unwrap();
            self.transactions += 1;
        }
        self.last_commit = stream.last_commit;
        stream.acknowledge();
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn pgbench_reaches_twenty_consumers_through_a_relay_that_is_killed_twice() {
    let (source, mut relay) = (PostgreSql::start(), Node::vacant());
    Process::spawn(&mut stock("pgbench", &source.port, &["-i", "-q"])).succeeds();
    source.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    let conninfo = source.port.conninfo();
    relay.start_with(&flags(&conninfo, "everything"));
    relay.process().wait_for_stderr(COPIED);
    let mut auditors: Vec<_> = (0..20)
        .map(|number| {
            let slot = format!("consumer_{number}");
            relay.create_slot(&slot);
            Auditor { slot, stream: None, last_commit: Lsn::ZERO, transactions: 0, balance: 0 }
        })
        .collect();

    let arguments = ["-n", "-c", "4", "-R", "400", "-T", "600"];
    let mut pgbench = Process::spawn(&mut stock("pgbench", &source.port, &arguments));
    for reached in [200, 500] {
        auditors.iter_mut().for_each(|auditor| auditor.read(&relay, reached));
        relay.kill();
        auditors.iter_mut().for_each(|auditor| auditor.stream = None);
        relay.start_with(&flags(&conninfo, "everything"));
    }
    assert!(pgbench.is_running());
    drop(pgbench);
    source
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0");

    for table in ["history", "accounts", "tellers", "branches"] {
        let row = match table {
            "history" => "tid, bid, aid, delta, mtime",
            "accounts" => "aid, bid, abalance, length(filler)",
            "tellers" => "tid, bid, tbalance",
            _ => "bid, bbalance",
        };
        let digest = format!(
            "SELECT md5(string_agg(line, ';' ORDER BY line)) \
             FROM (SELECT concat_ws(',', {row}) AS line FROM pgbench_{table}) AS lines"
        );
        relay.wait_for(&digest, &source.sql(&digest));
    }
    let totals = source.sql("SELECT count(*), sum(delta) FROM pgbench_history");
    for mut auditor in auditors {
        auditor.read(&relay, totals.split('|').next().unwrap().parse().unwrap());
        assert_eq!(format!("{}|{}", auditor.transactions, auditor.balance), totals);
    }
    if source.sql(HAS_FAILOVER_SLOTS) == "t" {
        assert_eq!(source.sql(ONE_SLOT), "1|t");
    } else {
        assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "1");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn the_upstream_slot_moves_while_nothing_published_is_written_and_nobody_reads() {
    let (source, mut relay) = (PostgreSql::start(), Node::vacant());
    source.sql("CREATE TABLE quiet (id int PRIMARY KEY); CREATE PUBLICATION p FOR TABLE quiet");
    relay.start_with(&flags(&source.port.conninfo(), "p"));
    relay.create_slot("never_read");
    source.sql("CREATE TABLE busy AS SELECT repeat('x', 1000) FROM generate_series(1, 3000)");
    for _ in 0..2 {
        source.sql("INSERT INTO busy VALUES ('far less than a step')");
        let written = source.sql("SELECT pg_current_wal_lsn()");
        let moved = format!("SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots");
        source.wait_for(&moved, "t");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn all_that_the_source_lacks_is_said_at_once_and_nothing_is_made() {
    let (source, relay) = (PostgreSql::start(), Node::vacant());
    source.sql("CREATE ROLE reader LOGIN; CREATE TABLE t (); CREATE PUBLICATION p FOR TABLE t");
    source.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY");
    source.sql("SELECT pg_create_physical_replication_slot('s' || n) FROM generate_series(1, 9) n");
    let conninfo = format!("{} user=reader", source.port.conninfo());
    let mut command = relay.start_command(&flags(&conninfo, "p,typo"));
    let said = Process::spawn(&mut command).fails_with(1);
    for remedy in [
        "ALTER SYSTEM SET max_replication_slots = 19",
        "ALTER ROLE \"reader\" REPLICATION",
        "ALTER ROLE \"reader\" BYPASSRLS",
        "has no publication \"typo\", only \"p\"",
        "cannot read \"public\".\"t\"",
    ] {
        assert_contains(&said, remedy);
    }
    assert!(!relay.directory.exists());
}

#[test]
fn a_relay_has_the_names_of_its_source_and_starts_again_without_it() {
    let (mut source, mut relay) = (Node::primary(), Node::vacant());
    let shop = [("database", "shop")];
    source.sql("CREATE DATABASE shop");
    source.connect_with(&shop).sql(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY);
         INSERT INTO a VALUES (1); INSERT INTO b VALUES (2);
         CREATE PUBLICATION first FOR TABLE a; CREATE PUBLICATION second FOR TABLE b",
    );
    let conninfo = format!("{} dbname=shop", source.port.conninfo());
    relay.start_with(&flags(&conninfo, "first"));
    relay.process().wait_for_stderr(COPIED);
    relay.stop();
    relay.start_with(&flags(&conninfo, "first,second"));
    relay.process().wait_for_stderr("copied 2 of 2 tables");
    relay.stop();

    let stranger = Node::primary();
    stranger.sql("CREATE DATABASE shop");
    let elsewhere = format!("{} dbname=shop", stranger.port.conninfo());
    let mut command = relay.start_command(&flags(&elsewhere, "first,second"));
    assert_contains(&Process::spawn(&mut command).fails_with(1), "It has no slot");

    source.stop();
    relay.start_with(&flags(&conninfo, "first,second"));
    let mut session = relay.connect_with(&shop);
    assert_eq!(session.sql("SELECT * FROM a, b"), "1|2");
    assert_eq!(session.sql("SELECT pubname FROM pg_publication ORDER BY 1"), "first\nsecond");
}

#[test]
fn a_slot_left_by_a_set_up_that_was_cut_short_is_replaced() {
    let (source, mut relay) = (Node::primary(), Node::initialised());
    source.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE PUBLICATION p FOR TABLE a");
    relay.start();
    let identity = relay.replication().sql("IDENTIFY_SYSTEM");
    source.create_slot(&format!("wakeline_relay_{}", identity.split('|').next().unwrap()));
    relay.stop();
    relay.start_with(&flags(&source.port.conninfo(), "p"));
    source.sql("INSERT INTO a VALUES (1)");
    relay.wait_for("SELECT * FROM a", "1");
    source.wait_for(ONE_SLOT, "1|t");
}
