//! Regular expressions, with PostgreSQL's rules for which match is taken and what its groups
//! capture. Classes and cases are ASCII, like those of the C locale.
//!
//! [`syntax`] parses a pattern into a [`tree`], from which an [`automaton`] is built. A [`search`]
//! runs the automaton to find a match, and then runs parts of it again to find what the [`groups`]
//! captured.

mod automaton;
mod brackets;
mod escapes;
mod groups;
mod search;
mod similar;
mod syntax;
mod tree;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Value, check_value_size};

use self::automaton::Automaton;
use self::search::Search;
use self::syntax::Options;
use super::{Call, Section, invalid_parameter, ok};

const PATTERN_BYTES_MAX: usize = 256 << 10;
/// How many compiled patterns a session keeps.
const CACHED_MAX: usize = 8;

#[rustfmt::skip]
pub(super) const REGEX: Section = &[
    ("~(text, text) -> bool; ~(bpchar, text) -> bool; regexp_like(text, text, flags text = c) -> bool",
     |v, call| ok(is_match(v, flags(v, 2)?, call)?)),
    ("!~(text, text) -> bool; !~(bpchar, text) -> bool", |v, call| ok(!is_match(v, "", call)?)),
    ("~*(text, text) -> bool; ~*(bpchar, text) -> bool", |v, call| ok(is_match(v, "i", call)?)),
    ("!~*(text, text) -> bool; !~*(bpchar, text) -> bool", |v, call| ok(!is_match(v, "i", call)?)),
    ("regexp_replace(text, text, text, flags text = c) -> text", replace),
    ("regexp_match(text, text, flags text = c) -> _text", |v, call| match captured(v, call)? {
        Some(groups) => Value::array(groups.into_iter().map(ok)),
        None => Ok(Value::Null),
    }),
    ("substring(text, text) -> text", |v, call| ok(captured(v, call)?.and_then(|groups| groups[0]))),
    ("regexp_split_to_array(text, text, flags text = c) -> _text", split),
    ("similar_to_escape(text) -> text; similar_to_escape(text, text) -> text",
     |v, _| ok(similar::to_regex(v[0].as_text()?, v.get(1).map_or(Ok("\\"), Value::as_text)?)?)),
];

fn flags(v: &[Value], place: usize) -> Result<&str> {
    v.get(place).map_or(Ok(""), Value::as_text)
}

fn invalid(reason: &str) -> Error {
    let message = format!("invalid regular expression: {reason}");
    Error::new(SqlState::INVALID_REGULAR_EXPRESSION, message)
}

fn too_complex() -> Error {
    invalid("regular expression is too complex")
}

fn compile(pattern: &Value, flags: &str, call: &Call) -> Result<Arc<Automaton>> {
    struct Cached {
        pattern: Value,
        options: Options,
        automaton: Arc<Automaton>,
    }
    thread_local! {
        static CACHE: RefCell<Vec<Cached>> = const { RefCell::new(Vec::new()) };
    }
    let mut options = Options::default();
    options.casing = call.casing();
    for flag in flags.chars() {
        if !options.apply(flag)? {
            return Err(invalid_parameter(format!(
                "invalid regular expression option: \"{flag}\""
            )));
        }
    }
    CACHE.with_borrow_mut(|cache| {
        if let Some(cached) =
            cache.iter().find(|it| it.pattern == *pattern && it.options == options)
        {
            return Ok(cached.automaton.clone());
        }
        if pattern.as_text()?.len() > PATTERN_BYTES_MAX {
            return Err(too_complex());
        }
        let automaton = Arc::new(Automaton::new(syntax::parse(pattern.as_text()?, options)?)?);
        cache.insert(0, Cached { pattern: pattern.clone(), options, automaton: automaton.clone() });
        cache.truncate(CACHED_MAX);
        Ok(automaton)
    })
}

fn is_match(v: &[Value], flags: &str, call: &Call) -> Result<bool> {
    let automaton = compile(&v[1], flags, call)?;
    Search::new(&automaton, v[0].as_text()?, call)?.is_match()
}

/// What the groups of the first match captured, or if there are no groups, the whole match.
fn captured<'a>(v: &'a [Value], call: &Call) -> Result<Option<Vec<Option<&'a str>>>> {
    let text = v[0].as_text()?;
    let automaton = compile(&v[1], flags(v, 2)?, call)?;
    let mut search = Search::new(&automaton, text, call)?;
    let Some(whole) = search.find(0)? else { return Ok(None) };
    let groups = search.groups(whole)?.into_iter().skip(usize::from(automaton.group_count > 0));
    Ok(Some(groups.map(|group| Some(&text[group?])).collect()))
}

/// Finds the match after `previous`, or the first match. After an empty match, the search skips one
/// character.
fn next_match(
    search: &mut Search,
    text: &str,
    previous: Option<&Range<usize>>,
) -> Result<Option<Range<usize>>> {
    match previous {
        None => search.find(0),
        Some(previous) if !previous.is_empty() => search.find(previous.end),
        Some(previous) => match text[previous.end..].chars().next() {
            Some(character) => search.find(previous.end + character.len_utf8()),
            None => Ok(None),
        },
    }
}

fn replace(v: &[Value], call: &Call) -> Result<Value> {
    let text = v[0].as_text()?;
    let template = v[2].as_text()?;
    let flags = v[3].as_text()?;
    let automaton = compile(&v[1], &flags.replace('g', ""), call)?;
    let mut search = Search::new(&automaton, text, call)?;
    let mut out = String::new();
    let mut copied = 0;
    let mut previous = None;
    while let Some(whole) = next_match(&mut search, text, previous.as_ref())? {
        call.backend.check()?;
        out += &text[copied..whole.start];
        copied = whole.end;
        let groups =
            if template.contains('\\') { search.groups(whole.clone())? } else { Vec::new() };
        let mut characters = template.chars().peekable();
        while let Some(character) = characters.next() {
            let is_escape =
                |next: &char| character == '\\' && matches!(next, '1'..='9' | '&' | '\\');
            match characters.next_if(is_escape) {
                None | Some('\\') => out.push(character),
                Some(group) => {
                    let group = groups.get(group.to_digit(10).unwrap_or(0) as usize);
                    out += group.cloned().flatten().map_or("", |group| &text[group]);
                }
            }
            check_value_size(out.len())?;
        }
        if !flags.contains('g') {
            break;
        }
        previous = Some(whole);
    }
    check_value_size(out.len() + text.len() - copied)?;
    ok(out + &text[copied..])
}

/// Implements `regexp_split_to_array`. An empty match does not split the text at either end, or
/// just after another match.
fn split(v: &[Value], call: &Call) -> Result<Value> {
    let text = v[0].as_text()?;
    let automaton = compile(&v[1], flags(v, 2)?, call)?;
    let mut search = Search::new(&automaton, text, call)?;
    let mut previous = None;
    // The start of the next piece, or `None` once the last piece has been returned.
    let mut next_start = Some(0);
    let mut next_piece = || -> Result<Option<Value>> {
        let Some(start) = next_start.take() else { return Ok(None) };
        while let Some(cut) = next_match(&mut search, text, previous.as_ref())? {
            previous = Some(cut.clone());
            if cut.start < text.len() && cut.end > start {
                next_start = Some(cut.end);
                return Ok(Some(text[start..cut.start].into()));
            }
        }
        Ok(Some(text[start..].into()))
    };
    Value::array(std::iter::from_fn(|| next_piece().transpose()))
}
