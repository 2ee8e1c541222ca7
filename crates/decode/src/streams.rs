//! Sending large transactions while they run.
//!
//! A stream predicts what the commit will hold. Whenever the prediction may be wrong, the stream is
//! aborted and starts again, so the consumer ends up with the same changes as without streaming.

use std::collections::BTreeMap;
use std::sync::Arc;

use wakeline_catalog::{Draft, Publication};
use wakeline_engine::CHUNK_BYTES;
use wakeline_types::{Lsn, Origin, Result, Timestamp, Xid};
use wakeline_wal::{Chunk, ChunkRef, HEADER_BYTES, Header, Reader};

use crate::shapes::{Labels, Shapes, unsent_changes};
use crate::{CatalogAt, Consumer, Context, Event, LogSource, Transaction};

/// The open transactions that have chunks. It is empty unless the consumer asks for streaming.
#[derive(Default)]
pub(crate) struct Streams(BTreeMap<Xid, Stream>);

#[derive(Default)]
struct Stream {
    chunks: Vec<ChunkRef>,
    origin: Option<Origin>,
    /// The approximate size of the chunks that are not yet `passed`.
    unsent_bytes: usize,
    /// How many chunks have been sent, or skipped as unwanted.
    passed: usize,
    /// Where sending stopped within the next chunk, because the consumer was full. The rest of that
    /// chunk is sent before another record is read.
    stopped_at: Option<Lsn>,
    /// Whether the consumer has been sent a block of this stream.
    begun: bool,
    /// The value of [`LogSource::table_copies_begun`] at the stream's first block.
    copies_begun: u64,
    draft: Draft,
    labels: Labels,
    /// The publications that the sent chunks were filtered by.
    publications: Vec<Arc<Publication>>,
}

/// The parts of the decoder that a stream needs in order to send.
pub(crate) struct Outlet<'a, K, C> {
    pub log: &'a dyn LogSource,
    pub shapes: &'a mut Shapes<K>,
    pub reader: &'a mut Reader,
    pub consumer: &'a mut C,
    /// The start of the current record. Everything before it has been sent, so a subscriber may
    /// record it as its progress when it receives an abort.
    pub at: Lsn,
}

impl<K: CatalogAt, C: Consumer> Outlet<'_, K, C> {
    pub fn send_event(
        &mut self,
        transaction: &Transaction,
        at: Lsn,
        event: Event<'_>,
    ) -> Result<()> {
        self.consumer.consume(&self.shapes.context(transaction, at), event)
    }

    fn abort(&mut self, xid: Xid, undone: Xid) -> Result<()> {
        let time = Timestamp::now();
        let at = self.at;
        let transaction = Transaction { xid, time, last_record: at, end: at, origin: None };
        let context = Context { xid: undone, ..self.shapes.context(&transaction, at) };
        self.consumer.consume(&context, Event::StreamAbort)
    }
}

impl Streams {
    pub fn add_chunk(&mut self, header: &Header, chunk: Chunk, live_bytes: u32) {
        let stream = self.0.entry(chunk.xid).or_default();
        if stream.chunks.last().is_none_or(|last| last.start < header.start) {
            stream.chunks.push(ChunkRef { start: header.start, live_bytes });
            stream.unsent_bytes += live_bytes as usize;
            stream.origin = chunk.origin.and_then(Origin::for_consumers);
        }
    }

