//! However a transaction is delivered, a consumer ends up with what it committed.

use std::collections::HashMap;
use std::io::{Seek, SeekFrom, Write};
use std::sync::Arc;

use tempfile::TempDir;
use wakeline_catalog::{Column, Object, SUPERUSER_ID, Table};
use wakeline_engine::testing::{TestClient, TestEngine, open_table};
use wakeline_engine::{LockMode, NewSlot, Savepoint, TransactionOptions};
use wakeline_settings::SynchronousCommit::On;
use wakeline_types::{Lsn, Oid, Origin, Result, SqlState, Xid};
use wakeline_value::{Type, Value, row};

use crate::*;

/// A row's table, key and number of columns. A message counts as a row of no table.
type Item = (String, i64, usize);

/// Keeps what is committed, the way a subscriber does.
#[derive(Default)]
struct Subscriber {
    interests: Interests,
    ignored: Option<&'static str>,
    /// Whether the subscriber reports at random that it is full.
    halting: bool,
    current: Vec<(Xid, Item)>,
    streams: HashMap<Xid, Vec<(Xid, Item)>>,
    prepared: HashMap<String, Vec<(Xid, Item)>>,
    committed: Vec<Vec<Item>>,
    position: Lsn,
    blocks: usize,
    partial_aborts: usize,
    whole_aborts: usize,
}

impl Subscriber {
    fn streaming() -> Subscriber {
        let interests = Interests { streaming: true, ..Interests::default() };
        Subscriber { interests, ..Subscriber::default() }
    }

    fn commit(&mut self, items: Vec<(Xid, Item)>) {
        let items = items.into_iter().map(|(_, item)| item);
        let kept: Vec<_> = items.filter(|item| Some(&*item.0) != self.ignored).collect();
        self.committed.extend((!kept.is_empty()).then_some(kept));
    }

    /// Savepoints must be undone innermost first, so that cutting the tail equals filtering.
    fn abort(&mut self, xid: Xid, undone: Xid) {
        if undone == xid {
            self.streams.remove(&xid).expect("only a begun stream is aborted");
            return self.whole_aborts += 1;
        }
        let items = self.streams.get_mut(&xid).unwrap();
        let kept = items.iter().take_while(|(label, _)| *label != undone).count();
        assert!(items.drain(kept..).all(|(label, _)| label == undone));
        self.partial_aborts += 1;
    }

    fn drain(&mut self, decoder: &mut Decoder, engine: &TestEngine) -> Result<()> {
        while decoder.step(engine.positions().applied(), self)? > 0 {}
        Ok(())
    }
}

impl Consumer for Subscriber {
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()> {
        let xid = context.transaction.xid;
        let mut current = std::mem::take(&mut self.current);
        match event {
            Event::Row(table, RowChange::Insert { new }) => {
                let (column, key) = table.fields(new)?.next().unwrap()?;
                let key = row::decode_field(column.ty, key.unwrap())?.as_int()?;
                current.push((context.xid, (table.name.clone(), key, table.columns.len())));
                self.current = current;
            }
            Event::Message { prefix, .. } => {
                current.push((context.xid, (String::new(), prefix.parse().unwrap(), 0)));
                self.current = current;
            }
            Event::Begin | Event::BeginPrepare { .. } => assert!(current.is_empty()),
            Event::Commit => self.commit(current),
            Event::Prepare { gid } => assert!(self.prepared.insert(gid.into(), current).is_none()),
            Event::CommitPrepared { gid } => {
                let items = self.prepared.remove(gid).expect("it was prepared");
                self.commit(items);
            }
            Event::RollbackPrepared { gid, .. } => drop(self.prepared.remove(gid)),
            Event::StreamStart { first } => {
                assert_eq!(first, !self.streams.contains_key(&xid));
                self.current = self.streams.remove(&xid).unwrap_or_default();
                self.blocks += 1;
            }
            Event::StreamStop => drop(self.streams.insert(xid, current)),
            Event::StreamAbort => self.abort(xid, context.xid),
            Event::StreamCommit => {
                let items = self.streams.remove(&xid).unwrap();
                self.commit(items);
            }
            Event::StreamPrepare { gid } => {
                self.prepared.insert(gid.into(), self.streams.remove(&xid).unwrap());
            }
            other => panic!("{other:?} was not asked for"),
        }
        self.position = self.position.max(match event {
            Event::Begin | Event::BeginPrepare { .. } | Event::Row(..) | Event::Message { .. } => {
                Lsn::ZERO
            }
            _ => context.transaction.end,
        });
        Ok(())
    }

