//! Reads a slot's log, a bounded step at a time.

use wakeline_engine::{Connection, SlotUse};
use wakeline_slots::AcquiredSlot;
use wakeline_timeline::Fork;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};
use wakeline_wal::{Commit, HEADER_BYTES, Header, Kind, Reader, Record};

use crate::progress::Progress;
use crate::shapes::Shapes;
use crate::{Consumer, Event, Transaction};

/// Some clients acknowledge, and resume from, a byte past what they were sent. No record is this
/// short, so the slack can hide none.
pub const SLACK_BYTES: u64 = HEADER_BYTES as u64 - 1;

/// What a slot is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A consumer's position, which may be from a lost branch, says where to start.
    Stream,
    Advance,
    Peek,
}

pub struct Decoder {
    slot: SlotUse,
    failover: bool,
    /// The slot's timeline when it was opened.
    timeline: TimelineId,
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
        Decoder::open_for(Purpose::Stream, connection, slot, start)
    }

    pub(crate) fn open_for(
        purpose: Purpose,
        connection: &Connection,
        slot: &str,
        start: Lsn,
    ) -> Result<Decoder> {
        let (engine, slot) =
            (connection.engine(), connection.use_slot(slot, purpose != Purpose::Peek)?);
        let (state, database) = (slot.slot().state()?, connection.require_logical_decoding()?);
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
                slot.slot().name()
            )));
        }
        let history = engine.wal().segments().history();
        if let Some(fork) = history.end_of(logical.timeline).filter(|_| purpose == Purpose::Stream)
        {
            refuse_lost_branch(fork, logical.confirmed_flush, start)?;
        }
        let end = engine.wal().tip().end;
        if !engine.in_recovery() && start > end + SLACK_BYTES {
            return Err(refuse(format!("requested starting point {start} is ahead of the end of the log at {end}"))
                .hint("The position is from another cluster, or from commits that this server does not have."));
        }
        Ok(Decoder {
            start: start.max(logical.confirmed_flush).max(slot.confirmed_above()),
            slot,
            failover: logical.failover,
            timeline: logical.timeline,
            plugin: logical.plugin,
            reader: engine.wal().reader(),
            next: restart,
            confirmed: logical.confirmed_flush,
            last_own_commit: Lsn::ZERO,
            progress: Progress::new(restart, catalog_xmin),
            shapes: Shapes::new(engine.clone(), database),
            sending: None,
        })
    }

    /// The slot's plugin.
    pub fn plugin(&self) -> &str {
        &self.plugin
    }

    pub fn slot(&self) -> &AcquiredSlot {
        self.slot.slot()
    }

    pub fn is_failover(&self) -> bool {
        self.failover
    }

    /// The newest timeline that the slot had been streamed from when it was opened.
    pub fn first_timeline(&self) -> TimelineId {
        self.timeline
    }

    /// Notes that positions on `timeline`, which comes after `fork`, are about to be sent.
    /// Returns whether a crash or a failover would now keep that note.
    pub fn enter_timeline(&mut self, fork: &Fork, timeline: TimelineId) -> Result<bool> {
        let mut state = self.slot().state()?;
        if let Some(logical) = state.logical.as_mut().filter(|logical| logical.timeline < timeline)
        {
            refuse_lost_branch(fork, self.confirmed, self.start)?;
            logical.timeline = timeline;
            self.slot.advance(|slot| slot.catch_up_with(&state))?;
            self.slot().save()?;
        }
        let saved = self.slot().saved_state()?.and_then(|saved| saved.logical);
        Ok(!self.failover || saved.is_some_and(|saved| saved.timeline >= timeline))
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
            .bytes_since(self.slot().state()?.restart_lsn.unwrap_or_default());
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
        self.slot.advance(|slot| slot.confirm(self.confirmed, mark.restart, mark.catalog_xmin))
    }

    /// Deals with one record that ends by `limit`, or one chunk. Returns the bytes of log that it
    /// read, which are 0 only if there is no such record.
    pub fn step(&mut self, limit: Lsn, consumer: &mut impl Consumer) -> Result<u64> {
        // An invalid slot holds nothing, so whatever then went missing is only a symptom.
        self.try_step(limit, consumer).map_err(|error| self.slot().state().err().unwrap_or(error))
    }

    fn try_step(&mut self, limit: Lsn, consumer: &mut impl Consumer) -> Result<u64> {
        if let Some(sending) = self.sending.take() {
            return self.send_part(sending, consumer);
        }
        let limit = limit.min(self.slot.readable_end());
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

/// A slot that has sent nothing from beyond `fork` cannot have given its consumer a position there.
fn refuse_lost_branch(fork: &Fork, confirmed: Lsn, start: Lsn) -> Result<()> {
    if confirmed <= fork.position && start > fork.position + SLACK_BYTES {
        Err(lost_branch(fork, start))
    } else {
        Ok(())
    }
}

/// The error for a consumer that has commits which a failover took back.
pub fn lost_branch(fork: &Fork, start: Lsn) -> Error {
    let Fork { parent, position, .. } = fork;
    let message = format!(
        "requested starting point {start} is on a lost branch: timeline {parent} ended at {position}"
    );
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("A failover took back the transactions that were received after that position.")
        .hint(format!("Trying again cannot help. Undo those transactions and start at {position}, or copy the data anew."))
}

fn transaction(header: &Header, commit: &Commit) -> Transaction {
    Transaction { xid: commit.xid, time: commit.time, end: header.end() }
}
