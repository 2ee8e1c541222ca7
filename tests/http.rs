//! HTTP on the one port: who may use it, its limits, and health checks of both kinds.

use std::future::poll_fn;
use std::io::{Read, Write};

use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus::{self, NotServing, Serving};
use tonic_health::pb::health_client::HealthClient;

use crate::support::*;

fn probes(node: &Node) -> [u16; 4] {
    ["/health", "/primary", "/replica", "/read-only"].map(|path| node.get(path).status)
}

fn service(name: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: name.into() }
}

#[test]
fn probes_follow_a_failover_with_patronis_codes() {
    let mut primary = Node::primary();
    let standby = primary.standby();
    assert_eq!([probes(&primary), probes(&standby)], [[200, 200, 503, 200], [200, 503, 200, 200]]);
    assert_eq!(standby.get("/primary").body, "{\"role\":\"replica\",\"state\":\"running\"}\n");
    // HAProxy's check is the first of these, with no headers at all.
    for request in ["OPTIONS @ HTTP/1.0\r\n\r\n", "HEAD @ HTTP/1.1\r\nHost: db.example\r\n\r\n"] {
        let replies = ["/primary", "/replica"].map(|it| primary.http(&request.replace('@', it)));
        assert_eq!(replies.map(|it| (it.status, it.body.len())), [(200, 0), (503, 0)]);
    }
    for request in [
        "OPTIONS / HTTP/1.0\r\n\r\n",
        "GET / HTTP/1.0\r\n\r\n",
        "HEAD / HTTP/1.1\r\nHost: db.example\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: db.example\r\nAccept: */*\r\n\r\n",
    ] {
        assert_eq!([&primary, &standby].map(|node| node.http(request).status), [200, 503]);
    }
    let browser = "GET / HTTP/1.1\r\nHost: localhost\r\nAccept: text/html,*/*;q=0.8\r\n\r\n";
    let page = standby.http(browser);
    assert!(page.status == 200 && page.body.contains("<html"), "{page:?}");
    for (path, expected) in [
        ("/master", [200, 503]),
        ("/leader/", [200, 503]),
        ("/standby-leader", [503, 503]),
        ("/liveness", [200, 200]),
        ("/replica?tag_zone=a", [503, 503]),
        ("/primary?tag_zone=a", [200, 503]),
    ] {
        assert_eq!([&primary, &standby].map(|node| node.get(path).status), expected, "{path}");
    }
    standby.take_over_from(&mut primary);
    assert_eq!(probes(&standby), [200, 200, 503, 200]);
}

#[test]
fn a_node_that_is_still_starting_fails_every_probe_but_that_of_liveness() {
    let (mut node, absent) = (Node::primary(), Port::claim());
    node.stop();
    // A former primary serves nobody until it has compared histories with its upstream.
    std::fs::write(node.directory.join("standby.signal"), "").unwrap();
    node.launch(&["-c", &format!("primary_conninfo={}", absent.conninfo())]);
    wait_until("it to listen", || {
        Connection::open(&node.port, &[]).is_err_and(|error| error.code == "57P03")
    });
    assert_eq!(probes(&node), [503; 4]);
    assert_eq!(["/readiness", "/liveness"].map(|path| node.get(path).status), [503, 200]);
    assert_contains(&node.get("/metrics").body, "starting up");
}

#[test]
fn probes_tell_which_standbys_commits_wait_for() {
    let primary = Node::primary();
    let [a, b] = ["a", "b"].map(|name| primary.standby_named(name));
    let expect = |node: &Node, passing: &[&str]| {
        let all = ["/sync", "/quorum", "/async", "/read-only-sync", "/read-only-quorum"];
        let passed = || all.into_iter().filter(|path| node.get(path).status == 200);
        wait_until(&format!("{passing:?}"), || passed().eq(passing.iter().copied()));
    };
    expect(&primary, &["/read-only-sync", "/read-only-quorum"]);
    expect(&a, &["/async"]);
    primary.set("synchronous_standby_names", "ANY 1 (a, b)");
    expect(&b, &["/quorum", "/read-only-quorum"]);
    primary.set("synchronous_standby_names", "a, b");
    expect(&a, &["/sync", "/read-only-sync"]);
    expect(&b, &["/async"]);
    a.detach();
    expect(&a, &["/async"]);
    expect(&b, &["/sync", "/read-only-sync"]);
}

