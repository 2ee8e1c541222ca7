//! Printing queries, with PostgreSQL's line breaks and indentation.

use wakeline_engine::RowWait;
use wakeline_types::{Error, Result};
use wakeline_value::{Type, quote_identifier};

use super::{Printer, joined};
use crate::ast::{self, FromItem, JoinKind, JoinOn, Name, QueryBody, Source, Statement, Target};

/// How far each level of a query is indented.
const LEVEL: usize = 8;

/// How a select list names its columns.
#[derive(Clone, Copy)]
struct Outputs<'a> {
    /// The names that replace those of the first columns.
    names: &'a [String],
    /// The type that a bare literal takes. In a set operation the other side decides that.
    literals: Type,
}

fn names(all: &[Name]) -> String {
    all.iter().map(|name| quote_identifier(&name.text)).collect::<Vec<_>>().join(", ")
}

fn column_list(all: &[Name]) -> String {
    if all.is_empty() { String::new() } else { format!("({})", names(all)) }
}

impl Printer<'_> {
    /// The query of a view, whose first columns are called `names`.
    pub fn view(&self, query: &ast::Query, names: &[String]) -> Result<String> {
        let is_of_one = |select: &ast::Select| matches!(&select.from[..], [only] if !matches!(only.source, Source::Join(_)));
        let is_plain = matches!(&query.body, QueryBody::Select(select) if is_of_one(select));
        self.qualifies_columns.set(self.spelling.is_stored || !is_plain);
        self.query_with(query, Outputs { names, literals: Type::Text })
    }

    pub(super) fn query(&self, query: &ast::Query) -> Result<String> {
        self.qualifying(|| self.query_with(query, Outputs { names: &[], literals: Type::Text }))
    }

    fn qualifying<T>(&self, print: impl FnOnce() -> T) -> T {
        let outer = self.qualifies_columns.replace(true);
        let printed = print();
        self.qualifies_columns.set(outer);
        printed
    }

    fn query_with(&self, query: &ast::Query, outputs: Outputs) -> Result<String> {
        let mut text =
            query.with.as_ref().map(|with| self.with(with)).transpose()?.unwrap_or_default();
        text += &match &query.body {
            QueryBody::Select(select) => self.indented(LEVEL, || self.select(select, outputs))?,
            QueryBody::Values(rows) => {
                let row =
                    |row: &Vec<_>| Ok(format!("({})", joined(row, ",", |it| self.value(it))?));
                format!(" VALUES {}", joined(rows, ", ", row)?)
            }
            QueryBody::Combination(both) => self.combination(both, outputs)?,
        };
        if !query.order_by.is_empty() {
            text += &format!("{} ORDER BY {}", self.line(1), self.order(query)?);
        }
        for (word, count) in [("OFFSET", &query.offset), ("LIMIT", &query.limit)] {
            if let Some(count) = count {
                text += &format!("{} {word} {}", self.line(0), self.whole(count, Type::Int8)?);
            }
        }
        for ast::Locking { tables, lock } in &query.locking {
            text += &format!(
                "{}{}",
                self.line(0),
                lock.strength.statement().trim_start_matches("SELECT")
            );
            text +=
                &if tables.is_empty() { String::new() } else { format!(" OF {}", names(tables)) };
            text += match lock.wait {
                RowWait::Block => "",
                RowWait::Skip => " SKIP LOCKED",
                RowWait::Fail => " NOWAIT",
            };
        }
        Ok(text)
    }

    fn value(&self, expr: &ast::Expr) -> Result<String> {
        self.item(expr, Type::Unknown)
    }

    /// In `ORDER BY` a bare name means an output column, so an input column that shares its name with
    /// an output must be qualified.
    fn order(&self, query: &ast::Query) -> Result<String> {
        let QueryBody::Select(select) = &query.body else { return self.sort_keys(&query.order_by) };
        let is_output = |name: &str| {
            let outputs = select.targets.iter().filter_map(|it| self.notes.outputs.get(it));
            outputs.flatten().any(|(output, _)| output == name)
        };
        let mut inputs = query.order_by.iter().filter_map(|key| self.notes.columns.get(&key.expr));
        let is_same = |column: &crate::bind::ColumnReference| {
            select.targets.iter().any(|target| match target {
                Target::Expr { expr, alias: None } => {
                    self.notes.columns.get(expr).is_some_and(|it| it.name == column.name)
                }
                _ => false,
            })
        };
        match inputs.any(|column| is_output(&column.name) && !is_same(column)) {
            true => self.qualifying(|| self.sort_keys(&query.order_by)),
            false => self.sort_keys(&query.order_by),
        }
    }

    fn with(&self, with: &ast::With) -> Result<String> {
        let tables = self.indented(LEVEL, || {
            joined(&with.tables, ", ", |table| {
                let Statement::Query(query) = &table.body else {
                    return Err(Error::unsupported("a view that changes data"));
                };
                let (name, line) = (quote_identifier(&table.name.text), self.line(0));
                Ok(format!(
                    "{name}{} AS {}({line}{}{line})",
                    column_list(&table.columns),
                    if table.is_materialized { "MATERIALIZED " } else { "" },
                    self.query(query)?
                ))
            })
        })?;
        Ok(format!(
            " WITH {}{tables}{}",
            if with.recursive { "RECURSIVE " } else { "" },
            self.line(0)
        ))
    }

    fn combination(&self, both: &ast::Combination, outputs: Outputs) -> Result<String> {
        let side = |place: usize| {
            let query = &both.sides[place];
            let text = self.query_with(query, Outputs { literals: Type::Unknown, ..outputs })?;
            let has_clauses = query.with.is_some()
                || !query.order_by.is_empty()
                || query.limit.as_ref().or(query.offset.as_ref()).is_some();
            let is_grouped = matches!(&query.body, QueryBody::Combination(inner)
                if place == 1 || (inner.operator, inner.all) != (both.operator, both.all));
            Ok(if has_clauses || is_grouped { format!("({text})") } else { text })
        };
        let sides: [Result<String>; 2] = [side(0), side(1)];
        let [left, right] = sides;
        let (line, all) = (self.line(0), if both.all { " ALL" } else { "" });
        Ok(format!("{}{line}{}{all}{line}{}", left?, both.operator.name(), right?))
    }

    fn select(&self, select: &ast::Select, outputs: Outputs) -> Result<String> {
        let clause =
            |more: isize, word: &str| format!("{} {word} ", self.line(more - LEVEL as isize));
        let mut text = " SELECT".to_owned();
        if !select.distinct_on.is_empty() {
            let keys = self.qualifying(|| self.items(&select.distinct_on, Type::Unknown))?;
            text += &format!(" DISTINCT ON ({keys})");
        } else if select.distinct {
            text += " DISTINCT";
        }
        for (place, target) in self.targets(&select.targets, outputs)?.into_iter().enumerate() {
            text += &match (place, target.starts_with('\n')) {
                (0, true) => target,
                (0, false) => format!(" {target}"),
                (_, true) => format!(",{target}"),
                (_, false) => format!(",{}{target}", self.line(-4)),
            };
        }
        if !select.from.is_empty() {
            let separator = format!(",{}", self.line(-4));
            text += &(clause(2, "FROM") + &joined(&select.from, &separator, |it| self.source(it))?);
        }
        if let Some(filter) = &select.filter {
            text += &(clause(1, "WHERE") + &self.item(filter, Type::Bool)?);
        }
        if !select.group_by.is_empty() {
            text += &(clause(1, "GROUP BY") + &self.items(&select.group_by, Type::Unknown)?);
        }
        if let Some(having) = &select.having {
            text += &(clause(0, "HAVING") + &self.item(having, Type::Bool)?);
        }
        if !select.windows.is_empty() {
            let window = |(name, window): &(Name, _)| {
                Ok(format!("{} AS {}", quote_identifier(&name.text), self.window(window)?))
            };
            text += &(clause(1, "WINDOW") + &joined(&select.windows, ", ", window)?);
        }
        Ok(text)
    }

    /// Prints each output column. `*` is expanded, so that a column that is added later is left out.
    fn targets(&self, targets: &[Target], outputs: Outputs) -> Result<Vec<String>> {
        let mut printed = Vec::new();
        for target in targets {
            for (name, column) in self.notes.outputs.get(target).into_iter().flatten() {
                let (text, column) = match (target, column) {
                    (Target::Expr { expr, .. }, _) => {
                        (self.whole(expr, outputs.literals)?, self.notes.columns.get(expr))
                    }
                    (Target::Fields(record), _) => {
                        (format!("({}).{}", self.value(record)?, quote_identifier(name)), None)
                    }
                    (Target::All { .. }, column) => (
                        column.as_ref().map(|it| self.column(it)).unwrap_or_default(),
                        column.as_ref(),
                    ),
                };
                let name = outputs.names.get(printed.len()).unwrap_or(name);
                let is_nameless =
                    name == "?column?" && outputs.names.is_empty() && !self.spelling.is_stored;
                printed.push(
                    match is_nameless || column.is_some_and(|it| self.column_name(it) == *name) {
                        true => text,
                        false => format!("{text} AS {}", quote_identifier(name)),
                    },
                );
            }
        }
        Ok(printed)
    }

    fn source(&self, item: &FromItem) -> Result<String> {
        let mut alias = item.alias.as_deref();
        let numbered = |ordinality: bool| if ordinality { " WITH ORDINALITY" } else { "" };
        let text = match &item.source {
            Source::Relation(name) => match self.notes.relations.get(name) {
                Some(id) => {
                    // The query's columns go on being qualified by the name that the relation had.
                    let [_, now] = self.names_of(*id)?;
                    alias = alias.or((now != name.name).then_some(&name.name));
                    self.relation_name(*id)?
                }
                None => {
                    let schema = name.schema.iter().map(|it| format!("{}.", quote_identifier(it)));
                    schema.collect::<String>() + &quote_identifier(&name.name)
                }
            },
            Source::Function { call, ordinality } => self.call(call)?.0 + numbered(*ordinality),
            Source::Unnest { calls, ordinality } => {
                let arrays = calls.iter().flat_map(|call| &call.arguments);
                let arrays = joined(arrays, ", ", |(_, array)| self.value(array))?;
                format!("unnest({arrays}){}", numbered(*ordinality))
            }
            Source::Query { query, lateral } => {
                format!("{}({})", if *lateral { "LATERAL " } else { "" }, self.query(query)?)
            }
            Source::Join(join) if self.is_pretty() && alias.is_none() => self.join(join)?,
            Source::Join(join) => format!("({})", self.join(join)?),
        };
        let columns = column_list(&item.column_aliases);
        Ok(alias
            .map_or_else(|| text.clone(), |it| format!("{text} {}{columns}", quote_identifier(it))))
    }

    fn join(&self, join: &ast::Join) -> Result<String> {
        let merged = match &join.on {
            JoinOn::Using(all) => Some(all.iter().map(|name| name.text.clone()).collect()),
            on => self.notes.merged.get(on).cloned(),
        };
        let condition = match (&join.on, merged.filter(|all: &Vec<String>| !all.is_empty())) {
            (_, Some(all)) => {
                format!(
                    " USING ({})",
                    joined(all, ", ", |it| Ok(quote_identifier(&it).into_owned()))?
                )
            }
            (JoinOn::Condition(on), _) if self.is_pretty() => {
                format!(" ON {}", self.item(on, Type::Bool)?)
            }
            (JoinOn::Condition(on), _) => format!(" ON ({})", self.item(on, Type::Bool)?),
            _ if join.kind == JoinKind::Inner => String::new(),
            _ => " ON true".to_owned(),
        };
        let kind = match join.kind {
            JoinKind::Inner if condition.is_empty() => "CROSS JOIN",
            JoinKind::Inner => "JOIN",
            JoinKind::Left => "LEFT JOIN",
            JoinKind::Right => "RIGHT JOIN",
            JoinKind::Full => "FULL JOIN",
        };
        let mut right = self.source(&join.right)?;
        if self.is_pretty()
            && join.right.alias.is_none()
            && matches!(join.right.source, Source::Join(_))
        {
            right = format!("({right})");
        }
        Ok(format!("{}{} {kind} {right}{condition}", self.source(&join.left)?, self.line(-4)))
    }
}
