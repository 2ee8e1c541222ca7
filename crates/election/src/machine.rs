//! One member's part in the elections of its group.
//!
//! ```text
//!            timeout               a majority would vote            a majority has voted
//! Follower ----------> PreCandidate --------------------> Candidate --------------------> Leader
//!     ^                                                                                     |
//!     `---------------- a higher timeline, or no word from a majority ----------------------'
//! ```

use std::collections::BTreeSet;

use wakeline_peers::{ElectionCause, Members, NodeId};
use wakeline_types::TimelineId;
use wakeline_types::world::Safeguard;

use crate::{Action, Ballot, Event, LastRecord, Message, Timer};

/// What an election reads from its member's log.
pub trait Log {
    /// The last list in the log, whether or not a majority has it yet.
    fn members(&self) -> Members;

    /// A leader never calls this, so it may wait for the disk.
    fn last_record(&self) -> LastRecord;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State {
    /// It has heard from `primary` lately, and so refuses pre-votes.
    Follower {
        primary: NodeId,
    },
    /// It knows of no primary, and waits for one or for its own turn to stand.
    Leaderless,
    PreCandidate {
        willing: BTreeSet<NodeId>,
    },
    Candidate {
        timeline: TimelineId,
        votes: BTreeSet<NodeId>,
    },
    /// It has won `timeline`. `heard` holds the members that have answered since the last check.
    Leader {
        timeline: TimelineId,
        has_forked: bool,
        heard: BTreeSet<NodeId>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Election {
    id: NodeId,
    /// The highest timeline that this member has promised, or is about to.
    promised: TimelineId,
    /// The highest timeline that it knows any node to have promised.
    highest_seen: TimelineId,
    /// The timeline whose primary it was last told to stream from.
    streaming: Option<TimelineId>,
    /// Why it would stand now.
    cause: ElectionCause,
    state: State,
}

/// One call of [`Election::step`].
struct Step<'a> {
    election: &'a mut Election,
    log: &'a dyn Log,
    actions: Vec<Action>,
}

impl Election {
    /// A member that has just started. `promised` is its promise on disk, or its log's timeline if
    /// that is higher. It asks at once, since a primary that is there answers with a heartbeat.
    pub fn start(id: NodeId, promised: TimelineId) -> (Election, Vec<Action>) {
        (Election::new(id, promised, State::Leaderless), vec![Action::Arm(Timer::Turn(0))])
    }

    /// A primary that has just become the first member of a group.
    pub fn found(id: NodeId, timeline: TimelineId) -> (Election, Vec<Action>) {
        let state = State::Leader { timeline, has_forked: true, heard: BTreeSet::new() };
        let timers = [Timer::Heartbeat, Timer::CheckMajority];
        (Election::new(id, timeline, state), timers.map(Action::Arm).into())
    }

    fn new(id: NodeId, promised: TimelineId, state: State) -> Election {
        let cause = ElectionCause::Startup;
        Election { id, promised, highest_seen: promised, streaming: None, cause, state }
    }

    /// The winner that this member has heard from lately, which may be itself.
    pub fn leader(&self) -> Option<NodeId> {
        match self.state {
            State::Follower { primary } => Some(primary),
            State::Leader { .. } => Some(self.id),
            _ => None,
        }
    }

    /// Whether it has asked for votes, and has neither won nor given up.
    pub fn is_candidate(&self) -> bool {
        matches!(self.state, State::Candidate { .. })
    }

    pub fn step(&mut self, event: Event, log: &dyn Log) -> Vec<Action> {
        let mut step = Step { election: self, log, actions: Vec::new() };
        step.handle(event);
        step.actions
    }
}

impl Step<'_> {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Received { from, message } => self.receive(from, message),
            Event::Timeout(timer) => self.time_out(timer),
            Event::HungUp(peer) if self.follows(peer) => self.send(peer, Message::Probe),
            Event::Refused(peer) if self.follows(peer) => {
                self.lose_primary(peer, ElectionCause::PrimaryGone);
            }
            Event::HungUp(_) | Event::Refused(_) => {}
            Event::Promised { ballot, last_record } => self.vote(ballot, last_record),
            Event::Forked(forked) => {
                if let State::Leader { timeline, has_forked, .. } = &mut self.election.state
                    && *timeline == forked
                {
                    *has_forked = true;
                    self.send_heartbeats();
                }
            }
            Event::SawTimeline(timeline) => self.see_promise(timeline),
            Event::Stand if !self.is_leader() && self.is_voter() => {
                self.election.cause = ElectionCause::Requested;
                self.stand();
            }
            Event::Stand => {}
            Event::Resign => self.resign(ElectionCause::PrimaryResigned),
        }
    }

    fn receive(&mut self, from: NodeId, message: Message) {
        match message {
            Message::Heartbeat { timeline, has_forked } => self.follow(from, timeline, has_forked),
            Message::HeartbeatReply { promised } => {
                if let State::Leader { heard, .. } = &mut self.election.state {
                    heard.insert(from);
                }
                self.see_promise(promised);
            }
            Message::PreVote { last_record } => self.answer_pre_vote(from, last_record),
            Message::PreVoteReply { is_granted, promised } => {
                self.see_promise(promised);
                self.count_pre_vote(from, is_granted);
            }
            Message::RequestVote { timeline, last_record } => {
                self.consider(Ballot { timeline, candidate: from, last_record: Some(last_record) });
            }
            Message::Vote { timeline, is_granted } => self.count_vote(from, timeline, is_granted),
            Message::Probe if self.is_leader() => self.send_heartbeat(from),
            Message::Probe => self.send(from, Message::NotPrimary),
            Message::NotPrimary if self.follows(from) => {
                self.lose_primary(from, ElectionCause::PrimaryResigned);
            }
            Message::NotPrimary => {}
        }
    }

    fn time_out(&mut self, timer: Timer) {
        match (timer, &mut self.election.state) {
            (Timer::Heartbeat, State::Leader { .. }) => self.send_heartbeats(),
            (Timer::CheckMajority, State::Leader { heard, .. }) => {
                let mut heard = std::mem::take(heard);
                heard.insert(self.election.id);
                if self.log.members().is_majority(&heard) || !Safeguard::CheckMajority.stands() {
                    self.arm(Timer::CheckMajority);
                } else {
                    self.resign(ElectionCause::MajorityLost);
                }
            }
            (Timer::Heartbeat | Timer::CheckMajority, _) | (_, State::Leader { .. }) => {}
            (_, State::Follower { .. }) => {
                self.election.cause = ElectionCause::PrimarySilent;
                if self.is_voter() {
                    // The stream may be as stuck as the heartbeats were, so it is opened afresh.
                    self.election.streaming = None;
                }
                self.ask_for_pre_votes();
            }
            _ => self.ask_for_pre_votes(),
        }
    }

    // Following.

    fn follow(&mut self, primary: NodeId, timeline: TimelineId, has_forked: bool) {
        if timeline >= self.election.promised {
            self.step_down();
            self.promise(timeline);
            self.election.state = State::Follower { primary };
            self.arm(Timer::Suspicion);
            if has_forked && self.election.streaming.replace(timeline) != Some(timeline) {
                self.actions.push(Action::Follow { timeline, primary });
            }
        }
        // A primary on a lower timeline learns from this reply that it must stand again.
        self.send(primary, Message::HeartbeatReply { promised: self.election.promised });
    }

    /// The members stand in the order of the list, so that the first usually stands alone.
    fn lose_primary(&mut self, primary: NodeId, cause: ElectionCause) {
        self.election.state = State::Leaderless;
        self.election.cause = cause;
        let members = self.log.members();
        let others = members.voters().filter(|voter| *voter != primary);
        let earlier = others.take_while(|voter| *voter != self.election.id).count();
        self.arm(Timer::Turn(earlier));
    }

    // Standing.

    fn ask_for_pre_votes(&mut self) {
        self.election.state = State::Leaderless;
        self.arm(Timer::Suspicion);
        // A member with no vote asks too, because that is how a primary hears of its new address.
        self.send_to_voters(Message::PreVote { last_record: self.log.last_record() });
        if self.is_voter() {
            self.election.state = State::PreCandidate { willing: BTreeSet::new() };
            self.count_pre_vote(self.election.id, true);
        }
    }

    fn answer_pre_vote(&mut self, candidate: NodeId, theirs: LastRecord) {
        if self.is_leader() {
            self.send_heartbeat(candidate);
        } else if self.follows(candidate) {
            // A primary asks only after it has stepped down.
            self.election.state = State::Leaderless;
        }
        let is_content = self.election.leader().is_some() && Safeguard::PreVote.stands();
        let is_granted =
            !is_content && !self.is_leader() && is_up_to_date(theirs, self.log.last_record());
        let promised = self.election.highest_seen;
        self.send(candidate, Message::PreVoteReply { is_granted, promised });
    }

    fn count_pre_vote(&mut self, voter: NodeId, is_granted: bool) {
        let State::PreCandidate { willing } = &mut self.election.state else { return };
        if !is_granted {
            return self.arm(Timer::Retry);
        }
        willing.insert(voter);
        if self.log.members().is_majority(willing) {
            self.stand();
        }
    }

    fn stand(&mut self) {
        let timeline = TimelineId(self.election.highest_seen.0 + 1);
        self.promise(timeline);
        self.election.state = State::Candidate { timeline, votes: BTreeSet::new() };
        self.arm(Timer::Suspicion);
        let ballot = Ballot { timeline, candidate: self.election.id, last_record: None };
        self.actions.push(Action::Promise(ballot));
    }

    // Voting.

    /// The first half of a vote. Logs are not compared yet, since this one may still be growing.
    fn consider(&mut self, ballot: Ballot) {
        let Ballot { timeline, candidate, .. } = ballot;
        let promised = self.election.promised;
        if timeline < promised || timeline == promised && Safeguard::VoteOnce.stands() {
            return self.send(candidate, Message::Vote { timeline, is_granted: false });
        }
        self.step_down();
        self.promise(timeline);
        self.election.state = State::Leaderless;
        self.arm(Timer::Suspicion);
        self.actions.push(Action::Promise(ballot));
    }

    /// The second half of a vote, when the promise is on disk and the log ends in `ours`.
    fn vote(&mut self, ballot: Ballot, ours: LastRecord) {
        let Ballot { timeline, candidate, last_record } = ballot;
        let Some(theirs) = last_record else {
            if matches!(self.election.state, State::Candidate { timeline: it, .. } if it == timeline)
            {
                self.send_to_voters(Message::RequestVote { timeline, last_record: ours });
                self.count_vote(candidate, timeline, true);
            }
            return;
        };
        let is_granted = is_up_to_date(theirs, ours);
        self.send(candidate, Message::Vote { timeline, is_granted });
        if !is_granted && self.election.state == State::Leaderless {
            // The old primary is fenced off, and this member has the better log.
            self.arm(Timer::Retry);
        }
    }

    fn count_vote(&mut self, voter: NodeId, voted: TimelineId, is_granted: bool) {
        let State::Candidate { timeline, votes } = &mut self.election.state else { return };
        if *timeline != voted {
            return;
        }
        if !is_granted {
            return self.arm(Timer::Retry);
        }
        votes.insert(voter);
        if self.log.members().is_majority(votes) {
            let heard = std::mem::take(votes);
            self.election.state = State::Leader { timeline: voted, has_forked: false, heard };
            self.actions.push(Action::Lead { timeline: voted, cause: self.election.cause });
            self.arm(Timer::CheckMajority);
            self.send_heartbeats();
        }
    }

    // Leading.

    fn send_heartbeats(&mut self) {
        for member in self.log.members().ids() {
            self.send_heartbeat(member);
        }
        self.arm(Timer::Heartbeat);
    }

    fn send_heartbeat(&mut self, to: NodeId) {
        if let State::Leader { timeline, has_forked, .. } = self.election.state {
            self.send(to, Message::Heartbeat { timeline, has_forked });
        }
    }

    /// A node that has promised a higher timeline takes no log from this leader, even if that
    /// election was lost. So the leader stands again. The pre-vote stops it if there was a winner.
    fn see_promise(&mut self, promised: TimelineId) {
        self.election.highest_seen = self.election.highest_seen.max(promised);
        if self.is_leader() && promised > self.election.promised && Safeguard::StandAgain.stands() {
            self.step_down();
            self.election.cause = ElectionCause::HigherPromise;
            self.ask_for_pre_votes();
        }
    }

    fn resign(&mut self, cause: ElectionCause) {
        if self.is_leader() {
            self.step_down();
            self.election.cause = cause;
            self.arm(Timer::Suspicion);
        }
    }

    fn step_down(&mut self) {
        if self.is_leader() {
            self.election.state = State::Leaderless;
            self.actions.push(Action::StepDown);
        }
    }

    // Helpers.

    fn promise(&mut self, timeline: TimelineId) {
        assert!(timeline >= self.election.promised, "a promise never goes down");
        self.election.promised = timeline;
        self.election.highest_seen = self.election.highest_seen.max(timeline);
    }

    fn is_leader(&self) -> bool {
        matches!(self.election.state, State::Leader { .. })
    }

    fn is_voter(&self) -> bool {
        self.log.members().is_voter(self.election.id)
    }

    fn follows(&self, peer: NodeId) -> bool {
        self.election.state == State::Follower { primary: peer }
    }

    fn send(&mut self, to: NodeId, message: Message) {
        if to != self.election.id {
            self.actions.push(Action::Send { to, message });
        }
    }

    fn send_to_voters(&mut self, message: Message) {
        for voter in self.log.members().voters() {
            self.send(voter, message);
        }
    }

    fn arm(&mut self, timer: Timer) {
        self.actions.push(Action::Arm(timer));
    }
}

fn is_up_to_date(candidate: LastRecord, voter: LastRecord) -> bool {
    candidate >= voter || !Safeguard::CompareLogs.stands()
}
