//! Checks that a source can be relayed, and explains what is missing.

use std::sync::Arc;

use wakeline_catalog::Subscription;
use wakeline_settings::ConnInfo;
use wakeline_types::{Backend, Error, Result, SqlState};

use super::Relay;
use super::survey::Survey;
use crate::client::{Client, quote_literal, quote_name};
use crate::publisher::{FIRST_WITH_FAILOVER, OLDEST_VERSION, explain, list};

/// One slot for the relay, and one for a table that is being copied.
const SLOTS_NEEDED: i64 = 2;
const FIRST_DECODING_ON_STANDBYS: u32 = 16;
/// A message names at most this many tables.
const NAMED_MAX: usize = 5;

pub(super) struct Source {
    /// The schema and name of each published table.
    pub tables: Vec<(String, String)>,
    pub has_failover_slots: bool,
    /// The name and the default of each setting that decides how a value is printed.
    pub output_settings: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

impl Source {
    /// A slot named `leftover` is from an interrupted set-up, and is dropped.
    pub fn inspect(
        relay: &Relay,
        leftover: Option<&str>,
        backend: &Arc<Backend>,
    ) -> Result<Source> {
        // Use an ordinary connection, which works even if replication is not set up.
        let mut client = connect(relay, false, backend)?;
        let version = client.major_version();
        if version < OLDEST_VERSION {
            return Err(Error::unsupported(format_args!("relaying PostgreSQL {version}"))
                .hint(format!("The source must be of version {OLDEST_VERSION} or later.")));
        }
        let mut missing = Vec::new();
        let is_standby = check_server(&mut client, leftover, &mut missing)?;
        let source = Source {
            has_failover_slots: client.is_wakeline()
                || version >= FIRST_WITH_FAILOVER && !is_standby,
            output_settings: output_settings(relay, backend)?,
            ..check_publications(&mut client, &relay.publications, &mut missing)?
        };
        if missing.is_empty() {
            match (connect(relay, true, backend), leftover) {
                (Err(refusal), _) => missing.push(format!("{}.", refusal.message)),
                (Ok(mut replication), Some(slot)) if has_slot(&mut client, slot)? => {
                    replication
                        .query(&format!("DROP_REPLICATION_SLOT {} WAIT", quote_name(slot)))?;
                }
                _ => {}
            }
        }
        if missing.is_empty() {
            return Ok(source);
        }
        let host = client.server().host();
        let port = client.server().port();
        let message = format!("{host}:{port} is not ready to be relayed");
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(missing.join("\n"))
            .hint("Do that on the source, and start the relay again."))
    }

    pub fn survey(
        relay: &Relay,
        subscription: &Subscription,
        backend: &Arc<Backend>,
    ) -> Result<Survey> {
        Survey::within_transaction(&mut begin(relay, backend)?, subscription, None)
    }

    pub fn drop_slot(relay: &Relay, slot: &str, backend: &Arc<Backend>) -> Result<()> {
        let command = format!("DROP_REPLICATION_SLOT {} WAIT", quote_name(slot));
        connect(relay, true, backend)?.query(&command).map(drop)
    }

    /// Checks that a new source has the slot and the publications, before an existing relay moves
    /// to it.
    pub fn require_slot(relay: &Relay, slot: Option<&str>, backend: &Arc<Backend>) -> Result<()> {
        let mut client = connect(relay, false, backend)?;
        let slot = slot.unwrap_or_default();
        let mut missing = Vec::new();
        if !has_slot(&mut client, slot)? {
            missing.push(format!("It has no slot \"{slot}\", which this relay has been reading."));
        }
        check_publications(&mut client, &relay.publications, &mut missing)?;
        if missing.is_empty() {
            return Ok(());
        }
        let message = "the relay cannot change to this source";
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(missing.join("\n"))
            .hint("Correct --relay and --publication, or name an empty directory."))
    }
}

pub(super) fn require_no_conflict(conflicts: &[String]) -> Result<()> {
    match conflicts {
        [] => Ok(()),
        _ => Err(Error::unsupported("relaying these publications through one slot")
            .detail(conflicts.join("\n"))),
    }
}

fn begin(relay: &Relay, backend: &Arc<Backend>) -> Result<Client> {
    let mut client = connect(relay, false, backend)?;
    client.query("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ").map(|_| client)
}

fn connect(relay: &Relay, replication: bool, backend: &Arc<Backend>) -> Result<Client> {
    let mut info = ConnInfo::parse(&relay.conninfo)?;
    info.set("replication", if replication { "database" } else { "false" })?;
    info.set("fallback_application_name", super::SUBSCRIPTION)?;
    Client::connect_where(&info, backend, Client::prepare_session).map_err(|cause| {
        let what = match replication {
            true => "It refuses a replication connection",
            false => "could not connect to the source",
        };
        explain(cause.code, what, &cause)
    })
}

fn output_settings(relay: &Relay, backend: &Arc<Backend>) -> Result<Vec<(String, String)>> {
    let rows = Client::connect_plainly(&ConnInfo::parse(&relay.conninfo)?, backend)?.query(
        "SELECT name, setting FROM pg_catalog.pg_settings WHERE name IN \
           ('TimeZone', 'DateStyle', 'IntervalStyle', 'bytea_output', 'extra_float_digits')",
    )?;
    rows.iter().map(|row| Ok((row.parse(0)?, row.parse(1)?))).collect()
}

