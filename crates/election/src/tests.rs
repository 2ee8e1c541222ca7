//! Stories about the members `A`, `B` and `C`, whose disks and network answer at once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use wakeline_peers::{Address, ElectionCause, Member, Members, NodeId};
use wakeline_types::{Lsn, TimelineId};

use crate::*;

const A: NodeId = NodeId(1);
const B: NodeId = NodeId(2);
const C: NodeId = NodeId(3);

impl Log for LastRecord {
    fn members(&self) -> Members {
        let address = Address { host: String::new(), port: 0 };
        let member =
            |id| Member { id, name: String::new(), address: address.clone(), is_voter: true };
        [A, B, C].map(member).into_iter().collect()
    }

    fn last_record(&self) -> LastRecord {
        *self
    }
}

struct Group {
    members: BTreeMap<NodeId, (Election, LastRecord)>,
    /// Messages to and from these are lost.
    cut_off: BTreeSet<NodeId>,
    /// Each member's last timer, other than that of its heartbeats.
    timers: BTreeMap<NodeId, Timer>,
    wins: Vec<(NodeId, u32, ElectionCause)>,
}

impl Group {
    /// `A` leads timeline 1, and the others follow it.
    fn new() -> Group {
        let log = LastRecord { timeline: TimelineId::FIRST, end: Lsn(100) };
        let member = |id| match id {
            A => (id, (Election::found(id, TimelineId::FIRST).0, log)),
            _ => (id, (Election::start(id, TimelineId::FIRST).0, log)),
        };
        let members = [A, B, C].map(member).into();
        let mut group =
            Group { members, cut_off: BTreeSet::new(), timers: BTreeMap::new(), wins: Vec::new() };
        group.happen(A, Event::Timeout(Timer::Heartbeat));
        group
    }

    /// Gives `event` to a member, and plays out all that follows before any timer.
    fn happen(&mut self, member: NodeId, event: Event) {
        let mut events = VecDeque::from([(member, event)]);
        while let Some((id, event)) = events.pop_front() {
            let (election, log) = self.members.get_mut(&id).unwrap();
            for action in election.step(event, log) {
                match action {
                    Action::Send { to, .. }
                        if self.cut_off.contains(&to) || self.cut_off.contains(&id) => {}
                    Action::Send { to, message } => {
                        events.push_back((to, Event::Received { from: id, message }))
                    }
                    Action::Promise(ballot) => {
                        events.push_back((id, Event::Promised { ballot, last_record: *log }))
                    }
                    Action::Lead { timeline, cause } => {
                        self.wins.push((id, timeline.0, cause));
                        events.push_back((id, Event::Forked(timeline)));
                    }
                    Action::Arm(Timer::Heartbeat) | Action::Follow { .. } | Action::StepDown => {}
                    Action::Arm(timer) => _ = self.timers.insert(id, timer),
                }
            }
        }
    }

    fn time_out(&mut self, member: NodeId) {
        self.happen(member, Event::Timeout(self.timers[&member]));
    }

    fn leaders(&self) -> [Option<NodeId>; 3] {
        [A, B, C].map(|id| self.members[&id].0.leader())
    }

    fn lose_primary(&mut self) {
        self.cut_off.insert(A);
        self.happen(B, Event::Refused(A));
        self.happen(C, Event::Refused(A));
    }
}

#[test]
fn when_the_primary_refuses_connections_the_members_stand_in_the_order_of_the_list() {
    let mut group = Group::new();
    group.lose_primary();
    assert_eq!([group.timers[&B], group.timers[&C]], [Timer::Turn(0), Timer::Turn(1)]);
    group.time_out(B);
    assert_eq!(group.wins, [(B, 2, ElectionCause::PrimaryGone)]);
    assert_eq!(group.leaders()[1..], [Some(B), Some(B)]);
}

#[test]
fn a_connection_that_was_only_reset_starts_no_election() {
    let mut group = Group::new();
    group.happen(B, Event::HungUp(A));
    assert_eq!((group.leaders(), group.timers[&B]), ([Some(A); 3], Timer::Suspicion));
}

#[test]
fn a_member_that_alone_suspects_the_primary_disturbs_nobody() {
    let mut group = Group::new();
    group.time_out(B);
    assert_eq!((group.leaders(), group.wins.len()), ([Some(A); 3], 0));
}

#[test]
fn a_member_that_is_behind_takes_no_timeline_and_the_other_wins() {
    let mut group = Group::new();
    group.members.get_mut(&B).unwrap().1.end = Lsn(90);
    group.lose_primary();
    group.time_out(B);
    group.time_out(C);
    assert_eq!(group.wins, [(C, 2, ElectionCause::PrimaryGone)]);
}

#[test]
fn a_primary_that_hears_from_nobody_steps_down() {
    let mut group = Group::new();
    group.cut_off.insert(A);
    group.happen(A, Event::Timeout(Timer::CheckMajority));
    assert_eq!(group.leaders()[0], Some(A), "it had heard from both before the cut");
    group.time_out(A);
    assert_eq!(group.leaders()[0], None);
}

#[test]
fn a_primary_stands_again_to_win_back_a_member_that_has_lost_an_election() {
    let mut group = Group::new();
    group.cut_off.insert(C);
    group.happen(C, Event::Stand);
    group.cut_off.clear();
    group.happen(A, Event::Timeout(Timer::Heartbeat));
    assert_eq!(group.wins, [(A, 3, ElectionCause::HigherPromise)]);
    assert_eq!(group.leaders(), [Some(A); 3]);
}

#[test]
fn a_primary_that_wakes_after_it_was_replaced_follows_its_successor() {
    let mut group = Group::new();
    group.lose_primary();
    group.time_out(B);
    group.cut_off.clear();
    group.happen(A, Event::Timeout(Timer::Heartbeat));
    assert_eq!((group.leaders(), group.wins.len()), ([Some(B); 3], 1));
}
