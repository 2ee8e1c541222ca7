//! `LIKE` and `ILIKE`.

use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Value, check_value_size};

use super::{Call, Section, ok};

#[rustfmt::skip]
pub(super) const LIKE: Section = &[
    ("~~(text, text) -> bool; ~~(bpchar, text) -> bool",
     |v, call| ok(like(v, call, char::eq)?)),
    ("!~~(text, text) -> bool; !~~(bpchar, text) -> bool",
     |v, call| ok(!like(v, call, char::eq)?)),
    ("~~*(text, text) -> bool; ~~*(bpchar, text) -> bool",
     |v, call| ok(like_in_any_case(v, call)?)),
    ("!~~*(text, text) -> bool; !~~*(bpchar, text) -> bool",
     |v, call| ok(!like_in_any_case(v, call)?)),
    ("like_escape(text, text) -> text", |v, _| with_backslashes(v[0].as_text()?, v[1].as_text()?)),
];

fn like(v: &[Value], call: &Call, same: impl Fn(&char, &char) -> bool) -> Result<bool> {
    matches(v[0].as_text()?, v[1].as_text()?, same, call.backend)
}

fn like_in_any_case(v: &[Value], call: &Call) -> Result<bool> {
    let casing = call.casing();
    like(v, call, |a, b| a == b || casing.lower(*a) == casing.lower(*b))
}

/// Matches `text` against a `LIKE` pattern. Only the most recent `%` is retried, because it can
/// absorb anything that an earlier `%` could. The time is therefore at most the product of the two
/// lengths.
fn matches(
    text: &str,
    pattern: &str,
    same: impl Fn(&char, &char) -> bool,
    backend: &Backend,
) -> Result<bool> {
    let mut text = text.chars();
    let mut pattern = pattern.chars();
    let mut retry = None;
    loop {
        let matched = match pattern.next() {
            Some('%') if pattern.as_str().is_empty() => return Ok(true),
            Some('%') => {
                retry = Some((text.clone(), pattern.clone()));
                continue;
            }
            symbol => match (symbol, text.next()) {
                (symbol, None) => return Ok(symbol.is_none()),
                (None, _) => false,
                (Some('_'), _) => true,
                (Some('\\'), Some(found)) => same(&found, &pattern.next().ok_or_else(dangling)?),
                (Some(wanted), Some(found)) => same(&found, &wanted),
            },
        };
        if !matched {
            let Some((from, after_wildcard)) = &mut retry else { return Ok(false) };
            backend.check()?;
            from.next();
            // Only a place that has the pattern's next plain character is worth trying.
            if let Some(wanted) =
                after_wildcard.clone().next().filter(|it| !matches!(it, '%' | '_' | '\\'))
            {
                let rest = from.as_str();
                let Some(start) = rest.find(|found| same(&found, &wanted)) else {
                    return Ok(false);
                };
                *from = rest[start..].chars();
            }
            text = from.clone();
            pattern = after_wildcard.clone();
        }
    }
}

fn dangling() -> Error {
    Error::new(SqlState::INVALID_ESCAPE_SEQUENCE, "LIKE pattern must not end with escape character")
}

/// Rewrites a pattern to use the backslash as its escape character. `escape` is its current escape
/// character, or is empty if it has none.
fn with_backslashes(pattern: &str, escape: &str) -> Result<Value> {
    if escape.chars().nth(1).is_some() {
        return Err(Error::new(SqlState::INVALID_ESCAPE_SEQUENCE, "invalid escape string")
            .hint("Give one character, or none."));
    }
    let mut rewritten = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if escape.starts_with(character) => {
                rewritten.push('\\');
                rewritten.extend(characters.next());
            }
            '\\' => rewritten.push_str("\\\\"),
            _ => rewritten.push(character),
        }
    }
    check_value_size(rewritten.len())?;
    ok(rewritten)
}

#[cfg(test)]
mod tests {
    use wakeline_types::{BackendKind, Pid};

    use super::*;

    /// A direct implementation of the definition of `LIKE`, which takes exponential time.
    fn by_definition(text: &[char], pattern: &[char]) -> bool {
        match (pattern, text) {
            ([], _) => text.is_empty(),
            (['%', rest @ ..], _) => (0..=text.len()).any(|n| by_definition(&text[n..], rest)),
            (_, []) => false,
            ([symbol, rest @ ..], [first, others @ ..]) => {
                (*symbol == '_' || symbol == first) && by_definition(others, rest)
            }
        }
    }

    #[test]
    fn matching_agrees_with_the_definition() {
        let backend = Backend::new(Pid(1), BackendKind::Client);
        let mut rng = fastrand::Rng::with_seed(3);
        let mut draw = |alphabet: &[char]| -> Vec<char> {
            (0..rng.usize(..7)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect()
        };
        for _ in 0..20_000 {
            let text = draw(&['a', 'é']);
            let pattern = draw(&['a', 'é', '%', '_']);
            let [as_text, as_pattern] = [&text, &pattern].map(String::from_iter);
            let matched = matches(&as_text, &as_pattern, char::eq, &backend).unwrap();
            assert_eq!(matched, by_definition(&text, &pattern), "{as_text} LIKE {as_pattern}");
        }
    }
}
