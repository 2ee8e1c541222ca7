//! What the consumer's publications include of each table, and which Relation messages it has been
//! sent.

use std::sync::Arc;

use wakeline_catalog::{Column, Publication, Selection, Table};
use wakeline_engine::Connection;
use wakeline_types::{Backend, Error, Result, SqlState, Xid};
use wakeline_value::TextEncoding;

use super::messages::{describe, describe_types};
use super::stand_in::StandIn;
use crate::per_table::PerTable;
use crate::plugin::Warnings;
use crate::{Context, Edition, RowChange};

/// The scope in which a Relation message is valid. A consumer may set a stream's messages aside
/// until the stream ends, and then apply them over the descriptions that it has received since.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Audience {
    /// The transaction whose block this is.
    pub stream: Option<Xid>,
    /// How many times a stream has ended or lost a savepoint.
    pub generation: u64,
}

/// A published table.
pub(super) struct Relation {
    table: Arc<Table>,
    pub selection: Selection,
    pub description: Vec<u8>,
    pub types: Vec<Vec<u8>>,
    pub described_to: Option<Audience>,
}

impl Relation {
    /// Applies the publications' actions and row filters to a change. An update that crosses a
    /// filter becomes an insert or a delete.
    #[inline]
    pub fn select<'a>(
        &mut self,
        change: RowChange<'a>,
        backend: &Backend,
    ) -> Result<Option<RowChange<'a>>> {
        let Selection { actions, insert_filter, update_filter, delete_filter, .. } =
            &mut self.selection;
        let (published, filter, old, new) = match change {
            RowChange::Insert { new } => (actions.insert, insert_filter, None, Some(new)),
            RowChange::Update { old, new } => (actions.update, update_filter, old, Some(new)),
            RowChange::Delete { old } => {
                (actions.delete && old.is_some(), delete_filter, old, None)
            }
        };
        let (true, Some(filter)) = (published, filter) else {
            return Ok(published.then_some(change));
        };
        let mut test = |row: Option<&'a [u8]>| {
            row.map(|row| Ok((row, filter.passes(&self.table, row, backend)?))).transpose()
        };
        let old_verdict: Result<_> = test(old);
        let new_verdict: Result<_> = test(new);
        Ok(match (old_verdict?, new_verdict?) {
            (Some((_, true)), Some((_, false))) => Some(RowChange::Delete { old }),
            (Some((_, false)), Some((new, true))) => Some(RowChange::Insert { new }),
            (Some((_, passes)), _) | (_, Some((_, passes))) => passes.then_some(change),
            (None, None) => None,
        })
    }
}

pub(super) struct Relations {
    publications: Publications,
    tables: PerTable<Option<Relation>>,
    /// The encoding of the names in a description.
    encoding: TextEncoding,
}

impl Relations {
    pub fn new(names: Vec<String>, encoding: TextEncoding) -> Relations {
        let names = names
            .into_iter()
            .map(|name| Wanted { name, is_missing: false, stand_in: None })
            .collect();
        Relations {
            publications: Publications { names, ..Publications::default() },
            tables: PerTable::default(),
            encoding,
        }
    }

    /// Fails unless every named publication exists now. With a misspelt name, the slot would move
    /// past the changes that the consumer meant to ask for.
    pub fn require_publications(
        &mut self,
        connection: &Connection,
        is_rewound: bool,
    ) -> Result<()> {
        let catalog = connection.engine().current_catalog();
        let database = connection.require_logical_decoding()?;
        for Wanted { name, stand_in, .. } in &mut self.publications.names {
            let Some(publication) = catalog.publication_named(database, name) else {
                let message = format!("publication \"{name}\" does not exist");
                return Err(Error::new(SqlState::UNDEFINED_OBJECT, message)
                    .hint("Check the name against pg_publication. The slot has not moved."));
            };
            *stand_in = is_rewound.then(|| StandIn::new(publication, catalog));
        }
        Ok(())
    }

    /// `None` if the table is not published at that point.
    #[inline]
    pub fn get(
        &mut self,
        context: &Context<'_>,
        table: &Arc<Table>,
    ) -> Result<Option<&mut Relation>> {
        let make = |earlier: Option<&Option<Relation>>| {
            self.publications.require_filters_fit(context, table)?;
            let publications = self.publications.at(context);
            let Some(selection) = Selection::of(context.catalog, publications, table)? else {
                return Ok(None);
            };
            let description = describe(table, &selection.columns, self.encoding)?;
            // Describe the table again after any change to it. Debezium takes a description as its
            // cue to look up what the message leaves out, such as which columns may be null.
            let same = earlier.and_then(Option::as_ref).filter(|earlier| {
                is_same_to_consumers(&earlier.table, table) && earlier.description == description
            });
            let described_to = same.and_then(|same| same.described_to);
            let types = describe_types(table, &selection.columns, self.encoding)?;
            Ok(Some(Relation { table: table.clone(), selection, types, description, described_to }))
        };
        self.tables.get(context, table, make).map(Option::as_mut)
    }

    pub fn publications(&mut self, context: &Context<'_>) -> &[Arc<Publication>] {
        self.publications.at(context)
    }

    pub fn take_warnings(&mut self) -> Vec<Error> {
        self.publications.warnings.take()
    }
}

/// The consumer's publications, as they were at the current change.
#[derive(Default)]
struct Publications {
    names: Vec<Wanted>,
    edition: Option<Edition>,
    found: Vec<Arc<Publication>>,
    warnings: Warnings,
}

struct Wanted {
    name: String,
    is_missing: bool,
    stand_in: Option<StandIn>,
}

impl Publications {
    fn require_filters_fit(&self, context: &Context<'_>, table: &Table) -> Result<()> {
        let is_missing = |name| context.catalog.publication_named(context.database, name).is_none();
        let missing = self.names.iter().filter(|it| it.stand_in.is_some() && is_missing(&it.name));
        missing.flat_map(|it| &it.stand_in).try_for_each(|it| it.require_filter_fits(table))
    }

    fn at(&mut self, context: &Context<'_>) -> &[Arc<Publication>] {
        if self.edition.replace(context.edition) != Some(context.edition) {
            self.found.clear();
            for Wanted { name, is_missing, stand_in } in &mut self.names {
                let found = context.catalog.publication_named(context.database, name);
                let found = found.or_else(|| stand_in.as_ref().map(|it| it.publication.clone()));
                if !std::mem::replace(is_missing, found.is_none()) && found.is_none() {
                    self.warnings.push(skipped(name));
                }
                self.found.extend(found);
            }
        }
        &self.found
    }
}

/// A relay's work on its copy of a table is nothing to its consumers.
fn is_same_to_consumers(earlier: &Table, table: &Table) -> bool {
    let shown = |table: &Table| {
        let columns = table.columns.iter().map(|it| Column { missing: None, ..it.clone() });
        (columns.collect::<Vec<_>>(), table.primary_key.clone())
    };
    earlier == table || table.mirror.is_some() && shown(earlier) == shown(table)
}

fn skipped(name: &str) -> Error {
    let message = format!("skipped loading publication \"{name}\"");
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("It did not exist when these changes were made, so it publishes none of them.")
}
