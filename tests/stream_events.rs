//! The events of our own stream beyond rows, its filters, and its calls as other clients make them.

use serde_json::{Value, json};
use tonic_reflection::pb::{v1, v1alpha};
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::event::Event;
use wakeline_proto::{Client, ResumeToken, StartChanges};
use wakeline_settings::ConnInfo;

use crate::support::*;

fn primary_with_slot() -> Node {
    let primary = Node::primary();
    primary.create_slot("feed");
    primary
}

fn run(primary: &Node, flags: &[&str]) -> Process {
    let end = primary.end_of_log().to_string();
    Process::spawn(primary.client("stream", &["--slot", "feed", "--endpos", &end]).args(flags))
}

fn drain(primary: &Node, flags: &[&str]) -> Vec<Value> {
    let lines = run(primary, flags).succeeds();
    let lines = lines.lines().map(|line| line.parse::<Value>().unwrap());
    lines.filter(|line| line["op"] != "heartbeat").collect()
}

/// Each line's `op`, with its table or sequence.
fn outline(lines: &[Value]) -> String {
    let words = |line: &Value| {
        let parts = ["op", "table", "sequence"].into_iter().filter_map(|key| line[key].as_str());
        parts.collect::<Vec<_>>().join(":")
    };
    lines.iter().map(words).collect::<Vec<_>>().join(" ")
}

#[test]
fn schema_changes_come_in_their_place_with_the_new_shape() {
    let primary = primary_with_slot();
    primary.sql(
        "CREATE TABLE t (id serial PRIMARY KEY, price numeric(10,2) UNIQUE);
         INSERT INTO t (price) VALUES (1);
         ALTER TABLE t ADD tag text NOT NULL DEFAULT 'none';
         INSERT INTO t (price) VALUES (2)",
    );
    for statement in [
        "CREATE INDEX ON t (tag)",
        "ALTER TABLE t ALTER price TYPE numeric(10,2) USING price * 2",
        "TRUNCATE t",
        "ALTER TABLE t RENAME TO u",
        "DROP TABLE u",
    ] {
        primary.sql(statement);
    }
    let lines = drain(&primary, &["--include", "schema"]);
    assert_eq!(
        outline(&lines),
        "begin create:t insert:t alter:t insert:t commit begin alter:t commit \
         begin truncate commit begin rename:u commit begin drop:u commit"
    );
    assert_eq!(lines[1]["primary_key"], json!(["id"]));
    assert_eq!(lines[1]["columns"][1]["type"], "numeric(10,2)");
    let added = &lines[3]["columns"][2];
    assert_eq!((&added["number"], &added["backfill"]), (&json!(3), &json!("none")));
    assert_eq!((&lines[3]["rewritten"], &lines[7]["rewritten"]), (&Value::Null, &json!(true)));
    assert_eq!(lines[13]["from"], json!({"schema": "public", "table": "t"}));
}

#[test]
fn sequences_and_messages_come_only_if_asked_for_and_only_once() {
    let primary = primary_with_slot();
    primary.sql("CREATE TABLE t (id serial)");
    let work = |value| {
        primary.sql(&format!("SELECT setval('t_id_seq', {value})"));
        primary.sql(r"SELECT pg_logical_emit_message(true, 'inside', '\xff'::bytea)");
        primary.sql("BEGIN; SELECT pg_logical_emit_message(false, 'outside', 'é', true); ROLLBACK");
    };
    work(100);
    assert_eq!(outline(&drain(&primary, &[])), "");
    work(200);
    let flags = ["--include", "sequences,messages", "-t", "t"];
    let lines = drain(&primary, &flags);
    let lines = &lines[lines.len() - 5..];
    assert_eq!(outline(lines), "sequence:t_id_seq begin message commit message");
    assert_eq!(lines[0]["value"], 200);
    assert_eq!(lines[2], json!({"op": "message", "prefix": "inside", "bytes": "\\xff"}));
    assert_eq!(lines[4]["content"], "é");
    let resume = ["--resume", lines[4]["resume"].as_str().unwrap()];
    assert_eq!(outline(&drain(&primary, &[&flags[..], &resume].concat())), "");
}

#[test]
fn a_replicated_transaction_names_its_origin_or_is_left_out() {
    let primary = primary_with_slot();
    primary.create_slot("local");
    let mut replicator = primary.connect();
    replicator.sql("SELECT pg_replication_origin_create('east')");
    replicator.sql("SELECT pg_replication_origin_session_setup('east')");
    replicator.sql(
        "BEGIN; SELECT pg_replication_origin_xact_setup('0/ABC', now());
         INSERT INTO notes VALUES (1, 'copied'); COMMIT",
    );
    primary.insert(2, "own");
    let lines = drain(&primary, &[]);
    assert_eq!((&lines[0]["origin"], &lines[0]["origin_lsn"]), (&json!("east"), &json!("0/ABC")));
    assert_eq!(lines[3]["origin"], Value::Null);

    let flags = ["-S", "local", "--only-local", "--endpos", &primary.end_of_log().to_string()];
    let local = Process::spawn(&mut primary.client("stream", &flags)).succeeds();
    assert!(local.contains("own") && !local.contains("copied"), "{local}");
}

