//! The ranges of keys that an [`Access`] reads, once the values in its conditions are known.

use std::ops::Bound;

use wakeline_engine::KeyFilter;
use wakeline_expr::{Comparison, Environment, Expr};
use wakeline_types::{Result, Timestamp};
use wakeline_value::calendar::{self, DAY_MICROS};
use wakeline_value::{Style, Type, Value, compare_lists};

use super::access::COMBINATIONS_MAX;
use super::key_conditions::{is_converted_time, or_equal};
use super::{Access, KeyBound, NextKey, Prefix};
use crate::execute::Row;

impl Access {
    /// The ranges, which ascend and do not overlap. `among` holds the values for [`NextKey::Among`], without
    /// which that key is not limited.
    pub fn ranges(
        &self,
        keys: &[Expr],
        among: Option<Vec<Row>>,
        environment: &mut dyn Environment,
    ) -> Result<Vec<KeyFilter>> {
        let mut ranges = vec![KeyFilter::ALL];
        let mut rest = keys;
        for group in self.prefixes.chunk_by(|_, next| matches!(next, Prefix::Paired(_))) {
            let keys = rest.split_off(..group.len()).expect("each prefix has a key column");
            if let [Prefix::OneOf(values)] = group
                && let [value] = &values[..]
            {
                let value = value.eval(&[], environment)?;
                ranges.retain(|_| can_be_key(&value, keys[0].ty));
                ranges.iter_mut().for_each(|range| range.equal.push(value.clone()));
                continue;
            }
            let endings = points(group, keys, environment)?;
            // An array can be longer than it was taken to be.
            if ranges.len() > 1
                && endings.len() > 1
                && ranges.len() * endings.len() > COMBINATIONS_MAX
            {
                return Ok(ranges);
            }
            ranges = followed_by(&ranges, &endings);
        }
        let mut endings = match (&self.next_key, among) {
            (NextKey::Any, _) | (NextKey::Among(..), None) => return Ok(ranges),
            (NextKey::Among(..), Some(rows)) => {
                return Ok(followed_by(&ranges, &distinct_points(rows, rest)));
            }
            (NextKey::NotNull, _) => vec![KeyFilter::ALL],
            (NextKey::Within(bounds), _) => {
                Vec::from_iter(within(bounds, rest[0].ty, environment)?)
            }
            (NextKey::Like(pattern), _) => Vec::from_iter(like(&pattern.eval(&[], environment)?)?),
            (NextKey::Beyond(comparison, values), _) => {
                beyond(*comparison, computed(values, environment)?, rest)
            }
        };
        // None of those conditions holds for a null, and an index has its nulls last.
        for ending in endings.iter_mut().filter(|it| it.upper == Bound::Unbounded) {
            if self.index.is_some() {
                ending.upper = Bound::Excluded(Value::Null);
            }
        }
        Ok(followed_by(&ranges, &endings))
    }
}

fn computed(values: &[Expr], environment: &mut dyn Environment) -> Result<Row> {
    values.iter().map(|value| value.eval(&[], environment)).collect()
}

fn can_be_key(value: &Value, ty: Type) -> bool {
    !value.is_null() && nearest_if_beyond(value, ty).is_none()
}

/// Each of `ranges`, which only fix some columns, limited further by each of `endings`.
pub(super) fn followed_by(ranges: &[KeyFilter], endings: &[KeyFilter]) -> Vec<KeyFilter> {
    let after = |range: &KeyFilter, ending: &KeyFilter| KeyFilter {
        equal: [&range.equal[..], &ending.equal].concat(),
        lower: ending.lower.clone(),
        upper: ending.upper.clone(),
    };
    ranges.iter().flat_map(|range| endings.iter().map(|ending| after(range, ending))).collect()
}

