//! Writes mirrors and relayed publications into the catalog.

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{
    CopyState, Filter, Mirror, Object, Placement, Publication, PublishedIn, RelayedPublication,
    ReplicaIdentity, SUPERUSER_ID, Securable, Subscription, Table, View, derived_name,
};
use wakeline_engine::{LockMode, Transaction};
use wakeline_expr::{Comparison, ExprKind};
use wakeline_sql::Statements;
use wakeline_types::{Error, Oid, Result, SqlState};

use super::shape::{NO_ID, mirror, mirror_mut};
use super::survey::{Slot, SourcePublication, SourceTable};
use crate::catalog::table_named;
use crate::create_tables::create_schema;

const NOT_COPIED: &str = "it has not been copied yet";

/// Only the holder of the [turn](super::session::Turn) edits, once the relay is running.
pub(super) struct Editor<'a> {
    pub sql: &'a mut dyn Statements,
    pub transaction: &'a Rc<Transaction>,
    pub subscription: &'a Subscription,
}

/// Marks the copy as one that must be made again. The first reason is kept.
pub(super) fn mark_stale(table: &mut Table, reason: &str) {
    let own = mirror_mut(table);
    if !own.state.is_stale() {
        own.state = CopyState::Stale(reason.to_owned());
    }
}

impl Editor<'_> {
    pub fn catalog<T>(&self, read: impl FnOnce(View<'_>) -> T) -> T {
        self.transaction.catalog(read)
    }

    pub fn mirrors(&self) -> Vec<Arc<Table>> {
        self.catalog(|catalog| catalog.mirrors(self.subscription.id))
    }

    pub fn table(&self, id: Oid) -> Option<Arc<Table>> {
        self.catalog(|catalog| catalog.object(id)).and_then(Object::into_table)
    }

    /// The mirror of the source's table `id`, or a new one that has not been saved. It is given the
    /// name that the table has there.
    pub fn mirror_for(&self, id: Oid, schema: &str, name: &str) -> Result<Table> {
        let database = self.subscription.database;
        let known = self.catalog(|catalog| {
            let is_unrecognised =
                |it: &Arc<Table>| it.mirror.as_ref().is_some_and(|it| it.source_id.is_none());
            let namesake = || table_named(catalog, database, schema, name).filter(is_unrecognised);
            catalog.mirror_of(self.subscription.id, id).or_else(namesake)
        });
        let mut table = match known {
            Some(known) => {
                Table { schema: schema.to_owned(), name: name.to_owned(), ..Table::clone(&known) }
            }
            None => {
                let state = CopyState::Stale(NOT_COPIED.to_owned());
                let mirror =
                    Mirror { subscription: self.subscription.id, state, ..Mirror::default() };
                let owner = self.subscription.owner;
                let of_database = self.catalog(|catalog| catalog.database(database));
                Table {
                    owner,
                    acl: of_database
                        .and_then(|it| it.initial_acl(Securable::Table, owner, Some(schema))),
                    mirror: Some(mirror.into()),
                    ..Table::new(
                        self.transaction.new_id()?,
                        database,
                        schema,
                        name,
                        self.transaction.new_id()?,
                    )
                }
            }
        };
        mirror_mut(&mut table).source_id = Some(id);
        Ok(table)
    }

    /// Stores `table` unless the catalog already has it so. A copy that becomes stale loses its rows.
    pub fn save(&mut self, mut table: Table) -> Result<Arc<Table>> {
        self.complete_keys(&mut table)?;
        let old = self.table(table.id);
        if let Some(old) = old.as_ref().filter(|old| ***old == table) {
            return Ok(old.clone());
        }
        // A user may be changing the owner or the privileges.
        if let Some(Object::Table(now)) =
            self.transaction.lock_object(table.id, LockMode::AccessExclusive)?
        {
            (table.owner, table.acl) = (now.owner, now.acl.clone());
        }
        if let CopyState::Stale(reason) = &mirror(&table).state
            && old.is_some_and(|old| old.mirror.as_ref().is_none_or(|it| !it.state.is_stale()))
        {
            let name = table.name.escape_debug();
            tracing::info!("the relay will copy table \"{name}\" again, because {reason}");
            table.space = self.transaction.new_id()?;
        }
        self.provide_schemas(&table)?;
        self.free_name(&table)?;
        let table = Arc::new(table);
        self.transaction.define_for_relay(Object::Table(table.clone())).map(|()| table)
    }

    pub fn remove(&self, id: Oid) -> Result<()> {
        let found = self.transaction.lock_object(id, LockMode::AccessExclusive)?;
        found.map_or(Ok(()), |object| self.transaction.remove_for_relay(&object))
    }

    fn holder_of(&self, schema: &str, name: &str) -> Option<Object> {
        self.catalog(|catalog| catalog.relation(self.subscription.database, schema, name))
    }

    /// Gives new keys their ids, and another name to a key whose own is still taken here.
    fn complete_keys(&self, table: &mut Table) -> Result<()> {
        let (id, schema, table_name) = (table.id, table.schema.clone(), table.name.clone());
        let primary = table.primary_key.iter_mut().map(|key| (&mut key.id, None, &mut key.name));
        let others =
            table.indexes.iter_mut().map(|it| (&mut it.id, Some(&mut it.space), &mut it.name));
        let mut identity = NO_ID;
        for (key, space, name) in primary.chain(others) {
            for unset in [&mut *key].into_iter().chain(space).filter(|id| **id == NO_ID) {
                *unset = self.transaction.new_id()?;
            }
            if *name == table_name || self.holder_of(&schema, name).is_some_and(|it| it.id() != id)
            {
                *name = derived_name(&[name], &key.to_string());
            }
            identity = *key;
        }
        if let ReplicaIdentity::Index(index) = &mut table.replica_identity {
            *index = identity;
        }
        Ok(())
    }

    fn provide_schemas(&mut self, table: &Table) -> Result<()> {
        let foreign = table.columns.iter().filter_map(|column| column.foreign.as_deref());
        let of_types = foreign.flat_map(|it| it.all()).map(|ty| &ty.schema);
        let is_system =
            |schema: &&String| schema.starts_with("pg_") || *schema == "information_schema";
        let mut schemas = of_types.chain([&table.schema]).filter(|schema| !is_system(schema));
        schemas.try_for_each(|schema| create_schema(self.sql, self.transaction, schema))
    }

    /// Takes the name of `table` from another mirror, which the source has renamed or dropped since.
    /// A survey will tell which.
    fn free_name(&mut self, table: &Table) -> Result<()> {
        match self.holder_of(&table.schema, &table.name).filter(|it| it.id() != table.id) {
            None => Ok(()),
            Some(Object::Table(other)) if other.mirror.is_some() => {
                let mut other = Table::clone(&other);
                let set_aside = derived_name(&[&table.name], &format!("replaced_{}", other.id));
                let primary = other.primary_key.iter_mut().map(|key| &mut key.name);
                let keys = primary.chain(other.indexes.iter_mut().map(|index| &mut index.name));
                let names = keys.chain([&mut other.name]).filter(|name| **name == table.name);
                names.for_each(|name| name.clone_from(&set_aside));
                self.save(other).map(drop)
            }
            Some(other) => {
                let message = format!(
                    "the source publishes table \"{}.{}\", but a {} of the relay's own has that name",
                    table.schema,
                    table.name,
                    other.kind_name()
                );
                Err(Error::new(SqlState::DUPLICATE_TABLE, message)
                    .hint("Rename it or drop it here."))
            }
        }
    }

    /// The places that `source` has in the publications. `table` must have the columns of `source`.
    pub fn places_of(&mut self, table: &Table, source: &SourceTable) -> Vec<PublishedIn> {
        let takes_all = self.subscription.publications.len() == 1;
        let mut places = Vec::new();
        for place in &source.places {
            places.push(PublishedIn {
                publication: place.publication.clone(),
                fingerprint: place.fingerprint,
                filter: place.filter.as_ref().and_then(|text| self.compile(table, source, text)),
                filter_text: place.filter.clone(),
                takes_all,
            });
        }
        places
    }

    /// The filter, if it would give here what it gives on the source.
    fn compile(&mut self, table: &Table, source: &SourceTable, text: &str) -> Option<Filter> {
        let filter = self.sql.row_filter(self.transaction, table, text).ok()?;
        let is_foreign = |position: &usize| table.columns[*position].foreign.is_some();
        let is_collated = |position: &usize| matches!(source.columns.get(*position), Some(Slot::Published(it)) if !it.sorts_by_bytes);
        let follows_collation = filter.condition.load().ok()?.any(&mut |kind| match kind {
            ExprKind::Compare(Comparison::Equal | Comparison::NotEqual, _) => false,
            ExprKind::Compare(_, operands) => {
                operands[0].ty.category() == wakeline_value::Category::String
            }
            ExprKind::Extreme(..) => true,
            ExprKind::Call(function, _) => {
                let name = function.signature.name;
                matches!(name, "lower" | "upper" | "initcap") || name.ends_with("~*")
            }
            _ => false,
        });
        let differs = filter.columns.iter().any(is_foreign)
            || follows_collation && filter.columns.iter().any(is_collated);
        (!differs).then_some(filter)
    }

    /// Gives the relay the publications that it relays, and no others that stand for the source's.
    /// One that the source lacks keeps what it had.
    pub fn save_publications(&mut self, surveyed: &[SourcePublication]) -> Result<()> {
        let Subscription { id: subscription, database, publications: names, .. } =
            self.subscription;
        for name in names {
            let old = self.catalog(|catalog| catalog.publication_named(*database, name));
            let mut new = match &old {
                Some(old) => Publication::clone(old),
                None => Publication::new(self.transaction.new_id()?, *database, name, SUPERUSER_ID),
            };
            let source = surveyed.iter().find(|publication| publication.name == *name);
            let is_for_all_tables =
                source.map_or(new.is_for_all_tables(), |it| it.is_for_all_tables);
            new.relayed =
                Some(RelayedPublication { subscription: *subscription, is_for_all_tables });
            (new.tables, new.schemas) = (None, Vec::new());
            if let Some(source) = source {
                (new.actions, new.via_partition_root) = (source.actions, source.via_partition_root);
                new.generated_columns = source.generated_columns;
            }
            if old.as_deref() != Some(&new) {
                self.transaction.lock_id(new.id, LockMode::AccessExclusive)?;
                self.transaction.define_for_relay(Object::Publication(Arc::new(new)))?;
            }
        }
        let all = self
            .catalog(|catalog| catalog.objects())
            .into_iter()
            .filter_map(Object::into_publication);
        let is_ours =
            |it: &Arc<Publication>| it.relayed.is_some_and(|it| it.subscription == *subscription);
        all.filter(is_ours)
            .filter(|it| !names.contains(&it.name))
            .try_for_each(|it| self.remove(it.id))
    }

    /// Makes a mirror of a table that an earlier release kept by applying changes to it.
    pub fn convert(&mut self, old: &Table) -> Result<()> {
        let identity =
            old.live_columns().map(|(position, _)| position).filter(|it| old.identifies(*it));
        let places = self.subscription.publications.iter().map(|name| PublishedIn::unsure(name));
        let mirror = Mirror {
            subscription: self.subscription.id,
            identity: identity.collect(),
            state: CopyState::Stale("an earlier release made its copy".to_owned()),
            placement: Placement::ByHash(Vec::new()),
            publications: places.collect(),
            ..Mirror::default()
        };
        let table = Table {
            mirror: Some(mirror.into()),
            indexes: Vec::new(),
            checks: Vec::new(),
            ..old.clone()
        };
        self.save(table).map(drop)
    }
}
