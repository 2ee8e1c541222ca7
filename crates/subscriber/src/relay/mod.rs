//! `wakeline start --relay`: a subscription that logs what its source says, for consumers of its own.
//!
//! ```text
//! source's slot --> intake --> the log, and each table's copy
//!                      `--> backlog --> copier  <-- a temporary slot's snapshot
//! source's catalog --> watcher --starts--'
//! ```
//!
//! Invariants:
//! - Which changes are streamed depends on the source alone. A copy only supplies a large value that
//!   an update left out, and only if it is sure of that value.
//! - A mirror's definition is that of the last description, whenever a change of it is logged.
//! - A copy is current only if a survey that saw its last description has found its fingerprint.
//! - Mirrors change only between the source's transactions, or within the one that describes them.
//!
//! This file sets a relay up. The subscription, its mirrors and the publications are one commit, and the
//! slot on the source is named after this cluster. An interrupted set-up is therefore recognised by its
//! slot, and redone.

mod backlog;
mod comparison;
mod copier;
mod editor;
mod intake;
mod progress;
mod rows;
mod session;
mod shape;
mod source;
mod status;
mod survey;
mod upgrade;
mod watcher;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::{SUPERUSER_ID, Subscription, SubscriptionOptions};
use wakeline_engine::{Connection, Engine, TransactionOptions};
use wakeline_settings::{ConnInfo, SynchronousCommit};
use wakeline_sql::subscriptions::{Alteration, NewSubscription};
use wakeline_sql::{ApplySession, SessionFactory, Statements};
use wakeline_types::{Backend, BackendKind, Error, Lsn, Oid, Pid, Result, SqlState};

use self::editor::Editor;
pub(crate) use self::intake::run as take_in;
use self::source::Source;
pub use self::status::{Findings, MirrorStatus, SourceLag};
pub(crate) use self::upgrade::{needs_upgrade, upgrade};
use crate::Subscriber;
use crate::catalog::table_named;
use crate::client::{quote_literal, quote_name};
use crate::commands::Caller;
use crate::worker::{into_owned, spawn};

/// The name that a relay's subscription is given. A user may rename it.
const SUBSCRIPTION: &str = "relay";
const SLOT_PREFIX: &str = "wakeline_relay_";
/// How long a change of publications waits for a stream that does not move.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(10);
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
    let all = engine.current_catalog().subscriptions();
    all.into_iter().find(|each| each.options.relay || needs_upgrade(each))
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
        let slot = format!("{SLOT_PREFIX}{}", engine.wal().segments().system());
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
        self.adopt_output_settings(database, id, &source);
        let options = SubscriptionOptions {
            slot_name: Some(slot.clone()),
            failover: source.has_failover_slots.then_some(true),
            relay: true,
            ..SubscriptionOptions::default()
        };
        let Relay { conninfo, publications } = relay;
        let new = NewSubscription {
            name: SUBSCRIPTION,
            owner: SUPERUSER_ID,
            conninfo,
            publications,
            options: &[],
        };
        let outcome = self.commit(id, |caller| {
            let subscription = &caller.create_with(&new, options)?;
            // The tables are there from the start, for consumers that list them before they make a slot.
            let survey = Source::survey(relay, subscription, self.backend)?;
            let editor =
                &mut Editor { sql: caller.sql, transaction: &caller.transaction, subscription };
            editor.follow_survey(&survey, |_| false)?;
            source::require_no_conflict(&editor.conflicts(&survey))
        });
        outcome.inspect_err(|_| drop(Source::drop_slot(relay, &slot, self.backend)))
    }

    fn update(&self, subscription: &Subscription, database: &str) -> Result<()> {
        let engine = &self.subscriber.engine;
        let relay = self.relay;
        if engine.admission().database_named(database).ok() != Some(subscription.database) {
            let message = format!("this directory relays another database than \"{database}\"");
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Correct --relay, or name an empty directory."));
        }
        let is_moved = subscription.conninfo != relay.conninfo;
        let is_republished = subscription.publications != relay.publications;
        if !is_moved && !is_republished {
            return Ok(());
        }
        Source::require_slot(relay, subscription.options.slot_name.as_deref(), self.backend)?;
        let reconnect = |caller: &mut Caller<'_>| {
            // An upgrade must not be under way, nor the workers go on with the old options.
            caller.alter(&subscription.name, &Alteration::Connection(&subscription.conninfo))?;
            self.subscriber.stop_workers(subscription.id, self.backend)?;
            caller.alter(&subscription.name, &Alteration::Connection(&relay.conninfo)).map(drop)
        };
        if !is_republished {
            return self.commit(subscription.database, reconnect);
        }
        let wanted =
            &Subscription { publications: relay.publications.clone(), ..subscription.clone() };
        let survey = Source::survey(relay, wanted, self.backend)?;
        source::require_no_conflict(&survey.catalog.conflicts)?;
        if is_moved {
            self.commit(subscription.database, reconnect)?;
        }
        self.catch_up(subscription, survey.position)?;
        self.commit(subscription.database, |caller| {
            reconnect(caller)?;
            caller.alter(&wanted.name, &Alteration::SetPublications(&relay.publications, &[]))?;
            let transaction = &caller.transaction;
            Editor { sql: caller.sql, transaction, subscription: wanted }
                .save_publications(&survey.catalog.publications)
        })
    }

    /// Lets the stream reach `position` under its old publications, if it can. PostgreSQL 15 to 17 fail
    /// on a change that is older than a publication which the stream names.
    fn catch_up(&self, subscription: &Subscription, position: Lsn) -> Result<()> {
        let shared = self.subscriber.shared_state(subscription.id);
        let mut reached = None;
        while subscription.enabled && reached.replace(shared.applied()) != Some(shared.applied()) {
            let deadline = Instant::now() + CATCH_UP_PATIENCE;
            shared.await_applied(position, self.backend, Some(deadline))?;
            if shared.has_applied(position) {
                break;
            }
        }
        Ok(())
    }

    /// Has values printed here as the source prints them for a consumer that sets nothing.
    fn adopt_output_settings(&self, database: &str, id: Oid, source: &Source) {
        for (name, value) in &source.output_settings {
            let (database, quoted) = (quote_name(database), quote_literal(value));
            let statement = format!("ALTER DATABASE {database} SET {name} = {quoted}");
            let run = |caller: &mut Caller<'_>| caller.sql.execute(&caller.transaction, &statement);
            if let Err(error) = self.commit(id, run) {
                tracing::warn!("the relay cannot print values with the source's {name}: {error}");
            }
        }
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

    fn row_filter(
        &mut self,
        transaction: &Rc<wakeline_engine::Transaction>,
        table: &wakeline_catalog::Table,
        text: &str,
    ) -> Result<wakeline_catalog::Filter> {
        self.0.row_filter(transaction, table, text)
    }

    fn tell(&mut self, notice: Error) {
        match notice.severity {
            wakeline_types::Severity::Notice => tracing::info!("{}", notice.message),
            _ => self.0.tell(notice),
        }
    }
}
