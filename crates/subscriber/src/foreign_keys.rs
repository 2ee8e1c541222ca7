//! Follows the foreign keys among a Wakeline publisher's tables.
//!
//! They are written straight into the catalog. The publisher has validated them, and a subscription's
//! own writes never enforce them.

use std::sync::Arc;

use wakeline_catalog::{ForeignKey, Object, Table};
use wakeline_decode::definitions::{ForeignKeyDefinition, TableDefinition};
use wakeline_types::{Oid, Result};

use crate::catalog::table_named;
use crate::reshape::Reshaper;

impl Reshaper<'_> {
    /// Removes the keys that only `old` has, and adds those of `new` whose parents exist here.
    pub fn follow_foreign_keys(
        &mut self,
        id: Oid,
        old: &[ForeignKeyDefinition],
        new: &TableDefinition,
    ) -> Result<()> {
        let before = self.table(id)?;
        let mut table = Table::clone(&before);
        let gone: Vec<_> = old.iter().filter(|key| !new.foreign_keys.contains(key)).collect();
        table.foreign_keys.retain(|local| gone.iter().all(|it| it.key.name != local.name));
        for remote in &new.foreign_keys {
            if table.constraints().all(|(_, name)| name != remote.key.name) {
                let key = self.local_key(&table, new, remote)?;
                table.foreign_keys.extend(key);
            }
        }
        if table == *before {
            Ok(())
        } else {
            self.transaction.alter(Object::Table(Arc::new(table)))
        }
    }

    fn local_key(
        &self,
        table: &Table,
        of: &TableDefinition,
        remote: &ForeignKeyDefinition,
    ) -> Result<Option<ForeignKey>> {
        let [schema, name] = &remote.parent;
        let found = self.transaction.catalog(|all| table_named(all, table.database, schema, name));
        let Some(parent) = found.map(|it| self.table(it.id)).transpose()? else { return Ok(None) };
        let own = |numbers: &[usize]| -> Option<Vec<usize>> {
            numbers
                .iter()
                .map(|number| Some(table.column_named(&of.column(*number)?.name)?.0))
                .collect()
        };
        let id = self.transaction.new_id()?;
        let translate = || {
            let places =
                remote.parent_columns.iter().map(|name| Some(parent.column_named(name)?.0));
            let parent_columns: Vec<_> = places.collect::<Option<_>>()?;
            let index = parent.all_indexes().find(|it| {
                let is_on_them = it.positions().all(|place| parent_columns.contains(&place));
                it.unique && it.is_plain() && it.columns.len() == parent_columns.len() && is_on_them
            })?;
            Some(ForeignKey {
                id,
                columns: own(&remote.key.columns).filter(|it| it.len() == parent_columns.len())?,
                set_on_delete: own(&remote.key.set_on_delete)?,
                parent: parent.id,
                parent_columns,
                parent_index: index.id,
                ..remote.key.clone()
            })
        };
        Ok(translate())
    }

    /// Removes the keys that refer to `parent` and that `is_lost` selects. The publisher has dropped
    /// them too, but may tell of their tables later.
    pub fn release_parent(
        &mut self,
        parent: Oid,
        is_lost: impl Fn(&ForeignKey) -> bool,
    ) -> Result<()> {
        let table = self.table(parent)?;
        for child in self.transaction.catalog(|all| all.children_of(&table)) {
            let mut child = self.table(child.id)?;
            let count = child.foreign_keys.len();
            Arc::make_mut(&mut child)
                .foreign_keys
                .retain(|key| key.parent != parent || !is_lost(key));
            if child.foreign_keys.len() < count {
                self.transaction.alter(Object::Table(child))?;
            }
        }
        Ok(())
    }
}
