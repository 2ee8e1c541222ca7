//! Lowering `CREATE TABLE`, with its columns and constraints.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_catalog::{Deferral, Identity, OnCommit, ReferentialAction};
use wakeline_types::Result;
use wakeline_value::{Type, Typmod};

use super::composite::collation;
use super::objects::{new_name, sequence_options, storage_options};
use super::parts::{
    Parts, identifier, list, location, name, only, open, qualified_name, refuse, refuse_as, words,
};
use super::types::type_name;
use super::{expr, misplaced, query, syntax_error};
use crate::ast::ExprKind;
use crate::ast::{
    ColumnDefinition, Constraint, CreateTable, Definition, Key, LikeOption, Name, NewTable,
    References, Rule, SequenceOptions, TableElement, TypeName, ValueSource,
};

pub fn create_table(node: &SyntaxNode) -> Result<Definition> {
    open(node, &[CREATE_KW, TABLE_KW, WITHOUT_OIDS], |parts| {
        let mut create =
            CreateTable { table: new_table(parts)?, elements: Vec::new(), constraints: Vec::new() };
        list(&parts.required(TABLE_ARG_LIST)?, &[], |element| {
            match element.kind() {
                COLUMN => {
                    let (column, constraints) = open(element, &[], column)?;
                    create.elements.push(TableElement::Column(column));
                    create.constraints.extend(constraints);
                }
                LIKE_CLAUSE => create.elements.push(open(element, &[LIKE_KW], like)?),
                _ => create.constraints.push(constraint(element, None)?),
            }
            Ok(())
        })?;
        Ok(Definition::Table(create))
    })
}

pub fn create_table_as(node: &SyntaxNode) -> Result<Definition> {
    open(node, &[CREATE_KW, TABLE_KW, AS_KW, WITHOUT_OIDS], |parts| {
        let column = |node: &SyntaxNode| only(node, &[], name);
        let columns = parts.optional(TABLE_ARG_LIST, |all| list(all, &[], column))?;
        let source =
            parts.take_if(query::is_query).ok_or_else(|| refuse_as(node, "this source"))?;
        Ok(Definition::TableAs {
            table: new_table(parts)?,
            columns: columns.unwrap_or_default(),
            with_data: parts.flag(WITH_DATA) || !parts.flag(WITH_NO_DATA),
            query: query::query(&source)?.into(),
        })
    })
}

fn new_table(parts: &mut Parts) -> Result<NewTable> {
    if let Some(method) = parts.take(USING_METHOD).filter(|it| words(it) != "using heap") {
        return Err(refuse_as(&method, "an access method for a table"));
    }
    let on_commit = parts.take(ON_COMMIT).map(|clause| match words(&clause).as_str() {
        "on commit drop" => OnCommit::Drop,
        "on commit delete rows" => OnCommit::DeleteRows,
        _ => OnCommit::PreserveRows,
    });
    Ok(NewTable {
        name: new_name(parts, TABLE_NAME)?,
        is_unlogged: parts.flag(UNLOGGED),
        on_commit,
        options: storage_options(parts)?,
    })
}

fn like(parts: &mut Parts) -> Result<TableElement> {
    use LikeOption::*;
    let source = qualified_name(&parts.next()?)?;
    let mut including = Vec::new();
    parts.rest(|option| {
        let named: &[_] = match option.first_child().map(|property| property.kind()) {
            Some(PROPERTY_ALL) => &[Comments, Constraints, Defaults, Generated, Identity, Indexes],
            Some(PROPERTY_COMMENTS) => &[Comments],
            Some(PROPERTY_CONSTRAINTS) => &[Constraints],
            Some(PROPERTY_DEFAULTS) => &[Defaults],
            Some(PROPERTY_GENERATED) => &[Generated],
            Some(PROPERTY_IDENTITY) => &[Identity],
            Some(PROPERTY_INDEXES) => &[Indexes],
            _ => &[],
        };
        including.retain(|it| !named.contains(it));
        including.extend(named.iter().filter(|_| option.kind() == INCLUDING_PROPERTY));
        Ok(())
    })?;
    Ok(TableElement::Like { source, including })
}

/// A column, and the constraints that are written with it.
pub(super) fn column(parts: &mut Parts) -> Result<(Box<ColumnDefinition>, Vec<Constraint>)> {
    let name = name(&parts.required(COLUMN_NAME)?)?;
    typed_value(name, parts)
}

