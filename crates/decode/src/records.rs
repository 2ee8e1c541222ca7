//! Turns each record of the log into events for a consumer.

use std::collections::{HashMap, VecDeque};

use wakeline_types::{CommitNo, Lsn, Oid, Origin, Result, Timestamp, Xid};
use wakeline_wal::{ChunkRef, Commit, HEADER_BYTES, Header, Kind, Prepare, Reader, Record};

use crate::progress::Progress;
use crate::shapes::{Shapes, unsent_changes};
use crate::streams::{Outlet, Streams};
use crate::{CatalogAt, Consumer, Event, LogSource, Transaction, TwoPhase};

pub(crate) struct Records<K> {
    log: Box<dyn LogSource>,
    reader: Reader,
    /// Records that end at or before this are not sent. They are read only to find the transactions
    /// that are still open.
    pub start: Lsn,
    /// The position from which the slot decodes two-phase commits, if it does.
    pub two_phase_at: Option<Lsn>,
    /// The end of the last record that could produce an event, whether or not it was sent.
    pub last_relevant_end: Lsn,
    /// The commits that have been decoded since this was last reset.
    pub committed_count: u64,
    pub progress: Progress,
    shapes: Shapes<K>,
    streams: Streams,
    prepared: HashMap<Xid, (Header, Prepare)>,
    sending: Option<Sending>,
}

/// How far the current record has been decoded.
pub(crate) enum Outcome {
    Done,
    /// This many bytes were decoded, and the same record must be passed to `read` again.
    Partly(u64),
}

/// A transaction that is part way through being sent whole.
struct Sending {
    transaction: Transaction,
    /// The chunks that remain to be sent. The changes in the commit record count as the last chunk.
    chunks: VecDeque<ChunkRef>,
    /// Where sending stopped within the first chunk, because the consumer was full.
    stopped_at: Option<Lsn>,
    ending: Ending,
}

enum Ending {
    Commit(CommitNo),
    Prepare {
        gid: String,
    },
    /// The transaction was prepared before the slot decoded two-phase commits, and has now
    /// committed.
    PrepareAndCommit {
        gid: String,
        commit: Transaction,
        number: CommitNo,
    },
}

fn transaction(header: &Header, xid: Xid, time: Timestamp, origin: Option<Origin>) -> Transaction {
    let time = origin.as_ref().and_then(|origin| origin.time).unwrap_or(time);
    let origin = origin.and_then(Origin::for_consumers);
    Transaction { xid, time, last_record: header.start, end: header.end(), origin }
}

fn own_changes(commit: &Header, body: &[u8]) -> ChunkRef {
    ChunkRef { start: commit.start, live_bytes: body.len() as u32 }
}

fn as_prepared((header, prepare): &(Header, Prepare)) -> Transaction {
    transaction(header, prepare.xid, prepare.time, prepare.origin.clone())
}

/// As in PostgreSQL, a prepared transaction that changed nothing is not sent.
fn has_changes(prepare: &Prepare) -> bool {
    !prepare.chunks.is_empty()
}

impl<K: CatalogAt> Records<K> {
    pub fn new(log: Box<dyn LogSource>, shapes: Shapes<K>, progress: Progress, start: Lsn) -> Self {
        Records {
            reader: log.reader(),
            log,
            start,
            two_phase_at: None,
            last_relevant_end: Lsn::ZERO,
            committed_count: 0,
            progress,
            shapes,
            streams: Streams::default(),
            prepared: HashMap::new(),
            sending: None,
        }
    }

    pub fn header(&mut self, start: Lsn) -> Result<Header> {
        self.reader.header(start)
    }

    pub fn in_transaction(&self) -> bool {
        self.sending.is_some()
    }

