//! One connection to the upstream, from its start to its failure.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use wakeline_engine::Feedback;
use wakeline_feedback::{Answer, Confirmed, Grant, SyncState, Ticket};
use wakeline_peers::{Address, Contact, Promise};
use wakeline_proto::log_request::Request;
use wakeline_proto::log_response::Response;
use wakeline_proto::{self as proto, Client, StartLog};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_timeline::LogMatch;
use wakeline_types::world::Safeguard;
use wakeline_types::{
    Backend, CommitNo, Error, Lsn, Result, SqlState, Timestamp, WaitEvent, world,
};
use wakeline_wal::Incoming;

use crate::discovery::{Hosts, discover};
use crate::receiver::Shared;
use crate::reporter::{Reporter, StandbyReply, Timing};
use crate::rewind::cut_in_place;
use crate::task::call_upstream;
use crate::thread_runtime::ThreadRuntime;
use crate::wal_stream::WalStream;
use crate::{Found, Milestone, ReceiverStatus, SystemIdentity};

/// The most messages to receive between chances to report, so that a fast stream cannot delay
/// reports.
const MAX_MESSAGES_PER_ROUND: usize = 16;
/// The receiver flushes messages up to this size itself.
const INLINE_FLUSH_BYTES: usize = 64 << 10;

/// Returns `Ok` when the settings name another upstream, or the log has been cut, so that the caller
/// connects again at once. `connected` is called on the first reply.
pub(crate) fn stream(
    shared: &Shared,
    backend: &Arc<Backend>,
    settings: &Settings,
    connected: &mut dyn FnMut(&ConnInfo, Lsn),
) -> Result<()> {
    let engine = &shared.engine;
    let wal = engine.wal();
    let ours = SystemIdentity::of(engine);
    let mut incoming = Incoming::new(wal);
    let tip = incoming.tip();
    // The upstream moves its slot to the requested start, so the log up to there must be durable
    // here.
    wal.wait_for_flush(tip.end)?;
    let discovery = discover(Hosts::of(engine, settings)?, Some(ours.clone()));
    let runtime = ThreadRuntime::new(&shared.runtime)?;
    let sleep =
        || runtime.sleep(backend, WaitEvent::new("Client", "LibpqwalreceiverConnect"), None);
    let found = call_upstream(runtime.handle(), engine, backend, sleep, discovery)?;
    require_followable(shared, &ours, tip.end, &found)?;
    if let LogMatch::Parted(position) = ours.history.compare(tip.end, &found.lineage.history) {
        ours.require_no_copy(&found.lineage, position)?;
        if cut_in_place(engine, backend, position, &found.lineage.history)? {
            return Ok(());
        }
        (shared.report)(Milestone::Parted);
        let message = format!("this node's log has parted from its upstream's at {position}");
        return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
    }
    if shared.follower.is_member && found.oldest > tip.end {
        // The stream is about to be refused, and a group must heal without an operator.
        (shared.report)(Milestone::Parted);
    }
    let Found { target, channel, .. } = found;
    let contact = Contact::of(settings);
    let start = StartLog {
        client: Some(Client::new(&target, &settings.standby_name())),
        lineage: Some(ours.to_message()),
        port: contact.port.into(),
        start: tip.end.0,
        checksum: tip.checksum,
        slot: settings.primary_slot_name.clone(),
        node_id: shared.follower.id.0,
        host: contact.host.unwrap_or_default(),
        upstream_host: target.host().to_owned(),
        upstream_port: target.port().into(),
    };
    let mut wal_stream = WalStream::call(runtime.handle(), channel, start, backend.latch().clone());
    let notifiers = [
        wal.flush_notifier(),
        engine.config().changed(),
        engine.slots().changed(),
        engine.senders().holds_changed(),
        engine.horizons().reservations_changed(),
    ];
    let _subscriptions = notifiers.map(|notifier| notifier.subscribe(backend.latch()));
    let mut snapshots_ending = None;
    let mut replaying = None;
    let mut replay_awaited = true;
    let mut reporter = Reporter::new(world::now());
    loop {
        backend.check()?;
        let current = engine.config().current();
        if current.primary_conninfo != settings.primary_conninfo
            || current.primary_slot_name != settings.primary_slot_name
        {
            return Ok(());
        }
        let mut received = 0;
        let mut leader = None;
        while received < MAX_MESSAGES_PER_ROUND
            && let Some(response) = wal_stream.receive()?
        {
            received += 1;
            reporter.heard(
                world::now(),
                matches!(&response, Response::Keepalive(keepalive) if keepalive.reply_requested),
            );
            // Flush small messages on this thread, since a commit upstream may be waiting. Leave
            // large ones to the flusher, so that a backlog is synced while more of it arrives.
            match &response {
                Response::Briefing(status) => replay_awaited = !status.replay_unawaited,
                Response::Log(log) if log.data.len() > INLINE_FLUSH_BYTES => leader = None,
                Response::Log(_) if leader.is_none() => leader = wal.try_lead_flush(),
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
                status.upstream_end = (end, status.last_heard);
                status.last_sent = Some(sent_at);
            }
        }
        if let Some(leader) = leader {
            engine.commits().flush_as(leader);
        }

        // Subscribe to replay before reading the positions, so that no wake-up is missed. While log
        // is arriving there is no need to, as each report of a flush carries the replay position.
        let commits_wait =
            engine.positions().sync_waits().quorum || engine.positions().needs_majority();
        let awaited = replay_awaited && commits_wait;
        let look_again = reporter.busy_until(world::now()).filter(|_| !awaited);
        if look_again.is_some() == replaying.is_some() {
            replaying = look_again
                .is_none()
                .then(|| engine.positions().notifiers().replay.subscribe(backend.latch()));
        }
        let reply = StandbyReply {
            flushed: wal.flushed(),
            replayed: engine.positions().replayed(),
            feedback: engine.horizons().feedback(),
        };
        let timing = Timing {
            status_interval: current.wal_receiver_status_interval,
            timeout: current.wal_receiver_timeout,
            awaited,
        };
        let due = reporter.poll(world::now(), reply, timing);
        if due.timed_out {
            return Err(Error::new(
                SqlState::CONNECTION_FAILURE,
                "terminating walreceiver due to timeout",
            )
            .hint("The upstream server said nothing for wal_receiver_timeout."));
        }
        if due.feedback {
            wal_stream.send(feedback(reply.feedback))?;
        }
        if due.status {
            wal_stream.send(Request::Status(proto::Status {
                written: incoming.tip().end.0,
                flushed: reply.flushed.0,
                replayed: reply.replayed.0,
                reply_requested: due.ask_for_reply,
            }))?;
        }

        // The end of every query fires this notifier, so subscribe only while a snapshot holds xmin
        // back.
        let held_back =
            reply.feedback.holds.xmin.is_some_and(|xmin| xmin < engine.positions().visible());
        if held_back != snapshots_ending.is_some() {
            snapshots_ending =
                held_back.then(|| engine.readers().released().subscribe(backend.latch()));
        } else if received < MAX_MESSAGES_PER_ROUND {
            let next = due.next.into_iter().chain(look_again).min();
            runtime.sleep(backend, WaitEvent::new("Activity", "WalReceiverMain"), next)?;
        }
    }
}

