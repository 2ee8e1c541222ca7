//! Turns a transaction's changes into events, with each table as it was at the time.

use std::collections::HashMap;
use std::sync::Arc;

use wakeline_catalog::{Draft, Object, Table};
use wakeline_engine::Engine;
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result};
use wakeline_wal::{Change, Changes};

use crate::{Consumer, Event, RowChange, Transaction};

/// The tables as they were at the change in hand.
pub(crate) struct Shapes {
    pub engine: Arc<Engine>,
    pub database: Oid,
    as_of: CommitNo,
    draft: Draft,
    /// By space.
    tables: HashMap<Oid, Arc<Table>>,
}

impl Shapes {
    pub fn new(engine: Arc<Engine>, database: Oid) -> Shapes {
        Shapes {
            engine,
            database,
            as_of: CommitNo::default(),
            draft: Draft::default(),
            tables: HashMap::new(),
        }
    }

    pub fn begin(&mut self, commit: CommitNo) {
        // Every change to this database's catalog passes through `send`, which empties the cache.
        if !self.draft.is_empty() {
            self.draft = Draft::default();
        }
        self.as_of = commit.previous();
    }

    fn lookup(
        &self,
        find: impl FnOnce(wakeline_catalog::View<'_>) -> Option<Arc<Table>>,
    ) -> Result<Arc<Table>> {
        find(self.engine.catalog().view(self.as_of, Some(&self.draft))).ok_or_else(|| {
            Error::corrupt(format!(
                "the catalog as of commit {} lacks a table that the log names",
                self.as_of
            ))
        })
    }

    pub fn send(
        &mut self,
        transaction: &Transaction,
        start: Lsn,
        changes: &[u8],
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        let present = |old| Some(old).filter(|old: &&[u8]| !old.is_empty());
        for change in Changes::new(start, changes) {
            let (position, change) = change?;
            let (space, row) = match change {
                Change::Insert { space, row, .. } => (space, RowChange::Insert { new: row }),
                Change::Update { space, identity, row, .. } => {
                    (space, RowChange::Update { old: present(identity), new: row })
                }
                Change::Delete { space, identity, .. } => {
                    (space, RowChange::Delete { old: present(identity) })
                }
                Change::Truncate { tables, restart_identity, cascade } => {
                    let tables = tables
                        .iter()
                        .map(|id| self.lookup(|catalog| catalog.object(*id)?.into_table()));
                    let tables = &tables.collect::<Result<Vec<_>>>()?;
                    consumer.consume(
                        transaction,
                        position,
                        Event::Truncate { tables, restart_identity, cascade },
                    )?;
                    continue;
                }
                Change::Define { object, definition, .. } => {
                    self.edit(position, object, Some(Object::decode(definition)?));
                    continue;
                }
                Change::Remove { object, .. } => {
                    self.edit(position, object, None);
                    continue;
                }
                Change::Rewrite { .. } | Change::Unindex { .. } | Change::Retire { .. } => continue,
            };
            let table = match self.tables.get(&space) {
                Some(table) => table,
                None => {
                    let table = self.lookup(|catalog| catalog.table_in_space(space))?;
                    &*self.tables.entry(space).or_insert(table)
                }
            };
            consumer.consume(transaction, position, Event::Row(table, row))?;
        }
        Ok(())
    }

    fn edit(&mut self, position: Lsn, id: Oid, object: Option<Object>) {
        self.draft.edit(position.0, id, object);
        self.tables.clear();
    }
}
