//! PostgreSQL 18's own programs: its clients to try Wakeline with, and its server to compare with.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::process::isolated;
use super::{Connection, Port, Process, Signal, eventually};

/// The user and group `nobody`.
const NOBODY: u32 = 65_534;

fn programs() -> PathBuf {
    let hint = "set PG_BINDIR to the directory of PostgreSQL 18's programs, or use tests/run";
    std::env::var_os("PG_BINDIR").expect(hint).into()
}

/// One of PostgreSQL's client programs, which will connect to `port`.
pub fn stock(program: &str, port: &Port, arguments: &[&str]) -> Command {
    let mut command = isolated(programs().join(program));
    command.envs([("PGHOST", "localhost"), ("PGUSER", "postgres"), ("LC_ALL", "C")]);
    command.env("PGPORT", port.to_string()).args(arguments);
    command
}

/// A real PostgreSQL server.
pub struct PostgreSql {
    process: Process,
    pub port: Port,
    _scratch: TempDir,
}

impl PostgreSql {
    pub fn start() -> PostgreSql {
        let arguments = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N"];
        PostgreSql::start_from("initdb", &arguments)
    }

    pub fn standby(&self) -> PostgreSql {
        let source = self.port.conninfo();
        PostgreSql::start_from("pg_basebackup", &["-d", &source, "-R", "-N", "-c", "fast"])
    }

    /// The program `maker` fills the data directory.
    fn start_from(maker: &str, arguments: &[&str]) -> PostgreSql {
        let (scratch, port) = (tempfile::tempdir().unwrap(), Port::claim());
        // It refuses to run as root.
        let as_nobody = rustix::process::geteuid().is_root();
        if as_nobody {
            chown(scratch.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let program = |name: &str, arguments: &[&str]| {
            let mut command = isolated(programs().join(name));
            command.current_dir(scratch.path()).args(["-D", "data"]).args(arguments);
            if as_nobody {
                command.uid(NOBODY).gid(NOBODY);
            }
            Process::spawn(&mut command)
        };
        program(maker, arguments).succeeds();
        let port_flag = format!("--port={port}");
        let mut process = program(
            "postgres",
            &[
                &port_flag,
                "--unix_socket_directories=",
                "--wal_level=logical",
                "--max_prepared_transactions=10",
                "--timezone=UTC",
            ],
        );
        eventually("PostgreSQL to accept connections", || {
            assert!(process.is_running(), "PostgreSQL ended");
            Connection::open(&port, &[])
        });
        PostgreSql { process, port, _scratch: scratch }
    }

    #[track_caller]
    pub fn sql(&self, query: &str) -> String {
        Connection::open(&self.port, &[]).unwrap().sql(query)
    }

    #[track_caller]
    pub fn wait_for(&self, query: &str, expected: &str) {
        let mut connection = Connection::open(&self.port, &[]).unwrap();
        eventually(&format!("{query} to give {expected}"), || match connection.sql(query) {
            answer if answer == expected => Ok(()),
            other => Err(other),
        });
    }

    /// A fast shutdown, which waits for consumers to acknowledge all that they were sent.
    pub fn stop(mut self) {
        self.process.signal(Signal::INT);
        self.process.succeeds();
    }
}

impl Drop for PostgreSql {
    fn drop(&mut self) {
        // Unlike SIGKILL, this lets it end its children and free its shared memory.
        if self.process.is_running() {
            self.process.signal(Signal::QUIT);
            self.process.wait();
        }
    }
}
