//! Lowering the statements that define roles.

use std::mem::discriminant;

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_catalog::RoleFlag;
use wakeline_types::{Error, Result, SqlState};

use super::parts::{Parts, identifier, list, location, only, open, refuse_as, words};
use super::{misplaced, syntax_error};
use crate::ast::{RoleOption, RoleStatement};

pub fn statement(node: &SyntaxNode) -> Result<RoleStatement> {
    open(node, &[CREATE_KW, ALTER_KW, DROP_KW, ROLE_KW, USER_KW], |parts| {
        Ok(match node.kind() {
            CREATE_ROLE | CREATE_USER => {
                let mut options =
                    vec![RoleOption::Flag(RoleFlag::Login, node.kind() == CREATE_USER)];
                options.extend(self::options(parts)?);
                RoleStatement::Create { name: identifier(&parts.required(ROLE)?)?, options }
            }
            ALTER_ROLE | ALTER_USER => {
                let name = role_name(&parts.required(ROLE_REF)?)?;
                let rename = |to: &_| only(to, &[RENAME_KW, TO_KW], identifier);
                let new_name = parts.optional(ROLE_RENAME_TO, rename)?;
                RoleStatement::Alter { name, new_name, options: options(parts)? }
            }
            _ => {
                let if_exists = parts.flag(IF_EXISTS);
                RoleStatement::Drop { names: parts.rest(role_name)?, if_exists }
            }
        })
    })
}

pub fn role_name(node: &SyntaxNode) -> Result<String> {
    only(node, &[], |name| match name.kind() {
        ROLE_NAME_REF => identifier(name),
        _ => Err(refuse_as(name, format_args!("{} as the name of a role", words(name)))),
    })
}

fn options(parts: &mut Parts) -> Result<Vec<RoleOption>> {
    let Some(all) = parts.take(ROLE_OPTION_LIST) else { return Ok(Vec::new()) };
    let mut options = Vec::new();
    list(&all, &[WITH_KW], |node| {
        let new = option(node)?;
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

fn option(node: &SyntaxNode) -> Result<RoleOption> {
    let written = words(node);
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
        ROLE_OPTION_PASSWORD => Err(refuse_as(node, "a role with a PASSWORD")),
        ROLE_OPTION_VALID_UNTIL => Err(refuse_as(node, "a role with VALID UNTIL")),
        _ => Err(refuse_as(node, format_args!("a role with {node}"))),
    }
}
