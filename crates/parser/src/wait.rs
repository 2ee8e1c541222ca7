//! `WAIT FOR LSN` and `SET NAMES`, which are read from the tokens because the parser lacks them.

use std::iter::Peekable;
use std::ops::Range;
use std::vec;

use squawk_lexer::{TokenKind, tokenize};
use squawk_syntax::SyntaxNode;
use wakeline_types::{Error, Result};

use super::{syntax_error, syntax_error_near, syntax_tree};
use crate::ast::{Location, Name, SessionStatement, SettingValue, Statement, WaitForLsn};

struct Token<'a> {
    kind: TokenKind,
    text: &'a str,
    at: Location,
}

struct Tokens<'a> {
    left: Peekable<vec::IntoIter<Token<'a>>>,
    end: Location,
}

/// Parses `text` with these statements replaced by spaces. Returns the tree, and the statements in
/// reverse order. If `text` has none of them, returns the parser's original `error`.
pub fn set_aside(text: &str, error: Error) -> Result<(SyntaxNode, Vec<(Location, Statement)>)> {
    let mut rest = text.to_owned();
    let mut aside = Vec::new();
    for (range, statement) in find(text)?.into_iter().rev() {
        aside.push((Location(range.start as u32), statement));
        rest.replace_range(range.clone(), &" ".repeat(range.len()));
    }
    if aside.is_empty() { Err(error) } else { Ok((syntax_tree(&rest)?, aside)) }
}

/// Finds each `WAIT FOR LSN` and `SET NAMES` in `text`, with its byte range.
fn find(text: &str) -> Result<Vec<(Range<usize>, Statement)>> {
    let mut found = Vec::new();
    let mut statement = Vec::<Token>::new();
    let mut offset = 0;
    let mut is_first = true;
    let mut finish = |tokens: Vec<Token>, end: usize| {
        let Some(start) = tokens.first().map(|first| first.at.0 as usize) else { return Ok(()) };
        let tokens = Tokens { left: tokens.into_iter().peekable(), end: Location(end as u32) };
        found.extend(tokens.statement()?.map(|statement| (start..end, statement)));
        Ok::<(), Error>(())
    };
    for token in tokenize(text) {
        let start = offset;
        let kind = token.kind;
        offset += token.len as usize;
        let token = Token { kind, text: &text[start..offset], at: Location(start as u32) };
        let may_begin = ["wait", "set"].iter().any(|word| token.text.eq_ignore_ascii_case(word));
        match kind {
            TokenKind::Whitespace
            | TokenKind::LineComment
            | TokenKind::BlockComment { terminated: true }
            | TokenKind::Eof => continue,
            TokenKind::Semi => finish(std::mem::take(&mut statement), start)?,
            _ if !statement.is_empty() || is_first && may_begin => {
                statement.push(token);
            }
            _ => {}
        }
        is_first = kind == TokenKind::Semi;
    }
    finish(statement, text.len()).map(|()| found)
}

impl Tokens<'_> {
    /// Returns `None` for any other statement, which is left to the parser.
    fn statement(mut self) -> Result<Option<Statement>> {
        if self.take("wait") {
            return Ok(Some(Statement::Session(SessionStatement::WaitForLsn(self.wait()?))));
        }
        Ok(self.set_names())
    }

    fn set_names(mut self) -> Option<Statement> {
        self.expect("set").ok()?;
        let local = !self.take("session") && self.take("local");
        self.expect("names").ok()?;
        let encoding = if self.take("default") { None } else { self.string() };
        let values = Vec::from_iter(encoding.map(|name| SettingValue::Text(name.text)));
        let name = "client_encoding".to_owned();
        self.left.peek().is_none().then_some(Statement::Set { name, values, local })
    }

    /// Reads what follows `WAIT`.
    fn wait(mut self) -> Result<WaitForLsn> {
        ["for", "lsn"].into_iter().try_for_each(|word| self.expect(word))?;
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
