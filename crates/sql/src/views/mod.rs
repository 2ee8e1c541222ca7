//! The table of system views. To add a view, add an entry and a function that computes its rows.
//!
//! The views have PostgreSQL's names and types. A column for which there is no true value is null.

mod activity;
mod archiver;
mod catalog;
mod dependencies;
mod empty;
mod peers;
mod prepared;
mod publications;
mod relations;
mod replication;
mod roles;
mod sequences;
mod standard;
mod standard_constraints;
mod statistics;
mod subscriptions;
mod types;

use std::sync::LazyLock;

use wakeline_expr::{Expr, Signature};
use wakeline_types::{Oid, Pid, Result};
use wakeline_value::{Type, Value};

pub use self::catalog::UTF8;
pub use self::dependencies::comments_on;
pub use self::roles::{PRIVATE, acl, require_readable};
pub use self::sequences::{SEQUENCE_COLUMNS, sequence_row};
use crate::context::Context;
use crate::dictionary::{PG_CATALOG, RelationKey};
use crate::execute::Row;

type MakeRows = fn(&Context) -> Result<Vec<Row>>;
/// With a key, this need compute only the rows that have it in a key column.
type MakeKeyedRows = fn(&Context, Option<RelationKey<'_>>) -> Result<Vec<Row>>;

enum Source {
    Whole(MakeRows),
    Keyed { columns: &'static [&'static str], rows: MakeKeyedRows },
}

pub struct SystemView {
    pub id: Oid,
    pub schema: &'static str,
    pub name: &'static str,
    pub columns: Vec<(&'static str, Type)>,
    source: Source,
}

impl SystemView {
    /// The columns by which rows can be looked up. Each holds the id or the name of a relation.
    pub fn key_columns(&self) -> impl Iterator<Item = Expr> {
        let is_key =
            |name| matches!(self.source, Source::Keyed { columns, .. } if columns.contains(name));
        let keys = self.columns.iter().enumerate().filter(move |(_, (name, _))| is_key(name));
        keys.map(|(place, (_, ty))| Expr::column(place, *ty))
    }

    /// The view's rows. With a `key`, those that lack it in its column may be left out.
    pub fn rows(&self, context: &Context, key: Option<RelationKey<'_>>) -> Result<Vec<Row>> {
        match self.source {
            Source::Whole(rows) => rows(context),
            Source::Keyed { rows, .. } => rows(context, key),
        }
    }
}

/// A view's name, its columns, and the function that computes its rows. The name includes the
/// schema unless that is `pg_catalog`.
type Entry = (&'static str, &'static str, MakeRows);

/// The same for a view with key columns, whose names come before the function.
type KeyedEntry = (&'static str, &'static str, &'static [&'static str], MakeKeyedRows);

const KEYED_ENTRIES: &[KeyedEntry] = &[
    relations::COLUMNS,
    relations::CONSTRAINTS,
    relations::DEFAULTS,
    relations::INDEXES,
    relations::INDEX_DEFINITIONS,
    relations::RELATIONS,
    relations::TABLES,
    standard::COLUMNS,
    standard::TABLES,
    standard_constraints::KEY_COLUMNS,
    standard_constraints::TABLE_CONSTRAINTS,
];

const ENTRIES: &[Entry] = &[
    activity::ACTIVITY,
    activity::CONFLICTS,
    archiver::ARCHIVER,
    archiver::HISTORY,
    catalog::DATABASES,
    catalog::ROLE_SETTINGS,
    catalog::SETTINGS,
    catalog::TABLESPACES,
    dependencies::COMMENTS,
    dependencies::DEPENDENCIES,
    dependencies::INITIAL_PRIVILEGES,
    dependencies::SHARED_COMMENTS,
    peers::MEMBERS,
    peers::PEERS,
    prepared::TRANSACTIONS,
    publications::NAMED_TABLES,
    publications::PUBLICATIONS,
    publications::SCHEMAS,
    publications::TABLES,
    relations::ACCESS_METHODS,
    relations::OPERATOR_CLASSES,
    relations::RULES,
    relations::SCHEMAS,
    relations::VIEWS,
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
    sequences::DEFINITIONS,
    sequences::SEQUENCES,
    standard::DOMAINS,
    standard::SCHEMAS,
    standard::SEQUENCES,
    standard::VIEWS,
    standard_constraints::CHECKS,
    standard_constraints::CONSTRAINT_COLUMNS,
    standard_constraints::FOREIGN_KEYS,
    statistics::DATABASES,
    statistics::INDEXES,
    statistics::LOCKS,
    statistics::SLOTS,
    statistics::TABLES,
    statistics::TABLE_IO,
    subscriptions::COPIES,
    subscriptions::ORIGINS,
    subscriptions::ORIGIN_PROGRESS,
    subscriptions::STATISTICS,
    subscriptions::SUBSCRIPTIONS,
    subscriptions::TABLES,
    subscriptions::WORKERS,
    types::AVAILABLE_EXTENSIONS,
    types::COLLATIONS,
    types::INSTALLED_EXTENSIONS,
    types::LABELS,
    types::TYPES,
];

