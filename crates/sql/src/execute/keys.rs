//! The rows of a [`KeySet`], for testing membership.

use wakeline_types::Result;
use wakeline_value::Value;

use super::spill::{Budget, Hash, HashTable, HashTableBuilder, KeyTable, Probe};
use super::{Row, agree, start};
use crate::context::Context;
use crate::plan::KeySet;

pub struct Keys {
    /// The first distinct rows, as many as fit in the budget.
    first: KeyTable,
    _budget: Budget,
    /// The other rows, which may repeat.
    overflow: Option<HashTable>,
    has_null: bool,
}

impl Keys {
    pub fn collect(context: &mut Context, set: &KeySet) -> Result<Keys> {
        let mut rows = start(context, set.plan.clone())?;
        let (mut first, mut budget) = (KeyTable::default(), Budget::new(context));
        let mut overflow = None::<HashTableBuilder>;
        let mut has_null = false;
        let mut row = Row::new();
        while rows.next(context, &mut row)? {
            let hash = Hash::of(&row);
            if first.find(hash, &row).is_some() {
                continue;
            }
            has_null |= row.iter().any(Value::is_null);
            if let Some(overflow) = &mut overflow {
                overflow.add(context, hash, &row)?;
                continue;
            }
            first.insert(hash, &row);
            if !budget.spend(context, KeyTable::entry_bytes(&row)) {
                overflow = Some(HashTableBuilder::new(context));
            }
        }
        drop(rows);
        let overflow = overflow.map(|builder| builder.finish(context)).transpose()?;
        Ok(Keys { first, _budget: budget, overflow, has_null })
    }

    pub fn is_empty(&self) -> bool {
        self.first.len() == 0
    }

    /// The values in some columns, unless the rows were too many for the budget.
    pub fn values_in_memory(&self, columns: &[usize]) -> Option<Vec<Row>> {
        let values =
            self.first.keys().map(|row| columns.iter().map(|it| row[*it].clone()).collect());
        self.overflow.is_none().then(|| values.collect())
    }

    pub fn contain(&self, sought: &[Value]) -> Result<bool> {
        if self.is_empty() || sought.iter().any(Value::is_null) {
            return Ok(false);
        }
        let hash = Hash::of(sought);
        Ok(self.first.find(hash, sought).is_some()
            || self.any_in_overflow(Some(hash), |row| Ok(agree(row, sought)))?)
    }

    /// Whether some row differs from `sought` only where one of the two is null.
    pub fn may_contain(&self, context: &Context, sought: &[Value]) -> Result<bool> {
        let has_null = self.has_null || sought.iter().any(Value::is_null);
        if !has_null || sought.len() == 1 {
            return Ok(has_null);
        }
        let may_be_equal =
            |(a, b): (&Value, &Value)| a.is_null() || b.is_null() || a.compare(b).is_eq();
        let may_match = |row: &[Value]| {
            context.backend.check().map(|()| row.iter().zip(sought).all(may_be_equal))
        };
        for row in self.first.keys() {
            if may_match(row)? {
                return Ok(true);
            }
        }
        self.any_in_overflow(None, may_match)
    }

    /// Tests the rows that may have `hash`, or with `None` all of them.
    fn any_in_overflow(
        &self,
        hash: Option<Hash>,
        test: impl Fn(&[Value]) -> Result<bool>,
    ) -> Result<bool> {
        let Some(table) = &self.overflow else { return Ok(false) };
        let (mut probe, mut row) = (Probe::default(), Row::new());
        table.seek(&mut probe, hash);
        while table.next(&mut probe, 0, &mut row)?.is_some() {
            if test(&row)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