    fn interests(&self) -> Interests {
        self.interests
    }

    fn wants_table(&mut self, _: &Context<'_>, table: &Arc<Table>) -> Result<bool> {
        Ok(Some(&*table.name) != self.ignored)
    }

    fn is_full(&self) -> bool {
        self.halting && fastrand::bool()
    }

    fn wants_origin(&self, _: &Origin) -> bool {
        false
    }
}

fn set_up(directory: &TempDir, tables: &[&str], slots: &[&str]) -> TestEngine {
    let engine = TestEngine::primary(directory.path());
    for name in tables {
        engine.client().create_table(name, &[("k", Type::Int8), ("v", Type::Text)]).unwrap();
    }
    for name in slots {
        create_slot(&engine.client(), NewSlot::local(name, "test_decoding")).unwrap();
    }
    engine
}

/// An open transaction, with what it would commit.
struct Writer {
    transaction: wakeline_engine::Transaction,
    items: Vec<Item>,
    savepoints: Vec<(Savepoint, usize)>,
    _client: TestClient,
}

impl Writer {
    fn begin(engine: &TestEngine) -> Writer {
        let client = engine.client();
        let transaction = client.begin(TransactionOptions::default()).unwrap();
        Writer { transaction, items: Vec::new(), savepoints: Vec::new(), _client: client }
    }

    fn insert(&mut self, table: &str, key: i64, bytes: usize) {
        let table = open_table(&self.transaction, table, LockMode::RowExclusive).unwrap();
        let mut values = vec![Value::Int(key), Value::Text("x".repeat(bytes).into())];
        values.resize(table.columns.len(), Value::Null);
        self.transaction.insert(&table, &values).unwrap();
        self.items.push((table.name.clone(), key, values.len()));
    }

    fn add_column(&self, table: &str, name: i64) {
        let table = open_table(&self.transaction, table, LockMode::AccessExclusive).unwrap();
        let mut wider = Table::clone(&table);
        wider.columns.push(Column::new(format!("c{name}"), Type::Text));
        self.transaction.alter(Object::Table(Arc::new(wider))).unwrap();
    }
}

/// Each writer has a table to itself, so none ever waits. All share `ignored`.
const OWN: [&str; 3] = ["a", "b", "c"];
const SLOTS: [&str; 5] = ["whole", "streamed", "two_phase", "both", "filtered"];

#[derive(Default)]
struct History {
    committed: Vec<Vec<Item>>,
    /// Each writer's prepared transaction. The writer does nothing until that is finished.
    prepared: [Option<Vec<Item>>; 3],
}