    /// Sends a block if one is due. Call it after each chunk. Returns the bytes that it sent or
    /// skipped.
    pub fn send_due(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<u64> {
        let Some(stream) = self.0.get_mut(&xid) else { return Ok(0) };
        let wanted = stream.origin.as_ref().is_none_or(|from| outlet.consumer.wants_origin(from));
        if stream.stopped_at.is_none() && (stream.unsent_bytes < CHUNK_BYTES || !wanted) {
            return Ok(0);
        }
        stream.restart_if_publications_changed(xid, outlet)?;
        stream.send_chunks(xid, outlet)
    }

    /// Sends the next unsent chunks of a stream that has begun. Call it before a commit or a
    /// prepare; `last` holds the changes in the commit record. Returns the bytes that it sent or
    /// skipped.
    pub fn send_rest(
        &mut self,
        xid: Xid,
        last: Option<ChunkRef>,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<u64> {
        let Some(stream) = self.0.get_mut(&xid).filter(|stream| stream.begun) else { return Ok(0) };
        stream.chunks.extend(last.filter(|last| stream.chunks.last() != Some(last)));
        stream.restart_if_publications_changed(xid, outlet)?;
        stream.restart_if_copy_began(xid, outlet)?;
        if stream.begun { stream.send_chunks(xid, outlet) } else { Ok(0) }
    }

    /// Forgets a transaction's stream. Returns whether the consumer was sent any of it.
    pub fn finish(&mut self, xid: Xid) -> bool {
        self.0.remove(&xid).is_some_and(|stream| stream.begun)
    }

    /// Undoes the changes at and after `from`.
    pub fn roll_back(
        &mut self,
        xid: Xid,
        (from, at_label): (Lsn, bool),
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        let Some(stream) = self.0.get_mut(&xid) else { return Ok(()) };
        let kept = stream.chunks.partition_point(|chunk| chunk.start < from);
        let reaches_sent = kept <= stream.passed;
        stream.chunks.truncate(kept);
        if let Some(last) = stream.chunks.last_mut() {
            last.live_bytes = from.bytes_since(last.start + HEADER_BYTES as u64) as u32;
        }
        if !reaches_sent {
            return Ok(());
        }
        if !at_label {
            return stream.start_again(xid, outlet);
        }
        stream.passed = kept;
        stream.unsent_bytes = 0;
        stream.draft.undo(from.0);
        while let Some((_, label)) = stream.labels.pop_if(|(at, _)| *at >= from) {
            outlet.abort(xid, label)?;
        }
        Ok(())
    }

    pub fn abort(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        match self.0.remove(&xid) {
            Some(Stream { begun: true, .. }) => outlet.abort(xid, xid),
            _ => Ok(()),
        }
    }

    /// Aborts all but those that `survive`.
    pub fn abort_all(
        &mut self,
        survive: impl Fn(Xid) -> bool,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        let doomed: Vec<_> = self.0.keys().copied().filter(|xid| !survive(*xid)).collect();
        doomed.into_iter().try_for_each(|xid| self.abort(xid, outlet))
    }
}

impl Stream {
    fn start_again(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        let Stream { chunks, origin, begun, .. } = std::mem::take(self);
        let unsent_bytes = chunks.iter().map(|chunk| chunk.live_bytes as usize).sum();
        *self = Stream { chunks, origin, unsent_bytes, ..Stream::default() };
        if begun { outlet.abort(xid, xid) } else { Ok(()) }
    }

    /// Restarts the stream if the publications have changed, because those at the commit decide
    /// what is sent. A table added in between would otherwise have its earlier rows neither in the
    /// stream nor in the subscriber's copy.
    fn restart_if_publications_changed(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        let publications = outlet.shapes.publications();
        if self.passed > 0 && publications != self.publications {
            self.start_again(xid, outlet)?;
        }
        self.publications = publications;
        Ok(())
    }

    /// Restarts the stream if a table copy has begun since its first block. A subscriber that
    /// applies blocks early drops the rows of tables that it does not have yet, and expects a later
    /// copy to wait for this transaction. In Wakeline, a new slot waits for no transaction.
    fn restart_if_copy_began(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        let overtaken = self.copies_begun != outlet.log.table_copies_begun();
        if overtaken && outlet.consumer.interests().applies_early {
            self.start_again(xid, outlet)?;
        }
        Ok(())
    }

    /// Runs `send` with this transaction's schema changes in place.
    fn in_block<K: CatalogAt, C: Consumer, T>(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, K, C>,
        send: impl FnOnce(&mut Stream, &Transaction, &mut Outlet<'_, K, C>) -> Result<T>,
    ) -> Result<T> {
        let transaction =
            Transaction { xid, origin: self.origin.clone(), ..Transaction::default() };
        outlet.shapes.swap_draft(std::mem::take(&mut self.draft));
        let outcome = send(self, &transaction, outlet);
        self.draft = outlet.shapes.swap_draft(Draft::default());
        outcome
    }

    fn open_block(
        &mut self,
        transaction: &Transaction,
        at: Lsn,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<()> {
        let first = !std::mem::replace(&mut self.begun, true);
        if first {
            self.copies_begun = outlet.log.table_copies_begun();
        }
        outlet.send_event(transaction, at, Event::StreamStart { first })
    }

    /// Sends or skips about [`CHUNK_BYTES`] of the remaining chunks. The wanted ones form one
    /// block.
    fn send_chunks(
        &mut self,
        xid: Xid,
        outlet: &mut Outlet<'_, impl CatalogAt, impl Consumer>,
    ) -> Result<u64> {
        self.in_block(xid, outlet, |stream, transaction, outlet| {
            let mut bytes = 0;
            let mut open = false;
            while bytes < CHUNK_BYTES
                && let Some(&chunk) = stream.chunks.get(stream.passed)
            {
                if stream.stopped_at.is_some()
                    || outlet.shapes.is_wanted(
                        transaction,
                        chunk,
                        outlet.reader,
                        outlet.consumer,
                    )?
                {
                    if !std::mem::replace(&mut open, true) {
                        stream.open_block(
                            transaction,
                            chunk.start + HEADER_BYTES as u64,
                            outlet,
                        )?;
                    }
                    let changes = unsent_changes(outlet.reader, chunk, stream.stopped_at)?;
                    let labels = Some(&mut stream.labels);
                    stream.stopped_at =
                        outlet.shapes.send(transaction, changes, labels, outlet.consumer)?;
                }
                bytes += HEADER_BYTES + chunk.live_bytes as usize;
                if stream.stopped_at.is_some() {
                    break;
                }
                stream.passed += 1;
                stream.unsent_bytes = stream.unsent_bytes.saturating_sub(chunk.live_bytes as usize);
                if outlet.consumer.is_full() {
                    break;
                }
            }
            if stream.passed == stream.chunks.len() {
                stream.unsent_bytes = 0;
            }
            if open {
                outlet.send_event(transaction, outlet.at, Event::StreamStop)?;
            }
            Ok(bytes as u64)
        })
    }
}
