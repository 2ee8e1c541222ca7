//! Lowering the statements that define roles, and those that switch the session's role.

use std::mem::discriminant;

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_catalog::RoleFlag;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::parts::{Parts, identifier, list, location, only, open, refuse_as, words};
use super::{command, expr, misplaced, syntax_error};
use crate::ast::{ExprKind, RoleName, RoleOption, RoleStatement, SettingValue, Statement};

pub fn statement(node: &SyntaxNode) -> Result<RoleStatement> {
    open(node, &[CREATE_KW, ALTER_KW, DROP_KW, ROLE_KW, USER_KW], |parts| {
        Ok(match node.kind() {
            CREATE_ROLE | CREATE_USER => {
                let mut options =
                    vec![RoleOption::Flag(RoleFlag::Login, node.kind() == CREATE_USER)];
                options.extend(self::options(parts, true)?);
                RoleStatement::Create { name: new_name(&parts.required(ROLE)?)?, options }
            }
            ALTER_ROLE | ALTER_USER => {
                if parts.flag(ALL_KW) || parts.flag(IN_DATABASE) {
                    let refusal = refuse_as(node, "ALTER ROLE with ALL or IN DATABASE");
                    return Err(refusal.hint("Set it for one role, or use ALTER SYSTEM."));
                }
                let name = role_name(&parts.required(ROLE_REF)?)?;
                let action =
                    parts.take(SET_CONFIG_PARAM).or_else(|| parts.take(RESET_CONFIG_PARAM));
                if let Some(action) = action {
                    let (setting, values) = command::set_or_reset(&action)?;
                    return Ok(RoleStatement::Configure { name, setting, values });
                }
                let rename = |to: &_| only(to, &[RENAME_KW, TO_KW], new_name);
                let new_name = parts.optional(ROLE_RENAME_TO, rename)?;
                RoleStatement::Alter { name, new_name, options: options(parts, false)? }
            }
            _ => {
                let if_exists = parts.flag(IF_EXISTS);
                RoleStatement::Drop { names: parts.rest(role_name)?, if_exists }
            }
        })
    })
}

/// Lowers `SET ROLE`, `SET SESSION AUTHORIZATION` and their `RESET`s to changes of the settings
/// `role` and `session_authorization`.
pub fn identity(node: &SyntaxNode) -> Result<Statement> {
    let noise = [SET_KW, RESET_KW, ROLE_KW, TO_KW, SESSION_KW, SESSION_SCOPE, AUTHORIZATION_KW];
    let is_role = matches!(node.kind(), SET_ROLE | RESET_ROLE);
    let name = if is_role { "role" } else { "session_authorization" }.to_owned();
    open(node, &noise, |parts| {
        if matches!(node.kind(), RESET_ROLE | RESET_SESSION_AUTH) {
            return Ok(Statement::Reset(Some(name)));
        }
        let local = parts.flag(LOCAL_SCOPE);
        let target = parts.next()?;
        let value = match target.kind() {
            SET_ROLE_NONE | SET_SESSION_AUTH_DEFAULT => None,
            LITERAL => Some(string(&target)?),
            _ => match role_name(&target)? {
                RoleName::Named(name) => Some(name),
                _ => return Err(misplaced(&target)),
            },
        };
        Ok(Statement::Set { name, values: Vec::from_iter(value.map(SettingValue::Text)), local })
    })
}

pub fn role_name(node: &SyntaxNode) -> Result<RoleName> {
    Ok(match words(node).as_str() {
        "current_user" | "current_role" => RoleName::CurrentUser,
        "session_user" => RoleName::SessionUser,
        _ => {
            let name = node.descendants().find(|each| each.kind() == ROLE_NAME_REF);
            RoleName::Named(identifier(name.as_ref().unwrap_or(node))?)
        }
    })
}

pub fn role_names(node: &SyntaxNode) -> Result<Vec<RoleName>> {
    list(node, &[], role_name)
}

fn new_name(node: &SyntaxNode) -> Result<String> {
    let RoleName::Named(name) = role_name(node)? else {
        let message = format!("{} cannot be used as a role name here", words(node).to_uppercase());
        return Err(Error::new(SqlState::RESERVED_NAME, message));
    };
    Ok(name)
}

/// Lowers a string literal. The error never quotes the literal, which may be a password.
fn string(node: &SyntaxNode) -> Result<String> {
    match expr::lower(node).map(|expr| expr.kind) {
        Ok(ExprKind::Literal(Value::Text(text))) => Ok(text.to_string()),
        _ => Err(syntax_error("syntax error: a valid string was expected", location(node))),
    }
}

fn options(parts: &mut Parts, creating: bool) -> Result<Vec<RoleOption>> {
    let Some(all) = parts.take(ROLE_OPTION_LIST) else { return Ok(Vec::new()) };
    let mut options = Vec::new();
    list(&all, &[WITH_KW], |node| {
        let new = option(node, creating)?;
        let repeats = |old: &RoleOption| match (old, &new) {
            (RoleOption::Flag(old, _), RoleOption::Flag(new, _)) => old == new,
            _ => discriminant(old) == discriminant(&new),
        };
        if options.iter().any(repeats) {
            return Err(syntax_error("conflicting or redundant options", location(node)));
        }
        options.push(new);
        Ok(())
    })?;
    Ok(options)
}

fn option(node: &SyntaxNode, creating: bool) -> Result<RoleOption> {
    let written = words(node);
    let text = || node.first_child().as_ref().map(string).transpose();
    let roles = || only(node, &[IN_KW, ROLE_KW, GROUP_KW, USER_KW, ADMIN_KW], role_names);
    match node.kind() {
        ROLE_OPTION_GENERIC | ROLE_OPTION_INHERIT => {
            let negated = written.strip_prefix("no");
            let keyword = negated.unwrap_or(&written);
            let found = RoleFlag::ALL.into_iter().find(|(_, each)| *each == keyword);
            let unknown =
                || syntax_error(format!("unrecognized role option \"{written}\""), location(node));
            Ok(RoleOption::Flag(found.ok_or_else(unknown)?.0, negated.is_none()))
        }
        ROLE_OPTION_CONNECTION_LIMIT => {
            match written.split(' ').skip(2).collect::<String>().parse() {
                Ok(limit @ -1..) => Ok(RoleOption::ConnectionLimit(limit)),
                Ok(limit) => Err(Error::new(
                    SqlState::INVALID_PARAMETER_VALUE,
                    format!("invalid connection limit: {limit}"),
                )),
                Err(_) => Err(misplaced(node)),
            }
        }
        ROLE_OPTION_PASSWORD if written == "password null" => Ok(RoleOption::Password(None)),
        ROLE_OPTION_PASSWORD | ROLE_OPTION_ENCRYPTED_PASSWORD => text().map(RoleOption::Password),
        ROLE_OPTION_VALID_UNTIL => {
            text()?.map(RoleOption::ValidUntil).ok_or_else(|| misplaced(node))
        }
        ROLE_OPTION_IN_ROLE | ROLE_OPTION_IN_GROUP if creating => roles().map(RoleOption::InRoles),
        ROLE_OPTION_ROLE | ROLE_OPTION_USER if creating => roles().map(RoleOption::Members),
        ROLE_OPTION_ADMIN if creating => roles().map(RoleOption::Admins),
        _ => Err(refuse_as(node, format_args!("a role with {node}"))),
    }
}
