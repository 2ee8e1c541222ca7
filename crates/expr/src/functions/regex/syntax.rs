//! Parsing the dialect that PostgreSQL calls advanced regular expressions.

use wakeline_types::{Error, Result};
use wakeline_value::Casing;

use super::escapes::{self, Escape};
use super::tree::{Anchor, CharSet, Look, Node, Preference, Quantifier, Tree};
use super::{brackets, invalid, too_complex};

/// The limit on nested parentheses. Trees are walked recursively, and some threads have less stack
/// than those that run statements.
const DEPTH_MAX: usize = 100;
const REPETITIONS_MAX: usize = 255;

const NEWLINE: (u32, u32) = (0x0a, 0x0a);

/// The options that are set by a function's flags, or by a leading `(?...)` in the pattern.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Options {
    ignores_case: bool,
    /// Neither `.` nor a negated bracket matches a newline.
    stops_at_newline: bool,
    /// `^` and `$` match at the ends of each line.
    anchors_lines: bool,
    /// White space and `#` comments in the pattern are ignored.
    is_expanded: bool,
    is_literal: bool,
    pub casing: Casing,
}

impl Options {
    /// Applies an option letter. Returns false if the letter is not an option.
    pub fn apply(&mut self, letter: char) -> Result<bool> {
        match letter {
            'c' | 'i' => self.ignores_case = letter == 'i',
            'm' | 'n' | 'p' | 's' | 'w' => {
                self.stops_at_newline = matches!(letter, 'm' | 'n' | 'p');
                self.anchors_lines = matches!(letter, 'm' | 'n' | 'w');
            }
            't' | 'x' => self.is_expanded = letter == 'x',
            'q' => self.is_literal = true,
            'b' | 'e' => {
                return Err(Error::unsupported(format_args!(
                    "the regular expression flag {letter}"
                )));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

pub(super) fn parse(pattern: &str, options: Options) -> Result<Tree> {
    let mut parser = Parser {
        rest: pattern,
        options,
        sets: Vec::new(),
        looks: Vec::new(),
        group_count: 0,
        depth: 0,
        is_in_look: false,
    };
    if !options.is_literal {
        parser.leading_options()?;
    }
    let root = if parser.options.is_literal {
        Node::Sequence(parser.rest.chars().map(|it| parser.character(it.into())).collect())
    } else {
        let root = parser.alternatives()?;
        if !parser.rest.is_empty() {
            return Err(unbalanced());
        }
        root
    };
    Ok(Tree { root, sets: parser.sets, looks: parser.looks, group_count: parser.group_count })
}

fn unbalanced() -> Error {
    invalid("parentheses () not balanced")
}

fn nothing_to_repeat() -> Error {
    invalid("quantifier operand invalid")
}

struct Parser<'a> {
    rest: &'a str,
    options: Options,
    sets: Vec<CharSet>,
    looks: Vec<Look>,
    group_count: usize,
    depth: usize,
    /// Whether the parser is inside a lookahead or a lookbehind, where parentheses do not capture.
    is_in_look: bool,
}

impl Parser<'_> {
    fn take(&mut self, prefix: &str) -> bool {
        let Some(after) = self.rest.strip_prefix(prefix) else { return false };
        self.rest = after;
        true
    }

    fn leading_options(&mut self) -> Result<()> {
        if self.take("***=") {
            self.options.is_literal = true;
            return Ok(());
        }
        self.take("***:");
        let embedded = self.rest.strip_prefix("(?");
        let Some(embedded) =
            embedded.filter(|it| it.starts_with(|c: char| c.is_ascii_alphabetic()))
        else {
            return Ok(());
        };
        let bad_option = || invalid("invalid embedded option");
        let (letters, after) = embedded.split_once(')').ok_or_else(bad_option)?;
        for letter in letters.chars() {
            if !self.options.apply(letter)? {
                return Err(bad_option());
            }
        }
        self.rest = after;
        Ok(())
    }

    fn skip_space(&mut self) {
        while self.options.is_expanded {
            self.rest = self.rest.trim_start_matches(|c| matches!(c, ' ' | '\t'..='\r'));
            if !self.take("#") {
                break;
            }
            self.skip_past('\n');
        }
    }

    fn skip_space_and_comments(&mut self) {
        self.skip_space();
        while self.take("(?#") {
            self.skip_past(')');
            self.skip_space();
        }
    }

    fn skip_past(&mut self, end: char) {
        self.rest = self.rest.split_once(end).map_or("", |(_, after)| after);
    }

    fn alternatives(&mut self) -> Result<Node> {
        let mut branches = vec![self.branch()?];
        while self.take("|") {
            branches.push(self.branch()?);
        }
        Ok(if branches.len() == 1 { branches.remove(0) } else { Node::Alternatives(branches) })
    }

    fn branch(&mut self) -> Result<Node> {
        let mut nodes = Vec::new();
        loop {
            self.skip_space_and_comments();
            if self.take_bound_start() {
                return Err(nothing_to_repeat());
            }
            let Some(first) = self.rest.chars().next().filter(|it| !matches!(it, '|' | ')')) else {
                return Ok(Node::Sequence(nodes));
            };
            self.rest = &self.rest[first.len_utf8()..];
            nodes.push(match self.atom(first)? {
                condition @ (Node::Anchor(_) | Node::Look(_)) => condition,
                atom => match self.quantifier()? {
                    Some(quantifier) => Node::Repeat(atom.into(), quantifier),
                    None => atom,
                },
            });
        }
    }

    /// Reads the rest of the atom that begins with `first`.
    fn atom(&mut self, first: char) -> Result<Node> {
        let by_line = self.options.anchors_lines;
        Ok(match first {
            '*' | '+' | '?' => return Err(nothing_to_repeat()),
            '^' => Node::Anchor(if by_line { Anchor::LineStart } else { Anchor::TextStart }),
            '$' => Node::Anchor(if by_line { Anchor::LineEnd } else { Anchor::TextEnd }),
            '.' => self.set(Vec::new(), true),
            '(' => self.group()?,
            '[' if self.take("[:<:]]") => Node::Anchor(Anchor::WordStart),
            '[' if self.take("[:>:]]") => Node::Anchor(Anchor::WordEnd),
            '[' => {
                let negated = self.take("^");
                let members =
                    brackets::members(&mut self.rest, self.group_count, self.options.casing)?;
                self.set(members, negated)
            }
            '\\' => match escapes::read(&mut self.rest, self.group_count, self.options.casing)? {
                Escape::Character(code) => self.character(code),
                Escape::Class(members) => self.set(members, false),
                Escape::Anchor(anchor) => Node::Anchor(anchor),
                Escape::BackReference(group) if group > self.group_count || self.is_in_look => {
                    return Err(invalid("invalid backreference number"));
                }
                Escape::BackReference(_) => {
                    return Err(Error::unsupported("a back reference in a regular expression"));
                }
            },
            _ => self.character(first.into()),
        })
    }

    fn character(&mut self, code: u32) -> Node {
        self.set(vec![(code, code)], false)
    }

    fn set(&mut self, mut members: Vec<(u32, u32)>, negated: bool) -> Node {
        if negated && self.options.stops_at_newline {
            members.push(NEWLINE);
        }
        let mut set = CharSet::new(members);
        if self.options.ignores_case {
            set = set.in_both_cases(self.options.casing);
        }
        self.sets.push(if negated { set.complement() } else { set });
        Node::Set(self.sets.len() - 1)
    }

    /// Reads what follows an opening parenthesis.
    fn group(&mut self) -> Result<Node> {
        if let Some(kind) = ["?=", "?!", "?<=", "?<!"].into_iter().find(|kind| self.take(kind)) {
            let was_in_look = std::mem::replace(&mut self.is_in_look, true);
            let body = self.enclosed()?;
            self.is_in_look = was_in_look;
            self.looks.push(Look { behind: kind.contains('<'), negated: kind.contains('!'), body });
            return Ok(Node::Look(self.looks.len() - 1));
        }
        if self.take("?:") || self.is_in_look {
            return self.enclosed();
        }
        self.group_count += 1;
        let number = self.group_count;
        Ok(Node::Group(number, self.enclosed()?.into()))
    }

    fn enclosed(&mut self) -> Result<Node> {
        if self.depth == DEPTH_MAX {
            return Err(too_complex().detail(format!("Parentheses nest at most {DEPTH_MAX} deep.")));
        }
        self.depth += 1;
        let body = self.alternatives()?;
        self.depth -= 1;
        if self.take(")") { Ok(body) } else { Err(unbalanced()) }
    }

    fn quantifier(&mut self) -> Result<Option<Quantifier>> {
        self.skip_space_and_comments();
        let greedy = |min, max| Quantifier { min, max, preference: Some(Preference::Longest) };
        let mut quantifier = match () {
            () if self.take("*") => greedy(0, None),
            () if self.take("+") => greedy(1, None),
            () if self.take("?") => greedy(0, Some(1)),
            () if self.take_bound_start() => self.bound()?,
            () => return Ok(None),
        };
        if self.take("?") {
            quantifier.preference = quantifier.preference.and(Some(Preference::Shortest));
        }
        Ok(Some(quantifier))
    }

    /// Consumes an opening brace if a digit follows it. Only such a brace begins a bound.
    fn take_bound_start(&mut self) -> bool {
        let before = self.rest;
        if self.take("{") && self.digit_follows() {
            return true;
        }
        self.rest = before;
        false
    }

    fn digit_follows(&mut self) -> bool {
        self.skip_space();
        self.rest.starts_with(|c: char| c.is_ascii_digit())
    }

    /// Reads `m}`, `m,}` or `m,n}`.
    fn bound(&mut self) -> Result<Quantifier> {
        let min = self.count();
        let mut quantifier = Quantifier { min, max: Some(min), preference: None };
        if self.take(",") {
            quantifier.max = if self.digit_follows() { Some(self.count()) } else { None };
            quantifier.preference = Some(Preference::Longest);
        }
        if self.rest.is_empty() {
            return Err(invalid("braces {} not balanced"));
        }
        if !self.take("}") || !(min..=REPETITIONS_MAX).contains(&quantifier.max.unwrap_or(min)) {
            return Err(invalid("invalid repetition count(s)").hint(format!(
                "Write {{m}}, {{m,}} or {{m,n}}, with counts up to {REPETITIONS_MAX}."
            )));
        }
        Ok(quantifier)
    }

    fn count(&mut self) -> usize {
        let mut count = 0usize;
        while self.digit_follows() {
            let digit = self.rest.as_bytes()[0] - b'0';
            count = count.saturating_mul(10).saturating_add(digit.into());
            self.rest = &self.rest[1..];
        }
        count
    }
}
