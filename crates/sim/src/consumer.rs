//! Logical consumers. Each creates a slot, reads it over gRPC from any node that serves it, and
//! resumes from its token. Now and then one rewinds its slot, and must get the same commits again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use wakeline_engine::NewSlot;
use wakeline_proto::changes_client::ChangesClient;
use wakeline_proto::channel::Channel;
use wakeline_proto::event::Event;
use wakeline_proto::tasks::{block_on, within};
use wakeline_proto::{
    ChangesRequest, Client, CreateSlotRequest, ResumeToken, RowChange, StartChanges,
    changes_request, from_status, value,
};
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};

use crate::clients::tolerate;
use crate::cluster::{Running, address, cluster};
use crate::history::{Delivery, Tx};
use crate::scheduler::{elapsed, tally, trace, violate};
use crate::tables::{ENTRIES, Effects, RECENT, TOTALS};
use crate::{chance, slots};

/// A consumer that hears nothing for this long tries another node.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Failover,
    /// A slot that exists only on this node.
    Local(usize),
}

/// The rows of one transaction, or of a snapshot.
#[derive(Default)]
struct Rows {
    entries: Vec<(i64, Vec<u8>)>,
    effects: Effects,
}

pub struct Consumer {
    kind: Kind,
    slot: String,
    /// The index of this consumer's entry in `History::deliveries`.
    delivery: usize,
    token: Option<ResumeToken>,
    /// The token of each commit that the consumer has.
    commit_tokens: Vec<ResumeToken>,
    /// The timeline of the node that was last asked to rewind the slot.
    rewound_on: Option<TimelineId>,
    /// The snapshot rows received so far. `None` if the snapshot is complete or none is wanted.
    copy: Option<Rows>,
    has_received: bool,
    /// The timeline of the node that was asked for the slot.
    created_on: TimelineId,
    /// When the consumer stops reading. `None` if it reads to the end of the run.
    leaves_at: Option<Duration>,
}

fn client() -> Option<Client> {
    Some(Client::new(&address([0]), "consumer"))
}

fn wait<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = || Err(Error::new(SqlState::CONNECTION_FAILURE, "the server is silent"));
    block_on(&Handle::current(), within(SILENCE_TIMEOUT, work)).unwrap_or_else(silent)
}

/// Connects to `node`, unless it runs a restored backup. A real consumer would not list such a copy
/// among its hosts.
fn connect(node: usize) -> Result<ChangesClient<Channel>> {
    let service = connect_to_any(node)?;
    if cluster().nodes[node].is_copy.get() {
        return Err(Error::new(SqlState::UNABLE_TO_CONNECT, format!("n{node} is a copy")));
    }
    Ok(service)
}

fn connect_to_any(node: usize) -> Result<ChangesClient<Channel>> {
    let channel = wait(Channel::open(&address([node])))?;
    Ok(ChangesClient::new(channel).max_decoding_message_size(wakeline_proto::MAX_RESPONSE_BYTES))
}

/// Creates and reads one slot after another while the cluster is busy. With `stays`, each is read
/// to the end of the run, and otherwise only for a while.
pub fn consume(stays: bool) {
    while cluster().busy.get() {
        chance::pause(0..150);
        let node = chance::below(cluster().nodes.len());
        // Long-lived consumers mostly use failover slots, and short-lived ones mostly local slots.
        let kind = if chance::one_in(4) == stays { Kind::Local(node) } else { Kind::Failover };
        if stays {
            Consumer::create(kind, node).into_iter().for_each(Consumer::read)
        } else {
            visit(kind, node)
        }
    }
}

/// Makes a slot, reads it for a while, and drops it.
pub fn visit(kind: Kind, node: usize) {
    if let Some(mut consumer) = Consumer::create(kind, node) {
        consumer.leaves_at = Some(elapsed() + chance::millis(100..900));
        consumer.read();
    }
}

