//! The shared catalog, a transaction's draft, and reading the two together.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use wakeline_types::{CommitNo, Oid};
use wakeline_value::Style;

use crate::versions::{Handle, TEMPORARY, Versions};
use crate::{Comment, Database, Object, Publication, Table};

/// A draft is searched as of this stamp, which skips nothing, because a drop in it may have been undone.
const ANY_STAMP: u64 = 0;

#[derive(Default)]
pub struct Catalog {
    versions: RwLock<Versions>,
    last_change: AtomicU64,
}

/// One transaction's uncommitted changes to the catalog.
#[derive(Default)]
pub struct Draft {
    versions: Versions,
    /// Each edit's stamp and object, in order.
    edits: Vec<(u64, Oid)>,
}

impl Draft {
    /// Defines an object, or drops it if `object` is `None`. Stamps must ascend.
    pub fn edit(&mut self, stamp: u64, id: Oid, object: Option<Object>) {
        self.versions.push(id, stamp, object);
        self.edits.push((stamp, id));
    }

    /// Undoes the edits at `stamp` and after.
    pub fn undo(&mut self, stamp: u64) {
        while let Some((_, id)) = self.edits.pop_if(|(at, _)| *at >= stamp) {
            self.versions.objects.entry(id).or_default().pop();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.edits.is_empty()
    }

    /// Every version in the draft, superseded or not.
    pub fn defined(&self) -> impl Iterator<Item = &Object> {
        self.versions.objects.values().flatten().filter_map(|(_, object)| object.as_ref())
    }

    /// Each edited object's final state.
    pub fn outcome(&self) -> impl Iterator<Item = (Oid, Option<&Object>)> {
        self.versions
            .objects
            .iter()
            .filter_map(|(id, history)| Some((*id, history.last()?.1.as_ref())))
    }
}

impl Catalog {
    /// Adds one version. Commits must ascend for each object.
    pub fn put(&self, commit: CommitNo, id: Oid, object: Option<Object>) {
        self.versions.write().push(id, commit.0, object);
        self.last_change.fetch_max(commit.0, Ordering::AcqRel);
    }

    /// The newest commit that changed the catalog. Anything read as of this commit or later is
    /// still current.
    pub fn last_change(&self) -> CommitNo {
        CommitNo(self.last_change.load(Ordering::Acquire))
    }

    pub fn view<'a>(&'a self, as_of: CommitNo, draft: Option<&'a Draft>) -> View<'a> {
        View { catalog: self, as_of, draft: draft.map(|draft| &draft.versions) }
    }

    /// Removes the versions that no view at or after their database's `horizon` can see.
    pub fn prune(&self, horizon: impl Fn(Oid) -> CommitNo) {
        let versions = &mut *self.versions.write();
        let mut pruned = false;
        let mut dropped = HashSet::new();
        versions.objects.retain(|id, history| {
            let Some(database) =
                history.iter().find_map(|(_, object)| object.as_ref().map(Object::database))
            else {
                return false;
            };
            let settled = history.partition_point(|(since, _)| *since <= horizon(database).0);
            let gone = settled == history.len() && history[settled - 1].1.is_none();
            pruned |= settled > 1;
            history.drain(..settled.saturating_sub(1));
            if gone {
                dropped.insert(*id);
            }
            !gone
        });
        if pruned {
            // Remove the objects of the databases that have just been removed.
            let orphan = |object: &Option<Object>| {
                object.as_ref().is_some_and(|object| dropped.contains(&object.database()))
            };
            versions.objects.retain(|_, history| !history.iter().any(|(_, object)| orphan(object)));
            versions.reindex();
        }
    }
}

/// The catalog as of one commit. It holds no lock between calls.
#[derive(Clone, Copy)]
pub struct View<'a> {
    catalog: &'a Catalog,
    as_of: CommitNo,
    draft: Option<&'a Versions>,
}

