//! `WAIT FOR LSN`. It is newer than the parser's grammar, so it is read from the tokens.

use std::iter::Peekable;
use std::ops::Range;
use std::vec;

use squawk_lexer::{TokenKind, tokenize};
use squawk_syntax::SyntaxNode;
use wakeline_types::{Error, Result};

use super::{syntax_error, syntax_error_near, syntax_tree};
use crate::ast::{Location, Name, SessionStatement, Statement, WaitForLsn};

struct Token<'a> {
    kind: TokenKind,
    text: &'a str,
    at: Location,
}

struct Tokens<'a> {
    left: Peekable<vec::IntoIter<Token<'a>>>,
    end: Location,
}

/// Parses `text` with blanks for its `WAIT` statements, and returns those too, the last first.
/// If it has none, the parser's `error` stands.
pub fn set_aside(text: &str, error: Error) -> Result<(SyntaxNode, Vec<(Location, Statement)>)> {
    let (mut rest, mut waits) = (text.to_owned(), Vec::new());
    for (range, wait) in find(text)?.into_iter().rev() {
        waits.push((Location(range.start as u32), wait));
        rest.replace_range(range.clone(), &" ".repeat(range.len()));
    }
    if waits.is_empty() { Err(error) } else { Ok((syntax_tree(&rest)?, waits)) }
}

/// Each `WAIT` statement of `text`, with the bytes that it covers.
fn find(text: &str) -> Result<Vec<(Range<usize>, Statement)>> {
    let (mut found, mut statement) = (Vec::new(), Vec::<Token>::new());
    let (mut offset, mut is_first) = (0, true);
    let mut finish = |tokens: Vec<Token>, end: usize| {
        let Some(start) = tokens.first().map(|first| first.at.0 as usize) else { return Ok(()) };
        let wait =
            Tokens { left: tokens.into_iter().peekable(), end: Location(end as u32) }.wait()?;
        found.push((start..end, Statement::Session(SessionStatement::WaitForLsn(wait))));
        Ok::<(), Error>(())
    };
    for token in tokenize(text) {
        let (start, kind) = (offset, token.kind);
        offset += token.len as usize;
        let token = Token { kind, text: &text[start..offset], at: Location(start as u32) };
        match kind {
            TokenKind::Whitespace
            | TokenKind::LineComment
            | TokenKind::BlockComment { terminated: true }
            | TokenKind::Eof => continue,
            TokenKind::Semi => finish(std::mem::take(&mut statement), start)?,
            _ if !statement.is_empty() || is_first && token.text.eq_ignore_ascii_case("wait") => {
                statement.push(token);
            }
            _ => {}
        }
        is_first = kind == TokenKind::Semi;
    }
    finish(statement, text.len()).map(|()| found)
}

impl Tokens<'_> {
    fn wait(mut self) -> Result<WaitForLsn> {
        ["wait", "for", "lsn"].into_iter().try_for_each(|word| self.expect(word))?;
        let target = self.string().ok_or_else(|| self.unexpected())?;
        let mut options = Vec::new();
        if self.take("with") {
            self.expect("(")?;
            loop {
                let name = self.word().ok_or_else(|| self.unexpected())?;
                let value = self.string().or_else(|| self.word()).or_else(|| self.number());
                options.push((name, value.map(|value| value.text)));
                if !self.take(",") {
                    break;
                }
            }
            self.expect(")")?;
        }
        match self.left.peek() {
            None => Ok(WaitForLsn { target, options }),
            Some(_) => Err(self.unexpected()),
        }
    }

    fn take(&mut self, text: &str) -> bool {
        self.left.next_if(|token| token.text.eq_ignore_ascii_case(text)).is_some()
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.take(text) { Ok(()) } else { Err(self.unexpected()) }
    }

    fn word(&mut self) -> Option<Name> {
        let token = self.left.next_if(|token| token.kind == TokenKind::Ident)?;
        Some(Name { text: token.text.to_ascii_lowercase(), at: token.at })
    }

    fn number(&mut self) -> Option<Name> {
        let token = self.left.next_if(|token| token.text.bytes().all(|b| b.is_ascii_digit()))?;
        Some(Name { text: token.text.to_owned(), at: token.at })
    }

    fn string(&mut self) -> Option<Name> {
        let token = self.left.peek()?;
        let text = token.text.strip_prefix('\'')?.strip_suffix('\'')?.replace("''", "'");
        self.left.next().map(|token| Name { text, at: token.at })
    }

    fn unexpected(&mut self) -> Error {
        match self.left.peek() {
            Some(token) => syntax_error_near(token.text, token.at),
            None => syntax_error("syntax error at end of input", self.end),
        }
    }
}
