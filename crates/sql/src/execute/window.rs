//! Window functions. The rows are sorted once for each window, and then held a partition at a time.

use std::ops::Range;

use wakeline_expr::{Aggregate, Expr, Function, MovingAccumulator};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::runs::Runs;
use super::sort::{keys_in_place, sort};
use super::spill::RowBuffer;
use super::stream::{Blocking, Ordinality};
use super::{Operator, Row, Rows, agree};
use crate::ast::{Frame, FrameBound, FrameUnit};
use crate::context::Context;
use crate::plan::{SortKey, WindowCall, WindowFunction};

/// Returns the input rows with the calls' results prepended, sorted by the last call's window.
pub fn over(input: Rows, calls: Vec<WindowCall>, mut presorted: usize) -> Rows {
    // Each row is numbered, so that ties keep the input's order in every window.
    let mut rows: Rows = Box::new(Ordinality { input, count: 0 });
    let mut results = 0;
    for calls in calls.chunk_by(|a, b| a.partition == b.partition && a.order == b.order) {
        let calls = calls.to_vec();
        let (earlier, presorted) = (results, std::mem::take(&mut presorted));
        results += calls.len();
        rows = Blocking::rows(move |context| {
            Ok(Box::new(Window::open(context, rows, calls, earlier, presorted)?))
        });
    }
    rows
}

/// Computes the calls that share one window.
///
/// A member of a partition holds its sort keys, and then the row that came in. A call's arguments are computed
/// only for the members that it reads, since they may fail or have side effects.
struct Window {
    members: Runs,
    key_count: usize,
    calls: Vec<Call>,
    /// Where the row that came in begins in a member, and how many results of other windows it starts with.
    row_start: usize,
    earlier_results: usize,
    partition: Partition,
    /// How far beyond a member and its peers the partition must have been read, if not to its end.
    rows_ahead: Option<usize>,
    /// The last member that has been read. `None` once the partition has been read to its end.
    last_read: Option<Row>,
    /// The index of the next member to return, and of its peer group.
    index: usize,
    group: usize,
}

struct Call {
    function: WindowFunction,
    frame: Frame<usize>,
    arguments: Vec<Expr>,
    filter: Option<Expr>,
    /// An aggregate whose frame has a moving start reads a member more than once.
    kept_arguments: Option<KeptArguments>,
    /// The aggregate's state, and the rows that it covers. For the next frame, it is only given the
    /// rows that have entered or left, if it can be.
    running: Option<(MovingAccumulator, Range<usize>)>,
    /// Rows that have the same frame share its result.
    last_result: Option<(Value, Range<usize>)>,
    /// The argument of `ntile`, which is computed once for each partition.
    tiles: Option<usize>,
}

impl Call {
    fn new(context: &mut Context, call: WindowCall) -> Result<Call> {
        let WindowCall { function, arguments, filter, frame, .. } = call;
        let rereads = matches!(function, WindowFunction::Aggregate(_))
            && !matches!(frame.bounds[0], FrameBound::UnboundedPreceding);
        Ok(Call {
            function,
            frame: frame.try_map(|offset| frame_offset(context, offset))?,
            kept_arguments: rereads.then(|| KeptArguments::new(context)),
            arguments,
            filter,
            running: None,
            last_result: None,
            tiles: None,
        })
    }
}

/// An aggregate's arguments for the members from `start` on, each followed by whether the call's filter holds.
struct KeptArguments {
    rows: RowBuffer,
    start: usize,
}

impl KeptArguments {
    fn new(context: &Context) -> KeptArguments {
        KeptArguments { rows: RowBuffer::new(context), start: 0 }
    }

    fn end(&self) -> usize {
        self.start + self.rows.len()
    }

    fn begin_at(&mut self, index: usize) {
        self.rows.clear();
        self.start = index;
    }

