//! Reports of conflicts between remote changes and local rows, in PostgreSQL's terms.

use wakeline_catalog::{Object, Table};
use wakeline_engine::{Direction, KeyFilter, Transaction};
use wakeline_sql::subscriptions::Conflict;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Style, Value};

use crate::target::Target;

fn report(conflict: Conflict, code: SqlState, Table { schema, name, .. }: &Table) -> Error {
    let kind = conflict.name();
    Error::new(code, format!("conflict detected on relation \"{schema}.{name}\": conflict={kind}"))
}

/// The warning for an update or a delete that found no row.
pub(crate) fn missing(conflict: Conflict, target: &Target) -> Error {
    let verb = if conflict == Conflict::UpdateMissing { "updated" } else { "deleted" };
    let identity = key(&target.table, target.compared(), &target.old);
    report(conflict, SqlState::WARNING, &target.table)
        .detail(format!("Could not find the row to be {verb}. Replica identity {identity}."))
}

/// The warning for an update or a delete of a row that was last written locally, or by another
/// `origin`.
pub(crate) fn overwritten(
    conflict: Conflict,
    transaction: &Transaction,
    target: &Target,
    origin: Option<Oid>,
) -> Error {
    let table = &target.table;
    let named = |id| transaction.catalog(|all| all.object(id)).and_then(Object::into_origin);
    let by = match origin.map(named) {
        None => "locally".to_owned(),
        Some(None) => "by a non-existent origin".to_owned(),
        Some(Some(origin)) => format!("by a different origin \"{}\"", origin.name),
    };
    let (verb, remote) = match conflict {
        Conflict::UpdateOriginDiffers => {
            ("Updating", format!("; remote row ({})", whole(table, &target.new)))
        }
        _ => ("Deleting", String::new()),
    };
    report(conflict, SqlState::WARNING, table).detail(format!(
        "{verb} the row that was modified {by}. Existing local row ({}){remote}; replica identity {}.",
        whole(table, &target.existing),
        key(table, target.compared(), &target.old)
    ))
}

/// Builds the error for a unique violation, by finding the rows that share a key with the new
/// row. The conflict is the given one unless several keys clash. If the table has a unique index,
/// the caller must have begun a statement just before the write.
pub(crate) fn existing(
    conflict: Conflict,
    transaction: &Transaction,
    target: &Target,
    cause: &Error,
) -> Result<(Conflict, Error)> {
    let updated = (conflict == Conflict::UpdateExists).then_some(&target.existing);
    // A write that failed at a unique index has left its row behind. Begin a new statement only
    // if that cannot have happened, because the statement would see that row.
    if !target.has_unique_index {
        transaction.begin_statement();
    }
    let table = &target.table;
    let new = &target.new;
    let primary = table.primary_key.iter().map(|key| (&key.name, key.columns.clone(), None));
    let unique = table.indexes.iter().filter(|index| index.unique);
    let unique = unique.map(|index| (&index.name, index.positions().collect(), Some(index)));
    let mut details = Vec::new();
    for (name, positions, index) in primary.chain(unique) {
        let equal: Vec<_> = positions.iter().map(|at| new[*at].clone()).collect();
        if equal.iter().any(Value::is_null) {
            continue;
        }
        let filter = KeyFilter { equal, ..KeyFilter::ALL };
        let mut row = Vec::new();
        let mut rows = match index {
            Some(index) => transaction.scan_index(table, index, &filter, Direction::Forward),
            None => transaction.scan(table, &filter, Direction::Forward),
        };
        if rows.next_row(&mut row)?.is_some() && updated != Some(&row) {
            details.push(format!(
                "Key already exists in unique index \"{name}\". Key {}; existing local row ({}); remote row ({}).",
                key(table, &positions, new),
                whole(table, &row),
                whole(table, new)
            ));
        }
    }
    if details.is_empty() {
        details.extend(cause.detail.clone());
    }
    let conflict = if details.len() > 1 { Conflict::MultipleUniqueConflicts } else { conflict };
    let error = report(conflict, SqlState::UNIQUE_VIOLATION, table).detail(details.join(" "));
    Ok((conflict, error.hint("Change the local row, or use ALTER SUBSCRIPTION ... SKIP.")))
}

/// The error for a change that matches several rows, because the publisher sent part of its key.
pub(crate) fn ambiguous(target: &Target) -> Error {
    let Table { schema, name, .. } = &*target.table;
    let identity = key(&target.table, target.compared(), &target.old);
    let message = format!(
        "more than one row of logical replication target relation \"{schema}.{name}\" has the replica identity {identity}"
    );
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("PostgreSQL before 18 does not send the generated columns of a key.")
        .hint("Give the publisher's table REPLICA IDENTITY FULL, and copy it again. If the rows here are duplicates, delete all but one.")
}

fn whole(table: &Table, row: &[Value]) -> String {
    values(table.live_columns().map(|(at, _)| &row[at]))
}

fn key(table: &Table, positions: &[usize], row: &[Value]) -> String {
    let names: Vec<_> = positions.iter().map(|at| table.columns[*at].name.as_str()).collect();
    format!("({})=({})", names.join(", "), values(positions.iter().map(|at| &row[*at])))
}

/// Formats values for an error's detail, truncating long ones.
fn values<'a>(values: impl Iterator<Item = &'a Value>) -> String {
    const SHOWN_BYTES: usize = 64;
    let shown = values.map(|value| match value.to_text(&Style::default()) {
        _ if value.is_null() => "null".to_owned(),
        text if text.len() > SHOWN_BYTES => {
            format!("{}...", &text[..text.floor_char_boundary(SHOWN_BYTES)])
        }
        text => text,
    });
    shown.collect::<Vec<_>>().join(", ")
}
