//! Turns a transaction's changes into events, with each table as it was at the time.

use std::sync::Arc;

use foldhash::HashMap;
use wakeline_catalog::{Draft, Object, Publication, Sequence, Table, View};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, Xid};
use wakeline_value::row::Positions;
use wakeline_wal::{Change, Changes, ChunkRef, Kind, Reader, RowAction};

use crate::{CatalogAt, Consumer, Context, Edition, Event, Interests, RowChange, Transaction};

/// The savepoints whose changes a stream has sent, each with the position at which it was logged.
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

/// The catalog as it was at the current change, with caches of its tables and sequences.
///
/// The source is a type parameter because every row takes a view of it.
pub(crate) struct Shapes<K> {
    source: Arc<K>,
    pub database: Oid,
    as_of: CommitNo,
    draft: Draft,
    edition: Edition,
    /// Keyed by the table's space. A table that is kept from consumers is `None`.
    tables: HashMap<Oid, Option<Arc<Table>>>,
    /// Keyed by the sequence's counter.
    sequences: Option<HashMap<Oid, Arc<Sequence>>>,
}

impl<K: CatalogAt> Shapes<K> {
    pub fn new(source: Arc<K>, database: Oid) -> Self {
        Shapes {
            source,
            database,
            as_of: CommitNo::default(),
            draft: Draft::default(),
            edition: Edition(1),
            tables: HashMap::default(),
            sequences: None,
        }
    }

    /// Moves on to a later commit. Each commit in between must have been sent or
    /// [skipped](Self::skip_commit).
    pub fn advance_to(&mut self, as_of: CommitNo) {
        self.as_of = as_of;
    }

    /// Installs a transaction's own schema changes, and returns those that were installed before.
    pub fn swap_draft(&mut self, draft: Draft) -> Draft {
        if !draft.is_empty() || !self.draft.is_empty() {
            self.clear_caches();
        }
        std::mem::replace(&mut self.draft, draft)
    }

    /// Discards the transaction's own schema changes. Call it after the transaction's last change.
    pub fn drop_draft(&mut self) {
        if !self.draft.is_empty() {
            self.swap_draft(Draft::default());
        }
    }

    /// Clears the caches if `commit` may have changed the catalog. Call it for a commit in this
    /// database whose changes were not just sent.
    pub fn skip_commit(&mut self, commit: CommitNo) {
        if self.source.last_change() >= commit {
            self.clear_caches();
        }
    }

    fn clear_caches(&mut self) {
        self.edition.0 += 1;
        self.tables.clear();
        self.sequences = None;
    }

