//! The columns that an expression can name.

use std::ops::Range;

use wakeline_catalog::{Address, Column, Part, Table};
use wakeline_expr::{Expr, ExprKind};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Type;

use super::notes::ColumnReference;
use crate::ast::Name;
use crate::output::ColumnSource;
use crate::plan::{LockedTable, move_columns};

#[derive(Clone, Default)]
pub struct Scope {
    /// The columns that can be named without a qualifier, in the order in which `*` expands.
    pub columns: Vec<ScopeColumn>,
    tables: Vec<ScopeTable>,
    /// The width of the input row, including the positions of dropped columns.
    pub width: usize,
    /// The type and the source of each position in the input row.
    sources: Vec<(Type, ColumnSource)>,
    keys: Vec<ScopeKey>,
    /// The tables whose rows the query locks.
    pub locked: Vec<LockedTable>,
    /// The positions of named function results. The function's alias also refers to such a result.
    pub results: Vec<usize>,
}

/// A table name or an alias, which can qualify a column.
#[derive(Clone, Default)]
struct ScopeTable {
    name: String,
    /// The schema of a relation that has no alias.
    schema: Option<String>,
    columns: Vec<ScopeColumn>,
    /// The id of the relation, which is the value of its hidden column `tableoid`.
    id: Option<Oid>,
    has_column_aliases: bool,
    /// A position that is null only where an outer join found no row.
    witness: Option<usize>,
    /// Whether an outer join may find no row of the table.
    is_optional: bool,
}

/// The primary key of a table.
#[derive(Clone)]
pub struct ScopeKey {
    pub address: Address,
    pub places: Vec<usize>,
    /// The positions of all the table's columns.
    row: Range<usize>,
}

const TABLE_ID: &str = "tableoid";

impl ScopeTable {
    /// `value`, or null where an outer join found no row of the table.
    fn if_present(&self, value: Expr) -> Result<Expr> {
        let witness = match (self.is_optional, self.witness) {
            (false, _) => return Ok(value),
            (true, Some(place)) => Expr::column(place, Type::Any),
            (true, None) => {
                return Err(Error::unsupported(format_args!(
                    "the whole row of \"{}\" on the optional side of an outer join",
                    self.name
                ))
                .hint("Give the table a column that is NOT NULL, or join a subquery of it."));
            }
        };
        let is_absent = Expr::boolean(ExprKind::IsNull(witness.into()));
        Ok(Expr {
            ty: value.ty,
            kind: ExprKind::Case(vec![is_absent, Expr::null(value.ty), value]),
        })
    }

    fn table_id(&self) -> Option<Result<Expr>> {
        Some(self.if_present(Expr::constant(i64::from(self.id?.0), Type::Oid)))
    }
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

    /// Whether the value of a column has the collation `C`. One that a join has merged has it if
    /// either side does.
    pub fn is_collated_c(&self, value: &Expr) -> bool {
        value.any(&mut |kind| {
            matches!(kind, ExprKind::Column(place) if self.sources[*place].1.is_collated_c)
        })
    }

    pub fn of_table(table: &Table) -> Scope {
        let mut scope = Scope::of_columns(table.id, [&table.schema, &table.name], &table.columns);
        scope.keys.extend(table.primary_key.iter().map(|key| ScopeKey {
            address: Address { object: table.id, part: Part::Index(key.id) },
            places: key.columns.clone(),
            row: 0..scope.width,
        }));
        scope
    }

    /// The scope of the relation `id`, which has this schema and name.
    pub fn of_columns(id: Oid, [schema, name]: [&str; 2], columns: &[Column]) -> Scope {
        let mut scope = Scope::new(None, columns.iter().map(|each| (&each.name, each.ty)));
        let mut stored = columns.iter();
        scope.columns.retain(|_| stored.next().is_some_and(|column| !column.dropped));
        let mut scope = scope.called(Some(name)).identified(id, schema);
        scope.tables[0].witness = columns.iter().position(|column| column.not_null);
        scope.with_sources(|place| ColumnSource::of(id, columns, place))
    }

    /// Says which relation the one table of this scope is.
    pub fn identified(mut self, id: Oid, schema: &str) -> Scope {
        for table in &mut self.tables {
            (table.id, table.schema) = (Some(id), Some(schema.to_owned()));
        }
        self
    }

    /// Makes `name` the only qualifier.
    fn called(mut self, name: Option<&str>) -> Scope {
        let only = self.tables.pop().filter(|_| self.tables.is_empty()).unwrap_or_default();
        let table = name.map(|name| ScopeTable {
            name: name.to_owned(),
            schema: None,
            columns: self.columns.clone(),
            ..only
        });
        self.tables = table.into_iter().collect();
        self
    }

