//! Databases, the one tablespace, and settings.

use wakeline_catalog::SUPERUSER_ID;
use wakeline_settings::{SettingRow, Shape};
use wakeline_types::Oid;
use wakeline_value::Value::{self, Null};

use super::{Entry, NONE, array, oid, row, view};
use crate::command::may_examine;
use crate::dictionary::Dictionary;
use crate::execute::Row;

/// PostgreSQL's number for UTF-8.
pub const UTF8: i64 = 6;
const NO_LIMIT: i64 = -1;

const DEFAULT_TABLESPACE: i64 = 1663;

pub const DATABASES: Entry = view!("pg_database",
    |all| all.context.catalog(|catalog| catalog.databases_with_templates()),
    |database| {}
    oid oid = oid(database.id),
    datname name = database.name.as_str(),
    datdba oid = oid(database.owner),
    encoding int4 = UTF8,
    datlocprovider char = "b",
    datistemplate bool = database.is_template,
    datallowconn bool = !database.refuses_connections,
    dathasloginevt bool = false,
    datconnlimit int4 = NO_LIMIT,
    datfrozenxid xid = NONE,
    datminmxid xid = NONE,
    dattablespace oid = DEFAULT_TABLESPACE,
    datcollate text = "C",
    datctype text = "C",
    datlocale text = if database.has_unicode_case { "C.UTF-8" } else { "C" },
    daticurules text = Null,
    datcollversion text = Null,
    datacl _text = super::roles::acl(all.context, &database.acl),
);

pub const TABLESPACES: Entry = view!("pg_tablespace", |_| [DEFAULT_TABLESPACE], |id| {}
    oid oid = id,
    spcname name = "pg_default",
    spcowner oid = oid(SUPERUSER_ID),
    spcacl _text = Null,
    spcoptions _text = Null,
);

/// The database or the role, and the settings, of each that has any.
fn stored_settings(all: &Dictionary) -> impl Iterator<Item = ([Oid; 2], Vec<(String, String)>)> {
    let databases = all.context.catalog(|catalog| catalog.databases()).into_iter();
    let of_databases = databases.map(|it| ([it.id, Oid(0)], it.settings.clone()));
    let of_roles = all.roles().into_iter().map(|it| ([Oid(0), it.id], it.settings.clone()));
    of_databases.chain(of_roles).filter(|(_, settings)| !settings.is_empty())
}

pub const ROLE_SETTINGS: Entry = view!("pg_db_role_setting", |all| stored_settings(all), |([database, role], settings)| {}
    setdatabase oid = oid(database),
    setrole oid = oid(role),
    setconfig _text = array(settings.iter().map(|(name, value)| format!("{name}={value}"))),
);

pub const SETTINGS: Entry = (
    "pg_settings",
    "name text, setting text, unit text, short_desc text, context text, vartype text, min_val text,
     max_val text, enumvals _text, boot_val text, reset_val text",
    |context| {
        let rows = context.settings.rows().into_iter();
        Ok(rows.filter(|row| may_examine(context, row.name)).map(setting).collect())
    },
);

fn setting(setting: SettingRow) -> Row {
    let (range, choices) = match setting.shape.clone() {
        Shape::Integer { min, max, .. } => (Some((min.to_string(), max.to_string())), Null),
        Shape::Real { min, max, .. } => (Some((min, max)), Null),
        Shape::Enum(words) => (None, Value::Array(words.into_iter().map(Value::from).collect())),
        Shape::Bool | Shape::String => (None, Null),
    };
    let (min, max) = range.unzip();
    row![
        setting.name,
        setting.setting,
        setting.shape.unit(),
        setting.description,
        setting.context,
        setting.shape.type_name(),
        min,
        max,
        choices,
        setting.boot_value,
        setting.reset_value,
    ]
}
