//! Lowering `FROM` and `WITH`.

use std::collections::VecDeque;

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;

use super::expr::lower;
use super::parts::{Parts, identifier, list, location, name, only, open, qualified_name};
use super::parts::{refuse, refuse_as};
use super::query::query;
use super::subquery::height;
use super::{misplaced, statement, syntax_error};
use crate::ast::{Call, CommonTable, ExprKind, FromItem, Join, JoinKind, JoinOn, Source, With};

/// The items of a `FROM` or `USING` clause.
pub fn items(clause: &SyntaxNode) -> Result<Vec<FromItem>> {
    match list(clause, &[FROM_KW, USING_KW], item)? {
        items if items.is_empty() => Err(misplaced(clause)),
        items => Ok(items),
    }
}

fn item(node: &SyntaxNode) -> Result<FromItem> {
    match node.kind() {
        JOIN_EXPR => return joins(node),
        RELATION_FROM_ITEM | FUNCTION_FROM_ITEM | PAREN_FROM_ITEM => {}
        _ => return Err(refuse(&node.clone().into())),
    }
    open(node, &[ONLY_KW, STAR], |parts| {
        let lateral = parts.flag(LATERAL_KW);
        let inner = parts.next()?;
        let source = match inner.kind() {
            RELATION_NAME_REF if lateral => return Err(misplaced(&inner)),
            RELATION_NAME_REF => Source::Relation(qualified_name(&inner)?),
            CALL_EXPR => match lower(&inner)?.kind {
                ExprKind::Call(mut call)
                    if call.function.name == "unnest" && call.arguments.len() > 1 =>
                {
                    let arguments = std::mem::take(&mut call.arguments).into_iter();
                    let each = arguments.map(|argument| Call {
                        has_own_syntax: false,
                        function: call.function.clone(),
                        arguments: vec![argument],
                        filter: call.filter.take(),
                        order_by: std::mem::take(&mut call.order_by),
                        over: call.over.take(),
                        ..call
                    });
                    Source::Unnest {
                        calls: each.collect(),
                        ordinality: parts.flag(WITH_ORDINALITY),
                    }
                }
                ExprKind::Call(call) => {
                    Source::Function { call, ordinality: parts.flag(WITH_ORDINALITY) }
                }
                _ => return Err(refuse_as(&inner, "this expression in FROM")),
            },
            _ => bracketed(&inner, lateral)?,
        };
        let names = parts.optional(FROM_ALIAS, |names| {
            open(names, &[AS_KW], |names| {
                let columns = names.optional(COLUMN_LIST, |columns| list(columns, &[], name))?;
                Ok((names.optional(TABLE_ALIAS, identifier)?, columns.unwrap_or_default()))
            })
        })?;
        let (alias, column_aliases) = names.unwrap_or_default();
        Ok(FromItem { source, alias, column_aliases })
    })
}

fn bracketed(node: &SyntaxNode, lateral: bool) -> Result<Source> {
    match node.kind() {
        PAREN_EXPR | PAREN_FROM_ITEM => only(node, &[], |inner| bracketed(inner, lateral)),
        JOIN_EXPR => Ok(joins(node)?.source),
        RELATION_FROM_ITEM | FUNCTION_FROM_ITEM | NAME_REF => Err(misplaced(node)),
        _ => Ok(Source::Query { query: query(node)?.into(), lateral }),
    }
}

/// Lowers a chain of joins. The parser nests whatever follows a `CROSS` or `NATURAL` join under it,
/// as if an `ON` were still to come. So this flattens the joins into source order and regroups
/// them.
fn joins(node: &SyntaxNode) -> Result<FromItem> {
    let mut flat = VecDeque::new();
    let mut pending = vec![node.clone()];
    while let Some(part) = pending.pop() {
        if matches!(part.kind(), JOIN_EXPR | JOIN) {
            pending.extend(part.children().collect::<Vec<_>>().into_iter().rev());
        } else {
            flat.push_back(part);
        }
    }
    let joined = regroup(node, &mut flat)?;
    flat.front().map_or(Ok(joined), |extra| Err(misplaced(extra)))
}

fn regroup(whole: &SyntaxNode, flat: &mut VecDeque<SyntaxNode>) -> Result<FromItem> {
    let next = |flat: &mut VecDeque<_>| {
        flat.pop_front().ok_or_else(|| syntax_error("a join needs ON or USING", location(whole)))
    };
    let mut left = item(&next(flat)?)?;
    while flat.front().is_some_and(|part| !matches!(part.kind(), ON_CLAUSE | JOIN_USING_CLAUSE)) {
        let written = next(flat)?;
        let first_word = written.parent().and_then(|join| join.first_token());
        let natural = first_word.is_some_and(|word| word.kind() == NATURAL_KW);
        let kind = match written.kind() {
            JOIN_INNER => JoinKind::Inner,
            JOIN_CROSS if !natural => JoinKind::Inner,
            JOIN_LEFT => JoinKind::Left,
            JOIN_RIGHT => JoinKind::Right,
            JOIN_FULL => JoinKind::Full,
            _ => return Err(misplaced(&written)),
        };
        let (right, on) = match written.kind() {
            JOIN_CROSS => (item(&next(flat)?)?, JoinOn::Nothing),
            _ if natural => (item(&next(flat)?)?, JoinOn::Natural),
            _ => (regroup(whole, flat)?, join_condition(&next(flat)?)?),
        };
        left = FromItem::of(Source::Join(Join { kind, left, right, on }.into()));
    }
    Ok(left)
}

fn join_condition(clause: &SyntaxNode) -> Result<JoinOn> {
    match clause.kind() {
        ON_CLAUSE => only(clause, &[ON_KW], lower).map(JoinOn::Condition),
        _ => only(clause, &[USING_KW], |columns| list(columns, &[], name)).map(JoinOn::Using),
    }
}

pub fn with(parts: &mut Parts) -> Result<Option<With>> {
    parts.optional(WITH_CLAUSE, |clause| {
        open(clause, &[WITH_KW], |parts| {
            Ok(With { recursive: parts.flag(RECURSIVE_KW), tables: parts.rest(common_table)? })
        })
    })
}

fn common_table(node: &SyntaxNode) -> Result<CommonTable> {
    open(node, &[AS_KW, MATERIALIZED, NOT_MATERIALIZED], |parts| {
        let columns = parts.optional(COLUMN_LIST, |columns| list(columns, &[], name))?;
        Ok(CommonTable {
            name: name(&parts.required(CTE_NAME)?)?,
            columns: columns.unwrap_or_default(),
            is_materialized: node.children().any(|child| child.kind() == MATERIALIZED),
            depth: height(node),
            body: statement(&parts.next()?)?,
        })
    })
}
