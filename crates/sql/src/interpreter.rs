//! SQL for subscriptions: their schema changes, and the defaults and checks of their tables.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Filter, RoleFlag, Subscription, Table};
use wakeline_engine::{Connection, Engine, LockMode, RowRules, Transaction};
use wakeline_expr::Expr;
use wakeline_settings::{MessageLevel, SessionSettings};
use wakeline_types::{Backend, Error, Oid, Result, Severity, SqlState, Timestamp};
use wakeline_value::Value;

use crate::ast::{AlterAction, ColumnChange, Definition, Statement};
use crate::bind::{column_default, existing_table, row_filter};
use crate::context::Context;
use crate::{Host, command, rules, syntax};

/// Opens sessions for subscription workers. The simulator substitutes one that runs no SQL.
pub trait SessionFactory: Send + Sync {
    /// Opens a session for a worker of `subscription`. Call it on the worker's own thread, which
    /// needs [`STACK_BYTES`](crate::STACK_BYTES) of stack.
    fn open(
        &self,
        backend: &Arc<Backend>,
        subscription: &Subscription,
    ) -> Result<Box<dyn ApplySession>>;
}

/// A session in which the subscriber can run statements: a client's, or a worker's.
pub trait Statements {
    /// Runs statements that return no rows.
    fn execute(&mut self, transaction: &Rc<Transaction>, text: &str) -> Result<()>;

    /// Replaces the locked definition `old` with one that holds a publisher's expressions.
    fn adopt(&mut self, transaction: &Rc<Transaction>, old: &Arc<Table>, new: Table) -> Result<()>;

    /// Binds the text of a publication's row filter for `table`.
    fn row_filter(
        &mut self,
        transaction: &Rc<Transaction>,
        table: &Table,
        text: &str,
    ) -> Result<Filter>;

    /// Passes a notice or a warning to the client, or to the log if there is no client.
    fn tell(&mut self, notice: Error);
}

/// A worker's session, which also evaluates expressions for the rows that the worker applies.
pub trait ApplySession: Statements {
    /// Binds the rules of `table`, and the defaults of its columns at the positions `unsent`.
    fn rules(
        &self,
        transaction: &Rc<Transaction>,
        table: &Arc<Table>,
        unsent: &[usize],
    ) -> Result<TableRules>;
}

/// Gives each worker of a subscription a session of its own.
pub struct WorkerSessions {
    pub engine: Arc<Engine>,
    pub host: Arc<dyn Host>,
}

impl SessionFactory for WorkerSessions {
    fn open(
        &self,
        backend: &Arc<Backend>,
        subscription: &Subscription,
    ) -> Result<Box<dyn ApplySession>> {
        let engine = &self.engine;
        let owner = engine.current_catalog().role(subscription.owner);
        let owner = owner.filter(|role| role.has(RoleFlag::Superuser)).ok_or_else(unfit_owner)?;
        backend.activity().user.clone_from(&owner.name);
        let settings = SessionSettings::new(engine.config().clone(), &owner.name, &[])?;
        let connection =
            Connection::new(engine.clone(), backend.clone(), Some(subscription.database))?;
        let mut context = Context::new(connection, self.host.clone(), settings);
        context.log_in()?;
        context.follow_settings();
        let context = Rc::new(RefCell::new(context));
        let run_as_owner = subscription.options.run_as_owner;
        Ok(Box::new(WorkerSession { context, run_as_owner }))
    }
}

/// A subscription's owner must be a superuser, because its workers write to any table and connect
/// with the server's own files and environment.
pub(crate) fn unfit_owner() -> Error {
    Error::new(SqlState::INSUFFICIENT_PRIVILEGE, "the owner of a subscription must be a superuser")
        .hint("Use ALTER SUBSCRIPTION ... OWNER TO with a superuser.")
}

/// Runs one statement. Changing a column's type evaluates the table's checks, so that runs with the
/// privileges of the table's owner.
fn run(context: &mut Context, statement: &Statement) -> Result<()> {
    let outer = context.standing_in_for;
    if let Statement::Define(Definition::AlterTable { table, actions, .. }) = statement
        && actions
            .iter()
            .any(|action| matches!(action, AlterAction::Column(_, ColumnChange::Type { .. })))
    {
        context.standing_in_for =
            Some(existing_table(context, table, LockMode::AccessExclusive)?.owner);
    }
    let outcome = command::start(context, statement);
    context.standing_in_for = outer;
    outcome.map(drop)
}

