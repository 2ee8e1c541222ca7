//! How much of a query's order a key can give.

use wakeline_expr::{Expr, ExprKind};
use wakeline_value::key;

use super::{Access, NextKey, Prefix, Scan, SortKey};

/// In which direction a scan reads its key.
#[derive(Clone, Copy, Default)]
pub struct ScanOrder {
    /// The rows come sorted by this many of the first keys that the query asked for.
    pub presorted: usize,
    pub backward: bool,
    /// Whether the rows that share a value in the first column after the prefixes are read in the opposite
    /// direction, as for `ORDER BY a DESC, b`.
    pub turns: bool,
    /// Whether the nulls in that column count as its lowest values. They are stored last.
    pub moves_nulls: bool,
    /// How many columns of the key are the same in all the rows that tie on the presorted keys.
    pub tied_columns: usize,
}

impl Scan {
    /// The direction in which `access` gives the most of `order`.
    pub(super) fn order_for(
        &self,
        access: &Access,
        order: &[SortKey<Expr>],
        may_turn: bool,
    ) -> ScanOrder {
        let mut found = ScanOrder::default();
        if order.is_empty() {
            return found;
        }
        let key = self.sorted_by(access.index);
        let is_fixed = |place: &usize| access.prefixes.get(*place).is_some_and(Prefix::is_single);
        let mut varying = (0..key.len()).filter(|place| !is_fixed(place));
        let next = access.prefixes.len();
        let mut matched = Vec::new();
        for wanted in order {
            if wanted.by.as_constant().is_some() {
                found.presorted += 1;
                continue;
            }
            let Some(place) = key.iter().position(|it| wanted.by.kind == it.kind) else { break };
            if is_fixed(&place) || matched.contains(&place) {
                found.presorted += 1;
                continue;
            }
            if Some(place) != varying.next() || !key::keeps_order(key[place].ty) {
                break;
            }
            let mut extended = found;
            if wanted.nulls_first != wanted.descending && self.may_be_null(access, &key, place) {
                let is_first_of_index =
                    matched.is_empty() && place == next && access.index.is_some();
                if !is_first_of_index || !self.has_own_column(access, next) {
                    break;
                }
                extended.moves_nulls = true;
            }
            match matched[..] {
                [] => extended.backward = wanted.descending,
                _ if wanted.descending == (found.backward != found.turns) => {}
                [first] if may_turn && first == next && self.can_turn(access) => {
                    extended.turns = true;
                }
                _ => break,
            }
            matched.push(place);
            found =
                ScanOrder { presorted: found.presorted + 1, tied_columns: place + 1, ..extended };
        }
        found
    }

    /// The expressions by which the entries of a key are sorted. Equal entries of an index are in the order
    /// of their rows.
    pub(super) fn sorted_by(&self, index: Option<usize>) -> Vec<Expr> {
        let mut key = self.keys(index).into_owned();
        for column in self.keys(None).iter().filter(|_| index.is_some()) {
            if key.iter().all(|it| it.kind != column.kind) {
                key.push(column.clone());
            }
        }
        key
    }

    fn may_be_null(&self, access: &Access, key: &[Expr], place: usize) -> bool {
        let next = access.prefixes.len();
        let is_limited = place < next || place == next && !matches!(access.next_key, NextKey::Any);
        let is_declared_not_null =
            matches!(key[place].kind, ExprKind::Column(at) if self.table.columns[at].not_null);
        !is_limited && !is_declared_not_null
    }

    /// Whether a range can limit the column at `place`, which it cannot if that is of the row's key.
    fn has_own_column(&self, access: &Access, place: usize) -> bool {
        place < self.keys(access.index).len()
    }

    fn can_turn(&self, access: &Access) -> bool {
        self.has_own_column(access, access.prefixes.len())
            && !matches!(access.next_key, NextKey::Among(..) | NextKey::Beyond(..))
    }
}
