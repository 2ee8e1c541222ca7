//! Runs servers and clients as child processes of this same program, for `demo` and `cluster`.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tokio::signal::unix::SignalKind;
use wakeline_pgclient::Connection;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, IoContext, SqlState, random_u64};

use crate::connect::connect;
use crate::failure::{Failure, Outcome};
use crate::signals;

/// How long a child has to reach the state that is waited for.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
/// The children cannot wake us when they are ready, so we look this often.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// These are below the ephemeral ports, so that no outgoing connection takes a stopped server's port.
const PORTS: Range<u16> = 10_000..20_000;
const LOG_LINES_QUOTED: usize = 20;

/// Starts children, whose data and logs are in one directory, and waits for them.
pub struct Launcher {
    directory: PathBuf,
    /// Whether the servers are to outlive this process.
    detached: bool,
    interrupted: Arc<AtomicBool>,
}

impl Launcher {
    /// Also catches signals. From now on they only end the waits, so that the caller can clean up.
    pub fn new(directory: &Path, detached: bool) -> Outcome<Launcher> {
        let interrupted = Arc::new(AtomicBool::new(false));
        let flag = interrupted.clone();
        signals::on_stop(&[SignalKind::hangup()], move || flag.store(true, Ordering::SeqCst))?;
        Ok(Launcher { directory: directory.to_owned(), detached, interrupted })
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.log"))
    }

    /// Starts a server in the subdirectory `name`, and does not wait for it to be ready.
    pub fn spawn_server(&self, name: &str, port: u16, flags: &[&str]) -> Outcome<Process> {
        let mut command = Command::new(program()?);
        command.args(["start", "-p", &port.to_string(), "-D"]).arg(self.directory.join(name));
        command.args(flags).stdout(Stdio::null());
        if self.detached {
            // Its own process group keeps a later Ctrl-C in this terminal from stopping it.
            command.process_group(0);
        }
        self.spawn(name, &mut command)
    }

    /// Waits until `server` answers. Another server that has its port does not count.
    pub fn connect(&self, server: &mut Process, port: u16) -> Outcome<Connection> {
        let directory = self.directory.join(&server.name);
        self.wait_for(server, || Ok(connect_to(&directory, port).ok()))
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Outcome<Process> {
        let log_path = self.log_path(name);
        let log = File::options().create(true).append(true).open(&log_path);
        command.stdin(Stdio::null()).stderr(log.on("create file", &log_path)?);
        // The user's own connection defaults must not redirect a child to another server.
        for (variable, _) in std::env::vars_os() {
            if variable.as_encoded_bytes().starts_with(b"PG") || variable == "NOTIFY_SOCKET" {
                command.env_remove(variable);
            }
        }
        let child = command.spawn().map_err(|cause| Failure::system("start a process", cause))?;
        Ok(Process { name: name.to_owned(), child, log_path, kill_on_drop: true })
    }

    /// Repeats `attempt` until it returns a value. Fails if `process` ends, or the time runs out.
    pub fn wait_for<T>(
        &self,
        process: &mut Process,
        mut attempt: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let found = self.poll(|| match (attempt()?, process.child.try_wait()) {
            (None, Ok(Some(status))) => {
                Err(process.failure(&format!("ended unexpectedly ({status})")))
            }
            (found, _) => Ok(found),
        });
        found?.ok_or_else(|| process.failure(&format!("did not answer in {WAIT_TIMEOUT:?}")))
    }

    /// Repeats `attempt` until it returns a value. Returns `None` if the time runs out.
    pub fn poll<T>(&self, mut attempt: impl FnMut() -> Outcome<Option<T>>) -> Outcome<Option<T>> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !self.is_interrupted() {
            match attempt()? {
                None if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
                found => return Ok(found),
            }
        }
        Err(Failure::Interrupted)
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::SeqCst)
    }
}

/// A child process. Dropping it kills the process, so that no early return leaves it running.
pub struct Process {
    name: String,
    pub child: Child,
    log_path: PathBuf,
    kill_on_drop: bool,
}

impl Process {
    pub fn leave_running(mut self) {
        self.kill_on_drop = false;
    }

    /// Makes an error that quotes the end of the child's log, since the file may soon be removed.
    pub fn failure(&self, what: &str) -> Failure {
        let log = fs::read_to_string(&self.log_path).unwrap_or_default();
        let lines = Vec::from_iter(log.lines());
        let last = lines[lines.len().saturating_sub(LOG_LINES_QUOTED)..].join("\n");
        let message = format!("the process \"{}\" {what}", self.name);
        Error::new(SqlState::INTERNAL_ERROR, message).detail(format!("Its log:\n{last}")).into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.kill_on_drop {
            // These calls fail only if the child has already ended.
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}

/// Connects to the server on `port`, provided that it is the one of `directory`.
pub fn connect_to(directory: &Path, port: u16) -> wakeline_types::Result<Connection> {
    let info = ConnInfo::parse(&format!("{} connect_timeout=2", conninfo(&[port])))?;
    let mut client = connect(&info)?;
    let theirs = client.value("SHOW data_directory")?;
    if directory.canonicalize().is_ok_and(|ours| ours.to_string_lossy() == theirs) {
        return Ok(client);
    }
    Err(Error::new(SqlState::UNABLE_TO_CONNECT, format!("another server has port {port}")))
}

/// Returns a connection string for the servers on these ports of this machine.
pub fn conninfo(ports: &[u16]) -> String {
    let hosts = vec!["localhost"; ports.len()].join(",");
    let ports = Vec::from_iter(ports.iter().map(u16::to_string)).join(",");
    format!("host={hosts} port={ports} user=postgres")
}

pub fn program() -> Outcome<PathBuf> {
    std::env::current_exe().map_err(|cause| Failure::system("find this program's file", cause))
}

pub fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

/// The first of `count` consecutive ports that are free.
pub fn free_ports(count: u16) -> Outcome<u16> {
    const TRIES: usize = 100;
    let room = u64::from(PORTS.end - PORTS.start - count);
    let mut firsts = (0..TRIES).map(|_| PORTS.start + (random_u64() % room) as u16);
    let found = firsts.find(|&first| (first..first + count).all(is_free));
    found.ok_or_else(|| Failure::system("find free ports", "all that were tried are taken"))
}
