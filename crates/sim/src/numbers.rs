//! The workload's sequence. A number whose transaction was acknowledged must never be given again,
//! unless a commit at the same level could have been lost.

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
/// A draw takes up to this many, so that some draws use a reservation up and others share one.
const DRAWN_MAX: usize = 24;

/// The numbers that clients were promised, and those that came again.
#[derive(Default)]
pub struct Numbers {
    acknowledged: BTreeMap<i64, Vec<Request>>,
    /// Each repeated number, with a request by which it had been acknowledged before.
    repeats: Vec<(i64, Request)>,
}

impl Numbers {
    /// Notes that `number` was given, by a draw that may yet be rolled back.
    fn given(&mut self, number: i64, to: Request) {
        // A deposed primary may go on giving what its successor gives, but gets no answer that binds.
        let earlier = self.acknowledged.get(&number).into_iter().flatten();
        let earlier = earlier.filter(|earlier| earlier.timeline <= to.timeline);
        self.repeats.extend(earlier.map(|request| (number, *request)));
    }

    fn acknowledge(&mut self, number: i64, request: Request) {
        // Another draw may have had it too, and been acknowledged in the meantime.
        self.given(number, request);
        let others = self.acknowledged.entry(number).or_default();
        // Of two answers on different timelines, the one on the older was taken back.
        let is_taken_back = others.iter().any(|other| other.timeline > request.timeline);
        self.repeats.extend(is_taken_back.then_some((number, request)));
        others.push(request);
    }

    /// `binds` says whether an acknowledged commit of such a request had to survive.
    pub fn judge(&self, binds: impl Fn(&Request) -> bool) {
        if let Some((number, request)) = self.repeats.iter().find(|(_, request)| binds(request)) {
            violate(format_args!("acknowledged number repeated: {number}, of {request:?}"));
        }
    }
}

pub fn create(transaction: &Transaction) -> Result<()> {
    let sequence = Sequence {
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

/// Takes some numbers in a transaction that changes nothing else. Some draws are rolled back, which
/// leaves a reservation that no commit has waited for.
pub fn draw(connection: &Connection, level: SynchronousCommit) -> Result<()> {
    let transaction = connection.begin(TransactionOptions::default())?;
    transaction.begin_statement();
    let found = transaction.open(PUBLIC, NAME, LockMode::RowExclusive)?;
    let Some(sequence) = found.and_then(Object::into_sequence) else {
        violate("the sequence has gone")
    };
    let (cluster, mut drawn) = (cluster(), Vec::new());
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
