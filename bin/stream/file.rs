//! `--output FILE`: a file of lines that is its own record of how far it has got.
//!
//! A line with a resume token vouches for all before it. Whatever follows the last such line is cut
//! off and fetched again, so each line is in the file once, wherever a crash falls. The file is
//! synced before the server hears of any token in it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use wakeline_types::{Error, Result, SqlState};

use super::token::Token;

const LINE_START: &[u8] = br#"{"op":""#;
const TOKEN_START: &str = r#","resume":""#;
/// More than the longest token takes, with its field's name.
const TOKEN_BYTES: u64 = 8 << 10;
const BLOCK_BYTES: u64 = 256 << 10;

/// Locked for as long as it is open.
pub struct OutputFile {
    file: File,
    path: PathBuf,
}

/// What a file's first line says of all the rest.
#[derive(Debug, PartialEq)]
pub struct Source {
    pub cluster: u64,
    pub database: String,
    pub snapshot: bool,
}

impl OutputFile {
    pub fn open(path: &Path) -> Result<OutputFile> {
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            let message = format!("\"{}\" is not a regular file", path.display());
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message)
                .hint("For a pipe or a terminal, leave --output out."));
        }
        let failed = |action, cause: io::Error| Error::io(action, path, &cause);
        let opened = OpenOptions::new().read(true).append(true).create(true).open(path);
        let file = opened.map_err(|cause| failed("open file", cause))?;
        file.try_lock().map_err(|cause| match cause {
            TryLockError::Error(cause) => failed("lock file", cause),
            TryLockError::WouldBlock => {
                let message = format!("another process is writing to \"{}\"", path.display());
                Error::new(SqlState::OBJECT_IN_USE, message).hint("Stop it, or name another file.")
            }
        })?;
        let sync_directory = || {
            let real = path.canonicalize()?;
            File::open(real.parent().unwrap_or(&real))?.sync_all()
        };
        sync_directory().map_err(|cause| failed("sync the directory of", cause))?;
        Ok(OutputFile { file, path: path.to_owned() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::io("sync file", &self.path, &cause))
    }

    /// Cuts off what follows the last line with a token, and returns that token.
    pub fn settle(&self) -> Result<Option<Token>> {
        let (end, token) = self.last_token()?.map_or((0, None), |(end, token)| (end, Some(token)));
        self.file.set_len(end).map_err(|cause| Error::io("truncate file", &self.path, &cause))?;
        self.sync().map(|()| token)
    }

    /// `None` for a file that was begun by redirecting standard output.
    pub fn source(&self) -> Result<Option<Source>> {
        let (mut file, mut line) = (&self.file, Vec::new());
        file.rewind()
            .and_then(|()| BufReader::new(file.take(TOKEN_BYTES)).read_until(b'\n', &mut line))
            .map_err(|cause| self.unreadable(&cause))?;
        let parse = || {
            let line: Value = serde_json::from_slice(&line).ok()?;
            (line["op"] == "source").then_some(Source {
                cluster: line["cluster"].as_str()?.parse().ok()?,
                database: line["database"].as_str()?.to_owned(),
                snapshot: line["snapshot"].as_bool()?,
            })
        };
        Ok(parse())
    }

    /// Reads backwards a block at a time, since a line may be longer than memory should hold.
    fn last_token(&self) -> Result<Option<(u64, Token)>> {
        let length = self.file.metadata().map_err(|cause| self.unreadable(&cause))?.len();
        let (mut end, mut bytes) = (length, Vec::new());
        while end > 0 {
            let start = end.saturating_sub(BLOCK_BYTES);
            // With margins, for the end of the line before a break and the start of the one after.
            let from = start.saturating_sub(TOKEN_BYTES);
            bytes.resize((length.min(end + LINE_START.len() as u64) - from) as usize, 0);
            self.file.read_exact_at(&mut bytes, from).map_err(|cause| self.unreadable(&cause))?;
            let block = (start - from) as usize..(end - from) as usize;
            for at in block.rev().filter(|at| bytes[*at] == b'\n') {
                let next_line = from + at as u64 + 1;
                self.require_ours(&bytes[at + 1..], next_line)?;
                if let Some(token) = token_ending(&bytes[..at]) {
                    return Ok(Some((next_line, token.map_err(|_| self.foreign(next_line))?)));
                }
            }
            end = start;
        }
        self.require_ours(&bytes, 0).map(|()| None)
    }

    /// Nothing is cut off that this command did not write. A power cut may have left zeros.
    fn require_ours(&self, line: &[u8], offset: u64) -> Result<()> {
        let mut written = line.iter().take_while(|byte| **byte != 0).zip(LINE_START);
        if written.all(|(found, ours)| found == ours) { Ok(()) } else { Err(self.foreign(offset)) }
    }

    fn foreign(&self, offset: u64) -> Error {
        let message = format!("\"{}\" is not the output of wakeline stream", self.path.display());
        Error::new(SqlState::WRONG_OBJECT_TYPE, message)
            .detail(format!("It has something else at byte {offset}, and has been left alone."))
            .hint("Name another file, or remove what was added to this one.")
    }

    fn unreadable(&self, cause: &io::Error) -> Error {
        Error::io("read file", &self.path, cause)
    }
}