/// Refuses an upstream that this node, whose log ends at `end`, must not take log from.
fn require_followable(
    shared: &Shared,
    ours: &SystemIdentity,
    end: Lsn,
    upstream: &Found,
) -> Result<()> {
    let theirs = &upstream.lineage.history;
    let timeline = theirs.timeline();
    shared.newest_timeline.fetch_max(timeline.0, Ordering::AcqRel);
    let refusal = |message| Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
    let outdated = |than: String| {
        if upstream.primary {
            (shared.report)(Milestone::OutdatedPrimary(Address::of(&upstream.target)));
        }
        refusal(format!(
            "the upstream server is on timeline {timeline}, which is older than {than}"
        ))
    };
    let log_match = ours.history.compare(end, theirs);
    if log_match == LogMatch::Newer {
        return Err(outdated("this node's".to_owned()));
    }
    let promise = shared.follower.promise.as_ref().filter(|_| Safeguard::PromiseKept.stands());
    if let Some(promise) = promise.filter(|promise| promise.is_outstanding(theirs)) {
        let Promise { timeline, address, .. } = promise;
        return Err(outdated(format!("timeline {timeline}, which this node has promised to {address}"))
            .hint("Point primary_conninfo at the new primary. If that server is gone for good, run \"wakeline promote --force\" on the one that is to be the primary."));
    }
    Ok(())
}

/// Applies one message. Returns the end of the upstream's log and the time of sending, if the
/// message has them.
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
            shared.engine.replay().follow_timeline(lineage.parse_history()?)?;
            tracing::info!("following timeline {} from {}", lineage.timeline, incoming.tip().end);
            None
        }
        Response::Briefing(upstream) => {
            let confirmed = Confirmed {
                by_quorum: Lsn(upstream.confirmed_by_quorum),
                by_slots: Lsn(upstream.confirmed_by_slots),
                by_majority: Lsn(upstream.confirmed_by_majority),
            };
            shared.engine.positions().confirm(confirmed.up_to(incoming.tip().end));
            shared.engine.retention().keep_for_siblings(Lsn(upstream.keep_from).nonzero());
            shared.awaited.store(upstream.awaited, Ordering::Release);
            if let Some(status) = &mut *shared.status.lock() {
                status.sync_state = parse_sync_state(&upstream.sync_state);
            }
            None
        }
        Response::Reservation(reply) => {
            let grant =
                Grant { catalog_xmin: CommitNo(reply.catalog_xmin), position: Lsn(reply.position) };
            let answer = if reply.granted { Answer::Granted(grant) } else { Answer::Refused };
            shared.engine.horizons().settle_reservation(Ticket(reply.reservation), answer);
            None
        }
    })
}

/// The message carries the state as text, which is empty if commits wait for no standby.
fn parse_sync_state(text: &str) -> Option<SyncState> {
    [SyncState::Async, SyncState::Potential, SyncState::Sync, SyncState::Quorum]
        .into_iter()
        .find(|state| state.as_str() == text)
}

fn feedback(Feedback { holds, reservation }: Feedback) -> Request {
    Request::Feedback(proto::Feedback {
        xmin: holds.xmin.unwrap_or_default().0,
        catalog_xmin: holds.catalog_xmin.unwrap_or_default().0,
        reservation: reservation.unwrap_or_default().0,
    })
}
