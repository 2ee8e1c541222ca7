//! One node of a local cluster: what its directory says, and its process.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Instant;

use procfs_core::FromRead;
use procfs_core::process::{ProcState, Stat};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use wakeline_pgclient::Connection;
use wakeline_timeline::{History, history_file_name};
use wakeline_types::{IoContext, Lsn, Result, TimelineId, disk};

use crate::children::{self, POLL_INTERVAL, WAIT_TIMEOUT};
use crate::failure::{Failure, Outcome};

#[derive(PartialEq)]
pub struct Node {
    pub name: String,
    pub port: u16,
    /// The port at which the other nodes reach this one. In a group it is the proxy's.
    pub peer_port: u16,
    pub directory: PathBuf,
}

impl Node {
    pub fn url(&self) -> String {
        format!("postgresql://postgres@localhost:{}/postgres", self.port)
    }

    pub fn connect(&self) -> Result<Connection> {
        children::connect_to(&self.directory, self.port)
    }

    /// A node that has yet to get its base backup counts as a standby too.
    pub fn is_standby(&self) -> bool {
        self.directory.join("standby.signal").exists() || !self.is_initialised()
    }

    pub fn is_initialised(&self) -> bool {
        self.directory.join(wakeline_engine::control::FILE).exists()
    }

    /// The nodes that have this file can reach each other, and none of the rest.
    fn partition_marker(&self) -> PathBuf {
        self.directory.with_extension("partitioned")
    }

    pub fn is_partitioned(&self) -> bool {
        self.partition_marker().exists()
    }

    pub fn set_partitioned(&self, is_partitioned: bool) -> Result<()> {
        let marker = self.partition_marker();
        match (self.is_partitioned(), is_partitioned) {
            (false, true) => fs::write(&marker, "").on("create file", &marker),
            (true, false) => fs::remove_file(&marker).on("remove", &marker),
            _ => Ok(()),
        }
    }

    pub fn timeline(&self) -> TimelineId {
        let names = disk::list_directory(&self.directory.join(wakeline_wal::DIRECTORY));
        let timelines = names.iter().flatten().filter_map(|name| History::timeline_of_file(name));
        timelines.max().unwrap_or(TimelineId::FIRST)
    }

    /// The position at which the node's timeline begins.
    pub fn fork(&self) -> Result<Lsn> {
        let timeline = self.timeline();
        let path = self.directory.join(wakeline_wal::DIRECTORY).join(history_file_name(timeline));
        let history = History::parse(timeline, &fs::read_to_string(&path).on("read file", &path)?)?;
        Ok(history.forks().last().map_or(Lsn::ZERO, |fork| fork.position))
    }

    pub fn is_running(&self) -> bool {
        self.pid().is_some_and(|pid| self.is_held_by(pid))
    }

    pub fn is_paused(&self) -> bool {
        let stat = self.process_directory().and_then(|it| Stat::from_file(it.join("stat")).ok());
        self.is_running() && stat.is_some_and(|it| matches!(it.state(), Ok(ProcState::Stopped)))
    }

    /// Whether the server has the socket with this inode number open.
    pub fn has_socket(&self, inode: u64) -> bool {
        let socket = PathBuf::from(format!("socket:[{inode}]"));
        let files = self.process_directory().and_then(|it| it.join("fd").read_dir().ok());
        let mut files = files.into_iter().flatten().flatten();
        files.any(|file| file.path().read_link().is_ok_and(|target| target == socket))
    }

    fn process_directory(&self) -> Option<PathBuf> {
        Some(format!("/proc/{}", self.pid()?.as_raw_nonzero()).into())
    }

    /// Sends the server a signal. Returns whether it was running.
    pub fn signal(&self, signal: Signal) -> Outcome<bool> {
        let failed = |cause| Failure::system(&format!("signal {self}"), cause);
        let Some(process) = self.process().map_err(failed)? else { return Ok(false) };
        pidfd_send_signal(&process, signal).map_err(failed)?;
        Ok(true)
    }

    /// Kills the server, and waits until it has gone. Returns whether it was running.
    pub fn kill(&self) -> Outcome<bool> {
        let failed = |cause| Failure::system(&format!("kill {self}"), cause);
        let Some(process) = self.process().map_err(failed)? else { return Ok(false) };
        match pidfd_send_signal(&process, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(cause) => return Err(failed(cause)),
        }
        let limit = Timespec { tv_sec: WAIT_TIMEOUT.as_secs() as _, tv_nsec: 0 };
        match retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit))) {
            Ok(0) => Err(failed(Errno::TIMEDOUT)),
            outcome => outcome.map(|_| true).map_err(failed),
        }
    }

    /// Kills the server, and returns a lock that keeps any other out of its directory. This may take
    /// several tries, because a server that is starting locks the directory before it has a pid file.
    pub fn evict(&self) -> Outcome<File> {
        let lock = File::open(&self.directory).on("open directory", &self.directory)?;
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            self.kill()?;
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(POLL_INTERVAL),
                Err(cause) => return Err(Failure::system(&format!("take over {self}"), cause)),
            }
        }
    }

    /// Opens a pidfd for the running server. A killed server leaves its pid file, and another process
    /// may since have got that pid. A pidfd always means the same process, so it is opened first, and
    /// that process is checked afterwards.
    fn process(&self) -> rustix::io::Result<Option<OwnedFd>> {
        let Some(pid) = self.pid() else { return Ok(None) };
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(process) => Ok(self.is_held_by(pid).then_some(process)),
            // The last two errors mean that the pid now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    fn pid(&self) -> Option<Pid> {
        let text = fs::read_to_string(self.directory.join("postmaster.pid")).ok()?;
        Pid::from_raw(text.lines().next()?.parse().ok().filter(|number| *number > 0)?)
    }

    /// Whether that process has the exclusive lock on the directory, as its server does. This reads
    /// `fdinfo`, because `/proc/locks` names a device that `stat` does not match on every file system.
    fn is_held_by(&self, pid: Pid) -> bool {
        let identity = |path: &PathBuf| path.metadata().map(|it| (it.dev(), it.ino())).ok();
        let process = PathBuf::from(format!("/proc/{}", pid.as_raw_nonzero()));
        let (Some(ours), Ok(files)) = (identity(&self.directory), process.join("fd").read_dir())
        else {
            return false;
        };
        let mut open = files.flatten().filter(|file| identity(&file.path()) == Some(ours));
        open.any(|file| {
            let state = fs::read_to_string(process.join("fdinfo").join(file.file_name()));
            let is_lock = |line: &str| line.starts_with("lock:") && line.contains(" WRITE ");
            state.is_ok_and(|state| state.lines().any(is_lock))
        })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
