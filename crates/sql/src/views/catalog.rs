//! Databases, tables and settings.

use std::sync::Arc;

use wakeline_catalog::{Database, Table};
use wakeline_settings::{SettingRow, Shape};
use wakeline_types::Result;
use wakeline_value::Value::{self, Null};

use super::{Entry, oid, row};
use crate::command::may_examine;
use crate::context::Context;
use crate::execute::Row;

/// PostgreSQL's number for UTF-8.
pub const UTF8: i64 = 6;
const NO_LIMIT: i64 = -1;

pub const DATABASES: Entry = (
    "pg_database",
    "oid oid, datname name, datdba oid, encoding int4, datlocprovider char, datistemplate bool,
     datallowconn bool, datconnlimit int4, datcollate text, datctype text, datlocale text,
     daticurules text, datacl _text",
    |context| {
        let describe = |database: &Arc<Database>| {
            let id = oid(database.id);
            let name = database.name.as_str();
            let owner = oid(database.owner);
            let acl = super::roles::acl(context, &database.acl);
            row![id, name, owner, UTF8, "b", false, true, NO_LIMIT, "C", "C", "C", Null, acl]
        };
        Ok(context
            .transaction()?
            .catalog(|catalog| catalog.databases())
            .iter()
            .map(describe)
            .collect())
    },
);

fn for_each_table(context: &Context, describe: impl Fn(&Table) -> Row) -> Result<Vec<Row>> {
    let transaction = context.transaction()?;
    let tables = transaction.catalog(|catalog| catalog.tables(transaction.database()));
    Ok(tables.iter().map(|table| describe(table)).collect())
}

pub const TABLES: Entry = (
    "pg_tables",
    "schemaname name, tablename name, tableowner name, tablespace name, hasindexes bool,
     hasrules bool, hastriggers bool, rowsecurity bool",
    |context| {
        for_each_table(context, |table| {
            let has_key = table.index_names().next().is_some();
            row![
                table.schema.as_str(),
                table.name.as_str(),
                context.role_name(table.owner),
                Null,
                has_key,
                false,
                false,
                false
            ]
        })
    },
);

pub const TABLE_STATISTICS: Entry = (
    "pg_stat_user_tables",
    "relid oid, schemaname name, relname name, n_dead_tup int8",
    |context| {
        let dead = context.engine.checkpointer().dead_versions(context.transaction()?.database());
        for_each_table(context, |table| {
            let dead = dead.get(&table.id).map_or(0, |count| *count as i64);
            row![oid(table.id), table.schema.as_str(), table.name.as_str(), dead]
        })
    },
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
