//! `COMMENT ON`.

use std::sync::Arc;

use wakeline_catalog::{Address, Comment, Handle, Object, Part, RoleFlag};
use wakeline_engine::undefined_schema;
use wakeline_types::{Error, Result, SqlState};

use super::lookup::{self, position_in};
use super::{constraints, extensions, fail, schemas};
use crate::access::Need;
use crate::ast::{CommentSubject, ObjectKind, QualifiedName, RoleName};
use crate::bind::undefined_table;
use crate::command::databases::lock_owned;
use crate::command::roles::ALTER_LOCK;
use crate::context::Context;
use crate::dictionary::undefined_object;

const COMMENT_BYTES_MAX: usize = 1 << 20;

pub fn comment(context: &mut Context, subject: &CommentSubject, text: Option<&str>) -> Result<()> {
    let address = match subject {
        CommentSubject::Object(ObjectKind::Extension, name) if name.name == extensions::PLPGSQL => {
            context.notice(
                SqlState::SUCCESSFUL_COMPLETION,
                "procedural languages are not supported, skipping",
            );
            return Ok(());
        }
        CommentSubject::Object(kind, name) => object_address(context, *kind, name)?,
        CommentSubject::Column { relation, column } => {
            let found =
                lookup::open(context, ObjectKind::Table, relation, ALTER_LOCK, Need::Ownership)?;
            let object = found.ok_or_else(|| undefined_table("relation", relation))?.object;
            Address { object: object.id(), part: Part::Column(position_in(&object, column)?) }
        }
        CommentSubject::Constraint { kind, on, name } => {
            let object = lookup::existing(context, *kind, on, ALTER_LOCK)?.object;
            Address { object: object.id(), part: constraint_part(&object, name)? }
        }
    };
    set(context, address, text)
}

fn constraint_part(object: &Object, name: &str) -> Result<Part> {
    match object {
        Object::Table(table) => match constraints::find(table, name)? {
            Part::Index(id) | Part::Constraint(id) => Ok(Part::Constraint(id)),
            _ => Err(Error::unsupported("a comment on a NOT NULL constraint")),
        },
        other => {
            let domain = other.clone().into_type();
            let mut checks = domain.iter().filter_map(|it| it.domain()).flat_map(|it| &it.checks);
            let found = checks.find(|check| check.name == name);
            found
                .map(|check| Part::Constraint(check.id))
                .ok_or_else(|| undefined_object("constraint", name))
        }
    }
}

fn object_address(context: &Context, kind: ObjectKind, name: &QualifiedName) -> Result<Address> {
    let transaction = context.transaction()?;
    let (database, text) = (transaction.database(), name.name.clone());
    let handle = match kind {
        ObjectKind::Schema => {
            return schemas::lock_owned(context, &text)?
                .map(Address::whole)
                .ok_or_else(|| undefined_schema(&text));
        }
        ObjectKind::Database => {
            return lock_owned(context, &text, ALTER_LOCK).map(|it| Address::whole(it.id));
        }
        ObjectKind::Role => {
            let role = context.role(&RoleName::Named(text))?;
            context.require_attribute(RoleFlag::Superuser, "to comment on role")?;
            return transaction.lock_id(role.id, ALTER_LOCK).map(|()| Address::whole(role.id));
        }
        ObjectKind::Publication => Handle::Publication { database, name: text },
        ObjectKind::Subscription => Handle::Subscription { database, name: text },
        _ => return lookup::existing(context, kind, name, ALTER_LOCK).map(|found| found.address()),
    };
    let object =
        transaction.lock_named(&handle, ALTER_LOCK)?.ok_or_else(|| lookup::missing(kind, name))?;
    match object.owner().is_some_and(|owner| context.authority().acts_as(owner)) {
        true => Ok(Address::whole(object.id())),
        false => fail(
            SqlState::INSUFFICIENT_PRIVILEGE,
            format!("must be owner of {} {name}", object.kind_name()),
        ),
    }
}

/// Gives a locked object or its part a comment. An empty text is no comment.
pub fn set(context: &Context, subject: Address, text: Option<&str>) -> Result<()> {
    if text.is_some_and(|text| text.len() > COMMENT_BYTES_MAX) {
        return fail(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            format!("a comment can have at most {COMMENT_BYTES_MAX} bytes"),
        );
    }
    let transaction = context.transaction()?;
    let holder = context.catalog(|catalog| catalog.object(subject.object));
    let database = holder.map_or(transaction.database(), |object| object.database());
    let mut all = context.catalog(|catalog| catalog.comments_on(subject.object)).into_iter();
    let old = all.find(|it| it.subject == subject && it.database == database);
    let new = |id, text: &str| {
        Object::Comment(Arc::new(Comment { id, database, subject, text: text.to_owned() }))
    };
    match (old, text.filter(|text| !text.is_empty())) {
        (Some(old), Some(text)) => transaction.alter(new(old.id, text)),
        (Some(old), None) => transaction.remove(&Object::Comment(old)),
        (None, Some(text)) => transaction.create(new(transaction.new_id()?, text)),
        (None, None) => Ok(()),
    }
}
