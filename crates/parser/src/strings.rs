//! Decoding string literals that have escapes.

use squawk_syntax::SyntaxKind::{ESC_STRING, STRING};
use squawk_syntax::SyntaxNode;
use squawk_syntax::ast::{AstNode, Literal};
use wakeline_types::{Error, Result, SqlState};

use super::misplaced;
use super::parts::location;
use crate::ast::Locate;

const FIRST_SURROGATES: std::ops::Range<u32> = 0xd800..0xdc00;
const SECOND_SURROGATES: std::ops::Range<u32> = 0xdc00..0xe000;

/// The text of a literal in any kind of quotes, which may be continued on other lines.
pub fn decode(node: &SyntaxNode) -> Result<String> {
    if node.first_token().is_some_and(|token| token.kind() == ESC_STRING) {
        return decode_backslashes(node).at(location(node));
    }
    let text = Literal::cast(node.clone()).and_then(|literal| literal.string_value());
    match text.ok_or_else(|| misplaced(node))? {
        text if text.contains('\0') => Err(location(node).mark(invalid_code_point())),
        text => Ok(text),
    }
}

/// Decodes `E'...'`. The parser's own decoder drops surrogates and bytes that are not UTF-8.
fn decode_backslashes(node: &SyntaxNode) -> Result<String> {
    let mut bytes = Vec::new();
    let tokens = node.children_with_tokens().filter_map(|element| element.into_token());
    for piece in tokens.filter(|token| matches!(token.kind(), ESC_STRING | STRING)) {
        let inside = piece.text().split_once('\'').and_then(|(_, rest)| rest.strip_suffix('\''));
        let mut rest = inside.ok_or_else(|| misplaced(node))?.as_bytes();
        loop {
            match rest {
                [] => break,
                [b'\\', b'u' | b'U', ..] => {
                    let character = take_character(&mut rest)?;
                    bytes.extend(character.encode_utf8(&mut [0; 4]).bytes());
                }
                _ => bytes.push(take_byte(&mut rest)),
            }
        }
    }
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
        let message = "invalid byte sequence for encoding \"UTF8\"";
        Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
    })
}

/// Takes a plain byte, a doubled quote, or an escape that stands for one byte.
fn take_byte(rest: &mut &[u8]) -> u8 {
    let (byte, length) = match **rest {
        [b'\\', b'0'..=b'7', ..] => {
            let (code, digits) = number(&rest[1..], 8, 3);
            (code as u8, 1 + digits)
        }
        [b'\\', b'x', digit, ..] if digit.is_ascii_hexdigit() => {
            let (code, digits) = number(&rest[2..], 16, 2);
            (code as u8, 2 + digits)
        }
        [b'\\', b'b', ..] => (0x08, 2),
        [b'\\', b'f', ..] => (0x0c, 2),
        [b'\\', b'n', ..] => (b'\n', 2),
        [b'\\', b'r', ..] => (b'\r', 2),
        [b'\\', b't', ..] => (b'\t', 2),
        [b'\\', b'v', ..] => (0x0b, 2),
        [b'\\' | b'\'', escaped, ..] => (escaped, 2),
        _ => (rest[0], 1),
    };
    *rest = &rest[length..];
    byte
}

/// Takes one Unicode escape, or the two that make a surrogate pair.
fn take_character(rest: &mut &[u8]) -> Result<char> {
    let half_a_pair = || Error::new(SqlState::SYNTAX_ERROR, "invalid Unicode surrogate pair");
    let code = match take_code_point(rest)? {
        Some(first) if FIRST_SURROGATES.contains(&first) => {
            let second = take_code_point(rest)?.filter(|code| SECOND_SURROGATES.contains(code));
            let second = second.ok_or_else(half_a_pair)?;
            0x10000 + ((first - FIRST_SURROGATES.start) << 10) + (second - SECOND_SURROGATES.start)
        }
        code => code.filter(|code| !SECOND_SURROGATES.contains(code)).ok_or_else(half_a_pair)?,
    };
    char::from_u32(code).filter(|character| *character != '\0').ok_or_else(invalid_code_point)
}

/// Takes `\uXXXX` or `\UXXXXXXXX`, if one is next.
fn take_code_point(rest: &mut &[u8]) -> Result<Option<u32>> {
    let wanted = match rest {
        [b'\\', b'u', ..] => 4,
        [b'\\', b'U', ..] => 8,
        _ => return Ok(None),
    };
    let (code, digits) = number(&rest[2..], 16, wanted);
    if digits < wanted {
        return Err(Error::new(SqlState::INVALID_ESCAPE_SEQUENCE, "invalid Unicode escape")
            .hint(r"Write \u and four hexadecimal digits, or \U and eight."));
    }
    *rest = &rest[2 + digits..];
    Ok(Some(code))
}

/// The number that at most `digits_max` leading digits spell, and how many of them there are.
fn number(bytes: &[u8], radix: u32, digits_max: usize) -> (u32, usize) {
    let digits = bytes.iter().take(digits_max).map_while(|byte| char::from(*byte).to_digit(radix));
    digits.fold((0, 0), |(code, count), digit| (code * radix + digit, count + 1))
}

fn invalid_code_point() -> Error {
    Error::new(SqlState::SYNTAX_ERROR, "invalid Unicode escape value")
}
