//! A client's session: queries in, results out.

mod block;
mod extended;
mod snapshots;
mod timer;

use std::sync::Arc;
use std::time::Instant;

use wakeline_engine::{CommitWait, Connection, Engine, Notification};
use wakeline_settings::SessionSettings;
use wakeline_types::{Backend, BackendState, Error, Oid, Result, Timestamp};
use wakeline_value::{Style, Type};

use self::block::Block;
pub use self::extended::{Argument, Progress};
pub use self::timer::TransactionTimer;
use crate::ast::{Location, RoleName, Statement};
use crate::command::{self, Outcome};
use crate::context::Context;
use crate::execute::Row;
use crate::stack::check_stack;
use crate::{Host, Output, copy, rules, syntax};

/// What a ReadyForQuery message reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionStatus {
    Idle,
    InTransaction,
    Failed,
}

/// A thread that uses a session needs [`STACK_BYTES`](crate::STACK_BYTES) of stack. Dropping the
/// session rolls back its transaction and drops its temporary slots.
///
/// The session keeps its backend's state, query, transaction start and application name up to date.
pub struct Session {
    context: Context,
    block: Block,
}

impl Session {
    /// `database` is `None` for a physical replication connection, on which only `SHOW` works.
    pub fn new(
        engine: Arc<Engine>,
        host: Arc<dyn Host>,
        backend: Arc<Backend>,
        database: Option<Oid>,
        settings: SessionSettings,
    ) -> Result<Session> {
        let connection = Connection::new(engine, backend, database)?;
        let mut session =
            Session { context: Context::new(connection, host, settings), block: Block::default() };
        session.context.log_in()?;
        session.context.settings.check_startup_privileges()?;
        // As in PostgreSQL, a physical replication connection ignores its role's settings.
        if let Some(database) =
            database.and_then(|id| session.context.catalog(|it| it.database(id)))
        {
            let role = session.context.role(&RoleName::SessionUser)?;
            session.context.settings.adopt_role_settings(&database.settings);
            session.context.settings.adopt_role_settings(&role.settings);
        }
        command::drop_abandoned_temporaries(&mut session.context);
        session.become_idle();
        Ok(session)
    }

    /// Whether the session has to be told of notifications while it waits for its client.
    pub fn awaits_notifications(&self) -> bool {
        !self.context.listening.channels.is_empty() && self.status() == TransactionStatus::Idle
    }

    /// The notifications that have arrived. A session gets them only between transactions.
    pub fn take_notifications(&self) -> Vec<Arc<Notification>> {
        let Context { engine, backend, .. } = &self.context;
        match self.awaits_notifications() {
            true => engine.transactions().channels.take_unread(backend.pid),
            false => Vec::new(),
        }
    }

    /// The type of the values that a client sends for the type `id`.
    pub fn value_type(&self, id: Oid) -> Option<Type> {
        crate::dictionary::value_type(&self.context, id)
    }

    /// Runs the statements of `text` until one fails. After an error, the transaction has already
    /// been rolled back or marked as failed, so the caller only has to report the error.
    pub fn simple_query(&mut self, text: &str, output: &mut dyn Output) -> Result<()> {
        self.become_active(&syntax::shown(text));
        self.close_prepared("");
        self.close_portal("");
        let outcome = self.run_all(text, output);
        if outcome.is_err() {
            self.block.fail(&mut self.context);
        }
        let notices_sent = send_notices(&mut self.context, output);
        self.log_if_slow();
        self.become_idle();
        outcome.map_err(|error| Location::count_characters(error, text)).and(notices_sent)
    }

    pub fn status(&self) -> TransactionStatus {
        self.block.status()
    }

    /// Aborts the open transaction, if there is one, as an error in a statement would.
    pub fn fail_transaction(&mut self) {
        self.block.fail(&mut self.context);
        self.become_idle();
    }

    /// Fails if the open transaction has performed writes.
    pub fn check_may_create_logical_slot(&self) -> Result<()> {
        self.context.check_may_create_logical_slot()
    }

    pub fn settings(&self) -> &SessionSettings {
        &self.context.settings
    }

    pub fn settings_mut(&mut self) -> &mut SessionSettings {
        &mut self.context.settings
    }

    /// The settings with which this session formats values as text.
    pub fn style(&self) -> &Style {
        &self.context.style
    }

    /// The engine connection, which owns the session's temporary slots.
    pub fn connection(&self) -> &Connection {
        &self.context.connection
    }

    fn become_active(&mut self, shown: &str) {
        let context = &mut self.context;
        context.settings.refresh();
        context.query_start = Timestamp::now();
        let mut activity = context.backend.activity();
        activity.state = BackendState::Active;
        activity.query_start = Some(context.query_start);
        activity.state_change = activity.query_start;
        activity.query.clear();
        activity.query.push_str(shown);
    }

