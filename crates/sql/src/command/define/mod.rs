//! Creating, altering and dropping the objects of a database.

mod adopt;
mod alter;
mod alter_column;
mod columns;
mod comments;
mod constraints;
mod domains;
mod drop;
mod enums;
mod extensions;
mod foreign_keys;
mod indexes;
mod lookup;
mod naming;
mod rename;
mod replica_identity;
mod schemas;
mod sequences;
mod tables;
mod temporary;
mod views;

use wakeline_types::{Error, Result, SqlState};

pub use self::adopt::adopt;
pub use self::drop::drop_all;
pub use self::foreign_keys::set_constraints;
pub use self::schemas::drop_schema;
pub use self::tables::truncate;
pub use self::temporary::{
    apply_on_commit, discard_temporaries, drop_abandoned_temporaries, refuse_held_temporaries,
};
use super::{Outcome, definition};
use crate::ast::{Definition, ObjectKind};
use crate::context::Context;

pub fn run(context: &mut Context, statement: &Definition) -> Result<Outcome> {
    if let Definition::TableAs { table, columns, query, with_data } = statement {
        return tables::create_as(context, table, columns, query, *with_data);
    }
    definition(context, tag(statement), |context| match statement {
        Definition::Table(create) => tables::create(context, create),
        Definition::AlterTable { table, if_exists, actions } => {
            alter::alter_table(context, table, *if_exists, actions)
        }
        Definition::Index(create) => indexes::create(context, create),
        Definition::IndexOptions { index, if_exists, change } => {
            indexes::change_options(context, index, *if_exists, change)
        }
        Definition::View(create) => views::create(context, create),
        Definition::Sequence { name, options } => sequences::create(context, name, options),
        Definition::AlterSequence { name, if_exists, options } => {
            sequences::alter(context, name, *if_exists, options)
        }
        Definition::Schema { name, owner, if_not_exists } => {
            schemas::create(context, name.as_deref(), owner, *if_not_exists)
        }
        Definition::Enum { name, labels } => enums::create(context, name, labels),
        Definition::AlterEnum { name, change } => enums::alter(context, name, change),
        Definition::Domain { name, value, constraints } => {
            domains::create(context, name, value, constraints)
        }
        Definition::AlterDomain { name, action } => domains::alter(context, name, action),
        Definition::Extension { name, schema, version, if_not_exists } => {
            extensions::create(context, name, schema.as_deref(), version.as_deref(), *if_not_exists)
        }
        Definition::Comment { subject, text } => {
            comments::comment(context, subject, text.as_deref())
        }
        Definition::Alter { kind, name, if_exists, change } => {
            rename::alter(context, *kind, name, *if_exists, change)
        }
        Definition::Drop { kind, names, if_exists, cascade } => {
            drop::drop_named(context, *kind, names, *if_exists, *cascade)
        }
        Definition::TableAs { .. } => Ok(()),
    })
}

fn tag(statement: &Definition) -> &'static str {
    match statement {
        Definition::Table(_) => "CREATE TABLE",
        Definition::TableAs { .. } => "CREATE TABLE AS",
        Definition::AlterTable { .. } => "ALTER TABLE",
        Definition::Index(_) => "CREATE INDEX",
        Definition::IndexOptions { .. } => "ALTER INDEX",
        Definition::View(_) => "CREATE VIEW",
        Definition::Sequence { .. } => "CREATE SEQUENCE",
        Definition::AlterSequence { .. } => "ALTER SEQUENCE",
        Definition::Schema { .. } => "CREATE SCHEMA",
        Definition::Enum { .. } => "CREATE TYPE",
        Definition::AlterEnum { .. } => "ALTER TYPE",
        Definition::Domain { .. } => "CREATE DOMAIN",
        Definition::AlterDomain { .. } => "ALTER DOMAIN",
        Definition::Extension { .. } => "CREATE EXTENSION",
        Definition::Comment { .. } => "COMMENT",
        Definition::Alter { kind, .. } => words_for(*kind).alter,
        Definition::Drop { kind, .. } => words_for(*kind).drop,
    }
}

/// What messages and tags call a kind of object.
struct Words {
    noun: &'static str,
    alter: &'static str,
    drop: &'static str,
}

fn words_for(kind: ObjectKind) -> Words {
    macro_rules! words {
        ($noun:literal, $keyword:literal) => {
            Words {
                noun: $noun,
                alter: concat!("ALTER ", $keyword),
                drop: concat!("DROP ", $keyword),
            }
        };
    }
    match kind {
        ObjectKind::Table => words!("table", "TABLE"),
        ObjectKind::View => words!("view", "VIEW"),
        ObjectKind::Index => words!("index", "INDEX"),
        ObjectKind::Sequence => words!("sequence", "SEQUENCE"),
        ObjectKind::Type => words!("type", "TYPE"),
        ObjectKind::Domain => words!("domain", "DOMAIN"),
        ObjectKind::Schema => words!("schema", "SCHEMA"),
        ObjectKind::Extension => words!("extension", "EXTENSION"),
        ObjectKind::Database => words!("database", "DATABASE"),
        ObjectKind::Role => words!("role", "ROLE"),
        ObjectKind::Publication => words!("publication", "PUBLICATION"),
        ObjectKind::Subscription => words!("subscription", "SUBSCRIPTION"),
    }
}

/// Returns the error `missing`, or under `IF EXISTS` reports it as a notice instead.
pub(super) fn skip_or_fail(context: &mut Context, if_exists: bool, missing: Error) -> Result<()> {
    if !if_exists {
        return Err(missing);
    }
    context.notice(SqlState::SUCCESSFUL_COMPLETION, format!("{}, skipping", missing.message));
    Ok(())
}

/// Returns the error `taken`, or under `IF NOT EXISTS` reports it as a notice instead.
fn skip_existing(context: &mut Context, if_not_exists: bool, taken: Error) -> Result<()> {
    if !if_not_exists {
        return Err(taken);
    }
    context.notice(taken.code, format!("{}, skipping", taken.message));
    Ok(())
}

fn fail<T>(code: SqlState, message: impl Into<String>) -> Result<T> {
    Err(Error::new(code, message))
}
