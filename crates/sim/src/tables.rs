//! The workload's tables. Their contents depend only on which transactions a snapshot sees. One
//! read therefore gives a commit order, and shows whether each transaction is visible in full.
//!
//! | Table     | A transaction                                                                 |
//! |-----------|-------------------------------------------------------------------------------|
//! | `entries` | inserts its rows, some under a savepoint that it rolls back; may add a column |
//! | `totals`  | adds its number to one row, which leaves a dead version                       |
//! | `recent`  | inserts its number; may truncate, or delete the others that share its total   |

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{
    Column, Labels, Object, PUBLIC, PrimaryKey, SUPERUSER_ID, Table, TypeDefinition, TypeKind,
};
use wakeline_engine::testing::all_rows;
use wakeline_engine::{Connection, LockMode, Transaction, TransactionOptions};
use wakeline_settings::{Isolation, SynchronousCommit};
use wakeline_types::Result;
use wakeline_value::{Type, Value};

use crate::chance;
use crate::cluster::cluster;
use crate::history::{History, Tx};
use crate::scheduler::violate;

pub const ENTRIES: &str = "entries";
pub const TOTALS: &str = "totals";
pub const RECENT: &str = "recent";
/// The columns that `entries` begins with.
const FIRST_COLUMNS: usize = 2;
/// An entry's key is its transaction's number times this, plus the entry's index in the
/// transaction.
pub const KEYS_EACH: i64 = 8;
const LANES: i64 = 4;
const LOCK_TIMEOUT: Duration = Duration::from_millis(300);

/// What one transaction writes.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The size of each entry that the transaction inserts and does not roll back.
    pub sizes: Vec<usize>,
    pub adds_column: bool,
    pub truncates: bool,
    pub deletes: bool,
    /// Whether the transaction writes chunks to the log before its commit, however small it is.
    pub chunked: bool,
    pub rolls_back_savepoint: bool,
    /// Whether the transaction stays open for a while.
    pub is_slow: bool,
}

impl Plan {
    pub fn small() -> Plan {
        Plan { sizes: vec![16], ..Plan::default() }
    }

    pub fn random() -> Plan {
        let size = |_| match chance::below(400) {
            0 => 600_000,
            1..40 => chance::below(3000),
            _ => chance::below(100),
        };
        Plan {
            sizes: (0..1 + chance::below(3)).map(size).collect(),
            adds_column: chance::one_in(8),
            truncates: chance::one_in(12),
            deletes: chance::one_in(2),
            chunked: chance::one_in(4),
            rolls_back_savepoint: chance::one_in(4),
            is_slow: chance::one_in(6),
        }
    }

    /// Whether `entries` are exactly the entries that `tx` inserts under this plan.
    pub fn made<'a>(&self, tx: Tx, entries: impl IntoIterator<Item = (i64, &'a [u8])>) -> bool {
        let mut entries = entries.into_iter();
        let wanted = (tx.first_key()..).zip(&self.sizes);
        let same = |(key, size): (i64, &usize)| {
            entries
                .next()
                .is_some_and(|(found, bytes)| found == key && *bytes == *payload(key, *size))
        };
        { wanted }.all(same) && entries.next().is_none()
    }
}

fn payload(key: i64, size: usize) -> Vec<u8> {
    let mut bytes = vec![key as u8; size.min(4096)];
    bytes.extend(vec![0; size - bytes.len()]);
    bytes
}

fn open(transaction: &Transaction, name: &str, mode: LockMode) -> Result<Arc<Table>> {
    let table = transaction.open(PUBLIC, name, mode)?.and_then(Object::into_table);
    Ok(table.unwrap_or_else(|| violate(format_args!("the table {name} has gone"))))
}

fn integer(value: &Value) -> i64 {
    let Value::Int(number) = value else { violate(format_args!("{value:?} is no integer")) };
    *number
}

