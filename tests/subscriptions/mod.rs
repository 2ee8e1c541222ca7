//! This server as a subscriber. Most stories are told twice: with Wakeline as the publisher, and
//! with PostgreSQL.

/// Makes two tests of each function that takes a [`Publisher`].
macro_rules! with_either_publisher {
    ($($story:ident),* $(,)?) => {$(
        mod $story {
            use crate::subscriptions::Publisher;

            #[test]
            fn from_wakeline() {
                super::$story(&Publisher::wakeline());
            }

            #[test]
            #[ignore = "needs PostgreSQL 18: use tests/run"]
            fn from_postgresql() {
                super::$story(&Publisher::postgresql());
            }
        }
    )*};
}

mod applying;
mod commands;
mod failover;
mod following;
mod postgresql;
mod schemas;
mod table_sync;
mod timelines;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::{self, JoinHandle};

use crate::support::{
    CREATE_NOTES, Connection, Node, Port, PostgreSql, Process, eventually, wait_until,
};

/// It has the table `notes`, and the publication `everything`.
enum Publisher {
    Wakeline(Node),
    PostgreSql(PostgreSql),
}

impl Publisher {
    fn wakeline() -> Publisher {
        Publisher::Wakeline(publishing_node())
    }

    fn postgresql() -> Publisher {
        let publisher = Publisher::PostgreSql(PostgreSql::start());
        publisher.sql(&format!("{CREATE_NOTES}; {PUBLISH}"));
        publisher
    }

    fn port(&self) -> &Port {
        match self {
            Publisher::Wakeline(node) => &node.port,
            Publisher::PostgreSql(server) => &server.port,
        }
    }

    fn server(&self) -> &PostgreSql {
        let Publisher::PostgreSql(server) = self else { panic!("the publisher is Wakeline") };
        server
    }

    /// The release of PostgreSQL that it is, or follows. `tests/publishers` tries the older ones.
    fn version(&self) -> u32 {
        self.sql("SHOW server_version_num").parse::<u32>().unwrap() / 10_000
    }

    fn connect(&self) -> Connection {
        Connection::open(self.port(), &[]).unwrap()
    }

    #[track_caller]
    fn sql(&self, query: &str) -> String {
        self.connect().sql(query)
    }

    #[track_caller]
    fn wait_for(&self, query: &str, expected: &str) {
        eventually(query, || Some(self.sql(query)).filter(|it| it != expected).map_or(Ok(()), Err));
    }

    /// A new node with `notes`, whose subscription `s` has every table ready.
    #[track_caller]
    fn subscriber(&self, options: &str) -> Node {
        let subscriber = Node::primary();
        subscribe(&subscriber, &self.port().conninfo(), options);
        wait_until_ready(&subscriber);
        subscriber
    }

    /// Has it stream a transaction from about 64 kB on. Wakeline does from its first chunk on.
    fn stream_early(&self) {
        let Publisher::PostgreSql(_) = self else { return };
        self.sql("ALTER SYSTEM SET logical_decoding_work_mem = '64kB'");
        self.sql("SELECT pg_reload_conf()");
        self.wait_for("SHOW logical_decoding_work_mem", "64kB");
    }
}

const PUBLISH: &str = "CREATE PUBLICATION everything FOR ALL TABLES";
const SLOTS: &str = "SELECT slot_name FROM pg_replication_slots WHERE slot_type = 'logical'";

fn publishing_node() -> Node {
    let node = Node::primary();
    node.sql(PUBLISH);
    node
}

#[track_caller]
fn subscribe(subscriber: &Node, conninfo: &str, options: &str) {
    let with = if options.is_empty() { String::new() } else { format!("WITH ({options})") };
    subscriber.sql(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{conninfo}' PUBLICATION everything {with}"
    ));
}

#[track_caller]
fn wait_until_ready(subscriber: &Node) {
    subscriber.wait_for("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'", "0");
}

