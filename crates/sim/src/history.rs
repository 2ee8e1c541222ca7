//! Records what clients and consumers were told, and checks that one commit order explains all of
//! it.
//!
//! The check does not read the log. It takes the commit order from what the tables hold after the
//! faults have stopped.

use std::collections::{BTreeMap, BTreeSet};

use wakeline_settings::SynchronousCommit;
use wakeline_types::TimelineId;

use crate::scheduler::violate;
use crate::tables::{Effects, KEYS_EACH, Others, Plan, State};

/// A transaction of the workload, numbered from 1 as it begins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tx(pub u32);

impl std::fmt::Debug for Tx {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "t{}", self.0)
    }
}

impl Tx {
    pub fn first_key(self) -> i64 {
        i64::from(self.0) * KEYS_EACH
    }

    pub fn of_key(key: i64) -> Tx {
        Tx((key / KEYS_EACH) as u32)
    }
}

/// The timeline on which a commit was requested, and the durability that it asked for.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub level: SynchronousCommit,
    pub timeline: TimelineId,
}

struct Attempt {
    plan: Plan,
    /// Whether the coordinator should commit the transaction, if it finds it prepared.
    is_wanted: bool,
    /// The commit requests. There can be several, because a prepared transaction can be committed
    /// on one branch and again on another.
    commits: Vec<Request>,
    /// The requests that succeeded: commits, and the prepare of a transaction that `is_wanted`.
    acknowledged: Vec<Request>,
}

/// What one consumer got from one slot.
#[derive(Clone, Debug, Default)]
pub struct Delivery {
    pub slot: String,
    /// The transactions in the consumer's snapshot, if it received a complete snapshot.
    pub copied: Option<BTreeSet<Tx>>,
    /// What that snapshot had in the tables other than `entries`.
    pub copied_others: Others,
    pub commits: Vec<(Tx, Effects)>,
    /// The first transaction that began after the slot was created. The slot must deliver it and
    /// all later ones that commit.
    pub owed_from: Option<Tx>,
}

#[derive(Default)]
pub struct History {
    attempts: Vec<Attempt>,
    reads: Vec<Vec<Tx>>,
    /// For each transaction, the one that committed just before it in the first read that saw it.
    predecessors: BTreeMap<Tx, Option<Tx>>,
    pub deliveries: Vec<Delivery>,
    pub numbers: crate::numbers::Numbers,
    /// The newest timeline that an unplanned promotion has started, or may be about to start.
    pub last_failover: TimelineId,
    /// The primaries that an unplanned promotion replaced.
    pub deposed: Vec<usize>,
    /// The nodes that were emptied, and made again from a backup.
    pub rebuilt: Vec<usize>,
    /// The members that have been removed from their group, and have joined it again.
    pub replaced: Vec<usize>,
    /// The transaction that ends the run.
    pub last: Option<Tx>,
    /// How many clients are between a transaction's start and its end.
    pub writing: usize,
}

impl History {
    pub fn next(&self) -> Tx {
        Tx(self.attempts.len() as u32 + 1)
    }

    pub fn begin(&mut self, plan: Plan, is_wanted: bool) -> Tx {
        let tx = self.next();
        self.attempts.push(Attempt {
            plan,
            is_wanted,
            commits: Vec::new(),
            acknowledged: Vec::new(),
        });
        tx
    }

    fn attempt(&self, tx: Tx) -> &Attempt {
        let attempt = (tx.0 as usize).checked_sub(1).and_then(|index| self.attempts.get(index));
        attempt.unwrap_or_else(|| violate(format_args!("phantom: {tx:?} was never begun")))
    }

    pub fn plan(&self, tx: Tx) -> &Plan {
        &self.attempt(tx).plan
    }

    pub fn is_wanted(&self, tx: Tx) -> bool {
        self.attempt(tx).is_wanted
    }

    pub fn committing(&mut self, tx: Tx, request: Request) {
        self.attempts[tx.0 as usize - 1].commits.push(request);
    }

    pub fn acknowledged(&mut self, tx: Tx, request: Request) {
        self.attempts[tx.0 as usize - 1].acknowledged.push(request);
    }

    /// Returns the transaction that wrote `entries`, the rows of one commit. Fails the run if they
    /// are not exactly its rows.
    pub fn identify(&self, entries: &[(i64, &[u8])]) -> Tx {
        let tx = Tx::of_key(entries.first().map_or(0, |(key, _)| *key));
        if self.attempt(tx).commits.is_empty() {
            violate(format_args!("phantom: {tx:?} is seen, and was never committed"));
        }
        if !self.plan(tx).made(tx, entries.iter().copied()) {
            let keys: Vec<_> = entries.iter().map(|(key, _)| key).collect();
            violate(format_args!("{tx:?} is seen with other rows than its own: {keys:?}"));
        }
        tx
    }

