//! The tokens of replication commands.

use wakeline_types::{Error, Lsn, Result, SqlState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// A keyword if in capitals and in a keyword's place, and otherwise a name.
    Word(&'a str),
    QuotedName(String),
    String(String),
    Number(&'a str),
    Position(Lsn),
    Symbol(char),
    End,
}

pub(super) struct Lexer<'a> {
    rest: &'a str,
}

pub(super) fn syntax_error(message: impl Into<String>) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, message)
}

/// The word at the start of `text`, which is empty if something else is there.
pub(super) fn leading_word(text: &str) -> &str {
    leading(text, |next| next.is_ascii_alphanumeric() || "_$".contains(next) || !next.is_ascii())
}

fn leading(text: &str, belongs: impl Fn(char) -> bool) -> &str {
    &text[..text.find(|next| !belongs(next)).unwrap_or(text.len())]
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Lexer<'a> {
        Lexer { rest: text }
    }

    /// The next token, and how it is spelled.
    pub fn next(&mut self) -> Result<(Token<'a>, &'a str)> {
        self.rest = self.rest.trim_ascii_start();
        let text = self.rest;
        let word = leading_word(self.rest);
        let token = match text.chars().next() {
            None => Token::End,
            Some('\'') => Token::String(self.quoted('\'')?),
            Some('"') => Token::QuotedName(self.quoted('"')?),
            Some(symbol) if word.is_empty() => {
                self.take(symbol.len_utf8());
                Token::Symbol(symbol)
            }
            Some(_) if text[word.len()..].starts_with('/') => {
                let low_half = leading_word(&text[word.len() + 1..]);
                let position = self.take(word.len() + 1 + low_half.len());
                Token::Position(position.parse().map_err(|_| {
                    syntax_error(format!("invalid streaming start location \"{position}\""))
                        .hint("A position is two hexadecimal numbers, such as 0/16B3748.")
                })?)
            }
            Some('0'..='9') => {
                Token::Number(self.take(leading(text, |next| next.is_ascii_digit()).len()))
            }
            Some(_) => Token::Word(self.take(word.len())),
        };
        Ok((token, &text[..text.len() - self.rest.len()]))
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }

    /// Reads a quoted string or name, in which a doubled quote stands for one quote.
    fn quoted(&mut self, quote: char) -> Result<String> {
        let mut parts = Vec::new();
        while let Some(inside) = self.rest.strip_prefix(quote) {
            let (part, rest) = inside
                .split_once(quote)
                .ok_or_else(|| syntax_error("unterminated quoted string"))?;
            parts.push(part);
            self.rest = rest;
        }
        Ok(parts.join(&quote.to_string()))
    }
}
