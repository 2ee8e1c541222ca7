//! Lowering the statements that define tables and databases.
//!
//! `CASCADE` matters only for `DROP COLUMN`, where a publication may depend on the column, and for
//! `TRUNCATE`, which passes it on to logical replication. Elsewhere it is the same as `RESTRICT`.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_catalog::ReplicaIdentity;
use wakeline_types::Result;
use wakeline_value::{Type, Typmod};

use super::objects::{identity_clause, storage_options};
use super::parts::{
    Parts, identifier, list, location, name, only, open, qualified_name, refuse, refuse_as, words,
};
use super::types::type_name;
use super::{between, expr, misplaced, syntax_error};
use crate::ast::{
    AlterAction, ColumnDefinition, Constraint, CreateTable, DefaultExpr, Name, Rule, Statement,
};

pub fn create_table(node: &SyntaxNode) -> Result<CreateTable> {
    open(node, &[CREATE_KW, TABLE_KW, WITHOUT_OIDS], |parts| {
        let mut create = CreateTable {
            table: qualified_name(&parts.required(TABLE_NAME)?)?,
            if_not_exists: parts.flag(IF_NOT_EXISTS),
            columns: Vec::new(),
            constraints: Vec::new(),
            options: parts.optional(WITH_PARAMS, storage_options)?.unwrap_or_default(),
        };
        list(&parts.required(TABLE_ARG_LIST)?, &[], |element| {
            match element.kind() {
                COLUMN => {
                    let (column, constraints) = open(element, &[], column)?;
                    create.columns.push(column);
                    create.constraints.extend(constraints);
                }
                _ => create.constraints.push(constraint(element, None)?),
            }
            Ok(())
        })?;
        Ok(create)
    })
}

/// A column, and the constraints that are written with it.
fn column(parts: &mut Parts) -> Result<(ColumnDefinition, Vec<Constraint>)> {
    let name = name(&parts.required(COLUMN_NAME)?)?;
    let type_node = parts.next()?;
    let serial = match words(&type_node).as_str() {
        "smallserial" | "serial2" => Some(Type::Int2),
        "serial" | "serial4" => Some(Type::Int4),
        "bigserial" | "serial8" => Some(Type::Int8),
        _ => None,
    };
    let (ty, typmod) = serial.map_or_else(|| type_name(&type_node), |ty| Ok((ty, Typmod::NONE)))?;
    if !ty.is_storable() {
        return Err(refuse_as(&type_node, format_args!("a column of type {ty}")));
    }
    let mut not_null = serial.map(|_| true);
    let mut default = None;
    let mut identity = None;
    let mut constraints = Vec::new();
    parts.rest(|constraint| {
        let conflict = |what| {
            let message = format!("{what} for column \"{}\"", name.text);
            Err(syntax_error(message, location(constraint)))
        };
        match constraint.kind() {
            NULL_CONSTRAINT | NOT_NULL_CONSTRAINT => {
                let wanted = open(constraint, &[NULL_KW], |parts| Ok(parts.flag(NOT_KW)))?;
                if not_null.replace(wanted) == Some(!wanted) {
                    return conflict("conflicting NULL/NOT NULL declarations");
                }
            }
            DEFAULT_CONSTRAINT | GENERATED_CONSTRAINT
                if serial.is_some() || default.is_some() || identity.is_some() =>
            {
                return conflict("multiple default values specified");
            }
            DEFAULT_CONSTRAINT => {
                default =
                    Some(only(constraint, &[DEFAULT_KW, CONSTRAINT_NAME_CLAUSE], default_expr)?);
            }
            GENERATED_CONSTRAINT => {
                identity = Some(only(constraint, &[GENERATED_KW], identity_clause)?);
                if not_null.replace(true) == Some(false) {
                    return conflict("conflicting NULL/NOT NULL declarations");
                }
            }
            _ => constraints.push(self::constraint(constraint, Some(&name))?),
        }
        Ok(())
    })?;
    let serial = serial.is_some();
    let not_null = not_null == Some(true);
    Ok((ColumnDefinition { name, ty, typmod, serial, not_null, default, identity }, constraints))
}