    fn catalog(&self) -> View<'_> {
        self.source.view_at(self.as_of, &self.draft)
    }

    pub fn context<'a>(&'a self, transaction: &'a Transaction, position: Lsn) -> Context<'a> {
        let Shapes { database, edition, .. } = *self;
        let xid = transaction.xid;
        let catalog = self.catalog();
        Context {
            transaction,
            position,
            xid,
            database,
            catalog,
            edition,
            unchanged: Positions::default(),
        }
    }

    pub fn publications(&self) -> Vec<Arc<Publication>> {
        let all = self.catalog().objects().into_iter().filter_map(Object::into_publication);
        all.filter(|publication| publication.database == self.database).collect()
    }

    /// Finds a sequence by its counter. Returns `None` if it is in another database or is not
    /// committed yet.
    pub fn sequence(&mut self, counter: Oid) -> Option<Arc<Sequence>> {
        if self.sequences.is_none() {
            let all = self.catalog().objects().into_iter().filter_map(Object::into_sequence);
            let ours = all.filter(|it| {
                it.database == self.database && !wakeline_catalog::is_temporary(&it.schema)
            });
            self.sequences = Some(ours.map(|sequence| (sequence.counter, sequence)).collect());
        }
        self.sequences.as_ref()?.get(&counter).cloned()
    }

    fn missing_object(&self) -> Error {
        let as_of = self.as_of;
        Error::corrupt(format!(
            "the catalog as of commit {as_of} lacks an object that the log names"
        ))
    }

    /// Whether the consumer could want anything in a chunk. This reads only the chunk's trailer.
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
            if table.is_streamed() && consumer.wants_table(&context, &table)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sends the changes in one record. A stream passes its `labels`, and each change then carries
    /// its savepoint's id. If the consumer fills up, returns the position of the first unsent
    /// change.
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
            let mut unchanged = Positions::default();
            let (space, row) = match change {
                Change::Insert { space, row, .. } => (space, RowChange::Insert { new: row }),
                Change::Update { space, identity, row, .. } => {
                    (space, RowChange::Update { old: present(identity), new: row })
                }
                Change::Delete { space, identity, .. } => {
                    (space, RowChange::Delete { old: present(identity) })
                }
                Change::Relayed { space, action, identity, row, unchanged: left_out } => {
                    unchanged = Positions(left_out);
                    match action {
                        RowAction::Insert => (space, RowChange::Insert { new: row }),
                        RowAction::Update => {
                            (space, RowChange::Update { old: present(identity), new: row })
                        }
                        RowAction::Delete => (space, RowChange::Delete { old: present(identity) }),
                    }
                }
                // A rewrite in a space that is not a table's is an index entry, and is skipped
                // below.
                Change::Rewrite { space, row, .. }
                    if let Interests { rewrites, recomputed, .. } = consumer.interests()
                        && (rewrites || recomputed)
                        && self.catalog().table_in_space(space).is_some_and(|it| {
                            it.mirror.is_none() && (rewrites || it.recomputed)
                        }) =>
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
                    let table = self
                        .catalog()
                        .table_in_space(space)
                        .ok_or_else(|| self.missing_object())?;
                    self.tables.insert(space, Some(table).filter(|it| it.is_streamed()));
                    &self.tables[&space]
                }
            };
            if let Some(table) = table {
                let context = Context { xid, unchanged, ..self.context(transaction, position) };
                consumer.consume(&context, Event::Row(table, row))?;
            }
        }
        Ok(None)
    }

    /// Sends a change that is not a row change.
    fn send_other(
        &mut self,
        transaction: &Transaction,
        (position, xid): (Lsn, Xid),
        change: Change<'_>,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        let interests = consumer.interests();
        let mut send_event = |shapes: &Self, event: Event<'_>| {
            consumer.consume(&Context { xid, ..shapes.context(transaction, position) }, event)
        };
        let (database, id, new) = match change {
            Change::Define { database, object, definition, .. } => {
                (database, object, Some(Object::decode(definition)?))
            }
            Change::Remove { database, object } => (database, object, None),
            Change::Truncate { tables, restart_identity, cascade } => {
                let tables = tables.iter().map(|id| self.catalog().object(*id)?.into_table());
                let mut tables =
                    tables.collect::<Option<Vec<_>>>().ok_or_else(|| self.missing_object())?;
                tables.retain(|table| table.is_streamed());
                if tables.is_empty() {
                    return Ok(());
                }
                let tables = &tables;
                return send_event(self, Event::Truncate { tables, restart_identity, cascade });
            }
            Change::Message { prefix, content } => {
                let transactional = transaction.xid != Xid::default();
                return send_event(self, Event::Message { transactional, prefix, content });
            }
            Change::Advance { sequence, reserved } if interests.sequences => {
                let found = self.catalog().object(sequence).and_then(Object::into_sequence);
                let sequence = &found.ok_or_else(|| self.missing_object())?;
                return send_event(
                    self,
                    Event::Sequence { transactional: true, sequence, reserved },
                );
            }
            _ => return Ok(()),
        };
        let old = self.catalog().object(id);
        self.draft.edit(position.0, id, new.clone());
        self.clear_caches();
        let is_streamed = old.iter().chain(&new).all(Object::is_streamed);
        if interests.schema && database == self.database && is_streamed {
            send_event(self, Event::Schema { old: old.as_ref(), new: new.as_ref() })?;
        }
        Ok(())
    }
}
