//! A real PostgreSQL server subscribed to Wakeline's publications.

use crate::support::*;

const NOTES: &str = "SELECT count(*), md5(string_agg(id || body, ',' ORDER BY id)) FROM notes";

/// Returns once every table is copied.
fn subscribe(subscriber: &PostgreSql, conninfo: &str, publications: &str, options: &str) {
    subscriber.sql("ALTER SYSTEM SET wal_retrieve_retry_interval = '100ms'");
    subscriber.sql("SELECT pg_reload_conf()");
    subscriber.sql(&format!(
        "CREATE SUBSCRIPTION feed CONNECTION '{conninfo}' PUBLICATION {publications} \
         WITH ({options})"
    ));
    wait_until_copied(subscriber);
}

fn wait_until_copied(subscriber: &PostgreSql) {
    subscriber.wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel", "t");
    assert_eq!(subscriber.sql("SELECT sync_error_count FROM pg_stat_subscription_stats"), "0");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn it_copies_under_load_and_loses_nothing_in_a_failover() {
    let (mut primary, subscriber) = (Node::primary(), PostgreSql::start());
    let standby = primary.standby_named("a");
    primary.sql("INSERT INTO notes SELECT -n, 'old' FROM generate_series(1, 20000) n");
    primary.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    primary.set("synchronous_standby_names", "a");
    primary.wait_for_sender("a", "sync_state", "sync");
    // With no key, a row that came twice would be there twice.
    subscriber.sql("CREATE TABLE notes (id int, body text)");

    let mut load = Load::start(&[&primary, &standby]);
    load.wait_for_commits(20);
    let both = format!("{}?target_session_attrs=read-write", all_hosts(&[&primary, &standby]));
    subscribe(&subscriber, &both, "everything", "failover");
    load.wait_for_commits(50);
    primary.kill();
    standby.promote();
    load.wait_for_commits(50);
    let acknowledged: Vec<_> = load.stop().iter().map(u64::to_string).collect();

    subscriber.wait_for(NOTES, &standby.sql(NOTES));
    let kept = format!("SELECT count(*) FROM notes WHERE id IN ({})", acknowledged.join(", "));
    assert_eq!(subscriber.sql(&kept), acknowledged.len().to_string());
    subscriber.sql("DROP SUBSCRIPTION feed");
    standby.wait_for("SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical'", "0");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn its_copy_and_its_stream_agree_on_rows_and_columns_even_from_a_standby() {
    const LOW: &str = "(code + 1) BETWEEN 10 AND 40 AND code NOT IN (12, 1012)";
    const ODD: &str = "CASE code % 500 WHEN 77 THEN code::bigint * 100000000 > 0 ELSE false END";
    let (primary, subscriber) = (Node::primary(), PostgreSql::start());
    let standby = primary.standby();
    primary.sql(&format!(
        "CREATE TABLE parts (secret text, id int PRIMARY KEY, code int NOT NULL UNIQUE, \
                             price numeric);
         ALTER TABLE parts REPLICA IDENTITY USING INDEX parts_code_key;
         INSERT INTO parts SELECT 'hidden', n, n, n / 4.0 FROM generate_series(1, 100) n;
         CREATE PUBLICATION low FOR TABLE parts (code, price) WHERE ({LOW});
         CREATE PUBLICATION odd FOR TABLE parts (price, code) WHERE ({ODD});
         ALTER TABLE parts RENAME code TO \"Code\""
    ));
    standby.catch_up_with(&primary);
    subscriber.sql("CREATE TABLE parts (price numeric, \"Code\" int PRIMARY KEY)");
    subscribe(&subscriber, &standby.port.conninfo(), "low, odd", "binary, origin = none");
    let all = "SELECT \"Code\", price FROM parts";
    let wanted =
        format!("{all} WHERE {} ORDER BY 1", format!("{LOW} OR {ODD}").replace("code", "\"Code\""));
    let agree = || subscriber.wait_for(&format!("{all} ORDER BY 1"), &primary.sql(&wanted));
    agree();

    primary.sql(
        "ALTER TABLE parts DROP secret;
         UPDATE parts SET \"Code\" = \"Code\" + 1000 WHERE id IN (12, 20, 77);
         UPDATE parts SET \"Code\" = 20 WHERE id = 99;
         UPDATE parts SET id = -id, price = NULL WHERE id % 3 = 0;
         DELETE FROM parts WHERE id IN (10, 50);
         INSERT INTO parts VALUES (200, 577, 'NaN'), (201, 578, 0)",
    );
    agree();

    primary.sql("INSERT INTO notes VALUES (1, 'late'); ALTER PUBLICATION low ADD TABLE notes");
    standby.catch_up_with(&primary);
    subscriber.sql(CREATE_NOTES);
    subscriber.sql("ALTER SUBSCRIPTION feed REFRESH PUBLICATION");
    wait_until_copied(&subscriber);
    primary.insert(2, "later");
    subscriber.wait_for(NOTES, &primary.sql(NOTES));
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn a_table_that_is_copied_while_its_rows_are_being_streamed_gets_them() {
    let (primary, subscriber) = (Node::primary(), PostgreSql::start());
    primary.sql("CREATE TABLE first (id int); CREATE PUBLICATION p FOR TABLE first");
    subscriber.sql("CREATE TABLE first (id int)");
    subscribe(&subscriber, &primary.port.conninfo(), "p", "streaming = parallel");
    subscriber.sql(CREATE_NOTES);
    primary.sql("ALTER PUBLICATION p ADD TABLE notes");

    // The subscriber passes over the rows of notes. It has done so once it has locked the other table.
    let mut writer = primary.connect();
    writer
        .sql("BEGIN; INSERT INTO notes SELECT n, repeat('x', 50000) FROM generate_series(1, 50) n");
    writer.sql("INSERT INTO first SELECT generate_series(1, 10)");
    writer.sql("SELECT pg_logical_emit_message(true, 'padding', repeat('x', 1100000))");
    subscriber.wait_for("SELECT count(*) FROM pg_locks WHERE relation = 'first'::regclass", "1");
    subscriber.sql("ALTER SUBSCRIPTION feed REFRESH PUBLICATION");
    wait_until_copied(&subscriber);
    writer.sql("COMMIT");

    subscriber.wait_for("SELECT count(*) FROM first", "10");
    assert_eq!(subscriber.sql(NOTES), primary.sql(NOTES));
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn psql_describes_publications_as_it_does_postgresqls() {
    let (primary, oracle) = (Node::primary(), PostgreSql::start());
    oracle.sql(CREATE_NOTES);
    let [ours, theirs] = [&primary.port, &oracle.port].map(|port| {
        let script = "CREATE TABLE tags (id int NOT NULL UNIQUE);
            ALTER TABLE tags REPLICA IDENTITY USING INDEX tags_id_key;
            CREATE PUBLICATION few FOR TABLE notes (body, id) WHERE (id > 1) WITH (publish = insert);
            CREATE PUBLICATION many FOR TABLES IN SCHEMA public, TABLE tags";
        let commands = [script, r"\dRp", r"\dRp+", r"\d notes", r"\d tags"];
        let arguments: Vec<_> = commands.into_iter().flat_map(|each| ["-c", each]).collect();
        Process::spawn(stock("psql", port, &["-X"]).args(arguments)).succeeds()
    });
    assert_eq!(ours, theirs);
    assert_contains(&ours, "\"few\" (id, body) WHERE (id > 1)");
}