/// The type and the clauses that follow the name of a column or a domain.
pub(super) fn typed_value(
    name: Name,
    parts: &mut Parts,
) -> Result<(Box<ColumnDefinition>, Vec<Constraint>)> {
    let type_node = parts.next()?;
    let serial = match words(&type_node).replace('"', "").as_str() {
        "smallserial" | "serial2" => Some(Type::Int2),
        "serial" | "serial4" => Some(Type::Int4),
        "bigserial" | "serial8" => Some(Type::Int8),
        _ => None,
    };
    let ty = serial.map(|ty| Ok(TypeName::BuiltIn(ty, Typmod::NONE)));
    let mut column = Box::new(ColumnDefinition {
        name: name.clone(),
        ty: ty.unwrap_or_else(|| type_name(&type_node))?,
        not_null: false,
        not_null_name: None,
        source: serial.map(|_| ValueSource::Serial),
        collation: None,
    });
    let mut not_null = serial.map(|_| true);
    let mut constraints = Vec::new();
    parts.rest(|clause| {
        let conflict = |what| {
            let message = format!("{what} for column \"{}\"", name.text);
            Err(syntax_error(message, location(clause)))
        };
        let mut wants_not_null = None;
        match clause.kind() {
            NULL_CONSTRAINT | NOT_NULL_CONSTRAINT => open(clause, &[NULL_KW], |parts| {
                wants_not_null = Some(parts.flag(NOT_KW));
                column.not_null_name =
                    constraint_name(parts)?.filter(|_| wants_not_null == Some(true));
                Ok(())
            })?,
            DEFAULT_CONSTRAINT | GENERATED_CONSTRAINT if column.source.is_some() => {
                return conflict("multiple default values specified");
            }
            DEFAULT_CONSTRAINT => {
                let mut default = only(clause, &[DEFAULT_KW, CONSTRAINT_NAME_CLAUSE], expr::lower)?;
                // A `COLLATE` that follows the default belongs to the column.
                if clause.last_child().is_some_and(|value| value.kind() != PAREN_EXPR)
                    && let ExprKind::Collate(value, name) = default.kind
                {
                    (default, column.collation) = (*value, name);
                }
                column.source = Some(ValueSource::Default(default));
            }
            GENERATED_CONSTRAINT => {
                let source = only(clause, &[GENERATED_KW, CONSTRAINT_NAME_CLAUSE], generated)?;
                wants_not_null = matches!(source, ValueSource::Identity(..)).then_some(true);
                column.source = Some(source);
            }
            COLLATE => column.collation = only(clause, &[COLLATE_KW], collation)?,
            // These tune PostgreSQL's storage of large values.
            STORAGE | COMPRESSION_METHOD => {}
            _ => constraints.push(constraint(clause, Some(&name))?),
        }
        match wants_not_null {
            Some(wanted) if not_null.replace(wanted) == Some(!wanted) => {
                conflict("conflicting NULL/NOT NULL declarations")
            }
            _ => Ok(()),
        }
    })?;
    column.not_null = not_null == Some(true);
    Ok((column, constraints))
}

fn generated(node: &SyntaxNode) -> Result<ValueSource> {
    if node.kind() == GENERATED_IDENTITY {
        let (kind, options) = open(node, &[AS_KW, IDENTITY_KW], identity)?;
        return Ok(ValueSource::Identity(kind, options));
    }
    open(node, &[AS_KW, GENERATED_ALWAYS, VIRTUAL], |parts| {
        let is_virtual = !parts.flag(STORED);
        Ok(ValueSource::Generated { expr: expr::lower(&parts.next()?)?, is_virtual })
    })
}

pub(super) fn identity(parts: &mut Parts) -> Result<(Identity, SequenceOptions)> {
    parts.flag(GENERATED_BY_DEFAULT);
    let kind = if parts.flag(GENERATED_ALWAYS) { Identity::Always } else { Identity::ByDefault };
    let options = parts.optional(SEQUENCE_OPTION_LIST, |all| open(all, &[], sequence_options))?;
    Ok((kind, options.unwrap_or_default()))
}

fn constraint_name(parts: &mut Parts) -> Result<Option<String>> {
    parts.optional(CONSTRAINT_NAME_CLAUSE, |clause| only(clause, &[CONSTRAINT_KW], identifier))
}

/// Lowers a constraint of a table, or one that is written with the column `on_column`.
pub(super) fn constraint(node: &SyntaxNode, on_column: Option<&Name>) -> Result<Constraint> {
    #[rustfmt::skip]
    let noise = [
        PRIMARY_KW, KEY_KW, UNIQUE_KW, CHECK_KW, FOREIGN_KW, REFERENCES_KW, NOT_KW, NULL_KW,
        ENFORCED, MATCH_SIMPLE,
    ];
    open(node, &noise, |parts| {
        let name = constraint_name(parts)?;
        let deferral = deferral(parts, node)?;
        let can_wait = matches!(node.kind(), CHECK_CONSTRAINT | FOREIGN_KEY_CONSTRAINT);
        let not_valid = can_wait && parts.flag(NOT_VALID);
        let rule = match node.kind() {
            FOREIGN_KEY_CONSTRAINT | REFERENCES_CONSTRAINT => {
                Rule::ForeignKey(references(parts, on_column, deferral)?.into())
            }
            PRIMARY_KEY_CONSTRAINT | UNIQUE_CONSTRAINT if deferral != Deferral::NotDeferrable => {
                return Err(refuse_as(node, "a deferrable primary key or unique constraint"));
            }
            _ if deferral != Deferral::NotDeferrable => return Err(misplaced(node)),
            PRIMARY_KEY_CONSTRAINT | UNIQUE_CONSTRAINT => key(node, parts, on_column)?,
            CHECK_CONSTRAINT => {
                // No table inherits, so `NO INHERIT` holds of every constraint.
                parts.flag(NO_INHERIT);
                Rule::Check(expr::lower(&parts.next()?)?)
            }
            NOT_NULL_CONSTRAINT => {
                let column = parts.optional(COLUMN_NAME_REF, self::name)?.or(on_column.cloned());
                Rule::NotNull(column.ok_or_else(|| misplaced(node))?)
            }
            _ => return Err(refuse(&node.clone().into())),
        };
        Ok(Constraint { name, rule, not_valid })
    })
}

