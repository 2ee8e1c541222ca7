//! Works out, from rows of the source's catalog, which tables its publications send changes of.

use std::collections::{BTreeMap, HashMap};

use wakeline_catalog::Fingerprint;
use wakeline_types::Oid;
use wakeline_types::checksum::crc32c_append;

use super::{SourcePlace, SourcePublication, SourceTable};
use crate::message::IdentityKind;

/// A row of `pg_class` that is a table which could be published.
#[derive(Clone, Debug)]
pub(super) struct Class {
    pub schema_id: Oid,
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    pub identity: IdentityKind,
    pub file: u32,
    pub column_count: usize,
    pub expected_rows: Option<u64>,
    /// For a partition, its parent and the transaction that attached it.
    pub parent: Option<(Oid, u32)>,
    /// The transaction that put the table in its schema.
    pub moved_by: u32,
}

pub(super) type Classes = BTreeMap<Oid, Class>;

/// A table's row in `pg_publication_rel`.
#[derive(Clone, Debug, Default)]
pub(super) struct ListedTable {
    pub id: u32,
    pub xmin: u32,
    pub columns: Option<Vec<usize>>,
    pub filter: Option<String>,
}

/// What publications name. The keys are a publication's id, and that of the table or the schema.
#[derive(Default)]
pub(super) struct Listings {
    pub tables: HashMap<(Oid, Oid), ListedTable>,
    /// The value is the id of the row in `pg_publication_namespace`.
    pub schemas: HashMap<(Oid, Oid), u32>,
    /// Whether `tables` also has the tables of a publication of all tables.
    pub is_complete: bool,
}

fn checksum(numbers: impl IntoIterator<Item = u32>) -> u32 {
    numbers.into_iter().fold(0, |sum, number| crc32c_append(sum, &number.to_le_bytes()))
}

/// A table, and then its ancestors from the nearest on.
fn lineage(classes: &Classes, id: Oid) -> Vec<(Oid, &Class)> {
    let with_class = |id: Oid| Some((id, classes.get(&id)?));
    let ancestors = std::iter::successors(with_class(id), |(_, class)| with_class(class.parent?.0));
    ancestors.take(classes.len()).collect()
}

/// The place of the first table of `lineage`, if the publication sends changes under its name.
fn place_in(
    publication: &SourcePublication,
    listings: &Listings,
    lineage: &[(Oid, &Class)],
) -> Option<SourcePlace> {
    let of_table = |id: Oid| listings.tables.get(&(publication.id, id));
    let of_schema = |class: &Class| listings.schemas.get(&(publication.id, class.schema_id));
    let has_all = publication.is_for_all_tables && !listings.is_complete;
    let is_named = |(id, class): &(Oid, &Class)| {
        has_all || of_table(*id).is_some() || of_schema(class).is_some()
    };
    let topmost = lineage.iter().rposition(is_named)?;
    let (id, class) = lineage[0];
    let is_sent_as_itself =
        if publication.via_partition_root { topmost == 0 } else { !class.is_partitioned };
    if !is_sent_as_itself {
        return None;
    }
    let mut facts = vec![publication.id.0, publication.xmin];
    for (step, (id, class)) in lineage[..=topmost].iter().enumerate().filter(|_| !has_all) {
        facts.extend(of_table(*id).into_iter().flat_map(|listed| [listed.id, listed.xmin]));
        facts.extend(of_schema(class).into_iter().flat_map(|row| [*row, class.moved_by]));
        facts.extend(class.parent.filter(|_| step < topmost).map(|(_, attached_by)| attached_by));
    }
    // If the table's schema is published, every row is sent, even if the table is listed with a filter.
    let listed = of_table(id).filter(|_| of_schema(class).is_none());
    Some(SourcePlace {
        publication: publication.name.clone(),
        fingerprint: checksum(facts),
        actions: publication.actions,
        filter: listed.and_then(|listed| listed.filter.clone()),
        listed: listed.and_then(|listed| listed.columns.clone()),
        generated_columns: publication.generated_columns,
    })
}

/// Whether the publication has the first table of `lineage`, under whatever name.
fn covers(publication: &SourcePublication, listings: &Listings, lineage: &[(Oid, &Class)]) -> bool {
    publication.is_for_all_tables
        || lineage.iter().any(|(id, class)| {
            listings.tables.contains_key(&(publication.id, *id))
                || listings.schemas.contains_key(&(publication.id, class.schema_id))
        })
}

