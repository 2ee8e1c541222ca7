//! Servers of one kind or the other, in a temporary directory.

#![allow(dead_code, reason = "each benchmark uses a part")]

pub mod client;

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use self::client::Client;

/// The user and the group that PostgreSQL runs as under root, which it refuses to be.
const NOBODY: u32 = 65534;

const POSTGRESQL_SETTINGS: &[&str] = &[
    "--wal_level=logical",
    "--hot_standby_feedback=on",
    "--shared_buffers=1GB",
    "--max_wal_size=8GB",
    "--max_replication_slots=32",
    "--max_wal_senders=32",
    "--max_worker_processes=16",
    "--max_logical_replication_workers=8",
    // As many as Wakeline has, and no pause before one starts.
    "--max_sync_workers_per_subscription=4",
    "--wal_retrieve_retry_interval=10ms",
    "--listen_addresses=127.0.0.1",
    "--unix_socket_directories=",
];

pub const ROWS_TABLE: &str = "(id bigint PRIMARY KEY, n int, body text)";

/// Inserts rows of 100 bytes of text, with these ids.
pub fn insert_rows(table: &str, first: u64, count: u64) -> String {
    let last = first + count - 1;
    format!(
        "INSERT INTO {table} SELECT g, g % 1000, repeat('x', 100) FROM generate_series({first}, {last}) g"
    )
}

