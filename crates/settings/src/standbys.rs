//! The settings `synchronous_standby_names` and `synchronized_standby_slots`, which name the
//! standbys to wait for.

use wakeline_types::Result;

use crate::kind::invalid_value;
use crate::quantity::split_while;
use crate::text;

const WILDCARD: &str = "*";

/// A value of `synchronous_standby_names`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SynchronousStandbys {
    /// True for `ANY`, which waits for any `count` of the standbys. False for `FIRST`, which
    /// prefers the standbys that are listed first.
    pub any: bool,
    pub count: usize,
    pub names: Vec<String>,
}

impl SynchronousStandbys {
    pub fn parse(text: &str) -> Option<SynchronousStandbys> {
        let text = text.trim();
        let (word, after_word) = split_while(text, |next| next.is_ascii_alphabetic());
        let any = word.eq_ignore_ascii_case("any");
        let counted =
            if any || word.eq_ignore_ascii_case("first") { after_word.trim_start() } else { text };
        let (digits, after_count) = split_while(counted, |next| next.is_ascii_digit());
        let (any, count, list) = match after_count.trim_start().strip_prefix('(') {
            Some(list) => (any, digits.parse().ok()?, list.strip_suffix(')')?),
            None => (false, 1, text),
        };
        let names = text::split_identifiers(list)?;
        let has_stray_parenthesis = !list.contains('"') && list.contains(['(', ')']);
        if count == 0 || names.is_empty() || has_stray_parenthesis {
            return None;
        }
        Some(SynchronousStandbys { any, count, names })
    }

    /// Whether a commit can complete without one of the listed standbys, because another can take
    /// its place.
    pub fn allows_substitutes(&self) -> bool {
        self.names.len() > self.count || self.has_wildcard()
    }

    pub fn has_wildcard(&self) -> bool {
        self.lists(WILDCARD)
    }

    /// Whether the list contains this exact name. A wildcard does not count as a match.
    pub fn lists(&self, application_name: &str) -> bool {
        self.names.iter().any(|name| name.eq_ignore_ascii_case(application_name))
    }

    /// The listed names, without duplicates and without the wildcard.
    pub fn distinct_names(&self) -> impl Iterator<Item = &str> {
        let is_first = |(place, name): &(usize, &String)| {
            !self.names[..*place].iter().any(|earlier| earlier.eq_ignore_ascii_case(name))
        };
        let distinct = self.names.iter().enumerate().filter(is_first);
        distinct.map(|(_, name)| name.as_str()).filter(|name| *name != WILDCARD)
    }

    /// The same list with `new` in the place of the name `old`.
    pub fn renaming(&self, old: &str, new: &str) -> SynchronousStandbys {
        let rename = |name: &String| if name.eq_ignore_ascii_case(old) { new } else { name }.into();
        SynchronousStandbys { names: self.names.iter().map(rename).collect(), ..*self }
    }

    /// A standby's `sync_priority`: its place in the list counted from 1, or always 1 under `ANY`.
    ///
    /// The wildcard matches only a standby that the primary has `admitted`. A promotion must ask
    /// the synchronous standbys to stop confirming commits, and it knows only of admitted standbys.
    pub fn priority(&self, application_name: &str, admitted: bool) -> Option<usize> {
        let matches = |name: &String| match name.as_str() {
            WILDCARD => admitted,
            _ => name.eq_ignore_ascii_case(application_name),
        };
        self.names.iter().position(matches).map(|index| if self.any { 1 } else { index + 1 })
    }
}

/// Formats the value in the setting's syntax, so that it can be parsed again.
impl std::fmt::Display for SynchronousStandbys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let quoted = |name: &String| {
            let is_plain = |next: char| matches!(next, 'a'..='z' | '0'..='9' | '_');
            match name == WILDCARD || name.chars().all(is_plain) {
                true => name.clone(),
                false => format!("\"{}\"", name.replace('"', "\"\"")),
            }
        };
        let names: Vec<_> = self.names.iter().map(quoted).collect();
        let method = if self.any { "ANY" } else { "FIRST" };
        write!(f, "{method} {} ({})", self.count, names.join(", "))
    }
}

pub(crate) fn check_names(name: &str, text: &str) -> Result<String> {
    if text.trim().is_empty() || SynchronousStandbys::parse(text).is_some() {
        return Ok(text.trim().to_owned());
    }
    Err(invalid_value(name, text).hint("Write 'a, b', 'FIRST 2 (a, b, c)' or 'ANY 2 (a, b, c)'."))
}

pub(crate) fn check_slots(name: &str, text: &str) -> Result<String> {
    text::identifier_list(name, text)?;
    for slot in text::split_identifiers(text).unwrap_or_default() {
        text::slot_name(name, &slot)?;
    }
    Ok(text.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renamed_list_reads_back() {
        let list =
            SynchronousStandbys::parse("any 2 (B, c, *)").unwrap().renaming("b", "Node \"1\"");
        assert_eq!(list.to_string(), r#"ANY 2 ("Node ""1""", c, *)"#);
        assert_eq!(SynchronousStandbys::parse(&list.to_string()), Some(list));
    }

    #[test]
    fn every_form_is_read_and_a_keyword_can_begin_a_name() {
        let read = |text| {
            SynchronousStandbys::parse(text)
                .map(|each| (each.any, each.count, each.names.join("|")))
        };
        assert_eq!(read(" a, \"B c\" "), Some((false, 1, "a|B c".into())));
        assert_eq!(read("2(a,*)"), Some((false, 2, "a|*".into())));
        assert_eq!(read("First 1 (a)"), Some((false, 1, "a".into())));
        assert_eq!(read("ANY 2 ( a , b )"), Some((true, 2, "a|b".into())));
        assert_eq!(read("any1, first_node"), Some((false, 1, "any1|first_node".into())));
        for bad in ["ANY (a)", "0 (a)", "2 (a", "1 ()", "a b", "a,,b", "some 2(a)", "a(b)"] {
            assert!(check_names("n", bad).is_err(), "{bad}");
        }
    }
}
