//! The commands of a replication connection.

mod base_backup;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod grammar;
mod lexer;
mod options;
mod slots;
mod streaming;
mod transport;

use wakeline_backup::Backup;
use wakeline_engine::{Engine, ExportedSnapshot};
use wakeline_feedback::SenderState;
use wakeline_sql::{Output, Session, TransactionStatus, TransactionTimer};
use wakeline_timeline::history_file_name;
use wakeline_types::{Backend, BackendState, Error, Result, SqlState, TimelineId, Timestamp};
use wakeline_value::Type;
use wakeline_walsender::{Ending, Sender};

pub(crate) use self::grammar::is_command;
use self::grammar::{Command, Start};
use crate::authenticate::Login;
use crate::client::Next;
use crate::results::Results;

/// How much of a command `pg_stat_activity` shows.
const SHOWN_COMMAND_BYTES: usize = 1023;

pub(crate) struct Replication {
    sender: Sender,
    database: Option<String>,
    login: Login,
    /// The last base backup. It retains its log, for which the client may have no slot yet.
    backup: Option<Backup>,
    /// The snapshot that the last command exported when it created a slot.
    snapshot: Option<ExportedSnapshot>,
    /// Applies `transaction_timeout` to that snapshot, because PostgreSQL keeps a transaction open
    /// for it.
    snapshot_timer: TransactionTimer,
}

impl Replication {
    pub fn new(sender: Sender, database: Option<String>, login: Login) -> Replication {
        Replication {
            sender,
            database,
            login,
            backup: None,
            snapshot: None,
            snapshot_timer: TransactionTimer::default(),
        }
    }

    /// Releases the last backup's log and the exported snapshot. A client that sends another
    /// command has already fetched that log and imported that snapshot.
    pub fn release_holds(&mut self, backend: &Backend) {
        self.backup = None;
        self.snapshot = None;
        self.snapshot_timer.stop(backend);
    }

    pub fn holds_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    pub fn run(
        &mut self,
        text: &str,
        session: &Session,
        results: &mut Results<'_>,
    ) -> Result<Next> {
        let backend = results.backend;
        let idle_state = show_state(backend, BackendState::Active, Some(text));
        let outcome = grammar::parse(text).and_then(|(tag, command)| {
            check_transaction(tag, &command, session.status())?;
            if self.execute(command, session, results)? == Some(Ending::Shutdown) {
                return results.port.deliver(backend).map(|()| Next::Close);
            }
            results.complete(tag).map(|()| Next::Ready)
        });
        show_state(backend, idle_state, None);
        outcome
    }

    /// Runs a command and sends its answer, except for the final tag. For a stream, returns how it
    /// ended.
    fn execute(
        &mut self,
        command: Command,
        session: &Session,
        results: &mut Results<'_>,
    ) -> Result<Option<Ending>> {
        let settings = session.settings();
        let has_own = settings.overrides("wal_sender_timeout");
        self.sender.set_timeout(has_own.then_some(settings.current().wal_sender_timeout));
        let connection = session.connection();
        let sender = &self.sender;
        let engine = connection.engine();
        match command {
            Command::IdentifySystem => self.identify_system(engine, results)?,
            Command::TimelineHistory(timeline) => timeline_history(engine, timeline, results)?,
            Command::CreateSlot(request) => {
                self.snapshot = slots::create(session, request, results)?;
                if self.snapshot.is_some() {
                    let timeout = settings.current().transaction_timeout;
                    self.snapshot_timer.start(results.backend, timeout);
                }
            }
            Command::ReadSlot { name } => slots::read(engine, &name, results)?,
            Command::DropSlot { name, wait } => {
                connection.drop_slot(&name, wait)?;
            }
            Command::AlterSlot { name, options } => slots::alter(connection, &name, options)?,
            Command::Start(request) => {
                if matches!(request, Start::Physical { .. }) {
                    self.login.physical_replication.clone()?;
                }
                return streaming::stream(session, sender, &request, results).map(Some);
            }
            Command::BaseBackup(options) => {
                self.login.physical_replication.clone()?;
                let send = || base_backup::send(connection, sender, options, results);
                self.backup = Some(sender.showing(SenderState::Backup, send)?);
            }
        }
        Ok(None)
    }

    fn identify_system(&self, engine: &Engine, results: &mut Results<'_>) -> Result<()> {
        let wal = engine.wal();
        results.single_row(&[
            ("systemid", Type::Text, Some(wal.segments().system().to_string())),
            ("timeline", Type::Int8, Some(wal.segments().timeline().to_string())),
            ("xlogpos", Type::Text, Some(wal.flushed().to_string())),
            ("dbname", Type::Text, self.database.clone()),
        ])
    }
}

fn timeline_history(
    engine: &Engine,
    timeline: TimelineId,
    results: &mut Results<'_>,
) -> Result<()> {
    let content = engine.wal().segments().read_history(timeline)?;
    results.single_row(&[
        ("filename", Type::Text, Some(history_file_name(timeline))),
        ("content", Type::Text, Some(content)),
    ])
}

/// Refuses a command in a failed transaction, and a stream or a backup in any transaction. The
/// transaction would keep its locks and snapshot for as long as either ran.
fn check_transaction(tag: &str, command: &Command, status: TransactionStatus) -> Result<()> {
    match (status, command) {
        (TransactionStatus::Failed, _) => Err(Error::new(
            SqlState::IN_FAILED_SQL_TRANSACTION,
            "current transaction is aborted, commands ignored until end of transaction block",
        )),
        (TransactionStatus::InTransaction, Command::Start(_) | Command::BaseBackup(_)) => {
            let message = format!("{tag} cannot run inside a transaction block");
            Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message))
        }
        _ => Ok(()),
    }
}

/// Updates `pg_stat_activity`, and returns the state that it showed before.
fn show_state(backend: &Backend, state: BackendState, new_command: Option<&str>) -> BackendState {
    let mut activity = backend.activity();
    activity.state_change = Some(Timestamp::now());
    if let Some(text) = new_command {
        activity.query_start = activity.state_change;
        text[..text.floor_char_boundary(SHOWN_COMMAND_BYTES)].clone_into(&mut activity.query);
    }
    std::mem::replace(&mut activity.state, state)
}
