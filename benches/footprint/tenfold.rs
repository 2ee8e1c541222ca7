//! The cost of one unit of work at some size, and at ten times that.

use std::time::Duration;

use crate::rig::client::Client;
use crate::rig::{Kind, ROWS_TABLE, Rig, Server, insert_rows, timed};

/// What was done, and the time for one of them.
type Costs = Vec<(&'static str, Duration)>;
type Dimension = (&'static str, u32, fn(&Server, u32) -> Costs);

const DIMENSIONS: &[Dimension] = &[
    ("rows", 500_000, rows),
    ("rows in one transaction", 300_000, transaction),
    ("tables", 1000, tables),
    ("slots", 100, slots),
    ("connections", 100, connections),
];

pub fn run() {
    // A socket for each of 1,000 clients, and the servers inherit the limit.
    let files = rustix::process::Resource::Nofile;
    let maximum = rustix::process::getrlimit(files).maximum;
    rustix::process::setrlimit(files, rustix::process::Rlimit { current: maximum, maximum })
        .unwrap();
    println!("| Size | Work | At that size | At ten times that |\n|---|---|---|---|");
    for (unit, size, measure) in DIMENSIONS {
        let [small, large] = [*size, 10 * size].map(|size| {
            let rig = Rig::new(Kind::Wakeline);
            let server = rig.primary();
            server
                .sql(&format!("CREATE TABLE t {ROWS_TABLE}; CREATE PUBLICATION p FOR ALL TABLES"));
            measure(&server, size)
        });
        for ((work, small), (_, large)) in small.into_iter().zip(large) {
            println!("| {size} {unit} | {work} | {small:.2?} | {large:.2?} |");
        }
    }
}

fn create_slot(client: &mut Client, number: u32) {
    client.query(&format!("SELECT pg_create_logical_replication_slot('s{number}', 'pgoutput')"));
}

fn decode(server: &Server, rows: u32) -> Duration {
    timed(|| Client::consumer(server.port, "s0").await_messages(b'I', rows.into())) / rows
}

fn rows(server: &Server, rows: u32) -> Costs {
    const READS: u32 = 20_000;
    let mut client = server.connect();
    create_slot(&mut client, 0);
    let load = timed(|| {
        let firsts = (0..rows.into()).step_by(1000);
        firsts.for_each(|first| drop(client.query(&insert_rows("t", first, 1000))));
        client.query("CHECKPOINT");
    });
    let scan = timed(|| assert_eq!(client.query("SELECT count(*) FROM t"), rows.to_string()));
    let read = timed(|| {
        for id in (0..READS).map(|_| fastrand::u32(..rows)) {
            assert_eq!(client.query(&format!("SELECT id FROM t WHERE id = {id}")), id.to_string());
        }
    });
    vec![
        ("Insert a row, and fold it", load / rows),
        ("Scan a row", scan / rows),
        ("Query one row by its key", read / READS),
        ("Decode a row", decode(server, rows)),
    ]
}

fn transaction(server: &Server, rows: u32) -> Costs {
    let mut client = server.connect();
    create_slot(&mut client, 0);
    let mut cost = |statement: &str| {
        client.query("CHECKPOINT");
        timed(|| drop(client.query(statement))) / rows
    };
    // The factor is a prime, so each id comes once.
    let scattered = format!(
        "CREATE TABLE u {ROWS_TABLE}; INSERT INTO u SELECT id * 1000003 % {rows}, n, body FROM t"
    );
    vec![
        ("Insert a row, in key order", cost(&insert_rows("t", 0, rows.into()))),
        ("Decode a row", decode(server, rows)),
        ("Insert a row, in scattered order", cost(&scattered)),
        ("Update a row", cost("UPDATE t SET n = n + 1")),
    ]
}

fn tables(server: &Server, tables: u32) -> Costs {
    let mut client = server.connect();
    create_slot(&mut client, 0);
    let mut each = |statement: fn(u32) -> String| {
        timed(|| (0..tables).for_each(|table| drop(client.query(&statement(table))))) / tables
    };
    vec![
        ("Create a table", each(|table| format!("CREATE TABLE t{table} {ROWS_TABLE}"))),
        ("Commit a row to one", each(|table| insert_rows(&format!("t{table}"), 0, 1))),
        ("Decode those two commits", decode(server, tables)),
        ("Drop a table", each(|table| format!("DROP TABLE t{table}"))),
    ]
}

fn slots(server: &Server, slots: u32) -> Costs {
    const COMMITS: u32 = 200;
    let mut client = server.connect();
    let create = timed(|| (0..slots).for_each(|slot| create_slot(&mut client, slot)));
    let mut commit = |id: u32| drop(client.query(&insert_rows("t", id.into(), 1)));
    let unread = timed(|| (0..COMMITS).for_each(&mut commit));
    let open = |slot| Client::consumer(server.port, &format!("s{slot}"));
    let mut consumers: Vec<_> = (0..slots).map(open).collect();
    consumers.iter_mut().for_each(|consumer| consumer.await_messages(b'C', COMMITS.into()));
    let deliver = timed(|| {
        for id in COMMITS..2 * COMMITS {
            commit(id);
            consumers.iter_mut().for_each(|consumer| consumer.await_messages(b'C', 1));
        }
    });
    vec![
        ("Create a slot", create / slots),
        ("Commit a row, with no consumer", unread / COMMITS),
        ("Deliver a commit to one of the consumers", deliver / COMMITS / slots),
    ]
}

fn connections(server: &Server, connections: u32) -> Costs {
    const STATEMENTS: u32 = 100_000;
    let mut clients = Vec::new();
    let connect = timed(|| clients.extend((0..connections).map(|_| server.connect())));
    let mut all_at_once = |statement: fn(u32) -> String| {
        let round = |first: u32| {
            for (id, client) in (first..).zip(&mut clients) {
                client.send(b'Q', format!("{}\0", statement(id)).as_bytes());
            }
            clients.iter_mut().for_each(|client| drop(client.answer().unwrap()));
        };
        timed(|| (0..STATEMENTS).step_by(connections as usize).for_each(round)) / STATEMENTS
    };
    let insert = all_at_once(|id| format!("INSERT INTO t VALUES ({id}, 0, 'x')"));
    let read = all_at_once(|id| format!("SELECT n FROM t WHERE id = {id}"));
    assert_eq!(clients[0].query("SELECT count(*) FROM t"), STATEMENTS.to_string());
    vec![
        ("Connect", connect / connections),
        ("Commit a row, with all of them busy", insert),
        ("Query one row, with all of them busy", read),
    ]
}
