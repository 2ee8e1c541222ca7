//! `wakeline start --relay`: a subscription that creates its own tables, and publishes them again.
//!
//! The subscription, its tables and the publications are one commit, and the slot on the source is
//! named after this cluster. An interrupted set-up is therefore recognised by its slot, and redone.

mod progress;
mod source;

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Handle, SUPERUSER_ID, Subscription};
use wakeline_engine::{Connection, Engine, TransactionOptions};
use wakeline_settings::{ConnInfo, SynchronousCommit};
use wakeline_sql::subscriptions::{Alteration, NewSubscription};
use wakeline_sql::{ApplySession, SessionFactory, Statements};
use wakeline_types::{Backend, BackendKind, Error, Oid, Pid, Result, SqlState};

use self::source::Source;
use crate::Subscriber;
use crate::catalog::table_named;
use crate::client::quote_name;
use crate::commands::Caller;
use crate::worker::{into_owned, spawn};

/// The name of a relay's subscription.
const SUBSCRIPTION: &str = "relay";
const KIND: BackendKind = BackendKind::Worker("relay");

#[derive(Clone)]
pub struct Relay {
    /// The connection string as the user wrote it, including any password.
    pub conninfo: String,
    pub publications: Vec<String>,
}

impl Relay {
    /// Checks that the source can be relayed, and changes nothing. The error lists every problem.
    pub fn check(&self) -> Result<()> {
        Source::inspect(self, None, &Backend::new(Pid(0), KIND)).map(drop)
    }

    /// Creates or updates the subscription, and then logs the progress of the copy. An existing
    /// relay with unchanged options starts without contacting its source, so that consumers can
    /// still read.
    pub fn establish(
        &self,
        subscriber: &Arc<Subscriber>,
        sessions: &dyn SessionFactory,
    ) -> Result<()> {
        let engine = &subscriber.engine;
        if engine.in_recovery() {
            tracing::info!("this server is a standby, and will relay if it is promoted");
            return Ok(());
        }
        let backend = engine.backends().register(KIND)?;
        let setup = Setup { relay: self, subscriber, sessions, backend: &backend };
        let database = ConnInfo::parse(&self.conninfo)?.with_environment()?.database().to_owned();
        match existing(engine) {
            Some(subscription) => setup.update(&subscription, &database)?,
            None => setup.create(&database)?,
        }
        let Some(subscription) = existing(engine) else { return Ok(()) };
        let subscriber = subscriber.clone();
        let report = move || progress::report(&subscriber, &subscription, &database);
        spawn(std::thread::Builder::new().name("relay".into()), report).map(drop)
    }
}

fn existing(engine: &Engine) -> Option<Arc<Subscription>> {
    engine.current_catalog().subscriptions().into_iter().find(|each| each.name == SUBSCRIPTION)
}

struct Setup<'a> {
    relay: &'a Relay,
    subscriber: &'a Arc<Subscriber>,
    sessions: &'a dyn SessionFactory,
    backend: &'a Arc<Backend>,
}

impl Setup<'_> {
    fn create(&self, database: &str) -> Result<()> {
        let engine = &self.subscriber.engine;
        let relay = self.relay;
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

    fn update(&self, subscription: &Subscription, database: &str) -> Result<()> {
        let engine = &self.subscriber.engine;
        let relay = self.relay;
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

    /// Creates publications with the source's names, so that a consumer of the source only has to
    /// change its host to read from the relay.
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
        let subscriber = self.subscriber.clone();
        let backend = self.backend.clone();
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
        let mut sql = InfoNotices(self.sessions.open(&backend, &session)?);
        let connection =
            Connection::new(subscriber.engine.clone(), backend.clone(), Some(database))?;
        let transaction = Rc::new(connection.begin(TransactionOptions::default())?);
        transaction.begin_statement();
        let mut caller =
            Caller { subscriber, backend, transaction, in_block: false, sql: &mut sql };
        work(&mut caller)?;
        // No standby can have connected yet, so waiting for one would never end.
        into_owned(caller.transaction).commit(SynchronousCommit::Local)
    }
}

/// Logs notices at the info level. A worker's session would log them as warnings.
struct InfoNotices(Box<dyn ApplySession>);

impl Statements for InfoNotices {
    fn execute(
        &mut self,
        transaction: &Rc<wakeline_engine::Transaction>,
        text: &str,
    ) -> Result<()> {
        self.0.execute(transaction, text)
    }

    fn adopt(
        &mut self,
        transaction: &Rc<wakeline_engine::Transaction>,
        old: &Arc<wakeline_catalog::Table>,
        new: wakeline_catalog::Table,
    ) -> Result<()> {
        self.0.adopt(transaction, old, new)
    }

    fn tell(&mut self, notice: Error) {
        match notice.severity {
            wakeline_types::Severity::Notice => tracing::info!("{}", notice.message),
            _ => self.0.tell(notice),
        }
    }
}
