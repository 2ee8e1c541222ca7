//! Appending, and the group flush: one sync covers all that was appended while the last one ran.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use wakeline_timeline::{History, SegmentNo};
use wakeline_types::disk::OpenFile;
use wakeline_types::sync::{Condvar, Mutex, MutexGuard};
use wakeline_types::world::Safeguard;
use wakeline_types::{Error, Lsn, Notifier, Result, Thread};

use crate::segments::Fill;
use crate::{HEADER_BYTES, Header, Payload, Reader, Record, Segments, Tip};

/// Appenders that can wait do so while this much is unwritten.
const BUFFER_BYTES: usize = 8 << 20;
const PADDING_BYTES: u64 = 1 << 20;
/// Zero-filling the next segment pays only when this one is synced this often.
const SYNCS_WORTH_ZEROS: u32 = 32;

pub struct Wal {
    segments: Arc<Segments>,
    tail: Mutex<Tail>,
    /// Wakes the flushing thread.
    appended: Condvar,
    /// Wakes those who wait for room or for a flush, without a latch.
    drained: Condvar,
    flushed: AtomicU64,
    flush_notifier: Notifier,
    output: Mutex<Output>,
}

struct Tail {
    tip: Tip,
    /// The bytes just before `tip.end` that the flusher has not taken.
    unwritten: Vec<u8>,
    /// Whether an appender has a [`Turn`], so that the flusher can sleep on.
    turn_taken: bool,
    closed: bool,
    failure: Option<Error>,
}

/// The flusher's own state.
#[derive(Default)]
struct Output {
    open: Option<(SegmentNo, OpenFile)>,
    syncs_of_open: u32,
    batch: Vec<u8>,
    preparing: Option<Thread>,
}

