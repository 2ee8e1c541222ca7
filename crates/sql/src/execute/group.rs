//! Grouping, by hashing.
//!
//! The inputs of an aggregate that is ordered, is distinct or keeps them are sorted by group instead. Such
//! an aggregate is then computed for one group at a time, as the groups are returned.

use foldhash::HashMap;
use wakeline_expr::{Accumulator, Expr};
use wakeline_types::Result;
use wakeline_value::{Value, check_value_size};

use super::spill::{Batches, ENTRY_BYTES, Sorter, row_bytes};
use super::{Operator, Row, Rows, agree, encode_hash_key};
use crate::context::Context;
use crate::plan::{AggregateCall, SortKey};

/// Returns a row for each group. With no keys there is one group.
pub struct Groups {
    input: Rows,
    keys: Vec<Expr>,
    aggregates: Vec<AggregateCall>,
    batches: Batches,
    /// The groups of the current batch, once it has been read.
    gathered: Option<Gathered>,
}

struct Gathered {
    groups: usize,
    returned: usize,
    /// The keys and the accumulators of all the groups, one group after another.
    keys: std::vec::IntoIter<Value>,
    accumulators: std::vec::IntoIter<Accumulator>,
    /// One entry for each aggregate.
    sorted: Vec<Option<SortedInputs>>,
}

/// Each row holds the number of a group, the values of `ORDER BY`, and the arguments.
struct SortedInputs {
    rows: Rows,
    next: Option<Row>,
}

impl Groups {
    pub fn new(
        context: &Context,
        input: Rows,
        keys: Vec<Expr>,
        aggregates: Vec<AggregateCall>,
    ) -> Groups {
        Groups { input, keys, aggregates, batches: Batches::new(context), gathered: None }
    }

    fn sorter_for(&self, context: &Context, call: &AggregateCall) -> Option<Sorter> {
        let has_groups = !self.keys.is_empty();
        if call.order.is_empty() && !call.distinct && !(has_groups && call.function.body.grows()) {
            return None;
        }
        let mut keys: Vec<_> = has_groups.then(|| SortKey::ascending(0)).into_iter().collect();
        keys.extend(call.order.iter().zip(1..).map(|(key, place)| key.with(place)));
        if call.distinct {
            keys.extend(
                (1 + call.order.len()..).take(call.arguments.len()).map(SortKey::ascending),
            );
        }
        Some(Sorter::new(context, keys))
    }

    /// Reads the next row of the batch, and its keys. A row that was put off has brought its keys along,
    /// since a volatile key must not be computed twice.
    fn read(&mut self, context: &mut Context, row: &mut Row, keys: &mut Row) -> Result<bool> {
        if let Some(rows) = self.batches.put_off_rows() {
            let has_row = rows.next(context, row)?;
            keys.clear();
            keys.extend(row.drain(row.len().saturating_sub(self.keys.len())..));
            return Ok(has_row);
        }
        if !self.input.next(context, row)? {
            return Ok(false);
        }
        Expr::eval_all(&self.keys, row, context, keys).map(|()| true)
    }

