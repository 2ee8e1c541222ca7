//! Compaction: merges runs, so that lookups search few of them and dead versions go.
//!
//! It goes in steps of about one extent, and each step serves the merges with the least work left.
//! So a merge of many gigabytes does not keep the newest runs from being merged, and any thread can
//! take a step and then stop.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::sync::{LockRank, RankedMutex};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, world};

use super::Base;
use super::cursor::RunMerge;
use super::extent::{self, Extent, Run};
use super::files::{Caching, FileNo, Files};
use super::manifest::{Manifest, extents_of};
use super::output::{Output, Pruning, RunWriter};
use super::policy::{self, RunFacts, Tolerance};
use crate::{Direction, Horizons, KeyRange, Space};

/// How long the runs of a merge that failed are left alone.
const RETRY_AFTER: Duration = Duration::from_secs(30);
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

/// A stretch of the keys of a merge.
enum Part {
    /// An extent that overlaps no other and is good as it is. Keys that arrive in order give only
    /// these, so they are never written again.
    Keep(Arc<Extent>),
    /// Extents that must be written again, grouped by the run that each is from.
    Rewrite(Vec<Run>),
}

/// One merge of neighbouring runs of a space.
struct Job {
    space: Space,
    inputs: Vec<Run>,
    /// The horizon in `writer` was logged before this position.
    high_water: Lsn,
    parts: VecDeque<Part>,
    /// The part that is being written again.
    reading: Option<RunMerge>,
    writer: RunWriter,
    /// What is still to be read, before compression.
    remaining_bytes: u64,
    /// The room that the job needs, until it has started.
    needed_bytes: Option<u64>,
}

/// Splits the extents of `runs` into the parts of their merge.
fn plan_parts(runs: &[Run], must_rewrite: impl Fn(&Extent) -> bool) -> VecDeque<Part> {
    type Member = (usize, Arc<Extent>);
    let mut members: Vec<Member> = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        members.extend(run.iter().map(|extent| (index, extent.clone())));
    }
    members.sort_by(|(_, one), (_, other)| one.summary.first_key.cmp(&other.summary.first_key));

    let mut parts = VecDeque::new();
    let mut close = |group: &mut Vec<Member>| match &std::mem::take(group)[..] {
        [] => {}
        [(_, only)] if !must_rewrite(only) => parts.push_back(Part::Keep(only.clone())),
        group => {
            let mut by_run = BTreeMap::<usize, Vec<_>>::new();
            for (index, extent) in group {
                by_run.entry(*index).or_default().push(extent.clone());
            }
            parts.push_back(Part::Rewrite(by_run.into_values().map(Run::from).collect()));
        }
    };
    let mut group = Vec::new();
    let mut highest_key = None;
    for (place, member @ (_, extent)) in members.iter().enumerate() {
        let summary = &extent.summary;
        let overlaps = highest_key >= Some(&summary.first_key)
            || members
                .get(place + 1)
                .is_some_and(|(_, it)| it.summary.first_key <= summary.last_key);
        highest_key = highest_key.max(Some(&summary.last_key));
        // Small extents are joined with their neighbours, or every checkpoint would leave one.
        let stands_alone = !overlaps && summary.plain_bytes >= extent::full_bytes() / 4;
        if stands_alone {
            close(&mut group);
        }
        group.push(member.clone());
        if stands_alone {
            close(&mut group);
        }
    }
    close(&mut group);
    parts
}

impl Job {
    fn new(
        space: Space,
        inputs: &[Run],
        pruning: Pruning,
        high_water: Lsn,
        sparse: &BTreeSet<FileNo>,
    ) -> Job {
        let parts = plan_parts(inputs, |extent| {
            sparse.contains(&extent.file.number)
                || pruning.is_oldest && extent.summary.garbage.has_any_due(pruning.horizon)
        });
        let rewritten = || {
            parts.iter().flat_map(|part| match part {
                Part::Keep(_) => extents_of(&[]),
                Part::Rewrite(runs) => extents_of(runs),
            })
        };
        let total = |of: fn(&extent::Summary) -> u64| rewritten().map(|it| of(&it.summary)).sum();
        // Deletions take little room and free much, so the estimate counts only what survives.
        let versions: u64 = total(|summary| summary.versions);
        let dead: u64 = rewritten().map(|it| it.summary.garbage.due(pruning.horizon)).sum();
        let stored: u64 = total(extent::Summary::stored_bytes);
        let surviving = u128::from(versions.saturating_sub(2 * dead));
        Job {
            space,
            inputs: inputs.to_vec(),
            high_water,
            remaining_bytes: total(|summary| summary.plain_bytes),
            needed_bytes: Some(
                (u128::from(stored) * surviving / u128::from(versions.max(1))) as u64,
            ),
            reading: None,
            writer: RunWriter::new(pruning),
            parts,
        }
    }

    /// Where the job's inputs are among the runs of its space. A space may have been dropped.
    fn place_in(&self, manifest: &Manifest) -> Option<std::ops::Range<usize>> {
        let start = place_of(&self.inputs[0], manifest.runs(self.space))?;
        Some(start..start + self.inputs.len())
    }