impl Consumer {
    /// Asks `node` to create a slot. Returns `None` if that fails, or if the workload has ended,
    /// when the slot could miss the run's last commit.
    pub fn create(kind: Kind, node: usize) -> Option<Consumer> {
        let cluster = cluster();
        let slot = cluster.slots.borrow_mut().new_name();
        let created_on = cluster.peek(node, |engine| engine.wal().segments().timeline())?;
        trace(format_args!("asks n{node} for {slot}, {kind:?}"));
        let name = slot.clone();
        let created = match kind {
            Kind::Local(_) => cluster.on(node, move |running| {
                running.connect(|it| {
                    it.create_logical_slot(NewSlot::local(&name, "wakeline")).map(drop)
                })
            })?,
            Kind::Failover => connect(node).and_then(|mut service| {
                let request = CreateSlotRequest {
                    client: client(),
                    database: "postgres".into(),
                    slot: name,
                    ..Default::default()
                };
                wait(async { service.create_slot(request).await.map(drop).map_err(from_status) })
            }),
        };
        let history = &mut *cluster.history.borrow_mut();
        tolerate(created).filter(|()| cluster.busy.get() || cluster.scenario.is_scripted())?;
        trace(format_args!("has {slot}"));
        tally("slots");
        let owed_from = Some(history.next());
        history.deliveries.push(Delivery { slot: slot.clone(), owed_from, ..Delivery::default() });
        Some(Consumer {
            kind,
            slot,
            delivery: history.deliveries.len() - 1,
            token: None,
            commit_tokens: Vec::new(),
            rewound_on: None,
            copy: chance::one_in(5).then(Rows::default),
            has_received: false,
            created_on,
            leaves_at: None,
        })
    }

    /// Reads until the run's last commit arrives, the time to leave comes, or the slot is lost for
    /// a valid reason.
    pub fn read(mut self) {
        let cluster = cluster();
        while !self.is_done() {
            chance::pause(0..120);
            let node = match self.kind {
                Kind::Failover => chance::below(cluster.nodes.len()),
                Kind::Local(node) => node,
            };
            if cluster.busy.get() && !cluster.scenario.is_scripted() && chance::one_in(3) {
                self.rewind(node);
            }
            let upheavals = cluster.slots.borrow().upheavals;
            let Err(error) = self.stream(node) else { continue };
            trace(format_args!("{} on n{node}: {} ({})", self.slot, error.message, error.code));
            // Only the current primary knows the state of a failover slot for sure. A standby may
            // lag, and an old primary may be out of date.
            let is_steady =
                upheavals.is_multiple_of(2) && upheavals == cluster.slots.borrow().upheavals;
            let is_authoritative =
                self.kind != Kind::Failover || is_steady && node == cluster.primary.get();
            if self.is_final(&error, node, is_authoritative) {
                break;
            }
        }
        self.discard();
    }

    /// Asks `node` to rewind the slot to an earlier commit. If it does, the later ones are forgotten.
    fn rewind(&mut self, node: usize) {
        let cluster = cluster();
        // A commit that a failover took back has a position that means something else now.
        let may_have_lost = !cluster.shape.synchronous && cluster.timeline.get() > self.created_on;
        if self.commit_tokens.is_empty() || may_have_lost || cluster.nodes[node].is_copy.get() {
            return;
        }
        let kept = 1 + chance::below(self.commit_tokens.len());
        let token = self.commit_tokens[kept - 1].clone();
        let (slot, position, timeline) =
            (self.slot.clone(), Lsn(token.position), cluster.timeline.get());
        let rewind = move |running: &Running| running.connect(|it| it.rewind_slot(&slot, position));
        match cluster.on(node, rewind) {
            Some(Ok(())) => {
                trace(format_args!("has rewound {} to {position} on n{node}", self.slot));
                tally("slots rewound");
                self.rewound_on = Some(timeline);
                self.token = Some(token);
                self.commit_tokens.truncate(kept);
                cluster.history.borrow_mut().deliveries[self.delivery].commits.truncate(kept);
            }
            Some(Err(error)) => trace(format_args!("{} is not rewound: {error}", self.slot)),
            None => {}
        }
    }

    /// Peeks at the slot from `token` on `node`, which may be a copy. Returns `Ok` if the node
    /// begins to send.
    pub fn peek(&self, node: usize, token: ResumeToken) -> Result<()> {
        let start = StartChanges {
            client: client(),
            database: "postgres".into(),
            slot: self.slot.clone(),
            resume: Some(token),
            ..StartChanges::default()
        };
        let mut service = connect_to_any(node)?;
        wait(async {
            let mut responses =
                service.peek_changes(start).await.map_err(from_status)?.into_inner();
            responses.message().await.map(drop).map_err(from_status)
        })
    }