    /// Applies `log_min_duration_statement` to the statement that has just ended.
    fn log_if_slow(&self) {
        let Context { settings, backend, query_start, .. } = &self.context;
        if let Some(least) = settings.current().log_min_duration_statement
            && let duration = Timestamp::now().since(*query_start)
            && duration >= least
        {
            let statement = backend.activity().query.clone();
            tracing::info!(?statement, "duration: {:.3} ms", duration.as_secs_f64() * 1000.0);
        }
    }

    fn become_idle(&mut self) {
        self.context.follow_settings();
        let mut activity = self.context.backend.activity();
        activity.state = match self.block.status() {
            TransactionStatus::Idle => BackendState::Idle,
            TransactionStatus::InTransaction => BackendState::IdleInTransaction,
            TransactionStatus::Failed => BackendState::IdleInFailedTransaction,
        };
        activity.state_change = Some(Timestamp::now());
    }

    fn run_all(&mut self, text: &str, output: &mut dyn Output) -> Result<()> {
        let statements = syntax::parse(text)?;
        if statements.is_empty() {
            self.block.end_query(&mut self.context)?;
            return output.empty_query();
        }
        for (index, statement) in statements.iter().enumerate() {
            let tag = self.run(statement, statements.len() > 1, output)?;
            // Commit before sending the last tag, since the client takes that tag as success.
            if index + 1 == statements.len() {
                let wait = timed_commit_wait(&self.context, output);
                self.block.deferring(wait, output, |block| block.end_query(&mut self.context))?;
            }
            send_notices(&mut self.context, output)?;
            output.complete(&tag)?;
        }
        Ok(())
    }

    /// Runs one statement, sends its rows, and returns its tag.
    fn run(
        &mut self,
        statement: &Statement,
        among_others: bool,
        output: &mut dyn Output,
    ) -> Result<String> {
        let Session { context, block } = self;
        context.backend.check()?;
        if context.connection.database().is_some() {
            block.begin_statement(context, statement, among_others)?;
        } else if !matches!(statement, Statement::Show(_)) {
            return Err(Error::unsupported("SQL on a physical replication connection")
                .hint("Connect with replication=database, or without replication."));
        }
        context.follow_settings();
        output.follow_settings(context.settings.current());
        if let Statement::Transaction(control) = statement {
            let wait = timed_commit_wait(context, output);
            let mut run = |block: &mut Block| block.control(context, control).map(str::to_owned);
            return if among_others { run(block) } else { block.deferring(wait, output, run) };
        }
        timed(context, |context| match statement {
            Statement::Copy(statement) => copy::run(context, statement, output.copy_link()?),
            _ => command::start(context, statement).and_then(|begun| drain(context, begun, output)),
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let context = &mut self.context;
        if let Some(database) = context.connection.database() {
            context.engine.transactions().channels.listen(
                &context.backend,
                database,
                &Default::default(),
            );
        }
        if context.temporary.schema.take().is_some() {
            context.portals.close_all();
            context.transaction = None;
            context.backend.activity().temporary_schema = None;
            command::drop_abandoned_temporaries(context);
        }
    }
}

/// How a commit waits if it is part of a statement. `log_min_duration_statement` must count that wait.
fn timed_commit_wait(context: &Context, output: &dyn Output) -> CommitWait {
    match context.settings.current().log_min_duration_statement {
        Some(_) => CommitWait::Blocking,
        None => output.commit_wait(),
    }
}

/// Runs the work of one statement within `statement_timeout`, and then releases its snapshot.
fn timed<T>(context: &mut Context, work: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
    check_stack()?;
    let timeout = context.settings.current().statement_timeout;
    context.backend.set_statement_deadline(timeout.map(|timeout| Instant::now() + timeout));
    let outcome = work(context).and_then(|done| rules::finish_statement(context).map(|()| done));
    let outcome = outcome.map_err(|error| context.hide_row_detail(error));
    context.backend.set_statement_deadline(None);
    context.transaction.iter().for_each(|transaction| transaction.end_statement());
    outcome
}

/// Fetches every row of a statement, sends the rows if it has columns, and returns its tag.
fn drain(context: &mut Context, outcome: Outcome, output: &mut dyn Output) -> Result<String> {
    let Outcome { tag, columns, rows } = outcome;
    let Some(mut rows) = rows else { return Ok(tag.with_count(0)) };
    if let Some(columns) = &columns {
        output.describe(columns)?;
    }
    let mut row = Row::new();
    let mut count = 0;
    while rows.next(context, &mut row)? {
        count += 1;
        if columns.is_some() {
            send_notices(context, output)?;
            output.row(&row, &context.style)?;
        }
    }
    Ok(tag.with_count(count))
}

fn send_notices(context: &mut Context, output: &mut dyn Output) -> Result<()> {
    context.notices.drain(..).try_for_each(|notice| output.notice(&notice))
}
