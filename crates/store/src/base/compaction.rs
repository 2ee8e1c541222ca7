//! Compaction: merges runs, so that lookups search few of them and dead versions go.
//!
//! It goes in steps of about one extent, and each step serves the merges with the least work left.
//! So a merge of many gigabytes does not keep the newest runs from being merged, and any thread can
//! take a step and then stop.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{CommitNo, Lsn, Oid, Result, world};

use super::Base;
use super::extent::{self, Run};
use super::files::FileNo;
use super::job::{Job, Progress, place_of};
use super::manifest::{Manifest, extents_of};
use super::output::Output;
use super::policy::{self, RunFacts, Tolerance};
use crate::{Horizons, Space};

/// How long the runs of a merge that failed are left alone. The pause doubles at each failure.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// A shared file is emptied once one in this many of its bytes is unused, and at least
/// `SPARSE_BYTES` are.
const SPARSE_SHARE: u64 = 4;
const SPARSE_BYTES: u64 = if cfg!(test) { 1 } else { 64 << 10 };

/// A request to remove every dead version that the horizons free.
#[derive(Clone, Debug)]
pub struct Vacuum {
    pub database: Oid,
    /// The spaces to clean, or `None` for all of the database's.
    pub spaces: Option<BTreeSet<Oid>>,
    pub horizons: Horizons,
}

impl Vacuum {
    fn has_work_in(&self, space: Space, runs: &[Run]) -> bool {
        let horizon = self.horizons.get(&space.scope()).copied().unwrap_or_default();
        space.database == self.database
            && self.spaces.as_ref().is_none_or(|spaces| spaces.contains(&space.id))
            && extents_of(runs).any(|extent| extent.summary.garbage.has_any_due(horizon))
    }
}

fn sparse_files(manifest: &Manifest) -> BTreeSet<FileNo> {
    let mut files = BTreeMap::new();
    for extent in manifest.extents() {
        let length = extent.file.sum().bytes;
        let (_, unused) = files.entry(extent.file.number).or_insert((length, length));
        *unused = unused.saturating_sub(extent.summary.stored_bytes());
    }
    files.retain(|_, (length, unused)| *unused >= SPARSE_BYTES.max(*length / SPARSE_SHARE));
    files.into_keys().collect()
}

fn facts(run: &Run, horizon: CommitNo, sparse: &BTreeSet<FileNo>) -> RunFacts {
    run.iter().fold(RunFacts::default(), |mut facts, extent| {
        facts.stored_bytes += extent.summary.stored_bytes();
        facts.versions += extent.summary.versions;
        facts.plain_bytes += extent.summary.plain_bytes;
        let due = extent.summary.garbage.due(horizon);
        facts.due_garbage += due.versions;
        facts.due_large_bytes += due.large_bytes;
        facts.has_due_garbage |= extent.summary.garbage.has_any_due(horizon);
        facts.is_in_sparse_file |= sparse.contains(&extent.file.number);
        facts
    })
}

/// A merge that failed. Its runs are left alone for a time, so that damage in one space does not
/// stop the compaction of the others, nor of that space's newer runs.
struct Failure {
    space: Space,
    /// This stays the same when a later try, with more runs, fails too. The runs above it can then
    /// still be merged with each other.
    newest_input: Run,
    pause: Duration,
    until: Instant,
}

#[derive(Default)]
struct Agenda {
    jobs: Vec<Job>,
    failures: Vec<Failure>,
}

pub(crate) struct Compaction {
    /// The lock is held through a step.
    agenda: RankedMutex<Agenda>,
    /// The horizons that merges may use, and a position before which they were all logged.
    permitted: Mutex<(Horizons, Lsn)>,
}

impl Compaction {
    pub fn new() -> Compaction {
        Compaction {
            agenda: RankedMutex::new(LockRank::Compaction, Agenda::default()),
            permitted: Mutex::default(),
        }
    }

    /// Lets later merges leave out what `horizons` free. They were logged before `high_water`.
    pub fn permit(&self, horizons: &Horizons, high_water: Lsn) {
        let (permitted, position) = &mut *self.permitted.lock();
        for (scope, horizon) in horizons {
            let highest = permitted.entry(*scope).or_default();
            *highest = (*highest).max(*horizon);
        }
        *position = (*position).max(high_water);
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.agenda.lock().failures.iter().map(|it| it.until).filter(|it| *it > world::now()).min()
    }

