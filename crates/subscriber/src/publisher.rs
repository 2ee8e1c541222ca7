//! The queries and commands that a subscription sends to its publisher, which is Wakeline or
//! PostgreSQL 15 or later.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::{Subscription, TwoPhaseState};
use wakeline_decode::definitions::{SequenceDefinition, TableDefinition, from_json};
use wakeline_pgclient::Row;
use wakeline_settings::{ConnInfo, Settings};
use wakeline_types::{Backend, Error, Lsn, Oid, Result, SqlState, SystemId, TimelineId, WaitEvent};
use wakeline_value::{Style, Type, Typmod, Value};

use crate::client::{Client, quote_literal, quote_name};
use crate::fork_watch::ForkWatch;
use crate::message::{IdentityKind, RemoteColumn, RemoteRelation};
use crate::stream::ChangeStream;
use crate::system_identity::SystemIdentity;

pub(crate) const OLDEST_VERSION: u32 = 15;
const FIRST_WITH_ORIGIN: u32 = 16;
pub(crate) const FIRST_WITH_FAILOVER: u32 = 17;
/// This version is also the first that can change a slot's `two_phase`.
pub(crate) const FIRST_WITH_GENERATED_COLUMNS: u32 = 18;

/// How long to wait for a slot to be released by a reader that has just disconnected.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const RELEASE_POLL: Duration = Duration::from_millis(20);

pub(crate) struct Publisher {
    pub client: Client,
    pub subscription: Subscription,
}

/// The ways in which publishers' streams differ.
#[derive(Clone, Copy)]
pub(crate) struct Quirks {
    /// The publisher logs each acknowledgement, which advances its log a little.
    pub logs_acknowledgements: bool,
    /// The publisher reports every rollback to a savepoint in a streamed transaction. PostgreSQL
    /// does not if it had spilled the savepoint's changes to disk.
    pub reports_every_rollback: bool,
    /// The publisher sends every column of a key. PostgreSQL before 18 omits generated columns.
    pub sends_whole_keys: bool,
}

impl Quirks {
    pub const WAKELINE: Quirks = Quirks {
        logs_acknowledgements: true,
        reports_every_rollback: true,
        sends_whole_keys: true,
    };
}

/// A published table, with what is needed to copy it or to create one like it.
pub(crate) struct RemoteTable {
    pub id: Oid,
    pub relation: RemoteRelation,
    pub not_null: Vec<String>,
    /// The primary key's columns. Empty if there is no key, or if part of it is not published.
    pub primary_key: Vec<String>,
    /// The columns of the replica identity index. Empty if there is none.
    pub identity_index: Vec<String>,
    /// Each column's `attnum`.
    pub column_numbers: BTreeMap<String, u16>,
    pub expected_rows: Option<u64>,
    /// The `COPY` statement that returns the published rows and columns.
    pub copy_statement: String,
}

/// The value that a new column has in the rows that existed before it was added.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FirstValue {
    /// The value in text format, or `None` for null.
    Known(Option<String>),
    /// The value may differ from row to row.
    Unknown,
}

/// The worker that reads a stream, which decides the stream's options.
#[derive(Clone, Copy)]
pub(crate) enum Reader {
    Apply { binary: bool, streaming: bool },
    Sync,
    Relay,
}

impl Publisher {
    /// Opens a replication connection. `name` is its `application_name`, unless the connection
    /// string sets one.
    pub fn connect(
        subscription: &Subscription,
        name: &str,
        backend: &Arc<Backend>,
    ) -> Result<Publisher> {
        let connected = Publisher::connect_where(subscription, name, backend, |_| Ok(()));
        connected.map(|(publisher, ())| publisher)
    }

