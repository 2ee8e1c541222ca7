//! Lowering `SELECT`, `VALUES`, `INSERT`, `UPDATE` and `DELETE`.

use squawk_syntax::SyntaxKind::{self, *};
use squawk_syntax::SyntaxNode;
use wakeline_engine::{RowLock, RowStrength, RowWait};
use wakeline_expr::Subscript;
use wakeline_types::Result;
use wakeline_value::Value;

use super::expr::{is_dotted_name, lower};
use super::parts::{
    Parts, identifier, list, location, name, only, open, qualified_name, refuse, refuse_as, words,
};
use super::{from, misplaced, syntax_error, window};
use crate::ast::{
    Combination, ConflictTarget, ConflictUpdate, Delete, Destination, ExplainOptions, Expr,
    ExprKind, FromItem, Insert, Locking, Name, OnConflict, Query, QueryBody, Select, SetOperator,
    SortKey, Source, Statement, Target, Update,
};

pub fn is_query(kind: SyntaxKind) -> bool {
    matches!(kind, SELECT | PAREN_SELECT | TABLE | VALUES | COMPOUND_SELECT)
}

pub fn query(node: &SyntaxNode) -> Result<Query> {
    if node.kind() == PAREN_EXPR {
        return only(node, &[], query);
    }
    if !is_query(node.kind()) {
        return Err(refuse(&node.clone().into()));
    }
    open(node, &[TABLE_KW, VALUES_KW], |parts| {
        let with = from::with(parts)?;
        let mut query = match node.kind() {
            COMPOUND_SELECT => combination(parts)?,
            PAREN_SELECT => query(&parts.next()?)?,
            VALUES => {
                let rows =
                    list(&parts.required(ROW_LIST)?, &[], |row| match list(row, &[], lower)? {
                        values if values.is_empty() => Err(misplaced(row)),
                        values => Ok(values),
                    })?;
                plain(QueryBody::Values(rows))
            }
            TABLE => {
                let source = Source::Relation(qualified_name(&parts.required(RELATION_NAME)?)?);
                plain(QueryBody::Select(Box::new(Select {
                    targets: vec![Target::All { schema: None, table: None, at: location(node) }],
                    from: vec![FromItem::of(source)],
                    ..Select::default()
                })))
            }
            _ => plain(QueryBody::Select(Box::new(select(parts)?))),
        };
        if with.is_some_and(|with| query.with.replace(with).is_some()) {
            return Err(syntax_error("multiple WITH clauses not allowed", location(node)));
        }
        with_tail(query, parts)
    })
}

fn combination(parts: &mut Parts) -> Result<Query> {
    let first = parts.next()?;
    let written = parts.next()?;
    let operator = match written.kind() {
        UNION => SetOperator::Union,
        INTERSECT => SetOperator::Intersect,
        _ => SetOperator::Except,
    };
    let all = written.children().any(|word| word.kind() == ALL);
    let mut sides = [query(&first)?, query(&parts.next()?)?];
    // The parser attaches a leading `WITH` to the first side, but it applies to both sides.
    let leads = first.first_token().is_some_and(|token| token.kind() == WITH_KW);
    let with = sides[0].with.take_if(|_| leads);
    Ok(Query { with, ..plain(QueryBody::Combination(Combination { operator, all, sides }.into())) })
}

fn plain(body: QueryBody) -> Query {
    Query { with: None, body, order_by: Vec::new(), limit: None, offset: None, locking: Vec::new() }
}

