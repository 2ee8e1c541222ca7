//! Appends to the log and flushes it. Flushes are grouped: one sync covers everything that was
//! appended while the previous sync ran.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wakeline_timeline::{History, SegmentNo};
use wakeline_types::checksum::crc32c_append;
use wakeline_types::disk::OpenFile;
use wakeline_types::sync::{Condvar, Mutex, MutexGuard};
use wakeline_types::world::Safeguard;
use wakeline_types::{Error, Lsn, Notifier, Result, Thread};

use crate::segments::Fill;
use crate::{HEADER_BYTES, Header, Payload, Reader, Record, Segments, Tip};

/// [`Wal::wait_for_room`] blocks while at least this much log is unwritten.
const BUFFER_BYTES: usize = 8 << 20;
/// A large batch is written in pieces of this size, so that the disk works on each while the next is
/// being copied.
const WRITEBACK_BYTES: usize = 1 << 20;
const PADDING_BYTES: u64 = 1 << 20;
/// Zero-filling the next segment is worth its cost only after the current segment has been synced
/// this many times.
const SYNCS_WORTH_ZEROS: u32 = 32;

pub struct Wal {
    segments: Arc<Segments>,
    tail: Mutex<Tail>,
    /// Wakes the flushing thread.
    appended: Condvar,
    /// Wakes the threads that are blocked in `wait_for_room` or `wait_for_flush`.
    drained: Condvar,
    flushed: AtomicU64,
    flush_notifier: Notifier,
    written: AtomicU64,
    write_notifier: Notifier,
    output: Mutex<Output>,
    /// Held during a cut, and by a reader of log that a cut may discard.
    cutting: Mutex<()>,
}

struct Tail {
    tip: Tip,
    /// The appended bytes that no flush has taken yet. They end at `tip.end`.
    unwritten: Vec<u8>,
    /// Whether an appender holds a [`FlushLeader`], in which case appends do not wake the flusher.
    has_leader: bool,
    closed: bool,
    failure: Option<Error>,
}

/// The state of the thread that is flushing.
#[derive(Default)]
struct Output {
    open: Option<(SegmentNo, OpenFile)>,
    syncs_of_open: u32,
    batch: Vec<u8>,
    preparing: Option<Thread>,
}

/// Makes its holder the group commit leader, which must [flush](Wal::flush) on its own thread right
/// after it appends.
///
/// On an idle log this saves two thread wake-ups: the flusher's, and then the appender's. Dropping
/// this without flushing hands the work back to the flusher.
#[must_use]
pub struct FlushLeader<'a>(&'a Wal);

impl Drop for FlushLeader<'_> {
    fn drop(&mut self) {
        self.0.end_lead(&mut self.0.tail.lock());
    }
}

impl Wal {
    /// Continues a log that is flushed up to `tip`.
    pub fn new(segments: Arc<Segments>, tip: Tip) -> Wal {
        Wal {
            segments,
            tail: Mutex::new(Tail {
                tip,
                unwritten: Vec::new(),
                has_leader: false,
                closed: false,
                failure: None,
            }),
            appended: Condvar::default(),
            drained: Condvar::default(),
            flushed: AtomicU64::new(tip.end.0),
            flush_notifier: Notifier::default(),
            written: AtomicU64::new(tip.end.0),
            write_notifier: Notifier::default(),
            output: Mutex::default(),
            cutting: Mutex::default(),
        }
    }

    pub fn segments(&self) -> &Arc<Segments> {
        &self.segments
    }

    pub fn reader(&self) -> Reader {
        Reader::new(self.segments.clone())
    }

    /// The end of what was appended, flushed or not.
    pub fn tip(&self) -> Tip {
        self.tail.lock().tip
    }

    pub fn flushed(&self) -> Lsn {
        Lsn(self.flushed.load(Ordering::Acquire))
    }

    /// Fires after [`flushed`](Self::flushed) moves.
    pub fn flush_notifier(&self) -> &Notifier {
        &self.flush_notifier
    }

    /// The end of the whole records that can be read. Those beyond [`flushed`](Self::flushed) are being
    /// synced, and a power loss may take them back.
    pub fn written(&self) -> Lsn {
        Lsn(self.written.load(Ordering::Acquire))
    }

    /// Fires after [`written`](Self::written) moves ahead of [`flushed`](Self::flushed).
    pub fn write_notifier(&self) -> &Notifier {
        &self.write_notifier
    }

    /// Blocks while too much log is unwritten. Call this before taking any lock that is held during
    /// an append, so that the wait does not block other threads.
    pub fn wait_for_room(&self) -> Result<()> {
        self.wait_until(|tail| tail.unwritten.len() < BUFFER_BYTES)
    }

    pub fn wait_for_flush(&self, position: Lsn) -> Result<()> {
        self.wait_until(|_| self.flushed() >= position)
    }

