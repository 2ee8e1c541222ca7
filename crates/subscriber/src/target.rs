//! Maps a publisher's table onto a local one: which column takes which value, and how a row is
//! found.

use std::ops::Bound;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Object, Table, TypeDefinition};
use wakeline_engine::{Direction, KeyFilter, RowId, TableWriter, Transaction};
use wakeline_pgclient::{malformed, text};
use wakeline_sql::{ApplySession, TableRules};
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState};
use wakeline_value::{Style, Type, Typmod, Value};

use crate::lookup::{Fit, Lookup};
use crate::message::{Datum, IdentityKind, RemoteRelation, Tuple};
use crate::publisher::Quirks;

/// Marks the error for a binary value that only the publisher can turn into text.
pub(crate) const NEEDS_TEXT: &str = "needs_text";
/// Marks the error for a value that cannot be stored here, although the column has the publisher's
/// type or Wakeline lacks that type.
pub(crate) const UNREADABLE: &str = "unreadable";

/// Where one of the publisher's columns goes.
struct Mapping {
    position: usize,
    ty: Type,
    /// The modifier to apply to each value. `Typmod::NONE` if the publisher's column has the same
    /// one.
    typmod: Typmod,
    /// The publisher's type, if Wakeline has it.
    sent_as: Option<Type>,
    /// The enum of a column that has labels.
    labels: Option<Arc<TypeDefinition>>,
}

/// The origin and commit that wrote the row version which was updated or deleted.
#[derive(Clone, Copy)]
pub(crate) struct LastWriter {
    pub origin: Option<Oid>,
    pub commit: CommitNo,
}

struct Found {
    id: RowId,
    values: Vec<Value>,
    last_writer: LastWriter,
}

pub(crate) struct Target {
    pub table: Arc<Table>,
    mappings: Vec<Mapping>,
    /// The positions of the publisher's replica identity.
    pub identity: Vec<usize>,
    lookup: Lookup,
    /// The versions of the enums and domains that the columns had when this was made.
    types: Vec<Arc<TypeDefinition>>,
    /// Whether the publisher may omit a column of its key, while no local key makes the rest
    /// unique.
    may_be_ambiguous: bool,
    /// The positions of the columns that the publisher does not send.
    local_columns: Vec<usize>,
    pub has_unique_index: bool,
    /// The writer has rules only if there is a check to make or a default to fill in.
    writer: TableWriter<Option<TableRules>>,
    style: Style,
    /// The values of the current change, by position. `sent` says which ones the new row includes.
    pub new: Vec<Value>,
    pub old: Vec<Value>,
    /// The row that the last update or delete found, before the change.
    pub existing: Vec<Value>,
    sent: Vec<bool>,
    filter: KeyFilter,
}

impl Target {
    pub fn new(
        transaction: &Rc<Transaction>,
        table: Arc<Table>,
        remote: &RemoteRelation,
        quirks: Quirks,
        sql: &dyn ApplySession,
    ) -> Result<Target> {
        let mut mappings = Vec::new();
        let mut identity = Vec::new();
        let mut missing = Vec::new();
        for sent in &remote.columns {
            let Some((position, column)) = table.column_named(&sent.name) else {
                missing.push(format!("\"{}\"", sent.name));
                continue;
            };
            let sent_as = Type::from_oid(sent.ty);
            let fits = sent_as == Some(column.ty) && sent.typmod == column.typmod;
            let typmod = if fits { Typmod::NONE } else { column.typmod };
            let labels =
                column.ty.user_type().map(|ty| transaction.catalog(|it| it.type_definition(ty)));
            mappings.push(Mapping {
                position,
                ty: column.ty,
                typmod,
                sent_as,
                labels: labels.transpose()?,
            });
            identity.extend(sent.identifies.then_some(position));
        }
        if !missing.is_empty() {
            let message = format!(
                "logical replication target relation \"{remote}\" is missing replicated column{}: {}",
                if missing.len() == 1 { "" } else { "s" },
                missing.join(", ")
            );
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Add what is missing, or set the subscription's create_tables to true."));
        }
        let is_unsent = |position| mappings.iter().all(|mapping| mapping.position != position);
        let defaults =
            table.live_columns().filter(|(_, it)| it.default.is_some() || it.domain.is_some());
        let unsent: Vec<_> = defaults.map(|(at, _)| at).filter(|at| is_unsent(*at)).collect();
        let is_derived =
            table.live_columns().any(|(_, it)| it.generated.is_some() || it.domain.is_some());
        let has_rules = !unsent.is_empty() || !table.checks.is_empty() || is_derived;
        let mut types = Vec::new();
        for (_, column) in table.live_columns() {
            types.extend(transaction.catalog(|it| it.domains_of(column))?);
        }
        types.extend(mappings.iter().filter_map(|mapping| mapping.labels.clone()));
        let width = table.columns.len();
        let lookup = Lookup::best(&table, &identity);
        let is_keyed = remote.identity != IdentityKind::Full;
        let rules = has_rules.then(|| sql.rules(transaction, &table, &unsent)).transpose()?;
        Ok(Target {
            writer: TableWriter::new(table.clone(), rules),
            may_be_ambiguous: is_keyed && !quirks.sends_whole_keys && lookup.fit == Fit::Partial,
            lookup,
            types,
            local_columns: (0..width).filter(|at| is_unsent(*at)).collect(),
            has_unique_index: table.indexes.iter().any(|index| index.unique),
            table,
            mappings,
            identity,
            style: Style::default(),
            new: vec![Value::Null; width],
            old: vec![Value::Null; width],
            existing: Vec::new(),
            sent: vec![false; width],
            filter: KeyFilter {
                equal: Vec::new(),
                lower: Bound::Unbounded,
                upper: Bound::Unbounded,
            },
        })
    }

