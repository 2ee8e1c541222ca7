//! Lowering the statements that define publications.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;

use super::misplaced;
use super::parts::{identifier, list, open, qualified_name, refuse_as, words};
use crate::ast::{QualifiedName, Statement};

pub fn create(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[CREATE_KW, PUBLICATION_KW], |parts| {
        if let Some(options) = parts.take(WITH_PARAMS) {
            return Err(refuse_as(&options, "a publication with options"));
        }
        let tables = match parts.take(FOR_ALL_PUBLICATION_OBJECTS) {
            Some(all) if words(&all) == "for all tables" => None,
            Some(all) => return Err(refuse_as(&all, format_args!("a publication {all}"))),
            None => Some(parts.optional(FOR_PUBLICATION_OBJECTS, tables)?.unwrap_or_default()),
        };
        let name = identifier(&parts.required(PUBLICATION)?)?;
        Ok(Statement::CreatePublication { name, tables })
    })
}

fn tables(node: &SyntaxNode) -> Result<Vec<QualifiedName>> {
    let tables = list(node, &[FOR_KW], |object| {
        if object.kind() != PUBLICATION_OBJECT_TABLE {
            return Err(refuse_as(object, "a publication of a schema"));
        }
        open(object, &[TABLE_KW, ONLY_KW, STAR], |parts| {
            match parts.take_if(|kind| matches!(kind, COLUMN_REF_LIST | WHERE_CONDITION_CLAUSE)) {
                Some(part) => Err(refuse_as(&part, "a publication of some columns or rows")),
                None => qualified_name(&parts.next()?),
            }
        })
    })?;
    if words(node).starts_with("for table ") { Ok(tables) } else { Err(misplaced(node)) }
}

pub fn drop(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[DROP_KW, PUBLICATION_KW, CASCADE, RESTRICT], |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        Ok(Statement::DropPublication { names: parts.rest(identifier)?, if_exists })
    })
}
