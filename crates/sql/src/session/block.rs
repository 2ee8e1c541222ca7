//! Transaction blocks and savepoints. Settings are committed and rolled back with the data.
//!
//! | State | Entered by | At the query's end | After an error |
//! |---|---|---|---|
//! | `Single` | a query's only statement | commit | roll back |
//! | `Implicit` | one of several statements in a query or a pipeline | commit | roll back |
//! | `Explicit` | `BEGIN`, which keeps the work of an implicit block | stay | `Failed` |
//! | `Failed` | an error, undone back to the last savepoint or wholly | stay | stay |

use std::rc::Rc;

use wakeline_engine::{CommitWait, PendingCommit, Savepoint, Transaction, TransactionOptions};
use wakeline_settings::{SettingsMark, SynchronousCommit};
use wakeline_types::{Error, Result, SqlState};

use super::TransactionStatus;
use crate::Output;
use crate::ast::{
    DatabaseStatement, Definition, Discard, SessionStatement, Statement, TransactionStatement,
};
use crate::command::{apply_on_commit, default_options, set_default_modes, set_modes};
use crate::context::Context;
use crate::portal::{PortalMark, Portals};
use crate::rules::{PendingChecks, PendingMark, check_deferred};

const SAVEPOINTS_MAX: usize = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Closed,
    Single,
    Implicit,
    Explicit,
    /// Holds the failed transaction's options, which `ROLLBACK AND CHAIN` reuses.
    Failed(TransactionOptions),
}

struct NamedSavepoint {
    name: String,
    data: Savepoint,
    settings: SettingsMark,
    portals: PortalMark,
    advisory_locks: usize,
    pending_checks: PendingMark,
    listening: usize,
}

#[derive(Default)]
pub struct Block {
    state: State,
    settings_before: Option<SettingsMark>,
    savepoints: Vec<NamedSavepoint>,
    /// These two are set only within [`deferring`](Block::deferring).
    commit_wait: CommitWait,
    pending_commit: Option<PendingCommit>,
}

impl Block {
    pub fn status(&self) -> TransactionStatus {
        match self.state {
            State::Closed => TransactionStatus::Idle,
            State::Failed(_) => TransactionStatus::Failed,
            _ => TransactionStatus::InTransaction,
        }
    }

    pub fn has_savepoint(&self) -> bool {
        !self.savepoints.is_empty()
    }

    /// Opens a transaction if none is open. Fails if the transaction block is aborted.
    pub fn admit_work(&mut self, context: &mut Context) -> Result<()> {
        match self.state {
            State::Closed => self.open(context, State::Single, default_options(context)),
            State::Failed(_) => {
                let message = "current transaction is aborted, \
                               commands ignored until end of transaction block";
                Err(Error::new(SqlState::IN_FAILED_SQL_TRANSACTION, message))
            }
            _ => Ok(()),
        }
    }

    /// Like `admit_work`, but an aborted block still accepts an empty query, and the statements
    /// that end the block or roll back to a savepoint.
    pub fn admit(&mut self, context: &mut Context, statement: Option<&Statement>) -> Result<()> {
        use TransactionStatement::{Commit, Prepare, Rollback, RollbackTo};
        match (self.state, statement) {
            (
                State::Failed(_),
                None
                | Some(Statement::Transaction(
                    Commit { .. } | Rollback { .. } | RollbackTo(_) | Prepare(_),
                )),
            ) => Ok(()),
            _ => self.admit_work(context),
        }
    }

