//! The columns that an expression can name.

use wakeline_catalog::Table;
use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use crate::ast::Name;

#[derive(Default)]
pub struct Scope {
    /// What may qualify a column's name.
    pub table: Option<String>,
    pub columns: Vec<ScopeColumn>,
}

pub struct ScopeColumn {
    pub name: String,
    /// In the input row. A table's dropped columns leave gaps.
    pub place: usize,
    pub ty: Type,
}

impl Scope {
    pub fn new<S: Into<String>>(
        table: Option<&str>,
        columns: impl IntoIterator<Item = (S, Type)>,
    ) -> Scope {
        let column =
            |(place, (name, ty)): (_, (S, _))| ScopeColumn { name: name.into(), place, ty };
        let columns = columns.into_iter().enumerate().map(column).collect();
        Scope { table: table.map(str::to_owned), columns }
    }

    pub fn of_table(table: &Table) -> Scope {
        let all = table.columns.iter().map(|column| (&column.name, column.ty));
        let mut scope = Scope::new(Some(&table.name), all);
        scope.columns.retain(|column| !table.columns[column.place].dropped);
        scope
    }

    pub fn renamed(mut self, alias: Option<&String>, column_aliases: &[Name]) -> Result<Scope> {
        self.table = alias.cloned().or(self.table);
        if column_aliases.len() > self.columns.len() {
            let message = format!(
                "table \"{}\" has {} columns available but {} columns specified",
                self.table.unwrap_or_default(),
                self.columns.len(),
                column_aliases.len(),
            );
            return Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message));
        }
        for (column, alias) in self.columns.iter_mut().zip(column_aliases) {
            column.name.clone_from(&alias.text);
        }
        Ok(self)
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.name == name)
    }

    pub fn check_qualifier(&self, table: Option<&str>) -> Result<()> {
        match table {
            Some(table) if self.table.as_deref() != Some(table) => Err(Error::new(
                SqlState::UNDEFINED_TABLE,
                format!("missing FROM-clause entry for table \"{table}\""),
            )),
            _ => Ok(()),
        }
    }

    pub fn column(&self, table: Option<&str>, name: &str) -> Result<Expr> {
        self.check_qualifier(table)?;
        let undefined = |message| Err(Error::new(SqlState::UNDEFINED_COLUMN, message));
        let mut matches = self.columns.iter().filter(|column| column.name == name);
        match (matches.next(), matches.next(), table) {
            (Some(column), None, _) => Ok(Expr::column(column.place, column.ty)),
            (Some(_), Some(_), _) => Err(Error::new(
                SqlState::AMBIGUOUS_COLUMN,
                format!("column reference \"{name}\" is ambiguous"),
            )),
            (None, _, Some(table)) => undefined(format!("column {table}.{name} does not exist")),
            _ if self.table.as_deref() == Some(name) => {
                Err(Error::unsupported("a whole row as a value"))
            }
            _ => undefined(format!("column \"{name}\" does not exist")),
        }
    }

    /// How messages name the column at `place`.
    pub fn describe(&self, place: usize) -> String {
        let column = self.columns.iter().find(|column| column.place == place);
        let names = [self.table.as_deref(), column.map(|column| column.name.as_str())];
        names.into_iter().flatten().collect::<Vec<_>>().join(".")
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
