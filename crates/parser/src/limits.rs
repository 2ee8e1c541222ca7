//! Bounds on a query's size and depth.
//!
//! The parser recurses without a limit of its own, so the depth of its tree is estimated from the
//! tokens first. The estimate may be too high, never too low.

use squawk_lexer::{TokenKind, tokenize};
use wakeline_types::{Error, Result, SqlState};

use super::syntax_error_near;
use crate::ast::Location;

const TOKENS_MAX: usize = 2_000_000;

/// The approximate memory that the syntax trees use for each token.
const TOKEN_BYTES: usize = 400;

/// The limit on the estimated depth, or weight, of a statement. One operator weighs 1.
const WEIGHT_MAX: usize = 10_000;

/// The weight of a bracket, or of a keyword that nests like one. The parser uses many stack frames
/// for each of these.
const NESTING_WEIGHT: usize = 20;

/// The maximum depth of a lowered expression. A chain of `AND` or `OR` counts as one level.
pub const EXPRESSION_DEPTH_MAX: usize = 1000;

const OPERATOR_WORDS: &[&str] = &[
    "and", "at", "between", "collate", "escape", "ilike", "in", "is", "isnull", "like", "not",
    "notnull", "operator", "or", "overlaps", "similar",
];

/// Words that nest what follows them, even past a comma.
const STATEMENT_WORDS: &[&str] = &[
    "create",
    "declare",
    "except",
    "explain",
    "intersect",
    "join",
    "prepare",
    "select",
    "table",
    "union",
    "values",
    "with",
];

/// The weights of the tokens within one pair of brackets, or at the top level.
#[derive(Default)]
struct Level {
    closed_by: Option<TokenKind>,
    /// The weight of the operators since the last comma. Each may add a level to the tree.
    operators: usize,
    /// The weight of the heaviest bracketed group since the last comma.
    inner: usize,
    /// The weight of the heaviest item before the last comma.
    earlier: usize,
    statements: usize,
}

impl Level {
    fn weight(&self) -> usize {
        self.statements + self.earlier.max(self.operators + self.inner)
    }
}

pub fn check_tokens(text: &str) -> Result<()> {
    let mut level = Level::default();
    let mut enclosing = Vec::new();
    // The weight of the enclosing levels, and of routine bodies, which hold whole statements.
    let mut above = 0;
    let mut offset = 0;
    let mut count = 0;
    let mut previous = [TokenKind::Eof; 2];
    for token in tokenize(text) {
        let word = &text[offset..offset + token.len as usize];
        offset += word.len();
        let is_among = |words: &[&str]| words.iter().any(|each| each.eq_ignore_ascii_case(word));
        if extends_suffixes(previous, token.kind) {
            level.operators += NESTING_WEIGHT;
        }
        match token.kind {
            TokenKind::Whitespace => continue,
            TokenKind::Backtick => {
                let error = syntax_error_near(word, Location((offset - word.len()) as u32));
                return Err(error.hint("Quote a name with double quotes."));
            }
            TokenKind::Semi if enclosing.is_empty() => level = Level::default(),
            TokenKind::Comma => {
                level.earlier = level.earlier.max(level.operators + level.inner);
                level.operators = 0;
                level.inner = 0;
            }
            TokenKind::OpenParen | TokenKind::OpenBracket | TokenKind::OpenCurly => {
                let closed_by = Some(match token.kind {
                    TokenKind::OpenParen => TokenKind::CloseParen,
                    TokenKind::OpenBracket => TokenKind::CloseBracket,
                    _ => TokenKind::CloseCurly,
                });
                level.operators += 1;
                above += NESTING_WEIGHT + level.statements + level.operators;
                enclosing
                    .push(std::mem::replace(&mut level, Level { closed_by, ..Level::default() }));
            }
            kind if level.closed_by == Some(kind) => {
                let weight = NESTING_WEIGHT + level.weight();
                level = enclosing.pop().unwrap_or_default();
                above -= NESTING_WEIGHT + level.statements + level.operators;
                level.inner = level.inner.max(weight);
            }
            TokenKind::Ident if is_among(OPERATOR_WORDS) => level.operators += 1,
            TokenKind::Ident if is_among(STATEMENT_WORDS) => level.statements += NESTING_WEIGHT / 2,
            TokenKind::Ident if is_among(&["case"]) => level.operators += NESTING_WEIGHT,
            TokenKind::Ident if is_among(&["atomic"]) => above += NESTING_WEIGHT,
            TokenKind::Ident
            | TokenKind::QuotedIdent { .. }
            | TokenKind::Literal { .. }
            | TokenKind::LineComment
            | TokenKind::BlockComment { .. } => {}
            _ => level.operators += 1,
        }
        if above + level.weight() > WEIGHT_MAX {
            return Err(too_complex());
        }
        previous = [previous[1], token.kind];
        count += 1;
        if count > TOKENS_MAX {
            let message = format!("a query can have at most {TOKENS_MAX} tokens");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Send it as several smaller queries."));
        }
    }
    wakeline_types::memory::require_room(count * TOKEN_BYTES)
}

/// Whether `next` lengthens a chain such as `a.b.c` or `f()()`. The parser's checks take time that
/// is quadratic in the length of such a chain.
fn extends_suffixes(previous: [TokenKind; 2], next: TokenKind) -> bool {
    use TokenKind::{CloseBracket, CloseParen, Dot, OpenBracket, OpenParen};
    matches!(
        (previous, next),
        ([_, CloseParen | CloseBracket], Dot | OpenParen | OpenBracket) | ([Dot, _], Dot)
    )
}

pub fn too_complex() -> Error {
    Error::new(SqlState::STATEMENT_TOO_COMPLEX, "statement is too complex")
        .hint("Nest it less deeply, or write a long chain of OR as an IN list.")
}
