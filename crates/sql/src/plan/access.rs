//! Choosing how to scan a table: which key ranges, in which direction, and which columns.
//!
//! A scan may return more rows than match, but never fewer. The whole filter is applied above it.

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_engine::Transaction;
use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_value::key;

use super::SortKey;

/// `IN` lists on several key columns multiply the number of seeks. A list that would take that
/// number past this limit is used only as a filter.
const COMBINATIONS_MAX: usize = 100_000;

#[derive(Clone)]
pub struct Scan {
    pub table: Arc<Table>,
    /// The positions in `table.indexes` of the indexes that this scan may use.
    usable: Vec<usize>,
    /// The position of the index to scan, or `None` to scan by primary key.
    pub index: Option<usize>,
    /// For each column, whether the query reads it. The other columns are left null.
    pub wanted: Vec<bool>,
    /// For each leading key column, the values that it may equal.
    pub prefixes: Vec<Vec<Expr>>,
    /// The range conditions on the key column that follows the prefixes.
    pub bounds: Vec<KeyBound>,
    pub backward: bool,
}

/// The condition `column <comparison> value`, where the value is the same for all rows.
#[derive(Clone)]
pub struct KeyBound {
    pub comparison: Comparison,
    pub value: Expr,
}

impl Scan {
    pub fn whole(table: Arc<Table>) -> Scan {
        let wanted = vec![true; table.columns.len()];
        Scan {
            table,
            usable: Vec::new(),
            index: None,
            wanted,
            prefixes: Vec::new(),
            bounds: Vec::new(),
            backward: false,
        }
    }

    /// A full scan that the planner may later switch to any index that `transaction` can read.
    pub fn indexed(table: Arc<Table>, transaction: &Transaction) -> Scan {
        let readable = |place: &usize| transaction.can_read(table.id, &table.indexes[*place]);
        Scan { usable: (0..table.indexes.len()).filter(readable).collect(), ..Scan::whole(table) }
    }

    pub fn key_columns(&self) -> Vec<usize> {
        match self.index {
            Some(place) => self.table.indexes[place].positions().collect(),
            None => self.table.key_columns().to_vec(),
        }
    }

    pub fn unrestricted(self) -> Scan {
        Scan { usable: self.usable, ..Scan::whole(self.table) }
    }

    /// Whether the key encoding of the column at `place` preserves its order, which range scans and
    /// ordered scans need.
    fn keeps_order(&self, place: usize) -> bool {
        key::keeps_order(self.table.columns[place].ty)
    }

    fn by_index(&self, place: usize) -> Scan {
        Scan { index: Some(place), prefixes: Vec::new(), bounds: Vec::new(), ..self.clone() }
    }

    /// A rank of selectivity, which is greater for a scan that is likely to read fewer rows.
    fn selectivity_rank(&self) -> (bool, usize, bool) {
        let unique = self.index.is_none_or(|place| self.table.indexes[place].unique);
        let fixed = self.prefixes.len();
        (unique && fixed > 0 && fixed == self.key_columns().len(), fixed, !self.bounds.is_empty())
    }

