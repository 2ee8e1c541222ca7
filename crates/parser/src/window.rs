//! Lowering `OVER` and `WINDOW`.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::{Error, Result, SqlState};

use super::expr::lower;
use super::parts::{list, location, name, only, open, refuse_as};
use super::query::order_by;
use crate::ast::{Expr, Frame, FrameBound, FrameUnit, Name, WindowSpec};

pub fn over(clause: &SyntaxNode) -> Result<WindowSpec> {
    only(clause, &[OVER_KW], |target| match target.kind() {
        WINDOW_REF => {
            Ok(WindowSpec { base: Some(name(target)?), is_bare: true, ..Default::default() })
        }
        _ => Ok(list(target, &[], spec)?.pop().unwrap_or_default()),
    })
}

pub fn definitions(clause: &SyntaxNode) -> Result<Vec<(Name, WindowSpec)>> {
    list(clause, &[WINDOW_KW], |definition| {
        open(definition, &[AS_KW], |parts| {
            Ok((name(&parts.next()?)?, parts.optional(WINDOW_SPEC, spec)?.unwrap_or_default()))
        })
    })
}

fn spec(node: &SyntaxNode) -> Result<WindowSpec> {
    open(node, &[], |parts| {
        let keys = |clause: &_| list(clause, &[PARTITION_KW, BY_KW], lower);
        Ok(WindowSpec {
            base: parts.optional(WINDOW_REF, name)?,
            is_bare: false,
            partition_by: parts.optional(PARTITION_BY_CLAUSE, keys)?.unwrap_or_default(),
            order_by: parts.optional(ORDER_BY_CLAUSE, order_by)?.unwrap_or_default(),
            frame: parts.optional(FRAME_CLAUSE, frame)?,
        })
    })
}

fn frame(clause: &SyntaxNode) -> Result<Frame<Expr>> {
    open(clause, &[], |parts| {
        let unit = match parts.next()?.kind() {
            FRAME_ROWS => FrameUnit::Rows,
            _ => FrameUnit::Peers,
        };
        let extent = parts.next()?;
        let bounds = match extent.kind() {
            FRAME_BETWEEN => open(&extent, &[BETWEEN_KW, AND_KW], |both| {
                Ok([bound(&both.next()?)?, bound(&both.next()?)?])
            })?,
            _ => [bound(&extent)?, FrameBound::CurrentRow],
        };
        let [start, end] = bounds.each_ref().map(rank);
        if start > end
            || matches!(
                bounds,
                [FrameBound::UnboundedFollowing, _] | [_, FrameBound::UnboundedPreceding]
            )
        {
            let message = "a window frame cannot end before it starts";
            return Err(location(&extent).mark(Error::new(SqlState::WINDOWING_ERROR, message)));
        }
        let has_offset = bounds
            .iter()
            .any(|it| matches!(it, FrameBound::Preceding(_) | FrameBound::Following(_)));
        if has_offset && clause.children().any(|part| part.kind() == FRAME_RANGE) {
            return Err(refuse_as(clause, "RANGE with an offset"));
        }
        Ok(Frame { unit, bounds })
    })
}

fn bound(node: &SyntaxNode) -> Result<FrameBound<Expr>> {
    Ok(match node.kind() {
        UNBOUNDED_PRECEDING => FrameBound::UnboundedPreceding,
        UNBOUNDED_FOLLOWING => FrameBound::UnboundedFollowing,
        CURRENT_ROW => FrameBound::CurrentRow,
        EXPR_PRECEDING => FrameBound::Preceding(only(node, &[PRECEDING_KW], lower)?),
        _ => FrameBound::Following(only(node, &[FOLLOWING_KW], lower)?),
    })
}

fn rank(bound: &FrameBound<Expr>) -> u8 {
    match bound {
        FrameBound::UnboundedPreceding => 0,
        FrameBound::Preceding(_) => 1,
        FrameBound::CurrentRow => 2,
        FrameBound::Following(_) => 3,
        FrameBound::UnboundedFollowing => 4,
    }
}