    /// Like [`connect`](Self::connect), but to the first server that `examine` accepts. If no
    /// server is usable and `examine` refused any, its first refusal is the error.
    pub fn connect_where<T>(
        subscription: &Subscription,
        name: &str,
        backend: &Arc<Backend>,
        mut examine: impl FnMut(&mut Client) -> Result<T>,
    ) -> Result<(Publisher, T)> {
        let mut info = ConnInfo::parse(&subscription.conninfo)?;
        info.set("replication", "database")?;
        info.set("fallback_application_name", name)?;
        let mut finding = None;
        let mut refusal = None;
        let connected = Client::connect_where(&info, backend, |client| {
            client.prepare_session()?;
            let examined = examine(client).map(|found| finding = Some(found));
            examined.map_err(|error| {
                let passed_over = Error::new(SqlState::UNABLE_TO_CONNECT, error.message.clone());
                refusal.get_or_insert(error);
                passed_over
            })
        });
        let client = connected.map_err(|error| match (error.code, refusal) {
            (SqlState::QUERY_CANCELED, _) => error,
            _ if error.is_fatal() => error,
            (_, Some(refusal)) => refusal,
            (_, None) => {
                let name = &subscription.name;
                let what = format!("subscription \"{name}\" could not connect to the publisher");
                explain(SqlState::CONNECTION_FAILURE, &what, &error)
            }
        })?;
        let publisher = Publisher { client, subscription: subscription.clone() };
        publisher.require(OLDEST_VERSION, "a subscription")?;
        let options = &subscription.options;
        let ours = [("ddl", options.ddl), ("sequences", options.sequences)];
        match ours.into_iter().find(|(_, wanted)| *wanted && !publisher.client.is_wakeline()) {
            Some((option, _)) => Err(Error::unsupported(format_args!(
                "{option} = true with PostgreSQL as publisher"
            ))
            .hint("Leave it out. create_tables = true works with either publisher.")),
            None => Ok((publisher, finding.expect("the server was examined"))),
        }
    }

    pub fn quirks(&self) -> Quirks {
        if self.client.is_wakeline() {
            return Quirks::WAKELINE;
        }
        Quirks {
            logs_acknowledgements: false,
            reports_every_rollback: false,
            sends_whole_keys: self.client.major_version() >= FIRST_WITH_GENERATED_COLUMNS,
        }
    }

    fn require(&self, version: u32, feature: &str) -> Result<()> {
        match self.client.major_version() {
            found if found < version => {
                Err(Error::unsupported(format_args!("{feature} with PostgreSQL {found}"))
                    .hint(format!("It needs a publisher of version {version} or later.")))
            }
            _ => Ok(()),
        }
    }

    fn publication_list(&self) -> String {
        list(&self.subscription.publications, quote_literal)
    }

    pub fn is_standby(&mut self) -> Result<bool> {
        Ok(self.client.query_row("SELECT pg_is_in_recovery()")?.is_true(0))
    }

    /// Whether the publisher's commits may wait for subscribers.
    pub fn has_synchronous_standbys(&mut self) -> Result<bool> {
        let names = self.client.query_row("SHOW synchronous_standby_names")?;
        Ok(names.get(0).is_some_and(|names| !names.is_empty()))
    }

    pub fn missing_publications(&mut self) -> Result<Vec<String>> {
        let names = self.publication_list();
        let query = format!("SELECT pubname FROM pg_publication WHERE pubname IN ({names})");
        let found = self.client.query(&query)?;
        let is_missing = |name: &&String| found.iter().all(|row| row.get(0) != Some(name));
        Ok(self.subscription.publications.iter().filter(is_missing).cloned().collect())
    }

    /// The schema and name of each published table.
    pub fn tables(&mut self) -> Result<Vec<(String, String)>> {
        let publications = self.publication_list();
        let rows = self.client.query(&format!(
            "SELECT DISTINCT schemaname, tablename FROM pg_publication_tables \
             WHERE pubname IN ({publications}) ORDER BY 1, 2"
        ))?;
        rows.iter().map(name_in).collect()
    }

    /// The published tables whose replica identity is a key with a column that is not sent.
    pub fn tables_with_partial_keys(&mut self) -> Result<Vec<(String, String)>> {
        if self.quirks().sends_whole_keys {
            return Ok(Vec::new());
        }
        let publications = self.publication_list();
        let rows = self.client.query(&format!(
            "SELECT DISTINCT t.schemaname, t.tablename FROM pg_publication_tables t \
             JOIN pg_namespace n ON n.nspname = t.schemaname \
             JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename \
             JOIN pg_index i ON i.indrelid = c.oid \
               AND (c.relreplident = 'd' AND i.indisprimary \
                 OR c.relreplident = 'i' AND i.indisreplident) \
             JOIN pg_attribute a ON a.attrelid = c.oid \
               AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) \
             WHERE t.pubname IN ({publications}) AND a.attgenerated <> '' ORDER BY 1, 2"
        ))?;
        rows.iter().map(name_in).collect()
    }

