//! Operator precedence.
//!
//! The parser groups some operators differently from PostgreSQL: it reads `a + b BETWEEN c AND d`
//! as `a + (b BETWEEN c AND d)`, and `a || b || c` from the right. So this module flattens each run
//! of operators into source order, and regroups it.

use std::iter::Peekable;

use squawk_syntax::SyntaxKind::{self, *};
use squawk_syntax::{SyntaxElement, SyntaxNode};
use wakeline_types::{Error, Result};

use super::between::{DISGUISED_NOT, pieces};
use super::expr::{self, Tree};
use super::limits::{EXPRESSION_DEPTH_MAX, too_complex};
use super::parts::{list, only, refuse, refuse_as, words};
use super::types::type_name;
use super::{composite, misplaced, subquery, syntax_error, syntax_error_near};
use crate::ast::{Expr, ExprKind, Location, Test};

/// From the loosest to the tightest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Lowest,
    Or,
    And,
    Not,
    Is,
    Comparison,
    Pattern,
    Other,
    Sum,
    Product,
    Power,
    Zone,
    Sign,
    Cast,
}

pub fn is_run(node: &SyntaxNode) -> bool {
    match node.kind() {
        BIN_EXPR | PREFIX_EXPR | POSTFIX_EXPR | BETWEEN_EXPR => true,
        CAST_EXPR => node.children().any(|child| child.kind() == COLON_COLON),
        _ => false,
    }
}

pub fn lower(node: &SyntaxNode) -> Result<Tree> {
    let items: Vec<_> = pieces(node).flat_map(flatten).collect();
    let mut run = Run { items: items.into_iter().peekable(), whole: node, depth: 0 };
    let tree = run.above(Precedence::Lowest)?;
    run.items.next().map_or(Ok(tree), |extra| Err(unexpected(&extra)))
}

/// The operands and operators under `node`, left to right.
fn flatten(node: SyntaxNode) -> Vec<SyntaxElement> {
    let mut items = Vec::new();
    let mut pending = vec![SyntaxElement::from(node)];
    while let Some(item) = pending.pop() {
        match item.as_node().filter(|node| is_run(node)) {
            Some(run) => {
                let first = pending.len();
                pending.extend(run.children_with_tokens().filter(|each| !each.kind().is_trivia()));
                pending[first..].reverse();
            }
            None => items.push(item),
        }
    }
    items
}

fn is_disguised_not(item: &SyntaxElement) -> bool {
    item.kind() == CUSTOM_OP && item.to_string() == DISGUISED_NOT
}

fn start(item: &SyntaxElement) -> Location {
    Location(item.text_range().start().into())
}

fn unexpected(item: &SyntaxElement) -> Error {
    syntax_error_near(&item.to_string(), start(item))
}

/// How tightly an operator that follows an operand binds.
fn precedence(operator: &SyntaxElement) -> Result<Precedence> {
    Ok(match operator.kind() {
        OR_KW => Precedence::Or,
        AND_KW => Precedence::And,
        IS_KW | IS_NOT | IS_DISTINCT_FROM | IS_NOT_DISTINCT_FROM | ISNULL_KW | NOTNULL_KW => {
            Precedence::Is
        }
        EQ | NEQ | NEQB | L_ANGLE | R_ANGLE | LTEQ | GTEQ => Precedence::Comparison,
        // Here `NOT` can only begin `NOT BETWEEN`.
        IN_KW | NOT_IN | LIKE_KW | NOT_LIKE | ILIKE_KW | NOT_ILIKE | BETWEEN_KW | NOT_KW => {
            Precedence::Pattern
        }
        // `ESCAPE` ends the pattern of a `LIKE` or `SIMILAR TO`, which then consumes it.
        ESCAPE_KW => Precedence::Lowest,
        CUSTOM_OP | OPERATOR_CALL => Precedence::Other,
        PLUS | MINUS => Precedence::Sum,
        STAR | SLASH | PERCENT => Precedence::Product,
        SIMILAR_TO | NOT_SIMILAR_TO => Precedence::Pattern,
        AT_TIME_ZONE => Precedence::Zone,
        CARET => Precedence::Power,
        COLON_COLON => Precedence::Cast,
        _ => return Err(refuse(operator)),
    })
}

fn symbol(operator: &SyntaxElement) -> Result<String> {
    let Some(call) = operator.as_node().filter(|node| node.kind() == OPERATOR_CALL) else {
        return Ok(if operator.kind() == NEQ { "<>".into() } else { operator.to_string() });
    };
    let written = words(call).replace(' ', "");
    let inner = written.trim_start_matches("operator(").trim_end_matches(')');
    match inner.strip_prefix("pg_catalog.").unwrap_or(inner) {
        "!=" => Ok("<>".into()),
        symbol if symbol.contains('.') => Err(refuse_as(call, "an operator outside pg_catalog")),
        symbol => Ok(symbol.into()),
    }
}

