//! A real primary and standby, joined by a network that a seed drives one message at a time.
//!
//! The seed interleaves writes, DDL, clean-up, snapshots, slot creation and acknowledgement with
//! lost connections and crashes of either node. A live snapshot and a valid slot must always find
//! every version that they need. With feedback kept in a physical slot, no horizon may pass them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tempfile::TempDir;
use wakeline_catalog::{Object, Table};
use wakeline_decode::{ChangeRequest, create_slot, read_changes};
use wakeline_engine::testing::{TestClient, TestEngine, all_rows, open_table, wait_until};
use wakeline_engine::{Feedback, LockMode, Role, Transaction, TransactionOptions};
use wakeline_feedback::{Answer, Positions, Ticket};
use wakeline_settings::Isolation;
use wakeline_slots::SlotState;
use wakeline_types::{Backend, Lsn, Result, SqlState};
use wakeline_value::{Style, Type, Value};
use wakeline_wal::{Incoming, Kind, Record};

use crate::stream::Source;
use crate::{DataTransport, Inbound, PhysicalStart, PhysicalStream, Sender, Transport};

enum Downstream {
    Log(Lsn, Vec<u8>),
    Answer(Ticket, Answer),
}

/// Messages in flight. Dropping it loses them.
#[derive(Default)]
struct Network {
    down: VecDeque<Downstream>,
    up: VecDeque<(Feedback, Lsn)>,
}

impl Transport for Network {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        Ok(None)
    }

    fn keepalive(&mut self, _: Lsn, _: bool) -> Result<()> {
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&mut self, _: Option<Instant>) -> Result<()> {
        Ok(())
    }
}

impl DataTransport for Network {
    fn data(&mut self, start: Lsn, _: Lsn, bytes: &[u8]) -> Result<()> {
        self.down.push_back(Downstream::Log(start, bytes.to_vec()));
        Ok(())
    }

    fn answer(&mut self, ticket: Ticket, answer: Answer) -> Result<()> {
        self.down.push_back(Downstream::Answer(ticket, answer));
        Ok(())
    }
}

/// The state of a test run, which survives every crash.
struct Scenario {
    rng: Rng,
    protected: bool,
    /// Each update of the table's one row: where it ends, and how it must decode.
    updates: Vec<(Lsn, String)>,
    slots_checked: usize,
}

/// The state that is lost when the standby crashes.
struct Standby {
    readers: Vec<(Transaction, TestClient, (String, Value))>,
    creation: Option<Creation>,
    engine: TestEngine,
}

struct Creation {
    backend: Arc<Backend>,
    ticket: Ticket,
    thread: JoinHandle<Result<SlotState>>,
}

/// The name of the table's second column, and its value.
fn look(transaction: &Transaction) -> Result<(String, Value)> {
    transaction.begin_statement();
    let table = open_table(transaction, "t", LockMode::AccessShare)?;
    Ok((table.columns[1].name.clone(), all_rows(transaction, &table)?[0].1[1].clone()))
}

impl Scenario {
    fn write(&mut self, primary: &TestEngine) {
        let number = self.updates.len() as i64;
        let rename = self.rng.bool();
        let column = primary.client().run(|transaction| {
            let mut table =
                Table::clone(&*open_table(transaction, "t", LockMode::AccessExclusive)?);
            if rename {
                table.columns[1].name = format!("c{number}");
                transaction.alter(Object::Table(Arc::new(table.clone())))?;
            }
            let (id, values) = all_rows(transaction, &Arc::new(table.clone()))?.remove(0);
            transaction.update(&table, id, values, |_, _| {
                Ok(Some(vec![Value::Int(1), Value::Int(number)]))
            })?;
            Ok(table.columns[1].name.clone())
        });
        let line =
            format!("table public.t: UPDATE: k[bigint]:1 {}[bigint]:{number}", column.unwrap());
        self.updates.push((primary.wal().flushed(), line));
    }

