//! The ways to read a table: by which key, over which ranges, and in which direction.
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

use super::conditions::inline_columns;
use super::{Estimate, SortKey, Subquery};

/// `IN` lists on several key columns multiply the number of seeks. A list that would take that
/// number past this limit is used only as a filter.
const COMBINATIONS_MAX: usize = 100_000;

#[derive(Clone)]
pub struct Scan {
    pub table: Arc<Table>,
    /// The indexes that this scan may use, each with its position in `table.indexes`.
    usable: Rc<[(usize, IndexShape)]>,
    pub access: Access,
    /// For an `OR` whose operands need different keys. If there are branches, `access` is not used.
    pub branches: Vec<Branch>,
    pub backward: bool,
    /// Whether the rows come in the order that the query asked for.
    pub is_ordered: bool,
    /// For each column, whether the query reads it. The other columns are left null.
    pub wanted: Vec<bool>,
    /// Whether each row is followed by its id, so that it can be locked.
    pub has_row_ids: bool,
    pub estimate: Estimate,
    /// About how many rows pass the filter above the scan.
    pub passing_rows: f64,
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
    /// For each leading key column, the values that it may equal.
    pub prefixes: Vec<Vec<Expr>>,
    pub next_key: NextKey,
}

/// What limits the key column that follows the prefixes.
#[derive(Clone, Default)]
pub enum NextKey {
    #[default]
    Any,
    Within(Vec<KeyBound>),
    /// That column and some after it, taken as a row, compare so with these values.
    Beyond(Comparison, Vec<Expr>),
    /// It is among the values in this column of a subquery's key set.
    Among(Rc<Subquery>, usize),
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
        Scan {
            wanted: vec![true; table.columns.len()],
            table,
            usable: Rc::default(),
            access: Access::default(),
            branches: Vec::new(),
            backward: false,
            is_ordered: false,
            has_row_ids: false,
            estimate: Estimate::default(),
            passing_rows: 0.0,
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
        let fixed =
            access.prefixes.len() + usize::from(matches!(access.next_key, NextKey::Among(..)));
        access.index.is_none_or(|place| self.table.indexes[place].unique)
            && fixed > 0
            && fixed == self.keys(access.index).len()
    }

    /// Uses the key of which `conditions` fix the most. This needs no estimates, and so suits the checks
    /// that are planned again for every row.
    pub fn by_longest_key(self, conditions: &[Expr]) -> Scan {
        let conditions: Vec<_> = conditions.iter().collect();
        let accesses = self.accesses(&conditions).map(|(access, _)| access);
        let best =
            accesses.min_by_key(|it| std::cmp::Reverse((self.is_unique(it), it.prefixes.len())));
        Scan { access: best.unwrap_or_default(), ..self }
    }

    /// If `access` can return its rows in `order`, returns whether it has to go backward for that.
    pub(super) fn direction_for(&self, access: &Access, order: &[SortKey<Expr>]) -> Option<bool> {
        let is_fixed =
            |index: &usize| access.prefixes.get(*index).is_some_and(|list| list.len() == 1);
        let key = self.keys(access.index);
        let mut varying = (0..key.len()).filter(|index| !is_fixed(index));
        let mut backward = None;
        for wanted in order {
            let index = key.iter().position(|column| wanted.by.kind == column.kind)?;
            if is_fixed(&index) {
                continue;
            }
            let is_never_null =
                matches!(key[index].kind, ExprKind::Column(at) if self.table.columns[at].not_null);
            // Nulls are stored last, so a backward scan returns them first.
            let fits = Some(index) == varying.next()
                && key::keeps_order(key[index].ty)
                && (is_never_null || wanted.nulls_first == wanted.descending)
                && *backward.get_or_insert(wanted.descending) == wanted.descending;
            if !fits {
                return None;
            }
        }
        Some(backward == Some(true))
    }
}

