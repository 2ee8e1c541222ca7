//! The columns that an expression can name.

use std::ops::Range;

use wakeline_catalog::Table;
use wakeline_expr::{Expr, ExprKind};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use crate::ast::Name;
use crate::output::ColumnSource;
use crate::plan::move_columns;

#[derive(Clone, Default)]
pub struct Scope {
    /// The columns that can be named without a qualifier, in the order in which `*` expands.
    pub columns: Vec<ScopeColumn>,
    /// The table names and aliases that can qualify a column, each with its columns.
    tables: Vec<(String, Vec<ScopeColumn>)>,
    /// The width of the input row, including the positions of dropped columns.
    pub width: usize,
    /// The type and the source of each position in the input row.
    sources: Vec<(Type, ColumnSource)>,
    /// For each table with a primary key: the positions of the key, and of all the table's columns.
    keys: Vec<(Vec<usize>, Range<usize>)>,
    /// The positions of named function results. The function's alias also refers to such a result.
    pub results: Vec<usize>,
}

#[derive(Clone)]
pub struct ScopeColumn {
    pub name: String,
    /// A column of the input row, or an expression over the two columns that a join has merged.
    pub value: Expr,
}

impl Scope {
    pub fn new<S: Into<String>>(
        table: Option<&str>,
        columns: impl IntoIterator<Item = (S, Type)>,
    ) -> Scope {
        let column = |(place, (name, ty)): (_, (S, _))| ScopeColumn {
            name: name.into(),
            value: Expr::column(place, ty),
        };
        let columns: Vec<_> = columns.into_iter().enumerate().map(column).collect();
        let sources =
            columns.iter().map(|column| (column.value.ty, ColumnSource::default())).collect();
        Scope { width: columns.len(), columns, sources, ..Scope::default() }.called(table)
    }

    pub fn with_sources(mut self, source: impl Fn(usize) -> ColumnSource) -> Scope {
        self.sources.iter_mut().enumerate().for_each(|(place, entry)| entry.1 = source(place));
        self
    }

    /// The source of `expr`. Only a plain column reference has one. The type is compared too,
    /// because some casts change the type of a reference without adding a node.
    pub fn source_of(&self, expr: &Expr) -> ColumnSource {
        let ExprKind::Column(place) = expr.kind else { return ColumnSource::default() };
        let found = self.sources.get(place).filter(|(ty, _)| *ty == expr.ty);
        found.map(|(_, source)| *source).unwrap_or_default()
    }

    pub fn of_table(table: &Table) -> Scope {
        let mut scope = Scope::new(None, table.columns.iter().map(|each| (&each.name, each.ty)));
        let mut stored = table.columns.iter();
        scope.columns.retain(|_| stored.next().is_some_and(|column| !column.dropped));
        scope
            .keys
            .extend(table.primary_key.iter().map(|key| (key.columns.clone(), 0..scope.width)));
        scope.with_sources(|place| ColumnSource::of(table, place)).called(Some(&table.name))
    }

    /// Makes `table` the only qualifier.
    fn called(mut self, table: Option<&str>) -> Scope {
        self.tables = table.iter().map(|name| (name.to_string(), self.columns.clone())).collect();
        self
    }

