//! The tables, columns and row filters of publications, in the form in which consumers query them.

use std::sync::Arc;

use wakeline_catalog::{Filter, Object, Publication, Table};
use wakeline_types::{Error, Oid, Result};
use wakeline_value::Value;

use super::Dictionary;
use super::deparse::Printer;

/// One table of one publication.
pub struct Published {
    pub table: Arc<Table>,
    /// The positions of the published columns, in ascending order.
    pub columns: Vec<usize>,
    pub filter: Option<String>,
}

/// An `int2vector` of `attnum`s.
pub fn column_numbers(positions: &[usize]) -> Value {
    Value::vector(positions.iter().map(|position| *position as i64 + 1))
}

impl Dictionary<'_> {
    pub fn table(&self, id: Oid) -> Option<Arc<Table>> {
        self.object(id).and_then(Object::into_table)
    }

    pub fn publications(&self) -> Vec<Arc<Publication>> {
        self.objects().filter_map(Object::into_publication).collect()
    }

    pub fn publication_named(&self, name: &str) -> Option<Arc<Publication>> {
        let database = self.transaction.database();
        self.transaction.catalog(|catalog| catalog.publication_named(database, name))
    }

    pub fn published(&self, publication: &Publication) -> Result<Vec<Published>> {
        let candidates = match &publication.tables {
            Some(members) if publication.schemas.is_empty() => {
                members.iter().filter_map(|member| self.table(member.table)).collect()
            }
            _ => self.transaction.catalog(|all| all.tables(self.transaction.database())),
        };
        let mut all = Vec::new();
        for table in candidates {
            let coverage = self.transaction.catalog(|all| publication.coverage(all, &table));
            let Some(coverage) = coverage else { continue };
            let columns = coverage.positions(&table);
            let filter = self.optional_row_filter(&table, coverage.filter)?;
            all.push(Published { table, columns, filter });
        }
        Ok(all)
    }

    /// Prints a row filter with the current names of its columns. Consumers send this text back, so
    /// dates are printed in ISO form, which every session parses alike.
    pub fn row_filter(&self, table: &Table, filter: &Filter) -> Result<String> {
        let style = self.context.style.with_iso_dates();
        let printer = Printer { columns: &table.columns, style: &style, subject: None };
        let printed = printer.print(&filter.condition.load()?);
        printed.ok_or_else(|| Error::unsupported("printing this row filter"))
    }

    pub fn optional_row_filter(
        &self,
        table: &Table,
        filter: Option<&Filter>,
    ) -> Result<Option<String>> {
        filter.map(|filter| self.row_filter(table, filter)).transpose()
    }
}