    /// The tables that the publisher fills from subscriptions of its own.
    pub fn subscribed_tables(&mut self) -> Result<Vec<(String, String)>> {
        let rows = self.client.query(
            "SELECT n.nspname, c.relname FROM pg_subscription_rel r \
             JOIN pg_class c ON c.oid = r.srrelid JOIN pg_namespace n ON n.oid = c.relnamespace",
        )?;
        rows.iter().map(name_in).collect()
    }

    pub fn table(&mut self, schema: &str, name: &str) -> Result<RemoteTable> {
        let in_schema = quote_literal(schema);
        let named = quote_literal(name);
        let publications = self.publication_list();
        let published = self.client.query(&format!(
            "SELECT attnames, rowfilter FROM pg_publication_tables \
             WHERE pubname IN ({publications}) AND schemaname = {in_schema} AND tablename = {named}"
        ))?;
        let Some(first) = published.first() else {
            let message = format!("table \"{schema}.{name}\" is not published");
            return Err(Error::new(SqlState::UNDEFINED_OBJECT, message)
                .hint("Run ALTER SUBSCRIPTION ... REFRESH PUBLICATION."));
        };
        if published.iter().any(|row| row.get(0) != first.get(0)) {
            let message = format!(
                "cannot use different column lists for table \"{schema}.{name}\" in different publications"
            );
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let listed = elements(first.get(0).unwrap_or("{}"))?;
        let class = self.client.query_row(&format!(
            "SELECT c.oid, c.relkind, c.relreplident, c.reltuples FROM pg_class c \
             JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE n.nspname = {in_schema} AND c.relname = {named}"
        ))?;
        let id: u32 = class.parse(0)?;
        let mut attributes = self.client.query(&format!(
            "SELECT attname, atttypid, atttypmod, attnotnull, attgenerated <> '', attnum \
             FROM pg_attribute WHERE attrelid = {id} AND attnum > 0 AND NOT attisdropped \
             ORDER BY attnum"
        ))?;
        let sends_generated = self.client.major_version() >= FIRST_WITH_GENERATED_COLUMNS;
        attributes.retain(|row| {
            listed.iter().any(|name| name.as_deref() == row.get(0))
                && (sends_generated || !row.is_true(4))
        });
        let indexes = self.client.query(&format!(
            "SELECT indkey, indnkeyatts, indisprimary, indisreplident FROM pg_index \
             WHERE indrelid = {id} AND indimmediate AND (indisprimary OR indisreplident)"
        ))?;
        let index_columns = |flag| {
            let index = indexes.iter().find(|index| index.is_true(flag))?;
            let numbers =
                index.get(0)?.trim_matches(['{', '}']).split([' ', ',']).take(index.parse(1).ok()?);
            let named = |number| attributes.iter().find(|row| row.get(5) == Some(number));
            numbers.map(|number| named(number)?.parse(0).ok()).collect::<Option<Vec<String>>>()
        };

        let [primary_key, identity_index] =
            [2, 3].map(|flag| index_columns(flag).unwrap_or_default());
        let identity = IdentityKind::from_letter(class.parse(2)?);
        let column = |row: &Row| {
            let name = row.parse(0)?;
            let ty = Oid(row.parse(1)?);
            let typmod = Typmod(row.parse(2)?);
            let identifies = match identity {
                IdentityKind::PrimaryKey => primary_key.contains(&name),
                IdentityKind::Index => identity_index.contains(&name),
                IdentityKind::Full => true,
                IdentityKind::Nothing => false,
            };
            Ok(RemoteColumn { name, ty, typmod, identifies })
        };
        let numbered = |row: &Row| Ok((row.parse(0)?, row.parse(5)?));
        let columns = attributes.iter().map(column).collect::<Result<Vec<_>>>()?;
        let names = list(columns.iter().map(|column| &column.name), quote_name);
        let table = format!("{}.{}", quote_name(schema), quote_name(name));
        // A publication without a filter publishes every row.
        let filters: Option<Vec<_>> = published.iter().map(|row| row.get(1)).collect();
        let is_partitioned = class.get(1) == Some("p");
        let is_plain = !is_partitioned && !attributes.iter().any(|row| row.is_true(4));
        let copy_statement = if is_plain && filters.is_none() && !columns.is_empty() {
            format!("COPY {table} ({names}) TO STDOUT")
        } else {
            let only = if is_partitioned { "" } else { "ONLY" };
            let filter = filters.map_or("true".into(), |each| each.join(") OR ("));
            format!("COPY (SELECT {names} FROM {only} {table} WHERE ({filter})) TO STDOUT")
        };
        let not_null = attributes.iter().filter(|row| row.is_true(3));
        Ok(RemoteTable {
            id: Oid(id),
            not_null: not_null.map(|row| row.parse(0)).collect::<Result<_>>()?,
            primary_key,
            identity_index,
            column_numbers: attributes.iter().map(numbered).collect::<Result<_>>()?,
            relation: RemoteRelation {
                schema: schema.into(),
                name: name.into(),
                columns,
                identity,
            },
            expected_rows: class
                .parse(3)
                .ok()
                .filter(|rows| *rows > 0.0)
                .map(|rows: f64| rows as u64),
            copy_statement,
        })
    }

    /// Fails if the table has been rewritten since the open transaction's snapshot was taken.
    /// PostgreSQL then shows that snapshot no rows at all, and streams none in their place.
    pub fn require_unrewritten(&mut self, RemoteTable { id, .. }: &RemoteTable) -> Result<()> {
        if self.client.is_wakeline() {
            return Ok(());
        }
        // `relfilenode` is read as of the snapshot, but the function returns the current file.
        let rewritten = self.client.query(&format!(
            "SELECT oid FROM pg_class WHERE relkind = 'r' \
             AND (oid = {id} OR oid IN (SELECT relid FROM pg_partition_tree({id}))) \
             AND relfilenode <> pg_relation_filenode(oid)"
        ))?;
        if rewritten.is_empty() {
            return Ok(());
        }
        let message = "the publisher rewrote the table as its copy began";
        Err(Error::new(SqlState::OBJECT_IN_USE, message))
    }

    /// A published table's full definition. Only Wakeline offers this and
    /// [`sequences`](Self::sequences).
    pub fn definition(&mut self, schema: &str, name: &str) -> Result<TableDefinition> {
        let publications = self.publication_list();
        let schema = quote_literal(schema);
        let name = quote_literal(name);
        let query =
            format!("SELECT wakeline_published_table(ARRAY[{publications}], {schema}, {name})");
        from_json(self.client.query_row(&query)?.parse::<String>(0)?.as_bytes())
    }

    pub fn sequences(&mut self) -> Result<Vec<SequenceDefinition>> {
        let query =
            format!("SELECT wakeline_published_sequences(ARRAY[{}])", self.publication_list());
        from_json(self.client.query_row(&query)?.parse::<String>(0)?.as_bytes())
    }

    /// A column's `attnum`, and its value in the rows that predate it, as far as the publisher
    /// still knows that.
    pub fn new_column(
        &mut self,
        table: &RemoteRelation,
        column: &str,
    ) -> Result<(Option<u16>, FirstValue)> {
        let [schema, name, column] = [&*table.schema, &table.name, column].map(quote_literal);
        let rows = self.client.query(&format!(
            "SELECT a.attmissingval, a.atthasdef OR a.attidentity <> '', a.attnum \
             FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid \
             JOIN pg_namespace n ON n.oid = c.relnamespace \
             WHERE n.nspname = {schema} AND c.relname = {name} AND a.attname = {column}"
        ))?;
        let Some(row) = rows.first() else { return Ok((None, FirstValue::Unknown)) };
        let first = match row.get(0) {
            Some(array) => FirstValue::Known(elements(array)?.pop().flatten()),
            None if row.is_true(1) => FirstValue::Unknown,
            None => FirstValue::Known(None),
        };
        Ok((Some(row.parse(2)?), first))
    }

    /// Returns the position from which the new slot streams.
    pub fn create_slot(&mut self, name: &str, failover: Option<bool>) -> Result<Lsn> {
        let failover = match failover {
            Some(false) if self.client.major_version() < FIRST_WITH_FAILOVER => String::new(),
            Some(wanted) => {
                self.require(FIRST_WITH_FAILOVER, "failover = true")?;
                format!("FAILOVER {wanted}, ")
            }
            None => String::new(),
        };
        let slot = quote_name(name);
        let command = format!(
            "CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput ({failover}SNAPSHOT 'nothing')"
        );
        self.slot_command("create", name, &command)?
            .first()
            .map_or(Ok(Lsn::ZERO), |row| row.parse(1))
    }

    /// Creates a temporary slot, and opens a transaction on its snapshot. The transaction sees
    /// everything before the returned position, and the slot streams the rest.
    pub fn begin_with_snapshot(&mut self, slot: &str) -> Result<Lsn> {
        self.client.query("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")?;
        let slot = quote_name(slot);
        let command =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'use')");
        self.client.query_row(&command)?.parse(1)
    }