    /// A valid slot gives exactly the updates after its confirmed position, in their old shapes.
    fn check_slot(&mut self, standby: &Standby) {
        let Some(slot) = standby
            .engine
            .slots()
            .get("s")
            .ok()
            .filter(|slot| !slot.creating && standby.creation.is_none())
        else {
            return;
        };
        let request = ChangeRequest {
            slot: "s",
            up_to: None,
            max_rows: None,
            options: &[],
            style: Style::default(),
            binary: false,
            consume: self.rng.u8(..4) == 0,
        };
        let mut lines = Vec::new();
        let outcome = read_changes(&standby.engine.client(), request, |_, _, line| {
            lines.extend(
                line.starts_with(b"table").then(|| String::from_utf8_lossy(line).into_owned()),
            );
            Ok(())
        });
        if let Err(error) = outcome {
            assert!(!self.protected && error.to_string().contains("rows_removed"), "{error}");
            return standby
                .engine
                .slots()
                .drop_slot("s", standby.engine.client().backend(), false)
                .unwrap();
        }
        let confirmed = slot.state.logical.unwrap().confirmed_flush;
        let replayed = standby.engine.positions().replayed();
        let due = self.updates.iter().filter(|(end, _)| confirmed < *end && *end <= replayed);
        assert_eq!(lines, due.map(|(_, line)| line.clone()).collect::<Vec<_>>());
        self.slots_checked += 1;
    }

    fn check_readers(&mut self, standby: &mut Standby) {
        standby.readers.retain(|(transaction, _, seen)| match look(transaction) {
            Ok(now) => {
                assert_eq!(&now, seen);
                self.rng.u8(..4) > 0
            }
            Err(error) => {
                assert!(
                    !self.protected && error.code == SqlState::SERIALIZATION_FAILURE,
                    "{error}"
                );
                false
            }
        });
    }

    fn deliver(&self, message: Downstream, incoming: &mut Incoming, standby: &mut Standby) {
        let engine = &standby.engine;
        let mut position = incoming.tip().end;
        match message {
            Downstream::Log(start, bytes) => incoming.accept(engine.wal(), start, &bytes).unwrap(),
            Downstream::Answer(ticket, answer) => {
                engine.horizons().settle_reservation(ticket, answer)
            }
        }
        engine.wait_for_replay();
        let slot = engine
            .slots()
            .get("s")
            .ok()
            .filter(|slot| !slot.creating && standby.creation.is_none());
        let mut reader = engine.wal().reader();
        while self.protected && position < incoming.tip().end {
            let header = reader.header(position).unwrap();
            if Kind::of(&header) == Ok(Kind::Horizon)
                && let (Record::Horizon { rows, catalog, .. }, _) = reader.record(&header).unwrap()
            {
                assert!(
                    engine.readers().oldest(None).is_none_or(|oldest| oldest >= rows.max(catalog))
                );
                assert!(slot.iter().all(|slot| slot.state.holds.catalog_xmin >= Some(catalog)));
            }
            position = header.end();
        }
        standby.finish_creation();
    }

    fn one_connection(&mut self, primary: &TestEngine, standby: &mut Standby) {
        let client = primary.client();
        let mut network = Network::default();
        let sender = Sender::new(&client, Arc::default());
        let mut incoming = Incoming::new(standby.engine.wal());
        let start = PhysicalStart {
            slot: self.protected.then_some("standby"),
            start: incoming.tip().end,
            timeline: None,
        };
        let mut stream = PhysicalStream::open(&client, &sender, start).unwrap();
        for _ in 0..self.rng.usize(5..60) {
            match self.rng.u8(..14) {
                0 | 1 => self.write(primary),
                2 => primary
                    .checkpointer()
                    .vacuum(client.database().unwrap(), None, client.backend())
                    .unwrap(),
                3 => standby
                    .engine
                    .checkpointer()
                    .checkpoint(standby.engine.client().backend())
                    .unwrap(),
                4 | 5 => drop(stream.produce(&mut network).unwrap()),
                6 | 7 => network
                    .down
                    .pop_front()
                    .into_iter()
                    .for_each(|message| self.deliver(message, &mut incoming, standby)),
                8 => network.up.push_back((
                    standby.engine.horizons().feedback(),
                    standby.engine.wal().flushed(),
                )),
                9 => {
                    for (feedback, flushed) in
                        network.up.drain(..self.rng.usize(..=network.up.len()))
                    {
                        Source::<Network>::feedback(
                            &mut stream,
                            feedback.holds,
                            feedback.reservation,
                        )
                        .unwrap();
                        Source::<Network>::acknowledge(
                            &mut stream,
                            Positions { flushed: Some(flushed), ..Positions::default() },
                        )
                        .unwrap();
                    }
                }
                10 => standby.begin_reading(),
                11 => standby.begin_creation(),
                12 => self.check_readers(standby),
                _ => self.check_slot(standby),
            }
        }
    }
}

