//! The election thread. It gives the state machine its clock and its network.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use wakeline_election::{
    Action, Ballot, Election, Envelope, Event, LastRecord, Log, Message, Timer, Timing,
};
use wakeline_engine::Engine;
use wakeline_peers::{Address, Contact, Members, NodeId};
use wakeline_types::{Lsn, random_u64, world};

use super::link::Link;
use super::{Duty, Group, GroupStatus, Input, last_record};

/// A leader resigns when its own log has not been flushed for this many election timeouts. Its
/// heartbeats would otherwise keep a group from replacing a primary whose disk has hung.
const STALLED_TIMEOUTS: u32 = 20;

/// The member's log, as the state machine reads it.
struct EngineLog {
    engine: Arc<Engine>,
    /// The last list that was read, and the last record at that time.
    known: RefCell<Option<(LastRecord, Members)>>,
}

impl Log for EngineLog {
    fn members(&self) -> Members {
        let roster = self.engine.roster();
        if self.engine.positions().leading_from().is_some() {
            return Members::clone(&roster.leaders_members());
        }
        let last = self.last_record();
        let mut known = self.known.borrow_mut();
        if known.as_ref().is_none_or(|(read_at, _)| *read_at != last) {
            // The read fails if the log is being cut. With no list, this member cannot stand or win.
            let newest = roster.newest().ok().flatten();
            *known = newest.map(|logged| (last, logged.roster.members.clone()));
        }
        known.as_ref().map(|(_, members)| members.clone()).unwrap_or_default()
    }

    fn last_record(&self) -> LastRecord {
        last_record(&self.engine)
    }
}

/// When a member was last heard from, and where it then said that it is.
struct Sighting {
    time: Instant,
    address: Address,
}

pub(super) struct Driver {
    group: Arc<Group>,
    runtime: Handle,
    log: EngineLog,
    election: Election,
    first_actions: Vec<Action>,
    heartbeat_due: Option<Instant>,
    timer: Option<(Instant, Timer)>,
    links: BTreeMap<NodeId, Link>,
    sightings: BTreeMap<NodeId, Sighting>,
    status: GroupStatus,
    /// The flushed position at the last heartbeat, and since when a flush has been stuck there.
    flush_progress: (Lsn, Instant),
}

impl Driver {
    pub fn new(
        group: Arc<Group>,
        engine: Arc<Engine>,
        runtime: Handle,
        (election, first_actions): (Election, Vec<Action>),
    ) -> Driver {
        Driver {
            group,
            runtime,
            log: EngineLog { engine, known: RefCell::default() },
            election,
            first_actions,
            heartbeat_due: None,
            timer: None,
            links: BTreeMap::new(),
            sightings: BTreeMap::new(),
            status: GroupStatus::default(),
            flush_progress: (Lsn::ZERO, world::now()),
        }
    }

    pub fn run(mut self) {
        for action in std::mem::take(&mut self.first_actions) {
            self.carry_out(action);
        }
        loop {
            // Messages come before timers. After a pause of this process, a heartbeat may be waiting.
            match self.group.inbox.take() {
                Some(Input::Message { envelope, address }) => self.receive(envelope, address),
                Some(Input::Event(event)) => self.handle(event),
                Some(Input::Stop) => break,
                None => self.wait_for_timer(),
            }
            self.publish_status();
        }
        self.step(Event::Resign);
        self.group.duties.post(Duty::Stop);
    }

    fn timeout(&self) -> Duration {
        self.log.engine.config().current().election_timeout
    }

    fn receive(&mut self, envelope: Envelope, address: Address) {
        let Envelope { from, message, healthy, .. } = envelope;
        self.sightings.insert(from, Sighting { time: world::now(), address });
        if let Some(link) = self.links.get_mut(&from) {
            link.unanswered_since = None;
        }
        self.step(Event::Received { from, message });
        if matches!(message, Message::Heartbeat { .. }) && self.election.leader() == Some(from) {
            self.status.healthy = healthy;
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            // The member may have given up its connection because it hears nothing over this one.
            Event::HungUp(member) => self.drop_link_if(member, |link| Some(link.made)),
            Event::Stand => self.status.stands += 1,
            _ => {}
        }
        self.step(event);
    }

