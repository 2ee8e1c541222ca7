//! `wakeline stream --post`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::*;

/// An HTTP endpoint whose answers the test gives, one request at a time.
struct Endpoint(TcpListener);

struct Request {
    socket: TcpStream,
    head: String,
    body: String,
}

impl Endpoint {
    fn new() -> Endpoint {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Endpoint(listener)
    }

    fn stream_from(&self, node: &Node, flags: &[&str]) -> Process {
        let url = format!("http://{}/hook?token=hunter2", self.0.local_addr().unwrap());
        Process::spawn(node.client("stream", &["--slot", "hook", "--post", &url]).args(flags))
    }

    fn next(&self) -> Request {
        let (socket, _) = eventually("a request", || self.0.accept());
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut reader = BufReader::new(&socket);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(reader.read_line(&mut head).unwrap() > 0);
        }
        let mut body = String::new();
        let length = header(&head, "content-length").parse().unwrap();
        reader.take(length).read_to_string(&mut body).unwrap();
        Request { socket, head, body }
    }
}

fn header<'a>(head: &'a str, name: &str) -> &'a str {
    head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap()
}

impl Request {
    /// Returns the request's idempotency key and its body.
    fn answer(mut self, status: &str) -> (String, String) {
        write!(self.socket, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
            .unwrap();
        (header(&self.head, "idempotency-key").to_owned(), self.body)
    }
}

#[test]
fn a_batch_is_sent_again_with_its_key_and_is_acknowledged_only_after_a_2xx() {
    let primary = Node::primary();
    primary.create_slot("hook");
    primary.insert(1, "one");
    let endpoint = Endpoint::new();
    let mut stream = endpoint.stream_from(&primary, &["--header", "Authorization: Bearer secret"]);

    let request = endpoint.next();
    assert_eq!(header(&request.head, "authorization"), "Bearer secret");
    let first = request.answer("500 Internal Server Error");
    assert_contains(&first.1, r#""new":{"id":1,"body":"one"}"#);
    assert_eq!(endpoint.next().answer("302 Found\r\nlocation: /elsewhere"), first);
    let unanswered = endpoint.next();
    stream.signal(Signal::INT);
    stream.succeeds();
    assert!(!stream.stderr().contains("hunter2"));
    drop(unanswered);
    assert_eq!(primary.pending_changes("hook"), [inserted(1, "one")]);

    let _stream = endpoint.stream_from(&primary, &[]);
    assert_eq!(endpoint.next().answer("204 No Content"), first);
    primary.insert(2, "two");
    let second = endpoint.next().answer("200 OK");
    assert!(second.0 != first.0 && !second.1.contains("one"));
    let commit: serde_json::Value = serde_json::from_str(second.1.lines().last().unwrap()).unwrap();
    let position = commit["lsn"].as_str().unwrap();
    primary.wait_for_slot("hook", &format!("confirmed_flush_lsn >= '{position}'"), "t");
}

#[test]
fn a_large_transaction_arrives_in_order_in_bounded_requests_before_the_command_ends() {
    let primary = Node::primary();
    primary.create_slot("hook");
    primary.sql("INSERT INTO notes SELECT g, repeat('x', 1000) FROM generate_series(1, 4000) g");
    let endpoint = Endpoint::new();
    let mut stream =
        endpoint.stream_from(&primary, &["--endpos", &primary.end_of_log().to_string()]);
    let mut lines = String::new();
    while !lines.contains(r#""op":"commit""#) {
        let (_, body) = endpoint.next().answer("200 OK");
        assert!(body.len() as u64 <= MB && body.ends_with('\n'));
        lines += &body;
    }
    stream.succeeds();
    let id = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["new"]["id"].as_u64();
    assert!(lines.lines().filter_map(id).eq(1..=4000));
    assert!(primary.pending_changes("hook").is_empty());
}