    /// Whether this was made for the definitions that `table` and its types now have.
    pub fn is_current(&self, transaction: &Transaction, table: &Arc<Table>) -> bool {
        let is_same = |ty: &Arc<TypeDefinition>| {
            let now =
                transaction.catalog(|catalog| catalog.object(ty.id)).and_then(Object::into_type);
            now.is_some_and(|now| Arc::ptr_eq(&now, ty))
        };
        Arc::ptr_eq(&self.table, table) && self.types.iter().all(is_same)
    }

    /// How many values the publisher sends for a row.
    pub fn width(&self) -> usize {
        self.mappings.len()
    }

    /// Sets the new row's value for the publisher's column at index `column`.
    #[inline]
    pub fn set(&mut self, column: usize, datum: Datum<'_>) -> Result<()> {
        let mapping = &self.mappings[column];
        self.sent[mapping.position] = datum != Datum::Unchanged;
        self.new[mapping.position] = mapping.read(&self.table, datum, &self.style)?;
        Ok(())
    }

    pub fn read_new(&mut self, tuple: Tuple<'_>) -> Result<()> {
        self.check_width(tuple.left)?;
        tuple.enumerate().try_for_each(|(column, datum)| self.set(column, datum?))
    }

    /// Without a tuple, the row is identified by its new values.
    pub fn read_old(&mut self, tuple: Option<Tuple<'_>>) -> Result<()> {
        let Some(tuple) = tuple else {
            self.identity.iter().for_each(|at| self.old[*at] = self.new[*at].clone());
            return Ok(());
        };
        self.check_width(tuple.left)?;
        for (mapping, datum) in self.mappings.iter().zip(tuple) {
            self.old[mapping.position] = mapping.read(&self.table, datum?, &self.style)?;
        }
        Ok(())
    }

    pub fn check_width(&self, values: usize) -> Result<()> {
        match self.width() {
            columns if columns == values => Ok(()),
            columns => Err(malformed(format_args!("{values} values for {columns} columns"))),
        }
    }

    #[inline]
    pub fn insert(&mut self, transaction: &Rc<Transaction>) -> Result<()> {
        // Clear the values that an earlier update left in these columns.
        self.local_columns.iter().for_each(|at| self.new[*at] = Value::Null);
        if let Some(rules) = self.writer.rules() {
            rules.fill_defaults(transaction, &mut self.new)?;
        }
        self.writer.insert(transaction, &mut (), &mut self.new)
    }

    /// Returns the row's previous writer, or `None` if the row is missing. If it was found, `new`
    /// holds the whole updated row, even after an error.
    pub fn update(&mut self, transaction: &Rc<Transaction>) -> Result<Option<LastWriter>> {
        self.change_row(transaction, |target, Found { id, values, .. }, changed_concurrently| {
            let Target { writer, new, sent, .. } = target;
            let merge = |_: &mut (), current: &[Value], is_newer| {
                *changed_concurrently = is_newer;
                if is_newer {
                    return Ok(None);
                }
                for (position, value) in current.iter().enumerate().filter(|(at, _)| !sent[*at]) {
                    new[position].clone_from(value);
                }
                Ok(Some(new.clone()))
            };
            writer.update(transaction, &mut (), id, values, merge).map(|written| written.is_some())
        })
    }