/// Adds `ORDER BY`, `LIMIT` and `OFFSET`, each of which a query can have once.
fn with_tail(mut query: Query, parts: &mut Parts) -> Result<Query> {
    let is_tail =
        |kind| matches!(kind, ORDER_BY_CLAUSE | LIMIT_CLAUSE | FETCH_CLAUSE | OFFSET_CLAUSE);
    while let Some(clause) = parts.take_if(is_tail) {
        let at = location(&clause);
        let (repeated, what) = match clause.kind() {
            ORDER_BY_CLAUSE => {
                let keys = order_by(&clause)?;
                (!std::mem::replace(&mut query.order_by, keys).is_empty(), "ORDER BY")
            }
            OFFSET_CLAUSE => {
                let offset = only(&clause, &[OFFSET_KW, ROW_KW, ROWS_KW], lower)?;
                (query.offset.replace(offset).is_some(), "OFFSET")
            }
            kind => {
                let noise =
                    [LIMIT_KW, ALL, FETCH_KW, FIRST_KW, NEXT_KW, ROW_KW, ROWS_KW, FETCH_ONLY];
                let unstated = match kind {
                    LIMIT_CLAUSE => ExprKind::Literal(Value::Null),
                    _ => ExprKind::Number("1".into()),
                };
                let limit = list(&clause, &noise, lower)?.pop();
                let limit = limit.unwrap_or(Expr { kind: unstated, at });
                (query.limit.replace(limit).is_some(), "LIMIT")
            }
        };
        if repeated {
            return Err(syntax_error(format!("multiple {what} clauses not allowed"), at));
        }
    }
    while let Some(clause) = parts.take(LOCKING_CLAUSE) {
        query.locking.push(locking(&clause)?);
    }
    Ok(query)
}

fn locking(node: &SyntaxNode) -> Result<Locking> {
    open(node, &[FOR_KW], |parts| {
        let strength = match parts.next()?.kind() {
            FOR_KEY_SHARE => RowStrength::KeyShare,
            FOR_SHARE => RowStrength::Share,
            FOR_NO_KEY_UPDATE => RowStrength::NoKeyUpdate,
            _ => RowStrength::Update,
        };
        let tables = parts.optional(LOCKING_OF, |tables| list(tables, &[OF_KW], name))?;
        let wait = match (parts.flag(SKIP_LOCKED), parts.flag(NOWAIT)) {
            (true, _) => RowWait::Skip,
            (_, true) => RowWait::Fail,
            _ => RowWait::Block,
        };
        Ok(Locking { tables: tables.unwrap_or_default(), lock: RowLock { strength, wait } })
    })
}

pub fn order_by(clause: &SyntaxNode) -> Result<Vec<SortKey>> {
    only(clause, &[ORDER_KW, BY_KW], |keys| list(keys, &[], sort_key))
}

fn sort_key(node: &SyntaxNode) -> Result<SortKey> {
    open(node, &[SORT_ASC], |parts| {
        let descending = parts.flag(SORT_DESC);
        let nulls_first = parts.flag(NULLS_FIRST) || !parts.flag(NULLS_LAST) && descending;
        Ok(SortKey { expr: lower(&parts.next()?)?, descending, nulls_first })
    })
}

fn select(parts: &mut Parts) -> Result<Select> {
    let (distinct, targets) = open(&parts.required(SELECT_CLAUSE)?, &[SELECT_KW, ALL], |clause| {
        let distinct = clause.optional(DISTINCT_CLAUSE, |node| {
            open(node, &[DISTINCT_KW], |on| {
                on.optional(DISTINCT_ON, |on| list(on, &[ON_KW], lower))
            })
        })?;
        Ok((distinct, clause.optional(TARGET_LIST, targets)?.unwrap_or_default()))
    })?;
    let from = parts.optional(FROM_CLAUSE, from::items)?.unwrap_or_default();
    let group_by = parts.optional(GROUP_BY_CLAUSE, |clause| {
        only(clause, &[GROUP_KW, BY_KW, ALL, DISTINCT], |keys| {
            list(keys, &[], |key| match key.kind() {
                GROUPING_EXPR => only(key, &[], lower),
                _ => Err(refuse(&key.clone().into())),
            })
        })
    })?;
    Ok(Select {
        distinct: matches!(distinct, Some(None)),
        distinct_on: distinct.flatten().unwrap_or_default(),
        targets,
        from,
        filter: filter(parts)?,
        group_by: group_by.unwrap_or_default(),
        windows: parts.optional(WINDOW_CLAUSE, window::definitions)?.unwrap_or_default(),
        having: parts.optional(HAVING_CLAUSE, |clause| only(clause, &[HAVING_KW], lower))?,
    })
}

pub fn filter(parts: &mut Parts) -> Result<Option<Expr>> {
    parts.optional(WHERE_CLAUSE, |clause| only(clause, &[WHERE_KW], lower))
}

fn alias(node: &SyntaxNode) -> Result<String> {
    only(node, &[AS_KW], identifier)
}

