//! Cuts a script into statements as it is read, so that each is a transaction of its own.

use std::collections::VecDeque;
use std::io::{BufRead, Read};
use std::path::Path;

use squawk_lexer::{TokenKind, tokenize};
use wakeline_types::{Error, IoContext, Result, SqlState};

const STATEMENT_BYTES_MAX: usize = 1 << 30;

#[derive(Debug, PartialEq)]
pub struct Statement {
    pub text: String,
    pub first_line: usize,
}

pub struct Script<'a> {
    source: &'a Path,
    lines_read: usize,
    ended: bool,
    ready: VecDeque<Statement>,
    /// What has been read of the next statement, from its first word on.
    pending: String,
    pending_line: usize,
    /// How much of `pending` is whole tokens. It is not lexed again, so a statement of a million
    /// lines takes linear time.
    lexed_bytes: usize,
}

impl<'a> Script<'a> {
    pub fn new(source: &'a Path) -> Self {
        Script {
            source,
            lines_read: 0,
            ended: false,
            ready: VecDeque::new(),
            pending: String::new(),
            pending_line: 1,
            lexed_bytes: 0,
        }
    }

    /// Returns the next statement, and reads no more lines than that needs.
    pub fn read_statement(&mut self, input: &mut impl BufRead) -> Result<Option<Statement>> {
        while self.ready.is_empty() && !self.ended {
            let mut line = Vec::new();
            let mut limited = input.take(self.room() as u64 + 1);
            match limited.read_until(b'\n', &mut line).on("read", self.source)? {
                0 => self.end(),
                _ => self.add_line(&line)?,
            }
        }
        Ok(self.take_statement())
    }

    pub fn take_statement(&mut self) -> Option<Statement> {
        self.ready.pop_front()
    }

    pub fn is_within_statement(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    fn room(&self) -> usize {
        STATEMENT_BYTES_MAX.saturating_sub(self.pending.len())
    }

    /// After an error, the line is left out and the script can go on.
    pub fn add_line(&mut self, line: &[u8]) -> Result<()> {
        self.lines_read += 1;
        if line.len() > self.room() {
            return Err(self.fault(SqlState::PROGRAM_LIMIT_EXCEEDED, "a statement exceeds 1 GB"));
        }
        let line = str::from_utf8(line).ok().filter(|line| !line.contains('\0'));
        let mut line = line.ok_or_else(|| {
            self.fault(SqlState::CHARACTER_NOT_IN_REPERTOIRE, "the text is not UTF-8")
                .hint("Save the file as UTF-8.")
        })?;
        if self.pending.is_empty() {
            line = line.trim_start_matches('\u{feff}');
            self.pending_line = self.lines_read;
            match line.trim() {
                "\\q" => self.ended = true,
                command if command.starts_with('\\') => {
                    let what = "backslash commands are not supported";
                    return Err(self
                        .fault(SqlState::FEATURE_NOT_SUPPORTED, what)
                        .hint("Use psql."));
                }
                _ => {}
            }
        }
        if !self.ended {
            self.pending.push_str(line);
            self.cut();
        }
        Ok(())
    }

    /// Moves the statements that `pending` completes to `ready`, and drops what lies between them.
    fn cut(&mut self) {
        let mut start = 0;
        let mut end = self.lexed_bytes;
        for token in tokenize(&self.pending[self.lexed_bytes..]) {
            let is_first = start == end;
            self.lexed_bytes = end;
            end += token.len as usize;
            match token.kind {
                TokenKind::Semi if !is_first => self.ready.push_back(Statement {
                    text: self.pending[start..end].to_owned(),
                    first_line: self.pending_line,
                }),
                TokenKind::Semi
                | TokenKind::Whitespace
                | TokenKind::LineComment
                | TokenKind::BlockComment { terminated: true }
                    if is_first => {}
                // The last token is lexed again with the next line, which may continue it.
                _ => continue,
            }
            self.pending_line += self.pending[start..end].matches('\n').count();
            start = end;
            self.lexed_bytes = end;
        }
        self.pending.drain(..start);
        self.lexed_bytes -= start;
    }

    /// Ends the input. What is pending becomes a statement, since the last needs no semicolon.
    pub fn end(&mut self) {
        self.ended = true;
        let text = std::mem::take(&mut self.pending);
        let first_line = self.pending_line;
        self.ready.extend((!text.is_empty()).then_some(Statement { text, first_line }));
    }

    fn fault(&self, code: SqlState, what: &str) -> Error {
        Error::new(code, format!("{}, line {}: {what}", self.source.display(), self.lines_read))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(mut text: &[u8]) -> Result<Vec<String>> {
        let mut script = Script::new(Path::new("f"));
        std::iter::from_fn(|| script.read_statement(&mut text).transpose())
            .map(|found| found.map(|found| format!("{} {}", found.first_line, found.text)))
            .collect()
    }

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        let text =
            "\u{feff}-- a;\r\n\r\nA ';\n\\q\n'; B \";\";;\n/* ;\n; */ C $x$;\n$x$ E'\\';';\nD";
        let expected = ["3 A ';\n\\q\n';", "5 B \";\";", "7 C $x$;\n$x$ E'\\';';", "9 D"];
        assert_eq!(statements(text.as_bytes()).unwrap(), expected);
    }

    #[test]
    fn a_line_that_cannot_be_run_is_named() {
        for text in [&b"A;\n'caf\xe9';"[..], b"A;\n\\dt", b"A;\nB\0"] {
            assert!(statements(text).unwrap_err().message.starts_with("f, line 2"));
        }
        assert_eq!(statements(b"A;\n\\q\nB;").unwrap(), ["1 A;"]);
    }
}
