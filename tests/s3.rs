//! The archive in a real S3 server, behind a proxy that injects faults. `tests/s3` runs these.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::seaweed::{CREDENTIALS, Seaweed};
use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Connections are closed at once.
    Down,
    /// Requests are never answered.
    Silent,
    /// The server carries a request out, and its answer is lost.
    LostAnswer,
    /// The answer is this status and error code, and quotes the access key as S3's own do.
    Refusal(&'static str, &'static str),
}

#[derive(Clone)]
struct Proxy {
    port: u16,
    fault: Arc<Mutex<Fault>>,
    clients: Arc<Mutex<Vec<TcpStream>>>,
}

impl Proxy {
    fn to(server: &Seaweed) -> Proxy {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy =
            Proxy { port, fault: Arc::new(Mutex::new(Fault::None)), clients: Arc::default() };
        let (shared, server_port) = (proxy.clone(), server.port);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let fault = shared.fault.lock().unwrap();
                shared.clients.lock().unwrap().push(client.try_clone().unwrap());
                let fault = *fault;
                thread::spawn(move || {
                    drop(serve(&client, server_port, fault));
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        proxy
    }

    fn inject(&self, fault: Fault) {
        let mut current = self.fault.lock().unwrap();
        *current = fault;
        self.clients
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|client| drop(client.shutdown(Shutdown::Both)));
    }
}

fn serve(mut client: &TcpStream, server_port: u16, fault: Fault) -> io::Result<()> {
    match fault {
        Fault::Down => return Ok(()),
        Fault::Silent => {}
        Fault::Refusal(status, code) => {
            client.read_exact(&mut [0])?;
            let key = CREDENTIALS[0].1;
            let body =
                format!("<Error><Code>{code}</Code><AWSAccessKeyId>{key}</AWSAccessKeyId></Error>");
            let length = body.len();
            write!(
                client,
                "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
            )?;
        }
        Fault::None | Fault::LostAnswer => {
            let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
            let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            return match fault {
                Fault::LostAnswer => server.read_exact(&mut [0]),
                _ => io::copy(&mut server, &mut client).map(drop),
            };
        }
    }
    io::copy(&mut client, &mut io::sink()).map(drop)
}

fn start_with_credentials(node: &mut Node) {
    node.start_as(node.start_command(&[]).envs(CREDENTIALS));
}

fn primary_on(url: &str) -> Node {
    let mut primary = Node::initialised();
    start_with_credentials(&mut primary);
    primary.sql(CREATE_NOTES);
    primary.set("max_wal_size", "2MB");
    primary.set("archive_url", url);
    primary.wait_for_archive();
    primary
}

fn restored_from(url: &str) -> Node {
    let mut node = Node::vacant();
    Process::spawn(node.restore_command(url, &[]).envs(CREDENTIALS)).succeeds();
    node.start();
    node
}

#[test]
#[ignore = "needs SeaweedFS: run tests/s3"]
fn no_fault_of_the_server_blocks_a_commit_loses_log_or_shows_a_credential() {
    let server = Seaweed::start();
    let proxy = Proxy::to(&server);
    let url = Seaweed::url_through(proxy.port, "faults");
    let mut primary = primary_on(&url);
    primary.create_slot("stalled");
    let faults = [
        Fault::Down,
        Fault::LostAnswer,
        Fault::Refusal("403 Forbidden", "InvalidAccessKeyId"),
        Fault::Refusal("503 Service Unavailable", "SlowDown"),
        Fault::Refusal("507 Insufficient Storage", "XMinioStorageFull"),
    ];
    let mut shown = String::new();
    for (id, fault) in (1..).zip(faults) {
        proxy.inject(fault);
        primary.insert(id, "meanwhile");
        primary.churn(3);
        wait_until("a warning", || primary.metric("wakeline_archive_failing") == 1.0);
        shown += &primary.report().to_string();
        proxy.inject(Fault::None);
        primary.wait_for_archive();
        wait_until("the warning to go", || primary.metric("wakeline_archive_failing") == 0.0);
    }
    primary.sql("CHECKPOINT");
    assert!(primary.segments_kept() <= 4);
    assert_eq!(primary.pending_notes("stalled").len(), 5);

    // A server that hangs can keep neither a reader nor a shutdown waiting.
    proxy.inject(Fault::Silent);
    let peek = "SELECT count(*) FROM pg_logical_slot_peek_changes('stalled', NULL, NULL)";
    assert_eq!(primary.sqlstate(&format!("SET statement_timeout = 300; {peek}")), "57014");
    primary.insert(6, "last");
    shown += &primary.process().stderr();
    primary.stop();
    assert_contains(&shown, "InvalidAccessKeyId");
    assert!(CREDENTIALS.iter().all(|(_, secret)| !shown.contains(secret)), "{shown}");

    proxy.inject(Fault::None);
    start_with_credentials(&mut primary);
    primary.wait_for_archive();
    assert_eq!(restored_from(&url).ids(), "1 2 3 4 5 6");
}

#[test]
#[ignore = "needs SeaweedFS: run tests/s3"]
fn more_objects_than_one_listing_holds_are_restored_checked_and_pruned() {
    let server = Seaweed::start();
    let url = Seaweed::url_through(server.port, "many objects");
    let primary = primary_on(&url);
    let mut connection = primary.connect();
    // S3 lists, and removes, a thousand objects at a time.
    for id in 1..=1100 {
        connection.sql(&format!("INSERT INTO notes VALUES ({id}, '')"));
        connection.sql("SELECT pg_switch_wal()");
    }
    primary.wait_for_archive();
    let check = || {
        let mut check = Process::spawn(wakeline(&["check", "--archive", &url]).envs(CREDENTIALS));
        (check.wait() == Some(0)).then(|| check.stdout()).ok_or_else(|| check.stdout())
    };
    assert_contains(&check().unwrap(), "log: from 0/100000 to");
    assert_eq!(restored_from(&url).sql("SELECT count(*) FROM notes"), "1100");

    primary.set("archive_retention", "1s");
    primary.wait_for("SELECT oldest_lsn > '0/44000000' FROM wakeline_history", "t");
    wait_until("the old log to go", || check().is_ok_and(|it| it.contains("log: from 0/44")));
}