fn targets(node: &SyntaxNode) -> Result<Vec<Target>> {
    list(node, &[], |target| {
        open(target, &[], |parts| {
            let at = location(target);
            if parts.flag(STAR) {
                return Ok(Target::All { schema: None, table: None, at });
            }
            let alias = parts.optional(AS_NAME, alias)?;
            let value = parts.next()?;
            let ends_in_star = value.last_token().is_some_and(|token| token.kind() == STAR);
            if ends_in_star && is_dotted_name(&value) {
                let table = qualified_name(&value)?;
                return Ok(Target::All { schema: table.schema, table: Some(table.name), at });
            }
            if ends_in_star && value.kind() == FIELD_EXPR && !is_dotted_name(&value) {
                return only(&value, &[STAR], lower).map(Target::Fields);
            }
            Ok(Target::Expr { expr: lower(&value)?, alias })
        })
    })
}

fn destination(parts: &mut Parts) -> Result<Destination> {
    let table = parts.take_if(|kind| matches!(kind, RELATION_NAME | RELATION_NAME_REF));
    let named = parts.take_if(|kind| matches!(kind, REQUIRED_AS_ALIAS | OPTIONAL_AS_ALIAS));
    Ok(Destination {
        with: from::with(parts)?,
        table: qualified_name(&table.ok_or_else(|| parts.lacking())?)?,
        alias: named.as_ref().map(alias).transpose()?,
        returning: parts.optional(RETURNING_CLAUSE, |clause| {
            open(clause, &[RETURNING_KW], |clause| targets(&clause.required(TARGET_LIST)?))
        })?,
    })
}

fn column_target(node: &SyntaxNode) -> Result<Name> {
    only(node, &[], name)
}

pub fn insert(node: &SyntaxNode) -> Result<Insert> {
    open(node, &[INSERT_KW, INTO_KW], |parts| {
        let into = destination(parts)?;
        let columns = parts.optional(COLUMN_TARGET_LIST, |all| list(all, &[], column_target))?;
        let source = match parts.take_if(is_query) {
            Some(source) => query(&source)?,
            None if parts.flag(DEFAULT_VALUES) => plain(QueryBody::Values(vec![Vec::new()])),
            None => return Err(parts.lacking()),
        };
        Ok(Insert {
            into,
            columns: columns.unwrap_or_default(),
            source,
            overriding: parts.flag(OVERRIDING_SYSTEM_VALUE),
            on_conflict: parts.optional(ON_CONFLICT_CLAUSE, on_conflict)?.map(Box::new),
        })
    })
}

fn on_conflict(node: &SyntaxNode) -> Result<OnConflict> {
    let key = |item: &SyntaxNode| super::objects::index_item(item).map(|item| item.expr);
    open(node, &[ON_KW, CONFLICT_KW, CONFLICT_DO_NOTHING], |parts| {
        let target = match (parts.take(CONFLICT_ON_INDEX), parts.take(CONFLICT_ON_CONSTRAINT)) {
            (Some(index), _) => open(&index, &[], |index| {
                Ok(ConflictTarget::Index(list(&index.next()?, &[], key)?, filter(index)?))
            })?,
            (_, Some(named)) => ConflictTarget::Constraint(
                only(&named, &[ON_KW, CONSTRAINT_KW], qualified_name)?.name,
            ),
            _ => ConflictTarget::Any,
        };
        let update = parts.optional(CONFLICT_DO_UPDATE_SET, |action| {
            open(action, &[DO_KW, UPDATE_KW], |action| {
                let assignments = assignments(&action.required(SET_CLAUSE)?)?;
                Ok(ConflictUpdate { assignments, filter: filter(action)? })
            })
        })?;
        if update.is_some() && matches!(target, ConflictTarget::Any) {
            return Err(syntax_error(
                "ON CONFLICT DO UPDATE requires inference specification or constraint name",
                location(node),
            ));
        }
        Ok(OnConflict { target, update })
    })
}

pub fn update(node: &SyntaxNode) -> Result<Update> {
    open(node, &[UPDATE_KW], |parts| {
        let set = parts.required(SET_CLAUSE)?;
        let assignments = assignments(&set)?;
        let from = parts.optional(FROM_CLAUSE, from::items)?.unwrap_or_default();
        Ok(Update { from, table: destination(parts)?, assignments, filter: filter(parts)? })
    })
}

