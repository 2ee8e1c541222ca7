//! Reading the text form of an array.

use wakeline_types::{Error, Result, SqlState};

use crate::{Style, Type, Value};

pub(crate) fn parse(element: Type, text: &str, style: &Style) -> Result<Value> {
    let malformed = || {
        let message = format!("malformed array literal: \"{text}\"");
        Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
    };
    let trimmed = text.trim_ascii();
    if trimmed.starts_with('[') && trimmed.contains("]=") {
        return Err(Error::unsupported("an array with explicit bounds"));
    }
    let inner = trimmed.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    let inner = inner.ok_or_else(malformed)?.trim_ascii_start();
    if inner.starts_with('{') {
        return Err(Error::unsupported("an array of more than one dimension"));
    }
    let mut rest = Some(inner).filter(|inner| !inner.is_empty());
    Value::array(std::iter::from_fn(|| {
        let Some((item, after)) = split_item(rest?) else { return Some(Err(malformed())) };
        rest = after;
        Some(item.map_or(Ok(Value::Null), |item| Value::parse(element, &item, style)))
    }))
}

/// The first element, which may be null, and what follows its comma. Nothing, if it is malformed.
fn split_item(text: &str) -> Option<(Option<String>, Option<&str>)> {
    let text = text.trim_ascii_start();
    let quoted = text.starts_with('"');
    let mut characters = text[usize::from(quoted)..].chars();
    // `kept` is the length without the bare white space at the end.
    let (mut item, mut kept, mut escaped) = (String::new(), 0, false);
    let after = loop {
        match characters.next() {
            Some('\\') => {
                item.push(characters.next()?);
                (kept, escaped) = (item.len(), true);
            }
            Some('"') if quoted => {
                return match characters.as_str().trim_ascii_start() {
                    "" => Some((Some(item), None)),
                    rest => Some((Some(item), Some(rest.strip_prefix(',')?))),
                };
            }
            Some(',') if !quoted => break Some(characters.as_str()),
            None if !quoted => break None,
            Some('"' | '{' | '}') if !quoted => return None,
            character => {
                item.push(character?);
                kept = if character?.is_ascii_whitespace() { kept } else { item.len() };
            }
        }
    };
    item.truncate(kept);
    let is_null = !escaped && item.eq_ignore_ascii_case("null");
    (kept > 0).then(|| ((!is_null).then_some(item), after))
}
