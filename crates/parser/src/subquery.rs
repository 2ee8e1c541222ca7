//! Lowering subqueries in expressions.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::{SyntaxElement, SyntaxNode};
use wakeline_types::Result;

use super::expr::Tree;
use super::limits::{EXPRESSION_DEPTH_MAX, too_complex};
use super::parts::{location, only};
use super::query::{is_query, query};
use crate::ast::{ExprKind, Location, Subquery};

/// Whether `node` is a query, within any number of parentheses.
pub fn is_subquery(node: &SyntaxNode) -> bool {
    let inside = |node: &SyntaxNode| node.first_child().filter(|_| node.kind() == PAREN_EXPR);
    std::iter::successors(Some(node.clone()), inside).any(|node| is_query(node.kind()))
}

/// Whether `item` is `ANY`, `SOME` or `ALL` of a query.
pub fn is_quantified(item: &SyntaxElement) -> bool {
    let form = item.as_node().filter(|node| node.kind() == CALL_EXPR).and_then(|n| n.first_child());
    let form = form.filter(|form| matches!(form.kind(), ANY_FN | SOME_FN | ALL_FN));
    form.and_then(|form| form.first_child()).is_some_and(|inner| is_subquery(&inner))
}

/// The depth of the tree under `node`. An `AND` or an `OR` adds no level.
pub fn height(node: &SyntaxNode) -> usize {
    let mut pending = vec![(node.clone(), 1)];
    let mut deepest = 0;
    while let Some((node, depth)) = pending.pop() {
        deepest = depth.max(deepest);
        let is_chain =
            node.children_with_tokens().any(|part| matches!(part.kind(), AND_KW | OR_KW));
        pending.extend(node.children().map(|child| (child, depth + usize::from(!is_chain))));
    }
    deepest
}

/// Raises `deepest` to the height of `node`, and fails if that is too deep. Call this before
/// lowering the node, which recurses.
pub fn measured<'a>(node: &'a SyntaxNode, deepest: &mut usize) -> Result<&'a SyntaxNode> {
    *deepest = height(node).max(*deepest);
    if *deepest < EXPRESSION_DEPTH_MAX { Ok(node) } else { Err(too_complex()) }
}

fn nested(node: &SyntaxNode, form: Subquery, at: Location, mut deepest: usize) -> Result<Tree> {
    let query = query(measured(node, &mut deepest)?)?;
    Tree::new(ExprKind::Subquery(form, query.into()), at, deepest)
}

pub fn scalar(node: &SyntaxNode) -> Result<Tree> {
    nested(node, Subquery::Scalar, location(node), 0)
}

pub fn exists(node: &SyntaxNode) -> Result<Tree> {
    only(node, &[EXISTS_KW], |inner| nested(inner, Subquery::Exists, location(node), 0))
}

pub fn array(node: &SyntaxNode) -> Result<Tree> {
    only(node, &[ARRAY_KW], |inner| nested(inner, Subquery::Array, location(node), 0))
}

/// Lowers `operand IN node`, where the node is a subquery.
pub fn member(operand: Tree, node: &SyntaxNode, at: Location) -> Result<Tree> {
    let form = Subquery::Compared { operand: operand.expr.into(), symbol: "=".into(), all: false };
    nested(node, form, at, operand.depth)
}

/// Lowers `operand symbol node`, where [`is_quantified`] is true of the node.
pub fn quantified(operand: Tree, symbol: String, node: &SyntaxNode, at: Location) -> Result<Tree> {
    only(node, &[], |quantifier| {
        let all = quantifier.kind() == ALL_FN;
        let form = Subquery::Compared { operand: operand.expr.into(), symbol, all };
        only(quantifier, &[ANY_KW, SOME_KW, ALL_KW], |inner| nested(inner, form, at, operand.depth))
    })
}