    /// Admits `statement`, and checks that it may run in this kind of transaction.
    pub fn begin_statement(
        &mut self,
        context: &mut Context,
        statement: &Statement,
        among_others: bool,
    ) -> Result<()> {
        self.admit(context, Some(statement))?;
        if among_others && self.state == State::Single {
            self.state = State::Implicit;
        }
        context.has_savepoint = self.has_savepoint();
        let alone = self.state == State::Single;
        context.runs_alone = alone;
        if let Some(name) = must_run_alone(statement).filter(|_| !alone) {
            let message = format!("{name} cannot run inside a transaction block");
            return Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message));
        }
        match statement {
            Statement::Session(SessionStatement::Declare { hold: false, .. }) if alone => {
                return Err(needs_block("DECLARE CURSOR"));
            }
            Statement::Lock { .. } if alone => return Err(needs_block("LOCK TABLE")),
            Statement::Set { local: true, .. } if alone => warn_needs_block(context, "SET LOCAL"),
            Statement::Session(SessionStatement::SetConstraints { .. }) if alone => {
                warn_needs_block(context, "SET CONSTRAINTS");
            }
            Statement::Transaction(
                TransactionStatement::SetModes(_) | TransactionStatement::SetSnapshot(_),
            ) if alone => {
                warn_needs_block(context, "SET TRANSACTION");
            }
            _ => {}
        }
        Ok(())
    }

    /// Called after a portal has run. Later statements before the next Sync share its transaction,
    /// unless its statement must run alone, in which case this commits.
    pub fn end_execute(
        &mut self,
        context: &mut Context,
        statement: Option<&Statement>,
    ) -> Result<()> {
        match self.state {
            State::Single if statement.and_then(must_run_alone).is_some() => {
                self.commit(context)?
            }
            State::Single => self.state = State::Implicit,
            _ => {}
        }
        Ok(())
    }

    /// Runs `work`, which is the last before the client is answered. If it commits, and `wait` lets that
    /// commit return before it is durable, `output` holds the answer back until then.
    pub fn deferring<T>(
        &mut self,
        wait: CommitWait,
        output: &mut dyn Output,
        work: impl FnOnce(&mut Block) -> T,
    ) -> T {
        self.commit_wait = wait;
        let outcome = work(self);
        self.commit_wait = CommitWait::Blocking;
        if let Some(commit) = self.pending_commit.take() {
            output.hold_until(commit);
        }
        outcome
    }

    pub fn end_query(&mut self, context: &mut Context) -> Result<()> {
        match self.state {
            State::Single | State::Implicit => self.commit(context),
            _ => Ok(()),
        }
    }

    /// Rolls back the failed work at once, so that its locks are released before the client sends
    /// `ROLLBACK`.
    pub fn fail(&mut self, context: &mut Context) {
        match (self.state, context.transaction.as_ref().map(|open| open.options())) {
            (State::Failed(_), _) => {}
            (State::Explicit, Some(options)) => {
                match self.savepoints.last() {
                    Some(savepoint) => savepoint.restore(context),
                    None => self.roll_back(context),
                }
                self.state = State::Failed(options);
            }
            _ => self.roll_back(context),
        }
    }

    /// Runs a statement of transaction control, and returns its tag.
    pub fn control(
        &mut self,
        context: &mut Context,
        statement: &TransactionStatement,
    ) -> Result<&'static str> {
        match statement {
            TransactionStatement::Begin { modes, tag } => {
                if self.state == State::Explicit {
                    let message = "there is already a transaction in progress";
                    context.warn(SqlState::ACTIVE_SQL_TRANSACTION, message);
                }
                set_modes(context, modes)?;
                self.state = State::Explicit;
                Ok(tag)
            }
            TransactionStatement::Commit { chain } => self.end(context, "COMMIT", *chain),
            TransactionStatement::Rollback { chain } => self.end(context, "ROLLBACK", *chain),
            TransactionStatement::Prepare(gid) => self.prepare(context, gid),
            TransactionStatement::FinishPrepared { gid, commit } => {
                let tag = finishing(*commit);
                let transaction = context.transaction()?;
                if context.engine.in_recovery() {
                    transaction.require_writable(tag)?;
                }
                context.require_may_finish(gid)?;
                let level = context.settings.current().synchronous_commit;
                context.mark_origin(true)?;
                transaction.finish_prepared(gid, *commit, level).map(|()| tag)
            }
            TransactionStatement::Savepoint(name) => self.save(context, name).map(|()| "SAVEPOINT"),
            TransactionStatement::Release(name) => {
                let place = self.find("RELEASE SAVEPOINT", name)?;
                self.savepoints.truncate(place);
                Ok("RELEASE")
            }
            TransactionStatement::RollbackTo(name) => {
                let place = self.find("ROLLBACK TO SAVEPOINT", name)?;
                self.savepoints.truncate(place + 1);
                self.savepoints[place].restore(context);
                self.state = State::Explicit;
                Ok("ROLLBACK")
            }
            TransactionStatement::SetModes(modes) => set_modes(context, modes).map(|()| "SET"),
            TransactionStatement::SetSnapshot(name) => {
                context.import_snapshot(name).map(|()| "SET")
            }
            TransactionStatement::SetDefaultModes(modes) => {
                set_default_modes(context, modes).map(|()| "SET")
            }
        }
    }

    fn is_explicit(&self) -> bool {
        matches!(self.state, State::Explicit | State::Failed(_))
    }

    fn open(
        &mut self,
        context: &mut Context,
        state: State,
        options: TransactionOptions,
    ) -> Result<()> {
        let transaction = context.connection.begin(options)?;
        context.advisory_locks.follow(&transaction);
        context.transaction = Some(Rc::new(transaction));
        context.transaction_start = context.query_start;
        context.backend.activity().transaction_start = Some(context.query_start);
        let timeout = context.settings.current().transaction_timeout;
        context.transaction_timer.start(&context.backend, timeout);
        self.state = state;
        self.settings_before = Some(context.settings.mark());
        context.mark_origin(false)
    }

    /// Runs `COMMIT` or `ROLLBACK`, and returns the tag. `COMMIT` of an aborted block rolls back.
    fn end(
        &mut self,
        context: &mut Context,
        asked: &'static str,
        chain: bool,
    ) -> Result<&'static str> {
        if !self.is_explicit() {
            if chain {
                return Err(needs_block(&format!("{asked} AND CHAIN")));
            }
            context
                .warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress");
        }
        let (done, options) = match self.state {
            State::Failed(options) => ("ROLLBACK", options),
            _ => (asked, context.transaction()?.options()),
        };
        match done {
            "COMMIT" => self.commit(context)?,
            _ => self.roll_back(context),
        }
        if chain {
            self.open(context, State::Explicit, options)?;
        }
        Ok(done)
    }

    /// `PREPARE TRANSACTION`. Returns its tag, which is `ROLLBACK` if there was nothing to prepare.
    fn prepare(&mut self, context: &mut Context, gid: &str) -> Result<&'static str> {
        const TAG: &str = "PREPARE TRANSACTION";
        match self.state {
            State::Failed(_) => return self.end(context, "ROLLBACK", false),
            State::Single => return self.end(context, "COMMIT", false).map(|_| "ROLLBACK"),
            State::Implicit => context
                .warn(SqlState::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress"),
            _ => {}
        }
        self.state = State::Implicit;
        if context.engine.in_recovery() {
            context.transaction()?.require_writable(TAG)?;
        }
        context.portals.refuse_new_held_cursors()?;
        if !context.exported_snapshots.is_empty() {
            let message = "cannot PREPARE a transaction that has exported snapshots";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        if context.listening.mark() > 0 {
            let message =
                "cannot PREPARE a transaction that has executed LISTEN, UNLISTEN, or NOTIFY";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        crate::command::refuse_held_temporaries(context)?;
        context.advisory_locks.hand_over(&*context.transaction()?)?;
        let owner = context.current_user();
        self.finish(context, |transaction, level| {
            transaction.prepare(gid, owner, level).map(|()| None)
        })?;
        Ok(TAG)
    }

    fn commit(&mut self, context: &mut Context) -> Result<()> {
        // Notifications and the release of advisory locks must follow the wait.
        let must_wait = context.listening.mark() > 0 || context.advisory_locks.mark() > 0;
        let wait = if must_wait { CommitWait::Blocking } else { self.commit_wait };
        self.finish(context, |transaction, level| transaction.commit_with(level, wait))
    }

    fn finish(
        &mut self,
        context: &mut Context,
        how: impl FnOnce(Transaction, SynchronousCommit) -> Result<Option<PendingCommit>>,
    ) -> Result<()> {
        // Leave the explicit state first, so that a failed commit also ends the block.
        self.state = State::Implicit;
        Portals::prepare_commit(context)?;
        check_deferred(context, |_| true)?;
        apply_on_commit(context)?;
        // As in PostgreSQL, the timeout does not end a commit's wait for its standbys.
        context.transaction_timer.stop(&context.backend);
        context.mark_origin(
            context.transaction.as_ref().is_some_and(|it| it.assigned_xid().is_some()),
        )?;
        if let Some(shared) = context.transaction.take() {
            let transaction =
                Rc::into_inner(shared).expect("nothing keeps the transaction past a call");
            self.pending_commit = how(transaction, context.settings.current().synchronous_commit)?;
        }
        context.settings.commit();
        context.portals.commit();
        context.commit_listening();
        self.close(context);
        Ok(())
    }

    fn roll_back(&mut self, context: &mut Context) {
        context.portals.roll_back();
        context.transaction = None;
        self.settings_before.iter().for_each(|mark| context.settings.roll_back_to(mark));
        self.close(context);
    }

    fn close(&mut self, context: &mut Context) {
        *self = Block { pending_commit: self.pending_commit.take(), ..Block::default() };
        context.transaction_timer.stop(&context.backend);
        context.advisory_locks.release_after(0);
        context.exported_snapshots.clear();
        context.pending_checks = PendingChecks::default();
        context.listening.roll_back_to(0);
        context.backend.activity().transaction_start = None;
    }

    fn save(&mut self, context: &mut Context, name: &str) -> Result<()> {
        if !self.is_explicit() {
            return Err(needs_block("SAVEPOINT"));
        }
        if self.savepoints.len() == SAVEPOINTS_MAX {
            let message = format!("a transaction can have at most {SAVEPOINTS_MAX} savepoints");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Release those that are no longer needed."));
        }
        self.savepoints.push(NamedSavepoint {
            name: name.to_owned(),
            data: context.transaction()?.savepoint(),
            settings: context.settings.mark(),
            portals: context.portals.mark(),
            advisory_locks: context.advisory_locks.mark(),
            pending_checks: context.pending_checks.mark(),
            listening: context.listening.mark(),
        });
        Ok(())
    }

    fn find(&self, command: &str, name: &str) -> Result<usize> {
        if !self.is_explicit() {
            return Err(needs_block(command));
        }
        self.savepoints.iter().rposition(|savepoint| savepoint.name == name).ok_or_else(|| {
            let message = format!("savepoint \"{name}\" does not exist");
            Error::new(SqlState::INVALID_SAVEPOINT_SPECIFICATION, message)
        })
    }
}

impl NamedSavepoint {
    fn restore(&self, context: &mut Context) {
        context.portals.close_since(self.portals);
        context.transaction.iter().for_each(|transaction| transaction.roll_back_to(&self.data));
        context.settings.roll_back_to(&self.settings);
        context.advisory_locks.release_after(self.advisory_locks);
        context.pending_checks.roll_back_to(&self.pending_checks);
        context.listening.roll_back_to(self.listening);
    }
}

/// The statement's name, if it cannot be rolled back and so cannot run in a transaction block.
fn must_run_alone(statement: &Statement) -> Option<&'static str> {
    match statement {
        Statement::Database(DatabaseStatement::Create { .. }) => Some("CREATE DATABASE"),
        Statement::Database(DatabaseStatement::Drop { .. }) => Some("DROP DATABASE"),
        Statement::Define(Definition::Index(index)) if index.is_concurrent => {
            Some("CREATE INDEX CONCURRENTLY")
        }
        Statement::AlterSystem { .. } => Some("ALTER SYSTEM"),
        Statement::Transaction(TransactionStatement::FinishPrepared { commit, .. }) => {
            Some(finishing(*commit))
        }
        Statement::Vacuum(_) => Some("VACUUM"),
        Statement::Session(SessionStatement::Discard(Discard::All)) => Some("DISCARD ALL"),
        _ => None,
    }
}

fn finishing(commit: bool) -> &'static str {
    if commit { "COMMIT PREPARED" } else { "ROLLBACK PREPARED" }
}

fn needs_block(command: &str) -> Error {
    let message = format!("{command} can only be used in transaction blocks");
    Error::new(SqlState::NO_ACTIVE_SQL_TRANSACTION, message)
}

fn warn_needs_block(context: &mut Context, command: &str) {
    let error = needs_block(command);
    context.warn(error.code, &error.message);
}
