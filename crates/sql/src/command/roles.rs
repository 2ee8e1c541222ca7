//! Creating, altering and dropping roles, and making them members of one another.

use std::sync::Arc;

use wakeline_auth::Verifier;
use wakeline_catalog::{Membership, Object, Role, RoleFlag, SUPERUSER_ID, denied, predefined};
use wakeline_engine::LockMode;
use wakeline_settings::SessionSettings;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Type, Value};

use super::define::skip_or_fail;
use super::{delegation, grants, ownership, settings};
use crate::ast::{MembershipChange, RoleName, RoleOption, RoleStatement, SettingValue};
use crate::context::Context;
use crate::dictionary::undefined_object;

/// The lock for altering an object. It excludes other alterations, but does not wait for
/// transactions that only use the object.
pub(super) const ALTER_LOCK: LockMode = LockMode::ShareUpdateExclusive;

const TO_ALTER: &str = "to alter role";

pub fn tag(statement: &RoleStatement) -> &'static str {
    match statement {
        RoleStatement::Create { .. } => "CREATE ROLE",
        RoleStatement::Alter { .. } | RoleStatement::Configure { .. } => "ALTER ROLE",
        RoleStatement::Drop { .. } => "DROP ROLE",
        RoleStatement::Membership(change) if change.revoke => "REVOKE ROLE",
        RoleStatement::Membership(_) => "GRANT ROLE",
        RoleStatement::Privileges { change, .. } if change.revoke => "REVOKE",
        RoleStatement::Privileges { .. } => "GRANT",
        RoleStatement::DefaultPrivileges { .. } => "ALTER DEFAULT PRIVILEGES",
        RoleStatement::ReassignOwned { .. } => "REASSIGN OWNED",
        RoleStatement::DropOwned { .. } => "DROP OWNED",
    }
}

pub fn run(context: &mut Context, statement: &RoleStatement) -> Result<()> {
    match statement {
        RoleStatement::Create { name, options } => create(context, name, options),
        RoleStatement::Alter { name, new_name, options } => {
            alter(context, name, new_name.as_deref(), options)
        }
        RoleStatement::Configure { name, setting, values } => {
            configure(context, name, setting.as_deref(), values)
        }
        RoleStatement::Drop { names, if_exists } => {
            context.require_attribute(RoleFlag::CreateRole, "to drop role")?;
            names.iter().try_for_each(|name| drop_role(context, name, *if_exists))
        }
        RoleStatement::Membership(change) => change_memberships(context, change),
        RoleStatement::Privileges { objects, change } => grants::change(context, objects, change),
        RoleStatement::DefaultPrivileges { owners, schemas, kind, change } => {
            grants::change_defaults(context, owners, schemas, *kind, change)
        }
        RoleStatement::ReassignOwned { owners, new_owner } => {
            ownership::reassign(context, owners, new_owner)
        }
        RoleStatement::DropOwned { owners, cascade } => {
            ownership::drop_owned(context, owners, *cascade)
        }
    }
}

pub(super) fn lock(context: &Context, role: &Role, mode: LockMode) -> Result<Arc<Role>> {
    context.transaction()?.lock_object(role.id, mode)?;
    let latest = context.catalog(|catalog| catalog.role(role.id));
    latest.ok_or_else(|| undefined_object("role", &role.name))
}

/// Resolves a role and takes a shared lock on it until the transaction ends. A concurrent
/// `DROP ROLE` must then wait, and sees whatever this transaction gave to the role.
pub(super) fn hold(context: &Context, name: &RoleName) -> Result<Oid> {
    hold_id(context, context.role(name)?.id)
}

fn hold_id(context: &Context, id: Oid) -> Result<Oid> {
    if id == SUPERUSER_ID {
        return Ok(id);
    }
    let name = context.role_name(id);
    context.transaction()?.lock_object(id, LockMode::AccessShare)?;
    context.catalog(|it| it.role(id)).map(|_| id).ok_or_else(|| undefined_object("role", &name))
}

pub(super) fn save(context: &Context, role: Role) -> Result<()> {
    let transaction = context.transaction()?;
    let id = role.id;
    match transaction.catalog(|catalog| catalog.object(id)) {
        Some(_) => transaction.alter(Object::Role(Arc::new(role))),
        None => transaction.create(Object::Role(Arc::new(role))),
    }
}

