//! Reading a node of the parser's tree so that nothing in it is overlooked.

use std::collections::VecDeque;

use squawk_syntax::SyntaxKind::{self, *};
use squawk_syntax::{SyntaxElement, SyntaxNode};
use wakeline_types::{Error, Result};
use wakeline_value::truncate_name;

use super::between::continues_previous;
use super::keywords::undisguised;
use super::{misplaced, syntax_error};
use crate::ast::{Location, Name, QualifiedName};

/// The children of a node that have not been taken yet.
pub struct Parts<'a> {
    node: &'a SyntaxNode,
    left: VecDeque<SyntaxElement>,
}

/// Lets `lower` take the children of `node`, and reports the first one left over as unsupported.
/// Punctuation and the kinds in `noise` are ignored.
pub fn open<T>(
    node: &SyntaxNode,
    noise: &[SyntaxKind],
    lower: impl FnOnce(&mut Parts) -> Result<T>,
) -> Result<T> {
    let matters = |kind: SyntaxKind| {
        !kind.is_trivia()
            && !matches!(kind, L_PAREN | R_PAREN | COMMA | SEMICOLON | DOT)
            && !noise.contains(&kind)
    };
    // A node that continues the previous expression is lowered as part of that expression.
    let stands_alone = |child: &SyntaxElement| !child.as_node().is_some_and(continues_previous);
    let left = node
        .children_with_tokens()
        .filter(|child| matters(child.kind()))
        .filter(stands_alone)
        .collect();
    let mut parts = Parts { node, left };
    let lowered = lower(&mut parts)?;
    parts.left.front().map_or(Ok(lowered), |part| Err(refuse(part)))
}

/// Lowers each child of a node that is a list.
pub fn list<T>(
    node: &SyntaxNode,
    noise: &[SyntaxKind],
    lower: impl FnMut(&SyntaxNode) -> Result<T>,
) -> Result<Vec<T>> {
    open(node, noise, |parts| parts.rest(lower))
}

/// Lowers the one child of a node that only wraps it.
pub fn only<T>(
    node: &SyntaxNode,
    noise: &[SyntaxKind],
    lower: impl FnOnce(&SyntaxNode) -> Result<T>,
) -> Result<T> {
    open(node, noise, |parts| lower(&parts.next()?))
}

impl Parts<'_> {
    fn take_where(&mut self, wanted: impl Fn(&SyntaxElement) -> bool) -> Option<SyntaxElement> {
        self.left.remove(self.left.iter().position(wanted)?)
    }

    /// Takes a keyword, or a node made only of keywords, and returns whether it was present.
    pub fn flag(&mut self, kind: SyntaxKind) -> bool {
        self.take_where(|part| part.kind() == kind).is_some()
    }

    pub fn take(&mut self, kind: SyntaxKind) -> Option<SyntaxNode> {
        self.take_if(|each| each == kind)
    }

    pub fn take_if(&mut self, wanted: impl Fn(SyntaxKind) -> bool) -> Option<SyntaxNode> {
        self.take_where(|part| part.as_node().is_some() && wanted(part.kind()))?.into_node()
    }

    pub fn optional<T>(
        &mut self,
        kind: SyntaxKind,
        lower: impl FnOnce(&SyntaxNode) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(kind).as_ref().map(lower).transpose()
    }

    pub fn required(&mut self, kind: SyntaxKind) -> Result<SyntaxNode> {
        self.take(kind).ok_or_else(|| self.lacking())
    }

    /// Takes the first remaining node.
    pub fn next(&mut self) -> Result<SyntaxNode> {
        self.take_if(|_| true).ok_or_else(|| self.lacking())
    }

    /// Lowers all the nodes that are left.
    pub fn rest<T>(&mut self, lower: impl FnMut(&SyntaxNode) -> Result<T>) -> Result<Vec<T>> {
        let nodes: Vec<_> = std::iter::from_fn(|| self.take_if(|_| true)).collect();
        nodes.iter().map(lower).collect()
    }

    /// The error for a missing child. If another child is in its place, that one is unsupported.
    /// Otherwise the parser accepted invalid syntax.
    pub fn lacking(&self) -> Error {
        self.left.front().map_or_else(|| misplaced(self.node), refuse)
    }
}

