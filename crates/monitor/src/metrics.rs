//! A report in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use crate::report::{Held, Level, Loss, Position, Report, Role, Sender, SenderKind, Slot};

pub const METRICS_TYPE: &str = prometheus_text::CONTENT_TYPE;

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, f64)>,
}

#[derive(Debug, Default)]
struct Families(Vec<Family>);

pub fn metrics(report: &Report) -> String {
    let mut families = Families::default();
    families.of_node(report);
    families.of_replication(report);
    families.of_group(report);
    families.of_slots(report);
    families.of_history(report);
    families.of_trouble(report);
    let mut registry = Registry::with_prefix("wakeline");
    let mut text = String::new();
    registry.register_collector(Box::new(families));
    prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, kind, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match kind {
                    Counter => sample.encode_counter::<Labels, _, f64>(value, None)?,
                    _ => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}

fn flag(on: bool) -> f64 {
    f64::from(u8::from(on))
}

fn offset(position: Position) -> f64 {
    position.0.0 as f64
}

fn plain(value: impl Into<Option<f64>>) -> Option<(Labels, f64)> {
    value.into().map(|value| (Vec::new(), value))
}

fn labelled(label: &'static str, text: &str, value: f64) -> (Labels, f64) {
    (vec![(label, text.to_owned())], value)
}

#[rustfmt::skip]
impl Families {
    fn add(
        &mut self,
        kind: MetricType,
        name: &'static str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        self.0.push(Family { name, help, kind, samples: samples.into_iter().collect() });
    }

    fn of_node(&mut self, report: &Report) {
        let log = &report.log;
        let identity = [("version", &report.version), ("system_id", &report.system_id), ("name", &report.name)];
        self.add(Gauge, "node_info", "Its release, its cluster and its cluster_name.",
            [(identity.map(|(label, text)| (label, text.clone())).into(), 1.0)]);
        self.add(Gauge, "start_time_seconds", "When the server started.", plain(report.started));
        self.add(Gauge, "primary", "Whether this node is a primary.", plain(flag(report.role == Role::Primary)));
        self.add(Gauge, "timeline", "The timeline that it is on.", plain(f64::from(report.timeline)));
        self.add(Gauge, "connections", "SQL sessions.", plain(report.connections as f64));
        self.add(Gauge, "max_connections", "The limit on those.", plain(report.max_connections as f64));
        self.add(Counter, "log_flushed_bytes", "The end of the flushed log.", plain(offset(log.flushed)));
        self.add(Counter, "log_applied_bytes", "The end of the log that is applied.", plain(offset(log.applied)));
        self.add(Gauge, "log_kept_bytes", "The log on disk.", plain(log.flushed.0.bytes_since(log.oldest.0) as f64));
        self.add(Gauge, "log_disk_free_bytes", "Room on the log's file system.",
            plain(log.disk_free_bytes.map(|bytes| bytes as f64)));
        self.add(Gauge, "unreleased_bytes", "Log that consumers may not read yet.", plain(log.unreleased.bytes as f64));
        self.add(Gauge, "unreleased_seconds", "The age of the first commit in that.", plain(log.unreleased.seconds));
    }

    fn of_group(&mut self, report: &Report) {
        let group = report.group.as_ref();
        let members = || group.iter().flat_map(|group| &group.members);
        self.add(Gauge, "member_voter", "Whether a member of the group has a vote.",
            members().map(|it| labelled("member", &it.name, flag(it.voter))));
        self.add(Gauge, "member_primary", "Whether it is the primary.",
            members().map(|it| labelled("member", &it.name, flag(it.primary))));
        self.add(Gauge, "member_healthy", "Whether the primary hears from it.",
            members().filter_map(|it| Some(labelled("member", &it.name, flag(it.healthy?)))));
        self.add(Gauge, "group_failures_tolerated", "How many more voters can fail before writes stop.",
            plain(group.and_then(|it| it.failures_tolerated).map(|it| it as f64)));
        let election = group.and_then(|group| group.last_election.as_ref());
        self.add(Gauge, "last_election_time_seconds", "When the primary was elected, and why.",
            election.map(|it| (vec![("winner", it.winner.clone()), ("cause", it.cause.clone())], it.time)));
    }

    fn of_replication(&mut self, report: &Report) {
        let upstream = report.upstream.as_ref();
        self.add(Gauge, "upstream_streaming", "Whether this standby is streaming.",
            plain(upstream.map(|it| flag(it.streaming))));
        self.add(Gauge, "replay_paused", "Whether its replay is paused.", plain(upstream.map(|it| flag(it.paused))));
        self.add(Gauge, "replay_lag_bytes", "Log that it knows of and has not replayed.",
            plain(upstream.map(|it| it.lag.bytes as f64)));
        self.add(Gauge, "replay_lag_seconds", "The age of the first commit in that.",
            plain(upstream.and_then(|it| it.lag.seconds)));

        // A standby that has just reconnected can be listed twice. Keep one per address, because a
        // series must be unique.
        let standbys = report.senders.iter().filter(|sender| sender.kind == SenderKind::Standby);
        let standbys: std::collections::BTreeMap<_, _> =
            standbys.filter_map(|it| Some((it.address.as_ref()?.to_string(), it))).collect();
        let each = |value: fn(&Sender) -> Option<f64>| standbys.iter().filter_map(move |(address, it)| {
            Some((vec![("name", it.name.clone()), ("address", address.clone())], value(it)?))
        });
        self.add(Gauge, "standbys", "The standbys that are connected.", plain(standbys.len() as f64));
        self.add(Gauge, "standby_synchronous", "Whether commits wait for a standby.",
            each(|it| Some(flag(it.is_synchronous()))));
        self.add(Gauge, "standby_lag_bytes", "Log that it has not replayed.", each(|it| Some(it.lag?.bytes as f64)));
        self.add(Gauge, "standby_lag_seconds", "The age of the first commit in that.", each(|it| it.lag?.seconds));
        self.add(Gauge, "failover_lossless", "Whether this primary has a standby with every acknowledged commit.",
            plain(upstream.is_none().then(|| flag(matches!(report.failover.loss, Loss::Nothing | Loss::NothingYet)))));

        let subscriptions = report.subscriptions.iter().map(|it| {
            (vec![("subscription", it.name.clone()), ("database", it.database.clone())], it)
        });
        self.add(Gauge, "subscription_streaming", "Whether an enabled subscription is streaming.",
            subscriptions.clone().filter(|(_, it)| it.enabled && upstream.is_none())
                .map(|(labels, it)| (labels, flag(it.streaming))));
        self.add(Counter, "subscription_errors", "Its errors in applying and copying.",
            subscriptions.map(|(labels, it)| (labels, it.errors as f64)));

        let relay = report.subscriptions.iter().find_map(|it| it.relay.as_ref());
        let lag = relay.and_then(|relay| relay.lag);
        self.add(Gauge, "relay_lag_bytes", "The source's log that the relay has not taken.", plain(lag.map(|it| it.bytes as f64)));
        self.add(Gauge, "relay_lag_seconds", "How long ago the source wrote that.", plain(lag.and_then(|it| it.seconds)));
        self.add(Gauge, "relay_held_bytes", "The log that the relay's slot keeps on the source.",
            plain(relay.and_then(|it| it.held_bytes).map(|bytes| bytes as f64)));
        self.add(Gauge, "relay_table", "The state of each table's copy, as a label.",
            relay.iter().flat_map(|relay| &relay.tables).map(|it| {
                (vec![("schema", it.schema.clone()), ("table", it.name.clone()), ("state", it.state.clone())], 1.0)
            }));
    }

    fn of_slots(&mut self, report: &Report) {
        let each = |value: fn(&Slot) -> Option<f64>| report.slots.iter().filter_map(move |it| {
            Some((vec![("slot", it.name.clone()), ("kind", it.kind.as_str().to_owned())], value(it)?))
        });
        self.add(Gauge, "slot_active", "Whether a slot is in use on this node.", each(|it| Some(flag(it.reader.is_some()))));
        self.add(Gauge, "slot_invalid", "Whether it is invalid.", each(|it| Some(flag(it.invalidation_reason.is_some()))));
        self.add(Gauge, "slot_retained_bytes", "The log that it keeps.", each(|it| Some(it.retained_bytes as f64)));
        self.add(Gauge, "slot_safe_bytes", "How much more it may keep.", each(|it| Some(it.safe_wal_size? as f64)));
        self.add(Gauge, "slot_lag_bytes", "Log that its reader has not acknowledged.", each(|it| Some(it.lag?.bytes as f64)));
        self.add(Gauge, "slot_lag_seconds", "The age of the first commit in that.", each(|it| it.lag?.seconds));
        self.add(Gauge, "slot_held_transactions", "The transactions whose dead rows it keeps.",
            each(|it| Some(it.rows_age? as f64)));
    }

    fn of_history(&mut self, report: &Report) {
        let history = report.history.as_ref();
        self.add(Gauge, "history_oldest_time_seconds", "The oldest time that a slot can be rewound to.",
            plain(history.map(|it| it.oldest_time)));
        self.add(Gauge, "history_bytes", "The log since then.", plain(history.map(|it| it.bytes as f64)));
        let archive = report.archive.as_ref();
        let lag = archive.and_then(|archive| archive.lag);
        self.add(Gauge, "archive_lag_bytes", "Log that is not in the archive yet.", plain(lag.map(|it| it.bytes as f64)));
        self.add(Gauge, "archive_lag_seconds", "The age of the first commit in that.", plain(lag.and_then(|it| it.seconds)));
        self.add(Gauge, "archive_failing", "Whether archiving, backing up or pruning is failing.",
            plain(archive.map(|it| flag(it.failure.is_some()))));
        self.add(Gauge, "archive_backup_time_seconds", "When the archive's newest backup was finished.",
            plain(archive.and_then(|it| it.newest_backup_time)));
    }

    fn of_trouble(&mut self, report: &Report) {
        let counters = &report.counters;
        let warnings = report.concerns.iter().filter(|concern| concern.level == Level::Warning);
        self.add(Gauge, "warnings", "The warnings in its status.", plain(warnings.clone().count() as f64));
        self.add(Gauge, "held_back", "Those of them that are about holding this back.",
            [("log", Held::Log), ("clean_up", Held::CleanUp), ("release", Held::Release)].map(|(name, held)| {
                labelled("what", name, warnings.clone().filter(|it| it.holds.contains(&held)).count() as f64)
            }));
        self.add(Counter, "cancelled_readers", "Sessions cancelled by a conflict.", plain(counters.cancelled_readers as f64));
        self.add(Counter, "invalidated_slots", "Slots that have been invalidated.",
            counters.invalidated_slots.iter().map(|(reason, count)| labelled("reason", reason, *count as f64)));
        self.add(Counter, "archived_files", "Files that have been archived.", plain(counters.archived_files as f64));
        self.add(Counter, "archive_failures", "Failed tries to archive one.", plain(counters.archive_failures as f64));
    }
}