fn reserved(name: &str) -> Error {
    Error::new(SqlState::RESERVED_NAME, format!("role name \"{name}\" is reserved"))
}

/// Fails if `name` is reserved, or if a role already has it.
fn available<'a>(context: &Context, name: &'a str) -> Result<&'a str> {
    if name.starts_with("pg_") || matches!(name, "public" | "none") {
        return Err(reserved(name));
    }
    if context.catalog(|catalog| catalog.role_named(name)).is_some() {
        let message = format!("role \"{name}\" already exists");
        return Err(Error::new(SqlState::DUPLICATE_OBJECT, message));
    }
    Ok(name)
}

/// The role whose `ADMIN` option lets the current user administer `role`. Only a superuser may
/// administer a superuser.
fn administrator(context: &Context, role: &Role, action: &str) -> Result<Oid> {
    if role.has(RoleFlag::Superuser) || context.authority().superuser {
        return context.require_superuser(action).map(|()| SUPERUSER_ID);
    }
    let holder = context.catalog(|catalog| {
        let administers = |it: &Membership| it.role == role.id && it.admin;
        let mut own = catalog.roles_of(context.current_user(), None, |it| it.inherit).into_iter();
        own.find(|id| catalog.role(*id).is_some_and(|it| it.member_of.iter().any(administers)))
    });
    holder.ok_or_else(|| {
        let name = &role.name;
        denied(action).detail(format!("It needs the ADMIN option on role \"{name}\"."))
    })
}

fn create(context: &mut Context, name: &str, options: &[RoleOption]) -> Result<()> {
    const ACTION: &str = "to create role";
    context.require_attribute(RoleFlag::CreateRole, ACTION)?;
    let role = Role::new(context.transaction()?.new_id()?, name);
    let role = with_options(context, role, options, ACTION)?;
    let id = role.id;
    available(context, name)?;
    save(context, role)?;
    if !context.authority().superuser {
        let creator = context.role(&RoleName::CurrentUser)?;
        let mut creator = Role::clone(&*lock(context, &creator, ALTER_LOCK)?);
        let grantor = SUPERUSER_ID;
        let admin = true;
        let inherit = false;
        let set = false;
        creator.member_of.push(Membership { role: id, grantor, admin, inherit, set });
        save(context, creator)?;
    }
    let new = || vec![RoleName::Named(name.to_owned())];
    options.iter().try_for_each(|option| {
        let (roles, members, admin) = match option {
            RoleOption::InRoles(roles) => (roles.clone(), new(), None),
            RoleOption::Members(members) => (new(), members.clone(), None),
            RoleOption::Admins(members) => (new(), members.clone(), Some(true)),
            _ => return Ok(()),
        };
        change_memberships(context, &MembershipChange { roles, members, admin, ..<_>::default() })
    })
}

/// Locks a role for `ALTER ROLE`, and returns a copy to change. With `self_service`, a role needs
/// no privilege to alter itself.
fn lock_to_alter(context: &Context, name: &RoleName, self_service: bool) -> Result<Role> {
    let check = |role: &Role| match role.is_predefined() {
        true => Err(reserved(&role.name)),
        false if self_service && role.id == context.current_user() => Ok(()),
        false => (context.require_attribute(RoleFlag::CreateRole, TO_ALTER))
            .and_then(|()| administrator(context, role, TO_ALTER).map(drop)),
    };
    let role = context.role(name)?;
    // Check before locking, so that an unauthorized user cannot hold the lock. Check again
    // afterwards, because the role may have changed.
    check(&role)?;
    let role = Role::clone(&*lock(context, &role, ALTER_LOCK)?);
    check(&role).map(|()| role)
}

/// Sets or resets one of the settings with which a role's sessions begin, or resets them all.
fn configure(
    context: &Context,
    name: &RoleName,
    setting: Option<&str>,
    values: &[SettingValue],
) -> Result<()> {
    let mut role = lock_to_alter(context, name, true)?;
    edit_settings(context, &mut role.settings, setting, values)?;
    save(context, role)
}

