//! A cache of syntax trees, by the shape of their text: the text without its plain literals.
//!
//! Applications send the same few statements with other values. Parsing and checking one costs several
//! times more than putting its values into a tree that has been parsed and checked before. A tree is
//! only syntax, so it depends on no catalog, setting or role, and all sessions share the cache.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use rowan::{GreenNode, GreenNodeData, GreenToken, NodeOrToken, TextSize};
use squawk_lexer::{LiteralKind, TokenKind, tokenize};
use squawk_syntax::SyntaxNode;

/// A longer text is not cached.
const TEXT_BYTES_MAX: usize = 4 << 10;
/// The cache holds the trees of this much text. A tree is some tens of times larger than its text.
const CACHED_TEXT_BYTES: u64 = 128 << 10;
const EXPECTED_TREES: usize = 512;

static TREES: LazyLock<Cache<String, Arc<Tree>, TextBytes>> =
    LazyLock::new(|| Cache::with_weighter(EXPECTED_TREES, CACHED_TEXT_BYTES, TextBytes));

struct Tree {
    root: GreenNode,
    /// Where the plain literals are in the tree's text. Each is one token.
    literals: Vec<Range<usize>>,
    text: String,
}

#[derive(Clone)]
struct TextBytes;

impl Weighter<String, Arc<Tree>> for TextBytes {
    fn weight(&self, _: &String, tree: &Arc<Tree>) -> u64 {
        /// An entry costs about as much as the tree of this much text.
        const ENTRY_BYTES: usize = 16;
        (ENTRY_BYTES + tree.text.len()) as u64
    }
}

pub struct Shape<'a> {
    text: &'a str,
    /// The text, with a zero byte and a letter for its kind in the place of each plain literal.
    outline: String,
    literals: Vec<Range<usize>>,
}

impl<'a> Shape<'a> {
    /// Returns `None` for a text that is not to be cached.
    pub fn of(text: &'a str) -> Option<Shape<'a>> {
        if text.len() > TEXT_BYTES_MAX || text.contains('\0') {
            return None;
        }
        let mut shape =
            Shape { text, outline: String::with_capacity(text.len()), literals: Vec::new() };
        // The parser checks the contents of a string that continues `E'…'` or follows `UESCAPE`.
        let mut are_strings_plain = true;
        let (mut end, mut copied) = (0, 0);
        for token in tokenize(text) {
            let start = end;
            end += token.len as usize;
            let is_decimal =
                || text[start..end].bytes().all(|it| it.is_ascii_digit() || it == b'.');
            let placeholder = match token.kind {
                TokenKind::Literal { kind: LiteralKind::Int { .. }, .. } if is_decimal() => "\0i",
                TokenKind::Literal { kind: LiteralKind::Numeric { .. }, .. } if is_decimal() => {
                    "\0n"
                }
                TokenKind::Literal { kind: LiteralKind::Str { terminated: true }, .. }
                    if are_strings_plain =>
                {
                    "\0s"
                }
                TokenKind::Literal { .. } | TokenKind::QuotedIdent { uescape: true, .. } => {
                    are_strings_plain = false;
                    continue;
                }
                _ => continue,
            };
            shape.outline.extend([&text[copied..start], placeholder]);
            shape.literals.push(start..end);
            copied = end;
        }
        shape.outline.push_str(&text[copied..]);
        Some(shape)
    }

    /// The tree of this text, if one of the same shape is cached.
    pub fn tree(&self) -> Option<SyntaxNode> {
        let tree = TREES.get(&self.outline)?;
        let pairs = tree.literals.iter().zip(&self.literals);
        let changes: Vec<_> = pairs
            .map(|(old, new)| (old, &self.text[new.clone()]))
            .filter(|(old, new)| tree.text[(*old).clone()] != **new)
            .map(|(old, new)| (old.start, new))
            .collect();
        Some(SyntaxNode::new_root(with_tokens(&tree.root, 0, &changes)))
    }

    /// Caches the tree of this text, which must have passed every check.
    pub fn remember(self, root: &SyntaxNode) {
        let is_one_token = |literal: &Range<usize>| {
            let token = root.token_at_offset(TextSize::new(literal.start as u32)).right_biased();
            token.is_some_and(|token| Range::from(token.text_range()) == *literal)
        };
        if self.literals.iter().all(is_one_token) {
            let root = root.green().into_owned();
            let tree = Tree { root, literals: self.literals, text: self.text.to_owned() };
            TREES.insert(self.outline, Arc::new(tree));
        }
    }
}

/// A copy of `node`, which begins at `offset`, with new text for the tokens that begin at the offsets in
/// `changes`. Those ascend, and lie within the node. What has not changed is shared.
fn with_tokens(
    node: &GreenNodeData,
    mut offset: usize,
    mut changes: &[(usize, &str)],
) -> GreenNode {
    if changes.is_empty() {
        return node.to_owned();
    }
    let children = node.children().map(|child| {
        let start = offset;
        offset += usize::from(child.text_len());
        let within;
        (within, changes) = changes.split_at(changes.partition_point(|(at, _)| *at < offset));
        match (child, within) {
            (NodeOrToken::Node(node), _) => with_tokens(node, start, within).into(),
            (NodeOrToken::Token(token), []) => token.to_owned().into(),
            (NodeOrToken::Token(token), [(_, text), ..]) => {
                GreenToken::new(token.kind(), text).into()
            }
        }
    });
    GreenNode::new(node.kind(), children)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{parse_checked, syntax_tree};

    #[test]
    fn a_tree_from_the_cache_is_that_which_the_parser_gives() {
        syntax_tree("INSERT INTO shapes VALUES (1, 'a', 1.5), (-7, '', .5) -- 3").unwrap();
        let text = "INSERT INTO shapes VALUES (12345, 'é''s', 1.5), (-7, 'x\ny', 20.) -- 3";
        let cached = Shape::of(text).unwrap().tree().expect("the shape is known");
        assert_eq!(format!("{cached:#?}"), format!("{:#?}", parse_checked(text).unwrap()));
    }

    #[test]
    fn a_known_shape_does_not_hide_an_error_in_a_literal() {
        for (valid, invalid) in [
            ("SELECT 1", "SELECT 1x"),
            ("SELECT 1.5", "SELECT 1.5e"),
            ("SELECT 'a'", "SELECT 'a"),
            ("SELECT B'1'\n'0'", "SELECT B'1'\n'2'"),
            ("SELECT U&'a' UESCAPE '!'", "SELECT U&'a' UESCAPE '!!'"),
            ("SELECT U&\"a\" UESCAPE '!'", "SELECT U&\"a\" UESCAPE '+'"),
        ] {
            syntax_tree(valid).unwrap();
            assert!(syntax_tree(invalid).is_err(), "{invalid}");
        }
    }
}