/// The token of the line that `bytes` end with, if it has one. A row's column of the same name is
/// followed by two braces, and within a string the quotes would be escaped.
fn token_ending(bytes: &[u8]) -> Option<Result<Token, &'static str>> {
    let inside = bytes.trim_ascii_end().strip_suffix(br#""}"#)?;
    let (before, token) = inside.split_at(inside.iter().rposition(|byte| *byte == b'"')? + 1);
    before.ends_with(TOKEN_START.as_bytes()).then(|| String::from_utf8_lossy(token).parse())
}

impl Write for &OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&self.file).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VOUCHED: &str = "{\"op\":\"begin\"}\n{\"op\":\"commit\",\"resume\":\"0/10:1:0\"}\n";

    /// What is left of a file of this content, and its token.
    fn settle(content: &[u8]) -> (Vec<u8>, Result<Option<String>>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        let token = OutputFile::open(file.path()).unwrap().settle();
        (std::fs::read(&file).unwrap(), token.map(|token| token.map(|token| token.to_string())))
    }

    #[test]
    fn a_tear_at_any_byte_leaves_the_last_whole_token() {
        let rest = concat!(
            r#"{"op":"insert","new":{"a":1,"resume":"0/99:1:0"}}"#,
            "\n",
            r#"{"op":"message","content":",\"resume\":\"0/99:1:0"}"#,
            "\n",
            r#"{"op":"commit","resume":"0/20:1:0"}"#,
        );
        for length in 0..=rest.len() {
            let torn = &rest[..length];
            let settled = settle(format!("{VOUCHED}{torn}").as_bytes());
            assert_eq!(settled, (VOUCHED.into(), Ok(Some("0/10:1:0".into()))));
            assert_eq!(settle(format!("{torn}\0\0").as_bytes()), (Vec::new(), Ok(None)));
        }
    }

    #[test]
    fn a_token_is_found_across_the_edge_of_a_block() {
        for length in BLOCK_BYTES - 40..BLOCK_BYTES + 2 {
            let long = format!("{VOUCHED}{{\"op\":\"{}", "x".repeat(length as usize));
            assert_eq!(settle(long.as_bytes()).0, VOUCHED.as_bytes());
        }
    }

    #[test]
    fn what_another_program_wrote_is_left_alone() {
        let damaged = VOUCHED.replace(":1:0", "");
        for content in ["notes", "{\"id\":1}\n", &format!("{VOUCHED}notes\n"), &damaged] {
            let (left, outcome) = settle(content.as_bytes());
            assert!(outcome.is_err() && left == content.as_bytes(), "{content}");
        }
    }
}
