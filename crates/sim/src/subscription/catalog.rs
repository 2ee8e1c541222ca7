//! The publication and the subscription, written straight into the catalog.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{
    Actions, Object, PUBLIC, Publication, PublishedTable, ReplicationOrigin, SUPERUSER_ID,
    Streaming, SubscribedTable, Subscription, SubscriptionOptions, SyncState, Table, TwoPhaseState,
};
use wakeline_engine::{Connection, NewSlot, Transaction, TransactionOptions};
use wakeline_settings::SynchronousCommit;
use wakeline_sql::{ApplySession, SessionFactory, Statements, TableRules};
use wakeline_types::{Backend, Error, Lsn, Oid, Origin, Result};

use super::SLOT;
use crate::chance;
use crate::scheduler::violate;
use crate::tables::{self, ENTRIES, RECENT, TOTALS};

pub const PUBLICATION: &str = "workload";

/// In ascending order.
fn table_ids(transaction: &Transaction) -> [Oid; 3] {
    [ENTRIES, TOTALS, RECENT].map(|name| {
        let table = transaction.catalog(|all| all.relation(transaction.database(), PUBLIC, name));
        table.expect("the workload's tables have been made").id()
    })
}

/// Makes the publication and the slot, and returns the position from which that streams.
pub fn publish(connection: &Connection) -> Result<Lsn> {
    let transaction = connection.begin(TransactionOptions::default())?;
    // The subscriber cannot add columns without SQL, so it is sent only the first two.
    let published = |table| {
        let (id, columns) = (transaction.new_id()?, Some(vec![0, 1]));
        Ok(Arc::new(PublishedTable { id, table, columns, filter: None }))
    };
    let tables = table_ids(&transaction).into_iter().map(published).collect::<Result<_>>()?;
    transaction.create(Object::Publication(Arc::new(Publication {
        id: transaction.new_id()?,
        database: transaction.database(),
        name: PUBLICATION.into(),
        owner: SUPERUSER_ID,
        tables: Some(tables),
        schemas: Vec::new(),
        actions: Actions::all(),
        via_partition_root: false,
        generated_columns: false,
        relayed: None,
    })))?;
    transaction.commit(SynchronousCommit::Local)?;
    let new = NewSlot { failover: true, ..NewSlot::local(SLOT, "pgoutput") };
    let slot = connection.create_logical_slot(new)?;
    Ok(slot.logical.expect("the slot is logical").confirmed_flush)
}

/// Makes the tables, and a subscription whose origin stands at `position`.
pub fn subscribe(connection: &Connection, position: Lsn) -> Result<()> {
    tables::create(connection)?;
    let transaction = connection.begin(TransactionOptions::default())?;
    let (id, origin, database) =
        (transaction.new_id()?, transaction.new_id()?, transaction.database());
    let name = format!("pg_{id}");
    let entry =
        ReplicationOrigin { id: origin, name: name.clone(), log: None, marks_rows_after: None };
    transaction.create(Object::Origin(Arc::new(entry)))?;
    let options = SubscriptionOptions {
        slot_name: Some(SLOT.into()),
        streaming: chance::pick(&[Streaming::Off, Streaming::On, Streaming::Parallel]),
        two_phase: chance::pick(&[TwoPhaseState::Disabled, TwoPhaseState::Enabled]),
        ..SubscriptionOptions::default()
    };
    transaction.create(Object::Subscription(Arc::new(Subscription {
        id,
        database,
        name: SLOT.into(),
        owner: SUPERUSER_ID,
        origin,
        // The simulator picks the node to connect to, as if from a list of hosts.
        conninfo: "host=one,another".to_owned(),
        publications: vec![PUBLICATION.into()],
        enabled: true,
        skip: None,
        options,
    })))?;
    for table in table_ids(&transaction) {
        transaction.create(Object::SubscribedTable(Arc::new(SubscribedTable {
            id: transaction.new_id()?,
            database,
            subscription: id,
            table,
            state: SyncState::Ready,
            position: None,
            created: false,
            column_numbers: Default::default(),
        })))?;
    }
    let origin = Origin {
        id: origin,
        name: name.into(),
        position: Some(position),
        time: None,
        relayed: None,
    };
    transaction.set_origin(Some(origin))?;
    transaction.commit(SynchronousCommit::Local)
}

/// The workload's tables have no defaults and no checks, so applying their rows takes no SQL.
pub struct NoSql;

impl SessionFactory for NoSql {
    fn open(&self, _: &Arc<Backend>, _: &Subscription) -> Result<Box<dyn ApplySession>> {
        Ok(Box::new(NoSql))
    }
}

impl Statements for NoSql {
    fn execute(&mut self, _: &Rc<Transaction>, text: &str) -> Result<()> {
        violate(format_args!("the subscriber ran a statement: {text}"))
    }

    fn adopt(&mut self, transaction: &Rc<Transaction>, old: &Arc<Table>, new: Table) -> Result<()> {
        transaction.alter_and_index(old, Arc::new(new))
    }

    fn row_filter(
        &mut self,
        _: &Rc<Transaction>,
        _: &Table,
        text: &str,
    ) -> Result<wakeline_catalog::Filter> {
        violate(format_args!("the subscriber found the row filter {text}"))
    }

    fn tell(&mut self, notice: Error) {
        violate(format_args!("the subscriber warned: {notice}"))
    }
}

impl ApplySession for NoSql {
    fn rules(&self, _: &Rc<Transaction>, table: &Arc<Table>, _: &[usize]) -> Result<TableRules> {
        violate(format_args!("the subscriber found a default or a check in {}", table.name))
    }
}