    /// Drops the arguments before `index`. That copies the later ones, so it waits until those are much the fewer.
    fn forget_before(&mut self, context: &Context, index: usize) -> Result<()> {
        const FORGOTTEN_MIN: usize = 64;
        if index >= self.end() {
            self.begin_at(index);
        } else if index - self.start >= FORGOTTEN_MIN + 4 * (self.end() - index) {
            let mut rest = RowBuffer::new(context);
            for place in index - self.start..self.rows.len() {
                rest.push(context, self.rows.get(place)?)?;
            }
            *self = KeptArguments { rows: rest, start: index };
        }
        Ok(())
    }
}

/// Makes each row of the input a member.
struct Members {
    input: Rows,
    keys: Vec<Expr>,
    earlier_results: usize,
    row: Row,
}

impl Operator for Members {
    fn next(&mut self, context: &mut Context, member: &mut Row) -> Result<bool> {
        if !self.input.next(context, &mut self.row)? {
            return Ok(false);
        }
        let source = &self.row[self.earlier_results..];
        Expr::eval_all(&self.keys, source, context, member)?;
        if self.earlier_results > 0 {
            member.extend(source.last().cloned());
        }
        member.append(&mut self.row);
        Ok(true)
    }
}

impl Window {
    fn open(
        context: &mut Context,
        input: Rows,
        written: Vec<WindowCall>,
        earlier_results: usize,
        presorted: usize,
    ) -> Result<Window> {
        let partition_keys = (0..written[0].partition.len()).collect();
        let (exprs, mut keys) = keys_in_place(written[0].sort_keys().into_iter());
        let key_count = keys.len();
        // The sort is stable, so only a window that follows another needs the row's number.
        keys.extend((earlier_results > 0).then(|| SortKey::ascending(key_count)));
        let row_start = keys.len();
        let rows_ahead =
            written.iter().try_fold(0, |most, call| Some(call.rows_ahead()?.max(most)));
        let calls = written.into_iter().map(|call| Call::new(context, call));
        let calls = calls.collect::<Result<_>>()?;
        let members = Members { input, keys: exprs, earlier_results, row: Row::new() };
        let sorted = sort(context, Box::new(members), keys, presorted, usize::MAX);
        Ok(Window {
            members: Runs::new(sorted, partition_keys),
            key_count,
            calls,
            row_start,
            earlier_results,
            partition: Partition {
                members: RowBuffer::new(context),
                groups: RowBuffer::new(context),
                source_start: row_start + earlier_results,
                arguments: Row::new(),
            },
            rows_ahead,
            last_read: Some(Row::new()),
            index: 0,
            group: 0,
        })
    }

    /// Reads as much of the partition as the results for the next member depend on.
    fn read_ahead(&mut self, context: &mut Context) -> Result<()> {
        let Partition { members, groups, .. } = &mut self.partition;
        let mut member = Row::new();
        while let Some(previous) = &mut self.last_read {
            // The next member may begin the next peer group, whose end must then be known.
            let is_enough =
                |ahead: usize| members.len() - self.index > ahead && groups.len() > self.group + 2;
            if self.rows_ahead.is_some_and(is_enough) {
                break;
            }
            let has_member = self.members.next(context, &mut member)?;
            if !has_member || previous.is_empty() || !agree(&previous[..self.key_count], &member) {
                groups.push(context, &[Value::Int(members.len() as i64)])?;
            }
            if has_member {
                members.push(context, &member)?;
                std::mem::swap(&mut member, previous);
            } else {
                self.last_read = None;
            }
        }
        Ok(())
    }

    fn begin_partition(&mut self) {
        self.partition.members.clear();
        self.partition.groups.clear();
        self.last_read = Some(Row::new());
        for call in &mut self.calls {
            (call.running, call.last_result) = (None, None);
            call.kept_arguments.iter_mut().for_each(|kept| kept.begin_at(0));
        }
        (self.index, self.group) = (0, 0);
    }
}

