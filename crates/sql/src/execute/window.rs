//! Window functions. The whole input is held in memory, and is sorted once for each call.

use std::ops::Range;

use wakeline_expr::{Accumulator, Aggregate, Expr, Function};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::sort::{compare, keys_in_place};
use super::{Budget, Row, Rows, row_bytes};
use crate::ast::{Frame, FrameBound, FrameUnit};
use crate::context::Context;
use crate::plan::{SortKey, WindowCall, WindowFunction};

/// The values that one window function call needs from one input row.
struct Member {
    /// The row's position in the input.
    place: usize,
    /// The values of `PARTITION BY`, followed by those of `ORDER BY`.
    keys: Row,
    /// None if the call's filter rejects the row.
    arguments: Option<Row>,
}

/// Returns the input rows with the calls' results prepended, sorted by the last call's window.
pub fn compute(context: &mut Context, mut input: Rows, calls: &[WindowCall]) -> Result<Vec<Row>> {
    let mut budget = Budget::new("a window function", context);
    let mut rows = Vec::new();
    let mut row = Row::new();
    while input.next(context, &mut row)? {
        budget.spend(row_bytes(&row))?;
        rows.push(row.clone());
    }
    let mut results = vec![Row::new(); rows.len()];
    let mut order = Vec::new();
    for call in calls {
        let frame = call.frame.try_map(|offset| frame_offset(context, offset))?;
        let members = sorted_members(context, call, &rows)?;
        let shared = call.partition.len();
        for members in members.chunk_by(|a, b| agree(&a.keys[..shared], &b.keys[..shared])) {
            let mut partition = Partition::new(members, &frame);
            for (index, member) in members.iter().enumerate() {
                let result = partition.result(context, call.function, index)?;
                budget.spend(result.memory_bytes())?;
                results[member.place].push(result);
            }
        }
        order = members.iter().map(|member| member.place).collect();
    }
    let finish = |place: usize| {
        results[place].append(&mut rows[place]);
        std::mem::take(&mut results[place])
    };
    Ok(order.into_iter().map(finish).collect())
}

fn frame_offset(context: &mut Context, offset: &Expr) -> Result<usize> {
    let (code, fault) = match offset.eval(&[], context)? {
        Value::Null => (SqlState::NULL_VALUE_NOT_ALLOWED, "null"),
        value => match usize::try_from(value.as_int()?) {
            Ok(offset) => return Ok(offset),
            Err(_) => (SqlState::INVALID_PRECEDING_OR_FOLLOWING_SIZE, "negative"),
        },
    };
    Err(Error::new(code, format!("the offset of a window frame must not be {fault}")))
}

fn sorted_members(context: &mut Context, call: &WindowCall, rows: &[Row]) -> Result<Vec<Member>> {
    let ascending = |by: &Expr| SortKey { by: by.clone(), descending: false, nulls_first: false };
    let all_keys = call.partition.iter().map(ascending).chain(call.order.iter().cloned());
    let (exprs, order) = keys_in_place(all_keys);
    let mut members = Vec::new();
    let mut budget = Budget::new("a window function", context);
    for (place, row) in rows.iter().enumerate() {
        context.backend.check()?;
        let mut keys = Row::new();
        let mut arguments = None;
        Expr::eval_all(&exprs, row, context, &mut keys)?;
        if call.filter.as_ref().map_or(Ok(true), |filter| filter.holds(row, context))? {
            Expr::eval_all(&call.arguments, row, context, arguments.insert(Row::new()))?;
        }
        budget.spend(row_bytes(&keys) + arguments.as_deref().map_or(0, row_bytes))?;
        members.push(Member { place, keys, arguments });
    }
    members.sort_by(|a, b| compare(&order, &a.keys, &b.keys));
    Ok(members)
}

fn agree(a: &[Value], b: &[Value]) -> bool {
    a.iter().zip(b).all(|(a, b)| a.compare(b).is_eq())
}

struct Partition<'a> {
    members: &'a [Member],
    frame: &'a Frame<usize>,
    /// The index at which each peer group starts, followed by the end of the last group.
    groups: Vec<usize>,
    /// The aggregate's state, and the rows that it covers. If the next frame starts at the same
    /// row, only the additional rows are accumulated.
    running: Option<(Accumulator, Range<usize>)>,
}

