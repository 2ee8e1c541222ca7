//! Enforcing foreign keys.
//!
//! A child's writer locks its parent's key, so the parent's deleter waits for it, and then looks for
//! children among all that is committed. One of the two therefore always sees the other.
//!
//! A write only queues what has to follow. The queue is worked through when the statement ends, or for
//! a deferred key when the transaction does. A cascade is an ordinary `UPDATE` or `DELETE`, which
//! queues more.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{ForeignKey, ReferentialAction, Table};
use wakeline_engine::{LockMode, StatementView};
use wakeline_expr::Expr;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Type, Value, compare_lists};

use super::pending::{Event, Modes, Queue, Topic};
use super::reference::{KeyValues, Reference, any_row};
use crate::bind::{assigned, column_default};
use crate::context::Context;
use crate::execute::start_change;
use crate::plan::Action;

/// The foreign keys that refer to a table, each with its child's id, in order of creation.
pub(super) struct KeysOf(Vec<(Oid, ForeignKey)>);

/// A foreign key that a statement has opened, and the last key whose parent it found and locked.
pub(super) struct KnownParent {
    reference: Option<Reference>,
    values: Vec<Value>,
}

fn differs(places: &[usize], old: &[Value], new: &[Value]) -> bool {
    places.iter().any(|place| old[*place].compare(&new[*place]).is_ne())
}

fn types_of(table: &Table, places: &[usize]) -> Vec<Type> {
    places.iter().map(|place| table.columns[*place].ty).collect()
}

fn values_at(row: &[Value], places: &[usize]) -> Vec<Value> {
    places.iter().map(|place| row[*place].clone()).collect()
}

/// Whether a child with these values needs no parent.
fn is_exempt(key: &ForeignKey, values: &[Value]) -> bool {
    match key.matches_full {
        true => values.iter().all(Value::is_null),
        false => values.iter().any(Value::is_null),
    }
}

impl KeysOf {
    pub fn table(context: &Context, parent: &Arc<Table>) -> KeysOf {
        let mut keys = Vec::new();
        for child in context.catalog(|catalog| catalog.children_of(parent)) {
            let own = child.foreign_keys.iter().filter(|key| key.parent == parent.id);
            keys.extend(own.map(|key| (child.id, key.clone())));
        }
        keys.sort_by_key(|(_, key)| key.id);
        KeysOf(keys)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Queues what follows from a parent's update, or from its deletion if there is no `new`.
    pub fn parent_written(
        &self,
        context: &mut Context,
        parent: &Table,
        old: &[Value],
        new: Option<&[Value]>,
    ) -> Result<()> {
        for (child, key) in &self.0 {
            let places = &key.parent_columns;
            let is_kept =
                new.is_some_and(|new| places.iter().all(|at| old[*at].is_identical(&new[*at])));
            if is_kept || places.iter().any(|place| old[*place].is_null()) {
                continue;
            }
            let (event, action) = match new {
                Some(_) => (Event::ParentUpdated, key.on_update),
                None => (Event::ParentDeleted, key.on_delete),
            };
            let values: Vec<_> =
                [old].into_iter().chain(new).flat_map(|row| values_at(row, places)).collect();
            let types =
                places.iter().map(|place| parent.columns[*place].ty).cycle().take(values.len());
            let pending = &mut context.pending_checks;
            let waits = action == ReferentialAction::NoAction && pending.is_deferred(key);
            let queue = if waits { &mut pending.deferred } else { &mut pending.immediate };
            queue.push((*child, key.id, event), types, values.iter())?;
        }
        Ok(())
    }
}

/// Looks for the parents of a row that was written. A check that cannot pass yet is queued.
pub(super) fn child_written(
    context: &mut Context,
    child: &Table,
    parents: &mut BTreeMap<Oid, KnownParent>,
    old: Option<&[Value]>,
    new: &[Value],
) -> Result<()> {
    for key in &child.foreign_keys {
        let values = values_at(new, &key.columns);
        if old.is_some_and(|old| !differs(&key.columns, old, new)) || is_exempt(key, &values) {
            continue;
        }
        let types = types_of(child, &key.columns);
        let waits = context.pending_checks.is_deferred(key);
        // A check can be made at once only if nothing in the statement can still take the parent away.
        let parent_may_go = key.parent == child.id || context.pending_checks.has_nested_changes;
        if !waits && !parent_may_go && !values.iter().any(Value::is_null) {
            let known = match parents.entry(key.id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    let reference = Reference::open(context, child.id, key.id, LockMode::RowShare)?;
                    place.insert(KnownParent { reference, values: Vec::new() })
                }
            };
            let Some(reference) = &known.reference else { continue };
            let view = context.transaction()?.view_with_own_writes();
            if compare_lists(&known.values, &values).is_eq()
                || reference.holds_parent(
                    context,
                    &view,
                    KeyValues { values: &values, types: &types },
                )?
            {
                known.values = values;
                continue;
            }
        }
        let pending = &mut context.pending_checks;
        let queue = if waits { &mut pending.deferred } else { &mut pending.immediate };
        queue.push((child.id, key.id, Event::ChildWritten), types.into_iter(), values.iter())?;
    }
    Ok(())
}

