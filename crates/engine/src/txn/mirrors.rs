//! Reading and redefining a relay's mirrors.
//!
//! A reader takes no lock on a mirror, so that it cannot hold up the stream. It is given the definition
//! that its snapshot has instead, as it would be on a standby.

use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{CopyState, Object, Table, View};
use wakeline_types::{Error, Oid, Result, SqlState, WaitEvent, world};
use wakeline_wal::Change;

use super::transaction::Transaction;
use crate::lock::LockMode;

/// How long a statement waits for a copy to become current.
const COPY_PATIENCE: Duration = Duration::from_secs(5);
pub(crate) const AWAITING_COPY: WaitEvent = WaitEvent::new("IPC", "RelayCopy");

impl Transaction {
    /// Opens a relation whose rows will be read. A mirror must be current in the statement's snapshot.
    pub fn open_to_read(&self, schema: &str, name: &str) -> Result<Option<Object>> {
        let mut deadline = None;
        loop {
            let table = match self.open(schema, name, LockMode::AccessShare)? {
                Some(Object::Table(table)) if table.mirror.is_some() => table,
                other => return Ok(other),
            };
            let seen = self.manager.positions.visible();
            let may_wait = !self.keeps_snapshot() && !self.has_read();
            if may_wait {
                self.snapshot.replace(Some(self.new_snapshot()));
            }
            let refusal = match self.readable_version(&table) {
                Ok(table) => {
                    self.read_snapshot();
                    self.has_opened_mirror.set(true);
                    return Ok(Some(Object::Table(table)));
                }
                Err(refusal) => refusal,
            };
            let deadline = *deadline.get_or_insert_with(|| world::now() + COPY_PATIENCE);
            if !may_wait || world::now() >= deadline || self.on_standby() && drifts(&table) {
                return Err(refusal);
            }
            let notifiers = self.manager.positions.notifiers();
            let _subscription = notifiers.visible.subscribe(self.backend.latch());
            while self.manager.catalog.last_change() <= seen && world::now() < deadline {
                self.backend.sleep(AWAITING_COPY, Some(deadline))?;
            }
        }
    }

    /// The partitions of a mirrored parent that [`open_to_read`](Self::open_to_read) has returned.
    pub fn partitions_of(&self, parent: &Table) -> Result<Vec<Arc<Table>>> {
        let Some(mirror) = &parent.mirror else { return Ok(Vec::new()) };
        let catalog = self.catalog_of_snapshot();
        let partition = |id: &Oid| {
            let table = catalog.mirror_of(mirror.subscription, *id);
            let table = table.ok_or_else(|| newer_than_snapshot(parent))?;
            table.require_current(self.on_standby()).map(|()| table)
        };
        mirror.partitions.iter().flatten().map(partition).collect()
    }

    fn catalog_of_snapshot(&self) -> View<'_> {
        let snapshot =
            self.snapshot.borrow_mut().get_or_insert_with(|| self.new_snapshot()).commit();
        self.manager.catalog.view(snapshot, None)
    }

    fn readable_version(&self, latest: &Table) -> Result<Arc<Table>> {
        let found = self.catalog_of_snapshot().object(latest.id).and_then(Object::into_table);
        let mut table = found.ok_or_else(|| newer_than_snapshot(latest))?;
        table.require_current(self.on_standby())?;
        self.partitions_of(&table)?;
        // The name and the privileges are the present ones, as they are for any other table.
        let present = (&latest.schema, &latest.name, latest.owner, &latest.acl);
        if (&table.schema, &table.name, table.owner, &table.acl) != present {
            let Table { schema, name, owner, acl, .. } = latest.clone();
            table = Arc::new(Table { schema, name, owner, acl, ..Table::clone(&table) });
        }
        Ok(table)
    }

    /// Creates or replaces a mirror or a relayed publication, which only the relay itself may do. One
    /// that exists must be locked.
    pub fn define_for_relay(&self, object: Object) -> Result<()> {
        let replaces = self.catalog(|catalog| catalog.object(object.id())).is_some();
        self.define_as_it_is(object.clone(), replaces)?;
        self.remove_comments(object.id(), |part| !object.has(part))
    }

    pub fn remove_for_relay(&self, object: &Object) -> Result<()> {
        self.prepare_to_change_catalog()?;
        self.remove_comments(object.id(), |_| true)?;
        self.record(&Change::Remove { database: object.database(), object: object.id() })?;
        let Object::Table(table) = object else { return Ok(()) };
        table.spaces().try_for_each(|space| self.record(&Change::Retire { space }))
    }

    /// Empties locked mirrors, and tells consumers of that as the source told the relay.
    pub fn truncate_for_relay(
        &self,
        tables: &[Arc<Table>],
        restart_identity: bool,
        cascade: bool,
    ) -> Result<()> {
        for table in tables {
            let emptied = Table { space: self.new_id()?, ..Table::clone(table) };
            self.define_for_relay(Object::Table(Arc::new(emptied)))?;
        }
        let tables = tables.iter().map(|table| table.id).collect();
        self.record(&Change::Truncate { tables, restart_identity, cascade })
    }

    /// Fails if a user's change, from `old` to `new` or to nothing, would touch what the relay keeps.
    /// Owners and privileges are the user's, and so is the disposal of what a dropped relay has left.
    pub(super) fn require_not_relayed(&self, old: &Object, new: Option<&Object>) -> Result<()> {
        let is_running = |subscription| self.catalog(|it| it.object(subscription)).is_some();
        match (old, new) {
            (Object::Table(old), _) if let Some(mirror) = &old.mirror => {
                let is_allowed = match new {
                    Some(Object::Table(new)) => {
                        **old
                            == Table { owner: old.owner, acl: old.acl.clone(), ..Table::clone(new) }
                    }
                    _ => !is_running(mirror.subscription),
                };
                if is_allowed { Ok(()) } else { Err(old.read_only_error()) }
            }
            (Object::Publication(old), _) if let Some(relayed) = old.relayed => {
                let is_allowed = match new {
                    Some(Object::Publication(new)) => {
                        **old
                            == wakeline_catalog::Publication { owner: old.owner, ..(**new).clone() }
                    }
                    _ => !is_running(relayed.subscription),
                };
                if is_allowed { Ok(()) } else { Err(old.read_only_error()) }
            }
            _ => Ok(()),
        }
    }
}

fn drifts(table: &Table) -> bool {
    table.mirror.as_ref().is_some_and(|it| it.drifts && it.state == CopyState::Current)
}

fn newer_than_snapshot(table: &Table) -> Error {
    let message =
        format!("the relay's copy of table \"{}\" is newer than the snapshot", table.name);
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint("Take a new snapshot.")
}
