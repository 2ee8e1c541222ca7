//! Objects by id, each with its versions, and an index of the names and spaces they ever had.

use std::collections::{BTreeSet, HashMap};

use wakeline_types::Oid;

use crate::Object;

/// Something that picks out one object at a time. A prepared transaction stores those it has locked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Handle {
    Database(String),
    Schema {
        database: Oid,
        name: String,
    },
    /// The name of a table, a sequence or an index. An index's leads to its table.
    Relation {
        database: Oid,
        schema: String,
        name: String,
    },
    Role(String),
    Publication {
        database: Oid,
        name: String,
    },
    Subscription {
        database: Oid,
        name: String,
    },
    SubscribedTable {
        subscription: Oid,
        table: Oid,
    },
    Origin(String),
    Space(Oid),
    /// The id of an index or a constraint, which leads to its table.
    Part(Oid),
}

impl Handle {
    pub fn all_of(object: &Object) -> Vec<Handle> {
        let (database, name) = (object.database(), object.name().to_owned());
        let relation = |schema: &str, name: &str| Handle::Relation {
            database,
            schema: schema.to_owned(),
            name: name.to_owned(),
        };
        match object {
            Object::Database(_) => vec![Handle::Database(name)],
            Object::Role(_) => vec![Handle::Role(name)],
            Object::Publication(_) => vec![Handle::Publication { database, name }],
            Object::Subscription(_) => vec![Handle::Subscription { database, name }],
            Object::SubscribedTable(it) => {
                vec![Handle::SubscribedTable { subscription: it.subscription, table: it.table }]
            }
            Object::Origin(_) => vec![Handle::Origin(name)],
            Object::Schema(_) => vec![Handle::Schema { database, name }],
            Object::Sequence(sequence) => vec![relation(&sequence.schema, &name)],
            Object::Table(table) => {
                let names = std::iter::once(name.as_str()).chain(table.index_names());
                names
                    .map(|name| relation(&table.schema, name))
                    .chain([Handle::Space(table.space)])
                    .chain(table.part_ids().map(Handle::Part))
                    .collect()
            }
        }
    }

    pub(crate) fn names(&self, object: &Object) -> bool {
        match (self, object) {
            // Without allocating, since every statement looks its tables up.
            (Handle::Relation { database, schema, name }, Object::Table(table)) => {
                (*database, schema) == (table.database, &table.schema)
                    && (*name == table.name || table.index_names().any(|index| index == name))
            }
            _ => Handle::all_of(object).contains(self),
        }
    }
}

/// Ascending stamps. `None` is a drop.
pub(crate) type History = Vec<(u64, Option<Object>)>;

#[derive(Default)]
pub(crate) struct Versions {
    pub objects: HashMap<Oid, History>,
    /// Only candidates: each must be checked against its version at the time.
    handles: HashMap<Handle, Vec<Oid>>,
    /// Candidates too: the publications that ever had each table or database as a subject.
    publishers: Publishers,
}

type Publishers = HashMap<Oid, BTreeSet<Oid>>;

impl Versions {
    pub fn push(&mut self, id: Oid, stamp: u64, object: Option<Object>) {
        index(&mut self.handles, &mut self.publishers, object.iter());
        self.objects.entry(id).or_default().push((stamp, object));
    }

    /// The outer `None` means that no version is that old.
    pub fn at(&self, id: Oid, stamp: u64) -> Option<&Option<Object>> {
        let history = self.objects.get(&id)?;
        history[..history.partition_point(|(since, _)| *since <= stamp)]
            .last()
            .map(|(_, object)| object)
    }

    /// Newest first.
    pub fn candidates(&self, handle: &Handle) -> impl Iterator<Item = Oid> + use<'_> {
        self.handles.get(handle).into_iter().flatten().rev().copied()
    }

    pub fn publishers(&self, subject: Oid) -> impl Iterator<Item = Oid> + use<'_> {
        self.publishers.get(&subject).into_iter().flatten().copied()
    }

    pub fn reindex(&mut self) {
        self.handles.clear();
        self.publishers.clear();
        index(
            &mut self.handles,
            &mut self.publishers,
            self.objects.values().flatten().filter_map(|(_, object)| object.as_ref()),
        );
    }
}

fn index<'a>(
    handles: &mut HashMap<Handle, Vec<Oid>>,
    publishers: &mut Publishers,
    objects: impl Iterator<Item = &'a Object>,
) {
    for object in objects {
        if let Object::Publication(publication) = object {
            for subject in publication.subjects() {
                publishers.entry(subject).or_default().insert(publication.id);
            }
        }
        for handle in Handle::all_of(object) {
            let ids = handles.entry(handle).or_default();
            if ids.last() != Some(&object.id()) {
                ids.push(object.id());
            }
        }
    }
}
