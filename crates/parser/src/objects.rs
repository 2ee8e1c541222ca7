//! Lowering `CREATE` of the objects other than tables, and `DROP` and `COMMENT` of any.

use squawk_syntax::SyntaxKind::{self, *};
use squawk_syntax::SyntaxNode;
use wakeline_types::Result;
use wakeline_value::{Style, Type, Value};

use super::composite::collation;
use super::parts::{
    Parts, identifier, list, location, name, object_name, only, open, path, qualified_name, refuse,
    refuse_as, unqualified_name, words,
};
use super::{expr, misplaced, query, syntax_error, tables, types};
use crate::ast::{
    CommentSubject, CreateIndex, CreateView, Definition, IndexItem, Locate, Name, NewName,
    ObjectKind, QualifiedName, RoleName, SequenceOptions, Statement, StorageOption,
};

pub fn create(node: &SyntaxNode) -> Result<Definition> {
    #[rustfmt::skip]
    let noise = [
        CREATE_KW, INDEX_KW, SEQUENCE_KW, SCHEMA_KW, VIEW_KW, TYPE_KW, DOMAIN_KW, EXTENSION_KW,
        ON_KW, AS_KW, WITH_KW,
    ];
    open(node, &noise, |parts| match node.kind() {
        CREATE_INDEX => index(parts).map(Definition::Index),
        CREATE_VIEW => view(parts).map(Definition::View),
        CREATE_SEQUENCE => {
            // An unlogged sequence only promises less than an ordinary one.
            parts.flag(UNLOGGED);
            let name = new_name(parts, SEQUENCE)?;
            Ok(Definition::Sequence { name, options: sequence_options(parts)? })
        }
        CREATE_SCHEMA => {
            let if_not_exists = parts.flag(IF_NOT_EXISTS);
            open(&parts.next()?, &[AUTHORIZATION_KW], |parts| {
                let name = parts.optional(SCHEMA, identifier)?;
                let owner = parts.rest(super::roles::role_name)?.pop();
                let owner = owner.unwrap_or(RoleName::CurrentUser);
                Ok(Definition::Schema { name, owner, if_not_exists })
            })
        }
        CREATE_TYPE => {
            let name = qualified_name(&parts.next()?)?;
            let labels = parts.take(ENUM_TYPE);
            let labels = labels.ok_or_else(|| refuse_as(node, "a type other than an enum"))?;
            let label = |variant: &SyntaxNode| only(variant, &[], expr::string);
            let labels = only(&labels, &[AS_KW, ENUM_KW], |all| list(all, &[], label))?;
            Ok(Definition::Enum { name, labels })
        }
        CREATE_DOMAIN => {
            let name = qualified_name(&parts.next()?)?;
            let value = Name { text: "value".into(), at: name.at };
            let (value, constraints) = tables::typed_value(value, parts)?;
            Ok(Definition::Domain { name, value, constraints })
        }
        _ => extension(parts),
    })
}

pub(super) fn new_name(parts: &mut Parts, kind: SyntaxKind) -> Result<NewName> {
    Ok(NewName {
        name: qualified_name(&parts.required(kind)?)?,
        is_temporary: parts.flag(TEMP),
        if_not_exists: parts.flag(IF_NOT_EXISTS),
    })
}

fn view(parts: &mut Parts) -> Result<CreateView> {
    Ok(CreateView {
        name: new_name(parts, VIEW)?,
        or_replace: parts.flag(OR_REPLACE),
        columns: parts.optional(COLUMN_LIST, |all| list(all, &[], name))?.unwrap_or_default(),
        options: storage_options(parts)?,
        query: query::query(&parts.next()?)?.into(),
    })
}

fn extension(parts: &mut Parts) -> Result<Definition> {
    // No extension here needs another.
    parts.flag(CASCADE_KW);
    Ok(Definition::Extension {
        if_not_exists: parts.flag(IF_NOT_EXISTS),
        name: identifier(&parts.required(EXTENSION)?)?,
        schema: parts.optional(EXTENSION_SCHEMA, |it| only(it, &[SCHEMA_KW], identifier))?,
        version: parts.optional(EXTENSION_VERSION_CLAUSE, |it| only(it, &[VERSION_KW], word))?,
    })
}

