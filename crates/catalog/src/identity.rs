//! Refuses updates and deletes that a consumer could not apply for lack of a replica identity.

use std::sync::Arc;

use wakeline_types::{Error, Result, SqlState};

use crate::{Publication, PublishedTable, ReplicaIdentity, Table, View};

/// A change whose row a consumer must find by its replica identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modification {
    Update,
    Delete,
}

impl View<'_> {
    /// Fails if a publication would send `change` without the columns that identify its row, or
    /// would have to filter it on old values that are not logged. Call this once for each
    /// statement.
    pub fn check_identity(&self, table: &Table, change: Modification) -> Result<()> {
        let mut publications = self.publications_of(table);
        publications.retain(|publication| match change {
            Modification::Update => publication.actions.update,
            Modification::Delete => publication.actions.delete,
        });
        if publications.is_empty() {
            return Ok(());
        }
        let (verb, noun, doing) = match change {
            Modification::Update => ("update", "updates", "updating"),
            Modification::Delete => ("delete from", "deletes", "deleting from"),
        };
        let cannot = || format!("cannot {verb} table \"{}\"", table.name);
        let members = || publications.iter().filter_map(|each| each.member(table.id));
        let uncovered =
            |detail| Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, cannot()).detail(detail));
        let mut filtered = members().flat_map(|it| &it.filter).flat_map(|filter| &filter.columns);
        if filtered.any(|position| !table.identifies(*position)) {
            return uncovered(
                "Column used in the publication WHERE expression is not part of the replica \
                 identity.",
            );
        }
        if members().any(|member| omits_identity(member, table)) {
            return uncovered(
                "Column list used by the publication does not cover the replica identity.",
            );
        }
        let omits_generated = |publication: &Arc<Publication>| {
            let sent = publication.coverage(*self, table).map(|it| it.positions(table));
            let mut generated =
                table.live_columns().filter(|(_, column)| column.generated.is_some());
            generated
                .any(|(at, _)| table.identifies(at) && !sent.iter().flatten().any(|it| *it == at))
        };
        if table.columns.iter().any(|it| it.generated.is_some())
            && publications.iter().any(omits_generated)
        {
            return uncovered("Replica identity must not contain unpublished generated columns.");
        }
        if table.has_identity() {
            return Ok(());
        }
        let message = format!(
            "{} because it does not have a replica identity and publishes {noun}",
            cannot()
        );
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint(format!("To enable {doing} the table, set REPLICA IDENTITY using ALTER TABLE.")))
    }
}

/// Whether the column list of `member` leaves out part of the replica identity. No list covers
/// `REPLICA IDENTITY FULL`, because that also includes the columns that are added later.
fn omits_identity(member: &PublishedTable, table: &Table) -> bool {
    member.columns.as_ref().is_some_and(|listed| {
        let omitted = |position| table.identifies(position) && !listed.contains(&position);
        table.replica_identity == ReplicaIdentity::Full || (0..table.columns.len()).any(omitted)
    })
}
