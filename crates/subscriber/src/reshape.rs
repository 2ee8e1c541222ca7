//! Repeats a Wakeline publisher's change to a table, given the definitions before and after it.
//!
//! Only the differences are applied, so local additions stay. A step that is already done is
//! skipped, since the table may have been created from a later definition.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Check, ColumnDefault, Formula, Generated, Index, IndexKey, Object, Table};
use wakeline_decode::definitions::{
    CheckDefinition, ColumnDefinition, IndexDefinition, IndexKind, TableDefinition,
};
use wakeline_engine::{LockMode, Transaction};
use wakeline_pgclient::malformed;
use wakeline_sql::Statements;
use wakeline_types::{Error, Oid, Result, SqlState};

use crate::catalog::table_named;
use crate::client::{quote_literal, quote_name};
use crate::create_tables::{create_schema, qualified};
use crate::sequences;
use crate::types::type_name;

pub(crate) struct Reshaper<'a> {
    pub sql: &'a mut dyn Statements,
    pub transaction: &'a Rc<Transaction>,
}

impl Reshaper<'_> {
    /// Creates the table, or adds what an existing one lacks. Returns its id.
    pub fn create(&mut self, new: &TableDefinition) -> Result<Oid> {
        let schema = &new.schema;
        let name = &new.name;
        let database = self.transaction.database();
        create_schema(self.sql, self.transaction, schema)?;
        self.provide_for(new)?;
        let find = |transaction: &Transaction| {
            transaction.catalog(|all| table_named(all, database, schema, name))
        };
        if find(self.transaction).is_none() {
            let mut parts: Vec<_> = new.columns.iter().map(declaration).collect();
            for key in new.indexes.iter().filter(|index| index.kind == IndexKind::PrimaryKey) {
                parts.push(format!(
                    "CONSTRAINT {} PRIMARY KEY ({})",
                    quote_name(&key.name),
                    columns(new, key)?
                ));
            }
            self.run(format!("CREATE TABLE {} ({})", qualified(schema, name), parts.join(", ")))?;
        }
        let id = find(self.transaction).ok_or_else(gone)?.id;

        let blank = TableDefinition {
            columns: Vec::new(),
            indexes: Vec::new(),
            checks: Vec::new(),
            replica_identity: "d".into(),
            foreign_keys: Vec::new(),
            ..new.clone()
        };
        self.alter(id, &blank, new).map(|()| id)
    }

    pub fn alter(&mut self, id: Oid, old: &TableDefinition, new: &TableDefinition) -> Result<()> {
        let table = self.table(id)?;
        self.provide_for(new)?;
        self.move_to("TABLE", [&table.schema, &table.name], [&new.schema, &new.name])?;
        for index in
            old.indexes.iter().filter(|index| !new.indexes.iter().any(|it| is_same(it, index)))
        {
            self.drop_index(id, index)?;
        }
        for check in old.checks.iter().filter(|check| !new.checks.contains(check)) {
            self.alter_table(id, format!("DROP CONSTRAINT IF EXISTS {}", quote_name(&check.name)))?;
        }
        for column in old.columns.iter().rev().filter(|column| new.column(column.number).is_none())
        {
            self.drop_column(id, &column.name)?;
        }
        for column in new.columns.iter().filter(|column| old.column(column.number) != Some(column))
        {
            self.alter_column(id, old.column(column.number), column)?;
        }
        self.copy_expressions(id, old, new)?;
        for index in
            new.indexes.iter().filter(|index| !old.indexes.iter().any(|it| is_same(it, index)))
        {
            self.add_index(id, new, index)?;
        }
        self.follow_foreign_keys(id, &old.foreign_keys, new)?;
        match identity(new) {
            wanted if wanted == identity(old) => Ok(()),
            wanted => self.alter_table(id, format!("REPLICA IDENTITY {wanted}")),
        }
    }

    fn provide_for(&mut self, table: &TableDefinition) -> Result<()> {
        table.extensions.iter().try_for_each(|extension| self.provide_extension(extension))?;
        table.types.iter().try_for_each(|ty| self.provide_type(ty))
    }

    /// Gives an object, whose kind `keyword` names, another schema or another name.
    pub fn move_to(
        &mut self,
        keyword: &str,
        [schema, name]: [&str; 2],
        [to_schema, to]: [&str; 2],
    ) -> Result<()> {
        if schema != to_schema {
            create_schema(self.sql, self.transaction, to_schema)?;
            self.run(format!(
                "ALTER {keyword} {} SET SCHEMA {}",
                qualified(schema, name),
                quote_name(to_schema)
            ))?;
        }
        if name != to {
            self.run(format!(
                "ALTER {keyword} {} RENAME TO {}",
                qualified(to_schema, name),
                quote_name(to)
            ))?;
        }
        Ok(())
    }

    fn drop_column(&mut self, id: Oid, name: &str) -> Result<()> {
        let Some(place) = self.table(id)?.column_named(name).map(|(place, _)| place) else {
            return Ok(());
        };
        self.release_parent(id, |key| key.parent_columns.contains(&place))?;
        self.alter_table(id, format!("DROP COLUMN {}", quote_name(name)))
    }

    pub fn drop(&mut self, id: Oid) -> Result<()> {
        self.release_parent(id, |_| true)?;
        let table = self.table(id)?;
        self.run(format!("DROP TABLE {}", qualified(&table.schema, &table.name)))
    }

    fn alter_column(
        &mut self,
        id: Oid,
        old: Option<&ColumnDefinition>,
        new: &ColumnDefinition,
    ) -> Result<()> {
        let table = self.table(id)?;
        let name = quote_name(&new.name);
        let earlier = old
            .map(|old| &old.name)
            .filter(|it| **it != new.name && table.column_named(it).is_some());
        match (table.column_named(&new.name), earlier) {
            (None, Some(earlier)) => {
                self.alter_table(id, format!("RENAME {} TO {name}", quote_name(earlier)))?
            }
            (None, None) => {
                let first = new.first_value.as_deref().map_or("NULL".to_owned(), quote_literal);
                self.alter_table(id, format!("ADD COLUMN {} DEFAULT {first}", declaration(new)))?;
                self.alter_table(id, format!("ALTER {name} DROP DEFAULT"))?;
            }
            (Some(_), _) => {}
        }
        let Some(old) = old else { return Ok(()) };
        if (old.ty, old.typmod, old.domain) != (new.ty, new.typmod, new.domain) {
            // The publisher's own conversion needed no `USING`, or the table has been emptied.
            let ty = type_name(new.ty, new.typmod, new.domain);
            let by_text = self.is_empty(id)?;
            let using = if by_text { format!(" USING NULL::{ty}") } else { String::new() };
            self.alter_table(id, format!("ALTER {name} TYPE {ty}{using}"))?;
        }
        if old.not_null != new.not_null {
            let verb = if new.not_null { "SET" } else { "DROP" };
            self.alter_table(id, format!("ALTER {name} {verb} NOT NULL"))?;
        }
        Ok(())
    }

    fn add_index(&mut self, id: Oid, of: &TableDefinition, index: &IndexDefinition) -> Result<()> {
        let table = self.table(id)?;
        let name = quote_name(&index.name);
        let columns = columns(of, index)?;
        let on = qualified(&table.schema, &table.name);
        match index.kind {
            _ if table.index_names().any(|each| each == index.name) => Ok(()),
            _ if let Some(full) = &index.full => self.copy_index(&table, of, full),
            IndexKind::PrimaryKey if table.primary_key.is_some() => Ok(()),
            IndexKind::PrimaryKey => {
                self.alter_table(id, format!("ADD CONSTRAINT {name} PRIMARY KEY ({columns})"))
            }
            IndexKind::UniqueConstraint => {
                self.alter_table(id, format!("ADD CONSTRAINT {name} UNIQUE ({columns})"))
            }
            IndexKind::Unique => {
                self.run(format!("CREATE UNIQUE INDEX {name} ON {on} ({columns})"))
            }
            IndexKind::Plain => self.run(format!("CREATE INDEX {name} ON {on} ({columns})")),
        }
    }

    fn copy_index(
        &mut self,
        table: &Arc<Table>,
        of: &TableDefinition,
        remote: &Index,
    ) -> Result<()> {
        let place = |number| local_place(table, of, number);
        let mut index = Index {
            id: self.transaction.new_id()?,
            space: self.transaction.new_id()?,
            ..remote.clone()
        };
        let keys = index.columns.iter_mut().filter_map(|column| match &mut column.key {
            IndexKey::Position(number) => Some(number),
            IndexKey::Expression(_) => None,
        });
        keys.chain(&mut index.tuning.included)
            .try_for_each(|at| place(*at).map(|local| *at = local))?;
        for computed in index.computed_mut() {
            computed.formula = local_formula(table, of, &computed.formula)?;
        }
        let mut new = Table::clone(table);
        new.indexes.push(index);
        self.sql.adopt(self.transaction, table, new)
    }

    fn drop_index(&mut self, id: Oid, index: &IndexDefinition) -> Result<()> {
        let table = self.table(id)?;
        let local =
            table.all_indexes().find(|local| local.name == index.name).map(|local| local.id);
        self.release_parent(id, |key| Some(key.parent_index) == local)?;
        match index.kind {
            _ if table.index_names().all(|each| each != index.name) => Ok(()),
            IndexKind::Unique | IndexKind::Plain => {
                self.run(format!("DROP INDEX {}", qualified(&table.schema, &index.name)))
            }
            _ => self.alter_table(id, format!("DROP CONSTRAINT {}", quote_name(&index.name))),
        }
    }

    /// Writes defaults, generated columns and checks straight into the catalog, so that their text is never part of a
    /// statement. Existing rows are not validated, because the publisher has done that.
    fn copy_expressions(
        &mut self,
        id: Oid,
        old: &TableDefinition,
        new: &TableDefinition,
    ) -> Result<()> {
        let before = self.table(id)?;
        let mut table = Table::clone(&before);
        for column in &new.columns {
            let source = |it: &ColumnDefinition| {
                (
                    it.default.clone(),
                    it.sequence.clone(),
                    it.identity,
                    it.borrows_sequence,
                    it.generated.clone(),
                )
            };
            if old.column(column.number).map(source).unwrap_or_default() == source(column) {
                continue;
            }
            let local = &mut table.columns[local_place(&before, new, column.number)?];
            local.default = column.default.clone().map(ColumnDefault::Expression);
            (local.identity, local.default_uses, local.generated) = (None, Vec::new(), None);
            if let Some(Generated { formula, is_virtual }) = &column.generated {
                local.generated = Some(Generated {
                    formula: local_formula(&before, new, formula)?,
                    is_virtual: *is_virtual,
                });
                local.not_null = column.not_null;
            }
            if let Some(like) = &column.sequence
                && let Some(sequence) = sequences::find_or_create(self.sql, self.transaction, like)?
            {
                local.default = Some(ColumnDefault::Sequence(sequence.id));
                local.owned_sequence = (!column.borrows_sequence).then_some(sequence.id);
                local.identity = column.identity;
            }
        }
        for check in new.checks.iter().filter(|check| !old.checks.contains(check)).cloned() {
            let Err(at) = table.checks.binary_search_by(|each| each.name.cmp(&check.name)) else {
                continue;
            };
            let CheckDefinition { name, text, columns, table: of, time_zone, not_valid } = check;
            let remote = Formula { text, columns, table: of, time_zone, uses: Vec::new() };
            let (id, condition) =
                (self.transaction.new_id()?, local_formula(&before, new, &remote)?);
            table.checks.insert(at, Check { id, name, condition, not_valid });
        }
        if table == *before { Ok(()) } else { self.sql.adopt(self.transaction, &before, table) }
    }

    pub fn table(&self, id: Oid) -> Result<Arc<Table>> {
        let found = self.transaction.lock_object(id, LockMode::AccessExclusive)?;
        found.and_then(Object::into_table).ok_or_else(gone)
    }

    fn is_empty(&self, id: Oid) -> Result<bool> {
        Ok(self.transaction.scan_latest(&self.table(id)?).next_row(&mut Vec::new())?.is_none())
    }

    fn alter_table(&mut self, id: Oid, action: String) -> Result<()> {
        let table = self.table(id)?;
        self.run(format!("ALTER TABLE {} {action}", qualified(&table.schema, &table.name)))
    }

    pub fn run(&mut self, statement: String) -> Result<()> {
        self.sql.execute(self.transaction, &statement)
    }
}