    pub fn set_failover(&mut self, slot: &str, failover: bool) -> Result<()> {
        self.require(FIRST_WITH_FAILOVER, "changing failover")?;
        self.alter_slot(slot, &format!("FAILOVER {failover}"))
    }

    pub fn end_two_phase(&mut self, slot: &str) -> Result<()> {
        self.require(FIRST_WITH_GENERATED_COLUMNS, "turning two_phase off")?;
        self.alter_slot(slot, "TWO_PHASE false")
    }

    fn alter_slot(&mut self, slot: &str, option: &str) -> Result<()> {
        self.await_release(slot)?;
        let command = format!("ALTER_REPLICATION_SLOT {} ({option})", quote_name(slot));
        self.slot_command("alter", slot, &command).map(drop)
    }

    /// Waits for the slot to become inactive, since a publisher takes a moment to notice that the
    /// apply worker has gone. If the slot stays active, the next command's error names its user.
    fn await_release(&mut self, slot: &str) -> Result<()> {
        let in_use = format!(
            "SELECT active_pid FROM pg_replication_slots WHERE slot_name = {} AND active",
            quote_literal(slot)
        );
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while !self.client.query(&in_use)?.is_empty() && Instant::now() < deadline {
            let event = WaitEvent::new("IPC", "ReplicationSlotDrop");
            self.client.backend().sleep(event, Some(Instant::now() + RELEASE_POLL))?;
        }
        Ok(())
    }

