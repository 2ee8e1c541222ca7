//! Changing the owner of objects, and finding, reassigning or dropping all that a role owns.

use std::sync::Arc;

use wakeline_catalog::{
    Address, DefaultGrants, Object, Privileges, RoleFlag, SUPERUSER_ID, Securable, Table, denied,
};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Oid, Result, SqlState};

use super::define::{drop_all, drop_schema};
use super::delegation;
use super::grants::{edit_default_privileges, remove_default_privileges};
use super::roles::{ALTER_LOCK, hold};
use super::secured::Secured;
use crate::ast::{Objects, RoleName};
use crate::context::Context;

/// Resolves the role of an `OWNER TO` clause. The current user must be able to `SET ROLE` to it.
pub(super) fn new_owner(context: &Context, name: &RoleName) -> Result<Oid> {
    let owner = hold(context, name)?;
    if !context.may_become(context.current_user(), owner) {
        let message = format!("must be able to SET ROLE \"{}\"", context.role_name(owner));
        return Err(Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message));
    }
    Ok(owner)
}

/// The new owner needs `CREATE` on the object's schema, unless the current user is a superuser.
pub(super) fn require_may_own_in(context: &Context, owner: Oid, schema: &str) -> Result<()> {
    match context.authority().superuser {
        true => Ok(()),
        false => context.require_on_schema(owner, schema, Privileges::CREATE),
    }
}

/// Changes the owner in a locked table's definition, and the owner of its columns' sequences.
pub(super) fn give_table(context: &Context, table: &mut Table, to: &RoleName) -> Result<()> {
    let owner = new_owner(context, to)?;
    require_may_own_in(context, owner, &table.schema)?;
    table.acl = table.protection().given_to(owner).acl;
    table.owner = owner;
    let transaction = context.transaction()?;
    for id in table.columns.iter().filter_map(|column| column.owned_sequence) {
        for sequence in
            transaction.lock_object(id, ALTER_LOCK)?.into_iter().flat_map(Secured::all_of)
        {
            sequence.save(context, sequence.protection.given_to(owner))?;
        }
    }
    Ok(())
}

/// `ALTER SCHEMA` or `ALTER DATABASE`, with `OWNER TO`.
pub fn transfer(context: &Context, object: &Objects, to: &RoleName) -> Result<()> {
    for seen in Secured::find(context, object)? {
        seen.require_owner(context)?;
        seen.locked(context, ALTER_LOCK)?.map_or(Ok(()), |secured| give(context, secured, to))?;
    }
    Ok(())
}

/// Changes the owner of a locked object other than a table.
pub(super) fn give(context: &Context, secured: Secured, to: &RoleName) -> Result<()> {
    secured.require_owner(context)?;
    let owner = new_owner(context, to)?;
    if owner == secured.protection.owner {
        return Ok(());
    }
    match (secured.protection.kind, secured.object.schema()) {
        (_, Some(schema)) => require_may_own_in(context, owner, schema)?,
        (Securable::Schema, _) => {
            context.require_on_database(context.current_user(), Privileges::CREATE)?
        }
        _ => context.require_attribute(RoleFlag::CreateDb, "to change owner of database")?,
    }
    let id = secured.object.id();
    let referrers = context.catalog(|catalog| catalog.referrers(id));
    if referrers.iter().flat_map(Object::columns).any(|it| it.owned_sequence == Some(id)) {
        return Err(Error::unsupported("changing the owner of a column's sequence")
            .hint("Change the owner of its table."));
    }
    secured.save(context, secured.protection.given_to(owner))
}

fn mentions(defaults: &DefaultGrants, role: Oid) -> bool {
    defaults.role == role || defaults.grants.iter().any(|grant| grant.involves(role))
}

/// Describes an object, in any database, that prevents `role` from being dropped.
pub(super) fn dependent_of(context: &Context, role: Oid) -> Option<String> {
    let mut objects = context.catalog(|catalog| catalog.objects());
    objects.retain(|it| context.catalog(|catalog| catalog.database(it.database())).is_some());
    let dependent = |it: Secured| {
        let kind = it.protection.kind;
        let name = it.name();
        match &it.object {
            _ if it.protection.owner == role => Some(format!("It owns the {kind} \"{name}\".")),
            _ if it.protection.grants().any(|grant| grant.involves(role)) => {
                Some(format!("It has privileges on the {kind} \"{name}\"."))
            }
            Object::Database(all) if all.default_grants.iter().any(|it| mentions(it, role)) => {
                Some(format!("It is in the default privileges of database \"{}\".", all.name))
            }
            _ => None,
        }
    };
    let owned = objects.iter().find(|it| it.owner() == Some(role));
    let owned = owned.map(|it| format!("It owns the {} \"{}\".", it.kind_name(), it.name()));
    owned.or_else(|| objects.into_iter().flat_map(Secured::all_of).find_map(dependent))
}

