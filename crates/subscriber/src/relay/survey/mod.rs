//! A survey: what the source's catalog says of the published tables, as of one snapshot.
//!
//! It reads the catalog's own tables, and not the functions and views over them. Those lock each table
//! that they mention, and so would wait for every migration.

mod publishing;
mod queries;
mod types;

use std::collections::BTreeMap;

use wakeline_catalog::{Actions, Fingerprint, Subscription};
use wakeline_pgclient::malformed;
use wakeline_types::{Lsn, Oid, Result};
use wakeline_value::Typmod;

use self::queries::Queries;
pub(super) use self::types::SourceTypes;
use crate::client::Client;
use crate::create_tables::qualified;
use crate::message::{IdentityKind, RemoteXid};
use crate::publisher::{FirstValue, list};

pub(super) struct Survey {
    snapshot: SourceSnapshot,
    /// The end of the source's log. The stream has passed all that the survey saw once it is here.
    pub position: Lsn,
    /// The oldest log that the relay's slot keeps on the source.
    pub slot_restart: Option<Lsn>,
    pub catalog: SourceCatalog,
}

#[derive(Default, PartialEq)]
pub(super) struct SourceCatalog {
    pub publications: Vec<SourcePublication>,
    pub tables: BTreeMap<Oid, SourceTable>,
    pub types: SourceTypes,
    /// What keeps one slot from serving these publications.
    pub conflicts: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct SourcePublication {
    pub id: Oid,
    pub name: String,
    pub xmin: u32,
    pub is_for_all_tables: bool,
    pub actions: Actions,
    pub via_partition_root: bool,
    pub generated_columns: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SourceTable {
    pub schema: String,
    pub name: String,
    pub identity: IdentityKind,
    pub is_partitioned: bool,
    /// The tables that hold its rows: its partitions, or itself.
    pub leaves: Vec<Oid>,
    /// It is empty for a parent, whose partitions are published in its place.
    pub places: Vec<SourcePlace>,
    pub fingerprint: Fingerprint,
    /// One entry for each column number that the table has ever used.
    pub columns: Vec<Slot>,
    pub keys: Vec<SourceKey>,
    pub expected_rows: Option<u64>,
}

/// A table's place in one publication.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SourcePlace {
    pub publication: String,
    pub fingerprint: u32,
    pub actions: Actions,
    pub filter: Option<String>,
    /// The numbers of the listed columns.
    listed: Option<Vec<usize>>,
    generated_columns: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Slot {
    Published(SourceColumn),
    Unpublished,
    Dropped,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SourceColumn {
    pub name: String,
    pub ty: Oid,
    pub typmod: Typmod,
    /// The type with its modifier, as SQL spells it.
    pub declared: String,
    pub not_null: bool,
    pub default: Option<String>,
    pub first_value: FirstValue,
    /// Whether its text sorts by bytes, as all text does here.
    pub sorts_by_bytes: bool,
}

/// A primary key, or the index that is the replica identity.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct SourceKey {
    pub name: String,
    pub positions: Vec<usize>,
    pub is_primary: bool,
    pub is_identity: bool,
    pub is_deferrable: bool,
}

/// The transactions that a query on the source can see, by the low halves of their ids.
struct SourceSnapshot {
    next: u32,
    running: Vec<u32>,
}

impl SourceSnapshot {
    /// Reads the text of a `pg_snapshot`.
    fn parse(text: &str) -> Result<SourceSnapshot> {
        let ids = text.split([':', ',']).filter(|id| !id.is_empty());
        let ids: Option<Vec<_>> =
            ids.map(|id| id.parse::<u64>().ok().map(|id| id as u32)).collect();
        match ids.as_deref() {
            Some([_, next, running @ ..]) => {
                Ok(SourceSnapshot { next: *next, running: running.into() })
            }
            _ => Err(malformed("an invalid snapshot")),
        }
    }

    fn sees(&self, xid: RemoteXid) -> bool {
        (xid.0.wrapping_sub(self.next) as i32) < 0 && !self.running.contains(&xid.0)
    }
}

impl Survey {
    /// Surveys in a transaction of its own. After an error the connection is of no more use.
    pub fn take(
        client: &mut Client,
        subscription: &Subscription,
        only: Option<Oid>,
    ) -> Result<Survey> {
        // Printing a row filter locks its table, and a migration must not hold up the stream.
        client.query(
            "BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = 250",
        )?;
        let survey = Survey::within_transaction(client, subscription, only)?;
        client.query("COMMIT").map(|_| survey)
    }

    /// Surveys as of the open transaction's snapshot. With `only`, the other tables are left out.
    pub fn within_transaction(
        client: &mut Client,
        subscription: &Subscription,
        only: Option<Oid>,
    ) -> Result<Survey> {
        let mut queries = Queries::new(client);
        let snapshot = SourceSnapshot::parse(&queries.snapshot()?)?;
        let publications = queries.publications(&subscription.publications)?;
        let listings = queries.listings(&publications)?;
        let classes = queries.classes()?;
        let (mut tables, mut conflicts) = publishing::resolve(&publications, &listings, &classes);
        tables.retain(|id, _| only.is_none_or(|only| only == *id));
        conflicts.extend(queries.add_details(&mut tables)?);
        let types = queries.types(&tables)?;
        let (position, slot_restart) =
            queries.positions(subscription.options.slot_name.as_deref())?;
        let catalog = SourceCatalog { publications, tables, types, conflicts };
        Ok(Survey { snapshot, position, slot_restart, catalog })
    }

    /// Whether the survey reflects a committed transaction. A commit is in the log, and so may be in
    /// the stream, some time before other sessions can see it.
    pub fn sees(&self, xid: RemoteXid) -> bool {
        self.snapshot.sees(xid)
    }

    /// The table `id`, if its changes are sent under its own name.
    pub fn published(&self, id: Oid) -> Option<&SourceTable> {
        self.catalog.tables.get(&id).filter(|table| !table.is_parent())
    }
}

impl SourceTable {
    pub fn is_parent(&self) -> bool {
        self.places.is_empty()
    }

    pub fn published_columns(&self) -> impl Iterator<Item = (usize, &SourceColumn)> {
        self.columns.iter().enumerate().filter_map(|(position, slot)| match slot {
            Slot::Published(column) => Some((position, column)),
            _ => None,
        })
    }

    /// Whether some change to a row that the copy should have is never sent.
    pub fn drifts(&self) -> bool {
        let is_whole = |place: &SourcePlace| {
            let is_sent = |action: fn(Actions) -> bool| {
                let is_as_wide =
                    |other: &SourcePlace| other.filter.is_none() || other.filter == place.filter;
                self.places.iter().any(|other| action(other.actions) && is_as_wide(other))
            };
            is_sent(|it| it.insert) && is_sent(|it| it.update) && is_sent(|it| it.delete)
        };
        // A truncation needs no message, since it changes the fingerprint.
        !self.places.iter().all(is_whole)
    }

    /// The statement that returns the published rows and columns.
    pub fn copy_statement(&self) -> String {
        let names =
            list(self.published_columns().map(|(_, it)| &it.name), crate::client::quote_name);
        let table = qualified(&self.schema, &self.name);
        // A publication without a filter publishes every row.
        let filters: Option<Vec<_>> = self.places.iter().map(|it| it.filter.as_deref()).collect();
        let filter = filters.map_or("true".into(), |each| each.join(") OR ("));
        let only = if self.is_partitioned { "" } else { "ONLY" };
        format!("COPY (SELECT {names} FROM {only} {table} WHERE ({filter})) TO STDOUT")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_sees_what_ended_before_it_even_across_a_wraparound() {
        let snapshot =
            SourceSnapshot::parse("4294967290:4294967300:4294967290,4294967299").unwrap();
        let seen =
            [u32::MAX - 6, u32::MAX - 5, u32::MAX, 2, 3, 4].map(|id| snapshot.sees(RemoteXid(id)));
        assert_eq!(seen, [true, false, true, true, false, false]);
        assert!(SourceSnapshot::parse("7:7:").unwrap().sees(RemoteXid(6)));
        assert!(SourceSnapshot::parse("7").is_err());
    }
}
