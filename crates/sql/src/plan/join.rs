//! Joins, as they are written and as they run.

use std::ops::Range;
use std::rc::Rc;

use wakeline_expr::Expr;

use super::{Correlation, Estimate, Gauge, Plan, Scan};
use crate::ast::JoinKind;

#[derive(Clone)]
pub struct WrittenJoin {
    pub kind: JoinKind,
    pub sides: [Plan; 2],
    pub widths: [usize; 2],
    pub condition: Option<Expr>,
    /// What the right side reads from each row of the left.
    pub lateral: Correlation,
}

impl WrittenJoin {
    /// The positions of each side's columns, if the join's begin at `offset`.
    pub(super) fn places(&self, offset: usize) -> [Range<usize>; 2] {
        let middle = offset + self.widths[0];
        [offset..middle, middle..middle + self.widths[1]]
    }

    /// The sides with their positions. One whose rows are all kept comes first.
    pub(super) fn outer_and_inner(&self, offset: usize) -> [(&Plan, Range<usize>); 2] {
        let [left, right] = self.places(offset);
        let (left, right) = ((&self.sides[0], left), (&self.sides[1], right));
        if self.kind == JoinKind::Right { [right, left] } else { [left, right] }
    }
}

/// Its rows hold the columns of the outer side, and then those of the inner.
#[derive(Clone)]
pub struct Join {
    /// The side that is read once, as a stream.
    pub outer: Plan,
    pub outer_width: usize,
    /// Whether an outer row with no match is returned too.
    pub keeps_outer: bool,
    pub search: Search,
    pub estimate: Estimate,
}

/// How the matches of an outer row are found. If there are two ways, the join begins with lookups, and
/// builds the hash table once they have cost as much as that will. A wrong estimate then costs little.
#[derive(Clone)]
pub struct Search {
    /// The join condition, which reads the joined row.
    pub condition: Option<Expr>,
    pub inner_width: usize,
    /// Whether the inner rows with no match are returned too.
    pub keeps_inner: bool,
    pub lookup: Option<Lookup>,
    pub hashing: Option<Hashing>,
}

/// Runs the inner side again for each outer row.
#[derive(Clone)]
pub struct Lookup {
    pub plan: Plan,
    pub correlation: Correlation,
    /// After this many runs, the join turns to hashing.
    pub runs_max: u64,
}

/// Builds a hash table of the inner rows. Each list of keys reads the row of its own side. With no keys,
/// every inner row is a candidate.
#[derive(Clone)]
pub struct Hashing {
    pub plan: Plan,
    pub outer_keys: Vec<Expr>,
    pub inner_keys: Vec<Expr>,
}

impl Search {
    pub(super) fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Plan> {
        let lookup = self.lookup.iter_mut().map(|it| &mut it.plan);
        lookup.chain(self.hashing.iter_mut().map(|it| &mut it.plan))
    }
}

/// The rows that an `UPDATE` or a `DELETE` changes.
#[derive(Clone)]
pub struct Target {
    pub scan: Scan,
    /// The part of `WHERE` that is the same for all rows. It is tested first.
    pub guard: Option<Expr>,
    pub filter: Option<Expr>,
    /// The tables of `FROM` or `USING`, as the inner side of a join. Only a row with a match is
    /// changed. The statement's expressions read the row's columns followed by its first match.
    pub others: Option<Box<Search>>,
    pub gauge: Option<Rc<Gauge>>,
}