    /// Takes one step. Returns false if there was nothing to do or, with `vacuum`, nothing for it.
    /// After an error the base is still sound, and compaction can go on.
    pub fn step(&self, base: &Base, vacuum: Option<&Vacuum>) -> Result<bool> {
        let mut agenda = self.agenda.lock();
        let manifest = base.manifest();
        let is_wanted = |space: Space| {
            vacuum.is_some_and(|vacuum| vacuum.has_work_in(space, manifest.runs(space)))
        };
        agenda.jobs.retain(|job| job.place_in(&manifest).is_some());
        agenda.failures.retain(|it| place_of(&it.newest_input, manifest.runs(it.space)).is_some());
        self.plan(&mut agenda, &manifest, is_wanted);
        // `VACUUM` does not wait for the merges of other spaces.
        let is_eligible = |job: &mut Job| vacuum.is_none() || is_wanted(job.space);
        let mut jobs: Vec<_> = agenda.jobs.extract_if(.., is_eligible).collect();
        drop(manifest);
        jobs.sort_by_key(|job| std::cmp::Reverse(job.remaining_bytes));
        let had_work = !jobs.is_empty();
        let outcome = agenda.work(base, &mut jobs);
        agenda.jobs.extend(jobs);
        // A thread that is waiting goes before the next step.
        agenda.unlock_fair();
        outcome.map(|()| had_work)
    }

    /// Adds a job for each space that needs one.
    fn plan(&self, agenda: &mut Agenda, manifest: &Manifest, is_wanted: impl Fn(Space) -> bool) {
        let (horizons, high_water) = self.permitted.lock().clone();
        let sparse = sparse_files(manifest);
        // A new job can take only runs that are newer than all of those already taken.
        let mut free = BTreeMap::new();
        let running = agenda.jobs.iter().map(|job| (job.space, &job.inputs[0]));
        let paused =
            agenda.failures.iter().filter(|it| world::now() < it.until && !is_wanted(it.space));
        for (space, run) in running.chain(paused.map(|it| (it.space, &it.newest_input))) {
            let place = place_of(run, manifest.runs(space)).expect("it is in this manifest");
            free.entry(space).and_modify(|free| *free = place.min(*free)).or_insert(place);
        }
        for (&space, runs) in &manifest.spaces {
            let horizon = horizons.get(&space.scope()).copied().unwrap_or_default();
            let facts: Vec<_> = runs.iter().map(|run| facts(run, horizon, &sparse)).collect();
            let free = free.get(&space).copied().unwrap_or(runs.len());
            let tolerance = if is_wanted(space) { Tolerance::None } else { Tolerance::Usual };
            if let Some(chosen) = policy::choose(&facts, free, tolerance) {
                agenda.jobs.push(Job::new(space, (runs, chosen), (horizon, high_water), &sparse));
            }
        }
    }
}

impl Agenda {
    fn note_failure(&mut self, job: &Job) {
        let is_repeated = |it: &mut Failure| place_of(&it.newest_input, &job.inputs).is_some();
        let (newest_input, pause) = match self.failures.extract_if(.., is_repeated).last() {
            Some(earlier) => (earlier.newest_input, LONGEST_PAUSE.min(earlier.pause * 2)),
            None => (job.inputs[0].clone(), FIRST_PAUSE),
        };
        let until = world::now() + pause;
        self.failures.push(Failure { space: job.space, newest_input, pause, until });
    }

    /// Serves `jobs` from the end of the list, and leaves in it those that are not done. After an
    /// error, the jobs that were served are dropped, because their output may not be durable.
    fn work(&mut self, base: &Base, jobs: &mut Vec<Job>) -> Result<()> {
        let mut output = Output::new(&base.files);
        let mut allowance = extent::full_bytes();
        let mut done = Vec::new();
        let mut unfinished = None;
        while allowance > 0
            && let Some(mut job) = jobs.pop()
        {
            match job.advance(&base.files, &mut output, &mut allowance) {
                Ok(Progress::Done(run)) => done.push((job, run)),
                Ok(Progress::Unfinished) => unfinished = Some(job),
                Err(cause) => {
                    self.note_failure(&job);
                    return Err(cause);
                }
            }
        }
        output.finish()?;
        jobs.extend(unfinished);
        let Some(high_water) = done.iter().map(|(job, _)| job.high_water).max() else {
            return Ok(());
        };
        base.change(high_water, |manifest| {
            for (job, run) in done {
                if let Some(places) = job.place_in(manifest) {
                    manifest.splice(job.space, places, run);
                }
            }
        })
    }
}
