//! A subscriber of either kind, whose publisher is always PostgreSQL.

use std::time::Instant;

use crate::Figure;
use crate::rig::client::Client;
use crate::rig::{Kind, ROWS_TABLE, Rig, insert_rows};
use crate::standby::{CHECKSUM, INSERTS, UPDATED, UPDATES, insert_and_update};

const COPIED: [&str; 4] = ["a", "b", "c", "d"];
const ROWS_IN_EACH: u64 = 500_000;

pub fn copy_and_apply(rig: &Rig) -> Vec<Figure> {
    let source = Rig::new(Kind::PostgreSql);
    let (publisher, subscriber) = (source.primary(), rig.primary());
    for table in COPIED.into_iter().chain(["t"]) {
        let create = format!("CREATE TABLE {table} {ROWS_TABLE}");
        publisher.sql(&create);
        subscriber.sql(&create);
    }
    for table in COPIED {
        publisher.sql(&insert_rows(table, 0, ROWS_IN_EACH));
    }
    for statement in ["CREATE PUBLICATION p FOR ALL TABLES", "VACUUM", "CHECKPOINT"] {
        publisher.sql(statement);
    }

    let begun = Instant::now();
    subscriber
        .sql(&format!("CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p", publisher.conninfo()));
    subscriber.wait_for("SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
    let copy =
        Figure::rate("A subscriber's first copy", "rows/s", 4 * ROWS_IN_EACH, begun.elapsed());
    for table in COPIED {
        assert_eq!(
            subscriber.sql(&format!("SELECT count(*) FROM {table}")),
            ROWS_IN_EACH.to_string()
        );
    }
    subscriber.wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");

    subscriber.sql("ALTER SUBSCRIPTION s DISABLE");
    publisher.wait_for("SELECT count(*) = 0 FROM pg_stat_replication");
    publisher.sql("SELECT pg_create_logical_replication_slot('drained', 'pgoutput')");
    insert_and_update(&publisher);
    publisher.sql("CHECKPOINT");
    subscriber.sql("CHECKPOINT");
    let begun = Instant::now();
    subscriber.sql("ALTER SUBSCRIPTION s ENABLE");
    subscriber.wait_for(UPDATED);
    let apply = Figure::rate(
        "A subscriber applying a backlog",
        "rows/s",
        INSERTS + UPDATES,
        begun.elapsed(),
    );
    assert_eq!(subscriber.sql(CHECKSUM), publisher.sql(CHECKSUM));

    let begun = Instant::now();
    Client::consumer(publisher.port, "drained").await_messages(b'U', UPDATES);
    let name = "Its publisher sending that to a reader that only drains";
    vec![
        copy.with_target(1.5),
        apply.with_target(1.5),
        Figure::rate(name, "rows/s", INSERTS + UPDATES, begun.elapsed()),
    ]
}
