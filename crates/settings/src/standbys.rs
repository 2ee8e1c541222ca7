//! The two settings that name the standbys to wait for.

use wakeline_types::Result;

use crate::kind::invalid_value;
use crate::quantity::split_while;
use crate::text;

/// A value of `synchronous_standby_names`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SynchronousStandbys {
    /// `ANY` waits for any `count` of the standbys, and `FIRST` for the earliest named.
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
        let stray = !list.contains('"') && list.contains(['(', ')']);
        (count > 0 && !names.is_empty() && !stray).then_some(SynchronousStandbys {
            any,
            count,
            names,
        })
    }

    /// Whether a commit can do without a standby that is named.
    pub fn allows_substitutes(&self) -> bool {
        self.names.len() > self.count || self.names.iter().any(|name| name == "*")
    }

    /// A standby's place in the list, from 1. `*` stands for physical standbys only: a consumer
    /// that it matched would stop waiting for the others, and could get a commit that they lack.
    pub fn priority(&self, application_name: &str, logical: bool) -> Option<usize> {
        let matches =
            |name: &String| name.eq_ignore_ascii_case(application_name) || name == "*" && !logical;
        self.names.iter().position(matches).map(|index| if self.any { 1 } else { index + 1 })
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
