//! A workaround for the keywords that PostgreSQL takes as column names and the parser does not.
//!
//! A query that fails to parse is tried again with each such word disguised as an ordinary name,
//! wherever it cannot be the keyword.

use squawk_lexer::{TokenKind, tokenize};

/// Each keyword and its disguise, which has as many bytes and ends in a control character.
const DISGUISES: [(&str, &str); 2] = [("exclude", "exclu\u{80}"), ("values", "valu\u{80}")];

/// The name that `identifier` stands for.
pub fn undisguised(identifier: String) -> String {
    let found = DISGUISES.iter().find(|(_, disguise)| *disguise == identifier);
    found.map_or(identifier, |(keyword, _)| (*keyword).to_owned())
}

/// Returns `None` if there is nothing to disguise.
pub fn disguise_names(text: &str) -> Option<String> {
    let mut offset = 0;
    let mut words = Vec::new();
    for token in tokenize(text) {
        let range = offset..offset + token.len as usize;
        offset = range.end;
        use TokenKind::{BlockComment, LineComment, Whitespace};
        if !matches!(token.kind, Whitespace | LineComment | BlockComment { .. }) {
            words.push(range);
        }
    }
    let is_among = |place: Option<usize>, wanted: &[&str]| {
        let word = place.and_then(|place| words.get(place)).map(|range| &text[range.clone()]);
        word.is_some_and(|word| wanted.iter().any(|each| each.eq_ignore_ascii_case(word)))
    };
    let mut disguised = text.to_owned();
    for (place, range) in words.iter().enumerate() {
        let Some((keyword, disguise)) = DISGUISES.iter().find(|it| is_among(Some(place), &[it.0]))
        else {
            continue;
        };
        let is_keyword = match *keyword {
            "values" => {
                is_among(Some(place + 1), &["("]) || is_among(place.checked_sub(1), &["default"])
            }
            _ => is_among(Some(place + 1), &["(", "using", "current", "group", "ties", "no"]),
        };
        if !is_keyword {
            disguised.replace_range(range.clone(), disguise);
        }
    }
    (disguised != text).then_some(disguised)
}