/// Sets or resets one of the settings of a role or a database, or with no `setting`, resets all.
pub(super) fn edit_settings(
    context: &Context,
    all: &mut Vec<(String, String)>,
    setting: Option<&str>,
    values: &[SettingValue],
) -> Result<()> {
    const SETTINGS_MAX: usize = 1000;
    let check_privilege = |setting: &str| match context.authority().superuser {
        true => Ok(()),
        false => SessionSettings::check_anyone_may_set(setting),
    };
    let Some(setting) = setting else {
        // `RESET ALL` keeps the settings that this user would not be allowed to set.
        all.retain(|(setting, _)| check_privilege(setting).is_err());
        return Ok(());
    };
    check_privilege(setting)?;
    let value = settings::joined(setting, values)?;
    let setting = SessionSettings::check_role_setting(setting, value.as_deref())?;
    let place = all.iter().position(|(known, _)| *known == setting);
    match (place, value) {
        (Some(place), Some(value)) => all[place].1 = value,
        (Some(place), None) => drop(all.remove(place)),
        (None, Some(_)) if all.len() == SETTINGS_MAX => {
            let message = format!("a role or a database can have at most {SETTINGS_MAX} settings");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        (None, Some(value)) => all.push((setting, value)),
        (None, None) => {}
    }
    Ok(())
}

fn alter(
    context: &mut Context,
    name: &RoleName,
    new_name: Option<&str>,
    options: &[RoleOption],
) -> Result<()> {
    let is_password = |option: &RoleOption| matches!(option, RoleOption::Password(_));
    let only_password = new_name.is_none() && options.iter().all(is_password);
    let mut role = lock_to_alter(context, name, only_password)?;
    if let Some(new_name) = new_name {
        let in_use = [SUPERUSER_ID, context.current_user(), context.settings.identity().session.id];
        if in_use.contains(&role.id) {
            return Err(Error::unsupported("renaming the first superuser or the session's user"));
        }
        role.name = available(context, new_name)?.to_owned();
    }
    let role = with_options(context, role, options, TO_ALTER)?;
    if role.id == SUPERUSER_ID && !role.has(RoleFlag::Superuser) {
        return Err(Error::unsupported("taking SUPERUSER from the first superuser"));
    }
    save(context, role)
}

fn with_options(
    context: &mut Context,
    mut role: Role,
    options: &[RoleOption],
    action: &str,
) -> Result<Role> {
    use RoleFlag::{BypassRls, CreateDb, Replication, Superuser};
    for option in options {
        match option {
            RoleOption::Flag(flag, on) => {
                // A user must have one of these attributes in order to grant or revoke it.
                if matches!(flag, Superuser | Replication | CreateDb | BypassRls)
                    && role.has(*flag) != *on
                {
                    context.require_attribute(*flag, action)?;
                }
                _ = if *on { role.flags.insert(*flag) } else { role.flags.remove(flag) };
            }
            RoleOption::ConnectionLimit(limit) => role.connection_limit = *limit,
            RoleOption::Password(None) => role.verifier = None,
            RoleOption::Password(Some(given)) if Verifier::is_of_nothing(given) => {
                let message = "empty string is not a valid password, clearing password";
                context.notice(SqlState::SUCCESSFUL_COMPLETION, message);
                role.verifier = None;
            }
            RoleOption::Password(Some(given)) => role.verifier = Some(Verifier::to_store(given)?),
            RoleOption::ValidUntil(text) => {
                if let Value::Timestamptz(end) =
                    Value::parse(Type::Timestamptz, text, &context.style)?
                {
                    role.valid_until = Some(end.0);
                }
            }
            RoleOption::InRoles(_) | RoleOption::Members(_) | RoleOption::Admins(_) => {}
        }
    }
    Ok(role)
}

fn drop_role(context: &mut Context, name: &RoleName, if_exists: bool) -> Result<()> {
    if !matches!(name, RoleName::Named(name) if name != "public") {
        let message = "cannot use special role specifier in DROP ROLE";
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    let role = match context.role(name) {
        Ok(role) => role,
        Err(missing) => return skip_or_fail(context, if_exists, missing),
    };
    let settings = &context.settings;
    let own = [context.current_user(), settings.identity().session.id, settings.login().session.id];
    if own.contains(&role.id) {
        return Err(Error::new(SqlState::OBJECT_IN_USE, "current user cannot be dropped"));
    }
    administrator(context, &role, "to drop role")?;
    let needed = |detail: String| {
        let message =
            format!("role \"{}\" cannot be dropped because some objects depend on it", role.name);
        Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message).detail(detail)
    };
    if role.id == SUPERUSER_ID || role.is_predefined() {
        return Err(needed("The database system requires it.".into()));
    }
    let locked = match lock(context, &role, LockMode::AccessExclusive) {
        Err(gone) if gone.code == SqlState::UNDEFINED_OBJECT => {
            return skip_or_fail(context, if_exists, gone);
        }
        locked => locked?,
    };
    let granted = || delegation::granted_by(context, role.id);
    if let Some(dependent) = ownership::dependent_of(context, role.id).or_else(granted) {
        return Err(needed(dependent).hint("Use REASSIGN OWNED and DROP OWNED in each database."));
    }
    context.transaction()?.remove(&Object::Role(locked))
}

fn change_memberships(context: &mut Context, change: &MembershipChange) -> Result<()> {
    for role in &change.roles {
        let role = context.role(role)?;
        let action =
            format!("to {} role \"{}\"", if change.revoke { "revoke" } else { "grant" }, role.name);
        if role.id == predefined::DATABASE_OWNER {
            return Err(Error::unsupported("an explicit member of pg_database_owner"));
        }
        administrator(context, &role, &action)?;
        // Lock the granted role too, so that two concurrent opposite grants cannot form a cycle.
        lock(context, &role, ALTER_LOCK)?;
        // Check again, since the lock's previous holder may have revoked the ADMIN option.
        let grantor = administrator(context, &role, &action)?;
        hold_id(context, grantor)?;
        let former_administrators = delegation::administrators(context, role.id);
        for member in &change.members {
            let member = Role::clone(&*lock(context, &*context.role(member)?, ALTER_LOCK)?);
            if member.is_predefined() {
                return Err(reserved(&member.name));
            }
            change_membership(context, change, &role, grantor, member)?;
        }
        delegation::revoke_orphans(context, role.id, &former_administrators, change.cascade)?;
    }
    Ok(())
}

fn change_membership(
    context: &mut Context,
    change: &MembershipChange,
    role: &Role,
    grantor: Oid,
    mut member: Role,
) -> Result<()> {
    let before = member.member_of.clone();
    let name = member.name.clone();
    // A superuser can revoke a grant by any grantor, since that grantor may no longer exist.
    let anyones = change.revoke && grantor == SUPERUSER_ID && context.authority().superuser;
    let concerned = |it: &Membership| it.role == role.id && (anyones || it.grantor == grantor);
    let exists = before.iter().any(concerned);
    if change.revoke && !exists {
        let message =
            format!("role \"{name}\" has not been granted membership in role \"{}\"", role.name);
        context.warn(SqlState::WARNING, message);
        return Ok(());
    }
    if !exists {
        if context.catalog(|it| it.roles_of(role.id, None, |_| true)).contains(&member.id) {
            let message = format!("role \"{}\" is a member of role \"{name}\"", role.name);
            return Err(Error::new(SqlState::INVALID_GRANT_OPERATION, message));
        }
        let inherit = member.has(RoleFlag::Inherit);
        member.member_of.push(Membership {
            role: role.id,
            grantor,
            admin: false,
            inherit,
            set: true,
        });
    }
    if change.revoke && change.admin.or(change.inherit).or(change.set).is_none() {
        member.member_of.retain(|it| !concerned(it));
    }
    for it in member.member_of.iter_mut().filter(|it| concerned(it)) {
        it.admin = change.admin.unwrap_or(it.admin);
        it.inherit = change.inherit.unwrap_or(it.inherit);
        it.set = change.set.unwrap_or(it.set);
    }
    if member.member_of == before && !change.revoke {
        let message = format!(
            "role \"{name}\" has already been granted membership in role \"{}\"",
            role.name
        );
        context.notice(SqlState::SUCCESSFUL_COMPLETION, message);
        return Ok(());
    }
    save(context, member)
}
