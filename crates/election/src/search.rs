//! An exhaustive search of small groups. The members' state machines and the rule for what is
//! committed are the real ones. A log is a list of records, and any message may be late or lost.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use wakeline_peers::{Address, Member, Members, NodeId};
use wakeline_types::world::{self, Safeguard};
use wakeline_types::{Lsn, TimelineId};

use crate::{Action, Election, Event, LastRecord, Log, Message};

/// The bounds of one search.
#[derive(Clone, Copy, Debug)]
struct Bounds {
    nodes: usize,
    /// This many of the nodes are voters at first.
    voters: usize,
    elections: u32,
    writes: u8,
    crashes: u8,
    list_changes: u8,
    step: Step,
}

/// The largest part of an election that no other move can interrupt. A larger one leaves fewer
/// states, so that more elections can be searched.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    /// The delivery of one message, or the saving of one promise.
    Action,
    /// One voter's receipt of a request, its promise, and the counting of its answer.
    Vote,
    /// A candidacy, with the vote of one other member.
    Election,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Record {
    timeline: TimelineId,
    /// The voters from this record on, as a bit for each node.
    voters: u8,
}

#[derive(Clone, Debug, Hash)]
struct Disk {
    promised: TimelineId,
    records: Vec<Record>,
}

impl Log for Disk {
    fn members(&self) -> Members {
        let voters = self.records.last().expect("a log has a first record").voters;
        let member = |node: u64| Member {
            id: NodeId(node),
            name: String::new(),
            address: Address { host: String::new(), port: 0 },
            is_voter: true,
        };
        (0..8).filter(|node| voters >> node & 1 == 1).map(member).collect()
    }

    fn last_record(&self) -> LastRecord {
        let timeline = self.records.last().expect("a log has a first record").timeline;
        LastRecord { timeline, end: Lsn(self.records.len() as u64) }
    }
}

#[derive(Clone, Debug, Hash)]
struct Leadership {
    timeline: TimelineId,
    first_record: usize,
    committed: usize,
    /// How many records each other node has confirmed.
    confirmed: BTreeMap<usize, usize>,
}

#[derive(Clone, Debug, Hash)]
struct Node {
    election: Election,
    disk: Disk,
    duties: VecDeque<Action>,
    /// The timeline whose leader this node streams from.
    streams: Option<TimelineId>,
    leads: Option<Leadership>,
}

#[derive(Clone, Debug, Hash)]
struct State {
    nodes: Vec<Node>,
    in_flight: BTreeSet<(usize, usize, Message)>,
    /// The longest log that any leader has counted as committed.
    committed: Vec<Record>,
    winners: BTreeMap<TimelineId, usize>,
    elections_left: u32,
    writes_left: u8,
    crashes_left: u8,
    list_changes_left: u8,
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Stand(usize),
    Deliver(usize, usize, Message),
    Work(usize),
    /// The leader sends the other node a heartbeat, or if that streams from it, one record.
    Serve {
        leader: usize,
        other: usize,
    },
    Write(usize),
    ToggleVoter {
        leader: usize,
        other: usize,
    },
    Crash(usize),
}

type Checked = Result<(), &'static str>;

impl State {
    fn first(bounds: Bounds) -> State {
        let record = Record { timeline: TimelineId::FIRST, voters: (1 << bounds.voters) - 1 };
        let node = |id| Node {
            election: Election::start(NodeId(id as u64), TimelineId::FIRST).0,
            disk: Disk { promised: TimelineId::FIRST, records: vec![record] },
            duties: VecDeque::new(),
            streams: None,
            leads: None,
        };
        State {
            nodes: (0..bounds.nodes).map(node).collect(),
            in_flight: BTreeSet::new(),
            committed: vec![record],
            winners: BTreeMap::new(),
            elections_left: bounds.elections,
            writes_left: bounds.writes,
            crashes_left: bounds.crashes,
            list_changes_left: bounds.list_changes,
        }
    }

    fn moves(&self, bounds: Bounds) -> Vec<Move> {
        let deliver = |&(from, to, message): &_| Move::Deliver(from, to, message);
        let mut moves: Vec<_> = self.in_flight.iter().map(deliver).collect();
        if bounds.step == Step::Election && !moves.is_empty() {
            return moves;
        }
        for (index, node) in self.nodes.iter().enumerate() {
            let mut add_if = |is_possible: bool, next| moves.extend(is_possible.then_some(next));
            add_if(!node.duties.is_empty(), Move::Work(index));
            add_if(self.elections_left > 0 && node.leads.is_none(), Move::Stand(index));
            add_if(self.crashes_left > 0, Move::Crash(index));
            let Some(leads) = &node.leads else { continue };
            let is_in_office = leads.committed >= leads.first_record;
            add_if(self.writes_left > 0 && is_in_office, Move::Write(index));
            let is_settled = leads.committed == node.disk.records.len();
            let may_change = self.list_changes_left > 0
                && is_in_office
                && (is_settled || !Safeguard::OneChange.stands());
            for other in (0..self.nodes.len()).filter(|other| *other != index) {
                add_if(true, Move::Serve { leader: index, other });
                add_if(may_change, Move::ToggleVoter { leader: index, other });
            }
        }
        moves
    }

