//! The text form of an array, such as `{1,2}` or `[0:1][1:1]={{a},{"b c"}}`.

use wakeline_types::{Error, Result, SqlState};

use super::{Array, Dimension, Shape, check_dimension_count};
use crate::value::{append, quote_element};
use crate::{Style, Type, Value, check_value_size};

/// Appends the text form of an array of `shape`. An element is `None` if it is null, and `write`
/// appends the text of every other element.
pub(crate) fn write<Element, Failure>(
    shape: &Shape,
    elements: impl Iterator<Item = Result<Option<Element>, Failure>>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(Element, &mut Vec<u8>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    if !shape.is_counted_from_one() {
        append(out, format_args!("{shape}="));
    }
    let depth = shape.dimensions().len().max(1);
    out.extend(std::iter::repeat_n(b'{', depth));
    for (offset, element) in elements.enumerate() {
        if offset > 0 {
            let levels = if depth > 1 { shape.levels_beginning_at(offset) } else { 0 };
            out.extend(std::iter::repeat_n(b'}', levels));
            out.push(b',');
            out.extend(std::iter::repeat_n(b'{', levels));
        }
        let start = out.len();
        match element? {
            Some(element) => {
                write(element, out)?;
                quote_element(start, out);
            }
            None => out.extend_from_slice(b"NULL"),
        }
    }
    out.extend(std::iter::repeat_n(b'}', depth));
    Ok(())
}

pub(crate) fn parse(element_type: Type, text: &str, style: &Style) -> Result<Array> {
    let mut parser =
        Parser { text, rest: text, element_type, style, elements: Vec::new(), memory_bytes: 0 };
    let declared = parser.bounds()?;
    if !parser.eat('{') {
        return Err(parser.malformed("An array begins with \"{\" or with its bounds."));
    }
    let lengths = parser.level(1)?;
    if !parser.rest.trim_start_matches(is_space).is_empty() {
        return Err(parser.malformed("There is more text after the closing brace."));
    }
    let dimensions = if declared.is_empty() {
        lengths.into_iter().map(|length| Dimension::new(1, length)).collect::<Result<_>>()?
    } else if declared.iter().map(|dimension| dimension.length()).eq(lengths) {
        declared
    } else {
        return Err(parser.malformed("The bounds do not match the elements."));
    };
    Array::from_parts(Shape::new(&dimensions)?, parser.elements)
}

/// Unlike Rust's ASCII white space, SQL's includes the vertical tab.
fn is_space(character: char) -> bool {
    character.is_ascii_whitespace() || character == '\x0b'
}

struct Parser<'a> {
    text: &'a str,
    /// The part of `text` that has not been read yet.
    rest: &'a str,
    element_type: Type,
    style: &'a Style,
    elements: Vec<Value>,
    /// The memory that `elements` use so far.
    memory_bytes: usize,
}

impl Parser<'_> {
    fn malformed(&self, detail: &str) -> Error {
        let message = format!("malformed array literal: \"{}\"", self.text);
        Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message).detail(detail)
    }

    /// Skips white space, and consumes `wanted` if it comes next. Returns whether it did.
    fn eat(&mut self, wanted: char) -> bool {
        self.rest = self.rest.trim_start_matches(is_space);
        let Some(rest) = self.rest.strip_prefix(wanted) else { return false };
        self.rest = rest;
        true
    }

    fn next_character(&mut self) -> Result<char> {
        let mut characters = self.rest.chars();
        let next = characters.next().ok_or_else(|| self.malformed("The text ends too soon."))?;
        self.rest = characters.as_str();
        Ok(next)
    }

    /// Reads the bounds and their equals sign, if the text begins with any.
    fn bounds(&mut self) -> Result<Vec<Dimension>> {
        let mut dimensions = Vec::new();
        while self.eat('[') {
            check_dimension_count(dimensions.len() + 1)?;
            let unclosed = || self.malformed("A \"]\" is missing after the bounds.");
            let (inside, rest) = self.rest.split_once(']').ok_or_else(unclosed)?;
            let (lower, upper) = inside.split_once(':').unwrap_or(("1", inside));
            dimensions.push(Dimension::between(self.bound(lower)?, self.bound(upper)?)?);
            self.rest = rest;
        }
        if !dimensions.is_empty() && !self.eat('=') {
            return Err(self.malformed("An \"=\" is missing after the bounds."));
        }
        Ok(dimensions)
    }

    fn bound(&self, digits: &str) -> Result<i64> {
        use std::num::IntErrorKind::{NegOverflow, PosOverflow};
        match digits.parse::<i32>() {
            Ok(bound) => Ok(bound.into()),
            Err(error) if matches!(error.kind(), PosOverflow | NegOverflow) => {
                let message = "array bound is out of integer range";
                Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
            }
            Err(_) => Err(self.malformed("A bound must be an integer, without spaces.")),
        }
    }

    /// Reads from just after an opening brace through the matching closing brace. Returns the
    /// length of this dimension, followed by the lengths of the dimensions inside it.
    fn level(&mut self, depth: usize) -> Result<Vec<usize>> {
        check_dimension_count(depth)?;
        if self.eat('}') {
            return Ok(vec![0]);
        }
        let mut lengths = self.member(depth)?;
        let mut count = 1;
        while self.eat(',') {
            if self.member(depth)? != lengths {
                return Err(self.malformed("All sub-arrays must have the same dimensions."));
            }
            count += 1;
        }
        if !self.eat('}') {
            return Err(self.malformed("A \",\" or a \"}\" must follow each element."));
        }
        lengths.insert(0, count);
        Ok(lengths)
    }

    /// Reads a sub-array or an element. Returns the lengths of the sub-array's dimensions, or an
    /// empty list for an element.
    fn member(&mut self, depth: usize) -> Result<Vec<usize>> {
        if self.eat('{') {
            return self.level(depth + 1);
        }
        let text = if self.eat('"') { Some(self.quoted()?) } else { self.bare()? };
        let element = match text {
            Some(text) => Value::parse(self.element_type, &text, self.style)?,
            None => Value::Null,
        };
        self.memory_bytes += element.memory_bytes();
        check_value_size(self.memory_bytes)?;
        self.elements.push(element);
        Ok(Vec::new())
    }

    /// Reads from just after an opening quote up to the closing one.
    fn quoted(&mut self) -> Result<String> {
        let mut text = String::new();
        loop {
            match self.next_character()? {
                '"' => return Ok(text),
                '\\' => text.push(self.next_character()?),
                character => text.push(character),
            }
        }
    }

    /// Reads an unquoted element. Returns `None` for `NULL`.
    fn bare(&mut self) -> Result<Option<String>> {
        let mut text = String::new();
        // White space at the end belongs to the element only if it is escaped.
        let mut kept_bytes = 0;
        let mut has_escape = false;
        while !self.rest.starts_with([',', '}']) {
            let character = self.next_character()?;
            match character {
                '"' | '{' => {
                    return Err(self.malformed("An element with a \" or a { must be in quotes."));
                }
                '\\' => {
                    text.push(self.next_character()?);
                    has_escape = true;
                }
                _ => text.push(character),
            }
            if !is_space(character) {
                kept_bytes = text.len();
            }
        }
        text.truncate(kept_bytes);
        if text.is_empty() {
            return Err(self.malformed("An element is missing. Write an empty one as \"\"."));
        }
        Ok((has_escape || !text.eq_ignore_ascii_case("null")).then_some(text))
    }
}
