//! A Wakeline server under test.

use std::fmt;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{CREATE_NOTES, Connection, Consumer, Lsn, Process, Signal, eventually, wakeline};

/// A loopback port that stays ours even while no server listens on it.
pub struct Port {
    pub number: u16,
    /// Every test asks for the UDP port of the same number first, so holding it is a lock.
    _claim: UdpSocket,
}

impl Port {
    pub fn claim() -> Port {
        // Below the range from which systems take the ports of outgoing connections.
        let mut candidates = std::iter::repeat_with(|| fastrand::u16(20_000..32_000)).take(1000);
        let claim = |number| {
            let _claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Port { number, _claim })
        };
        candidates.find_map(claim).expect("a free port")
    }

    pub fn conninfo(&self) -> String {
        format!("host=localhost port={self} user=postgres dbname=postgres")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

/// The fields drop in this order: the process before its port and its files.
pub struct Node {
    process: Option<Process>,
    pub port: Port,
    pub directory: PathBuf,
    pub scratch: TempDir,
}

impl Node {
    /// A port and the name of a directory, with nothing in them yet.
    pub fn vacant() -> Node {
        let scratch = tempfile::Builder::new().prefix("wakeline-test-").tempdir().unwrap();
        Node { process: None, port: Port::claim(), directory: scratch.path().join("data"), scratch }
    }

    /// Initialised, with 1 MB segments so that little work crosses many of them.
    pub fn initialised() -> Node {
        let node = Node::vacant();
        Process::spawn(wakeline(&["init", "--wal-segsize", "1", "-D"]).arg(&node.directory))
            .succeeds();
        node
    }

    /// A running primary with the table `notes`.
    pub fn primary() -> Node {
        let mut node = Node::initialised();
        node.start();
        node.sql(CREATE_NOTES);
        node
    }

    /// A new standby of this node, which is streaming by the time that this returns.
    pub fn standby(&self) -> Node {
        let mut standby = Node::vacant();
        standby.start_with(&["--follow", &self.port.conninfo()]);
        standby.wait_for("SELECT status FROM pg_stat_wal_receiver", "streaming");
        standby
    }

    pub fn start_command(&self, flags: &[&str]) -> Command {
        let mut command = wakeline(&["start", "-p", &self.port.to_string(), "-D"]);
        command.arg(&self.directory).args(flags);
        command
    }

    pub fn check_command(&self) -> Command {
        let mut command = wakeline(&["check", "-D"]);
        command.arg(&self.directory);
        command
    }

    /// Starts the server without waiting for it.
    pub fn launch(&mut self, flags: &[&str]) {
        self.process = Some(Process::spawn(&mut self.start_command(flags)));
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.start_with(&[]);
    }

    #[track_caller]
    pub fn start_with(&mut self, flags: &[&str]) {
        self.start_as(&mut self.start_command(flags));
    }

    #[track_caller]
    pub fn start_as(&mut self, command: &mut Command) {
        self.process = Some(Process::spawn(command));
        eventually("the server to accept connections", || {
            assert!(self.process().is_running(), "the server ended");
            Connection::open(&self.port, &[])
        });
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.process().signal(Signal::TERM);
        self.process.take().unwrap().succeeds();
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the server has been started")
    }

    #[track_caller]
    pub fn connect(&self) -> Connection {
        self.connect_with(&[])
    }

    #[track_caller]
    pub fn connect_with(&self, parameters: &[(&str, &str)]) -> Connection {
        Connection::open(&self.port, parameters).unwrap()
    }

    /// Runs SQL on a connection of its own; see [`Connection::sql`].
    #[track_caller]
    pub fn sql(&self, query: &str) -> String {
        self.connect().sql(query)
    }

    /// The SQLSTATE with which `query` fails.
    #[track_caller]
    pub fn sqlstate(&self, query: &str) -> String {
        self.connect().sqlstate(query)
    }

    #[track_caller]
    pub fn wait_for(&self, query: &str, expected: &str) {
        let mut connection = self.connect();
        eventually(&format!("{expected:?} from {query}"), || match connection.sql(query) {
            answer if answer == expected => Ok(()),
            answer => Err(answer),
        });
    }

    /// Changes a setting for good, and waits until it applies. `value` is as `SHOW` gives it.
    #[track_caller]
    pub fn set(&self, name: &str, value: &str) {
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.sql("SELECT pg_reload_conf()");
        self.wait_for(&format!("SHOW {name}"), value);
    }

    #[track_caller]
    pub fn insert(&self, id: u32, body: &str) {
        self.sql(&format!("INSERT INTO notes VALUES ({id}, '{body}')"));
    }

    /// The ids in `notes`, separated by spaces.
    #[track_caller]
    pub fn ids(&self) -> String {
        self.sql("SELECT id FROM notes ORDER BY id").replace('\n', " ")
    }

    #[track_caller]
    /// The store's files, by their path from the data directory, with their sizes.
    pub fn store_files(&self) -> Vec<(String, u64)> {
        let entries = self.directory.join("base").read_dir().unwrap().map(Result::unwrap);
        // Compaction may remove a file after it has been listed.
        let sized =
            entries.filter_map(|file| Some((file.file_name(), file.metadata().ok()?.len())));
        sized.map(|(name, bytes)| (format!("base/{}", name.display()), bytes)).collect()
    }

    pub fn store_bytes(&self) -> u64 {
        self.store_files().iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn end_of_log(&self) -> Lsn {
        self.sql("SELECT pg_current_wal_flush_lsn()").parse().unwrap()
    }

    /// Writes at least this much log, none of it about `notes`.
    pub fn write_log(&self, bytes: u64) {
        let goal = self.end_of_log() + bytes;
        self.sql("CREATE TABLE IF NOT EXISTS ballast (filler text)");
        while self.end_of_log() < goal {
            self.sql("INSERT INTO ballast SELECT repeat('b', 8000) FROM generate_series(1, 32)");
        }
    }

    #[track_caller]
    pub fn catch_up_with(&self, primary: &Node) {
        let end = primary.end_of_log();
        self.wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
    }

    #[track_caller]
    pub fn create_slot(&self, name: &str) {
        self.sql(&format!("SELECT pg_create_logical_replication_slot('{name}', 'test_decoding')"));
    }

    /// Expressions over one row of `pg_replication_slots`.
    #[track_caller]
    pub fn slot(&self, name: &str, columns: &str) -> String {
        self.sql(&slot_query(name, columns))
    }

    #[track_caller]
    pub fn wait_for_slot(&self, name: &str, columns: &str, expected: &str) {
        self.wait_for(&slot_query(name, columns), expected);
    }

    /// The name of the physical slot that this standby uses on its upstream.
    pub fn upstream_slot(&self) -> String {
        self.sql("SHOW primary_slot_name")
    }

    /// The changes that a slot has yet to deliver, without BEGIN and COMMIT. It does not move.
    #[track_caller]
    pub fn pending_changes(&self, slot: &str) -> Vec<String> {
        self.wait_for_slot(slot, "active", "f");
        let lines = self
            .sql(&format!("SELECT data FROM pg_logical_slot_peek_changes('{slot}', NULL, NULL)"));
        lines.lines().filter(|line| line.starts_with("table ")).map(str::to_owned).collect()
    }

    #[track_caller]
    pub fn consume(&self, slot: &str) -> Consumer {
        Consumer::start(self.connect_with(&[("replication", "database")]), slot)
    }

    /// One of this program's client commands, aimed at this node.
    pub fn client(&self, command: &str, arguments: &[&str]) -> Command {
        let mut command = wakeline(&[command, "-d", &self.port.conninfo()]);
        command.args(arguments);
        command
    }
}

fn slot_query(name: &str, columns: &str) -> String {
    format!("SELECT {columns} FROM pg_replication_slots WHERE slot_name = '{name}'")
}
