//! Reads a slot's log, a bounded step at a time.

use std::collections::HashMap;
use std::sync::Arc;

use wakeline_catalog::{Draft, Object, Table};
use wakeline_engine::{Connection, Engine};
use wakeline_slots::AcquiredSlot;
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState};
use wakeline_wal::{Change, Changes, Commit, HEADER_BYTES, Header, Kind, Reader, Record};

use crate::progress::Progress;
use crate::{Consumer, Event, RowChange, Transaction};

/// Some clients acknowledge, and resume from, a byte past what they were sent. No record is this
/// short, so the slack can hide none.
const SLACK_BYTES: u64 = HEADER_BYTES as u64 - 1;

pub struct Decoder {
    slot: AcquiredSlot,
    plugin: String,
    reader: Reader,
    /// The start of the next record, or of the commit that is being sent.
    next: Lsn,
    start: Lsn,
    confirmed: Lsn,
    /// The end of the last commit in this database that was read, sent or not.
    last_own_commit: Lsn,
    progress: Progress,
    shapes: Shapes,
    sending: Option<Sending>,
}

/// A transaction with chunks, part way through.
struct Sending {
    header: Header,
    commit: Commit,
    next_chunk: usize,
}

impl Decoder {
    /// Takes a slot, to send the transactions that end after `start` and after its confirmed position.
    pub fn open(connection: &Connection, slot: &str, start: Lsn) -> Result<Decoder> {
        let (engine, slot) =
            (connection.engine(), connection.engine().slots().acquire(slot, connection.backend())?);
        let (state, database) = (slot.state()?, connection.require_logical_decoding()?);
        let refuse =
            |message: String| Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        let (Some(logical), Some(restart), Some(catalog_xmin)) =
            (state.logical, state.restart_lsn, state.holds.catalog_xmin)
        else {
            return Err(refuse("cannot use physical replication slot for logical decoding".into()));
        };
        if logical.database != database {
            return Err(refuse(format!(
                "replication slot \"{}\" was not created in this database",
                slot.name()
            )));
        }
        let end = engine.wal().tip().end;
        if !engine.in_recovery() && start > end + SLACK_BYTES {
            return Err(refuse(format!("requested starting point {start} is ahead of the end of the log at {end}"))
                .hint("The position is from another cluster, or from commits that this server does not have."));
        }
        Ok(Decoder {
            slot,
            plugin: logical.plugin,
            reader: engine.wal().reader(),
            next: restart,
            start: start.max(logical.confirmed_flush),
            confirmed: logical.confirmed_flush,
            last_own_commit: Lsn::ZERO,
            progress: Progress::new(restart, catalog_xmin),
            shapes: Shapes {
                engine: engine.clone(),
                database,
                as_of: catalog_xmin,
                draft: Draft::default(),
                tables: HashMap::new(),
            },
            sending: None,
        })
    }

    /// The slot's plugin.
    pub fn plugin(&self) -> &str {
        &self.plugin
    }

    pub fn slot(&self) -> &AcquiredSlot {
        &self.slot
    }

    /// Every transaction that ends at or before this has been sent whole, or was not asked for.
    pub fn position(&self) -> Lsn {
        self.next.max(self.confirmed)
    }

    pub fn confirmed(&self) -> Lsn {
        self.confirmed
    }

    pub fn in_transaction(&self) -> bool {
        self.sending.is_some()
    }

    /// Moves the slot to `position`, or as near to it as has been read. It is saved shortly.
    pub fn acknowledge(&mut self, position: Lsn) -> Result<()> {
        self.confirmed = self.confirmed.max(position.min(self.position()));
        self.release(false)
    }

    /// Like [`acknowledge`](Self::acknowledge), for a position that may lie within the next record.
    pub(crate) fn skip_to(&mut self, position: Lsn) -> Result<()> {
        self.confirmed = self.confirmed.max(position);
        self.release(false)
    }

    /// Lets go of log with nothing for this database in it, though the consumer, having been sent
    /// nothing, may never acknowledge it.
    pub fn release_quiet_log(&mut self) -> Result<()> {
        let unheld = self
            .progress
            .newest()
            .restart
            .bytes_since(self.slot.state()?.restart_lsn.unwrap_or_default());
        let quiet = self.last_own_commit <= self.confirmed && self.sending.is_none();
        if quiet && unheld >= self.shapes.engine.wal().segments().size().bytes() {
            self.release(true)
        } else {
            Ok(())
        }
    }