    pub fn renamed(mut self, alias: Option<&String>, column_aliases: &[Name]) -> Result<Scope> {
        let Some(alias) = alias else { return Ok(self) };
        if column_aliases.len() > self.columns.len() {
            let message = format!(
                "table \"{alias}\" has {} columns available but {} columns specified",
                self.columns.len(),
                column_aliases.len(),
            );
            return Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message));
        }
        for (column, alias) in self.columns.iter_mut().zip(column_aliases) {
            column.name.clone_from(&alias.text);
        }
        Ok(self.called(Some(alias)))
    }

    /// The scope of a row that has this one's columns and then those of `right`.
    pub fn beside(mut self, mut right: Scope) -> Result<Scope> {
        if let Some((name, _)) = right.tables.iter().find(|(name, _)| self.table(name).is_some()) {
            let message = format!("table name \"{name}\" specified more than once");
            return Err(Error::new(SqlState::DUPLICATE_ALIAS, message));
        }
        let offset = self.width;
        let qualified = right.tables.iter_mut().flat_map(|(_, columns)| columns);
        for column in qualified.chain(&mut right.columns) {
            move_columns(&mut column.value, &|place| offset + place);
        }
        self.keys.extend(right.keys.into_iter().map(|(key, all)| {
            (key.iter().map(|place| offset + place).collect(), offset + all.start..offset + all.end)
        }));
        self.results.extend(right.results.iter().map(|place| offset + place));
        self.columns.append(&mut right.columns);
        self.tables.append(&mut right.tables);
        self.sources.append(&mut right.sources);
        self.width += right.width;
        Ok(self)
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.columns.is_empty()
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.name == name)
    }

    pub fn table(&self, name: &str) -> Option<&[ScopeColumn]> {
        self.tables.iter().find(|table| table.0 == name).map(|table| &table.1[..])
    }

    /// The result of the function whose alias is `name`, unless a column has that name.
    fn result(&self, name: &str) -> Option<&Expr> {
        let value = &self.table(name).filter(|_| !self.has_column(name))?.first()?.value;
        self.results.iter().any(|place| value.kind == ExprKind::Column(*place)).then_some(value)
    }

    /// Whether a column reference resolves in this scope, rather than in an enclosing one.
    pub fn claims(&self, table: Option<&str>, name: &str) -> bool {
        table.map_or_else(
            || self.has_column(name) || self.result(name).is_some(),
            |table| self.table(table).is_some(),
        )
    }

    /// What `*` or `table.*` stands for.
    pub fn all(&self, table: Option<&str>) -> Result<&[ScopeColumn]> {
        let Some(table) = table else { return Ok(&self.columns) };
        self.table(table).ok_or_else(|| {
            let message = format!("missing FROM-clause entry for table \"{table}\"");
            Error::new(SqlState::UNDEFINED_TABLE, message)
        })
    }

    pub fn column(&self, table: Option<&str>, name: &str) -> Result<Expr> {
        if let (None, Some(result)) = (table, self.result(name)) {
            return Ok(result.clone());
        }
        let undefined = |message| Err(Error::new(SqlState::UNDEFINED_COLUMN, message));
        let mut matches = self.all(table)?.iter().filter(|column| column.name == name);
        match (matches.next(), matches.next(), table) {
            (Some(column), None, _) => Ok(column.value.clone()),
            (Some(_), Some(_), _) => Err(Error::new(
                SqlState::AMBIGUOUS_COLUMN,
                format!("column reference \"{name}\" is ambiguous"),
            )),
            (None, _, Some(table)) => undefined(format!("column {table}.{name} does not exist")),
            _ if self.table(name).is_some() => Err(Error::unsupported("a whole row as a value")),
            _ => undefined(format!("column \"{name}\" does not exist")),
        }
    }

    /// The primary key of the table that has the column at `place`.
    pub fn key_for(&self, place: usize) -> Option<&[usize]> {
        self.keys.iter().find(|(_, all)| all.contains(&place)).map(|(key, _)| &key[..])
    }

    /// The name of the column at `place`, for use in error messages.
    pub fn describe(&self, place: usize) -> String {
        let find = |columns: &[ScopeColumn]| {
            let column = columns.iter().find(|each| each.value.kind == ExprKind::Column(place));
            column.map(|column| column.name.clone())
        };
        let mut tables = self.tables.iter();
        let qualified = tables.find_map(|(table, all)| Some(format!("{table}.{}", find(all)?)));
        qualified.or_else(|| find(&self.columns)).unwrap_or_default()
    }
}

pub fn undefined_column(table: &Table, column: &Name) -> Error {
    let message =
        format!("column \"{}\" of relation \"{}\" does not exist", column.text, table.name);
    column.at.mark(Error::new(SqlState::UNDEFINED_COLUMN, message))
}

pub fn duplicate_column(column: &Name) -> Error {
    let message = format!("column \"{}\" specified more than once", column.text);
    column.at.mark(Error::new(SqlState::DUPLICATE_COLUMN, message))
}
