//! Several nodes: naming standbys, cutting them off, and promoting them.

use std::fs;
use std::path::PathBuf;

use super::{Connection, Lsn, MB, Node};

impl Node {
    /// A streaming standby that this node knows as `name`.
    pub fn standby_named(&self, name: &str) -> Node {
        let mut standby = Node::vacant();
        standby.start_with(&["--follow", &self.port.conninfo()]);
        standby.attach_as(self, name);
        standby
    }

    /// Points this standby at `upstream`, and waits until it streams from there as `name`.
    #[track_caller]
    pub fn attach_as(&self, upstream: &Node, name: &str) {
        let conninfo = format!("{} application_name={name}", upstream.port.conninfo());
        self.set("primary_conninfo", &conninfo);
        upstream.wait_for_sender(name, "state", "streaming");
    }

    /// Cuts this standby off from its upstream, and returns where its log ends.
    #[track_caller]
    pub fn detach(&self) -> Lsn {
        self.set("primary_conninfo", "");
        self.wait_for("SELECT count(*) FROM pg_stat_wal_receiver", "0");
        self.wait_for("SELECT pg_last_wal_replay_lsn() = pg_last_wal_receive_lsn()", "t");
        self.sql("SELECT pg_last_wal_replay_lsn()").parse().unwrap()
    }

    /// Expressions over the row of `pg_stat_replication` that has this `application_name`.
    #[track_caller]
    pub fn wait_for_sender(&self, name: &str, columns: &str, expected: &str) {
        let query =
            format!("SELECT {columns} FROM pg_stat_replication WHERE application_name = '{name}'");
        self.wait_for(&query, expected);
    }

    /// Waits until exactly `count` backends show this `wait_event`.
    #[track_caller]
    pub fn wait_for_waiters(&self, event: &str, count: usize) {
        let query = format!("SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{event}'");
        self.wait_for(&query, &count.to_string());
    }

    /// Returns the position of the fork.
    #[track_caller]
    pub fn promote(&self) -> Lsn {
        assert_eq!(self.sql("SELECT pg_promote()"), "t");
        let history = fs::read_to_string(self.history_file(self.timeline())).unwrap();
        history.lines().last().unwrap().split('\t').nth(1).unwrap().parse().unwrap()
    }

    /// Kills `primary` once this standby has all of its log, and promotes this one.
    #[track_caller]
    pub fn take_over_from(&self, primary: &mut Node) -> Lsn {
        self.catch_up_with(primary);
        primary.kill();
        self.promote()
    }

    #[track_caller]
    pub fn replication(&self) -> Connection {
        self.connect_with(&[("replication", "database")])
    }

    #[track_caller]
    pub fn timeline(&self) -> u32 {
        self.replication().sql("IDENTIFY_SYSTEM").split('|').nth(1).unwrap().parse().unwrap()
    }

    pub fn history_file(&self, timeline: u32) -> PathBuf {
        self.directory.join(format!("pg_wal/{timeline:08X}.history"))
    }

    /// The file of `timeline` that holds `position`, which must be in the first 4 GB.
    pub fn segment_file(&self, timeline: u32, position: Lsn) -> PathBuf {
        self.directory.join(format!("pg_wal/{timeline:08X}{:016X}", position.0 / MB))
    }
}
