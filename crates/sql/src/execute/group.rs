//! Grouping, by hashing.
//!
//! The inputs of an aggregate that is ordered, is distinct or keeps them are sorted by group instead. Such
//! an aggregate is then computed for one group at a time, as the groups are returned.

use wakeline_expr::{Accumulator, Expr};
use wakeline_types::Result;
use wakeline_value::{Value, check_value_size};

use super::spill::{Batches, Budget, Hash, KeyTable, Sorter};
use super::{Operator, Row, Rows, agree};
use crate::context::Context;
use crate::plan::{AggregateCall, SortKey};
use crate::stack::check_stack;

/// The most inputs of a `DISTINCT` aggregate that are remembered. A larger table would miss the CPU's
/// cache, and then saves little over sorting the repeats.
const REMEMBERED_INPUTS_MAX: usize = 1 << 16;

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

/// Collects an aggregate's inputs. Each row holds the number of a group, the values of `ORDER BY`, and
/// the arguments.
struct UnsortedInputs {
    sorter: Sorter,
    /// For a `DISTINCT` aggregate, the first rows that came, so that their repeats need not be sorted.
    remembered: KeyTable,
    /// `None` if no more rows are to be remembered.
    budget: Option<Budget>,
}

impl UnsortedInputs {
    fn push(&mut self, context: &Context, row: &[Value]) -> Result<()> {
        match &mut self.budget {
            Some(_) if !self.remembered.insert_if_new(row) => return Ok(()),
            Some(budget) => {
                let fits = budget.spend(context, KeyTable::entry_bytes(row));
                if !fits || self.remembered.len() == REMEMBERED_INPUTS_MAX {
                    self.remembered = KeyTable::default();
                    self.budget = None;
                }
            }
            None => {}
        }
        self.sorter.push(context, row)
    }

    fn sort(self, context: &mut Context) -> Result<SortedInputs> {
        let mut rows = self.sorter.finish(context)?;
        let mut first = Row::new();
        Ok(SortedInputs { next: rows.next(context, &mut first)?.then_some(first), rows })
    }
}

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

    fn inputs_to_sort(&self, context: &Context, call: &AggregateCall) -> Option<UnsortedInputs> {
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
        Some(UnsortedInputs {
            sorter: Sorter::new(context, keys),
            remembered: KeyTable::default(),
            budget: call.distinct.then(|| Budget::new(context)),
        })
    }

    /// Reads the next row of the batch, and its keys. A row that was put off has brought its keys along,
    /// since a volatile key must not be computed twice.
    #[inline]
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
        check_stack()?;
        let mut unsorted: Vec<_> =
            self.aggregates.iter().map(|it| self.inputs_to_sort(context, it)).collect();
        let fresh: Vec<_> =
            self.aggregates.iter().map(|it| Accumulator::new(it.function)).collect();
        let mut groups = KeyTable::default();
        let mut accumulators = if self.keys.is_empty() { fresh.clone() } else { Vec::new() };
        let (mut row, mut key, mut values) = (Row::new(), Row::new(), Row::new());
        while self.read(context, &mut row, &mut key)? {
            let group = if key.is_empty() {
                0
            } else {
                let hash = Hash::of(&key);
                match groups.find(hash, &key) {
                    Some(group) => group,
                    None if self.batches.is_full() => {
                        row.append(&mut key);
                        self.batches.put_off(hash, &row)?;
                        continue;
                    }
                    None => {
                        let bytes = KeyTable::entry_bytes(&key) + size_of_val(&fresh[..]);
                        self.batches.spend(context, bytes)?;
                        accumulators.extend_from_slice(&fresh);
                        groups.insert(hash, &key)
                    }
                }
            };
            let states = accumulators[group * fresh.len()..].iter_mut().zip(&mut unsorted);
            for (call, (accumulator, unsorted)) in self.aggregates.iter().zip(states) {
                if !call.filter.as_ref().map_or(Ok(true), |filter| filter.holds(&row, context))? {
                    continue;
                }
                let Some(unsorted) = unsorted else {
                    let arguments = Expr::borrow_all(&call.arguments, &row, context, &mut values)?;
                    add(call, accumulator, arguments)?;
                    continue;
                };
                Expr::eval_all(&call.arguments, &row, context, &mut values)?;
                values.insert(0, Value::Int(group as i64));
                for (key, place) in call.order.iter().zip(1..) {
                    values.insert(place, key.by.eval(&row, context)?);
                }
                unsorted.push(context, &values)?;
            }
        }
        let sorted = unsorted.into_iter().map(|it| it.map(|it| it.sort(context)).transpose());
        Ok(Gathered {
            groups: if self.keys.is_empty() { 1 } else { groups.len() },
            returned: 0,
            keys: groups.into_values().into_iter(),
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