    fn make(&mut self, next: Move, bounds: Bounds) -> Checked {
        match next {
            Move::Stand(node) => {
                self.elections_left -= 1;
                self.step(node, Event::Stand);
            }
            Move::Deliver(from, to, message) => {
                self.in_flight.remove(&(from, to, message));
                if bounds.step == Step::Election {
                    self.in_flight.clear();
                }
                self.step(to, Event::Received { from: NodeId(from as u64), message });
            }
            Move::Work(node) => self.work(node)?,
            Move::Serve { leader, other } => self.serve(leader, other)?,
            Move::Write(leader) => {
                self.writes_left -= 1;
                self.append(leader, 0)?;
            }
            Move::ToggleVoter { leader, other } => {
                self.list_changes_left -= 1;
                self.append(leader, 1 << other)?;
            }
            Move::Crash(index) => {
                self.crashes_left -= 1;
                let node = &mut self.nodes[index];
                let promised = node.disk.promised.max(node.disk.last_record().timeline);
                node.election = Election::start(NodeId(index as u64), promised).0;
                node.duties.clear();
                node.streams = None;
                node.leads = None;
            }
        }
        if bounds.step != Step::Action {
            self.finish_votes()?;
        }
        Ok(())
    }

    fn finish_votes(&mut self) -> Checked {
        loop {
            let is_vote =
                |(.., message): &&(_, _, Message)| matches!(message, Message::Vote { .. });
            if let Some(busy) = self.nodes.iter().position(|node| !node.duties.is_empty()) {
                self.work(busy)?;
            } else if let Some(&(from, to, message)) = self.in_flight.iter().find(is_vote) {
                self.in_flight.remove(&(from, to, message));
                self.step(to, Event::Received { from: NodeId(from as u64), message });
            } else {
                return Ok(());
            }
        }
    }

    /// Only requests and granted votes are put in flight. Heartbeats are moves of their own, and the
    /// other messages can only keep a node from standing, which the search lets it do at any time.
    fn step(&mut self, index: usize, event: Event) {
        let node = &mut self.nodes[index];
        for action in node.election.step(event, &node.disk) {
            match action {
                Action::Send {
                    to,
                    message:
                        message @ (Message::RequestVote { .. } | Message::Vote { is_granted: true, .. }),
                } => _ = self.in_flight.insert((index, to.0 as usize, message)),
                Action::Send { .. } | Action::Arm(_) => {}
                duty => node.duties.push_back(duty),
            }
        }
    }

    fn work(&mut self, index: usize) -> Checked {
        let node = &mut self.nodes[index];
        let duty = node.duties.pop_front().expect("it has a duty");
        node.streams = None;
        node.leads = None;
        let mut promise = |timeline| {
            if Safeguard::SyncVote.stands() {
                node.disk.promised = timeline;
            }
        };
        match duty {
            Action::Promise(ballot) => {
                promise(ballot.timeline);
                let last_record = node.disk.last_record();
                self.step(index, Event::Promised { ballot, last_record });
            }
            Action::Follow { timeline, .. } => {
                promise(timeline);
                node.streams = Some(timeline);
            }
            Action::Lead { timeline, .. } => {
                if self.winners.insert(timeline, index).is_some() {
                    return Err("a timeline has two winners");
                }
                let first_record = node.disk.records.len() + 1;
                let confirmed = BTreeMap::new();
                node.leads = Some(Leadership { timeline, first_record, committed: 0, confirmed });
                self.append(index, 0)?;
                self.step(index, Event::Forked(timeline));
            }
            Action::StepDown | Action::Send { .. } | Action::Arm(_) => {}
        }
        Ok(())
    }

    fn append(&mut self, leader: usize, toggled_voters: u8) -> Checked {
        let Node { disk, leads, .. } = &mut self.nodes[leader];
        let timeline = leads.as_ref().expect("it leads").timeline;
        let voters = disk.records.last().expect("a first record").voters ^ toggled_voters;
        disk.records.push(Record { timeline, voters });
        self.commit(leader)
    }

