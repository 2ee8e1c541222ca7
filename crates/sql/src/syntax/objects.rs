//! Lowering the statements that define indexes, sequences and schemas, and `CREATE TABLE AS`.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_catalog::Identity;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use super::parts::{
    Parts, identifier, list, location, name, only, open, qualified_name, refuse, refuse_as, words,
};
use super::{misplaced, query};
use crate::ast::{Definition, Locate, Name, RoleName, SequenceOptions};

pub fn definition(node: &SyntaxNode) -> Result<Definition> {
    let noise =
        [CREATE_KW, DROP_KW, INDEX_KW, SEQUENCE_KW, SCHEMA_KW, TABLE_KW, ON_KW, AS_KW, RESTRICT];
    open(node, &noise, |parts| {
        let if_not_exists = parts.flag(IF_NOT_EXISTS);
        let if_exists = parts.flag(IF_EXISTS);
        Ok(match node.kind() {
            CREATE_INDEX => index(parts, if_not_exists)?,
            CREATE_SEQUENCE => {
                let name = qualified_name(&parts.required(SEQUENCE)?)?;
                Definition::Sequence { name, options: sequence_options(parts)?, if_not_exists }
            }
            CREATE_SCHEMA => open(&parts.next()?, &[AUTHORIZATION_KW], |parts| {
                let name = parts.optional(SCHEMA, identifier)?;
                let owner = parts.rest(super::roles::role_name)?.pop();
                let owner = owner.unwrap_or(RoleName::CurrentUser);
                Ok(Definition::Schema { name, owner, if_not_exists })
            })?,
            CREATE_TABLE_AS => {
                let column = |node: &SyntaxNode| only(node, &[], name);
                Definition::TableAs {
                    table: qualified_name(&parts.required(TABLE_NAME)?)?,
                    columns: parts
                        .optional(TABLE_ARG_LIST, |all| list(all, &[], column))?
                        .unwrap_or_default(),
                    with_data: parts.flag(WITH_DATA) || !parts.flag(WITH_NO_DATA),
                    query: query::query(
                        &parts.take_if(query::is_query).ok_or_else(|| parts.lacking())?,
                    )?
                    .into(),
                    if_not_exists,
                }
            }
            DROP_SCHEMA => Definition::DropSchemas {
                cascade: parts.flag(CASCADE),
                names: parts.rest(identifier)?,
                if_exists,
            },
            kind => {
                // `CASCADE` is ignored. Only a constraint or a column can depend on an index or a
                // sequence, and the drop is then refused anyway.
                parts.flag(CASCADE);
                let names = parts.rest(qualified_name)?;
                if kind == DROP_INDEX {
                    Definition::DropIndexes { names, if_exists }
                } else {
                    Definition::DropSequences { names, if_exists }
                }
            }
        })
    })
}

fn index(parts: &mut Parts, if_not_exists: bool) -> Result<Definition> {
    if let Some(method) = parts.take(USING_METHOD).filter(|method| words(method) != "using btree") {
        return Err(refuse_as(&method, format_args!("an index {}", words(&method))));
    }
    let unqualified = |node: &SyntaxNode| {
        Some(qualified_name(node)?)
            .filter(|name| name.schema.is_none())
            .map(|name| name.name)
            .ok_or_else(|| misplaced(node))
    };
    Ok(Definition::Index {
        unique: parts.flag(UNIQUE_KW),
        name: parts.optional(INDEX, unqualified)?,
        table: qualified_name(&parts.required(TABLE_RELATION_NAME)?)?,
        columns: list(&parts.required(PARTITION_ITEM_LIST)?, &[], index_column)?,
        if_not_exists,
    })
}

fn index_column(node: &SyntaxNode) -> Result<(Name, bool)> {
    open(node, &[SORT_ASC], |parts| {
        let column =
            parts.take(NAME_REF).ok_or_else(|| refuse_as(node, "an index on an expression"))?;
        let descending = parts.flag(SORT_DESC);
        parts.flag(if descending { NULLS_FIRST } else { NULLS_LAST });
        Ok((name(&column)?, descending))
    })
}

pub(super) fn identity_clause(node: &SyntaxNode) -> Result<(Identity, SequenceOptions)> {
    if node.kind() != GENERATED_IDENTITY {
        return Err(refuse_as(node, "a generated column"));
    }
    open(node, &[AS_KW, IDENTITY_KW, GENERATED_BY_DEFAULT], |parts| {
        let kind =
            if parts.flag(GENERATED_ALWAYS) { Identity::Always } else { Identity::ByDefault };
        let options =
            parts.optional(SEQUENCE_OPTION_LIST, |all| open(all, &[], sequence_options))?;
        Ok((kind, options.unwrap_or_default()))
    })
}

fn sequence_options(parts: &mut Parts) -> Result<SequenceOptions> {
    let mut options = SequenceOptions::default();
    parts.rest(|option| {
        let number = || {
            let text = option
                .last_child()
                .map(|value| words(&value).replace(' ', ""))
                .ok_or_else(|| misplaced(option))?;
            Value::parse(Type::Int8, &text, &Style::default())
                .and_then(|value| value.as_int())
                .map(Some)
                .at(location(option))
        };
        match option.kind() {
            OPTION_AS_TYPE => options.ty = Some(only(option, &[AS_KW], super::types::type_name)?.0),
            OPTION_START => options.start = number()?,
            OPTION_INCREMENT => options.increment = number()?,
            OPTION_MIN_VALUE => options.minimum = number()?,
            OPTION_MAX_VALUE => options.maximum = number()?,
            OPTION_CYCLE => options.cycle = true,
            // The `NO` options are the defaults. `CACHE` can be ignored, because it permits gaps
            // but does not promise them.
            OPTION_NO_MIN_VALUE | OPTION_NO_MAX_VALUE | OPTION_NO_CYCLE | OPTION_CACHE => {}
            _ => return Err(refuse(&option.clone().into())),
        }
        Ok(())
    })?;
    Ok(options)
}

/// Accepts only `fillfactor`. It is recorded but has no effect, since it tunes PostgreSQL's pages.
pub(super) fn storage_options(node: &SyntaxNode) -> Result<Vec<String>> {
    let option = |option: &SyntaxNode| match words(option)
        .replace('\'', "")
        .strip_prefix("fillfactor = ")
        .map(str::parse::<u8>)
    {
        Some(Ok(percent @ 10..=100)) => Ok(format!("fillfactor={percent}")),
        Some(_) => Err(Error::new(
            SqlState::INVALID_PARAMETER_VALUE,
            "fillfactor must be between 10 and 100",
        )),
        None => Err(refuse_as(option, format_args!("the storage parameter {option}"))),
    };
    only(node, &[WITH_KW], |all| list(all, &[], option))
}
