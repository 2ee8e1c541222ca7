//! Which runs of a space are worth merging. This module does no I/O.

use std::ops::Range;

/// A run is merged with the runs above it once they are this many times its size together. So a
/// version is written again each time its space grows about fivefold, and a space has at most about
/// four runs for each such step.
const SIZE_RATIO: u64 = 4;
/// A smaller run counts as this size. A space that is no larger is cleaned as soon as it has any
/// garbage, since that costs next to nothing.
const SMALL_BYTES: u64 = if cfg!(test) { 256 } else { 64 << 10 };
/// A larger space is cleaned once one in this many of its versions, or of its bytes, can go.
const GARBAGE_SHARE: u64 = 4;

/// What the policy knows of a run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RunFacts {
    pub stored_bytes: u64,
    pub plain_bytes: u64,
    pub versions: u64,
    /// Whether a version in this run supersedes another that the horizon frees.
    pub has_due_garbage: bool,
    /// An estimate of how many do, and of the size of the large versions that they supersede.
    pub due_garbage: u64,
    pub due_large_bytes: u64,
    /// Whether it has an extent in a shared file of which much is unused.
    pub is_in_sparse_file: bool,
}

/// How much garbage makes a space worth cleaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tolerance {
    Usual,
    /// For `VACUUM`.
    None,
}

/// Chooses neighbouring runs to merge into one. `runs` are newest first, and only the first `free`
/// of them may be chosen.
pub(super) fn choose(runs: &[RunFacts], free: usize, tolerance: Tolerance) -> Option<Range<usize>> {
    // A dead version is in an older run than the one that supersedes it, so cleaning takes all.
    if free == runs.len() && needs_cleaning(runs, tolerance) {
        return Some(0..free);
    }
    let runs = &runs[..free];
    let mut newer_bytes = 0;
    let mut outgrown = None;
    for (index, run) in runs.iter().enumerate() {
        let bytes = run.stored_bytes.max(SMALL_BYTES);
        // The slack lets five runs of about the same size count as equal.
        if newer_bytes + bytes / 2 >= SIZE_RATIO * bytes {
            outgrown = Some(0..index + 1);
        }
        newer_bytes += bytes;
    }
    let sparse = runs.iter().position(|run| run.is_in_sparse_file);
    outgrown.or(sparse.map(|index| index..index + 1))
}

fn needs_cleaning(runs: &[RunFacts], tolerance: Tolerance) -> bool {
    let total = |of: fn(&RunFacts) -> u64| runs.iter().map(of).sum::<u64>();
    runs.iter().any(|run| run.has_due_garbage)
        && (tolerance == Tolerance::None
            || total(|run| run.stored_bytes) <= SMALL_BYTES
            || total(|run| run.due_garbage) * GARBAGE_SHARE >= total(|run| run.versions)
            || total(|run| run.due_large_bytes) * GARBAGE_SHARE >= total(|run| run.plain_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(megabytes: u64) -> RunFacts {
        let bytes = megabytes << 20;
        RunFacts {
            stored_bytes: bytes,
            plain_bytes: bytes,
            versions: megabytes * 1000,
            ..<_>::default()
        }
    }

    #[test]
    fn ten_gigabytes_of_random_keys_are_written_under_five_times_and_leave_few_runs() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut runs, mut folded, mut merged) = (Vec::new(), 0, 0);
        while folded < 10_000 {
            let megabytes = rng.u64(28..36);
            folded += megabytes;
            runs.insert(0, run(megabytes));
            while let Some(chosen) = choose(&runs, runs.len(), Tolerance::Usual) {
                let megabytes = runs[chosen.clone()].iter().map(|it| it.stored_bytes >> 20).sum();
                merged += megabytes;
                runs.splice(chosen, [run(megabytes)]);
            }
            assert!(runs.len() <= 16, "{} runs at {folded} MB", runs.len());
        }
        assert!(folded + merged < 5 * folded, "{merged} MB were merged");
    }

    #[test]
    fn a_little_garbage_in_a_large_space_waits_for_vacuum() {
        let updates = |due_garbage| RunFacts { due_garbage, has_due_garbage: true, ..run(1) };
        assert_eq!(choose(&[updates(10), run(100)], 2, Tolerance::Usual), None);
        assert_eq!(choose(&[updates(10), run(100)], 2, Tolerance::None), Some(0..2));
        assert_eq!(choose(&[updates(1000), run(3)], 2, Tolerance::Usual), Some(0..2));
    }

    #[test]
    fn new_runs_are_merged_while_a_long_merge_holds_the_older_ones() {
        let runs = [run(1), run(1), run(1), run(1), run(1), run(1), run(100)];
        assert_eq!(choose(&runs, 5, Tolerance::Usual), Some(0..5));
        assert_eq!(choose(&runs, 4, Tolerance::Usual), None);
    }
}
