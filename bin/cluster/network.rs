//! The network between the members of a local group, which can be partitioned.
//!
//! Each member advertises a port of this proxy, so the members reach each other only through it.
//! Clients connect to the members directly, and are never cut off.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use procfs_core::net::TcpNetEntries;
use procfs_core::{ExplicitSystemInfo, FromReadSI};
use wakeline_types::IoContext;

use super::node::Node;
use super::plan::Plan;
use crate::children::POLL_INTERVAL;
use crate::failure::{Failure, Outcome};

/// The proxy holds a lock on this file for as long as it runs.
pub const LOCK_FILE: &str = "network.lock";
/// How often the proxy checks that its cluster still exists.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);
const BUFFER_BYTES: usize = 64 << 10;

/// Forwards connections until the cluster is deleted. Returns at once if another proxy is running.
pub fn run(directory: &Path) -> Outcome {
    let nodes: Arc<[Node]> = Plan::read(directory)?.nodes(directory).into();
    let path = directory.join(LOCK_FILE);
    let lock = File::create(&path).on("create file", &path)?;
    if lock.try_lock().is_err() {
        return Ok(());
    }
    for (target, node) in nodes.iter().enumerate() {
        let listener = listen(node).map_err(|cause| Failure::system("open a port", cause))?;
        let nodes = nodes.clone();
        thread::spawn(move || serve(listener, &nodes, target));
    }
    while Plan::exists(directory) {
        sleep(LIVENESS_INTERVAL);
    }
    Ok(())
}

fn listen(node: &Node) -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, node.peer_port))
}

fn dial(node: &Node) -> io::Result<TcpStream> {
    TcpStream::connect((Ipv4Addr::LOCALHOST, node.port))
}

/// Forwards the connections for `nodes[target]`. While that node is down its port here is closed
/// too, because a refused connection is how the members learn at once that it has gone.
fn serve(mut listener: TcpListener, nodes: &Arc<[Node]>, target: usize) -> io::Result<()> {
    loop {
        let (caller, address) = listener.accept()?;
        let source = owner_of(address, nodes);
        let link = Link { nodes: nodes.clone(), source, target };
        if link.is_cut() {
            thread::spawn(move || link.ignore(caller));
        } else if let Ok(callee) = dial(&nodes[target]) {
            link.join(caller, callee)?;
        } else {
            drop((listener, caller));
            while dial(&nodes[target]).is_err() {
                sleep(POLL_INTERVAL);
            }
            listener = listen(&nodes[target])?;
        }
    }
}

/// Which node has the socket at `address`. All connections come from loopback, so only the kernel
/// can tell.
fn owner_of(address: SocketAddr, nodes: &[Node]) -> Option<usize> {
    // Parsing this file depends only on the byte order.
    let system = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: 0,
        page_size: 0,
        is_little_endian: cfg!(target_endian = "little"),
    };
    let sockets = TcpNetEntries::from_file("/proc/net/tcp", &system).ok()?.0;
    let mut candidates = sockets.iter().filter(|socket| socket.local_address == address);
    candidates.find_map(|socket| nodes.iter().position(|node| node.has_socket(socket.inode)))
}

/// One connection's way through the network. `source` is `None` for a client.
#[derive(Clone)]
struct Link {
    nodes: Arc<[Node]>,
    source: Option<usize>,
    target: usize,
}

impl Link {
    fn is_cut(&self) -> bool {
        let is_apart = |node: usize| self.nodes[node].is_partitioned();
        self.source.is_some_and(|source| is_apart(source) != is_apart(self.target))
    }

    /// Leaves a caller unanswered, as a real partition does, until it gives up or the cut is healed.
    fn ignore(&self, mut caller: TcpStream) -> io::Result<()> {
        caller.set_read_timeout(Some(POLL_INTERVAL))?;
        while self.is_cut() {
            match caller.read(&mut [0; 1024]) {
                Ok(0) => break,
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
                _ => {}
            }
        }
        Ok(())
    }

    fn join(&self, caller: TcpStream, callee: TcpStream) -> io::Result<()> {
        for (from, to) in [(caller.try_clone()?, callee.try_clone()?), (callee, caller)] {
            let link = self.clone();
            thread::spawn(move || {
                // An error means that one end has gone, which the shutdown passes on to the other.
                let _ = link.forward(&from, &to);
                to.shutdown(Shutdown::Both)
            });
        }
        Ok(())
    }

    /// During a cut, bytes and the end of the stream are held back, as TCP would retransmit them.
    fn forward(&self, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        to.set_nodelay(true)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let read = from.read(&mut buffer);
            while self.is_cut() {
                sleep(POLL_INTERVAL);
            }
            match read? {
                0 => return Ok(()),
                length => to.write_all(&buffer[..length])?,
            }
        }
    }
}

/// Waits for the proxy to end, which it does once the plan has been deleted.
pub fn await_end(directory: &Path) -> Outcome {
    let path = directory.join(LOCK_FILE);
    if let Ok(lock) = File::open(&path) {
        lock.lock().on("lock file", &path)?;
        fs::remove_file(&path).on("remove", &path)?;
    }
    Ok(())
}