#[test]
fn a_standby_is_ready_while_it_streams_and_keeps_up() {
    let primary = Node::primary();
    let standby = primary.standby();
    let expect = |path: &str, status| wait_until(path, || standby.get(path).status == status);
    assert_eq!(primary.get("/readiness").status, 200);
    expect("/readiness", 200);
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.write_log(2 * MB);
    expect("/readiness", 503);
    expect("/readiness?lag=1GB", 200);
    expect("/readiness?mode=write", 200);
    standby.sql("SELECT pg_wal_replay_resume()");
    standby.detach();
    expect("/readiness?lag=1GB", 503);
}

#[test]
fn a_replica_passes_only_within_its_lag_and_while_it_can_tell() {
    let primary = Node::primary();
    let standby = primary.standby();
    let within = |lag: &str| standby.get(&format!("/replica?lag={lag}")).status;
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused");
    primary.write_log(MB);
    wait_until("the lag to show", || within("512kB") == 503);
    assert_eq!(["1000", "16MB", "16%20MB", "10GB"].map(within), [503, 200, 200, 200]);
    assert_eq!(["soon", "-1", ""].map(within), [400; 3]);
    standby.sql("SELECT pg_wal_replay_resume()");
    wait_until("it to catch up", || within("0") == 200);
    standby.detach();
    assert_eq!([within("10GB"), standby.get("/replica").status], [503, 200]);
}

#[test]
fn grpc_health_tells_a_watcher_of_a_promotion_and_of_a_shutdown() {
    let primary = Node::primary();
    let mut standby = primary.standby();
    let pid = rustix::process::Pid::from_raw(standby.process().pid() as i32).unwrap();
    let outcome = standby.call_as("", async |channel, _| {
        let mut health = HealthClient::new(channel);
        for (name, status) in
            [("", Serving), ("wakeline.v1.Changes", Serving), ("replica", Serving)]
        {
            assert_eq!(health.check(service(name)).await?.into_inner().status(), status);
        }
        assert_eq!(health.check(service("other")).await.unwrap_err().code(), tonic::Code::NotFound);
        let mut told = health.watch(service("primary")).await?.into_inner();
        let mut next = async || -> Option<ServingStatus> {
            told.message().await.unwrap().map(|health| health.status())
        };
        assert_eq!(next().await, Some(NotServing));
        standby.promote();
        assert_eq!(next().await, Some(Serving));
        rustix::process::kill_process(pid, Signal::TERM).unwrap();
        assert_eq!([next().await, next().await], [Some(NotServing), None]);
        Ok(())
    });
    assert_eq!(outcome, ALLOWED);
}

#[test]
fn a_password_is_asked_for_and_taken_only_under_tls() {
    let mut primary = Node::primary();
    primary.sql("CREATE USER watcher PASSWORD 'a:secret' IN ROLE pg_monitor");
    primary.serve_tls();
    let rules = "host all watcher localhost scram-sha-256";
    std::fs::write(primary.directory.join("pg_hba.conf"), rules).unwrap();
    primary.sql("SELECT pg_reload_conf()");

    for password in ["a:secret", "wrong", ""] {
        let reply = primary.get_as("/metrics", "watcher", password);
        assert!(reply.status == 403 && !reply.headers.contains("www-authenticate"), "{reply:?}");
        assert_contains(&reply.body, "only with TLS");
    }
    assert_eq!([primary.get("/page/main.js").status, primary.get("/").status], [403, 200]);

    let challenge = primary.get_with_tls("/status.json", None);
    assert!(challenge.status == 401 && challenge.headers.contains("www-authenticate: basic"));
    let logins = [("watcher", "a:secret"), ("watcher", "wrong"), ("postgres", "")];
    assert_eq!(logins.map(|it| primary.get_with_tls("/metrics", Some(it)).status), [200, 401, 403]);
    let log = primary.process().stderr();
    assert!(log.matches("password authentication failed").count() == 1 && !log.contains("secret"));
}

#[test]
fn each_request_on_an_http2_connection_needs_its_own_password() {
    let primary = Node::primary();
    primary.sql("CREATE USER watcher PASSWORD 'right' IN ROLE pg_monitor");
    primary.serve_tls();
    primary.set_rules("hostssl all all localhost scram-sha-256");
    let outcome = primary.call_as("sslmode=require", async |mut channel, _| {
        for (password, status) in [("right", 200), ("wrong", 401), ("", 401), ("right", 200)] {
            let request = http::Request::get("/metrics");
            let request = request.header("authorization", basic("watcher", password));
            poll_fn(|task| channel.poll_ready(task)).await.unwrap();
            let response = channel.call(request.body(Body::empty()).unwrap()).await.unwrap();
            assert_eq!(response.status(), status, "{password}");
        }
        Ok(())
    });
    assert_eq!(outcome, ALLOWED);
}

