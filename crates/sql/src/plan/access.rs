//! Choosing how to scan a table: which key ranges, in which direction, and which columns.
//!
//! A scan may return more rows than match, but never fewer. The whole filter is applied above it.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Index, IndexKey, Table};
use wakeline_engine::Transaction;
use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_types::Result;
use wakeline_value::key;

use super::SortKey;

/// `IN` lists on several key columns multiply the number of seeks. A list that would take that
/// number past this limit is used only as a filter.
const COMBINATIONS_MAX: usize = 100_000;

#[derive(Clone)]
pub struct Scan {
    pub table: Arc<Table>,
    /// The indexes that this scan may use, each with its position in `table.indexes`.
    usable: Rc<[(usize, IndexShape)]>,
    /// The position of the index to scan, or `None` to scan by primary key.
    pub index: Option<usize>,
    /// For each column, whether the query reads it. The other columns are left null.
    pub wanted: Vec<bool>,
    /// For each leading key column, the values that it may equal.
    pub prefixes: Vec<Vec<Expr>>,
    /// The range conditions on the key column that follows the prefixes.
    pub bounds: Vec<KeyBound>,
    pub backward: bool,
    /// Whether the query relies on the order of the rows.
    is_ordered: bool,
    /// Whether each row is followed by its id, so that it can be locked.
    pub has_row_ids: bool,
}

/// What the entries of an index hold, as expressions of the table's row.
pub struct IndexShape {
    pub keys: Vec<Expr>,
    /// The conditions that a row must meet to have an entry.
    predicate: Vec<Expr>,
}

impl IndexShape {
    pub fn of(table: &Table, index: &Index) -> Result<IndexShape> {
        let keys = index.columns.iter().map(|column| match &column.key {
            IndexKey::Position(place) => Ok(Expr::column(*place, table.columns[*place].ty)),
            IndexKey::Expression(computed) => computed.compiled.load(),
        });
        let predicate = index.predicate.as_ref().map(|it| it.compiled.load()).transpose()?;
        Ok(IndexShape {
            keys: keys.collect::<Result<_>>()?,
            predicate: super::conjuncts(predicate),
        })
    }

    /// Whether every row that meets all of `conditions` is known to have an entry.
    pub fn serves(&self, conditions: &[&Expr]) -> bool {
        self.predicate.iter().all(|wanted| conditions.iter().any(|given| implies(given, wanted)))
    }
}

