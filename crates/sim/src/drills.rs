//! A drill is a scripted sequence of faults, most often in a group. Each is aimed at one rule that
//! random faults seldom or never put to the test. The seed still picks every delay and turn.

use std::time::Duration;

use clap::ValueEnum;
use wakeline_engine::{Engine, NewSlot};
use wakeline_rpc::PromotionKind;
use wakeline_settings::SynchronousCommit::On;
use wakeline_types::world::Safeguard;
use wakeline_types::{Lsn, Thread, TimelineId};

use crate::clients::{self, tolerate};
use crate::cluster::{PATIENCE, Shape, cluster};
use crate::consumer::{Consumer, Kind};
use crate::disk::Unsynced;
use crate::run::start;
use crate::scheduler::{elapsed, stall, violate};
use crate::tables::Plan;
use crate::{chance, failover, group};

/// Long enough for a primary with no majority to step down, and for the others to elect one.
const ELECTION_TIME: Duration = Duration::from_secs(3);
/// Long enough for a connection that a partition holds up to be given up.
const CALL_TIME: Duration = Duration::from_secs(10);

/// In each drill, n0 is the primary at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Drill {
    /// A winner's inherited commit reaches a majority, and its own first record does not.
    InheritedCommit,
    /// Two members that cannot reach each other stand at the same moment.
    TwoCandidates,
    /// A voter loses power, and comes back to the primary that it voted to replace.
    ForgetfulVoter,
    /// A primary in the minority is asked to remove two members at once.
    TwoRemovals,
    IsolatedPrimary,
    /// A member promises a timeline to itself, and loses the election.
    LostElection,
    /// A primary that has just been cut off is asked to make a failover slot, and then to serve it.
    IsolatedSlot,
    /// A consumer asks a winner whose fork no majority has for a position beyond that fork.
    ProvisionalFork,
    /// A primary loses power while it syncs log that a member already has.
    MemberAhead,
    /// A lone primary loses log that its synchronous standby already has.
    StandbyAhead,
    /// A lone primary loses power at once if its asynchronous standby ever gets ahead of it.
    AsynchronousStandby,
    /// A lone primary is cut off while its standby is promoted, and then meets that standby again.
    ReplacedPrimary,
}

impl Drill {
    /// The drill that shows `safeguard` to be needed. Random faults show that of the others.
    pub fn aimed_at(safeguard: Safeguard) -> Option<Drill> {
        Some(match safeguard {
            Safeguard::FirstRecord => Drill::InheritedCommit,
            Safeguard::VoteOnce => Drill::TwoCandidates,
            Safeguard::SyncVote => Drill::ForgetfulVoter,
            Safeguard::OneChange => Drill::TwoRemovals,
            Safeguard::CheckMajority => Drill::IsolatedPrimary,
            Safeguard::StandAgain => Drill::LostElection,
            Safeguard::SlotMajority => Drill::IsolatedSlot,
            Safeguard::FetchBack => Drill::StandbyAhead,
            Safeguard::StepDown => Drill::ReplacedPrimary,
            Safeguard::SendFlushed => Drill::AsynchronousStandby,
            _ => return None,
        })
    }

    pub(crate) fn is_in_group(self) -> bool {
        !matches!(self, Drill::StandbyAhead | Drill::AsynchronousStandby | Drill::ReplacedPrimary)
    }

    pub(crate) fn shape(self) -> Shape {
        if !self.is_in_group() {
            let synchronous = self != Drill::AsynchronousStandby;
            let names = if synchronous { "n0, n1" } else { "" };
            let settings = vec![("synchronous_standby_names", names)];
            return Shape { nodes: 2, members: 0, synchronous, threshold_shift: 9, settings };
        }
        let members = if self == Drill::TwoRemovals { 5 } else { 3 };
        Shape { nodes: members, members, synchronous: true, threshold_shift: 9, settings: vec![] }
    }

