//! Sixteen consumers of one PostgreSQL: through a relay, or each with a slot of its own.

use std::time::{Duration, Instant};

use crate::Figure;
use crate::decoding::{median_and_p99, publish};
use crate::rig::client::Client;
use crate::rig::{Kind, Rig, Server};
use crate::standby::{INSERTS, UPDATES, insert_and_update};

const CONSUMERS: usize = 16;
const TIMED_INSERTS: u64 = 5000;

pub fn sixteen_consumers(rig: &Rig) -> Vec<Figure> {
    let postgresql = Rig::new(Kind::PostgreSql);
    let source = postgresql.primary();
    publish(&source, if rig.kind == Kind::Wakeline { 0 } else { CONSUMERS });
    source.sql("SELECT pg_create_logical_replication_slot('drained', 'pgoutput')");
    let relay = (rig.kind == Kind::Wakeline).then(|| paused_relay(rig, &source));
    let served = relay.as_ref().unwrap_or(&source);
    insert_and_update(&source);
    source.sql("VACUUM ANALYZE");
    source.sql("CHECKPOINT");

    let (begun, cpu_before) = (Instant::now(), source.cpu_time());
    let mut consumers: Vec<_> =
        (0..CONSUMERS).map(|slot| Client::consumer(served.port, &format!("s{slot}"))).collect();
    relay.iter().for_each(|relay| drop(relay.sql("ALTER SUBSCRIPTION relay ENABLE")));
    std::thread::scope(|scope| {
        for consumer in &mut consumers {
            scope.spawn(|| {
                consumer.await_messages(b'U', UPDATES);
                consumer.await_messages(b'C', 1);
            });
        }
    });
    let (taken, cpu) = (begun.elapsed(), source.cpu_time() - cpu_before);
    let [_, p99] = latency(&source, INSERTS, &mut consumers);
    // PostgreSQL's sender sometimes sleeps for many seconds with a commit unsent. Consumers that were left
    // unread meanwhile would time out.
    drop(consumers);

    let begun = Instant::now();
    let mut direct = Client::consumer(source.port, "drained");
    direct.await_messages(b'U', UPDATES);
    direct.await_messages(b'C', 1);
    let drained = begun.elapsed();
    direct.await_messages(b'C', TIMED_INSERTS);
    let [_, alone] = latency(&source, INSERTS + TIMED_INSERTS, &mut [direct]);
    let rows = INSERTS + UPDATES;
    vec![
        Figure::rate(
            "A backlog to each of 16 consumers of PostgreSQL, by relay",
            "rows/s",
            rows,
            taken,
        ),
        Figure::rate("The same to one reader that only drains the source", "rows/s", rows, drained),
        Figure::cost("The source's CPU for those 16", "s", cpu.as_secs_f64()).with_target(10.0),
        Figure::cost("Insert to the last of those 16, p99", "ms", p99),
        Figure::cost("The same to one reader of the source, p99", "ms", alone),
    ]
}

/// A relay that has a slot for each consumer, and is not reading its source.
fn paused_relay(rig: &Rig, source: &Server) -> Server {
    let relay = rig.start("relay", &["--relay", &source.conninfo(), "--publication", "p"]);
    relay.wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
    for slot in 0..CONSUMERS {
        relay.sql(&format!("SELECT pg_create_logical_replication_slot('s{slot}', 'pgoutput')"));
    }
    relay.sql("ALTER SUBSCRIPTION relay DISABLE");
    relay
}

/// The median and the 99th percentile of the time from an insert until every consumer has its commit.
fn latency(source: &Server, first_id: u64, consumers: &mut [Client]) -> [f64; 2] {
    let mut writer = source.connect();
    let time = |id| -> Duration {
        let begun = Instant::now();
        writer.send(b'Q', format!("INSERT INTO t VALUES ({id}, 0, 'x')\0").as_bytes());
        consumers.iter_mut().for_each(|consumer| consumer.await_messages(b'C', 1));
        let taken = begun.elapsed();
        writer.answer().map(|_| taken).unwrap()
    };
    median_and_p99((first_id..first_id + TIMED_INSERTS).map(time))
}
