//! Creating, copying and dropping databases.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use wakeline_catalog::{Database, Object, Sequence, TEMPLATE0, Table};
use wakeline_settings::SynchronousCommit;
use wakeline_types::{Backend, Error, Oid, Result, SqlState, WaitEvent, world};
use wakeline_wal::Change;

use super::transaction::{Transaction, TransactionOptions};
use crate::lifecycle::FIRST_USER_ID;
use crate::lock::LockMode;

/// How long a database's connections that are already leaving are waited for.
const LEAVING_TIME: Duration = Duration::from_secs(5);

fn in_use(message: String) -> Error {
    Error::new(SqlState::OBJECT_IN_USE, message)
}

impl Transaction {
    pub fn create_database(&self, name: &str, owner: Oid) -> Result<()> {
        self.create(Object::Database(Arc::new(Database::new(self.new_id()?, name, owner))))
    }

    /// Creates `database` with the objects and rows of `template`, and commits that at once. A
    /// transaction's rows are all of one database, so the copy is a transaction of its own.
    pub fn create_database_from(
        &self,
        database: Database,
        template: &Database,
        level: SynchronousCommit,
    ) -> Result<()> {
        let copy = Transaction::begin(
            &self.manager,
            &self.backend,
            database.id,
            TransactionOptions::default(),
        );
        copy.set_lock_timeout(self.lock_timeout.get());
        copy.create(Object::Database(Arc::new(database)))?;
        let is_in_template = |it: &Object| it.database() == template.id && it.id() != template.id;
        let contents =
            || self.catalog(|catalog| catalog.objects()).into_iter().filter(is_in_template);
        // An empty template is copied whoever is connected to it.
        if template.id != TEMPLATE0 && contents().next().is_some() {
            // New connections wait for this lock.
            self.lock_id(template.id, LockMode::AccessExclusive)?;
            let name = format!("source database \"{}\"", template.name);
            self.wait_until_unused(template.id, &name, "End their connections first.")?;
            copy.adopt_contents(template.id, contents().collect())?;
        }
        copy.commit(level)
    }

    fn adopt_contents(&self, template: Oid, mut contents: Vec<Object>) -> Result<()> {
        let temporary = contents.iter().filter(|it| !it.is_streamed() && !is_unlogged(it));
        let left_out: Vec<Oid> = temporary.map(Object::id).collect();
        contents.retain(|it| match it {
            Object::Comment(comment) => {
                comment.subject.object != template && !left_out.contains(&comment.subject.object)
            }
            other => !left_out.contains(&other.id()),
        });
        if contents.iter().any(|it| matches!(it, Object::Table(table) if table.mirror.is_some())) {
            return Err(Error::unsupported("a relay's database as a template"));
        }
        let new_ids = self.new_ids_for(template, &contents)?;
        let replace = |id| new_ids.get(&id).copied().unwrap_or(id);
        // Schemas come first, since whatever is put in one must find it.
        contents.sort_by_key(|object| !matches!(object, Object::Schema(_)));
        for original in contents {
            let Some(copy) = original.clone().renumbered(replace) else { continue };
            self.define_as_it_is(copy.clone(), false)?;
            match (original, copy) {
                (Object::Table(from), Object::Table(to)) => self.copy_rows(&from, &to)?,
                (Object::Sequence(from), Object::Sequence(to)) => self.copy_counter(&from, &to)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// A new id for each that `contents` hold of their own. They keep their order, in which objects
    /// are listed.
    fn new_ids_for(&self, template: Oid, contents: &[Object]) -> Result<HashMap<Oid, Oid>> {
        let found = std::cell::RefCell::new(std::collections::BTreeSet::new());
        for object in contents {
            object.clone().renumbered(|id| {
                found.borrow_mut().insert(id);
                id
            });
        }
        let mut new_ids = HashMap::from([(template, self.database)]);
        for id in
            found.into_inner().into_iter().filter(|id| *id >= FIRST_USER_ID && *id != template)
        {
            // Each gets a pair, as a type needs one.
            new_ids.insert(id, self.new_type_id()?);
        }
        Ok(new_ids)
    }

    fn copy_rows(&self, from: &Arc<Table>, to: &Table) -> Result<()> {
        let (mut rows, mut values) = (self.scan_latest(from), Vec::new());
        while rows.next_row(&mut values)?.is_some() {
            self.add_row(to, &values, true)?;
        }
        Ok(())
    }

    fn copy_counter(&self, from: &Sequence, to: &Sequence) -> Result<()> {
        let state = self.sequence_state(from);
        self.set_value(to, state.last_value, state.is_called)
    }

    /// Returns whether there was one. `force` ends its connections rather than fail.
    pub fn drop_database(&self, name: &str, force: bool) -> Result<bool> {
        self.prepare_to_change_catalog()?;
        let Some(database) = self.catalog(|catalog| catalog.database_named(name)) else {
            return Ok(false);
        };
        let id = database.id;
        if database.is_template || database.is_built_in_template() {
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, "cannot drop a template database"));
        }
        if id == self.database {
            return Err(in_use("cannot drop the currently open database".into()));
        }
        // New connections wait for this lock, so the count below can only fall.
        if self.lock_object(id, LockMode::AccessExclusive)?.is_none() {
            return Ok(false);
        }
        self.require_no_replication(id, name)?;
        for backend in self.manager.backends.in_database(id).iter().filter(|_| force) {
            backend.terminate(Backend::administrator_command());
        }
        let hint = "End their connections, or add WITH (FORCE).";
        self.wait_until_unused(id, &format!("database \"{name}\""), hint)?;
        if self.manager.log.prepared_transactions().iter().any(|prepared| prepared.database == id) {
            return Err(in_use(format!(
                "database \"{name}\" is being used by prepared transactions"
            ))
            .hint("Commit them or roll them back. pg_prepared_xacts lists them."));
        }
        self.record(&Change::Remove { database: id, object: id }).map(|()| true)
    }

    fn require_no_replication(&self, id: Oid, name: &str) -> Result<()> {
        let objects = self.catalog(|catalog| catalog.objects()).into_iter();
        if objects.filter_map(Object::into_subscription).any(|each| each.database == id) {
            return Err(in_use(format!(
                "database \"{name}\" is being used by logical replication subscription"
            )));
        }
        let slots = self.manager.slots.list();
        if slots.iter().any(|slot| slot.state.database() == Some(id) && slot.active_pid.is_some()) {
            return Err(in_use(format!(
                "database \"{name}\" is used by an active logical replication slot"
            )));
        }
        Ok(())
    }

    /// Waits briefly until no other backend is connected to a database, which the error calls `what`.
    pub fn wait_until_unused(&self, id: Oid, what: &str, hint: &str) -> Result<()> {
        let backends = &self.manager.backends;
        let _subscription = backends.left().subscribe(self.backend.latch());
        let deadline = world::now() + LEAVING_TIME;
        while backends.in_database(id).iter().any(|other| other.pid != self.backend.pid) {
            if world::now() >= deadline {
                return Err(in_use(format!("{what} is being accessed by other users")).hint(hint));
            }
            self.backend.sleep(WaitEvent::new("Lock", "object"), Some(deadline))?;
        }
        Ok(())
    }
}

fn is_unlogged(object: &Object) -> bool {
    matches!(object, Object::Table(table) if table.is_unlogged)
}
