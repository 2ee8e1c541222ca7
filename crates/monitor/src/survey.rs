//! Builds a report from a running node.

use std::cmp::Reverse;
use std::sync::{Arc, LazyLock};

use wakeline_engine::{Engine, PauseState, SlotView, SyncWait};
use wakeline_feedback::{SenderState, SenderStatus, SyncState};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_slots::Invalidation;
use wakeline_subscriber::{Subscriber, Subscriptions};
use wakeline_timeline::ForkKind;
use wakeline_types::{
    BackendKind, CommitNo, Error, Lsn, Oid, SERVER_VERSION, TimelineId, Timestamp, random_u64,
};
use wakeline_walreceiver::Receiver;

use crate::backlog::Backlog;
use crate::group::{self, Heartbeats};
use crate::report::*;
use crate::{concerns, failover, history};

static PROCESS_ID: LazyLock<u64> = LazyLock::new(random_u64);

/// The parts of a node that a report describes.
pub trait Watched: Send + Sync {
    fn engine(&self) -> &Engine;

    fn receiver(&self) -> Option<Arc<Receiver>>;

    /// Why the node cannot finish a change of role, while that lasts.
    fn fenced_by(&self) -> Option<Error>;

    fn subscriptions(&self) -> &Subscriber;

    /// This is `None` unless the node is a member of a group.
    fn heartbeats(&self) -> Option<Heartbeats>;
}

/// The state that is shared while one report is built.
pub(crate) struct Survey<'a> {
    pub engine: &'a Engine,
    pub settings: Arc<Settings>,
    pub now: Timestamp,
    /// How far the synchronous standbys have confirmed the log. It is read before the senders are,
    /// so their positions are at least as new.
    pub acknowledged: Lsn,
    pub backlog: Backlog,
    pub receiver: Option<Arc<Receiver>>,
    pub fenced_by: Option<Error>,
}

/// Builds a report. This blocks, because it reads the log.
pub fn survey(node: &dyn Watched) -> Report {
    let engine = node.engine();
    let now = Timestamp::now();
    // Read the positions from the lowest to the highest, so that they stay in order while the log
    // grows.
    let released = engine.positions().released(SyncWait { quorum: true, slots: true });
    let acknowledged = engine.positions().released(SyncWait { quorum: true, slots: false });
    let applied = engine.positions().applied();
    let flushed = engine.wal().flushed();
    let mut survey = Survey {
        engine,
        settings: engine.config().current(),
        now,
        acknowledged,
        backlog: Backlog::new(engine.wal().reader(), flushed, now),
        receiver: node.receiver(),
        fenced_by: node.fenced_by(),
    };
    let segments = engine.wal().segments();
    let backends = engine.backends().list();
    let history = segments.history();
    let slots = engine.retention().slot_views();
    let is_standby = engine.in_recovery();
    let fork = |fork: &_| {
        let wakeline_timeline::Fork { parent, position, .. } = fork;
        Fork {
            parent: parent.0,
            position: Position(*position),
            lossless: fork.kind() == ForkKind::Lossless,
            copy: fork.kind() == ForkKind::Copy,
        }
    };
    let mut report = Report {
        id: format!("{:016x}", *PROCESS_ID),
        system_id: segments.system().to_string(),
        name: survey.settings.cluster_name.clone(),
        version: SERVER_VERSION.to_owned(),
        port: survey.settings.port,
        time: unix(now),
        started: unix(backends.iter().map(|backend| backend.started).min().unwrap_or(now)),
        role: if is_standby { Role::Standby } else { Role::Primary },
        timeline: history.timeline().0,
        forks: history.forks().iter().map(fork).collect(),
        log: Log {
            oldest: Position(segments.oldest()),
            released: Position(released),
            applied: Position(applied),
            flushed: Position(flushed),
            unreleased: Backlog::new(engine.wal().reader(), applied, now).after(released),
            disk_free_bytes: segments.space().ok().map(|space| space.free_bytes),
        },
        connections: backends.iter().filter(|backend| backend.kind == BackendKind::Client).count(),
        max_connections: survey.settings.max_connections,
        upstream: is_standby.then(|| survey.upstream(applied)),
        senders: (engine.sync_rep().sender_views().iter())
            .filter_map(|(status, (_, sync))| survey.sender(status, *sync, &slots))
            .collect(),
        slots: (slots.iter().filter(|view| !view.status.creating))
            .map(|view| survey.slot(view, flushed, |at| history.timeline_at(at)))
            .collect(),
        subscriptions: survey.subscriptions(node.subscriptions()),
        counters: survey.counters(),
        events: survey.events(),
        group: group::describe(&survey, node.heartbeats()),
        history: history::describe_history(&survey),
        archive: history::describe_archive(&mut survey),
        ..Report::default()
    };
    let synchronous = report.senders.iter().filter(|sender| sender.is_synchronous()).count();
    let wanted = survey.settings.synchronous_standbys().map_or(0, |wanted| wanted.count);
    report.commits_blocked = !is_standby && synchronous < wanted;
    report.concerns = concerns::find(&survey, &report);
    report.failover = failover::judge(&survey, &report);
    report
}

