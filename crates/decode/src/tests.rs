//! Decoding a real engine's log.

mod streams;

use std::sync::Arc;

use tempfile::TempDir;
use wakeline_catalog::{Column, Object, Table};
use wakeline_engine::testing::{TestClient, TestEngine, open_table};
use wakeline_engine::{LockMode, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Lsn, SqlState};
use wakeline_value::{Style, Type, Value};

use crate::*;

fn engine_with_slot(directory: &TempDir) -> (TestEngine, Arc<Table>) {
    let engine = TestEngine::primary(directory.path());
    let table = engine.client().create_table("t", &[("k", Type::Int4)]).unwrap();
    create_slot(&engine.client(), wakeline_engine::NewSlot::local("s", "test_decoding")).unwrap();
    (engine, table)
}

fn insert(client: &TestClient, table: &Table, key: i64) -> Lsn {
    client.run(|transaction| transaction.insert(table, &[Value::Int(key)])).unwrap();
    client.engine().wal().flushed()
}

fn peek(client: &TestClient) -> Vec<String> {
    let options = &[
        ("skip-empty-xacts".to_owned(), None),
        ("include-xids".to_owned(), Some("off".to_owned())),
    ];
    let request = ChangeRequest {
        slot: "s",
        up_to: None,
        max_rows: None,
        options,
        style: Style::default(),
        binary: false,
        consume: false,
    };
    let mut lines = Vec::new();
    read_changes(client, request, |_, _, line| {
        lines
            .extend(str::from_utf8(line).unwrap().strip_prefix("table public.").map(str::to_owned));
        Ok(())
    })
    .unwrap();
    lines
}

/// The ends of the transactions sent.
#[derive(Default)]
struct Commits(Vec<Lsn>);

impl Consumer for Commits {
    fn consume(
        &mut self,
        context: &crate::Context<'_>,
        event: Event<'_>,
    ) -> wakeline_types::Result<()> {
        self.0.extend(matches!(event, Event::Commit).then_some(context.position));
        Ok(())
    }
}

fn drain(decoder: &mut Decoder, engine: &TestEngine) -> Vec<Lsn> {
    let mut commits = Commits::default();
    while decoder.step(engine.positions().applied(), &mut commits).unwrap() > 0 {}
    commits.0
}

#[test]
fn a_chunked_transaction_comes_at_its_commit_with_its_own_ddl_and_without_its_rollbacks() {
    let directory = TempDir::new().unwrap();
    let (engine, table) = engine_with_slot(&directory);
    let client = engine.client();
    let large = client.begin(TransactionOptions::default()).unwrap();
    large.insert(&table, &[Value::Int(1)]).unwrap();
    let savepoint = large.savepoint();
    (10..200_000).for_each(|key| large.insert(&table, &[Value::Int(key)]).unwrap());
    let overtaker = insert(&engine.client(), &table, 2);
    assert_eq!(advance_slot(&engine.client(), "s", overtaker), Ok(overtaker));
    large.roll_back_to(&savepoint);
    let mut wider = Table::clone(&open_table(&large, "t", LockMode::AccessExclusive).unwrap());
    wider.columns.push(Column::new("Note", Type::Text));
    large.alter(Object::Table(Arc::new(wider.clone()))).unwrap();
    large.insert(&wider, &[Value::Int(3), Value::Text("it's".into())]).unwrap();
    large.commit(SynchronousCommit::On).unwrap();
    engine.checkpointer().vacuum(table.database, None, client.backend()).unwrap();
    engine.checkpointer().checkpoint(client.backend()).unwrap();
    assert_eq!(
        peek(&client),
        ["t: INSERT: k[integer]:1", "t: INSERT: k[integer]:3 \"Note\"[text]:'it''s'"]
    );
}

#[test]
fn acknowledgements_are_clamped_never_go_back_and_may_be_a_byte_over() {
    let directory = TempDir::new().unwrap();
    let (engine, table) = engine_with_slot(&directory);
    let client = engine.client();
    let ends = [1, 2].map(|key| insert(&client, &table, key));
    let mut decoder = Decoder::open(&client, "s", Lsn::ZERO).unwrap();
    assert_eq!(drain(&mut decoder, &engine), ends);
    [ends[0] + 1, Lsn(1)].into_iter().for_each(|position| decoder.acknowledge(position).unwrap());
    drop(decoder);

    let mut decoder = Decoder::open(&client, "s", Lsn::ZERO).unwrap();
    assert_eq!(drain(&mut decoder, &engine), [ends[1]]);
    let unsent = insert(&client, &table, 3);
    decoder.acknowledge(Lsn::MAX).unwrap();
    drop(decoder);
    assert_eq!(drain(&mut Decoder::open(&client, "s", Lsn::ZERO).unwrap(), &engine), [unsent]);
    assert!(Decoder::open(&client, "s", unsent + 1).is_ok());
    let past_the_log = Decoder::open(&client, "s", unsent + 1000).err().unwrap();
    assert_eq!(past_the_log.code, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE);
}