    fn streams_and_outlet<'a, C>(
        &'a mut self,
        header: &Header,
        consumer: &'a mut C,
    ) -> (&'a mut Streams, Outlet<'a, K, C>) {
        let Records { log, streams, shapes, reader, .. } = self;
        (streams, Outlet { log: &**log, shapes, reader, consumer, at: header.start })
    }

    fn send_event(
        &self,
        transaction: &Transaction,
        event: Event<'_>,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        consumer.consume(&self.shapes.context(transaction, transaction.end), event)
    }

    fn is_wanted(&self, transaction: &Transaction, consumer: &impl Consumer) -> bool {
        transaction.end > self.start
            && transaction.origin.as_ref().is_none_or(|origin| consumer.wants_origin(origin))
    }

    /// The position from which this consumer is sent transactions at their prepare.
    fn two_phase_at(&self, consumer: &impl Consumer) -> Option<Lsn> {
        self.two_phase_at.filter(|_| consumer.interests().two_phase != TwoPhase::Never)
    }

    pub fn read(&mut self, header: &Header, consumer: &mut impl Consumer) -> Result<Outcome> {
        if let Some(sending) = self.sending.take() {
            return self.send_part(sending, consumer);
        }
        self.shapes.advance_to(self.progress.last_commit());
        let record = match Kind::of(header)? {
            Kind::Chunk => return self.chunk(header, consumer),
            Kind::Sequence if !consumer.interests().sequences => return Ok(Outcome::Done),
            Kind::Padding | Kind::Slots | Kind::Roster | Kind::Horizon => return Ok(Outcome::Done),
            _ => self.reader.record(header)?,
        };
        match record {
            (Record::Commit(commit), _) if commit.database != self.shapes.database => {
                self.progress.ended(commit.xid, Some(commit.number));
            }
            // The common case, in which the record is read once.
            (Record::Commit(Commit { xid, number, time, chunks, origin: None, .. }), body)
                if chunks.is_empty()
                    && header.end() > self.start
                    && !self.prepared.contains_key(&xid) =>
            {
                let transaction = transaction(header, xid, time, None);
                let first = header.payload_start();
                consumer.consume(&self.shapes.context(&transaction, first), Event::Begin)?;
                let stopped_at = self.shapes.send(&transaction, (first, body), None, consumer)?;
                if stopped_at.is_some() {
                    let chunks = [own_changes(header, body)].into();
                    let ending = Ending::Commit(number);
                    self.sending = Some(Sending { transaction, chunks, stopped_at, ending });
                    return Ok(Outcome::Partly(body.len() as u64));
                }
                self.send_event(&transaction, Event::Commit, consumer)?;
                self.committed(&transaction, number);
            }
            (Record::Commit(commit), body) => {
                let last = own_changes(header, body);
                return self.commit(header, commit, last, consumer);
            }
            (Record::Prepare(prepare), _) if prepare.database == self.shapes.database => {
                return self.prepare(header, prepare, consumer);
            }
            (Record::RollbackPrepared { xid, time, origin }, _) => {
                self.roll_back_prepared(header, transaction(header, xid, time, origin), consumer)?
            }
            (Record::Rollback { xid, from, at_label }, _) => {
                let (streams, mut outlet) = self.streams_and_outlet(header, consumer);
                streams.roll_back(xid, (from, at_label), &mut outlet)?;
            }
            (Record::Abort { xid }, _) => {
                self.progress.ended(xid, None);
                let (streams, mut outlet) = self.streams_and_outlet(header, consumer);
                streams.abort(xid, &mut outlet)?;
            }
            (Record::Startup { .. }, _) => {
                let Records { log, streams, shapes, reader, prepared, progress, .. } = self;
                let survives = |xid| prepared.contains_key(&xid);
                progress.abort_all(survives);
                streams.abort_all(
                    survives,
                    &mut Outlet { log: &**log, shapes, reader, consumer, at: header.start },
                )?;
            }
            (Record::Message { database, origin }, _) if database == self.shapes.database => {
                self.message(header, origin, consumer)?
            }
            (Record::Sequence { counter, reserved }, _) => {
                self.advance(header, counter, reserved, consumer)?
            }
            _ => {}
        }
        Ok(Outcome::Done)
    }

    fn chunk(&mut self, header: &Header, consumer: &mut impl Consumer) -> Result<Outcome> {
        let (chunk, body_bytes) = self.reader.chunk(header)?;
        if chunk.database != self.shapes.database {
            return Ok(Outcome::Done);
        }
        let xid = chunk.xid;
        self.progress.opened(xid, header.start);
        if consumer.interests().streaming {
            self.streams.add_chunk(header, chunk, body_bytes);
            if header.end() > self.start {
                let (streams, mut outlet) = self.streams_and_outlet(header, consumer);
                if let bytes @ 1.. = streams.send_due(xid, &mut outlet)? {
                    return Ok(Outcome::Partly(bytes));
                }
            }
        }
        Ok(Outcome::Done)
    }

    fn commit(
        &mut self,
        header: &Header,
        commit: Commit,
        last: ChunkRef,
        consumer: &mut impl Consumer,
    ) -> Result<Outcome> {
        let Commit { xid, number, time, mut chunks, origin, .. } = commit;
        let committing = transaction(header, xid, time, origin);
        let changes_anything =
            self.prepared.get(&xid).is_none_or(|(_, prepare)| has_changes(prepare));
        let wanted = changes_anything && self.is_wanted(&committing, consumer);
        let two_phase = self.two_phase_at(consumer).zip(self.prepared.get(&xid));
        match two_phase {
            _ if !wanted => self.abort_stream(header, xid, consumer)?,
            Some((at, (record, Prepare { gid, .. }))) if record.start >= at => {
                self.send_event(&committing, Event::CommitPrepared { gid }, consumer)?
            }
            Some((_, prepared)) => {
                let preparing = as_prepared(prepared);
                let gid = prepared.1.gid.clone();
                self.abort_stream(header, xid, consumer)?;
                let ending = Ending::PrepareAndCommit { gid, commit: committing, number };
                return self.send_whole(preparing, chunks, ending, consumer);
            }
            None => {
                let (streams, mut outlet) = self.streams_and_outlet(header, consumer);
                if let bytes @ 1.. = streams.send_rest(xid, Some(last), &mut outlet)? {
                    return Ok(Outcome::Partly(bytes));
                }
                if !streams.finish(xid) {
                    chunks.push(last);
                    return self.send_whole(committing, chunks, Ending::Commit(number), consumer);
                }
                self.send_event(&committing, Event::StreamCommit, consumer)?;
            }
        }
        self.shapes.skip_commit(number);
        self.committed(&committing, number);
        Ok(Outcome::Done)
    }

    fn committed(&mut self, transaction: &Transaction, number: CommitNo) {
        self.shapes.drop_draft();
        self.progress.ended(transaction.xid, Some(number));
        if !self.prepared.is_empty() {
            self.prepared.remove(&transaction.xid);
        }
        self.last_relevant_end = transaction.end;
        self.committed_count += 1;
    }

    fn abort_stream(
        &mut self,
        header: &Header,
        xid: Xid,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        let (streams, mut outlet) = self.streams_and_outlet(header, consumer);
        streams.abort(xid, &mut outlet)
    }

    fn prepare(
        &mut self,
        header: &Header,
        prepare: Prepare,
        consumer: &mut impl Consumer,
    ) -> Result<Outcome> {
        let xid = prepare.xid;
        let gid = prepare.gid.clone();
        let chunks = prepare.chunks.clone();
        let prepared = (*header, prepare);
        let preparing = as_prepared(&prepared);
        self.progress.opened(xid, header.start);
        let changes_anything = has_changes(&prepared.1);
        self.prepared.insert(xid, prepared);
        if !changes_anything || self.two_phase_at(consumer).is_none_or(|at| header.start < at) {
            return Ok(Outcome::Done);
        }
        self.last_relevant_end = header.end();
        if !self.is_wanted(&preparing, consumer) {
            return self.abort_stream(header, xid, consumer).map(|()| Outcome::Done);
        }
        let (streams, mut outlet) = self.streams_and_outlet(header, consumer);
        if let bytes @ 1.. = streams.send_rest(xid, None, &mut outlet)? {
            return Ok(Outcome::Partly(bytes));
        }
        if !streams.finish(xid) {
            return self.send_whole(preparing, chunks, Ending::Prepare { gid }, consumer);
        }
        self.send_event(&preparing, Event::StreamPrepare { gid: &gid }, consumer)
            .map(|()| Outcome::Done)
    }

    fn roll_back_prepared(
        &mut self,
        header: &Header,
        rolling_back: Transaction,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        self.progress.ended(rolling_back.xid, None);
        self.abort_stream(header, rolling_back.xid, consumer)?;
        let Some(prepared) = self.prepared.remove(&rolling_back.xid) else { return Ok(()) };
        self.last_relevant_end = header.end();
        let changes_anything = has_changes(&prepared.1) && self.two_phase_at(consumer).is_some();
        if !changes_anything || !self.is_wanted(&rolling_back, consumer) {
            return Ok(());
        }
        let Transaction { end: prepare_end, time: prepare_time, .. } = as_prepared(&prepared);
        let event = Event::RollbackPrepared { gid: &prepared.1.gid, prepare_end, prepare_time };
        self.send_event(&rolling_back, event, consumer)
    }

    fn send_whole(
        &mut self,
        transaction: Transaction,
        chunks: Vec<ChunkRef>,
        ending: Ending,
        consumer: &mut impl Consumer,
    ) -> Result<Outcome> {
        let first = chunks.first().map_or(transaction.last_record, |chunk| chunk.start);
        let begin = match &ending {
            Ending::Commit(_) => Event::Begin,
            Ending::Prepare { gid } | Ending::PrepareAndCommit { gid, .. } => {
                Event::BeginPrepare { gid }
            }
        };
        consumer.consume(&self.shapes.context(&transaction, first + HEADER_BYTES as u64), begin)?;
        self.send_part(
            Sending { transaction, chunks: chunks.into(), stopped_at: None, ending },
            consumer,
        )
    }

    fn send_part(&mut self, mut sending: Sending, consumer: &mut impl Consumer) -> Result<Outcome> {
        let transaction = &sending.transaction;
        let shapes = &mut self.shapes;
        if let Some(&chunk) = sending.chunks.front() {
            let from = sending.stopped_at;
            if from.is_some() || shapes.is_wanted(transaction, chunk, &mut self.reader, consumer)? {
                let changes = unsent_changes(&mut self.reader, chunk, from)?;
                sending.stopped_at = shapes.send(transaction, changes, None, consumer)?;
            }
            if sending.stopped_at.is_none() {
                sending.chunks.pop_front();
            }
            if !sending.chunks.is_empty() {
                self.sending = Some(sending);
                return Ok(Outcome::Partly(HEADER_BYTES as u64 + u64::from(chunk.live_bytes)));
            }
        }
        match &sending.ending {
            Ending::Commit(number) => {
                self.send_event(transaction, Event::Commit, consumer)?;
                self.committed(transaction, *number);
            }
            Ending::Prepare { gid } => {
                self.send_event(transaction, Event::Prepare { gid }, consumer)?;
                self.shapes.drop_draft();
            }
            Ending::PrepareAndCommit { gid, commit, number } => {
                self.send_event(transaction, Event::Prepare { gid }, consumer)?;
                self.send_event(commit, Event::CommitPrepared { gid }, consumer)?;
                self.committed(commit, *number);
            }
        }
        Ok(Outcome::Done)
    }

    fn message(
        &mut self,
        header: &Header,
        origin: Option<Origin>,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        self.last_relevant_end = header.end();
        let outside = transaction(header, Xid::default(), Timestamp::default(), origin);
        if !self.is_wanted(&outside, consumer) {
            return Ok(());
        }
        // The message takes the record's end as its position, so that acknowledging that position
        // passes it.
        let message = (header.end(), self.reader.record(header)?.1);
        self.shapes.send(&outside, message, None, consumer).map(drop)
    }

    fn advance(
        &mut self,
        header: &Header,
        counter: Oid,
        reserved: i64,
        consumer: &mut impl Consumer,
    ) -> Result<()> {
        if header.end() <= self.start {
            return Ok(());
        }
        let Some(sequence) = &self.shapes.sequence(counter) else { return Ok(()) };
        self.last_relevant_end = header.end();
        let outside = transaction(header, Xid::default(), Timestamp::default(), None);
        self.send_event(
            &outside,
            Event::Sequence { transactional: false, sequence, reserved },
            consumer,
        )
    }
}
