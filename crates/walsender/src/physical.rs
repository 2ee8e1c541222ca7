//! Sending the log itself, to a standby or an archiver, and taking its feedback.

use wakeline_engine::{Connection, Engine};
use wakeline_feedback::{Holds, Pacing, Positions, Progress, Ticket};
use wakeline_slots::AcquiredSlot;
use wakeline_types::{
    CommitNo, Error, Lsn, Result, SqlState, Subscription, TimelineId, WaitEvent, world,
};
use wakeline_wal::Reader;

use crate::stream::Source;
use crate::{DataTransport, Ending, Sender, UpstreamStatus};

const MESSAGE_BYTES: u64 = 256 << 10;

pub struct PhysicalStart<'a> {
    pub slot: Option<&'a str>,
    pub start: Lsn,
    /// `None` means the server's current timeline.
    pub timeline: Option<TimelineId>,
}

pub struct PhysicalStream<'a> {
    connection: &'a Connection,
    sender: &'a Sender,
    slot: Option<AcquiredSlot>,
    reader: Reader,
    sent: Lsn,
    /// The timeline that the client is on.
    timeline: TimelineId,
    ending: Option<Ending>,
    last_status: Option<UpstreamStatus>,
    /// The ticket of the standby's newest request for a reservation.
    last_request: Option<Ticket>,
    /// The request that this node made on the standby's behalf, until it is answered.
    forwarded: Option<Forwarded>,
    writes: Option<Subscription>,
    pacing: Pacing,
}

#[derive(Clone, Copy)]
struct Forwarded {
    theirs: Ticket,
    ours: Ticket,
    catalog_xmin: CommitNo,
}

fn refuse(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

impl<'a> PhysicalStream<'a> {
    pub fn open(
        connection: &'a Connection,
        sender: &'a Sender,
        request: PhysicalStart<'_>,
    ) -> Result<PhysicalStream<'a>> {
        let engine = connection.engine();
        engine.senders().require_unbarred()?;
        let start = request.start;
        let slot = request
            .slot
            .map(|name| engine.slots().acquire(name, connection.backend()))
            .transpose()?;
        let state = slot.as_ref().map(AcquiredSlot::state).transpose()?;
        if state.as_ref().is_some_and(|state| state.logical.is_some()) {
            return Err(refuse(
                "cannot use a logical replication slot for physical replication".into(),
            ));
        }
        let flushed = engine.wal().flushed();
        let mut reader = engine.wal().reader().on_behalf_of(connection.backend());
        let history = engine.wal().segments().history();
        let timeline = request.timeline.unwrap_or(history.timeline());
        if history.ancestor(timeline).is_none() {
            return Err(refuse(format!(
                "requested timeline {timeline} is not in this server's history"
            )));
        }
        if let Some(fork) = history.end_of(timeline).filter(|fork| start > fork.position) {
            return Err(refuse(format!("requested starting point {start} on timeline {timeline} is not in this server's history"))
                .detail(format!("This server's history forked from timeline {timeline} at {}.", fork.position)));
        }
        if start > flushed {
            return Err(refuse(format!(
                "requested starting point {start} is ahead of the WAL flush position of this server {flushed}"
            )));
        }
        if start < flushed {
            reader.bytes(start, flushed)?;
        }
        if let (Some(slot), Some(state)) = (&slot, state)
            && state.restart_lsn.is_none_or(|restart| start < restart)
        {
            slot.move_restart(start)?;
        }
        Ok(PhysicalStream {
            connection,
            sender,
            slot,
            reader,
            sent: start,
            timeline,
            ending: None,
            last_status: None,
            last_request: None,
            forwarded: None,
            writes: None,
            pacing: Pacing::default(),
        })
    }

    /// Refuses a standby whose last record, which has this header checksum, differs from this
    /// server's record that ends at the same position. If that cannot be checked yet, the standby
    /// finds out from the next record.
    pub fn require_same_past(&mut self, checksum: u32) -> Result<()> {
        let wal = self.connection.engine().wal();
        let start = self.sent;
        let tip = wal.tip();
        let same = match start {
            _ if start == tip.end => tip.checksum == checksum,
            _ if start < wal.flushed() => {
                self.reader.header(start).is_ok_and(|next| next.follows(checksum))
            }
            _ => true,
        };
        same.then_some(()).ok_or_else(|| {
            refuse(format!("the standby's log up to {start} is not this server's"))
                .detail("One of the two has been written to since they parted.")
                .hint("Make the standby again from a new base backup.")
        })
    }

    /// The stream's ending, if it starts at the very end of an old timeline.
    pub fn ending_at_start(&self) -> Option<Ending> {
        let history = self.engine().wal().segments().history();
        let fork =
            history.end_of(self.timeline).filter(|fork| fork.position == self.sent)?.position;
        Some(Ending::TimelineEnded { next: history.successor(self.timeline)?.timeline(), fork })
    }

    /// Moves the client to the next timeline if it is at a fork. Returns the end of its timeline.
    fn cross_forks(&mut self, transport: &mut impl DataTransport) -> Result<Lsn> {
        let history = self.engine().wal().segments().history();
        while let (Some(fork), Some(next)) =
            (history.end_of(self.timeline), history.successor(self.timeline))
        {
            if self.sent < fork.position {
                return Ok(fork.position);
            }
            if self.sent > fork.position {
                return Err(refuse(format!(
                    "this server has forked at {}, before what it has sent",
                    fork.position
                )));
            }
            if !transport.timeline(&next)? {
                self.ending = self.ending_at_start();
                return Ok(fork.position);
            }
            self.timeline = next.timeline();
        }
        Ok(Lsn::MAX)
    }

    fn send_status_if_changed(&mut self, transport: &mut impl DataTransport) -> Result<()> {
        let engine = self.engine();
        let slot = self.slot.as_ref().map(|slot| slot.name().as_str());
        let status = UpstreamStatus {
            confirmed: engine.positions().confirmed().up_to(self.sent),
            keep_from: engine.retention().standbys_need(),
            awaited: engine.sync_rep().release_depends_on(self.connection.backend().pid, slot),
            replay_unawaited: !engine.commits().may_await_replay(),
            sync_state: engine.sync_rep().sync_state(self.connection.backend().pid),
        };
        if self.last_status.replace(status) == Some(status) {
            Ok(())
        } else {
            transport.upstream_status(status)
        }
    }

    /// How far the log may be sent. A stream that may send it early is woken at each write from now on.
    fn sendable_end(&mut self) -> Lsn {
        let engine = self.engine();
        let (flushed, written) = (engine.wal().flushed(), engine.wal().written());
        let standby = self.sender.standby_id();
        if !standby.is_some_and(|id| engine.roster().may_send_early(id, flushed)) {
            self.writes = None;
            return flushed;
        }
        let latch = self.connection.backend().latch();
        self.writes.get_or_insert_with(|| engine.wal().write_notifier().subscribe(latch));
        written.max(flushed)
    }

    /// Whether this node leads a group, and its commits need this standby only as one vote of several.
    fn is_only_a_voter(&self) -> bool {
        let engine = self.engine();
        let has_no_other_duty = |status: UpstreamStatus| {
            !status.awaited && status.replay_unawaited && status.sync_state.is_none()
        };
        let is_voter = |id| engine.roster().leaders_members().is_voter(id);
        engine.positions().leading_from().is_some()
            && self.last_status.is_some_and(has_no_other_duty)
            && self.sender.standby_id().is_some_and(is_voter)
    }

    fn pause_if_due(&mut self) {
        let unsent = self.engine().wal().written().max(self.sent).bytes_since(self.sent);
        if let Some(pause) = self.pacing.take_pause(unsent).filter(|_| self.is_only_a_voter()) {
            // This sleeps without the latch, which every commit sets and which would cut the pause short.
            let event = WaitEvent::new("Activity", "WalSenderMain");
            self.connection.backend().showing(event, || world::sleep(pause));
        }
    }

    pub fn run(mut self, transport: &mut impl DataTransport) -> Result<Ending> {
        let connection = self.connection;
        let sender = self.sender;
        let engine = connection.engine();
        sender.run(
            connection,
            &mut self,
            transport,
            &[
                engine.wal().flush_notifier(),
                engine.horizons().reservations_changed(),
                &engine.positions().notifiers().release,
                engine.retention().standbys_need_changed(),
            ],
        )
    }

    fn engine(&self) -> &'a Engine {
        self.connection.engine()
    }
}

