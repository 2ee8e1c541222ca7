//! Creating enums, and adding and renaming their labels.

use std::sync::Arc;

use wakeline_catalog::{LABELS_MAX, Labels, Object, Table, TypeDefinition, TypeKind};
use wakeline_engine::LockMode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{NAME_BYTES_MAX, Value};

use super::rename::restated_users;
use super::temporary::schema_for;
use super::{fail, indexes, lookup, skip_existing};
use crate::ast::{LabelChange, ObjectKind, QualifiedName, RoleName};
use crate::command::roles::{ALTER_LOCK, hold};
use crate::context::Context;
use crate::print::{Renaming, Spelling};

/// Creates an enum or a domain.
pub fn create_type(
    context: &mut Context,
    name: &QualifiedName,
    kind: impl FnOnce(&Context) -> Result<TypeKind>,
) -> Result<()> {
    let schema = schema_for(context, name, false)?;
    let transaction = context.transaction()?;
    let database = transaction.database();
    if context
        .catalog(|it| it.relation(database, &schema, &name.name))
        .is_some_and(|it| it.name() == name.name)
    {
        return fail(SqlState::DUPLICATE_OBJECT, format!("type \"{}\" already exists", name.name));
    }
    let (id, owner) = (transaction.new_type_id()?, hold(context, &RoleName::CurrentUser)?);
    let ty = TypeDefinition {
        id,
        database,
        schema,
        name: name.name.clone(),
        owner,
        kind: kind(context)?,
    };
    transaction.create(Object::Type(Arc::new(ty)))
}

pub fn create(context: &mut Context, name: &QualifiedName, texts: &[String]) -> Result<()> {
    create_type(context, name, |context| {
        let mut labels = Labels::default();
        for text in texts {
            require_new(&labels, text)??;
            labels.insert(labels.0.len(), context.transaction()?.new_id()?, text);
        }
        Ok(TypeKind::Enum(labels))
    })
}

/// Fails if `text` cannot be one more label. The inner error says that it is a label already.
fn require_new(labels: &Labels, text: &str) -> Result<Result<()>> {
    if text.len() > NAME_BYTES_MAX {
        return Err(Error::new(SqlState::INVALID_NAME, format!("invalid enum label \"{text}\""))
            .detail(format!("Labels must be {NAME_BYTES_MAX} bytes or less.")));
    }
    if labels.0.len() == LABELS_MAX {
        return fail(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            format!("an enum can have at most {LABELS_MAX} labels"),
        );
    }
    let taken =
        |_| fail(SqlState::DUPLICATE_OBJECT, format!("enum label \"{text}\" already exists"));
    Ok(labels.position(text).map_or(Ok(()), taken))
}

fn position(labels: &Labels, text: &str) -> Result<usize> {
    let message = format!("\"{text}\" is not an existing enum label");
    labels.position(text).ok_or_else(|| Error::new(SqlState::INVALID_PARAMETER_VALUE, message))
}

pub fn alter(context: &mut Context, name: &QualifiedName, change: &LabelChange) -> Result<()> {
    let old = lookup::existing(context, ObjectKind::Type, name, ALTER_LOCK)?.object.into_type();
    let Some((old, mut labels)) = old.as_ref().and_then(|it| Some((it, it.labels()?.clone())))
    else {
        return fail(SqlState::WRONG_OBJECT_TYPE, format!("{name} is not an enum"));
    };
    let transaction = context.transaction()?;
    let (renaming, changes_values) = match change {
        LabelChange::Add { label, if_not_exists, neighbour } => {
            if let Err(taken) = require_new(&labels, label)? {
                return skip_existing(context, *if_not_exists, taken);
            }
            let place = match neighbour {
                Some((text, is_after)) => position(&labels, text)? + usize::from(*is_after),
                None => labels.0.len(),
            };
            (None, labels.insert(place, transaction.new_id()?, label))
        }
        LabelChange::Rename { from, to } => {
            let place = position(&labels, from)?;
            require_new(&labels, to)??;
            labels.0[place].text = to.as_str().into();
            (Some(Renaming::Label { ty: old.id, from, to }), true)
        }
    };
    let new =
        Arc::new(TypeDefinition { kind: TypeKind::Enum(labels), ..TypeDefinition::clone(old) });
    if !changes_values {
        return transaction.alter(Object::Type(new));
    }
    transaction.lock_id(old.id, LockMode::AccessExclusive)?;
    let users =
        restated_users(context, &[old.id], renaming.map_or(Spelling::STORED, Spelling::after))?;
    transaction.alter(Object::Type(new.clone()))?;
    let (tables, others): (Vec<_>, Vec<_>) =
        users.into_values().partition(|it| matches!(it, Object::Table(_)));
    others.into_iter().try_for_each(|object| transaction.alter(object))?;
    tables
        .into_iter()
        .filter_map(Object::into_table)
        .try_for_each(|table| relabel(context, &table, &new, renaming))
}

/// Rewrites a table, whose stored values hold the text and the rank of their labels.
fn relabel(
    context: &Context,
    table: &Arc<Table>,
    ty: &TypeDefinition,
    renaming: Option<Renaming>,
) -> Result<()> {
    let holds_labels =
        |place: &usize| table.columns[*place].ty.user_type().is_some_and(|it| it.id == ty.id);
    let places: Vec<_> =
        table.live_columns().map(|(place, _)| place).filter(holds_labels).collect();
    let mut new = Table { recomputed: false, ..Table::clone(table) };
    places.iter().for_each(|place| new.columns[*place].missing = None);
    indexes::recompile(context, &mut new)?;
    let text_of = |value: &Value| match (value, renaming) {
        (Value::Label(_, text), Some(Renaming::Label { from, to, .. })) if **text == *from => {
            Ok(to.into())
        }
        (Value::Label(_, text), _) => Ok(Value::Text(text.clone())),
        (null, _) => Ok(null.clone()),
    };
    let convert = |values: &mut Vec<Value>| {
        places.iter().try_for_each(|place| {
            let texts = match &values[*place] {
                Value::Array(all) => all.map(text_of).map(Value::Array),
                one => text_of(one),
            };
            ty.resolve(texts?).map(|value| values[*place] = value)
        })
    };
    context.transaction()?.rewrite(table, new, convert).map(drop)
}