/// The values that a prefix, with those that are paired with it, allows in the columns `keys`.
fn points(
    group: &[Prefix],
    keys: &[Expr],
    environment: &mut dyn Environment,
) -> Result<Vec<KeyFilter>> {
    let mut rows: Vec<Row> = Vec::new();
    for prefix in group {
        let values: Row = match prefix {
            Prefix::Null => {
                return Ok(vec![KeyFilter { equal: vec![Value::Null], ..KeyFilter::ALL }]);
            }
            Prefix::OneOf(values) | Prefix::Paired(values) => computed(values, environment)?,
            Prefix::ElementOf(array) => match array.eval(&[], environment)? {
                Value::Null => Row::new(),
                array => array.as_array()?.iter().cloned().collect(),
            },
        };
        rows.resize_with(values.len(), || Row::with_capacity(group.len()));
        rows.iter_mut().zip(values).for_each(|(row, value)| row.push(value));
    }
    Ok(distinct_points(rows, keys))
}

fn distinct_points(mut rows: Vec<Row>, keys: &[Expr]) -> Vec<KeyFilter> {
    rows.retain(|row| row.iter().zip(keys).all(|(value, key)| can_be_key(value, key.ty)));
    rows.sort_by(|a, b| compare_lists(a, b));
    rows.dedup_by(|a, b| compare_lists(a, b).is_eq());
    rows.into_iter().map(|equal| KeyFilter { equal, ..KeyFilter::ALL }).collect()
}

/// The texts that begin as those must which match a pattern of `LIKE`.
fn like(pattern: &Value) -> Result<Option<KeyFilter>> {
    if pattern.is_null() {
        return Ok(None);
    }
    let mut symbols = pattern.as_text()?.chars();
    let literal = || match symbols.next()? {
        '%' | '_' => None,
        '\\' => symbols.next(),
        plain => Some(plain),
    };
    let mut start: String = std::iter::from_fn(literal).collect();
    let mut range = KeyFilter { lower: Bound::Included(start.as_str().into()), ..KeyFilter::ALL };
    if let Some(following) = start.pop().and_then(|last| (last..=char::MAX).nth(1)) {
        start.push(following);
        range.upper = Bound::Excluded(start.into());
    }
    Ok(Some(range))
}

fn within(
    bounds: &[KeyBound],
    ty: Type,
    environment: &mut dyn Environment,
) -> Result<Option<KeyFilter>> {
    let mut range = KeyFilter::ALL;
    for KeyBound { comparison, value } in bounds {
        let is_converted = is_converted_time(ty, value.ty);
        let value = value.eval(&[], environment)?;
        match nearest_if_beyond(&value, ty) {
            None if is_converted && !value.is_null() => {
                // A time that is too near the end of the calendar to be converted limits nothing.
                let Ok([earliest, latest]) = local_times(&value, ty, environment.style()) else {
                    continue;
                };
                if !matches!(comparison, Comparison::Less | Comparison::LessOrEqual) {
                    narrow(&mut range, Comparison::GreaterOrEqual, earliest);
                }
                if !matches!(comparison, Comparison::Greater | Comparison::GreaterOrEqual) {
                    narrow(&mut range, Comparison::LessOrEqual, latest);
                }
            }
            None if !value.is_null() => narrow(&mut range, *comparison, value),
            // The bound is outside the column's type, and every value of the type satisfies it.
            Some(nearest) if comparison.holds(nearest.compare(&value)) => {}
            _ => return Ok(None),
        }
    }
    Ok(Some(range))
}

/// The least and the greatest value of `ty`, a `date` or a `timestamp`, that may convert to `time`. They differ
/// if the zone's clocks change within a day of it.
fn local_times(time: &Value, ty: Type, style: &Style) -> Result<[Value; 2]> {
    let [earliest, latest] = match *time {
        Value::Timestamptz(at) if calendar::is_finite(at) => {
            let by_clock_after = |micros: i64| -> Result<Timestamp> {
                Ok(Timestamp(calendar::to_local(Timestamp(at.0 + micros), style)?.0 - micros))
            };
            let mut times =
                [by_clock_after(-DAY_MICROS)?, by_clock_after(0)?, by_clock_after(DAY_MICROS)?];
            times.sort();
            [times[0], times[2]]
        }
        Value::Timestamptz(at) | Value::Timestamp(at) => [at; 2],
        _ => [calendar::NEGATIVE_INFINITY, calendar::INFINITY],
    };
    let as_key = |at| match ty {
        Type::Date => calendar::from_days(calendar::to_days(at)).map(Value::Date),
        _ => Ok(Value::Timestamp(at)),
    };
    Ok([as_key(earliest)?, as_key(latest)?])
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