fn assignments(clause: &SyntaxNode) -> Result<Vec<(Name, Expr)>> {
    let groups = only(clause, &[SET_KW], |all| list(all, &[], assignment))?;
    Ok(groups.into_iter().flatten().collect())
}

/// `column = value`, or the same with a list on each side.
fn assignment(node: &SyntaxNode) -> Result<Vec<(Name, Expr)>> {
    open(node, &[EQ], |parts| {
        let left = parts.next()?;
        let right = parts.next()?;
        let (columns, values) = match right.kind() {
            SET_EXPR => (vec![assigned_part(&left)?], vec![assigned_value(&right)?]),
            SET_EXPR_LIST => {
                (list(&left, &[], assigned_part)?, list(&right, &[ROW_KW], assigned_value)?)
            }
            _ => return Err(refuse_as(&right, "SET of several columns from a subquery")),
        };
        if columns.len() != values.len() {
            let message = "number of columns does not match number of values";
            return Err(syntax_error(message, location(&right)));
        }
        let assign = |((column, subscripts), value): ((Name, Vec<_>), Expr)| {
            if subscripts.is_empty() {
                return (column, value);
            }
            let at = value.at;
            (column, Expr { kind: ExprKind::NewPart(subscripts, value.into()), at })
        };
        Ok(columns.into_iter().zip(values).map(assign).collect())
    })
}

/// The column on the left of an assignment, and any subscripts that follow it.
fn assigned_part(node: &SyntaxNode) -> Result<(Name, Vec<Subscript<Expr>>)> {
    open(node, &[], |parts| {
        let column = name(&parts.next()?)?;
        let mut subscripts = Vec::new();
        while let Some(brackets) = parts.take_if(|it| matches!(it, INDEX_ACCESSOR | SLICE_ACCESSOR))
        {
            subscripts.push(super::composite::bracketed(&brackets, &mut 0)?);
        }
        Ok((column, subscripts))
    })
}

fn assigned_value(node: &SyntaxNode) -> Result<Expr> {
    open(node, &[], |value| match value.flag(DEFAULT_KW) {
        true => Ok(Expr { kind: ExprKind::Default, at: location(node) }),
        false => lower(&value.next()?),
    })
}

pub fn explain(node: &SyntaxNode) -> Result<Statement> {
    let analyze = node.children().any(|it| it.kind() == EXPLAIN_ANALYZE);
    let mut options = ExplainOptions { analyze, ..ExplainOptions::default() };
    open(node, &[EXPLAIN_KW, EXPLAIN_ANALYZE, EXPLAIN_VERBOSE], |parts| {
        parts.optional(EXPLAIN_OPTION_LIST, |all| {
            list(all, &[], |it| explain_option(it, &mut options))
        })?;
        Ok(Statement::Explain(super::statement(&parts.next()?)?.into(), options))
    })
}

fn explain_option(node: &SyntaxNode, options: &mut ExplainOptions) -> Result<()> {
    let written = words(node);
    let (name, value) = written.split_once(' ').unwrap_or((&written, "on"));
    let is_on = matches!(value, "on" | "true" | "1");
    let is_boolean = is_on || matches!(value, "off" | "false" | "0");
    match name {
        "format" if value == "text" => {}
        "analyze" | "analyse" if is_boolean => options.analyze = is_on,
        "costs" if is_boolean => options.costs = is_on,
        "timing" if is_boolean => options.timing = is_on,
        "summary" if is_boolean => options.summary = Some(is_on),
        // The plan is always shown in full, and there are no buffers to count.
        "verbose" | "buffers" if is_boolean => {}
        _ => return Err(refuse_as(node, "this option of EXPLAIN")),
    }
    Ok(())
}

pub fn delete(node: &SyntaxNode) -> Result<Delete> {
    open(node, &[DELETE_KW, FROM_KW], |parts| {
        let using = parts.optional(USING_CLAUSE, from::items)?.unwrap_or_default();
        Ok(Delete { using, from: destination(parts)?, filter: filter(parts)? })
    })
}
