//! One connection to the upstream, from its start to its failure.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use wakeline_engine::Feedback;
use wakeline_feedback::{Answer, Confirmed, Grant, Ticket};
use wakeline_proto::log_request::Request;
use wakeline_proto::log_response::Response;
use wakeline_proto::{self as proto, Client, StartLog};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_timeline::Kinship;
use wakeline_types::{
    Backend, CommitNo, Error, Lsn, Result, SqlState, Timestamp, WaitEvent, world,
};
use wakeline_wal::Incoming;

use crate::discovery::discover;
use crate::receiver::Shared;
use crate::reporter::{Reporter, Standing, Timing};
use crate::task::call_upstream;
use crate::upstream::Upstream;
use crate::{Found, Lineage, Milestone, ReceiverStatus, application_name};

/// Reports go out between this many messages, however fast the log comes.
const MAX_MESSAGES_A_ROUND: usize = 16;
/// The receiver flushes messages up to this size itself.
const PROMPT_BYTES: usize = 64 << 10;

/// Returns `Ok` when the settings name another upstream. `connected` is called on the first reply.
pub(crate) fn stream(
    shared: &Shared,
    backend: &Arc<Backend>,
    settings: &Settings,
    connected: &mut dyn FnMut(&ConnInfo, Lsn),
) -> Result<()> {
    let engine = &shared.engine;
    let (wal, ours) = (engine.wal(), Lineage::of(engine));
    let mut incoming = Incoming::new(wal);
    let tip = incoming.tip();
    // The upstream's slot moves to the start that is asked for, so that must be safe here.
    wal.wait_for_flush(tip.end)?;
    let discovery = discover(ConnInfo::parse(&settings.primary_conninfo)?, Some(ours.clone()));
    let Found { target, channel, lineage, .. } = call_upstream(
        &shared.runtime,
        engine,
        backend,
        WaitEvent::new("Client", "LibpqwalreceiverConnect"),
        discovery,
    )?;
    shared.newest_timeline.fetch_max(lineage.history.timeline().0, Ordering::AcqRel);
    let refuse = |message| Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
    match ours.history.compare(tip.end, &lineage.history) {
        Kinship::Follows => {}
        Kinship::Newer => {
            return refuse(format!(
                "the upstream server is on timeline {}, which is older than this node's",
                lineage.history.timeline()
            ));
        }
        Kinship::Parted(position) => {
            (shared.report)(Milestone::Parted);
            return refuse(format!("this node's log has parted from its upstream's at {position}"));
        }
    }
    let start = StartLog {
        client: Some(Client::new(&target, &application_name(settings))),
        lineage: Some(ours.to_message()),
        port: settings.port.into(),
        start: tip.end.0,
        checksum: tip.checksum,
        slot: settings.primary_slot_name.clone(),
    };
    let mut upstream = Upstream::call(&shared.runtime, channel, start, backend.latch().clone());
    let notifiers = [
        wal.flush_notifier(),
        engine.config().changed(),
        engine.slots().changed(),
        engine.senders().holds_changed(),
        engine.reservations_changed(),
    ];
    let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
    let (mut snapshots_ending, mut replaying) = (None, None);
    let mut replay_awaited = true;
    let mut reporter = Reporter::new(world::now());
    loop {
        backend.check()?;
        let current = engine.config().current();
        if (&current.primary_conninfo, &current.primary_slot_name)
            != (&settings.primary_conninfo, &settings.primary_slot_name)
        {
            return Ok(());
        }
        let (mut received, mut turn) = (0, None);
        while received < MAX_MESSAGES_A_ROUND
            && let Some(response) = upstream.receive()?
        {
            received += 1;
            reporter.heard(
                world::now(),
                matches!(&response, Response::Keepalive(keepalive) if keepalive.reply_requested),
            );
            // A commit upstream may be waiting. A backlog is synced while more of it arrives.
            match &response {
                Response::Briefing(briefing) => replay_awaited = !briefing.replay_unawaited,
                Response::Log(log) if log.data.len() > PROMPT_BYTES => turn = None,
                Response::Log(_) if turn.is_none() => turn = wal.take_turn(),
                _ => {}
            }
            let upstream_end = accept(shared, &mut incoming, response)?;
            let mut status = shared.status.lock();
            let status = status.get_or_insert_with(|| {
                connected(&target, tip.end);
                ReceiverStatus::new(backend.pid, &target, &settings.primary_slot_name, tip.end)
            });
            status.last_heard = Timestamp::now();
            if let Some((end, sent_at)) = upstream_end {
                (status.upstream_end, status.last_sent) = ((end, status.last_heard), Some(sent_at));
            }
        }
        turn.into_iter().for_each(|turn| engine.flush_in_turn(turn));

        // Before reading the positions. While log flows, each report of a flush tells of replay too.
        let awaited = replay_awaited && engine.guards().quorum;
        let look_again = reporter.busy_until(world::now()).filter(|_| !awaited);
        if look_again.is_some() == replaying.is_some() {
            replaying =
                look_again.is_none().then(|| engine.replay_notifier().subscribe(backend.latch()));
        }
        let standing = Standing {
            flushed: wal.flushed(),
            replayed: engine.replayed(),
            feedback: engine.feedback(),
        };
        let timing = Timing {
            status_interval: current.wal_receiver_status_interval,
            timeout: current.wal_receiver_timeout,
            awaited,
        };
        let due = reporter.poll(world::now(), standing, timing);
        if due.timed_out {
            return Err(Error::new(
                SqlState::CONNECTION_FAILURE,
                "terminating walreceiver due to timeout",
            )
            .hint("The upstream server said nothing for wal_receiver_timeout."));
        }
        if due.feedback {
            upstream.send(feedback(standing.feedback))?;
        }
        if due.status {
            let (written, flushed, replayed) =
                (incoming.tip().end.0, standing.flushed.0, standing.replayed.0);
            upstream.send(Request::Status(proto::Status {
                written,
                flushed,
                replayed,
                reply_requested: due.ask_for_reply,
            }))?;
        }

        // Every query's end fires this, so it is heard only while a snapshot holds xmin back.
        let held_back = standing.feedback.holds.xmin.is_some_and(|xmin| xmin < engine.visible());
        if held_back != snapshots_ending.is_some() {
            snapshots_ending =
                held_back.then(|| engine.readers().released().subscribe(backend.latch()));
        } else if received < MAX_MESSAGES_A_ROUND {
            let next = due.next.into_iter().chain(look_again).min();
            backend.sleep(WaitEvent::new("Activity", "WalReceiverMain"), next)?;
        }
    }
}