/// Runs the checks and the actions that the statement's writes have queued.
pub fn finish_statement(context: &mut Context) -> Result<()> {
    while !context.pending_checks.immediate.is_empty() {
        let queue = std::mem::take(&mut context.pending_checks.immediate);
        work_through(context, &queue, |_| true)?;
    }
    context.pending_checks.has_nested_changes = false;
    Ok(())
}

/// Runs the deferred checks of the foreign keys that `is_due` selects.
pub fn check_deferred(context: &mut Context, is_due: impl Fn(Oid) -> bool) -> Result<()> {
    if context.pending_checks.deferred.is_empty() {
        return Ok(());
    }
    context.transaction()?.begin_statement();
    let queue = std::mem::take(&mut context.pending_checks.deferred);
    let outcome = work_through(context, &queue, is_due);
    context.pending_checks.deferred = queue;
    outcome.map_err(|error| context.hide_row_detail(error))
}

/// `SET CONSTRAINTS`, of the foreign keys with these ids or of all.
pub fn set_deferred(context: &mut Context, keys: Option<&[Oid]>, is_deferred: bool) -> Result<()> {
    let modes = Rc::make_mut(context.pending_checks.modes.get_or_insert_default());
    match keys {
        Some(keys) => modes.named.extend(keys.iter().map(|key| (*key, is_deferred))),
        None => *modes = Modes { all: Some(is_deferred), named: BTreeMap::new() },
    }
    match is_deferred {
        true => Ok(()),
        false => check_deferred(context, |key| keys.is_none_or(|keys| keys.contains(&key))),
    }
}

fn work_through(context: &mut Context, queue: &Queue, is_due: impl Fn(Oid) -> bool) -> Result<()> {
    let mut references = BTreeMap::new();
    let mut previous = None;
    for entry in queue.entries() {
        context.backend.check()?;
        let entry = entry?;
        let Topic { child, key, event, types } = &queue.topics[entry.0];
        if !is_due(*key) || previous.as_ref() == Some(&entry) {
            continue;
        }
        let reference = match references.entry(*key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Reference::open(context, *child, *key, LockMode::RowShare)?)
            }
        };
        if let Some(reference) = reference {
            let width = reference.key.columns.len();
            let (values, new) = entry.1.split_at(width);
            let of = KeyValues { values, types: &types[..width] };
            match event {
                Event::ChildWritten => require_parent(context, reference, of)?,
                Event::ParentDeleted => act(context, reference, of, None)?,
                Event::ParentUpdated => act(context, reference, of, Some(new))?,
            }
        }
        previous = Some(entry).filter(|_| *event == Event::ChildWritten);
    }
    Ok(())
}

/// A transaction that keeps its snapshot may refer only to the parents that it can see.
fn view_of_parents(context: &Context) -> Result<StatementView> {
    let transaction = context.transaction()?;
    Ok(match transaction.keeps_snapshot() {
        true => transaction.view_with_own_writes(),
        false => transaction.latest_view(),
    })
}

fn require_parent(context: &mut Context, reference: &Reference, of: KeyValues) -> Result<()> {
    let is_whole = !of.values.iter().any(Value::is_null);
    let view = view_of_parents(context)?;
    if is_whole && reference.holds_parent(context, &view, of)?
        || !reference.has_own_child(context, of)?
    {
        return Ok(());
    }
    Err(reference.missing_parent(of.values))
}

