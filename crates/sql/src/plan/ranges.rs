//! The ranges of keys that an [`Access`] reads, once the values in its conditions are known.

use std::ops::Bound;

use wakeline_engine::KeyFilter;
use wakeline_expr::{Comparison, Expr};
use wakeline_types::Result;
use wakeline_value::{Type, Value};

use super::access::or_equal;
use super::{Access, KeyBound, NextKey};
use crate::execute::Row;

impl Access {
    /// The ranges, which ascend and do not overlap. `among` holds the values for [`NextKey::Among`], without
    /// which that key is not limited.
    pub fn ranges(
        &self,
        keys: &[Expr],
        among: Option<Row>,
        eval: &mut dyn FnMut(&Expr) -> Result<Value>,
    ) -> Result<Vec<KeyFilter>> {
        let mut prefixes = vec![Row::new()];
        for (alternatives, key) in self.prefixes.iter().zip(keys) {
            prefixes = extended(
                prefixes,
                alternatives.iter().map(&mut *eval).collect::<Result<_>>()?,
                key.ty,
            );
        }
        let rest = &keys[self.prefixes.len()..];
        let endings = match (&self.next_key, among) {
            (NextKey::Within(bounds), _) => within(bounds, rest[0].ty, eval)?.into_iter().collect(),
            (NextKey::Beyond(comparison, values), _) => {
                beyond(*comparison, values.iter().map(eval).collect::<Result<_>>()?, rest)
            }
            (_, among) => {
                if let Some(values) = among {
                    prefixes = extended(prefixes, values, rest[0].ty);
                }
                return Ok(prefixes
                    .into_iter()
                    .map(|equal| KeyFilter { equal, ..KeyFilter::ALL })
                    .collect());
            }
        };
        let after = |prefix: &Row, ending: &KeyFilter| KeyFilter {
            equal: [&prefix[..], &ending.equal].concat(),
            ..ending.clone()
        };
        Ok(prefixes.iter().flat_map(|it| endings.iter().map(|ending| after(it, ending))).collect())
    }
}

fn can_be_key(value: &Value, ty: Type) -> bool {
    !value.is_null() && nearest_if_beyond(value, ty).is_none()
}

/// Each of `prefixes`, followed by each of `values`.
fn extended(prefixes: Vec<Row>, mut values: Row, ty: Type) -> Vec<Row> {
    values.retain(|value| can_be_key(value, ty));
    values.sort_by(Value::compare);
    values.dedup_by(|a, b| a.compare(b).is_eq());
    let extend = |prefix: Row| {
        values.iter().map(move |value| prefix.iter().chain([value]).cloned().collect())
    };
    prefixes.into_iter().flat_map(extend).collect()
}

fn within(
    bounds: &[KeyBound],
    ty: Type,
    eval: &mut dyn FnMut(&Expr) -> Result<Value>,
) -> Result<Option<KeyFilter>> {
    let mut range = KeyFilter::ALL;
    for KeyBound { comparison, value } in bounds {
        let value = eval(value)?;
        match nearest_if_beyond(&value, ty) {
            None if !value.is_null() => narrow(&mut range, *comparison, value),
            // The bound is outside the column's type, and every value of the type satisfies it.
            Some(nearest) if comparison.holds(nearest.compare(&value)) => {}
            _ => return Ok(None),
        }
    }
    Ok(Some(range))
}

/// The ranges for a comparison of rows. `(a, b) > (1, 2)` is `a = 1 AND b > 2`, and then `a > 1`.
fn beyond(comparison: Comparison, mut values: Row, keys: &[Expr]) -> Vec<KeyFilter> {
    let usable =
        values.iter().zip(keys).take_while(|(value, key)| can_be_key(value, key.ty)).count();
    let last = if usable < values.len() { or_equal(comparison) } else { comparison };
    let is_less = matches!(comparison, Comparison::Less | Comparison::LessOrEqual);
    values.truncate(usable);
    let mut ranges = Vec::new();
    while let Some(value) = values.pop() {
        let strict = if is_less { Comparison::Less } else { Comparison::Greater };
        let mut range = KeyFilter { equal: values.clone(), ..KeyFilter::ALL };
        narrow(&mut range, if ranges.is_empty() { last } else { strict }, value);
        ranges.push(range);
    }
    if is_less {
        ranges.reverse();
    }
    if ranges.is_empty() { vec![KeyFilter::ALL] } else { ranges }
}

/// If `value` is an integer outside the range of `ty`, returns the nearest value within it. This
/// happens when a column is compared with a wider integer, which cannot be encoded as a key.
fn nearest_if_beyond(value: &Value, ty: Type) -> Option<Value> {
    let Value::Int(integer) = value else { return None };
    let range = ty.integer_range();
    (!range.contains(integer)).then(|| Value::Int(*integer.clamp(range.start(), range.end())))
}

fn narrow(range: &mut KeyFilter, comparison: Comparison, value: Value) {
    let (side, make): (_, fn(Value) -> Bound<Value>) = match comparison {
        Comparison::Less => (&mut range.upper, Bound::Excluded),
        Comparison::LessOrEqual => (&mut range.upper, Bound::Included),
        Comparison::Greater => (&mut range.lower, Bound::Excluded),
        Comparison::GreaterOrEqual => (&mut range.lower, Bound::Included),
        Comparison::Equal | Comparison::NotEqual => return,
    };
    let is_tight_already = match &*side {
        Bound::Included(old) | Bound::Excluded(old) => comparison.holds(old.compare(&value)),
        Bound::Unbounded => false,
    };
    if !is_tight_already {
        *side = make(value);
    }
}
