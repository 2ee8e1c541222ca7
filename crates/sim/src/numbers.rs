//! The workload's sequence. Once a transaction that drew a number is acknowledged, the number must
//! never be returned again, unless a commit at the same durability level could have been lost.

use std::collections::BTreeMap;

use wakeline_catalog::{Object, PUBLIC, SUPERUSER_ID, Sequence, Series};
use wakeline_engine::{Connection, LockMode, Transaction, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_types::Result;
use wakeline_value::Type;

use crate::chance;
use crate::cluster::cluster;
use crate::history::Request;
use crate::scheduler::{tally, trace, violate};

const NAME: &str = "numbers";
/// The most numbers that one transaction draws. Some transactions thus exhaust a logged range of
/// values, and others share one.
const DRAWN_MAX: usize = 24;

/// The numbers that were acknowledged to clients, and the numbers that were returned again later.
#[derive(Default)]
pub struct Numbers {
    acknowledged: BTreeMap<i64, Vec<Request>>,
    /// Each repeated number, with an earlier request for which it was acknowledged.
    repeats: Vec<(i64, Request)>,
}

impl Numbers {
    /// Notes that the sequence returned `number`, in a transaction that may yet be rolled back.
    fn given(&mut self, number: i64, to: Request) {
        // Ignore acknowledgements on later timelines. A deposed primary may return the same numbers
        // as its successor, but its commits need not survive.
        let earlier = self.acknowledged.get(&number).into_iter().flatten();
        let earlier = earlier.filter(|earlier| earlier.timeline <= to.timeline);
        self.repeats.extend(earlier.map(|request| (number, *request)));
    }

    fn acknowledge(&mut self, number: i64, request: Request) {
        // Another transaction may have drawn the same number and been acknowledged in the meantime.
        self.given(number, request);
        let others = self.acknowledged.entry(number).or_default();
        // If the number was acknowledged on two timelines, the commit on the older one was lost.
        let is_lost = others.iter().any(|other| other.timeline > request.timeline);
        self.repeats.extend(is_lost.then_some((number, request)));
        others.push(request);
    }

    /// Fails the run if a number was repeated although its commit had to survive.
    pub fn judge(&self, must_survive: impl Fn(&Request) -> bool) {
        if let Some((number, request)) =
            self.repeats.iter().find(|(_, request)| must_survive(request))
        {
            violate(format_args!("acknowledged number repeated: {number}, of {request:?}"));
        }
    }
}

pub fn create(transaction: &Transaction) -> Result<()> {
    let sequence = Sequence {
        cache: None,
        id: transaction.new_id()?,
        database: transaction.database(),
        schema: PUBLIC.into(),
        name: NAME.into(),
        series: Series { start: 1, increment: 1, minimum: 1, maximum: i64::MAX, cycle: false },
        counter: transaction.new_id()?,
        ty: Type::Int8,
        owner: SUPERUSER_ID,
        acl: Default::default(),
    };
    transaction.create(Object::Sequence(sequence.into()))
}

/// Draws some numbers in a transaction that changes nothing else. Some of these transactions roll
/// back, which leaves a logged range of values that no commit has waited for.
pub fn draw(connection: &Connection, level: SynchronousCommit) -> Result<()> {
    let transaction = connection.begin(TransactionOptions::default())?;
    transaction.begin_statement();
    let found = transaction.open(PUBLIC, NAME, LockMode::RowExclusive)?;
    let Some(sequence) = found.and_then(Object::into_sequence) else {
        violate("the sequence has gone")
    };
    let cluster = cluster();
    let mut drawn = Vec::new();
    let request = crate::clients::request(connection, level);
    for _ in 0..=chance::below(DRAWN_MAX) {
        let number = transaction.next_value(&sequence)?;
        cluster.history.borrow_mut().numbers.given(number, request);
        drawn.push(number);
    }
    if chance::one_in(4) {
        return Ok(());
    }
    transaction.commit(level)?;
    trace(format_args!("the numbers {drawn:?} are acknowledged at {level:?}"));
    tally("draws of numbers");
    let numbers = &mut cluster.history.borrow_mut().numbers;
    drawn.into_iter().for_each(|number| numbers.acknowledge(number, request));
    Ok(())
}