    /// Returns the row's previous writer, or `None` if the row is missing.
    pub fn delete(&mut self, transaction: &Transaction) -> Result<Option<LastWriter>> {
        self.change_row(transaction, |target, Found { id, values, .. }, changed_concurrently| {
            let refuse_newer = |_: &mut (), _: &[Value]| {
                *changed_concurrently = true;
                Ok(false)
            };
            let deleted = target.writer.delete(transaction, &mut (), id, values, refuse_newer)?;
            Ok(deleted.is_some())
        })
    }

    /// Finds the row and calls `write`, which returns whether it changed the row. If `write` sets
    /// its flag, a local transaction changed the row first. The search is then repeated, because
    /// that row may no longer match.
    fn change_row(
        &mut self,
        transaction: &Transaction,
        mut write: impl FnMut(&mut Target, Found, &mut bool) -> Result<bool>,
    ) -> Result<Option<LastWriter>> {
        while let Some(found) = self.find(transaction)? {
            let last_writer = found.last_writer;
            let mut changed_concurrently = false;
            self.existing.clone_from(&found.values);
            if write(self, found, &mut changed_concurrently)? {
                return Ok(Some(last_writer));
            }
            if !changed_concurrently {
                break;
            }
        }
        Ok(None)
    }

    /// The positions of the columns in which a row must equal `old` to match.
    pub fn compared(&self) -> &[usize] {
        if self.lookup.identifies() { &self.lookup.columns } else { &self.identity }
    }

    /// Finds a row that has the replica identity of `old`.
    fn find(&mut self, transaction: &Transaction) -> Result<Option<Found>> {
        if self.identity.is_empty() && !self.mappings.is_empty() {
            let Table { schema, name, .. } = &*self.table;
            let message = format!(
                "publisher did not send replica identity column expected by the logical replication target relation \"{schema}.{name}\""
            );
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        let Lookup { index, columns, .. } = &self.lookup;
        let known = columns.iter().map(|at| &self.old[*at]).take_while(|value| !value.is_null());
        self.filter.equal.clear();
        self.filter.equal.extend(known.cloned());
        if self.lookup.identifies() && self.filter.equal.len() < columns.len() {
            return Ok(None);
        }
        transaction.begin_statement();
        let table = &self.table;
        let filter = &self.filter;
        let mut rows = match index {
            Some(at) => {
                transaction.scan_index(table, &table.indexes[*at], filter, Direction::Forward)
            }
            None => transaction.scan(table, filter, Direction::Forward),
        };
        let mut next_match = || -> Result<Option<Found>> {
            let mut values = Vec::with_capacity(self.old.len());
            while let Some((id, origin)) = rows.next_row_and_origin(&mut values)? {
                if self.compared().iter().all(|at| values[*at].compare(&self.old[*at]).is_eq()) {
                    let last_writer = LastWriter { origin, commit: id.commit() };
                    return Ok(Some(Found { id, values, last_writer }));
                }
            }
            Ok(None)
        };
        let found = next_match()?;
        if self.may_be_ambiguous && found.is_some() && next_match()?.is_some() {
            return Err(crate::conflict::ambiguous(self));
        }
        Ok(found)
    }
}

impl Mapping {
    #[inline]
    fn read(&self, table: &Table, datum: Datum<'_>, style: &Style) -> Result<Value> {
        let is_same = self.sent_as == Some(self.ty);
        let value = match datum {
            Datum::Null | Datum::Unchanged => return Ok(Value::Null),
            Datum::Text(bytes) => Value::parse(self.ty, text(bytes)?, style).map_err(|error| {
                if is_same || self.sent_as.is_none() { error.routine(UNREADABLE) } else { error }
            }),
            Datum::Binary(bytes) => {
                let value = is_same.then(|| Value::parse_binary(self.ty, bytes).ok()).flatten();
                value.ok_or_else(|| Error::unsupported("this binary value").routine(NEEDS_TEXT))
            }
        };
        let in_column = |error: Error| {
            error.column(&table.schema, &table.name, &table.columns[self.position].name)
        };
        let finish = |value| match &self.labels {
            Some(labels) => labels.resolve(value),
            None => self.typmod.apply(value, false),
        };
        value.and_then(finish).map_err(in_column)
    }
}