/// The published tables and the parents of published partitions, without their columns and keys. The
/// second result says where the publications disagree on the name under which a change is sent.
pub(super) fn resolve(
    publications: &[SourcePublication],
    listings: &Listings,
    classes: &Classes,
) -> (BTreeMap<Oid, SourceTable>, Vec<String>) {
    let mut places = BTreeMap::new();
    let mut leaves = HashMap::<Oid, Vec<Oid>>::new();
    let mut storage = HashMap::<Oid, Vec<u32>>::new();
    for (id, class) in classes {
        let lineage = lineage(classes, *id);
        let own = publications.iter().filter_map(|each| place_in(each, listings, &lineage));
        places.extend(Some((*id, own.collect::<Vec<_>>())).filter(|(_, own)| !own.is_empty()));
        for (holder, _) in &lineage {
            let attached_by = class.parent.filter(|_| holder != id).map(|(_, xmin)| xmin);
            storage
                .entry(*holder)
                .or_default()
                .extend([id.0, class.file].into_iter().chain(attached_by));
            leaves.entry(*holder).or_default().extend((!class.is_partitioned).then_some(*id));
        }
    }
    let mut conflicts = Vec::new();
    let mut tables = BTreeMap::new();
    for (id, class) in classes {
        let leaves = leaves.remove(id).unwrap_or_default();
        let own = places.get(id).cloned().unwrap_or_default();
        let published_above =
            || lineage(classes, *id).into_iter().skip(1).find(|(id, _)| places.contains_key(id));
        let is_parent = match &leaves[..] {
            [] => publications.iter().any(|each| covers(each, listings, &lineage(classes, *id))),
            leaves => leaves.iter().all(|leaf| places.contains_key(leaf)),
        };
        if own.is_empty() && !is_parent {
            continue;
        }
        if let Some((_, above)) = published_above() {
            conflicts.extend((!own.is_empty()).then(|| format!(
                "The changes of \"{}\" are published under its own name, and under that of \"{}\". \
                 Give the publications the same publish_via_partition_root and the same root.",
                class.name, above.name
            )));
            continue;
        }
        let fingerprint = Fingerprint {
            storage: checksum(storage.remove(id).unwrap_or_default()),
            publications: checksum(own.iter().map(|place| place.fingerprint)),
        };
        let table = SourceTable {
            schema: class.schema.clone(),
            name: class.name.clone(),
            identity: class.identity,
            is_partitioned: class.is_partitioned,
            leaves,
            places: own,
            fingerprint,
            columns: vec![super::Slot::Dropped; class.column_count],
            keys: Vec::new(),
            expected_rows: class.expected_rows,
        };
        tables.insert(*id, table);
    }
    (tables, conflicts)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: Oid = Oid(1);

    /// The root has the partitions 2 and 3, and 3 has the partition 4.
    fn tree() -> Classes {
        let class = |(id, parent, is_partitioned): (u32, Option<u32>, bool)| {
            let class = Class {
                schema_id: Oid(2200),
                schema: "public".into(),
                name: format!("t{id}"),
                is_partitioned,
                identity: IdentityKind::PrimaryKey,
                file: id,
                column_count: 0,
                expected_rows: None,
                parent: parent.map(|parent| (Oid(parent), 700)),
                moved_by: 700,
            };
            (Oid(id), class)
        };
        [(1, None, true), (2, Some(1), false), (3, Some(1), true), (4, Some(3), false)]
            .map(class)
            .into()
    }

    /// One publication for each table, which is via the root if the flag says so.
    fn publish(
        named: &[(Oid, bool)],
        classes: &Classes,
    ) -> (BTreeMap<Oid, SourceTable>, Vec<String>) {
        let mut listings = Listings::default();
        let publication = |(number, (table, via_partition_root)): (u32, &(Oid, bool))| {
            listings.tables.insert((Oid(number), *table), ListedTable::default());
            SourcePublication {
                id: Oid(number),
                via_partition_root: *via_partition_root,
                ..Default::default()
            }
        };
        let publications: Vec<_> = (100..).zip(named).map(publication).collect();
        resolve(&publications, &listings, classes)
    }

    fn roles(tables: &BTreeMap<Oid, SourceTable>) -> Vec<(u32, bool)> {
        tables.iter().map(|(id, table)| (id.0, table.is_parent())).collect()
    }

    #[test]
    fn a_parent_is_there_only_if_all_its_partitions_are_published() {
        let (tables, _) = publish(&[(ROOT, false)], &tree());
        assert_eq!(roles(&tables), [(1, true), (2, false), (3, true), (4, false)]);
        assert_eq!(tables[&ROOT].leaves, [Oid(2), Oid(4)]);
        assert_eq!(roles(&publish(&[(Oid(3), false)], &tree()).0), [(3, true), (4, false)]);
    }

    #[test]
    fn publications_that_disagree_on_the_root_are_a_conflict() {
        let (tables, conflicts) = publish(&[(ROOT, true), (Oid(4), false)], &tree());
        assert_eq!((roles(&tables), conflicts.len()), (vec![(1, false)], 1));
    }

    #[test]
    fn a_partition_that_was_detached_and_attached_again_changes_the_fingerprint() {
        let mut later = tree();
        later.get_mut(&Oid(4)).unwrap().parent = Some((Oid(3), 701));
        let of = |table, via_root, classes: &Classes| {
            publish(&[(ROOT, via_root)], classes).0[&table].fingerprint
        };
        assert_ne!(of(ROOT, true, &tree()).storage, of(ROOT, true, &later).storage);
        assert_ne!(of(Oid(4), false, &tree()).publications, of(Oid(4), false, &later).publications);
        assert_eq!(of(Oid(2), false, &tree()), of(Oid(2), false, &later));
    }
}
