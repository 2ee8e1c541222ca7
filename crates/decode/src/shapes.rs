//! Turns a transaction's changes into events, with each table as it was at the time.

use std::sync::Arc;

use foldhash::HashMap;
use wakeline_catalog::{Draft, Object, Publication, Sequence, Table, View};
use wakeline_engine::Engine;
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, Xid};
use wakeline_wal::{Change, Changes, ChunkRef, Kind, Reader};

use crate::{Consumer, Context, Edition, Event, Interests, RowChange, Transaction};

/// The savepoints whose changes a stream has sent, each with the position of its mark.
pub(crate) type Labels = Vec<(Lsn, Xid)>;

/// A chunk's changes, or those from where a [`send`](Shapes::send) of it stopped.
pub(crate) fn unsent_changes(
    reader: &mut Reader,
    chunk: ChunkRef,
    stopped_at: Option<Lsn>,
) -> Result<(Lsn, &[u8])> {
    let (start, changes) = reader.live_changes(chunk)?;
    let from = stopped_at.unwrap_or(start);
    Ok((from, &changes[from.bytes_since(start) as usize..]))
}

/// The catalog as it was at the change in hand.
pub(crate) struct Shapes {
    pub engine: Arc<Engine>,
    pub database: Oid,
    as_of: CommitNo,
    draft: Draft,
    edition: Edition,
    /// By space.
    tables: HashMap<Oid, Arc<Table>>,
    /// By counter.
    sequences: Option<HashMap<Oid, Arc<Sequence>>>,
}

impl Shapes {
    pub fn new(engine: Arc<Engine>, database: Oid) -> Shapes {
        Shapes {
            engine,
            database,
            as_of: CommitNo::default(),
            draft: Draft::default(),
            edition: Edition(1),
            tables: HashMap::default(),
            sequences: None,
        }
    }

    /// Moves on to a later commit. Each one between has been sent, or [passed](Self::pass_unread).
    pub fn stand_at(&mut self, as_of: CommitNo) {
        self.as_of = as_of;
    }

    /// Puts in place a transaction's own schema changes, and returns the last one's.
    pub fn swap_draft(&mut self, draft: Draft) -> Draft {
        if !draft.is_empty() || !self.draft.is_empty() {
            self.forget();
        }
        std::mem::replace(&mut self.draft, draft)
    }

    /// After a transaction's last change.
    pub fn drop_draft(&mut self) {
        if !self.draft.is_empty() {
            self.swap_draft(Draft::default());
        }
    }

    /// For a commit in this database whose schema changes, if it has any, were not just sent.
    pub fn pass_unread(&mut self, commit: CommitNo) {
        if self.engine.catalog().last_change() >= commit {
            self.forget();
        }
    }

    fn forget(&mut self) {
        self.edition.0 += 1;
        self.tables.clear();
        self.sequences = None;
    }

