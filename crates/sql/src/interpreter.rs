//! SQL for subscriptions: their schema changes, and the defaults and checks of their tables.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Subscription, Table};
use wakeline_engine::{Connection, Engine, Transaction};
use wakeline_expr::Expr;
use wakeline_settings::{MessageLevel, SessionSettings};
use wakeline_subscriber::{Interpreter, Language, Rules, Statements};
use wakeline_types::{Backend, Error, Oid, Result, Severity, Timestamp};
use wakeline_value::Value;

use crate::bind::{Checks, column_default};
use crate::context::Context;
use crate::{Host, STACK_BYTES, command, syntax};

/// Gives each worker of a subscription a session of its own.
pub struct WorkerSessions {
    pub engine: Arc<Engine>,
    pub host: Arc<dyn Host>,
}

impl Language for WorkerSessions {
    fn open(
        &self,
        backend: &Arc<Backend>,
        subscription: &Subscription,
    ) -> Result<Box<dyn Interpreter>> {
        let engine = &self.engine;
        let settings =
            SessionSettings::new(engine.config().clone(), wakeline_catalog::SUPERUSER, &[])?;
        let connection =
            Connection::new(engine.clone(), backend.clone(), Some(subscription.database))?;
        let mut context = Context::new(connection, self.host.clone(), settings);
        context.log_in()?;
        context.follow_settings();
        Ok(Box::new(WorkerSession(Rc::new(RefCell::new(context)))))
    }

    fn stack_bytes(&self) -> usize {
        STACK_BYTES
    }
}

/// The transaction is the context's own.
impl Statements for Context {
    fn execute(&mut self, _: &Rc<Transaction>, text: &str) -> Result<()> {
        let run = |context: &mut Context| {
            syntax::parse(text)?.iter().try_for_each(|each| command::start(context, each).map(drop))
        };
        run(self).map_err(Error::without_position)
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
struct WorkerSession(Rc<RefCell<Context>>);

impl WorkerSession {
    fn within<T>(&self, transaction: &Rc<Transaction>, work: impl FnOnce(&mut Context) -> T) -> T {
        let context = &mut *self.0.borrow_mut();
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

    fn tell(&mut self, notice: Error) {
        tracing::warn!("{notice}");
    }
}

impl Interpreter for WorkerSession {
    fn rules(&self, table: &Arc<Table>, unsent: &[usize]) -> Result<Box<dyn Rules>> {
        let style = &self.0.borrow().style;
        let default = |at: &usize| Ok((*at, column_default(&table.columns[*at], style)?));
        let defaults = unsent.iter().map(default).collect::<Result<_>>()?;
        Ok(Box::new(TableRules {
            session: self.clone(),
            owner: table.owner,
            defaults,
            checks: Checks::of(table)?,
        }))
    }
}

struct TableRules {
    session: WorkerSession,
    owner: Oid,
    defaults: Vec<(usize, Expr)>,
    checks: Checks,
}

impl TableRules {
    /// Whoever owns the table wrote these expressions, and must not borrow the worker's powers.
    fn as_owner<T>(
        &self,
        transaction: &Rc<Transaction>,
        work: impl FnOnce(&mut Context) -> T,
    ) -> T {
        self.session.within(transaction, |context| {
            context.standing_in_for = Some(self.owner);
            let outcome = work(context);
            context.standing_in_for = None;
            outcome
        })
    }
}

impl Rules for TableRules {
    fn fill_defaults(&self, transaction: &Rc<Transaction>, row: &mut [Value]) -> Result<()> {
        self.as_owner(transaction, |context| {
            self.defaults.iter().try_for_each(|(at, default)| {
                default.eval(&[], context).map(|value| row[*at] = value)
            })
        })
    }

    fn check(&self, transaction: &Rc<Transaction>, row: &[Value]) -> Result<()> {
        self.as_owner(transaction, |context| self.checks.verify(context, row))
    }
}
