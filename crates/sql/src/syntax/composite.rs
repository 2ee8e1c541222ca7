//! Lowering the forms that make arrays and rows or take them apart, and `COLLATE`.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::{SyntaxElement, SyntaxNode};
use wakeline_types::Result;

use super::expr::{Tree, tree};
use super::misplaced;
use super::parts::{list, location, only, open, qualified_name, refuse_as};
use super::subquery::is_subquery;
use crate::ast::{Composite, ExprKind, Location};

/// The collations that sort by bytes, as all text does here.
const COLLATIONS: [&str; 4] = ["default", "C", "POSIX", "ucs_basic"];

fn composite(form: Composite, operands: Vec<Tree>, at: Location) -> Result<Tree> {
    let (operands, deepest) = Tree::unzip(operands);
    Tree::new(ExprKind::Composite(form, operands), at, deepest)
}

pub fn array(node: &SyntaxNode) -> Result<Tree> {
    if node.children_with_tokens().any(|part| part.kind() == L_PAREN) {
        return super::subquery::array(node);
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

/// `array[index]` or `array[first:last]`, where either bound may be left out.
pub fn subscript(node: &SyntaxNode) -> Result<Tree> {
    let at = location(node);
    let mut operands = list(node, &[L_BRACK, R_BRACK, COLON], tree)?;
    let colon = node.children_with_tokens().find(|child| child.kind() == COLON);
    if let Some(colon) = colon.map(|colon| colon.text_range().start()) {
        let bound = |number: i32| Tree::new(ExprKind::Number(number.to_string()), at, 0);
        if node.children().filter(|child| child.text_range().start() < colon).count() == 1 {
            operands.insert(1, bound(1)?);
        }
        if operands.len() == 2 {
            operands.push(bound(i32::MAX)?);
        }
    }
    if operands.len() != 2 + usize::from(node.kind() == SLICE_EXPR) {
        return Err(misplaced(node));
    }
    composite(Composite::Subscript, operands, at)
}

pub fn collated(node: &SyntaxNode) -> Result<Tree> {
    open(node, &[COLLATE_KW], |parts| {
        check_collation(&parts.required(COLLATION_REF)?)?;
        tree(&parts.next()?)
    })
}

pub fn check_collation(node: &SyntaxNode) -> Result<()> {
    let name = qualified_name(node)?;
    let is_builtin = name.schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
    match is_builtin && COLLATIONS.contains(&name.name.as_str()) {
        true => Ok(()),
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

/// `operand symbol node`, where the node [`quantifies_array`].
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
