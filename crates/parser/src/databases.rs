//! Lowering `CREATE`, `ALTER` and `DROP DATABASE`.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;
use wakeline_value::{Style, Type, Value};

use super::alter::{self, is_object_change};
use super::command::set_or_reset;
use super::objects::word;
use super::parts::{Parts, identifier, list, location, only, open, refuse_as, words};
use super::roles::role_name;
use super::syntax_error;
use crate::ast::{DatabaseOptions, DatabaseStatement, Locate, ObjectKind, Statement};

pub fn lower(node: &SyntaxNode) -> Result<Statement> {
    if node.children().any(|child| is_object_change(child.kind())) {
        return alter::lower(node, ObjectKind::Database).map(Statement::Define);
    }
    let statement = open(node, &[CREATE_KW, ALTER_KW, DROP_KW, DATABASE_KW], |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        let name = identifier(&parts.next()?)?;
        let setting = parts.take_if(|it| matches!(it, SET_CONFIG_PARAM | RESET_CONFIG_PARAM));
        Ok(match (node.kind(), setting) {
            (CREATE_DATABASE, _) => DatabaseStatement::Create { name, options: options(parts)? },
            (DROP_DATABASE, _) => {
                let force = parts.flag(DROP_DATABASE_FORCE_CLAUSE);
                DatabaseStatement::Drop { name, if_exists, force }
            }
            (_, Some(action)) => {
                let (setting, values) = set_or_reset(&action)?;
                DatabaseStatement::Set { name, setting, values }
            }
            (_, None) => DatabaseStatement::Alter { name, options: options(parts)? },
        })
    });
    statement.map(Statement::Database)
}

fn options(parts: &mut Parts) -> Result<DatabaseOptions> {
    let mut options = DatabaseOptions::default();
    let mut seen = Vec::new();
    // The locale of the built-in provider overrides `LC_CTYPE`, which overrides `LOCALE`.
    let mut casings = [None; 3];
    let option = |node: &SyntaxNode| {
        let written = words(node);
        let name = written.split(' ').next().unwrap_or_default().to_owned();
        if seen.contains(&name) {
            return Err(syntax_error("conflicting or redundant options", location(node)));
        }
        seen.push(name.clone());
        let Some(value) = node.last_child().filter(|_| !written.ends_with(" default")) else {
            return Ok(());
        };
        let text = word(&value)?;
        let truth = || Value::parse(Type::Bool, &text, &Style::default())?.as_bool().map(Some);
        match (name.as_str(), text.to_ascii_lowercase().replace('-', "").as_str()) {
            ("owner", _) => options.owner = Some(only(node, &[OWNER_KW, EQ], role_name)?),
            ("template", _) => options.template = Some(text),
            ("is_template", _) => options.is_template = truth().at(location(node))?,
            ("allow_connections", _) => options.allows_connections = truth().at(location(node))?,
            ("builtin_locale", locale @ ("c" | "c.utf8")) => casings[0] = Some(locale == "c.utf8"),
            ("lc_ctype", locale @ ("c" | "posix" | "c.utf8")) => {
                casings[1] = Some(locale == "c.utf8")
            }
            ("locale", locale @ ("c" | "posix" | "c.utf8")) => {
                casings[2] = Some(locale == "c.utf8")
            }
            // These describe every database here.
            ("encoding", "utf8" | "unicode")
            | ("lc_collate", "c" | "posix" | "c.utf8")
            | ("locale_provider", "builtin" | "libc")
            | ("tablespace", "pg_default")
            | ("strategy", "wal_log" | "file_copy")
            | ("connection", "1")
                if name != "connection" || text == "-1" => {}
            _ => {
                let refusal = refuse_as(node, format_args!("a database with {node}"));
                return Err(refusal.hint("A database is in UTF-8, with the locale C or C.UTF-8."));
            }
        }
        Ok(())
    };
    parts.optional(DATABASE_OPTION_LIST, |all| list(all, &[WITH_KW], option))?;
    Ok(DatabaseOptions { has_unicode_case: casings.into_iter().flatten().next(), ..options })
}
