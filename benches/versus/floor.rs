//! A server that makes only the system calls of a commit, to show what the machine allows.
//!
//! It parses no SQL and stores no rows. One thread polls every connection and answers each statement.
//! Another writes and syncs the log of all the commits that are waiting, and then answers those. It sends
//! that log to its standbys before its own sync, so that the syncs overlap. A statement that locks a row is
//! answered only when the row's last holder has committed, as on any correct server.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::event::{PollFd, PollFlags, poll};

use crate::rig::Rig;

/// About what Wakeline logs for a single-row insert.
const COMMIT_BYTES: usize = 180;
const LOG_BYTES: u64 = 64 << 20;
const READY: &[u8] = b"Z\0\0\0\x05I";

pub struct Floor {
    pub port: u16,
}

/// A file that has its blocks, so that a sync changes no metadata. It is written in a circle.
struct Log {
    file: File,
    end: u64,
}

impl Log {
    fn create(rig: &Rig, name: &str) -> Log {
        let mut file = File::create(rig.path(name)).unwrap();
        let zeros = [0; 4096];
        (0..LOG_BYTES).step_by(zeros.len()).for_each(|_| file.write_all(&zeros).unwrap());
        file.sync_all().unwrap();
        Log { file, end: 0 }
    }

    fn append_and_sync(&mut self, bytes: &[u8]) {
        if self.end + bytes.len() as u64 > LOG_BYTES {
            self.end = 0;
        }
        self.file.write_all_at(bytes, self.end).and_then(|()| self.file.sync_data()).unwrap();
        self.end += bytes.len() as u64;
    }
}

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Accepts a connection, and answers its start-up packet.
fn admit(listener: &TcpListener) -> TcpStream {
    let (mut socket, _) = listener.accept().unwrap();
    socket.set_nodelay(true).unwrap();
    // A request for encryption is eight bytes long.
    while socket.read(&mut [0; 1000]).unwrap() == 8 {
        socket.write_all(b"N").unwrap();
    }
    let greeting = [b"R\0\0\0\x08\0\0\0\0S\0\0\0\x18server_version\x0018.0\0", READY].concat();
    socket.write_all(&greeting).unwrap();
    socket
}

/// Waits for input, and returns which sockets have some.
fn await_input<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Vec<bool> {
    let mut polled: Vec<_> =
        sockets.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)).collect();
    poll(&mut polled, None).unwrap();
    polled.iter().map(|it| !it.revents().is_empty()).collect()
}

/// The transaction that each client of `pgbench` repeats.
#[derive(Clone, Copy)]
pub struct Script {
    pub statements: usize,
    /// For each statement that locks a random row of a small table: its place, counted from 1, and how many
    /// rows that table has.
    pub locks: &'static [(usize, usize)],
}

/// The place of the statement that locks it, and its number.
type Row = (usize, usize);

struct Connection {
    socket: Arc<TcpStream>,
    statements: usize,
    locked: Vec<Row>,
}

/// An answer that waits for a sync or a lock.
struct Reply(Arc<TcpStream>, Vec<u8>);

impl Reply {
    fn send(self) {
        (&*self.0).write_all(&self.1).unwrap();
    }
}

type Commit = (Reply, Vec<Row>);

/// Each row that is locked, with the replies that wait for it.
#[derive(Default)]
struct Locks(Mutex<HashMap<Row, VecDeque<Reply>>>);

impl Locks {
    /// Sends `reply` once its client has the lock on `row`.
    fn acquire(&self, row: Row, reply: Reply) {
        let mut locks = self.0.lock().unwrap();
        if let Some(waiting) = locks.get_mut(&row) {
            return waiting.push_back(reply);
        }
        locks.insert(row, VecDeque::new());
        drop(locks);
        reply.send();
    }

    fn release(&self, row: Row) {
        let mut locks = self.0.lock().unwrap();
        let Some(next) = locks.get_mut(&row).and_then(VecDeque::pop_front) else {
            return drop(locks.remove(&row));
        };
        drop(locks);
        next.send();
    }
}

impl Floor {
    /// Serves `clients` prepared clients of `pgbench`. A commit also waits for any one of the `standbys`. The
    /// threads end with the last client.
    pub fn for_pgbench(rig: &Rig, clients: usize, script: Script, standbys: usize) -> Floor {
        let (listener, port) = listen();
        let (commits, waiting) = mpsc::channel();
        let standbys =
            (0..standbys).map(|it| Standby::start(Log::create(rig, &format!("floor{it}"))));
        let (log, standbys) = (Log::create(rig, "floor"), standbys.collect());
        let locks = Arc::<Locks>::default();
        let flushers_locks = locks.clone();
        thread::spawn(move || flush_commits(log, standbys, &waiting, &flushers_locks));
        thread::spawn(move || {
            // Before its clients, `pgbench` makes one connection of its own.
            let _first = admit(&listener);
            let connect = |_| Connection {
                socket: admit(&listener).into(),
                statements: 0,
                locked: Vec::new(),
            };
            answer_statements((0..clients).map(connect).collect(), script, &commits, &locks);
        });
        Floor { port }
    }

