//! What a subscription needs from SQL, which is a later layer.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Subscription, Table};
use wakeline_engine::Transaction;
use wakeline_types::{Backend, Error, Result};
use wakeline_value::Value;

pub trait SessionFactory: Send + Sync {
    /// A session for a worker of `subscription`, on the worker's own thread.
    fn open(
        &self,
        backend: &Arc<Backend>,
        subscription: &Subscription,
    ) -> Result<Box<dyn ApplySession>>;

    /// The stack that such a thread needs.
    fn stack_bytes(&self) -> usize;
}

/// A client's session, or a worker's.
pub trait Statements {
    /// Runs statements that return no rows.
    fn execute(&mut self, transaction: &Rc<Transaction>, text: &str) -> Result<()>;

    /// Passes a notice or a warning to the client, or else to the log.
    fn tell(&mut self, notice: Error);
}

pub trait ApplySession: Statements {
    /// Binds the checks of `table`, and the defaults of its columns at the positions `unsent`.
    fn rules(&self, table: &Arc<Table>, unsent: &[usize]) -> Result<Box<dyn Rules>>;
}

pub trait Rules {
    fn fill_defaults(&self, transaction: &Rc<Transaction>, row: &mut [Value]) -> Result<()>;

    fn check(&self, transaction: &Rc<Transaction>, row: &[Value]) -> Result<()>;
}
