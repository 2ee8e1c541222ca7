//! Dividing a match among the groups of its pattern, as PostgreSQL does.
//!
//! The whole match is found first. Then its parts take their preferred lengths, from left to right
//! and from the outside in.

use std::ops::Range;

use wakeline_types::{Error, Result, SqlState};

use super::automaton::{Division, Part, Round, Span};
use super::search::Search;
use super::tree::Preference;

/// What each group captured, if it took part. Group 0 is the whole match.
pub(super) type Groups = Vec<Option<Range<usize>>>;

impl Search<'_> {
    pub fn groups(&mut self, whole: Range<usize>) -> Result<Groups> {
        let mut groups = vec![None; self.automaton.group_count + 1];
        groups[0] = Some(whole.clone());
        self.divide(&self.automaton.root, whole, &mut groups)?;
        Ok(groups)
    }

    /// Divides `range`, which `part` is known to match.
    fn divide(&mut self, part: &Part, range: Range<usize>, groups: &mut Groups) -> Result<()> {
        match &part.division {
            Division::None => Ok(()),
            Division::Group(number, body) => {
                groups[*number] = Some(range.clone());
                self.divide(body, range, groups)
            }
            Division::Sequence(parts) => self.divide_sequence(parts, part.span, range, groups),
            Division::Alternatives(parts) => {
                for part in parts {
                    if self.matches_all(part.span, range.clone())? {
                        return self.divide(part, range, groups);
                    }
                }
                Err(indivisible())
            }
            Division::Rounds { rounds, .. } if range.is_empty() => {
                // A greedy body that can match the empty text matches it once, rather than zero
                // times.
                let body = &rounds[0].body;
                match body.preference == Preference::Longest
                    && self.matches_all(body.span, range.clone())?
                {
                    true => self.divide(body, range, groups),
                    false => Ok(()),
                }
            }
            Division::Rounds { rounds, is_limited } => {
                let last = self.last_round(rounds, *is_limited, part.span, range)?;
                self.divide(&rounds[0].body, last, groups)
            }
        }
    }

    fn matches_all(&mut self, span: Span, range: Range<usize>) -> Result<bool> {
        let end = range.end;
        Ok(self.end(span, range, Preference::Longest, |at| at == end)?.is_some())
    }

    fn divide_sequence(
        &mut self,
        parts: &[Part],
        whole: Span,
        mut rest: Range<usize>,
        groups: &mut Groups,
    ) -> Result<()> {
        let Some((last, earlier)) = parts.split_last() else { return Ok(()) };
        for part in earlier {
            let starts = self.starts(Span { entry: part.span.exit, ..whole }, rest.clone())?;
            let end =
                self.end(part.span, rest.clone(), part.preference, |at| starts.contains(at))?;
            let end = end.ok_or_else(indivisible)?;
            self.divide(part, rest.start..end, groups)?;
            rest.start = end;
        }
        self.divide(last, rest, groups)
    }

    /// Finds the text that the last round matched. Each round takes the length that the body
    /// prefers, but must match at least one character.
    fn last_round(
        &mut self,
        rounds: &[Round],
        is_limited: bool,
        whole: Span,
        mut rest: Range<usize>,
    ) -> Result<Range<usize>> {
        for Round { body, later } in rounds {
            let starts = self.starts(Span { entry: *later, ..whole }, rest.clone())?;
            loop {
                let is_allowed = |at| at > rest.start && starts.contains(at);
                let end = self.end(body.span, rest.clone(), body.preference, is_allowed)?;
                match end.ok_or_else(indivisible)? {
                    end if end == rest.end => return Ok(rest),
                    end => rest.start = end,
                }
                if is_limited {
                    break;
                }
            }
        }
        Err(indivisible())
    }
}

fn indivisible() -> Error {
    Error::new(
        SqlState::INTERNAL_ERROR,
        "a match does not fit the groups of its regular expression",
    )
}