impl View<'_> {
    fn resolve(&self, shared: &Versions, id: Oid) -> Option<Object> {
        self.draft
            .and_then(|draft| draft.at(id, u64::MAX))
            .or_else(|| shared.at(id, self.as_of.0))?
            .clone()
    }

    pub fn find(&self, handle: Handle) -> Option<Object> {
        let shared = self.catalog.versions.read();
        let drafted = self.draft.into_iter().flat_map(|draft| draft.candidates(&handle, ANY_STAMP));
        let mut candidates = drafted.chain(shared.candidates(&handle, self.as_of.0));
        candidates.find_map(|id| self.resolve(&shared, id).filter(|object| handle.names(object)))
    }

    pub fn object(&self, id: Oid) -> Option<Object> {
        self.resolve(&self.catalog.versions.read(), id)
    }

    pub fn database(&self, id: Oid) -> Option<Arc<Database>> {
        let template = || Database::templates().find(|it| it.id == id).map(Arc::new);
        self.object(id).map_or_else(template, Object::into_database)
    }

    /// The style in which the stored expressions of a database are evaluated, whoever asks.
    pub fn style_of(&self, database: Oid) -> Style {
        let casing = self.database(database).map(|it| it.casing()).unwrap_or_default();
        Style { casing, ..Style::default() }
    }

    pub fn database_named(&self, name: &str) -> Option<Arc<Database>> {
        let template = || self.database(Database::templates().find(|it| it.name == name)?.id);
        self.find(Handle::Database(name.to_owned())).map_or_else(template, Object::into_database)
    }

    /// The table or sequence of that name, or the table that has an index of that name.
    pub fn relation(&self, database: Oid, schema: &str, name: &str) -> Option<Object> {
        self.find(Handle::Relation { database, schema: schema.to_owned(), name: name.to_owned() })
    }

    pub fn has_schema(&self, database: Oid, name: &str) -> bool {
        self.schema_id(database, name).is_some()
    }

    /// Whether the database still has the schema `public` that it began with.
    pub fn has_first_public(&self, database: Oid) -> bool {
        self.database(database).is_none_or(|database| !database.lacks_first_public)
    }

    pub fn schema_id(&self, database: Oid, name: &str) -> Option<Oid> {
        if name == crate::PUBLIC && self.has_first_public(database) {
            return Some(crate::PUBLIC_ID);
        }
        Some(self.find(Handle::Schema { database, name: name.to_owned() })?.id())
    }

    pub fn publication_named(&self, database: Oid, name: &str) -> Option<Arc<Publication>> {
        self.find(Handle::Publication { database, name: name.to_owned() })?.into_publication()
    }

    /// The publications that cover `table`. They are found through an index, so publications that
    /// list only other tables add no cost.
    pub fn publications_of(&self, table: &Table) -> Vec<Arc<Publication>> {
        let candidates = self.candidates([table.id, table.database]).into_iter();
        let publications = candidates.filter_map(Object::into_publication);
        publications.filter(|publication| publication.coverage(*self, table).is_some()).collect()
    }

    /// The objects that are related to any of `subjects`, and perhaps some that once were.
    pub(crate) fn candidates<const N: usize>(&self, subjects: [Oid; N]) -> Vec<Object> {
        let shared = self.catalog.versions.read();
        let ids: BTreeSet<Oid> = std::iter::once((&*shared, self.as_of.0))
            .chain(self.draft.zip(Some(ANY_STAMP)))
            .flat_map(|(all, stamp)| {
                subjects.into_iter().flat_map(move |it| all.referrers(it, stamp))
            })
            .collect();
        ids.into_iter().filter_map(|id| self.resolve(&shared, id)).collect()
    }

    /// The other objects whose definitions hold `id`, in order of creation.
    pub fn referrers(&self, id: Oid) -> Vec<Object> {
        let mut found = self.candidates([id]);
        found.retain(|object| object.related().contains(&id));
        found
    }

    /// The tables that have a foreign key to `parent`, which may be among them.
    pub fn children_of(&self, parent: &Arc<Table>) -> Vec<Arc<Table>> {
        let others = self.candidates([parent.id]).into_iter().filter_map(Object::into_table);
        let tables = others.chain([parent.clone()]);
        tables.filter(|it| it.foreign_keys.iter().any(|key| key.parent == parent.id)).collect()
    }

    /// The comments on an object and on its parts.
    pub fn comments_on(&self, object: Oid) -> Vec<Arc<Comment>> {
        self.candidates([object]).into_iter().filter_map(Object::into_comment).collect()
    }

    /// The schemas of temporary objects, in every database.
    pub fn temporary_schemas(&self) -> Vec<Object> {
        self.candidates([TEMPORARY])
    }

    pub fn table_in_space(&self, space: Oid) -> Option<Arc<Table>> {
        self.find(Handle::Space(space))?.into_table()
    }

    /// Every object, in order of creation. The objects of a dropped database are included until
    /// they are pruned.
    pub fn objects(&self) -> Vec<Object> {
        let shared = self.catalog.versions.read();
        let drafted = self.draft.into_iter().flat_map(|draft| draft.objects.keys());
        let ids: BTreeSet<Oid> = shared.ids(self.as_of.0).chain(drafted.copied()).collect();
        ids.into_iter().filter_map(|id| self.resolve(&shared, id)).collect()
    }

    /// The databases that are stored. A template is not, until it or its contents change.
    pub fn databases(&self) -> Vec<Arc<Database>> {
        self.objects().into_iter().filter_map(Object::into_database).collect()
    }

    pub fn databases_with_templates(&self) -> Vec<Arc<Database>> {
        let mut all = self.databases();
        let unstored = Database::templates().filter(|it| all.iter().all(|db| db.name != it.name));
        all.extend(unstored.map(Arc::new).collect::<Vec<_>>());
        all
    }

    /// The tables that consumers are told of.
    pub fn tables(&self, database: Oid) -> Vec<Arc<Table>> {
        let tables = self.objects().into_iter().filter_map(Object::into_table);
        tables.filter(|table| table.database == database && table.is_streamed()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATABASE: Oid = Oid(5);

    fn table(id: u32, name: &str) -> Option<Object> {
        Some(Object::Table(Arc::new(Table::new(Oid(id), DATABASE, crate::PUBLIC, name, Oid(id)))))
    }

    fn id_of(view: View<'_>, name: &str) -> Option<u32> {
        view.relation(DATABASE, crate::PUBLIC, name).map(|object| object.id().0)
    }

    #[test]
    fn a_name_means_what_it_meant_at_the_time_until_that_time_is_pruned() {
        let catalog = Catalog::default();
        catalog.put(CommitNo(1), Oid(10), table(10, "t"));
        catalog.put(CommitNo(2), Oid(10), table(10, "renamed"));
        catalog.put(CommitNo(3), Oid(11), table(11, "t"));
        catalog.put(CommitNo(4), Oid(10), None);
        let meanings =
            |name| [1, 2, 3, 4].map(|commit| id_of(catalog.view(CommitNo(commit), None), name));
        assert_eq!(meanings("t"), [Some(10), None, Some(11), Some(11)]);
        catalog.prune(|_| CommitNo(3));
        assert_eq!(meanings("t"), [None, None, Some(11), Some(11)]);
        assert_eq!(meanings("renamed"), [None, Some(10), Some(10), None]);
        catalog.prune(|_| CommitNo(4));
        assert_eq!(catalog.versions.read().objects.len(), 1);
    }

    #[test]
    fn a_draft_hides_the_shared_catalog_until_it_is_undone() {
        let catalog = Catalog::default();
        let mut draft = Draft::default();
        catalog.put(CommitNo(1), Oid(10), table(10, "t"));
        draft.edit(1, Oid(10), None);
        draft.edit(2, Oid(11), table(11, "t"));
        for (undo_from, wanted) in [(3, Some(11)), (2, None), (1, Some(10))] {
            draft.undo(undo_from);
            assert_eq!(id_of(catalog.view(CommitNo(1), Some(&draft)), "t"), wanted);
        }
        assert_eq!(draft.outcome().count(), 0);
    }
}
