//! `wakeline start --relay`: a subscription that makes its own tables, and publishes them again.
//!
//! The subscription, its tables and the publications are one commit, and the slot on the source is
//! named after this cluster. So a set-up that was cut short is known by its slot, and is begun again.

mod progress;
mod source;

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Handle, SUPERUSER_ID, Subscription};
use wakeline_engine::{Connection, Engine, TransactionOptions};
use wakeline_settings::{ConnInfo, SynchronousCommit};
use wakeline_types::{Backend, BackendKind, Error, Oid, Pid, Result, SqlState};

use self::source::Source;
use crate::client::quote_name;
use crate::commands::{Alteration, Caller, NewSubscription};
use crate::members::table_named;
use crate::worker::{sole, spawn};
use crate::{Language, Statements, Subscriber, subscriptions};

/// The name of a relay's subscription.
const SUBSCRIPTION: &str = "relay";
const KIND: BackendKind = BackendKind::Worker("relay");

#[derive(Clone)]
pub struct Relay {
    /// As it was written, with any password.
    pub conninfo: String,
    pub publications: Vec<String>,
}

impl Relay {
    /// Fails, naming all that is missing, unless the source can be relayed. It changes nothing.
    pub fn check(&self) -> Result<()> {
        Source::inspect(self, None, &Backend::new(Pid(0), KIND)).map(drop)
    }

    /// Makes the subscription, or brings it into line, and from then on logs how the copy goes. Once
    /// it exists, an unchanged relay starts without its source, so that consumers can still read.
    pub fn establish(&self, subscriber: &Arc<Subscriber>, language: &dyn Language) -> Result<()> {
        let engine = &subscriber.engine;
        if engine.in_recovery() {
            tracing::info!("this server is a standby, and will relay if it is promoted");
            return Ok(());
        }
        let backend = engine.backends().register(KIND)?;
        let setup = Setup { relay: self, subscriber, language, backend: &backend };
        let database = ConnInfo::parse(&self.conninfo)?.with_environment()?.database().to_owned();
        match existing(engine) {
            Some(subscription) => setup.amend(&subscription, &database)?,
            None => setup.create(&database)?,
        }
        let (subscriber, Some(subscription)) = (subscriber.clone(), existing(engine)) else {
            return Ok(());
        };
        let report = move || progress::report(&subscriber, &subscription, &database);
        spawn(std::thread::Builder::new().name("relay".into()), report).map(drop)
    }
}

fn existing(engine: &Engine) -> Option<Arc<Subscription>> {
    subscriptions(engine.current_catalog()).into_iter().find(|each| each.name == SUBSCRIPTION)
}

struct Setup<'a> {
    relay: &'a Relay,
    subscriber: &'a Arc<Subscriber>,
    language: &'a dyn Language,
    backend: &'a Arc<Backend>,
}

