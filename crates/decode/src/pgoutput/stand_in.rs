//! A publication as it is now, for the changes from before it was made.
//!
//! A new consumer makes its publication today, and rewinds its slot to last week. It would otherwise
//! be sent nothing of that week.

use std::sync::Arc;

use wakeline_catalog::{Publication, Table, View};
use wakeline_types::{Error, Result, SqlState};

pub(super) struct StandIn {
    pub publication: Arc<Publication>,
    /// The tables that it has a row filter for, as they are now.
    filtered: Vec<Arc<Table>>,
}

impl StandIn {
    pub fn new(publication: Arc<Publication>, catalog: View<'_>) -> StandIn {
        let members = publication.members().iter().filter(|member| member.filter.is_some());
        let filtered = members.filter_map(|it| catalog.object(it.table)?.into_table()).collect();
        StandIn { publication, filtered }
    }

    /// Fails if the row filter reads a column that the earlier `table` lacked, or had with another type.
    pub fn require_filter_fits(&self, table: &Table) -> Result<()> {
        let filter = self.publication.member(table.id).and_then(|member| member.filter.as_ref());
        let now = self.filtered.iter().find(|now| now.id == table.id);
        let Some((filter, now)) = filter.zip(now) else { return Ok(()) };
        let type_in = |table: &Table, position: usize| table.columns.get(position).map(|it| it.ty);
        if filter
            .columns
            .iter()
            .all(|position| type_in(table, *position) == type_in(now, *position))
        {
            return Ok(());
        }
        let message = format!(
            "the row filter of publication \"{}\" reads a column that table \"{}\" did not yet have",
            self.publication.name, table.name
        );
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(
            "Use a publication without that filter, or advance the slot past the column's change.",
        ))
    }
}