pub fn create(connection: &Connection) -> Result<()> {
    let transaction = connection.begin(TransactionOptions::default())?;
    transaction.begin_statement();
    for (name, second) in [(ENTRIES, Type::Bytea), (TOTALS, Type::Int8), (RECENT, Type::Int8)] {
        let id = || transaction.new_id();
        let key = Column { not_null: true, ..Column::new("key", Type::Int8) };
        let table = Arc::new(Table {
            columns: vec![key, Column::new("value", second)],
            primary_key: Some(PrimaryKey {
                tuning: Default::default(),
                id: id()?,
                name: format!("{name}_pkey"),
                columns: vec![0],
            }),
            ..Table::new(id()?, transaction.database(), PUBLIC, name, id()?)
        });
        transaction.create(Object::Table(table.clone()))?;
        for lane in (0..LANES).filter(|_| name == TOTALS) {
            transaction.insert(&table, &[Value::Int(lane), Value::Int(0)])?;
        }
    }
    crate::numbers::create(&transaction)?;
    transaction.commit(SynchronousCommit::Local)
}

/// Each added column has an enum of its own, so that a table's definition depends on other objects.
fn create_enum(transaction: &Transaction, tx: Tx) -> Result<Type> {
    let id = transaction.new_id()?;
    // The next id is that of the array type.
    transaction.new_id()?;
    let mut labels = Labels(Vec::new());
    labels.insert(0, transaction.new_id()?, "label");
    let definition = Arc::new(TypeDefinition {
        id,
        database: transaction.database(),
        schema: PUBLIC.to_owned(),
        name: format!("e{}", tx.0),
        owner: SUPERUSER_ID,
        kind: TypeKind::Enum(labels),
    });
    transaction.create(Object::Type(definition.clone()))?;
    Ok(definition.value_type())
}

/// Begins a transaction and makes the plan's changes. The caller ends the transaction.
pub fn write(connection: &Connection, tx: Tx, plan: &Plan) -> Result<Transaction> {
    let transaction = connection.begin(TransactionOptions::default())?;
    transaction.set_lock_timeout(Some(LOCK_TIMEOUT));
    transaction.begin_statement();
    let mode = |alters| if alters { LockMode::AccessExclusive } else { LockMode::RowExclusive };
    let mut entries = open(&transaction, ENTRIES, mode(plan.adds_column))?;
    if plan.adds_column {
        let column = Column::new(format!("c{}", tx.0), create_enum(&transaction, tx)?);
        Arc::make_mut(&mut entries).columns.push(column);
        transaction.alter(Object::Table(entries.clone()))?;
    }
    let insert = |key, size| {
        let mut row = vec![Value::Int(key), Value::Bytea(payload(key, size).into())];
        row.resize(entries.columns.len(), Value::Null);
        transaction.insert(&entries, &row)?;
        // Emitting a message writes all pending changes to the log at once, as a chunk.
        if plan.chunked && chance::one_in(2) {
            transaction.emit_message(true, "chunk", &[])?;
        }
        if plan.is_slow {
            chance::pause(0..80);
        }
        Result::Ok(())
    };
    for (key, size) in (tx.first_key()..).zip(&plan.sizes) {
        if plan.rolls_back_savepoint {
            let savepoint = transaction.savepoint();
            insert(key, 200).and_then(|()| insert(tx.first_key() + KEYS_EACH - 1, 7))?;
            transaction.roll_back_to(&savepoint);
        }
        insert(key, *size)?;
    }

    let mut recent = open(&transaction, RECENT, mode(plan.truncates))?;
    if plan.truncates {
        transaction.truncate(&[recent], false, false)?;
        recent = open(&transaction, RECENT, LockMode::RowExclusive)?;
    }
    transaction.insert(&recent, &[Value::Int(tx.0.into()), Value::Null])?;

    let totals = open(&transaction, TOTALS, LockMode::RowExclusive)?;
    transaction.begin_statement();
    let (id, row) = all_rows(&transaction, &totals)?.swap_remove(lane(tx));
    let add = |row: &[Value], _| {
        Ok(Some(vec![row[0].clone(), Value::Int(integer(&row[1]) + i64::from(tx.0))]))
    };
    if transaction.update(&totals, id, row, add)?.is_none() {
        violate("a row of totals has gone");
    }
    if plan.deletes {
        // The transaction now holds the lock on its row of `totals`, so a new snapshot sees all
        // earlier transactions in the same lane.
        transaction.begin_statement();
        for (id, row) in all_rows(&transaction, &recent)? {
            let other = Tx(integer(&row[0]) as u32);
            if other != tx && lane(other) == lane(tx) {
                transaction.delete(&recent, id, row, |_| Ok(true))?;
            }
        }
    }
    transaction.end_statement();
    Ok(transaction)
}

