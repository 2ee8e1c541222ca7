//! `DROP`. Everything is dropped through the catalog's graph of dependencies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wakeline_catalog::{Address, Column, DependencyKind, DropPlan, Object, Part, Table, TypeKind};
use wakeline_engine::LockMode;
use wakeline_settings::MessageLevel;
use wakeline_types::{Error, Oid, Result, Severity, SqlState};

use super::alter::install;
use super::lookup::{self, Found};
use super::{drop_schema, skip_or_fail};
use crate::access::Need;
use crate::ast::{ObjectKind, QualifiedName};
use crate::command::publications::release_column;
use crate::context::Context;
use crate::dictionary::Dictionary;

/// The most dependents that one message lists.
const LISTED_MAX: usize = 100;

pub fn drop_named(
    context: &mut Context,
    kind: ObjectKind,
    names: &[QualifiedName],
    if_exists: bool,
    cascade: bool,
) -> Result<()> {
    if kind == ObjectKind::Schema {
        return names
            .iter()
            .try_for_each(|name| drop_schema(context, &name.name, if_exists, cascade));
    }
    let mut targets = Vec::new();
    for name in names {
        match lookup::open(context, kind, name, LockMode::AccessExclusive, Need::Drop)? {
            Some(found) => {
                let found = found.require_kind(kind, name)?;
                refuse_required(context, &found)?;
                targets.push(found.address());
            }
            None => skip_or_fail(context, if_exists, lookup::missing(kind, name))?,
        }
    }
    drop_all(context, &targets, cascade)
}

/// Fails for the index of a constraint, and for the sequence of an identity column.
fn refuse_required(context: &Context, found: &Found) -> Result<()> {
    let dictionary = Dictionary::of(context)?;
    let address = found.address();
    let (what, owner) = match (&found.object, found.part) {
        (Object::Table(table), Part::Index(id)) => {
            let Some(index) = table.all_indexes().find(|it| it.id == id && it.constraint) else {
                return Ok(());
            };
            (format!("index {}", index.name), dictionary.describe(address))
        }
        _ => {
            let edges = context
                .catalog(|it| it.referrers(address.object))
                .into_iter()
                .flat_map(|it| it.dependencies());
            let mut internal = edges.filter(|edge| edge.kind == DependencyKind::Internal);
            let Some(edge) = internal.find(|edge| edge.dependent == address) else { return Ok(()) };
            (dictionary.describe(address), dictionary.describe(edge.referenced))
        }
    };
    let message = format!("cannot drop {what} because {owner} requires it");
    Err(Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
        .hint(format!("You can drop {owner} instead.")))
}

pub fn depended_on(what: &str, dependents: impl Iterator<Item = String>) -> Error {
    let message = format!("cannot drop {what} because other objects depend on it");
    Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
        .detail(dependents.take(LISTED_MAX).collect::<Vec<_>>().join("\n"))
        .hint("Use DROP ... CASCADE to drop the dependent objects too.")
}

/// Tells the client what goes with the objects that it dropped.
pub fn announce(context: &mut Context, dependents: &[Address]) -> Result<()> {
    let dictionary = Dictionary::of(context)?;
    let lines = dependents
        .iter()
        .take(LISTED_MAX)
        .map(|it| format!("drop cascades to {}", dictionary.describe(*it)));
    let lines = lines.collect::<Vec<_>>().join("\n");
    let notice = match dependents.len() {
        0 => return Ok(()),
        1 => Error::new(SqlState::SUCCESSFUL_COMPLETION, lines),
        count => Error::new(
            SqlState::SUCCESSFUL_COMPLETION,
            format!("drop cascades to {count} other objects"),
        )
        .detail(lines),
    };
    context.tell(MessageLevel::Notice, notice.severity(Severity::Notice));
    Ok(())
}

