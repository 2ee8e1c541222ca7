//! Everything that a running statement can reach.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Privileges, TEMPORARY_PREFIX};
use wakeline_engine::{AdvisoryLocks, Connection, Engine, ExportedSnapshot, Transaction};
use wakeline_expr::{Environment, ExternalId, Nested};
use wakeline_settings::{MessageLevel, SessionSettings};
use wakeline_types::{Backend, Error, Oid, Result, Severity, SqlState, Timestamp};
use wakeline_value::{Style, TextEncoding, Type, Value};

use crate::Host;
use crate::ast::QualifiedName;
use crate::bind::Parameters;
use crate::dictionary::Dictionary;
use crate::functions::{Guard, SESSION_FUNCTIONS};
use crate::listening::Listening;
use crate::output::Format;
use crate::portal::Portals;
use crate::prepared::PreparedStatements;
use crate::rules::{KnownRules, PendingChecks};
use crate::session::TransactionTimer;

/// The name by which a session refers to its own schema of temporary objects.
pub const OWN_TEMPORARY: &str = "pg_temp";

pub struct Context {
    /// The `Rc` is cloned only for the length of a call, so that a write can evaluate expressions
    /// as it goes. This field comes first so that it is dropped, and rolled back, before the
    /// connection.
    pub transaction: Option<Rc<Transaction>>,
    pub advisory_locks: AdvisoryLocks,
    pub exported_snapshots: Vec<ExportedSnapshot>,
    /// Whether the transaction had a savepoint when the statement began.
    pub has_savepoint: bool,
    pub portals: Portals,
    pub prepared: PreparedStatements,
    pub rules: KnownRules,
    pub pending_checks: PendingChecks,
    pub listening: Listening,
    pub temporary: Temporary,
    /// The parameters of the statement that is being bound.
    pub parameters: Parameters,
    pub connection: Connection,
    pub engine: Arc<Engine>,
    pub backend: Arc<Backend>,
    pub host: Arc<dyn Host>,
    pub settings: SessionSettings,
    /// The role whose stored expression a subscription's worker is evaluating.
    pub standing_in_for: Option<Oid>,
    pub style: Style,
    /// The `TimeZone` that `style` was made from.
    styled_zone: String,
    pub transaction_start: Timestamp,
    pub transaction_timer: TransactionTimer,
    pub query_start: Timestamp,
    /// The last value that each sequence gave this session, for `currval`.
    pub sequence_values: HashMap<Oid, i64>,
    pub last_sequence: Option<Oid>,
    /// Whether the statement is the only one in its transaction.
    pub runs_alone: bool,
    /// Whether the statement that is being planned is for `EXPLAIN ANALYZE`.
    pub is_measuring: bool,
    /// Counts the rows that filters have tested, as a measure of work that is the same on every run.
    pub tested_rows: u64,
    pub origin: Option<crate::functions::SessionOrigin>,
    /// Notices that have not yet been sent to the client.
    pub notices: Vec<Error>,
}

/// A session's temporary objects.
#[derive(Default)]
pub struct Temporary {
    /// The id of their schema. It may be that of one whose creation was rolled back.
    pub schema: Option<Oid>,
    /// The tables that each commit empties or drops.
    pub on_commit: BTreeSet<Oid>,
}

impl Context {
    pub fn new(connection: Connection, host: Arc<dyn Host>, settings: SessionSettings) -> Context {
        let catalog = connection.engine().current_catalog();
        let style = connection.database().map(|id| catalog.style_of(id)).unwrap_or_default();
        Context {
            transaction: None,
            advisory_locks: AdvisoryLocks::new(
                connection.engine().transactions().clone(),
                connection.backend().pid,
            ),
            exported_snapshots: Vec::new(),
            has_savepoint: false,
            portals: Portals::default(),
            prepared: PreparedStatements::default(),
            rules: KnownRules::default(),
            pending_checks: PendingChecks::default(),
            listening: Listening::default(),
            temporary: Temporary::default(),
            parameters: Parameters::None,
            engine: connection.engine().clone(),
            backend: connection.backend().clone(),
            connection,
            host,
            settings,
            standing_in_for: None,
            style,
            styled_zone: "UTC".into(),
            transaction_start: Timestamp::now(),
            transaction_timer: TransactionTimer::default(),
            query_start: Timestamp::now(),
            sequence_values: HashMap::new(),
            last_sequence: None,
            runs_alone: false,
            is_measuring: false,
            tested_rows: 0,
            origin: None,
            notices: Vec::new(),
        }
    }

    pub fn transaction(&self) -> Result<Rc<Transaction>> {
        let none = || Error::new(SqlState::INTERNAL_ERROR, "a statement ran outside a transaction");
        self.transaction.clone().ok_or_else(none)
    }

