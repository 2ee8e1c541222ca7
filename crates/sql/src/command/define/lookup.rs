//! Finding and locking the object that a statement names.

use wakeline_catalog::{Address, Handle, Object, Part, Table};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};

use super::{fail, words_for};
use crate::access::Need;
use crate::ast::{Name, ObjectKind, QualifiedName};
use crate::bind::{find_type, open_in_mode, undefined_column, undefined_table, undefined_type};
use crate::context::Context;
use crate::dictionary::undefined_object;

/// An object, or for an index, its table and that part of it.
pub struct Found {
    pub object: Object,
    pub part: Part,
}

impl Found {
    pub fn address(&self) -> Address {
        Address { object: self.object.id(), part: self.part }
    }

    pub fn kind(&self) -> ObjectKind {
        match (&self.object, self.part) {
            (_, Part::Index(_)) => ObjectKind::Index,
            (Object::Table(_), _) => ObjectKind::Table,
            (Object::View(_), _) => ObjectKind::View,
            (Object::Sequence(_), _) => ObjectKind::Sequence,
            (Object::Type(ty), _) if ty.domain().is_some() => ObjectKind::Domain,
            (Object::Type(_), _) => ObjectKind::Type,
            _ => ObjectKind::Extension,
        }
    }

    pub fn require_kind(self, kind: ObjectKind, name: &QualifiedName) -> Result<Found> {
        if self.kind() == kind || (self.kind(), kind) == (ObjectKind::Domain, ObjectKind::Type) {
            return Ok(self);
        }
        let article = if kind == ObjectKind::Index { "an" } else { "a" };
        let message = format!("\"{}\" is not {article} {}", name.name, words_for(kind).noun);
        fail(SqlState::WRONG_OBJECT_TYPE, message)
    }
}

pub fn missing(kind: ObjectKind, name: &QualifiedName) -> Error {
    match kind {
        ObjectKind::Table | ObjectKind::View | ObjectKind::Sequence => {
            undefined_table(words_for(kind).noun, name)
        }
        ObjectKind::Type | ObjectKind::Domain => undefined_type(name),
        _ => undefined_object(words_for(kind).noun, &name.to_string()),
    }
}

/// Locks the relation, the type or the extension `name`, which the user must own. A relation may be of
/// another kind than `kind`.
pub fn open(
    context: &Context,
    kind: ObjectKind,
    name: &QualifiedName,
    mode: LockMode,
    need: Need,
) -> Result<Option<Found>> {
    let transaction = context.transaction()?;
    let database = transaction.database();
    let handle = match kind {
        ObjectKind::Extension => Handle::Extension { database, name: name.name.clone() },
        ObjectKind::Type | ObjectKind::Domain => {
            let Some(ty) = find_type(context, name) else { return Ok(None) };
            Handle::Type { database, schema: ty.schema.clone(), name: ty.name.clone() }
        }
        _ => return Ok(open_in_mode(context, name, mode, need)?.map(|it| relation(it, &name.name))),
    };
    let require_owner = |object: &Object| match object.owner() {
        Some(owner) if !context.authority().acts_as(owner) => {
            let message = format!("must be owner of {} {}", object.kind_name(), object.name());
            fail(SqlState::INSUFFICIENT_PRIVILEGE, message)
        }
        _ => Ok(()),
    };
    context.catalog(|catalog| catalog.find(handle.clone())).iter().try_for_each(require_owner)?;
    let locked = transaction.lock_named(&handle, mode)?;
    locked.iter().try_for_each(require_owner)?;
    Ok(locked.map(|object| Found { object, part: Part::Whole }))
}

/// Locks an object of exactly this kind, which must exist and which the user must own.
pub fn existing(
    context: &Context,
    kind: ObjectKind,
    name: &QualifiedName,
    mode: LockMode,
) -> Result<Found> {
    let missing = || match kind {
        ObjectKind::Type | ObjectKind::Domain | ObjectKind::Extension => missing(kind, name),
        _ => undefined_table("relation", name),
    };
    open(context, kind, name, mode, Need::Ownership)?.ok_or_else(missing)?.require_kind(kind, name)
}

fn relation(object: Object, name: &str) -> Found {
    let index = match &object {
        Object::Table(table) => table.all_indexes().find(|index| index.name == name),
        _ => None,
    };
    Found { object, part: index.map_or(Part::Whole, |index| Part::Index(index.id)) }
}

pub fn place_of(table: &Table, column: &Name) -> Result<usize> {
    let found = table.column_named(&column.text);
    found.map(|(place, _)| place).ok_or_else(|| undefined_column(table, column))
}

/// The position of a column of a table or of a view.
pub fn position_in(relation: &Object, column: &Name) -> Result<usize> {
    let found = relation.columns().iter().position(|it| !it.dropped && it.name == column.text);
    found.ok_or_else(|| {
        let (column, relation) = (&column.text, relation.name());
        let message = format!("column \"{column}\" of relation \"{relation}\" does not exist");
        Error::new(SqlState::UNDEFINED_COLUMN, message)
    })
}

/// For `IF NOT EXISTS`: returns whether the relation exists, and raises a notice if it does.
pub fn skips_existing(context: &mut Context, schema: &str, name: &str) -> Result<bool> {
    let database = context.transaction()?.database();
    let exists = context.catalog(|catalog| catalog.relation(database, schema, name)).is_some();
    if exists {
        super::skip_existing(context, true, relation_exists(name))?;
    }
    Ok(exists)
}

pub fn relation_exists(name: &str) -> Error {
    Error::new(SqlState::DUPLICATE_TABLE, format!("relation \"{name}\" already exists"))
}
