//! `BASE_BACKUP`: its options, and the answer that `pg_basebackup` expects.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use wakeline_backup::{Backup, BackupOptions, ChecksumKind, Compression, Compressor};
use wakeline_engine::{Connection, Engine};
use wakeline_sql::Format;
use wakeline_sql::Output;
use wakeline_types::{Error, Lsn, Result, Severity, SqlState, TimelineId};
use wakeline_value::Type;
use wakeline_walsender::Sender;

use super::lexer::syntax_error;
use super::options::{OptionList, Options, boolean};
use crate::results::Results;

/// The type bytes of the CopyData messages.
const NEW_ARCHIVE: u8 = b'n';
const MANIFEST: u8 = b'm';
const CONTENT: u8 = b'd';
const PROGRESS: u8 = b'p';

const RATES_KB: RangeInclusive<u32> = 32..=1 << 20;
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);

/// Sends a base backup. Returns it, because it retains its log until it is dropped.
pub(super) fn send(
    connection: &Connection,
    sender: &Sender,
    options: OptionList,
    results: &mut Results<'_>,
) -> Result<Backup> {
    let Request { mut options, compression, wants_size, wait } = Request::read(options)?;
    // The rate limits the bytes that are sent, so it is applied after compression.
    let mut compressor =
        Compressor::new(compression, options.max_rate_kb.take(), connection.backend())?;
    let mut backup = Backup::start(connection.engine(), connection.backend(), options)?;
    send_position(backup.start_position(), backup.timeline_at(backup.start_position()), results)?;
    let kilobytes = wants_size.then(|| backup.estimated_bytes().div_ceil(1024).to_string());
    // One row for each tablespace. Nulls stand for the data directory, which is the only one.
    results.single_row(&[
        ("spcoid", Type::Oid, None),
        ("spclocation", Type::Text, None),
        ("size", Type::Int8, kilobytes),
    ])?;
    results.complete("SELECT")?;

    results.port.outbox.copy_out_response(Format::Text, 0);
    // The archive's name, and the empty path of its tablespace.
    results.port.outbox.copy_data(NEW_ARCHIVE, &[compression.archive_name().as_bytes(), b"\0\0"]);
    // Progress counts the bytes before compression, as the estimate of the size does.
    let mut archived_bytes = 0u64;
    let mut send_piece = |piece: &[u8], archived_bytes: u64| {
        results.port.outbox.copy_data(CONTENT, &[piece]);
        results.port.outbox.copy_data(PROGRESS, &[&archived_bytes.to_be_bytes()]);
        let taken = results.port.send_within(results.backend, sender.timeout(connection))?;
        taken.then_some(()).ok_or_else(Sender::backup_timed_out)
    };
    let end = backup.write_archive(&mut |bytes| {
        archived_bytes += bytes.len() as u64;
        compressor.write(bytes, &mut |piece| send_piece(piece, archived_bytes))
    })?;
    compressor.finish(&mut |piece| send_piece(piece, archived_bytes))?;
    if wait {
        wait_for_archive(connection.engine(), end, results)?;
    }
    if let Some(manifest) = backup.manifest() {
        results.port.outbox.copy_data(MANIFEST, &[]);
        results.port.outbox.copy_data(CONTENT, &[manifest.as_bytes()]);
    }
    results.port.outbox.copy_done();
    send_position(end, backup.timeline_at(end), results)?;
    Ok(backup)
}

/// Waits until the backup's last segment is archived. A backup without its own log cannot be
/// restored before then.
fn wait_for_archive(engine: &Engine, end: Lsn, results: &mut Results<'_>) -> Result<()> {
    if !engine.archiving().is_active() {
        return Ok(());
    }
    engine.log().switch_segment_holding(end)?;
    while !engine.archiving().wait_for(results.backend, end, Instant::now() + REMINDER_INTERVAL)? {
        let file = engine.wal().segments().file_name(end.back(1));
        let reminder =
            Error::new(SqlState::WARNING, format!("waiting for \"{file}\" to be archived")).hint(
                "If archive_command is failing, pg_stat_archiver and the server's log say so.",
            );
        // Sending it also shows whether the client is still there.
        results.port.outbox.report(&reminder.severity(Severity::Warning));
        results.port.send(results.backend)?;
    }
    Ok(())
}

fn send_position(position: Lsn, timeline: TimelineId, results: &mut Results<'_>) -> Result<()> {
    results.single_row(&[
        ("recptr", Type::Text, Some(position.to_string())),
        ("tli", Type::Int8, Some(timeline.to_string())),
    ])?;
    results.complete("SELECT")
}

#[derive(Debug)]
struct Request {
    options: BackupOptions,
    compression: Compression,
    wants_size: bool,
    wait: bool,
}