    fn wait_until(&self, ready: impl Fn(&Tail) -> bool) -> Result<()> {
        let mut tail = self.tail.lock();
        while !ready(&tail) {
            if let Some(failure) = &tail.failure {
                return Err(failure.clone());
            }
            // This thread may be the leader itself. Unless it steps back, nobody would flush.
            self.end_lead(&mut tail);
            self.drained.wait(&mut tail);
        }
        Ok(())
    }

    /// Makes the caller the group commit leader, if the whole log is flushed and there is no other
    /// leader. A busy log is left to the flusher, which syncs many commits at once.
    pub fn try_lead_flush(&self) -> Option<FlushLeader<'_>> {
        let mut tail = self.tail.lock();
        let is_idle = self.flushed() == tail.tip.end && !tail.closed;
        if !is_idle || tail.has_leader {
            return None;
        }
        tail.has_leader = true;
        Some(FlushLeader(self))
    }

    fn end_lead(&self, tail: &mut Tail) {
        if std::mem::take(&mut tail.has_leader) && !tail.unwritten.is_empty() {
            self.appended.notify_one();
        }
    }

    fn announce(&self, tail: MutexGuard<'_, Tail>) {
        if !tail.has_leader {
            drop(tail);
            self.appended.notify_one();
        }
    }

    /// Appends a record that has no body. This never waits for room or for a flush.
    pub fn append(&self, record: &Record) -> Header {
        self.append_with(record, Payload::new(&[]))
    }

    pub fn append_with(&self, record: &Record, body: Payload<'_>) -> Header {
        let mut trailer = Vec::with_capacity(64);
        let kind = record.encode(&mut trailer);
        let payload_checksum = crc32c_append(body.checksum, &trailer);
        let mut tail = self.tail.lock();
        let mut header = Header {
            start: tail.tip.end,
            kind: kind as u8,
            payload_bytes: (body.bytes.len() + trailer.len()) as u32,
            flushed: self.flushed(),
            payload_checksum,
            previous_checksum: tail.tip.checksum,
            checksum: 0,
        };
        for part in [&header.seal(self.segments.system()), body.bytes, &trailer] {
            tail.unwritten.extend_from_slice(part);
        }
        tail.tip = header.tip();
        self.announce(tail);
        header
    }

    /// Appends complete records, which the caller has verified to start at `from` and end at `to`.
    pub(crate) fn append_verified(&self, from: Tip, to: Tip, records: &[u8]) {
        let mut tail = self.tail.lock();
        assert_eq!(tail.tip, from, "a standby's log has one writer");
        tail.unwritten.extend_from_slice(records);
        tail.tip = to;
        self.announce(tail);
    }

    /// Pads the log to the end of its current segment, and waits for the flush. Returns the end of
    /// the log before the padding.
    pub fn finish_segment(&self) -> Result<Lsn> {
        let size = self.segments.size();
        let before = self.tip().end;
        let boundary = size.round_down(before + (size.bytes() - 1));
        let overhead = HEADER_BYTES as u64 + 4;
        while let left @ 1.. = boundary.bytes_since(self.tip().end) {
            self.wait_for_room()?;
            let zeros = if left > 2 * PADDING_BYTES {
                PADDING_BYTES
            } else {
                left.saturating_sub(overhead)
            };
            self.append_with(&Record::Padding, Payload::new(&vec![0; zeros as usize]));
        }
        self.wait_for_flush(boundary)?;
        Ok(before)
    }

    /// Continues the log from `tip` on the timeline of `history`, whose last fork must be at `tip`.
    /// No thread may append meanwhile.
    ///
    /// Log beyond `tip` stays on the old timeline. There is such log only when recovery has stopped
    /// at a target.
    pub fn fork(&self, history: History, tip: Tip) -> Result<()> {
        self.move_tip(tip, || self.segments.fork(history, tip.end))
    }

    /// Discards the log after `tip`, and goes on in the timeline of `kept`. No thread may append
    /// meanwhile, or read beyond `tip`. See [`cut`](crate::cut) for what a crash leaves.
    pub fn cut(&self, kept: History, tip: Tip) -> Result<()> {
        let _cutting = self.cutting.lock();
        self.move_tip(tip, || self.segments.cut(kept, tip.end))
    }

    /// Makes a [`cut`](Self::cut) wait until the guard is dropped.
    pub fn defer_cuts(&self) -> MutexGuard<'_, ()> {
        self.cutting.lock()
    }

    fn move_tip(&self, tip: Tip, change_files: impl FnOnce() -> Result<()>) -> Result<()> {
        self.wait_for_flush(self.tip().end)?;
        let mut output = self.output.lock();
        output.open = None;
        // Wait for the `wal-prepare` thread, which may be creating a segment of the old timeline.
        if let Some(thread) = output.preparing.take() {
            thread.join();
        }
        // Lower the flushed position before switching timelines. Otherwise a reader could read the
        // new timeline's file up to the end of the old timeline.
        self.written.store(tip.end.0, Ordering::Release);
        self.flushed.store(tip.end.0, Ordering::Release);
        self.tail.lock().tip = tip;
        change_files()?;
        drop(output);
        self.flush_notifier.notify();
        Ok(())
    }

    /// Blocks until there is something to flush. Returns false once the log is closed and nothing
    /// is left to flush.
    pub fn wait_for_appends(&self) -> bool {
        let mut tail = self.tail.lock();
        while (tail.unwritten.is_empty() || tail.has_leader) && !tail.closed {
            self.appended.wait(&mut tail);
        }
        !tail.unwritten.is_empty()
    }

    /// Writes and syncs everything that has been appended. On success, calls `durable` with the
    /// flushed range before waking any other waiter.
    pub fn flush(&self, durable: impl FnOnce(Range<Lsn>)) -> Result<()> {
        let mut output = self.output.lock();
        let start = self.flushed();
        let end = {
            let mut tail = self.tail.lock();
            if let Some(failure) = &tail.failure {
                return Err(failure.clone());
            }
            std::mem::swap(&mut tail.unwritten, &mut output.batch);
            tail.tip.end
        };
        self.drained.notify_all();
        let outcome = self.write_batch(&mut output, end);
        output.batch.clear();
        output.batch.shrink_to(2 * BUFFER_BYTES);
        {
            // Publish the outcome under the lock, so that a waiter cannot check `flushed` and then
            // miss the wake-up.
            let mut tail = self.tail.lock();
            match &outcome {
                Ok(()) => {
                    self.written.store(end.0, Ordering::Release);
                    self.flushed.store(end.0, Ordering::Release);
                }
                Err(error) => tail.failure = Some(error.clone()),
            }
            // Release `output` now, so that the next group can be synced while this group's waiters
            // are woken.
            drop(output);
            self.end_lead(&mut tail);
        }
        if outcome.is_ok() {
            durable(start..end);
            self.flush_notifier.notify();
        }
        self.drained.notify_all();
        outcome
    }

    fn write_batch(&self, output: &mut Output, end: Lsn) -> Result<()> {
        let size = self.segments.size();
        let disk = &self.segments.disk;
        let mut rest = &output.batch[..];
        while !rest.is_empty() {
            let start = end.back(rest.len() as u64);
            let segment = size.segment_of(start);
            let (_, file) = match output.open.take().filter(|(open, _)| *open == segment) {
                Some(open) => output.open.insert(open),
                None => {
                    output.syncs_of_open = 0;
                    output.open.insert((segment, self.segments.open_for_writing(segment)?))
                }
            };
            let (part, later) = rest.split_at(rest.len().min(size.room_after(start) as usize));
            let mut offset = size.offset_of(start);
            for piece in part.chunks(WRITEBACK_BYTES) {
                disk.write(file, offset, piece)?;
                if piece.len() == WRITEBACK_BYTES {
                    wakeline_types::disk::start_writeback(file, offset, piece.len());
                }
                offset += piece.len() as u64;
            }
            // A batch that ends a segment is not announced early. A standby could archive that segment, or
            // free it, before this node has fetched it back after a power loss.
            if size.segment_of(self.flushed()) == size.segment_of(end) {
                self.written.store(end.0, Ordering::Release);
                self.write_notifier.notify();
            }
            if Safeguard::LogSync.stands() {
                disk.sync(file)?;
            }
            rest = later;
            output.syncs_of_open = output.syncs_of_open.saturating_add(1);
            let half_full = size.offset_of(start) > size.bytes() / 2;
            if half_full && (SYNCS_WORTH_ZEROS..u32::MAX).contains(&output.syncs_of_open) {
                // The maximum value records that the next segment has already been requested.
                output.syncs_of_open = u32::MAX;
                self.prepare_ahead(&mut output.preparing, segment.next());
            }
        }
        Ok(())
    }

    /// Zero-fills `segment` on a background thread. A failure is ignored, because the flusher then
    /// creates the segment itself, and reports any error.
    fn prepare_ahead(&self, running: &mut Option<Thread>, segment: SegmentNo) {
        if running.as_ref().is_none_or(|thread| thread.is_finished()) {
            let segments = self.segments.clone();
            let prepare = move || drop(segments.prepare(segment, Fill::Zeros));
            *running = Thread::spawn("wal-prepare", prepare).ok();
        }
    }

    /// Lets [`wait_for_appends`](Self::wait_for_appends) return.
    pub fn close(&self) {
        self.tail.lock().closed = true;
        self.appended.notify_one();
    }
}

impl Drop for Wal {
    fn drop(&mut self) {
        if let Some(thread) = self.output.get_mut().preparing.take() {
            thread.join();
        }
    }
}
