//! Changing the catalog. The caller has opened what it alters or drops with `AccessExclusive`.

use std::sync::Arc;

use wakeline_catalog::{Handle, MAX_COLUMNS, Object, PUBLIC, PUBLIC_ID, Part, Sequence, Table};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;
use wakeline_wal::Change;

use super::transaction::Transaction;
use crate::lock::{LockMode, Target};

pub fn undefined_schema(name: &str) -> Error {
    Error::new(SqlState::INVALID_SCHEMA_NAME, format!("schema \"{name}\" does not exist"))
}

fn name_taken(handle: &Handle) -> Error {
    let (code, noun, name) = match handle {
        Handle::Database(name) => (SqlState::DUPLICATE_DATABASE, "database", name.as_str()),
        Handle::Schema { name, .. } => (SqlState::DUPLICATE_SCHEMA, "schema", name.as_str()),
        Handle::Relation { name, .. } => (SqlState::DUPLICATE_TABLE, "relation", name.as_str()),
        Handle::Role(name) => (SqlState::DUPLICATE_OBJECT, "role", name.as_str()),
        Handle::Publication { name, .. } => {
            (SqlState::DUPLICATE_OBJECT, "publication", name.as_str())
        }
        Handle::Subscription { name, .. } => {
            (SqlState::DUPLICATE_OBJECT, "subscription", name.as_str())
        }
        Handle::Type { name, .. } => (SqlState::DUPLICATE_OBJECT, "type", name.as_str()),
        Handle::Extension { name, .. } => (SqlState::DUPLICATE_OBJECT, "extension", name.as_str()),
        Handle::Origin(name) => (SqlState::UNIQUE_VIOLATION, "replication origin", name.as_str()),
        Handle::Space(_)
        | Handle::Part(_)
        | Handle::SubscribedTable { .. }
        | Handle::Mirror { .. } => (SqlState::INTERNAL_ERROR, "id", ""),
    };
    Error::new(code, format!("{noun} \"{name}\" already exists"))
}

impl Transaction {
    /// An id for a new object, a table's space or a sequence's counter.
    pub fn new_id(&self) -> Result<Oid> {
        self.manager.log.counters().take_object_id()
    }

    /// An id for a new type. The next one is taken too, for its array type.
    pub fn new_type_id(&self) -> Result<Oid> {
        let mut id = self.new_id()?;
        loop {
            match self.new_id()? {
                next if next.0 == id.0 + 1 => return Ok(id),
                next => id = next,
            }
        }
    }

    /// Adds an object. Fails if its name is taken, after waiting for anyone about to take it.
    pub fn create(&self, object: Object) -> Result<()> {
        self.lock(Target::Object(object.id()), LockMode::AccessExclusive, self.wait_policy())?;
        self.define(object, false)
    }

    /// Gives an object a new version, which may rename it. A table's columns keep their places and
    /// types, and its key stays: for those, use [`rewrite`](Self::rewrite).
    pub fn alter(&self, object: Object) -> Result<()> {
        self.define(object, true)
    }

    pub(super) fn prepare_to_change_catalog(&self) -> Result<()> {
        self.require_writable("DDL")?;
        self.xid().map(drop)
    }

    fn define(&self, object: Object, replaces: bool) -> Result<()> {
        self.prepare_to_change_catalog()?;
        let before = self.catalog(|catalog| catalog.object(object.id()));
        before.iter().try_for_each(|old| self.require_not_relayed(old, Some(&object)))?;
        self.hold_referenced(&object, before.as_ref())?;
        self.store_template(object.database())?;
        self.define_as_it_is(object.clone(), replaces)?;
        before.map_or(Ok(()), |_| self.remove_comments(object.id(), |part| !object.has(part)))
    }

