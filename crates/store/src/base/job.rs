//! One merge of neighbouring runs of a space into a single run.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{CommitNo, Error, Lsn, Result, SqlState};

use super::cursor::RunMerge;
use super::extent::{self, Extent, Run, Summary, share};
use super::files::{Caching, FileNo, Files};
use super::manifest::{Manifest, extents_of};
use super::output::{Output, RunWriter};
use crate::{Direction, KeyRange, Space};

/// A stretch of the keys of a merge.
enum Part {
    /// An extent that overlaps no other and is good as it is. Keys that arrive in order give only
    /// these, so they are never written again.
    Keep(Arc<Extent>),
    /// Extents that must be written again, grouped by the run that each is from.
    Rewrite(Vec<Run>),
}

pub(super) struct Job {
    pub space: Space,
    pub inputs: Vec<Run>,
    /// The horizon in `writer` was logged before this position.
    pub high_water: Lsn,
    parts: VecDeque<Part>,
    /// The part that is being written again.
    reading: Option<RunMerge>,
    writer: RunWriter,
    /// What is still to be read, and what was at the start, before compression.
    pub remaining_bytes: u64,
    input_bytes: u64,
    /// An estimate of the room that the whole output takes.
    output_bytes: u64,
}

pub(super) enum Progress {
    Unfinished,
    /// Holds the merged run, unless nothing is left of it.
    Done(Option<Run>),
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
    /// Merges those of `runs` that are `chosen`.
    pub fn new(
        space: Space,
        (runs, chosen): (&[Run], Range<usize>),
        (horizon, high_water): (CommitNo, Lsn),
        sparse: &BTreeSet<FileNo>,
    ) -> Job {
        let older = &runs[chosen.end..];
        let inputs = &runs[chosen];
        let parts = plan_parts(inputs, |extent| {
            sparse.contains(&extent.file.number)
                || older.is_empty() && extent.summary.garbage.has_any_due(horizon)
        });
        let rewritten = || {
            parts.iter().flat_map(|part| match part {
                Part::Keep(_) => extents_of(&[]),
                Part::Rewrite(runs) => extents_of(runs),
            })
        };
        let total =
            |of: &dyn Fn(&Summary) -> u64| rewritten().map(|it| of(&it.summary)).sum::<u64>();
        let input_bytes = total(&|summary| summary.plain_bytes);
        let mut output_bytes = total(&Summary::stored_bytes);
        if older.is_empty() {
            // Deletions take next to no room, so the room is shared among the other versions.
            let rows = total(&|summary| summary.versions - summary.garbage.deletions);
            let dead = total(&|summary| summary.garbage.due(horizon).versions);
            output_bytes = share(output_bytes, rows.saturating_sub(dead), rows);
        }
        Job {
            space,
            inputs: inputs.to_vec(),
            high_water,
            remaining_bytes: input_bytes,
            input_bytes,
            output_bytes,
            reading: None,
            writer: RunWriter::new(horizon, older),
            parts,
        }
    }

    /// Where the job's inputs are among the runs of its space. A space may have been dropped.
    pub fn place_in(&self, manifest: &Manifest) -> Option<Range<usize>> {
        let start = place_of(&self.inputs[0], manifest.runs(self.space))?;
        Some(start..start + self.inputs.len())
    }

    /// Works until the job is done or `allowance` is used up.
    pub fn advance(
        &mut self,
        files: &Files,
        output: &mut Output<'_>,
        allowance: &mut u64,
    ) -> Result<Progress> {
        require_room(files, share(self.output_bytes, self.remaining_bytes, self.input_bytes))?;
        loop {
            while let Some(merge) = &mut self.reading
                && let Some(entry) = merge.current()
            {
                if *allowance == 0 {
                    return Ok(Progress::Unfinished);
                }
                let bytes = entry.bytes() as u64;
                *allowance = allowance.saturating_sub(bytes);
                self.remaining_bytes = self.remaining_bytes.saturating_sub(bytes);
                self.writer.push(entry, output)?;
                merge.advance(files)?;
            }
            match self.parts.pop_front() {
                None => return self.writer.finish(output).map(Progress::Done),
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

pub(super) fn place_of(run: &Run, runs: &[Run]) -> Option<usize> {
    runs.iter().position(|each| Arc::ptr_eq(each, run))
}

/// A merge keeps its inputs until it is done. One that filled the disk would stop the log, so a
/// large one goes on only while there is room for the rest of it.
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
        bytes.div_ceil(1 << 20),
        free >> 20
    );
    Err(Error::new(SqlState::DISK_FULL, message).hint("Free some space, or enlarge the disk."))
}
