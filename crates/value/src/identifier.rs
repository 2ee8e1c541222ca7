//! SQL identifiers: their length limit, and the quoting of identifiers and string literals.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

use crate::{Keyword, Reservation};

/// A longer name is cut to this length.
pub const NAME_BYTES_MAX: usize = 63;

pub fn truncate_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(NAME_BYTES_MAX)]
}

/// Puts `name` in double quotes unless it would read back the same without them.
pub fn quote_identifier(name: &str) -> Cow<'_, str> {
    static RESERVED: LazyLock<HashSet<&str>> = LazyLock::new(|| {
        let restricted = Keyword::all().filter(|each| each.reservation != Reservation::Unreserved);
        restricted.map(|keyword| keyword.word).collect()
    });
    let plain = name.starts_with(|first| matches!(first, 'a'..='z' | '_'))
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && !RESERVED.contains(name);
    if plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")).into() }
}

/// Splits a dotted name into its parts. Unlike in a statement, keywords and special characters need
/// no quotes.
pub fn split_name(mut text: &str) -> Option<Vec<String>> {
    let mut path = Vec::new();
    loop {
        text = text.trim_ascii_start();
        let mut part = String::new();
        if text.starts_with('"') {
            while let Some(inside) = text.strip_prefix('"') {
                let (piece, rest) = inside.split_once('"')?;
                part.push_str(piece);
                // Two quotes in a row stand for one quote in the name.
                if rest.starts_with('"') {
                    part.push('"');
                }
                text = rest;
            }
        } else {
            let end = text.find(|c: char| c == '.' || c.is_ascii_whitespace());
            let (word, rest) = text.split_at(end.unwrap_or(text.len()));
            part = word.to_ascii_lowercase();
            text = rest;
        }
        if part.is_empty() {
            return None;
        }
        path.push(truncate_name(&part).to_owned());
        match text.trim_ascii_start() {
            "" => return Some(path),
            rest => text = rest.strip_prefix('.')?,
        }
    }
}

/// Quotes `text` as a string constant that means the same under either value of
/// `standard_conforming_strings`.
pub fn quote_literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
