//! Lowering the statements that define publications.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;

use super::parts::{
    Parts, identifier, list, location, name, only, open, qualified_name, refuse_as, words,
};
use super::{expr, misplaced, roles, syntax_error};
use crate::ast::{
    PublicationAction, PublicationObjects, PublicationOption, PublicationStatement,
    PublicationTable,
};

pub fn lower(node: &SyntaxNode) -> Result<PublicationStatement> {
    let noise = [CREATE_KW, ALTER_KW, DROP_KW, PUBLICATION_KW, CASCADE, RESTRICT];
    open(node, &noise, |parts| match node.kind() {
        CREATE_PUBLICATION => create(parts),
        ALTER_PUBLICATION => Ok(PublicationStatement::Alter {
            name: identifier(&parts.required(PUBLICATION_REF)?)?,
            action: action(&parts.next()?)?,
        }),
        _ => {
            let if_exists = parts.flag(IF_EXISTS);
            Ok(PublicationStatement::Drop { names: parts.rest(identifier)?, if_exists })
        }
    })
}

fn create(parts: &mut Parts) -> Result<PublicationStatement> {
    let objects = match parts.take(FOR_ALL_PUBLICATION_OBJECTS) {
        Some(all) if words(&all) == "for all tables" => None,
        Some(all) => return Err(refuse_as(&all, format_args!("a publication {all}"))),
        None => Some(parts.optional(FOR_PUBLICATION_OBJECTS, objects)?.unwrap_or_default()),
    };
    let options = parts.optional(WITH_PARAMS, options)?.unwrap_or_default();
    let name = identifier(&parts.required(PUBLICATION)?)?;
    Ok(PublicationStatement::Create { name, objects, options })
}

fn action(node: &SyntaxNode) -> Result<PublicationAction> {
    use PublicationAction::*;
    match node.kind() {
        ADD_PUBLICATION_OBJECTS => objects(node).map(Add),
        SET_PUBLICATION_OBJECTS => objects(node).map(Set),
        DROP_PUBLICATION_OBJECTS => objects(node).map(Drop),
        SET_OPTIONS => options(node).map(Options),
        PUBLICATION_RENAME_TO => only(node, &[RENAME_KW, TO_KW], identifier).map(Rename),
        OWNER_TO => only(node, &[OWNER_KW, TO_KW], roles::role_name).map(Owner),
        _ => Err(refuse_as(node, format_args!("ALTER PUBLICATION with {node}"))),
    }
}

/// An object with no keyword is of the same kind as the one before it.
fn objects(node: &SyntaxNode) -> Result<PublicationObjects> {
    let mut objects = PublicationObjects::default();
    let mut in_schemas = None;
    list(node, &[FOR_KW, ADD_KW, SET_KW, DROP_KW], |object| {
        let refuse = |message| Err(syntax_error(message, location(object)));
        open(object, &[IN_KW, SCHEMA_KW], |parts| {
            if parts.flag(TABLE_KW) {
                in_schemas = Some(false);
            } else if parts.flag(TABLES_KW) {
                in_schemas = Some(true);
            }
            let is_current = parts.flag(CURRENT_SCHEMA_KW);
            match in_schemas {
                None => return refuse("invalid publication object list"),
                Some(false) if is_current => return refuse("invalid table name"),
                Some(false) => objects.tables.push(table(parts)?),
                Some(true) if parts.flag(WHERE_CONDITION_CLAUSE) => {
                    return refuse("WHERE clause not allowed for schema");
                }
                Some(true) if parts.flag(COLUMN_REF_LIST) => {
                    return refuse("column specification not allowed for schema");
                }
                Some(true) if is_current => objects.schemas.push(None),
                Some(true) => match schema(parts)? {
                    Some(schema) => objects.schemas.push(Some(schema)),
                    None => return refuse("invalid schema name"),
                },
            }
            Ok(())
        })
    })?;
    Ok(objects)
}

fn table(parts: &mut Parts) -> Result<PublicationTable> {
    // `ONLY` and `*` are ignored, as there is no table inheritance.
    parts.flag(ONLY_KW);
    parts.flag(STAR);
    Ok(PublicationTable {
        columns: parts.optional(COLUMN_REF_LIST, |all| match list(all, &[], name)? {
            columns if columns.is_empty() => Err(misplaced(all)),
            columns => Ok(columns),
        })?,
        filter: parts
            .optional(WHERE_CONDITION_CLAUSE, |clause| only(clause, &[WHERE_KW], expr::lower))?,
        name: qualified_name(&parts.next()?)?,
    })
}

/// Lowers a schema of `TABLES IN SCHEMA`. The parser reads each one after the first as a table.
fn schema(parts: &mut Parts) -> Result<Option<String>> {
    if let Some(schema) = parts.take(SCHEMA_REF) {
        return identifier(&schema).map(Some);
    }
    let table = table(parts)?.name;
    Ok(table.schema.is_none().then_some(table.name))
}

fn options(node: &SyntaxNode) -> Result<Vec<PublicationOption>> {
    let option = |option: &SyntaxNode| {
        open(option, &[EQ], |parts| {
            let name = name(&parts.required(ATTRIBUTE_NAME)?)?;
            Ok((name, parts.optional(ATTRIBUTE_VALUE, value)?))
        })
    };
    only(node, &[WITH_KW, SET_KW], |all| match list(all, &[], option)? {
        options if options.is_empty() => Err(misplaced(all)),
        options => Ok(options),
    })
}

/// A string, a number or a word.
fn value(node: &SyntaxNode) -> Result<String> {
    let string = node.first_child().and_then(|literal| expr::string(&literal).ok());
    Ok(string.unwrap_or_else(|| words(node).trim_matches('"').to_owned()))
}