    /// Keeps the objects that `object` has come to depend on from being dropped.
    fn hold_referenced(&self, object: &Object, before: Option<&Object>) -> Result<()> {
        if matches!(object, Object::Publication(_) | Object::Comment(_)) {
            return Ok(());
        }
        let known = before.map(Object::related).unwrap_or_default();
        for id in object.related().into_iter().filter(|id| !known.contains(id)) {
            match self.lock_object(id, LockMode::AccessShare)? {
                None => {
                    let message =
                        format!("an object that \"{}\" needs has been dropped", object.name());
                    return Err(Error::new(SqlState::UNDEFINED_OBJECT, message));
                }
                Some(Object::Table(table)) if table.mirror.is_some() => {
                    return Err(Error::unsupported("an object that depends on a mirrored table")
                        .detail("The relay's source may change or drop the table at any time."));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Stores a built-in template before the first change to it or in it.
    pub fn store_template(&self, id: Oid) -> Result<()> {
        let unstored = self.catalog(|it| it.database(id).filter(|_| it.object(id).is_none()));
        unstored.map_or(Ok(()), |template| self.define_as_it_is(Object::Database(template), false))
    }

    pub(super) fn remove_comments(
        &self,
        object: Oid,
        is_gone: impl Fn(Part) -> bool,
    ) -> Result<()> {
        let comments = self.catalog(|catalog| catalog.comments_on(object));
        comments.iter().filter(|comment| is_gone(comment.subject.part)).try_for_each(|comment| {
            self.record(&Change::Remove { database: comment.database, object: comment.id })
        })
    }

    pub(super) fn define_as_it_is(&self, object: Object, replaces: bool) -> Result<()> {
        self.prepare_to_change_catalog()?;
        if matches!(&object, Object::Table(table) if table.columns.len() > MAX_COLUMNS) {
            return Err(Error::new(
                SqlState::TOO_MANY_COLUMNS,
                format!("tables can have at most {MAX_COLUMNS} columns"),
            ));
        }
        let before = self.catalog(|catalog| catalog.object(object.id()));
        self.claim_names(&object)?;
        if let (Some(Object::Table(old)), Object::Table(new)) = (&before, &object) {
            let mut left = old.spaces().filter(|space| new.spaces().all(|kept| kept != *space));
            left.try_for_each(|space| self.record(&Change::Retire { space }))?;
        }
        self.record(&Change::Define {
            database: object.database(),
            object: object.id(),
            replaces,
            definition: &object.encode(),
        })
    }

    fn claim_names(&self, object: &Object) -> Result<()> {
        if let Some(schema) = object.schema() {
            self.lock_schema(schema, LockMode::AccessShare)?
                .ok_or_else(|| undefined_schema(schema))?;
        }
        let handles = Handle::all_of(object);
        for (place, handle) in handles
            .iter()
            .enumerate()
            .filter(|(_, handle)| !matches!(handle, Handle::Space(_) | Handle::Part(_)))
        {
            let holder = || {
                self.catalog(|catalog| match handle {
                    Handle::Database(name) => catalog.database_named(name).map(|it| it.id),
                    Handle::Schema { database, name } => catalog.schema_id(*database, name),
                    _ => catalog.find(handle.clone()).map(|holder| holder.id()),
                })
            };
            let mut found = holder();
            if found.is_none() {
                self.lock(Target::Name(handle.clone()), LockMode::Exclusive, self.wait_policy())?;
                found = holder();
            }
            if found.is_some_and(|holder| holder != object.id())
                || handles[..place].contains(handle)
            {
                return Err(name_taken(handle));
            }
        }
        Ok(())
    }

    /// Whoever puts a relation in a schema shares its lock, so a drop misses none.
    pub fn lock_schema(&self, name: &str, mode: LockMode) -> Result<Option<Oid>> {
        let handle = Handle::Schema { database: self.database, name: name.to_owned() };
        let is_first_public =
            || name == PUBLIC && self.catalog(|it| it.has_first_public(self.database));
        if is_first_public() {
            // That schema has the same id in every database, so its name is locked instead.
            self.lock(Target::Name(handle.clone()), mode, self.wait_policy())?;
            if is_first_public() {
                return Ok(Some(PUBLIC_ID));
            }
        }
        Ok(self.lock_named(&handle, mode)?.map(|schema| schema.id()))
    }

    /// Locks the object that has a name. After a wait, the name may be another's, or nobody's.
    pub fn lock_named(&self, handle: &Handle, mode: LockMode) -> Result<Option<Object>> {
        let mut locked = None;
        loop {
            match self.catalog(|catalog| catalog.find(handle.clone())) {
                Some(object) if locked != Some(object.id()) => {
                    self.lock(Target::Object(object.id()), mode, self.wait_policy())?;
                    locked = Some(object.id());
                }
                found => return Ok(found),
            }
        }
    }

    /// Locks an id, whether or not any object has it.
    pub fn lock_id(&self, id: Oid, mode: LockMode) -> Result<()> {
        self.lock(Target::Object(id), mode, self.wait_policy())
    }

    /// Locks an object, and returns it as it then is.
    pub fn lock_object(&self, id: Oid, mode: LockMode) -> Result<Option<Object>> {
        self.lock_id(id, mode).map(|()| self.catalog(|catalog| catalog.object(id)))
    }

    /// Drops a locked object that has no storage, and on which nothing depends.
    pub fn remove(&self, object: &Object) -> Result<()> {
        self.prepare_to_change_catalog()?;
        self.require_not_relayed(object, None)?;
        self.remove_comments(object.id(), |_| true)?;
        self.record(&Change::Remove { database: object.database(), object: object.id() })
    }

    /// Drops a table, with its rows and the sequences that its columns own.
    pub fn drop_table(&self, table: &Table) -> Result<()> {
        self.prepare_to_change_catalog()?;
        self.require_not_relayed(&Object::Table(Arc::new(table.clone())), None)?;
        for sequence in self.owned_sequences(table) {
            self.drop_sequence(sequence.id)?;
        }
        self.remove_comments(table.id, |_| true)?;
        self.record(&Change::Remove { database: table.database, object: table.id })?;
        table.spaces().try_for_each(|space| self.record(&Change::Retire { space }))
    }

    pub fn drop_sequence(&self, sequence: Oid) -> Result<()> {
        self.prepare_to_change_catalog()?;
        self.lock(Target::Object(sequence), LockMode::AccessExclusive, self.wait_policy())?;
        self.remove_comments(sequence, |_| true)?;
        self.record(&Change::Remove { database: self.database, object: sequence })
    }

    fn owned_sequences(&self, table: &Table) -> Vec<Arc<Sequence>> {
        let owned = table.live_columns().filter_map(|(_, column)| column.owned_sequence);
        self.catalog(|catalog| owned.filter_map(|id| catalog.object(id)?.into_sequence()).collect())
    }

    /// Gives `table` and its indexes empty spaces.
    fn move_to_new_space(&self, mut table: Table) -> Result<Arc<Table>> {
        for space in
            table.indexes.iter_mut().map(|index| &mut index.space).chain([&mut table.space])
        {
            *space = self.new_id()?;
        }
        let table = Arc::new(table);
        self.alter(Object::Table(table.clone())).map(|()| table)
    }

    /// Empties distinct tables, in constant time.
    pub fn truncate(
        &self,
        tables: &[Arc<Table>],
        restart_identity: bool,
        cascade: bool,
    ) -> Result<()> {
        self.prepare_to_change_catalog()?;
        for table in tables {
            self.move_to_new_space(Table { rewritten: false, ..Table::clone(table) })?;
            for sequence in self.owned_sequences(table).into_iter().filter(|_| restart_identity) {
                self.lock(
                    Target::Object(sequence.id),
                    LockMode::AccessExclusive,
                    self.wait_policy(),
                )?;
                self.alter(Object::Sequence(Arc::new(Sequence {
                    counter: self.new_id()?,
                    ..Sequence::clone(&sequence)
                })))?;
            }
        }
        self.record(&Change::Truncate {
            tables: tables.iter().map(|table| table.id).collect(),
            restart_identity,
            cascade,
        })
    }

    /// Replaces `old` with `new`, copying each row through `convert` and checking it against the
    /// new shape. Consumers see no changes. Returns the table as it now is.
    pub fn rewrite(
        &self,
        old: &Arc<Table>,
        new: Table,
        mut convert: impl FnMut(&mut Vec<Value>) -> Result<()>,
    ) -> Result<Arc<Table>> {
        let (mut rows, mut values) = (self.scan_latest(old), Vec::new());
        let new = self.move_to_new_space(Table { rewritten: true, ..new })?;
        while rows.next_row(&mut values)?.is_some() {
            convert(&mut values)?;
            self.add_row(&new, &values, true)?;
        }
        Ok(new)
    }
}
