//! What a backslash means in a regular expression, and the named classes of characters.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use wakeline_types::{Error, Result};
use wakeline_value::Casing;

use super::invalid;
use super::tree::{Anchor, CharSet};

/// The largest character code that an escape may give, whether or not it is a valid character.
const CODE_MAX: u32 = 0x7fff_fffe;

pub(super) enum Escape {
    Character(u32),
    Class(Vec<(u32, u32)>),
    Anchor(Anchor),
    BackReference(usize),
}

pub(super) fn invalid_escape() -> Error {
    invalid("invalid escape \\ sequence")
}

/// Reads what follows a backslash, after `group_count` groups have been opened.
pub(super) fn read(rest: &mut &str, group_count: usize, casing: Casing) -> Result<Escape> {
    let whole = *rest;
    let letter = take_character(rest).ok_or_else(invalid_escape)?;
    let class_of = |name| class(name, casing).unwrap_or_default();
    let all_but = |name| CharSet::new(class_of(name)).complement().ranges().to_vec();
    Ok(match letter {
        'a' => Escape::Character(0x07),
        'b' => Escape::Character(0x08),
        'B' => Escape::Character('\\'.into()),
        'e' => Escape::Character(0x1b),
        'f' => Escape::Character(0x0c),
        'n' => Escape::Character(0x0a),
        'r' => Escape::Character(0x0d),
        't' => Escape::Character(0x09),
        'v' => Escape::Character(0x0b),
        'c' => {
            Escape::Character(u32::from(take_character(rest).ok_or_else(invalid_escape)?) & 0x1f)
        }
        'u' => Escape::Character(take_number(rest, 16, 4..=4)?),
        'U' => Escape::Character(take_number(rest, 16, 8..=8)?),
        'x' => Escape::Character(take_number(rest, 16, 1..=255)?),
        'd' => Escape::Class(class_of("digit")),
        's' => Escape::Class(class_of("space")),
        'w' => Escape::Class(class_of("word")),
        'D' => Escape::Class(all_but("digit")),
        'S' => Escape::Class(all_but("space")),
        'W' => Escape::Class(all_but("word")),
        'A' => Escape::Anchor(Anchor::TextStart),
        'Z' => Escape::Anchor(Anchor::TextEnd),
        'm' => Escape::Anchor(Anchor::WordStart),
        'M' => Escape::Anchor(Anchor::WordEnd),
        'y' => Escape::Anchor(Anchor::WordBoundary),
        'Y' => Escape::Anchor(Anchor::NotWordBoundary),
        '0'..='9' => {
            *rest = whole;
            numbered(rest, group_count)?
        }
        _ if letter.is_ascii_alphabetic() => return Err(invalid_escape()),
        _ => Escape::Character(letter.into()),
    })
}

/// Parses a backslash followed by digits. A single digit other than 0 is a back reference, and so
/// is a longer number if that group exists. Any other digits are a byte in octal.
fn numbered(rest: &mut &str, group_count: usize) -> Result<Escape> {
    let length = rest.bytes().take_while(u8::is_ascii_digit).count();
    let group = rest[..length].parse().ok().filter(|group| length == 1 || *group <= group_count);
    if let Some(group) = group.filter(|_| !rest.starts_with('0')) {
        *rest = &rest[length..];
        return Ok(Escape::BackReference(group));
    }
    let most_digits = if rest.starts_with(['0', '1', '2', '3']) { 3 } else { 2 };
    take_number(rest, 8, 1..=most_digits).map(Escape::Character)
}

pub(super) fn take_character(rest: &mut &str) -> Option<char> {
    let character = rest.chars().next()?;
    *rest = &rest[character.len_utf8()..];
    Some(character)
}

fn take_number(rest: &mut &str, radix: u32, lengths: RangeInclusive<usize>) -> Result<u32> {
    let length = rest.chars().take(*lengths.end()).take_while(|c| c.is_digit(radix)).count();
    let (digits, after) = rest.split_at(length);
    *rest = after;
    let code = u32::from_str_radix(digits, radix).ok();
    code.filter(|code| lengths.contains(&length) && *code <= CODE_MAX).ok_or_else(invalid_escape)
}

/// The members of a class such as `[:alpha:]`.
pub(super) fn class(name: &str, casing: Casing) -> Option<Vec<(u32, u32)>> {
    let ranges: &[(char, char)] = match name {
        "alnum" => &[('0', '9'), ('A', 'Z'), ('a', 'z')],
        "alpha" => &[('A', 'Z'), ('a', 'z')],
        "ascii" => &[('\0', '\x7f')],
        "blank" => &[('\t', '\t'), (' ', ' ')],
        "cntrl" => &[('\0', '\x1f'), ('\x7f', '\u{9f}')],
        "digit" => &[('0', '9')],
        "graph" => &[('!', '~')],
        "lower" => &[('a', 'z')],
        "print" => &[(' ', '~')],
        "punct" => &[('!', '/'), (':', '@'), ('[', '`'), ('{', '~')],
        "space" => &[('\t', '\r'), (' ', ' ')],
        "upper" => &[('A', 'Z')],
        "word" => &[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')],
        "xdigit" => &[('0', '9'), ('A', 'F'), ('a', 'f')],
        _ => return None,
    };
    let ascii = ranges.iter().map(|(low, high)| (u32::from(*low), u32::from(*high)));
    let others = if casing == Casing::Unicode { beyond_ascii(name) } else { &[] };
    Some(ascii.chain(others.iter().copied()).collect())
}

/// The members that a class has besides those of the C locale, in `C.UTF-8`.
fn beyond_ascii(name: &str) -> &'static [(u32, u32)] {
    macro_rules! members {
        ($test:expr) => {{
            static SET: LazyLock<CharSet> = LazyLock::new(|| {
                let members = ('\u{80}'..=char::MAX).filter(|it| $test(*it)).map(u32::from);
                CharSet::new(members.map(|code| (code, code)).collect())
            });
            SET.ranges()
        }};
    }
    match name {
        "alnum" | "alpha" | "word" => members!(char::is_alphabetic),
        "lower" => members!(char::is_lowercase),
        "upper" => members!(char::is_uppercase),
        "space" => members!(char::is_whitespace),
        "print" => members!(|it: char| !it.is_control()),
        "graph" => members!(|it: char| !it.is_control() && !it.is_whitespace()),
        _ => &[],
    }
}
