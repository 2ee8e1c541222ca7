//! Decides which events are printed and which position has been earned, across reconnections.
//!
//! Only a position whose token has been printed is acknowledged. Were the slot to pass the last
//! token in the output, the server would take a later `--resume` from it for a gap.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

use wakeline_proto::event::Event as Kind;
use wakeline_proto::{Begin, Event, Heartbeat, ResumeToken, Row, RowChange, Table};
use wakeline_types::{Error, Lsn, SqlState};

use super::file::Source;
use super::json;
use super::token::Token;
use crate::failure::{Failure, Outcome};

/// How much log with nothing to print the slot may hold, before a heartbeat is printed to free it.
const HEARTBEAT_BYTES: u64 = 1 << 20;

pub struct Lines<W> {
    pub out: W,
    /// `None` for standard output.
    pub file: Option<PathBuf>,
}

impl<W> Lines<W> {
    fn put(&mut self, write: impl FnOnce(&mut W) -> io::Result<()>) -> Outcome {
        write(&mut self.out).map_err(|cause| match &self.file {
            Some(path) => Error::io("write to file", path, &cause).into(),
            None => Failure::output(cause),
        })
    }
}

/// Where the output begins: after a token, or else with a snapshot, or else where the slot is.
#[derive(Default)]
pub struct Beginning {
    pub token: Option<Token>,
    pub snapshot: bool,
}

pub struct Printer<W> {
    lines: Lines<W>,
    end: Option<Lsn>,
    /// Where a new connection starts. Every transaction up to it has been printed.
    token: Option<Token>,
    /// A snapshot has been asked for or begun, and has not ended.
    in_snapshot: bool,
    /// A new file has no token yet, and so could not tell if its slot were moved.
    owes_token: bool,
    /// The position of the last token that was printed, outside a snapshot.
    written: Lsn,
    open: Option<OpenTransaction>,
    tables: HashMap<u32, Table>,
}

/// One whose `begin` line has been printed, and whose `commit` line has not.
struct OpenTransaction {
    begin: Begin,
    changes_printed: u64,
    /// Behind `changes_printed` after a reconnection, when the server starts it again.
    changes_received: u64,
}

#[derive(Debug, PartialEq)]
pub struct Progress {
    /// All the lines up to this position have been flushed.
    pub written: Lsn,
    pub reply_requested: bool,
    /// The end position has been reached.
    pub finished: bool,
}

impl<W: Write> Printer<W> {
    pub fn new(lines: Lines<W>, beginning: Beginning, end: Option<Lsn>) -> Self {
        let Beginning { token, snapshot } = beginning;
        Printer {
            lines,
            end,
            in_snapshot: token.as_ref().map_or(snapshot, Token::is_in_snapshot),
            token,
            owes_token: false,
            written: Lsn::ZERO,
            open: None,
            tables: HashMap::new(),
        }
    }

    /// Prints the first line of a new file.
    pub fn introduce(&mut self, source: &Source) -> Outcome {
        self.owes_token = true;
        self.lines.put(|out| json::source(out, source).and_then(|()| out.flush()))
    }

    /// Prepares for a new connection, and returns where its stream must start.
    pub fn resume(&mut self) -> Option<Token> {
        self.tables.clear();
        if let Some(open) = &mut self.open {
            open.changes_received = 0;
        }
        self.token.clone()
    }

    /// Prints and flushes one response.
    pub fn print(&mut self, events: Vec<Event>) -> Outcome<Progress> {
        let (mut reply_requested, mut finished) = (false, false);
        for Event { position, event } in events {
            // Passing over it, and acknowledging, would lose a change without a word.
            let event = event.ok_or_else(|| violation("an event of an unknown kind"))?;
            reply_requested |= matches!(&event, Kind::Heartbeat(beat) if beat.reply_requested);
            finished = self.event(Lsn(position), event)?;
            if finished {
                break;
            }
        }
        self.lines.put(W::flush)?;
        Ok(Progress { written: self.written, reply_requested, finished })
    }

    /// Returns whether the end position has been reached.
    fn event(&mut self, position: Lsn, event: Kind) -> Outcome<bool> {
        match event {
            Kind::Begin(begin) if self.is_past_end(Lsn(begin.commit_position)) => return Ok(true),
            Kind::Begin(begin) => self.begin(begin)?,
            Kind::Commit(commit) => {
                let open = self.open.take().ok_or_else(|| violation("a stray commit"))?;
                let line = |out: &mut W, token: &Token| json::commit(out, &open.begin, token);
                return self.advance(token_of(commit.resume)?, line);
            }
            Kind::Warning(warning) => crate::failure::note(format_args!("WARNING: {warning}")),
            Kind::Heartbeat(heartbeat) => return self.heartbeat(position, heartbeat),
            Kind::Table(table) => drop(self.tables.insert(table.id, table)),
            Kind::Insert(change) => self.change("insert", &change)?,
            Kind::Update(change) => self.change("update", &change)?,
            Kind::Delete(change) => self.change("delete", &change)?,
            Kind::Read(row) => self.change("read", &row)?,
            Kind::Truncate(truncate) if self.count_change()? => {
                let tables = truncate.table_ids.iter().map(|id| find(&self.tables, *id));
                let tables = tables.collect::<Outcome<Vec<_>>>()?;
                self.lines.put(|out| json::truncate(out, &tables, truncate.restart_identity))?;
            }
            Kind::SchemaChange(change) if self.count_change()? => {
                let table = change.new.as_ref().or(change.old.as_ref());
                let table = table.ok_or_else(|| violation("a schema change without a table"))?;
                self.lines.put(|out| json::schema_change(out, &change, table))?;
            }
            Kind::Truncate(_) | Kind::SchemaChange(_) => {}
            Kind::Message(mut sent) => {
                return self.aside(sent.resume.take(), |out, at| json::message(out, &sent, at));
            }
            Kind::Sequence(mut sent) => {
                return self.aside(sent.resume.take(), |out, at| json::sequence(out, &sent, at));
            }
            Kind::SnapshotBegin(sent) => return self.mark("snapshot_begin", sent.resume),
            Kind::SnapshotProgress(sent) => return self.mark("snapshot_progress", sent.resume),
            Kind::SnapshotEnd(sent) => return self.mark("snapshot_end", sent.resume),
        }
        Ok(false)
    }