impl History {
    fn step(&mut self, engine: &TestEngine, open: &mut [Option<Writer>; 3], key: i64) {
        let who = fastrand::usize(..3);
        if let Some(items) = self.prepared[who].take_if(|_| fastrand::u8(..4) == 0) {
            let commit = fastrand::u8(..4) > 0;
            engine.client().run(|alone| alone.finish_prepared(OWN[who], commit, On)).unwrap();
            return self.committed.extend(commit.then_some(items));
        }
        if self.prepared[who].is_some() {
            return;
        }
        let mut writer = open[who].take().unwrap_or_else(|| Writer::begin(engine));
        match fastrand::u8(..32) {
            0..9 => writer.insert(OWN[who], key, fastrand::usize(..700_000)),
            9..13 => writer.insert(OWN[who], key, 1),
            13..17 => writer.insert("ignored", key, 1_100_000),
            17..21 => writer.savepoints.push((writer.transaction.savepoint(), writer.items.len())),
            21..25 if !writer.savepoints.is_empty() => {
                writer.savepoints.truncate(fastrand::usize(1..=writer.savepoints.len()));
                let (savepoint, items) = writer.savepoints.last().unwrap();
                writer.transaction.roll_back_to(savepoint);
                writer.items.truncate(*items);
            }
            25 => drop(writer.savepoints.pop()),
            26 => writer.add_column(OWN[who], key),
            27 => {
                writer.transaction.emit_message(true, &key.to_string(), b"").unwrap();
                writer.items.push((String::new(), key, 0));
            }
            28 | 29 => {
                writer.transaction.commit(On).unwrap();
                return self.committed.push(writer.items);
            }
            30 => {
                writer.transaction.prepare(OWN[who], SUPERUSER_ID, On).unwrap();
                return self.prepared[who] = Some(writer.items);
            }
            31 => return,
            _ => {}
        }
        open[who] = Some(writer);
    }
}

#[test]
fn every_way_of_delivery_gives_what_was_committed_across_reconnections_and_crashes() {
    let mut blocks = 0;
    let mut partial_aborts = 0;
    for seed in 0..4 {
        fastrand::seed(seed);
        let directory = TempDir::new().unwrap();
        drop(set_up(&directory, &["a", "b", "c", "ignored"], &SLOTS));
        let mut subscribers = SLOTS.map(|slot| {
            let streaming = matches!(slot, "streamed" | "both" | "filtered");
            let two_phase = matches!(slot, "two_phase" | "both");
            let two_phase = if two_phase { TwoPhase::Enable } else { TwoPhase::Never };
            let interests = Interests { streaming, two_phase, ..Interests::default() };
            let ignored = (slot == "filtered").then_some("ignored");
            Subscriber { interests, ignored, halting: seed % 2 == 1, ..Subscriber::default() }
        });
        let mut history = History::default();
        for life in 0..3 {
            let engine = TestEngine::primary(directory.path());
            let client = engine.client();
            let mut open = [None, None, None];
            for round in 0..3 {
                (0..40).for_each(|step| {
                    history.step(&engine, &mut open, life << 16 | round << 8 | step)
                });
                engine.wal().wait_for_flush(engine.wal().tip().end).unwrap();
                // The later slots first read when some transactions are already prepared.
                for (slot, subscriber) in SLOTS.iter().zip(&mut subscribers) {
                    subscriber.streams.clear();
                    let mut decoder = Decoder::open(&client, slot, subscriber.position).unwrap();
                    if (life, round) == (0, 0) && *slot == "both" {
                        subscriber.interests.two_phase = TwoPhase::BySlot;
                    } else if *slot == "both" {
                        subscriber.interests.two_phase = TwoPhase::Enable;
                    }
                    subscriber.drain(&mut decoder, &engine).unwrap();
                    if fastrand::bool() {
                        decoder.acknowledge(subscriber.position).unwrap();
                    }
                }
                if fastrand::bool() {
                    engine.checkpointer().checkpoint(client.backend()).unwrap();
                }
            }
            // As in a crash, no abort is logged for what is open.
            engine.demote(std::time::Duration::ZERO);
        }
        for (slot, subscriber) in SLOTS.iter().zip(subscribers) {
            let mut expected = Subscriber { ignored: subscriber.ignored, ..Subscriber::default() };
            for items in &history.committed {
                expected.commit(items.iter().map(|item| (Xid(0), item.clone())).collect());
            }
            assert_eq!(subscriber.committed, expected.committed, "seed {seed}, slot {slot}");
            blocks += subscriber.blocks;
            partial_aborts += subscriber.partial_aborts;
        }
    }
    assert!(blocks > 100 && partial_aborts > 10, "{blocks} blocks, {partial_aborts} rollbacks");
}

