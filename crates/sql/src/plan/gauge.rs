//! What `EXPLAIN ANALYZE` counts of each operator.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Plan;

/// The totals over all the runs of one operator, with the operators below it.
#[derive(Default)]
pub struct Gauge {
    pub loops: Cell<u64>,
    pub rows: Cell<u64>,
    pub elapsed: Cell<Duration>,
}

impl Gauge {
    pub fn count_loop(&self) {
        self.loops.update(|loops| loops + 1);
    }

    pub fn count_rows(&self, more: u64) {
        self.rows.update(|rows| rows + more);
    }

    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        self.elapsed.update(|elapsed| elapsed + start.elapsed());
        outcome
    }
}

impl Plan {
    pub(super) fn attach_gauges(&mut self) {
        let inputs: Vec<&mut Plan> = match self {
            Plan::Measured(..) => return,
            Plan::Lock(lock) => vec![&mut lock.input],
            Plan::Join(join) => join.search.inputs_mut().chain([&mut join.outer]).collect(),
            Plan::Recursion(recursion) => vec![&mut recursion.first, &mut recursion.step],
            Plan::Append(sides) | Plan::Merge(sides, _) | Plan::SetOp { sides, .. } => {
                sides.iter_mut().collect()
            }
            Plan::Complete(input, _)
            | Plan::Ordinality(input)
            | Plan::Unique(input, _)
            | Plan::Filter(input, _)
            | Plan::Guarded(input, _)
            | Plan::Project(input, _)
            | Plan::ProjectSet(input, _)
            | Plan::Windows { input, .. }
            | Plan::Group { input, .. }
            | Plan::Distinct { input, .. }
            | Plan::SortLimit { input, .. } => vec![input],
            _ => Vec::new(),
        };
        inputs.into_iter().for_each(Plan::attach_gauges);
        *self = Plan::Measured(self.take().into(), Rc::default());
    }

    pub(super) fn unmeasured(&self) -> &Plan {
        if let Plan::Measured(plan, _) = self { plan } else { self }
    }
}