#[test]
fn a_filter_takes_tables_by_their_names_at_the_time() {
    let primary = Node::primary();
    primary.sql(r#"CREATE SCHEMA sales; CREATE TABLE "Mixed" (n int); CREATE TABLE other (n int)"#);
    primary.create_slot("feed");
    primary.sql(
        r#"CREATE TABLE sales.late (n int); INSERT INTO sales.late VALUES (1);
           INSERT INTO other VALUES (1); INSERT INTO "Mixed" VALUES (1); TRUNCATE other, "Mixed""#,
    );
    primary.sql("INSERT INTO other VALUES (2)");
    primary.sql(r#"ALTER TABLE "Mixed" RENAME TO gone; INSERT INTO gone VALUES (2)"#);
    for (name, code) in
        [("Mixed", "42P01"), ("notes_pkey", "42P01"), ("sails.*", "3F000"), ("a.b.c", "42602")]
    {
        assert_contains(&run(&primary, &["-t", "notes", "-t", name]).fails_with(1), code);
    }
    let mut creating = primary.client("stream", &["-S", "new", "--create-slot", "-t", "nots"]);
    assert_contains(&Process::spawn(&mut creating).fails_with(1), "42P01");
    assert_eq!(primary.slot("new", "count(*)"), "0");
    let lines = drain(&primary, &["-t", "\"Mixed\"", "-t", "sales.*"]);
    assert_eq!(outline(&lines), "begin insert:late insert:Mixed truncate commit");
    assert_eq!(lines[3]["tables"], json!([{"schema": "public", "table": "Mixed"}]));
}

#[test]
fn a_slot_moves_past_a_large_transaction_that_is_filtered_out() {
    let primary = primary_with_slot();
    let stream = Process::spawn(&mut primary.client("stream", &["--slot", "feed", "-t", "notes"]));
    primary.sql("CREATE TABLE bulk (v text)");
    let before = primary.end_of_log();
    primary.sql("INSERT INTO bulk SELECT repeat('x', 8000) FROM generate_series(1, 1000)");
    primary.wait_for_slot("feed", &format!("confirmed_flush_lsn > '{}'", before + 6 * MB), "t");
    assert!(stream.stdout().lines().all(|line| line.contains("heartbeat")));
}

#[test]
fn numbers_that_a_double_cannot_hold_stay_exact() {
    let primary = primary_with_slot();
    primary.sql(
        "CREATE TABLE t (n numeric, d float8, r real);
         INSERT INTO t VALUES (1e400 + 0.1, 'NaN', '-Infinity'), ('NaN', 5e-324, 0.1),
                              ('Infinity', '-0', 3.4e38)",
    );
    let output = run(&primary, &[]).succeeds();
    assert_contains(
        &output,
        &format!(r#"{{"n":1{}.1,"d":"NaN","r":"-Infinity"}}"#, "0".repeat(400)),
    );
    assert_contains(&output, r#"{"n":"NaN","d":5e-324,"r":0.1}"#);
    assert_contains(&output, r#"{"n":"Infinity","d":-0,"r":3.4e+38}"#);
}

/// The events of a `PeekChanges` call, up to the first commit.
async fn peek(primary: &Node, resume: Option<ResumeToken>) -> Vec<Event> {
    let target = ConnInfo::parse(&primary.port.conninfo()).unwrap();
    let start = StartChanges {
        client: Some(Client::new(&target, "")),
        database: "postgres".into(),
        slot: "feed".into(),
        resume,
        ..StartChanges::default()
    };
    let mut service = ChangesClient::new(wakeline_proto::connect(&target).await.unwrap());
    let mut responses = service.peek_changes(start).await.unwrap().into_inner();
    let mut events = Vec::new();
    loop {
        for event in responses.message().await.unwrap().unwrap().events {
            events.extend(event.event);
            if let Some(Event::Commit(_)) = events.last() {
                return events;
            }
        }
    }
}

#[test]
fn a_peek_leaves_the_slot_and_no_heartbeat_goes_back_before_its_token() {
    let (primary, runtime) = (primary_with_slot(), tokio::runtime::Runtime::new().unwrap());
    (1..=2).for_each(|id| primary.insert(id, "a"));
    let Some(Event::Commit(first)) = runtime.block_on(peek(&primary, None)).pop() else { panic!() };
    assert_eq!(primary.pending_changes("feed").len(), 2);
    let events = runtime.block_on(peek(&primary, first.resume.clone()));
    assert!(matches!(&events[0], Event::Heartbeat(opening) if opening.resume == first.resume));
    assert!(matches!(events.last(), Some(Event::Commit(second)) if second.xid > first.xid));
}

#[test]
fn both_versions_of_reflection_describe_the_service() {
    let (primary, runtime) = (Node::primary(), tokio::runtime::Runtime::new().unwrap());
    let target = ConnInfo::parse(&primary.port.conninfo()).unwrap();
    let channel = runtime.block_on(wakeline_proto::connect(&target)).unwrap();
    macro_rules! describes {
        ($version:ident) => {{
            use $version::server_reflection_request::MessageRequest::FileContainingSymbol;
            use $version::server_reflection_response::MessageResponse::FileDescriptorResponse;
            let message_request = Some(FileContainingSymbol("wakeline.v1.Changes".into()));
            let request = $version::ServerReflectionRequest { message_request, host: "".into() };
            let mut service =
                $version::server_reflection_client::ServerReflectionClient::new(channel.clone());
            let call = service.server_reflection_info(tokio_stream::once(request));
            let mut responses = runtime.block_on(call).unwrap().into_inner();
            let response = runtime.block_on(responses.message()).unwrap().unwrap();
            matches!(response.message_response, Some(FileDescriptorResponse(_)))
        }};
    }
    assert!(describes!(v1) && describes!(v1alpha));
}
