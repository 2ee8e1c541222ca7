//! The archive as a source of log for a node in recovery.

use wakeline_engine::Engine;
use wakeline_settings::{ArchiveMode, Settings};
use wakeline_timeline::{History, history_file_name};
use wakeline_types::{Backend, Error, Lsn, Result, SqlState, WaitEvent};
use wakeline_wal::Incoming;

use crate::fetch::{Source, not_a_descendant};
use crate::status;

const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Restores one segment and waits for its replay, so that `pg_wal/` does not fill up and
    /// nothing past a recovery target is fetched.
    WithReplay,
    /// Restores without waiting for replay. A promotion uses this, because replay may be paused or
    /// delayed.
    AtOnce,
}

/// Appends log from the archive. Nothing else may append to the log while it runs.
pub struct Restorer<'a> {
    pub engine: &'a Engine,
    pub backend: &'a Backend,
    pub pace: Pace,
    /// Whether recovery may follow a timeline that a restored copy started. A standby must not,
    /// because it would leave its cluster.
    pub follows_copies: bool,
}

/// Whether restored files are marked as archived, so that they are not archived again.
pub(crate) fn marks_restored(settings: &Settings) -> bool {
    settings.archive_mode == ArchiveMode::On
}

impl Restorer<'_> {
    /// Appends log until the archive has no more, or replay has reached the recovery target.
    pub fn run(&self) -> Result<()> {
        let engine = self.engine;
        let settings = self.engine.config().current();
        if settings.restore_command.is_empty() || !self.more_is_wanted()? {
            return Ok(());
        }
        let wal = engine.wal();
        let segments = engine.wal().segments();
        let size = segments.size();
        let source = || Source::of(engine, &settings, self.backend);
        let wanted = engine.replay().target_timeline();
        let target = source().target_history(&segments.history(), wanted, self.follows_copies)?;
        let mut incoming = Incoming::new(wal);
        // The next byte to feed. It is ahead of the log's end while a record is only partly fed.
        let mut position = wal.tip().end;
        while self.more_is_wanted()? {
            let ours = segments.timeline();
            let fork = target.end_of(ours).map_or(Lsn::MAX, |fork| fork.position);
            if position >= fork {
                self.follow(&target, &settings)?;
                continue;
            }
            let segment = size.segment_of(position);
            let Some(file) = source().segment(&target, ours, segment, size)? else { break };
            let before = wal.tip().end;
            let next = size.start_of(segment.next());
            let length = next.min(fork).bytes_since(position) as usize;
            let bytes = file.bytes()?;
            let fed = bytes[size.offset_of(position) as usize..][..length]
                .chunks(PIECE_BYTES)
                .try_for_each(|piece| {
                    self.backend.check()?;
                    let start = position;
                    position = start + piece.len() as u64;
                    incoming.accept(wal, start, piece)?;
                    // A group archives only committed log.
                    engine.positions().assume_committed(wal.tip().end);
                    Ok::<_, Error>(())
                });
            let progressed = wal.tip().end > before;
            if progressed {
                tracing::info!("restored \"{}\" from the archive", file.name);
            }
            match fed {
                Err(cause) if cause.code == SqlState::DATA_CORRUPTED => {
                    // The last file may be an unfinished segment that someone copied in by hand.
                    let is_last = fork >= next
                        && source().segment(&target, ours, segment.next(), size)?.is_none();
                    if !is_last {
                        return self.unless_at_target(damaged(&file.name, wal.tip().end));
                    }
                    if progressed {
                        tracing::warn!(
                            "the valid log in \"{}\" ends at {}",
                            file.name,
                            wal.tip().end
                        );
                    }
                    break;
                }
                fed => fed?,
            }
            if position == next && marks_restored(&settings) {
                status::mark_done(segments.directory(), &file.name)?;
            }
        }
        self.more_is_wanted().map(drop)
    }

    fn follow(&self, target: &History, settings: &Settings) -> Result<()> {
        let wal = self.engine.wal();
        let ours = self.engine.wal().segments().timeline();
        let at_fork = target.end_of(ours).is_some_and(|fork| fork.position == wal.tip().end);
        let next = target.successor(ours).filter(|_| at_fork);
        let next = next.ok_or_else(|| not_a_descendant(target.timeline(), ours))?;
        let timeline = next.timeline();
        if marks_restored(settings) && timeline == target.timeline() {
            status::mark_done(wal.segments().directory(), &history_file_name(timeline))?;
        }
        self.engine.replay().follow_timeline(next)?;
        tracing::info!("following timeline {timeline} from {}", wal.tip().end);
        Ok(())
    }

    /// Fails with `cause` unless replay reaches the recovery target. Damage after the target does
    /// not matter.
    fn unless_at_target(&self, cause: Error) -> Result<()> {
        if self.more_is_wanted()? { Err(cause) } else { Ok(()) }
    }

    fn more_is_wanted(&self) -> Result<bool> {
        let engine = self.engine;
        let end = self.engine.wal().tip().end;
        let event = WaitEvent::new("IPC", "RecoveryReplay");
        self.backend.wait_for(event, &[&engine.positions().notifiers().replay], || {
            // Read the position first. Replay notes that it is at the target before it counts the
            // target's record as replayed.
            let caught_up = self.pace == Pace::AtOnce || engine.positions().replayed() >= end;
            let at_target = engine.replay().is_at_target();
            Ok((caught_up || at_target).then_some(!at_target))
        })
    }
}

fn damaged(file: &str, position: Lsn) -> Error {
    Error::corrupt(format!("archived file \"{file}\" does not continue the log at {position}"))
        .detail("It is damaged, or belongs to another cluster, and the archive has later log.")
        .hint("Replace the file, or set a recovery target before that position.")
}
