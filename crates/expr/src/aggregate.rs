//! Aggregate functions, and the state that each keeps for a group.

use std::cmp::Ordering;
use std::sync::LazyLock;

use wakeline_types::Result;
use wakeline_value::array::Array;
use wakeline_value::json::Json;
use wakeline_value::{Numeric, Style, Type, Value, check_value_size};

use crate::cast::fit_integer;
use crate::functions::{checked_float, json, narrow_float};
use crate::statistics::{Moments, Spread};
use crate::{Function, FunctionTable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    Count,
    Sum,
    Average,
    /// `min` (with `Less`) or `max` (with `Greater`). It also serves `bool_and` and `bool_or`.
    Extreme(Ordering),
    Join,
    Spread(Spread),
    /// `bit_and`, `bit_or` or `bit_xor`.
    Bits(BitOperation),
    /// This aggregate and the ones below keep all of their inputs, including nulls.
    Array,
    /// Makes each input array a row of an array with one more dimension.
    NestedArray,
    JsonArray,
    JsonObject,
}

impl Aggregate {
    fn keeps_inputs(self) -> bool {
        use Aggregate::{Array, JsonArray, JsonObject, NestedArray};
        matches!(self, Array | NestedArray | JsonArray | JsonObject)
    }

    /// Whether the state for a group grows with the number of its rows.
    pub fn grows(self) -> bool {
        self.keeps_inputs() || self == Aggregate::Join
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BitOperation {
    And,
    Or,
    Xor,
}

#[rustfmt::skip]
pub static AGGREGATES: LazyLock<FunctionTable<Aggregate>> = LazyLock::new(|| FunctionTable::new(&[&[
    ("count() -> int8; count(any) -> int8", Aggregate::Count),
    ("sum(int2) -> int8; sum(int4) -> int8; sum(int8) -> numeric; sum(numeric) -> numeric;
      sum(float4) -> float4; sum(float8) -> float8; sum(interval) -> interval", Aggregate::Sum),
    ("avg(int2) -> numeric; avg(int4) -> numeric; avg(int8) -> numeric; avg(numeric) -> numeric;
      avg(float8) -> float8; avg(interval) -> interval", Aggregate::Average),
    ("min(int2) -> int2; min(int4) -> int4; min(int8) -> int8; min(numeric) -> numeric;
      min(float8) -> float8; min(oid) -> oid; min(xid8) -> xid8; min(text) -> text;
      min(bytea) -> bytea; min(timestamptz) -> timestamptz; min(interval) -> interval;
      min(float4) -> float4; min(bpchar) -> bpchar; min(date) -> date; min(time) -> time;
      min(timestamp) -> timestamp; min(anyarray) -> anyarray; min(anyenum) -> anyenum;
      min(inet) -> inet;
      min(pg_lsn) -> pg_lsn; bool_and(bool) -> bool; every(bool) -> bool",
     Aggregate::Extreme(Ordering::Less)),
    ("max(int2) -> int2; max(int4) -> int4; max(int8) -> int8; max(numeric) -> numeric;
      max(float8) -> float8; max(oid) -> oid; max(xid8) -> xid8; max(text) -> text;
      max(bytea) -> bytea; max(timestamptz) -> timestamptz; max(interval) -> interval;
      max(float4) -> float4; max(bpchar) -> bpchar; max(date) -> date; max(time) -> time;
      max(timestamp) -> timestamp; max(anyarray) -> anyarray; max(anyenum) -> anyenum;
      max(inet) -> inet;
      max(pg_lsn) -> pg_lsn; bool_or(bool) -> bool",
     Aggregate::Extreme(Ordering::Greater)),
    ("variance(int8) -> numeric; variance(int4) -> numeric; variance(int2) -> numeric;
      variance(numeric) -> numeric; variance(float8) -> float8;
      var_samp(int8) -> numeric; var_samp(int4) -> numeric; var_samp(int2) -> numeric;
      var_samp(numeric) -> numeric; var_samp(float8) -> float8",
     Aggregate::Spread(Spread::SampleVariance)),
    ("var_pop(int8) -> numeric; var_pop(int4) -> numeric; var_pop(int2) -> numeric;
      var_pop(numeric) -> numeric; var_pop(float8) -> float8",
     Aggregate::Spread(Spread::PopulationVariance)),
    ("stddev(int8) -> numeric; stddev(int4) -> numeric; stddev(int2) -> numeric;
      stddev(numeric) -> numeric; stddev(float8) -> float8;
      stddev_samp(int8) -> numeric; stddev_samp(int4) -> numeric; stddev_samp(int2) -> numeric;
      stddev_samp(numeric) -> numeric; stddev_samp(float8) -> float8",
     Aggregate::Spread(Spread::SampleDeviation)),
    ("stddev_pop(int8) -> numeric; stddev_pop(int4) -> numeric; stddev_pop(int2) -> numeric;
      stddev_pop(numeric) -> numeric; stddev_pop(float8) -> float8",
     Aggregate::Spread(Spread::PopulationDeviation)),
    ("bit_and(int2) -> int2; bit_and(int4) -> int4; bit_and(int8) -> int8",
     Aggregate::Bits(BitOperation::And)),
    ("bit_or(int2) -> int2; bit_or(int4) -> int4; bit_or(int8) -> int8",
     Aggregate::Bits(BitOperation::Or)),
    ("bit_xor(int2) -> int2; bit_xor(int4) -> int4; bit_xor(int8) -> int8",
     Aggregate::Bits(BitOperation::Xor)),
    ("string_agg(text, text) -> text", Aggregate::Join),
    ("array_agg(anyelement) -> anyarray; array_agg(int2vector) -> _int2vector", Aggregate::Array),
    ("array_agg(anyarray) -> anyarray", Aggregate::NestedArray),
    ("json_agg(any) -> json; jsonb_agg(any) -> jsonb", Aggregate::JsonArray),
    ("json_object_agg(any, any) -> json; jsonb_object_agg(any, any) -> jsonb", Aggregate::JsonObject),
]]));

/// The running state of one aggregate for one group.
#[derive(Clone)]
pub struct Accumulator {
    function: &'static Function<Aggregate>,
    count: i64,
    state: State,
}

#[derive(Clone)]
enum State {
    Empty,
    /// A sum of 64-bit integers. No attainable number of rows can overflow it.
    IntegerSum(i128),
    Joined(String),
    Moments(Box<Moments>),
    /// The arguments so far, and the bytes of memory that they use.
    Kept(Vec<Value>, usize),
    Value(Value),
}

impl Accumulator {
    pub fn new(function: &'static Function<Aggregate>) -> Accumulator {
        Accumulator { function, count: 0, state: State::Empty }
    }

    /// Adds one row's arguments. Most aggregates ignore a row whose first argument is null.
    pub fn add(&mut self, arguments: &[Value]) -> Result<()> {
        let input = arguments.first().unwrap_or(&Value::Void);
        let keeps = self.function.body.keeps_inputs();
        if input.is_null() && !keeps {
            return Ok(());
        }
        self.count += 1;
        match (self.function.body, &mut self.state, input) {
            (Aggregate::Count, ..) => {}
            (_, State::Kept(kept, bytes), _) => {
                *bytes += arguments.iter().map(Value::memory_bytes).sum::<usize>();
                kept.extend_from_slice(arguments);
            }
            (_, state, _) if keeps => {
                *state =
                    State::Kept(arguments.into(), arguments.iter().map(Value::memory_bytes).sum());
            }
            (Aggregate::Extreme(wanted), State::Value(best), _) => {
                if best.compare(input) != wanted {
                    *best = input.clone();
                }
            }
            (Aggregate::Join, State::Joined(joined), _) => {
                let separator = if arguments[1].is_null() { "" } else { arguments[1].as_text()? };
                check_value_size(joined.len() + separator.len() + input.as_text()?.len())?;
                joined.extend([separator, input.as_text()?]);
            }
            (Aggregate::Join, state, _) => *state = State::Joined(input.as_text()?.to_owned()),
            (_, State::Moments(moments), _) => moments.add(input, self.count)?,
            (Aggregate::Spread(_), state, _) => *state = State::Moments(Moments::of(input)?.into()),
            (Aggregate::Bits(operation), State::Value(Value::Int(bits)), _) => match operation {
                BitOperation::And => *bits &= input.as_int()?,
                BitOperation::Or => *bits |= input.as_int()?,
                BitOperation::Xor => *bits ^= input.as_int()?,
            },
            (_, State::IntegerSum(sum), _) => *sum += i128::from(input.as_int()?),
            (_, State::Value(sum), _) => *sum = plus(sum, input)?,
            (Aggregate::Sum | Aggregate::Average, state, Value::Int(first)) => {
                *state = State::IntegerSum((*first).into());
            }
            (_, state, _) => *state = State::Value(input.clone()),
        }
        Ok(())
    }

    /// Takes back the oldest row that was added. Returns false if the state cannot do that.
    pub(crate) fn remove(&mut self, arguments: &[Value]) -> Result<bool> {
        let input = arguments.first().unwrap_or(&Value::Void);
        if input.is_null() {
            return Ok(!self.function.body.keeps_inputs());
        }
        match (self.function.body, &mut self.state) {
            _ if self.count == 1 => return Ok(false),
            (Aggregate::Count, _) => {}
            (_, State::IntegerSum(sum)) => *sum -= i128::from(input.as_int()?),
            (Aggregate::Sum | Aggregate::Average, State::Value(Value::Numeric(sum)))
                if sum.is_finite() =>
            {
                *sum = sum.subtract(input.as_numeric()?)?;
            }
            (Aggregate::Extreme(_), State::Value(best)) if best.compare(input).is_ne() => {}
            _ => return Ok(false),
        }
        self.count -= 1;
        Ok(true)
    }

    pub fn finish(self, style: &Style) -> Result<Value> {
        let ty = self.function.signature.result;
        let total = match self.state {
            _ if self.function.body == Aggregate::Count => return Ok(self.count.into()),
            State::Moments(moments) if let Aggregate::Spread(spread) = self.function.body => {
                moments.finish(spread, self.count)?
            }
            State::Empty | State::Moments(_) => return Ok(Value::Null),
            State::IntegerSum(sum) if ty == Type::Numeric => Numeric::from(sum).into(),
            State::IntegerSum(sum) => fit_integer(sum, ty)?,
            State::Joined(joined) => joined.into(),
            State::Kept(kept, _) => gather(self.function.body, kept, ty, style)?,
            State::Value(value) => value,
        };
        Ok(match total {
            total if self.function.body != Aggregate::Average => total,
            Value::Float(sum) => (sum / self.count as f64).into(),
            Value::Interval(sum) => sum.scaled(|field| field / self.count as f64)?.into(),
            sum => sum.as_numeric()?.divide(&i128::from(self.count).into())?.into(),
        })
    }

    pub fn memory_bytes(&self) -> usize {
        let state = match &self.state {
            State::Joined(joined) => joined.len(),
            State::Kept(_, bytes) => *bytes,
            State::Value(value) => value.memory_bytes(),
            _ => 0,
        };
        size_of::<Accumulator>() + state
    }
}

fn gather(aggregate: Aggregate, kept: Vec<Value>, ty: Type, style: &Style) -> Result<Value> {
    let text = match aggregate {
        Aggregate::JsonArray if ty == Type::Jsonb => {
            // Each item is converted alone, since a tree of them all would take many times their size. It is
            // put in brackets for that, so that the array counts towards its depth.
            let item = |item: Value| {
                let alone =
                    Json::parse(&format!("[{}]", json::to_json(&item, style)?))?.to_string();
                Ok(alone[1..alone.len() - 1].to_owned())
            };
            return json::enclose("[", kept.into_iter().map(item), ", ", "]")
                .map(|text| Value::Jsonb(text.into()));
        }
        Aggregate::JsonArray => {
            // PostgreSQL starts a line for each row or array.
            let is_structured =
                |item: &Value| matches!(item, Value::Array(_)) || item.fields().is_some();
            let item = |(place, item): (usize, &Value)| {
                let line = if place > 0 && is_structured(item) { "\n " } else { "" };
                json::to_json(item, style).map(|text| format!("{line}{text}"))
            };
            json::enclose("[", kept.iter().enumerate().map(item), ", ", "]")
        }
        Aggregate::JsonObject => json::enclose("{ ", json::pairs(&kept, style), ", ", " }"),
        Aggregate::NestedArray => return Array::accumulate(&kept).map(Value::Array),
        _ => return Value::array(kept.into_iter().map(Ok)),
    };
    Value::parse(ty, &text?, style)
}

fn plus(sum: &Value, input: &Value) -> Result<Value> {
    match sum {
        Value::Float4(sum) if let Value::Float4(input) = input => {
            narrow_float(f64::from(*sum) + f64::from(*input))
        }
        Value::Float(sum) => checked_float(sum + input.as_float()?, [*sum, input.as_float()?]),
        Value::Interval(sum) => sum.plus(input.as_interval()?).map(Value::from),
        _ => sum.as_numeric()?.add(input.as_numeric()?).map(Value::from),
    }
}