fn default_expr(node: &SyntaxNode) -> Result<DefaultExpr> {
    Ok(DefaultExpr { expr: expr::lower(node)?, text: between::source_text(node) })
}

/// Lowers a primary key, unique or check constraint. Any other kind is refused as unsupported.
fn constraint(node: &SyntaxNode, on_column: Option<&Name>) -> Result<Constraint> {
    if !matches!(node.kind(), PRIMARY_KEY_CONSTRAINT | UNIQUE_CONSTRAINT | CHECK_CONSTRAINT) {
        return Err(refuse(&node.clone().into()));
    }
    open(node, &[PRIMARY_KW, KEY_KW, UNIQUE_KW, CHECK_KW], |parts| {
        let named = parts.optional(CONSTRAINT_NAME_CLAUSE, |clause| {
            only(clause, &[CONSTRAINT_KW], identifier)
        })?;
        if node.kind() == CHECK_CONSTRAINT {
            return Ok(Constraint {
                name: named,
                rule: Rule::Check(default_expr(&parts.next()?)?),
            });
        }
        let listed = open(&parts.required(INDEX_PARAMETERS)?, &[], |parameters| {
            parameters.optional(CONSTRAINT_COLUMN_REF_LIST, |columns| list(columns, &[], name))
        })?;
        let columns = match (on_column, listed) {
            (Some(column), None) => vec![column.clone()],
            (None, Some(columns)) if !columns.is_empty() => columns,
            _ => return Err(misplaced(node)),
        };
        let rule = if node.kind() == UNIQUE_CONSTRAINT {
            Rule::Unique(columns)
        } else {
            Rule::PrimaryKey(columns)
        };
        Ok(Constraint { name: named, rule })
    })
}

pub fn alter_table(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[ALTER_KW, TABLE_KW], |parts| {
        let table = qualified_name(&parts.required(TABLE_RELATION_NAME)?)?;
        let if_exists = parts.flag(IF_EXISTS);
        let actions = parts.rest(alter_action)?;
        let renames = |action: &_| {
            matches!(action, AlterAction::Rename(_) | AlterAction::RenameColumn { .. })
        };
        if actions.is_empty() || actions.len() > 1 && actions.iter().any(renames) {
            return Err(misplaced(node));
        }
        Ok(Statement::AlterTable { table, if_exists, actions })
    })
}

fn alter_action(node: &SyntaxNode) -> Result<AlterAction> {
    let noise = [ADD_KW, ALTER_KW, DROP_KW, RENAME_KW, TO_KW, COLUMN_KW, RESTRICT];
    let unqualified = |node: &SyntaxNode| match qualified_name(node)? {
        name if name.schema.is_none() => Ok(name.name),
        _ => Err(misplaced(node)),
    };
    open(node, &noise, |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        let cascade = parts.flag(CASCADE);
        Ok(match node.kind() {
            ADD_COLUMN => {
                let if_not_exists = parts.flag(IF_NOT_EXISTS);
                let (column, constraints) = column(parts)?;
                AlterAction::AddColumn { column, constraints, if_not_exists }
            }
            DROP_COLUMN => {
                AlterAction::DropColumn { column: name(&parts.next()?)?, if_exists, cascade }
            }
            RENAME_COLUMN => AlterAction::RenameColumn {
                column: name(&parts.next()?)?,
                to: identifier(&parts.next()?)?,
            },
            TABLE_RENAME_TO => AlterAction::Rename(unqualified(&parts.next()?)?),
            ALTER_COLUMN => alter_column(name(&parts.next()?)?, &parts.next()?)?,
            OWNER_TO if parts.flag(OWNER_KW) => {
                AlterAction::Owner(super::roles::role_name(&parts.next()?)?)
            }
            ADD_CONSTRAINT => AlterAction::AddConstraint(constraint(&parts.next()?, None)?),
            DROP_CONSTRAINT if parts.flag(CONSTRAINT_KW) => {
                AlterAction::DropConstraint { name: unqualified(&parts.next()?)?, if_exists }
            }
            REPLICA_IDENTITY if parts.flag(REPLICA_KW) && parts.flag(IDENTITY_KW) => {
                let identity = parts.next()?;
                AlterAction::ReplicaIdentity(match identity.kind() {
                    REPLICA_IDENTITY_DEFAULT => ReplicaIdentity::Default,
                    REPLICA_IDENTITY_FULL => ReplicaIdentity::Full,
                    REPLICA_IDENTITY_NOTHING => ReplicaIdentity::Nothing,
                    _ => return unqualified(&identity).map(AlterAction::ReplicaIdentityIndex),
                })
            }
            _ => return Err(refuse(&node.clone().into())),
        })
    })
}

