//! Lowering the statements about prepared statements, cursors, channels and deferred
//! constraints.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;
use wakeline_value::{Style, Type, Value};

use super::parts::{Parts, identifier, list, only, open, qualified_name, refuse, refuse_as};
use super::types::type_name;
use super::{expr, misplaced, statement};
use crate::ast::{Discard, ExprKind, FetchDirection, Locate, SessionStatement};

pub fn lower(node: &SyntaxNode) -> Result<SessionStatement> {
    match node.kind() {
        PREPARE => open(node, &[PREPARE_KW, AS_KW], prepare),
        EXECUTE => open(node, &[EXECUTE_KW], execute),
        DEALLOCATE => open(node, &[DEALLOCATE_KW, PREPARE_KW, ALL_KW], |parts| {
            parts.optional(PREPARED_STATEMENT_REF, identifier).map(SessionStatement::Deallocate)
        }),
        DECLARE => {
            let noise =
                [DECLARE_KW, CURSOR_KW, FOR_KW, ASENSITIVE, INSENSITIVE, NO_SCROLL, WITHOUT_HOLD];
            open(node, &noise, declare)
        }
        FETCH | MOVE => open(node, &[FETCH_KW, MOVE_KW, FROM_KW, IN_KW], |parts| {
            let cursor = identifier(&parts.required(CURSOR_REF)?)?;
            let direction = parts
                .take_if(|_| true)
                .map_or(Ok(FetchDirection::Count(1)), |way| direction(&way))?;
            Ok(match node.kind() {
                FETCH => SessionStatement::Fetch { cursor, direction },
                _ => SessionStatement::Move { cursor, direction },
            })
        }),
        CLOSE => open(node, &[CLOSE_KW, ALL_KW], |parts| {
            parts.optional(CURSOR_REF, identifier).map(SessionStatement::Close)
        }),
        DISCARD => only(node, &[DISCARD_KW], |target| {
            Ok(SessionStatement::Discard(match target.kind() {
                DISCARD_ALL => Discard::All,
                DISCARD_PLANS => Discard::Plans,
                DISCARD_SEQUENCES => Discard::Sequences,
                _ => Discard::Temporary,
            }))
        }),
        LISTEN => only(node, &[LISTEN_KW], identifier).map(SessionStatement::Listen),
        UNLISTEN => open(node, &[UNLISTEN_KW, STAR], |parts| {
            parts.optional(CHANNEL_REF, identifier).map(SessionStatement::Unlisten)
        }),
        NOTIFY => open(node, &[NOTIFY_KW], |parts| {
            let channel = identifier(&parts.next()?)?;
            let payload = parts.optional(LITERAL, expr::string)?.unwrap_or_default();
            Ok(SessionStatement::Notify { channel, payload })
        }),
        SET_CONSTRAINTS => open(node, &[SET_KW, CONSTRAINTS_KW, ALL_KW, IMMEDIATE], |parts| {
            let is_deferred = parts.flag(DEFERRED);
            Ok(SessionStatement::SetConstraints { names: parts.rest(qualified_name)?, is_deferred })
        }),
        _ => Err(refuse(&node.clone().into())),
    }
}

fn prepare(parts: &mut Parts) -> Result<SessionStatement> {
    let name = identifier(&parts.required(PREPARED_STATEMENT)?)?;
    let parameter = |node: &SyntaxNode| only(node, &[], type_name);
    let types = parts.optional(PARAM_LIST, |all| list(all, &[], parameter))?.unwrap_or_default();
    Ok(SessionStatement::Prepare { name, types, statement: statement(&parts.next()?)?.into() })
}

fn execute(parts: &mut Parts) -> Result<SessionStatement> {
    let name = identifier(&parts.required(PREPARED_STATEMENT_REF)?)?;
    let argument = |node: &SyntaxNode| only(node, &[], expr::lower);
    let arguments = parts.optional(ARG_LIST, |all| list(all, &[], argument))?.unwrap_or_default();
    Ok(SessionStatement::Execute { name, arguments })
}

fn declare(parts: &mut Parts) -> Result<SessionStatement> {
    let name = parts.required(CURSOR)?;
    if parts.flag(SCROLL) {
        return Err(refuse_as(&name, "a SCROLL cursor"));
    }
    if parts.flag(BINARY_KW) {
        return Err(refuse_as(&name, "a BINARY cursor"));
    }
    let hold = parts.flag(WITH_HOLD);
    let query = Box::new(statement(&parts.next()?)?);
    if !query.only_reads() {
        return Err(refuse_as(&name, "a cursor over a WITH that changes rows"));
    }
    Ok(SessionStatement::Declare { name: identifier(&name)?, hold, query })
}

fn direction(node: &SyntaxNode) -> Result<FetchDirection> {
    let amount = || {
        open(node, &[FORWARD_KW, BACKWARD_KW, ABSOLUTE_KW, RELATIVE_KW], |parts| {
            match parts.flag(ALL_KW) || parts.flag(ALL) {
                true => Ok(i64::MAX),
                false => parts.take_if(|_| true).map_or(Ok(1), |number| count(&number)),
            }
        })
    };
    Ok(match node.kind() {
        NEXT => FetchDirection::Count(1),
        PRIOR => FetchDirection::Count(-1),
        FIRST => FetchDirection::Absolute(1),
        LAST => FetchDirection::Absolute(-1),
        ALL => FetchDirection::Count(i64::MAX),
        FORWARD => FetchDirection::Count(amount()?),
        BACKWARD => FetchDirection::Count(amount()?.saturating_neg()),
        ABSOLUTE => FetchDirection::Absolute(amount()?),
        RELATIVE => FetchDirection::Relative(amount()?),
        _ => FetchDirection::Count(count(node)?),
    })
}

fn count(node: &SyntaxNode) -> Result<i64> {
    let number = expr::lower(node)?;
    let ExprKind::Number(text) = &number.kind else { return Err(misplaced(node)) };
    Value::parse(Type::Int8, text, &Style::default()).at(number.at)?.as_int()
}
