//! `CREATE`, `ALTER` and `DROP SUBSCRIPTION`.
//!
//! Each command locks the subscription, and makes its supervisor wait for that lock. The workers
//! therefore see a change when it commits, and never see one that is rolled back.

mod alter;
mod options;
mod tables;

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Handle, Object, Subscription, SubscriptionOptions};
use wakeline_engine::{LockMode, Transaction};
use wakeline_settings::ConnInfo;
use wakeline_slots::SlotName;
use wakeline_sql::Statements;
use wakeline_sql::origins::{self, change_origin};
use wakeline_sql::subscriptions::NewSubscription;
use wakeline_types::{Backend, Error, Origin, Result, Severity, SourceOrigin, SqlState};

use self::options::{Options, syntax_error};
pub(crate) use self::tables::add_missing_tables;
use crate::Subscriber;
use crate::catalog::{origin_name, subscribed_tables_of};
use crate::publisher::{Publisher, explain, identify};

/// The subscriber, with the fields of the [`CommandSession`] that is running a command on it.
///
/// [`CommandSession`]: wakeline_sql::subscriptions::CommandSession
pub(crate) struct Caller<'a> {
    pub subscriber: Arc<Subscriber>,
    pub backend: Arc<Backend>,
    pub transaction: Rc<Transaction>,
    pub in_block: bool,
    pub sql: &'a mut dyn Statements,
}

