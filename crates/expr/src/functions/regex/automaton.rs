//! Compiles a pattern to a nondeterministic automaton, with a plan for dividing a match among the
//! pattern's groups.
//!
//! Each part of the pattern has a [`Span`] of the automaton, which can be run by itself, because no
//! edge within a span leads to its entry or leaves its exit.

use wakeline_types::Result;

use super::too_complex;
use super::tree::{Anchor, CharSet, Node, Preference, Quantifier, Traits, Tree};

/// The limit on the number of states. A counted repetition copies its body, so this also limits the
/// product of nested counts.
const STATES_MAX: usize = 100_000;

pub(super) type State = usize;

/// The condition for following an edge.
#[derive(Clone, Copy, Debug)]
pub(super) enum Label {
    Free,
    /// The next character must be in the set with this index. This is the only label that consumes
    /// a character.
    Set(usize),
    Anchor(Anchor),
    Look(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub label: Label,
    pub to: State,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub entry: State,
    pub exit: State,
}

/// A part of the pattern, and how the text that it matched is divided further.
#[derive(Debug)]
pub(super) struct Part {
    pub span: Span,
    pub preference: Preference,
    pub division: Division,
}

#[derive(Debug)]
pub(super) enum Division {
    /// The part captures nothing.
    None,
    Group(usize, Box<Part>),
    /// Each part in turn takes its preferred length, among the lengths that let the remaining parts
    /// match.
    Sequence(Vec<Part>),
    /// The first alternative that matches the whole text is used.
    Alternatives(Vec<Part>),
    /// The rounds of a repetition whose minimum count is zero. Only the last round captures. If the
    /// count has no upper limit, a single `Round` stands for all the rounds.
    Rounds {
        rounds: Vec<Round>,
        is_limited: bool,
    },
}

#[derive(Debug)]
pub(super) struct Round {
    pub body: Part,
    /// Where the rounds after this one begin.
    pub later: State,
}

#[derive(Debug)]
pub(super) struct LookSpan {
    pub span: Span,
    pub behind: bool,
    pub negated: bool,
}

#[derive(Debug)]
pub(super) struct Automaton {
    /// The edges that leave each state.
    pub forward: Vec<Vec<Edge>>,
    /// The edges that enter each state, reversed.
    pub backward: Vec<Vec<Edge>>,
    pub sets: Vec<CharSet>,
    pub looks: Vec<LookSpan>,
    pub root: Part,
    pub group_count: usize,
    /// The characters that a match can begin with, unless a match can be empty.
    pub first_characters: Option<CharSet>,
}

impl Automaton {
    pub fn new(Tree { root, sets, looks, group_count }: Tree) -> Result<Automaton> {
        let mut builder = Builder { forward: Vec::new() };
        let root = builder.separate(&root)?;
        let mut look_spans = Vec::new();
        for look in looks {
            let span = builder.separate(&look.body)?.span;
            look_spans.push(LookSpan { span, behind: look.behind, negated: look.negated });
        }
        let forward = builder.forward;
        let mut backward = vec![Vec::new(); forward.len()];
        for (from, edges) in forward.iter().enumerate() {
            for edge in edges {
                backward[edge.to].push(Edge { label: edge.label, to: from });
            }
        }
        let first_characters = first_characters(&forward, &sets, root.span);
        Ok(Automaton {
            forward,
            backward,
            sets,
            looks: look_spans,
            root,
            group_count,
            first_characters,
        })
    }
}

fn first_characters(forward: &[Vec<Edge>], sets: &[CharSet], span: Span) -> Option<CharSet> {
    let mut is_reached = vec![false; forward.len()];
    let mut is_first = vec![false; sets.len()];
    let mut pending = vec![span.entry];
    while let Some(state) = pending.pop() {
        if std::mem::replace(&mut is_reached[state], true) {
            continue;
        }
        for edge in &forward[state] {
            match edge.label {
                Label::Set(set) => is_first[set] = true,
                _ => pending.push(edge.to),
            }
        }
    }
    let first_sets = sets.iter().zip(is_first).filter(|(_, is_first)| *is_first);
    let ranges = first_sets.flat_map(|(set, _)| set.ranges()).copied();
    (!is_reached[span.exit]).then(|| CharSet::new(ranges.collect()))
}

struct Builder {
    forward: Vec<Vec<Edge>>,
}

impl Builder {
    fn state(&mut self) -> Result<State> {
        if self.forward.len() == STATES_MAX {
            return Err(too_complex());
        }
        self.forward.push(Vec::new());
        Ok(self.forward.len() - 1)
    }

    fn link(&mut self, from: State, to: State) {
        self.forward[from].push(Edge { label: Label::Free, to });
    }

    /// Adds an edge to a new state.
    fn step(&mut self, from: State, label: Label) -> Result<State> {
        let to = self.state()?;
        self.forward[from].push(Edge { label, to });
        Ok(to)
    }

    /// Builds a part at a new entry state.
    fn separate(&mut self, node: &Node) -> Result<Part> {
        let entry = self.state()?;
        self.part(node, entry)
    }

