//! Lowering transaction control, settings and maintenance commands.

use squawk_syntax::SyntaxKind::{self, *};
use squawk_syntax::SyntaxNode;
use wakeline_engine::LockMode;
use wakeline_settings::Isolation;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use super::parts::{
    Parts, identifier, list, only, open, path, qualified_name, refuse, refuse_as, words,
};
use super::{expr, misplaced};
use crate::ast::{
    ExprKind, QualifiedName, SettingValue, Statement, TransactionMode, TransactionStatement,
};

pub fn transaction(node: &SyntaxNode) -> Result<TransactionStatement> {
    use TransactionStatement::*;
    let noise = [
        BEGIN_KW,
        COMMIT_KW,
        END_KW,
        ROLLBACK_KW,
        ABORT_KW,
        RELEASE_KW,
        SAVEPOINT_KW,
        SET_KW,
        TO_KW,
        WORK_KW,
        TRANSACTION_KW,
        AND_NO_CHAIN,
        PREPARE_KW,
        PREPARED_KW,
    ];
    open(node, &noise, |parts| {
        Ok(match node.kind() {
            BEGIN => Begin {
                tag: if parts.flag(START_KW) { "START TRANSACTION" } else { "BEGIN" },
                modes: modes(parts)?,
            },
            COMMIT_TRANSACTION => Commit { chain: parts.flag(AND_CHAIN) },
            ROLLBACK_TRANSACTION => Rollback { chain: parts.flag(AND_CHAIN) },
            PREPARE_TRANSACTION => Prepare(expr::string(&parts.next()?)?),
            kind @ (COMMIT_PREPARED | ROLLBACK_PREPARED) => FinishPrepared {
                gid: expr::string(&parts.next()?)?,
                commit: kind == COMMIT_PREPARED,
            },
            SAVEPOINT_CREATE => Savepoint(identifier(&parts.next()?)?),
            RELEASE_SAVEPOINT => Release(identifier(&parts.next()?)?),
            ROLLBACK_TO_SAVEPOINT => RollbackTo(identifier(&parts.next()?)?),
            _ => {
                let what = parts.next()?;
                let noise = [SESSION_KW, CHARACTERISTICS_KW, AS_KW, TRANSACTION_KW];
                match what.kind() {
                    TRANSACTION_MODES => SetModes(open(&what, &noise, modes)?),
                    SESSION_CHARACTERISTICS => SetDefaultModes(open(&what, &noise, modes)?),
                    _ => SetSnapshot(only(&what, &[TRANSACTION_KW, SNAPSHOT_KW], expr::string)?),
                }
            }
        })
    })
}

fn modes(parts: &mut Parts) -> Result<Vec<TransactionMode>> {
    let mode = |node: &SyntaxNode| {
        Ok(match node.kind() {
            SERIALIZABLE => TransactionMode::Isolation(Isolation::Serializable),
            REPEATABLE_READ => TransactionMode::Isolation(Isolation::RepeatableRead),
            READ_COMMITTED => TransactionMode::Isolation(Isolation::ReadCommitted),
            READ_UNCOMMITTED => TransactionMode::Isolation(Isolation::ReadUncommitted),
            READ_ONLY | READ_WRITE => TransactionMode::ReadOnly(node.kind() == READ_ONLY),
            DEFERRABLE | NOT_DEFERRABLE => TransactionMode::Deferrable,
            _ => return Err(misplaced(node)),
        })
    };
    Ok(parts.optional(TRANSACTION_MODE_LIST, |all| list(all, &[], mode))?.unwrap_or_default())
}

pub fn lock(node: &SyntaxNode) -> Result<Statement> {
    let mode = |node: &SyntaxNode| {
        Ok(match node.kind() {
            ACCESS_SHARE => LockMode::AccessShare,
            ROW_SHARE => LockMode::RowShare,
            ROW_EXCLUSIVE => LockMode::RowExclusive,
            SHARE_UPDATE_EXCLUSIVE => LockMode::ShareUpdateExclusive,
            SHARE => LockMode::Share,
            SHARE_ROW_EXCLUSIVE => LockMode::ShareRowExclusive,
            EXCLUSIVE => LockMode::Exclusive,
            ACCESS_EXCLUSIVE => LockMode::AccessExclusive,
            _ => return Err(misplaced(node)),
        })
    };
    open(node, &[LOCK_KW, TABLE_KW], |parts| {
        let mode =
            parts.optional(LOCK_MODE_CLAUSE, |clause| only(clause, &[IN_KW, MODE_KW], mode))?;
        Ok(Statement::Lock {
            tables: list(&parts.required(RELATION_LIST)?, &[], qualified_name)?,
            mode: mode.unwrap_or(LockMode::AccessExclusive),
            nowait: parts.flag(NOWAIT),
        })
    })
}

pub fn set(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[SET_KW, SESSION_SCOPE], |parts| {
        let local = parts.flag(LOCAL_SCOPE);
        let target = parts.next()?;
        let (name, values) = match target.kind() {
            SET_CONFIG => open(&target, &[], assignment)?,
            SET_TIME_ZONE => {
                let noise = [TIME_KW, ZONE_KW, DEFAULT_KW, LOCAL_KW];
                ("timezone".into(), list(&target, &noise, time_zone)?)
            }
            SET_SCHEMA_VALUE => ("search_path".into(), list(&target, &[SCHEMA_KW], setting_value)?),
            _ => return Err(refuse(&target.into())),
        };
        Ok(Statement::Set { name, values, local })
    })
}

