//! `REPLICA IDENTITY USING INDEX`.

use wakeline_catalog::{ReplicaIdentity, Table};
use wakeline_types::{Error, Result, SqlState};

use crate::context::Context;
use crate::dictionary::Dictionary;

/// The replica identity for the index `name`, which must be unique and have no nullable column.
pub fn using_index(context: &Context, table: &Table, name: &str) -> Result<ReplicaIdentity> {
    let unfit = |message| Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
    let Some(index) = table.all_indexes().find(|index| index.name == name) else {
        if Dictionary::of(context)?.relation_named(Some(&table.schema), name).is_some() {
            return unfit(format!("\"{name}\" is not an index for table \"{}\"", table.name));
        }
        let message = format!("index \"{name}\" for table \"{}\" does not exist", table.name);
        return Err(Error::new(SqlState::UNDEFINED_OBJECT, message));
    };
    if !index.unique {
        return unfit(format!("cannot use non-unique index \"{name}\" as replica identity"));
    }
    if !index.is_plain() {
        let message =
            format!("cannot use partial or expression index \"{name}\" as replica identity");
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
    }
    match index.positions().map(|position| &table.columns[position]).find(|each| !each.not_null) {
        Some(column) => unfit(format!(
            "index \"{name}\" cannot be used as replica identity because column \"{}\" is nullable",
            column.name
        )),
        None => Ok(ReplicaIdentity::Index(index.id)),
    }
}

pub fn check_may_be_null(table: &Table, place: usize) -> Result<()> {
    if matches!(table.replica_identity, ReplicaIdentity::Index(_)) && table.identifies(place) {
        let name = &table.columns[place].name;
        let message = format!("column \"{name}\" is in index used as replica identity");
        return Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message));
    }
    Ok(())
}