pub(super) fn deferral(parts: &mut Parts, node: &SyntaxNode) -> Result<Deferral> {
    let is_deferrable = parts.flag(DEFERRABLE_CONSTRAINT_OPTION);
    let is_not_deferrable = parts.flag(NOT_DEFERRABLE_CONSTRAINT_OPTION);
    let is_deferred = parts.flag(INITIALLY_DEFERRED_CONSTRAINT_OPTION);
    let is_immediate = parts.flag(INITIALLY_IMMEDIATE_CONSTRAINT_OPTION);
    match (is_deferrable, is_deferred) {
        _ if is_not_deferrable && (is_deferrable || is_deferred) || is_deferred && is_immediate => {
            Err(syntax_error("conflicting constraint properties", location(node)))
        }
        (_, true) => Ok(Deferral::InitiallyDeferred),
        (true, false) => Ok(Deferral::InitiallyImmediate),
        (false, false) => Ok(Deferral::NotDeferrable),
    }
}

fn names(node: &SyntaxNode) -> Result<Vec<Name>> {
    list(node, &[], |each| match each.kind() {
        COLUMN_NAME_REF => name(each),
        _ => Err(refuse(&each.clone().into())),
    })
}

fn key(node: &SyntaxNode, parts: &mut Parts, on_column: Option<&Name>) -> Result<Rule> {
    let is_primary = node.kind() == PRIMARY_KEY_CONSTRAINT;
    if let Some(index) = parts.take(USING_INDEX_NAME) {
        return Ok(Rule::UsingIndex { index: qualified_name(&index)?.name, is_primary });
    }
    open(&parts.required(INDEX_PARAMETERS)?, &[NULLS_DISTINCT], |parts| {
        let columns = match (on_column, parts.optional(CONSTRAINT_COLUMN_REF_LIST, names)?) {
            (Some(column), None) => vec![column.clone()],
            (None, Some(columns)) if !columns.is_empty() => columns,
            _ => return Err(misplaced(node)),
        };
        let included =
            parts.optional(CONSTRAINT_INCLUDE_CLAUSE, |it| only(it, &[INCLUDE_KW], names))?;
        Ok(Rule::Key(Key {
            is_primary,
            columns,
            nulls_not_distinct: !is_primary && parts.flag(NULLS_NOT_DISTINCT),
            included: included.unwrap_or_default(),
            options: storage_options(parts)?,
        }))
    })
}

fn references(
    parts: &mut Parts,
    on_column: Option<&Name>,
    deferral: Deferral,
) -> Result<References> {
    let columns = match on_column {
        Some(column) => vec![column.clone()],
        None => names(&parts.required(FOREIGN_KEY_COLUMN_LIST)?)?,
    };
    let mut parent_columns = parts.optional(FOREIGN_KEY_COLUMN_LIST, names)?.unwrap_or_default();
    parent_columns.extend(parts.optional(COLUMN_NAME_REF, name)?);
    let (on_delete, set_on_delete) = parts.optional(ON_DELETE_ACTION, action)?.unwrap_or_default();
    let on_update = parts.optional(ON_UPDATE_ACTION, |node| match action(node)? {
        (action, columns) if columns.is_empty() => Ok(action),
        _ => Err(refuse_as(node, "a column list with an action ON UPDATE")),
    })?;
    Ok(References {
        columns,
        parent: qualified_name(&parts.required(TABLE_NAME_REF)?)?,
        parent_columns,
        matches_full: parts.flag(MATCH_FULL),
        on_update: on_update.unwrap_or_default(),
        on_delete,
        set_on_delete,
        deferral,
    })
}

/// An action, with the columns that it names.
fn action(node: &SyntaxNode) -> Result<(ReferentialAction, Vec<Name>)> {
    only(node, &[ON_KW, DELETE_KW, UPDATE_KW], |action| {
        let kind = match action.kind() {
            NO_ACTION => ReferentialAction::NoAction,
            RESTRICT => ReferentialAction::Restrict,
            CASCADE => ReferentialAction::Cascade,
            SET_NULL_COLUMNS => ReferentialAction::SetNull,
            _ => ReferentialAction::SetDefault,
        };
        Ok((kind, action.first_child().as_ref().map(names).transpose()?.unwrap_or_default()))
    })
}