    /// Builds a part at `entry`, which must have no outgoing edges yet.
    fn part(&mut self, node: &Node, entry: State) -> Result<Part> {
        let (exit, division) = match node {
            Node::Set(set) => (self.step(entry, Label::Set(*set))?, Division::None),
            Node::Anchor(anchor) => (self.step(entry, Label::Anchor(*anchor))?, Division::None),
            Node::Look(look) => (self.step(entry, Label::Look(*look))?, Division::None),
            Node::Group(number, body) => {
                let body = self.part(body, entry)?;
                (body.span.exit, Division::Group(*number, body.into()))
            }
            Node::Sequence(nodes) => self.sequence(nodes, entry)?,
            Node::Alternatives(nodes) => self.alternatives(nodes, entry)?,
            Node::Repeat(body, quantifier) => self.repetition(body, *quantifier, entry)?,
        };
        let traits = node.traits();
        let division = if traits.captures { division } else { Division::None };
        Ok(Part { division, ..Part::undivided(Span { entry, exit }, traits) })
    }

    /// Builds a sequence. Adjacent nodes that capture nothing and have the same preference are
    /// merged into one part, which chooses one length for all of them.
    fn sequence(&mut self, nodes: &[Node], entry: State) -> Result<(State, Division)> {
        let mut parts: Vec<Part> = Vec::new();
        // An empty sequence also takes a state, so that the limit on states bounds the time spent
        // on repeating it.
        let mut exit = if nodes.is_empty() { self.step(entry, Label::Free)? } else { entry };
        // The traits of the last part, while later nodes may still be merged into it.
        let mut open: Option<Traits> = None;
        for node in nodes {
            let part = self.part(node, exit)?;
            exit = part.span.exit;
            let joined = open.unwrap_or_default().then(node.traits());
            let stands_alone = joined.captures || joined.is_mixed;
            match parts.last_mut().filter(|_| open.is_some() && !stands_alone) {
                Some(last) => *last = Part::undivided(Span { exit, ..last.span }, joined),
                None => parts.push(part),
            }
            open = (!stands_alone).then_some(joined);
        }
        Ok((exit, Division::Sequence(parts)))
    }

    fn alternatives(&mut self, nodes: &[Node], entry: State) -> Result<(State, Division)> {
        let exit = self.state()?;
        let mut parts = Vec::new();
        for node in nodes {
            let part = self.separate(node)?;
            self.link(entry, part.span.entry);
            self.link(part.span.exit, exit);
            parts.push(part);
        }
        Ok((exit, Division::Alternatives(parts)))
    }

    /// Builds a repetition. If at least one round is required, all rounds but the last form one
    /// part, and the last round captures the text that remains.
    fn repetition(
        &mut self,
        body: &Node,
        Quantifier { min, max, preference }: Quantifier,
        entry: State,
    ) -> Result<(State, Division)> {
        if min == 0 {
            return self.optional_rounds(body, max, entry);
        }
        let mut exit = entry;
        for _ in 1..min {
            exit = self.part(body, exit)?.span.exit;
        }
        let traits = Traits::preferring(preference).then(body.traits());
        if max.is_none() && !traits.captures {
            return Ok((self.cycle(body, exit)?.0, Division::None));
        }
        (exit, _) = self.optional_rounds(body, max.map(|max| max - min), exit)?;
        let last = self.part(body, exit)?;
        let earlier = Part::undivided(Span { entry, exit }, traits);
        Ok((last.span.exit, Division::Sequence(vec![earlier, last])))
    }

    /// Builds a loop of one or more rounds from a single copy of the body. Returns the exit state
    /// and that copy.
    fn cycle(&mut self, body: &Node, entry: State) -> Result<(State, Part)> {
        let body = self.separate(body)?;
        self.link(entry, body.span.entry);
        self.link(body.span.exit, body.span.entry);
        Ok((self.step(body.span.exit, Label::Free)?, body))
    }

    fn optional_rounds(
        &mut self,
        body: &Node,
        max: Option<usize>,
        entry: State,
    ) -> Result<(State, Division)> {
        let mut rounds = Vec::new();
        let Some(max) = max else {
            let (exit, body) = self.cycle(body, entry)?;
            self.link(entry, exit);
            rounds.push(Round { body, later: entry });
            return Ok((exit, Division::Rounds { rounds, is_limited: false }));
        };
        let exit = self.state()?;
        let mut later = entry;
        for _ in 0..max {
            let body = self.separate(body)?;
            self.link(later, body.span.entry);
            self.link(later, exit);
            later = body.span.exit;
            rounds.push(Round { body, later });
        }
        self.link(later, exit);
        Ok((exit, Division::Rounds { rounds, is_limited: true }))
    }
}

impl Part {
    fn undivided(span: Span, traits: Traits) -> Part {
        let preference = traits.preference.unwrap_or(Preference::Longest);
        Part { span, preference, division: Division::None }
    }
}
