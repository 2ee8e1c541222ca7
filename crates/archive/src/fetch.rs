//! Chooses which files to restore, and fetches them from the archive.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use wakeline_engine::Engine;
use wakeline_settings::{Settings, TargetTimeline};
use wakeline_timeline::{History, SegmentName, SegmentNo, SegmentSize, history_file_name};
use wakeline_types::{Backend, Error, IoContext, Result, SqlState, TimelineId, disk, random_u64};
use wakeline_wal::{DIRECTORY, PARTIAL_SUFFIX, STAGING_PREFIX};

use crate::command::ShellCommand;

/// A higher exit status from the shell means that the command could not be run, or was killed.
const HIGHEST_ORDINARY_STATUS: i32 = 125;

/// The longest gap in timeline numbers that is searched past. A forced promotion skips the numbers
/// that were promised to lost candidates. Lost elections can skip any number of them, so a group
/// bridges longer gaps with history files that hold only [`skipped_history`].
pub(crate) const SKIPPED_TIMELINES_MAX: u32 = 3;

pub(crate) fn skipped_history(timeline: TimelineId) -> String {
    format!("# No primary had timeline {timeline}.\n")
}

/// The archive, read through `restore_command`. Without that setting it appears empty.
pub(crate) struct Source<'a> {
    pub directory: &'a Path,
    pub command: &'a str,
    /// The file name that replaces `%r` in the command.
    pub oldest_needed: String,
    pub backend: &'a Backend,
}

/// A local copy of an archived file. Dropping this deletes the copy.
pub(crate) struct Fetched {
    pub name: String,
    pub path: PathBuf,
}

