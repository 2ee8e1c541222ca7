//! `GRANT` and `REVOKE` of privileges, and `ALTER DEFAULT PRIVILEGES`.

use wakeline_catalog::{DefaultGrants, EVERYONE, Grant, Privileges, Securable, denied};
use wakeline_types::{Error, Oid, Result, SqlState};

use super::roles::{ALTER_LOCK, hold};
use super::secured::Secured;
use crate::ast::{Objects, PrivilegeChange, RoleName};
use crate::context::Context;

fn invalid(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_GRANT_OPERATION, message)
}

fn grantees(context: &Context, change: &PrivilegeChange) -> Result<Vec<Oid>> {
    let id = |name: &RoleName| match name {
        RoleName::Named(name) if name == "public" => match change.grant_option && !change.revoke {
            true => Err(invalid("grant options can only be granted to roles")),
            false => Ok(EVERYONE),
        },
        _ => hold(context, name),
    };
    change.grantees.iter().map(id).collect()
}

fn wanted(change: &PrivilegeChange, kind: Securable) -> Result<Privileges> {
    let wanted = change.privileges.unwrap_or(kind.all());
    match (wanted - kind.all()).each().next() {
        Some((.., name)) => Err(invalid(format!("invalid privilege type {name} for {kind}"))),
        None => Ok(wanted),
    }
}

fn apply(change: &PrivilegeChange, grant: Grant, list: &mut Vec<Grant>) {
    let grantable = if change.grant_option { grant.privileges } else { Privileges::NONE };
    match (change.revoke, change.grant_option) {
        (false, _) => Grant { grantable, ..grant }.add_to(list),
        (true, false) => grant.take_from(list),
        (true, true) => Grant { privileges: Privileges::NONE, grantable, ..grant }.take_from(list),
    }
}

pub fn change(context: &mut Context, objects: &Objects, change: &PrivilegeChange) -> Result<()> {
    let found = Secured::find(context, objects)?;
    let grantees = grantees(context, change)?;
    for seen in found {
        let authority = context.authority();
        let kind = seen.protection.kind;
        let wanted = wanted(change, kind)?;
        if !authority.acts_as(seen.protection.owner) {
            authority.require(&seen.protection, seen.name(), kind.all())?;
        }
        let (_, mut allowed) = authority.grantor(&seen.protection, wanted);
        if !allowed.is_empty() {
            let Some(secured) = seen.locked(context, ALTER_LOCK)? else { continue };
            let (grantor, mut list);
            (grantor, allowed) = authority.grantor(&secured.protection, wanted);
            list = secured.protection.grants().collect();
            for grantee in &grantees {
                apply(change, Grant::new(*grantee, grantor, allowed), &mut list);
            }
            let changed = secured.protection.with_grants(list);
            let sound = changed.without_orphans();
            if sound != changed && !change.cascade {
                let code = SqlState::DEPENDENT_OBJECTS_STILL_EXIST;
                return Err(Error::new(code, "dependent privileges exist")
                    .hint("Use CASCADE to revoke them too."));
            }
            secured.save(context, sound)?;
        }
        if allowed.is_empty() || change.privileges.is_some_and(|named| named != allowed) {
            let (code, verb) = match change.revoke {
                true => (SqlState::PRIVILEGE_NOT_REVOKED, "could be revoked"),
                false => (SqlState::PRIVILEGE_NOT_GRANTED, "were granted"),
            };
            let how_many = if allowed.is_empty() { "no" } else { "not all" };
            context.warn(code, format!("{how_many} privileges {verb} for \"{}\"", seen.name()));
        }
    }
    Ok(())
}

pub fn change_defaults(
    context: &Context,
    owners: &[RoleName],
    schemas: &[String],
    kind: Securable,
    change: &PrivilegeChange,
) -> Result<()> {
    if kind == Securable::Schema && !schemas.is_empty() {
        return Err(invalid("cannot use IN SCHEMA clause when using GRANT/REVOKE ON SCHEMAS"));
    }
    let grantees = grantees(context, change)?;
    let wanted = wanted(change, kind)?;
    let owners = if owners.is_empty() { &[RoleName::CurrentUser] } else { owners };
    let owners = owners.iter().map(|name| hold(context, name)).collect::<Result<Vec<_>>>()?;
    if !owners.iter().all(|owner| context.authority().acts_as(*owner)) {
        return Err(denied("to change default privileges"));
    }
    schemas.iter().try_for_each(|schema| Secured::schema(context, schema).map(drop))?;
    let places: Vec<_> =
        schemas.iter().cloned().map(Some).chain(schemas.is_empty().then_some(None)).collect();
    let transaction = context.transaction()?;
    edit_default_privileges(context, |all| {
        for (&role, schema) in owners.iter().flat_map(|it| places.iter().map(move |at| (it, at))) {
            let usual =
                Vec::from_iter(schema.is_none().then(|| Grant::new(role, role, kind.all())));
            let same =
                |it: &mut DefaultGrants| (it.role, &it.schema, it.kind) == (role, schema, kind);
            let (id, mut grants) = match all.extract_if(.., same).next() {
                Some(old) => (old.id, old.grants),
                None => (transaction.new_id()?, usual.clone()),
            };
            for grantee in &grantees {
                apply(change, Grant::new(*grantee, role, wanted), &mut grants);
            }
            grants.sort_by_key(|grant| grant.grantee);
            if grants != usual {
                all.push(DefaultGrants { id, role, schema: schema.clone(), kind, grants });
            }
        }
        Ok(())
    })
}

/// Removes the default privileges that `should_remove` selects.
pub(super) fn remove_default_privileges(
    context: &Context,
    should_remove: impl Fn(&DefaultGrants) -> bool,
) -> Result<()> {
    let id = context.transaction()?.database();
    let database = context.catalog(|catalog| catalog.database(id));
    if !database.is_some_and(|it| it.default_grants.iter().any(&should_remove)) {
        return Ok(());
    }
    edit_default_privileges(context, |all| {
        all.retain(|it| !should_remove(it));
        Ok(())
    })
}

pub(super) fn edit_default_privileges(
    context: &Context,
    edit: impl FnOnce(&mut Vec<DefaultGrants>) -> Result<()>,
) -> Result<()> {
    let id = context.transaction()?.database();
    super::databases::edit_database(context, id, |database| edit(&mut database.default_grants))
}