    /// Refuses a transaction that has written. PostgreSQL does too, because its slot would wait for
    /// ever for that transaction to end.
    pub fn check_may_create_logical_slot(&self) -> Result<()> {
        if self.transaction.as_ref().is_some_and(|open| open.assigned_xid().is_some()) {
            let message =
                "cannot create logical replication slot in transaction that has performed writes";
            return Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message)
                .hint("Commit first, or create the slot before the first write."));
        }
        Ok(())
    }

    pub fn with_parameters<T>(
        &mut self,
        parameters: Parameters,
        bind: impl FnOnce(&mut Context) -> T,
    ) -> T {
        let outer = std::mem::replace(&mut self.parameters, parameters);
        let bound = bind(self);
        self.parameters = outer;
        bound
    }

    /// Reads a value that the client sent, with any text in `encoding`. A null has no bytes.
    pub fn read_value(
        &mut self,
        ty: Type,
        format: Format,
        encoding: TextEncoding,
        bytes: Option<&[u8]>,
    ) -> Result<Value> {
        match (bytes, format) {
            (None, _) => Ok(Value::Null),
            (Some(bytes), Format::Text) if ty.is_looked_up() => {
                self.look_up(ty, &encoding.decode(bytes)?)
            }
            (Some(bytes), Format::Binary) if ty.user_type().is_some() => self
                .resolve_labels(ty, Value::parse_binary(ty, &encoding.decode_binary(ty, bytes)?)?),
            (Some(bytes), Format::Binary) if ty.is_looked_up() => {
                self.look_up(ty, &Value::parse_binary(Type::Oid, bytes)?.to_text(&self.style))
            }
            (Some(bytes), Format::Text) => Value::parse(ty, &encoding.decode(bytes)?, &self.style),
            (Some(bytes), Format::Binary) => {
                Value::parse_binary(ty, &encoding.decode_binary(ty, bytes)?)
            }
        }
    }

    /// Updates the state that is derived from the settings.
    pub fn follow_settings(&mut self) {
        let settings = self.settings.current();
        if settings.time_zone != self.styled_zone {
            let casing = self.style.casing;
            self.style = Style::in_zone(settings.zone());
            self.style.casing = casing;
            self.styled_zone.clone_from(&settings.time_zone);
        }
        self.style.dates = settings.date_style;
        self.style.forms = settings.forms();
        self.style.encoding = settings.client_encoding;
        self.backend.activity().application_name.clone_from(&settings.application_name);
        if let Some(transaction) = &self.transaction {
            transaction.set_lock_timeout(settings.lock_timeout);
        }
        self.transaction_timer.follow(&self.backend, settings.transaction_timeout);
    }

    pub fn notice(&mut self, code: SqlState, message: impl Into<String>) {
        self.tell(MessageLevel::Notice, Error::new(code, message).severity(Severity::Notice));
    }

    pub fn warn(&mut self, code: SqlState, message: impl Into<String>) {
        self.tell(MessageLevel::Warning, Error::new(code, message).severity(Severity::Warning));
    }

    pub fn tell(&mut self, level: MessageLevel, notice: Error) {
        /// The most notices kept between two rows of output. A statement with no output may raise
        /// one for every row that it reads.
        const PENDING_MAX: usize = 1000;
        if level >= self.settings.current().client_min_messages && self.notices.len() < PENDING_MAX
        {
            self.notices.push(notice);
        }
    }

    /// The schemas to search for an unqualified name, without the ones on which the user lacks
    /// `USAGE`. The schemas need not exist.
    pub fn search_path(&self) -> Vec<String> {
        let user = self.settings.identity().current();
        let resolve = |schema: String| if schema == "$user" { user.name.clone() } else { schema };
        let schemas = self.settings.current().search_schemas().into_iter().map(resolve);
        schemas
            .filter(|it| self.require_on_schema(user.id, it, Privileges::USAGE).is_ok())
            .collect()
    }

    /// The name of the session's schema of temporary objects, if it has one.
    pub fn temporary_schema(&self) -> Option<String> {
        let id = self.temporary.schema?;
        self.catalog(|catalog| catalog.object(id)).map(|_| format!("{TEMPORARY_PREFIX}{id}"))
    }

    /// The schemas to search for the relation or the type `name`, in order.
    pub fn schemas_for(&self, name: &QualifiedName) -> Vec<String> {
        match name.schema.as_deref() {
            Some(OWN_TEMPORARY) => self.temporary_schema().into_iter().collect(),
            Some(schema) => vec![schema.to_owned()],
            None => self.temporary_schema().into_iter().chain(self.search_path()).collect(),
        }
    }

    pub fn refuse_on_standby(&self, command: &str) -> Result<()> {
        if self.engine.in_recovery() {
            let message = format!("cannot execute {command} during recovery");
            return Err(Error::new(SqlState::READ_ONLY_SQL_TRANSACTION, message));
        }
        Ok(())
    }

    pub fn database_name(&self, id: Oid) -> Option<String> {
        self.engine.current_catalog().database(id).map(|database| database.name.clone())
    }
}

impl Environment for Context {
    fn style(&self) -> &Style {
        &self.style
    }

    fn backend(&self) -> &Backend {
        &self.backend
    }

    fn call(&mut self, function: ExternalId, arguments: &[Value]) -> Result<Value> {
        let called = &SESSION_FUNCTIONS.all()[function.0];
        Guard::at(function.0).map_or(Ok(()), |guard| guard.check(self, called.signature.name))?;
        (called.body)(self, arguments)
    }

    fn look_up(&self, ty: Type, text: &str) -> Result<Value> {
        match ty.user_type() {
            Some(_) => self.read_labels(ty, text),
            None => Dictionary::of(self)?.look_up(ty, text),
        }
    }

    fn subquery(&mut self, query: &Nested, operands: &[Value]) -> Result<Value> {
        let foreign = || Error::new(SqlState::INTERNAL_ERROR, "a subquery has no plan");
        crate::execute::answer(self, query.0.downcast_ref().ok_or_else(foreign)?, operands)
    }
}