    /// Runs the drill. Returns the consumers' threads.
    pub(crate) fn play(self) -> Vec<Thread> {
        let consumers = [Kind::Failover, Kind::Local(0)]
            .into_iter()
            .filter_map(|kind| Consumer::create(kind, 0))
            .map(|consumer| start("consumer", || consumer.read()))
            .collect();
        begin_commit(0, Plan::small());
        self.await_calm();
        // In a group, an election can interrupt the standbys' feedback at any moment.
        cluster().slots.borrow_mut().upheavals += 1;
        match self {
            Drill::InheritedCommit => inherited_commit(),
            Drill::TwoCandidates => two_candidates(),
            Drill::ForgetfulVoter => forgetful_voter(),
            Drill::TwoRemovals => two_removals(),
            Drill::IsolatedPrimary => group::isolate_primary(),
            Drill::LostElection => lost_election(),
            Drill::IsolatedSlot => isolated_slot(),
            Drill::ProvisionalFork => provisional_fork(),
            Drill::MemberAhead => member_ahead(),
            Drill::StandbyAhead => standby_ahead(),
            Drill::AsynchronousStandby => asynchronous_standby(),
            Drill::ReplacedPrimary => replaced_primary(),
        }
        cluster().network.borrow_mut().heal();
        self.await_calm();
        consumers
    }

    fn await_calm(self) {
        if self.is_in_group() {
            group::await_calm();
        }
    }
}

/// This is figure 8 of the Raft paper.
fn inherited_commit() {
    let cluster = cluster();
    connect_only(&[(1, 2)]);
    begin_commit(0, Plan::small());
    stall(Duration::from_millis(200));
    let inherited = flushed(0);
    // A long tail gives time to cut the link between that commit and n0's next first record.
    begin_commit(0, Plan { sizes: vec![500_000; 4], ..Plan::default() });
    win_unheard(1);
    stall(ELECTION_TIME);

    connect_only(&[(0, 2)]);
    await_moment("n2 does not get the inherited commit", || flushed(2) >= inherited);
    cluster.network.borrow_mut().cut(Some(0), Some(2), PATIENCE);
    stall(ELECTION_TIME);

    connect_only(&[(1, 2)]);
    stall(ELECTION_TIME);
}

fn two_candidates() {
    connect_only(&[(0, 1), (0, 2)]);
    let next = TimelineId(timeline(0).0 + 1);
    [1, 2].into_iter().for_each(begin_promotion);
    let end = elapsed() + ELECTION_TIME;
    // Neither can stream from the other, so each can reach the timeline only by winning it.
    await_moment("time stands still", || {
        if timeline(1) == next && timeline(2) == next {
            violate(format_args!("timeline {next} has two winners"));
        }
        elapsed() >= end
    });
}

fn forgetful_voter() {
    connect_only(&[(1, 2)]);
    win_unheard(1);
    cluster().crash(2, Some(Unsynced::Dropped));
    connect_only(&[(0, 2)]);
    stall(Duration::from_millis(600));
    begin_commit(0, Plan::small());
    stall(ELECTION_TIME);
    connect_only(&[(1, 2)]);
    stall(ELECTION_TIME);
}

/// Two of the remaining three would be a majority, and so would three of the old five.
fn two_removals() {
    connect_only(&[(0, 1), (2, 3), (2, 4), (3, 4)]);
    let removals = [3, 4].map(|node| start("operator", move || _ = group::remove(node)));
    stall(Duration::from_millis(200));
    begin_commit(0, Plan::small());
    stall(ELECTION_TIME);
    cluster().network.borrow_mut().heal();
    removals.into_iter().for_each(Thread::join);
}

fn lost_election() {
    connect_only(&[(0, 1)]);
    begin_promotion(2);
    // Its requests are dropped, so the primary learns of the promise only from a heartbeat's reply.
    stall(CALL_TIME);
}

fn isolated_slot() {
    const SLOT: &str = "isolated";
    let cluster = cluster();
    connect_only(&[(1, 2)]);
    cluster.spawn_on(0, "client", |running| {
        let slot = NewSlot { failover: true, ..NewSlot::local(SLOT, "wakeline") };
        if tolerate(running.connect(|it| it.create_logical_slot(slot))).is_some() {
            violate("a slot that no majority has is reported as made");
        }
    });
    stall(Duration::from_millis(200));
    let used = cluster.on(0, |running| running.connect(|it| it.use_slot(SLOT, true).map(drop)));
    if used == Some(Ok(())) {
        violate("a slot that no majority has is served");
    }
    stall(ELECTION_TIME);
}

/// The consumers get a commit of timeline 1 from n0, while n1 holds a fork before that commit.
fn provisional_fork() {
    connect_only(&[(1, 2)]);
    begin_commit(0, Plan::small());
    win_unheard(1);
    connect_only(&[(0, 2)]);
    stall(CALL_TIME);
}