    fn release(&mut self, all_read: bool) -> Result<()> {
        let mark =
            if all_read { self.progress.newest() } else { self.progress.settle(self.confirmed) };
        self.slot.confirm(self.confirmed, mark.restart, mark.catalog_xmin)
    }

    /// Deals with one record that ends by `limit`, or one chunk. Returns the bytes of log that it
    /// read, which are 0 only if there is no such record.
    pub fn step(&mut self, limit: Lsn, consumer: &mut impl Consumer) -> Result<u64> {
        // An invalid slot holds nothing, so whatever then went missing is only a symptom.
        self.try_step(limit, consumer).map_err(|error| self.slot.state().err().unwrap_or(error))
    }

    fn try_step(&mut self, limit: Lsn, consumer: &mut impl Consumer) -> Result<u64> {
        if let Some(sending) = self.sending.take() {
            return self.send_part(sending, consumer);
        }
        if self.next >= limit {
            return Ok(0);
        }
        let header = self.reader.header(self.next)?;
        if header.end() > limit {
            return Ok(0);
        }
        match Kind::of(&header)? {
            Kind::Startup => self.progress.all_aborted(),
            Kind::Chunk | Kind::Abort | Kind::Commit => match self.reader.record(&header)? {
                (Record::Chunk { database, xid }, _) if database == self.shapes.database => {
                    self.progress.chunk(xid, header.start)
                }
                (Record::Abort { xid }, _) => self.progress.ended(xid, None),
                (Record::Commit(commit), body) => {
                    let ours = commit.database == self.shapes.database;
                    self.last_own_commit = if ours { header.end() } else { self.last_own_commit };
                    if ours && header.end() > self.start {
                        let transaction = transaction(&header, &commit);
                        let first = commit.chunks.first().map_or(header.start, |chunk| chunk.start);
                        self.shapes.begin(commit.number);
                        consumer.consume(
                            &transaction,
                            first + HEADER_BYTES as u64,
                            Event::Begin,
                        )?;
                        if !commit.chunks.is_empty() {
                            return self
                                .send_part(Sending { header, commit, next_chunk: 0 }, consumer);
                        }
                        self.shapes.send(&transaction, header.payload_start(), body, consumer)?;
                        consumer.consume(&transaction, transaction.end, Event::Commit)?;
                    }
                    self.progress.ended(commit.xid, Some(commit.number));
                }
                _ => {}
            },
            _ => {}
        }
        Ok(self.pass(&header))
    }

    fn pass(&mut self, header: &Header) -> u64 {
        self.next = header.end();
        self.progress.reach(self.next);
        self.next.bytes_since(header.start)
    }

    fn send_part(&mut self, mut sending: Sending, consumer: &mut impl Consumer) -> Result<u64> {
        let transaction = transaction(&sending.header, &sending.commit);
        let Some(chunk) = sending.commit.chunks.get(sending.next_chunk) else {
            let (_, body) = self.reader.record(&sending.header)?;
            self.shapes.send(&transaction, sending.header.payload_start(), body, consumer)?;
            consumer.consume(&transaction, transaction.end, Event::Commit)?;
            self.progress.ended(transaction.xid, Some(sending.commit.number));
            return Ok(self.pass(&sending.header));
        };
        let header = self.reader.header(chunk.start)?;
        let live = self.reader.record(&header)?.1.get(..chunk.live_bytes as usize);
        let live = live.ok_or_else(|| {
            Error::corrupt(format!("the chunk at {} is shorter than its commit says", chunk.start))
        })?;
        self.shapes.send(&transaction, header.payload_start(), live, consumer)?;
        sending.next_chunk += 1;
        self.sending = Some(sending);
        Ok(header.end().bytes_since(header.start))
    }
}

fn transaction(header: &Header, commit: &Commit) -> Transaction {
    Transaction { xid: commit.xid, time: commit.time, end: header.end() }
}

/// The tables as they were at the change in hand.
struct Shapes {
    engine: Arc<Engine>,
    database: Oid,
    as_of: CommitNo,
    draft: Draft,
    /// By space.
    tables: HashMap<Oid, Arc<Table>>,
}

impl Shapes {
    fn begin(&mut self, commit: CommitNo) {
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

    fn send(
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
                Change::Rewrite { .. } | Change::Retire { .. } => continue,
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