/// A promise to [flush](Wal::flush) at once what is about to be appended. On an idle log that saves
/// waking the flusher, and being woken by it. Dropping it leaves the work to the flusher after all.
#[must_use]
pub struct Turn<'a>(&'a Wal);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.end_turn(&mut self.0.tail.lock());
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
                turn_taken: false,
                closed: false,
                failure: None,
            }),
            appended: Condvar::default(),
            drained: Condvar::default(),
            flushed: AtomicU64::new(tip.end.0),
            flush_notifier: Notifier::default(),
            output: Mutex::default(),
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

    /// Back-pressure. Call it before taking any lock that an append is made under.
    pub fn wait_for_room(&self) -> Result<()> {
        self.wait_until(|tail| tail.unwritten.len() < BUFFER_BYTES)
    }

    pub fn wait_for_flush(&self, position: Lsn) -> Result<()> {
        self.wait_until(|_| self.flushed() >= position)
    }

    fn wait_until(&self, ready: impl Fn(&Tail) -> bool) -> Result<()> {
        let mut tail = self.tail.lock();
        while !ready(&tail) {
            tail.failure.clone().map_or(Ok(()), Err)?;
            // The turn may be this thread's own.
            self.end_turn(&mut tail);
            self.drained.wait(&mut tail);
        }
        Ok(())
    }

    /// `None` unless all is flushed. A busy log is better left to the flusher's groups.
    pub fn take_turn(&self) -> Option<Turn<'_>> {
        let mut tail = self.tail.lock();
        let is_idle = self.flushed() == tail.tip.end && !tail.closed;
        (is_idle && !std::mem::replace(&mut tail.turn_taken, true)).then(|| Turn(self))
    }

    fn end_turn(&self, tail: &mut Tail) {
        if std::mem::take(&mut tail.turn_taken) && !tail.unwritten.is_empty() {
            self.appended.notify_one();
        }
    }

    fn announce(&self, tail: MutexGuard<'_, Tail>) {
        if !tail.turn_taken {
            drop(tail);
            self.appended.notify_one();
        }
    }

    /// Appends a record with no body. It never waits.
    pub fn append(&self, record: &Record) -> Header {
        self.append_with(record, Payload::new(&[]))
    }

    pub fn append_with(&self, record: &Record, body: Payload<'_>) -> Header {
        let mut trailer = Vec::with_capacity(64);
        let kind = record.encode(&mut trailer);
        let payload_checksum = crc32c::crc32c_append(body.checksum, &trailer);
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

    /// Appends whole records that were verified to lead from `from` to `to`.
    pub(crate) fn append_verified(&self, from: Tip, to: Tip, records: &[u8]) {
        let mut tail = self.tail.lock();
        assert_eq!(tail.tip, from, "a standby's log has one writer");
        tail.unwritten.extend_from_slice(records);
        tail.tip = to;
        self.announce(tail);
    }

    /// Pads the log until it has left the segment that it ends in. Returns where it ended before.
    pub fn finish_segment(&self) -> Result<Lsn> {
        let (size, before) = (self.segments.size(), self.tip().end);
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

    /// Goes on from `tip` on the timeline of `history`, whose last fork is there. Nobody may be
    /// appending. Log beyond `tip`, which only a recovery target leaves, stays on the old timeline.
    pub fn fork(&self, history: History, tip: Tip) -> Result<()> {
        self.wait_for_flush(self.tip().end)?;
        let mut output = self.output.lock();
        output.open = None;
        // It may be naming a segment of the old timeline.
        output.preparing.take().into_iter().for_each(Thread::join);
        // Lowered first, so that nobody reads the new timeline's file up to the old one's end.
        self.flushed.store(tip.end.0, Ordering::Release);
        self.tail.lock().tip = tip;
        self.segments.fork(history, tip.end)?;
        drop(output);
        self.flush_notifier.notify();
        Ok(())
    }

    /// Blocks until there is something to flush. False once the log is closed and all is flushed.
    pub fn wait_for_appends(&self) -> bool {
        let mut tail = self.tail.lock();
        while (tail.unwritten.is_empty() || tail.turn_taken) && !tail.closed {
            self.appended.wait(&mut tail);
        }
        !tail.unwritten.is_empty()
    }

    /// Writes and syncs all that was appended. Then it tells `durable` what that was, before any
    /// other waiter.
    pub fn flush(&self, durable: impl FnOnce(Range<Lsn>)) -> Result<()> {
        let mut output = self.output.lock();
        let start = self.flushed();
        let end = {
            let mut tail = self.tail.lock();
            tail.failure.clone().map_or(Ok(()), Err)?;
            std::mem::swap(&mut tail.unwritten, &mut output.batch);
            tail.tip.end
        };
        self.drained.notify_all();
        let outcome = self.write_batch(&mut output, end);
        output.batch.clear();
        output.batch.shrink_to(2 * BUFFER_BYTES);
        {
            // Under the lock, so that a waiter cannot test `flushed` and then miss the wake-up.
            let mut tail = self.tail.lock();
            match &outcome {
                Ok(()) => self.flushed.store(end.0, Ordering::Release),
                Err(error) => tail.failure = Some(error.clone()),
            }
            // The next group is synced while this one is being told.
            drop(output);
            self.end_turn(&mut tail);
        }
        if outcome.is_ok() {
            durable(start..end);
            self.flush_notifier.notify();
        }
        self.drained.notify_all();
        outcome
    }

    fn write_batch(&self, output: &mut Output, end: Lsn) -> Result<()> {
        let (size, disk) = (self.segments.size(), &self.segments.disk);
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
            disk.write(file, size.offset_of(start), part)?;
            if Safeguard::LogSync.stands() {
                disk.sync(file)?;
            }
            rest = later;
            output.syncs_of_open = output.syncs_of_open.saturating_add(1);
            let half_full = size.offset_of(start) > size.bytes() / 2;
            if half_full && (SYNCS_WORTH_ZEROS..u32::MAX).contains(&output.syncs_of_open) {
                output.syncs_of_open = u32::MAX;
                self.prepare_ahead(&mut output.preparing, segment.next());
            }
        }
        Ok(())
    }

    /// Only an optimisation: if it fails, the flusher makes the segment, or reports why it cannot.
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