    /// Adds a position that no name refers to, and whose value is never null. Returns it.
    pub fn add_hidden(&mut self, ty: Type) -> usize {
        self.sources.push((ty, ColumnSource::default()));
        if let [only] = &mut self.tables[..] {
            only.witness = Some(self.width);
        }
        self.width += 1;
        self.width - 1
    }

    /// Notes that an outer join may find no row for this scope.
    pub fn make_optional(&mut self) {
        self.tables.iter_mut().for_each(|table| table.is_optional = true);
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
        self = self.called(Some(alias));
        self.tables[0].has_column_aliases = !column_aliases.is_empty();
        Ok(self)
    }

    /// The scope of a row that has this one's columns and then those of `right`.
    pub fn beside(mut self, mut right: Scope) -> Result<Scope> {
        for ScopeTable { name, schema, .. } in &right.tables {
            let Some(namesake) = self.entry(name) else { continue };
            if schema
                .as_ref()
                .zip(namesake.schema.as_ref())
                .is_some_and(|(one, other)| one != other)
            {
                return Err(Error::unsupported("reading two tables of one name in one FROM")
                    .hint("Give one of them an alias."));
            }
            let message = format!("table name \"{name}\" specified more than once");
            return Err(Error::new(SqlState::DUPLICATE_ALIAS, message));
        }
        let offset = self.width;
        let qualified = right.tables.iter_mut().flat_map(|table| &mut table.columns);
        for column in qualified.chain(&mut right.columns) {
            move_columns(&mut column.value, &|place| offset + place);
        }
        let witnesses = right.tables.iter_mut().flat_map(|table| &mut table.witness);
        let keys = right
            .keys
            .iter_mut()
            .flat_map(|key| key.places.iter_mut().chain([&mut key.row.start, &mut key.row.end]));
        let locked = right.locked.iter_mut().map(|table| &mut table.first);
        witnesses.chain(keys).chain(locked).for_each(|place| *place += offset);
        self.keys.append(&mut right.keys);
        self.locked.append(&mut right.locked);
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
        self.entry(name).map(|table| &table.columns[..])
    }

    fn entry(&self, name: &str) -> Option<&ScopeTable> {
        self.tables.iter().find(|table| table.name == name)
    }

    /// Whether the qualifier `table` is the relation of that name in `schema`.
    pub fn is_in_schema(&self, table: &str, schema: &str) -> bool {
        self.entry(table).is_some_and(|table| table.schema.as_deref() == Some(schema))
    }

    /// A row of the table `name`, as one value.
    pub fn whole_row(&self, name: &str) -> Result<Expr> {
        let fields = self.all(Some(name))?.iter().map(|it| (it.name.clone(), it.value.clone()));
        let row = Expr::named_row(fields);
        self.entry(name).map_or(Ok(row.clone()), |table| table.if_present(row))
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
            _ if name == TABLE_ID
                && let Some(id) = self.table_id(table) =>
            {
                id
            }
            (None, _, Some(table)) => undefined(format!("column {table}.{name} does not exist")),
            _ => undefined(format!("column \"{name}\" does not exist")),
        }
    }

    fn table_id(&self, table: Option<&str>) -> Option<Result<Expr>> {
        match (table, &self.tables[..]) {
            (Some(name), _) => self.entry(name)?.table_id(),
            (None, [only]) => only.table_id(),
            (None, _) => None,
        }
    }

    /// The primary key of the table that has the column at `place`.
    pub fn key_for(&self, place: usize) -> Option<&ScopeKey> {
        self.keys.iter().find(|key| key.row.contains(&place))
    }

    /// How to name the column `name` of this scope, whose value is `value`.
    pub fn reference_to(&self, name: &str, value: &Expr) -> ColumnReference {
        let has_it = |table: &&ScopeTable| {
            table.columns.iter().any(|column| column.name == name && column.value == *value)
        };
        let table = self.tables.iter().find(has_it);
        let is_own_name = table.is_some_and(|it| it.id.is_some() && !it.has_column_aliases);
        ColumnReference {
            table: table.map(|table| table.name.clone()),
            name: name.to_owned(),
            origin: self.origin_of(value).filter(|_| is_own_name),
        }
    }

    /// The relation and the position of the column that `value` is, if it is one.
    pub fn origin_of(&self, value: &Expr) -> Option<(Oid, usize)> {
        self.source_of(value).column.map(|(id, number)| (id, usize::from(number) - 1))
    }

    /// The name of the column at `place`, for use in error messages.
    pub fn describe(&self, place: usize) -> String {
        let find = |columns: &[ScopeColumn]| {
            let column = columns.iter().find(|each| each.value.kind == ExprKind::Column(place));
            column.map(|column| column.name.clone())
        };
        let mut tables = self.tables.iter();
        let qualified = tables.find_map(|it| Some(format!("{}.{}", it.name, find(&it.columns)?)));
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
