//! Runs an automaton over a text. All paths are followed at once, without backtracking, so the time
//! is proportional to the size of the pattern times the length of the text.

use std::ops::{ControlFlow, Range};

use crate::functions::Call;
use wakeline_types::{Backend, Result};
use wakeline_value::Casing;

use super::automaton::{Automaton, Edge, Label, Span, State};
use super::tree::Preference;

/// A bitmap of byte offsets in a text, starting at `first`.
pub(super) struct Places {
    first: usize,
    bits: Vec<u64>,
}

impl Places {
    fn within(range: &Range<usize>) -> Places {
        Places { first: range.start, bits: vec![0; range.len() / 64 + 1] }
    }

    fn insert(&mut self, at: usize) {
        let bit = at - self.first;
        self.bits[bit / 64] |= 1 << (bit % 64);
    }

    pub fn contains(&self, at: usize) -> bool {
        let bit = at - self.first;
        self.bits[bit / 64] & (1 << (bit % 64)) != 0
    }
}

/// The direction in which a span is run.
#[derive(Clone, Copy)]
struct Course<'a> {
    edges: &'a [Vec<Edge>],
    origin: State,
    goal: State,
    is_backward: bool,
}

/// A path through the automaton that is waiting for the next character.
#[derive(Clone, Copy)]
struct Path {
    set: usize,
    then: State,
    /// The offset in the text at which the path started.
    start: usize,
}

/// The search of one text for one pattern.
pub(super) struct Search<'a> {
    pub automaton: &'a Automaton,
    text: &'a str,
    backend: &'a Backend,
    casing: Casing,
    /// For each lookahead and lookbehind, where its body matches.
    looks: Vec<Places>,
    /// The active paths, in the order in which they started. If several reach the same state, only
    /// the earliest continues.
    paths: Vec<Path>,
    spare_paths: Vec<Path>,
    /// The start of the earliest path that has reached the goal at the current offset.
    arrival: Option<usize>,
    /// The number of offsets visited so far, over all runs.
    step: u64,
    /// For each state, the step at which it was last reached.
    reached_at: Vec<u64>,
    pending: Vec<State>,
}

impl<'a> Search<'a> {
    pub fn new(automaton: &'a Automaton, text: &'a str, call: &Call<'a>) -> Result<Search<'a>> {
        let mut search = Search {
            automaton,
            text,
            backend: call.backend,
            casing: call.casing(),
            looks: Vec::new(),
            paths: Vec::new(),
            spare_paths: Vec::new(),
            arrival: None,
            step: 0,
            reached_at: vec![0; automaton.forward.len()],
            pending: Vec::new(),
        };
        wakeline_types::memory::require_room(automaton.looks.len() * text.len() / 8)?;
        for look in &automaton.looks {
            let course =
                if look.behind { search.forward(look.span) } else { search.backward(look.span) };
            let places = search.arrivals(course, 0..text.len(), true)?;
            search.looks.push(places);
        }
        Ok(search)
    }

    pub fn is_match(&mut self) -> Result<bool> {
        Ok(self.leftmost(0, None)?.is_some())
    }

    /// Finds the leftmost match at or after `from`, with the length that the pattern prefers.
    pub fn find(&mut self, from: usize) -> Result<Option<Range<usize>>> {
        self.leftmost(from, Some(self.automaton.root.preference))
    }

    /// Finds the leftmost match. Without a `preference`, the search stops at the first match that
    /// it completes.
    fn leftmost(
        &mut self,
        from: usize,
        preference: Option<Preference>,
    ) -> Result<Option<Range<usize>>> {
        let course = self.forward(self.automaton.root.span);
        let mut best: Option<Range<usize>> = None;
        let mut at = from;
        self.reset();
        loop {
            if best.is_none() {
                if self.paths.is_empty() && self.arrival.is_none() {
                    let Some(start) = self.next_possible_start(at) else { return Ok(None) };
                    at = start;
                    self.reset();
                }
                self.follow(course, course.origin, at, at);
            }
            if let Some(start) = self.arrival {
                best = Some(start..at);
                match preference {
                    None => return Ok(best),
                    Some(Preference::Longest) => self.paths.retain(|path| path.start <= start),
                    Some(Preference::Shortest) => self.paths.retain(|path| path.start < start),
                }
            }
            if at == self.text.len() || (best.is_some() && self.paths.is_empty()) {
                return Ok(best);
            }
            at = self.advance(course, at)?;
        }
    }

    fn next_possible_start(&self, from: usize) -> Option<usize> {
        match &self.automaton.first_characters {
            Some(first) => Some(from + self.text[from..].find(|it| first.contains(it))?),
            None => Some(from),
        }
    }

    /// Finds the end of a match of `span` that starts at the start of `range`. Among the ends that
    /// `is_allowed` accepts, `preference` selects the last or the first.
    pub fn end(
        &mut self,
        span: Span,
        range: Range<usize>,
        preference: Preference,
        is_allowed: impl Fn(usize) -> bool,
    ) -> Result<Option<usize>> {
        let mut best = None;
        self.run(self.forward(span), range, false, |at| {
            if is_allowed(at) {
                best = Some(at);
            }
            match (best, preference) {
                (Some(_), Preference::Shortest) => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            }
        })?;
        Ok(best)
    }

    /// The offsets in `range` from which `span` matches up to the end of `range`.
    pub fn starts(&mut self, span: Span, range: Range<usize>) -> Result<Places> {
        self.arrivals(self.backward(span), range, false)
    }

    fn forward(&self, span: Span) -> Course<'a> {
        let edges = &self.automaton.forward;
        Course { edges, origin: span.entry, goal: span.exit, is_backward: false }
    }