fn assignment(parts: &mut Parts) -> Result<(String, Vec<SettingValue>)> {
    let name = path(&parts.required(CONFIG_PARAMETER_REF)?)?.join(".");
    Ok((name, list(&parts.required(TO_CONFIG_VALUE)?, &[TO_KW, EQ, DEFAULT_KW], setting_value)?))
}

/// A value of `SET TIME ZONE`, which may also be an interval east of Greenwich.
fn time_zone(node: &SyntaxNode) -> Result<SettingValue> {
    const HOUR_MICROS: f64 = 3.6e9;
    if node.kind() != CAST_EXPR {
        return setting_value(node);
    }
    let literal = node.children().find(|child| child.kind() == LITERAL);
    let literal = literal.filter(|_| words(node).starts_with("interval "));
    let mut text = expr::string(&literal.ok_or_else(|| misplaced(node))?)?;
    if words(node).ends_with("' hour") && !text.contains(':') {
        text += " hours";
    }
    let offset = Value::parse(Type::Interval, &text, &Style::default())?.as_interval()?;
    if offset.months != 0 || offset.days != 0 {
        let message = "a time zone interval cannot have months or days";
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    Ok(SettingValue::Number((offset.micros as f64 / HOUR_MICROS).to_string()))
}

fn setting_value(node: &SyntaxNode) -> Result<SettingValue> {
    if node.kind() == CONFIG_VALUE_NAME || node.first_token().is_some_and(|t| t.kind() == ON_KW) {
        return identifier(node).map(SettingValue::Text);
    }
    let mut value = expr::lower(node)?.kind;
    if let ExprKind::Operator(sign, operands) = &mut value
        && (sign.as_str(), operands.len()) == ("+", 1)
    {
        value = operands.remove(0).kind;
    }
    match value {
        ExprKind::Number(text) => Ok(SettingValue::Number(text)),
        ExprKind::Literal(Value::Text(text)) => Ok(SettingValue::Text(text.to_string())),
        ExprKind::Literal(Value::Bool(truth)) => Ok(SettingValue::Text(truth.to_string())),
        _ => Err(misplaced(node)),
    }
}

/// The setting that `SHOW` or `RESET` names, or `None` for `ALL`.
pub fn setting_name(node: &SyntaxNode, verb: SyntaxKind) -> Result<Option<String>> {
    only(node, &[verb], |target| {
        Ok(Some(match target.kind() {
            ALL => return Ok(None),
            CONFIG_PARAMETER_REF => path(target)?.join("."),
            TIME_ZONE | RESET_TIME_ZONE => "timezone".into(),
            TRANSACTION_ISOLATION_LEVEL | RESET_TRANSACTION_ISOLATION => {
                "transaction_isolation".into()
            }
            SESSION_AUTHORIZATION => "session_authorization".into(),
            _ => return Err(misplaced(target)),
        }))
    })
}

pub fn alter_system(node: &SyntaxNode) -> Result<Statement> {
    let (name, values) = only(node, &[ALTER_KW, SYSTEM_KW], set_or_reset)?;
    Ok(Statement::AlterSystem { name, values })
}

/// The name and values of the `SET` or `RESET` that ends an `ALTER`. `RESET` has no values, and
/// `RESET ALL` also has no name.
pub fn set_or_reset(action: &SyntaxNode) -> Result<(Option<String>, Vec<SettingValue>)> {
    open(action, &[SET_KW, RESET_KW, ALL_KW, ALL], |parts| match action.kind() {
        SET_CONFIG_PARAM => assignment(parts).map(|(name, values)| (Some(name), values)),
        _ => Ok((parts.optional(CONFIG_PARAMETER_REF, path)?.map(|path| path.join(".")), vec![])),
    })
}

/// The tables of a `VACUUM` or an `ANALYZE`. The options `ANALYZE` and `FREEZE` are accepted and
/// ignored, since there are no statistics to gather and nothing to freeze.
pub fn maintenance(node: &SyntaxNode) -> Result<Vec<QualifiedName>> {
    open(node, &[VACUUM_KW, ANALYZE_KW, ANALYSE_KW, FREEZE_KW], |parts| {
        parts.optional(VACUUM_OPTION_LIST, |options| {
            list(options, &[], |option| match words(option).split(' ').next() {
                Some("analyze" | "analyse" | "freeze") => Ok(()),
                _ => Err(refuse_as(option, format_args!("VACUUM with {option}"))),
            })
        })?;
        let table = |entry: &SyntaxNode| only(entry, &[], qualified_name);
        Ok(parts.optional(TABLE_AND_COLUMNS_LIST, |all| list(all, &[], table))?.unwrap_or_default())
    })
}

pub fn reindex(node: &SyntaxNode) -> Result<Statement> {
    only(node, &[REINDEX_KW], |target| match target.kind() {
        REINDEX_TARGET_TABLE | REINDEX_TARGET_INDEX => qualified_name(target).map(Some),
        REINDEX_OPTION_LIST => Err(refuse_as(target, "REINDEX with options")),
        _ => Ok(None),
    })
    .map(Statement::Reindex)
}