#[test]
fn a_change_of_publications_starts_a_stream_again() {
    let directory = TempDir::new().unwrap();
    let engine = set_up(&directory, &["a", "ignored"], &["s"]);
    let client = engine.client();
    let mut subscriber = Subscriber::streaming();
    let mut decoder = Decoder::open(&client, "s", Lsn::ZERO).unwrap();
    let mut writer = Writer::begin(&engine);
    writer.insert("a", 1, 1 << 20);
    writer.insert("ignored", 2, 1 << 20);
    subscriber.ignored = Some("ignored");
    engine.wal().wait_for_flush(engine.wal().tip().end).unwrap();
    subscriber.drain(&mut decoder, &engine).unwrap();
    assert_eq!(subscriber.blocks, 1);

    let publish = |alone: &wakeline_engine::Transaction| {
        let id = alone.new_id()?;
        let database = alone.database();
        let stored = format!(
            r#"{{"publication":{{"id":{id},"database":{database},"name":"p","tables":null}}}}"#
        );
        alone.create(Object::decode(stored.as_bytes())?)
    };
    engine.client().run(publish).unwrap();
    subscriber.ignored = None;
    writer.transaction.commit(On).unwrap();
    subscriber.drain(&mut decoder, &engine).unwrap();
    assert_eq!((subscriber.whole_aborts, subscriber.committed), (1, vec![writer.items]));
}

#[test]
fn the_chunks_of_unwanted_tables_are_not_read() {
    let directory = TempDir::new().unwrap();
    let engine = set_up(&directory, &["a", "ignored"], &["s"]);
    let mut writer = Writer::begin(&engine);
    let inside = engine.wal().tip().end + 4096;
    writer.insert("ignored", 1, 1 << 20);
    writer.insert("a", 2, 1);
    writer.transaction.commit(On).unwrap();
    let segments = engine.wal().segments();
    let path = segments.directory().join(segments.file_name(inside));
    let mut file = std::fs::File::options().write(true).open(path).unwrap();
    file.seek(SeekFrom::Start(segments.size().offset_of(inside))).unwrap();
    file.write_all(b"damage").unwrap();

    let read = |mut subscriber: Subscriber| {
        let mut decoder = Decoder::open(&engine.client(), "s", Lsn::ZERO)?;
        subscriber.drain(&mut decoder, &engine).map(|()| subscriber.committed)
    };
    for unfiltered in [Subscriber::default, Subscriber::streaming] {
        assert_eq!(read(unfiltered()).unwrap_err().code, SqlState::DATA_CORRUPTED);
        let filtered = Subscriber { ignored: Some("ignored"), ..unfiltered() };
        assert_eq!(read(filtered).unwrap(), [[("a".to_owned(), 2, 2)]]);
    }
}

#[test]
fn an_origin_is_filtered_and_its_progress_outlasts_a_crash() {
    let directory = TempDir::new().unwrap();
    let engine = set_up(&directory, &["a"], &["s"]);
    let id = Oid(99);
    let name = Arc::<str>::from("elsewhere");
    let from =
        |position| Some(Origin { id, name: name.clone(), position, time: None, relayed: None });
    for (key, origin) in [(1, from(Some(Lsn(7)))), (2, None), (3, from(None))] {
        let mut writer = Writer::begin(&engine);
        writer.transaction.set_origin(origin).unwrap();
        writer.add_column("a", key);
        writer.insert("a", key, 2 << 20);
        writer.transaction.commit(On).unwrap();
    }
    assert_eq!(engine.log().origin_progress(id).unwrap().remote, Lsn(7));
    engine.client().run(|empty| empty.set_origin(from(Some(Lsn(9))))).unwrap();
    let logged = engine.wal().flushed();
    drop(engine);

    let engine = TestEngine::primary(directory.path());
    let progress = engine.log().origin_progress(id).unwrap();
    assert_eq!((progress.remote, progress.local), (Lsn(9), logged));
    let mut subscriber = Subscriber::streaming();
    subscriber
        .drain(&mut Decoder::open(&engine.client(), "s", Lsn::ZERO).unwrap(), &engine)
        .unwrap();
    assert_eq!(subscriber.committed, [[("a".to_owned(), 2, 4)]]);
}
