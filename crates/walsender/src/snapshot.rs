//! A logical stream that begins with a snapshot's rows, and goes on from the snapshot's position.
//!
//! Until all the rows have been sent, keepalives carry no position and acknowledgements are
//! ignored. An acknowledgement of the snapshot's position therefore means that the consumer has
//! every row.

use std::time::Instant;

use wakeline_decode::Consumer;
use wakeline_engine::{AwaitedCopies, SlotSnapshot};
use wakeline_feedback::{Holds, Positions, Ticket};
use wakeline_types::{CommitNo, Lsn, Result, WaitEvent};

use crate::stream::Source;
use crate::{Ending, LogicalStream, Transport};

#[derive(Clone, Copy, Debug)]
pub struct SnapshotRequest {
    /// The commit of the snapshot to resume, whose position is the stream's start. `None` asks for
    /// a new snapshot.
    pub resumed: Option<CommitNo>,
    /// Whether the slot keeps the rows until the snapshot's end is acknowledged.
    pub held: bool,
}

/// A transport that can carry a snapshot.
pub trait Copier {
    /// Queues a bounded part of the snapshot. Returns whether that was the last part.
    fn copy(&mut self, snapshot: &SlotSnapshot) -> Result<bool>;
}

enum Phase {
    /// This node has yet to release the log up to the stream's start, or as a relay to copy a table.
    Behind,
    /// A failover could still lose some of the commits that the snapshot sees.
    Unreleased(SlotSnapshot),
    Copying(SlotSnapshot),
    /// All rows are sent, but the consumer may still reconnect to resume the snapshot at this
    /// position.
    Unacknowledged(Lsn),
    Done,
}

struct SnapshotFirst<'a> {
    changes: LogicalStream<'a>,
    request: SnapshotRequest,
    start: Lsn,
    copies: AwaitedCopies,
    phase: Phase,
}

impl LogicalStream<'_> {
    /// How far the slot has been acknowledged on any node. A lagging standby's own copy of the slot
    /// can be behind this.
    pub fn confirmed_anywhere(&self) -> Lsn {
        self.confirmed().max(self.decoder.slot_use().confirmed_above())
    }

    /// Whether a snapshot was begun on this slot, and its end has not been acknowledged.
    pub fn has_unfinished_snapshot(&self) -> Result<bool> {
        Ok(self.decoder.slot().state()?.holds.xmin.is_some())
    }

    /// Releases a snapshot's rows, once the consumer has shown that it is past them.
    pub fn finish_snapshot(&self) -> Result<()> {
        self.decoder.slot_use().hold_rows(None)
    }

    /// Like [`run`](Self::run). `start` is the position that the stream was opened with.
    pub fn run_after_snapshot(
        self,
        start: Lsn,
        request: SnapshotRequest,
        transport: &mut (impl Transport + Consumer + Copier),
    ) -> Result<Ending> {
        let connection = self.connection;
        let sender = self.sender;
        let start = if request.resumed.is_some() { start } else { self.confirmed_anywhere() };
        let copies = match request.resumed {
            Some(_) => AwaitedCopies::default(),
            None => connection.prepare_copies()?,
        };
        let mut source =
            SnapshotFirst { changes: self, request, start, copies, phase: Phase::Behind };
        sender.run(
            connection,
            &mut source,
            transport,
            &[&connection.engine().positions().notifiers().release],
        )
    }
}

impl SnapshotFirst<'_> {
    /// Does one phase's work. Returns the phase that follows, and whether it can go on at once.
    fn step(&mut self, phase: Phase, transport: &mut impl Copier) -> Result<(Phase, bool)> {
        let changes = &mut self.changes;
        Ok(match phase {
            Phase::Behind
                if changes.limit()? >= self.start
                    && changes.connection.are_copies_ready(&mut self.copies) =>
            {
                let snapshot = match self.request.resumed {
                    Some(commit) => changes.connection.retake_slot_snapshot(commit, self.start)?,
                    None => changes.connection.take_slot_snapshot()?,
                };
                (Phase::Unreleased(snapshot), true)
            }
            Phase::Unreleased(snapshot) if changes.limit()? >= snapshot.position() => {
                // This could not be done earlier. Until the slot has entered the position's
                // timeline, the position looks as if it were on a lost branch.
                changes.decoder.start_after(snapshot.position());
                if self.request.held {
                    changes.decoder.slot_use().hold_rows(Some(snapshot.commit()))?;
                }
                (Phase::Copying(snapshot), true)
            }
            Phase::Copying(snapshot) if !changes.sender.logical_streams_must_finish() => {
                match transport.copy(&snapshot)? {
                    true => (Phase::Unacknowledged(snapshot.position()), true),
                    false => (Phase::Copying(snapshot), true),
                }
            }
            waiting => (waiting, false),
        })
    }
}

impl<T: Transport + Consumer + Copier> Source<T> for SnapshotFirst<'_> {
    const LOGICAL: bool = true;

    fn produce(&mut self, transport: &mut T) -> Result<bool> {
        if matches!(self.phase, Phase::Unacknowledged(_) | Phase::Done) {
            return self.changes.produce(transport);
        }
        let phase = std::mem::replace(&mut self.phase, Phase::Behind);
        let (phase, more) = self.step(phase, transport)?;
        self.phase = phase;
        Ok(more)
    }

    fn sent(&self) -> Lsn {
        match self.phase {
            Phase::Behind | Phase::Unreleased(_) | Phase::Copying(_) => Lsn::ZERO,
            Phase::Unacknowledged(position) => position.max(Source::<T>::sent(&self.changes)),
            Phase::Done => Source::<T>::sent(&self.changes),
        }
    }

    fn held_back(&mut self, now: Instant) -> Option<(WaitEvent, Option<Instant>)> {
        Source::<T>::held_back(&mut self.changes, now)
    }

    fn acknowledge(&mut self, positions: Positions) -> Result<()> {
        match self.phase {
            Phase::Unacknowledged(position) if positions.flushed >= Some(position) => {
                // The decoder may not have read that far, and the slot must not send it again.
                self.changes.decoder.skip_to(position)?;
                self.changes.finish_snapshot()?;
                self.phase = Phase::Done;
            }
            Phase::Done => {}
            _ => return Ok(()),
        }
        Source::<T>::acknowledge(&mut self.changes, positions)
    }

    fn feedback(&mut self, _: Holds, _: Option<Ticket>) -> Result<()> {
        Ok(())
    }
}