/// Returns the end of the upstream's log and the time there, if the message tells them.
fn accept(
    shared: &Shared,
    incoming: &mut Incoming,
    response: Response,
) -> Result<Option<(Lsn, Timestamp)>> {
    Ok(match response {
        Response::Log(log) => {
            incoming.accept(shared.engine.wal(), Lsn(log.start), &log.data)?;
            Some((Lsn(log.end), Timestamp(log.sent_at)))
        }
        Response::Keepalive(keepalive) => Some((Lsn(keepalive.end), Timestamp(keepalive.sent_at))),
        Response::Timeline(lineage) => {
            shared.engine.follow_timeline(lineage.parse_history()?)?;
            tracing::info!("following timeline {} from {}", lineage.timeline, incoming.tip().end);
            None
        }
        Response::Briefing(briefing) => {
            let confirmed = Confirmed {
                by_quorum: Lsn(briefing.confirmed_by_quorum),
                by_slots: Lsn(briefing.confirmed_by_slots),
            };
            shared.engine.confirm(confirmed.up_to(incoming.tip().end));
            shared.engine.keep_for_siblings(Lsn(briefing.keep_from).nonzero());
            shared.awaited.store(briefing.awaited, Ordering::Release);
            if let Some(status) = &mut *shared.status.lock() {
                status.sync_state = briefing.sync_state;
            }
            None
        }
        Response::Reservation(reply) => {
            let grant =
                Grant { catalog_xmin: CommitNo(reply.catalog_xmin), position: Lsn(reply.position) };
            let answer = if reply.granted { Answer::Granted(grant) } else { Answer::Refused };
            shared.engine.settle_reservation(Ticket(reply.reservation), answer);
            None
        }
    })
}

fn feedback(Feedback { holds, reservation }: Feedback) -> Request {
    Request::Feedback(proto::Feedback {
        xmin: holds.xmin.unwrap_or_default().0,
        catalog_xmin: holds.catalog_xmin.unwrap_or_default().0,
        reservation: reservation.unwrap_or_default().0,
    })
}