impl Fetched {
    pub fn bytes(&self) -> Result<impl std::ops::Deref<Target = [u8]> + use<>> {
        map(&self.path)
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

fn map(path: &Path) -> Result<impl std::ops::Deref<Target = [u8]> + use<>> {
    disk::map_file(&File::open(path).on("open file", path)?, path)
}

/// The name of the oldest segment that a restart would need.
pub(crate) fn oldest_needed(engine: &Engine) -> String {
    engine.wal().segments().file_name(engine.positions().redo().back(1))
}

/// The highest timeline number in use: this node's, the `known` one, or a later one in the archive.
pub fn newest_archived_timeline(
    engine: &Engine,
    backend: &Backend,
    known: TimelineId,
) -> Result<TimelineId> {
    let settings = engine.config().current();
    let known = engine.wal().segments().timeline().max(known);
    let later = Source::of(engine, &settings, backend).later_histories(known)?;
    Ok(later.last().map_or(known, |(timeline, _)| *timeline))
}

impl<'a> Source<'a> {
    pub fn of(engine: &'a Engine, settings: &'a Settings, backend: &'a Backend) -> Source<'a> {
        let directory = engine.directory();
        let command = &settings.restore_command;
        Source { directory, command, oldest_needed: oldest_needed(engine), backend }
    }

    fn fetch(&self, name: &str) -> Result<Option<Fetched>> {
        if self.command.is_empty() {
            return Ok(None);
        }
        // The name is unique, because a command left behind by a killed server may still be writing
        // its own file.
        let path = format!("{DIRECTORY}/{STAGING_PREFIX}restore.{:016x}", random_u64());
        let fetched = Fetched { name: name.to_owned(), path: self.directory.join(&path) };
        let values = [('p', path.as_str()), ('f', name), ('r', &self.oldest_needed)];
        let command = ShellCommand::new("restore_command", self.command, &values);
        let status = command.run(self.directory, self.backend, "RestoreCommand")?;
        match status.code() {
            Some(0) if fetched.path.is_file() => Ok(Some(fetched)),
            Some(0..=HIGHEST_ORDINARY_STATUS) => Ok(None),
            // Treating this failure as a missing file would end recovery too early.
            _ => Err(command.failure(status).hint("Check that the server's user can run it.")),
        }
    }

    /// Whether the archive has this file of `pg_wal/` already.
    pub fn holds_copy_of(&self, name: &str) -> Result<bool> {
        let Some(fetched) = self.fetch(name)? else { return Ok(false) };
        let theirs = fetched.bytes()?;
        let ours = map(&self.directory.join(DIRECTORY).join(name))?;
        // Nodes' `.partial` files share a name but may differ at the end, so compare only their
        // lengths.
        Ok(if name.ends_with(PARTIAL_SUFFIX) {
            theirs.len() == ours.len()
        } else {
            *theirs == *ours
        })
    }

    fn history_text(&self, timeline: TimelineId) -> Result<Option<String>> {
        let read = |file: Fetched| Ok(String::from_utf8_lossy(&file.bytes()?).into_owned());
        self.fetch(&history_file_name(timeline))?.map(read).transpose()
    }

    /// Fetches the history files after `timeline`. The archive cannot be listed, so this probes
    /// until several numbers in a row are missing.
    fn later_histories(&self, timeline: TimelineId) -> Result<Vec<(TimelineId, String)>> {
        let mut found: Vec<(TimelineId, String)> = Vec::new();
        let mut last_found = timeline;
        for next in (timeline.0..u32::MAX).map(|before| TimelineId(before + 1)) {
            if next.0 - last_found.0 > SKIPPED_TIMELINES_MAX + 1 {
                break;
            }
            let Some(text) = self.history_text(next)? else { continue };
            last_found = next;
            if text == skipped_history(next) {
                continue;
            }
            // A command that returns the same file for every name would otherwise be probed
            // forever.
            if found.last().is_some_and(|(_, last)| *last == text) {
                let message = format!("restore_command gave the wrong history for timeline {next}");
                return Err(
                    Error::corrupt(message).hint("It must fail for a file that is missing.")
                );
            }
            found.push((next, text));
        }
        Ok(found)
    }

    /// The timeline history that recovery should follow. It must continue `ours`.
    pub fn target_history(
        &self,
        ours: &History,
        wanted: TargetTimeline,
        follows_copies: bool,
    ) -> Result<History> {
        let is_of_copy = |(timeline, text): &(TimelineId, String)| {
            History::parse(*timeline, text).is_ok_and(|history| history.is_copy_of(ours))
        };
        let found = match wanted {
            TargetTimeline::Latest => (self.later_histories(ours.timeline())?.into_iter())
                .rfind(|later| follows_copies || !is_of_copy(later)),
            TargetTimeline::Numbered(timeline) if timeline != ours.timeline() => {
                let missing = || match timeline < ours.timeline() {
                    true => not_a_descendant(timeline, ours.timeline()),
                    false => Error::new(
                        SqlState::INVALID_PARAMETER_VALUE,
                        format!("the archive has no history file for timeline {timeline}"),
                    )
                    .hint("Check recovery_target_timeline and restore_command."),
                };
                Some((timeline, self.history_text(timeline)?.ok_or_else(missing)?))
            }
            _ => None,
        };
        let Some((timeline, text)) = found else { return Ok(ours.clone()) };
        let target = History::parse(timeline, &text)?;
        if target.ancestor(ours.timeline()).as_ref() != Some(ours) {
            return Err(not_a_descendant(timeline, ours.timeline()));
        }
        Ok(target)
    }

    /// Fetches a file that holds what timeline `ours` wrote in `segment`. It tries the newest
    /// timeline that begins in or before the segment first, because only that file also has the log
    /// after the fork.
    pub fn segment(
        &self,
        target: &History,
        ours: TimelineId,
        segment: SegmentNo,
        size: SegmentSize,
    ) -> Result<Option<Fetched>> {
        let newest = target.file_of(segment, size).timeline;
        let parents = target.forks().iter().rev().map(|fork| fork.parent);
        for timeline in
            [newest].into_iter().chain(parents.filter(|each| (ours..newest).contains(each)))
        {
            let name = size.file_name(SegmentName { timeline, segment });
            let Some(file) = self.fetch(&name)? else { continue };
            let length = file.path.metadata().on("measure", &file.path)?.len();
            if length != size.bytes() {
                let message = format!(
                    "archived file \"{name}\" has {length} bytes instead of {}",
                    size.bytes()
                );
                return Err(Error::corrupt(message).hint(
                    "archive_command should copy under a temporary name, and then rename the copy.",
                ));
            }
            return Ok(Some(file));
        }
        Ok(None)
    }
}

pub(crate) fn not_a_descendant(target: TimelineId, ours: TimelineId) -> Error {
    let message = format!("timeline {target} does not continue this node's log on timeline {ours}");
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .hint("Set recovery_target_timeline to 'current', or restore an earlier base backup.")
}