impl Request {
    fn read(list: OptionList) -> Result<Request> {
        let mut given = Options::new(list)?;
        refuse_other_forms(&mut given)?;
        // These options are accepted and ignored, since there are no tablespaces and no page
        // checksums to verify.
        for name in ["tablespace_map", "verify_checksums"] {
            given.flag(name)?;
        }
        // A checkpoint is never spread out, so both kinds are fast.
        if let Some(kind) = given.text("checkpoint")?
            && !["fast", "spread"].iter().any(|known| kind.eq_ignore_ascii_case(known))
        {
            return Err(syntax_error(format!("unrecognized checkpoint type: \"{kind}\""))
                .hint("Use 'fast' or 'spread'."));
        }
        let options = BackupOptions {
            label: given.text("label")?.unwrap_or_else(|| "base backup".to_owned()),
            include_log: given.flag("wal")?,
            manifest: manifest(&mut given)?,
            max_rate_kb: given.text("max_rate")?.as_deref().map(rate).transpose()?,
        };
        let compression = compression(&mut given)?;
        let wants_size = given.flag("progress")?;
        let wait = given.optional_flag("wait")?.unwrap_or(true);
        given.finish("base backup")?;
        Ok(Request { options, compression, wants_size, wait })
    }
}

/// Refuses anything but a full backup that is sent to the client.
fn refuse_other_forms(given: &mut Options) -> Result<()> {
    if given.flag("incremental")? {
        return Err(Error::unsupported("an incremental backup").hint("Take a full backup."));
    }
    if let Some(target) = given.text("target")?.filter(|target| target != "client") {
        return Err(Error::unsupported(format!("backup target \"{target}\""))
            .hint("Let the client receive the backup."));
    }
    Ok(())
}

fn compression(given: &mut Options) -> Result<Compression> {
    match (given.text("compression")?, given.text("compression_detail")?) {
        (Some(name), detail) => Compression::parse(&name, detail.as_deref()),
        (None, None) => Ok(Compression::default()),
        (None, Some(_)) => Err(syntax_error(
            "compression detail cannot be specified unless compression is enabled",
        )),
    }
}

fn manifest(given: &mut Options) -> Result<Option<ChecksumKind>> {
    let wanted = match given.text("manifest")?.as_deref() {
        None => false,
        Some("force-encode") => {
            return Err(Error::unsupported("MANIFEST 'force-encode'").hint("Use MANIFEST 'yes'."));
        }
        Some(text) => boolean(text)
            .ok_or_else(|| syntax_error(format!("unrecognized manifest option: \"{text}\"")))?,
    };
    match given.text("manifest_checksums")? {
        None => Ok(wanted.then(ChecksumKind::default)),
        Some(_) if !wanted => Err(syntax_error("manifest checksums require a backup manifest")),
        Some(name) => ChecksumKind::from_name(&name).map(Some).ok_or_else(|| {
            syntax_error(format!("unrecognized checksum algorithm: \"{name}\""))
                .hint("Use NONE, CRC32C, SHA224, SHA256, SHA384 or SHA512.")
        }),
    }
}

fn rate(text: &str) -> Result<u32> {
    if !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(syntax_error("max_rate requires a numeric value"));
    }
    text.parse().ok().filter(|rate| RATES_KB.contains(rate)).ok_or_else(|| {
        let (least, most) = RATES_KB.into_inner();
        let message = format!(
            "{text} is outside the valid range for parameter \"MAX_RATE\" ({least} .. {most})"
        );
        Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
    })
}

#[cfg(test)]
mod tests {
    use super::super::grammar::{Command, parse};
    use super::*;

    fn read(options: &str) -> Result<Request> {
        let (_, Command::BaseBackup(list)) = parse(&format!("BASE_BACKUP ({options})"))? else {
            panic!("another command");
        };
        Request::read(list)
    }

    #[test]
    fn the_options_of_pg_basebackup_are_understood() {
        let request = read(
            "LABEL 'x', PROGRESS, WAL, CHECKPOINT 'fast', WAIT 0, MAX_RATE 64, TABLESPACE_MAP, \
             VERIFY_CHECKSUMS 0, MANIFEST 'yes', MANIFEST_CHECKSUMS 'sha256', TARGET 'client'",
        );
        let manifest = Some(ChecksumKind::Sha256);
        let max_rate_kb = Some(64);
        let wanted = BackupOptions { label: "x".into(), include_log: true, manifest, max_rate_kb };
        assert_eq!(request.unwrap().options, wanted);
    }

    #[test]
    fn what_cannot_be_done_differs_from_a_mistake() {
        for (options, code) in [
            ("INCREMENTAL", "0A000"),
            ("TARGET 'server', TARGET_DETAIL '/x'", "0A000"),
            ("COMPRESSION_DETAIL '1'", "42601"),
            ("WAL, WAL", "42601"),
            ("WAL 'perhaps'", "42601"),
            ("LABEL", "42601"),
            ("COLOUR 'red'", "42601"),
            ("MAX_RATE 1", "22003"),
        ] {
            assert_eq!(read(options).unwrap_err().code.as_str(), code, "{options}");
        }
    }
}