/// Drops objects or their parts, with all that cannot exist without them.
pub fn drop_all(context: &mut Context, targets: &[Address], cascade: bool) -> Result<()> {
    let plan = locked_plan(context, targets, cascade)?;
    announce(context, &plan.cascades.iter().map(|edge| edge.dependent).collect::<Vec<_>>())?;
    let mut parts: BTreeMap<Oid, Vec<Part>> = BTreeMap::new();
    let mut wholes = Vec::new();
    // A dependent goes before what it depends on, so that no definition is ever left dangling.
    for address in plan.dropped.iter().rev() {
        match address.part {
            Part::Whole => wholes.push(address.object),
            part => parts.entry(address.object).or_default().push(part),
        }
    }
    parts.into_iter().try_for_each(|(id, parts)| drop_parts(context, id, &parts, cascade))?;
    let transaction = context.transaction()?;
    wholes.sort_by_key(|id| {
        matches!(context.catalog(|it| it.object(*id)), Some(Object::Sequence(_) | Object::Type(_)))
    });
    for id in wholes {
        match context.catalog(|catalog| catalog.object(id)) {
            Some(Object::Table(table)) => transaction.drop_table(&table)?,
            Some(Object::Sequence(_)) => {
                super::sequences::disown(context, id)?;
                transaction.drop_sequence(id)?;
            }
            Some(other) => transaction.remove(&other)?,
            None => {}
        }
    }
    Ok(())
}

/// Plans the drop, and locks all that it changes. An object may gain dependents until it is locked.
fn locked_plan(context: &Context, targets: &[Address], cascade: bool) -> Result<DropPlan> {
    let transaction = context.transaction()?;
    let mut locked = BTreeSet::new();
    loop {
        let plan = context.catalog(|catalog| catalog.plan_drop(targets));
        if !cascade && !plan.cascades.is_empty() {
            let dictionary = Dictionary::of(context)?;
            let subject = |referenced| {
                targets.iter().copied().find(|it| it.covers(referenced)).unwrap_or(referenced)
            };
            let lines = plan.cascades.iter().map(|edge| {
                let [dependent, subject] =
                    [edge.dependent, subject(edge.referenced)].map(|it| dictionary.describe(it));
                format!("{dependent} depends on {subject}")
            });
            return Err(depended_on(
                &dictionary.describe(subject(plan.cascades[0].referenced)),
                lines,
            ));
        }
        let unlocked: Vec<_> =
            plan.dropped.iter().map(|it| it.object).filter(|id| locked.insert(*id)).collect();
        if unlocked.is_empty() {
            return Ok(plan);
        }
        unlocked
            .into_iter()
            .try_for_each(|id| transaction.lock_id(id, LockMode::AccessExclusive))?;
    }
}

fn clear_default(column: &mut Column) {
    (column.default, column.default_uses) = (None, Vec::new());
}

fn drop_parts(context: &mut Context, id: Oid, parts: &[Part], cascade: bool) -> Result<()> {
    match context.catalog(|catalog| catalog.object(id)) {
        Some(Object::Table(old)) => {
            let mut new = Table::clone(&old);
            for part in parts {
                if let Part::Column(place) = part {
                    release_column(context, &old, *place, cascade)?;
                }
                remove_part(&mut new, *part);
            }
            install(context, &old, new)
        }
        Some(Object::Type(mut ty)) => {
            if let TypeKind::Domain(domain) = &mut Arc::make_mut(&mut ty).kind {
                domain.checks.retain(|check| !parts.contains(&Part::Constraint(check.id)));
                if parts.contains(&Part::Default(0)) {
                    clear_default(&mut domain.value);
                }
            }
            context.transaction()?.alter(Object::Type(ty))
        }
        _ => Ok(()),
    }
}

fn remove_part(table: &mut Table, part: Part) {
    match part {
        Part::Whole => {}
        Part::Column(place) => {
            let Column { name, ty, .. } = &table.columns[place];
            table.columns[place] = Column { dropped: true, ..Column::new(name, *ty) };
        }
        Part::Default(place) => clear_default(&mut table.columns[place]),
        Part::Index(id) | Part::Constraint(id) => {
            table.primary_key.take_if(|key| key.id == id);
            table.indexes.retain(|index| index.id != id);
            table.checks.retain(|check| check.id != id);
            table.foreign_keys.retain(|key| key.id != id);
        }
    }
}