    fn catalog(&self) -> View<'_> {
        self.engine.catalog().view(self.as_of, Some(&self.draft))
    }

    pub fn context<'a>(&'a self, transaction: &'a Transaction, position: Lsn) -> Context<'a> {
        let Shapes { database, edition, .. } = *self;
        let (xid, catalog) = (transaction.xid, self.catalog());
        Context { transaction, position, xid, database, catalog, edition }
    }

    pub fn publications(&self) -> Vec<Arc<Publication>> {
        let all = self.catalog().objects().into_iter().filter_map(Object::into_publication);
        all.filter(|publication| publication.database == self.database).collect()
    }

    /// `None` for another database's, and for one that is not committed yet.
    pub fn sequence(&mut self, counter: Oid) -> Option<Arc<Sequence>> {
        if self.sequences.is_none() {
            let all = self.catalog().objects().into_iter().filter_map(Object::into_sequence);
            let ours = all.filter(|sequence| sequence.database == self.database);
            self.sequences = Some(ours.map(|sequence| (sequence.counter, sequence)).collect());
        }
        self.sequences.as_ref()?.get(&counter).cloned()
    }

    fn lacks(&self) -> Error {
        let as_of = self.as_of;
        Error::corrupt(format!(
            "the catalog as of commit {as_of} lacks an object that the log names"
        ))
    }

    /// Whether the consumer could want anything in a chunk, which is told without reading its body.
    pub fn is_wanted(
        &self,
        transaction: &Transaction,
        chunk: ChunkRef,
        reader: &mut Reader,
        consumer: &mut impl Consumer,
    ) -> Result<bool> {
        let header = reader.header(chunk.start)?;
        // A chunk's trailer does not list the tables that it rewrites. Only a transaction that has
        // changed a definition can be rewriting one.
        let Interests { rewrites, recomputed, .. } = consumer.interests();
        let wants_rewrites = rewrites || recomputed && !self.draft.is_empty();
        if Kind::of(&header)? != Kind::Chunk || wants_rewrites {
            return Ok(true);
        }
        let Some(spaces) = reader.chunk(&header)?.0.only_rows_of else { return Ok(true) };
        let context = self.context(transaction, chunk.start);
        for space in spaces {
            let Some(table) = context.catalog.table_in_space(space) else { return Ok(true) };
            if consumer.wants_table(&context, &table)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sends the changes in one record. A stream gives its `labels`, and its changes then carry them.
    /// Returns the position of the first that a full consumer was not sent.
    pub fn send(
        &mut self,
        transaction: &Transaction,
        (start, changes): (Lsn, &[u8]),
        mut labels: Option<&mut Labels>,
        consumer: &mut impl Consumer,
    ) -> Result<Option<Lsn>> {
        let present = |old| Some(old).filter(|old: &&[u8]| !old.is_empty());
        let last_label = labels.as_ref().and_then(|labels| labels.last());
        let mut xid = last_label.map_or(transaction.xid, |(_, label)| *label);
        for change in Changes::new(start, changes) {
            let (position, change) = change?;
            if position > start && consumer.is_full() {
                return Ok(Some(position));
            }
            let (space, row) = match change {
                Change::Insert { space, row, .. } => (space, RowChange::Insert { new: row }),
                Change::Update { space, identity, row, .. } => {
                    (space, RowChange::Update { old: present(identity), new: row })
                }
                Change::Delete { space, identity, .. } => {
                    (space, RowChange::Delete { old: present(identity) })
                }
                // The other such changes are an index's entries.
                Change::Rewrite { space, row, .. }
                    if let Interests { rewrites, recomputed, .. } = consumer.interests()
                        && (rewrites || recomputed)
                        && self
                            .catalog()
                            .table_in_space(space)
                            .is_some_and(|it| rewrites || it.recomputed) =>
                {
                    (space, RowChange::Insert { new: row })
                }
                Change::Rewrite { .. } | Change::Unindex { .. } | Change::Retire { .. } => continue,
                Change::Savepoint { xid: label } => {
                    if let Some(labels) = &mut labels {
                        xid = label;
                        if labels.last().is_none_or(|(_, last)| *last != label) {
                            labels.push((position, label));
                        }
                    }
                    continue;
                }
                other => {
                    self.send_other(transaction, (position, xid), other, consumer)?;
                    continue;
                }
            };
            let table = match self.tables.get(&space) {
                Some(table) => table,
                None => {
                    let table = self.catalog().table_in_space(space).ok_or_else(|| self.lacks())?;
                    self.tables.insert(space, table);
                    &self.tables[&space]
                }
            };
            let context = Context { xid, ..self.context(transaction, position) };
            consumer.consume(&context, Event::Row(table, row))?;
        }
        Ok(None)
    }

    /// Any change but a row's.
    fn send_other(
        &mut self,
        transaction: &Transaction,
        (position, xid): (Lsn, Xid),
        change: Change<'_>,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        let interests = consumer.interests();
        let mut tell = |shapes: &Shapes, event: Event<'_>| {
            consumer.consume(&Context { xid, ..shapes.context(transaction, position) }, event)
        };
        let (database, id, new) = match change {
            Change::Define { database, object, definition, .. } => {
                (database, object, Some(Object::decode(definition)?))
            }
            Change::Remove { database, object } => (database, object, None),
            Change::Truncate { tables, restart_identity, cascade } => {
                let tables = tables.iter().map(|id| self.catalog().object(*id)?.into_table());
                let tables = &tables.collect::<Option<Vec<_>>>().ok_or_else(|| self.lacks())?;
                return tell(self, Event::Truncate { tables, restart_identity, cascade });
            }
            Change::Message { prefix, content } => {
                let transactional = transaction.xid != Xid::default();
                return tell(self, Event::Message { transactional, prefix, content });
            }
            Change::Advance { sequence, reserved } if interests.sequences => {
                let found = self.catalog().object(sequence).and_then(Object::into_sequence);
                let sequence = &found.ok_or_else(|| self.lacks())?;
                return tell(self, Event::Sequence { transactional: true, sequence, reserved });
            }
            _ => return Ok(()),
        };
        let old = self.catalog().object(id);
        self.draft.edit(position.0, id, new.clone());
        self.forget();
        if interests.schema && database == self.database {
            tell(self, Event::Schema { old: old.as_ref(), new: new.as_ref() })?;
        }
        Ok(())
    }
}
