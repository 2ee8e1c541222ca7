//! The table of system views. To add a view, add an entry and a function that computes its rows.
//!
//! The views have PostgreSQL's names and types. A column for which there is no true value is null.
//! In views that PostgreSQL fills from statistics or catalogs that we lack, it is left out instead.

mod activity;
mod archiver;
mod catalog;
mod empty;
mod peers;
mod prepared;
mod publications;
mod relations;
mod replication;
mod roles;
mod sequences;
mod standard;
mod subscriptions;
mod types;

use std::sync::LazyLock;

use wakeline_expr::Signature;
use wakeline_types::{Oid, Pid, Result};
use wakeline_value::{Type, Value};

pub use self::catalog::UTF8;
pub use self::roles::{PRIVATE, require_readable};
pub use self::sequences::{SEQUENCE_COLUMNS, sequence_row};
use crate::context::Context;
use crate::dictionary::PG_CATALOG;
use crate::execute::Row;

type MakeRows = fn(&Context) -> Result<Vec<Row>>;

pub struct SystemView {
    pub id: Oid,
    pub schema: &'static str,
    pub name: &'static str,
    pub columns: Vec<(&'static str, Type)>,
    pub rows: MakeRows,
}

/// A view's name, its columns, and the function that computes its rows. The name includes the
/// schema unless that is `pg_catalog`.
type Entry = (&'static str, &'static str, MakeRows);

const ENTRIES: &[Entry] = &[
    activity::ACTIVITY,
    activity::CONFLICTS,
    archiver::ARCHIVER,
    catalog::DATABASES,
    catalog::SETTINGS,
    catalog::TABLES,
    catalog::TABLE_STATISTICS,
    peers::MEMBERS,
    peers::PEERS,
    prepared::TRANSACTIONS,
    publications::NAMED_TABLES,
    publications::PUBLICATIONS,
    publications::SCHEMAS,
    publications::TABLES,
    relations::ACCESS_METHODS,
    relations::COLUMNS,
    relations::CONSTRAINTS,
    relations::DEFAULTS,
    relations::DEPENDENCIES,
    relations::INDEXES,
    relations::INDEX_DEFINITIONS,
    relations::RELATIONS,
    relations::SCHEMAS,
    relations::SEQUENCES,
    replication::RECEIVER,
    replication::SENDERS,
    replication::SLOTS,
    roles::DEFAULT_GRANTS,
    roles::ENCRYPTION,
    roles::HOST_RULES,
    roles::IDENTITIES,
    roles::MEMBERS,
    roles::ROLES,
    roles::ROLE_TABLE_GRANTS,
    roles::SHADOW,
    roles::TABLE_PRIVILEGES,
    roles::USERS,
    sequences::SEQUENCES,
    standard::COLUMNS,
    standard::TABLES,
    subscriptions::COPIES,
    subscriptions::ORIGINS,
    subscriptions::ORIGIN_PROGRESS,
    subscriptions::STATISTICS,
    subscriptions::SUBSCRIPTIONS,
    subscriptions::TABLES,
    subscriptions::WORKERS,
    types::COLLATIONS,
    types::TYPES,
];

const PG_CLASS: u32 = 1259;

/// The OIDs that are fixed in PostgreSQL, and that clients may therefore hard-code.
#[rustfmt::skip]
const FIXED_IDS: &[(&str, u32)] = &[
    ("pg_type", 1247), ("pg_attribute", 1249), ("pg_class", PG_CLASS), ("pg_database", 1262),
    ("pg_constraint", 2606), ("pg_index", 2610), ("pg_namespace", 2615),
];

/// The other views are numbered from here, below any user's object.
const FIRST_ID: u32 = 12000;

pub fn all() -> &'static [SystemView] {
    static VIEWS: LazyLock<Vec<SystemView>> = LazyLock::new(|| {
        let no_rows: MakeRows = |_| Ok(Vec::new());
        let empty = empty::CATALOGS.iter().map(|&(name, columns)| (name, columns, no_rows));
        let view = |((name, columns, rows), number): (Entry, u32)| {
            let fixed = FIXED_IDS.iter().find(|(each, _)| *each == name);
            let id = Oid(fixed.map_or(number, |(_, id)| *id));
            let (schema, name) = name.split_once('.').unwrap_or((PG_CATALOG, name));
            let columns =
                Signature::parse_fields(columns).expect("a view's columns are well formed");
            SystemView { id, schema, name, columns, rows }
        };
        ENTRIES.iter().copied().chain(empty).zip(FIRST_ID..).map(view).collect()
    });
    &VIEWS
}

pub fn find(schema: &str, name: &str) -> Option<&'static SystemView> {
    all().iter().find(|view| view.name == name && view.schema == schema)
}

/// Builds a row from expressions that convert to values.
macro_rules! row {
    ($($value:expr),* $(,)?) => { vec![$(::wakeline_value::Value::from($value)),*] };
}
use row;

fn array<T: Into<Value>>(items: impl IntoIterator<Item = T>) -> Value {
    Value::Array(items.into_iter().map(Into::into).collect())
}

/// PostgreSQL's `InvalidOid`, which refers to no object.
const NONE: i64 = 0;

fn oid(id: Oid) -> i64 {
    id.0.into()
}

fn pid(pid: Pid) -> i64 {
    pid.0.into()
}

/// An `xid` shows the low half of a transaction id or a commit number.
fn xid(number: Option<u64>) -> Value {
    number.map(|number| i64::from(number as u32)).into()
}

fn nonempty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
