//! Workarounds for two bugs in how the parser reads `BETWEEN`.
//!
//! - After a `::` cast, the parser starts a new sibling node instead of wrapping the operand. That
//!   node [continues](continues_previous) the expression before it.
//! - The parser extends the upper bound past `OR`, and then rejects a prefix `NOT` and `IS NOT DISTINCT
//!   FROM`. So a query that fails to parse is retried with each such `NOT` [disguised](disguise_not) as an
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

/// Replaces each `NOT` that follows `OR` with [`DISGUISED_NOT`], and turns each `IS NOT DISTINCT FROM` into
/// `IS DISTINCT FROM` followed by that. Operands keep their offsets. Returns `None` if there is nothing to
/// replace.
pub fn disguise_not(text: &str) -> Option<String> {
    let mut words = Vec::new();
    let mut end = 0;
    for token in tokenize(text) {
        let span = end..end + token.len as usize;
        end = span.end;
        if !matches!(
            token.kind,
            TokenKind::Whitespace | TokenKind::LineComment | TokenKind::BlockComment { .. }
        ) {
            words.push(span);
        }
    }
    let mut disguised = text.to_owned();
    for first in 0..words.len() {
        let span_of = |phrase: &[&str]| {
            let found = words.get(first..first + phrase.len())?;
            let is_same = found
                .iter()
                .zip(phrase)
                .all(|(span, word)| text[span.clone()].eq_ignore_ascii_case(word));
            is_same.then(|| found[0].start..found[phrase.len() - 1].end)
        };
        let (span, kept) =
            match (span_of(&["or", "not"]), span_of(&["is", "not", "distinct", "from"])) {
                (Some(span), _) => (span, "OR"),
                (_, Some(span)) => (span, "IS DISTINCT FROM"),
                _ => continue,
            };
        let replacement = format!("{kept} {DISGUISED_NOT}");
        let padding = " ".repeat(span.len() - replacement.len());
        disguised.replace_range(span, &(replacement + &padding));
    }
    (disguised != text).then_some(disguised)
}