    /// Works until the job is done or `allowance` is used up. Returns whether it is done.
    fn advance(
        &mut self,
        files: &Files,
        output: &mut Output<'_>,
        allowance: &mut u64,
    ) -> Result<bool> {
        if let Some(bytes) = self.needed_bytes.take() {
            require_room(files, bytes)?;
        }
        loop {
            while let Some(merge) = &mut self.reading
                && let Some(entry) = merge.current()
            {
                if *allowance == 0 {
                    return Ok(false);
                }
                let bytes = (entry.key.len() + entry.value.len()) as u64;
                *allowance = allowance.saturating_sub(bytes);
                self.remaining_bytes = self.remaining_bytes.saturating_sub(bytes);
                self.writer.push(entry, output)?;
                merge.advance(files)?;
            }
            match self.parts.pop_front() {
                None => return Ok(true),
                Some(Part::Keep(extent)) => self.writer.keep(extent, output)?,
                Some(Part::Rewrite(runs)) => {
                    let all = KeyRange::with_prefix(self.space, &[]);
                    let merge =
                        RunMerge::new(files, &runs, all, Direction::Forward, Caching::Discard);
                    self.reading = Some(merge?);
                }
            }
        }
    }
}

fn place_of(run: &Run, runs: &[Run]) -> Option<usize> {
    runs.iter().position(|each| Arc::ptr_eq(each, run))
}

/// A merge keeps its inputs until it is done. One that filled the disk would stop the log, so a
/// large one starts only if it leaves room.
fn require_room(files: &Files, bytes: u64) -> Result<()> {
    if bytes < extent::full_bytes() {
        return Ok(());
    }
    let free = OsDisk.space(files.directory())?.free_bytes;
    if free >= bytes + bytes / 4 {
        return Ok(());
    }
    let message = format!(
        "compacting a table needs about {} MB of disk space, and {} MB are free",
        bytes >> 20,
        free >> 20
    );
    Err(Error::new(SqlState::DISK_FULL, message).hint("Free some space, or enlarge the disk."))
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
        facts.due_garbage += extent.summary.garbage.due(horizon);
        facts.has_due_garbage |= extent.summary.garbage.has_any_due(horizon);
        facts.is_in_sparse_file |= sparse.contains(&extent.file.number);
        facts
    })
}

/// A merge that failed. Its runs are left alone for a time, so that damage in one space does not
/// stop the compaction of the others, nor of that space's newer runs.
struct Failure {
    space: Space,
    newest_input: Run,
    until: Instant,
}

#[derive(Default)]
struct Agenda {
    jobs: Vec<Job>,
    failures: Vec<Failure>,
}

pub(crate) struct Compactor {
    /// The lock is held through a step.
    agenda: RankedMutex<Agenda>,
    /// The horizons that merges may use, and a position before which they were all logged.
    permitted: Mutex<(Horizons, Lsn)>,
}

impl Compactor {
    pub fn new() -> Compactor {
        Compactor {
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
        self.agenda.lock().failures.iter().map(|failure| failure.until).min()
    }

    /// Takes one step. Returns false if there was nothing to do or, with `vacuum`, nothing for it.
    /// After an error the base is still sound, and compaction can go on.
    pub fn step(&self, base: &Base, vacuum: Option<&Vacuum>) -> Result<bool> {
        let mut agenda = self.agenda.lock();
        let manifest = base.manifest();
        let is_wanted = |space: Space| {
            vacuum.is_some_and(|vacuum| vacuum.has_work_in(space, manifest.runs(space)))
        };
        let now = world::now();
        agenda.jobs.retain(|job| job.place_in(&manifest).is_some());
        agenda.failures.retain(|failure| {
            let is_stored = place_of(&failure.newest_input, manifest.runs(failure.space)).is_some();
            is_stored && now < failure.until && !is_wanted(failure.space)
        });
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
        let taken = agenda.jobs.iter().map(|job| (job.space, &job.inputs[0]));
        for (space, run) in
            taken.chain(agenda.failures.iter().map(|it| (it.space, &it.newest_input)))
        {
            let place = place_of(run, manifest.runs(space)).expect("the others were just dropped");
            free.entry(space).and_modify(|free| *free = place.min(*free)).or_insert(place);
        }
        for (&space, runs) in &manifest.spaces {
            let horizon = horizons.get(&space.scope()).copied().unwrap_or_default();
            let facts: Vec<_> = runs.iter().map(|run| facts(run, horizon, &sparse)).collect();
            let free = free.get(&space).copied().unwrap_or(runs.len());
            let tolerance = if is_wanted(space) { Tolerance::None } else { Tolerance::Usual };
            if let Some(chosen) = policy::choose(&facts, free, tolerance) {
                let pruning = Pruning { horizon, is_oldest: chosen.end == runs.len() };
                agenda.jobs.push(Job::new(space, &runs[chosen], pruning, high_water, &sparse));
            }
        }
    }
}

impl Agenda {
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
            let run = job
                .advance(&base.files, &mut output, &mut allowance)
                .and_then(|is_done| is_done.then(|| job.writer.finish(&mut output)).transpose());
            match run {
                Ok(Some(run)) => done.push((job, run)),
                Ok(None) => unfinished = Some(job),
                Err(cause) => {
                    let until = world::now() + RETRY_AFTER;
                    let newest_input = job.inputs.swap_remove(0);
                    self.failures.push(Failure { space: job.space, newest_input, until });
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