    fn serve(&mut self, leader: usize, other: usize) -> Checked {
        let timeline = self.nodes[leader].leads.as_ref().expect("it leads").timeline;
        if self.nodes[other].streams != Some(timeline) {
            let message = Message::Heartbeat { timeline, has_forked: true };
            self.step(other, Event::Received { from: NodeId(leader as u64), message });
            return Ok(());
        }
        let source = self.nodes[leader].disk.records.clone();
        let records = &mut self.nodes[other].disk.records;
        let shared = records.iter().zip(&source).take_while(|(one, two)| one == two).count();
        if shared < records.len() && self.committed.starts_with(&records[..=shared]) {
            return Err("a committed record is cut");
        }
        records.truncate(shared);
        records.extend(source.get(shared));
        let flushed = records.len();
        self.nodes[leader].leads.as_mut().expect("it leads").confirmed.insert(other, flushed);
        self.commit(leader)
    }

    fn commit(&mut self, leader: usize) -> Checked {
        let Node { disk, leads, .. } = &mut self.nodes[leader];
        let leads = leads.as_mut().expect("it leads");
        let flushed_by = |id: NodeId| match id.0 as usize {
            own if own == leader => Some(disk.records.len()),
            other => leads.confirmed.get(&other).copied(),
        };
        let first_record = Lsn(leads.first_record as u64);
        let end =
            disk.members().committed(first_record, |id| flushed_by(id).map(|it| Lsn(it as u64)));
        leads.committed = leads.committed.max(end.0 as usize);
        let committed = &disk.records[..leads.committed];
        if committed.starts_with(&self.committed) {
            self.committed = committed.to_vec();
        } else if !self.committed.starts_with(committed) {
            return Err("two different records are committed at one position");
        }
        Ok(())
    }
}

/// Visits every state within `bounds`. Returns their number, or a fault and the moves that lead to it.
fn search(bounds: Bounds) -> Result<usize, (&'static str, Vec<Move>)> {
    let fingerprint =
        |state: &State| BuildHasherDefault::<DefaultHasher>::default().hash_one(state);
    let first = State::first(bounds);
    let mut seen = HashSet::from([fingerprint(&first)]);
    let mut unvisited = vec![(first, Vec::new())];
    while let Some((state, path)) = unvisited.pop() {
        for next in state.moves(bounds) {
            let mut after = state.clone();
            let longer = || path.iter().copied().chain([next]).collect();
            after.make(next, bounds).map_err(|fault| (fault, longer()))?;
            if seen.insert(fingerprint(&after)) {
                unvisited.push((after, longer()));
            }
        }
    }
    Ok(seen.len())
}

const SMALLEST: Bounds = Bounds {
    nodes: 3,
    voters: 3,
    elections: 2,
    writes: 0,
    crashes: 0,
    list_changes: 0,
    step: Step::Vote,
};
const SPLIT_VOTES: Bounds = Bounds { step: Step::Action, ..SMALLEST };
const CRASH: Bounds = Bounds { crashes: 1, writes: 1, ..SMALLEST };
const FOUR_ELECTIONS: Bounds = Bounds { elections: 4, step: Step::Election, ..SMALLEST };
const LIST_CHANGES: Bounds = Bounds { list_changes: 2, ..SMALLEST };

fn is_safe(bounds: Bounds) {
    let states = search(bounds).unwrap();
    println!("{states} states of {bounds:?}");
    assert!(states > 1000, "the search has gone somewhere");
}

#[test]
fn no_order_of_the_steps_of_two_elections_loses_a_commit() {
    is_safe(SPLIT_VOTES);
}

#[test]
fn no_crash_in_two_elections_loses_a_commit() {
    is_safe(CRASH);
}

#[test]
fn no_order_of_four_elections_loses_a_commit() {
    is_safe(FOUR_ELECTIONS);
}

#[test]
fn no_two_changes_of_the_list_lose_a_commit() {
    is_safe(LIST_CHANGES);
}

#[test]
fn the_search_finds_a_fault_without_each_rule() {
    for (safeguard, bounds) in [
        (Safeguard::Majority, SMALLEST),
        (Safeguard::VoteOnce, SMALLEST),
        (Safeguard::CompareLogs, SMALLEST),
        (Safeguard::SyncVote, CRASH),
        (Safeguard::FirstRecord, FOUR_ELECTIONS),
        (Safeguard::OneChange, LIST_CHANGES),
    ] {
        world::omit(Some(safeguard));
        assert!(search(bounds).is_err(), "{safeguard:?} is not missed");
    }
}