pub fn location(node: &SyntaxNode) -> Location {
    Location(node.text_range().start().into())
}

/// The error that `part` is not supported, which names the feature in SQL's terms.
pub fn refuse(part: &SyntaxElement) -> Error {
    let name = match part.kind() {
        FRAME_EXCLUDE => "EXCLUDE in a window frame".into(),
        SELECT | PAREN_SELECT | VALUES | TABLE => "a subquery here".into(),
        TUPLE_EXPR => "a row constructor here".into(),
        INDEX_ACCESSOR | SLICE_ACCESSOR => "a subscript in the column list of an INSERT".into(),
        FULL_KW => "VACUUM FULL".into(),
        SORT_USING => "ORDER BY with USING".into(),
        SYMMETRIC => "BETWEEN SYMMETRIC".into(),
        WITH_PARAMS => "WITH for storage parameters".into(),
        kind => {
            let words = format!("{kind:?}");
            let suffixes = ["_KW", "_CLAUSE", "_FN", "_EXPR"];
            let stem = suffixes.iter().find_map(|suffix| words.strip_suffix(suffix));
            stem.unwrap_or(&words).replace('_', " ")
        }
    };
    Location(part.text_range().start().into()).mark(Error::unsupported(name))
}

pub fn refuse_as(node: &SyntaxNode, feature: impl std::fmt::Display) -> Error {
    location(node).mark(Error::unsupported(feature))
}

/// The words and symbols of a node, in lower case and with single spaces.
pub fn words(node: &SyntaxNode) -> String {
    let tokens = node.descendants_with_tokens().filter_map(SyntaxElement::into_token);
    let words: Vec<_> = tokens.filter(|token| !token.kind().is_trivia()).collect();
    words.iter().map(|token| token.text()).collect::<Vec<_>>().join(" ").to_ascii_lowercase()
}

pub fn identifier(node: &SyntaxNode) -> Result<String> {
    let text = squawk_syntax::ast::normalize_name_node(node);
    if text.is_empty() || text.contains('\0') {
        return Err(syntax_error("invalid identifier", location(node)));
    }
    Ok(undisguised(truncate_name(&text).to_owned()))
}

pub fn name(node: &SyntaxNode) -> Result<Name> {
    Ok(Name { text: identifier(node)?, at: location(node) })
}

/// The identifiers of a dotted name, under whatever nodes wrap it.
pub fn path(node: &SyntaxNode) -> Result<Vec<String>> {
    let segments = node
        .descendants()
        .filter(|each| matches!(each.kind(), PATH_SEGMENT | PATH_SEGMENT_REF | NAME_REF));
    segments.map(|segment| identifier(&segment)).collect()
}

/// The name of a table or a function. `ONLY` and `*` are ignored, as there is no table inheritance.
pub fn qualified_name(node: &SyntaxNode) -> Result<QualifiedName> {
    let mut segments = path(node)?;
    let name = segments.pop().ok_or_else(|| misplaced(node))?;
    let schema = segments.pop();
    if !segments.is_empty() {
        return Err(refuse_as(node, "a name that includes its database"));
    }
    Ok(QualifiedName { schema, name, at: location(node) })
}

/// The name of an object of any kind, whether or not its kind can have a schema.
pub fn object_name(node: &SyntaxNode) -> Result<QualifiedName> {
    match path(node)?.is_empty() {
        true => Ok(QualifiedName { schema: None, name: identifier(node)?, at: location(node) }),
        false => qualified_name(node),
    }
}

/// A name that the parser lets have a schema, and PostgreSQL does not.
pub fn unqualified_name(node: &SyntaxNode) -> Result<String> {
    let name = object_name(node)?;
    if name.schema.is_none() { Ok(name.name) } else { Err(misplaced(node)) }
}
