//! Adds versions to the base, as one new run for each space.

use wakeline_types::{CommitNo, Lsn, Result};

use super::Base;
use super::extent::Run;
use super::manifest::Retirement;
use super::output::{Output, RunWriter};
use crate::version::Entry;
use crate::{Scope, Space};

/// One fold in progress. Only one may exist at a time. Nothing changes until it is finished.
pub(crate) struct Fold<'a, H> {
    base: &'a Base,
    horizon_of: H,
    output: Output<'a>,
    current: Option<(Space, RunWriter)>,
    runs: Vec<(Space, Run)>,
    retirements: Vec<Retirement>,
}

impl<'a, H: Fn(Scope) -> CommitNo> Fold<'a, H> {
    pub fn new(base: &'a Base, horizon_of: H) -> Fold<'a, H> {
        let output = Output::new(&base.files);
        Fold { base, horizon_of, output, current: None, runs: Vec::new(), retirements: Vec::new() }
    }

    /// Adds a version. They must come in key order, and the newest of a key first.
    #[inline]
    pub fn push(&mut self, entry: Entry<'_>) -> Result<()> {
        if let Some(space) = Space::retired_by(entry.key) {
            self.retirements.push(Retirement { space, commit: CommitNo(entry.stamp) });
            return Ok(());
        }
        let space = Space::of(entry.key);
        if self.current.as_ref().is_some_and(|(current, _)| *current != space) {
            self.finish_run()?;
        }
        let (_, writer) = self.current.get_or_insert_with(|| {
            let horizon = (self.horizon_of)(space.scope());
            (space, RunWriter::new(horizon, self.base.manifest().runs(space)))
        });
        writer.push(entry, &mut self.output)
    }

    fn finish_run(&mut self) -> Result<()> {
        if let Some((space, mut writer)) = self.current.take() {
            self.runs.extend(writer.finish(&mut self.output)?.map(|run| (space, run)));
        }
        Ok(())
    }

    /// Stores the new runs together with `checkpoint`, in one durable step.
    pub fn finish(mut self, high_water: Lsn, checkpoint: &[u8]) -> Result<()> {
        self.finish_run()?;
        self.output.finish()?;
        self.base.change(high_water, |manifest| {
            manifest.checkpoint = checkpoint.into();
            manifest.retirements.extend(self.retirements);
            for (space, run) in self.runs {
                manifest.splice(space, 0..0, Some(run));
            }
        })
    }
}
