//! `--output FILE`: a file of lines that is its own record of how far it has got.
//!
//! A line with a resume token shows that all the lines before it are complete. Whatever follows the
//! last such line is cut off and fetched again, so each line is in the file once, wherever a crash
//! falls. The file is synced before the server hears of any token in it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;
use serde_json::Value;
use wakeline_client::Token;
use wakeline_client::changes::json::as_text;
use wakeline_types::{Error, Result, SqlState};

use crate::failure::{Failure, describe, note};

const LINE_START: &[u8] = br#"{"op":""#;
const SOURCE_START: &[u8] = br#"{"op":"source","cluster":""#;
const TOKEN_START: &str = r#","resume":""#;
/// More than the longest token takes, with its field's name.
const TOKEN_BYTES: u64 = 8 << 10;
/// The first line lists tables, of which a request holds at most 1 MB.
const SOURCE_BYTES: u64 = 4 << 20;
const BLOCK_BYTES: u64 = 256 << 10;
/// The most that is ever written and not synced, and so how far back a power cut can leave a hole.
const UNSYNCED_BYTES: u64 = 16 << 20;

/// The file is locked for as long as it is open.
pub struct OutputFile {
    file: File,
    path: PathBuf,
    /// This is held during a sync. If two ran at once, the kernel might report a failure to only one.
    syncing: Mutex<()>,
    unsynced_bytes: AtomicU64,
}

/// A file's first line, which says what stream the rest came from.
#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename = "source")]
pub struct Source {
    #[serde(serialize_with = "as_text")]
    pub cluster: u64,
    pub database: String,
    /// The tables as the user spelled them. An empty list means all tables.
    pub tables: Vec<String>,
    pub snapshot: bool,
}

impl Source {
    pub fn names_all_of(&self, tables: &[String]) -> bool {
        !tables.is_empty() && tables.iter().all(|table| self.tables.contains(table))
    }

