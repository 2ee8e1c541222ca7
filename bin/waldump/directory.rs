//! Reads the log of a data directory on which no server runs, and changes nothing there.

use std::fs::{File, TryLockError};
use std::path::Path;

use wakeline_engine::{control, inspect};
use wakeline_types::{Error, Inspection, IoContext, Lsn, Result, SqlState};
use wakeline_wal::{Reader, Stop};

use super::Dump;
use crate::failure::{Failure, Outcome, describe, note};

pub fn read(directory: &Path, dump: &mut Dump) -> Outcome {
    let _lock = lock(directory)?;
    let mut findings = Findings::default();
    let mut log = inspect::open_log(directory, &mut findings)?.ok_or(Failure::Damaged)?;
    match inspect::stored_definitions(directory) {
        Ok(objects) => objects.iter().for_each(|object| dump.names.learn(object)),
        Err(error) => note(format_args!("Some names will be missing: {}.", error.message)),
    }
    let oldest = log.segments.oldest();
    let size = log.segments.size();
    let mut files_end = oldest;
    while log.has_file_for(files_end) {
        files_end = files_end + size.bytes();
    }
    let start = dump.start_within(oldest, Lsn::MAX, oldest)?;
    // The oldest file usually begins in the middle of a record, and so may a user's position.
    let Some(mut position) = log.first_record_from(start) else {
        note(format_args!("No record begins at or after {start}."));
        return findings.outcome();
    };
    let again = directory.join("standby.signal").exists();
    let mut reader = Reader::new(log.segments.clone());
    let mut previous = None;
    while let Ok(header) = reader.header(position)
        && previous.is_none_or(|checksum| header.follows(checksum))
        && let Ok((record, body)) = reader.record(&header)
    {
        if dump.take(&header, &record, body)?.is_break() {
            return findings.outcome();
        }
        position = header.end();
        previous = Some(header.tip().checksum);
        let total_bytes = files_end.min(dump.end).bytes_since(start);
        dump.progress.show("log", position.bytes_since(start), total_bytes);
    }
    dump.flush()?;
    dump.progress.clear();
    if position < dump.end {
        // Look further, to tell the true end of the log from damage that has more log after it.
        let stop = Stop::End { known: position, again };
        log.walk(position, stop, &mut findings, &mut |_, _, _| Ok(()));
    }
    findings.outcome()
}

/// Locks the directory, because a server that started there would recycle the files being read.
fn lock(directory: &Path) -> Result<File> {
    let lock = File::open(directory).on("open", directory)?;
    let shown = directory.display();
    let refuse = |code, message, hint| Err(Error::new(code, message).hint(hint));
    match lock.try_lock_shared() {
        Ok(()) if directory.join(control::FILE).exists() => Ok(lock),
        Ok(()) => refuse(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("\"{shown}\" is not a Wakeline data directory"),
            "Name the directory that holds pg_wal, or an unpacked base backup.",
        ),
        Err(TryLockError::WouldBlock) => refuse(
            SqlState::LOCK_FILE_EXISTS,
            format!("data directory \"{shown}\" is in use"),
            "Ask its server instead: give -p or -d in place of -D.",
        ),
        Err(TryLockError::Error(cause)) => Err(Error::io("lock directory", directory, &cause)),
    }
}

#[derive(Default)]
struct Findings {
    damaged: bool,
}

impl Findings {
    fn outcome(&self) -> Outcome {
        if self.damaged { Err(Failure::Damaged) } else { Ok(()) }
    }
}

impl Inspection for Findings {
    fn damage(&mut self, damage: Error) {
        self.damaged = true;
        note(describe(&damage, None));
    }

    fn remark(&mut self, remark: String) {
        note(remark);
    }

    fn progress(&mut self, _part: &'static str, _done_bytes: u64, _total_bytes: u64) {}
}