    /// Starts to drop the slot, and does not wait for the result.
    pub fn discard(self) {
        let cluster = cluster();
        let slot = self.slot;
        let node = if let Kind::Local(node) = self.kind {
            node
        } else {
            chance::below(cluster.nodes.len())
        };
        cluster.spawn_on(node, "command", move |running| {
            drop(running.connect(|connection| connection.drop_slot(&slot, true)));
        });
    }

    fn is_done(&self) -> bool {
        let cluster = cluster();
        let history = cluster.history.borrow();
        let Delivery { commits, copied, .. } = &history.deliveries[self.delivery];
        let has = |last| {
            commits.last().is_some_and(|(tx, _)| *tx == last)
                || copied.as_ref().is_some_and(|all| all.contains(&last))
        };
        history.last.is_some_and(has) || self.leaves_at.is_some_and(|time| elapsed() >= time)
    }

    /// Whether `error` means that the slot is gone for good. An error with no valid cause fails the
    /// run.
    fn is_final(&self, error: &Error, node: usize, is_authoritative: bool) -> bool {
        let cluster = cluster();
        let failed_over = cluster.history.borrow().last_failover > self.created_on;
        // Until the slot has delivered a commit, its own creation may not have reached the
        // standbys.
        let may_be_lost = failed_over && !(cluster.shape.synchronous && self.has_received);
        let says = |text| error.message.contains(text);
        let (had_cause, is_final) = match error.code {
            SqlState::UNDEFINED_OBJECT if !is_authoritative => (true, false),
            SqlState::UNDEFINED_OBJECT if self.kind == Kind::Failover => (may_be_lost, true),
            SqlState::UNDEFINED_OBJECT => (cluster.history.borrow().rebuilt.contains(&node), true),
            SqlState::SNAPSHOT_TOO_OLD => {
                tally("snapshots lost");
                (self.copy.is_some() && cluster.slots.borrow().was_exposed(&self.slot), true)
            }
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE if says("can no longer access") => {
                cluster.on(node, slots::inspect);
                (true, is_authoritative)
            }
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE if says("lost branch") => {
                tally("consumers told of a lost branch");
                (may_be_lost, true)
            }
            // The old primary created the slot and issued a token, and then the new primary created
            // the slot again. Or, with no synchronous standby, a failover took a rewind back.
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE if says("beyond the resume token") => {
                let last_failover = cluster.history.borrow().last_failover;
                let lost_rewind = !cluster.shape.synchronous
                    && self.rewound_on.is_some_and(|timeline| last_failover > timeline);
                (
                    self.kind == Kind::Failover
                        && (failed_over && !self.has_received || lost_rewind),
                    true,
                )
            }
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE => {
                ((failed_over || cluster.scenario.is_group) && says("has parted"), false)
            }
            _ => (tolerate::<()>(Err(error.clone())).is_none(), false),
        };
        if !had_cause {
            violate(format_args!("the consumer of {} was refused by n{node}: {error}", self.slot));
        }
        is_final
    }

    fn stream(&mut self, node: usize) -> Result<()> {
        let mut service = connect(node)?;
        let (requests, outbound) = mpsc::unbounded_channel();
        let send = |request| drop(requests.send(ChangesRequest { request: Some(request) }));
        send(changes_request::Request::Start(StartChanges {
            client: client(),
            database: "postgres".into(),
            slot: self.slot.clone(),
            resume: self.token.clone(),
            snapshot: self.copy.is_some(),
            ..StartChanges::default()
        }));
        let call = service.stream_changes(UnboundedReceiverStream::new(outbound));
        let mut responses = wait(async { call.await.map_err(from_status) })?.into_inner();
        let mut tables = BTreeMap::new();
        let mut rows = Rows::default();
        while !self.is_done() && !chance::one_in(60) {
            let Some(response) = wait(async { responses.message().await.map_err(from_status) })?
            else {
                break;
            };
            for event in response.events.into_iter().filter_map(|event| event.event) {
                self.take(event, &mut tables, &mut rows, node);
            }
            let settled = self.token.as_ref().filter(|_| self.copy.is_none() && !chance::one_in(4));
            send(changes_request::Request::Acknowledge(settled.map_or(0, |token| token.position)));
        }
        Ok(())
    }