/// The transaction argument is ignored, because the context already holds that transaction.
impl Statements for Context {
    fn execute(&mut self, _: &Rc<Transaction>, text: &str) -> Result<()> {
        let statements = syntax::parse(text).map_err(Error::without_position)?;
        statements.iter().try_for_each(|each| run(self, each)).map_err(Error::without_position)
    }

    fn adopt(&mut self, _: &Rc<Transaction>, old: &Arc<Table>, new: Table) -> Result<()> {
        let outer = self.standing_in_for.replace(old.owner);
        let outcome = command::adopt(self, old, new);
        self.standing_in_for = outer;
        outcome
    }

    fn row_filter(&mut self, _: &Rc<Transaction>, table: &Table, text: &str) -> Result<Filter> {
        let bound = syntax::parse_expression(text).and_then(|it| row_filter(self, table, &it));
        bound.map_err(Error::without_position)
    }

    fn tell(&mut self, notice: Error) {
        let is_warning = notice.severity == Severity::Warning;
        Context::tell(
            self,
            if is_warning { MessageLevel::Warning } else { MessageLevel::Notice },
            notice,
        );
    }
}

#[derive(Clone)]
struct WorkerSession {
    context: Rc<RefCell<Context>>,
    run_as_owner: bool,
}

impl WorkerSession {
    /// Runs `work` with `transaction` as the session's current transaction.
    fn within<T>(&self, transaction: &Rc<Transaction>, work: impl FnOnce(&mut Context) -> T) -> T {
        let context = &mut *self.context.borrow_mut();
        context.transaction = Some(transaction.clone());
        context.query_start = Timestamp::now();
        context.transaction_start = context.query_start;
        let outcome = work(context);
        context.transaction = None;
        context.notices.clear();
        outcome
    }
}

impl Statements for WorkerSession {
    fn execute(&mut self, transaction: &Rc<Transaction>, text: &str) -> Result<()> {
        self.within(transaction, |context| context.execute(transaction, text))
    }

    fn adopt(&mut self, transaction: &Rc<Transaction>, old: &Arc<Table>, new: Table) -> Result<()> {
        self.within(transaction, |context| context.adopt(transaction, old, new))
    }

    fn row_filter(
        &mut self,
        transaction: &Rc<Transaction>,
        table: &Table,
        text: &str,
    ) -> Result<Filter> {
        self.within(transaction, |context| context.row_filter(transaction, table, text))
    }

    fn tell(&mut self, notice: Error) {
        tracing::warn!("{notice}");
    }
}

impl ApplySession for WorkerSession {
    fn rules(
        &self,
        transaction: &Rc<Transaction>,
        table: &Arc<Table>,
        unsent: &[usize],
    ) -> Result<TableRules> {
        self.within(transaction, |context| {
            let default = |at: &usize| Ok((*at, column_default(context, &table.columns[*at])?));
            Ok(TableRules {
                session: self.clone(),
                owner: (!self.run_as_owner).then_some(table.owner),
                defaults: unsent.iter().map(default).collect::<Result<_>>()?,
                bound: rules::TableRules::bind(context, table)?,
            })
        })
    }
}

/// A table's defaults and rules, bound in a worker's session. Foreign keys are not among them, since
/// the publisher has enforced those and sends what they did.
pub struct TableRules {
    session: WorkerSession,
    /// The role that evaluates the expressions. `None` means the subscription's owner.
    owner: Option<Oid>,
    defaults: Vec<(usize, Expr)>,
    bound: rules::TableRules,
}

impl TableRules {
    /// Runs `work` as the table's owner. That role wrote the expressions, and must not gain the
    /// worker's superuser privileges through them.
    fn as_owner<T>(
        &self,
        transaction: &Rc<Transaction>,
        work: impl FnOnce(&mut Context) -> T,
    ) -> T {
        self.session.within(transaction, |context| {
            context.standing_in_for = self.owner;
            let outcome = work(context);
            context.standing_in_for = None;
            outcome
        })
    }

    pub fn fill_defaults(&self, transaction: &Rc<Transaction>, row: &mut [Value]) -> Result<()> {
        self.as_owner(transaction, |context| {
            self.defaults.iter().try_for_each(|(at, default)| {
                default.eval(&[], context).map(|value| row[*at] = value)
            })
        })
    }
}

impl RowRules for TableRules {
    /// The rules hold their own session.
    type Session = ();

    fn complete(
        &self,
        transaction: &Rc<Transaction>,
        _: &mut (),
        old: Option<&[Value]>,
        row: &mut [Value],
    ) -> Result<()> {
        self.as_owner(transaction, |context| self.bound.complete(context, old, row))
    }
}
