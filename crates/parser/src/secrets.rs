//! Keeping passwords out of the query text that other users can see.

use std::borrow::Cow;

use squawk_lexer::{TokenKind, tokenize};

/// How much of a query `pg_stat_activity` shows.
const SHOWN_BYTES: usize = 1023;

/// A literal that follows one of these may hold a password.
const MARKERS: [&[u8]; 3] = [b"password", b"conninfo", b"subscription"];
pub const MASK: &str = "'***'";

/// The offset of the first of the `MARKERS` in `text`. This does not parse the text, so it also
/// works on invalid SQL.
pub fn first_secret(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let marks = |at: &usize| {
        let begins = |word: &&[u8]| {
            bytes.get(*at..at + word.len()).is_some_and(|here| here.eq_ignore_ascii_case(word))
        };
        matches!(bytes[*at] | 0x20, b'p' | b'c' | b's') && MARKERS.iter().any(begins)
    };
    (0..bytes.len()).find(marks)
}

/// The text for `pg_stat_activity`. It is truncated, and each literal or quoted name from the first
/// marker onwards is masked.
pub fn shown(text: &str) -> Cow<'_, str> {
    let text = &text[..text.floor_char_boundary(SHOWN_BYTES)];
    let Some(first) = first_secret(text) else { return text.into() };
    let mut shown = String::new();
    let mut end = 0;
    for token in tokenize(text) {
        let start = end;
        end += token.len as usize;
        let quoted =
            matches!(token.kind, TokenKind::Literal { .. } | TokenKind::QuotedIdent { .. });
        shown.push_str(if quoted && end > first { MASK } else { &text[start..end] });
    }
    shown.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_are_masked_from_the_first_word_that_announces_a_secret() {
        for (text, expected) in [
            ("SELECT 'é', 1", "SELECT 'é', 1"),
            ("SELECT 'a'; ALTER ROLE b PassWord $$x$$", "SELECT 'a'; ALTER ROLE b PassWord '***'"),
            ("SELECT f('host=h password=x')", "SELECT f('***')"),
            ("SET primary_conninfo = 'postgres://a:cut sh", "SET primary_conninfo = '***'"),
        ] {
            assert_eq!(shown(text), expected);
        }
    }
}