impl<T: DataTransport> Source<T> for PhysicalStream<'_> {
    const LOGICAL: bool = false;

    fn produce(&mut self, transport: &mut T) -> Result<bool> {
        if let Some(Forwarded { theirs, ours, catalog_xmin }) = self.forwarded
            && let Some(answer) = self.engine().horizons().reservation_answer(ours, catalog_xmin)
        {
            self.forwarded = None;
            transport.answer(theirs, answer)?;
        }
        self.pause_if_due();
        let engine = self.engine();
        let available = self.sendable_end();
        let end = if self.timeline == engine.wal().segments().timeline() {
            available
        } else {
            available.min(self.cross_forks(transport)?)
        };
        let has_log = self.sent < end;
        if has_log {
            let bytes = self.reader.bytes(self.sent, end.min(self.sent + MESSAGE_BYTES))?;
            transport.data(self.sent, available, bytes)?;
            self.sent = self.sent + bytes.len() as u64;
        }
        // If a flush is under way, hold the status back until that log is sent. This saves the
        // standby a wake-up.
        if has_log || self.last_status.is_none() || engine.wal().tip().end <= engine.wal().flushed()
        {
            self.send_status_if_changed(transport)?;
        }
        Ok(self.sent < available || self.timeline != engine.wal().segments().timeline())
    }

    fn ending(&self) -> Option<Ending> {
        self.ending
    }

    fn sent(&self) -> Lsn {
        self.sent
    }

    fn acknowledge(&mut self, positions: Positions) -> Result<()> {
        let Some(flushed) = positions.flushed.map(|it| it.min(self.sent)) else { return Ok(()) };
        let engine = self.engine();
        let leader = Progress {
            committed: engine.positions().committed(),
            last_crowded: engine.commits().last_crowded(),
        };
        self.pacing.note_report(flushed, leader);
        self.slot.as_ref().map_or(Ok(()), |slot| slot.move_restart(flushed))
    }

    fn feedback(&mut self, holds: Holds, reservation: Option<Ticket>) -> Result<()> {
        match &self.slot {
            Some(slot) => slot.set_holds(holds)?,
            None => self.sender.entry.update(|status| status.holds = holds),
        }
        if let Some(theirs) = reservation.filter(|ticket| Some(*ticket) > self.last_request) {
            // Save the hold first, because a grant must survive a crash of any node in the chain.
            self.slot.as_ref().map_or(Ok(()), AcquiredSlot::save)?;
            self.last_request = Some(theirs);
            let catalog_xmin = holds.catalog_xmin.unwrap_or_default();
            self.forwarded = Some(Forwarded {
                theirs,
                ours: self.engine().horizons().ask_reservation(),
                catalog_xmin,
            });
        }
        Ok(())
    }
}