/// The exit status of `wakeline status`, and its text with single spaces between the words.
fn status(subscriber: &Node) -> (Option<i32>, String) {
    let mut command = Process::spawn(&mut subscriber.client("status", &[]));
    (command.wait(), command.stdout().split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Waits until `wakeline status` warns of `problem`, and returns all that it says.
#[track_caller]
fn wait_for_warning(subscriber: &Node, problem: &str) -> String {
    eventually(problem, || match status(subscriber) {
        (Some(5), text) if text.contains(problem) => Ok(text),
        other => Err(other),
    })
}

#[track_caller]
fn wait_for_health(subscriber: &Node) {
    eventually("no warning", || match status(subscriber) {
        (Some(0), _) => Ok(()),
        other => Err(other),
    });
}

/// Waits until `query` gives on the subscriber what it gives on the publisher now.
#[track_caller]
fn agree(publisher: &Port, subscriber: &Node, query: &str) {
    subscriber.wait_for(query, &Connection::open(publisher, &[]).unwrap().sql(query));
}

fn fill_notes(first: u32, last: u32) -> String {
    format!("INSERT INTO notes SELECT g, repeat('n', 100) FROM generate_series({first}, {last}) g")
}

/// It has no key, so a transaction that is applied twice shows.
const CREATE_LEDGER: &str = "CREATE TABLE ledger (turn int)";
const NOTES_DIGEST: &str =
    "SELECT count(*), md5(string_agg(id || body, ',' ORDER BY id)) FROM notes";
const LEDGER_DIGEST: &str = "SELECT count(*), sum(turn) FROM ledger";

/// Transactions that insert, update and delete `notes`, and add to `ledger`.
struct Trading {
    turns: Arc<AtomicU32>,
    stopping: Arc<AtomicBool>,
    writer: Option<JoinHandle<()>>,
}

impl Trading {
    fn start(publisher: &Port) -> Trading {
        let (turns, stopping) = <(Arc<AtomicU32>, Arc<AtomicBool>)>::default();
        let mut connection = Connection::open(publisher, &[]).unwrap();
        let (count, stop) = (turns.clone(), stopping.clone());
        let writer = thread::spawn(move || {
            for turn in (1..).take_while(|_| !stop.load(Ordering::SeqCst)) {
                connection.sql(&format!(
                    "INSERT INTO notes VALUES (-{turn}, 'new'); INSERT INTO ledger VALUES ({turn});
                     UPDATE notes SET body = body || '+' WHERE id IN (1, {turn} * 7 + 1);
                     DELETE FROM notes WHERE id = {turn} * 7"
                ));
                count.store(turn, Ordering::SeqCst);
                // Leaves the machine to the subscriber.
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        Trading { turns, stopping, writer: Some(writer) }
    }

    #[track_caller]
    fn wait_for_turns(&self, more: u32) {
        let goal = self.turns.load(Ordering::SeqCst) + more;
        wait_until("more transactions", || self.turns.load(Ordering::SeqCst) >= goal);
    }

    /// Stops, and waits until the subscriber has each transaction just once.
    #[track_caller]
    fn audit(mut self, publisher: &Port, subscriber: &Node) {
        self.stopping.store(true, Ordering::SeqCst);
        self.writer.take().unwrap().join().unwrap();
        agree(publisher, subscriber, LEDGER_DIGEST);
        agree(publisher, subscriber, NOTES_DIGEST);
    }
}

impl Drop for Trading {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::SeqCst);
    }
}

const ROWS: u32 = 10_000;

/// A new subscriber whose copy of `notes` is stuck half way, until the connection is dropped.
#[track_caller]
fn stuck_in_mid_copy(publisher: &Port, subscriber: &Node, conninfo: &str) -> Connection {
    let mut source = Connection::open(publisher, &[]).unwrap();
    source.sql(&format!("{CREATE_LEDGER}; {}", fill_notes(1, ROWS)));
    subscriber.sql(CREATE_LEDGER);
    let mut obstacle = subscriber.connect();
    obstacle.sql(&format!("BEGIN; INSERT INTO notes VALUES ({}, 'in the way')", ROWS / 2));
    subscribe(subscriber, conninfo, "");
    subscriber.wait_for(
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND backend_type LIKE '%tablesync%'",
        "1",
    );
    obstacle
}