    /// How a file of this source differs from what is now asked for, if that would leave a gap.
    pub fn mismatch(&self, database: &str, tables: &[String], snapshot: bool) -> Option<String> {
        if self.database != database {
            Some(format!("holds the changes of database \"{}\"", self.database))
        } else if snapshot && !self.snapshot {
            Some("was begun without a snapshot".to_owned())
        } else if snapshot && !self.tables.is_empty() && !self.names_all_of(tables) {
            Some(format!("has a snapshot of {} only", self.tables.join(", ")))
        } else {
            None
        }
    }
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
        Ok(OutputFile {
            file,
            path: path.to_owned(),
            syncing: Mutex::new(()),
            unsynced_bytes: 0.into(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A failure ends the process: another try could succeed without the pages that were lost.
    pub fn sync(&self) {
        let _alone = self.syncing.lock();
        if let Err(cause) = self.file.sync_data() {
            note(describe(&Error::io("sync file", &self.path, &cause), None));
            std::process::exit(Failure::Reported.status().into());
        }
    }

    /// Cuts off what follows the last line with a token.
    pub fn cut_to_last_token(&self) -> Result<()> {
        let end = self.last_token()?.map_or(0, |(end, _)| end);
        let truncate = || {
            // If the last line lacks only its line break, `end` is one byte beyond the file.
            if end > self.file.metadata()?.len() {
                (&self.file).write_all(b"\n")?;
            }
            self.file.set_len(end)
        };
        truncate().map_err(|cause| Error::io("truncate file", &self.path, &cause))?;
        self.sync();
        Ok(())
    }

    pub fn token(&self) -> Result<Option<Token>> {
        Ok(self.last_token()?.map(|(_, token)| token))
    }

    /// Reads the first line. A file that was begun by redirecting standard output has no source.
    pub fn source(&self) -> Result<Option<Source>> {
        let mut file = &self.file;
        let mut line = Vec::new();
        file.rewind()
            .and_then(|()| BufReader::new(file.take(SOURCE_BYTES)).read_until(b'\n', &mut line))
            .map_err(|cause| self.unreadable(&cause))?;
        let parse = || {
            let line: Value = serde_json::from_slice(&line).ok()?;
            (line["op"] == "source").then_some(Source {
                cluster: line["cluster"].as_str()?.parse().ok()?,
                database: line["database"].as_str()?.to_owned(),
                tables: serde_json::from_value(line["tables"].clone()).ok()?,
                snapshot: line["snapshot"].as_bool()?,
            })
        };
        Ok(parse())
    }

    /// The length up to the first hole that a power cut has left, which reads as zeros. Pages reach
    /// the disk in any order, so a token after a hole does not count.
    fn intact_length(&self) -> Result<u64> {
        let length = self.file.metadata().map_err(|cause| self.unreadable(&cause))?.len();
        if self.source()?.is_none() {
            return Ok(length);
        }
        let mut bytes = Vec::new();
        for start in (length.saturating_sub(UNSYNCED_BYTES)..length).step_by(BLOCK_BYTES as usize) {
            bytes.resize(BLOCK_BYTES.min(length - start) as usize, 0);
            self.file.read_exact_at(&mut bytes, start).map_err(|cause| self.unreadable(&cause))?;
            if bytes.contains(&0) {
                return Ok(start + bytes.iter().take_while(|byte| **byte != 0).count() as u64);
            }
        }
        Ok(length)
    }

    /// Finds the last token, and the offset at which its line ends. It reads backwards a block at a
    /// time, since a line may be huge.
    fn last_token(&self) -> Result<Option<(u64, Token)>> {
        let length = self.intact_length()?;
        let mut end = length;
        let mut bytes = Vec::new();
        while end > 0 {
            let start = end.saturating_sub(BLOCK_BYTES);
            // Read a little more on both sides, to see the lines on each side of any line break.
            let from = start.saturating_sub(TOKEN_BYTES);
            bytes.resize((length.min(end + LINE_START.len() as u64) - from) as usize, 0);
            self.file.read_exact_at(&mut bytes, from).map_err(|cause| self.unreadable(&cause))?;
            if end == length
                && let Some(token) = unterminated_token(&bytes)
            {
                return Ok(Some((length + 1, token)));
            }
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
        // A token follows our first line at once, so a file of ours without one was torn early.
        let begins_as_ours = bytes.iter().zip(SOURCE_START).all(|(found, ours)| found == ours);
        if begins_as_ours && !bytes.contains(&b'\r') { Ok(None) } else { Err(self.foreign(0)) }
    }

    /// Refuses a line that this command did not write, so that such a line is never cut off.
    fn require_ours(&self, line: &[u8], offset: u64) -> Result<()> {
        let is_ours = line.iter().zip(LINE_START).all(|(found, ours)| found == ours);
        if is_ours { Ok(()) } else { Err(self.foreign(offset)) }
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

/// The token of a last line that lacks only its break, as an editor may leave it.
fn unterminated_token(bytes: &[u8]) -> Option<Token> {
    let line = bytes.rsplit(|byte| *byte == b'\n').next()?;
    // A row that is torn after a column named "resume" ends alike, but is not JSON.
    serde_json::from_slice::<Value>(line).ok().and(token_ending(line)?.ok())
}

impl Write for &OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(BLOCK_BYTES as usize)];
        let count = bytes.len() as u64;
        if self.unsynced_bytes.fetch_add(count, Ordering::Relaxed) + count > UNSYNCED_BYTES {
            self.sync();
            self.unsynced_bytes.store(count, Ordering::Relaxed);
        }
        (&self.file).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str =
        r#"{"op":"source","cluster":"1","database":"d","tables":[],"snapshot":false}"#;
    const VOUCHED: &str = "{\"op\":\"begin\"}\n{\"op\":\"commit\",\"resume\":\"0/10:1:0\"}\n";

    /// What is left of a file of this content, and its token.
    fn settle(content: &[u8]) -> (Vec<u8>, Result<Option<String>>) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        let output = OutputFile::open(file.path()).unwrap();
        let token = output.cut_to_last_token().and_then(|()| output.token());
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
        for length in 0..rest.len() {
            let torn = &rest[..length];
            let settled = settle(format!("{VOUCHED}{torn}").as_bytes());
            assert_eq!(settled, (VOUCHED.into(), Ok(Some("0/10:1:0".into()))));
        }
        let whole = format!("{rest}\n").into();
        assert_eq!(settle(rest.as_bytes()), (whole, Ok(Some("0/20:1:0".into()))));
        for length in 0..=SOURCE.len() {
            assert_eq!(settle(&SOURCE.as_bytes()[..length]), (Vec::new(), Ok(None)));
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
    fn a_token_after_a_hole_vouches_for_nothing() {
        let kept = format!("{SOURCE}\n{VOUCHED}");
        let later = VOUCHED.replace("0/10", "0/20");
        let settled = settle(format!("{kept}{{\"o\0\0\0}}\n{later}").as_bytes());
        assert_eq!(settled, (kept.into(), Ok(Some("0/10:1:0".into()))));
    }

    #[test]
    fn what_another_program_wrote_is_left_alone() {
        let damaged = VOUCHED.replace(":1:0", "");
        let one_line = format!("{SOURCE}\n{VOUCHED}").replace('\n', "\r");
        let patch = "{\"op\":\"add\",\"path\":\"/a\"}\n";
        for content in [
            "notes",
            "\0\0binary",
            "{\"id\":1}\n",
            &format!("{VOUCHED}notes\n"),
            &damaged,
            &one_line,
            patch,
        ] {
            let (left, outcome) = settle(content.as_bytes());
            assert!(outcome.is_err() && left == content.as_bytes(), "{content}");
        }
    }
}
