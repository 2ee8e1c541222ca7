//! The open transactions that hold back old log or clean-up.

use std::collections::BTreeSet;
use std::sync::Arc;

use wakeline_engine::{OpenTransaction, PreparedTransaction};
use wakeline_types::{Backend, BackendKind, BackendState, Pid};
use wakeline_value::quote_literal;

use crate::concerns::{concern, warning_if};
use crate::report::{Concern, Held, Level, Report, Role};
use crate::survey::Survey;
use crate::words::{count, duration, size};

/// A session that has been idle for less than this is only between two statements.
const PAUSE_SECONDS: f64 = 1.0;
/// A running or prepared transaction that is younger than this is not worth a note.
const BRIEF_SECONDS: f64 = 5.0;
/// After this long, a note about a transaction becomes a warning.
const LONG_SECONDS: f64 = 600.0;
/// Of each kind of transaction, only the oldest few are named.
const NAMED_MAX: usize = 5;

/// A backend that is in a transaction.
struct Session {
    pid: Pid,
    /// The start of a sentence that names the session and says how long its transaction has been
    /// open.
    subject: String,
    seconds: f64,
    /// How long the session has been waiting for its client, if it is idle.
    idle_seconds: Option<f64>,
}

impl Session {
    fn of(survey: &Survey, backend: &Backend) -> Session {
        let activity = backend.activity().clone();
        let pid = backend.pid;
        let began = activity.transaction_start.or(activity.query_start).unwrap_or(backend.started);
        let seconds = survey.seconds_since(began);
        let is_idle = activity.state != BackendState::Active;
        let application = match &*activity.application_name {
            "" => String::new(),
            name => format!(" (\"{name}\")"),
        };
        let subject = format!(
            "Session {pid} of \"{}\"{application} has been in a transaction for {}{}",
            activity.user,
            duration(seconds),
            if is_idle { ", now idle" } else { "" },
        );
        let idle_seconds =
            is_idle.then(|| survey.seconds_since(activity.state_change.unwrap_or(began)));
        Session { pid, subject, seconds, idle_seconds }
    }

    fn is_brief(&self) -> bool {
        self.seconds < if self.idle_seconds.is_some() { PAUSE_SECONDS } else { BRIEF_SECONDS }
    }

    fn advice(&self) -> String {
        let mut advice = format!("Let it end, or run SELECT pg_terminate_backend({}).", self.pid);
        if self.idle_seconds.is_some() {
            advice += " idle_in_transaction_session_timeout ends such sessions.";
        }
        advice
    }
}

/// The log that a transaction keeps: everything from its first record on.
#[derive(Clone, Copy)]
struct KeptLog {
    bytes: u64,
    /// Whether `bytes` exceeds `max_wal_size`.
    is_large: bool,
    /// Whether a checkpoint could otherwise free at least one segment.
    is_old: bool,
}

/// Reports the open and prepared transactions that keep old log. No checkpoint can remove the log
/// from such a transaction's first record on.
pub(crate) fn keeping_log(survey: &Survey, report: &Report) -> Vec<Concern> {
    let engine = survey.engine;
    let end = report.log.flushed.0;
    let all_prepared = engine.log().prepared_transactions();
    let backends = engine.backends().list();
    let mut of_prepared = Vec::new();
    let mut of_others = Vec::new();
    for open in engine.log().open_transactions() {
        let bytes = end.bytes_since(open.start);
        let kept = KeptLog {
            bytes,
            is_large: bytes > survey.settings.max_wal_size,
            is_old: open.start < engine.wal().segments().size().round_down(end),
        };
        let is_its_client = |backend: &&Arc<Backend>| {
            backend.kind == BackendKind::Client && backend.activity().xid == Some(open.xid)
        };
        let prepared = all_prepared.iter().find(|prepared| prepared.xid == open.xid);
        if report.role == Role::Standby {
            of_others.extend(on_primary(open, kept));
        } else if let Some(prepared) = prepared {
            of_prepared.extend(of_prepared_transaction(survey, prepared, kept));
        } else if of_others.len() < NAMED_MAX {
            of_others.extend(match backends.iter().find(is_its_client) {
                Some(backend) => of_session(&Session::of(survey, backend), kept),
                None => of_worker(open, kept),
            });
        }
    }
    [of_prepared, of_others].into_iter().flat_map(|all| all.into_iter().take(NAMED_MAX)).collect()
}