/// A generated column becomes `NOT NULL` only with its expression, which gives it its values.
fn declaration(column: &ColumnDefinition) -> String {
    let not_null = if column.not_null && column.generated.is_none() { " NOT NULL" } else { "" };
    format!(
        "{} {}{not_null}",
        quote_name(&column.name),
        type_name(column.ty, column.typmod, column.domain)
    )
}

/// The position in `table` of the publisher's column `number`.
fn local_place(table: &Table, of: &TableDefinition, number: usize) -> Result<usize> {
    let found = of.column(number).and_then(|column| table.column_named(&column.name));
    found.map(|(position, _)| position).ok_or_else(unknown_column)
}

fn local_formula(table: &Table, of: &TableDefinition, remote: &Formula) -> Result<Formula> {
    let columns = remote
        .columns
        .iter()
        .map(|(number, name)| Ok((local_place(table, of, *number)?, name.clone())));
    Ok(Formula { columns: columns.collect::<Result<_>>()?, uses: Vec::new(), ..remote.clone() })
}

fn columns(table: &TableDefinition, index: &IndexDefinition) -> Result<String> {
    let column = |(number, descending): &(usize, bool)| {
        let name = quote_name(&table.column(*number).ok_or_else(unknown_column)?.name);
        Ok(name + if *descending { " DESC" } else { "" })
    };
    Ok(index.columns.iter().map(column).collect::<Result<Vec<_>>>()?.join(", "))
}

fn is_same(one: &IndexDefinition, other: &IndexDefinition) -> bool {
    (&one.name, one.kind, &one.columns, &one.full)
        == (&other.name, other.kind, &other.columns, &other.full)
}

/// The argument of `REPLICA IDENTITY` for this table.
fn identity(table: &TableDefinition) -> String {
    match (table.indexes.iter().find(|index| index.is_replica_identity), &*table.replica_identity) {
        (Some(index), _) => format!("USING INDEX {}", quote_name(&index.name)),
        (_, "f") => "FULL".into(),
        (_, "d") => "DEFAULT".into(),
        _ => "NOTHING".into(),
    }
}

fn gone() -> Error {
    Error::new(SqlState::UNDEFINED_TABLE, "the table has been dropped")
}

fn unknown_column() -> Error {
    malformed("a definition that names a column which it lacks")
}
