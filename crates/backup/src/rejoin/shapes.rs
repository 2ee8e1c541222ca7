//! Tracks the catalog as it was at each change, for a log that is read without being replayed.

use std::collections::HashMap;
use std::sync::Arc;

use wakeline_catalog::{Catalog, Draft, Object, Table};
use wakeline_types::{CommitNo, Oid};

/// What is known of the table that a row belongs to.
#[derive(Clone)]
pub(super) enum Shape {
    Exact(Arc<Table>),
    /// Clean-up left only a later version of the table. Within one space, columns keep their
    /// positions and types, so the row can still be read.
    Later(Arc<Table>),
    Unknown,
}

pub(super) struct Shapes {
    folded: Catalog,
    as_of: CommitNo,
    /// The definitions read from the log so far. The store may not have them yet, or may have
    /// removed them.
    read: Draft,
    edits: u64,
    by_space: HashMap<Oid, Shape>,
}

impl Shapes {
    pub fn new(folded: Catalog) -> Shapes {
        let read = Draft::default();
        let by_space = HashMap::new();
        Shapes { folded, as_of: CommitNo::default(), read, edits: 0, by_space }
    }

    pub fn begin(&mut self, commit: CommitNo) {
        self.as_of = commit.previous();
    }

    pub fn edit(&mut self, id: Oid, object: Option<Object>) {
        self.edits += 1;
        self.read.edit(self.edits, id, object);
        self.by_space.clear();
    }

    /// Forgets the definitions read so far. Call this after a gap in the log, which may have held
    /// newer ones.
    pub fn forget_edits(&mut self) {
        self.read = Draft::default();
        self.by_space.clear();
    }

    pub fn object(&self, id: Oid) -> Option<Object> {
        self.folded.view(self.as_of, Some(&self.read)).object(id)
    }

    /// An object as it was at the current commit, or else the store's latest version of it.
    fn known(&self, id: Oid) -> Option<Object> {
        self.object(id).or_else(|| self.folded.view(CommitNo::MAX, None).object(id))
    }

    pub fn name(&self, id: Oid) -> Option<String> {
        self.known(id).map(|object| object.name().to_owned())
    }

    pub fn table(&self, id: Oid) -> Option<Arc<Table>> {
        let Object::Table(table) = self.known(id)? else { return None };
        Some(table)
    }

    pub fn in_space(&mut self, space: Oid) -> Shape {
        let find = || {
            let later = || self.folded.view(CommitNo::MAX, None).table_in_space(space);
            match self.folded.view(self.as_of, Some(&self.read)).table_in_space(space) {
                Some(table) => Shape::Exact(table),
                None => later().map_or(Shape::Unknown, Shape::Later),
            }
        };
        self.by_space.entry(space).or_insert_with(find).clone()
    }
}