struct Run<'a> {
    items: Peekable<std::vec::IntoIter<SyntaxElement>>,
    whole: &'a SyntaxNode,
    depth: usize,
}

impl Run<'_> {
    fn item(&mut self) -> Result<SyntaxElement> {
        self.items.next().ok_or_else(|| misplaced(self.whole))
    }

    fn node(&mut self) -> Result<SyntaxNode> {
        let item = self.item()?;
        item.as_node().cloned().ok_or_else(|| unexpected(&item))
    }

    fn eat(&mut self, kind: SyntaxKind) -> bool {
        self.items.next_if(|item| item.kind() == kind).is_some()
    }

    /// Reads an operand, and every operator after it that binds more tightly than `floor`.
    fn above(&mut self, floor: Precedence) -> Result<Tree> {
        self.depth += 1;
        if self.depth > EXPRESSION_DEPTH_MAX {
            return Err(too_complex());
        }
        let mut tree = self.prefixed()?;
        // Some operators are non-associative, so that `a < b < c` is a syntax error.
        let mut unchainable = None;
        while let Some(binds) = self.items.peek().map(precedence).transpose()?
            && binds > floor
        {
            let operator = self.item()?;
            if unchainable == Some(binds) {
                return Err(unexpected(&operator));
            }
            tree = self.apply(tree, &operator, binds)?;
            unchainable = match (binds, operator.kind()) {
                (_, IN_KW | NOT_IN) => None,
                (Precedence::Comparison | Precedence::Pattern, _)
                | (_, IS_DISTINCT_FROM | IS_NOT_DISTINCT_FROM) => Some(binds),
                _ => None,
            };
        }
        self.depth -= 1;
        Ok(tree)
    }

    fn prefixed(&mut self) -> Result<Tree> {
        let item = self.item()?;
        let at = start(&item);
        if item.kind() == NOT_KW || is_disguised_not(&item) {
            return self.above(Precedence::Not)?.negated_if(true, at);
        }
        let binds = match (item.kind(), item.as_node()) {
            (PLUS | MINUS, _) => Precedence::Sign,
            (CUSTOM_OP | OPERATOR_CALL, _) => Precedence::Other,
            (_, Some(operand)) => return expr::tree(operand),
            (_, None) => return Err(unexpected(&item)),
        };
        let mut operand = self.above(binds)?;
        if let (MINUS, ExprKind::Number(text)) = (item.kind(), &mut operand.expr.kind) {
            *text = text.strip_prefix('-').map_or_else(|| format!("-{text}"), str::to_owned);
            operand.expr.at = at;
            return Ok(operand);
        }
        let symbol = symbol(&item)?;
        Tree::join([operand], at, |operands| ExprKind::Operator(symbol, operands.into()))
    }

    fn apply(&mut self, left: Tree, operator: &SyntaxElement, binds: Precedence) -> Result<Tree> {
        let kind = operator.kind();
        let at = start(operator);
        let negated = matches!(kind, IS_NOT_DISTINCT_FROM | NOT_IN | NOT_KW)
            || kind == IS_DISTINCT_FROM && self.items.next_if(is_disguised_not).is_some();
        let tree = match kind {
            _ if binds > Precedence::Is
                && self.items.peek().is_some_and(subquery::is_quantified) =>
            {
                subquery::quantified(left, symbol(operator)?, &self.node()?, at)
            }
            AND_KW | OR_KW => connect(kind, left, self.above(binds)?, at),
            IS_KW | IS_NOT | ISNULL_KW | NOTNULL_KW => self.test(left, kind, at),
            IS_DISTINCT_FROM | IS_NOT_DISTINCT_FROM => {
                Tree::join([left, self.above(binds)?], at, |pair| ExprKind::Distinct(pair.into()))
            }
            IN_KW | NOT_IN => self.member(left, at),
            BETWEEN_KW | NOT_KW => self.between(left, at),
            LIKE_KW | NOT_LIKE | ILIKE_KW | NOT_ILIKE => self.like(left, kind, at),
            SIMILAR_TO | NOT_SIMILAR_TO => self.similar(left, kind == NOT_SIMILAR_TO, at),
            AT_TIME_ZONE => expr::builtin("timezone", vec![self.above(binds)?, left], at),
            COLON_COLON => {
                let ty = type_name(&self.node()?)?;
                Tree::join([left], at, |[operand]| ExprKind::Cast(operand.into(), ty))
            }
            _ if self.items.peek().is_some_and(composite::quantifies_array) => {
                composite::quantified(left, symbol(operator)?, &self.node()?, at)
            }
            _ => {
                let symbol = symbol(operator)?;
                let right = self.above(binds)?;
                Tree::join([left, right], at, |pair| ExprKind::Operator(symbol, pair.into()))
            }
        };
        tree?.negated_if(negated, at)
    }

    fn test(&mut self, operand: Tree, operator: SyntaxKind, at: Location) -> Result<Tree> {
        let test = if matches!(operator, ISNULL_KW | NOTNULL_KW) {
            Test::Null
        } else {
            let what = self.node()?;
            match words(&what).as_str() {
                "null" => Test::Null,
                "true" => Test::Truth(Some(true)),
                "false" => Test::Truth(Some(false)),
                "unknown" => Test::Truth(None),
                "document" => return Err(refuse_as(&what, "IS DOCUMENT")),
                _ => return Err(misplaced(&what)),
            }
        };
        let (test, negated) = match (test, matches!(operator, IS_NOT | NOTNULL_KW)) {
            (Test::Null, true) => (Test::NotNull, false),
            other => other,
        };
        Tree::join([operand], at, |[operand]| ExprKind::Is(operand.into(), test))?
            .negated_if(negated, at)
    }

    fn member(&mut self, operand: Tree, at: Location) -> Result<Tree> {
        let node = self.node()?;
        let members = match node.kind() {
            _ if subquery::is_subquery(&node) => return subquery::member(operand, &node, at),
            TUPLE_EXPR => list(&node, &[], expr::tree)?,
            PAREN_EXPR => vec![only(&node, &[], expr::tree)?],
            _ => return Err(misplaced(&node)),
        };
        if members.is_empty() {
            return Err(syntax_error("IN needs at least one value", at));
        }
        let (members, depth) = Tree::unzip(members);
        Tree::new(ExprKind::In(operand.expr.into(), members), at, depth.max(operand.depth))
    }

    fn between(&mut self, operand: Tree, at: Location) -> Result<Tree> {
        self.eat(BETWEEN_KW);
        self.eat(ASYMMETRIC);
        let low = self.above(Precedence::And)?;
        if !self.eat(AND_KW) {
            return Err(misplaced(self.whole));
        }
        let high = self.above(Precedence::Pattern)?;
        Tree::join([operand, low, high], at, |all| ExprKind::Between(all.into()))
    }

    fn similar(&mut self, text: Tree, negated: bool, at: Location) -> Result<Tree> {
        let mut arguments = vec![self.above(Precedence::Pattern)?];
        if self.eat(ESCAPE_KW) {
            arguments.push(self.above(Precedence::Pattern)?);
        }
        let pattern = expr::builtin("similar_to_escape", arguments, at)?;
        let symbol = if negated { "!~" } else { "~" };
        Tree::join([text, pattern], at, |pair| ExprKind::Operator(symbol.into(), pair.into()))
    }

    fn like(&mut self, text: Tree, operator: SyntaxKind, at: Location) -> Result<Tree> {
        let symbol = match operator {
            LIKE_KW => "~~",
            NOT_LIKE => "!~~",
            ILIKE_KW => "~~*",
            _ => "!~~*",
        };
        if self.items.peek().is_some_and(composite::quantifies_array) {
            return composite::quantified(text, symbol.into(), &self.node()?, at);
        }
        let mut pattern = self.above(Precedence::Pattern)?;
        if self.eat(ESCAPE_KW) {
            pattern =
                expr::builtin("like_escape", vec![pattern, self.above(Precedence::Pattern)?], at)?;
        }
        Tree::join([text, pattern], at, |pair| ExprKind::Operator(symbol.into(), pair.into()))
    }
}

/// Flattens a chain of `AND`, or of `OR`, into one node, so that a long chain adds no depth.
fn connect(connective: SyntaxKind, left: Tree, right: Tree, at: Location) -> Result<Tree> {
    let (mut operands, depth) = match (connective, left.expr.kind) {
        (AND_KW, ExprKind::And(chain)) | (OR_KW, ExprKind::Or(chain)) => (chain, left.depth - 1),
        (_, kind) => (vec![Expr { kind, at: left.expr.at }], left.depth),
    };
    operands.push(right.expr);
    let kind = if connective == AND_KW { ExprKind::And(operands) } else { ExprKind::Or(operands) };
    Tree::new(kind, at, depth.max(right.depth))
}
