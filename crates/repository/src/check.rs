//! Verifies an archive: every object that a restore or a slot could read.

use std::ops::Range;

use wakeline_settings::ArchiveUrl;
use wakeline_types::{Error, Inspection, Lsn, Result, SqlState};
use wakeline_wal::Scanner;

use crate::layout::BackupDescription;
use crate::log_stream::{LogStream, open_existing};
use crate::restore::{BackupReader, show};

/// Changes nothing. An error means that the check could not be made; damage is only told.
pub fn check(url: &ArchiveUrl, inspection: &mut dyn Inspection) -> Result<()> {
    let repository = open_existing(url)?;
    let mut backups = repository.backups(|damage| inspection.damage(damage))?;
    let Some(mut log) = inspection.attempt(LogStream::open(repository.clone()))? else {
        return Ok(());
    };
    backups.retain(|backup| backup.lies_on(&log.history));
    if backups.is_empty() {
        let message = "the archive has no finished backup, so nothing can be restored from it";
        inspection.damage(Error::new(SqlState::UNDEFINED_FILE, message));
    }

    let mut sound = Vec::new();
    let first = log.start_after(Lsn::ZERO);
    let mut next = first;
    while let Some(start) = next {
        let mut end = start;
        let outcome = walk(&mut log, first.unwrap_or(start), &mut end, inspection);
        next = inspection.attempt(outcome)?.is_none().then(|| log.start_after(end)).flatten();
        if end > start {
            let timeline = log.history.timeline_at(end.back(1));
            inspection.remark(format!("log: from {start} to {end}, timeline {timeline}"));
            sound.push(start..end);
        }
    }
    for backup in backups {
        let outcome = check_backup(&log, backup, &sound, inspection);
        if inspection.attempt(outcome)?.is_some() {
            let (finished, oldest) = (show(backup.finished), show(backup.latest_commit));
            inspection
                .remark(format!("backup: finished {finished}, for any time from {oldest} on"));
        }
    }
    Ok(())
}

/// Verifies the records from `position` on, and leaves it at the end of the log or at the first damage.
fn walk(
    log: &mut LogStream,
    first: Lsn,
    position: &mut Lsn,
    inspection: &mut dyn Inspection,
) -> Result<()> {
    let mut scanner = Scanner::new(log.system, *position);
    while let Some(bytes) = log.read(*position)? {
        scanner.push(&bytes);
        while scanner.next_record()?.is_some() {}
        *position = *position + bytes.len() as u64;
        inspection.progress(
            "log",
            position.bytes_since(first),
            log.listed_end().bytes_since(first),
        );
    }
    Ok(())
}

fn check_backup(
    log: &LogStream,
    backup: BackupDescription,
    sound: &[Range<Lsn>],
    inspection: &mut dyn Inspection,
) -> Result<()> {
    let mut progress = |part, done, total| inspection.progress(part, done, total);
    let mut reader = BackupReader::new(&log.repository, backup, &mut progress);
    let mut bytes = 0;
    while let Some(part) = reader.next_part()? {
        bytes += part.len() as u64;
    }
    let name = backup.id.description_name();
    if bytes != backup.bytes {
        return Err(log.repository.damaged(&name, "its parts are not of the size that it says"));
    }
    let start = log.segment_size.round_down(backup.start);
    if !sound.iter().any(|span| span.start <= start && backup.end <= span.end) {
        let message = format!("\"{name}\" lacks its log, from {start} to {}", backup.end);
        return Err(Error::new(SqlState::UNDEFINED_FILE, message));
    }
    Ok(())
}