/// Those that the command line names, or all.
pub fn chosen<T: Copy>(all: &[(&str, T)]) -> Vec<T> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` also starts a benchmark, but without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Vec::new();
    }
    let named: Vec<_> =
        arguments.iter().filter(|it| !it.starts_with('-')).map(|it| &**it).collect();
    let names: Vec<_> = all.iter().map(|(name, _)| *name).collect();
    assert!(named.iter().all(|name| names.contains(name)), "the names are {names:?}");
    all.iter().filter(|(name, _)| named.is_empty() || named.contains(name)).map(|it| it.1).collect()
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let begun = Instant::now();
    work();
    begun.elapsed()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Wakeline,
    PostgreSql,
}

pub struct Rig {
    pub kind: Kind,
    /// Added to the environment of each server.
    pub environment: Vec<(&'static str, &'static str)>,
    directory: TempDir,
}

impl Rig {
    pub fn new(kind: Kind) -> Rig {
        let directory = TempDir::new().unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(directory.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Rig { kind, environment: Vec::new(), directory }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// One of PostgreSQL's programs.
    pub fn stock(&self, program: &str) -> Command {
        let programs = std::env::var_os("PG_BINDIR").and_then(|it| fs::canonicalize(it).ok());
        let programs = programs.expect("PG_BINDIR names the directory of PostgreSQL 18's programs");
        let mut command = Command::new(programs.join(program));
        command.current_dir(self.directory.path());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub fn primary(&self) -> Server {
        self.primary_with(&[])
    }

    pub fn primary_with(&self, arguments: &[&str]) -> Server {
        if self.kind == Kind::PostgreSql {
            run(self.stock("initdb").args([
                "-Dprimary",
                "-Upostgres",
                "-Atrust",
                "-EUTF8",
                "--no-locale",
            ]));
        }
        self.start("primary", arguments)
    }

    /// Makes and fills the tables of `pgbench`, and checkpoints them.
    pub fn load_pgbench(&self, server: &Server, scale: &str) {
        run(self.stock("pgbench").args(["-i", "-q", "-s", scale]).arg(server.conninfo()));
        server.sql("CHECKPOINT");
    }

    /// It has a slot, and the name `standby`.
    pub fn standby(&self, primary: &Server) -> Server {
        self.standby_named("standby", primary)
    }

    fn standby_named(&self, name: &str, primary: &Server) -> Server {
        let upstream = format!("{} application_name={name}", primary.conninfo());
        if self.kind == Kind::Wakeline {
            return self.start(name, &["--follow", &upstream]);
        }
        let arguments = ["-D", name, "-d", &upstream, "-RC", "-S", name, "-cfast"];
        run(self.stock("pg_basebackup").args(arguments));
        self.start(name, &[])
    }

    /// Three nodes, of which any two must have a commit. The first is the primary.
    pub fn group(&self) -> Vec<Server> {
        let primary = self.primary();
        let others = ["b", "c"].map(|name| match self.kind {
            Kind::Wakeline => {
                let setting = format!("cluster_name={name}");
                self.start(name, &["--join", &primary.conninfo(), "-c", &setting])
            }
            Kind::PostgreSql => self.standby_named(name, &primary),
        });
        if self.kind == Kind::Wakeline {
            primary.wait_for("SELECT count(*) = 3 FROM wakeline_members WHERE voter");
        } else {
            primary.sql("ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (b, c)'");
            primary.sql("SELECT pg_reload_conf()");
            primary.wait_for(
                "SELECT count(*) = 2 FROM pg_stat_replication WHERE sync_state = 'quorum'",
            );
        }
        [primary].into_iter().chain(others).collect()
    }

    /// Returns once it accepts a connection.
    pub fn start(&self, name: &str, arguments: &[&str]) -> Server {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        self.start_on(free.port(), name, arguments)
    }

    pub fn start_on(&self, port: u16, name: &str, arguments: &[&str]) -> Server {
        let (mut command, first) = match self.kind {
            Kind::Wakeline => (Command::new(env!("CARGO_BIN_EXE_wakeline")), &["start"][..]),
            Kind::PostgreSql => (self.stock("postgres"), POSTGRESQL_SETTINGS),
        };
        let log = self.path(name).with_extension("log");
        command
            .envs(self.environment.iter().copied())
            .args(first)
            .args(arguments)
            .arg("-D")
            .arg(self.path(name))
            .args(["-p", &port.to_string()]);
        let process = command.stderr(File::create(&log).unwrap()).spawn().expect("a server");
        let mut server = Server { process, port, data: self.path(name) };
        wait_until("a server to start", || {
            let exit = server.process.try_wait().unwrap();
            assert!(exit.is_none(), "the server ended:\n{}", fs::read_to_string(&log).unwrap());
            Client::open(port, &[]).is_ok()
        });
        server
    }
}

/// A primary and its standby. The fields are in the order in which they must end.
pub struct Cluster {
    pub standby: Server,
    pub primary: Server,
    _rig: Rig,
}

impl Cluster {
    pub fn new(kind: Kind) -> Cluster {
        let rig = Rig::new(kind);
        let primary = rig.primary();
        Cluster { standby: rig.standby(&primary), primary, _rig: rig }
    }
}

/// Returns its output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().expect("a program");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn conninfo(port: u16) -> String {
    format!("host=127.0.0.1 port={port} user=postgres dbname=postgres")
}

pub struct Server {
    process: Child,
    pub port: u16,
    pub data: PathBuf,
}

impl Server {
    pub fn conninfo(&self) -> String {
        conninfo(self.port)
    }

    pub fn connect(&self) -> Client {
        Client::open(self.port, &[]).expect("a connection")
    }

    pub fn sql(&self, query: &str) -> String {
        self.connect().query(query)
    }

    pub fn try_sql(&self, query: &str) -> std::io::Result<String> {
        Client::open(self.port, &[])?.try_query(query)
    }

    /// The name that it was started with.
    pub fn name(&self) -> String {
        self.data.file_name().unwrap().to_string_lossy().into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn wait_for(&self, query: &str) {
        let mut client = self.connect();
        wait_until(query, || client.query(query) == "t");
    }

    /// Waits until it has replayed all that `primary` has flushed.
    pub fn catch_up_with(&self, primary: &Server) {
        let end = primary.sql("SELECT pg_current_wal_flush_lsn()");
        self.wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"));
    }

    /// As `kill -9` does.
    pub fn kill(mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// A line of `/proc/PID/status`, such as `RssAnon`.
    pub fn megabytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        let kilobytes = value.expect("a running server").trim_end_matches("kB").trim();
        kilobytes.parse::<u64>().unwrap().div_ceil(1024)
    }

    /// What the files in one of its directories take on disk.
    pub fn megabytes_in(&self, directory: &str) -> u64 {
        let files = fs::read_dir(self.data.join(directory)).unwrap();
        let blocks = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.blocks()));
        (blocks.sum::<u64>() * 512) >> 20
    }

    /// What it and its children, living or not, have used.
    pub fn cpu_time(&self) -> Duration {
        let ticks = |pid: &str, fields: usize| -> u64 {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11);
            times.take(fields).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
        };
        let pid = self.process.id().to_string();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let all =
            ticks(&pid, 4) + children.split_whitespace().map(|child| ticks(child, 2)).sum::<u64>();
        // Linux reports hundredths of a second, whatever its own tick.
        Duration::from_millis(all * 10)
    }
}

impl Drop for Server {
    /// SIGINT is a prompt, clean shutdown to both servers.
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None))
            && kill_process(Pid::from_child(&self.process), Signal::INT).is_ok()
        {
            drop(self.process.wait());
        }
    }
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !condition() {
        assert!(begun.elapsed() < Duration::from_secs(600), "waited ten minutes for {what}");
        // Looks cost the server little, and add a hundredth at most to what is being timed.
        std::thread::sleep(Duration::from_micros(500).max(begun.elapsed() / 100));
    }
}