impl Access {
    /// Removes from `conditions` those that it uses.
    fn limited_by(
        index: Option<usize>,
        keys: &[Expr],
        conditions: &mut Vec<&Expr>,
        may_use_subquery: bool,
    ) -> Access {
        let mut access = Access { index, ..Access::default() };
        for (place, column) in keys.iter().enumerate() {
            let combinations = access.combinations();
            let lists = conditions.iter().enumerate();
            let lists = lists.filter_map(|(at, it)| Some((at, alternatives(it, column)?)));
            let affordable = |(_, list): &(usize, Vec<Expr>)| {
                combinations == 1
                    || list.len() == 1
                    || combinations * list.len() <= COMBINATIONS_MAX
            };
            let Some((used, list)) = lists.min_by_key(|(_, list)| list.len()).filter(affordable)
            else {
                access.next_key = NextKey::from(
                    &keys[place..],
                    conditions,
                    may_use_subquery && combinations == 1,
                );
                break;
            };
            conditions.remove(used);
            access.prefixes.push(list);
        }
        access
    }

    pub(super) fn combinations(&self) -> usize {
        self.prefixes.iter().map(Vec::len).product()
    }

    pub(super) fn is_limited(&self) -> bool {
        !self.prefixes.is_empty() || !matches!(self.next_key, NextKey::Any)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let last: Vec<_> = match &mut self.next_key {
            NextKey::Within(bounds) => bounds.iter_mut().map(|bound| &mut bound.value).collect(),
            NextKey::Beyond(_, values) => values.iter_mut().collect(),
            NextKey::Any | NextKey::Among(..) => Vec::new(),
        };
        self.prefixes.iter_mut().flatten().chain(last)
    }
}

impl NextKey {
    /// Limits the first of `keys`, and removes from `conditions` those that it uses.
    fn from(keys: &[Expr], conditions: &mut Vec<&Expr>, may_use_subquery: bool) -> NextKey {
        let mut take = |find: &dyn Fn(&Expr) -> Option<NextKey>| {
            let (place, found) =
                conditions.iter().enumerate().find_map(|(at, it)| Some((at, find(it)?)))?;
            conditions.remove(place);
            Some(found)
        };
        let found = take(&|it| among(it, &keys[0]).filter(|_| may_use_subquery));
        if let Some(found) = found.or_else(|| take(&|it| beyond(it, keys))) {
            return found;
        }
        let mut bounds = Vec::new();
        if key::keeps_order(keys[0].ty) {
            conditions.retain(|it| bound(it, &keys[0]).map(|bound| bounds.push(bound)).is_none());
        }
        if bounds.is_empty() { NextKey::Any } else { NextKey::Within(bounds) }
    }
}

/// Matches `column IN (query)`, and an `EXISTS` that comes to the same.
fn among(condition: &Expr, column: &Expr) -> Option<NextKey> {
    let ExprKind::Subquery(nested, operands) = &condition.kind else { return None };
    let subquery = nested.0.clone().downcast::<Subquery>().ok()?;
    let place = subquery.key_set.as_ref()?.sought.iter().position(|sought| {
        let mut sought = sought.clone();
        inline_columns(&mut sought, operands);
        sought.kind == column.kind
    })?;
    Some(NextKey::Among(subquery, place))
}

/// Matches a comparison of rows, such as `(a, b) > (1, 2)`, whose columns begin as `keys` do.
fn beyond(condition: &Expr, keys: &[Expr]) -> Option<NextKey> {
    let (comparison, [left, right]) = condition.as_row_comparison()?;
    let (comparison, columns, values) = match left.first()?.is_invariant() {
        true => (comparison.mirrored(), right, left),
        false => (comparison, left, right),
    };
    let fits = |((column, key), value): &((&Expr, &Expr), &Expr)| {
        column.kind == key.kind && key::keeps_order(key.ty) && value.is_invariant()
    };
    let shared = columns.iter().zip(keys).zip(values).take_while(fits).count();
    let comparison = match comparison {
        _ if shared == 0 => return None,
        Comparison::Equal | Comparison::NotEqual => return None,
        exact if shared == columns.len() => exact,
        other => or_equal(other),
    };
    Some(NextKey::Beyond(comparison, values[..shared].to_vec()))
}

pub(super) fn or_equal(comparison: Comparison) -> Comparison {
    match comparison {
        Comparison::Less => Comparison::LessOrEqual,
        Comparison::Greater => Comparison::GreaterOrEqual,
        other => other,
    }
}

pub(super) fn bound(condition: &Expr, column: &Expr) -> Option<KeyBound> {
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
