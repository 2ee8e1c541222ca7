//! What a consumer of several publications is sent of one table.

use std::sync::Arc;

use wakeline_expr::{Detached, Expr, ExprKind};
use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Style, Value};

use crate::{Actions, Coverage, Publication, Table, View};

/// A change is sent if any of the publications takes it. This holds until the table, one of the
/// publications or a schema changes. Like any bound expression, it stays on its thread.
pub struct Selection {
    pub actions: Actions,
    /// The positions of the published columns, ascending. None of them is dropped.
    pub columns: Vec<usize>,
    /// Each is `None` if every row is sent. An update whose old row passes and whose new row does
    /// not is sent as a delete, and the opposite as an insert.
    pub insert_filter: Option<RowFilter>,
    pub update_filter: Option<RowFilter>,
    pub delete_filter: Option<RowFilter>,
}

impl Selection {
    /// `None` if none of `publications` covers `table`. All must have been read from `catalog`.
    /// Fails if they publish different columns of it.
    pub fn of(
        catalog: View<'_>,
        publications: &[Arc<Publication>],
        table: &Table,
    ) -> Result<Option<Selection>> {
        let all: Vec<_> =
            publications.iter().filter_map(|each| each.coverage(catalog, table)).collect();
        let mut lists = all.iter().map(|coverage| match coverage.columns {
            Some(columns) => columns.to_vec(),
            None => table.live_columns().map(|(position, _)| position).collect(),
        });
        let Some(columns) = lists.next() else { return Ok(None) };
        if lists.any(|other| other != columns) {
            let message = format!(
                "cannot use different column lists for table \"{}.{}\" in different publications",
                table.schema, table.name
            );
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let taking = |action: fn(Actions) -> bool| all.iter().filter(move |c| action(c.actions));
        let any = |action| taking(action).next().is_some();
        Ok(Some(Selection {
            actions: Actions {
                insert: any(|actions| actions.insert),
                update: any(|actions| actions.update),
                delete: any(|actions| actions.delete),
                truncate: any(|actions| actions.truncate),
            },
            columns,
            insert_filter: RowFilter::any_of(taking(|actions| actions.insert))?,
            update_filter: RowFilter::any_of(taking(|actions| actions.update))?,
            delete_filter: RowFilter::any_of(taking(|actions| actions.delete))?,
        }))
    }
}

/// Row filters, ready to test rows.
pub struct RowFilter {
    condition: Expr,
    columns: Vec<usize>,
    /// No filter depends on it.
    style: Style,
    values: Vec<Value>,
}

impl RowFilter {
    fn any_of<'a>(all: impl Iterator<Item = &'a Coverage<'a>>) -> Result<Option<RowFilter>> {
        let filters: Option<Vec<_>> = all.map(|coverage| coverage.filter).collect();
        let Some(filters) = filters.filter(|filters| !filters.is_empty()) else { return Ok(None) };
        let conditions = filters.iter().map(|filter| filter.condition.load());
        let mut columns: Vec<_> = filters.iter().flat_map(|each| &each.columns).copied().collect();
        columns.sort_unstable();
        Ok(Some(RowFilter {
            condition: Expr::boolean(ExprKind::Or(conditions.collect::<Result<_>>()?)),
            columns,
            style: Style::default(),
            values: Vec::new(),
        }))
    }

    /// Whether a stored row of `table` passes. The old row of an update or a delete will do, though
    /// it holds only the replica identity: a change whose filter needs more is refused when made.
    pub fn passes(&mut self, table: &Table, row: &[u8], backend: &Backend) -> Result<bool> {
        let wanted = |position| self.columns.binary_search(&position).is_ok();
        table.decode_row(row, wanted, &mut self.values)?;
        self.condition.holds(&self.values, &mut Detached { style: &self.style, backend })
    }
}
