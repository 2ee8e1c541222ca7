//! The ways to read a table: by which key, over which ranges, and in which direction.
//!
//! A scan may return more rows than match, but never fewer. The whole filter is applied above it.

use std::borrow::Cow;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Index, IndexKey, Table};
use wakeline_engine::Transaction;
use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_types::Result;

use super::implication::{implies, standard_forms};
use super::{Estimate, Fallback, ScanOrder, Subquery, conjuncts};

/// `IN` lists on several key columns multiply the number of seeks. A list that would take that
/// number past this limit is used only as a filter.
pub(super) const COMBINATIONS_MAX: usize = 100_000;
/// The length that an array is taken to have while its value is not known.
const UNKNOWN_ELEMENTS: usize = 10;

#[derive(Clone)]
pub struct Scan {
    pub table: Arc<Table>,
    /// The indexes that this scan may use, each with its position in `table.indexes`.
    usable: Rc<[(usize, IndexShape)]>,
    pub access: Access,
    /// For an `OR` whose operands need different keys. If there are branches, `access` is not used.
    pub branches: Vec<Branch>,
    pub order: ScanOrder,
    pub fallback: Option<Box<Fallback>>,
    /// For each column, whether the query reads it. The other columns are left null.
    pub wanted: Vec<bool>,
    /// Whether each row is followed by its id, so that it can be locked.
    pub has_row_ids: bool,
    pub estimate: Estimate,
    /// About how many rows pass the filter above the scan.
    pub passing_rows: f64,
    /// In a cached plan, this is set if the scan reads far more rows than were estimated.
    pub overrun: Option<Rc<Cell<bool>>>,
}

#[derive(Clone)]
pub struct Branch {
    pub access: Access,
    /// It cannot fail, and `access` reaches every row that meets it.
    pub condition: Expr,
}

/// A key, and the conditions that limit which of its ranges are read.
#[derive(Clone, Default)]
pub struct Access {
    /// The position of the index to scan, or `None` to scan by primary key.
    pub index: Option<usize>,
    /// One for each leading key column.
    pub prefixes: Vec<Prefix>,
    pub next_key: NextKey,
    pub skip: Option<Box<Skip>>,
}

/// Limits later columns of a key, although a column before them can have many values. That makes a *skip scan*.
#[derive(Clone)]
pub struct Skip {
    /// How many columns of the key come before those that `tail` limits.
    pub head_columns: usize,
    pub tail: Access,
}

/// The values that a key column may have.
#[derive(Clone)]
pub enum Prefix {
    OneOf(Vec<Expr>),
    /// The nth of these goes with the nth value of the prefix before, as in `(a, b) IN ((1, 2), (3, 4))`.
    Paired(Vec<Expr>),
    ElementOf(Expr),
    Null,
}

impl Prefix {
    /// About by how much this multiplies the number of seeks.
    pub(super) fn count(&self) -> usize {
        match self {
            Prefix::OneOf(values) => values.len(),
            Prefix::ElementOf(_) => UNKNOWN_ELEMENTS,
            Prefix::Paired(_) | Prefix::Null => 1,
        }
    }

    pub(super) fn is_single(&self) -> bool {
        match self {
            Prefix::OneOf(values) | Prefix::Paired(values) => values.len() == 1,
            Prefix::ElementOf(_) => false,
            Prefix::Null => true,
        }
    }

    fn values_mut(&mut self) -> &mut [Expr] {
        match self {
            Prefix::OneOf(values) | Prefix::Paired(values) => values,
            Prefix::ElementOf(array) => std::slice::from_mut(array),
            Prefix::Null => &mut [],
        }
    }
}

