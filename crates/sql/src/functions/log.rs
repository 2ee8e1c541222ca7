//! The functions for WAL positions and files, and for recovery control.

use std::sync::mpsc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use wakeline_engine::PauseState;
use wakeline_types::{
    Error, IoContext, Lsn, Result, Severity, SqlState, Timestamp, WaitEvent, disk,
};
use wakeline_value::Value;
use wakeline_wal::Wal;

use super::{Section, Set, SetSection, ok, record};
use crate::context::Context;

#[rustfmt::skip]
pub(super) const LOG: Section = &[
    // WAL is written and flushed in one step, so these two positions are the same.
    ("pg_current_wal_lsn() -> pg_lsn, volatile; pg_current_wal_flush_lsn() -> pg_lsn, volatile",
     |context, _| ok(primary_log(context)?.flushed())),
    // `pg_log_standby_snapshot` writes nothing, because a slot on a standby does not need a record
    // of running transactions.
    ("pg_current_wal_insert_lsn() -> pg_lsn, volatile; pg_log_standby_snapshot() -> pg_lsn, volatile",
     |context, _| ok(primary_log(context)?.tip().end)),
    ("pg_switch_wal() -> pg_lsn, volatile", |context, _| ok(context.engine.log().switch_segment()?)),
    ("pg_create_restore_point(name text) -> pg_lsn, volatile", |context, v| {
        let end = context.engine.log().create_restore_point(v[0].as_text()?)?;
        context.transaction()?.rely_on_log();
        ok(end)
    }),
    ("pg_logical_emit_message(transactional bool, prefix text, message text,
        flush bool = false) -> pg_lsn, volatile;
      pg_logical_emit_message(transactional bool, prefix text, message bytea,
        flush bool = false) -> pg_lsn, volatile", emit_message),
    ("pg_walfile_name(lsn pg_lsn) -> text", |context, v| ok(locate(context, v[0].as_lsn()?)?.0)),
    ("pg_walfile_name_offset(lsn pg_lsn) -> (file_name text, file_offset int4)", |context, v| {
        let (name, offset) = locate(context, v[0].as_lsn()?)?;
        Ok(record([name.into(), (offset as i64).into()]))
    }),

    ("pg_is_in_recovery() -> bool, volatile", |context, _| ok(context.engine.in_recovery())),
    ("pg_last_wal_receive_lsn() -> pg_lsn, volatile",
     |context, _| ok(context.engine.replay().recovered().map(|so_far| so_far.received))),
    ("pg_last_wal_replay_lsn() -> pg_lsn, volatile",
     |context, _| ok(context.engine.replay().recovered().map(|so_far| so_far.replayed))),
    ("pg_last_xact_replay_timestamp() -> timestamptz, volatile",
     |context, _| ok(context.engine.replay().recovered().and_then(|so_far| so_far.last_commit_time))),
    ("pg_promote(wait bool = true, wait_seconds int4 = 60) -> bool, volatile", promote),
    ("wakeline_drop_peer(peer text) -> void, volatile",
     |context, v| context.engine.sync_rep().drop_peer(v[0].as_text()?).map(|()| Value::Void)),
    ("pg_wal_replay_pause() -> void, volatile",
     |context, _| context.engine.replay().pause(true).map(|()| Value::Void)),
    ("pg_wal_replay_resume() -> void, volatile",
     |context, _| context.engine.replay().pause(false).map(|()| Value::Void)),
    ("pg_is_wal_replay_paused() -> bool, volatile",
     |context, _| ok(context.engine.replay().pause_state()? != PauseState::Running)),
    ("pg_get_wal_replay_pause_state() -> text, volatile", |context, _| {
        ok(match context.engine.replay().pause_state()? {
            PauseState::Running => "not paused",
            PauseState::Requested => "pause requested",
            PauseState::Paused => "paused",
        })
    }),
];

pub(super) const LOG_FILES: SetSection = &[(
    "pg_ls_waldir() -> setof (name text, size int8, modification timestamptz), volatile",
    |context, _| list_files(context),
)];

fn primary_log(context: &Context) -> Result<&Wal> {
    context.engine.role().require_primary().map(|()| context.engine.wal())
}

fn emit_message(context: &mut Context, v: &[Value]) -> Result<Value> {
    let content = match &v[2] {
        Value::Bytea(bytes) => bytes,
        text => text.as_text()?.as_bytes(),
    };
    let transactional = v[0].as_bool()?;
    let position = context.transaction()?.emit_message(transactional, v[1].as_text()?, content)?;
    if v[3].as_bool()? && !transactional {
        context.engine.wal().wait_for_flush(position)?;
        context.transaction()?.rely_on_log();
    }
    ok(position)
}

/// The file that holds `position`, and the offset in it.
fn locate(context: &Context, position: Lsn) -> Result<(String, u64)> {
    let segments = primary_log(context)?.segments();
    Ok((segments.file_name(position), segments.size().offset_of(position)))
}

fn list_files(context: &Context) -> Result<Box<dyn Set>> {
    let directory = context.engine.wal().segments().directory();
    let mut files = Vec::new();
    for name in disk::list_directory(directory)? {
        let path = directory.join(&name);
        let metadata = match path.metadata() {
            // A checkpoint recycled the file after the directory was listed.
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => continue,
            found => found.on("stat file", &path)?,
        };
        let modified = metadata.modified().on("stat file", &path)?;
        let seconds = modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
        let modified = Timestamp(seconds.saturating_mul(1_000_000) - Timestamp::UNIX_OFFSET_MICROS);
        if metadata.is_file() {
            files.push(record([name.into(), (metadata.len() as i64).into(), modified.into()]));
        }
    }
    Ok(Box::new(files.into_iter()))
}

/// `pg_promote`. Returns false if the wait times out, in which case the promotion continues. If the
/// promotion is refused, a caller that waits gets the error. Otherwise it is only logged.
fn promote(context: &mut Context, v: &[Value]) -> Result<Value> {
    let engine = &context.engine;
    let backend = &context.backend;
    engine.role().require_standby()?;
    let seconds =
        u64::try_from(v[1].as_int()?).ok().filter(|seconds| *seconds > 0).ok_or_else(|| {
            Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                "\"wait_seconds\" must not be negative or zero",
            )
        })?;
    let deadline = Instant::now() + Duration::from_secs(seconds);
    let (sender, outcome) = mpsc::channel();
    let latch = backend.latch().clone();
    context.host.clone().request_promotion(Box::new(move |promoted| {
        drop(sender.send(promoted));
        latch.set();
    }))?;
    if !v[0].as_bool()? {
        return ok(true);
    }
    while Instant::now() < deadline {
        if let Ok(promoted) = outcome.try_recv() {
            let as_notice = |text| Error::new(SqlState::WARNING, text).severity(Severity::Warning);
            context.notices.extend(promoted?.into_iter().map(as_notice));
            return ok(true);
        }
        backend.sleep(WaitEvent::new("IPC", "Promote"), Some(deadline))?;
    }
    ok(!engine.in_recovery())
}
