//! A foreign key with both of its tables open: finding parents and children, and saying what is wrong.

use std::sync::Arc;

use wakeline_catalog::{ForeignKey, Object, Table};
use wakeline_engine::{LockMode, RowLock, StatementView, describe_values};
use wakeline_expr::{Coercion, Comparison, Expr};
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use crate::context::Context;
use crate::execute::TableScan;
use crate::plan::{Planner, Scan, Target};

/// The values of a foreign key's columns, with their types.
#[derive(Clone, Copy)]
pub(super) struct KeyValues<'a> {
    pub values: &'a [Value],
    pub types: &'a [Type],
}

pub(super) struct Reference {
    pub key: ForeignKey,
    child: Scan,
    parent: Scan,
}

fn open_table(context: &Context, id: Oid, mode: LockMode) -> Result<Option<Arc<Table>>> {
    let transaction = context.transaction()?;
    let Some(Object::Table(table)) = transaction.lock_object(id, mode)? else { return Ok(None) };
    // Opening it by name also tests that the transaction's snapshot can read it.
    Ok(transaction.open(&table.schema, &table.name, mode)?.and_then(Object::into_table))
}

impl Reference {
    /// Locks the tables of the foreign key `key` of `child`. Returns `None` if it has been dropped.
    pub fn open(
        context: &Context,
        child: Oid,
        key: Oid,
        mode: LockMode,
    ) -> Result<Option<Reference>> {
        let Some(child) = open_table(context, child, mode)? else { return Ok(None) };
        let Some(key) = child.foreign_keys.iter().find(|it| it.id == key).cloned() else {
            return Ok(None);
        };
        let Some(parent) = open_table(context, key.parent, LockMode::RowShare)? else {
            return Ok(None);
        };
        let transaction = context.transaction()?;
        let (child, parent) =
            (Scan::indexed(child, &transaction)?, Scan::indexed(parent, &transaction)?);
        Ok(Some(Reference { key, child, parent }))
    }

    pub fn child(&self) -> &Arc<Table> {
        &self.child.table
    }

    /// The children that have the values `of`.
    pub fn children(&self, context: &Context, of: KeyValues) -> Result<Target> {
        self.rows_with(context, &self.child, &self.key.columns, of)
    }

    pub fn parents(&self, context: &Context, of: KeyValues) -> Result<Target> {
        self.rows_with(context, &self.parent, &self.key.parent_columns, of)
    }

    fn rows_with(
        &self,
        context: &Context,
        scan: &Scan,
        places: &[usize],
        key: KeyValues,
    ) -> Result<Target> {
        let mut conditions = Vec::new();
        for (number, place) in places.iter().enumerate() {
            let column = Expr::column(*place, scan.table.columns[*place].ty);
            let value = Expr::constant(key.values[number].clone(), key.types[number]);
            let parent_type = self.parent.table.columns[self.key.parent_columns[number]].ty;
            conditions.push(match key.values[number] {
                Value::Null => column.null_test(false),
                _ => equal_as_keys([column, value], parent_type, &context.style)?,
            });
        }
        Planner::new(context).target_by_key(scan.clone(), conditions)
    }

    /// Whether the parent exists. If so, its key cannot change until this transaction ends.
    pub fn holds_parent(
        &self,
        context: &mut Context,
        view: &StatementView,
        of: KeyValues,
    ) -> Result<bool> {
        let parents = self.parents(context, of)?;
        context.transaction()?.viewing(view, || holds_one(context, parents))
    }

    /// Whether a child exists. Those that are committed count, whatever the isolation level.
    pub fn has_child(&self, context: &mut Context, of: KeyValues) -> Result<bool> {
        let (transaction, children) = (context.transaction()?, self.children(context, of)?);
        transaction.viewing(&transaction.latest_view(), || holds_one(context, children))
    }

