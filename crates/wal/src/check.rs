//! Verifies the log offline. Unlike recovery, the check changes no file and continues past damage.

use std::path::Path;
use std::sync::Arc;

use wakeline_timeline::{History, SegmentSize};
use wakeline_types::disk::{self, Disk};
use wakeline_types::{Error, Inspection, IoContext, Lsn, Result, SystemId};

use crate::recovery::{find_header, whole_record};
use crate::{Changes, DIRECTORY, Header, Reader, Record, Segments};

/// A disk that ignores renames and removals, so that opening the log for a check does not clean up
/// its directory.
struct Untouched;

impl Disk for Untouched {
    fn rename(&self, _from: &Path, _to: &Path) -> Result<()> {
        Ok(())
    }

    fn remove(&self, _path: &Path) -> Result<()> {
        Ok(())
    }
}

/// A callback that receives each record and its body. If it returns an error, the record is
/// reported as damaged.
type Visit<'a> = dyn FnMut(&Header, &Record, &[u8]) -> Result<()> + 'a;

/// Where a walk through the log ends.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    At(Lsn),
    /// At the end of the log. An unreadable record before `known` is always damage. At or after
    /// `known`, it is damage only if a later header shows that it had been flushed. If `again` is
    /// set, an upstream can send that part again, so it is not reported as damage.
    End {
        known: Lsn,
        again: bool,
    },
}

pub struct LogCheck {
    pub segments: Arc<Segments>,
    /// The number of records verified so far.
    pub records: u64,
    reader: Reader,
    /// The start of each segment that has a file of the right length.
    complete_segments: Vec<Lsn>,
    /// The start of each segment whose file was reported as damaged, usually for its length.
    damaged_segments: Vec<Lsn>,
}

impl LogCheck {
    /// Checks the history files and the lengths of the segments. Returns `None` if the directory or
    /// the newest history file is unreadable, because it is then unknown which files hold the log.
    pub fn open(
        data_directory: &Path,
        system: SystemId,
        size: SegmentSize,
        inspection: &mut dyn Inspection,
    ) -> Result<Option<LogCheck>> {
        let directory = data_directory.join(DIRECTORY);
        let Some(names) = inspection.attempt(disk::list_directory(&directory))? else {
            return Ok(None);
        };
        let mut newest_is_sound = true;
        for name in &names {
            let Some(timeline) = History::timeline_of_file(name) else { continue };
            let path = directory.join(name);
            let text = std::fs::read_to_string(&path).on("read file", &path);
            let history = text.and_then(|text| History::parse(timeline, &text));
            newest_is_sound = inspection.attempt(history)?.is_some();
        }
        if !newest_is_sound {
            return Ok(None);
        }
        let segments = Segments::open(Arc::new(Untouched), data_directory, system, size)?;
        let mut complete_segments = Vec::new();
        let mut damaged_segments = Vec::new();
        for segment in segments.present()? {
            let start = size.start_of(segment);
            match inspection.attempt(segments.map(segment))? {
                Some(_) => complete_segments.push(start),
                None => damaged_segments.push(start),
            }
        }
        let reader = Reader::new(segments.clone());
        Ok(Some(LogCheck { segments, records: 0, reader, complete_segments, damaged_segments }))
    }

    /// Finds the first record that starts at or after `position`, which may be inside a record.
    pub fn first_record_from(&mut self, position: Lsn) -> Option<Lsn> {
        self.search(position, |_| true)
    }

    /// Whether there is a file for the segment that holds `position`.
    pub fn has_file_for(&self, position: Lsn) -> bool {
        let start = self.segments.size().round_down(position);
        self.complete_segments.binary_search(&start).is_ok()
            || self.damaged_segments.contains(&start)
    }

    /// Verifies the records from `start` on, and passes each to `visit`. Returns the position at
    /// which the walk ended.
    pub fn walk(
        &mut self,
        start: Lsn,
        stop: Stop,
        inspection: &mut dyn Inspection,
        visit: &mut Visit<'_>,
    ) -> Lsn {
        let (known, limit) = match stop {
            Stop::At(end) => (end, end),
            Stop::End { known, .. } => (known, Lsn::MAX),
        };
        let last_file = self
            .complete_segments
            .last()
            .map_or(start, |last| *last + self.segments.size().bytes());
        let total = limit.min(last_file).bytes_since(start);
        let mut position = start;
        let mut previous = None;
        while position < limit {
            inspection.progress("log", position.bytes_since(start), total);
            let chained = |header: &Header| previous.is_none_or(|last| header.follows(last));
            let header = whole_record(&mut self.reader, position).ok().flatten().filter(chained);
            if let Some(header) = header {
                if let Err(cause) = self.understand(&header, visit) {
                    inspection.damage(self.damage_at(position).detail(format!("{cause}.")));
                }
                position = header.end();
                previous = Some(header.checksum);
                self.records += 1;
                continue;
            }
            let next =
                self.search(position + 1, |next| position < known || next.flushed > position);
            if position >= known && next.is_none() {
                break;
            }
            if position >= known && matches!(stop, Stop::End { again: true, .. }) {
                let lost = self.damage_at(position);
                inspection.remark(format!("{}; a standby fetches the rest again", lost.message));
                break;
            }
            self.name_gap(position, next.unwrap_or(known).min(limit), inspection);
            let Some(next) = next else { break };
            position = next;
            previous = None;
        }
        position
    }

    fn understand(&mut self, header: &Header, visit: &mut Visit<'_>) -> Result<()> {
        let (record, body) = self.reader.record(header)?;
        if matches!(record, Record::Commit(_) | Record::Chunk(_) | Record::Message { .. }) {
            Changes::new(header.payload_start(), body).try_for_each(|change| change.map(drop))?;
        }
        visit(header, &record, body)
    }

    fn search(&mut self, from: Lsn, wanted: impl Fn(&Header) -> bool) -> Option<Lsn> {
        let first = self.segments.size().round_down(from);
        self.complete_segments.iter().filter(|start| **start >= first).find_map(|start| {
            let found = find_header(&self.segments, &mut self.reader, from.max(*start), &wanted);
            Some(found.ok()??.start)
        })
    }

    /// Reports why the log cannot be read between `start` and `end`, unless [`open`](Self::open)
    /// has already reported the file.
    fn name_gap(&self, start: Lsn, end: Lsn, inspection: &mut dyn Inspection) {
        let size = self.segments.size();
        let spanned = size.round_down(start).0..end.0;
        let files = || spanned.clone().step_by(size.bytes() as usize).map(Lsn);
        let mut missing = files().filter(|file| !self.has_file_for(*file));
        let extent = format!("Nothing can be read from {start} to {end}.");
        if let Some(first) = missing.next() {
            let name = self.segments.file_name(first);
            let others = match missing.count() {
                0 => String::new(),
                count => format!(", as are {count} after it"),
            };
            let message = format!("log file \"{DIRECTORY}/{name}\" is missing{others}");
            inspection.damage(Error::corrupt(message).detail(extent));
        } else if !files().any(|file| self.damaged_segments.contains(&file)) {
            inspection.damage(self.damage_at(start).detail(extent));
        }
    }

    fn damage_at(&self, position: Lsn) -> Error {
        let name = self.segments.file_name(position);
        let offset = self.segments.size().offset_of(position);
        Error::corrupt(format!(
            "log file \"{DIRECTORY}/{name}\" is damaged in the record at {position} (byte {offset})"
        ))
    }
}
