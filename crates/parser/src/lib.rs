//! Parsing SQL text, and lowering the parser's tree to our own [syntax tree](crate::ast).
//!
//! `squawk-syntax` knows PostgreSQL's whole grammar, so a syntax error (42601) can be distinguished
//! from an unsupported feature (0A000). Its tree is read through [`parts::Parts`], which reports
//! any node that no lowering function consumed as unsupported.
//!
//! This crate resolves no name but those of built-in types, and takes no locks.

mod alter;
pub mod ast;
mod between;
mod command;
mod composite;
mod copy;
mod databases;
mod expr;
mod from;
mod keywords;
mod limits;
mod objects;
mod operators;
mod parts;
mod privileges;
mod publications;
mod query;
mod roles;
mod secrets;
mod session;
mod shapes;
mod strings;
mod subquery;
mod subscriptions;
mod tables;
mod types;
mod wait;
mod window;

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::{SourceFile, SyntaxNode};
use wakeline_types::{Error, Result, SqlState};

use self::parts::{location, open, refuse};
pub use self::secrets::shown;
use self::shapes::Shape;
use crate::ast::{Expr, ExprKind, Location, ObjectKind, QualifiedName, Query, Statement, TypeName};

/// The parser accepts only whole statements, so an expression is wrapped in a `SELECT`.
const BEFORE_EXPRESSION: &str = "SELECT (";

/// Parses all the statements of `text`, so that an error in any is found before the first runs.
pub fn parse(text: &str) -> Result<Vec<Statement>> {
    let (file, mut waits) = match syntax_tree(text) {
        Ok(file) => (file, Vec::new()),
        Err(error) if error.code == SqlState::SYNTAX_ERROR => wait::set_aside(text, error)?,
        Err(error) => return Err(error),
    };
    let mut statements = Vec::new();
    for node in file.children().filter(|node| node.kind() != EMPTY_STMT) {
        while let Some((_, wait)) = waits.pop_if(|(at, _)| at.0 < location(&node).0) {
            statements.push(wait);
        }
        statements.push(statement(&node)?);
    }
    statements.extend(waits.into_iter().rev().map(|(_, wait)| wait));
    Ok(statements)
}

/// Reads an expression that the catalog keeps as text.
pub fn parse_expression(text: &str) -> Result<Expr> {
    let file = expression_tree(text)?;
    let target = file.descendants().find(|node| node.kind() == TARGET);
    let target =
        target.ok_or_else(|| Error::corrupt("the catalog holds a malformed expression"))?;
    open(&target, &[], |parts| expr::lower(&parts.next()?))
}

/// Reads a query that the catalog keeps as text.
pub fn parse_query(text: &str) -> Result<Query> {
    match parse(text)?.pop() {
        Some(Statement::Query(query)) => Ok(query),
        _ => Err(Error::corrupt("the catalog holds a malformed query")),
    }
}

/// Reads the name of a type that was given as a string.
pub fn parse_type_name(text: &str) -> Result<TypeName> {
    match parse_expression(&format!("NULL::{text}")).map_err(Error::without_position)?.kind {
        ExprKind::Cast(operand, ty) if matches!(operand.kind, ExprKind::Literal(_)) => Ok(ty),
        _ => Err(Error::new(SqlState::SYNTAX_ERROR, format!("invalid type name \"{text}\""))),
    }
}

fn expression_tree(text: &str) -> Result<SyntaxNode> {
    syntax_tree(&format!("{BEFORE_EXPRESSION}{text})"))
}

/// Reads the name of a relation that was given as a string.
pub fn parse_relation_name(text: &str) -> Result<QualifiedName> {
    match parse_expression(text).map(|expr| expr.kind) {
        Ok(ExprKind::Column { schema: None, table: schema, name }) => {
            Ok(QualifiedName { schema, name, at: Location::default() })
        }
        _ => Err(Error::new(SqlState::INVALID_NAME, "invalid name syntax")),
    }
}

fn syntax_tree(text: &str) -> Result<SyntaxNode> {
    let shape = Shape::of(text);
    if let Some(tree) = shape.as_ref().and_then(Shape::tree) {
        return Ok(tree);
    }
    limits::check_tokens(text)?;
    match parse_checked(text) {
        Ok(tree) => {
            if let Some(shape) = shape {
                shape.remember(&tree);
            }
            Ok(tree)
        }
        Err(error) => {
            let named = keywords::disguise_names(text);
            let disguised = between::disguise_not(named.as_deref().unwrap_or(text)).or(named);
            disguised.map_or(Err(error), |text| parse_checked(&text))
        }
    }
}

fn parse_checked(text: &str) -> Result<SyntaxNode> {
    let parse = SourceFile::parse(text);
    let file = parse.syntax_node();
    // Refuse routines before asking for errors. That would parse their bodies, whose depth has not
    // been checked.
    let has_body =
        |node: &SyntaxNode| matches!(node.kind(), CREATE_FUNCTION | CREATE_PROCEDURE | DO);
    if let Some(routine) = file.descendants().find(has_body) {
        return Err(refuse(&routine.into()));
    }
    let Some(first) = parse.errors().into_iter().next() else { return Ok(file) };
    let mut tokens = file.descendants_with_tokens().filter_map(|element| element.into_token());
    let error = match tokens
        .find(|token| !token.kind().is_trivia() && token.text_range().end() > first.range().start())
    {
        Some(token) => {
            let at = Location(token.text_range().start().into());
            let shown = token.text();
            let secret = shown.contains(['\'', '$'])
                && secrets::first_secret(&text[..token.text_range().end().into()]).is_some();
            syntax_error_near(if secret { secrets::MASK } else { shown }, at)
        }
        None => syntax_error("syntax error at end of input", Location(text.len() as u32)),
    };
    Err(error.detail(format!("The parser reports: {}.", first.message().trim_end_matches('.'))))
}