impl Setup<'_> {
    fn create(&self, database: &str) -> Result<()> {
        let (engine, relay) = (&self.subscriber.engine, self.relay);
        let slot = format!("wakeline_relay_{}", engine.wal().segments().system());
        let source = Source::inspect(relay, Some(&slot), self.backend)?;
        source.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if engine.admission().database_named(database).is_err() {
            let any = engine.current_catalog().databases().first().map_or(Oid(0), |first| first.id);
            self.commit(any, |caller| {
                let create = format!("CREATE DATABASE {}", quote_name(database));
                caller.sql.execute(&caller.transaction, &create)
            })?;
        }
        let id = engine.admission().database_named(database)?;
        let is_here = |(schema, name): &&(String, String)| {
            table_named(engine.current_catalog(), id, schema, name).is_some()
        };
        if let Some((schema, name)) = source.tables.iter().find(is_here) {
            let message =
                format!("table \"{schema}.{name}\" is already in database \"{database}\"");
            return Err(Error::new(SqlState::DUPLICATE_TABLE, message)
                .detail("A relay makes its own tables, and would copy the rows a second time.")
                .hint("Drop the table, or name an empty directory."));
        }
        let mut options = vec![("create_tables", "true"), ("slot_name", &slot)];
        options.extend(source.has_failover_slots.then_some(("failover", "true")));
        let written = |(name, value): (&str, &str)| (name.to_owned(), Some(value.to_owned()));
        let options: Vec<_> = options.into_iter().map(written).collect();
        self.commit(id, |caller| {
            self.publish(caller)?;
            caller.create(&NewSubscription {
                name: SUBSCRIPTION,
                owner: SUPERUSER_ID,
                conninfo: &relay.conninfo,
                publications: &relay.publications,
                options: &options,
            })
        })
    }

    fn amend(&self, subscription: &Subscription, database: &str) -> Result<()> {
        let (engine, relay) = (&self.subscriber.engine, self.relay);
        if engine.admission().database_named(database).ok() != Some(subscription.database) {
            let message = format!("this directory relays another database than \"{database}\"");
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Correct --relay, or name an empty directory."));
        }
        let moved = subscription.conninfo != relay.conninfo;
        let widened = subscription.publications != relay.publications;
        if !moved && !widened {
            return Ok(());
        }
        Source::require_slot(relay, subscription.options.slot_name.as_deref(), self.backend)?;
        self.commit(subscription.database, |caller| {
            caller.alter(SUBSCRIPTION, &Alteration::Connection(&relay.conninfo))?;
            if widened {
                self.publish(caller)?;
                caller
                    .alter(SUBSCRIPTION, &Alteration::SetPublications(&relay.publications, &[]))?;
            }
            Ok(())
        })
    }

    /// So that a consumer of the source needs only another host to be a consumer here.
    fn publish(&self, caller: &mut Caller<'_>) -> Result<()> {
        for name in &self.relay.publications {
            let database = caller.transaction.database();
            let handle = Handle::Publication { database, name: name.clone() };
            if caller.transaction.catalog(|catalog| catalog.find(handle)).is_none() {
                let create = format!("CREATE PUBLICATION {} FOR ALL TABLES", quote_name(name));
                caller.sql.execute(&caller.transaction, &create)?;
            }
        }
        Ok(())
    }

    fn commit(
        &self,
        database: Oid,
        work: impl FnOnce(&mut Caller<'_>) -> Result<()>,
    ) -> Result<()> {
        let (subscriber, backend) = (self.subscriber.clone(), self.backend.clone());
        let session = Subscription {
            id: Oid::default(),
            database,
            name: SUBSCRIPTION.to_owned(),
            owner: SUPERUSER_ID,
            origin: Oid::default(),
            conninfo: String::new(),
            publications: Vec::new(),
            enabled: false,
            skip: None,
            options: Default::default(),
        };
        let mut sql = Quiet(self.language.open(&backend, &session)?);
        let connection =
            Connection::new(subscriber.engine.clone(), backend.clone(), Some(database))?;
        let transaction = Rc::new(connection.begin(TransactionOptions::default())?);
        transaction.begin_statement();
        let mut caller =
            Caller { subscriber, backend, transaction, in_block: false, sql: &mut sql };
        work(&mut caller)?;
        // No standby can have connected yet, so waiting for one would never end.
        sole(caller.transaction).commit(SynchronousCommit::Local)
    }
}

/// Logs a notice as news, where a worker's session would warn.
struct Quiet(Box<dyn crate::Interpreter>);

impl Statements for Quiet {
    fn execute(
        &mut self,
        transaction: &Rc<wakeline_engine::Transaction>,
        text: &str,
    ) -> Result<()> {
        self.0.execute(transaction, text)
    }

    fn tell(&mut self, notice: Error) {
        match notice.severity {
            wakeline_types::Severity::Notice => tracing::info!("{}", notice.message),
            _ => self.0.tell(notice),
        }
    }
}