    /// Returns whether the slot existed.
    pub fn drop_slot(&mut self, name: &str) -> Result<bool> {
        match self.client.query(&format!("DROP_REPLICATION_SLOT {} WAIT", quote_name(name))) {
            Err(error) if error.code == SqlState::UNDEFINED_OBJECT => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    fn slot_command(&mut self, verb: &str, slot: &str, command: &str) -> Result<Vec<Row>> {
        self.client.query(command).map_err(|error| match error.code {
            SqlState::QUERY_CANCELED => error,
            _ if error.is_fatal() => error,
            _ => {
                let what = format!("could not {verb} replication slot \"{slot}\"");
                explain(SqlState::PROTOCOL_VIOLATION, &what, &error)
            }
        })
    }

    /// The slot's `confirmed_flush_lsn`, if the slot exists.
    pub fn confirmed(&mut self, slot: &str) -> Result<Option<Lsn>> {
        let rows = self.client.query(&format!(
            "SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = {}",
            quote_literal(slot)
        ))?;
        Ok(rows.first().and_then(|row| row.parse(0).ok()))
    }

    /// Streams the transactions that finish at `start` or later, until the publisher leaves
    /// `timeline`.
    pub fn stream(
        mut self,
        reader: Reader,
        slot: &str,
        (timeline, start): (TimelineId, Lsn),
        settings: &Settings,
    ) -> Result<ChangeStream> {
        // The replication grammar's strings have no escapes.
        let names = list(&self.subscription.publications, quote_name).replace('\'', "''");
        let mut command = format!(
            "START_REPLICATION SLOT {} LOGICAL {start} (proto_version '3', publication_names '{names}'",
            quote_name(slot)
        );
        let options = &self.subscription.options;
        let applies = matches!(reader, Reader::Apply { .. });
        let optional = [
            (
                "origin 'none'",
                options.local_only && self.client.major_version() >= FIRST_WITH_ORIGIN,
            ),
            ("binary 'true'", matches!(reader, Reader::Apply { binary: true, .. })),
            ("messages 'true'", matches!(reader, Reader::Relay)),
            ("wakeline_ddl 'on'", options.ddl),
            ("wakeline_sequences 'on'", applies && options.sequences),
            ("streaming 'on'", matches!(reader, Reader::Apply { streaming: true, .. })),
            ("two_phase 'on'", applies && options.two_phase == TwoPhaseState::Enabled),
        ];
        for (option, _) in optional.into_iter().filter(|(_, wanted)| *wanted) {
            command.extend([", ", option]);
        }
        let query = "SELECT setting FROM pg_settings WHERE name = 'wal_sender_timeout'";
        let sender_timeout = Duration::from_millis(self.client.query_row(query)?.parse(0)?);
        let watch = self.begin_on_timeline(&command, timeline)?;
        ChangeStream::new(self, watch, sender_timeout, settings)
    }

    /// Sends `command`, which lacks its closing parenthesis. Returns a [`ForkWatch`] if the
    /// publisher could leave the timeline during the stream.
    fn begin_on_timeline(
        &mut self,
        command: &str,
        timeline: TimelineId,
    ) -> Result<Option<ForkWatch>> {
        let may_fork = if self.client.is_wakeline() {
            let pinned = format!("{command}, wakeline_timeline '{timeline}')");
            match self.client.start_replication(&pinned) {
                // Older releases lack the option, and even a primary may become a standby.
                Err(error) if error.message.contains("wakeline_timeline") => true,
                outcome => return outcome.map(|()| None),
            }
        } else {
            // The server may have been promoted since it reported its timeline.
            self.is_standby()? || identify(&mut self.client)?.0.timeline() != timeline
        };
        let watch = may_fork.then(|| ForkWatch::open(self, timeline)).transpose()?;
        self.client.start_replication(&format!("{command})")).map(|()| watch)
    }
}

/// The server's identity, and the end of its log.
pub(crate) fn identify(client: &mut Client) -> Result<(SystemIdentity, Lsn)> {
    let row = client.query_row("IDENTIFY_SYSTEM")?;
    let system = SystemId(row.parse(0)?);
    let timeline = TimelineId(row.parse(1)?);
    let file = if timeline == TimelineId::FIRST {
        String::new()
    } else {
        match client.query_row(&format!("TIMELINE_HISTORY {timeline}")) {
            // PostgreSQL has no file if its log was reset.
            Err(error) if error.code == SqlState::UNDEFINED_FILE => String::new(),
            answer => answer?.parse(1)?,
        }
    };
    Ok((SystemIdentity::from_file(system, timeline, &file)?, row.parse(2)?))
}

/// An error that reads "`what`: `cause`", with the detail and hint of `cause`.
pub(crate) fn explain(code: SqlState, what: &str, cause: &Error) -> Error {
    let error = Error::new(code, format!("{what}: {}", cause.message));
    let error = cause.detail.iter().fold(error, Error::detail);
    cause.hint.iter().fold(error, Error::hint)
}

/// Quotes each of `items`, and joins them with commas.
pub(crate) fn list<'a>(
    items: impl IntoIterator<Item = &'a String>,
    quote: fn(&str) -> String,
) -> String {
    items.into_iter().map(|item| quote(item)).collect::<Vec<_>>().join(", ")
}

fn name_in(row: &Row) -> Result<(String, String)> {
    Ok((row.parse(0)?, row.parse(1)?))
}

/// The elements of an array, from its text.
pub(crate) fn elements(array: &str) -> Result<Vec<Option<String>>> {
    let Value::Array(items) = Value::parse(Type::TextArray, array, &Style::default())? else {
        return Ok(Vec::new());
    };
    Ok(items.iter().map(|item| item.as_text().ok().map(str::to_owned)).collect())
}
