//! Calls of window functions.

use wakeline_expr::{Aggregate, Expr, Function};

use super::SortKey;
use crate::ast::{Frame, FrameBound, FrameUnit};

#[derive(Clone, PartialEq)]
pub struct WindowCall {
    pub function: WindowFunction,
    pub arguments: Vec<Expr>,
    pub filter: Option<Expr>,
    pub partition: Vec<Expr>,
    pub order: Vec<SortKey<Expr>>,
    pub frame: Frame<Expr>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum WindowFunction {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumulativeDistribution,
    Ntile,
    Lag,
    Lead,
    FirstValue,
    LastValue,
    NthValue,
    Aggregate(&'static Function<Aggregate>),
}

impl WindowCall {
    /// The order in which the window takes its rows, and returns them.
    pub fn sort_keys(&self) -> Vec<SortKey<Expr>> {
        self.partition
            .iter()
            .cloned()
            .map(SortKey::ascending)
            .chain(self.order.iter().cloned())
            .collect()
    }

    /// How many rows after the current one and its peers the result may depend on. `None` means all.
    pub fn rows_ahead(&self) -> Option<usize> {
        use WindowFunction::*;
        let distance =
            |it: &Expr| usize::try_from(it.as_constant()?.as_int().ok()?.unsigned_abs()).ok();
        match (self.function, &self.frame.bounds[1]) {
            (RowNumber | Rank | DenseRank, _) => Some(0),
            (PercentRank | CumulativeDistribution | Ntile, _) => None,
            (Lag | Lead, _) => self.arguments.get(1).map_or(Some(1), distance),
            _ if matches!(self.frame.bounds[0], FrameBound::Following(_)) => None,
            (_, FrameBound::Following(offset)) if self.frame.unit == FrameUnit::Rows => {
                distance(offset)
            }
            (_, FrameBound::Following(_) | FrameBound::UnboundedFollowing) => None,
            _ => Some(0),
        }
    }

    /// The expressions that read the input row.
    pub fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let keys = self.partition.iter_mut().chain(self.order.iter_mut().map(|key| &mut key.by));
        self.arguments.iter_mut().chain(&mut self.filter).chain(keys)
    }
}
