//! Calls of window functions.

use wakeline_expr::{Aggregate, Expr, Function};

use super::SortKey;
use crate::ast::Frame;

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
    /// The expressions that read the input row.
    pub fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let keys = self.partition.iter_mut().chain(self.order.iter_mut().map(|key| &mut key.by));
        self.arguments.iter_mut().chain(&mut self.filter).chain(keys)
    }
}
