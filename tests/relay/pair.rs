//! A source and a relay in front of it. The source is the judge of all that the relay says.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::plugins::reader::Reader;
use crate::plugins::{peek, peek_text};
use crate::support::*;

/// Both servers have a `pgoutput` slot and a `test_decoding` one, which begin at the same point.
pub struct Pair<'a> {
    pub source: &'a PostgreSql,
    pub relay: Node,
    /// Each pair has a database of its own, so that many can share a source.
    pub database: String,
    pub publications: String,
}

impl<'a> Pair<'a> {
    pub fn start(source: &'a PostgreSql, setup: &str, publications: &str) -> Pair<'a> {
        let mut pair = Pair::prepare(source, setup, publications);
        pair.start_relay();
        pair.relay.process().wait_for_stderr(super::COPIED);
        for mut server in [pair.on_source(), pair.on_relay()] {
            for plugin in ["pgoutput", "test_decoding"] {
                server.sql(&format!(
                    "SELECT pg_create_logical_replication_slot('{}', '{plugin}')",
                    pair.slot(plugin)
                ));
            }
        }
        pair
    }

    pub fn prepare(source: &'a PostgreSql, setup: &str, publications: &str) -> Pair<'a> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let database = format!("shop{}", COUNT.fetch_add(1, Ordering::Relaxed));
        source.sql(&format!("CREATE DATABASE {database}"));
        let pair =
            Pair { source, relay: Node::vacant(), database, publications: publications.into() };
        pair.on_source().sql(setup);
        pair
    }

    pub fn flags(&self) -> [String; 4] {
        let conninfo = format!("{} dbname={}", self.source.port.conninfo(), self.database);
        ["--relay".into(), conninfo, "--publication".into(), self.publications.clone()]
    }

    pub fn start_relay(&mut self) {
        self.relay.start_with(&self.flags().each_ref().map(String::as_str));
    }

    pub fn slot(&self, plugin: &str) -> String {
        format!("{}_{plugin}", self.database)
    }

    pub fn on_source(&self) -> Connection {
        Connection::open(&self.source.port, &[("database", &self.database)]).unwrap()
    }

    pub fn on_relay(&self) -> Connection {
        self.relay.connect_with(&[("database", &self.database)])
    }

    /// Runs each statement on the source, and returns once the relay has them.
    #[track_caller]
    pub fn write(&self, statements: &[&str]) -> &Self {
        let mut source = self.on_source();
        statements.iter().for_each(|statement| drop(source.sql(statement)));
        let end = source.sql("SELECT pg_logical_emit_message(true, 'mark', '')");
        let taken = format!(
            "SELECT confirmed_flush_lsn > '{end}' FROM pg_replication_slots \
             WHERE slot_name LIKE 'wakeline_relay%' AND database = '{}'",
            self.database
        );
        self.source.wait_for(&taken, "t");
        self
    }

    /// The changes in the `pgoutput` slot, each with its table's description.
    pub fn changes(&self, mut server: Connection, options: &str) -> Vec<String> {
        let options = format!("proto_version 1 messages true {options}");
        let mut lines =
            Reader::verbose().lines(&peek(&mut server, &self.slot("pgoutput"), &options));
        lines.retain(|line| !line.starts_with("relation ") && !line.starts_with("type "));
        lines
    }

    #[track_caller]
    pub fn assert_same_changes(&self, options: &str) -> &Self {
        let [wanted, got] = [self.on_source(), self.on_relay()].map(|it| self.changes(it, options));
        // The relay fills in a large value that the source left out, if it has it.
        let fits = |wanted: &String, got: &String| {
            let (wanted, got) = (wanted.split([',', '(', ')']), got.split([',', '(', ')']));
            wanted.clone().count() == got.clone().count()
                && wanted.zip(got).all(|(a, b)| a == b || a == "unchanged" && b.len() > 2000)
        };
        let same = wanted.iter().zip(&got).take_while(|(wanted, got)| fits(wanted, got)).count();
        assert_eq!(got.get(same), wanted.get(same), "change {same} of {}", self.database);
        assert!(same > 0, "nothing was compared");
        self
    }

    /// The changes that `test_decoding` prints.
    pub fn lines(&self, mut server: Connection) -> Vec<String> {
        let mut lines = peek_text(&mut server, &self.slot("test_decoding"), "");
        lines.retain(|line| line.starts_with("table "));
        lines
    }

    /// Copies the published tables as a new subscriber would, from both servers.
    #[track_caller]
    pub fn assert_same_first_copy(&self) {
        let mut relay =
            self.relay.connect_with(&[("database", &self.database), ("replication", "database")]);
        relay.sql("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ");
        relay.sql(&format!(
            "CREATE_REPLICATION_SLOT copy_{} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')",
            fastrand::u32(..)
        ));
        let [wanted, got] =
            [self.on_source(), relay].map(|mut server| self.first_copy(&mut server));
        assert_eq!(got, wanted, "the first copy of {}", self.database);
    }

    #[track_caller]
    fn first_copy(&self, server: &mut Connection) -> Vec<String> {
        // PostgreSQL 15 and 16 list generated columns, which they do not send.
        let listed = server.sql(&format!(
            "SELECT t.tablename, string_agg(a.attname, ',' ORDER BY a.attnum), \
               string_agg(format_type(a.atttypid, a.atttypmod) || a.attnotnull, ',' ORDER BY a.attnum), \
               coalesce(t.rowfilter, 'true') \
             FROM pg_publication_tables t JOIN pg_class c ON c.relname = t.tablename \
               JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = ANY (t.attnames) AND a.attgenerated = '' \
             WHERE t.pubname = ANY ('{{{}}}') GROUP BY t.pubname, t.tablename, t.rowfilter",
            self.publications
        ));
        let mut lines = Vec::new();
        for table in listed.lines() {
            let [name, columns, types, filter] = table.split('|').collect::<Vec<_>>()[..] else {
                panic!("{table}")
            };
            let rows = server.sql(&format!("SELECT {columns} FROM {name} WHERE {filter}"));
            lines.push(format!("{name} ({columns}) ({types})"));
            lines.extend(rows.lines().map(|row| format!("{name}: {row}")));
        }
        lines.sort();
        lines
    }

    /// The sorted rows of a query on the relay, once that can answer it, and on the source.
    #[track_caller]
    pub fn assert_same_rows(&self, query: &str) {
        let sorted = |answer: Answer| {
            answer.text().lines().map(str::to_owned).collect::<std::collections::BTreeSet<_>>()
        };
        let got = eventually("a copy that can be read", || match self.on_relay().query(query) {
            Answer { error: Some(error), .. } if error.code == "55000" => Err(error),
            answer => Ok(answer),
        });
        assert!(got.error.is_none(), "{got:?}");
        assert_eq!(sorted(got), sorted(self.on_source().query(query)));
    }

    /// How often the relay has given up a copy since it last started.
    pub fn recopies(&mut self) -> usize {
        self.relay.process().stderr().matches("again, because").count()
    }
}

/// A source has room for only a few pairs' slots.
impl Drop for Pair<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        drop(std::mem::replace(&mut self.relay, Node::vacant()));
        let own = format!("FROM pg_replication_slots WHERE database = '{}'", self.database);
        self.source.wait_for(&format!("SELECT count(*) {own} AND active"), "0");
        self.source.sql(&format!("DROP DATABASE {} WITH (FORCE)", self.database));
    }
}
