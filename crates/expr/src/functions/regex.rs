//! Regular expressions. A pattern is rewritten for `regex_lite`, which never backtracks, and whose
//! classes and cases are ASCII, like those of the C locale.

use std::cell::RefCell;
use std::rc::Rc;

use regex_lite::{Captures, Regex, RegexBuilder};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Value, check_value_size};

use super::{Call, Section, invalid_parameter, ok};

const COMPILED_BYTES_MAX: usize = 256 << 10;
/// How many compiled patterns a session keeps.
const CACHED_MAX: usize = 8;

#[rustfmt::skip]
pub(super) const REGEX: Section = &[
    ("~(text, text) -> bool; ~(bpchar, text) -> bool; regexp_like(text, text, flags text = c) -> bool",
     |v, _| ok(is_match(v, flags(v, 2)?)?)),
    ("!~(text, text) -> bool; !~(bpchar, text) -> bool", |v, _| ok(!is_match(v, "")?)),
    ("~*(text, text) -> bool; ~*(bpchar, text) -> bool", |v, _| ok(is_match(v, "i")?)),
    ("!~*(text, text) -> bool; !~*(bpchar, text) -> bool", |v, _| ok(!is_match(v, "i")?)),
    ("regexp_replace(text, text, text, flags text = c) -> text", replace),
    ("regexp_match(text, text, flags text = c) -> _text", |v, _| {
        let Some(found) = compile(&v[1], flags(v, 2)?)?.captures(v[0].as_text()?) else {
            return Ok(Value::Null);
        };
        Value::array(groups(&found).map(ok))
    }),
    ("substring(text, text) -> text", |v, _| {
        let found = compile(&v[1], "")?.captures(v[0].as_text()?);
        ok(found.and_then(|found| groups(&found).next()?))
    }),
    ("regexp_split_to_array(text, text, flags text = c) -> _text", split),
    ("similar_to_escape(text) -> text; similar_to_escape(text, text) -> text",
     |v, _| from_similar(v[0].as_text()?, v.get(1).map_or(Ok("\\"), Value::as_text)?)),
];

fn flags(v: &[Value], place: usize) -> Result<&str> {
    v.get(place).map_or(Ok(""), Value::as_text)
}

fn is_match(v: &[Value], flags: &str) -> Result<bool> {
    Ok(compile(&v[1], flags)?.is_match(v[0].as_text()?))
}

/// What the groups matched, or if there are none, the whole pattern.
fn groups<'a>(found: &Captures<'a>) -> impl Iterator<Item = Option<&'a str>> {
    found.iter().skip(usize::from(found.len() > 1)).map(|group| Some(group?.as_str()))
}

fn invalid(reason: impl std::fmt::Display) -> Error {
    Error::new(
        SqlState::INVALID_REGULAR_EXPRESSION,
        format!("invalid regular expression: {reason}"),
    )
}

fn compile(pattern: &Value, flags: &str) -> Result<Rc<Regex>> {
    thread_local! {
        static CACHE: RefCell<Vec<(Value, String, Rc<Regex>)>> = const { RefCell::new(Vec::new()) };
    }
    CACHE.with_borrow_mut(|cache| {
        if let Some((.., regex)) = cache.iter().find(|each| each.0 == *pattern && each.1 == flags) {
            return Ok(regex.clone());
        }
        let mut builder = RegexBuilder::new(&translate(pattern.as_text()?)?);
        builder.size_limit(COMPILED_BYTES_MAX).dot_matches_new_line(true);
        for flag in flags.chars() {
            match flag {
                'c' | 'i' => builder.case_insensitive(flag == 'i'),
                'm' | 'n' | 'p' | 's' | 'w' => builder
                    .multi_line(matches!(flag, 'm' | 'n' | 'w'))
                    .dot_matches_new_line(matches!(flag, 's' | 'w')),
                't' | 'x' => builder.ignore_whitespace(flag == 'x'),
                'b' | 'e' | 'q' => return Err(Error::unsupported(format_args!("the flag {flag}"))),
                _ => {
                    return Err(invalid_parameter(format!(
                        "invalid regular expression option: \"{flag}\""
                    )));
                }
            };
        }
        let regex = Rc::new(builder.build().map_err(invalid)?);
        cache.insert(0, (pattern.clone(), flags.to_owned(), regex.clone()));
        cache.truncate(CACHED_MAX);
        Ok(regex)
    })
}