    /// Prints a line that has a token. Returns whether the end position has been reached.
    fn advance(
        &mut self,
        token: Token,
        line: impl FnOnce(&mut W, &Token) -> io::Result<()>,
    ) -> Outcome<bool> {
        self.lines.put(|out| line(out, &token))?;
        (self.in_snapshot, self.owes_token) = (token.is_in_snapshot(), false);
        if !self.in_snapshot {
            self.written = token.position();
        }
        self.token = Some(token);
        Ok(!self.in_snapshot && self.reaches_end(self.written))
    }

    fn mark(&mut self, op: &str, resume: Option<ResumeToken>) -> Outcome<bool> {
        self.advance(token_of(resume)?, |out, token| json::mark(out, op, token))
    }

    /// Prints an event that has a token of its own if it is outside any transaction or snapshot.
    fn aside(
        &mut self,
        resume: Option<ResumeToken>,
        line: impl FnOnce(&mut W, Option<&Token>) -> io::Result<()>,
    ) -> Outcome<bool> {
        match resume.map(Token) {
            Some(token) if self.is_past_end(token.position()) => Ok(true),
            Some(token) => {
                self.check_not_skipped(Lsn::MAX)?;
                self.advance(token, |out, token| line(out, Some(token)))
            }
            None if self.count_change()? => self.lines.put(|out| line(out, None)).map(|()| false),
            None => Ok(false),
        }
    }

    fn is_past_end(&self, position: Lsn) -> bool {
        self.end.is_some_and(|end| position > end)
    }

    fn reaches_end(&self, position: Lsn) -> bool {
        self.end.is_some_and(|end| position >= end)
    }

    /// A server that asks for a reply may be waiting for it to shut down.
    fn heartbeat(&mut self, position: Lsn, heartbeat: Heartbeat) -> Outcome<bool> {
        match (self.in_snapshot, &heartbeat.resume) {
            (true, None) => return Ok(false),
            (true, Some(_)) => return Err(violation("changes in place of a snapshot")),
            (false, _) => self.check_not_skipped(position)?,
        }
        let token = token_of(heartbeat.resume)?;
        let last = self.token.get_or_insert_with(|| token.clone()).position();
        let is_due = match heartbeat.reply_requested || self.owes_token {
            true => position > self.written && position >= last,
            false => position >= last + HEARTBEAT_BYTES,
        };
        if is_due && self.open.is_none() {
            self.mark("heartbeat", Some(token.0))?;
        }
        Ok(self.reaches_end(position))
    }

    fn begin(&mut self, begin: Begin) -> Outcome {
        if self.open.as_ref().is_some_and(|open| open.begin == begin) {
            return Ok(());
        }
        self.check_not_skipped(Lsn::MAX)?;
        self.lines.put(|out| json::begin(out, &begin))?;
        self.open = Some(OpenTransaction { begin, changes_printed: 0, changes_received: 0 });
        Ok(())
    }

    /// Fails if the stream has reached `position` without the rest of the open transaction.
    fn check_not_skipped(&self, position: Lsn) -> Outcome {
        match self.open.as_ref().map(|open| Lsn(open.begin.commit_position)) {
            Some(commit) if commit <= position => {
                let message = format!("the rest of the transaction at {commit} was not sent again");
                Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .detail("A failover has taken it back, or something else has read this slot.")
                    .hint("Discard the lines from its \"begin\" on, and start again with --resume.")
                    .into())
            }
            _ => Ok(()),
        }
    }

    /// Returns false for a change that an earlier connection delivered.
    fn count_change(&mut self) -> Outcome<bool> {
        // There every response ends with a token, so nothing comes twice.
        if self.in_snapshot {
            return Ok(true);
        }
        let open = self.open.as_mut().ok_or_else(|| violation("a stray change"))?;
        open.changes_received += 1;
        let is_new = open.changes_received > open.changes_printed;
        open.changes_printed += u64::from(is_new);
        Ok(is_new)
    }

    fn change(&mut self, op: &str, change: &RowChange) -> Outcome {
        if !self.count_change()? {
            return Ok(());
        }
        let table = find(&self.tables, change.table_id)?;
        let fits = |row: &Row| row.values.len() == table.columns.len();
        if !change.old.iter().chain(&change.new).all(fits) {
            return Err(violation("a row that does not fit its table"));
        }
        self.lines.put(|out| json::change(out, op, table, change))
    }
}

fn find(tables: &HashMap<u32, Table>, id: u32) -> Outcome<&Table> {
    tables.get(&id).ok_or_else(|| violation("a change to a table that it had not described"))
}

fn token_of(resume: Option<ResumeToken>) -> Outcome<Token> {
    resume.map(Token).ok_or_else(|| violation("a position without a resume token"))
}

fn violation(what: &str) -> Failure {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("the server sent {what}"))
        .hint("Use the same release of Wakeline as the server.")
        .into()
}

#[cfg(test)]
mod tests;
