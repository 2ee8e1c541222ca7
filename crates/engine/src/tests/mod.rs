//! The engine on real files. Most tests use a table `t` of two integers, keyed by the first.

mod concurrency;
mod demotion;
mod horizons;
mod recovery;

use std::ops::RangeInclusive;

use tempfile::TempDir;
use wakeline_settings::{Isolation, SynchronousCommit};
use wakeline_types::{Result, SqlState};
use wakeline_value::{Type, Value};

use crate::testing::{TestClient, TestEngine, all_rows, open_table, wait_until};
use crate::{LockMode, Role, Transaction, TransactionOptions};

type Pair = (i64, i64);

/// A primary whose table `t` holds `(key, 0)` for each key.
fn primary_with(keys: RangeInclusive<i64>) -> (TempDir, TestEngine) {
    let directory = TempDir::new().unwrap();
    let engine = TestEngine::primary(directory.path());
    engine.client().create_table("t", &[("k", Type::Int8), ("v", Type::Int8)]).unwrap();
    engine.client().run(|transaction| insert(transaction, keys)).unwrap();
    (directory, engine)
}

fn begin(client: &TestClient, isolation: Isolation) -> Transaction {
    let transaction = client.begin(TransactionOptions { isolation, read_only: false }).unwrap();
    transaction.begin_statement();
    transaction
}

fn commit(transaction: Transaction) {
    transaction.commit(SynchronousCommit::On).unwrap();
}

fn pair(values: &[Value]) -> Pair {
    let [Value::Int(key), Value::Int(value), ..] = values else {
        panic!("not a row of t: {values:?}")
    };
    (*key, *value)
}

fn insert(transaction: &Transaction, keys: impl IntoIterator<Item = i64>) -> Result<()> {
    transaction.begin_statement();
    let table = open_table(transaction, "t", LockMode::RowExclusive)?;
    keys.into_iter()
        .try_for_each(|key| transaction.insert(&table, &[Value::Int(key), Value::Int(0)]))
}

/// Updates the rows that `change` gives a new value for. Returns how many there were.
fn update(transaction: &Transaction, change: impl Fn(Pair) -> Option<Pair>) -> Result<usize> {
    transaction.begin_statement();
    let (table, mut count) = (open_table(transaction, "t", LockMode::RowExclusive)?, 0);
    for (id, values) in all_rows(transaction, &table)? {
        let change = |values: &[Value], _| {
            Ok(change(pair(values)).map(|(key, value)| vec![Value::Int(key), Value::Int(value)]))
        };
        count += usize::from(transaction.update(&table, id, values, change)?.is_some());
    }
    Ok(count)
}

fn increment(transaction: &Transaction, wanted: i64) -> Result<usize> {
    update(transaction, |(key, value)| (key == wanted).then_some((key, value + 1)))
}

fn delete_all(transaction: &Transaction) -> Result<()> {
    transaction.begin_statement();
    let table = open_table(transaction, "t", LockMode::RowExclusive)?;
    all_rows(transaction, &table)?
        .into_iter()
        .try_for_each(|(id, values)| transaction.delete(&table, id, values, |_| Ok(true)).map(drop))
}

fn read(transaction: &Transaction) -> Result<Vec<Pair>> {
    transaction.begin_statement();
    let rows = all_rows(transaction, &open_table(transaction, "t", LockMode::AccessShare)?)?;
    Ok(rows.iter().map(|(_, values)| pair(values)).collect())
}

fn contents(engine: &TestEngine) -> Vec<Pair> {
    engine.client().run(read).unwrap()
}

fn zeros(keys: impl IntoIterator<Item = i64>) -> Vec<Pair> {
    keys.into_iter().map(|key| (key, 0)).collect()
}
