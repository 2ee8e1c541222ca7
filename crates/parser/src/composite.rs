//! Lowering array and row constructors, subscripts, `ANY` and `ALL` of an array, and `COLLATE`.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::{SyntaxElement, SyntaxNode};
use wakeline_expr::Subscript;
use wakeline_types::Result;

use super::between::continues_previous;
use super::expr::{Tree, tree};
use super::misplaced;
use super::parts::{list, location, only, open, qualified_name, refuse_as};
use super::subquery::is_subquery;
use crate::ast::{Composite, Expr, ExprKind, Location};

/// The collations that are accepted. They sort by bytes, which is the only text order here.
const COLLATIONS: [&str; 4] = ["default", "C", "POSIX", "ucs_basic"];

fn composite(form: Composite, operands: Vec<Tree>, at: Location) -> Result<Tree> {
    let (operands, deepest) = Tree::unzip(operands);
    Tree::new(ExprKind::Composite(form, operands), at, deepest)
}

pub fn array(node: &SyntaxNode) -> Result<Tree> {
    if node.children_with_tokens().any(|part| part.kind() == L_PAREN) {
        return super::subquery::array(node);
    }
    // `[...]` without `ARRAY` is valid only inside an array whose items are all written that way.
    let is_bare = |node: &SyntaxNode| node.first_token().is_some_and(|it| it.kind() == L_BRACK);
    let is_in_array = node.parent().is_some_and(|parent| parent.kind() == ARRAY_EXPR);
    let is_mixed =
        node.children().any(|it| is_bare(&it)) && !node.children().all(|it| is_bare(&it));
    if is_bare(node) && !is_in_array || is_mixed {
        return Err(misplaced(node));
    }
    composite(Composite::Array, list(node, &[ARRAY_KW, L_BRACK, R_BRACK], tree)?, location(node))
}

pub fn row(node: &SyntaxNode) -> Result<Tree> {
    let fields = list(node, &[ROW_KW], tree)?;
    if fields.len() < 2 && node.first_token().is_none_or(|token| token.kind() != ROW_KW) {
        return Err(misplaced(node));
    }
    composite(Composite::Row, fields, location(node))
}

/// A value with the whole run of subscripts that follows it, as in `a[1][2:3]`.
pub fn subscript(node: &SyntaxNode) -> Result<Tree> {
    let mut subscripts = Vec::new();
    let mut deepest = 0;
    let mut whole = node.clone();
    while matches!(whole.kind(), INDEX_EXPR | SLICE_EXPR) {
        subscripts.push(bracketed(&whole, &mut deepest)?);
        whole = whole.first_child().ok_or_else(|| misplaced(node))?;
    }
    subscripts.reverse();
    let whole = tree(&whole)?;
    let kind = ExprKind::Subscripted(whole.expr.into(), subscripts);
    Tree::new(kind, location(node), deepest.max(whole.depth))
}

/// Lowers the subscript in the square brackets at the end of `node`. Raises `deepest` to the depth
/// of its bounds.
pub fn bracketed(node: &SyntaxNode, deepest: &mut usize) -> Result<Subscript<Expr>> {
    let mut bounds = [None, None];
    let mut is_slice = false;
    for part in node.children_with_tokens().skip_while(|part| part.kind() != L_BRACK) {
        is_slice |= part.kind() == COLON;
        if let Some(bound) = part.as_node().filter(|bound| !continues_previous(bound)) {
            let bound = tree(bound)?;
            *deepest = bound.depth.max(*deepest);
            bounds[usize::from(is_slice)] = Some(bound.expr);
        }
    }
    match bounds {
        [lower, upper] if is_slice => Ok(Subscript::Slice(lower, upper)),
        [Some(index), _] => Ok(Subscript::Index(index)),
        _ => Err(misplaced(node)),
    }
}

pub fn collated(node: &SyntaxNode) -> Result<Tree> {
    open(node, &[COLLATE_KW], |parts| {
        let name = collation(&parts.required(COLLATION_REF)?)?;
        let operand = tree(&parts.next()?)?;
        Tree::join([operand], location(node), |[it]| ExprKind::Collate(it.into(), name))
    })
}

/// The name of a collation, unless it is the default.
pub fn collation(node: &SyntaxNode) -> Result<Option<String>> {
    let name = qualified_name(node)?;
    let is_builtin = name.schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
    match is_builtin && COLLATIONS.contains(&name.name.as_str()) {
        true => Ok(Some(name.name).filter(|name| name != "default")),
        false => Err(refuse_as(node, format_args!("the collation \"{name}\""))),
    }
}

/// Whether `item` is `ANY (...)` or `ALL (...)` of something other than a query.
pub fn quantifies_array(item: &SyntaxElement) -> bool {
    let form =
        item.as_node().filter(|node| node.kind() == CALL_EXPR).and_then(SyntaxNode::first_child);
    let inner = form.filter(|form| matches!(form.kind(), ANY_FN | SOME_FN | ALL_FN));
    inner.and_then(|form| form.first_child()).is_some_and(|inner| !is_subquery(&inner))
}

/// Lowers `operand symbol node`, where [`quantifies_array`] is true of the node.
pub fn quantified(operand: Tree, symbol: String, node: &SyntaxNode, at: Location) -> Result<Tree> {
    only(node, &[], |form| {
        let array = only(form, &[ANY_KW, SOME_KW, ALL_KW], tree)?;
        composite(
            Composite::Quantified { symbol, all: form.kind() == ALL_FN },
            vec![operand, array],
            at,
        )
    })
}
