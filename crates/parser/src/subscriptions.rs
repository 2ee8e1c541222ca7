//! Lowering the statements that define subscriptions.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;

use super::expr::string;
use super::misplaced;
use super::parts::{Parts, identifier, list, only, open, refuse, words};
use super::roles::role_name;
use crate::ast::{SubscriptionAction as Action, SubscriptionOptions, SubscriptionStatement};

pub fn statement(node: &SyntaxNode) -> Result<SubscriptionStatement> {
    let noise = [CREATE_KW, ALTER_KW, DROP_KW, SUBSCRIPTION_KW, PUBLICATION_KW, CASCADE, RESTRICT];
    open(node, &noise, |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        let name = identifier(&parts.next()?)?;
        let action = match node.kind() {
            CREATE_SUBSCRIPTION => {
                Action::Create { conninfo: conninfo(&parts.required(CONNECTION_CLAUSE)?)? }
            }
            DROP_SUBSCRIPTION => Action::Drop { if_exists },
            _ => return alteration(name, &parts.next()?),
        };
        with_lists(name, action, parts)
    })
}

fn alteration(name: String, node: &SyntaxNode) -> Result<SubscriptionStatement> {
    let noise = [
        SET_KW,
        ADD_KW,
        DROP_KW,
        REFRESH_KW,
        PUBLICATION_KW,
        ENABLE_KW,
        DISABLE_KW,
        SKIP_KW,
        RENAME_KW,
        OWNER_KW,
        TO_KW,
        CONNECTION_KW,
    ];
    open(node, &noise, |parts| {
        let action = match node.kind() {
            ENABLE_SUBSCRIPTION => Action::Enable(true),
            DISABLE_SUBSCRIPTION => Action::Enable(false),
            CONNECTION_CLAUSE => Action::Connection(string(&parts.next()?)?),
            SET_OPTIONS => Action::Set,
            SET_PUBLICATION => Action::SetPublications,
            ADD_PUBLICATION => Action::AddPublications,
            DROP_SUBSCRIPTION_PUBLICATION => Action::DropPublications,
            REFRESH_PUBLICATION => Action::Refresh,
            SKIP_SUBSCRIPTION => Action::Skip,
            SUBSCRIPTION_RENAME_TO => Action::Rename(identifier(&parts.next()?)?),
            OWNER_TO => Action::Owner(role_name(&parts.next()?)?),
            _ => return Err(refuse(&node.clone().into())),
        };
        with_lists(name, action, parts)
    })
}

/// Builds the statement from the remaining parts, which are options and publication names.
fn with_lists(name: String, action: Action, parts: &mut Parts) -> Result<SubscriptionStatement> {
    let with = parts.optional(WITH_PARAMS, |with| only(with, &[WITH_KW], options))?;
    let options = with.or(parts.optional(ATTRIBUTE_LIST, options)?).unwrap_or_default();
    Ok(SubscriptionStatement { name, action, options, publications: parts.rest(identifier)? })
}

fn conninfo(node: &SyntaxNode) -> Result<String> {
    only(node, &[CONNECTION_KW], string)
}

fn options(node: &SyntaxNode) -> Result<SubscriptionOptions> {
    let value = |node: &SyntaxNode| match node.first_token().map(|token| token.kind()) {
        Some(STRING | ESC_STRING | UNICODE_ESC_STRING | DOLLAR_QUOTED_STRING) => {
            string(&node.first_child().ok_or_else(|| misplaced(node))?)
        }
        Some(IDENT) => identifier(&node.descendants().last().unwrap_or_else(|| node.clone())),
        _ => Ok(words(node)),
    };
    let option = |node: &SyntaxNode| {
        open(node, &[EQ], |parts| {
            let name = identifier(&parts.required(ATTRIBUTE_NAME)?)?;
            Ok((name, parts.optional(ATTRIBUTE_VALUE, value)?))
        })
    };
    let all = list(node, &[], option)?;
    if all.is_empty() { Err(misplaced(node)) } else { Ok(all) }
}