/// What limits the key column that follows the prefixes.
#[derive(Clone, Default)]
pub enum NextKey {
    #[default]
    Any,
    NotNull,
    Within(Vec<KeyBound>),
    /// It matches this pattern, and so begins with what comes before the first wildcard.
    Like(Expr),
    /// That column and some after it, taken as a row, compare so with these values.
    Beyond(Comparison, Vec<Expr>),
    /// That column and some after it, taken as a row, are among the values in these columns of a subquery's key set.
    Among(Rc<Subquery>, Vec<usize>),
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
        let predicate =
            standard_forms(&conjuncts(predicate)).into_iter().map(Cow::into_owned).collect();
        Ok(IndexShape { keys: keys.collect::<Result<_>>()?, predicate })
    }

    /// Whether every row that meets all of `conditions`, which are in standard form, is known to have an
    /// entry.
    pub fn serves(&self, conditions: &[&Expr]) -> bool {
        self.predicate.iter().all(|wanted| conditions.iter().any(|given| implies(given, wanted)))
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
        Scan {
            wanted: vec![true; table.columns.len()],
            table,
            usable: Rc::default(),
            access: Access::default(),
            branches: Vec::new(),
            order: ScanOrder::default(),
            fallback: None,
            has_row_ids: false,
            estimate: Estimate::default(),
            passing_rows: 0.0,
            overrun: None,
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

    /// The expressions of an index, or with `None` of the primary key.
    pub fn keys(&self, index: Option<usize>) -> Cow<'_, [Expr]> {
        let column = |place: &usize| Expr::column(*place, self.table.columns[*place].ty);
        match self.usable.iter().find(|(place, _)| Some(*place) == index) {
            Some((_, shape)) => Cow::Borrowed(&shape.keys),
            None => self.table.sorted_by().iter().map(column).collect(),
        }
    }

    /// Whether `value` is one of the expressions of the primary key or of an index.
    pub fn has_key_on(&self, value: &ExprKind) -> bool {
        let indexed = self.usable.iter().flat_map(|(_, shape)| &shape.keys);
        self.keys(None).iter().chain(indexed).any(|key| key.kind == *value)
    }

    /// For the primary key and then each index that has every row that meets `conditions`: how they limit
    /// it, and the conditions that play no part in that.
    pub(super) fn accesses<'a>(
        &'a self,
        conditions: &'a [&'a Expr],
    ) -> impl Iterator<Item = (Access, Vec<&'a Expr>)> {
        let indexes = self.usable.iter().filter(|(_, shape)| shape.serves(conditions));
        let indexes = indexes.map(|(place, shape)| (Some(*place), &shape.predicate[..]));
        std::iter::once((None, &[][..])).chain(indexes).flat_map(|(index, predicate)| {
            let limited = |may_use_subquery| {
                let mut unused = conditions.to_vec();
                let access =
                    Access::limited_by(index, &self.keys(index), &mut unused, may_use_subquery);
                unused.retain(|condition| !predicate.contains(condition));
                (access, unused)
            };
            // A subquery's keys can be far more than the rows that the other conditions leave.
            let first = limited(true);
            let second = matches!(first.0.next_key, NextKey::Among(..)).then(|| limited(false));
            std::iter::once(first).chain(second)
        })
    }

    /// Whether `access` reads at most one row for each combination of its prefixes.
    pub(super) fn is_unique(&self, access: &Access) -> bool {
        let fixed = access.fixed_columns();
        access.index.is_none_or(|place| self.table.indexes[place].unique)
            && fixed > 0
            && !access.prefixes.iter().any(|it| matches!(it, Prefix::Null))
            && fixed == self.keys(access.index).len()
    }

    /// Whether no two rows of the table are equal in all of `values`, and not null there.
    pub(super) fn has_unique_key_among(&self, values: &[Expr]) -> bool {
        let is_total_and_unique = |(place, shape): &&(usize, IndexShape)| {
            self.table.indexes[*place].unique && shape.predicate.is_empty()
        };
        let indexes = self.usable.iter().filter(is_total_and_unique).map(|(place, _)| Some(*place));
        let is_given = |column: &Expr| values.iter().any(|it| it.kind == column.kind);
        indexes
            .chain([None])
            .map(|index| self.keys(index))
            .any(|key| !key.is_empty() && key.iter().all(is_given))
    }

    /// A key that uses all of `conditions`, if there is one. Choosing it needs no estimates.
    pub(super) fn exact_access(&self, conditions: &[Expr]) -> Option<Access> {
        let conditions: Vec<_> = conditions.iter().collect();
        let exact = self.accesses(&conditions).find(|(_, unused)| unused.is_empty());
        exact.map(|(access, _)| access)
    }
}

impl Access {
    pub(super) fn combinations(&self) -> usize {
        self.prefixes.iter().map(Prefix::count).product()
    }

    /// How many columns have one value in each range.
    pub(super) fn fixed_columns(&self) -> usize {
        match &self.next_key {
            NextKey::Among(_, columns) => self.prefixes.len() + columns.len(),
            _ => self.prefixes.len(),
        }
    }

    pub(super) fn is_limited(&self) -> bool {
        !self.prefixes.is_empty() || !matches!(self.next_key, NextKey::Any) || self.skip.is_some()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let mut last: Vec<_> = match &mut self.next_key {
            NextKey::Within(bounds) => bounds.iter_mut().map(|bound| &mut bound.value).collect(),
            NextKey::Beyond(_, values) => values.iter_mut().collect(),
            NextKey::Like(pattern) => vec![pattern],
            NextKey::Any | NextKey::NotNull | NextKey::Among(..) => Vec::new(),
        };
        if let Some(skip) = &mut self.skip {
            last.extend(skip.tail.values_mut());
        }
        self.prefixes.iter_mut().flat_map(Prefix::values_mut).chain(last)
    }
}