impl Caller<'_> {
    pub fn create(&mut self, new: &NewSubscription<'_>) -> Result<()> {
        let options =
            SubscriptionOptions { slot_name: Some(new.name.to_owned()), ..Default::default() };
        self.create_with(new, options).map(drop)
    }

    /// Creates a subscription that has `options`, as far as `new` gives no others.
    pub fn create_with(
        &mut self,
        new: &NewSubscription<'_>,
        mut options: SubscriptionOptions,
    ) -> Result<Arc<Subscription>> {
        let [connect, enabled, create_slot, copy_data] = Options::read(new.options, |written| {
            written.change(&mut options)?;
            let [a, b, c, d] =
                ["connect", "enabled", "create_slot", "copy_data"].map(|it| written.flag(it));
            Ok([a?, b?, c?, d?])
        })?;
        let connect = connect.unwrap_or(true);
        let decide = |name: &str, given: Option<bool>, needs_slot: bool| {
            let exclusive = |other| {
                syntax_error(format!("{other} and {name} = true are mutually exclusive options"))
            };
            match given {
                Some(true) if !connect => Err(exclusive("connect = false")),
                Some(true) if needs_slot && options.slot_name.is_none() => {
                    Err(exclusive("slot_name = NONE"))
                }
                None if connect && needs_slot && options.slot_name.is_none() => Err(syntax_error(
                    format!("subscription with slot_name = NONE must also set {name} = false"),
                )),
                _ => Ok(given.unwrap_or(connect)),
            }
        };
        let enabled = decide("enabled", enabled, true)?;
        let create_slot = decide("create_slot", create_slot, true)?;
        let copy_data = decide("copy_data", copy_data, false)?;
        if create_slot {
            self.require_no_block("CREATE SUBSCRIPTION ... WITH (create_slot = true)")?;
            options.slot_name.iter().try_for_each(|name| SlotName::new(name).map(drop))?;
        }
        check_conninfo(new.conninfo)?;
        check_distinct(new.publications)?;

        let transaction = self.transaction.clone();
        let id = self.transaction.new_id()?;
        let subscription = Arc::new(Subscription {
            id,
            database: transaction.database(),
            name: new.name.to_owned(),
            owner: new.owner,
            origin: origins::add(&transaction, origin_name(id))?,
            conninfo: new.conninfo.to_owned(),
            publications: new.publications.to_vec(),
            enabled,
            skip: None,
            options,
        });
        transaction.create(Object::Subscription(subscription.clone()))?;
        if connect {
            self.set_up(&subscription, create_slot, copy_data)?;
        } else {
            let unconnected =
                Error::new(SqlState::WARNING, "subscription was created, but is not connected");
            self.warn(unconnected.hint("Create its slot, enable it, and refresh it."));
        }
        self.subscriber.wake_supervisor(id);
        Ok(subscription)
    }

    fn set_up(
        &mut self,
        subscription: &Subscription,
        create_slot: bool,
        copy_data: bool,
    ) -> Result<()> {
        let mut publisher = self.connect(subscription)?;
        let Some(slot) = subscription.options.slot_name.as_deref().filter(|_| create_slot) else {
            return self.refresh(&mut publisher, subscription, copy_data);
        };
        // Create the slot first, so that the table definitions are no older than its stream.
        let position = publisher.create_slot(slot, subscription.options.failover)?;
        let outcome = self.record_log(&mut publisher, subscription);
        let outcome = outcome.and_then(|()| self.refresh(&mut publisher, subscription, copy_data));
        if let Err(error) = outcome {
            // Drop the slot with a new connection and backend, since both may have been
            // interrupted.
            let backend = Backend::new(self.backend.pid, self.backend.kind);
            backend.set_statement_deadline(Some(std::time::Instant::now() + CLEANUP_TIMEOUT));
            let dropped = Publisher::connect(subscription, &subscription.name, &backend)
                .and_then(|mut publisher| publisher.drop_slot(slot));
            if let Err(cause) = dropped {
                let what = format!("replication slot \"{slot}\" is left on the publisher");
                self.warn(explain(SqlState::WARNING, &what, &cause));
            }
            return Err(error);
        }
        let id = subscription.origin;
        let name = origin_name(subscription.id).into();
        self.transaction.set_origin(Some(Origin {
            id,
            name,
            position: Some(position),
            time: None,
            relayed: subscription.options.relay.then_some(SourceOrigin::Local),
        }))?;
        self.notice(format!("created replication slot \"{slot}\" on publisher"));
        Ok(())
    }

    /// Records the cluster and timeline that a new slot's position refers to.
    fn record_log(&self, publisher: &mut Publisher, subscription: &Subscription) -> Result<()> {
        let log = identify(&mut publisher.client)?.0.to_stored();
        change_origin(&self.transaction, subscription.origin, |origin| origin.log = Some(log))
    }

    /// Returns whether the subscription existed.
    pub fn drop(&mut self, name: &str) -> Result<bool> {
        let Some(subscription) = self.lock(name)? else { return Ok(false) };
        if subscription.options.slot_name.is_some() {
            self.require_no_block("DROP SUBSCRIPTION")?;
        }
        let outcome = self.subscriber.stop_workers(subscription.id, &self.backend);
        let outcome = outcome.and_then(|()| self.remove(&subscription));
        self.subscriber.wake_supervisor(subscription.id);
        outcome.map(|()| true)
    }

    fn remove(&mut self, subscription: &Arc<Subscription>) -> Result<()> {
        let transaction = self.transaction.clone();
        for entry in transaction.catalog(|catalog| subscribed_tables_of(catalog, subscription.id)) {
            transaction.remove(&Object::SubscribedTable(entry))?;
        }
        transaction.remove(&Object::Subscription(subscription.clone()))?;
        self.subscriber.active_origins.drop_origin(&transaction, &origin_name(subscription.id))?;
        let Some(slot) = &subscription.options.slot_name else { return Ok(()) };
        let mut publisher = self.connect(subscription).map_err(|error| {
            error.hint("To leave the slot there, use ALTER SUBSCRIPTION ... DISABLE, and then SET (slot_name = NONE).")
        })?;
        self.notice(match publisher.drop_slot(slot)? {
            true => format!("dropped replication slot \"{slot}\" on publisher"),
            false => format!("replication slot \"{slot}\" was already gone from the publisher"),
        });
        Ok(())
    }

    fn lock(&self, name: &str) -> Result<Option<Arc<Subscription>>> {
        let handle =
            Handle::Subscription { database: self.transaction.database(), name: name.to_owned() };
        let found = self.transaction.lock_named(&handle, LockMode::AccessExclusive)?;
        Ok(found.and_then(Object::into_subscription))
    }

    fn connect(&self, subscription: &Subscription) -> Result<Publisher> {
        Publisher::connect(subscription, &subscription.name, &self.backend)
    }

    /// Refuses a transaction block, for commands whose effect on the publisher cannot be rolled
    /// back.
    fn require_no_block(&self, command: &str) -> Result<()> {
        let message = format!("{command} cannot run inside a transaction block");
        if self.in_block {
            Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message))
        } else {
            Ok(())
        }
    }

    fn notice(&mut self, message: String) {
        self.sql
            .tell(Error::new(SqlState::SUCCESSFUL_COMPLETION, message).severity(Severity::Notice));
    }

    fn warn(&mut self, warning: Error) {
        self.sql.tell(warning.severity(Severity::Warning));
    }
}

/// How long a failed `CREATE SUBSCRIPTION` tries to drop the slot that it created.
const CLEANUP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

fn check_conninfo(text: &str) -> Result<()> {
    match ConnInfo::parse(text) {
        // Hide the parser's message, because the text that it quotes could be part of a password.
        Err(error) if error.code == SqlState::SYNTAX_ERROR => {
            Err(syntax_error("invalid connection string syntax")
                .hint("Write it as in 'host=localhost port=5432 user=postgres dbname=postgres'."))
        }
        outcome => outcome.map(drop),
    }
}

fn check_distinct(publications: &[String]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    publications.iter().find(|name| !seen.insert(*name)).map_or(Ok(()), |name| {
        let message = format!("publication name \"{name}\" used more than once");
        Err(Error::new(SqlState::DUPLICATE_OBJECT, message))
    })
}
