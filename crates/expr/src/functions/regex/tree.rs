//! The syntax tree of a regular expression, and whether each part prefers a long or a short match.

use wakeline_value::Casing;

/// A set of characters, as sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default)]
pub(super) struct CharSet {
    /// A bitmap of the ASCII members, for speed, because most text is ASCII.
    ascii: u128,
    ranges: Vec<(u32, u32)>,
}

impl CharSet {
    pub fn new(mut given: Vec<(u32, u32)>) -> CharSet {
        given.sort_unstable();
        let mut set = CharSet::default();
        for (low, high) in given {
            match set.ranges.last_mut() {
                Some((_, end)) if low <= end.saturating_add(1) => *end = high.max(*end),
                _ => set.ranges.push((low, high)),
            }
            for code in low..=high.min(127) {
                set.ascii |= 1 << code;
            }
        }
        set
    }

    pub fn ranges(&self) -> &[(u32, u32)] {
        &self.ranges
    }

    pub fn complement(&self) -> CharSet {
        let mut gaps = Vec::new();
        let mut next = 0;
        for (low, high) in &self.ranges {
            if next < *low {
                gaps.push((next, low - 1));
            }
            next = high.saturating_add(1);
        }
        gaps.push((next, u32::MAX));
        CharSet::new(gaps)
    }

    /// Adds the other case of each letter.
    pub fn in_both_cases(&self, casing: Casing) -> CharSet {
        /// No character after this one has a case.
        const LAST_CASED: u32 = 0x1E943;
        let last = if casing == Casing::Unicode { LAST_CASED } else { 0x7F };
        let codes = self.ranges.iter().flat_map(|(low, high)| *low..=last.min(*high));
        let cases =
            codes.filter_map(char::from_u32).flat_map(|it| [casing.lower(it), casing.upper(it)]);
        let others = cases.filter(|it| !self.contains(*it)).map(|it| (it.into(), it.into()));
        CharSet::new(others.chain(self.ranges.iter().copied()).collect())
    }

    #[inline]
    pub fn contains(&self, character: char) -> bool {
        let code = u32::from(character);
        if code < 128 {
            return self.ascii & (1 << code) != 0;
        }
        let place = self.ranges.partition_point(|(_, high)| *high < code);
        self.ranges.get(place).is_some_and(|(low, _)| *low <= code)
    }
}

/// A condition on a position between two characters.
#[derive(Clone, Copy, Debug)]
pub(super) enum Anchor {
    TextStart,
    TextEnd,
    LineStart,
    LineEnd,
    WordStart,
    WordEnd,
    WordBoundary,
    NotWordBoundary,
}

impl Anchor {
    pub fn holds(self, text: &str, at: usize, casing: Casing) -> bool {
        let before = text[..at].chars().next_back();
        let after = text[at..].chars().next();
        let is_word =
            |it: Option<char>| it.is_some_and(|it| casing.is_alphanumeric(it) || it == '_');
        match self {
            Anchor::TextStart => before.is_none(),
            Anchor::TextEnd => after.is_none(),
            Anchor::LineStart => matches!(before, None | Some('\n')),
            Anchor::LineEnd => matches!(after, None | Some('\n')),
            Anchor::WordStart => !is_word(before) && is_word(after),
            Anchor::WordEnd => is_word(before) && !is_word(after),
            Anchor::WordBoundary => is_word(before) != is_word(after),
            Anchor::NotWordBoundary => is_word(before) == is_word(after),
        }
    }
}

/// Which of its possible matches a part of a pattern takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Preference {
    Longest,
    Shortest,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Quantifier {
    pub min: usize,
    pub max: Option<usize>,
    /// An exact count such as `{3}` has no preference of its own.
    pub preference: Option<Preference>,
}

#[derive(Debug)]
pub(super) enum Node {
    /// One character of the set that has this number.
    Set(usize),
    Anchor(Anchor),
    /// The lookahead or lookbehind that has this number.
    Look(usize),
    /// A capturing group. Groups are numbered from 1.
    Group(usize, Box<Node>),
    Sequence(Vec<Node>),
    Alternatives(Vec<Node>),
    Repeat(Box<Node>, Quantifier),
}

/// A lookahead or a lookbehind.
#[derive(Debug)]
pub(super) struct Look {
    pub behind: bool,
    pub negated: bool,
    pub body: Node,
}

/// A whole pattern. In `looks`, each [`Look`] comes after any that it contains.
#[derive(Debug)]
pub(super) struct Tree {
    pub root: Node,
    pub sets: Vec<CharSet>,
    pub looks: Vec<Look>,
    pub group_count: usize,
}

/// The properties that decide whether a part of a pattern must be matched separately from its
/// neighbours.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traits {
    /// The preference of the first quantifier or alternation in the part that has one.
    pub preference: Option<Preference>,
    /// Whether the part contains both preferences.
    pub is_mixed: bool,
    pub captures: bool,
}

impl Traits {
    pub fn preferring(preference: Option<Preference>) -> Traits {
        Traits { preference, ..Traits::default() }
    }

    /// The traits of this part followed by `next`.
    pub fn then(self, next: Traits) -> Traits {
        let conflict = self.preference.zip(next.preference).is_some_and(|(a, b)| a != b);
        Traits {
            preference: self.preference.or(next.preference),
            is_mixed: self.is_mixed || next.is_mixed || conflict,
            captures: self.captures || next.captures,
        }
    }
}

impl Node {
    pub fn traits(&self) -> Traits {
        let join = |first: Traits, nodes: &[Node]| {
            nodes.iter().map(Node::traits).fold(first, Traits::then)
        };
        match self {
            Node::Set(_) | Node::Anchor(_) | Node::Look(_) => Traits::default(),
            Node::Repeat(_, Quantifier { max: Some(0), .. }) => Traits::default(),
            Node::Group(_, body) => Traits { captures: true, ..body.traits() },
            Node::Sequence(nodes) => join(Traits::default(), nodes),
            Node::Alternatives(nodes) => join(Traits::preferring(Some(Preference::Longest)), nodes),
            Node::Repeat(body, quantifier) => {
                Traits::preferring(quantifier.preference).then(body.traits())
            }
        }
    }
}
