//! Merges consecutive definitions of a table into one schema change.
//!
//! One statement can log several definitions of a table, and the consumer should see only the
//! result.

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_proto::SchemaChange;
use wakeline_proto::schema_change::Kind;
use wakeline_types::{Lsn, Oid, Result};
use wakeline_value::Style;

use crate::values::shape_of;

pub(crate) struct Redefinition {
    /// The position of the first definition.
    pub position: Lsn,
    pub table: Oid,
    old: Option<Arc<Table>>,
    new: Option<Arc<Table>>,
    rewritten: bool,
}

impl Redefinition {
    /// Starts a redefinition that has not changed anything yet.
    pub fn of(position: Lsn, table: Oid, old: Option<Arc<Table>>) -> Redefinition {
        Redefinition { position, table, new: old.clone(), old, rewritten: false }
    }

    pub fn define(&mut self, new: Option<Arc<Table>>) {
        if let (Some(_), Some(before), Some(after)) = (&self.old, &self.new, &new) {
            self.rewritten |= recomputes_values(before, after);
        }
        self.new = new;
    }

    /// `None` if nothing that a consumer sees has changed, as with a truncation or a new index.
    pub fn message(&self, style: &Style) -> Result<Option<SchemaChange>> {
        let shape = |table: &Option<Arc<Table>>| {
            table.as_ref().map(|table| shape_of(table, style)).transpose()
        };
        let old = shape(&self.old)?;
        let new = shape(&self.new)?;
        let rewritten = self.rewritten && new.is_some();
        let kind = match (&old, &new) {
            _ if old == new && !rewritten => return Ok(None),
            (None, _) => Kind::Create,
            (_, None) => Kind::Drop,
            (Some(old), Some(new)) if (&old.schema, &old.name) != (&new.schema, &new.name) => {
                Kind::Rename
            }
            _ => Kind::Alter,
        };
        Ok(Some(SchemaChange { kind: kind.into(), old, new, rewritten }))
    }
}

/// Whether a rewrite may have changed the rows' values. A new primary key also copies the rows to
/// new storage, but leaves their values alone.
fn recomputes_values(before: &Table, after: &Table) -> bool {
    let types = |table: &Table| table.columns.iter().map(|c| (c.ty, c.typmod)).collect::<Vec<_>>();
    let only_the_key = before.key_columns() != after.key_columns() && types(before) == types(after);
    after.rewritten && after.space != before.space && !only_the_key
}
