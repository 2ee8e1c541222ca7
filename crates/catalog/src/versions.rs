//! The versions of each object by id, with an index of every name and space that any version had.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use wakeline_types::Oid;

use crate::Object;

/// A lookup key, such as a name, that identifies at most one object at any time. Handles are a
/// stored format, because a prepared transaction logs the handles that it has locked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Handle {
    Database(String),
    Schema {
        database: Oid,
        name: String,
    },
    /// The name of a table, a view, a sequence or an index. An index's name resolves to its table.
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
    /// The id of an index or a constraint, which resolves to its table or domain; or that of an
    /// array type, which resolves to the type of its elements.
    Part(Oid),
    Type {
        database: Oid,
        schema: String,
        name: String,
    },
    Extension {
        database: Oid,
        name: String,
    },
    Mirror {
        subscription: Oid,
        source_id: Oid,
    },
}

impl Handle {
    pub fn all_of(object: &Object) -> Vec<Handle> {
        let database = object.database();
        let name = object.name().to_owned();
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
            Object::View(view) => vec![relation(&view.schema, &name)],
            Object::Extension(_) => vec![Handle::Extension { database, name }],
            Object::Comment(_) => Vec::new(),
            Object::Type(ty) => {
                let checks = ty.domain().into_iter().flat_map(|it| &it.checks).map(|it| it.id);
                let parts = checks.chain([ty.reference().array_id()]).map(Handle::Part);
                parts.chain([Handle::Type { database, schema: ty.schema.clone(), name }]).collect()
            }
            Object::Table(table) => {
                let names = std::iter::once(name.as_str()).chain(table.index_names());
                names
                    .map(|name| relation(&table.schema, name))
                    .chain([Handle::Space(table.space)])
                    .chain(table.part_ids().map(Handle::Part))
                    .chain(table.mirror.as_ref().and_then(|it| {
                        Some(Handle::Mirror {
                            subscription: it.subscription,
                            source_id: it.source_id?,
                        })
                    }))
                    .collect()
            }
        }
    }

    pub(crate) fn names(&self, object: &Object) -> bool {
        match (self, object) {
            // This case avoids allocating, because every statement looks up its tables.
            (Handle::Relation { database, schema, name }, Object::Table(table)) => {
                (*database, schema) == (table.database, &table.schema)
                    && (*name == table.name || table.index_names().any(|index| index == name))
            }
            _ => Handle::all_of(object).contains(self),
        }
    }
}

/// The versions of one object, in ascending order of stamp. `None` records a drop.
pub(crate) type History = Vec<(u64, Option<Object>)>;

/// A set of objects, ordered by when each was dropped. A lookup can then skip those that were gone by its
/// time, of which an idle slot or a long history may keep any number.
#[derive(Default)]
struct Members(BTreeSet<(u64, Reverse<Oid>)>);

/// Stands for the time at which an object that still exists is dropped.
const NEVER: u64 = u64::MAX;

impl Members {
    fn add(&mut self, id: Oid) {
        self.0.insert((NEVER, Reverse(id)));
    }

    fn note_drop(&mut self, id: Oid, stamp: u64) {
        self.0.remove(&(NEVER, Reverse(id)));
        self.0.insert((stamp, Reverse(id)));
    }

    fn not_dropped_before(&self, stamp: u64) -> impl Iterator<Item = Oid> + use<'_> {
        self.0.range((stamp, Reverse(Oid(u32::MAX)))..).map(|(_, Reverse(id))| *id)
    }
}

/// The objects that have ever had each handle, or been [related](Object::related) to each id. They are only
/// candidates, which a lookup must check against the version that it sees.
#[derive(Default)]
struct Indexes {
    all: Members,
    handles: HashMap<Handle, Members>,
    referrers: HashMap<Oid, Members>,
}

impl Indexes {
    fn update(&mut self, object: &Object, mut change: impl FnMut(&mut Members)) {
        change(&mut self.all);
        for subject in object.related().into_iter().chain(other_subjects(object)) {
            change(self.referrers.entry(subject).or_default());
        }
        for handle in Handle::all_of(object) {
            change(self.handles.entry(handle).or_default());
        }
    }

    /// Takes in the last version of `history`.
    fn note_latest(&mut self, id: Oid, history: &[(u64, Option<Object>)]) {
        match history.last() {
            Some((_, Some(object))) => self.update(object, |members| members.add(id)),
            Some((stamp, None)) => {
                for object in history.iter().filter_map(|(_, object)| object.as_ref()) {
                    self.update(object, |members| members.note_drop(id, *stamp));
                }
            }
            None => {}
        }
    }
}

#[derive(Default)]
pub(crate) struct Versions {
    pub objects: HashMap<Oid, History>,
    indexes: Indexes,
}

/// No object has this id. The schemas of temporary objects are indexed under it.
pub(crate) const TEMPORARY: Oid = Oid(0);

impl Versions {
    pub fn push(&mut self, id: Oid, stamp: u64, object: Option<Object>) {
        let history = self.objects.entry(id).or_default();
        history.push((stamp, object));
        self.indexes.note_latest(id, history);
    }

    /// The state of object `id` as of `stamp`. Returns `None` if no version is that old, and
    /// `Some(None)` if the object had been dropped.
    pub fn at(&self, id: Oid, stamp: u64) -> Option<&Option<Object>> {
        let history = self.objects.get(&id)?;
        history[..history.partition_point(|(since, _)| *since <= stamp)]
            .last()
            .map(|(_, object)| object)
    }

    /// The objects that may exist at `stamp`.
    pub fn ids(&self, stamp: u64) -> impl Iterator<Item = Oid> + use<'_> {
        self.indexes.all.not_dropped_before(stamp)
    }

    /// The objects that may have `handle` at `stamp`.
    pub fn candidates(&self, handle: &Handle, stamp: u64) -> impl Iterator<Item = Oid> + use<'_> {
        self.indexes
            .handles
            .get(handle)
            .into_iter()
            .flat_map(move |it| it.not_dropped_before(stamp))
    }

    /// The objects that may be related to `subject` at `stamp`.
    pub fn referrers(&self, subject: Oid, stamp: u64) -> impl Iterator<Item = Oid> + use<'_> {
        let members = self.indexes.referrers.get(&subject);
        members.into_iter().flat_map(move |it| it.not_dropped_before(stamp))
    }

    pub fn reindex(&mut self) {
        self.indexes = Indexes::default();
        for (id, history) in &self.objects {
            (1..=history.len())
                .for_each(|length| self.indexes.note_latest(*id, &history[..length]));
        }
    }
}

/// The ids under which an object is indexed although it does not depend on them.
fn other_subjects(object: &Object) -> Vec<Oid> {
    match object {
        Object::Schema(_) if !object.is_streamed() => vec![TEMPORARY],
        Object::Subscription(subscription) => vec![subscription.database],
        Object::Table(table) if let Some(mirror) = &table.mirror => {
            let foreign = table.columns.iter().filter_map(|column| column.foreign.as_deref());
            let types = foreign.flat_map(|foreign| foreign.all()).map(|ty| ty.id);
            types.chain([mirror.subscription]).collect()
        }
        _ => Vec::new(),
    }
}