#[test]
fn log_with_nothing_for_the_database_is_let_go_without_an_acknowledgement() {
    let directory = TempDir::new().unwrap();
    let (engine, table) = engine_with_slot(&directory);
    let client = engine.client();
    let mut decoder = Decoder::open(&client, "s", Lsn::ZERO).unwrap();
    let mut restart_after_noise = |key: Option<i64>| {
        key.map(|key| insert(&client, &table, key));
        for _ in 0..2 {
            engine.wal().append(&wakeline_wal::Record::Padding);
            engine.log().switch_segment().unwrap();
        }
        drain(&mut decoder, &engine);
        decoder.release_quiet_log().unwrap();
        decoder.slot().state().unwrap().restart_lsn.unwrap()
    };
    let quiet = restart_after_noise(None);
    assert_eq!(quiet, engine.positions().applied());
    assert_eq!(restart_after_noise(Some(1)), quiet, "an unacknowledged commit holds it");
    drop(decoder);
    assert_eq!(peek(&client), ["t: INSERT: k[integer]:1"]);
}

#[test]
fn a_reader_on_a_standby_is_told_to_try_again_when_its_slot_moves_on_and_its_log_goes() {
    let [first, second] = [(); 2].map(|()| TempDir::new().unwrap());
    let primary = TestEngine::primary(first.path());
    let client = primary.client();
    let slot = wakeline_engine::NewSlot::local("s", "test_decoding");
    let slot = create_slot(&client, wakeline_engine::NewSlot { failover: true, ..slot }).unwrap();
    let standby = primary.standby(second.path());
    for _ in 0..2 {
        primary.wal().append(&wakeline_wal::Record::Padding);
        primary.log().switch_segment().unwrap();
    }
    client.create_table("t", &[("k", Type::Int4)]).unwrap();
    standby.catch_up(&primary);
    let reader = standby.client();
    let mut decoder = Decoder::open_for(decoder::Purpose::Peek, &reader, "s", Lsn::ZERO).unwrap();
    let segments = standby.wal().segments();
    let next_segment = slot.restart_lsn.unwrap() + segments.size().bytes();
    std::fs::remove_file(segments.directory().join(segments.file_name(next_segment))).unwrap();
    let mut failure = || loop {
        match decoder.step(standby.positions().applied(), &mut Commits::default()) {
            Ok(bytes) => assert!(bytes > 0),
            Err(error) => break error.code,
        }
    };
    assert_eq!(failure(), SqlState::UNDEFINED_FILE);

    advance_slot(&client, "s", primary.wal().flushed()).unwrap();
    standby.catch_up(&primary);
    assert_eq!(failure(), SqlState::CANNOT_CONNECT_NOW);
}

#[test]
fn an_entry_into_a_timeline_that_could_not_be_saved_is_made_again() {
    let directory = TempDir::new().unwrap();
    let (engine, _) = engine_with_slot(&directory);
    engine.demote(std::time::Duration::ZERO);
    let kind = wakeline_timeline::ForkKind::Lossless;
    let promotion = wakeline_engine::Promotion { id: 1, kind, newest_known: Default::default() };
    engine.promote(promotion);
    let history = engine.wal().segments().history();
    let client = engine.client();
    let fork = &history.forks()[0];
    let timeline = history.timeline();
    let open = || Decoder::open(&client, "s", Lsn::ZERO).unwrap();

    let obstacle = directory.path().join("pg_replslot/slots.tmp");
    std::fs::create_dir(&obstacle).unwrap();
    open().enter_timeline(&history).unwrap_err();
    let mut again = open();
    assert_eq!(again.first_timeline(), fork.parent);
    again.enter_timeline(&history).unwrap_err();

    std::fs::remove_dir(&obstacle).unwrap();
    assert!(again.enter_timeline(&history).unwrap());
    let saved = again.slot().saved_state().unwrap().unwrap();
    assert_eq!(saved.logical.unwrap().timeline, timeline);
}
