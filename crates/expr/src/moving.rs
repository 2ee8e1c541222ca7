//! An aggregate over a window frame, from which rows leave again.

use std::cmp::Ordering;

use wakeline_types::Result;
use wakeline_value::{Style, Value};

use crate::{Accumulator, Aggregate, Function};

pub struct MovingAccumulator {
    accumulator: Accumulator,
    /// The most decimals that a `numeric` input has, which the sum shows too, and how many inputs have them.
    most_decimals: (i64, u64),
}

impl MovingAccumulator {
    pub fn new(function: &'static Function<Aggregate>) -> MovingAccumulator {
        MovingAccumulator { accumulator: Accumulator::new(function), most_decimals: (0, 0) }
    }

    pub fn add(&mut self, arguments: &[Value]) -> Result<()> {
        if let [Value::Numeric(input)] = arguments {
            let (most, inputs) = &mut self.most_decimals;
            match input.decimals().cmp(most) {
                Ordering::Greater => self.most_decimals = (input.decimals(), 1),
                Ordering::Equal => *inputs += 1,
                Ordering::Less => {}
            }
        }
        self.accumulator.add(arguments)
    }

    /// Takes back a row that was added. Returns false if that would not give exactly what the other rows do.
    /// The caller must then begin again.
    pub fn remove(&mut self, arguments: &[Value]) -> Result<bool> {
        if let [Value::Numeric(input)] = arguments
            && let (most, inputs) = &mut self.most_decimals
            && input.decimals() == *most
        {
            *inputs -= 1;
            if *inputs == 0 {
                return Ok(false);
            }
        }
        self.accumulator.remove(arguments)
    }

    pub fn result(&self, style: &Style) -> Result<Value> {
        self.accumulator.clone().finish(style)
    }
}