impl Operator for Window {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        self.read_ahead(context)?;
        if self.index == self.partition.members.len() {
            if !self.members.advance() {
                return Ok(false);
            }
            self.begin_partition();
            self.read_ahead(context)?;
        }
        if self.index == self.partition.group_start(self.group + 1)? {
            self.group += 1;
        }
        row.clear();
        row.extend_from_slice(&self.partition.members.get(self.index)?[self.row_start..]);
        for (call, place) in self.calls.iter_mut().zip(self.earlier_results..) {
            row.insert(place, self.partition.result(context, call, self.index, self.group)?);
        }
        self.index += 1;
        Ok(true)
    }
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

struct Partition {
    members: RowBuffer,
    /// The index at which each peer group starts. Once all have been read, the end of the last follows.
    groups: RowBuffer,
    /// Where the values that the calls' arguments read begin in a member.
    source_start: usize,
    /// Room for the arguments of an aggregate.
    arguments: Row,
}

impl Partition {
    fn group_start(&mut self, group: usize) -> Result<usize> {
        Ok(self.groups.get(group)?[0].as_int()? as usize)
    }

    fn result(
        &mut self,
        context: &mut Context,
        call: &mut Call,
        index: usize,
        group: usize,
    ) -> Result<Value> {
        let count = self.members.len();
        let ordinal = |place: usize| Value::Int(place as i64 + 1);
        Ok(match call.function {
            WindowFunction::RowNumber => ordinal(index),
            WindowFunction::Rank => ordinal(self.group_start(group)?),
            WindowFunction::DenseRank => ordinal(group),
            WindowFunction::PercentRank => {
                (self.group_start(group)? as f64 / (count - 1).max(1) as f64).into()
            }
            WindowFunction::CumulativeDistribution => {
                (self.group_start(group + 1)? as f64 / count as f64).into()
            }
            WindowFunction::Ntile => {
                if index == 0 {
                    let tiles = self.argument(context, call, 0, 0)?;
                    call.tiles = positive(tiles, SqlState::INVALID_ARGUMENT_FOR_NTILE)?;
                }
                call.tiles.map_or(Value::Null, |tiles| ordinal(tile(index, count, tiles)))
            }
            WindowFunction::Lag => self.neighbour(context, call, index, -1)?,
            WindowFunction::Lead => self.neighbour(context, call, index, 1)?,
            WindowFunction::FirstValue => {
                let first = self.frame_of(call, index, group)?.next();
                self.value_at(context, call, first)?
            }
            WindowFunction::LastValue => {
                let last = self.frame_of(call, index, group)?.next_back();
                self.value_at(context, call, last)?
            }
            WindowFunction::NthValue => {
                let mut frame = self.frame_of(call, index, group)?;
                let n = self.argument(context, call, index, 1)?;
                let n = positive(n, SqlState::INVALID_ARGUMENT_FOR_NTH_VALUE)?;
                self.value_at(context, call, n.and_then(|n| frame.nth(n - 1)))?
            }
            WindowFunction::Aggregate(function) => {
                let frame = self.frame_of(call, index, group)?;
                self.aggregate(context, call, function, frame)?
            }
        })
    }

    /// Computes one argument of `call` for the member at `index`. Returns `None` if the call does not have it.
    fn argument(
        &mut self,
        context: &mut Context,
        call: &Call,
        index: usize,
        place: usize,
    ) -> Result<Option<Value>> {
        let source = &self.members.get(index)?[self.source_start..];
        call.arguments.get(place).map(|argument| argument.eval(source, context)).transpose()
    }

    fn value_at(
        &mut self,
        context: &mut Context,
        call: &Call,
        index: Option<usize>,
    ) -> Result<Value> {
        let Some(index) = index else { return Ok(Value::Null) };
        Ok(self.argument(context, call, index, 0)?.unwrap_or_default())
    }