/// Applies the key's action to the children of a parent that had the values `old`.
fn act(
    context: &mut Context,
    reference: &Reference,
    old: KeyValues,
    new: Option<&[Value]>,
) -> Result<()> {
    use ReferentialAction::{Cascade, NoAction, Restrict, SetDefault, SetNull};
    let (key, child) = (&reference.key, reference.child());
    let action = if new.is_some() { key.on_update } else { key.on_delete };
    let set = if new.is_some() || key.set_on_delete.is_empty() {
        &key.columns
    } else {
        &key.set_on_delete
    };
    let new_value = |(number, place): (usize, &usize)| {
        let column = &child.columns[*place];
        let value = match (action, new) {
            (Cascade, Some(new)) => assigned(
                Expr::constant(new[number].clone(), old.types[number]),
                column,
                &context.style,
            ),
            (SetDefault, _) => column_default(context, column),
            _ => Ok(Expr::null(column.ty)),
        };
        value.map(|value| (*place, value))
    };
    match (action, new) {
        (NoAction | Restrict, _) => {}
        (Cascade, None) => return change_children(context, reference, old, None),
        (Cascade | SetNull | SetDefault, _) => {
            let assignments = set.iter().enumerate().map(new_value).collect::<Result<_>>()?;
            change_children(context, reference, old, Some(assignments))?;
        }
    }
    // A default may be the very key that has gone.
    let is_orphaned = match action {
        Restrict => reference.has_child(context, old)?,
        NoAction | SetDefault => {
            let view = view_of_parents(context)?;
            !reference.holds_parent(context, &view, old)? && reference.has_child(context, old)?
        }
        Cascade | SetNull => false,
    };
    if is_orphaned {
        Err(reference.still_referenced(old.values, action == Restrict))
    } else {
        Ok(())
    }
}

/// Updates the children, or with no `assignments` deletes them, as their table's owner.
fn change_children(
    context: &mut Context,
    reference: &Reference,
    of: KeyValues,
    assignments: Option<Vec<(usize, Expr)>>,
) -> Result<()> {
    let (transaction, child) = (context.transaction()?, reference.child());
    transaction.lock_id(child.id, LockMode::RowExclusive)?;
    let target = reference.children(context, of)?;
    let own = transaction.keeps_snapshot().then(|| transaction.statement_view());
    let user = context.standing_in_for.replace(child.owner);
    let outcome = transaction.viewing(&transaction.latest_view(), || {
        if let Some(own) = own
            && any_row(context, target.clone(), |_, id, _| Ok(!own.includes(id.commit())))?
        {
            let message = "could not serialize access due to concurrent update";
            return Err(Error::new(SqlState::SERIALIZATION_FAILURE, message));
        }
        let action = match assignments {
            Some(assignments) => Action::Update { target, assignments },
            None => Action::Delete(target),
        };
        let mut rows = start_change(context, child.clone(), action, Vec::new())?;
        let mut row = Vec::new();
        while rows.next(context, &mut row)? {}
        Ok(())
    });
    context.standing_in_for = user;
    outcome
}

/// Fails unless every row of `child` meets its foreign key `key`. Both tables must be locked against
/// the writes that the key is not yet enforced on.
pub fn validate(context: &mut Context, child: Oid, key: Oid) -> Result<()> {
    let Some(reference) = Reference::open(context, child, key, LockMode::RowShare)? else {
        return Ok(());
    };
    let transaction = context.transaction()?;
    let (child, key) = (reference.child(), &reference.key);
    let types = types_of(child, &key.columns);
    transaction.viewing(&transaction.latest_view(), || {
        let mut rows = transaction.scan_latest(child);
        let (mut row, mut found) = (Vec::new(), Vec::new());
        while rows.next_row(&mut row)?.is_some() {
            let values = values_at(&row, &key.columns);
            if is_exempt(key, &values) || values == found {
                continue;
            }
            let parents =
                reference.parents(context, KeyValues { values: &values, types: &types })?;
            if values.iter().any(Value::is_null) || !any_row(context, parents, |_, _, _| Ok(true))?
            {
                return Err(reference.missing_parent(&values));
            }
            found = values;
        }
        Ok(())
    })
}