    fn wait_for_timer(&mut self) {
        let now = world::now();
        if self.heartbeat_due.take_if(|due| *due <= now).is_some() {
            let is_stalled = self.has_stalled(now);
            self.step(if is_stalled { Event::Resign } else { Event::Timeout(Timer::Heartbeat) });
        } else if let Some((_, timer)) = self.timer.take_if(|(due, _)| *due <= now) {
            self.step(Event::Timeout(timer));
        } else {
            let next = self.heartbeat_due.into_iter().chain(self.timer.map(|(due, _)| due)).min();
            self.group.inbox.latch.wait(next);
        }
    }

    fn has_stalled(&mut self, now: Instant) -> bool {
        let wal = self.log.engine.wal();
        let flushed = wal.flushed();
        if flushed != self.flush_progress.0 || flushed >= wal.tip().end {
            self.flush_progress = (flushed, now);
        }
        now - self.flush_progress.1 > self.timeout() * STALLED_TIMEOUTS
    }

    fn step(&mut self, event: Event) {
        for action in self.election.step(event, &self.log) {
            self.carry_out(action);
        }
    }

    fn carry_out(&mut self, action: Action) {
        let named = match action {
            Action::Send { to, message } => return self.send(to, message),
            Action::Arm(timer) => return self.arm(timer),
            Action::Promise(Ballot { candidate, .. }) => Some(candidate),
            Action::Follow { primary, .. } => Some(primary),
            Action::Lead { .. } => {
                self.flush_progress = (Lsn::ZERO, world::now());
                None
            }
            Action::StepDown => {
                // The controller may be busy with something that waits for the majority.
                self.log.engine.positions().stop_leading();
                None
            }
        };
        let address = named.and_then(|member| self.address_of(member));
        self.group.duties.post(Duty::Act { action, address });
    }

    fn arm(&mut self, timer: Timer) {
        let range = Timing { election_timeout: self.timeout() }.range(timer);
        let share = random_u64() as f64 / u64::MAX as f64;
        let due = world::now() + *range.start() + (*range.end() - *range.start()).mul_f64(share);
        match timer {
            Timer::Heartbeat => self.heartbeat_due = Some(due),
            _ => self.timer = Some((due, timer)),
        }
    }

    /// A member's own word comes first, because the list is out of date after a member has moved.
    fn address_of(&self, member: NodeId) -> Option<Address> {
        let seen = self.sightings.get(&member).map(|sighting| sighting.address.clone());
        seen.or_else(|| Some(self.log.members().get(member)?.address.clone()))
    }

    fn send(&mut self, to: NodeId, message: Message) {
        let Some(address) = self.address_of(to) else { return };
        // After a partition, TCP can take minutes to try an old connection again.
        self.drop_link_if(to, |link| link.unanswered_since);
        if self.links.get(&to).is_some_and(|link| link.address != address) {
            self.links.remove(&to);
        }
        let settings = self.log.engine.config().current();
        let is_heartbeat = matches!(message, Message::Heartbeat { .. });
        let healthy = if is_heartbeat { self.heard_lately() } else { BTreeSet::new() };
        let contact = Contact::of(&settings);
        let open = || Link::new(&self.group, &self.runtime, &settings, to, address);
        let link = self.links.entry(to).or_insert_with(open);
        link.send(Envelope { from: self.group.id, to, contact, message, healthy });
    }

    /// Closes the link to `member`, if the moment that `since` gives for it is long past.
    fn drop_link_if(&mut self, member: NodeId, since: impl Fn(&Link) -> Option<Instant>) {
        let since = self.links.get(&member).and_then(since);
        if since.is_some_and(|since| world::now() - since > self.timeout() * 4) {
            self.links.remove(&member);
        }
    }

    fn heard_lately(&self) -> BTreeSet<NodeId> {
        let timeout = self.timeout();
        let recent = self.sightings.iter().filter(|(_, it)| world::now() - it.time < timeout);
        recent.map(|(member, _)| *member).chain([self.group.id]).collect()
    }

    fn publish_status(&mut self) {
        self.status.leader = self.election.leader();
        self.status.is_candidate = self.election.is_candidate();
        match self.status.leader {
            None => self.status.healthy.clear(),
            Some(leader) if leader == self.group.id => self.status.healthy = self.heard_lately(),
            Some(_) => {}
        }
        let mut published = self.group.status.lock();
        if *published != self.status {
            published.clone_from(&self.status);
            drop(published);
            self.group.status_changed.notify();
        }
    }
}
