//! Defaults, indexes and constraints, printed as SQL.

use wakeline_catalog::{Check, Column, ColumnDefault, Handle, Index, IndexColumn, Table};
use wakeline_expr::Coercion;
use wakeline_types::{Oid, Result};
use wakeline_value::{Type, quote_identifier};

use super::deparse::{Layout, Printer, quoted};
use super::{Dictionary, Relation, indexes, is_primary};
use crate::bind;

impl Dictionary<'_> {
    pub(super) fn printer<'a>(&'a self, columns: &'a [Column], layout: Layout) -> Printer<'a> {
        Printer { columns, style: &self.context.style, layout, subject: None }
    }

    /// The column's default as SQL. As in PostgreSQL, an identity column shows no default, although
    /// it uses a sequence.
    pub fn column_default(&self, column: &Column) -> Result<Option<String>> {
        Ok(match column.default.as_ref().filter(|_| column.identity.is_none()) {
            None => None,
            Some(ColumnDefault::Sequence(id)) => {
                let name = self.named(Type::Regclass, *id).to_text(&self.context.style);
                Some(format!("nextval({}::regclass)", quoted(&name)))
            }
            Some(ColumnDefault::Expression(text)) => {
                let style = &self.context.style;
                let mut bound = bind::stored_expression(None, text, style)?;
                if bound.ty == Type::Unknown {
                    bound = bound.cast(column.ty, Coercion::Assignment, style)?;
                }
                Some(self.printer(&[], Layout::Plain).print(&bound).unwrap_or_else(|| text.clone()))
            }
        })
    }

    pub fn check_condition(&self, table: &Table, check: &Check, layout: Layout) -> Result<String> {
        let bound = bind::check_condition(table, check)?;
        let printed = self.printer(&table.columns, layout).print(&bound);
        Ok(printed.unwrap_or_else(|| check.text.clone()))
    }

    /// Reprints an expression from a system view in the pretty layout. If `text` cannot be bound or
    /// printed, for example because it names a column that was renamed, it is returned unchanged.
    pub fn prettified(&self, text: &str, relation: Oid) -> String {
        let relation = self.relation(relation);
        let table = relation.as_ref().and_then(Relation::as_table);
        let bound = bind::stored_expression(table, text, &self.context.style).ok();
        let columns = table.map_or(&[][..], |table| &table.columns);
        let printed = bound.and_then(|bound| self.printer(columns, Layout::Pretty).print(&bound));
        printed.unwrap_or_else(|| text.to_owned())
    }

    pub fn index_definition(&self, table: &Table, index: &Index, layout: Layout) -> String {
        let on = Relation::Table(table.clone().into());
        let on =
            if layout == Layout::Pretty { self.display_name(&on) } else { on.qualified_name() };
        let unique = if index.unique { "UNIQUE " } else { "" };
        let name = quote_identifier(&index.name);
        let columns = column_list(table, index);
        format!("CREATE {unique}INDEX {name} ON {on} USING btree ({columns})")
    }

    pub fn constraint_definition(&self, id: Oid, layout: Layout) -> Result<Option<String>> {
        let table = self.find(Handle::Part(id)).and_then(|object| object.into_table());
        let Some(table) = table else { return Ok(None) };
        if let Some(check) = table.checks.iter().find(|check| check.id == id) {
            return Ok(Some(format!("CHECK ({})", self.check_condition(&table, check, layout)?)));
        }
        Ok(indexes(&table).find(|index| index.id == id && index.constraint).map(|index| {
            let kind = if is_primary(&table, &index) { "PRIMARY KEY" } else { "UNIQUE" };
            format!("{kind} ({})", column_list(&table, &index))
        }))
    }
}

fn column_list(table: &Table, index: &Index) -> String {
    let column = |column: &IndexColumn| {
        let name = quote_identifier(&table.columns[column.position].name);
        format!("{name}{}", if column.descending { " DESC" } else { "" })
    };
    index.columns.iter().map(column).collect::<Vec<_>>().join(", ")
}