    fn gather(&mut self, context: &mut Context) -> Result<Gathered> {
        let mut sorters: Vec<_> =
            self.aggregates.iter().map(|it| self.sorter_for(context, it)).collect();
        let fresh: Vec<_> =
            self.aggregates.iter().map(|it| Accumulator::new(it.function)).collect();
        let mut numbers = HashMap::<Box<[u8]>, usize>::default();
        let mut all_keys = Row::new();
        let mut accumulators = if self.keys.is_empty() { fresh.clone() } else { Vec::new() };
        let (mut row, mut values, mut hash_key) = (Row::new(), Row::new(), Vec::new());
        while self.read(context, &mut row, &mut values)? {
            encode_hash_key(&values, &mut hash_key);
            let group = match numbers.get(&hash_key[..]) {
                _ if self.keys.is_empty() => 0,
                Some(group) => *group,
                None if self.batches.is_full() => {
                    row.append(&mut values);
                    self.batches.put_off(&hash_key, &row)?;
                    continue;
                }
                None => {
                    let bytes = hash_key.len() + row_bytes(&values) + size_of_val(&fresh[..]);
                    self.batches.spend(context, ENTRY_BYTES + bytes)?;
                    all_keys.append(&mut values);
                    accumulators.extend_from_slice(&fresh);
                    numbers.insert(hash_key[..].into(), numbers.len());
                    numbers.len() - 1
                }
            };
            let states = accumulators[group * fresh.len()..].iter_mut().zip(&mut sorters);
            for (call, (accumulator, sorter)) in self.aggregates.iter().zip(states) {
                if !call.filter.as_ref().map_or(Ok(true), |filter| filter.holds(&row, context))? {
                    continue;
                }
                Expr::eval_all(&call.arguments, &row, context, &mut values)?;
                let Some(sorter) = sorter else {
                    add(call, accumulator, &values)?;
                    continue;
                };
                values.insert(0, Value::Int(group as i64));
                for (key, place) in call.order.iter().zip(1..) {
                    values.insert(place, key.by.eval(&row, context)?);
                }
                sorter.push(context, &values)?;
            }
        }
        let open = |sorter: Sorter, context: &mut Context| {
            let mut rows = sorter.finish(context)?;
            let mut first = Row::new();
            Ok(SortedInputs { next: rows.next(context, &mut first)?.then_some(first), rows })
        };
        let sorted =
            sorters.into_iter().map(|it| it.map(|sorter| open(sorter, context)).transpose());
        Ok(Gathered {
            groups: if self.keys.is_empty() { 1 } else { numbers.len() },
            returned: 0,
            keys: all_keys.into_iter(),
            accumulators: accumulators.into_iter(),
            sorted: sorted.collect::<Result<_>>()?,
        })
    }
}

/// Adds one row's arguments, and fails as soon as the result is sure to be too large for a value.
#[inline]
fn add(call: &AggregateCall, accumulator: &mut Accumulator, arguments: &[Value]) -> Result<()> {
    if !call.function.body.grows() {
        return accumulator.add(arguments);
    }
    let megabytes_before = accumulator.memory_bytes() >> 20;
    accumulator.add(arguments)?;
    let bytes = accumulator.memory_bytes();
    if bytes >> 20 > megabytes_before { check_value_size(bytes) } else { Ok(()) }
}

impl SortedInputs {
    fn feed(
        &mut self,
        context: &mut Context,
        group: usize,
        call: &AggregateCall,
        accumulator: &mut Accumulator,
    ) -> Result<()> {
        let first_argument = 1 + call.order.len();
        let mut previous = Row::new();
        while let Some(mut row) = self.next.take_if(|row| row[0] == Value::Int(group as i64)) {
            let arguments = &row[first_argument..];
            let is_repeated = |earlier: &[Value]| call.distinct && agree(earlier, arguments);
            if previous.is_empty() || !is_repeated(&previous[first_argument..]) {
                add(call, accumulator, arguments)?;
            }
            std::mem::swap(&mut previous, &mut row);
            self.next = self.rows.next(context, &mut row)?.then_some(row);
        }
        Ok(())
    }
}

impl Operator for Groups {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        let gathered = loop {
            match &mut self.gathered {
                Some(gathered) if gathered.returned < gathered.groups => break gathered,
                Some(_) if !self.batches.advance()? => return Ok(false),
                _ => {
                    self.gathered = None;
                    self.gathered = Some(self.gather(context)?);
                }
            }
        };
        row.clear();
        let calls = self.aggregates.iter().zip(&mut gathered.sorted);
        for ((call, sorted), mut accumulator) in calls.zip(&mut gathered.accumulators) {
            if let Some(sorted) = sorted {
                sorted.feed(context, gathered.returned, call, &mut accumulator)?;
            }
            row.push(accumulator.finish(&context.style)?);
        }
        row.extend(gathered.keys.by_ref().take(self.keys.len()));
        gathered.returned += 1;
        Ok(true)
    }
}