    pub fn read(&mut self, seen: Vec<Tx>) {
        for (place, tx) in seen.iter().enumerate() {
            let before = place.checked_sub(1).map(|place| seen[place]);
            let known = *self.predecessors.entry(*tx).or_insert(before);
            if known != before && !self.may_move(*tx) {
                violate(format_args!("reads differ: {tx:?} follows {known:?}, and {before:?}"));
            }
        }
        self.reads.push(seen);
    }

    fn may_move(&self, tx: Tx) -> bool {
        self.attempt(tx).commits.len() > 1
    }

    fn failover_may_lose(&self, tx: Tx) -> bool {
        self.attempt(tx).commits.iter().any(|commit| commit.timeline < self.last_failover)
    }

    /// Checks all that was recorded against `survivors`, the commits that the cluster ends with.
    pub fn judge(&self, survivors: &[Tx], synchronous: bool) {
        let places: BTreeMap<Tx, usize> = survivors.iter().copied().zip(0..).collect();
        let must_survive = |answer: &Request| {
            synchronous && answer.level >= SynchronousCommit::On
                || answer.level >= SynchronousCommit::Local && answer.timeline >= self.last_failover
        };
        self.numbers.judge(must_survive);
        for (tx, attempt) in (1..).map(Tx).zip(&self.attempts) {
            let promise = attempt.acknowledged.iter().find(|answer| must_survive(answer));
            if let Some(promise) = promise.filter(|_| !places.contains_key(&tx)) {
                violate(format_args!("acknowledged commit lost: {tx:?}, of {promise:?}"));
            }
        }
        let is_lost = |tx: Tx| !places.contains_key(&tx) || self.may_move(tx);
        for read in &self.reads {
            let rest = &read[common_prefix_length(read, survivors)..];
            // An asynchronous commit makes itself and all earlier commits visible before they are
            // flushed, so a crash may lose them.
            let unflushed = |tx: &Tx| {
                self.attempt(*tx).commits.iter().any(|it| it.level == SynchronousCommit::Off)
            };
            let excused = |tx: &Tx| self.failover_may_lose(*tx) || rest.iter().any(unflushed);
            if !rest.iter().all(|tx| is_lost(*tx) && excused(tx)) {
                violate(format_args!("a read is no prefix of the history: it ends {rest:?}"));
            }
        }
        for delivery in &self.deliveries {
            let lost_in_failover =
                |tx: Tx| !synchronous && is_lost(tx) && self.failover_may_lose(tx);
            self.judge_delivery(delivery, survivors, lost_in_failover);
        }
    }

    fn judge_delivery(
        &self,
        delivery: &Delivery,
        survivors: &[Tx],
        lost_in_failover: impl Fn(Tx) -> bool,
    ) {
        let slot = &delivery.slot;
        let got: Vec<_> = delivery.commits.iter().map(|(tx, _)| *tx).collect();
        let start = match &delivery.copied {
            Some(copied) => {
                let count = survivors.iter().take_while(|tx| copied.contains(tx)).count();
                if let Some(stray) = copied
                    .iter()
                    .find(|tx| !survivors[..count].contains(tx) && !lost_in_failover(**tx))
                {
                    violate(format_args!("the snapshot of {slot} is no prefix: it has {stray:?}"));
                }
                let is_prefix = count == copied.len();
                let found = &delivery.copied_others;
                let state = State::after(self, &survivors[..count]);
                if is_prefix
                    && *found != state.others
                    && !copied.iter().any(|tx| lost_in_failover(*tx))
                {
                    violate(format_args!("the snapshot of {slot} has {found:?} for {copied:?}"));
                }
                // A consumer whose snapshot is from a lost branch must get no commit from the
                // surviving branch.
                is_prefix.then_some(count)
            }
            None => got.first().and_then(|first| survivors.iter().position(|tx| tx == first)),
        };
        let kept = start.map_or(0, |start| common_prefix_length(&got, &survivors[start..]));
        if let Some(stray) = got[kept..].iter().find(|tx| !lost_in_failover(**tx)) {
            let what =
                if survivors.contains(stray) { "out of its place" } else { "which was lost" };
            violate(format_args!(
                "the consumer of {slot} got {stray:?}, {what}: {got:?} of {survivors:?}"
            ));
        }
        let Some(start) = start.filter(|_| kept > 0 && !lost_in_failover(got[0])) else { return };
        let owed = |tx: &&Tx| {
            delivery.copied.is_none() && delivery.owed_from.is_some_and(|from| **tx >= from)
        };
        if let Some(missed) = survivors[..start].iter().find(owed) {
            violate(format_args!("the consumer of {slot} has a gap: it began after {missed:?}"));
        }
        let mut state = State::after(self, &survivors[..start]);
        for (tx, effects) in
            delivery.commits[..kept].iter().take_while(|(tx, _)| !lost_in_failover(*tx))
        {
            let wanted = state.apply(*tx, self.plan(*tx));
            if *effects != wanted {
                violate(format_args!(
                    "the consumer of {slot} got {tx:?} as {effects:?}, in place of {wanted:?}"
                ));
            }
        }
    }
}

fn common_prefix_length(one: &[Tx], other: &[Tx]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