/// The OIDs that are fixed in PostgreSQL, and that clients may therefore hard-code.
#[rustfmt::skip]
const FIXED_IDS: &[(&str, u32)] = &[
    ("pg_aggregate", 2600), ("pg_am", 2601), ("pg_amop", 2602), ("pg_amproc", 2603),
    ("pg_attrdef", 2604), ("pg_attribute", 1249), ("pg_auth_members", 1261), ("pg_authid", 1260),
    ("pg_cast", 2605), ("pg_class", 1259), ("pg_collation", 3456), ("pg_constraint", 2606),
    ("pg_conversion", 2607), ("pg_database", 1262), ("pg_db_role_setting", 2964),
    ("pg_default_acl", 826), ("pg_depend", 2608), ("pg_description", 2609), ("pg_enum", 3501),
    ("pg_event_trigger", 3466), ("pg_extension", 3079), ("pg_foreign_data_wrapper", 2328),
    ("pg_foreign_server", 1417), ("pg_foreign_table", 3118), ("pg_index", 2610),
    ("pg_inherits", 2611), ("pg_init_privs", 3394), ("pg_language", 2612),
    ("pg_largeobject", 2613), ("pg_largeobject_metadata", 2995), ("pg_namespace", 2615),
    ("pg_opclass", 2616), ("pg_operator", 2617), ("pg_opfamily", 2753), ("pg_parameter_acl", 6243),
    ("pg_partitioned_table", 3350), ("pg_policy", 3256), ("pg_proc", 1255),
    ("pg_publication", 6104), ("pg_publication_namespace", 6237), ("pg_publication_rel", 6106),
    ("pg_range", 3541), ("pg_replication_origin", 6000), ("pg_rewrite", 2618),
    ("pg_seclabel", 3596), ("pg_sequence", 2224), ("pg_shdepend", 1214),
    ("pg_shdescription", 2396), ("pg_shseclabel", 3592), ("pg_statistic_ext", 3381),
    ("pg_subscription", 6100), ("pg_subscription_rel", 6102), ("pg_tablespace", 1213),
    ("pg_transform", 3576), ("pg_trigger", 2620), ("pg_ts_config", 3602),
    ("pg_ts_config_map", 3603), ("pg_ts_dict", 3600), ("pg_ts_parser", 3601),
    ("pg_ts_template", 3764), ("pg_type", 1247), ("pg_user_mapping", 1418),
];

/// The id of one of PostgreSQL's catalogs.
fn class_id(catalog: &str) -> i64 {
    FIXED_IDS.iter().find(|(name, _)| *name == catalog).map_or(NONE, |(_, id)| i64::from(*id))
}

/// The other views are numbered from here, below any user's object.
const FIRST_ID: u32 = 12000;

pub fn all() -> &'static [SystemView] {
    static VIEWS: LazyLock<Vec<SystemView>> = LazyLock::new(|| {
        let no_rows: MakeRows = |_| Ok(Vec::new());
        let empty = empty::CATALOGS.iter().map(|&(name, columns)| (name, columns, no_rows));
        let whole = ENTRIES
            .iter()
            .copied()
            .chain(empty)
            .map(|(name, columns, rows)| (name, columns, Source::Whole(rows)));
        let keyed = KEYED_ENTRIES.iter().map(|&(name, columns, keys, rows)| {
            (name, columns, Source::Keyed { columns: keys, rows })
        });
        let view =
            |((name, columns, source), number): ((&'static str, &'static str, Source), u32)| {
                let fixed = FIXED_IDS.iter().find(|(each, _)| *each == name);
                let id = Oid(fixed.map_or(number, |(_, id)| *id));
                let (schema, name) = name.split_once('.').unwrap_or((PG_CATALOG, name));
                let columns = Signature::parse_fields(columns.trim_end_matches([',', ' ']))
                    .expect("a view's columns are well formed");
                SystemView { id, schema, name, columns, source }
            };
        whole.chain(keyed).zip(FIRST_ID..).map(view).collect()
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

/// Defines a view by its items, which each make a row, and by the name, the type and the value of each
/// column. The first closure takes the dictionary. The second takes an item, and may bind more names.
///
/// `by column | column` after the name makes a [`KeyedEntry`], whose dictionary may list only the objects that
/// have the wanted relation.
macro_rules! view {
    ($name:literal by $($key:ident)|+, $($definition:tt)+) => {{
        let (columns, rows) = crate::views::view!(@parts $($definition)+);
        ($name, columns, &[$(stringify!($key)),+], rows)
    }};
    ($name:literal, $($definition:tt)+) => {{
        const PARTS: (&str, crate::views::MakeKeyedRows) = crate::views::view!(@parts $($definition)+);
        ($name, PARTS.0, |context| PARTS.1(context, None))
    }};
    (
        @parts |$dictionary:pat_param| $items:expr, |$item:pat_param| { $($binding:stmt;)* }
        $($column:ident $ty:ident = $value:expr,)+
    ) => {{
        let rows: crate::views::MakeKeyedRows = |context, key| {
            let $dictionary = &crate::dictionary::Dictionary::of(context)?.listing_only(key);
            let mut rows = Vec::new();
            for $item in $items {
                $($binding)*
                rows.push(crate::views::row![$($value),+]);
            }
            Ok(rows)
        };
        (concat!($(stringify!($column), " ", stringify!($ty), ", "),+), rows)
    }};
}
use view;

/// Columns are numbered from 1.
fn number(position: usize) -> i64 {
    position as i64 + 1
}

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