fn syntax_error(message: impl Into<String>, at: Location) -> Error {
    at.mark(Error::new(SqlState::SYNTAX_ERROR, message))
}

fn syntax_error_near(text: &str, at: Location) -> Error {
    const QUOTED_BYTES_MAX: usize = 200;
    let text = &text[..text.floor_char_boundary(QUOTED_BYTES_MAX)];
    syntax_error(format!("syntax error at or near \"{text}\""), at)
}

/// The syntax error for a node that the parser accepted but PostgreSQL's grammar does not allow.
fn misplaced(node: &SyntaxNode) -> Error {
    let first = node.first_token();
    syntax_error_near(first.as_ref().map_or("", |token| token.text()), location(node))
}

fn statement(node: &SyntaxNode) -> Result<Statement> {
    let alter = |kind| alter::lower(node, kind).map(Statement::Define);
    let drop = |kind| objects::drop(node, kind).map(Statement::Define);
    match node.kind() {
        kind if query::is_query(kind) => query::query(node).map(Statement::Query),
        INSERT => query::insert(node).map(Statement::Insert),
        UPDATE => query::update(node).map(Statement::Update),
        DELETE => query::delete(node).map(Statement::Delete),
        EXPLAIN => query::explain(node),
        CREATE_TABLE => tables::create_table(node).map(Statement::Define),
        CREATE_TABLE_AS => tables::create_table_as(node).map(Statement::Define),
        CREATE_INDEX | CREATE_SEQUENCE | CREATE_SCHEMA | CREATE_VIEW | CREATE_TYPE
        | CREATE_DOMAIN | CREATE_EXTENSION => objects::create(node).map(Statement::Define),
        ALTER_TABLE => alter(ObjectKind::Table),
        ALTER_VIEW => alter(ObjectKind::View),
        ALTER_INDEX => alter(ObjectKind::Index),
        ALTER_SEQUENCE => alter(ObjectKind::Sequence),
        ALTER_TYPE => alter(ObjectKind::Type),
        ALTER_DOMAIN => alter(ObjectKind::Domain),
        ALTER_SCHEMA => alter(ObjectKind::Schema),
        DROP_TABLE => drop(ObjectKind::Table),
        DROP_VIEW => drop(ObjectKind::View),
        DROP_INDEX => drop(ObjectKind::Index),
        DROP_SEQUENCE => drop(ObjectKind::Sequence),
        DROP_TYPE => drop(ObjectKind::Type),
        DROP_DOMAIN => drop(ObjectKind::Domain),
        DROP_SCHEMA => drop(ObjectKind::Schema),
        DROP_EXTENSION => drop(ObjectKind::Extension),
        COMMENT_ON => objects::comment(node).map(Statement::Define),
        TRUNCATE => objects::truncate(node),
        CREATE_DATABASE | ALTER_DATABASE | DROP_DATABASE => databases::lower(node),
        CREATE_ROLE | CREATE_USER | ALTER_ROLE | ALTER_USER | DROP_ROLE | DROP_USER => {
            roles::statement(node).map(Statement::Role)
        }
        CREATE_PUBLICATION | ALTER_PUBLICATION | DROP_PUBLICATION => {
            publications::lower(node).map(Statement::Publication)
        }
        PREPARE | EXECUTE | DEALLOCATE | DECLARE | FETCH | MOVE | CLOSE | DISCARD | LISTEN
        | UNLISTEN | NOTIFY | SET_CONSTRAINTS => session::lower(node).map(Statement::Session),
        CREATE_SUBSCRIPTION | ALTER_SUBSCRIPTION | DROP_SUBSCRIPTION => {
            subscriptions::statement(node).map(Statement::Subscription)
        }
        COPY => copy::lower(node).map(Statement::Copy),
        GRANT | REVOKE | ALTER_DEFAULT_PRIVILEGES | REASSIGN | DROP_OWNED => {
            privileges::statement(node).map(Statement::Role)
        }
        SET_ROLE | RESET_ROLE | SET_SESSION_AUTH | RESET_SESSION_AUTH => roles::identity(node),
        LOCK => command::lock(node),
        SET => command::set(node),
        RESET => command::setting_name(node, RESET_KW).map(Statement::Reset),
        SHOW => command::setting_name(node, SHOW_KW).map(Statement::Show),
        ALTER_SYSTEM => command::alter_system(node),
        VACUUM => command::maintenance(node).map(Statement::Vacuum),
        REINDEX => command::reindex(node),
        ANALYZE => command::maintenance(node).map(Statement::Analyze),
        CHECKPOINT => open(node, &[CHECKPOINT_KW], |_| Ok(Statement::Checkpoint)),
        BEGIN
        | PREPARE_TRANSACTION
        | COMMIT_PREPARED
        | ROLLBACK_PREPARED
        | COMMIT_TRANSACTION
        | ROLLBACK_TRANSACTION
        | SAVEPOINT_CREATE
        | RELEASE_SAVEPOINT
        | ROLLBACK_TO_SAVEPOINT
        | SET_TRANSACTION => command::transaction(node).map(Statement::Transaction),
        _ => Err(refuse(&node.clone().into())),
    }
}