/// A value that may be written as a string, a name or a number.
pub(super) fn word(node: &SyntaxNode) -> Result<String> {
    let literal = node.descendants().find(|each| each.kind() == LITERAL);
    match literal.and_then(|literal| expr::string(&literal).ok()) {
        Some(text) => Ok(text),
        None if node.to_string().starts_with('"') => identifier(node),
        None => Ok(words(node).replace(' ', "")),
    }
}

fn index(parts: &mut Parts) -> Result<CreateIndex> {
    let method = parts.optional(USING_METHOD, |it| only(it, &[USING_KW], identifier))?;
    let included = parts.optional(INDEX_INCLUDE_CLAUSE, |clause| {
        let column = |item: &SyntaxNode| open(item, &[], |item| name(&item.required(NAME_REF)?));
        only(clause, &[INCLUDE_KW], |all| list(all, &[], column))
    })?;
    parts.flag(NULLS_DISTINCT);
    Ok(CreateIndex {
        if_not_exists: parts.flag(IF_NOT_EXISTS),
        is_concurrent: parts.flag(CONCURRENTLY_KW),
        unique: parts.flag(UNIQUE_KW),
        name: parts.optional(INDEX, unqualified_name)?,
        table: qualified_name(&parts.required(TABLE_RELATION_NAME)?)?,
        method: method.filter(|method| method != "btree"),
        keys: list(&parts.required(PARTITION_ITEM_LIST)?, &[], index_item)?,
        included: included.unwrap_or_default(),
        nulls_not_distinct: parts.flag(NULLS_NOT_DISTINCT),
        options: storage_options(parts)?,
        predicate: query::filter(parts)?,
    })
}

pub(super) fn index_item(node: &SyntaxNode) -> Result<IndexItem> {
    open(node, &[SORT_ASC], |parts| {
        let expr = expr::lower(&parts.next()?)?;
        parts.optional(COLLATE, |it| only(it, &[COLLATE_KW], collation))?;
        let descending = parts.flag(SORT_DESC);
        Ok(IndexItem {
            expr,
            descending,
            nulls_first: parts.flag(NULLS_FIRST) || !parts.flag(NULLS_LAST) && descending,
            operator_class: parts.optional(OP_CLASS_REF, object_name)?.map(|class| class.name),
        })
    })
}

pub(super) fn sequence_options(parts: &mut Parts) -> Result<SequenceOptions> {
    let mut options = SequenceOptions::default();
    parts.rest(|option| sequence_option(option, &mut options))?;
    Ok(options)
}

pub(super) fn sequence_option(option: &SyntaxNode, options: &mut SequenceOptions) -> Result<()> {
    let number = || {
        let text = option.last_child().map(|value| words(&value).replace(' ', ""));
        let parse = |text: String| Value::parse(Type::Int8, &text, &Style::default())?.as_int();
        text.map(parse).transpose().at(location(option))
    };
    let required = || number()?.ok_or_else(|| misplaced(option));
    let is_repeated = match option.kind() {
        OPTION_AS_TYPE => options.ty.replace(only(option, &[AS_KW], types::type_name)?).is_some(),
        OPTION_START => options.start.replace(required()?).is_some(),
        OPTION_INCREMENT => options.increment.replace(required()?).is_some(),
        OPTION_CACHE => options.cache.replace(required()?).is_some(),
        OPTION_MIN_VALUE | OPTION_NO_MIN_VALUE => options.minimum.replace(number()?).is_some(),
        OPTION_MAX_VALUE | OPTION_NO_MAX_VALUE => options.maximum.replace(number()?).is_some(),
        OPTION_RESTART | RESTART => options.restart.replace(number()?).is_some(),
        OPTION_CYCLE | OPTION_NO_CYCLE => {
            options.cycle.replace(option.kind() == OPTION_CYCLE).is_some()
        }
        OPTION_SEQUENCE_NAME => options.name.replace(qualified_name(option)?).is_some(),
        OPTION_OWNED_BY => {
            let is_none = words(option) == "owned by none";
            options.owned_by.replace((!is_none).then(|| column_path(option)).transpose()?).is_some()
        }
        OPTION_LOGGED | OPTION_UNLOGGED | SET_LOGGED | SET_UNLOGGED => false,
        _ => return Err(refuse(&option.clone().into())),
    };
    if is_repeated {
        return Err(syntax_error("conflicting or redundant options", location(option)));
    }
    Ok(())
}