    /// Serves a writer, and then a consumer that is sent a commit for each of the writer's queries.
    pub fn for_consumer(rig: &Rig) -> Floor {
        let (listener, port) = listen();
        let mut log = Log::create(rig, "floor");
        thread::spawn(move || {
            let (mut writer, mut consumer) = (admit(&listener), admit(&listener));
            let mut input = [0; 1000];
            assert!(consumer.read(&mut input).unwrap() > 0);
            consumer.write_all(b"W\0\0\0\x07\0\0\0").unwrap();
            let commit = [&b"d\0\0\0\x1ew"[..], &[0; 24], b"C"].concat();
            while writer.read(&mut input).unwrap() > 0 {
                log.append_and_sync(&[1; COMMIT_BYTES]);
                consumer.write_all(&commit).and_then(|()| writer.write_all(READY)).unwrap();
            }
        });
        Floor { port }
    }

    /// What this process has used, which is nearly all the server's while `pgbench` runs.
    pub fn cpu_time() -> Duration {
        let Stat { utime, stime, .. } = Stat::from_file("/proc/self/stat").unwrap();
        // Linux reports hundredths of a second, whatever its own tick.
        Duration::from_millis((utime + stime) * 10)
    }
}

fn answer_statements(
    mut clients: Vec<Connection>,
    script: Script,
    commits: &mpsc::Sender<Commit>,
    locks: &Locks,
) {
    let mut input = [0; 4096];
    while !clients.is_empty() {
        let mut ready = await_input(clients.iter().map(|it| it.socket.as_fd())).into_iter();
        clients.retain_mut(|client| {
            if ready.next() == Some(false) {
                return true;
            }
            // `pgbench` sends each round trip in one write, so the messages are whole.
            let length = (&*client.socket).read(&mut input).unwrap();
            let (mut messages, mut answer, mut place) = (&input[..length], Vec::new(), None);
            while let [kind, a, b, c, d, ..] = *messages {
                messages = &messages[1 + u32::from_be_bytes([a, b, c, d]) as usize..];
                answer.extend_from_slice(match kind {
                    b'P' => b"1\0\0\0\x04",
                    b'B' => b"2\0\0\0\x04",
                    b'D' => b"n\0\0\0\x04",
                    b'E' => b"C\0\0\0\x0fINSERT 0 1\0",
                    b'S' => READY,
                    _ => return false,
                });
                if kind == b'E' {
                    place = Some(client.statements % script.statements + 1);
                    client.statements += 1;
                }
            }
            let reply = Reply(client.socket.clone(), answer);
            if place == Some(script.statements) {
                commits.send((reply, std::mem::take(&mut client.locked))).unwrap();
            } else if let Some(&(place, rows)) = script.locks.iter().find(|it| Some(it.0) == place)
            {
                locks.acquire(*client.locked.push_mut((place, fastrand::usize(..rows))), reply);
            } else {
                reply.send();
            }
            length > 0
        });
    }
}

fn flush_commits(
    mut log: Log,
    mut standbys: Vec<Standby>,
    waiting: &mpsc::Receiver<Commit>,
    locks: &Locks,
) {
    let mut sent = 0;
    while let Ok(first) = waiting.recv() {
        let group: Vec<_> = [first].into_iter().chain(waiting.try_iter()).collect();
        let bytes = vec![1; group.len() * COMMIT_BYTES];
        sent += bytes.len() as u64;
        standbys.iter_mut().for_each(|standby| standby.socket.write_all(&bytes).unwrap());
        log.append_and_sync(&bytes);
        while standbys.iter().map(|standby| standby.flushed).max().is_some_and(|most| most < sent) {
            let ready = await_input(standbys.iter().map(|it| it.socket.as_fd()));
            standbys.iter_mut().zip(ready).filter(|it| it.1).for_each(|it| it.0.read_reports());
        }
        for (reply, locked) in group {
            locked.into_iter().for_each(|row| locks.release(row));
            reply.send();
        }
    }
    standbys.iter().for_each(|standby| standby.socket.shutdown(Shutdown::Both).unwrap());
}

/// The primary's end of a connection to a thread that syncs what it is sent, and reports how much.
struct Standby {
    socket: TcpStream,
    flushed: u64,
}

impl Standby {
    fn start(mut log: Log) -> Standby {
        let (listener, port) = listen();
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        let (mut theirs, _) = listener.accept().unwrap();
        socket.set_nodelay(true).and_then(|()| theirs.set_nodelay(true)).unwrap();
        thread::spawn(move || {
            let (mut input, mut flushed) = (vec![0; 64 << 10], 0);
            while let Ok(length @ 1..) = theirs.read(&mut input) {
                log.append_and_sync(&input[..length]);
                flushed += length as u64;
                // A failure means that the primary has ended, and the next read says so too.
                drop(theirs.write_all(&flushed.to_be_bytes()));
            }
        });
        Standby { socket, flushed: 0 }
    }

    fn read_reports(&mut self) {
        let mut reports = [0; 1024];
        let length = self.socket.read(&mut reports).unwrap();
        self.flushed = u64::from_be_bytes(*reports[..length].last_chunk().expect("whole reports"));
    }
}
