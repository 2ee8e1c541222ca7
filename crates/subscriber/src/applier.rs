//! Turns the changes of the publisher's transactions into writes.

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use wakeline_catalog::{Object, SubscribedTable, SyncState, Table, TwoPhaseState};
use wakeline_decode::definitions::Notice;
use wakeline_engine::{LockMode, Transaction};
use wakeline_pgclient::malformed;
use wakeline_sql::ApplySession;
use wakeline_sql::subscriptions::Conflict;
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState};

use crate::catalog::{origin_name, subscribed_table, table_named};
use crate::follow::follow;
use crate::message::{Change, Content, RemoteRelation, RemoteXid, RowChange};
use crate::publisher::Quirks;
use crate::target::{LastWriter, Target};
use crate::worker::Job;
use crate::{conflict, create_tables, ddl};

/// Which tables a transaction is applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The tables whose copy ends at or before this position, where the transaction finishes.
    CopiedBefore(Lsn),
    /// All tables, for a transaction that has not committed yet. Anything unusual is an error, so
    /// that the attempt is abandoned.
    Speculative,
    /// Only the table that a sync worker has copied.
    Table(Oid),
    Nothing,
}

struct Relation {
    remote: Arc<RemoteRelation>,
    /// The local table of that name, and its `pg_subscription_rel` entry. Both are cached until the
    /// catalog changes after `as_of`.
    local: Option<(Arc<Table>, Option<Arc<SubscribedTable>>)>,
    as_of: Option<CommitNo>,
    target: Option<Target>,
    /// The number of the last transaction that touched the table, and whether that transaction is
    /// applied to it.
    last_decision: (u64, bool),
}

impl Relation {
    fn new(remote: Arc<RemoteRelation>) -> Relation {
        Relation { remote, local: None, as_of: None, target: None, last_decision: (0, false) }
    }
}

/// The relation messages received so far, by the publisher's table id.
pub(crate) struct Descriptions(Vec<(Oid, Arc<RemoteRelation>)>);

pub(crate) struct Applier<'a> {
    job: &'a Job,
    pub sql: Box<dyn ApplySession>,
    quirks: Quirks,
    /// Rows that the subscription committed after this are marked with its origin.
    marks_rows_after: CommitNo,
    relations: HashMap<Oid, Relation>,
    /// The number of the current transaction, counting from 1.
    transaction_number: u64,
    pub scope: Scope,
    xid: RemoteXid,
    finish: Option<Lsn>,
    /// The number of changes applied.
    pub applied: u64,
}

