//! Lowering `COPY`. Options in the legacy syntax are converted to those of the current syntax.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;
use wakeline_value::Value;

use super::parts::{
    identifier, list, location, name, only, open, qualified_name, refuse_as, words,
};
use super::{expr, misplaced, statement};
use crate::ast::{CopyDirection, CopyStatement, ExprKind, Name, OptionValue};

pub fn lower(node: &SyntaxNode) -> Result<CopyStatement> {
    open(node, &[COPY_KW, WITH_KW], |parts| {
        let subject = parts.next()?;
        let way = parts.next()?;
        only(&way, &[FROM_KW, TO_KW], |end| match end.kind() {
            COPY_STDIN | COPY_STDOUT => Ok(()),
            _ => Err(refuse_as(end, "COPY with a file or a program on the server")
                .hint("Use STDIN or STDOUT, as psql's \\copy does.")),
        })?;
        let options = parts.optional(COPY_OPTION_LIST, |all| list(all, &[], option))?;
        let mut options = options.unwrap_or_default();
        while let Some(option) = parts.take(COPY_LEGACY_OPTION) {
            options.push(older_option(&option)?);
        }
        let direction = match (subject.kind(), way.kind()) {
            (COPY_QUERY, COPY_FROM) => return Err(misplaced(&way)),
            (COPY_QUERY, _) => CopyDirection::OutOfQuery(only(&subject, &[], statement)?.into()),
            _ => open(&subject, &[], |parts| {
                if parts.flag(BINARY_KW) {
                    options.push(named(&subject, "format", OptionValue::Text("binary".into())));
                }
                let table = qualified_name(&parts.next()?)?;
                let columns = parts.optional(COLUMN_REF_LIST, |all| list(all, &[], name))?;
                Ok(match way.kind() {
                    COPY_FROM => CopyDirection::IntoTable(table, columns.unwrap_or_default()),
                    _ => CopyDirection::OutOfTable(table, columns.unwrap_or_default()),
                })
            })?,
        };
        Ok(CopyStatement { direction, options })
    })
}

fn named(node: &SyntaxNode, name: &str, value: OptionValue) -> (Name, OptionValue) {
    (Name { text: name.to_owned(), at: location(node) }, value)
}

fn option(node: &SyntaxNode) -> Result<(Name, OptionValue)> {
    open(node, &[], |parts| {
        let key = name(&parts.required(COPY_OPTION_KEY)?)?;
        Ok((key, parts.optional(COPY_OPTION_VALUE, value)?.unwrap_or(OptionValue::Absent)))
    })
}

fn value(node: &SyntaxNode) -> Result<OptionValue> {
    match node.first_child() {
        Some(all) if all.kind() == COPY_OPTION_ARG_LIST => {
            list(&all, &[], |column| only(column, &[], name)).map(OptionValue::Columns)
        }
        Some(word) if word.kind() == COPY_OPTION_VALUE_NAME => {
            identifier(&word).map(OptionValue::Text)
        }
        Some(literal) => constant(&literal),
        None if words(node) == "*" => Ok(OptionValue::AllColumns),
        None => Ok(OptionValue::Text(words(node))),
    }
}

fn constant(node: &SyntaxNode) -> Result<OptionValue> {
    Ok(OptionValue::Text(match expr::lower(node)?.kind {
        ExprKind::Number(text) => text,
        ExprKind::Literal(Value::Text(text)) => text.to_string(),
        ExprKind::Literal(Value::Bool(truth)) => truth.to_string(),
        _ => return Err(misplaced(node)),
    }))
}

fn older_option(node: &SyntaxNode) -> Result<(Name, OptionValue)> {
    let keyword = node.first_token().ok_or_else(|| misplaced(node))?;
    let word = keyword.text().to_ascii_lowercase();
    open(node, &[keyword.kind(), AS_KW], |parts| {
        Ok(match keyword.kind() {
            CSV_KW | BINARY_KW => named(node, "format", OptionValue::Text(word)),
            FORCE_KW => {
                let key = format!("force_{}", words(&parts.next()?).replace(' ', "_"));
                match parts.flag(STAR) {
                    true => named(node, &key, OptionValue::AllColumns),
                    false => named(node, &key, OptionValue::Columns(parts.rest(name)?)),
                }
            }
            _ => named(
                node,
                &word,
                parts.optional(LITERAL, constant)?.unwrap_or(OptionValue::Absent),
            ),
        })
    })
}
