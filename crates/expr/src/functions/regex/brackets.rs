//! Bracket expressions, such as `[a-z[:digit:]_]`.

use wakeline_types::{Error, Result};
use wakeline_value::Casing;

use super::escapes::{self, Escape, invalid_escape, take_character};
use super::invalid;

enum Member {
    /// A single character, which can also be the start or the end of a range.
    Character(u32),
    Class(Vec<(u32, u32)>),
}

/// Reads the members that follow `[` or `[^`, and the closing bracket.
pub(super) fn members(
    rest: &mut &str,
    group_count: usize,
    casing: Casing,
) -> Result<Vec<(u32, u32)>> {
    let bad_range = || invalid("invalid character range");
    // A hyphen is a literal only if it comes first or last, and a closing bracket only if it comes
    // first.
    let joins_range = |rest: &str| rest.starts_with('-') && !rest.starts_with("-]");
    let mut ranges = Vec::new();
    loop {
        match member(rest, group_count, casing)? {
            Member::Character(low) if joins_range(rest) => {
                *rest = &rest[1..];
                match member(rest, group_count, casing)? {
                    Member::Character(high) if low <= high => ranges.push((low, high)),
                    _ => return Err(bad_range()),
                }
            }
            Member::Character(code) => ranges.push((code, code)),
            Member::Class(members) => ranges.extend(members),
        }
        if joins_range(rest) {
            return Err(bad_range());
        }
        if let Some(after) = rest.strip_prefix(']') {
            *rest = after;
            return Ok(ranges);
        }
    }
}

fn member(rest: &mut &str, group_count: usize, casing: Casing) -> Result<Member> {
    let unclosed = || invalid("brackets [] not balanced");
    match take_character(rest).ok_or_else(unclosed)? {
        '\\' => match escapes::read(rest, group_count, casing)? {
            Escape::Character(code) => Ok(Member::Character(code)),
            Escape::Class(members) => Ok(Member::Class(members)),
            Escape::Anchor(_) | Escape::BackReference(_) => Err(invalid_escape()),
        },
        '[' if rest.starts_with([':', '.', '=']) => {
            let (mark, inside) = rest.split_at(1);
            let (name, after) = inside.split_once(&format!("{mark}]")).ok_or_else(unclosed)?;
            *rest = after;
            named_member(mark, name, casing)
        }
        character => Ok(Member::Character(character.into())),
    }
}

/// Parses `[:class:]`, `[.c.]` or `[=c=]`. In the C locale, the last two mean just the character.
fn named_member(mark: &str, name: &str, casing: Casing) -> Result<Member> {
    if mark == ":" {
        return escapes::class(name, casing)
            .map(Member::Class)
            .ok_or_else(|| invalid("invalid character class"));
    }
    match name.parse::<char>().map(u32::from) {
        Ok(code) if mark == "." => Ok(Member::Character(code)),
        Ok(code) => Ok(Member::Class(vec![(code, code)])),
        Err(_) if name.is_empty() => Err(invalid("invalid collating element")),
        Err(_) => Err(Error::unsupported("a named collating element in a regular expression")),
    }
}