fn implies(given: &Expr, wanted: &Expr) -> bool {
    match (&given.kind, &wanted.kind) {
        (ExprKind::Compare(_, pair), ExprKind::Not(test))
            if let ExprKind::IsNull(value) = &test.kind =>
        {
            pair.iter().any(|operand| operand.kind == value.kind)
        }
        (ExprKind::Compare(Comparison::Equal, pair), ExprKind::In(value, members)) => {
            pair[0] == **value && pair[1].as_constant().is_some_and(|it| members.contains(it))
        }
        _ => given == wanted,
    }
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
            usable: Rc::default(),
            index: None,
            wanted,
            prefixes: Vec::new(),
            bounds: Vec::new(),
            backward: false,
            is_ordered: false,
            has_row_ids: false,
        }
    }

    /// A full scan that the planner may later switch to any index that `transaction` can read.
    pub fn indexed(table: Arc<Table>, transaction: &Transaction) -> Result<Scan> {
        let indexes = table.indexes.iter().enumerate();
        let readable =
            indexes.filter(|(_, it)| it.is_built() && transaction.can_read(table.id, it));
        let usable = readable.map(|(place, index)| Ok((place, IndexShape::of(&table, index)?)));
        Ok(Scan { usable: usable.collect::<Result<_>>()?, ..Scan::whole(table) })
    }

    pub fn with_row_ids(mut self) -> Scan {
        self.wanted.push(true);
        Scan { has_row_ids: true, ..self }
    }

    /// The expressions of the key or the index that is scanned.
    pub fn keys(&self) -> Cow<'_, [Expr]> {
        let column = |place: &usize| Expr::column(*place, self.table.columns[*place].ty);
        match self.usable.iter().find(|(place, _)| Some(*place) == self.index) {
            Some((_, shape)) => Cow::Borrowed(&shape.keys),
            None => self.table.sorted_by().iter().map(column).collect(),
        }
    }

    /// Whether nothing has restricted or ordered the scan.
    pub fn is_free(&self) -> bool {
        self.prefixes.is_empty()
            && self.bounds.is_empty()
            && self.index.is_none()
            && !self.is_ordered
    }

    pub fn unrestricted(self) -> Scan {
        Scan { usable: self.usable, ..Scan::whole(self.table) }
    }

    fn by_index(&self, place: usize) -> Scan {
        Scan { index: Some(place), prefixes: Vec::new(), bounds: Vec::new(), ..self.clone() }
    }

    /// A rank of selectivity, which is greater for a scan that is likely to read fewer rows.
    fn selectivity_rank(&self) -> (bool, usize, bool) {
        let unique = self.index.is_none_or(|place| self.table.indexes[place].unique);
        let fixed = self.prefixes.len();
        (unique && fixed > 0 && fixed == self.keys().len(), fixed, !self.bounds.is_empty())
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
        for (place, shape) in self.usable.clone().iter().filter(|it| it.1.serves(&conditions)) {
            let mut other = self.by_index(*place);
            other.restrict_key(&conditions);
            // A partial index has fewer rows than the table, even if all of it is read.
            let is_shorter = !shape.predicate.is_empty() && self.is_free();
            if is_shorter || other.selectivity_rank() > self.selectivity_rank() {
                *self = other;
            }
        }
    }

    fn restrict_key(&mut self, conditions: &[&Expr]) {
        let mut combinations: usize = 1;
        for column in &self.keys().into_owned() {
            let lists = conditions.iter().filter_map(|condition| alternatives(condition, column));
            let affordable = |list: &Vec<Expr>| {
                combinations == 1
                    || list.len() == 1
                    || combinations * list.len() <= COMBINATIONS_MAX
            };
            let Some(list) = lists.min_by_key(Vec::len).filter(affordable) else {
                if key::keeps_order(column.ty) {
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
        if !self.is_free() {
            return false;
        }
        let whole = self.usable.iter().filter(|(_, shape)| shape.serves(&[]));
        let mut others = whole.map(|(place, _)| self.by_index(*place));
        let ordered = others.find_map(|mut other| other.try_key_order(order).then_some(other));
        ordered.map(|other| *self = other).is_some()
    }

    fn try_key_order(&mut self, order: &[SortKey<Expr>]) -> bool {
        let is_fixed =
            |index: &usize| self.prefixes.get(*index).is_some_and(|list| list.len() == 1);
        let key = self.keys();
        let mut varying = (0..key.len()).filter(|index| !is_fixed(index));
        let mut backward = None;
        for wanted in order {
            let index = key.iter().position(|column| wanted.by.kind == column.kind);
            match index {
                Some(index) if is_fixed(&index) => {}
                Some(index) if Some(index) == varying.next() && key::keeps_order(key[index].ty) => {
                    // Nulls are stored last, so a backward scan returns them first.
                    let nulls_fit = matches!(key[index].kind, ExprKind::Column(at) if self.table.columns[at].not_null)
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
        self.is_ordered = !order.is_empty();
        true
    }
}

fn conjuncts<'a>(condition: &'a Expr, into: &mut Vec<&'a Expr>) {
    match &condition.kind {
        ExprKind::And(operands) => operands.iter().for_each(|operand| conjuncts(operand, into)),
        _ => into.push(condition),
    }
}

fn bound(condition: &Expr, column: &Expr) -> Option<KeyBound> {
    let ExprKind::Compare(comparison, pair) = &condition.kind else { return None };
    let (comparison, value) = match &**pair {
        [left, right] if left.kind == column.kind => (*comparison, right),
        [left, right] if right.kind == column.kind => (comparison.mirrored(), left),
        _ => return None,
    };
    let usable = comparison != Comparison::NotEqual && value.is_invariant();
    usable.then(|| KeyBound { comparison, value: value.clone() })
}

/// The values of `column` that can satisfy `condition`, if it is `=`, `IN` or an `OR` of those.
fn alternatives(condition: &Expr, column: &Expr) -> Option<Vec<Expr>> {
    match &condition.kind {
        ExprKind::In(operand, values) if operand.kind == column.kind => {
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
