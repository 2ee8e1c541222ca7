//! The longest gap between a client's acknowledged writes, across switchovers.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use crate::rig::client::Client;
use crate::rig::{Cluster, Kind};

const SWITCHOVERS: usize = 10;
/// A thousand commits a second.
const PERIOD: Duration = Duration::from_millis(1);
/// How long the client writes on each side of a switchover.
const MARGIN: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(60);

pub fn run() {
    println!("The longest gap between acknowledged writes in a switchover (target: under 100 ms)");
    let cluster = Cluster::new(Kind::Wakeline);
    cluster.primary.connect().query("CREATE TABLE t (id bigint PRIMARY KEY)");
    cluster.standby.catch_up_with(&cluster.primary);
    let ports = [cluster.primary.port, cluster.standby.port];
    let mut writer = Writer { ports, client: None, id: 0 };
    let (began, mut commits, mut gaps) = (Instant::now(), 0, Vec::new());
    for _ in 0..SWITCHOVERS {
        let operator = thread::spawn(move || switch_over(ports));
        let (mut due, mut last, mut longest) = (Instant::now(), writer.commit(), Duration::ZERO);
        while !operator.is_finished() {
            due += PERIOD;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let now = writer.commit();
            (longest, last, commits) = (longest.max(now - last), now, commits + 1);
        }
        operator.join().unwrap();
        gaps.push(longest);
    }
    gaps.sort();
    let (median, longest) = (gaps[SWITCHOVERS / 2], gaps[SWITCHOVERS - 1]);
    let rate = f64::from(commits) / began.elapsed().as_secs_f64();
    println!("  median {median:.1?}, longest {longest:.1?}, of {SWITCHOVERS}");
    println!("  at {rate:.0} commits a second");
}

fn switch_over([first, second]: [u16; 2]) {
    thread::sleep(MARGIN);
    let hosts = format!("host=127.0.0.1,127.0.0.1 port={first},{second} user=postgres");
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    let output = command.args(["switchover", "-d", &hosts]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    thread::sleep(MARGIN);
}

/// A client that names both servers, and looks for the primary again after any error.
struct Writer {
    ports: [u16; 2],
    client: Option<Client>,
    id: u64,
}

impl Writer {
    /// Returns when a commit was acknowledged.
    fn commit(&mut self) -> Instant {
        let deadline = Instant::now() + PATIENCE;
        loop {
            self.id += 1;
            let insert = format!("INSERT INTO t VALUES ({})", self.id);
            if self.client.as_mut().is_some_and(|client| client.try_query(&insert).is_ok()) {
                return Instant::now();
            }
            assert!(Instant::now() < deadline, "no server took a write for {PATIENCE:?}");
            self.client = self.ports.into_iter().find_map(connect_if_primary);
            if self.client.is_none() {
                thread::sleep(PERIOD);
            }
        }
    }
}

fn connect_if_primary(port: u16) -> Option<Client> {
    let mut client = Client::open(port, &[]).ok()?;
    (client.try_query("SELECT pg_is_in_recovery()").ok()? == "f").then_some(client)
}