    /// Restricts the scan to the columns that `readers` refer to.
    pub fn restrict_columns<'a>(&mut self, readers: impl Iterator<Item = &'a Expr>) {
        self.wanted.fill(false);
        for reader in readers {
            reader.any(&mut |kind| {
                if let ExprKind::Column(place) = kind {
                    self.wanted[*place] = true;
                }
                false
            });
        }
    }

    /// Chooses the key or index that `filter` restricts most, and limits the scan to the matching
    /// ranges. The primary key wins a tie.
    pub fn restrict(&mut self, filter: Option<&Expr>) {
        let mut conditions = Vec::new();
        filter.into_iter().for_each(|filter| conjuncts(filter, &mut conditions));
        self.restrict_key(&conditions);
        for place in self.usable.clone() {
            let mut other = self.by_index(place);
            other.restrict_key(&conditions);
            if other.selectivity_rank() > self.selectivity_rank() {
                *self = other;
            }
        }
    }

    fn restrict_key(&mut self, conditions: &[&Expr]) {
        let mut combinations: usize = 1;
        for column in self.key_columns() {
            let lists = conditions.iter().filter_map(|condition| alternatives(condition, column));
            let affordable = |list: &Vec<Expr>| {
                combinations == 1
                    || list.len() == 1
                    || combinations * list.len() <= COMBINATIONS_MAX
            };
            let Some(list) = lists.min_by_key(Vec::len).filter(affordable) else {
                if self.keeps_order(column) {
                    let bounds = conditions.iter().filter_map(|condition| bound(condition, column));
                    self.bounds = bounds.collect();
                }
                return;
            };
            combinations *= list.len();
            self.prefixes.push(list);
        }
    }

    /// Makes the scan return rows in `order` if a key or an index allows that, and returns whether
    /// it does. A key that already restricts the scan is never given up for the sake of order.
    pub fn try_order(&mut self, order: &[SortKey<Expr>]) -> bool {
        if self.try_key_order(order) {
            return true;
        }
        if !self.prefixes.is_empty() || !self.bounds.is_empty() {
            return false;
        }
        let mut others = self.usable.iter().map(|place| self.by_index(*place));
        let ordered = others.find_map(|mut other| other.try_key_order(order).then_some(other));
        ordered.map(|other| *self = other).is_some()
    }

    fn try_key_order(&mut self, order: &[SortKey<Expr>]) -> bool {
        let is_fixed =
            |index: &usize| self.prefixes.get(*index).is_some_and(|list| list.len() == 1);
        let key = self.key_columns();
        let mut varying = (0..key.len()).filter(|index| !is_fixed(index));
        let mut backward = None;
        for wanted in order {
            let index = key.iter().position(|column| wanted.by.kind == ExprKind::Column(*column));
            match index {
                Some(index) if is_fixed(&index) => {}
                Some(index) if Some(index) == varying.next() && self.keeps_order(key[index]) => {
                    // Nulls are stored last, so a backward scan returns them first.
                    let nulls_fit = self.table.columns[key[index]].not_null
                        || wanted.nulls_first == wanted.descending;
                    if !nulls_fit || *backward.get_or_insert(wanted.descending) != wanted.descending
                    {
                        return false;
                    }
                }
                _ => return false,
            }
        }
        self.backward = backward == Some(true);
        true
    }
}

fn conjuncts<'a>(condition: &'a Expr, into: &mut Vec<&'a Expr>) {
    match &condition.kind {
        ExprKind::And(operands) => operands.iter().for_each(|operand| conjuncts(operand, into)),
        _ => into.push(condition),
    }
}

fn bound(condition: &Expr, column: usize) -> Option<KeyBound> {
    let ExprKind::Compare(comparison, pair) = &condition.kind else { return None };
    let (comparison, value) = match &**pair {
        [left, right] if left.kind == ExprKind::Column(column) => (*comparison, right),
        [left, right] if right.kind == ExprKind::Column(column) => (comparison.mirrored(), left),
        _ => return None,
    };
    let usable = comparison != Comparison::NotEqual && value.is_invariant();
    usable.then(|| KeyBound { comparison, value: value.clone() })
}

/// The values of `column` that can satisfy `condition`, if it is `=`, `IN` or an `OR` of those.
fn alternatives(condition: &Expr, column: usize) -> Option<Vec<Expr>> {
    match &condition.kind {
        ExprKind::In(operand, values) if operand.kind == ExprKind::Column(column) => {
            Some(values.iter().map(|value| Expr::constant(value.clone(), operand.ty)).collect())
        }
        ExprKind::Or(operands) => {
            let lists = operands.iter().map(|operand| alternatives(operand, column));
            Some(lists.collect::<Option<Vec<_>>>()?.concat())
        }
        _ => {
            let equality =
                bound(condition, column).filter(|b| b.comparison == Comparison::Equal)?;
            Some(vec![equality.value])
        }
    }
}