/// How far a standby's replay is behind its upstream's log. `None` unless the standby is streaming.
pub fn replay_lag_bytes(node: &dyn Watched) -> Option<u64> {
    let engine = node.engine();
    let status = node.receiver()?.status()?;
    Some(
        status
            .upstream_end
            .0
            .max(engine.wal().flushed())
            .bytes_since(engine.positions().replayed()),
    )
}

/// How much of its upstream's log a standby has yet to flush. `None` unless the standby is
/// streaming.
pub fn receipt_lag_bytes(node: &dyn Watched) -> Option<u64> {
    let status = node.receiver()?.status()?;
    Some(status.upstream_end.0.bytes_since(node.engine().wal().flushed()))
}

pub(crate) fn unix(time: Timestamp) -> f64 {
    time.unix_micros() as f64 / 1e6
}

impl Survey<'_> {
    pub fn seconds_since(&self, time: Timestamp) -> f64 {
        self.now.since(time).as_secs_f64()
    }

    /// Roughly how many transactions have committed since `commit`. Each uses two numbers.
    pub fn age(&self, commit: CommitNo) -> u64 {
        self.engine.positions().visible().0.saturating_sub(commit.0).div_ceil(2)
    }

    pub fn database_name(&self, id: Oid) -> String {
        let database = self.engine.current_catalog().database(id);
        database.map_or_else(|| id.to_string(), |database| database.name.clone())
    }

    fn upstream(&mut self, replayed: Lsn) -> UpstreamReport {
        let status = self.receiver.as_ref().and_then(|receiver| receiver.status());
        let servers = match (&status, &self.settings.primary_conninfo) {
            (Some(status), _) => vec![status.upstream.clone()],
            (None, unset) if unset.is_empty() => Vec::new(),
            (None, text) => ConnInfo::parse(text)
                .and_then(ConnInfo::with_environment)
                .and_then(|it| it.servers())
                .unwrap_or_default(),
        };
        let address = |it: &ConnInfo| Address { host: it.host().to_owned(), port: it.port() };
        let mut lag = self.backlog.after(replayed);
        let heard_of = status.as_ref().map_or(0, |it| it.upstream_end.0.bytes_since(replayed));
        if heard_of > lag.bytes {
            // The log that has not arrived yet may hold a commit, so do not report that there is
            // none.
            lag = Lag { bytes: heard_of, seconds: lag.seconds.filter(|_| !lag.has_no_commit()) };
        }
        UpstreamReport {
            servers: servers.iter().map(address).collect(),
            streaming: status.is_some(),
            application_name: self.engine.roster().node_name(),
            slot: Some(self.settings.primary_slot_name.clone()).filter(|name| !name.is_empty()),
            lag,
            paused: self
                .engine
                .replay()
                .pause_state()
                .is_ok_and(|state| state != PauseState::Running),
        }
    }

    /// Describes a sender. Returns `None` for a replication connection that is not streaming.
    fn sender(
        &mut self,
        status: &SenderStatus,
        sync: SyncState,
        slots: &[SlotView],
    ) -> Option<Sender> {
        let kind = match status.state {
            SenderState::Startup => return None,
            SenderState::Backup => SenderKind::Backup,
            _ if status.logical => SenderKind::Consumer,
            _ if status.standby_port.is_some() => SenderKind::Standby,
            _ => SenderKind::LogReader,
        };
        let pid = status.backend.pid;
        let positions = status.positions;
        let slot = slots.iter().find(|view| view.status.active_pid == Some(pid));
        let slot = slot.map(|view| &view.status.state);
        let confirmed = slot.and_then(|slot| Some(slot.logical.as_ref()?.confirmed_flush));
        let reached = confirmed.or(positions.replayed).or(positions.flushed).or(positions.written);
        // Cap the position at what was sent. A standby cannot have more, whatever it reports.
        let flushed = positions.flushed.min(status.sent);
        let client = status.backend.activity().client;
        Some(Sender {
            pid: pid.0,
            kind,
            name: status.application_name.clone(),
            address: client.map(|client| Address {
                host: client.ip().to_canonical().to_string(),
                port: status.standby_port.unwrap_or(client.port()),
            }),
            state: status.state.as_str().to_owned(),
            sync_state: sync.as_str().to_owned(),
            slot: slot.map(|slot| slot.name.to_string()),
            flushed: flushed.map(Position),
            flush_lag: flushed
                .filter(|_| kind == SenderKind::Standby)
                .map(|at| self.backlog.after(at)),
            replayed: positions.replayed.map(Position),
            lag: (reached.filter(|_| kind != SenderKind::Backup))
                .map(|at| self.backlog.after_or_from(at, slot.and_then(|slot| slot.restart_lsn))),
        })
    }

    fn slot(&mut self, view: &SlotView, end: Lsn, timeline: impl Fn(Lsn) -> TimelineId) -> Slot {
        let status = &view.status;
        let state = &view.status.state;
        let logical = state.logical.as_ref();
        let restart = state.restart_lsn;
        let position = restart.map(|at| logical.map_or(at, |logical| logical.confirmed_flush));
        let reader = status.active_pid.map(|pid| {
            let backend = self.engine.backends().connection(pid);
            backend.map(|backend| backend.activity().application_name.clone()).unwrap_or_default()
        });
        Slot {
            name: state.name.to_string(),
            kind: match logical {
                None => SlotKind::Physical,
                Some(logical) if logical.failover => SlotKind::Failover,
                Some(_) => SlotKind::Local,
            },
            database: state.database().map(|id| self.database_name(id)),
            plugin: logical.map(|logical| logical.plugin.clone()),
            reader,
            idle_seconds: status.inactive_since.map(|since| self.seconds_since(since)),
            position: position.map(Position),
            timeline: position.map(|at| timeline(at).0),
            lag: position.map(|at| self.backlog.after_or_from(at, restart)),
            retained_bytes: restart.map_or(0, |at| end.bytes_since(at)),
            rows_age: state.holds.xmin.map(|held| self.age(held)),
            catalog_age: state.holds.catalog_xmin.map(|held| self.age(held)),
            wal_status: view.wal_status.map(|status| status.as_str().to_owned()),
            safe_wal_size: view.safe_wal_size,
            invalidation_reason: state.invalidation.map(|reason| reason.as_str().to_owned()),
        }
    }

    fn subscriptions(&self, subscriber: &Subscriber) -> Vec<Subscription> {
        let all = self.engine.current_catalog().subscriptions().into_iter();
        all.map(|each| {
            let workers = subscriber.workers(each.id);
            let counts = subscriber.statistics(each.id);
            Subscription {
                name: each.name.clone(),
                database: self.database_name(each.database),
                enabled: each.enabled,
                streaming: workers.iter().any(|it| it.table.is_none() && it.received.is_some()),
                errors: counts.apply_errors + counts.sync_errors,
                failure: subscriber.failure(each.id).map(|error| Failure {
                    sqlstate: error.code.to_string(),
                    message: error.message.clone(),
                    hint: error.hint.clone(),
                }),
                relay: each.options.relay.then(|| crate::relay::report(subscriber, each.id)),
            }
        })
        .collect()
    }

    fn counters(&self) -> Counters {
        let engine = self.engine;
        let archiver = self.engine.archiving().statistics().clone();
        let losses = engine.slots().losses();
        let invalidated = |reason: Invalidation| (reason.as_str().to_owned(), losses.count(reason));
        Counters {
            cancelled_readers: engine.readers().cancelled(),
            invalidated_slots: Invalidation::ALL.map(invalidated).into(),
            archived_files: archiver.archived.count,
            archive_failures: archiver.failed.count,
        }
    }

    fn events(&self) -> Vec<Event> {
        let conflicts = self.engine.readers().cancellations().into_iter().map(|each| {
let pid = each.pid;
let database = self.database_name(each.database);
            let text = format!(
                "Session {pid} in database \"{database}\" was cancelled: clean-up passed its snapshot."
            );
            (each.time, EventKind::Conflict, text)
        });
        let losses = self.engine.slots().losses().recent.into_iter().map(|each| {
            let text = format!("Slot \"{}\" was invalidated: {}.", each.slot, each.reason.as_str());
            (each.time, EventKind::Invalidation, text)
        });
        let mut events: Vec<_> = conflicts.chain(losses).collect();
        events.sort_by_key(|(time, ..)| Reverse(*time));
        events
            .into_iter()
            .map(|(time, kind, text)| Event { time: unix(time), kind, text })
            .collect()
    }
}
