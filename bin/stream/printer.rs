//! Decides which events are printed and which position has been earned, across reconnections.
//!
//! Only a position whose token has been printed is acknowledged. Were the slot to pass the last
//! token in the output, the server would take a later `--resume` from it for a gap.

use std::collections::HashMap;
use std::io::Write;

use wakeline_proto::event::Event as Kind;
use wakeline_proto::{Begin, Event, ResumeToken, Row, RowChange, Table};
use wakeline_types::{Error, Lsn, SqlState};

use super::json;
use super::token::Token;
use crate::failure::{Failure, Outcome};

/// How much log with nothing to print the slot may hold, before a heartbeat is printed to free it.
const HEARTBEAT_BYTES: u64 = 1 << 20;

pub struct Printer<W> {
    output: W,
    end: Option<Lsn>,
    /// Where a new connection starts. Every transaction up to it has been printed.
    token: Option<Token>,
    /// The position of the last token that was printed.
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
    /// May be acknowledged: all before it has been flushed.
    pub written: Lsn,
    pub reply_requested: bool,
    /// The end position has been reached.
    pub finished: bool,
}

impl<W: Write> Printer<W> {
    pub fn new(output: W, token: Option<Token>, end: Option<Lsn>) -> Self {
        Printer { output, end, token, written: Lsn::ZERO, open: None, tables: HashMap::new() }
    }

    /// Prepares for a new connection, and returns where its stream must start.
    pub fn resume(&mut self) -> Option<Token> {
        self.tables.clear();
        if let Some(open) = &mut self.open {
            open.changes_received = 0;
        }
        self.token
    }

    /// Prints and flushes one response.
    pub fn print(&mut self, events: Vec<Event>) -> Outcome<Progress> {
        let (mut reply_requested, mut finished) = (false, false);
        for Event { position, event } in events {
            let position = Lsn(position);
            match event {
                Some(Kind::Begin(begin)) if self.is_past_end(&begin) => finished = true,
                Some(Kind::Begin(begin)) => self.begin(begin)?,
                Some(Kind::Commit(commit)) => {
                    let open = self.open.take().ok_or_else(|| violation("a stray commit"))?;
                    let token = token_of(commit.resume)?;
                    json::commit(&mut self.output, &open.begin, token).map_err(Failure::output)?;
                    (self.token, self.written) = (Some(token), position);
                    finished = self.reaches_end(position);
                }
                Some(Kind::Warning(warning)) => {
                    crate::failure::note(format_args!("WARNING: {warning}"))
                }
                Some(Kind::Heartbeat(heartbeat)) => {
                    reply_requested |= heartbeat.reply_requested;
                    self.check_not_skipped(position)?;
                    self.heartbeat(token_of(heartbeat.resume)?, heartbeat.reply_requested)?;
                    finished = self.reaches_end(position);
                }
                Some(Kind::Table(table)) => drop(self.tables.insert(table.id, table)),
                Some(Kind::Insert(change)) => self.change("insert", &change)?,
                Some(Kind::Update(change)) => self.change("update", &change)?,
                Some(Kind::Delete(change)) => self.change("delete", &change)?,
                Some(Kind::Truncate(truncate)) if self.count_change()? => {
                    let tables = truncate.table_ids.iter().map(|id| find(&self.tables, *id));
                    let tables = tables.collect::<Outcome<Vec<_>>>()?;
                    json::truncate(&mut self.output, &tables, truncate.restart_identity)
                        .map_err(Failure::output)?;
                }
                Some(Kind::Truncate(_)) => {}
                // Passing over it, and acknowledging, would lose a change without a word.
                None => return Err(violation("an event of an unknown kind")),
            }
            if finished {
                break;
            }
        }
        self.output.flush().map_err(Failure::output)?;
        Ok(Progress { written: self.written, reply_requested, finished })
    }

    fn is_past_end(&self, begin: &Begin) -> bool {
        self.end.is_some_and(|end| Lsn(begin.commit_position) > end)
    }

    fn reaches_end(&self, position: Lsn) -> bool {
        self.end.is_some_and(|end| position >= end)
    }

