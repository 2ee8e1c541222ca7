//! The rules that SQL adds to the engine's own for each row that is written: generated columns,
//! domains, check constraints and foreign keys.
//!
//! The catalog keeps their text. A session binds it when it first needs it, and again after any change
//! to the catalog.

mod domains;
mod foreign_keys;
mod pending;
mod reference;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_engine::{RowRules, TableWriter, Transaction, describe_row};
use wakeline_expr::Expr;
use wakeline_settings::ReplicationRole;
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState};
use wakeline_value::Value;

pub use self::domains::DomainRules;
use self::foreign_keys::{KeysOf, KnownParent};
pub use self::foreign_keys::{check_deferred, finish_statement, set_deferred, validate};
pub use self::pending::{PendingChecks, PendingMark};
use crate::bind::{RowExpression, assigned};
use crate::context::Context;

/// The rules of one table, bound and ready to evaluate.
pub struct TableRules {
    table: Arc<Table>,
    generated: Vec<(usize, Expr)>,
    domains: Vec<(usize, Rc<DomainRules>)>,
    checks: Vec<Expr>,
    keys: KeysOf,
}

/// A cache of the rules that a session has bound.
#[derive(Default)]
pub struct KnownRules {
    /// The catalog that they were bound in.
    version: Option<CommitNo>,
    tables: BTreeMap<Oid, Rc<TableRules>>,
    domains: BTreeMap<Oid, Rc<DomainRules>>,
}

impl KnownRules {
    const TABLES_MAX: usize = 256;

    /// The cache of `context`, emptied if the catalog has changed.
    fn of(context: &mut Context) -> &mut KnownRules {
        let version = context.transaction.as_ref().and_then(|open| open.settled_catalog());
        let known = &mut context.rules;
        if version.is_none() || version != known.version || known.tables.len() == Self::TABLES_MAX {
            *known = KnownRules { version, ..KnownRules::default() };
        }
        known
    }
}

impl TableRules {
    pub fn bind(context: &Context, table: &Arc<Table>) -> Result<TableRules> {
        let (mut generated, mut domains) = (Vec::new(), Vec::new());
        for (place, column) in table.live_columns() {
            if let Some(it) = &column.generated {
                let value = RowExpression::value_of(table, column).load(context, &it.formula)?;
                generated.push((place, assigned(value, column, &context.style)?));
            }
            if let Some(domain) = column.domain {
                domains.push((place, Rc::new(DomainRules::bind(context, domain)?)));
            }
        }
        let conditions = table.checks.iter().map(|check| &check.condition);
        let checks = conditions.map(|it| RowExpression::check(table).load(context, it));
        Ok(TableRules {
            generated,
            domains,
            checks: checks.collect::<Result<_>>()?,
            keys: KeysOf::table(context, table),
            table: table.clone(),
        })
    }

    /// Computes the generated columns of `row`, and tests its domains. A value that it keeps from the
    /// `old` row is not tested, since it may be older than a constraint that is `NOT VALID`.
    pub fn derive(
        &self,
        context: &mut Context,
        old: Option<&[Value]>,
        row: &mut [Value],
    ) -> Result<()> {
        for (place, value) in &self.generated {
            row[*place] = value.eval(row, context)?;
        }
        let is_new = |place: usize| old.is_none_or(|old| !old[place].is_identical(&row[place]));
        let mut domains = self.domains.iter().filter(|(place, _)| is_new(*place));
        domains.try_for_each(|(place, domain)| domain.verify(context, &row[*place]))
    }

    /// Fails if `row` violates a check constraint. A condition that evaluates to null passes.
    pub fn complete(
        &self,
        context: &mut Context,
        old: Option<&[Value]>,
        row: &mut [Value],
    ) -> Result<()> {
        self.derive(context, old, row)?;
        for (check, condition) in self.table.checks.iter().zip(&self.checks) {
            if condition.eval(row, context)? == Value::Bool(false) {
                let Table { schema, name, .. } = &*self.table;
                let message = format!(
                    "new row for relation \"{name}\" violates check constraint \"{}\"",
                    check.name
                );
                return Err(Error::new(SqlState::CHECK_VIOLATION, message)
                    .detail(describe_row(&self.table, row))
                    .constraint(schema, name, &check.name));
            }
        }
        Ok(())
    }
}

/// A table's rules as one statement applies them.
pub struct Rules {
    bound: Rc<TableRules>,
    follows_keys: bool,
    /// For each of the table's foreign keys, the parent that the statement last found.
    parents: RefCell<BTreeMap<Oid, KnownParent>>,
}

impl RowRules for Rules {
    type Session = Context;

    #[inline]
    fn complete(
        &self,
        _: &Rc<Transaction>,
        context: &mut Context,
        old: Option<&[Value]>,
        row: &mut [Value],
    ) -> Result<()> {
        self.bound.complete(context, old, row)
    }

    fn follows_writes(&self) -> bool {
        self.follows_keys
    }

    #[inline]
    fn written(
        &self,
        context: &mut Context,
        old: Option<&[Value]>,
        new: Option<&[Value]>,
    ) -> Result<()> {
        if !self.follows_keys {
            return Ok(());
        }
        let TableRules { table, keys, .. } = &*self.bound;
        old.map_or(Ok(()), |old| keys.parent_written(context, table, old, new))?;
        let parents = &mut *self.parents.borrow_mut();
        new.map_or(Ok(()), |new| foreign_keys::child_written(context, table, parents, old, new))
    }
}

impl Context {
    /// A writer that enforces the rules of `table` in this session.
    pub fn table_writer(&mut self, table: Arc<Table>) -> Result<TableWriter<Rules>> {
        let known = KnownRules::of(self).tables.get(&table.id);
        let bound = match known.filter(|it| Arc::ptr_eq(&it.table, &table)) {
            Some(bound) => bound.clone(),
            None => {
                let bound = Rc::new(TableRules::bind(self, &table)?);
                self.rules.tables.insert(table.id, bound.clone());
                bound
            }
        };
        let is_replica =
            self.settings.current().session_replication_role == ReplicationRole::Replica;
        let has_keys = !table.foreign_keys.is_empty() || !bound.keys.is_empty();
        let follows_keys = has_keys && !is_replica && !table.skips_foreign_keys;
        Ok(TableWriter::new(table, Rules { bound, follows_keys, parents: RefCell::default() }))
    }
}