fn lane(tx: Tx) -> usize {
    tx.0 as usize % LANES as usize
}

/// Reads all tables in one snapshot, after holding the snapshot for `hold`. Returns the visible
/// transactions in commit order, and checks that each is visible in full.
pub fn read(connection: &Connection, hold: Duration) -> Result<Vec<Tx>> {
    let options = TransactionOptions { isolation: Isolation::RepeatableRead, read_only: true };
    let transaction = connection.begin(options)?;
    transaction.set_lock_timeout(Some(LOCK_TIMEOUT));
    let open_all = || -> Result<Vec<_>> {
        [ENTRIES, RECENT, TOTALS]
            .iter()
            .map(|name| open(&transaction, name, LockMode::AccessShare))
            .collect()
    };
    // Open the tables twice. A primary must lock them before it takes the snapshot, and a standby
    // must look them up afterwards.
    open_all()?;
    transaction.begin_statement();
    wakeline_types::world::sleep(hold);
    let tables = open_all()?;
    for ty in tables[0].columns.iter().filter_map(|column| column.ty.user_type()) {
        if transaction.catalog(|catalog| catalog.type_definition(ty)).is_err() {
            violate(format_args!("a column's type {} has gone", ty.name()));
        }
    }
    let rows = |index: usize| all_rows(&transaction, &tables[index]);
    let entries = rows(0)?;
    let recent = rows(1)?;
    let totals = rows(2)?;

    let cluster = cluster();
    let mut by_commit = BTreeMap::<_, Vec<_>>::new();
    for (id, row) in &entries {
        let Value::Bytea(bytes) = &row[1] else { violate(format_args!("a read got {row:?}")) };
        by_commit.entry(id.commit()).or_default().push((integer(&row[0]), &**bytes));
    }
    let history = cluster.history.borrow();
    let seen: Vec<_> = by_commit.into_values().map(|entries| history.identify(&entries)).collect();
    let column = |rows: &[(_, Vec<Value>)], place: usize| -> Vec<i64> {
        rows.iter().map(|(_, row)| integer(&row[place])).collect()
    };
    let recent = column(&recent, 0);
    let totals = column(&totals, 1);
    let found = (tables[0].columns.len(), Others { recent, totals });
    let wanted = State::after(&history, &seen);
    let is_subscriber = crate::machine::node() == crate::subscription::MACHINE;
    let wanted = (if is_subscriber { FIRST_COLUMNS } else { wanted.columns }, wanted.others);
    if found != wanted {
        violate(format_args!("a read of {seen:?} found {found:?} in place of {wanted:?}"));
    }
    Ok(seen)
}

/// The keys of `recent` and the values of `totals`, in the order of their keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Others {
    pub recent: Vec<i64>,
    pub totals: Vec<i64>,
}

/// What a transaction does, besides inserting its entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// The number of columns in the transaction's entries.
    pub columns: usize,
    pub truncated: bool,
    pub written: Others,
    /// The keys deleted from `recent`.
    pub deleted: Vec<i64>,
}

/// What the tables must hold, apart from the rows of `entries`.
pub struct State {
    columns: usize,
    pub others: Others,
}

impl State {
    pub fn after(history: &History, commits: &[Tx]) -> State {
        let others = Others { recent: Vec::new(), totals: vec![0; LANES as usize] };
        let mut state = State { columns: FIRST_COLUMNS, others };
        commits.iter().for_each(|tx| drop(state.apply(*tx, history.plan(*tx))));
        state
    }

    pub fn apply(&mut self, tx: Tx, plan: &Plan) -> Effects {
        let Others { recent, totals } = &mut self.others;
        let key = i64::from(tx.0);
        self.columns += usize::from(plan.adds_column);
        if plan.truncates {
            recent.clear();
        }
        let is_deleted = |key: &mut i64| plan.deletes && lane(Tx(*key as u32)) == lane(tx);
        let deleted = recent.extract_if(.., is_deleted).collect();
        recent.insert(recent.partition_point(|other| *other < key), key);
        totals[lane(tx)] += key;
        let written = Others { recent: vec![key], totals: vec![totals[lane(tx)]] };
        Effects { columns: self.columns, truncated: plan.truncates, written, deleted }
    }
}