impl Standby {
    fn open(directory: &TempDir) -> Standby {
        let engine = TestEngine::open(directory.path(), Role::Standby);
        engine
            .config()
            .update(|settings| settings.max_standby_streaming_delay = Some(Duration::ZERO));
        Standby { readers: Vec::new(), creation: None, engine }
    }

    fn begin_reading(&mut self) {
        let client = self.engine.client();
        let transaction = client
            .begin(TransactionOptions { isolation: Isolation::RepeatableRead, read_only: true })
            .unwrap();
        let seen = look(&transaction).unwrap();
        self.readers.push((transaction, client, seen));
    }

    fn begin_creation(&mut self) {
        if self.creation.is_none() && self.engine.slots().get("s").is_err() {
            let client = self.engine.client();
            let backend = client.backend().clone();
            let thread = std::thread::spawn(move || {
                create_slot(&client, wakeline_engine::NewSlot::local("s", "test_decoding"))
            });
            wait_until("the request", || backend.activity().waiting.is_some());
            self.creation = Some(Creation {
                backend,
                ticket: self.engine.horizons().feedback().reservation.unwrap(),
                thread,
            });
        }
    }

    /// Joins the thread that creates the slot, once its reservation is granted and replayed.
    fn finish_creation(&mut self) {
        let ready = |creation: &mut Creation| {
            let answer =
                self.engine.horizons().reservation_answer(creation.ticket, Default::default());
            matches!(answer, Some(Answer::Granted(grant)) if grant.position <= self.engine.positions().replayed())
        };
        if let Some(creation) = self.creation.take_if(ready) {
            creation.thread.join().unwrap().unwrap();
        }
    }

    /// A creation that is cancelled leaves no slot.
    fn crash(mut self) {
        if let Some(creation) = self.creation.take() {
            creation.backend.cancel();
            assert_eq!(creation.thread.join().unwrap().unwrap_err().code, SqlState::QUERY_CANCELED);
            assert!(self.engine.slots().get("s").is_err());
        }
    }
}

fn run_scenario(seed: u64, protected: bool) -> usize {
    println!("seed {seed}, protected: {protected}");
    let mut scenario =
        Scenario { rng: Rng::with_seed(seed), protected, updates: Vec::new(), slots_checked: 0 };
    let primary_directory = TempDir::new().unwrap();
    let standby_directory = TempDir::new().unwrap();
    let mut primary = TestEngine::primary(primary_directory.path());
    let table =
        primary.client().create_table("t", &[("k", Type::Int8), ("v", Type::Int8)]).unwrap();
    primary
        .client()
        .run(|transaction| transaction.insert(&table, &[Value::Int(1), Value::Int(-1)]))
        .unwrap();
    let first_feedback = primary.standby(standby_directory.path()).horizons().feedback();
    if protected {
        let client = primary.client();
        client.create_physical_slot("standby", false, true).unwrap();
        let slot = primary.slots().acquire("standby", client.backend()).unwrap();
        slot.set_holds(first_feedback.holds).and_then(|()| slot.save()).unwrap();
    }
    let mut standby = Standby::open(&standby_directory);
    for _ in 0..16 {
        scenario.one_connection(&primary, &mut standby);
        match scenario.rng.u8(..5) {
            0 => {
                drop(primary);
                primary = TestEngine::primary(primary_directory.path());
            }
            1 => {
                standby.crash();
                standby = Standby::open(&standby_directory);
            }
            _ => {}
        }
    }
    standby.crash();
    scenario.slots_checked
}

#[test]
fn with_a_physical_slot_no_horizon_passes_a_snapshot_or_a_slot() {
    assert!(
        (0..12).map(|seed| run_scenario(seed, true)).sum::<usize>() > 50,
        "too few slots were made to prove anything"
    );
}

#[test]
fn without_one_they_may_be_given_up_but_never_lack_a_version() {
    assert!(
        (0..12).map(|seed| run_scenario(seed, false)).sum::<usize>() > 50,
        "too few slots were made to prove anything"
    );
}