impl<'a> Partition<'a> {
    fn new(members: &'a [Member], frame: &'a Frame<usize>) -> Partition<'a> {
        let mut groups = vec![0];
        for peers in members.chunk_by(|a, b| agree(&a.keys, &b.keys)) {
            groups.push(groups[groups.len() - 1] + peers.len());
        }
        Partition { members, frame, groups, running: None }
    }

    fn result(
        &mut self,
        context: &Context,
        function: WindowFunction,
        index: usize,
    ) -> Result<Value> {
        context.backend.check()?;
        let group = self.groups.partition_point(|start| *start <= index) - 1;
        let before = self.groups[group];
        let count = self.members.len();
        let mut frame = self.frame_of(index, group);
        let ordinal = |place: usize| Value::Int(place as i64 + 1);
        Ok(match function {
            WindowFunction::RowNumber => ordinal(index),
            WindowFunction::Rank => ordinal(before),
            WindowFunction::DenseRank => ordinal(group),
            WindowFunction::PercentRank => (before as f64 / (count - 1).max(1) as f64).into(),
            WindowFunction::CumulativeDistribution => {
                (self.groups[group + 1] as f64 / count as f64).into()
            }
            WindowFunction::Ntile => {
                let tiles = positive(self.argument(0, 0), SqlState::INVALID_ARGUMENT_FOR_NTILE)?;
                tiles.map_or(Value::Null, |tiles| ordinal(tile(index, count, tiles)))
            }
            WindowFunction::Lag => self.neighbour(index, -1)?,
            WindowFunction::Lead => self.neighbour(index, 1)?,
            WindowFunction::FirstValue => self.value_at(frame.next()),
            WindowFunction::LastValue => self.value_at(frame.next_back()),
            WindowFunction::NthValue => {
                let n =
                    positive(self.argument(index, 1), SqlState::INVALID_ARGUMENT_FOR_NTH_VALUE)?;
                self.value_at(n.and_then(|n| frame.nth(n - 1)))
            }
            WindowFunction::Aggregate(function) => self.aggregate(context, function, frame)?,
        })
    }

    fn argument(&self, index: usize, place: usize) -> Option<&Value> {
        self.members[index].arguments.as_ref()?.get(place)
    }

    fn value_at(&self, index: Option<usize>) -> Value {
        index.and_then(|index| self.argument(index, 0)).cloned().unwrap_or(Value::Null)
    }

    fn neighbour(&self, index: usize, direction: i64) -> Result<Value> {
        let distance = match self.argument(index, 1) {
            None => 1,
            Some(Value::Null) => return Ok(Value::Null),
            Some(distance) => distance.as_int()?,
        };
        Ok(match usize::try_from(index as i64 + direction * distance) {
            Ok(other) if other < self.members.len() => self.value_at(Some(other)),
            _ => self.argument(index, 2).cloned().unwrap_or(Value::Null),
        })
    }

    fn frame_of(&self, index: usize, group: usize) -> Range<usize> {
        let by_rows = self.frame.unit == FrameUnit::Rows;
        let (current, count) =
            if by_rows { (index, self.members.len()) } else { (group, self.groups.len() - 1) };
        // The end is exclusive: it is the start of the row or peer group after the frame's last.
        let [start, end] = [0, 1].map(|side| {
            let unit = match self.frame.bounds[side] {
                FrameBound::UnboundedPreceding => 0,
                FrameBound::Preceding(offset) => (current + side).saturating_sub(offset),
                FrameBound::CurrentRow => current + side,
                FrameBound::Following(offset) => (current + side).saturating_add(offset).min(count),
                FrameBound::UnboundedFollowing => count,
            };
            if by_rows { unit } else { self.groups[unit] }
        });
        start..end.max(start)
    }

    fn aggregate(
        &mut self,
        context: &Context,
        function: &'static Function<Aggregate>,
        frame: Range<usize>,
    ) -> Result<Value> {
        let (mut accumulator, taken) = (self.running.take())
            .filter(|(_, taken)| taken.start == frame.start)
            .unwrap_or_else(|| (Accumulator::new(function, false), frame.start..frame.start));
        for member in &self.members[taken.end..frame.end] {
            context.backend.check()?;
            member.arguments.iter().try_for_each(|arguments| accumulator.add(arguments))?;
        }
        self.running = Some((accumulator.clone(), frame));
        accumulator.finish(&context.style)
    }
}

/// Reads an argument that must be greater than zero. Returns `None` if it is null.
fn positive(argument: Option<&Value>, code: SqlState) -> Result<Option<usize>> {
    let Some(argument) = argument.filter(|value| !value.is_null()) else { return Ok(None) };
    let count = usize::try_from(argument.as_int()?).ok().filter(|count| *count > 0);
    count.map(Some).ok_or_else(|| Error::new(code, "the argument must be greater than zero"))
}

/// The `ntile` bucket of row `index`, from 0. The first buckets each take one of the leftover rows.
fn tile(index: usize, rows: usize, tiles: usize) -> usize {
    let size = rows / tiles;
    let larger = rows % tiles;
    if index < larger * (size + 1) { index / (size + 1) } else { (index - larger) / size }
}