    fn backward(&self, span: Span) -> Course<'a> {
        let edges = &self.automaton.backward;
        Course { edges, origin: span.exit, goal: span.entry, is_backward: true }
    }

    fn arrivals(
        &mut self,
        course: Course,
        range: Range<usize>,
        from_anywhere: bool,
    ) -> Result<Places> {
        let mut places = Places::within(&range);
        self.run(course, range, from_anywhere, |at| {
            places.insert(at);
            ControlFlow::Continue(())
        })?;
        Ok(places)
    }

    /// Runs `course` from one end of `range`, or from every offset in it if `from_anywhere` is set.
    /// Calls `arrive` at each offset where a path reaches the goal.
    fn run(
        &mut self,
        course: Course,
        range: Range<usize>,
        from_anywhere: bool,
        mut arrive: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Result<()> {
        let (first, last) =
            if course.is_backward { (range.end, range.start) } else { (range.start, range.end) };
        let mut at = first;
        self.reset();
        loop {
            if from_anywhere || at == first {
                self.follow(course, course.origin, at, at);
            }
            let is_stopped = self.arrival.is_some() && arrive(at).is_break();
            if is_stopped || at == last || (self.paths.is_empty() && !from_anywhere) {
                return Ok(());
            }
            at = self.advance(course, at)?;
        }
    }

    fn reset(&mut self) {
        self.paths.clear();
        self.arrival = None;
        self.step += 1;
    }

    /// Advances every path over the character next to `at`, and returns the offset beyond that
    /// character.
    fn advance(&mut self, course: Course, at: usize) -> Result<usize> {
        self.backend.check()?;
        let character = match course.is_backward {
            true => self.text[..at].chars().next_back(),
            false => self.text[at..].chars().next(),
        };
        let character = character.expect("a run stops at the end of its range");
        let width = character.len_utf8();
        let beyond = if course.is_backward { at - width } else { at + width };
        let waiting = std::mem::replace(&mut self.paths, std::mem::take(&mut self.spare_paths));
        self.reset();
        for path in &waiting {
            if self.automaton.sets[path.set].contains(character) {
                self.follow(course, path.then, beyond, path.start);
            }
        }
        self.spare_paths = waiting;
        Ok(beyond)
    }

    /// Follows every edge from `state` that consumes no character, for a path that started at
    /// `start`.
    fn follow(&mut self, course: Course, state: State, at: usize, start: usize) {
        self.pending.push(state);
        while let Some(state) = self.pending.pop() {
            if std::mem::replace(&mut self.reached_at[state], self.step) == self.step {
                continue;
            }
            if state == course.goal {
                self.arrival = Some(start);
                continue;
            }
            for Edge { label, to } in &course.edges[state] {
                match *label {
                    Label::Set(set) => self.paths.push(Path { set, then: *to, start }),
                    Label::Anchor(anchor) if !anchor.holds(self.text, at, self.casing) => {}
                    Label::Look(look)
                        if self.looks[look].contains(at) == self.automaton.looks[look].negated => {}
                    _ => self.pending.push(*to),
                }
            }
        }
    }
}