impl<'a> Applier<'a> {
    pub fn new(job: &'a Job, quirks: Quirks) -> Result<Applier<'a>> {
        let engine = job.engine();
        let origin = job.subscription.origin;
        let origin = engine.current_catalog().object(origin).and_then(Object::into_origin);
        let marks_rows_after = origin.and_then(|origin| origin.marks_rows_after);
        Ok(Applier {
            job,
            sql: job.open_session()?,
            quirks,
            marks_rows_after: marks_rows_after.unwrap_or_else(|| engine.positions().visible()),
            relations: HashMap::default(),
            transaction_number: 0,
            scope: Scope::Nothing,
            xid: RemoteXid::default(),
            finish: None,
            applied: 0,
        })
    }

    pub fn begin(&mut self, scope: Scope, xid: RemoteXid, finish: Option<Lsn>) {
        self.transaction_number += 1;
        self.scope = scope;
        self.xid = xid;
        self.finish = finish;
    }

    pub fn descriptions(&self) -> Descriptions {
        Descriptions(self.relations.iter().map(|(id, each)| (*id, each.remote.clone())).collect())
    }

    /// Goes back to earlier relation messages, and drops everything cached for them.
    pub fn restore(&mut self, Descriptions(all): Descriptions) {
        self.relations = all.into_iter().map(|(id, remote)| (id, Relation::new(remote))).collect();
    }

    #[inline]
    pub fn apply(&mut self, transaction: &Rc<Transaction>, content: Content<'_>) -> Result<()> {
        let change = content.parse()?;
        let relation = if let Change::Row(id, _) = change { Some(id) } else { None };
        self.change(transaction, change).map_err(|error| self.explain(error, content, relation))
    }

    fn change(&mut self, transaction: &Rc<Transaction>, change: Change<'_>) -> Result<()> {
        match change {
            Change::Relation(id, remote) => {
                if self.relations.get(&id).is_none_or(|known| *known.remote != remote) {
                    self.relations.insert(id, Relation::new(Arc::new(remote)));
                }
                Ok(())
            }
            _ if self.scope == Scope::Nothing => Ok(()),
            Change::Row(id, change) => loop {
                match self.write(transaction, id, change) {
                    Err(error) if self.relax(transaction, id, &error)? => {}
                    outcome => return outcome,
                }
            },
            Change::Truncate { relations, restart_identity, .. } => {
                self.truncate(transaction, &relations, restart_identity)
            }
            Change::Notice(notice) => self.apply_notice(transaction, &notice),
            Change::Type { .. } | Change::Message { .. } => Ok(()),
        }
    }

    fn apply_notice(&mut self, transaction: &Rc<Transaction>, notice: &Notice) -> Result<()> {
        let start_again = || Err(Error::new(SqlState::QUERY_CANCELED, "a definition has changed"));
        match (self.scope, notice) {
            (Scope::Speculative, _) => return start_again(),
            // The apply worker must make this change, and the table is then copied again.
            (Scope::Table(id), Notice::Table { old: Some(old), .. }) => {
                let database = transaction.database();
                let named =
                    transaction.catalog(|all| table_named(all, database, &old.schema, &old.name));
                return if named.is_some_and(|table| table.id == id) {
                    start_again()
                } else {
                    Ok(())
                };
            }
            (Scope::Table(_), _) => return Ok(()),
            _ => ddl::follow(self.job, &mut *self.sql, transaction, notice)?,
        }
        if matches!(notice, Notice::Table { .. } | Notice::Type { .. }) {
            self.restore(self.descriptions());
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, error: Error, content: Content<'_>, relation: Option<Oid>) -> Error {
        let remote = relation.and_then(|id| self.relations.get(&id)).map(|known| &known.remote);
        let relation = remote.map(|it| format!(" for replication target relation \"{it}\""));
        let column = error.column.as_ref().map(|[.., name]| format!(" column \"{name}\""));
        let finish = self.finish.map(|finish| format!(", finished at {finish}"));
        let [relation, column, finish] = [relation, column, finish].map(Option::unwrap_or_default);
        error.context(format!(
            "processing remote data for replication origin \"{}\" during message type \"{}\"{relation}{column} in transaction {}{finish}",
            origin_name(self.job.subscription.id),
            content.kind(),
            self.xid
        ))
    }

    fn write(
        &mut self,
        transaction: &Rc<Transaction>,
        id: Oid,
        change: RowChange<'_>,
    ) -> Result<()> {
        let job = self.job;
        let is_speculative = self.scope == Scope::Speculative;
        let marks_rows_after = self.marks_rows_after;
        let Some(target) = self.target(transaction, id)? else { return Ok(()) };
        let explain_clash = |cause: Error, exists: Conflict, target: &Target| {
            if cause.code != SqlState::UNIQUE_VIOLATION || is_speculative {
                return cause;
            }
            match conflict::existing(exists, transaction, target, &cause) {
                Ok((conflict, error)) => {
                    job.shared().count_conflict(conflict);
                    error
                }
                Err(error) => error,
            }
        };
        let (writer, missing, differs) = match change {
            RowChange::Insert { new } => {
                target.read_new(new)?;
                if target.has_unique_index {
                    transaction.begin_statement();
                }
                let inserted = target.insert(transaction);
                inserted.map_err(|cause| explain_clash(cause, Conflict::InsertExists, target))?;
                self.applied += 1;
                return Ok(());
            }
            RowChange::Update { old, new } => {
                target.read_new(new)?;
                target.read_old(old)?;
                let updated = target.update(transaction);
                let writer = updated
                    .map_err(|cause| explain_clash(cause, Conflict::UpdateExists, target))?;
                (writer, Conflict::UpdateMissing, Conflict::UpdateOriginDiffers)
            }
            RowChange::Delete { old } => {
                target.read_old(Some(old))?;
                let writer = target.delete(transaction)?;
                (writer, Conflict::DeleteMissing, Conflict::DeleteOriginDiffers)
            }
        };
        // A row without an origin may be this subscription's, from before it began to mark rows.
        let is_other_origin = |writer: &LastWriter| match writer.origin {
            Some(origin) => origin != job.subscription.origin,
            None => writer.commit > marks_rows_after,
        };
        let conflict = match writer {
            None => Some((missing, conflict::missing(missing, target))),
            Some(writer) if is_other_origin(&writer) => {
                Some((differs, conflict::overwritten(differs, transaction, target, writer.origin)))
            }
            Some(_) => None,
        };
        match conflict {
            // A speculative apply may be abandoned and repeated, so it must not count conflicts.
            Some((_, report)) if is_speculative => return Err(report),
            Some((conflict, report)) => {
                job.shared().count_conflict(conflict);
                tracing::warn!("{report}");
            }
            None => {}
        }
        self.applied += u64::from(writer.is_some());
        Ok(())
    }

    /// Loosens a column of a table that the subscription created. Returns whether the change that
    /// failed with `error` can now be retried.
    #[cold]
    fn relax(&mut self, transaction: &Rc<Transaction>, id: Oid, error: &Error) -> Result<bool> {
        let Some(relation) = self.relations.get_mut(&id) else { return Ok(false) };
        let Some((table, Some(entry))) = &relation.local else { return Ok(false) };
        let relaxed =
            entry.created && create_tables::relax(&mut *self.sql, transaction, table, error)?;
        *relation = Relation::new(relation.remote.clone());
        Ok(relaxed)
    }

    fn truncate(
        &mut self,
        transaction: &Rc<Transaction>,
        ids: &[Oid],
        restart: bool,
    ) -> Result<()> {
        let mut tables = Vec::new();
        for id in ids {
            let Some(target) = self.target(transaction, *id)? else { continue };
            let locked = transaction.lock_object(target.table.id, LockMode::AccessExclusive)?;
            tables.extend(locked.and_then(|object| object.into_table()));
            self.relations.entry(*id).and_modify(|it| *it = Relation::new(it.remote.clone()));
        }
        tables.sort_by_key(|table| table.id);
        tables.dedup_by_key(|table| table.id);
        self.applied += tables.len() as u64;
        if tables.is_empty() { Ok(()) } else { transaction.truncate(&tables, restart, false) }
    }

    /// The target for changes to relation `id`, or `None` if they are skipped. Only a transaction's
    /// first change to a table does the look-up.
    #[inline]
    fn target(&mut self, transaction: &Rc<Transaction>, id: Oid) -> Result<Option<&mut Target>> {
        let Some(relation) = self.relations.get_mut(&id) else {
            return Err(malformed(format_args!("a change to relation {id} before describing it")));
        };
        if relation.last_decision.0 != self.transaction_number {
            let wanted = relation.lock_if_applied(self.job, self.scope, transaction)?;
            if wanted {
                relation.bind(self.job, self.quirks, &mut *self.sql, transaction)?;
            }
            relation.last_decision = (self.transaction_number, wanted);
            // Do not cache this transaction's own DDL, which is lost if the transaction is prepared
            // and then rolled back.
            if transaction.settled_catalog().is_none() {
                relation.as_of = None;
            }
        }
        Ok(relation.target.as_mut().filter(|_| relation.last_decision.1))
    }
}

impl Relation {
    /// Refreshes `local` if the catalog has changed, and returns the table's id.
    fn look_up(&mut self, job: &Job, transaction: &Transaction) -> Option<Oid> {
        let engine = job.engine();
        if self.as_of.is_none_or(|as_of| as_of < engine.catalog().last_change()) {
            let subscription = &job.subscription;
            let remote = &self.remote;
            self.as_of = Some(engine.positions().visible());
            self.local = transaction.catalog(|catalog| {
                let table =
                    table_named(catalog, subscription.database, &remote.schema, &remote.name)?;
                let entry = subscribed_table(catalog, subscription.id, table.id);
                Some((table, entry))
            });
        }
        self.local.as_ref().map(|(table, _)| table.id)
    }

    /// Returns whether the transaction is applied to this table, and locks the table if so.
    fn lock_if_applied(
        &mut self,
        job: &Job,
        scope: Scope,
        transaction: &Transaction,
    ) -> Result<bool> {
        let mut locked = None;
        loop {
            let found = self.look_up(job, transaction);
            match found.filter(|_| found != locked) {
                _ if !self.is_within(job, scope)? => return Ok(false),
                // Loop again, because another table may take the name during the wait for the lock.
                Some(id) => transaction.lock_id(id, LockMode::RowExclusive)?,
                None => return Ok(true),
            }
            locked = found;
        }
    }

    fn is_within(&self, job: &Job, scope: Scope) -> Result<bool> {
        let options = &job.subscription.options;
        let refuse = |what: &str| {
            let message = format!("logical replication target relation \"{}\" {what}", self.remote);
            Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
        };
        match (scope, &self.local) {
            (Scope::Nothing, _) => Ok(false),
            (Scope::Table(id), local) => {
                Ok(local.as_ref().is_some_and(|(table, _)| table.id == id))
            }
            (Scope::Speculative, Some((_, Some(entry)))) if entry.state == SyncState::Ready => {
                Ok(true)
            }
            (Scope::Speculative, _) => refuse("is not ready"),
            (Scope::CopiedBefore(finish), Some((_, entry))) => Ok(entry
                .as_ref()
                .is_some_and(|entry| entry.state.is_copied() && entry.position <= Some(finish))),
            // The table will be created and copied, and the copy will include this change.
            (_, None) if options.makes_tables() && options.two_phase != TwoPhaseState::Enabled => {
                job.shared().set_flag(&job.shared().lacks_table);
                Ok(false)
            }
            (_, None) => refuse("does not exist").map_err(|error| {
                error.hint("Create it, and run ALTER SUBSCRIPTION ... REFRESH PUBLICATION.")
            }),
        }
    }

    fn bind(
        &mut self,
        job: &Job,
        quirks: Quirks,
        sql: &mut dyn ApplySession,
        transaction: &Rc<Transaction>,
    ) -> Result<()> {
        let Some((table, _)) = &mut self.local else { return Ok(()) };
        if self.target.as_ref().is_some_and(|target| target.is_current(transaction, table)) {
            return Ok(());
        }
        if job.subscription.options.makes_tables() {
            *table = follow(job, sql, transaction, table, &self.remote)?;
        }
        self.target = Some(Target::new(transaction, table.clone(), &self.remote, quirks, sql)?);
        Ok(())
    }
}