    /// A server that asks for a reply may be waiting for it to shut down.
    fn heartbeat(&mut self, token: Token, reply_requested: bool) -> Outcome {
        let last = self.token.get_or_insert(token).position();
        let is_due = match reply_requested {
            true => token.position() > self.written && token.position() >= last,
            false => token.position() >= last + HEARTBEAT_BYTES,
        };
        if is_due && self.open.is_none() {
            json::heartbeat(&mut self.output, token).map_err(Failure::output)?;
            (self.token, self.written) = (Some(token), token.position());
        }
        Ok(())
    }

    fn begin(&mut self, begin: Begin) -> Outcome {
        if self.open.as_ref().is_some_and(|open| open.begin == begin) {
            return Ok(());
        }
        self.check_not_skipped(Lsn::MAX)?;
        json::begin(&mut self.output, &begin).map_err(Failure::output)?;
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
        json::change(&mut self.output, op, table, change).map_err(Failure::output)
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
mod tests {
    use wakeline_proto::{Commit, Heartbeat};

    use super::*;

    fn at(position: u64, kind: Kind) -> Event {
        Event { position, event: Some(kind) }
    }

    fn token(position: u64) -> Option<ResumeToken> {
        Some(ResumeToken { position, timeline: 1, branch: 0 })
    }

    /// A begin, a table, two inserts and a commit.
    fn transaction(commit_position: u64) -> Vec<Event> {
        let insert = || at(0, Kind::Insert(RowChange::default()));
        vec![
            at(0, Kind::Begin(Begin { commit_position, ..Begin::default() })),
            at(0, Kind::Table(Table::default())),
            insert(),
            insert(),
            at(
                commit_position,
                Kind::Commit(Commit { resume: token(commit_position), ..Commit::default() }),
            ),
        ]
    }

    fn heartbeat(position: u64) -> Vec<Event> {
        vec![at(
            position,
            Kind::Heartbeat(Heartbeat { resume: token(position), reply_requested: false }),
        )]
    }

    #[test]
    fn a_break_at_any_event_changes_nothing_in_the_output() {
        let mut unbroken = Printer::new(Vec::new(), None, None);
        unbroken.print(transaction(20)).unwrap();
        for received in 0..5 {
            let mut printer = Printer::new(Vec::new(), None, None);
            printer.print(heartbeat(10)).unwrap();
            let progress = printer.print(transaction(20)[..received].to_vec()).unwrap();
            assert_eq!((progress.written, printer.resume()), (Lsn::ZERO, token(10).map(Token)));
            assert_eq!(printer.print(transaction(20)).unwrap().written, Lsn(20));
            assert_eq!(printer.output, unbroken.output);
        }
    }

    #[test]
    fn a_transaction_that_is_not_sent_again_is_an_error() {
        for instead in [transaction(30), heartbeat(20)] {
            let mut printer = Printer::new(Vec::new(), None, None);
            printer.print(transaction(20)[..3].to_vec()).unwrap();
            printer.resume();
            assert!(printer.print(instead).is_err());
        }
    }

    #[test]
    fn a_heartbeat_is_acknowledged_only_once_it_has_been_printed() {
        let mut printer = Printer::new(Vec::new(), None, None);
        printer.print(transaction(20)).unwrap();
        assert_eq!(printer.print(heartbeat(30)).unwrap().written, Lsn(20));
        assert_eq!(printer.print(heartbeat(0x200000)).unwrap().written, Lsn(0x200000));
        assert!(printer.output.ends_with(b"\"resume\":\"0/200000:1:0\"}\n"));
    }

    #[test]
    fn nothing_past_the_end_is_printed_or_acknowledged() {
        let mut printer = Printer::new(Vec::new(), None, Some(Lsn(25)));
        let progress = printer.print([transaction(20), transaction(30), heartbeat(40)].concat());
        let expected = Progress { written: Lsn(20), reply_requested: false, finished: true };
        assert_eq!(progress.unwrap(), expected);
        assert_eq!(printer.output.iter().filter(|byte| **byte == b'\n').count(), 4);
    }
}
