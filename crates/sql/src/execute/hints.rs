//! What the inner rows of a join, once they have been read, say about the outer rows that can match them.
//!
//! A *hint* is a condition that every outer row with a match meets. It only guides the choice of a key.

use wakeline_expr::{Comparison, Expr, ExprKind};
use wakeline_types::Result;
use wakeline_value::Type;

use super::spill::{HashTable, Probe};
use super::{Row, may_be_avoided};
use crate::context::Context;
use crate::plan::{Planner, Scan, Search, all_of, conjuncts, size_in_bytes};

/// Making and planning the condition for one inner row costs about as much as reading this many rows.
const ROW_HINT_COST: f64 = 50.0;
/// The conditions for all the inner rows may take this much memory.
const ROW_HINTS_BYTES_MAX: usize = 8 << 20;

/// Has the outer `scan` read only the keys that a row of `inner` can match. Returns false if there are none.
pub fn narrow_scan(
    context: &mut Context,
    scan: &mut Scan,
    filter: Option<&Expr>,
    search: &Search,
    inner: &HashTable,
) -> Result<bool> {
    let lists = key_lists(context, search, inner)?;
    if !Planner::new(context).narrow(scan, filter, lists)? {
        return Ok(false);
    }
    if scan.estimate.cost < ROW_HINT_COST * inner.len() as f64 {
        return Ok(true);
    }
    let hint = any_row_matches(context, scan, search, inner)?;
    Planner::new(context).narrow(scan, filter, Vec::from_iter(hint))
}

/// For each equality of the join, the hint that its outer side is among the values of its inner side.
fn key_lists(context: &mut Context, search: &Search, inner: &HashTable) -> Result<Vec<Expr>> {
    let among = |(outer_key, inner_key): (&Expr, &Expr)| {
        let (mut probe, mut row, mut values) = (Probe::default(), Row::new(), Row::new());
        inner.seek(&mut probe, None);
        while inner.next(&mut probe, 0, &mut row)?.is_some() {
            values.push(inner_key.eval(&row, context)?);
        }
        Ok(outer_key.clone().one_of(values))
    };
    search
        .hashing
        .iter()
        .flat_map(|it| it.outer_keys.iter().zip(&it.inner_keys))
        .map(among)
        .collect()
}

/// The `OR` of the join's condition with the values of each inner row, unless that is too large or of no use.
fn any_row_matches(
    context: &mut Context,
    scan: &Scan,
    search: &Search,
    inner: &HashTable,
) -> Result<Option<Expr>> {
    let mut parts = conjuncts(search.condition.clone());
    parts.retain(|part| may_limit_key(part, scan));
    if parts.is_empty() {
        return Ok(None);
    }
    let outer_width = scan.wanted.len();
    let mut values = InnerValues { joined: Row::new(), outer_width, made_bytes: 0 };
    let (mut probe, mut alternatives) = (Probe::default(), Vec::new());
    inner.seek(&mut probe, None);
    while inner.next(&mut probe, outer_width, &mut values.joined)?.is_some() {
        context.backend.check()?;
        match values.condition(context, &parts)? {
            Expr { kind: ExprKind::Or(operands), .. } => alternatives.extend(operands),
            other => alternatives.push(other),
        }
        if values.made_bytes > ROW_HINTS_BYTES_MAX {
            return Ok(None);
        }
    }
    Ok(Some(Expr::boolean(ExprKind::Or(alternatives))))
}

/// Whether a part of a join's condition tests a key of `scan`, and can be computed ahead with no side effect.
fn may_limit_key(part: &Expr, scan: &Scan) -> bool {
    !matches!(part.kind, ExprKind::Compare(Comparison::NotEqual, _))
        && part.any(&mut |kind| scan.has_key_on(kind))
        && !part.is_volatile()
        && !part.any(&mut |kind| matches!(kind, ExprKind::Subquery(..)))
}

/// Writes the values of one inner row into conditions.
struct InnerValues {
    /// The inner row, after a null for each outer column.
    joined: Row,
    outer_width: usize,
    /// The size of all that has been made, for this row and the earlier ones.
    made_bytes: usize,
}

impl InnerValues {
    /// What `parts` ask of an outer row.
    fn condition(&mut self, context: &mut Context, parts: &[Expr]) -> Result<Expr> {
        let mut known = Vec::new();
        for mut part in parts.iter().cloned() {
            self.made_bytes += size_in_bytes(&part);
            match self.write_into(context, &mut part) {
                Ok(()) => known.push(part),
                // The join itself may never compute this value, if another part rejects the rows first.
                Err(error) if may_be_avoided(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(all_of(known).unwrap_or(Expr::constant(true, Type::Bool)))
    }

    /// Replaces each part of `expr` that does not read the outer row with its value. It stops at the memory limit.
    fn write_into(&mut self, context: &mut Context, expr: &mut Expr) -> Result<()> {
        let depends_on_outer = expr.any(&mut |kind| match kind {
            ExprKind::Column(place) => *place < self.outer_width,
            other => matches!(other, ExprKind::Subject),
        });
        if depends_on_outer {
            return expr.operands_mut().iter_mut().try_for_each(|it| self.write_into(context, it));
        }
        if self.made_bytes <= ROW_HINTS_BYTES_MAX {
            let value = expr.eval(&self.joined, context)?;
            self.made_bytes += value.memory_bytes();
            expr.kind = ExprKind::Constant(value);
        }
        Ok(())
    }
}