fn has_slot(client: &mut Client, slot: &str) -> Result<bool> {
    let query =
        format!("SELECT FROM pg_replication_slots WHERE slot_name = {}", quote_literal(slot));
    Ok(!client.query(&query)?.is_empty())
}

/// Adds the server's problems to `missing`. Returns whether the server is a standby.
fn check_server(
    client: &mut Client,
    leftover: Option<&str>,
    missing: &mut Vec<String>,
) -> Result<bool> {
    let facts = client.query_row(&format!(
        "SELECT current_setting('wal_level'), pg_is_in_recovery(), current_user, \
           current_setting('max_replication_slots'), \
           (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> {}), \
           current_setting('max_wal_senders'), (SELECT count(*) FROM pg_stat_replication), \
           (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = current_user), \
           EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication')",
        quote_literal(leftover.unwrap_or_default())
    ))?;
    if let Some(level) = facts.get(0).filter(|level| *level != "logical") {
        missing.push(format!(
            "wal_level is {level}. Run ALTER SYSTEM SET wal_level = logical, and restart."
        ));
    }
    if facts.is_true(1) && client.major_version() < FIRST_DECODING_ON_STANDBYS {
        missing.push("It is a standby, and too old to decode. Relay its primary.".to_owned());
    }
    for (setting, column) in [("max_replication_slots", 3), ("max_wal_senders", 5)] {
        let most: i64 = facts.parse(column)?;
        let used: i64 = facts.parse(column + 1)?;
        if most - used < SLOTS_NEEDED {
            missing.push(format!(
                "{setting} is {most}, with {used} in use, and the first copy needs {SLOTS_NEEDED} more. \
                 Run ALTER SYSTEM SET {setting} = {}, and restart.",
                used + 10
            ));
        }
    }
    // Amazon RDS grants replication through a role, so there only a connection attempt can tell.
    if !facts.is_true(7) && !facts.is_true(8) {
        let user = quote_name(facts.get(2).unwrap_or_default());
        missing.push(format!("Role {user} may not replicate. Run ALTER ROLE {user} REPLICATION."));
    }
    Ok(facts.is_true(1))
}

fn check_publications(
    client: &mut Client,
    names: &[String],
    missing: &mut Vec<String>,
) -> Result<Source> {
    let rows = client.query("SELECT pubname FROM pg_publication ORDER BY 1")?;
    let present: Vec<String> = rows.iter().map(|row| row.parse(0)).collect::<Result<_>>()?;
    for name in names.iter().filter(|name| !present.contains(name)) {
        let database = quote_name(client.server().database());
        let name = quote_name(name);
        let others = match present.is_empty() {
            true => String::new(),
            false => format!(", only {}", abbreviate(present.iter().map(|name| quote_name(name)))),
        };
        missing.push(format!(
            "Database {database} has no publication {name}{others}. \
             Run CREATE PUBLICATION {name} FOR ALL TABLES."
        ));
    }
    let is_filtered = if client.is_wakeline() { "false" } else { "row_security_active(c.oid)" };
    let rows = client.query(&format!(
        "SELECT DISTINCT t.schemaname, t.tablename, \
           has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT'), \
           c.relreplident = 'n' OR c.relreplident = 'd' AND NOT EXISTS \
             (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary), \
           {is_filtered} \
         FROM pg_publication_tables t JOIN pg_namespace n ON n.nspname = t.schemaname \
           JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename \
         WHERE t.pubname IN ({}) ORDER BY 1, 2",
        list(names, quote_literal)
    ))?;
    let tables: Vec<(String, String)> =
        rows.iter().map(|row| Ok((row.parse(0)?, row.parse(1)?))).collect::<Result<_>>()?;
    let tables_where = |column: usize, flag: bool| {
        let chosen = tables.iter().zip(&rows).filter(|(_, row)| row.is_true(column) == flag);
        let names = chosen.map(|((schema, name), _)| crate::create_tables::qualified(schema, name));
        Some(abbreviate(names)).filter(|names| !names.is_empty())
    };
    let user = quote_name(client.server().user());
    missing.extend(tables_where(2, false).map(|tables| {
        format!("Role {user} cannot read {tables}. Grant it SELECT there, and USAGE on the schema.")
    }));
    missing.extend(tables_where(4, true).map(|tables| {
        format!("Row security would hide rows of {tables} from the copy. Run ALTER ROLE {user} BYPASSRLS.")
    }));
    let mut warnings = Vec::from_iter(tables_where(3, true).map(|tables| {
        format!(
            "without a primary key or a replica identity, only inserts can be published: {tables}"
        )
    }));
    if client.value("SHOW server_encoding")? == "SQL_ASCII" {
        let warning =
            "the source's encoding is SQL_ASCII, so a value that is not UTF-8 stops the relay";
        warnings.push(warning.to_owned());
    }
    if tables.is_empty() {
        warnings.push("the source publishes no tables yet".to_owned());
    }
    Ok(Source { tables, has_failover_slots: false, output_settings: Vec::new(), warnings })
}

fn abbreviate(mut names: impl Iterator<Item = String>) -> String {
    let named = names.by_ref().take(NAMED_MAX).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
