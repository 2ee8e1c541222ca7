//! Choosing the arbiters of an `ON CONFLICT` clause: the unique keys whose conflicts it handles.

use wakeline_catalog::Table;
use wakeline_types::{Error, Oid, Result, SqlState};

use crate::ast::{ConflictTarget, Name};

/// The ids of the primary key and the unique indexes that match `target`.
pub(super) fn arbiters(table: &Table, target: &ConflictTarget) -> Result<Vec<Oid>> {
    let primary =
        table.primary_key.iter().map(|key| (key.id, Some(&key.name), key.columns.clone()));
    let unique = table.indexes.iter().filter(|index| index.unique).map(|index| {
        (index.id, index.constraint.then_some(&index.name), index.positions().collect())
    });
    let mut keys = primary.chain(unique);
    match target {
        ConflictTarget::Any => Ok(keys.map(|(id, ..)| id).collect()),
        ConflictTarget::Constraint(wanted) => {
            let message =
                format!("constraint \"{wanted}\" for table \"{}\" does not exist", table.name);
            let found = keys.find(|(_, name, _)| *name == Some(wanted));
            found
                .map(|(id, ..)| vec![id])
                .ok_or_else(|| Error::new(SqlState::UNDEFINED_OBJECT, message))
        }
        ConflictTarget::Columns(names) => {
            let place = |Name { text, at }: &Name| {
                let missing = || {
                    at.mark(Error::new(
                        SqlState::UNDEFINED_COLUMN,
                        format!("column \"{text}\" does not exist"),
                    ))
                };
                table.column_named(text).map(|(place, _)| place).ok_or_else(missing)
            };
            let wanted = names.iter().map(place).collect::<Result<Vec<_>>>()?;
            let covers =
                |all: &[usize], some: &[usize]| some.iter().all(|place| all.contains(place));
            let same =
                keys.filter(|(.., columns)| covers(columns, &wanted) && covers(&wanted, columns));
            let ids: Vec<_> = same.map(|(id, ..)| id).collect();
            let message =
                "there is no unique or exclusion constraint matching the ON CONFLICT specification";
            if ids.is_empty() {
                Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message))
            } else {
                Ok(ids)
            }
        }
    }
}
