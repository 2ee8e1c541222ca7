//! The privilege inquiry functions, such as `has_table_privilege`.

use wakeline_catalog::{EVERYONE, Membership, Privileges, Protection, Securable};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;

use super::{Section, ok};
use crate::ast::RoleName;
use crate::context::Context;
use crate::dictionary::{Dictionary, Relation};

/// The overloads of an inquiry function. The role is optional, and both the role and the object can
/// be given by name or by OID.
macro_rules! forms {
    ($name:literal, $object:literal $(, $column:literal)?) => {
        concat!(
            $name, "(", $object, $(", ", $column,)? ", text) -> bool;",
            $name, "(oid", $(", ", $column,)? ", text) -> bool;",
            $name, "(name, ", $object, $(", ", $column,)? ", text) -> bool;",
            $name, "(name, oid", $(", ", $column,)? ", text) -> bool;",
            $name, "(oid, ", $object, $(", ", $column,)? ", text) -> bool;",
            $name, "(oid, oid", $(", ", $column,)? ", text) -> bool",
        )
    };
}

#[rustfmt::skip]
pub(super) const PRIVILEGES: Section = &[
    (forms!("has_table_privilege", "text"), |context, v| ask(context, v, Securable::Table)),
    // Column privileges are not supported, so these check the table's privileges.
    (forms!("has_any_column_privilege", "text"), |context, v| ask(context, v, Securable::Table)),
    (forms!("has_column_privilege", "text", "text"), of_column),
    (forms!("has_column_privilege", "text", "int2"), of_column),
    (forms!("has_sequence_privilege", "text"), |context, v| ask(context, v, Securable::Sequence)),
    (forms!("has_schema_privilege", "text"), |context, v| ask(context, v, Securable::Schema)),
    (forms!("has_database_privilege", "text"), |context, v| ask(context, v, Securable::Database)),
    (forms!("pg_has_role", "name"), has_role),
];

fn id(value: &Value) -> Option<Oid> {
    match value {
        Value::Named(id, _) => Some(*id),
        Value::Int(id) => Some(Oid(*id as u32)),
        _ => None,
    }
}

fn role(context: &Context, value: &Value) -> Result<Oid> {
    match id(value) {
        Some(id) => Ok(id),
        None if value.as_text()? == "public" => Ok(EVERYONE),
        None => Ok(context.role(&RoleName::Named(value.as_text()?.to_owned()))?.id),
    }
}

/// Splits the arguments into the role, the object, and the names of the privileges in lower case.
fn arguments<'a>(context: &Context, v: &'a [Value]) -> Result<(Oid, &'a Value, Vec<String>)> {
    let (who, rest) = v.split_at(v.len() - 2);
    let who = who.first().map_or(Ok(context.current_user()), |who| role(context, who))?;
    Ok((who, &rest[0], rest[1].as_text()?.split(',').map(|it| it.trim().to_lowercase()).collect()))
}

fn unrecognized(privilege: &str) -> Error {
    let message = format!("unrecognized privilege type: \"{privilege}\"");
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn relation(dictionary: &Dictionary, which: &Value) -> Result<Option<Relation>> {
    match id(which) {
        Some(id) => Ok(dictionary.relation(id)),
        None => dictionary.existing_relation(which.as_text()?).map(Some),
    }
}

/// The owner and ACL of an object. As in PostgreSQL, an unknown name is an error, but an unknown
/// OID gives `None`.
fn protection(context: &Context, kind: Securable, which: &Value) -> Result<Option<Protection>> {
    let dictionary = Dictionary::of(context)?;
    let name = which.as_text().ok();
    let is_meant = |each: Oid, called: &str| id(which) == Some(each) || name == Some(called);
    let (found, code) = match kind {
        Securable::Table | Securable::Sequence => {
            let found = relation(&dictionary, which)?;
            if let Some(other) = &found
                && kind == Securable::Sequence
                && !matches!(other, Relation::Sequence(_))
            {
                let message = format!("\"{}\" is not a sequence", other.name());
                return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
            }
            return Ok(found.map(|relation| relation.protection()));
        }
        Securable::Schema => {
            let found = dictionary.schemas().into_iter().find(|it| is_meant(it.0, &it.1));
            (found.map(|it| dictionary.schema_protection(&it.1)), SqlState::INVALID_SCHEMA_NAME)
        }
        Securable::Database => {
            let mut all = context.catalog(|catalog| catalog.databases()).into_iter();
            let found = all.find(|it| is_meant(it.id, &it.name));
            (found.map(|it| it.protection()), SqlState::INVALID_CATALOG_NAME)
        }
    };
    match (found, name) {
        (None, Some(name)) => Err(Error::new(code, format!("{kind} \"{name}\" does not exist"))),
        (found, _) => Ok(found),
    }
}

/// Whether the role has any of the privileges.
fn ask(context: &Context, v: &[Value], kind: Securable) -> Result<Value> {
    let (who, object, privileges) = arguments(context, v)?;
    let authority = context.authority_of(who);
    let protection = protection(context, kind, object)?;
    let mut has_any = false;
    for words in &privileges {
        let passing_on = words.strip_suffix(" with grant option");
        let wanted = Privileges::named(passing_on.unwrap_or(words));
        let wanted =
            wanted.filter(|it| kind.all().contains(*it)).ok_or_else(|| unrecognized(words))?;
        has_any |= protection.as_ref().is_some_and(|on| match passing_on {
            Some(_) => authority.grantor(on, wanted).1 == wanted,
            None => authority.privileges(on).contains(wanted),
        });
    }
    ok(protection.map(|_| has_any))
}

fn of_column(context: &mut Context, v: &[Value]) -> Result<Value> {
    let mut v = v.to_vec();
    let column = v.remove(v.len() - 2);
    let Some(table) = relation(&Dictionary::of(context)?, &v[v.len() - 2])? else {
        return Ok(Value::Null);
    };
    let mut live = (1..).zip(table.columns()).filter(|(_, each)| !each.dropped);
    let name = column.as_text().ok();
    match (live.any(|(n, each)| column == Value::Int(n) || name == Some(&each.name)), name) {
        (true, _) => ask(context, &v, Securable::Table),
        (false, None) => Ok(Value::Null),
        (false, Some(name)) => {
            let message =
                format!("column \"{name}\" of relation \"{}\" does not exist", table.name());
            Err(Error::new(SqlState::UNDEFINED_COLUMN, message))
        }
    }
}

fn has_role(context: &mut Context, v: &[Value]) -> Result<Value> {
    let (who, wanted, ways) = arguments(context, v)?;
    let wanted = role(context, wanted)?;
    let database = context.connection.database();
    let reached = |counts: fn(&Membership) -> bool| {
        context.catalog(|catalog| catalog.roles_of(who, database, counts))
    };
    let administers = |id: &Oid| {
        let member = context.catalog(|catalog| catalog.role(*id));
        member.is_some_and(|it| it.member_of.iter().any(|it| it.role == wanted && it.admin))
    };
    let mut has_any = context.authority_of(who).superuser;
    for words in &ways {
        has_any |= match words.split_once(" with ").unwrap_or((words, "")) {
            ("member", "") => reached(|_| true).contains(&wanted),
            ("usage", "") => reached(|it| it.inherit).contains(&wanted),
            ("set", "") => reached(|it| it.set).contains(&wanted),
            ("member" | "usage" | "set", "admin option" | "grant option") => {
                reached(|_| true).iter().any(administers)
            }
            _ => return Err(unrecognized(words)),
        };
    }
    ok(has_any)
}
