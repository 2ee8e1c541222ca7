//! Fetches the log that a base backup without log needs before the engine can open it.

use std::path::Path;
use std::sync::Arc;

use wakeline_engine::NeededLog;
use wakeline_settings::Settings;
use wakeline_timeline::SegmentNo;
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{Error, IoContext, Result, SqlState};
use wakeline_wal::{STAGING_PREFIX, Segments};

use crate::fetch::{Source, not_a_descendant};
use crate::{status, unlisted_backend};

/// Fetches into `pg_wal/` any missing log that is needed to make the store consistent. Later log is
/// left out, because the target timeline may diverge from it.
pub fn fetch_needed_log(directory: &Path, settings: &Settings) -> Result<()> {
    let needed = NeededLog::of(directory)?;
    let size = needed.size;
    let segments = Segments::open(Arc::new(OsDisk), directory, needed.system, size)?;
    let name_of = |segment| segments.file_name(size.start_of(segment));
    let is_missing = |segment: &SegmentNo| !segments.directory().join(name_of(*segment)).exists();
    let first = size.segment_of(needed.from);
    let last = size.segment_of(needed.to.back(1));
    let required: Vec<_> = (first.0..=last.0).map(SegmentNo).filter(is_missing).collect();
    if required.is_empty() {
        return Ok(());
    }

    let backend = unlisted_backend("startup");
    let command = &settings.restore_command;
    let oldest_needed = name_of(first);
    let source = Source { directory, command, oldest_needed, backend: &backend };
    let ours = segments.history();
    let target = source.target_history(&ours, settings.target_timeline(), true)?;
    if target.end_of(ours.timeline()).is_some_and(|fork| fork.position < needed.to) {
        return Err(not_a_descendant(target.timeline(), ours.timeline()));
    }
    let install = |segment: SegmentNo| {
        let timeline = ours.file_of(segment, size).timeline;
        let Some(file) = source.segment(&target, timeline, segment, size)? else {
            return Ok(false);
        };
        let length = needed.to.bytes_since(size.start_of(segment)).min(size.bytes());
        let copy = OsDisk.create(&segments.directory().join(format!("{STAGING_PREFIX}first")))?;
        OsDisk.write(&copy, 0, &file.bytes()?[..length as usize])?;
        copy.file.set_len(size.bytes()).on("extend file", &copy.path)?;
        OsDisk.sync(&copy)?;
        OsDisk.rename(&copy.path, &segments.directory().join(name_of(segment)))?;
        if crate::restorer::marks_restored(settings) && length == size.bytes() {
            status::mark_done(segments.directory(), &file.name)?;
        }
        Ok::<_, Error>(true)
    };
    // Fetch as much of the failover slots' log as the archive has. Do this first: once the required
    // log is present, a restart after a crash would skip this step.
    for segment in (size.segment_of(needed.slots_from).0..first.0).rev().map(SegmentNo) {
        if is_missing(&segment) && !install(segment)? {
            break;
        }
    }
    for segment in required {
        if !install(segment)? {
            let message =
                format!("the archive lacks \"{}\", which this base backup needs", name_of(segment));
            return Err(Error::new(SqlState::UNDEFINED_FILE, message)
                .hint("Check restore_command, or copy that file into pg_wal."));
        }
    }
    OsDisk.sync_directory(segments.directory())
}