/// Respells what the two dialects write differently.
fn translate(pattern: &str) -> Result<String> {
    if pattern.len() > COMPILED_BYTES_MAX {
        return Err(invalid("it is too long"));
    }
    let (mut out, mut rest, mut in_brackets) = (String::new(), pattern, false);
    loop {
        let mut characters = rest.chars();
        let Some(character) = characters.next() else { return Ok(out) };
        let after = characters.as_str();
        match (character, in_brackets) {
            ('\\', _) => match characters.next().ok_or_else(|| invalid("it ends with \\"))? {
                '1'..='9' => {
                    return Err(Error::unsupported("a back reference in a regular expression"));
                }
                'm' => out += r"\b{start}",
                'M' => out += r"\b{end}",
                'y' => out += r"\b",
                'Y' => out += r"\B",
                'Z' => out += r"\z",
                'b' => out += r"\x08",
                'B' => out += r"\\",
                letter if letter.is_ascii_alphanumeric() => out.extend(['\\', letter]),
                other => out += &format!("\\x{{{:x}}}", u32::from(other)),
            },
            ('(', false)
                if ["?=", "?!", "?<=", "?<!"].iter().any(|form| after.starts_with(form)) =>
            {
                return Err(Error::unsupported("lookahead or lookbehind in a regular expression"));
            }
            ('{', false) if !after.starts_with(|c: char| c.is_ascii_digit()) => out += r"\{",
            ('[', false) => {
                // A closing bracket that comes first is a member.
                let start = ["^]", "]"].into_iter().find(|start| after.starts_with(start));
                let start = start.unwrap_or_default();
                out.extend(["[", start]);
                (characters, in_brackets) = (after[start.len()..].chars(), true);
            }
            ('[', true) if after.starts_with(':') => {
                let (class, after) = after.split_once(']').ok_or_else(|| invalid("unclosed ["))?;
                out.extend(["[", class, "]"]);
                characters = after.chars();
            }
            ('[' | '&' | '~', true) => out.extend(['\\', character]),
            _ => {
                in_brackets &= character != ']';
                out.push(character);
            }
        }
        rest = characters.as_str();
    }
}

fn replace(v: &[Value], call: &Call) -> Result<Value> {
    let (text, template, flags) = (v[0].as_text()?, v[2].as_text()?, v[3].as_text()?);
    let regex = compile(&v[1], &flags.replace('g', ""))?;
    let (mut out, mut copied) = (String::new(), 0);
    for found in regex.captures_iter(text).take(if flags.contains('g') { usize::MAX } else { 1 }) {
        call.backend.check()?;
        let Some(whole) = found.get(0) else { continue };
        out += &text[std::mem::replace(&mut copied, whole.end())..whole.start()];
        let mut characters = template.chars().peekable();
        while let Some(character) = characters.next() {
            match characters
                .next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\'))
            {
                None | Some('\\') => out.push(character),
                Some(group) => {
                    let group = found.get(group.to_digit(10).unwrap_or(0) as usize);
                    out += group.map_or("", |group| group.as_str());
                }
            }
            check_value_size(out.len())?;
        }
    }
    check_value_size(out.len() + text.len() - copied)?;
    ok(out + &text[copied..])
}

/// An empty match does not split at either end, or just after another match.
fn split(v: &[Value], call: &Call) -> Result<Value> {
    let (text, regex) = (v[0].as_text()?, compile(&v[1], flags(v, 2)?)?);
    let is_inside = |at| (1..text.len()).contains(&at);
    let cuts = regex.find_iter(text).filter(|cut| !cut.is_empty() || is_inside(cut.start()));
    let mut start = 0;
    Value::array(cuts.map(|cut| cut.range()).chain(std::iter::once(text.len()..0)).map(|cut| {
        call.backend.check()?;
        ok(&text[std::mem::replace(&mut start, cut.end)..cut.start])
    }))
}

/// The regular expression for a pattern of `SIMILAR TO`.
fn from_similar(pattern: &str, escape: &str) -> Result<Value> {
    if escape.chars().nth(1).is_some() {
        return Err(Error::new(SqlState::INVALID_ESCAPE_SEQUENCE, "invalid escape string"));
    }
    check_value_size(pattern.len() * 3)?;
    let (mut out, mut characters, mut in_brackets) = (String::new(), pattern.chars(), false);
    while let Some(character) = characters.next() {
        match (character, in_brackets) {
            _ if escape.starts_with(character) => {
                out.extend(characters.next().iter().flat_map(|next| ['\\', *next]))
            }
            ('%', false) => out += ".*",
            ('_', false) => out += ".",
            ('(', false) => out += "(?:",
            ('\\', _) | ('.' | '^' | '$', false) => out.extend(['\\', character]),
            _ => {
                in_brackets = character == '[' || in_brackets && character != ']';
                out.push(character);
            }
        }
    }
    ok(format!("^(?:{out})$"))
}