fn of_session(session: &Session, kept: KeptLog) -> Option<Concern> {
    if !kept.is_large && (!kept.is_old || session.is_brief()) {
        return None;
    }
    // A large load that is still running needs its log, and nobody has to act.
    let is_stalled = session.idle_seconds.is_some_and(|seconds| seconds > PAUSE_SECONDS);
    let level = warning_if(kept.is_large && is_stalled || session.seconds > LONG_SECONDS);
    let problem = format!("{}, and keeps {} of log.", session.subject, size(kept.bytes));
    Some(concern(level, &[Held::Log], problem, session.advice()))
}

fn of_prepared_transaction(
    survey: &Survey,
    prepared: &PreparedTransaction,
    kept: KeptLog,
) -> Option<Concern> {
    let seconds = survey.seconds_since(prepared.time);
    if seconds <= BRIEF_SECONDS && !kept.is_large {
        return None;
    }
    let gid = quote_literal(&prepared.gid);
    let database = survey.database_name(prepared.database);
    let problem = format!(
        "Transaction {gid} has been prepared for {}, and keeps its locks and {} of log.",
        duration(seconds),
        size(kept.bytes)
    );
    let advice = format!(
        "If its coordinator is gone, run COMMIT PREPARED {gid} or ROLLBACK PREPARED {gid} in \
         database \"{database}\"."
    );
    let level = warning_if(seconds > LONG_SECONDS || kept.is_large && seconds > BRIEF_SECONDS);
    Some(concern(level, &[Held::Log], problem, advice))
}

/// Reports a transaction that no client owns. A subscription keeps one open for as long as the
/// publisher's transaction is open.
fn of_worker(open: OpenTransaction, kept: KeptLog) -> Option<Concern> {
    let problem =
        format!("Transaction {} is open, and keeps {} of log.", open.xid, size(kept.bytes));
    let advice = "No client has it. If a subscription has, it ends with its copy, or with the \
                  publisher's transaction.";
    kept.is_large.then(|| concern(Level::Note, &[Held::Log], problem, advice))
}

fn on_primary(open: OpenTransaction, kept: KeptLog) -> Option<Concern> {
    let xid = open.xid;
    let size = size(kept.bytes);
    let problem =
        format!("Transaction {xid} is open on the primary, and keeps {size} of log here.");
    let advice = "The primary's status says whose it is.";
    kept.is_large.then(|| concern(Level::Note, &[Held::Log], problem, advice))
}

/// Reports the sessions that keep dead rows. Clean-up cannot remove rows that a session's snapshot
/// can see.
pub(crate) fn keeping_rows(survey: &Survey) -> Vec<Concern> {
    let mut readers = survey.engine.readers().list();
    let mut seen = BTreeSet::new();
    readers.sort_by_key(|(snapshot, backend)| (*snapshot, backend.pid));
    readers.retain(|(_, backend)| {
        !matches!(backend.kind, BackendKind::Worker(_)) && seen.insert(backend.pid)
    });
    let describe = readers.iter().filter_map(|(snapshot, backend)| {
        let session = Session::of(survey, backend);
        let age = survey.age(*snapshot);
        if age == 0 || session.is_brief() {
            return None;
        }
        let rows = count(age, "transaction");
        let problem = format!("{}, and keeps the dead rows of {rows}.", session.subject);
        let level = warning_if(session.seconds > LONG_SECONDS);
        Some(concern(level, &[Held::CleanUp], problem, session.advice()))
    });
    describe.take(NAMED_MAX).collect()
}
