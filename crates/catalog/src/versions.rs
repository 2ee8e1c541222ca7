//! Objects by id, each with its versions, and an index of the names and spaces they ever had.

use std::collections::HashMap;

use wakeline_types::Oid;

use crate::Object;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Handle {
    Database(String),
    Relation { database: Oid, name: String },
    Space(Oid),
}

impl Handle {
    pub fn all_of(object: &Object) -> impl Iterator<Item = Handle> + use<> {
        let name = object.name().to_owned();
        let relation = Handle::Relation { database: object.database(), name: name.clone() };
        match object {
            Object::Database(_) => [Some(Handle::Database(name)), None],
            Object::Table(table) => [Some(relation), Some(Handle::Space(table.space))],
            Object::Sequence(_) => [Some(relation), None],
        }
        .into_iter()
        .flatten()
    }

    pub fn names(&self, object: &Object) -> bool {
        match (self, object) {
            (Handle::Database(name), Object::Database(database)) => *name == database.name,
            (Handle::Space(space), Object::Table(table)) => *space == table.space,
            (Handle::Relation { database, name }, Object::Table(_) | Object::Sequence(_)) => {
                *database == object.database() && name == object.name()
            }
            _ => false,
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
}

impl Versions {
    pub fn push(&mut self, id: Oid, stamp: u64, object: Option<Object>) {
        index(&mut self.handles, object.iter());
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

    pub fn reindex(&mut self) {
        self.handles.clear();
        index(
            &mut self.handles,
            self.objects.values().flatten().filter_map(|(_, object)| object.as_ref()),
        );
    }
}

fn index<'a>(handles: &mut HashMap<Handle, Vec<Oid>>, objects: impl Iterator<Item = &'a Object>) {
    for object in objects {
        for handle in Handle::all_of(object) {
            let ids = handles.entry(handle).or_default();
            if ids.last() != Some(&object.id()) {
                ids.push(object.id());
            }
        }
    }
}