    fn take(
        &mut self,
        event: Event,
        tables: &mut BTreeMap<u32, String>,
        rows: &mut Rows,
        node: usize,
    ) {
        let cluster = cluster();
        let token = match event {
            Event::Table(table) => {
                tables.insert(table.id, table.name);
                return;
            }
            Event::Begin(_) => {
                *rows = Rows::default();
                return;
            }
            Event::Insert(row) | Event::Update(row) | Event::Delete(row) => {
                return rows.add(tables, row);
            }
            Event::Truncate(_) => {
                rows.effects.truncated = true;
                return;
            }
            Event::Read(row) => return self.copy.get_or_insert_default().add(tables, row),
            Event::Commit(commit) => {
                let history = &mut *cluster.history.borrow_mut();
                let tx = history.identify(&rows.entries());
                let Effects { written, truncated, .. } = &rows.effects;
                let found = (written.recent.len(), written.totals.len(), *truncated);
                if found != (1, 1, history.plan(tx).truncates) {
                    violate(format_args!("the consumer of {} got a part of {tx:?}", self.slot));
                }
                trace(format_args!("{} gets {tx:?} from n{node}", self.slot));
                tally("commits delivered");
                history.deliveries[self.delivery].commits.push((tx, rows.effects.clone()));
                self.has_received = true;
                self.commit_tokens.extend(commit.resume.clone());
                commit.resume
            }
            Event::SnapshotBegin(begin) => {
                self.copy = Some(Rows::default());
                begin.resume
            }
            Event::SnapshotProgress(progress) => progress.resume,
            Event::SnapshotEnd(end) => {
                let history = &mut *cluster.history.borrow_mut();
                let copy = self.copy.take().unwrap_or_default();
                let entries = copy.entries();
                let by_tx = entries.chunk_by(|one, next| Tx::of_key(one.0) == Tx::of_key(next.0));
                let copied: BTreeSet<_> = by_tx.map(|entries| history.identify(entries)).collect();
                trace(format_args!(
                    "{} gets a snapshot of {} from n{node}",
                    self.slot,
                    copied.len()
                ));
                tally("snapshots delivered");
                let delivery = &mut history.deliveries[self.delivery];
                delivery.copied = Some(copied);
                delivery.copied_others = copy.effects.written;
                self.has_received = true;
                end.resume
            }
            Event::Heartbeat(heartbeat) => heartbeat.resume,
            Event::Warning(_) => None,
            other => violate(format_args!("the consumer of {} got {other:?}", self.slot)),
        };
        self.token = token.or(self.token.take());
    }
}

impl Rows {
    fn add(&mut self, tables: &BTreeMap<u32, String>, row: RowChange) {
        use value::Kind::{Bytes, Integer};
        let is_delete = row.new.is_none();
        let effects = &mut self.effects;
        let values = row.new.or(row.old).unwrap_or_default().values;
        let values: Vec<_> = values.into_iter().map(|it| it.kind).collect();
        match (tables.get(&row.table_id).map(String::as_str), &values[..]) {
            (Some(ENTRIES), [Some(Integer(key)), Some(Bytes(bytes)), ..]) => {
                self.entries.push((*key, bytes.to_vec()));
                effects.columns = values.len();
            }
            (Some(RECENT), [Some(Integer(key)), _]) if is_delete => effects.deleted.push(*key),
            (Some(RECENT), [Some(Integer(key)), _]) => effects.written.recent.push(*key),
            (Some(TOTALS), [_, Some(Integer(total))]) => effects.written.totals.push(*total),
            (table, _) => violate(format_args!("a consumer got {values:?} in {table:?}")),
        }
    }

    fn entries(&self) -> Vec<(i64, &[u8])> {
        self.entries.iter().map(|(key, bytes)| (*key, &bytes[..])).collect()
    }
}
