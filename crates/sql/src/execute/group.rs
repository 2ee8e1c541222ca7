//! Grouping and `DISTINCT`, both by hashing.

use std::collections::{HashMap, HashSet};

use wakeline_expr::{Accumulator, Expr};
use wakeline_types::Result;
use wakeline_value::{Value, key};

use super::sort::{compare, keys_in_place};
use super::{Budget, Operator, Row, Rows, row_bytes};
use crate::context::Context;
use crate::plan::AggregateCall;

/// The memory that a hash table entry uses, excluding its key.
pub const ENTRY_BYTES: usize = 48;

struct Group {
    keys: Row,
    accumulators: Vec<Accumulator>,
    /// The inputs of the ordered aggregates, which are sorted at the end. Each entry holds the
    /// index of the aggregate, the sort keys and the arguments.
    deferred: Vec<(usize, Row, Row)>,
}

/// Encodes `values` into `hash_key`. Rows that are not distinct from each other get the same key.
pub fn encode_hash_key(values: &[Value], hash_key: &mut Vec<u8>) {
    hash_key.clear();
    values.iter().for_each(|value| key::encode_nullable(value, hash_key));
}

/// Returns a row for each group, in order of first appearance. With no keys there is one group.
pub fn group(
    context: &mut Context,
    mut input: Rows,
    keys: Vec<Expr>,
    aggregates: Vec<AggregateCall>,
) -> Result<Vec<Row>> {
    let new_group = |keys: &Row| {
        let start = |call: &AggregateCall| Accumulator::new(call.function, call.distinct);
        Group {
            keys: keys.clone(),
            accumulators: aggregates.iter().map(start).collect(),
            deferred: Vec::new(),
        }
    };
    let orders = aggregates.iter().map(|call| keys_in_place(call.order.iter().cloned()));
    let orders: Vec<_> = orders.collect();
    let mut budget = Budget::new("grouping", context);
    let mut groups = Vec::new();
    let mut places = HashMap::<Box<[u8]>, usize>::new();
    let mut row = Row::new();
    let mut values = Row::new();
    let mut hash_key = Vec::new();
    if keys.is_empty() {
        groups.push(new_group(&values));
    }
    while input.next(context, &mut row)? {
        let mut place = 0;
        if !keys.is_empty() {
            Expr::eval_all(&keys, &row, context, &mut values)?;
            encode_hash_key(&values, &mut hash_key);
            place = places.get(&hash_key[..]).copied().unwrap_or(groups.len());
        }
        if place == groups.len() {
            budget.used_bytes += ENTRY_BYTES + hash_key.len() + row_bytes(&values);
            budget.used_bytes += aggregates.len() * size_of::<Accumulator>();
            places.insert(hash_key[..].into(), place);
            groups.push(new_group(&values));
        }
        let Group { accumulators, deferred, .. } = &mut groups[place];
        for (index, (call, accumulator)) in aggregates.iter().zip(accumulators).enumerate() {
            if call.filter.as_ref().map_or(Ok(true), |filter| filter.holds(&row, context))? {
                Expr::eval_all(&call.arguments, &row, context, &mut values)?;
                if !call.order.is_empty() {
                    let mut keys = Row::new();
                    Expr::eval_all(&orders[index].0, &row, context, &mut keys)?;
                    budget.used_bytes += row_bytes(&keys) + row_bytes(&values);
                    deferred.push((index, keys, values.clone()));
                    continue;
                }
                let before = accumulator.memory_bytes();
                accumulator.add(&values)?;
                budget.used_bytes = budget.used_bytes + accumulator.memory_bytes() - before;
            }
        }
        budget.check()?;
    }
    drop(places);
    let finish = |mut group: Group| {
        group
            .deferred
            .sort_by(|a, b| a.0.cmp(&b.0).then_with(|| compare(&orders[a.0].1, &a.1, &b.1)));
        for (index, _, arguments) in group.deferred {
            context.backend.check()?;
            group.accumulators[index].add(&arguments)?;
        }
        let results = group.accumulators.into_iter().map(|each| each.finish(&context.style));
        results.chain(group.keys.into_iter().map(Ok)).collect()
    };
    groups.into_iter().map(finish).collect()
}

pub struct Distinct {
    input: Rows,
    seen: HashSet<Box<[u8]>>,
    hash_key: Vec<u8>,
    budget: Budget,
}

impl Distinct {
    pub fn new(input: Rows, context: &Context) -> Distinct {
        let budget = Budget::new("DISTINCT", context);
        Distinct { input, seen: HashSet::new(), hash_key: Vec::new(), budget }
    }
}

impl Operator for Distinct {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while self.input.next(context, row)? {
            encode_hash_key(row, &mut self.hash_key);
            if !self.seen.contains(&self.hash_key[..]) {
                self.budget.used_bytes += ENTRY_BYTES + self.hash_key.len();
                self.budget.check()?;
                self.seen.insert(self.hash_key[..].into());
                return Ok(true);
            }
        }
        Ok(false)
    }
}