    /// Whether a child exists that this transaction wrote. An older orphan is none of its doing.
    pub fn has_own_child(&self, context: &mut Context, of: KeyValues) -> Result<bool> {
        let (transaction, children) = (context.transaction()?, self.children(context, of)?);
        transaction.viewing(&transaction.latest_view(), || {
            any_row(context, children, |_, id, _| Ok(id.commit() == CommitNo::MAX))
        })
    }

    pub fn missing_parent(&self, values: &[Value]) -> Error {
        let (child, name) = (self.child(), &self.key.name);
        let message = format!(
            "insert or update on table \"{}\" violates foreign key constraint \"{name}\"",
            child.name
        );
        let detail = match values.iter().any(Value::is_null) {
            true => "MATCH FULL does not allow mixing of null and nonnull key values.".to_owned(),
            false => {
                let key = describe_key(child, &self.key.columns, values);
                format!("{key} is not present in table \"{}\".", self.parent.table.name)
            }
        };
        Error::new(SqlState::FOREIGN_KEY_VIOLATION, message).detail(detail).constraint(
            &child.schema,
            &child.name,
            name,
        )
    }

    pub fn still_referenced(&self, values: &[Value], is_restricted: bool) -> Error {
        let (Table { schema, name: child, .. }, name) = (&**self.child(), &self.key.name);
        let (code, rule, state) = match is_restricted {
            true => (SqlState::RESTRICT_VIOLATION, "RESTRICT setting of ", "is"),
            false => (SqlState::FOREIGN_KEY_VIOLATION, "", "is still"),
        };
        let parent = &self.parent.table;
        let message = format!(
            "update or delete on table \"{}\" violates {rule}foreign key constraint \"{name}\" \
             on table \"{child}\"",
            parent.name
        );
        let key = describe_key(parent, &self.key.parent_columns, values);
        Error::new(code, message)
            .detail(format!("{key} {state} referenced from table \"{child}\"."))
            .constraint(schema, child, name)
    }
}

fn describe_key(table: &Table, places: &[usize], values: &[Value]) -> String {
    let names: Vec<_> = places.iter().map(|place| table.columns[*place].name.as_str()).collect();
    format!("Key ({})=({})", names.join(", "), describe_values(values.iter()))
}

/// Where `char(n)` meets another type of text, the parent's type decides whether trailing spaces count.
fn equal_as_keys([mut a, mut b]: [Expr; 2], parent_type: Type, style: &Style) -> Result<Expr> {
    if (a.ty == Type::Bpchar) != (b.ty == Type::Bpchar) {
        let common = if parent_type == Type::Bpchar { Type::Bpchar } else { Type::Text };
        a = a.cast(common, Coercion::Explicit, style)?;
        b = b.cast(common, Coercion::Explicit, style)?;
    }
    a.compare(Comparison::Equal, b, style)
}

/// Calls `visit` with each row of `target`, until it returns true. Returns whether it did.
pub(super) fn any_row(
    context: &mut Context,
    Target { scan, filter, .. }: Target,
    mut visit: impl FnMut(&mut Context, wakeline_engine::RowId, Vec<Value>) -> Result<bool>,
) -> Result<bool> {
    let mut rows = TableScan::open(context, scan)?;
    let mut row = Vec::new();
    while let Some(id) = rows.next_with_id(context, &mut row)? {
        let matches = filter.as_ref().map_or(Ok(true), |filter| filter.holds(&row, context))?;
        if matches && visit(context, id, std::mem::take(&mut row))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Locks the key of one row of `target`. Returns false if there is no such row.
fn holds_one(context: &mut Context, target: Target) -> Result<bool> {
    let (table, filter) = (target.scan.table.clone(), target.filter.clone());
    let transaction = context.transaction()?;
    any_row(context, target, |context, id, row| {
        let matches =
            |newer: &[Value]| filter.as_ref().map_or(Ok(true), |it| it.holds(newer, context));
        Ok(transaction.lock_row(&table, id, row, RowLock::KEY_SHARE, matches)?.is_some())
    })
}
