//! The patterns of `SIMILAR TO`, which are rewritten as regular expressions.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::check_value_size;

/// The replacements for the two escaped double quotes that enclose the part which `substring`
/// returns. The text before that part matches as little as possible, and the part itself as much as
/// possible.
const MARKS: [&str; 2] = ["){1,1}?(", "){1,1}(?:"];

pub(super) fn to_regex(pattern: &str, escape: &str) -> Result<String> {
    if escape.chars().nth(1).is_some() {
        return Err(Error::new(SqlState::INVALID_ESCAPE_SEQUENCE, "invalid escape string"));
    }
    check_value_size(pattern.len() * 3)?;
    let mut out = String::from("^(?:");
    let mut marks = MARKS.iter();
    // The number of open square brackets (which nest in `[[:alpha:]]`), and the offset in `out` of
    // the outermost.
    let mut depth = 0;
    let mut opening = 0;
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        if escape.starts_with(character) {
            match characters.next() {
                Some('"') if depth == 0 => out += marks.next().ok_or_else(too_many_marks)?,
                Some(escaped) => out.extend(['\\', escaped]),
                None => {}
            }
            continue;
        }
        match (character, depth) {
            ('%', 0) => out += ".*",
            ('_', 0) => out += ".",
            ('(', 0) => out += "(?:",
            ('\\', _) | ('.' | '^' | '$', 0) => out.extend(['\\', character]),
            ('[', _) => {
                if depth == 0 {
                    opening = out.len();
                }
                depth += 1;
                out.push(character);
            }
            // A closing bracket that comes first in a bracket expression is a literal.
            (']', 1..) if !matches!(&out[opening..], "[" | "[^") => {
                depth -= 1;
                out.push(character);
            }
            _ => out.push(character),
        }
    }
    Ok(out + ")$")
}

fn too_many_marks() -> Error {
    let message =
        "SQL regular expression may not contain more than two escape-double-quote separators";
    Error::new(SqlState::INVALID_USE_OF_ESCAPE_CHARACTER, message)
}
