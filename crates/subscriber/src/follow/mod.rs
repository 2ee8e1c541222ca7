//! The `create_tables` option: keeps a table in step with the publisher's relation messages.
//!
//! A relation message gives only names, types and the replica identity. The rest is read from the
//! publisher's catalog, which may by now be ahead of the stream.

mod columns;
mod keys;

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Object, Table};
use wakeline_engine::Transaction;
use wakeline_sql::Statements;
use wakeline_types::{Error, Result, Severity, SqlState};

use crate::catalog::subscribed_table;
use crate::create_tables::qualified;
use crate::message::RemoteRelation;
use crate::publisher::Publisher;
use crate::worker::Job;

struct Follower<'a> {
    job: &'a Job,
    sql: &'a mut dyn Statements,
    transaction: &'a Rc<Transaction>,
    /// The table's definition after the last `ALTER TABLE`.
    table: Arc<Table>,
    remote: &'a RemoteRelation,
    /// Connected on first use, since most relation messages need no query.
    publisher: Option<Publisher>,
}

/// Adds the columns that `table` lacks. A table that the subscription created also gets the
/// publisher's column names, types and keys. Returns the new definition.
pub(crate) fn follow(
    job: &Job,
    sql: &mut dyn Statements,
    transaction: &Rc<Transaction>,
    table: &Arc<Table>,
    remote: &RemoteRelation,
) -> Result<Arc<Table>> {
    let entry =
        transaction.catalog(|catalog| subscribed_table(catalog, job.subscription.id, table.id));
    // With `ddl`, the stream itself carries each schema change.
    let own = entry.filter(|entry| entry.created && !job.subscription.options.ddl);
    let mut follower =
        Follower { job, sql, transaction, table: table.clone(), remote, publisher: None };
    follower.follow_columns(own.as_deref())?;
    if own.is_some() {
        follower.follow_identity()?;
    }
    Ok(follower.table)
}

impl Follower<'_> {
    fn publisher(&mut self) -> Result<&mut Publisher> {
        let subscription = &self.job.subscription;
        let connect = || Publisher::connect(subscription, &subscription.name, self.job.backend());
        let publisher = self.publisher.take().map_or_else(connect, Ok)?;
        Ok(self.publisher.insert(publisher))
    }

    fn alter(&mut self, action: &str) -> Result<()> {
        let name = qualified(&self.table.schema, &self.table.name);
        self.sql.execute(self.transaction, &format!("ALTER TABLE {name} {action}"))?;
        let now = self.transaction.catalog(|catalog| catalog.object(self.table.id));
        if let Some(now) = now.and_then(Object::into_table) {
            self.table = now;
        }
        Ok(())
    }

    /// Tries an `ALTER TABLE` action. If the local rows or types do not allow it, rolls it back and
    /// returns the error as a value.
    fn attempt(&mut self, action: &str) -> Result<Option<Error>> {
        let savepoint = self.transaction.savepoint();
        match self.alter(action) {
            Ok(()) => Ok(None),
            Err(error) if matches!(&error.code.as_str()[..2], "0A" | "22" | "23" | "42" | "54") => {
                self.transaction.roll_back_to(&savepoint);
                Ok(Some(error))
            }
            Err(error) => Err(error),
        }
    }

    fn warn(&mut self, message: String, detail: &str) {
        let warning = Error::new(SqlState::WARNING, message).detail(detail);
        let warning = warning.hint("Update those rows on the publisher, to have them sent.");
        self.sql.tell(warning.severity(Severity::Warning));
    }
}
