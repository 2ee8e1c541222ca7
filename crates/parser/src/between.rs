//! Workarounds for two bugs in how the parser reads `BETWEEN`.
//!
//! - After a `::` cast, the parser starts a new sibling node instead of wrapping the operand. That
//!   node [continues](continues_previous) the expression before it.
//! - The parser extends the upper bound past `OR`, and then rejects a prefix `NOT`. So a query that
//!   fails to parse is retried with each `NOT` after an `OR` [disguised](disguise_not) as an
//!   operator.

use squawk_lexer::{TokenKind, tokenize};
use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;

use super::operators::is_run;

/// The operator that stands in for `NOT`. Queries that contain it are rejected before parsing.
pub const DISGUISED_NOT: &str = "`";

pub fn continues_previous(node: &SyntaxNode) -> bool {
    let begins_with_between = || {
        let parent = node.first_token().and_then(|token| token.parent());
        parent.is_some_and(|parent| parent.kind() == BETWEEN_EXPR)
    };
    is_run(node) && node.prev_sibling().as_ref().is_some_and(is_run) && begins_with_between()
}

/// The nodes that make up the expression which begins with `first`.
pub fn pieces(first: &SyntaxNode) -> impl Iterator<Item = SyntaxNode> {
    std::iter::successors(Some(first.clone()), |piece| {
        piece.next_sibling().filter(continues_previous)
    })
}

/// Replaces each `NOT` that follows `OR` with [`DISGUISED_NOT`], keeping every offset unchanged.
/// Returns `None` if there is nothing to replace.
pub fn disguise_not(text: &str) -> Option<String> {
    let mut disguised = String::with_capacity(text.len());
    let mut after_or = false;
    for token in tokenize(text) {
        let word = &text[disguised.len()..][..token.len as usize];
        match after_or && word.eq_ignore_ascii_case("not") {
            true => disguised.extend([" ", DISGUISED_NOT, " "]),
            false => disguised.push_str(word),
        }
        if !matches!(
            token.kind,
            TokenKind::Whitespace | TokenKind::LineComment | TokenKind::BlockComment { .. }
        ) {
            after_or = word.eq_ignore_ascii_case("or");
        }
    }
    (disguised != text).then_some(disguised)
}