fn alter_column(column: Name, option: &SyntaxNode) -> Result<AlterAction> {
    Ok(match option.kind() {
        SET_DEFAULT => {
            let default = Some(only(option, &[SET_KW, DEFAULT_KW], default_expr)?);
            AlterAction::SetDefault { column, default }
        }
        SET_TYPE => open(option, &[SET_KW, DATA_KW, TYPE_KW], |parts| {
            let (ty, typmod) = type_name(&parts.next()?)?;
            if !ty.is_storable() {
                return Err(refuse_as(option, format_args!("a column of type {ty}")));
            }
            let using =
                parts.optional(USING_EXPR, |using| only(using, &[USING_KW], expr::lower))?;
            Ok(AlterAction::SetType { column, ty, typmod, using })
        })?,
        DROP_DEFAULT => AlterAction::SetDefault { column, default: None },
        SET_NOT_NULL => AlterAction::SetNotNull { column, not_null: true },
        DROP_NOT_NULL => AlterAction::SetNotNull { column, not_null: false },
        _ => return Err(refuse(&option.clone().into())),
    })
}

pub fn drop_table(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[DROP_KW, TABLE_KW, CASCADE, RESTRICT], |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        Ok(Statement::DropTable { tables: parts.rest(qualified_name)?, if_exists })
    })
}

pub fn truncate(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[TRUNCATE_KW, TABLE_KW, CONTINUE_IDENTITY, RESTRICT], |parts| {
        Ok(Statement::Truncate {
            tables: list(&parts.required(TABLE_LIST)?, &[], qualified_name)?,
            restart_identity: parts.flag(RESTART_IDENTITY),
            cascade: parts.flag(CASCADE),
        })
    })
}

pub fn create_database(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[CREATE_KW, DATABASE_KW], |parts| {
        let mut owner = None;
        let option = |node: &SyntaxNode| match node.kind() {
            DATABASE_OPTION_OWNER if owner.is_some() => {
                Err(syntax_error("conflicting or redundant options", location(node)))
            }
            DATABASE_OPTION_OWNER if !words(node).ends_with(" default") => {
                only(node, &[OWNER_KW, EQ], super::roles::role_name).map(|name| owner = Some(name))
            }
            _ => database_option(node),
        };
        parts.optional(DATABASE_OPTION_LIST, |all| list(all, &[WITH_KW], option))?;
        Ok(Statement::CreateDatabase { name: identifier(&parts.required(DATABASE)?)?, owner })
    })
}

/// Accepts only the options that describe every database here: empty, UTF-8, and in the C locale.
fn database_option(node: &SyntaxNode) -> Result<()> {
    let written = words(node).replace(" = ", " ").replace(['\'', '"'], "");
    match written.split_once(' ') {
        Some((_, "default"))
        | Some(("template", "template0" | "template1"))
        | Some(("encoding", "utf8" | "utf-8" | "unicode"))
        | Some(("locale" | "lc_collate" | "lc_ctype", "c" | "posix")) => Ok(()),
        _ => Err(refuse_as(node, format_args!("CREATE DATABASE with {node}"))),
    }
}

pub fn drop_database(node: &SyntaxNode) -> Result<Statement> {
    open(node, &[DROP_KW, DATABASE_KW], |parts| {
        Ok(Statement::DropDatabase {
            name: identifier(&parts.required(DATABASE_REF)?)?,
            if_exists: parts.flag(IF_EXISTS),
            force: parts.flag(DROP_DATABASE_FORCE_CLAUSE),
        })
    })
}
