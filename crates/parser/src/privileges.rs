//! Lowering `GRANT`, `REVOKE`, and the statements that change who owns what.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_catalog::{Privileges, Securable};
use wakeline_types::Result;

use super::parts::{
    Parts, identifier, list, location, only, open, qualified_name, refuse_as, words,
};
use super::roles::{role_name, role_names};
use super::{misplaced, syntax_error};
use crate::ast::{MembershipChange, Objects, PrivilegeChange, RoleStatement};

pub fn statement(node: &SyntaxNode) -> Result<RoleStatement> {
    #[rustfmt::skip]
    let noise = [
        GRANT_KW, REVOKE_KW, TO_KW, FROM_KW, RESTRICT, ALTER_KW, DEFAULT_KW, PRIVILEGES_KW,
        REASSIGN_KW, DROP_KW, OWNED_KW, BY_KW,
    ];
    open(node, &noise, |parts| match node.kind() {
        GRANT | REVOKE => match parts.take(ON_PRIVILEGE_OBJECTS_CLAUSE) {
            Some(on) => Ok(RoleStatement::Privileges {
                objects: only(&on, &[ON_KW], objects)?,
                change: privilege_change(parts, node.kind() == REVOKE)?,
            }),
            None => membership(parts, node.kind() == REVOKE).map(RoleStatement::Membership),
        },
        ALTER_DEFAULT_PRIVILEGES => default_privileges(parts),
        REASSIGN => {
            let owners = role_names(&parts.next()?)?;
            let new_owners = parts.next()?;
            Ok(RoleStatement::ReassignOwned {
                owners,
                new_owner: only(&new_owners, &[], role_name)?,
            })
        }
        _ => {
            let cascade = parts.flag(CASCADE);
            Ok(RoleStatement::DropOwned { owners: role_names(&parts.next()?)?, cascade })
        }
    })
}

fn objects(node: &SyntaxNode) -> Result<Objects> {
    let noise = [ALL_KW, TABLES_KW, SEQUENCES_KW, IN_KW, SCHEMA_KW, DATABASE_KW];
    let names = || list(node, &noise, identifier);
    let relations = || list(node, &[TABLE_KW, SEQUENCE_KW], qualified_name);
    Ok(match node.kind() {
        PRIVILEGE_DEFAULT | PRIVILEGE_TABLE => Objects::Relations(Securable::Table, relations()?),
        PRIVILEGE_SEQUENCE => Objects::Relations(Securable::Sequence, relations()?),
        PRIVILEGE_ALL_TABLES_IN_SCHEMA => Objects::AllInSchemas(Securable::Table, names()?),
        PRIVILEGE_ALL_SEQUENCES_IN_SCHEMA => Objects::AllInSchemas(Securable::Sequence, names()?),
        PRIVILEGE_SCHEMA => Objects::Schemas(names()?),
        PRIVILEGE_DATABASE => Objects::Databases(names()?),
        _ => return Err(refuse_as(node, format_args!("a privilege on {node}"))),
    })
}

fn privilege_change(parts: &mut Parts, revoke: bool) -> Result<PrivilegeChange> {
    let written = parts.take_if(|kind| matches!(kind, ALL_PRIVILEGES | REVOKE_COMMAND_LIST));
    let written = written.ok_or_else(|| parts.lacking())?;
    if let Some(columns) = written.descendants().find(|each| each.kind() == COLUMN_REF_LIST) {
        return Err(refuse_as(&columns, "a privilege on some columns"));
    }
    let privilege = |node: &SyntaxNode| {
        let name = words(node);
        let unknown =
            || syntax_error(format!("unrecognized privilege type \"{name}\""), location(node));
        Privileges::named(&name).ok_or_else(unknown)
    };
    let privileges = match written.kind() {
        ALL_PRIVILEGES => None,
        _ => list(&written, &[], privilege)?.into_iter().reduce(|all, one| all | one),
    };
    let with = parts.take(GRANT_WITH_CLAUSE);
    if let Some(other) = with.as_ref().filter(|with| words(with) != "with grant option") {
        return Err(misplaced(other));
    }
    Ok(PrivilegeChange {
        revoke,
        privileges,
        grantees: role_names(&parts.required(ROLE_REF_LIST)?)?,
        grant_option: with.is_some() || parts.flag(GRANT_OPTION_FOR),
        cascade: parts.flag(CASCADE),
    })
}

fn membership(parts: &mut Parts, revoke: bool) -> Result<MembershipChange> {
    let mut taken = |kind| parts.flag(kind).then_some(false);
    let mut change = MembershipChange {
        revoke,
        admin: taken(ADMIN_OPTION_FOR),
        inherit: taken(INHERIT_OPTION_FOR),
        set: taken(SET_OPTION_FOR),
        roles: role_names(&parts.required(REVOKE_COMMAND_LIST)?)?,
        members: role_names(&parts.required(ROLE_REF_LIST)?)?,
        cascade: parts.flag(CASCADE),
    };
    let Some(with) = parts.take(GRANT_WITH_CLAUSE) else { return Ok(change) };
    for option in words(&with).trim_start_matches("with ").split(" , ") {
        let (name, value) = option.split_once(' ').unwrap_or((option, ""));
        *match name {
            "admin" => &mut change.admin,
            "inherit" => &mut change.inherit,
            "set" => &mut change.set,
            _ => {
                let message = format!("unrecognized role option \"{name}\"");
                return Err(syntax_error(message, location(&with)));
            }
        } = Some(value != "false");
    }
    Ok(change)
}

fn default_privileges(parts: &mut Parts) -> Result<RoleStatement> {
    let owners =
        parts.optional(FOR_ROLES, |it| only(it, &[FOR_KW, ROLE_KW, USER_KW], role_names))?;
    let schemas = parts.optional(IN_SCHEMAS, |it| list(it, &[IN_KW, SCHEMA_KW], identifier))?;
    let action = parts.next()?;
    open(&action, &[GRANT_KW, REVOKE_KW, ON_KW, TO_KW, FROM_KW, RESTRICT], |parts| {
        let change = privilege_change(parts, action.kind() == REVOKE_DEFAULT_PRIVILEGES)?;
        let target = parts.next()?;
        let kind = match target.kind() {
            PRIVILEGE_TARGET_TABLES => Securable::Table,
            PRIVILEGE_TARGET_SEQUENCES => Securable::Sequence,
            PRIVILEGE_TARGET_SCHEMAS => Securable::Schema,
            _ => return Err(refuse_as(&target, format_args!("a privilege on {target}"))),
        };
        let owners = owners.unwrap_or_default();
        let schemas = schemas.unwrap_or_default();
        Ok(RoleStatement::DefaultPrivileges { owners, schemas, kind, change })
    })
}