    fn neighbour(
        &mut self,
        context: &mut Context,
        call: &Call,
        index: usize,
        direction: i64,
    ) -> Result<Value> {
        let distance = match self.argument(context, call, index, 1)? {
            None => 1,
            Some(Value::Null) => return Ok(Value::Null),
            Some(distance) => distance.as_int()?,
        };
        match usize::try_from(index as i64 + direction * distance) {
            Ok(other) if other < self.members.len() => self.value_at(context, call, Some(other)),
            _ => Ok(self.argument(context, call, index, 2)?.unwrap_or_default()),
        }
    }

    fn frame_of(&mut self, call: &Call, index: usize, group: usize) -> Result<Range<usize>> {
        let by_rows = call.frame.unit == FrameUnit::Rows;
        let (current, count) =
            if by_rows { (index, self.members.len()) } else { (group, self.groups.len() - 1) };
        // The end is exclusive: it is the start of the row or peer group after the frame's last.
        let [start, end] = [0, 1].map(|side| {
            let unit = match call.frame.bounds[side] {
                FrameBound::UnboundedPreceding => 0,
                FrameBound::Preceding(offset) => (current + side).saturating_sub(offset),
                FrameBound::CurrentRow => current + side,
                FrameBound::Following(offset) => (current + side).saturating_add(offset).min(count),
                FrameBound::UnboundedFollowing => count,
            };
            if by_rows { Ok(unit) } else { self.group_start(unit) }
        });
        let start = start?;
        Ok(start..end?.max(start))
    }

    fn aggregate(
        &mut self,
        context: &mut Context,
        call: &mut Call,
        function: &'static Function<Aggregate>,
        frame: Range<usize>,
    ) -> Result<Value> {
        if let Some((result, _)) = call.last_result.as_ref().filter(|(_, last)| *last == frame) {
            return Ok(result.clone());
        }
        let mut running = call.running.take().filter(|(_, taken)| frame.start <= taken.end);
        while let Some((accumulator, taken)) =
            running.as_mut().filter(|it| it.1.start < frame.start)
        {
            context.backend.check()?;
            let left = self.counted_arguments(context, call, taken.start)?;
            taken.start += 1;
            if !left.map_or(Ok(true), |arguments| accumulator.remove(arguments))? {
                running = None;
            }
        }
        if let Some(kept) = &mut call.kept_arguments {
            kept.forget_before(context, frame.start)?;
        }
        let (mut accumulator, taken) =
            running.unwrap_or_else(|| (MovingAccumulator::new(function), frame.start..frame.start));
        for index in taken.end..frame.end {
            context.backend.check()?;
            self.counted_arguments(context, call, index)?
                .map_or(Ok(()), |it| accumulator.add(it))?;
        }
        let result = accumulator.result(&context.style)?;
        call.last_result = Some((result.clone(), frame.clone()));
        call.running = Some((accumulator, frame));
        Ok(result)
    }

    /// The arguments of a member, unless the call's filter leaves it out.
    fn counted_arguments<'a>(
        &'a mut self,
        context: &mut Context,
        call: &'a mut Call,
        index: usize,
    ) -> Result<Option<&'a [Value]>> {
        let Call { arguments, filter, kept_arguments, .. } = call;
        if kept_arguments.as_ref().is_none_or(|kept| index == kept.end()) {
            let source = &self.members.get(index)?[self.source_start..];
            let counts = filter.as_ref().map_or(Ok(true), |it| it.holds(source, context))?;
            Expr::eval_all(
                if counts { arguments } else { &[] },
                source,
                context,
                &mut self.arguments,
            )?;
            self.arguments.push(counts.into());
        }
        let found = match kept_arguments {
            None => &self.arguments,
            Some(kept) => {
                if index == kept.end() {
                    kept.rows.push(context, &self.arguments)?;
                }
                kept.rows.get(index - kept.start)?
            }
        };
        Ok(found.strip_suffix(&[Value::Bool(true)]))
    }
}

/// Reads an argument that must be greater than zero. Returns `None` if it is null.
fn positive(argument: Option<Value>, code: SqlState) -> Result<Option<usize>> {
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