/// Locks and returns the objects of this database that have no ACL, and belong to `owners`.
fn unsecured_objects(context: &Context, owners: &[Oid]) -> Result<Vec<Object>> {
    let transaction = context.transaction()?;
    let is_owned = |it: &Object| {
        it.database() == transaction.database()
            && it.owner().is_some_and(|owner| owners.contains(&owner))
    };
    let seen = context.catalog(|catalog| catalog.objects()).into_iter().filter(is_owned);
    let locked = seen.map(|it| transaction.lock_object(it.id(), LockMode::AccessExclusive));
    Ok(locked.collect::<Result<Vec<_>>>()?.into_iter().flatten().filter(is_owned).collect())
}

/// Resolves the roles of `REASSIGN OWNED` or `DROP OWNED`. The current user must have their
/// privileges, and they must not be system roles.
fn resolve_owners(context: &Context, names: &[RoleName], verb: &str) -> Result<Vec<Oid>> {
    let check = |name| match context.role(name)? {
        role if !context.authority().acts_as(role.id) => Err(denied(format!("to {verb} objects"))),
        role if role.id == SUPERUSER_ID || role.is_predefined() => Err(Error::new(
            SqlState::DEPENDENT_OBJECTS_STILL_EXIST,
            format!("cannot {verb} objects owned by role {}: the system requires them", role.name),
        )),
        role => Ok(role.id),
    };
    names.iter().map(check).collect()
}

/// Locks and visits each database, and each object of this database, that `concerned` selects.
fn for_each(
    context: &mut Context,
    mode: LockMode,
    concerned: impl Fn(&Secured) -> bool,
    mut visit: impl FnMut(&mut Context, Secured) -> Result<()>,
) -> Result<()> {
    let database = context.transaction()?.database();
    let in_sight = |it: &Secured| {
        it.object.database() == database || it.protection.kind == Securable::Database
    };
    let all = context.catalog(|catalog| catalog.objects()).into_iter().flat_map(Secured::all_of);
    for seen in all.filter(|it| in_sight(it) && concerned(it)) {
        if let Some(secured) = seen.locked(context, mode)?.filter(&concerned) {
            visit(context, secured)?;
        }
    }
    Ok(())
}

pub fn reassign(context: &mut Context, owners: &[RoleName], new_owner: &RoleName) -> Result<()> {
    let owners = resolve_owners(context, owners, "reassign")?;
    let new_owner = hold(context, new_owner)?;
    if !context.authority().acts_as(new_owner) {
        return Err(denied("to reassign objects"));
    }
    for mut object in unsecured_objects(context, &owners)? {
        match &mut object {
            Object::Publication(it) => Arc::make_mut(it).owner = new_owner,
            Object::Subscription(it) => Arc::make_mut(it).owner = new_owner,
            Object::Type(it) => Arc::make_mut(it).owner = new_owner,
            Object::Extension(it) => Arc::make_mut(it).owner = new_owner,
            _ => {}
        }
        context.transaction()?.alter(object)?;
    }
    let owned = |it: &Secured| owners.contains(&it.protection.owner);
    for_each(context, ALTER_LOCK, owned, |context, it| {
        it.save(context, it.protection.given_to(new_owner))
    })
}

pub fn drop_owned(context: &mut Context, owners: &[RoleName], cascade: bool) -> Result<()> {
    let owners = resolve_owners(context, owners, "drop")?;
    let mut targets = Vec::new();
    for object in unsecured_objects(context, &owners)? {
        if matches!(object, Object::Subscription(_)) {
            return Err(Error::unsupported("DROP OWNED of a subscription")
                .hint("Use DROP SUBSCRIPTION, which drops its slot on the publisher too."));
        }
        targets.push(Address::whole(object.id()));
    }
    delegation::revoke_granted_by(context, &owners)?;
    let mut schemas = Vec::new();
    let owned = |it: &Secured| {
        it.protection.kind != Securable::Database && owners.contains(&it.protection.owner)
    };
    for_each(context, LockMode::AccessExclusive, owned, |_, it| {
        match it.protection.kind {
            Securable::Schema => schemas.push(it.name().to_owned()),
            _ => targets.push(Address::whole(it.object.id())),
        }
        Ok(())
    })?;
    drop_all(context, &targets, cascade)?;
    schemas.iter().try_for_each(|name| drop_schema(context, name, true, cascade))?;
    let taken = |it: &Secured, grantee| grantee != it.protection.owner && owners.contains(&grantee);
    let granted = |it: &Secured| it.protection.grants().any(|grant| taken(it, grant.grantee));
    for_each(context, ALTER_LOCK, granted, |context, it| {
        let kept = it.protection.grants().filter(|grant| !taken(&it, grant.grantee)).collect();
        it.save(context, it.protection.with_grants(kept).without_orphans())
    })?;
    edit_default_privileges(context, |all| {
        all.iter_mut().for_each(|it| it.grants.retain(|grant| !owners.contains(&grant.grantee)));
        Ok(())
    })?;
    remove_default_privileges(context, |it| {
        owners.contains(&it.role) || it.schema.is_some() && it.grants.is_empty()
    })
}