/// n0 comes back with less log than n1, which it cannot reach at first, and commits at the same positions.
fn member_ahead() {
    connect_only(&[(0, 1)]);
    commit_until_n1_is_ahead();
    cluster().crash(0, Some(Unsynced::Dropped));
    connect_only(&[(0, 2)]);
    stall(ELECTION_TIME);
    primary().into_iter().for_each(|primary| begin_commit(primary, Plan::small()));
    stall(ELECTION_TIME);
}

/// n0 comes back with less log than n1, and is asked to commit while it cannot reach n1.
fn standby_ahead() {
    let cluster = cluster();
    commit_until_n1_is_ahead();
    cluster.crash(0, Some(chance::pick(&[Unsynced::Dropped, Unsynced::Torn])));
    connect_only(&[]);
    stall(chance::millis(0..2000));
    if chance::one_in(2) {
        cluster.crash(0, None);
        stall(ELECTION_TIME);
    }
    begin_commit(0, Plan::small());
    stall(chance::millis(0..200));
    match chance::below(4) {
        0 => cluster.crash(1, Some(Unsynced::Torn)),
        1 => promote_n1_and_heal(),
        2 => {
            cluster.network.borrow_mut().heal();
            cluster.rebuild(1);
        }
        _ => {}
    }
}

/// n1 must never get ahead here, because n0 fetches lost log back only from a synchronous standby.
fn asynchronous_standby() {
    let end = elapsed() + Duration::from_secs(1);
    commit_until("the drill does not end", |_| is_n1_ahead() || elapsed() >= end);
    cluster().crash(0, Some(Unsynced::Dropped));
    stall(ELECTION_TIME);
    begin_commit(0, Plan::small());
    stall(Duration::from_millis(200));
}

fn replaced_primary() {
    stall(chance::millis(100..1000));
    connect_only(&[]);
    promote_n1_and_heal();
}

fn promote_n1_and_heal() {
    failover::promote(1);
    cluster().network.borrow_mut().heal();
    failover::gather_around_primary();
}

fn commit_until_n1_is_ahead() {
    commit_until("no standby gets ahead of its primary", |primary| primary == 0 && is_n1_ahead());
}

fn is_n1_ahead() -> bool {
    cluster().peek(1, |it| it.wal().written()) > Some(flushed(0))
}

/// Keeps committing on the primary until `condition` holds for that node.
fn commit_until(failure: &str, condition: impl Fn(usize) -> bool) {
    const COMMIT_INTERVAL: Duration = Duration::from_millis(50);
    let mut next_commit = elapsed();
    await_moment(failure, || {
        let Some(primary) = primary() else { return false };
        if elapsed() >= next_commit {
            begin_commit(primary, Plan::small());
            next_commit = elapsed() + COMMIT_INTERVAL;
        }
        condition(primary)
    });
}

fn primary() -> Option<usize> {
    cluster().all().find(|node| cluster().is_primary(*node))
}

/// Has `node` win an election, and cuts every link before its first record has reached anyone.
fn win_unheard(node: usize) {
    let before = timeline(node);
    begin_promotion(node);
    await_moment("the candidate does not win", || timeline(node) > before);
    connect_only(&[]);
}

/// Cuts every link between nodes except `links`. Messages that wait on a cut link are dropped.
fn connect_only(links: &[(usize, usize)]) {
    let cluster = cluster();
    let network = &mut *cluster.network.borrow_mut();
    network.heal();
    for from in cluster.all() {
        for to in cluster.others(from) {
            if !links.contains(&(from, to)) && !links.contains(&(to, from)) {
                network.cut(Some(from), Some(to), PATIENCE);
            }
        }
    }
}

/// Waits for `condition`, and checks it often enough to act before the next message arrives.
fn await_moment(failure: &str, mut condition: impl FnMut() -> bool) {
    let deadline = elapsed() + PATIENCE;
    while !condition() {
        if elapsed() > deadline {
            violate(failure);
        }
        stall(Duration::from_micros(200));
    }
}

fn begin_commit(node: usize, plan: Plan) {
    cluster().spawn_on(node, "client", |running| {
        tolerate(running.connect(|it| clients::commit(it, plan, On)));
    });
}

fn begin_promotion(node: usize) {
    cluster().spawn_on(node, "command", |running| {
        tolerate(running.services.roles.promote(PromotionKind::Failover));
    });
}

fn timeline(node: usize) -> TimelineId {
    cluster().peek(node, |it: &Engine| it.wal().segments().timeline()).unwrap_or_default()
}

fn flushed(node: usize) -> Lsn {
    cluster().peek(node, |it| it.wal().flushed()).unwrap_or_default()
}
