//! Choosing the arbiters of an `ON CONFLICT` clause: the unique keys whose conflicts it handles.

use wakeline_catalog::{Index, Table};
use wakeline_expr::Expr;
use wakeline_types::{Error, Oid, Result, SqlState};

use super::expr::{Binder, Clause};
use crate::ast::ConflictTarget;
use crate::plan::{IndexShape, conjuncts, standard_forms};

/// The ids of the primary key and the unique indexes that match `target`.
pub(super) fn arbiters(
    binder: &mut Binder,
    table: &Table,
    target: &ConflictTarget,
) -> Result<Vec<Oid>> {
    let mut unique = table.all_indexes().filter(|index| index.unique);
    match target {
        ConflictTarget::Any => Ok(unique.map(|index| index.id).collect()),
        ConflictTarget::Constraint(wanted) => {
            let found = unique.find(|index| index.constraint && index.name == *wanted);
            found.map(|index| vec![index.id]).ok_or_else(|| {
                let message =
                    format!("constraint \"{wanted}\" for table \"{}\" does not exist", table.name);
                Error::new(SqlState::UNDEFINED_OBJECT, message)
            })
        }
        ConflictTarget::Index(keys, condition) => {
            let clause = Clause::plain("ON CONFLICT");
            let keys = keys.iter().map(|key| binder.bind(clause, key));
            let keys: Vec<Expr> = keys.collect::<Result<_>>()?;
            let condition =
                condition.as_ref().map(|it| binder.condition(clause, it)).transpose()?;
            inferred(table, unique, &keys, &conjuncts(condition))
        }
    }
}

fn inferred(
    table: &Table,
    unique: impl Iterator<Item = Index>,
    keys: &[Expr],
    conditions: &[Expr],
) -> Result<Vec<Oid>> {
    let covers = |all: &[Expr], some: &[Expr]| {
        some.iter().all(|wanted| all.iter().any(|key| key.kind == wanted.kind))
    };
    let conditions = standard_forms(conditions);
    let conditions: Vec<&Expr> = conditions.iter().map(AsRef::as_ref).collect();
    let mut ids = Vec::new();
    for index in unique {
        let shape = IndexShape::of(table, &index)?;
        if covers(&shape.keys, keys) && covers(keys, &shape.keys) && shape.serves(&conditions) {
            ids.push(index.id);
        }
    }
    if ids.is_empty() {
        let message =
            "there is no unique or exclusion constraint matching the ON CONFLICT specification";
        return Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message));
    }
    Ok(ids)
}
