//! A primary and its standby, of Wakeline or of PostgreSQL, in a temporary directory.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::client::Client;

/// The user and the group that PostgreSQL runs as under root, which it refuses to be.
const NOBODY: u32 = 65534;

pub struct Server {
    process: Child,
    pub port: u16,
    pub data: PathBuf,
}

impl Server {
    /// Both servers take `-D` and `-p`. Returns once it accepts a connection.
    fn start(command: &mut Command, data: PathBuf) -> Server {
        let port =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let log = data.with_extension("log");
        command.arg("-D").arg(&data).args(["-p", &port.to_string()]);
        let process = command.stderr(File::create(&log).unwrap()).spawn().expect("a server");
        let mut server = Server { process, port, data };
        wait_until("a server to start", || {
            let exit = server.process.try_wait().unwrap();
            assert!(exit.is_none(), "the server ended:\n{}", fs::read_to_string(&log).unwrap());
            Client::connect(port).is_ok()
        });
        server
    }

    fn conninfo(&self) -> String {
        format!("host=127.0.0.1 port={} user=postgres", self.port)
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.port).expect("a connection")
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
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

pub struct Cluster {
    pub standby: Server,
    pub primary: Server,
    _directory: TempDir,
}

impl Cluster {
    /// With no setting changed.
    pub fn wakeline() -> Cluster {
        let directory = TempDir::new().unwrap();
        let start = |name: &str, arguments: &[&str]| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
            Server::start(command.arg("start").args(arguments), directory.path().join(name))
        };
        let primary = start("primary", &[]);
        let standby = start("standby", &["--follow", &primary.conninfo()]);
        Cluster { standby, primary, _directory: directory }
    }

    /// With what decoding on a standby needs: `wal_level`, feedback and a physical slot.
    pub fn postgresql(programs: &Path) -> Cluster {
        let (directory, root) = (TempDir::new().unwrap(), geteuid().is_root());
        if root {
            std::os::unix::fs::chown(directory.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let command = |program: &str| {
            let mut command = Command::new(programs.join(program));
            command.current_dir(directory.path());
            if root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        let run = |program: &str, arguments: &[&str]| {
            let output = command(program).args(arguments).output().expect(program);
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        };
        let start = |name: &str| {
            let settings = [
                "--wal_level=logical",
                "--hot_standby_feedback=on",
                "--listen_addresses=127.0.0.1",
                "--unix_socket_directories=",
            ];
            Server::start(command("postgres").args(settings), directory.path().join(name))
        };
        run("initdb", &["-Dprimary", "-Upostgres", "--auth=trust", "--no-locale", "--no-sync"]);
        let primary = start("primary");
        let upstream = primary.conninfo();
        run("pg_basebackup", &["-Dstandby", "-d", &upstream, "-RC", "-Sstandby", "-cfast", "-N"]);
        Cluster { standby: start("standby"), primary, _directory: directory }
    }

    /// Waits until the standby has replayed all that the primary has flushed.
    pub fn catch_up(&self) {
        let end = self.primary.connect().query("SELECT pg_current_wal_flush_lsn()");
        let (mut standby, sql) =
            (self.standby.connect(), format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"));
        wait_until("the standby to catch up", || standby.query(&sql) == "t");
    }
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(600);
    while !condition() {
        assert!(Instant::now() < deadline, "waited ten minutes for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
