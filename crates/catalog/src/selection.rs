//! Combines several publications to decide which changes of one table a consumer receives.

use std::sync::Arc;

use wakeline_expr::{Detached, Expr, ExprKind};
use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Style, Value};

use crate::{Actions, Coverage, Publication, Table, View};

/// The changes of one table that a set of publications publishes. A change is sent if any of the
/// publications includes it.
///
/// A selection is valid until the table, one of the publications or a schema changes. It holds
/// bound expressions, so it cannot move to another thread.
pub struct Selection {
    pub actions: Actions,
    /// The positions of the published columns, ascending. None of them is dropped.
    pub columns: Vec<usize>,
    /// A filter is `None` if every row is sent. An update whose old row passes and whose new row
    /// does not is sent as a delete. In the opposite case it is sent as an insert.
    pub insert_filter: Option<RowFilter>,
    pub update_filter: Option<RowFilter>,
    pub delete_filter: Option<RowFilter>,
}

impl Selection {
    /// Returns `None` if none of `publications` covers `table`, and fails if they publish different
    /// columns of it. The publications and the table must all have been read from `catalog`.
    pub fn of(
        catalog: View<'_>,
        publications: &[Arc<Publication>],
        table: &Table,
    ) -> Result<Option<Selection>> {
        let all: Vec<_> =
            publications.iter().filter_map(|each| each.coverage(catalog, table)).collect();
        let mut lists = all.iter().map(|coverage| coverage.positions(table));
        let Some(columns) = lists.next() else { return Ok(None) };
        if lists.any(|other| other != columns) {
            let message = format!(
                "cannot use different column lists for table \"{}.{}\" in different publications",
                table.schema, table.name
            );
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        if all.iter().any(|coverage| coverage.takes_all) {
            let (insert_filter, update_filter, delete_filter) = (None, None, None);
            let actions = Actions::all();
            return Ok(Some(Selection {
                actions,
                columns,
                insert_filter,
                update_filter,
                delete_filter,
            }));
        }
        for filter in all.iter().filter_map(|coverage| coverage.filter) {
            if !filter.fits(table)? {
                let message = format!(
                    "the relay's source has changed a column of \"{}\" that a row filter reads",
                    table.name
                );
                return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .hint("Correct the filter, and give the consumer a new slot."));
            }
        }
        let taking = |action: fn(Actions) -> bool| all.iter().filter(move |c| action(c.actions));
        let any = |action| taking(action).next().is_some();
        let style = catalog.style_of(table.database);
        Ok(Some(Selection {
            actions: Actions {
                insert: any(|actions| actions.insert),
                update: any(|actions| actions.update),
                delete: any(|actions| actions.delete),
                truncate: any(|actions| actions.truncate),
            },
            columns,
            insert_filter: RowFilter::any_of(taking(|actions| actions.insert), &style)?,
            update_filter: RowFilter::any_of(taking(|actions| actions.update), &style)?,
            delete_filter: RowFilter::any_of(taking(|actions| actions.delete), &style)?,
        }))
    }
}

/// The row filters of several publications, joined with `OR` and ready to evaluate.
pub struct RowFilter {
    condition: Expr,
    columns: Vec<usize>,
    /// Only the database's casing can change a filter's result.
    style: Style,
    values: Vec<Value>,
}

impl RowFilter {
    fn any_of<'a>(
        all: impl Iterator<Item = &'a Coverage<'a>>,
        style: &Style,
    ) -> Result<Option<RowFilter>> {
        let filters: Option<Vec<_>> = all.map(|coverage| coverage.filter).collect();
        let Some(filters) = filters.filter(|filters| !filters.is_empty()) else { return Ok(None) };
        let conditions = filters.iter().map(|filter| filter.condition.load());
        let mut columns: Vec<_> = filters.iter().flat_map(|each| &each.columns).copied().collect();
        columns.sort_unstable();
        Ok(Some(RowFilter {
            condition: Expr::boolean(ExprKind::Or(conditions.collect::<Result<_>>()?)),
            columns,
            style: style.clone(),
            values: Vec::new(),
        }))
    }

    /// Whether a stored row of `table` passes the filter.
    ///
    /// The row may be the old row of an update or a delete, which holds only the replica identity.
    /// That is enough, because [`View::check_identity`] refuses a change whose filter reads other
    /// columns.
    pub fn passes(&mut self, table: &Table, row: &[u8], backend: &Backend) -> Result<bool> {
        let wanted = |position| self.columns.binary_search(&position).is_ok();
        table.decode_row(row, wanted, &mut self.values)?;
        self.condition.holds(&self.values, &mut Detached { style: &self.style, backend })
    }
}
