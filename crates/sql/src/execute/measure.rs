//! Counting the rows and the time of each operator, for `EXPLAIN ANALYZE`.

use std::rc::Rc;

use wakeline_types::Result;

use super::{Operator, Row, Rows, start};
use crate::context::Context;
use crate::plan::{Gauge, Plan};

pub fn start_measured(context: &mut Context, plan: Plan, gauge: Rc<Gauge>) -> Result<Rows> {
    gauge.count_loop();
    let input = gauge.time(|| start(context, plan))?;
    Ok(Box::new(Measured { input, gauge }))
}

struct Measured {
    input: Rows,
    gauge: Rc<Gauge>,
}

impl Operator for Measured {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let found = self.gauge.time(|| self.input.next(context, row))?;
        self.gauge.count_rows(found.into());
        Ok(found)
    }
}