/// `table.column`, perhaps with a schema.
fn column_path(node: &SyntaxNode) -> Result<(QualifiedName, Name)> {
    let at = location(node);
    let mut segments = path(node)?;
    let (Some(column), Some(name), schema, None) =
        (segments.pop(), segments.pop(), segments.pop(), segments.pop())
    else {
        return Err(syntax_error("a column name must be qualified by its table", at));
    };
    Ok((QualifiedName { schema, name, at }, Name { text: column, at }))
}

/// The options of `WITH (...)`, if there is such a clause.
pub(super) fn storage_options(parts: &mut Parts) -> Result<Vec<StorageOption>> {
    Ok(parts.optional(WITH_PARAMS, |it| only(it, &[WITH_KW], option_list))?.unwrap_or_default())
}

pub(super) fn option_list(node: &SyntaxNode) -> Result<Vec<StorageOption>> {
    list(node, &[], |option| {
        open(option, &[EQ], |parts| {
            let namespace = parts.optional(ATTRIBUTE_NAMESPACE, identifier)?;
            let name = identifier(&parts.required(ATTRIBUTE_NAME)?)?;
            let name = namespace.map_or(name.clone(), |namespace| format!("{namespace}.{name}"));
            Ok((name, parts.optional(ATTRIBUTE_VALUE, word)?))
        })
    })
}

pub fn drop(node: &SyntaxNode, kind: ObjectKind) -> Result<Definition> {
    #[rustfmt::skip]
    let noise = [
        DROP_KW, TABLE_KW, VIEW_KW, INDEX_KW, SEQUENCE_KW, TYPE_KW, DOMAIN_KW, SCHEMA_KW,
        EXTENSION_KW, RESTRICT, CONCURRENTLY_KW,
    ];
    open(node, &noise, |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        let cascade = parts.flag(CASCADE);
        Ok(Definition::Drop { kind, names: parts.rest(object_name)?, if_exists, cascade })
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

pub fn comment(node: &SyntaxNode) -> Result<Definition> {
    open(node, &[COMMENT_KW, ON_KW, IS_KW, NULL_KW], |parts| {
        let subject = comment_subject(&parts.next()?)?;
        let text = parts.take(LITERAL).filter(|literal| words(literal) != "null");
        let text = text.as_ref().map(expr::string).transpose()?;
        Ok(Definition::Comment { subject, text: text.filter(|text| !text.is_empty()) })
    })
}

fn comment_subject(node: &SyntaxNode) -> Result<CommentSubject> {
    let last = node.last_child().ok_or_else(|| misplaced(node))?;
    let kind = match node.kind() {
        OBJECT_COLUMN => {
            let (relation, column) = column_path(node)?;
            return Ok(CommentSubject::Column { relation, column });
        }
        OBJECT_CONSTRAINT => {
            let kind =
                if last.kind() == DOMAIN_REF { ObjectKind::Domain } else { ObjectKind::Table };
            let name = unqualified_name(&node.first_child().ok_or_else(|| misplaced(node))?)?;
            return Ok(CommentSubject::Constraint { kind, on: qualified_name(&last)?, name });
        }
        OBJECT_TABLE => ObjectKind::Table,
        OBJECT_VIEW => ObjectKind::View,
        OBJECT_INDEX => ObjectKind::Index,
        OBJECT_SEQUENCE => ObjectKind::Sequence,
        OBJECT_TYPE => ObjectKind::Type,
        OBJECT_DOMAIN => ObjectKind::Domain,
        OBJECT_SCHEMA => ObjectKind::Schema,
        OBJECT_EXTENSION => ObjectKind::Extension,
        OBJECT_DATABASE => ObjectKind::Database,
        OBJECT_ROLE => ObjectKind::Role,
        OBJECT_PUBLICATION => ObjectKind::Publication,
        OBJECT_SUBSCRIPTION => ObjectKind::Subscription,
        _ => return Err(refuse_as(node, format_args!("a comment on {node}"))),
    };
    Ok(CommentSubject::Object(kind, object_name(&last)?))
}