#[test]
fn an_address_that_the_rules_leave_out_gets_not_even_a_probe() {
    let primary = Node::primary();
    let mut administrator = primary.connect();
    for rules in
        ["host all all 192.0.2.0/24 trust", "host all all all reject\nhost all all all trust"]
    {
        std::fs::write(primary.directory.join("pg_hba.conf"), rules).unwrap();
        administrator.sql("SELECT pg_reload_conf()");
        assert_eq!(probes(&primary), [403; 4]);
        let check = async |channel, _| HealthClient::new(channel).check(service("")).await;
        assert_eq!(primary.call_as("sslmode=disable", check), "28000");
    }
}

#[test]
fn trust_is_not_lent_to_a_name_that_only_leads_here() {
    let primary = Node::primary();
    let called = |host: &str| {
        primary.http(&format!("GET /status.json HTTP/1.1\r\nHost: {host}\r\n\r\n")).status
    };
    assert_eq!(["localhost:1", "LOCALHOST", "127.0.0.1:1", "[::1]:1"].map(called), [200; 4]);
    let foreign = ["db.example:1", "localhost.example", "127.0.0.1.example", "", "a b"];
    assert_eq!(foreign.map(called), [403; 5]);
    let absolute = "GET http://db.example/metrics HTTP/1.1\r\nHost: localhost\r\n\r\n";
    assert_contains(&primary.http(absolute).body, "http_host_names");
    primary.set("http_host_names", "other, DB.example");
    assert_eq!(foreign.map(called), [200, 403, 403, 403, 403]);
}

#[test]
fn no_secret_is_in_what_a_node_shows() {
    let primary = Node::primary();
    let standby = primary.standby();
    let conninfo = format!("{} password=private", primary.port.conninfo());
    standby.set("primary_conninfo", &conninfo);
    primary.sql(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{conninfo}' PUBLICATION p WITH (connect = false)"
    ));
    let mut session = primary.connect();
    session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 'private' FROM notes");
    primary.insert(1, "private");
    wait_until("the session to be named", || primary.get("/status.json").body.contains("Session"));
    for node in [&primary, &standby] {
        let status =
            Process::spawn(&mut wakeline(&["status", "--json", "-d", &conninfo])).succeeds();
        let shown = status + &node.get("/status.json").body + &node.get("/metrics").body;
        assert!(shown.contains("wakeline_primary") && !shown.contains("private"), "{shown}");
    }
}

#[test]
fn a_bad_request_gets_an_answer_that_says_why() {
    let primary = Node::primary();
    let header = |name: &str, value: &str| {
        format!("GET / HTTP/1.1\r\nAccept: text/html\r\n{name}: {value}\r\n\r\n")
    };
    for (request, status) in [
        ("POST /primary HTTP/1.1\r\nContent-Length: 0\r\n\r\n".to_owned(), 405),
        ("PUT / HTTP/1.1\r\n\r\n".to_owned(), 405),
        ("GET /page/../../postgresql.conf HTTP/1.1\r\n\r\n".to_owned(), 404),
        ("HELLO THERE\r\n\r\n".to_owned(), 400),
        (header("Authorization", "Bearer token"), 400),
        (header("Authorization", &basic("nobody\n", "")), 403),
        (header("Cookie", &"c".repeat(15_000)), 200),
        (header("Cookie", &"c".repeat(40_000)), 431),
    ] {
        assert_eq!(primary.http(&request).status, status, "{request:.60}");
    }
    assert_contains(&primary.get("/").headers, "content-security-policy: default-src 'none'");
}

#[test]
fn clients_that_never_finish_a_request_are_limited_and_then_dropped() {
    let primary = Node::primary();
    let stall = |_| {
        let mut socket = primary.socket();
        socket.write_all(b"GET /health HTTP/1.1\r\nHost").unwrap();
        socket
    };
    let mut stalled: Vec<_> = (0..300).map(stall).collect();
    wait_until("a refusal", || {
        // The last probe may have had a place while the others were turned away.
        stalled.push(stall(0));
        primary.get("/health").body.contains("too many HTTP connections")
    });
    assert_eq!(primary.sql("SELECT 1"), "1");
    for mut socket in stalled {
        let ending = socket.read_to_end(&mut Vec::new()).map_err(|cause| cause.kind());
        assert_ne!(ending, Err(std::io::ErrorKind::WouldBlock));
    }
    wait_until("room again", || primary.get("/health").status == 200);
}
